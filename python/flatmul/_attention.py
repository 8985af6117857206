"""Attention."""

import math
import operator
from typing import Any, NamedTuple

from . import _caches, _native
from ._arrays import Array, Arrays, enter, finish, gradients, is_torch, promote, refuse_stream
from ._caches import Cache


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention` but `out`, with one array or number in each place."""

    q: Array
    k: Array
    v: Array
    scale: float
    causal: bool = False
    mask: Array | None = None
    sinks: Array | None = None
    tree: Array | None = None
    key_counts: Array | None = None
    query_counts: Array | None = None
    query_starts: Array | None = None
    first_positions: Array | None = None
    page_table: Array | None = None
    k_scales: Array | None = None
    k_biases: Array | None = None
    v_scales: Array | None = None
    v_biases: Array | None = None
    window_size: int = -1
    soft_cap: float | None = None
    max_queries: int | None = None
    ring: bool = False
    key_scale: float = 1.0
    value_scale: float = 1.0
    precision: str | None = None
    settled_keys: int = 0
    return_log_sum_exp: bool = False

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the result and of the log-sum-exp."""
        rows, value_size = tuple(self.q.shape[:-1]), self.v.shape[-1]
        if self.k_scales is not None and self.v_scales is not None:
            value_size = self.v_scales.shape[-1] * self.q.shape[-1] // max(self.k_scales.shape[-1], 1)
        return (*rows, value_size), rows if self.query_starts is None else rows[::-1]


def describe(
    q: Array, k: Cache, v: Cache, scale: float, mask: Array | str | None = None, **options: Any
) -> Call:
    causal = isinstance(mask, str)
    if causal and mask != "causal":
        raise ValueError(f"a mask is 'causal' or an array, not {mask!r}")
    (k, k_scales, k_biases), (v, v_scales, v_biases) = _caches.planes(k), _caches.planes(v)
    groups: Any = {"k_scales": k_scales, "k_biases": k_biases, "v_scales": v_scales, "v_biases": v_biases}
    return Call(q, k, v, scale, causal, None if causal else mask, **groups, **options)


def _logits(arrays: Arrays, name: str, array: Array, dtype: str) -> Array:
    if promote(name, arrays.dtype(array), dtype) != dtype:
        raise ValueError(f"{name} must promote to the output's {dtype}, and is {arrays.dtype(array)}")
    return arrays.cast(array, dtype)


def _mask(arrays: Arrays, call: Call, dtype: str) -> tuple[str, Array | None]:
    """The kind of mask, and its array."""
    if call.tree is not None:
        if call.causal or call.mask is not None:
            raise ValueError("a tree is a mask, and takes no other")
        return "tree", arrays.indices("tree", call.tree)
    if call.mask is None:
        return "causal" if call.causal else "none", None
    if arrays.dtype(call.mask) == "bool":
        return "boolean", call.mask
    return "additive", _logits(arrays, "the mask", call.mask, dtype)


def _check(call: Call) -> None:
    window, axes = operator.index(call.window_size), 4 if call.query_starts is None else 3
    if window < 1 and window != -1:
        raise ValueError(f"window_size must be positive, or -1 for none, not {window}")
    if call.settled_keys < 0:
        raise ValueError(f"settled_keys cannot be {call.settled_keys}")
    if len(call.q.shape) != axes or len(call.k.shape) != 4 or len(call.v.shape) != 4:
        wanted = "q, k and v must have 4 axes" if axes == 4 else "packed q must have 3 axes, and k and v 4"
        raise ValueError(f"{wanted}, not shapes {[tuple(own.shape) for own in call[:3]]}")
    if call.max_queries is not None and (axes == 4 or call.max_queries < 1):
        raise ValueError(f"max_queries is positive and goes with query_starts, and is {call.max_queries}")


def attend(given: Call, out: Array | None = None) -> Any:
    """What `scaled_dot_product_attention` returns."""
    arrays, (*entered, y) = enter(given[:3], [*given[5:17], out])
    call = Call._make([*entered[:3], *given[3:5], *entered[3:], *given[17:]])
    _check(call)
    q, keys, values = call[:3]
    sequences = _caches.readable_sequences(arrays, call[8:13])
    if _caches.is_quantized(arrays, keys, call.k_scales):
        dtype = promote("q", arrays.dtype(q))
        in_place = all(own is None or arrays.is_readable(own) for own in (keys, values, *call[13:17]))
    else:
        dtype = promote("q, k and v", arrays.dtype(q), arrays.dtype(keys), arrays.dtype(values))
        counts = None if call.ring else sequences[0]
        keys, values, sequences[4] = _caches.readable_cache(arrays, keys, values, dtype, counts, sequences[4])
        in_place = keys is call.k and values is call.v
    (kind, mask), table, settled_keys = _mask(arrays, call, dtype), sequences[4], call.settled_keys
    sinks = None if call.sinks is None else _logits(arrays, "the sinks", call.sinks, dtype)
    if settled_keys:
        slots = keys.shape[2] * (1 if table is None else math.prod(table.shape[1:]))
        if settled_keys > slots:
            raise ValueError(f"{settled_keys} keys are settled, of only {slots}")
        # The caller vouched for its own arrays. A copy that was just made of one may still be being written.
        if not in_place or any(map(operator.is_not, sequences, call[8:13])):
            settled_keys = 0
    shape, sums_shape = call.shapes()
    if out is None:
        y = arrays.empty(shape, dtype)
    elif y.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {tuple(y.shape)}")
    elif is_torch(out):
        gradients().check_output(out)
    sums = arrays.empty(sums_shape, "float32") if call.return_log_sum_exp else None
    queries = q.shape[2] if call.query_starts is None else call.max_queries or len(q)
    _native.attention(
        arrays.device,
        (
            arrays.lend(arrays.cast(q, dtype)),
            _caches.lend_cache(arrays, (keys, call.k_scales, call.k_biases), call.key_scale),
            _caches.lend_cache(arrays, (values, call.v_scales, call.v_biases), call.value_scale),
        ),
        (arrays.lend_output(y), None if sums is None else arrays.lend_output(sums)),
        [None if own is None else arrays.lend(own) for own in (mask, sinks)],
        [None if own is None else arrays.lend(own) for own in sequences],
        (
            call.scale,
            kind,
            min(call.window_size, 1 << 30) if call.window_size > 0 else None,
            call.soft_cap,
            call.precision,
            settled_keys,
            _caches.layout(call.ring, table),
            min(queries, 64) if kind == "tree" and len(shape) == 3 else queries,
        ),
        arrays.stream(),
    )
    if out is None:
        return finish(y if sums is None else (y, sums), "attention", *given)
    _caches.mark_written([out], given)
    return out if sums is None else (out, finish(sums, "none", *given))


def scaled_dot_product_attention(
    q: Array,
    k: Cache,
    v: Cache,
    *,
    scale: float,
    window_size: int = -1,
    mask: Array | str | None = None,
    sinks: Array | None = None,
    force_fused: bool = False,
    stream: None = None,
    out: Array | None = None,
    precision: str | None = None,
    settled_keys: int = 0,
    soft_cap: float | None = None,
    tree: Array | None = None,
    key_counts: Array | None = None,
    query_counts: Array | None = None,
    query_starts: Array | None = None,
    max_queries: int | None = None,
    first_positions: Array | None = None,
    page_table: Array | None = None,
    ring: bool = False,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    return_log_sum_exp: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for `q` `[B, H, Lq, D]`, `k` `[B, Hkv, Lk, D]` and `v` `[B, Hkv, Lk, Dv]`.

    The last query stands at the last key, and one that sees no key gives zeros. A row has the same bits whatever
    the other queries and the batch. The kernel is always fused.

    `k` and `v` may be FP8 (float8_e4m3fn, or its bytes as uint8). Or each is a tuple of the codes, scales and biases
    that `quantize` gives with 4 or 8 bits.

    Args:
        mask: "causal", or an array that broadcasts to `[B, H, Lq, Lk]`: true where visible, or added to scores.
        window_size: also hides the keys that are this far from a query, or farther.
        sinks: `[H]`, one more score for each head, whose value is zero.
        out: takes the result.
        precision: "exact", "high" or "fast".
        settled_keys: how many of the first keys no unfinished work is writing. A GPU may load those early.
            Unless it is 0, it says the same of the counts, starts, positions and pages below.
        soft_cap: turns a scaled score s into `soft_cap * tanh(s / soft_cap)`.
        tree: `[B, Lq]` in the place of a mask, for up to 64 drafts: each query's parent, or -1.
        key_counts: `[B]`, the keys of each sequence. The other slots may hold anything.
        query_counts: `[B]`, its queries. They come first, and the rows after them give zeros.
        query_starts: `[B + 1]`, where each sequence's queries start. `q` is then packed, `[T, H, D]`, a mask
            broadcasts to `[H, T, Lk]`, and a tree is `[T]`.
        max_queries: a bound on the packed queries of one sequence, which helps to plan.
        first_positions: `[B]`, the position of its key 0: positive once keys are dropped, and negative under
            padding on the left, which it hides.
        page_table: `[B, pages]`. `k` and `v` are then pools, `[pages, Hkv, page size, ..]`.
        ring: whether a key lies at its position modulo the slots.
        key_scale, value_scale: the factors of FP8 caches.
        return_log_sum_exp: also returns the logarithm of each softmax's denominator, as float32 `[B, H, Lq]`, or
            `[H, T]` with packed queries.
    """
    refuse_stream(stream)
    call = describe(
        q,
        k,
        v,
        scale,
        mask,
        window_size=window_size,
        sinks=sinks,
        precision=precision,
        settled_keys=settled_keys,
        soft_cap=soft_cap,
        tree=tree,
        key_counts=key_counts,
        query_counts=query_counts,
        query_starts=query_starts,
        max_queries=max_queries,
        first_positions=first_positions,
        page_table=page_table,
        ring=ring,
        key_scale=key_scale,
        value_scale=value_scale,
        return_log_sum_exp=return_log_sum_exp,
    )
    return attend(call, out)
