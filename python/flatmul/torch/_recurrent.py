"""The short convolution and the gated delta rule, as registered operations.

An operation that writes a pool cannot have gradients, so each is two: one for whole sequences, and one with a pool.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _recurrent
from .._gradients import is_tracked
from .._rules import RULES
from ._library import define, is_traced

_HEADS = "Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor decay, Tensor starts, bool tiled_heads"


def _convolve(x: Tensor, weights: Tensor, starts: Tensor, silu: bool, *pool: Tensor) -> Tensor:
    history, slots, positions = pool
    return _recurrent.short_convolution(
        x, weights, starts, silu=silu, history=history, slots=slots, positions=positions
    )


def _recur(*arguments: Any) -> Tensor:
    names = "tiled_heads", "state", "slots", "positions", "log", "before", "after"
    return _recurrent.delta_rule(*arguments[:7], **dict(zip(names, arguments[7:], strict=True)))


def _results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape = others[3].shape[0] - 1, v.shape[1], q.shape[2], v.shape[2]
    return v.new_empty(v.shape), v.new_empty(shape, dtype=torch.float32)


_whole_convolution = define(
    "whole_convolution(Tensor x, Tensor weights, Tensor starts, bool silu) -> Tensor",
    _recurrent.whole_convolution,
    lambda x, *_: x.new_empty(x.shape),
    RULES["short_convolution"],
)
_short_convolution = define(
    "short_convolution(Tensor x, Tensor weights, Tensor starts, bool silu, Tensor(a!) history, Tensor slots, "
    "Tensor positions) -> Tensor",
    _convolve,
    lambda x, *_: x.new_empty(x.shape),
    mutates=("history",),
)
whole_delta_rule = define(
    f"whole_delta_rule({_HEADS}) -> (Tensor, Tensor)",
    _recurrent.whole_delta_rule,
    _results,
    RULES["delta_rule"],
)
_delta_rule = define(
    f"delta_rule({_HEADS}, Tensor(a!) state, Tensor slots, Tensor positions, Tensor(b!)? log, Tensor? before, "
    "Tensor? after) -> Tensor",
    _recur,
    lambda q, k, v, *_: v.new_empty(v.shape),
    mutates=("state", "log"),
)


def _check_untracked(*sources: Tensor) -> None:
    if is_tracked(sources):
        raise RuntimeError(
            "no gradient passes through a pool, so trace a call with one under torch.no_grad()"
        )


def short_convolution(
    x: Tensor,
    weights: Tensor,
    starts: Tensor,
    *,
    silu: bool = False,
    history: Tensor | None = None,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`flatmul.short_convolution`, as a registered operation. In a compiled graph, `out` takes a copy of every row."""
    if not is_traced(x):
        return _recurrent.short_convolution(
            x, weights, starts, silu=silu, history=history, slots=slots, positions=positions, out=out
        )
    if _recurrent.has_pool("history", history, slots, positions):
        _check_untracked(x, weights)
        y = _short_convolution(x, weights, starts, silu, history, slots, positions)
    else:
        y = _whole_convolution(x, weights, starts, silu)
    return y if out is None else out.copy_(y)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    decay: Tensor,
    starts: Tensor,
    *,
    tiled_heads: bool = False,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    log: Tensor | None = None,
    before: Tensor | None = None,
    after: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`flatmul.delta_rule`, as a registered operation. In a compiled graph, `out` takes a copy of every row."""
    sources = q, k, v, a, b, decay
    if not is_traced(q):
        pool = {
            "state": state,
            "slots": slots,
            "positions": positions,
            "log": log,
            "before": before,
            "after": after,
        }
        return _recurrent.delta_rule(*sources, starts, tiled_heads=tiled_heads, out=out, **pool)
    _recurrent.check_rollback(state, log, before, after)
    if _recurrent.has_pool("state", state, slots, positions):
        _check_untracked(*sources)
        y = _delta_rule(*sources, starts, tiled_heads, state, slots, positions, log, before, after)
    else:
        y, _ = whole_delta_rule(*sources, starts, tiled_heads)
    return y if out is None else out.copy_(y)
