"""Row-wise operations, whose bits in other libraries can depend on the batch."""

from . import _native
from ._arrays import Array, enter, leave, promote, refuse_stream
from ._scheme import as_matrix


def _check_rows(x: Array) -> None:
    if not x.shape:
        raise ValueError("x must have an axis")


def rms_norm(x: Array, weight: Array | None, eps: float, *, stream: None = None) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, in float32 and rounded once."""
    refuse_stream(stream)
    arrays, (rows, gains) = enter([x], [weight])
    _check_rows(rows)
    dtype = promote("x and weight", *(arrays.dtype(own) for own in (rows, gains) if own is not None))
    gains = arrays.ones(rows.shape[-1], dtype) if gains is None else arrays.cast(gains, dtype)
    y = arrays.empty(rows.shape, dtype)
    source, target = arrays.lend(as_matrix(arrays.cast(rows, dtype))), arrays.lend_output(as_matrix(y))
    _native.rms_norm(arrays.device, source, arrays.lend(gains), eps, target, arrays.stream())
    return leave(y, x, weight)


def activate(x: Array, gelu: bool) -> Array:
    """SiLU, or GELU with tanh."""
    arrays, (rows,) = enter([x])
    _check_rows(rows)
    dtype, matrix = promote("x", arrays.dtype(rows)), as_matrix(rows)
    y, ones = (
        arrays.empty(rows.shape, dtype),
        arrays.broadcast(arrays.ones(rows.shape[-1], dtype), matrix.shape),
    )
    target = arrays.lend_output(as_matrix(y))
    _native.gate(arrays.device, arrays.lend(matrix), arrays.lend(ones), gelu, target, arrays.stream())
    return leave(y, x)
