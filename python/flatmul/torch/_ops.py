"""The operations of `torch.ops.flatmul`."""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _layers
from .._attention import scaled_dot_product_attention
from .._gradients import REFUSAL, refuse_tangents
from .._weights import Weights

_registered: weakref.WeakValueDictionary[int, Weights] = weakref.WeakValueDictionary()


def register(weights: Weights) -> Tensor:
    """What stands for weights in a graph, while they live. As a tensor, it lets layers share one compiled graph."""
    # With a count, a graph that was saved by another process would find some other layer's weights.
    number = secrets.randbits(63)
    _registered[number] = weights
    return torch.tensor(number, device="cpu")


@torch.library.custom_op("flatmul::linear", mutates_args=())
def _linear(
    x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype, precision: str | None
) -> Tensor:
    weights = _registered.get(int(handle))
    if weights is None:
        raise RuntimeError(
            "this graph refers to prepared weights that were freed or replaced, or that belong to another process; "
            "trace the model again here"
        )
    return weights.matmul(x, precision=precision, bias=bias, dtype=dtype)


@_linear.register_fake
def _(
    x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype, precision: str | None
) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs), dtype=dtype)


def linear(
    x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype, precision: str | None
) -> Tensor:
    refuse_tangents([x, bias])
    return _linear(x, handle, outputs, bias, dtype, precision)


@torch.library.custom_op("flatmul::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    sinks: Tensor | None,
    window_size: int,
    soft_cap: float | None,
    key_counts: Tensor | None,
    query_counts: Tensor | None,
    first_positions: Tensor | None,
    page_table: Tensor | None,
    precision: str | None,
    settled_keys: int,
) -> Tensor:
    return scaled_dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        mask="causal" if causal else mask,
        sinks=sinks,
        window_size=window_size,
        soft_cap=soft_cap,
        key_counts=key_counts,
        query_counts=query_counts,
        first_positions=first_positions,
        page_table=page_table,
        precision=precision,
        settled_keys=settled_keys,
    )


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.promote_types(k.dtype, v.dtype))
    return q.new_empty((*q.shape[:3], v.shape[3]), dtype=dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window_size: int = -1,
    mask: Tensor | str | None = None,
    sinks: Tensor | None = None,
    precision: str | None = None,
    settled_keys: int = 0,
    soft_cap: float | None = None,
    key_counts: Tensor | None = None,
    query_counts: Tensor | None = None,
    first_positions: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor:
    """`flatmul.scaled_dot_product_attention`, as a registered operation."""
    causal = isinstance(mask, str)
    if causal and mask != "causal":
        raise ValueError(f"a mask is 'causal' or a tensor, not {mask!r}")
    refuse_tangents([q, k, v, mask, sinks])
    if torch.compiler.is_compiling():
        # A compiler may copy the cache or the counts right before the call, so nothing is known to be settled.
        settled_keys = min(settled_keys, 0)
    scores = scale, causal, None if causal else mask, sinks, window_size, soft_cap
    return _attention(
        q, k, v, *scores, key_counts, query_counts, first_positions, page_table, precision, settled_keys
    )


@torch.library.custom_op("flatmul::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _layers.rms_norm(x, weight, eps)


@_rms_norm.register_fake
def _(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x.new_empty(
        x.shape, dtype=x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    )


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`flatmul.rms_norm`, as a registered operation."""
    refuse_tangents([x, weight])
    return _rms_norm(x, weight, eps)


@torch.library.custom_op("flatmul::activate", mutates_args=())
def _activate(x: Tensor, gelu: bool) -> Tensor:
    return _layers.activate(x, gelu)


@_activate.register_fake
def _(x: Tensor, gelu: bool) -> Tensor:
    return x.new_empty(x.shape)


def activate(x: Tensor, gelu: bool) -> Tensor:
    refuse_tangents([x])
    return _activate(x, gelu)


@torch.library.custom_op("flatmul::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Stands for an input's gradient. `torch.compile` traces the backward pass even for inference, so the refusal
    is an operation, which raises only when it runs.
    """
    raise RuntimeError(REFUSAL)


@_no_gradient.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _describe_inputs(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.inputs = [(list(own.shape), own.dtype) if isinstance(own, Tensor) else None for own in inputs]


def _refuse_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.inputs, ctx.needs_input_grad, strict=True)
    return tuple(_no_gradient(gradient, *own) if needed else None for own, needed in pairs)


for _operation in _linear, _attention, _rms_norm, _activate:
    _operation.register_autograd(_refuse_gradients, setup_context=_describe_inputs)
