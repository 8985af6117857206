"""From rows of logits to choices and log-probabilities. A row's bits do not depend on the batch."""

import math

from . import _native
from ._arrays import Array, Arrays, enter, finish
from ._layers import check_rows
from ._scheme import as_matrix


def _largest(arrays: Arrays, x: Array) -> tuple[Array, Array]:
    """For each row, the place of its largest element, and that element's log-probability."""
    check_rows(arrays, x)
    rows = math.prod(x.shape[:-1])
    found = arrays.empty([rows], "int32"), arrays.empty([rows], "float32")
    outputs = list(map(arrays.lend_output, found))
    _native.rowwise(arrays.device, "argmax", [arrays.lend_rows(x)], outputs, [], arrays.stream())
    return found


def argmax(x: Array) -> tuple[Array, Array]:
    """The int32 place of the first of the largest elements along the last axis, and its float32 log-probability."""
    arrays, (rows,) = enter([x])
    return finish(tuple(own.reshape(rows.shape[:-1]) for own in _largest(arrays, rows)), "argmax", x)


def log_softmax(x: Array) -> Array:
    """`x - log(sum(exp(x)))` along the last axis, as float32."""
    arrays, (rows,) = enter([x])
    (best, peak), y = _largest(arrays, rows), arrays.empty(rows.shape, "float32")
    inputs = [arrays.lend(own) for own in (as_matrix(rows), best, peak[:, None])]
    _native.rowwise(
        arrays.device, "log_softmax", inputs, [arrays.lend_output(as_matrix(y))], [], arrays.stream()
    )
    return finish(y, "log_softmax", x)


def log_probabilities(x: Array, ids: Array) -> Array:
    """The elements of `log_softmax(x)` that `ids` name, with the same bits and without the memory for the others.

    For `x` `[..., V]`, `ids` and the result are `[...]`, or `[..., n]` for several in each row.
    """
    arrays, (rows, chosen) = enter([x, ids])
    best, peak = _largest(arrays, rows)
    if rows.shape[:-1] not in (chosen.shape, chosen.shape[:-1]):
        raise ValueError(f"ids {tuple(chosen.shape)} must have the leading axes of x {tuple(rows.shape)}")
    shape = len(best), 1 if chosen.shape == rows.shape[:-1] else chosen.shape[-1]
    y, table = arrays.empty((*shape, 1), "float32"), arrays.readable(as_matrix(rows))[:, None, :, None]
    inputs = table, best, peak[:, None, None], arrays.indices("ids", chosen).reshape(shape)
    lent = [arrays.lend_output(table), *map(arrays.lend, inputs[1:])]
    _native.rowwise(arrays.device, "log_probability", lent, [arrays.lend_output(y)], [], arrays.stream())
    return finish(y.reshape(chosen.shape), "log_probabilities", x, ids)


def top_k(x: Array, k: int, renormalize: bool = True) -> tuple[Array, Array]:
    """The int32 places of the `k` largest elements along the last axis, the largest first, and their float32 softmax.

    The softmax is over those `k` if `renormalize`, and otherwise over the whole row. This is how a router picks experts.
    """
    arrays, (rows,) = enter([x])
    check_rows(arrays, rows)
    if not 0 < k <= rows.shape[-1]:
        raise ValueError(f"k must be 1 to {rows.shape[-1]}, not {k}")
    found = tuple(arrays.empty((*rows.shape[:-1], k), dtype) for dtype in ("int32", "float32"))
    outputs = list(map(arrays.lend_output, found))
    _native.rowwise(arrays.device, "top_k", [arrays.lend_rows(rows)], outputs, [renormalize], arrays.stream())
    return finish(found, "top_k", x, k, renormalize)
