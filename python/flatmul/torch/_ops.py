"""The operations of `torch.ops.flatmul`."""

import itertools
import weakref

import torch
from torch import Tensor

from .. import _layers
from .._attention import scaled_dot_product_attention
from .._weights import Weights

_registered: weakref.WeakValueDictionary[int, Weights] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(weights: Weights) -> Tensor:
    """What stands for weights in a graph, while they live. As a tensor, it lets layers share one compiled graph."""
    number = next(_numbers)
    _registered[number] = weights
    return torch.tensor(number, device="cpu")


@torch.library.custom_op("flatmul::linear", mutates_args=())
def linear(
    x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype, precision: str | None
) -> Tensor:
    return _registered[int(handle)].matmul(x, precision=precision, bias=bias, dtype=dtype)


@linear.register_fake
def _(
    x: Tensor, handle: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype, precision: str | None
) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs), dtype=dtype)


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
    return _rms_norm(x, weight, eps)


@torch.library.custom_op("flatmul::activate", mutates_args=())
def activate(x: Tensor, gelu: bool) -> Tensor:
    return _layers.activate(x, gelu)


@activate.register_fake
def _(x: Tensor, gelu: bool) -> Tensor:
    return x.new_empty(x.shape)
