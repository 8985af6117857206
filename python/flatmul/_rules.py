"""The backward pass of each operation, on torch's kernels.

A rule takes the gradients of the results, which arguments need one, and the arguments. It returns the gradients of
the first arguments, in any float type. Where one that is needed is missing or None, it is refused.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _attention_formula, _recurrent_formula
from ._attention import Call

if TYPE_CHECKING:
    from ._weights import Weights

Gradients = Sequence[Tensor]
Needs = Sequence[bool]
Found = Sequence[Tensor | None]
# `through_weights`, for some weights.
Through = Callable[[Tensor, Tensor | None], Tensor]

# The most weights that are dequantized at once.
_PIECE = 1 << 26


class Rule(NamedTuple):
    backward: Callable[..., Found]
    # The rule gets None for this many of the first arguments, so autograd need not keep them. It never refuses those.
    unsaved: int = 0
    # With it, the rule gets that after the arguments.
    needs_first_result: bool = False


def _by_formula(formula: Callable[..., Any]) -> Callable[..., Found]:
    """The rule that computes `formula` of the arguments again, and leaves the rest to autograd."""

    def backward(gradients: Gradients, needs: Needs, *arguments: Any) -> Found:
        wanted = [place for place, needed in enumerate(needs) if needed]
        leaves = [
            own.detach().requires_grad_() if place in wanted else own for place, own in enumerate(arguments)
        ]
        with torch.enable_grad():
            results = formula(*leaves)
            results = results if isinstance(results, tuple) else (results,)
            pairs = [
                (own, given) for own, given in zip(results, gradients, strict=False) if own.requires_grad
            ]
            found = torch.autograd.grad(
                [own for own, _ in pairs],
                [leaves[place] for place in wanted],
                [given.to(own.dtype) for own, given in pairs],
                materialize_grads=True,
            )
        return [found[wanted.index(place)] if needed else None for place, needed in enumerate(needs)]

    return backward


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def floats(weights: "Weights", rows: range, like: Tensor) -> Tensor:
    """Some rows of `weights`, counted over all its experts, with the type and device of `like`."""
    try:
        return weights.lookup(
            torch.arange(rows.start, rows.stop, dtype=torch.int32, device=like.device), like.dtype
        )
    except NotImplementedError:
        # Weights with an act-order, or on wgpu, have no lookup. Their product with the identity is their transpose.
        identity, height = (
            torch.eye(weights.shape[-1], dtype=like.dtype, device=like.device),
            weights.shape[-2],
        )
        if len(weights.shape) == 2:
            return weights.matmul(identity).T[rows.start : rows.stop]
        ids = torch.full((len(identity), 1), rows.start // height, device=like.device)
        return weights.gather(identity, ids)[:, 0].T[rows.start % height :][: len(rows)]


def _through_matrix(gradient: Tensor, weights: "Weights", expert: int) -> Tensor:
    """`gradient @ W`. The floats of W exist only meanwhile, a piece at a time."""
    height, width = weights.shape[-2:]
    step, first = max(_PIECE // width, 1), expert * height
    if height <= step:
        return gradient @ floats(weights, range(first, first + height), gradient)
    total = gradient.new_zeros((*gradient.shape[:-1], width), dtype=torch.float32)
    for start in range(0, height, step):
        rows = range(first + start, first + min(start + step, height))
        total += gradient[..., start : start + step] @ floats(weights, rows, gradient)
    return total.to(gradient.dtype)


def through_weights(weights: "Weights", gradient: Tensor, ids: Tensor | None) -> Tensor:
    """The gradient of each row's input. `ids` name the rows' experts, and one that is out of range gives zeros."""
    weights = weights._prepared()
    if ids is None:
        return _through_matrix(gradient, weights, 0)
    rows, (chosen, order) = _rows(gradient), ids.reshape(-1).long().sort()
    total = rows.new_zeros((len(rows), weights.shape[-1]))
    experts, counts = chosen.unique_consecutive(return_counts=True)
    for expert, places in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < math.prod(weights.shape[:-2]):
            total[places] = _through_matrix(rows[places], weights, expert)
    return total.reshape(*gradient.shape[:-1], weights.shape[-1])


def of_matmul(gradient: Tensor, needs: Needs, through: Through) -> Found:
    """For the arguments x, the weights and the bias."""
    of_bias = _rows(gradient).sum(0, dtype=torch.float32) if needs[2] else None
    return through(gradient, None) if needs[0] else None, None, of_bias


def of_gather(gradient: Tensor, needs: Needs, through: Through, x: Tensor, ids: Tensor, bias: Any) -> Found:
    """For the arguments x, the weights, the ids and the bias."""
    of_x = of_bias = None
    if needs[0]:
        of_x = through(gradient, ids)
        of_x = of_x.sum(1) if x.ndim == 2 else of_x
    if needs[3]:
        chosen = (
            torch.arange(math.prod(bias.shape[:-1]), device=ids.device)[:, None] == ids.reshape(-1).long()
        )
        of_bias = (chosen.float() @ _rows(gradient).float()).view(bias.shape)
    return of_x, None, None, of_bias


def _matmul(gradients: Gradients, needs: Needs, _: None, weights: "Weights", *__: Any) -> Found:
    return of_matmul(gradients[0], needs, partial(through_weights, weights))


def _gather(
    gradients: Gradients, needs: Needs, x: Tensor, weights: "Weights", ids: Tensor, bias: Any
) -> Found:
    return of_gather(gradients[0], needs, partial(through_weights, weights), x, ids, bias)


def _gather_qmm(
    gradients: Gradients, _: Needs, x: Tensor, weights: "Weights", experts: Tensor, inputs: Tensor, *__: Any
) -> Found:
    gradient = gradients[0].reshape(len(experts), *gradients[0].shape[-2:])
    terms = through_weights(weights, gradient, experts.expand(gradient.shape[:2])).float()
    total = terms.new_zeros((math.prod(x.shape[:-2]), *x.shape[-2:]))
    return [total.index_add_(0, inputs[:, 0].long(), terms).view(x.shape)]


def _dense_linear(gradients: Gradients, needs: Needs, x: Tensor, weight: Tensor, *_: Any) -> Found:
    (gradient,) = gradients
    return (
        gradient @ weight.to(gradient.dtype) if needs[0] else None,
        _rows(gradient).T @ _rows(x) if needs[1] else None,
        _rows(gradient).sum(0, dtype=torch.float32) if len(needs) > 2 and needs[2] else None,
    )


def _rms_norm(gradients: Gradients, needs: Needs, x: Tensor, weight: Tensor | None, eps: float) -> Found:
    gradient, x = gradients[0].float(), x.float()
    inverse = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    normed, scaled = x * inverse, gradient if weight is None else gradient * weight
    of_x = torch.addcmul(scaled, normed, (scaled * normed).mean(-1, keepdim=True), value=-1).mul_(inverse)
    return of_x, (gradient * normed).sum_to_size(weight.shape) if weight is not None and needs[1] else None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps)


def _activate(gradients: Gradients, _: Needs, x: Tensor, activation: str) -> Found:
    if activation == "sigmoid":
        return [torch.ops.aten.sigmoid_backward(gradients[0].float(), x.float().sigmoid())]
    if activation == "silu":
        return [torch.ops.aten.silu_backward(gradients[0], x)]
    return [torch.ops.aten.gelu_backward(gradients[0], x, approximate="tanh")]


def _gate(gate: Tensor, up: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
    if activation == "gpt-oss":
        gate = gate.float().clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.float().clamp(-limit, limit) + 1)
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up


def _rope(x: Tensor, positions: Tensor, table: Tensor, adjacent: bool) -> Tensor:
    (cos, sin), (turned, rest) = (
        table[positions.long(), None].chunk(2, -1),
        x.float().tensor_split([table.shape[1]], -1),
    )
    a, b = (turned[..., ::2], turned[..., 1::2]) if adjacent else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if adjacent else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


def _hadamard(x: Tensor, factors: Tensor, block: int, inverse: bool) -> Tensor:
    y = x.float() if inverse else x.float() * factors
    for level in range(block.bit_length() - 1):
        first, second = y.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        y = torch.stack([first + second, first - second], -2).flatten(-3)
    return (y * factors if inverse else y) * block**-0.5


def _log_probabilities(gradients: Gradients, _: Needs, x: Tensor, ids: Tensor) -> Found:
    gradient, ids = (own[..., None] if own.ndim < x.ndim else own for own in (gradients[0], ids))
    spread = x.softmax(-1, dtype=torch.float32).mul_(-gradient.sum(-1, keepdim=True))
    return [spread.scatter_add_(-1, ids.long().clamp(0, x.shape[-1] - 1), gradient)]


def _top_k(x: Tensor, _: int, renormalize: bool, ids: Tensor) -> tuple[Tensor, Tensor]:
    x, places = x.float(), ids.long()
    return ids, x.gather(-1, places).softmax(-1) if renormalize else x.softmax(-1).gather(-1, places)


def _attention(gradients: Gradients, needs: Needs, *arguments: Any) -> Found:
    if not _attention_formula.covers(Call(*arguments)):
        return ()
    return _by_formula(lambda *own: _attention_formula.attend(Call(*own)))(gradients, needs, *arguments)


RULES = {
    "none": Rule(lambda *_: ()),
    "matmul": Rule(_matmul, unsaved=1),
    "gather": Rule(_gather),
    "gather_qmm": Rule(_gather_qmm),
    "dense_linear": Rule(_dense_linear),
    "attention": Rule(_attention),
    "rms_norm": Rule(_rms_norm),
    "layer_norm": Rule(_by_formula(_layer_norm)),
    "add": Rule(lambda gradients, *_: (gradients[0], gradients[0]), unsaved=2),
    "activate": Rule(_activate),
    "gate": Rule(_by_formula(_gate)),
    "rope": Rule(_by_formula(_rope)),
    "hadamard": Rule(_by_formula(_hadamard)),
    "short_convolution": Rule(_by_formula(_recurrent_formula.convolve)),
    "delta_rule": Rule(_by_formula(_recurrent_formula.recur)),
    "weighted_sum": Rule(_by_formula(lambda x, weights: (x.float() * weights[..., None]).sum(1))),
    "log_softmax": Rule(_by_formula(lambda x: x.log_softmax(-1, dtype=torch.float32))),
    "log_probabilities": Rule(_log_probabilities),
    "argmax": Rule(
        lambda gradients, *others: _log_probabilities(gradients[1:], *others), needs_first_result=True
    ),
    "top_k": Rule(_by_formula(_top_k), needs_first_result=True),
}
