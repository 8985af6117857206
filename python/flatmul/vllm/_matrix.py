"""One rank's share of the layers that have one input, such as Q, K and V."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from .._quantize import quantize
from .._scheme import Scheme
from .._weights import Weights
from ..torch import _memory
from ..torch._prepared import Prepared, check_finite
from ..torch._products import product
from ..torch._stored import Stored
from ..torch._weights import joined
from ._shards import Rows, cut_columns, runs, select, shape_of


@dataclass
class Part:
    """A layer of the checkpoint."""

    # With `{}` for the number of an expert.
    path: str
    height: int
    # Those that this rank holds.
    rows: Rows
    # What floats are quantized to. Once the layer is loaded, it is the layer's scheme.
    scheme: Scheme | None


class Matrix:
    """The parts are one product if `joins`, and if their formats allow it. On CUDA that can change the bits."""

    # What the decoder multiplies by next.
    next: "Matrix | None" = None

    def __init__(
        self,
        parts: Sequence[Part],
        width: int,
        columns: range,
        *,
        like: Tensor,
        precision: str | None,
        joins: bool,
        experts: int | None,
        has_bias: bool,
    ) -> None:
        """This rank holds `columns` of `width` inputs. `like` has the type and the device of the activations."""
        self.parts, self.width, self.columns, self.experts = parts, width, columns, experts
        self.like, self.precision, self.joins = like, precision, joins
        self.heights = [sum(own.stop - own.start for own in runs(part.rows)) for part in parts]
        # Of ranks that share out the inputs, only the first adds the bias.
        shape = *([] if experts is None else [experts]), sum(self.heights)
        self.bias = like.new_zeros(shape) if has_bias and columns.start == 0 else None
        # One for all parts, or one for each.
        self.prepared: list[Prepared] = []

    def pieces(self) -> Iterator[tuple[str, int, int | None]]:
        """The path of each part, or of each of its experts, with their numbers."""
        for index, part in enumerate(self.parts):
            for expert in [None] if self.experts is None else range(self.experts):
                yield part.path.format(expert), index, expert

    def share(self, index: int, path: str, stored: Stored) -> Stored:
        """This rank's share of a piece, on the CPU. Floats are quantized. Several threads may call this."""
        part = self.parts[index]
        if shape_of(stored) != (part.height, self.width):
            raise ValueError(f"the shape must be {(part.height, self.width)}, not {shape_of(stored)}")
        own = [select(stored, run) for run in runs(part.rows)]
        scheme, tensors = own[0] if len(own) == 1 else joined(own, stack=False)
        if scheme is None:
            scheme, floats = part.scheme, tensors["weight"].to(self.like.dtype)
            tensors = {"weight": floats}
            if scheme and not scheme.is_mlxs:
                raise NotImplementedError(
                    f"{scheme.format} is another tool's, and floats cannot be quantized to it"
                )
            if scheme:
                check_finite(path, floats)
                tensors = dict(zip(_memory.PLANES, quantize(floats, **asdict(scheme)), strict=False))
        elif not self.prepared:
            part.scheme = scheme
        return cut_columns((scheme, tensors), self.columns)

    def _current(self) -> dict[str, Stored]:
        """Each piece that it holds."""
        exported = [(own.scheme, own.tensors("cpu")) for own in self.prepared]
        found = {}
        for path, index, expert in self.pieces():
            stored = exported[0 if self.is_joined else index]
            first = sum(self.heights[:index]) if self.is_joined else 0
            stored = stored if expert is None else select(stored, expert)
            found[path] = select(stored, slice(first, first + self.heights[index]))
        return found

    def load(self, shares: Mapping[str, Stored]) -> None:
        """Takes what `share` gave. Later calls may bring only some pieces, and keep the addresses that graphs have captured."""
        if any(path not in shares for path, _, _ in self.pieces()):
            shares = {**self._current(), **shares}
        wholes = [
            shares[part.path]
            if self.experts is None
            else joined([shares[part.path.format(expert)] for expert in range(self.experts)], stack=True)
            for part in self.parts
        ]
        if len(wholes) > 1 and (self.is_joined if self.prepared else self.joins):
            with suppress(ValueError, NotImplementedError):
                wholes = [joined(wholes, stack=False)]
        device = self.like.device
        fresh = [
            Prepared(scheme, {name: own.to(device) for name, own in tensors.items()}, self.like.dtype)
            for scheme, tensors in wholes
        ]
        if not self.prepared:
            self.prepared = fresh
            return
        if [(own.scheme, own.layout, own.memory.shape) for own in fresh] != [
            (own.scheme, own.layout, own.memory.shape) for own in self.prepared
        ]:
            raise ValueError(
                f"the new weights are {fresh}, and must have the format of the old, {self.prepared}"
            )
        pairs = list(zip(self.prepared, fresh, strict=True))
        if any(_memory.stale_products(old.memory, new.memory) for old, new in pairs):
            raise RuntimeError(
                "the captured graphs would be wrong for the new weights, whose magnitude differs; serve with "
                "--dtype bfloat16, or with --enforce-eager"
            )
        for old, new in pairs:
            old.take(new)

    @property
    def is_joined(self) -> bool:
        return len(self.prepared) == 1

    def weights(self, x: Tensor, index: int = 0) -> Weights:
        return _memory.opened_for(self.prepared[index]._buffers["memory"], x, self.precision)  # type: ignore[arg-type]

    def upcoming(self, x: Tensor) -> Weights | None:
        """What a product with this matrix prefetches."""
        return self.next.weights(x) if self.next and x.is_cuda else None

    def _biases(self) -> Sequence[Tensor | None]:
        if self.bias is None or self.is_joined:
            return [self.bias] * len(self.prepared)
        return self.bias.split(self.heights, -1)

    def multiply(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        results = [
            product(x, own.memory, bias, dtype or x.dtype, self.precision)
            for own, bias in zip(self.prepared, self._biases(), strict=True)
        ]
        return results[0] if self.is_joined else torch.cat(results, -1)

    def multiply_chosen(self, x: Tensor, ids: Tensor) -> Tensor:
        """`Weights.gather`, for experts."""
        results = [
            self.weights(x, index).gather(x, ids, self.precision, bias=bias)
            for index, bias in enumerate(self._biases())
        ]
        return results[0] if self.is_joined else torch.cat(results, -1)
