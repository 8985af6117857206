"""MLX's products, which take weights as they are stored."""

import math
import weakref
from collections.abc import Sequence

import numpy as np

from . import _native
from ._arrays import Array, Arrays, enter, finish, promote, refuse_stream
from ._quantize import quantize
from ._scheme import Scheme, as_matrix, as_stack
from ._weights import Unprepared, Weights, read, repack

# By the id of each array of codes that is still alive: a sign of what was prepared from it, and the result.
_prepared: dict[int, tuple[object, Weights, weakref.ref[Array]]] = {}


def _weights(w: Array, arrays: Arrays, scheme: Scheme, given: Sequence[Array], transpose: bool) -> Weights:
    """The CPU multiplies by codes that run along K as they are. Transposing the others takes far longer than a
    product of few rows, so the result is kept while the caller's `w` lives and a hash of all the arrays is the same.
    """
    form, planes = read(arrays, scheme, given, transpose)
    if arrays.gpu is None and transpose:
        return Unprepared(arrays, form, planes)
    if arrays.gpu is not None or not type(w).__weakrefoffset__:
        return repack(arrays, form, planes)
    key = id(w)
    sign = (
        form,
        arrays.device,
        _native.fingerprint(arrays.device, [arrays.lend(as_matrix(own)) for own in planes]),
    )
    known = _prepared.get(key)
    if known is None or known[0] != sign:
        forget = _prepared.pop
        known = _prepared[key] = (
            sign,
            repack(arrays, form, planes),
            weakref.ref(w, lambda _: forget(key, None)),
        )
    return known[1]


def _activations(arrays: Arrays, scheme: Scheme, x: Array, sides: Sequence[Array | None]) -> Array:
    """`x` in the type of the result."""
    others = [arrays.dtype(side) for side in sides if side is not None and scheme.mode == "affine"]
    return arrays.cast(x, promote("x", arrays.dtype(x), *others))


def _gather(
    arrays: Arrays,
    x: Array,
    weights: Weights,
    inputs: Array | None,
    experts: Array | None,
    precision: str | None,
) -> tuple[Array, Array, Array]:
    """The product, and the numbers of the expert and of the input of each of its matrices."""
    weights._check_input(x)
    if len(x.shape) < 2:
        raise ValueError(f"with a stack of weights, x must have 2 axes or more, not shape {tuple(x.shape)}")

    def numbers(name: str, given: Array | None, shape: Sequence[int]) -> Array:
        return arrays.count(math.prod(shape)).reshape(shape) if given is None else arrays.indices(name, given)

    both = numbers("rhs_indices", experts, weights.shape[:-2]), numbers("lhs_indices", inputs, x.shape[:-2])
    shape = np.broadcast_shapes(*(tuple(own.shape) for own in both))
    experts, inputs = (arrays.broadcast(own, shape).reshape(math.prod(shape), 1) for own in both)
    y = weights._route(arrays, as_stack(x), experts, inputs, x.shape[-2], precision)
    return y.reshape(*shape, *y.shape[1:]), experts, inputs


def quantized_matmul(
    x: Array,
    w: Array,
    /,
    scales: Array,
    biases: Array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    stream: None = None,
    precision: str | None = None,
) -> Array:
    """`x @ W.T`, or `x @ W` unless `transpose`, where W is what `dequantize` would give.

    The leading axes of `x` and of `w` broadcast. Affine promotes the types of `x`, `scales` and `biases`, and the
    other modes give that of `x`. `precision` is as in `Weights.matmul`, which is the faster way.
    """
    refuse_stream(stream)
    arrays, (rows, *given) = enter([x, w, scales], [biases, None])
    scheme = Scheme.of(group_size, bits, mode)
    rows, weights = (
        _activations(arrays, scheme, rows, given[1:]),
        _weights(w, arrays, scheme, given, transpose),
    )
    if len(weights.shape) > 2:
        y, *numbers = _gather(arrays, rows, weights, None, None, precision)
        return finish(y, "gather_qmm", x, weights, *numbers, scales, biases)
    return finish(weights.matmul(rows, precision=precision), "matmul", x, weights, None, scales, biases)


def gather_qmm(
    x: Array,
    w: Array,
    /,
    scales: Array,
    biases: Array | None = None,
    lhs_indices: Array | None = None,
    rhs_indices: Array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: Array | None = None,
    *,
    sorted_indices: bool = False,
    stream: None = None,
    precision: str | None = None,
) -> Array:
    """`quantized_matmul` of chosen matrices: entry t is the product of `x[lhs[t]]` and `W[rhs[t]]`.

    Indices count over all the leading axes of their operand, and broadcast against each other. Missing ones
    count up in the shape of those axes. Rows are always grouped by expert, so `sorted_indices` changes nothing.
    """
    refuse_stream(stream)
    arrays, (rows, *given, inputs, experts) = enter(
        [x, w, scales], [biases, global_scale, lhs_indices, rhs_indices]
    )
    scheme = Scheme.of(group_size, bits, mode)
    rows, weights = (
        _activations(arrays, scheme, rows, given[1:]),
        _weights(w, arrays, scheme, given, transpose),
    )
    y, *numbers = _gather(arrays, rows, weights, inputs, experts, precision)
    return finish(y, "gather_qmm", x, weights, *numbers, scales, biases, global_scale)


def qqmm(
    x: Array,
    w: Array,
    scales: Array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
    global_scale_x: Array | None = None,
    global_scale_w: Array | None = None,
    *,
    stream: None = None,
    precision: str | None = None,
) -> Array:
    """`x @ W.T` with `x` first quantized too, in the mode of the weights: "nvfp4", "mxfp4" or "mxfp8".

    nvfp4 takes both global scales or neither. Without `scales`, `w` is floats, and is quantized on the way.
    The gradient of `x` passes straight through its rounding.
    """
    refuse_stream(stream)
    arrays, (rows, codes, scales, *largest) = enter([x, w], [scales, global_scale_x, global_scale_w])
    scheme, dtype = Scheme.of(group_size, bits, mode), promote("x", arrays.dtype(rows))
    if mode == "affine":
        raise ValueError("qqmm takes the modes nvfp4, mxfp4 and mxfp8, not affine")
    if len(codes.shape) != 2:
        raise ValueError(f"qqmm takes weights of 2 axes, not shape {tuple(codes.shape)}")
    if (largest[0] is None) != (largest[1] is None):
        raise ValueError("qqmm takes both global scales or neither")
    if scales is None:
        if arrays.dtype(codes) == "uint32":
            raise ValueError("quantized weights need their scales")
        codes, scales = quantize(codes, mode=mode, global_scale=largest[1])
    weights = _weights(w, arrays, scheme, [codes, scales, None, largest[1]], True)
    weights._check_input(rows)
    if largest[0] is not None:
        scheme.check_global(arrays, largest[0])
        largest[0] = arrays.lend(largest[0].reshape(1))
    rounded = arrays.empty(rows.shape, dtype)
    source, target = arrays.lend(as_matrix(rows)), arrays.lend_output(as_matrix(rounded))
    _native.requantize(arrays.device, source, mode, largest[0], target, arrays.stream())
    y = weights.matmul(rounded, precision=precision)
    return finish(y, "matmul", x, weights, None, w, global_scale_x, global_scale_w)


def dense_linear(x: Array, weight: Array, bias: Array | None = None, precision: str | None = None) -> Array:
    """`x @ weight.T + bias` for plain floats `weight` `[N, K]`, in the type of x and with bits that no batch changes.

    It reads `weight` anew in each call, and has its gradient too, so it suits small matrices that are being trained.
    """
    arrays, (rows, matrix, offsets) = enter([x, weight], [bias])
    if len(matrix.shape) != 2 or rows.shape[-1:] != matrix.shape[1:]:
        raise ValueError(f"x {tuple(rows.shape)} must be [..., K] for weight {tuple(matrix.shape)}, [N, K]")
    promote("weight", arrays.dtype(matrix))
    y = arrays.empty((*rows.shape[:-1], matrix.shape[0]), promote("x", arrays.dtype(rows)))
    _native.multiply_dense(
        arrays.device,
        arrays.lend_rows(rows),
        arrays.lend(arrays.contiguous(matrix)),
        None if offsets is None else arrays.lend(offsets),
        arrays.lend_output(y),
        precision,
        arrays.stream(),
    )
    return finish(y, "dense_linear", x, weight, bias, precision)
