"""From floats to MLX's formats, and back."""

import math

from . import _native
from ._arrays import Array, convert, enter, leave, promote, refuse_stream, type_name
from ._scheme import Scheme, as_matrix


def quantize(
    w: Array,
    /,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: Array | None = None,
    stream: None = None,
) -> tuple[Array, ...]:
    """Quantize `w` along its last axis, to the bits that MLX's CPU back end gives.

    `mode` is "affine", "mxfp4", "mxfp8" or "nvfp4". Only affine has a choice of `group_size` (32, 64 or 128; 64
    by default) and of `bits` (1 to 6 or 8; 4 by default). `global_scale` is nvfp4's: the largest magnitude.

    Returns the packed uint32 codes and the scales, and for affine also the biases. To torch's autograd they are
    constants, as the result of `detach` is.
    """
    refuse_stream(stream)
    arrays, (floats, largest) = enter([w], [global_scale])
    scheme = Scheme.of(group_size, bits, mode)
    layout = scheme.layout(tuple(floats.shape), promote("w", arrays.dtype(floats)))
    (largest,) = scheme.global_scales(arrays, largest)
    planes = [arrays.empty(shape, dtype) for shape, dtype in layout]
    if math.prod(floats.shape):
        source, outputs = arrays.lend(as_matrix(floats)), [arrays.lend_output(plane) for plane in planes]
        arrays.wait()
        _native.quantize(arrays.device, scheme.format, source, largest, outputs)
    return tuple(convert(plane, w) for plane in planes)


def dequantize(
    w: Array,
    /,
    scales: Array,
    biases: Array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: Array | None = None,
    dtype: object = None,
    *,
    stream: None = None,
) -> Array:
    """The floats that `quantize`'s arrays stand for, with the bits that MLX's CPU back end gives.

    By default `dtype` is that of affine scales, float32 under a global scale, and otherwise bfloat16.
    """
    refuse_stream(stream)
    arrays, (*stored, largest) = enter([w, scales], [biases, global_scale])
    scheme = Scheme.of(group_size, bits, mode)
    planes, shape = scheme.read(arrays, *stored)
    (largest,) = scheme.global_scales(arrays, largest)
    usual = arrays.dtype(planes[1]) if mode == "affine" else "bfloat16" if largest is None else "float32"
    floats = arrays.empty(shape, usual if dtype is None else promote("dtype", type_name(dtype)))
    if math.prod(shape):
        sources = [arrays.lend(as_matrix(plane)) for plane in planes]
        arrays.wait()
        _native.dequantize(arrays.device, scheme.format, sources, largest, arrays.lend_output(floats))
    return leave(floats, w, scales, biases, global_scale)
