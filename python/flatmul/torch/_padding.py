"""Finding the padding in transformers' boolean masks. A query's bits depend on the positions of its keys, so
padding must neither count as positions nor lie between keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Unpadded(NamedTuple):
    mask: Tensor
    first_positions: Tensor | None
    # `[B, Lk]`: the slots of each sequence with its padding moved to the end. `mask` is in that order.
    order: Tensor | None


def make_mask(**options: Any) -> Tensor | None:
    """A mask function of transformers. It marks a mask that has neither padding nor dropped keys."""
    from transformers.masking_utils import causal_mask_function, sdpa_mask

    real, offset = options.get("attention_mask"), options.get("q_offset")
    is_plain = (
        real is None and options.get("mask_function") is causal_mask_function and not options.get("kv_offset")
    )
    mask: Tensor | None
    if is_plain and options.get("q_length") == 1 and isinstance(offset, Tensor):
        # A step with a static cache is one graph, which is over sooner than the dozen launches of `sdpa_mask`.
        mask = (torch.arange(options["kv_length"], device=options["device"]) <= offset).expand(
            options["batch_size"], 1, 1, -1
        )
    else:
        mask = sdpa_mask(**options)
    if mask is not None and _can_wait(mask):
        # `generate` would make a contiguous copy, without the marks.
        mask = mask.contiguous() if options.get("q_length") == 1 else mask
        is_whole = not options.get("kv_offset") and (real is None or bool(real.all()))
        vars(mask).update(flatmul_is_whole=is_whole, flatmul_unpadded={})
    return mask


def _can_wait(mask: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (
        mask.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _find(mask: Tensor, positions: Tensor | None) -> Unpadded:
    """The first query that sees the last key in use stands at that key. Whatever the positions, no key that is seen is
    taken for padding.
    """
    sight = mask.any(1)
    seen, keys = sight.any(1), mask.shape[3]
    count, first, last = seen.sum(1), seen.int().argmax(1), keys - 1 - seen.flip(1).int().argmax(1)
    start = torch.zeros_like(count)
    if positions is not None:
        query = sight.gather(2, last[:, None, None].expand(-1, sight.shape[1], 1)).int().argmax(1)
        start = (positions.expand(len(mask), -1).gather(1, query)[:, 0] + 1 - count).clamp(min=0)
    if _can_wait(mask) and ((last + 1 - first == count) | (count == 0)).all():
        return Unpadded(mask, (start - first).int(), None)
    places = torch.where(seen, seen.cumsum(1), count[:, None] + (~seen).cumsum(1)) - 1
    order = torch.empty_like(places).scatter_(
        1, places, torch.arange(keys, device=mask.device).expand_as(places)
    )
    return Unpadded(mask.gather(3, order[:, None, None].expand_as(mask)), start.int(), order)


def unpad(mask: Tensor, positions: Tensor | None, batch: int, queries: int) -> Unpadded:
    """All layers of a pass get the mask of `make_mask`, so that keeps the answer, unless a graph is being made."""
    if getattr(mask, "flatmul_is_whole", False):
        return Unpadded(mask, None, None)
    positions = (
        positions if positions is not None and positions.ndim == 2 and positions.shape[1] == queries else None
    )
    known = getattr(mask, "flatmul_unpadded", {}) if _can_wait(mask) else {}
    if (batch, queries) not in known:
        # An answer that referred to the mask itself would keep both from being freed.
        known[batch, queries] = _find(mask.detach().expand(batch, -1, queries, -1), positions)
    return known[batch, queries]
