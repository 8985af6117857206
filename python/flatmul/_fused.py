"""Products with the operations around them: the fused plans, and a layer of experts.

A fused call has the bits of its separate operations. So where autograd records, those run in its place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _caches, _layers, _native
from ._arrays import Array, Arrays, enter, gradients, is_torch, leave
from ._caches import Cache
from ._weights import Weights


def _is_tracked(*arguments: Array | None) -> bool:
    return is_torch(arguments[0]) and gradients().is_tracked(arguments)


def _check(arrays: Arrays, x: Array, weights: Weights) -> str:
    """The float type of `x`."""
    if not isinstance(weights, Weights):
        raise TypeError(f"weights must come from `prepare` or `fuse`, not be a {type(weights).__name__}")
    if weights._adapter or weights._stack:
        raise NotImplementedError(f"a fused product takes one matrix on the CPU or on CUDA, not {weights}")
    weights._check_input(x)
    return _layers.check_rows(arrays, x)


def _upcoming(prefetch: Weights | None) -> _native.Weights | None:
    if prefetch is not None and not isinstance(prefetch, Weights):
        raise TypeError(f"prefetch must come from `prepare` or `fuse`, not be a {type(prefetch).__name__}")
    return None if prefetch is None else prefetch._native


def check_epilogue(outputs: int, activation: str | None, residual: Array | None) -> None:
    if activation is not None:
        _layers.check_activation(activation)
        if residual is not None:
            raise ValueError("a fused product has an activation or a residual, not both")
        if outputs % 2:
            raise ValueError(f"a gate takes an even number of outputs, not {outputs}")


def linear_apart(
    layers: Any,
    product: Callable[[Array], Array],
    x: Array,
    norm_weight: Array | None,
    eps: float,
    activation: str | None,
    residual: Array | None,
) -> Array:
    """`fused_linear` by the separate operations of the module `layers`, for tensors."""
    y = product(x if norm_weight is None else layers.norm(x, norm_weight, eps))
    if activation is not None:
        return layers.gate(*y.chunk(2, -1), activation)
    return y if residual is None else residual.copy_(layers.add(y, residual))


def fused_linear(
    x: Array,
    weights: Weights,
    bias: Array | None = None,
    *,
    norm_weight: Array | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    residual: Array | None = None,
    precision: str | None = None,
    prefetch: Weights | None = None,
) -> Array:
    """`weights.matmul(x)` with an RMS norm of x before it, and with a gate or a residual after it, in few launches.

    Args:
        norm_weight: `[K]`, for the norm. `eps` is its epsilon.
        activation: "silu" or "gelu". The result is then `gate` of the product's first half and its second.
        residual: `[..., N]`. The product is added to it in place, and it is the result.
        prefetch: the weights of the next product, which a GPU may start to load. It changes no result.
    """
    arrays, (rows, offsets, gains, y) = enter([x], [bias, norm_weight, residual])
    dtype, outputs = _check(arrays, rows, weights), weights.shape[-2]
    check_epilogue(outputs, activation, residual)
    shape = (*rows.shape[:-1], outputs if activation is None else outputs // 2)
    if y is not None and y.shape != shape:
        raise ValueError(f"residual must have shape {shape}, not {tuple(y.shape)}")
    if _is_tracked(x, bias, norm_weight, residual):

        def product(normed: Array) -> Array:
            return weights.matmul(normed, precision=precision, bias=bias)

        return linear_apart(_layers, product, x, norm_weight, eps, activation, residual)
    y = arrays.empty(shape, dtype) if y is None else y
    _native.multiply_fused(
        weights._native,
        arrays.lend_rows(rows),
        arrays.lend_output(y),
        None if bias is None else arrays.lend(offsets),
        None if gains is None else (arrays.lend(gains), eps),
        activation or ("" if residual is None else "residual"),
        None,
        precision,
        _upcoming(prefetch),
        arrays.stream(),
    )
    if residual is None:
        return leave(y, x)
    _caches.mark_written([residual], [x])
    return residual


class Heads(NamedTuple):
    """The options of `fused_qkv`."""

    norm_weight: Array | None = None
    eps: float = 1e-6
    head_weights: Array | None = None
    positions: Array | None = None
    table: Array | None = None
    adjacent: bool = False
    key_cache: Cache | None = None
    value_cache: Cache | None = None
    slots: Array | None = None
    key_scale: float = 1.0
    value_scale: float = 1.0
    precision: str | None = None

    def head_size(self, x: Array, outputs: int, heads: Sequence[int]) -> int:
        """It also checks that the options go together."""
        if len(x.shape) != 2:
            raise ValueError(f"x must be [tokens, K], not of shape {tuple(x.shape)}")
        if len(heads) != 3 or min(heads) < 0 or not sum(heads) or outputs % sum(heads):
            raise ValueError(f"heads must count those of Q, K and V in {outputs} outputs, and is {heads}")
        if (self.positions is None) != (self.table is None):
            raise ValueError("rope takes both positions and table")
        if not (self.key_cache is None) == (self.value_cache is None) == (self.slots is None):
            raise ValueError("the write to the cache takes key_cache, value_cache and slots")
        return outputs // sum(heads)


def split_heads(y: Array, heads: Sequence[int]) -> tuple[Array, Array, Array]:
    return y[:, : heads[0]], y[:, heads[0] : heads[0] + heads[1]], y[:, heads[0] + heads[1] :]


def qkv_apart(
    layers: Any,
    write_cache: Callable[..., None],
    product: Callable[[Array], Array],
    x: Array,
    heads: Sequence[int],
    options: Heads,
) -> tuple[Array, Array, Array]:
    """`fused_qkv` by the separate operations of the module `layers`, for tensors."""
    y = linear_apart(layers, product, x, options.norm_weight, options.eps, None, None)
    turned, v = y.unflatten(1, (sum(heads), -1)).split([heads[0] + heads[1], heads[2]], 1)
    if options.head_weights is not None:
        turned = layers.norm(turned, options.head_weights, options.eps)
    if options.table is not None:
        turned = layers.rope(turned, options.positions, options.table, options.adjacent)
    q, k, _ = split_heads(turned, heads)
    if options.slots is not None:
        write_cache(k, options.key_cache, options.slots, scale=options.key_scale)
        write_cache(v, options.value_cache, options.slots, scale=options.value_scale)
    return q, k, v


def qkv(
    x: Array,
    weights: Weights,
    bias: Array | None,
    heads: Sequence[int],
    options: Heads,
    prefetch: Weights | None = None,
) -> Array:
    """All the heads of `fused_qkv`, as one array."""
    caches = *_caches.planes(options.key_cache), *_caches.planes(options.value_cache)
    optional = (
        bias,
        options.norm_weight,
        options.head_weights,
        options.positions,
        options.table,
        options.slots,
    )
    arrays, (rows, offsets, gains, head_gains, positions, table, slots, *planes) = enter(
        [x], [*optional, *caches]
    )
    dtype, outputs = _check(arrays, rows, weights), weights.shape[-2]
    size, written = options.head_size(rows, outputs, heads), None
    if slots is not None:
        keys = _caches.lend_cache(arrays, planes[:3], options.key_scale, written=True)
        values = _caches.lend_cache(arrays, planes[3:], options.value_scale, written=True)
        written = keys, values, _caches.lend_slots(arrays, slots)
    head_norm = None if head_gains is None else (arrays.lend(head_gains), options.eps)
    rope = (
        None
        if table is None
        else (arrays.lend(arrays.positions(positions)), arrays.lend(table), options.adjacent)
    )
    y = arrays.empty((len(rows), outputs), dtype)
    _native.multiply_fused(
        weights._native,
        arrays.lend(rows),
        arrays.lend_output(y),
        None if bias is None else arrays.lend(offsets),
        None if gains is None else (arrays.lend(gains), options.eps),
        "",
        ([*heads, size], head_norm, rope, written),
        options.precision,
        _upcoming(prefetch),
        arrays.stream(),
    )
    _caches.mark_written(caches, [x])
    return leave(y.reshape(len(rows), sum(heads), size), x)


def fused_qkv(
    x: Array,
    weights: Weights,
    bias: Array | None = None,
    *,
    heads: Sequence[int],
    prefetch: Weights | None = None,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """The queries, keys and values `[T, heads, D]` of `x` `[T, K]`, ready for attention, in few launches.

    Args:
        weights: those of Q, K and V, fused in that order.
        heads: how many each of the three has.
        norm_weight: `[K]`, for an RMS norm of x. `eps` is its epsilon, 1e-6 by default.
        head_weights: `[query heads + key heads, D]`, for an RMS norm of each of those heads, with the same `eps`.
        positions, table, adjacent: as `rope` takes them, to rotate those heads next.
        key_cache, value_cache, slots: as `write_cache` takes them, to store the keys and values last.
        key_scale, value_scale: those of FP8 caches.
        precision: as in `Weights.matmul`.
        prefetch: as in `fused_linear`.
    """
    known = Heads(**options)
    if not _is_tracked(x, bias, known.norm_weight, known.head_weights):
        return split_heads(qkv(x, weights, bias, heads, known, prefetch), heads)
    known.head_size(x, weights.shape[-2], heads)

    def product(normed: Array) -> Array:
        return weights.matmul(normed, precision=known.precision, bias=bias)

    return qkv_apart(_layers, _caches.write_cache, product, x, heads, known)


def mix(
    layers: Any,
    products: Sequence[Callable[[Array, Array], Array]],
    x: Array,
    ids: Array,
    weights: Array,
    gate: tuple[str, float, float],
) -> Array:
    """`experts` by the operations of the module `layers`. Each of the two `products` takes rows and their experts."""
    both = products[0](x, ids)
    half = both.shape[-1] // 2
    return layers.weighted_sum(
        products[1](layers.gate(both[..., :half], both[..., half:], *gate), ids), weights
    )


def experts(
    x: Array,
    gate_up: Weights,
    down: Weights,
    ids: Array,
    weights: Array,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    skip_negative: bool = False,
    precision: str | None = None,
) -> Array:
    """A mixture of experts: for each row of `x` `[T, K]`, the weighted sum of its experts' `down(gate(gate_up(x)))`.

    Args:
        gate_up: a stack `[E, 2 I, K]`, in which each expert has the rows of its gate and then those of its up.
        down: a stack `[E, N, I]`.
        ids, weights: `[T, top]`, as `top_k` gives them. The terms are added in that order.
        activation, alpha, limit: as `gate` takes them.
        skip_negative: leaves out the terms whose id is negative, such as those of another rank's experts.
    """

    def product(stack: Weights, bias: Array | None) -> Callable[[Array, Array], Array]:
        return lambda rows, chosen: stack.gather(
            rows, chosen, precision, bias=bias, skip_negative=skip_negative
        )

    products = product(gate_up, gate_up_bias), product(down, down_bias)
    return mix(_layers, products, x, ids, weights, (activation, alpha, limit))
