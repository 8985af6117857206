"""Making a decoder's weights, and keeping the list of them by the names that checkpoints use."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ._matrix import Matrix, Part
from ._options import Options
from ._shards import Rows


@dataclass
class Vector:
    """A norm's weight, a bias, sinks, or the few floats of a recurrent layer."""

    # What takes the checkpoint's `rows`, of a tensor of `shape`, and may repeat them. It is None if another rank holds it.
    target: Tensor | None
    shape: tuple[int, ...]
    rows: Rows
    adds_one: bool = False


class Store:
    """The weights are no parameters of a module: vLLM would move those about while it reloads, or keep them while it sleeps."""

    def __init__(self, options: Options, like: Tensor) -> None:
        """`like` has the type and the device of the activations."""
        self.options, self.like = options, like
        self.matrices: list[Matrix] = []
        self.vectors: dict[str, Vector] = {}

    def matrix(
        self,
        parts: Mapping[str, tuple[int, Rows]],
        width: int,
        columns: range | None = None,
        *,
        bias: bool = False,
        experts: int | None = None,
        is_head: bool = False,
    ) -> Matrix:
        """`parts` has each layer's height, and the rows of this rank."""
        options = self.options

        def part(path: str, height: int, rows: Rows) -> Part:
            # `keep_float` names the module of the experts, or a router, as transformers does.
            return Part(path, height, rows, options.scheme(path.partition(".{}")[0], width, is_head))

        matrix = Matrix(
            [part(path, *own) for path, own in parts.items()],
            width,
            columns or range(width),
            like=self.like,
            precision=options.settings.precision,
            # A trainer's experts have gate and up in one stack too.
            joins=options.fuses or experts is not None,
            experts=experts,
            has_bias=bias,
        )
        self.matrices.append(matrix)
        for path, index, expert in matrix.pieces() if bias else ():
            target, own = matrix.bias, matrix.parts[index]
            if target is not None:
                target = (target if expert is None else target[expert]).split(matrix.heights)[index]
            self.vectors[f"{path}.bias"] = Vector(target, (own.height,), own.rows)
        return matrix

    def fill(self, target: Tensor, name: str, shape: tuple[int, ...], rows: Rows) -> Tensor:
        """Has the loader write some rows of the tensor `name` to `target`."""
        self.vectors[name] = Vector(target, shape, rows)
        return target

    def vector(self, name: str, size: int, rows: range) -> Tensor:
        return self.fill(self.like.new_zeros(len(rows)), name, (size,), rows)

    def norm(self, counts: Mapping[str, int], size: int, adds_one: bool) -> Tensor:
        """The weights of the norms at the paths in `counts`, each in so many rows."""
        rows = self.like.new_zeros(sum(counts.values()), size, dtype=torch.float32 if adds_one else None)
        for path, target in zip(counts, rows.split(list(counts.values())), strict=True):
            self.vectors[f"{path}.weight"] = Vector(target, (size,), range(size), adds_one)
        return rows
