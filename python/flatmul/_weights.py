"""Weights in a device's own layout."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from . import _checkpoints, _devices
from ._arrays import Array, Arrays, enter, finish, gradients, is_torch, leave, promote, type_name
from ._native import Adapter, multiply_unprepared
from ._native import Weights as NativeWeights
from ._scheme import Layout, Scheme, as_matrix, as_stack

if TYPE_CHECKING:
    from ._native import Lent, Routing

_SHORT_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Form:
    """All about weights but their elements."""

    scheme: Scheme | None
    layout: Layout
    transpose: bool
    global_scales: list[float | None]
    # The leading axes, and N and K of one matrix.
    stack: tuple[int, ...]
    n: int
    k: int
    # Of a layer from another tool's checkpoint, which has neither a scheme nor a layout.
    read_format: str | None = None

    @property
    def format(self) -> str:
        if self.read_format:
            return self.read_format
        return self.scheme.format if self.scheme else _SHORT_NAMES[self.layout[0][1]]


def read(
    arrays: Arrays, scheme: Scheme | None, given: Sequence[Array], transpose: bool
) -> tuple[Form, list[Array]]:
    """Checks w, the scales, the biases and the global scale. Dense weights have no scheme."""
    w, scales, biases, largest = given
    if not isinstance(transpose, bool | np.bool_):
        raise TypeError(f"transpose must be a bool, not {type(transpose).__name__}")
    if scheme:
        planes, shape = scheme.read(arrays, w, scales, biases)
    elif biases is not None or largest is not None or len(w.shape) < 2:
        raise ValueError("weights without scales are floats of 2 axes or more, and have nothing else")
    else:
        planes, shape = [arrays.cast(w, promote("weights without scales", arrays.dtype(w)))], tuple(w.shape)
    count = math.prod(shape[:-2])
    if not 0 < count <= 1 << 20:
        raise ValueError(f"weights are a stack of 1 to 2^20 matrices, not of shape {shape}")
    global_scales: list[float | None] = [None] * count
    if scheme:
        global_scales = scheme.global_scales(arrays, largest, count)
    n, k = shape[-2:] if transpose else shape[-2:][::-1]
    layout = [(tuple(plane.shape), arrays.dtype(plane)) for plane in planes]
    return Form(scheme, layout, transpose, global_scales, shape[:-2], n, k), planes


def repack(arrays: Arrays, form: Form, planes: Sequence[Array], adapter: Adapter | None = None) -> "Weights":
    stacks, stream = [arrays.lend(as_stack(plane)) for plane in planes], arrays.stream(lasting=True)
    arrays.wait()
    native = NativeWeights(
        arrays.device, form.format, stacks, form.global_scales, not form.transpose, stream, adapter
    )
    return wrap(native, arrays, [form], adapter)


class Weights:
    """Weights that `prepare` or `fuse` has repacked for one device. They never change, and threads may share them.

    A row of a product depends on its row of x and on these weights alone, whatever the batch. To torch's autograd
    they are frozen: gradients reach x and a bias.
    """

    _native: NativeWeights
    # Where they are, if not on the device of their arrays.
    _adapter: Adapter | None = None
    _arrays: Arrays
    _parts: list[Form]
    _stack: tuple[int, ...]
    _n: int
    _k: int

    def __init__(self, *_: object) -> None:
        raise TypeError("Weights come from `prepare` or `fuse`")

    def _describe(self, arrays: Arrays, parts: list[Form]) -> None:
        self._arrays, self._parts = arrays, parts
        self._stack, self._n, self._k = parts[0].stack, sum(part.n for part in parts), parts[0].k

    def _multiply(
        self,
        arrays: Arrays,
        x: Array,
        y: Array,
        bias: "Lent | None",
        precision: str | None,
        routing: "Routing",
    ) -> None:
        self._native.matmul(arrays.lend(x), arrays.lend_output(y), bias, precision, routing, arrays.stream())
        if self._adapter:
            for remark in self._adapter.new_remarks():
                warnings.warn(remark, RuntimeWarning, stacklevel=3)

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes of a stack of experts if it is one, and then N and K."""
        return (*self._stack, self._n, self._k)

    @property
    def widths(self) -> tuple[int, ...]:
        """N of each matrix that was fused."""
        return tuple(part.n for part in self._parts)

    def __repr__(self) -> str:
        form, gpu = self._parts[0], self._arrays.gpu
        place = "wgpu" if self._adapter else "cpu" if gpu is None else f"cuda:{gpu}"
        return (
            f"Weights({self.shape}, {form.layout[0][1] if len(form.layout) == 1 else form.format}, {place})"
        )

    def _check_input(self, x: Array) -> None:
        if not x.shape or x.shape[-1] != self._k:
            raise ValueError(f"x has shape {tuple(x.shape)}, and the weights have K = {self._k}")

    def matmul(
        self,
        x: Array,
        out: Array | None = None,
        precision: str | None = None,
        *,
        bias: Array | None = None,
        dtype: object = None,
    ) -> Array:
        """The product `[..., N]` of floats `x` `[..., K]` with these weights.

        `out` takes the result if it is given, in any float type. It must not overlap `x`. Otherwise the result
        has the type `dtype`, or that of `x`. `bias` `[N]` is added before it is rounded.

        `precision` is "exact" (the default for float32), "high" (the default for 16 bits) or "fast".
        Their relative errors are at most 1e-5, 4e-3 and, on a real model's activations, 0.25; "fast" typically
        has 1e-2. Activations below 1.2e-38, and products below 1e-35, may be flushed to zero.
        """
        arrays, rows, y, offsets, own = self._arrays, x, out, bias, self._arrays.kind
        # Arrays of the weights' own library need no conversion. The native call checks their device.
        alike = type(x) is own and (out is None or type(out) is own) and (bias is None or type(bias) is own)
        if not alike:
            arrays, (rows, y, offsets) = enter([x], [out, bias])
        into_tensor = out is not None and (own is not np.ndarray if alike else is_torch(out))
        if into_tensor:
            gradients().check_output(out)
        if self._stack:
            raise ValueError(f"these weights are a stack of experts, {self.shape}; use `gather`")
        self._check_input(rows)
        shape = (*rows.shape[:-1], self._n)
        if y is None:
            y = arrays.empty(
                shape, promote("x and dtype", arrays.dtype(rows) if dtype is None else type_name(dtype))
            )
        elif y.shape != shape:
            raise ValueError(f"out must have shape {shape}, not {tuple(y.shape)}")
        target = y
        if len(shape) != 2:
            rows, target = as_matrix(rows), arrays.flatten_output(y)
        self._multiply(arrays, rows, target, None if bias is None else arrays.lend(offsets), precision, None)
        if into_tensor:
            gradients().overwritten(out, (x, bias))
        if out is not None:
            return out
        return y if alike and own is np.ndarray else finish(y, "matmul", x, self, bias)

    def gather(
        self,
        x: Array,
        ids: Array,
        precision: str | None = None,
        *,
        bias: Array | None = None,
        skip_negative: bool = False,
    ) -> Array:
        """Each token's products with its experts, `[tokens, top, N]`, for a stack of weights.

        `ids` is `[tokens, top]`. `x` is `[tokens, K]`, or `[tokens, top, K]` with a row for each choice. `bias` is
        `[experts, N]`. With `skip_negative`, a negative id is no error: it gives zeros, and costs no product.
        """
        arrays, (rows, experts, offsets) = enter([x, ids], [bias])
        self._check_input(rows)
        if len(experts.shape) != 2 or tuple(rows.shape[:-1]) not in (tuple(ids.shape), tuple(ids.shape[:1])):
            raise ValueError(f"ids {tuple(ids.shape)} must be [tokens, top] for x {tuple(rows.shape)}")
        if offsets is not None:
            if tuple(offsets.shape) != self.shape[:-1]:
                raise ValueError(f"bias must have shape {self.shape[:-1]}, not {tuple(offsets.shape)}")
            offsets = arrays.lend(offsets.reshape(-1))
        experts = arrays.indices("ids", experts)
        if skip_negative:
            y = self._route_some(arrays, rows, experts, precision, offsets)
        else:
            rows = rows[:, None] if len(rows.shape) == 2 else rows
            y = self._route(arrays, rows, experts, None, experts.shape[1], precision, offsets)
        return finish(y, "gather", x, self, ids, bias)

    def _route(
        self,
        arrays: Arrays,
        x: Array,
        experts: Array,
        inputs: Array | None,
        rows: int,
        precision: str | None,
        bias: "Lent | None" = None,
    ) -> Array:
        y = arrays.empty((experts.shape[0], rows, self._n), promote("x", arrays.dtype(x)))
        inputs = None if inputs is None else arrays.lend(inputs)
        self._multiply(
            arrays, x, y, bias, precision, (math.prod(self._stack), arrays.lend(experts), inputs, None)
        )
        return y

    def _route_some(
        self, arrays: Arrays, x: Array, experts: Array, precision: str | None, bias: "Lent | None"
    ) -> Array:
        """The choices that are not negative are moved to the front, where a count on the device ends the product."""
        (tokens, top), choices = experts.shape, experts.reshape(-1)
        order = arrays.cast(choices < 0, "int32").argsort(stable=True)
        inputs = order // max(top, 1) if len(x.shape) == 2 else order
        numbers = choices[order], inputs, (choices >= 0).sum().reshape(1)
        ids, inputs, count = (arrays.lend(arrays.cast(own, "int32")) for own in numbers)
        front, y = (arrays.empty((tokens * top, self._n), promote("x", arrays.dtype(x))) for _ in range(2))
        front[...] = 0
        self._multiply(
            arrays, as_matrix(x), front, bias, precision, (math.prod(self._stack), ids, inputs, count)
        )
        y[order] = front
        return y.reshape(tokens, top, self._n)

    def lookup(self, ids: Array, dtype: object = "float32") -> Array:
        """The rows `[..., K]` that the integers `ids` name, dequantized to `dtype`. This is an embedding."""
        if self._adapter:
            raise NotImplementedError("weights on wgpu have no lookup")
        arrays, (numbers,) = enter([ids])
        y = arrays.empty((*numbers.shape, self._k), promote("dtype", type_name(dtype)))
        numbers = arrays.indices("ids", numbers).reshape(-1)
        self._native.lookup(arrays.lend(numbers), arrays.lend_output(y), arrays.stream())
        return leave(y, ids)

    def _prepared(self) -> "Weights":
        return self

    def export(self) -> tuple[Array, ...]:
        """The arrays that were prepared, bit for bit: tensors if those were torch's or on CUDA, and else NumPy's."""
        if len(self._parts) > 1:
            raise ValueError("fused weights cannot be exported; export those that they were made from")
        if self._parts[0].read_format:
            raise NotImplementedError(
                "another tool's layer cannot be exported; keep its checkpoint's tensors"
            )
        arrays = self._arrays
        planes = [arrays.empty(shape, dtype) for shape, dtype in self._parts[0].layout]
        arrays.wait()
        for index in range(math.prod(self._stack)):
            self._native.export(index, [arrays.lend_output(as_stack(plane)[index]) for plane in planes])
        return tuple(planes)


class Unprepared(Weights):
    """The caller's own arrays on the CPU, with codes along K, for MLX's products. Those have no bias."""

    def __init__(self, arrays: Arrays, form: Form, planes: Sequence[Array]) -> None:
        self._describe(arrays, [form])
        self._planes = planes
        self._lent = form.format, [arrays.lend(as_stack(plane)) for plane in planes], form.global_scales

    def _multiply(
        self,
        arrays: Arrays,
        x: Array,
        y: Array,
        bias: "Lent | None",
        precision: str | None,
        routing: "Routing",
    ) -> None:
        ids = routing[1:3] if routing else None
        multiply_unprepared(arrays.device, self._lent, arrays.lend(x), arrays.lend_output(y), precision, ids)

    def _prepared(self) -> Weights:
        return repack(self._arrays, self._parts[0], self._planes)


def wrap(native: NativeWeights, arrays: Arrays, parts: list[Form], adapter: Adapter | None) -> Weights:
    own = Weights.__new__(Weights)
    own._native, own._adapter = native, adapter
    own._describe(arrays, parts)
    return own


def prepare(
    w: Array,
    /,
    scales: Array | None = None,
    biases: Array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    global_scale: Array | None = None,
    quantization_config: object = None,
    device: str | None = None,
) -> Weights:
    """Repack the weight arguments of `quantized_matmul` once, for the device that they are on.

    The result holds its own copy, which is a constant to torch's autograd. Leading axes make it a stack of experts,
    with one `global_scale` for all or one for each. Without `scales`, `w` is floats that stay as they are.

    With the `quantization_config` of an AWQ, GPTQ, auto-round, compressed-tensors, FP8 or ModelOpt checkpoint, `w` is
    a dict of one layer's tensors by the last part of their names, such as "qweight". A list of those is a stack of
    experts. Nothing is requantized. A "bias" among them is not read: pass it to `matmul`.

    With `device="wgpu"`, arrays of the host's are kept on a Metal or Vulkan GPU. Each product then copies its
    arrays there, waits, and copies the result back.
    """
    if quantization_config is not None:
        others = scales, biases, group_size, bits, global_scale
        if any(own is not None for own in others) or transpose is not True or mode != "affine":
            raise TypeError("with a quantization_config, prepare takes no other argument than w and device")
        arrays, native, stack = _checkpoints.read(w, quantization_config, device)
        name, rows, k = native.describe()
        form = Form(None, [], True, [], stack, rows // math.prod(stack), k, name)
        return wrap(native, arrays, [form], _devices.adapter(device, arrays.gpu))
    if isinstance(w, Mapping):
        raise TypeError("a dict of tensors needs a quantization_config")
    arrays, given = enter([w], [scales, biases, global_scale])
    scheme = None if scales is None else Scheme.of(group_size, bits, mode)
    return repack(arrays, *read(arrays, scheme, given, transpose), _devices.adapter(device, arrays.gpu))


def fuse(*weights: Weights) -> Weights:
    """Matrices of one format and K, such as Q, K and V, as one whose product has theirs side by side.

    That takes one launch. `widths` says where to cut the result.
    """
    if not weights or not all(isinstance(own, Weights) for own in weights):
        raise TypeError("fuse takes one or more results of `prepare`")
    arrays, adapter = weights[0]._arrays, weights[0]._adapter
    places = {(own._arrays.gpu, own._adapter is None) for own in weights}
    if len(places) > 1 or any(own._stack or len(own._parts) > 1 for own in weights):
        raise ValueError(f"fuse takes single matrices on one device, not {weights}")
    arrays.wait()
    native = NativeWeights.fuse([own._native for own in weights], arrays.stream(lasting=True))
    return wrap(native, arrays, [own._parts[0] for own in weights], adapter)
