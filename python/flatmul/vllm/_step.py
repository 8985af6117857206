"""One step of a batch: what attention and the recurrence need to know of it, and the products with the operations around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _fused, _layers
from .._caches import write_cache
from ._adapters import Adapters
from ._matrix import Matrix
from ._shards import Ranks

# Attention for this many tokens usually reads more than the L2 holds, so weights that were prefetched before it would be lost.
_SWEEPING_TOKENS = 16


class Sequences(NamedTuple):
    """The arguments of `scaled_dot_product_attention` and `write_cache` that describe a batch, as int32."""

    query_starts: Tensor
    max_queries: int | None
    key_counts: Tensor
    page_table: Tensor
    slots: Tensor


class Cache(NamedTuple):
    """A layer's pages."""

    keys: Tensor
    values: Tensor
    sequences: Sequences


class StateSlots(NamedTuple):
    """The arguments of `delta_rule` and `short_convolution` that describe a batch, as int32."""

    starts: Tensor
    slots: Tensor
    positions: Tensor


class State(NamedTuple):
    """A recurrent layer's pools."""

    history: Tensor
    state: Tensor
    sequences: StateSlots


class _Transformers:
    """The row-wise operations of a transformers model under `flatmul.torch`, which rounds more often than a fused plan."""

    add = staticmethod(_layers.add)

    def __init__(self, query_heads: int = 0) -> None:
        self.query_heads = query_heads

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.ndim == 1:
            return _layers.norm(x, weight, eps)
        q, k = x[:, : self.query_heads], x[:, self.query_heads :]
        return torch.cat([_layers.norm(q, weight[0], eps), _layers.norm(k, weight[-1], eps)], 1)

    @staticmethod
    def gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
        return _layers.activate(gate, activation) * up

    @staticmethod
    def rope(x: Tensor, positions: Tensor, table: Tensor, adjacent: bool) -> Tensor:
        cos, sin = table[positions, None].to(x.dtype).chunk(2, -1)
        first, second, rest = x.tensor_split([table.shape[1] // 2, table.shape[1]], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


@dataclass
class Step:
    """A fused plan has the bits of its separate operations. So a step with adapters can take those, and no bit tells."""

    positions: Tensor
    # A layer's `Cache` or `State`, by its number. While vLLM measures the memory that a step needs, there is none.
    cache: Callable[[int], Any]
    ranks: Ranks
    eps: float
    fuses: bool
    adapters: Adapters | None

    def _is_fused(self, matrix: Matrix) -> bool:
        return self.fuses and matrix.is_joined and self.adapters is None

    def product(self, matrix: Matrix, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        y = matrix.multiply(x, dtype)
        return y if self.adapters is None else self.adapters.add(matrix, y, x)

    def qkv(self, matrix: Matrix, x: Tensor, heads: Sequence[int], **options: Any) -> Tensor:
        """The queries of `flatmul.fused_qkv`."""
        known = _fused.Heads(**options, eps=self.eps, positions=self.positions, precision=matrix.precision)
        if self._is_fused(matrix):
            upcoming = matrix.upcoming(x) if len(x) < _SWEEPING_TOKENS else None
            return _fused.qkv(x, matrix.weights(x), matrix.bias, heads, known, upcoming)[:, : heads[0]]
        layers = _layers if self.fuses else _Transformers(heads[0])
        return _fused.qkv_apart(layers, write_cache, partial(self.product, matrix), x, heads, known)[0]

    def gated_qkv(
        self, matrix: Matrix, x: Tensor, heads: Sequence[int], norm_weight: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """The queries and their gates, for a matrix that gives a gate after each head's query. No fused plan skips those."""
        both, others = self.normed_product(matrix, x, norm_weight).tensor_split([matrix.heights[0]], 1)
        q, gates = both.unflatten(1, (heads[0], 2, -1)).unbind(2)
        known = _fused.Heads(**options, eps=self.eps, positions=self.positions)
        layers, y = _layers if self.fuses else _Transformers(heads[0]), torch.cat([q.flatten(1), others], 1)
        return _fused.qkv_apart(layers, write_cache, lambda rows: rows, y, heads, known)[0], gates

    def normed_product(self, matrix: Matrix, x: Tensor, norm_weight: Tensor) -> Tensor:
        if self._is_fused(matrix):
            return self._fused_linear(matrix, x, norm_weight=norm_weight, eps=self.eps)
        return self.product(matrix, _layers.norm(x, norm_weight, self.eps))

    def _fused_linear(self, matrix: Matrix, x: Tensor, **options: Any) -> Tensor:
        weights, upcoming = matrix.weights(x), matrix.upcoming(x)
        return _fused.fused_linear(
            x, weights, matrix.bias, precision=matrix.precision, prefetch=upcoming, **options
        )

    def gated(self, matrix: Matrix, x: Tensor, norm_weight: Tensor, activation: str) -> Tensor:
        """The gate of the product with the norm of x."""
        if self._is_fused(matrix):
            return self._fused_linear(matrix, x, norm_weight=norm_weight, eps=self.eps, activation=activation)
        layers, product = _layers if self.fuses else _Transformers(), partial(self.product, matrix)
        return _fused.linear_apart(layers, product, x, norm_weight, self.eps, activation, None)

    def add_product(self, residual: Tensor, matrix: Matrix, x: Tensor, norm_weight: Tensor | None) -> None:
        """Ends a branch with a product whose inputs the ranks share out, and in Gemma with a norm."""
        if self.ranks.count == 1 and norm_weight is None and self._is_fused(matrix):
            self._fused_linear(matrix, x, residual=residual)
        else:
            self.add(
                residual,
                self.product(matrix, x, torch.float32 if self.ranks.count > 1 else None),
                norm_weight,
            )

    def add(self, residual: Tensor, y: Tensor, norm_weight: Tensor | None = None) -> None:
        """Adds the sum of each rank's `y`."""
        if self.ranks.count > 1:
            y = self.ranks.sum(y.float()).to(residual.dtype)
        residual.add_(y if norm_weight is None else _layers.norm(y, norm_weight, self.eps))
