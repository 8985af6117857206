"""Caches of keys or values: writing them, and bringing them into a form that the kernels read."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._arrays import Array, Arrays, enter, gradients, is_torch, promote

if TYPE_CHECKING:
    from ._native import Lent, LentCache

Cache: TypeAlias = Any
"""An array of floats, one of FP8 (float8_e4m3fn, or its bytes as uint8), or a tuple of affine codes, scales and biases."""

SEQUENCES = ["key_counts", "query_counts", "query_starts", "first_positions", "page_table"]


def planes(cache: Cache) -> tuple[Array, Array | None, Array | None]:
    """The elements of a cache, and its scales and biases if it is affine."""
    if not isinstance(cache, tuple | list):
        return cache, None, None
    if len(cache) != 3:
        raise ValueError(f"an affine cache is codes, scales and biases, not {len(cache)} arrays")
    return cache[0], cache[1], cache[2]


def is_quantized(arrays: Arrays, elements: Array, scales: Array | None) -> bool:
    return scales is not None or arrays.dtype(elements) in ("uint8", "float8_e4m3fn")


def lend_cache(arrays: Arrays, cache: Sequence[Array], scale: float, written: bool = False) -> "LentCache":
    """`cache` is what `planes` gives. One that is `written` is never copied."""
    (elements, scales, biases), lend = cache, arrays.lend_output if written else arrays.lend
    if arrays.dtype(elements) == "float8_e4m3fn":
        elements = elements.view(arrays.uint8)
    return lend(elements), None if scales is None else [lend(scales), lend(biases)], scale


def lend_slots(arrays: Arrays, slots: Array) -> "Lent":
    return arrays.lend(arrays.indices("slots", slots))


def readable_sequences(arrays: Arrays, given: Sequence[Array | None]) -> list[Array | None]:
    pairs = zip(SEQUENCES, given, strict=True)
    return [None if own is None else arrays.readable(arrays.indices(name, own)) for name, own in pairs]


def layout(ring: bool, page_table: Array | None) -> str:
    if ring and page_table is not None:
        raise ValueError("a cache is a ring or has a page_table, not both")
    return "ring" if ring else "contiguous" if page_table is None else "paged"


def mark_written(caches: Sequence[Array | None], sources: Sequence[Array | None]) -> None:
    """Tells autograd of the write. No gradient passes through a cache."""
    for own in filter(is_torch, caches):
        gradients().overwritten(own, sources if own.is_floating_point() else ())  # type: ignore[union-attr]


def write_cache(
    x: Array,
    cache: Cache,
    slots: Array | None = None,
    *,
    scale: float = 1.0,
    ring: bool = False,
    key_counts: Array | None = None,
    query_counts: Array | None = None,
    query_starts: Array | None = None,
    first_positions: Array | None = None,
    page_table: Array | None = None,
) -> None:
    """Stores new keys, or new values, in `cache` `[pages or B, H, size, D]`. A quantized cache quantizes them.

    With `slots` `[T]`, `x` is `[T, H, D]`, and slot s is place `s % size` of page `s // size`. -1 skips a token.
    Otherwise the rows of `x` become the last keys of each sequence, by the arrays that attention takes.
    `scale` is that of an FP8 cache.
    """
    written = planes(cache)
    numbers = key_counts, query_counts, query_starts, first_positions, page_table
    arrays, (rows, *given) = enter([x, written[0]], [*written[1:], slots, *numbers])
    promote("x", arrays.dtype(rows))
    sequences = readable_sequences(arrays, given[4:])
    _native.append(
        arrays.device,
        arrays.lend(rows),
        lend_cache(arrays, given[:3], scale, written=True),
        layout(ring, page_table),
        None if slots is None else lend_slots(arrays, given[3]),
        [None if own is None else arrays.lend(own) for own in sequences],
        arrays.stream(),
    )
    mark_written(written, [x])


def _reach(arrays: Arrays, key_counts: Array | None, slots: int) -> int:
    """How many slots the longest sequence fills. Finding that out on a GPU would take a wait, so there it is all."""
    if key_counts is None or arrays.gpu is not None or not math.prod(key_counts.shape):
        return slots
    return min(max(int(arrays.cast(key_counts, "int64").max()), 1), slots)


def _named_pages(
    arrays: Arrays, pools: list[Array], table: Array, key_counts: Array | None
) -> tuple[list[Array], Array]:
    """Pools of only the pages that `table` names, with their table, if those are fewer."""
    pages, _, size, _ = pools[0].shape
    if len(table.shape) != 2 or pools[1].shape[0] != pages or not size:
        return pools, table
    columns = -(-_reach(arrays, key_counts, table.shape[1] * size) // size)
    named = arrays.cast(table[:, :columns], "int64")
    count, valid = math.prod(named.shape), named.clip(0, pages - 1)
    if not 0 < count < pages:
        return pools, table
    renumbered = arrays.empty(table.shape, "int32")
    renumbered[:, columns:] = -1
    # A page that was out of range stays so, as -1.
    renumbered[:, :columns] = (arrays.count(count).reshape(named.shape) + 1) * (named == valid) - 1
    return [pool[valid.reshape(-1)] for pool in pools], renumbered


def _first_slots(arrays: Arrays, cache: Array, dtype: str, key_counts: Array | None) -> Array:
    """A copy in which the slots that hold no key are never touched."""
    copy, reach = arrays.empty(cache.shape, dtype), _reach(arrays, key_counts, cache.shape[2])
    copy[:, :, :reach] = cache[:, :, :reach]
    return copy


def readable_cache(
    arrays: Arrays, k: Array, v: Array, dtype: str, key_counts: Array | None, table: Array | None
) -> tuple[Array, Array, Array | None]:
    """`k`, `v` and the page table. Keys and values of type `dtype` that the kernels can read are not copied.

    A cache is often far larger than what one call reads, so of others only that part is converted.
    """

    def fits(array: Array) -> bool:
        return arrays.dtype(array) == dtype and arrays.is_readable(array)

    if fits(k) and fits(v):
        return k, v, table
    if table is None:
        k, v = (own if fits(own) else _first_slots(arrays, own, dtype, key_counts) for own in (k, v))
        return k, v, None
    (k, v), table = _named_pages(arrays, [k, v], table, key_counts)
    return arrays.readable(arrays.cast(k, dtype)), arrays.readable(arrays.cast(v, dtype)), table
