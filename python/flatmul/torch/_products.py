"""The products, as registered operations. Each takes the tensor that holds its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _caches, _fused, _products, _rules
from .._gradients import attach, is_tracked
from .._rules import RULES
from . import _attention, _memory, _rowwise
from ._library import define
from ._weights import QuantizedWeights


def _through_memory(gradient: Tensor, memory: Tensor, ids: Tensor | None, inputs: int) -> Tensor:
    return _rules.through_weights(_memory.opened(memory), gradient, ids)


_through = define(
    "through_weights(Tensor gradient, Tensor memory, Tensor? ids, int inputs) -> Tensor",
    _through_memory,
    lambda gradient, _, __, inputs: gradient.new_empty((*gradient.shape[:-1], inputs)),
)


def _linear_backward(
    gradients: Any, needs: Any, _: None, memory: Tensor, __: Any, shape: list[int], *___: Any
) -> Any:
    return _rules.of_matmul(
        gradients[0], needs, lambda gradient, ids: _through(gradient, memory, ids, shape[-1])
    )


def _gather_backward(
    gradients: Any, needs: Any, x: Tensor, memory: Tensor, ids: Tensor, bias: Any, *_: Any
) -> Any:
    return _rules.of_gather(
        gradients[0], needs, lambda gradient, ids: _through(gradient, memory, ids, x.shape[-1]), x, ids, bias
    )


RULES["held_matmul"], RULES["held_gather"] = (
    _rules.Rule(_linear_backward, unsaved=1),
    _rules.Rule(_gather_backward),
)


def product(
    x: Tensor, memory: Tensor, bias: Tensor | None, dtype: torch.dtype, precision: str | None
) -> Tensor:
    """Every layer's call ends here, so this leaves out what `Weights.matmul` does for other kinds of array."""
    weights, shape = _memory.opened_for(memory, x, precision), x.shape
    if weights._stack:
        raise ValueError(f"these weights are a stack of experts, {weights.shape}; use `gather`")
    if not shape or shape[-1] != weights._k:
        weights._check_input(x)
    arrays, y = weights._arrays, x.new_empty(*shape[:-1], weights._n, dtype=dtype)
    offsets = None if bias is None else arrays.lend(bias)
    weights._native.matmul(
        arrays.lend_rows(x), arrays.lend_output(y), offsets, precision, None, arrays.stream()
    )
    return y


def _multiply(
    x: Tensor,
    memory: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    precision: str | None,
) -> Tensor:
    return attach(product(x, memory, bias, dtype, precision), "held_matmul", (x, memory, bias, shape))


def _multiply_chosen(
    x: Tensor,
    memory: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    outputs: int,
    skip_negative: bool,
    precision: str | None,
) -> Tensor:
    with torch.no_grad():
        y = _memory.opened_for(memory, x, precision).gather(
            x, ids, precision, bias=bias, skip_negative=skip_negative
        )
    return attach(y, "held_gather", (x, memory, ids, bias))


def _multiply_fused(
    x: Tensor,
    memory: Tensor,
    bias: Any,
    norm_weight: Any,
    eps: float,
    precision: Any,
    activation: Any,
    _: int,
) -> Tensor:
    weights = _memory.opened_for(memory, x, precision)
    return _fused.fused_linear(
        x, weights, bias, norm_weight=norm_weight, eps=eps, activation=activation, precision=precision
    )


def _multiply_onto(
    x: Tensor, memory: Tensor, bias: Any, norm_weight: Any, eps: float, precision: Any, residual: Tensor
) -> None:
    weights = _memory.opened_for(memory, x, precision)
    _fused.fused_linear(
        x, weights, bias, norm_weight=norm_weight, eps=eps, residual=residual, precision=precision
    )


def _multiply_heads(x: Tensor, memory: Tensor, bias: Any, heads: Sequence[int], _: int, *flat: Any) -> Tensor:
    keys, values = (own[0] if own[1] is None else own for own in (flat[6:9], flat[9:12]))
    options = _fused.Heads._make([*flat[:6], keys, values, *flat[12:]])
    return _fused.qkv(x, _memory.opened_for(memory, x, options.precision), bias, heads, options)


_linear = define(
    "linear(Tensor x, Tensor memory, Tensor? bias, int[] shape, ScalarType dtype, str? precision) -> Tensor",
    _multiply,
    lambda x, _, __, shape, dtype, ___: x.new_empty((*x.shape[:-1], shape[-2]), dtype=dtype),
    RULES["held_matmul"],
)
_gather = define(
    "gather(Tensor x, Tensor memory, Tensor ids, Tensor? bias, int outputs, bool skip_negative, str? precision) -> Tensor",
    _multiply_chosen,
    lambda x, _, ids, __, outputs, *___: x.new_empty((*ids.shape, outputs)),
    RULES["held_gather"],
)
_lookup = define(
    "lookup(Tensor ids, Tensor memory, int width, ScalarType dtype) -> Tensor",
    lambda ids, memory, _, dtype: _memory.opened_for(memory, ids, None).lookup(ids, dtype),
    lambda ids, _, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
)
_dense_linear = define(
    "dense_linear(Tensor x, Tensor weight, Tensor? bias, str? precision) -> Tensor",
    _products.dense_linear,
    lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])),
    RULES["dense_linear"],
)
_FUSED = "Tensor x, Tensor memory, Tensor? bias, Tensor? norm_weight, float eps, str? precision"
_fused_linear = define(
    f"fused_linear({_FUSED}, str? activation, int outputs) -> Tensor",
    _multiply_fused,
    lambda x, *others: x.new_empty((*x.shape[:-1], others[-1])),
)
_add_linear = define(
    f"add_linear({_FUSED}, Tensor(a!) residual) -> ()", _multiply_onto, lambda *_: None, mutates=["residual"]
)
_CACHES = ["keys", "key_scales", "key_biases", "values", "value_scales", "value_biases"]
_qkv = define(
    "qkv(Tensor x, Tensor memory, Tensor? bias, int[] heads, int size, Tensor? norm_weight, float eps, "
    "Tensor? head_weights, Tensor? positions, Tensor? table, bool adjacent, "
    + "".join(f"Tensor({alias}!)? {name}, " for alias, name in zip("abcdef", _CACHES, strict=True))
    + "Tensor? slots, float key_scale, float value_scale, str? precision) -> Tensor",
    _multiply_heads,
    lambda x, _, __, heads, size, *___: x.new_empty((x.shape[0], sum(heads), size)),
    mutates=_CACHES,
)


def linear(x: Tensor, weights: QuantizedWeights, dtype: torch.dtype | None = None) -> Tensor:
    """`x @ W.T + bias` at the weights' precision, in `dtype` or in the type of x."""
    # `weights.prepared` would find these only after a lookup that fails, in each call of each layer.
    prepared: Any = weights._modules["prepared"]
    memory, bias = prepared._buffers["memory"], weights._buffers["bias"]
    return _linear(x, memory, bias, prepared.shape, dtype or x.dtype, weights.precision)


def dense_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, precision: str | None = None
) -> Tensor:
    """`flatmul.dense_linear`, as a registered operation."""
    return _dense_linear(x, weight, bias, precision)


def gather(x: Tensor, weights: QuantizedWeights, ids: Tensor, *, skip_negative: bool = False) -> Tensor:
    """`flatmul.Weights.gather` of a stack, with its bias and at its precision."""
    prepared = weights.prepared
    return _gather(
        x, prepared.memory, ids, weights.bias, prepared.shape[-2], skip_negative, weights.precision
    )


def lookup(ids: Tensor, weights: QuantizedWeights, dtype: torch.dtype | None = None) -> Tensor:
    """`flatmul.Weights.lookup`, in `dtype` or in the type of `weights.weight`."""
    prepared = weights.prepared
    return _lookup(ids, prepared.memory, prepared.shape[-1], dtype or prepared.float_type)


def fused_linear(
    x: Tensor,
    weights: QuantizedWeights,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`flatmul.fused_linear`, with the weights' bias and at their precision."""
    prepared, bias = weights.prepared, weights.bias
    _fused.check_epilogue(prepared.shape[-2], activation, residual)
    if is_tracked((x, bias, norm_weight, residual)):
        return _fused.linear_apart(
            _rowwise, lambda rows: linear(rows, weights), x, norm_weight, eps, activation, residual
        )
    common = x, prepared.memory, bias, norm_weight, eps, weights.precision
    if residual is None:
        return _fused_linear(*common, activation, prepared.shape[-2] // (1 if activation is None else 2))
    _add_linear(*common, residual)
    return residual


def fused_qkv(
    x: Tensor, weights: QuantizedWeights, *, heads: Sequence[int], **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`flatmul.fused_qkv`, with the weights' bias and at their precision."""
    known, prepared = _fused.Heads(**options, precision=weights.precision), weights.prepared
    size = known.head_size(x, prepared.shape[-2], heads)
    if is_tracked((x, weights.bias, known.norm_weight, known.head_weights)):
        return _fused.qkv_apart(
            _rowwise, _attention.write_cache, lambda rows: linear(rows, weights), x, heads, known
        )
    flat = *known[:6], *_caches.planes(known.key_cache), *_caches.planes(known.value_cache), *known[8:]
    return _fused.split_heads(_qkv(x, prepared.memory, weights.bias, heads, size, *flat), heads)


def experts(
    x: Tensor,
    gate_up: QuantizedWeights,
    down: QuantizedWeights,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    skip_negative: bool = False,
) -> Tensor:
    """`flatmul.experts`, with the stacks' biases and at their precision."""

    def chosen(stack: QuantizedWeights) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda rows, numbers: gather(rows, stack, numbers, skip_negative=skip_negative)

    return _fused.mix(_rowwise, [chosen(gate_up), chosen(down)], x, ids, weights, (activation, alpha, limit))
