"""Our attention in torch's own operations, from which autograd takes its gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ._attention import Call


def covers(call: Call) -> bool:
    """Rings, quantized caches and trees serve only decoding."""
    is_quantized = call.k_scales is not None or call.k.element_size() == 1
    return not (call.ring or is_quantized or call.tree is not None)


def _unpaged(call: Call) -> Call:
    if call.page_table is None:
        return call
    table = call.page_table.long().clamp(0, len(call.k) - 1)
    k, v = (pool[table].transpose(1, 2).flatten(2, 3) for pool in (call.k, call.v))
    return call._replace(k=k, v=v, page_table=None)


def _visible(call: Call) -> Tensor:
    """Which keys each query sees, as `[B, 1 or H, Lq, Lk]`."""
    (batch, _, queries, _), keys, device = call.q.shape, call.k.shape[2], call.q.device

    def each(numbers: Tensor | None, default: int) -> Tensor:
        numbers = torch.full((batch,), default, device=device) if numbers is None else numbers.long()
        return numbers[:, None, None, None]

    query, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    key_count, query_count = each(call.key_counts, keys), each(call.query_counts, queries)
    visible = (key < key_count) & (query < query_count) & (key + each(call.first_positions, 0) >= 0)
    distance = key_count - query_count + query - key
    if call.causal:
        visible = visible & (distance >= 0)
    if call.window_size > 0:
        visible = visible & (distance.abs() < call.window_size)
    if call.mask is not None:
        visible = visible & (call.mask if call.mask.dtype == torch.bool else call.mask != -math.inf)
    return visible


def _padded(call: Call) -> tuple[Tensor, ...]:
    """The result, and the log-sum-exp if that is asked for."""
    dtype = torch.promote_types(call.q.dtype, torch.promote_types(call.k.dtype, call.v.dtype))
    q, k, v = (own.to(dtype) for own in call[:3])
    sdpa_takes = call.sinks is None and call.soft_cap is None and not call.return_log_sum_exp
    narrowed = call.mask, call.key_counts, call.query_counts, call.first_positions
    is_plain = call.window_size < 0 and all(own is None for own in narrowed)
    if sdpa_takes and is_plain and (not call.causal or q.shape[2] == k.shape[2]):
        plain = functional.scaled_dot_product_attention(
            q, k, v, is_causal=call.causal, scale=call.scale, enable_gqa=True
        )
        return (plain,)
    visible = _visible(call)
    # What no query sees may hold anything, NaN too.
    unseen, ratio = ~visible.any(2)[..., None], q.shape[1] // k.shape[1]
    k, v = (own.repeat_interleave(ratio, 1).masked_fill(unseen, 0) for own in (k, v))
    # A query that sees no key is shown them all, and its result is then dropped.
    blind = ~visible.any(3, keepdim=True)
    q = q.masked_fill(blind, 0)
    added = q.new_zeros(()) if call.mask is None or call.mask.dtype == torch.bool else call.mask.to(dtype)
    added = torch.where(visible, added, -math.inf).masked_fill(blind, 0)
    if sdpa_takes:
        return (
            functional.scaled_dot_product_attention(q, k, v, added, scale=call.scale).masked_fill(blind, 0),
        )
    scores = q.float() @ k.float().mT * call.scale
    if call.soft_cap is not None:
        scores = (scores / call.soft_cap).tanh() * call.soft_cap
    scores = scores + added
    sums = scores.logsumexp(-1, keepdim=True)
    if call.sinks is None:
        reported = sums.masked_fill(blind, -math.inf)
    else:
        sinks = call.sinks.float()[:, None, None]
        sums = torch.logaddexp(sums, sinks)
        reported = torch.where(blind, sinks, sums)
    out = ((scores - sums).exp() @ v.float()).masked_fill(blind, 0)
    return (out, reported[..., 0]) if call.return_log_sum_exp else (out,)


def attend(call: Call) -> tuple[Tensor, ...]:
    """The result of a call that this `covers`, and the log-sum-exp if that is asked for."""
    call = _unpaged(call)
    if call.query_starts is None:
        return _padded(call)
    (tokens, heads, _), starts, mask = call.q.shape, call.query_starts.long(), call.mask
    place = torch.arange(min(call.max_queries or tokens, tokens), device=starts.device)
    rows, counts = starts[:-1, None] + place, starts.diff()
    sources = rows.clamp(0, tokens - 1)
    if mask is not None:
        mask = mask.expand(heads, tokens, call.k.shape[2])[:, sources].transpose(0, 1)
    padded = call._replace(
        q=call.q[sources].transpose(1, 2), mask=mask, query_counts=counts, query_starts=None
    )
    # Rows of padding go to one more row, which is dropped.
    targets = torch.where(place < counts[:, None], rows, tokens).flatten()

    def packed(result: Tensor) -> Tensor:
        flat = result.transpose(1, 2).flatten(0, 1)
        return flat.new_zeros((tokens + 1, *flat.shape[1:])).index_add(0, targets, flat)[:tokens]

    out, *sums = map(packed, _padded(padded))
    return out, *(own.T for own in sums)
