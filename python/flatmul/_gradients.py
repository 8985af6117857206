"""Keeping torch's autograd honest about results that our kernels computed.

Autograd takes a tensor without a history for a constant, so a gradient that should pass through such a result would
be dropped in silence. The result gets a history that raises instead, once a gradient is asked for. That leaves
inference alone, also outside `torch.no_grad`.

This module is imported only where torch is in use.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

REFUSAL = (
    "flatmul's operations have no gradients, and one was asked for. Use torch's own layers for what is trained, "
    "or call detach() on flatmul's result to treat it as a constant"
)


class NoGradient(torch.autograd.Function):
    """Records that `result` was written in place from `sources`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(REFUSAL)


def refuse_tangents(sources: Sequence[object]) -> None:
    """Forward-mode differentiation asks for its derivative during the call itself."""
    if forward_ad._current_level >= 0 and any(
        isinstance(own, Tensor) and forward_ad.unpack_dual(own).tangent is not None for own in sources
    ):
        raise RuntimeError(REFUSAL)


def _tracked(sources: Sequence[Any]) -> list[Tensor]:
    refuse_tangents(sources)
    tracked = [own for own in sources if getattr(own, "requires_grad", False) and isinstance(own, Tensor)]
    return tracked if tracked and torch.is_grad_enabled() else []


def computed(result: Tensor, sources: Sequence[object]) -> Tensor:
    """A new `result` of `sources`, of which only tensors count."""
    tracked = _tracked(sources)
    return NoGradient.apply(result.detach(), *tracked) if tracked else result


def check_output(out: Tensor) -> None:
    if out.is_neg() or (out.requires_grad and (out if out._base is None else out._base).is_leaf):
        raise ValueError("the output cannot be a negated view, or a leaf that requires a gradient")


def overwritten(out: Tensor, sources: Sequence[object]) -> None:
    """Tells autograd that the caller's `out` holds a result of `sources`, in place of what it may have saved."""
    if out.requires_grad and out._base is None and torch.is_grad_enabled():
        # A buffer that is used again and again would otherwise keep the history of every call alive.
        out.detach_()
    if tracked := _tracked((out, *sources)):
        NoGradient.apply(out, *tracked)
    else:
        torch.autograd.graph.increment_version(out)
