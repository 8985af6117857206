"""Linear layers that are shared out among the ranks of `torch.distributed`."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._gradients import computed
from ._linear import QuantizedLinear
from ._memory import PLANES
from ._prepared import Prepared
from ._products import linear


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

    def _keep(self, layer: QuantizedLinear, tensors: dict[str, Tensor], bias: Tensor | None) -> None:
        prepared = Prepared(layer.prepared.scheme, tensors, layer.prepared.float_type)
        self.shard = QuantizedLinear._holding(prepared, bias, layer.precision)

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
        self._keep(
            layer,
            {
                name: plane if name == "order" else plane[own]
                for name, plane in layer.prepared.tensors().items()
            },
            bias,
        )

    def forward(self, x: Tensor) -> Tensor:
        """Computes this rank's outputs. With `gather_output`, every rank must make the call."""
        # The gradient of x would need a sum over the ranks, so it is refused.
        y = computed(self.shard(x.detach()), [x])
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
        shards = layer.prepared.tensors()
        if "order" in shards:
            raise NotImplementedError("the inputs of a layer with act-order cannot be shared out")
        for name in shards.keys() & PLANES:
            width = shards[name].shape[1]
            shards[name] = shards[name][
                :, self.features.start * width // size : self.features.stop * width // size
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
        total, *others = self._from_all(linear(x, self.shard, torch.float32))
        for part in others if self.bias is None else [*others, self.bias.float()]:
            total = total + part
        return total.to(x.dtype)
