"""What each rank of tensor parallelism holds of a model, and the sum over the ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..torch._memory import PLANES
from ..torch._stored import Stored

# The smallest group that every format with a free group size has.
_SMALLEST_GROUP = 32

Rows = range | tuple[range, ...]
"""A rank's rows of a layer. One that gives several things for each head has a run for each of those."""


def runs(rows: Rows) -> list[slice]:
    merged: list[slice] = []
    for own in [rows] if isinstance(rows, range) else rows:
        start = merged.pop().start if merged and merged[-1].stop == own.start else own.start
        merged.append(slice(start, own.stop))
    return merged


def take(tensor: Tensor, rows: Rows) -> Tensor:
    return torch.cat([tensor[own] for own in runs(rows)])


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1
    # Gives every rank's tensor, joined along the first axis.
    gather: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def borders(self, size: int) -> list[int]:
        """Of the ranks' shares of `size` features. They are multiples of the largest group size that allows it."""
        unit = next((own for own in (128, 64, 32) if size % own == 0 and size >= own * self.count), 1)
        return [rank * (size // unit) // self.count * unit for rank in range(self.count + 1)]

    def share(self, size: int) -> range:
        return range(*self.borders(size)[self.own : self.own + 2])

    def heads(self, count: int) -> range:
        """With fewer heads than ranks, several ranks hold each."""
        first = self.own * count // self.count
        return range(first, first + max(count // self.count, 1))

    def sum(self, partial: Tensor) -> Tensor:
        """An all-reduce picks its order by the size of the batch. Here each rank gets all terms, and adds them in turn."""
        total, *others = self.gather(partial).unflatten(0, (self.count, -1))
        for term in others:
            total = total + term
        return total


def select(stored: Stored, index: int | slice) -> Stored:
    """Some rows of a matrix, or with an integer one matrix of a stack."""
    scheme, tensors = stored
    keeps_order = isinstance(index, slice)
    return scheme, {
        name: own if name == "order" and keeps_order else own[index] for name, own in tensors.items()
    }


def shape_of(stored: Stored) -> tuple[int, ...]:
    scheme, tensors = stored
    *leading, width = tensors["weight"].shape
    return *leading, width * 32 // scheme.bits if scheme else width


def cut_columns(stored: Stored, columns: range) -> Stored:
    """Groups that the borders would cut are split into smaller ones with the same scale, which changes no weight."""
    (scheme, tensors), width = stored, shape_of(stored)[-1]
    if len(columns) == width:
        return stored
    if "order" in tensors:
        raise NotImplementedError("the inputs of a layer with act-order cannot be shared out among ranks")
    tensors = dict(tensors)
    if scheme and (group := math.gcd(scheme.group_size, columns.start, columns.stop)) < scheme.group_size:
        if group < _SMALLEST_GROUP:
            raise NotImplementedError(
                f"a rank would hold inputs {columns.start} to {columns.stop}, which cuts a group of {scheme.format}; "
                "use another tensor_parallel_size"
            )
        for name in tensors.keys() & PLANES[1:]:
            tensors[name] = tensors[name].repeat_interleave(scheme.group_size // group, -1)
        scheme = replace(scheme, group_size=group)
    for name in tensors.keys() & PLANES:
        size = tensors[name].shape[-1]
        tensors[name] = tensors[name][..., columns.start * size // width : columns.stop * size // width]
    return scheme, tensors
