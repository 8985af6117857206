"""Row-wise operations, whose bits in other libraries can depend on the batch. Each works in float32 and rounds once."""

from collections.abc import Sequence

from . import _native
from ._arrays import Array, Arrays, enter, finish, promote, refuse_stream

# Each activation is `x * sigmoid(a * x + b * x ** 3)`, with these a and b.
_ACTIVATIONS = {"silu": (1.0, 0.0), "gelu": (1.5957692, 0.044715 * 1.5957692)}


def check_rows(arrays: Arrays, x: Array) -> str:
    """The float type of `x`."""
    if not x.shape:
        raise ValueError("x must have an axis")
    return promote("x", arrays.dtype(x))


def _check_alike(names: str, one: Array, other: Array) -> None:
    if one.shape != other.shape or one.dtype != other.dtype:
        found = " and ".join(f"{own.dtype} {tuple(own.shape)}" for own in (one, other))
        raise ValueError(f"{names} must have one type and shape, not {found}")


def _by_rows(
    arrays: Arrays, name: str, rows: Sequence[Array], others: Sequence[Array], scalars: Sequence[float]
) -> Array:
    """The result of the native operation `name`, which is shaped like each of `rows`."""
    y = arrays.empty(rows[0].shape, check_rows(arrays, rows[0]))
    inputs = [*map(arrays.lend_rows, rows), *map(arrays.lend, others)]
    _native.rowwise(arrays.device, name, inputs, [arrays.lend_output(y)], scalars, arrays.stream())
    return y


def _by_kernel(
    arrays: Arrays, name: str, rows: Sequence[Array], others: Sequence[Array], scalars: Sequence[float]
) -> Array:
    """`_by_rows`, for one of the binding's own kernels. Those broadcast, so all arrays keep their axes."""
    y = arrays.empty(rows[0].shape, check_rows(arrays, rows[0]))
    target = y
    if len(y.shape) > 4:
        rows, target = [own.reshape(-1, own.shape[-1]) for own in rows], arrays.flatten_output(y)
    inputs = [*map(arrays.lend, rows), *map(arrays.lend, others)]
    _native.rowwise(arrays.device, name, inputs, [arrays.lend_output(target)], scalars, arrays.stream())
    return y


def rms_norm(x: Array, weight: Array | None, eps: float, *, stream: None = None) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, in float32 and rounded once."""
    refuse_stream(stream)
    arrays, (rows, gains) = enter([x], [weight])
    if not rows.shape:
        raise ValueError("x must have an axis")
    dtype = promote("x and weight", *(arrays.dtype(own) for own in (rows, gains) if own is not None))
    gains = arrays.ones(rows.shape[-1], dtype) if gains is None else arrays.cast(gains, dtype)
    y = _by_rows(arrays, "rms_norm", [arrays.cast(rows, dtype)], [gains], [eps])
    return finish(y, "rms_norm", x, weight, eps)


def norm(x: Array, weight: Array, eps: float) -> Array:
    """`rms_norm` in the type of x, whatever that of `weight`. With a weight `[H, D]`, x is `[T, H, D]`."""
    arrays, (rows, gains) = enter([x, weight])
    if len(gains.shape) != 2:
        return finish(_by_rows(arrays, "rms_norm", [rows], [gains], [eps]), "rms_norm", x, weight, eps)
    y = arrays.copy(rows)
    _native.rowwise(
        arrays.device, "head_norm", [arrays.lend(gains)], [arrays.lend_output(y)], [eps], arrays.stream()
    )
    return finish(y, "rms_norm", x, weight, eps)


def add(a: Array, b: Array) -> Array:
    """`a + b`, for floats of one type and shape."""
    arrays, both = enter([a, b])
    _check_alike("a and b", *both)
    return finish(_by_kernel(arrays, "add", both, [], []), "add", a, b)


def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """The RMS norm of `x + residual`, and that sum. Both have the type of x."""
    total = add(x, residual)
    return norm(total, weight, eps), total


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, in the type of x."""
    arrays, (rows, *others) = enter([x, weight, bias])
    if any(own.shape != rows.shape[-1:] for own in others):
        found = [tuple(own.shape) for own in others]
        raise ValueError(f"weight and bias must be [C] for x {tuple(rows.shape)}, not {found}")
    return finish(_by_kernel(arrays, "layer_norm", [rows], others, [eps]), "layer_norm", x, weight, bias, eps)


def check_activation(activation: str, *others: str) -> None:
    if activation not in (*_ACTIVATIONS, *others):
        known = ", ".join(map(repr, (*_ACTIVATIONS, *others)))
        raise ValueError(f"the activation is one of {known}, not {activation!r}")


def activate(x: Array, activation: str = "silu") -> Array:
    """The `activation` of each element: "silu", "sigmoid", or "gelu", which is the form with tanh."""
    check_activation(activation, "sigmoid")
    arrays, rows = enter([x])
    if activation == "sigmoid":
        y = _by_kernel(arrays, "sigmoid", rows, [], [])
    else:
        y = _by_kernel(arrays, "activate", rows, [], _ACTIVATIONS[activation])
    return finish(y, "activate", x, activation)


def gate(gate: Array, up: Array, activation: str = "silu", alpha: float = 1.702, limit: float = 7.0) -> Array:
    """`activate(gate) * up`, for floats of one type and shape.

    The activation "gpt-oss" is `g * sigmoid(alpha * g) * (u + 1)`, where g is `gate` up to `limit`, and u is `up`
    within `limit` of zero.
    """
    check_activation(activation, "gpt-oss")
    arrays, both = enter([gate, up])
    _check_alike("gate and up", *both)
    if activation == "gpt-oss":
        y = _by_kernel(arrays, "clamped_gate", both, [], [alpha, limit])
    else:
        y = _by_rows(arrays, "gate", both, [], [activation == "gelu"])
    return finish(y, "gate", gate, up, activation, alpha, limit)


def rope(x: Array, positions: Array, table: Array, adjacent: bool = False) -> Array:
    """`x` `[T, H, D]`, with the first R elements of each head rotated to the integer `positions` `[T]`.

    `table` is float32 `[P, R]`: for each position, R / 2 cosines and then R / 2 sines. Element i is paired with
    `i + R / 2`, or with its neighbour if `adjacent`.
    """
    arrays, (rows, places, angles) = enter([x, positions, table])
    check_rows(arrays, rows)
    y, inputs = arrays.copy(rows), [arrays.lend(arrays.positions(places)), arrays.lend(angles)]
    _native.rowwise(arrays.device, "rope", inputs, [arrays.lend_output(y)], [adjacent], arrays.stream())
    return finish(y, "rope", x, positions, table, adjacent)


def hadamard(x: Array, factors: Array, block: int, inverse: bool = False) -> Array:
    """The Walsh-Hadamard transform of each `block` of `factors * x` along the last axis, for weights in a rotated basis.

    Its matrix is `(-1) ** popcount(i & j) / sqrt(block)`, and a block is a power of two from 32 to 4,096. With `inverse`
    the factors come after the transform, which undoes one whose factors were the same signs.
    """
    arrays, (rows, signs) = enter([x, factors])
    if block < 0:
        raise ValueError(f"a block is a power of two from 32 to 4096, not {block}")
    y = arrays.empty(rows.shape, check_rows(arrays, rows))
    inputs = [arrays.lend_rows(rows), arrays.lend(arrays.cast(signs, "float32"))]
    _native.hadamard(arrays.device, inputs, arrays.lend_output(y), block, inverse, arrays.stream())
    return finish(y, "hadamard", x, factors, block, inverse)


def weighted_sum(x: Array, weights: Array) -> Array:
    """`sum(weights[t, i] * x[t, i])` over i, in that order, for `x` `[T, top, C]` and `weights` `[T, top]`."""
    arrays, (terms, factors) = enter([x, weights])
    if len(terms.shape) != 3:
        raise ValueError(f"x must be [tokens, top, C], not of shape {tuple(terms.shape)}")
    y = arrays.empty((terms.shape[0], terms.shape[2]), check_rows(arrays, terms))
    inputs = [arrays.lend(terms), arrays.lend(arrays.cast(factors, "float32"))]
    _native.rowwise(arrays.device, "weighted_sum", inputs, [arrays.lend_output(y)], [], arrays.stream())
    return finish(y, "weighted_sum", x, weights)
