"""Bringing the keys and values of an attention call into a form that the kernels read."""

import math

from ._arrays import Array, Arrays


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
