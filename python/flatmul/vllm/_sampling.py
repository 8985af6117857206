"""Choices among a row of logits that depend on nothing but the row. Logits of 16 bits often tie, and the earlier token then wins."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._scores import log_softmax, top_k

# What `flatmul.top_k` finds at most.
_MOST = 256
# Probabilities are added as integers of this unit, whose sums have no order.
_UNIT = 2.0**-60
# So many rows are sorted at a time, which takes about 30 bytes a logit.
_ROWS = 64


def largest(x: Tensor, k: int, dim: int = -1) -> torch.return_types.topk:
    """`torch.topk` along the last axis. Which of equal elements torch picks depends on k and on the batch."""
    if dim not in (-1, x.ndim - 1):
        raise ValueError(f"only the last axis is searched, and not {dim}")
    ids = (
        top_k(x, k)[0].long() if 0 < k <= _MOST else x.argsort(dim=-1, descending=True, stable=True)[..., :k]
    )
    return torch.return_types.topk((x.gather(-1, ids), ids))


def keep_likeliest(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Hides, in place, all but each row's `k` largest and their ties, and then all but the fewest that have probability `p`."""
    if k is None and p is None:
        return logits
    if len(logits) > _ROWS:
        for first in range(0, len(logits), _ROWS):
            keep_likeliest(*(own if own is None else own[first : first + _ROWS] for own in (logits, k, p)))  # type: ignore[arg-type]
        return logits
    ordered, ids = logits.sort(dim=-1, descending=True, stable=True)
    if k is not None:
        ordered.masked_fill_(ordered < ordered.gather(1, k.long()[:, None] - 1), -math.inf)
    if p is not None:
        # In float64, `exp` has more than enough digits wherever in the batch an element lies.
        shares = log_softmax(ordered).double().exp_().float().div_(_UNIT).long()
        limits = (p.double() / _UNIT).long().masked_fill_(p >= 1, torch.iinfo(torch.int64).max).clamp_(min=1)
        ordered.masked_fill_(shares.cumsum(1).sub_(shares) >= limits[:, None], -math.inf)
    return logits.scatter_(1, ids, ordered)


def draw(
    logits: Tensor, are_random: Sequence[bool], seeds: Sequence[int], positions: Sequence[int]
) -> Tensor:
    """On the CPU, each row's largest, after Gumbel noise that follows from its seed and its position if it is random."""
    tokens = logits.argmax(1)
    for row, (is_random, seed, position) in enumerate(zip(are_random, seeds, positions, strict=True)):
        if is_random:
            noise = np.random.default_rng([seed % 2**64, position]).gumbel(size=logits.shape[1])
            tokens[row] = (logits[row].double() + torch.from_numpy(noise)).argmax()
    return tokens
