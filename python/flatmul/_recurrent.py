"""The gated delta rule, and the short convolution before it.

Each has two forms. One continues sequences from their slots of a pool, which it writes. The other takes whole
sequences, keeps nothing, and has gradients.
"""

from collections.abc import Sequence

from . import _native
from ._arrays import Array, Arrays, enter, finish, gradients, is_torch, leave, promote
from ._caches import mark_written


def has_pool(name: str, pool: Array | None, slots: Array | None, positions: Array | None) -> bool:
    if not (pool is None) == (slots is None) == (positions is None):
        raise ValueError(f"{name}, slots and positions go together: give all three, or none")
    return pool is not None


def check_rollback(state: Array | None, log: Array | None, before: Array | None, after: Array | None) -> None:
    if not (log is None) == (before is None) == (after is None):
        raise ValueError("log, before and after go together: give all three, or none")
    if log is not None and state is None:
        raise ValueError("a log needs a state")


def _check_axes(arrays: Arrays, name: str, array: Array, *axes: str) -> str:
    """The float type of `array`."""
    if len(array.shape) != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], not of shape {tuple(array.shape)}")
    return promote(name, arrays.dtype(array))


def _lend_sequences(arrays: Arrays, numbers: Sequence[Array]) -> list[object]:
    pairs = zip(("starts", "slots", "positions"), numbers, strict=True)
    return [arrays.lend(arrays.indices(name, own)) for name, own in pairs]


def _whole_sequences(arrays: Arrays, starts: Array) -> list[Array]:
    """The starts, slots and positions of sequences that each begin here, in a slot of their own."""
    if len(starts.shape) != 1 or not len(starts):
        raise ValueError(f"starts must be [B + 1], not of shape {tuple(starts.shape)}")
    slots = arrays.count(len(starts) - 1)
    return [starts, slots, slots * 0]


def _zeros(arrays: Arrays, shape: Sequence[int], dtype: str) -> Array:
    array = arrays.empty(shape, dtype)
    array[...] = 0
    return array


def _output(arrays: Arrays, like: Array, y: Array | None, out: Array | None) -> Array:
    """`y` is the caller's `out` as an array of the call's library. The kernels skip rows that no sequence has."""
    if y is None:
        return _zeros(arrays, like.shape, arrays.dtype(like))
    if y.shape != like.shape:
        raise ValueError(f"out must have shape {tuple(like.shape)}, not {tuple(y.shape)}")
    if is_torch(out):
        gradients().check_output(out)
    return y


def _result(y: Array, out: Array | None, pools: Sequence[Array | None], sources: Sequence[Array]) -> Array:
    mark_written([*pools, out], sources)
    return leave(y, *sources) if out is None else out


def _convolve(
    arrays: Arrays, x: Array, weights: Array, history: Array, numbers: Sequence[Array], silu: bool, y: Array
) -> None:
    _native.short_convolution(
        arrays.device,
        [arrays.lend(x), arrays.lend(arrays.cast(weights, "float32"))],
        _lend_sequences(arrays, numbers),
        [arrays.lend_output(history), arrays.lend_output(y)],
        silu,
        arrays.stream(),
    )


def whole_convolution(x: Array, weights: Array, starts: Array, silu: bool, out: Array | None = None) -> Array:
    """`short_convolution` without a history."""
    arrays, (rows, taps, borders, y) = enter([x, weights, starts], [out])
    dtype, numbers = _check_axes(arrays, "x", rows, "T", "C"), _whole_sequences(arrays, borders)
    _check_axes(arrays, "weights", taps, "taps", "C")
    history = arrays.empty((len(numbers[1]), len(taps), rows.shape[1]), dtype)
    y = _output(arrays, rows, y, out)
    _convolve(arrays, rows, taps, history, numbers, silu, y)
    if out is not None:
        return _result(y, out, [], [x, weights])
    return finish(y, "short_convolution", x, weights, starts, silu)


def short_convolution(
    x: Array,
    weights: Array,
    starts: Array,
    *,
    silu: bool = False,
    history: Array | None = None,
    slots: Array | None = None,
    positions: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`y[t] = sum(weights[j] * x[t - (taps - 1) + j])` for each channel of `x` `[T, C]`, within each sequence.

    A token has the same bits however its sequence is cut into calls, and whatever else is in them.

    Args:
        weights: `[taps, C]`, with up to 8 taps. They are read as float32.
        starts: `[B + 1]`. Sequence b has the rows from `starts[b]` to `starts[b + 1]`.
        silu: whether SiLU follows.
        history: `[slots, R, C]` in the type of x, which keeps each sequence's last R inputs. R is at least `taps - 1`,
            and with n rows more a call may take back n tokens. Without it, each sequence starts here.
        slots: `[B]`, each sequence's slot of `history`, which no other has. -1 is padding, whose rows give zeros.
        positions: `[B]`, the position of its first row. At 0 it reads nothing from its slot.
        out: takes the result. Its rows that no sequence has stay as they are; without it they are zeros.
    """
    if not has_pool("history", history, slots, positions):
        return whole_convolution(x, weights, starts, silu, out)
    arrays, (rows, taps, pool, *numbers, y) = enter([x, weights, history, starts, slots, positions], [out])
    _check_axes(arrays, "x", rows, "T", "C")
    _check_axes(arrays, "weights", taps, "taps", "C")
    y = _output(arrays, rows, y, out)
    _convolve(arrays, rows, taps, pool, numbers, silu, y)
    return _result(y, out, [history], [x, weights])


def _check_heads(arrays: Arrays, q: Array, v: Array, decay: Array) -> None:
    """The native call holds the other inputs against these."""
    _check_axes(arrays, "q", q, "T", "key heads", "key size")
    _check_axes(arrays, "v", v, "T", "value heads", "value size")
    _check_axes(arrays, "decay", decay, "2", "value heads")


def _recur(
    arrays: Arrays,
    inputs: Sequence[Array],
    numbers: Sequence[Array],
    outputs: Sequence[Array],
    tiled_heads: bool,
    rollback: Sequence[Array] = (None, None, None),
) -> None:
    log, *counts = rollback
    lent = None
    if log is not None:
        pairs = zip(("before", "after"), counts, strict=True)
        lent = arrays.lend_output(log), [arrays.lend(arrays.indices(name, own)) for name, own in pairs]
    _native.delta_rule(
        arrays.device,
        [*map(arrays.lend, inputs[:5]), arrays.lend(arrays.cast(inputs[5], "float32"))],
        _lend_sequences(arrays, numbers),
        [*map(arrays.lend_output, outputs)],
        lent,
        tiled_heads,
        arrays.stream(),
    )


def whole_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    decay: Array,
    starts: Array,
    tiled_heads: bool,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`delta_rule` without a pool, and the state in which each sequence ends. No gradient passes through that."""
    sources = q, k, v, a, b, decay
    arrays, (*inputs, borders, y) = enter([*sources, starts], [out])
    _check_heads(arrays, inputs[0], inputs[2], inputs[5])
    numbers, (_, heads, size) = _whole_sequences(arrays, borders), inputs[2].shape
    # The kernels take no pool without a slot.
    state = _zeros(arrays, (max(len(numbers[1]), 1), heads, inputs[0].shape[2], size), "float32")
    y = _output(arrays, inputs[2], y, out)
    _recur(arrays, inputs, numbers, [state, y], tiled_heads)
    state = state[: len(numbers[1])]
    if out is not None:
        return _result(y, out, [], sources), state
    return finish((y, state), "delta_rule", *sources, starts, tiled_heads)


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    decay: Array,
    starts: Array,
    *,
    tiled_heads: bool = False,
    state: Array | None = None,
    slots: Array | None = None,
    positions: Array | None = None,
    log: Array | None = None,
    before: Array | None = None,
    after: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gated delta rule, which is the linear attention of Qwen3.5. The result is shaped like `v`.

    Each value head has a float32 state S, which starts as zeros. For each token in turn:

        k = k / sqrt(sum(k * k) + 1e-6);  q = q / sqrt(sum(q * q) + 1e-6) / sqrt(key size)
        S = S * exp(-exp(A_log) * softplus(a + dt_bias))
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        y = q @ S

    A token has the same bits in a prompt, a step and a block of drafts, whatever else is in the call.

    Args:
        q, k: `[T, key heads, key size]`. Sizes are multiples of 32, up to 256.
        v: `[T, value heads, value size]`, in the same type.
        a, b: `[T, value heads]`, in that type too.
        decay: `[2, value heads]`: `A_log`, and then `dt_bias`. It is read as float32.
        starts: `[B + 1]`. Sequence b has the rows from `starts[b]` to `starts[b + 1]`.
        tiled_heads: gives value head h the key head `h % key heads`. Otherwise neighbours share one.
        state: float32 `[slots, value heads, key size, value size]`, which is written. Without it, each sequence starts here.
        slots: `[B]`, each sequence's slot of `state`, which no other has. -1 is padding, whose rows give zeros.
        positions: `[B]`, the position of its first row. At 0 it reads nothing from its slot.
        log: float32 `[slots, R, value heads, key size + value size + 1]`. Tokens wait in it that may yet be taken back.
        before, after: `[B]`, with a log: how many tokens each state holds, and how many it is left with. The tokens from
            `before` up to the position are replayed. A call that leaves tokens in the log must end within R of `before`.
        out: takes the result. Its rows that no sequence has stay as they are; without it they are zeros.
    """
    sources = q, k, v, a, b, decay
    check_rollback(state, log, before, after)
    if not has_pool("state", state, slots, positions):
        return whole_delta_rule(*sources, starts, tiled_heads, out)[0]
    arrays, entered = enter([*sources, starts, slots, positions, state], [log, before, after, out])
    inputs, numbers, (pool, *rollback, y) = entered[:6], entered[6:9], entered[9:]
    _check_heads(arrays, inputs[0], inputs[2], inputs[5])
    y = _output(arrays, inputs[2], y, out)
    _recur(arrays, inputs, numbers, [pool, y], tiled_heads, rollback)
    return _result(y, out, [state, log], sources)
