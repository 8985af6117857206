"""The row-wise operations, as registered ones."""

from typing import Any

import torch
from torch import Tensor

from .. import _layers, _scores
from .._rules import RULES
from ._library import define


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _promoted(x: Tensor, weight: Tensor | None, _: float) -> Tensor:
    return x.new_empty(
        x.shape, dtype=x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    )


def _choices(x: Tensor, *k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], *k[:1])
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor", _layers.rms_norm, _promoted, RULES["rms_norm"]
)
norm = define(
    "norm(Tensor x, Tensor weight, float eps) -> Tensor", _layers.norm, _like_first, RULES["rms_norm"]
)
_layer_norm = define(
    "layer_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor",
    _layers.layer_norm,
    _like_first,
    RULES["layer_norm"],
)
_add = define("add(Tensor a, Tensor b) -> Tensor", _layers.add, _like_first, RULES["add"])
_activate = define(
    "activate(Tensor x, str activation) -> Tensor", _layers.activate, _like_first, RULES["activate"]
)
_gate = define(
    "gate(Tensor gate, Tensor up, str activation, float alpha, float limit) -> Tensor",
    _layers.gate,
    _like_first,
    RULES["gate"],
)
_rope = define(
    "rope(Tensor x, Tensor positions, Tensor table, bool adjacent) -> Tensor",
    _layers.rope,
    _like_first,
    RULES["rope"],
)
_hadamard = define(
    "hadamard(Tensor x, Tensor factors, int block, bool inverse) -> Tensor",
    _layers.hadamard,
    _like_first,
    RULES["hadamard"],
)
_weighted_sum = define(
    "weighted_sum(Tensor x, Tensor weights) -> Tensor",
    _layers.weighted_sum,
    lambda x, _: x.new_empty((x.shape[0], x.shape[2])),
    RULES["weighted_sum"],
)
_argmax = define("argmax(Tensor x) -> (Tensor, Tensor)", _scores.argmax, _choices, RULES["argmax"])
_top_k = define(
    "top_k(Tensor x, int k, bool renormalize) -> (Tensor, Tensor)", _scores.top_k, _choices, RULES["top_k"]
)
_log_softmax = define(
    "log_softmax(Tensor x) -> Tensor",
    _scores.log_softmax,
    lambda x: x.new_empty(x.shape, dtype=torch.float32),
    RULES["log_softmax"],
)
_log_probabilities = define(
    "log_probabilities(Tensor x, Tensor ids) -> Tensor",
    _scores.log_probabilities,
    lambda x, ids: x.new_empty(ids.shape, dtype=torch.float32),
    RULES["log_probabilities"],
)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`flatmul.rms_norm`, as a registered operation."""
    return _rms_norm(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`flatmul.add_rms_norm`, of registered operations."""
    total = _add(x, residual)
    return norm(total, weight, eps), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """`flatmul.layer_norm`, as a registered operation."""
    return _layer_norm(x, weight, bias, eps)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`flatmul.add`, as a registered operation."""
    return _add(a, b)


def activate(x: Tensor, activation: str = "silu") -> Tensor:
    """`flatmul.activate`, as a registered operation."""
    return _activate(x, activation)


def gate(
    gate: Tensor, up: Tensor, activation: str = "silu", alpha: float = 1.702, limit: float = 7.0
) -> Tensor:
    """`flatmul.gate`, as a registered operation."""
    return _gate(gate, up, activation, alpha, limit)


def rope(x: Tensor, positions: Tensor, table: Tensor, adjacent: bool = False) -> Tensor:
    """`flatmul.rope`, as a registered operation."""
    return _rope(x, positions, table, adjacent)


def hadamard(x: Tensor, factors: Tensor, block: int, inverse: bool = False) -> Tensor:
    """`flatmul.hadamard`, as a registered operation."""
    return _hadamard(x, factors, block, inverse)


def weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    """`flatmul.weighted_sum`, as a registered operation."""
    return _weighted_sum(x, weights)


def argmax(x: Tensor) -> tuple[Tensor, Tensor]:
    """`flatmul.argmax`, as a registered operation."""
    return _argmax(x)


def top_k(x: Tensor, k: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """`flatmul.top_k`, as a registered operation."""
    return _top_k(x, k, renormalize)


def log_softmax(x: Tensor) -> Tensor:
    """`flatmul.log_softmax`, as a registered operation."""
    return _log_softmax(x)


def log_probabilities(x: Tensor, ids: Tensor) -> Tensor:
    """`flatmul.log_probabilities`, as a registered operation."""
    return _log_probabilities(x, ids)
