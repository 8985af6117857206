"""Attention."""

import math
import operator

from . import _native
from ._arrays import Array, Arrays, enter, leave, promote, refuse_stream
from ._caches import readable_cache

_SEQUENCES = ["key_counts", "query_counts", "first_positions", "page_table"]


def _logits(arrays: Arrays, name: str, array: Array, dtype: str) -> Array:
    if promote(name, arrays.dtype(array), dtype) != dtype:
        raise ValueError(f"{name} must promote to the output's {dtype}, and is {arrays.dtype(array)}")
    return arrays.cast(array, dtype)


def scaled_dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float,
    window_size: int = -1,
    mask: Array | str | None = None,
    sinks: Array | None = None,
    force_fused: bool = False,
    stream: None = None,
    precision: str | None = None,
    settled_keys: int = 0,
    soft_cap: float | None = None,
    key_counts: Array | None = None,
    query_counts: Array | None = None,
    first_positions: Array | None = None,
    page_table: Array | None = None,
) -> Array:
    """`softmax(scale * q @ k.T) @ v` for `q` `[B, H, Lq, D]`, `k` `[B, Hkv, Lk, D]` and `v` `[B, Hkv, Lk, Dv]`.

    The last query stands at the last key, and one that sees no key gives zeros. A row has the same bits whatever
    the other queries and the batch. The kernel is always fused.

    Args:
        mask: "causal", or an array that broadcasts to `[B, H, Lq, Lk]`: true where visible, or added to scores.
        window_size: also hides the keys that are this far from a query, or farther.
        sinks: `[H]`, one more score for each head, whose value is zero.
        precision: "exact", "high" or "fast".
        settled_keys: how many of the first keys no unfinished work is writing. A GPU may load those early.
            Unless it is 0, it says the same of the last four arrays below.
        soft_cap: turns a scaled score s into `soft_cap * tanh(s / soft_cap)`.
        key_counts: `[B]`, the keys of each sequence. The other slots may hold anything.
        query_counts: `[B]`, its queries. They come first, and the rows after them give zeros.
        first_positions: `[B]`, the position of its key 0: positive once keys are dropped, and negative under
            padding on the left, which it hides.
        page_table: `[B, pages]`. `k` and `v` are then pools, `[pages, Hkv, page size, ..]`.
    """
    refuse_stream(stream)
    kind, window = "none", operator.index(window_size)
    if isinstance(mask, str):
        if mask != "causal":
            raise ValueError(f"a mask is 'causal' or an array, not {mask!r}")
        kind, mask = mask, None
    optional = [mask, sinks, key_counts, query_counts, first_positions, page_table]
    arrays, given = enter([q, k, v], optional)
    qkv, (mask, sinks) = given[:3], given[3:5]
    sequences = [
        None if own is None else arrays.readable(arrays.indices(name, own))
        for name, own in zip(_SEQUENCES, given[5:], strict=True)
    ]
    if window < 1 and window != -1:
        raise ValueError(f"window_size must be positive, or -1 for none, not {window}")
    if settled_keys < 0:
        raise ValueError(f"settled_keys cannot be {settled_keys}")
    if any(len(array.shape) != 4 for array in qkv):
        raise ValueError(f"q, k and v must have 4 axes, not shapes {[tuple(array.shape) for array in qkv]}")
    dtype = promote("q, k and v", *map(arrays.dtype, qkv))
    if mask is not None:
        kind = "boolean" if arrays.dtype(mask) == "bool" else "additive"
        mask = mask if kind == "boolean" else _logits(arrays, "the mask", mask, dtype)
    if sinks is not None:
        sinks = _logits(arrays, "the sinks", sinks, dtype)
    out = arrays.empty((*qkv[0].shape[:3], qkv[2].shape[3]), dtype)
    keys, values, table = readable_cache(arrays, qkv[1], qkv[2], dtype, sequences[0], sequences[3])
    sequences[3] = table
    slots = keys.shape[2] * (1 if table is None else math.prod(table.shape[1:]))
    if settled_keys > slots:
        raise ValueError(f"{settled_keys} keys are settled, of only {slots}")
    # The caller vouched for its own arrays. A copy that was just made of one may still be being written.
    if any(map(operator.is_not, [keys, values, *sequences], [*qkv[1:], *given[5:]])):
        settled_keys = 0
    _native.attention(
        arrays.device,
        [arrays.lend(array) for array in (arrays.cast(qkv[0], dtype), keys, values)],
        arrays.lend_output(out),
        [None if array is None else arrays.lend(array) for array in (mask, sinks, *sequences)],
        (scale, kind, min(window, 1 << 30) if window > 0 else None, soft_cap, precision, settled_keys),
        arrays.stream(),
    )
    return leave(out, q, k, v, *optional)
