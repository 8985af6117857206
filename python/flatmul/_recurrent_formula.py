"""The recurrent operations in torch's own, for their gradients.

No shape depends on the values of `starts`, so a compiler can trace them. The packed rows are taken as one long sequence,
in which a token sees nothing from before its own sequence's start.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Tokens of the delta rule that are solved together. Autograd keeps one state for each chunk.
_CHUNK = 64


def _sequences(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """A number for each row that tells its sequence, and whether it has one."""
    numbers = torch.searchsorted(
        starts.long().contiguous(), torch.arange(rows, device=starts.device), right=True
    )
    return numbers, (numbers > 0) & (numbers < len(starts))


def convolve(x: Tensor, weights: Tensor, starts: Tensor, silu: bool) -> Tensor:
    (numbers, is_used), rows, reach = _sequences(starts, len(x)), len(x), len(weights) - 1
    earlier, owners = (
        functional.pad(x.float(), (0, 0, reach, 0)),
        functional.pad(numbers, (reach, 0), value=-1),
    )
    y = torch.zeros_like(x, dtype=torch.float32)
    for tap, weight in enumerate(weights.float()):
        is_own = (owners[tap : tap + rows] == numbers) & is_used
        y = y + torch.where(is_own[:, None], earlier[tap : tap + rows], 0) * weight
    return functional.silu(y) if silu else y


def _in_chunks(rows: Tensor) -> Tensor:
    """`[T, heads, size]` as `[chunks, heads, chunk, size]`, with zeros after the last row."""
    return (
        functional.pad(rows, (0, 0, 0, 0, 0, -len(rows) % _CHUNK)).unflatten(0, (-1, _CHUNK)).transpose(1, 2)
    )


def recur(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Tensor, starts: Tensor, tiled_heads: bool
) -> Tensor:
    """Within a chunk, a token's update `u = sigmoid(b) * (v - k @ S)` is linear in the updates before it, and in the
    state at the chunk's start. So one triangular system gives them all, and only the chunks run in turn.
    """
    (rows, heads, _), key_heads = v.shape, q.shape[1]
    numbers, is_used = _sequences(starts, rows)
    q, k, v = (torch.where(is_used[:, None, None], own.float(), 0) for own in (q, k, v))
    a, b = (torch.where(is_used[:, None], own.float(), 0) for own in (a, b))
    shared = torch.arange(heads, device=q.device)
    shared = shared % key_heads if tiled_heads else shared // (heads // key_heads)
    q, k = ((own * (own.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[:, shared] for own in (q, k))
    rates = -decay[0].float().exp() * functional.softplus(a + decay[1].float())
    q, k, v, rates, strengths, numbers = map(
        _in_chunks,
        (q * q.shape[2] ** -0.5, k, v, rates[..., None], b.sigmoid()[..., None], numbers[:, None, None]),
    )

    # How much is left at token i of token j's update, and of the state at the chunk's start. Each sum of rates is taken
    # by itself, since the difference of two running sums would lose the small ones.
    is_causal = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=q.device).tril()
    of_updates = torch.where(is_causal.tril(-1), rates, 0).cumsum(2).exp() * (
        is_causal & (numbers == numbers.mT)
    )
    of_state = rates.cumsum(2).exp() * (numbers == numbers[:, :, -1:].roll(1, 0))
    solved = torch.linalg.solve_triangular(
        strengths * (k @ k.mT) * of_updates,
        strengths * torch.cat([v, k * of_state], -1),
        upper=False,
        unitriangular=True,
    )
    alone, through_state = solved.split([v.shape[3], k.shape[3]], -1)
    scores, last_keys = (q @ k.mT) * of_updates, (k * of_updates[:, :, -1, :, None]).mT

    state, results = v.new_zeros(heads, k.shape[3], v.shape[3]), [v.new_zeros(heads, 0, v.shape[3])]
    for chunk in zip(alone, through_state, scores, q * of_state, last_keys, of_state[:, :, -1:], strict=True):
        own, recall, score, queries, keys, kept = chunk
        updates = own - recall @ state
        results.append(score @ updates + queries @ state)
        state = state * kept + keys @ updates
    return torch.cat(results, 1).transpose(0, 1)[:rows]
