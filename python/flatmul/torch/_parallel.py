"""Linear layers that are shared out among the ranks of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._gradients import computed
from . import _ops
from ._linear import QuantizedLinear


class _Parallel(nn.Module):
    """Each rank holds the range `features` of one axis, as the layer `shard`.

    Borders are multiples of the group size, so a column-parallel layer's output fits a row-parallel one's input.
    """

    def __init__(self, layer: QuantizedLinear, size: int, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        ranks, unit = dist.get_world_size(group), layer.group_size
        units = -(-size // unit)
        if units < ranks:
            raise ValueError(
                f"{size} features are {units} groups of {unit}, which is too few for {ranks} ranks"
            )
        self._borders = [min(size, rank * units // ranks * unit) for rank in range(ranks + 1)]
        self._group, rank = group, dist.get_rank(group)
        self.features = range(*self._borders[rank : rank + 2])

    def _keep(self, layer: QuantizedLinear, planes: list[Tensor], bias: Tensor | None) -> None:
        settings: dict[str, Any] = {
            name: getattr(layer, name) for name in ("group_size", "bits", "mode", "precision")
        }
        weight, scales, biases = [*planes, None, None][:3]
        assert weight is not None
        self.shard = QuantizedLinear(weight, scales, biases, bias, **settings)

    def _from_all(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in self._borders[1:]]
        dist.all_gather(parts, own.detach(), self._group)
        return [computed(part, [own]) for part in parts]


class ColumnParallelLinear(_Parallel):
    """This rank's share of a layer's outputs. Each rank gives the same `layer` and, in a call, the same x.

    With `gather_output` every rank gets all the outputs, and otherwise only its own.
    """

    def __init__(
        self, layer: QuantizedLinear, *, gather_output: bool = True, group: dist.ProcessGroup | None = None
    ) -> None:
        super().__init__(layer, layer.out_features, group)
        own, self.gather_output = slice(self.features.start, self.features.stop), gather_output
        bias = None if layer.bias is None else layer.bias[own]
        self._keep(layer, [plane[own] for plane in layer._weights.export()], bias)

    def forward(self, x: Tensor) -> Tensor:
        """Computes this rank's outputs. With `gather_output`, every rank must make the call."""
        y = self.shard(x)
        if not self.gather_output:
            return y
        widths = [end - start for start, end in zip(self._borders, self._borders[1:], strict=False)]
        parts = self._from_all(nn.functional.pad(y, (0, max(widths) - y.shape[-1])))
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)


class RowParallelLinear(_Parallel):
    """This rank's share of a layer's inputs. Every rank gets the whole result.

    x has only this rank's inputs if `input_is_parallel`, and otherwise all. The ranks' sums are gathered in float32
    and added in order, so for one number of ranks a row's bits do not depend on the batch.
    """

    bias: Tensor | None

    def __init__(
        self,
        layer: QuantizedLinear,
        *,
        input_is_parallel: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(layer, layer.in_features, group)
        self.input_is_parallel, size = input_is_parallel, layer.in_features
        planes = layer._weights.export()
        shards = [
            own[:, self.features.start * own.shape[1] // size : self.features.stop * own.shape[1] // size]
            for own in planes
        ]
        self._keep(layer, shards, None)
        self.register_buffer("bias", None if layer.bias is None else layer.bias.clone())

    def forward(self, x: Tensor) -> Tensor:
        """Adds up the products of all ranks, each of which must make the call."""
        if not self.input_is_parallel:
            if x.shape[-1] != self._borders[-1]:
                raise ValueError(
                    f"x has shape {tuple(x.shape)}, and the layer has {self._borders[-1]} inputs"
                )
            x = x[..., self.features.start : self.features.stop]
        shard = self.shard
        total, *others = self._from_all(
            _ops.linear(x, shard._handle, shard.out_features, None, torch.float32, shard.precision)
        )
        for part in others if self.bias is None else [*others, self.bias.float()]:
            total = total + part
        return total.to(x.dtype)
