"""LoRA adapters. Each token names the slot of its own, so one captured graph serves any mix."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._products import dense_linear
from ..torch import _memory
from ..torch._prepared import Prepared
from ._matrix import Matrix
from ._shards import take


class Pair(NamedTuple):
    """What an adapter adds to one layer: `x @ a.T @ b.T * scaling`."""

    a: Tensor
    b: Tensor
    scaling: float


Adapter = Mapping[str, Pair]
"""By the paths of its layers."""


def _shares(matrix: Matrix, adapter: Adapter) -> list[Pair | None]:
    """This rank's share of each part's pair."""
    columns = slice(matrix.columns.start, matrix.columns.stop)
    return [
        (own := adapter.get(part.path)) and Pair(own.a[:, columns], take(own.b, part.rows), own.scaling)
        for part in matrix.parts
    ]


class _Stacked:
    """Each slot is an expert of two stacks, so the launches do not grow with the slots. The last has no adapter."""

    def __init__(self, matrix: Matrix, slots: int, rank: int) -> None:
        self.matrix, self.rank = matrix, rank
        self.stacks = self._prepare([{}] * slots)

    def _prepare(self, adapters: Sequence[Adapter]) -> list[Prepared]:
        matrix, ranks = self.matrix, self.rank * len(self.matrix.parts)
        a = matrix.like.new_zeros(len(adapters) + 1, ranks, len(matrix.columns))
        # The parts' B lie along its diagonal.
        b = matrix.like.new_zeros(len(adapters) + 1, sum(matrix.heights), ranks)
        for slot, adapter in enumerate(adapters):
            for index, (pair, rows) in enumerate(
                zip(_shares(matrix, adapter), b[slot].split(matrix.heights), strict=True)
            ):
                if pair:
                    own = slice(index * self.rank, index * self.rank + len(pair.a))
                    a[slot, own], rows[:, own] = pair.a, pair.b.to(b.device) * pair.scaling
        return [Prepared(None, {"weight": own}) for own in (a, b)]

    def load(self, adapters: Sequence[Adapter]) -> None:
        for old, new in zip(self.stacks, self._prepare(adapters), strict=True):
            old.take(new)

    def add(self, y: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        for stack in self.stacks:
            x = _memory.opened(stack.memory).gather(x, slots)
        return y.add_(x[:, 0])


class _Apart:
    """The very products of a trainer, for each part and each slot, whose results the other slots' tokens drop."""

    def __init__(self, matrix: Matrix, slots: int, rank: int) -> None:
        self.matrix, zeros = matrix, partial(matrix.like.new_zeros, dtype=torch.float32)
        self.a = zeros(slots, len(matrix.parts), rank, len(matrix.columns))
        self.b = zeros(slots, sum(matrix.heights), rank)
        self.scalings = zeros(slots, len(matrix.parts), 1)

    def load(self, adapters: Sequence[Adapter]) -> None:
        for own in self.a, self.b, self.scalings:
            own.zero_()
        for adapter, a, b, scalings in zip(adapters, self.a, self.b, self.scalings, strict=True):
            for index, pair in enumerate(_shares(self.matrix, adapter)):
                if pair:
                    a[index, : len(pair.a)], scalings[index] = pair.a, pair.scaling
                    b.split(self.matrix.heights)[index][:, : len(pair.a)] = pair.b

    def add(self, y: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        for slot, (a, b, scalings) in enumerate(zip(self.a, self.b, self.scalings, strict=True)):
            changes = [
                (dense_linear(dense_linear(x, own_a), own_b) * scaling).to(x.dtype)
                for own_a, own_b, scaling in zip(a, b.split(self.matrix.heights), scalings, strict=True)
            ]
            y = torch.where(slots == slot, y + torch.cat(changes, 1), y)
        return y


class Adapters:
    def __init__(self, matrices: Sequence[Matrix], slots: int, rank: int, tokens: int, fuses: bool) -> None:
        """There is room for `slots` adapters of up to `rank`, and for steps of up to `tokens`."""
        self._layers = {own: (_Stacked if fuses else _Apart)(own, slots, rank) for own in matrices}
        self._shapes = {part.path: (part.height, own.width) for own in matrices for part in own.parts}
        self._held: list[Adapter] = [{}] * slots
        self._slots = matrices[0].like.new_full((tokens, 1), slots, dtype=torch.int32)
        self._rank, self._is_lost = rank, False
        # Whether a token of the next step has one. vLLM captures the graphs for such steps with empty adapters.
        self.are_needed = True

    @property
    def names(self) -> list[str]:
        """The last parts of the paths that take an adapter."""
        return sorted({path.rpartition(".")[2] for path in self._shapes})

    def check(self, adapter: Adapter) -> None:
        for path, (a, b, _) in adapter.items():
            if path not in self._shapes:
                raise NotImplementedError(
                    f"flatmul adapts the layers of attention, of recurrent layers and of dense MLPs, and not {path}"
                )
            if a is None or b is None or (len(b), a.shape[1]) != self._shapes[path] or len(a) != b.shape[1]:
                raise ValueError(f"the adapter's A and B do not make the {self._shapes[path]} of {path}")
            if len(a) > self._rank:
                raise ValueError(
                    f"the adapter has rank {len(a)} for {path}, and max_lora_rank is {self._rank}"
                )

    def choose(self, adapters: Sequence[Adapter | None], slots: Tensor) -> None:
        """Before a step: the adapter of each slot, and the slot of each token. One past the last slot is no adapter."""
        # A free slot keeps what it held.
        wanted = [old if new is None else new for old, new in zip(self._held, adapters, strict=True)]
        if self._is_lost or any(
            old is not new and (old or new) for old, new in zip(self._held, wanted, strict=True)
        ):
            for layer in self._layers.values():
                layer.load(wanted)
            self._held, self._is_lost = wanted, False
        self.are_needed = bool((slots < len(wanted)).any())
        self._slots.fill_(len(wanted))
        self._slots[: len(slots), 0].copy_(slots, non_blocking=True)

    def forget(self) -> None:
        """Has them written to the device again before the next step, since a deep sleep discards its memory."""
        self._is_lost = True

    def add(self, matrix: Matrix, y: Tensor, x: Tensor) -> Tensor:
        """`y`, the product of `matrix` with `x`, with each token's change."""
        return self._layers[matrix].add(y, x, self._slots[: len(x)])
