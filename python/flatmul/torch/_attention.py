"""Attention and the write to its cache, as registered operations."""

from typing import Any

import torch
from torch import Tensor

from .. import _caches
from .._attention import Call, attend, describe
from .._caches import Cache
from .._gradients import is_tracked
from .._rules import RULES
from ._library import define, is_traced


def _optional(*names: str) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    """An operation has a fixed number of results, so a log-sum-exp that is not asked for is empty."""
    call = Call(*arguments)
    return (
        attend(call) if call.return_log_sum_exp else (attend(call), call.q.new_empty(0, dtype=torch.float32))
    )


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    (shape, sums), dtype = call.shapes(), call.q.dtype
    if call.k_scales is None and call.k.element_size() > 1:
        dtype = torch.promote_types(dtype, torch.promote_types(call.k.dtype, call.v.dtype))
    return call.q.new_empty(shape, dtype=dtype), call.q.new_empty(
        sums if call.return_log_sum_exp else 0, dtype=torch.float32
    )


_attention = define(
    f"attention(Tensor q, Tensor k, Tensor v, float scale, bool causal, {_optional(*Call._fields[5:17])}, "
    "int window_size, float? soft_cap, SymInt? max_queries, bool ring, float key_scale, float value_scale, "
    "str? precision, int settled_keys, bool return_log_sum_exp) -> (Tensor, Tensor)",
    _attend,
    _fake,
    RULES["attention"],
)


def attention(
    q: Tensor, k: Cache, v: Cache, *, scale: float, out: Tensor | None = None, **options: Any
) -> Any:
    """`flatmul.scaled_dot_product_attention`, as a registered operation. In a compiled graph, `out` takes a copy."""
    if not is_traced(q):
        return attend(describe(q, k, v, scale, **options), out)
    if torch.compiler.is_compiling():
        # A compiler may copy the cache or the counts right before the call, so nothing is known to be settled.
        options["settled_keys"] = min(options.get("settled_keys", 0), 0)
    call = describe(q, k, v, scale, **options)
    result, sums = _attention(*call)
    result = result if out is None else out.copy_(result)
    return (result, sums) if call.return_log_sum_exp else result


def _write(
    x: Tensor, elements: Tensor, scales: Any, biases: Any, slots: Any, scale: float, ring: bool, *numbers: Any
) -> None:
    sequences = dict(zip(_caches.SEQUENCES, numbers, strict=True))
    cache = elements if scales is None else (elements, scales, biases)
    _caches.write_cache(x, cache, slots, scale=scale, ring=ring, **sequences)


_write_cache = define(
    "write_cache(Tensor x, Tensor(a!) elements, Tensor(b!)? scales, Tensor(c!)? biases, Tensor? slots, float scale, "
    f"bool ring, {_optional(*_caches.SEQUENCES)}) -> ()",
    _write,
    lambda *_: None,
    mutates=("elements", "scales", "biases"),
)


def write_cache(
    x: Tensor,
    cache: Cache,
    slots: Tensor | None = None,
    *,
    scale: float = 1.0,
    ring: bool = False,
    key_counts: Tensor | None = None,
    query_counts: Tensor | None = None,
    query_starts: Tensor | None = None,
    first_positions: Tensor | None = None,
    page_table: Tensor | None = None,
) -> None:
    """`flatmul.write_cache`, as a registered operation."""
    if is_traced(x) and is_tracked([x]):
        # An operation without a result has no history that could raise later.
        raise RuntimeError("no gradient passes through a cache, so trace its write under torch.no_grad()")
    numbers = key_counts, query_counts, query_starts, first_positions, page_table
    _write_cache(x, *_caches.planes(cache), slots, scale, ring, *numbers)
