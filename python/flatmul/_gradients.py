"""Giving torch's autograd the history of results that our kernels computed.

The forward pass is always that of inference. Afterwards, the result gets a node that knows its rule in `_rules`.

Autograd takes a tensor without a history for a constant, so a gradient that has no rule would be dropped in silence.
Such a result gets a history that raises instead, once a gradient is asked for. That leaves inference alone, also
outside `torch.no_grad`.

This module is imported only where torch is in use.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._arrays import convert
from ._rules import RULES, Rule

REFUSAL = (
    "flatmul has no gradients for weights that are quantized, their scales, a call with out=, a ring or quantized "
    "cache, a pool of recurrent states, a tree mask or forward mode, and one was asked for. Call detach() to treat a tensor as a constant"
)


@torch.library.custom_op("flatmul::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Stands for an input's gradient. `torch.compile` traces the backward pass even for inference, so the refusal
    is an operation, which raises only when it runs.
    """
    raise RuntimeError(REFUSAL)


@_no_gradient.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def save(rule: Rule, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    """Keeps what `rule` needs of a call."""
    kept = [*inputs, output[0]] if rule.needs_first_result else list(inputs)
    kept[: rule.unsaved] = [None] * rule.unsaved
    ctx.places = [place for place, own in enumerate(kept) if isinstance(own, Tensor)]
    ctx.save_for_backward(*[kept[place] for place in ctx.places])
    for place in ctx.places:
        kept[place] = None
    ctx.others = kept


def refuse_second_gradients() -> None:
    """A backward pass runs with gradients on only under `create_graph`, and the rules do not keep their history."""
    if torch.is_grad_enabled():
        raise RuntimeError("flatmul has no gradients of gradients, and create_graph asks for them")


def differentiate(
    rule: Rule, ctx: Any, needs: Sequence[bool], *gradients: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradient of each argument of a call that `save` has seen."""
    refuse_second_gradients()
    arguments = list(ctx.others)
    for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        arguments[place] = tensor
    found = [*rule.backward(gradients, needs, *arguments), *[None] * len(needs)][: len(needs)]
    for place, needed in enumerate(needs):
        if needed and found[place] is None:
            found[place] = _no_gradient(gradients[0], list(arguments[place].shape), arguments[place].dtype)
        elif not needed:
            found[place] = None
    return tuple(found)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[Any, Rule], *arguments: Any) -> Any:
        result, ctx.rule = known
        save(ctx.rule, ctx, arguments, result)
        # Autograd would forbid writing a view in place.
        return tuple(own.detach() for own in result) if type(result) is tuple else result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *differentiate(ctx.rule, ctx, ctx.needs_input_grad[1:], *gradients)


def attach(result: Any, operation: str, arguments: Sequence[Any]) -> Any:
    """A new `result` of `operation`, or a tuple of them, with its history."""
    if not is_tracked(arguments):
        return result
    tensors = [convert(own, arguments[0]) if type(own) is np.ndarray else own for own in arguments]
    return _Attached.apply((result, RULES[operation]), *tensors)


def is_tracked(arguments: Sequence[Any]) -> bool:
    """Whether autograd records a call with these arguments."""
    if forward_ad._current_level >= 0:
        refuse_tangents(arguments)
    if torch.is_grad_enabled():
        for own in arguments:
            if isinstance(own, Tensor) and own.requires_grad:
                return True
    return False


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
