"""Seeded calls, legal and illegal, against MLX's CPU back end."""

import inspect
import re

import flatmul
import mlx.core as mx
import numpy as np
import pytest
from common import BF16, FLOATS, assert_close, assert_same, normal

THEIRS = {
    name: getattr(mx, name, None) or getattr(mx.fast, name)
    for name in [
        "quantize",
        "dequantize",
        "quantized_matmul",
        "gather_qmm",
        "qqmm",
        "scaled_dot_product_attention",
        "rms_norm",
    ]
}
seeds = pytest.mark.parametrize("seed", range(60))


def to_mlx(value, widen=False):
    if not isinstance(value, np.ndarray):
        return value
    array = mx.array(value.view("uint16")).view(mx.bfloat16) if value.dtype == BF16 else mx.array(value)
    return array.astype(mx.float32) if widen and value.dtype in FLOATS else array


def to_numpy(array):
    return np.array(array.view(mx.uint16)).view(BF16) if array.dtype == mx.bfloat16 else np.array(array)


def mlx(name, *arguments, widen=False, **options):
    options = {key: to_mlx(value, widen) for key, value in options.items()}
    result = THEIRS[name](*(to_mlx(value, widen) for value in arguments), **options)
    return [to_numpy(array) for array in result] if isinstance(result, list | tuple) else to_numpy(result)


def compare(name, *arguments, **options):
    """The type is MLX's, and the values are those that it gives in float32."""
    got = getattr(flatmul, name)(*arguments, **options)
    assert got.dtype == mlx(name, *arguments, **options).dtype
    assert_close(got, mlx(name, *arguments, widen=True, **options))


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def floats(self, *shape, dtype=None):
        return normal(self.rng, *shape, dtype=self.pick(*FLOATS) if dtype is None else dtype)

    def scheme(self):
        affine = {"group_size": self.pick(None, 32, 64, 128), "bits": self.pick(None, 1, 2, 3, 4, 5, 6, 8)}
        return self.pick(affine, affine, affine, {"mode": "mxfp4"}, {"mode": "mxfp8"}, {"mode": "nvfp4"})

    def broadcasting(self, shape):
        return [self.pick(1, size) for size in shape[self.rng.integers(len(shape) + 1) :]]

    def weights(self, *stack):
        """The arrays, their options and K."""
        scheme, transpose, rows, columns = (
            self.scheme(),
            self.pick(True, False),
            self.pick(1, 7, 40),
            self.pick(128, 384),
        )
        planes = mlx("quantize", self.floats(*stack, rows, columns), **scheme)
        return planes, {**scheme, "transpose": transpose}, columns if transpose else rows


@pytest.mark.parametrize("name", THEIRS)
def test_arguments_are_mlxs_and_ours_are_keyword_only(name):
    head, scope = THEIRS[name].__doc__.splitlines()[0], {}
    exec(f"def {re.sub(r': [^,=)]+| -> .*', '', head)}: pass", scope)  # noqa: S102
    theirs, ours = (
        inspect.signature(function).parameters for function in (scope[name], getattr(flatmul, name))
    )
    facts = [[(own.name, own.kind, own.default) for own in side.values()] for side in (theirs, ours)]
    assert facts[1][: len(theirs)] == facts[0]
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in facts[1][len(theirs) :])


@seeds
def test_quantize_and_dequantize(seed):
    draw = Draw(seed)
    scheme, w = draw.scheme(), draw.floats(*draw.pick([], [3], [2, 1]), draw.pick(1, 5), draw.pick(128, 256))
    planes = flatmul.quantize(w, **scheme)
    for ours, theirs in zip(planes, mlx("quantize", w, **scheme), strict=True):
        assert_same(ours, theirs)
    dtype = draw.pick(None, mx.float32, mx.float16, mx.bfloat16)
    assert_same(
        flatmul.dequantize(*planes, **scheme, dtype=dtype), mlx("dequantize", *planes, **scheme, dtype=dtype)
    )


@seeds
def test_quantized_matmul(seed):
    draw = Draw(seed)
    stack = draw.pick([], [], [3], [2, 1])
    planes, options, k = draw.weights(*stack)
    rows = (
        [*draw.pick([2, 3], [3], [1]), draw.pick(1, 9)] if stack else draw.pick([], [0], [1], [70], [2, 3, 5])
    )
    compare("quantized_matmul", draw.floats(*rows, k), *planes, **options)


@seeds
def test_gather_qmm(seed):
    draw = Draw(seed)
    stack, inputs, shape = draw.pick([3], [2, 3]), draw.pick([3], [2, 1]), [4, 2, 3]
    planes, options, k = draw.weights(*stack)
    for name, counted in draw.pick(*[[("lhs", inputs)], [("rhs", stack)], [("lhs", inputs), ("rhs", stack)]]):
        numbers = draw.rng.integers(np.prod(counted), size=draw.broadcasting(shape))
        options[f"{name}_indices"] = np.asarray(numbers, draw.pick("uint32", "int32", "int64", "uint8"))
    compare("gather_qmm", draw.floats(*inputs, draw.pick(1, 5), k), *planes, **options)


@pytest.mark.parametrize("seed", range(16))
def test_qqmm(seed):
    draw = Draw(seed)
    mode, x, w = (
        draw.pick("nvfp4", "nvfp4", "mxfp4", "mxfp8"),
        draw.floats(*draw.pick([], [3], [2, 4]), 64, dtype="float32"),
        draw.floats(8, 64),
    )
    largest = [
        np.array(np.abs(own).max(), "float32") if mode == "nvfp4" and seed % 2 else None for own in (x, w)
    ]
    planes, options = (
        mlx("quantize", w, mode=mode, global_scale=largest[1]),
        {"mode": mode, "global_scale_x": largest[0], "global_scale_w": largest[1]},
    )
    compare("qqmm", x, *planes, **options)
    assert_same(flatmul.qqmm(x, w, **options), flatmul.qqmm(x, *planes, **options))


@seeds
def test_attention(seed):
    draw = Draw(seed)
    batch, kv_heads, queries, size = (
        draw.pick(1, 2),
        draw.pick(1, 2),
        draw.pick(1, 4, 17),
        draw.pick(8, 33, 64),
    )
    heads, keys, dtype = kv_heads * draw.pick(1, 3), queries + draw.pick(0, 1, 90), draw.pick(*FLOATS)
    q = draw.floats(batch, heads, queries, size, dtype=dtype)
    k, v = (
        draw.floats(batch, kv_heads, keys, own, dtype=draw.pick(dtype, dtype, None))
        for own in (size, draw.pick(size, 20))
    )
    shape = draw.broadcasting([batch, heads, queries, keys])
    visible = np.asarray(draw.rng.random(shape) < 0.7)
    mask = draw.pick(None, "causal", visible, np.asarray(draw.floats(*shape, dtype=dtype)))
    # Without a sink, MLX's back ends disagree on a query that sees no key.
    sinks = draw.floats(heads, dtype=dtype) if mask is visible or seed % 3 == 0 else None
    compare(
        "scaled_dot_product_attention",
        q,
        k,
        v,
        scale=size**-0.5,
        mask=mask,
        sinks=sinks,
        window_size=draw.pick(-1, -1, 1, 5),
    )


@pytest.mark.parametrize("seed", range(8))
def test_rms_norm(seed):
    draw = Draw(seed)
    compare(
        "rms_norm",
        draw.floats(*draw.pick([], [2, 3]), 70),
        draw.pick(None, draw.floats(70), draw.floats(70)),
        1e-5,
    )


def test_mlx_arrays_come_back_as_mlx_arrays():
    w, x = (to_mlx(Draw(rows).floats(rows, 64, dtype=BF16)) for rows in (8, 2))
    planes = flatmul.quantize(w)
    assert all(mx.array_equal(ours, theirs) for ours, theirs in zip(planes, mx.quantize(w), strict=True))
    y = flatmul.quantized_matmul(x, *planes)
    assert isinstance(y, mx.array) and y.dtype == mx.bfloat16
    assert_same(to_numpy(y), flatmul.quantized_matmul(to_numpy(x), *map(to_numpy, planes)))


ILLEGAL = """
quantize(ints(w)); quantize(w[0]); quantize(w[:, :96]); quantize(w, bits=7); quantize(w, bits=-1); quantize(w, 16)
quantize(w, bits=4.0); quantize(w, mode="int4"); quantize(w, mode=None); quantize(w, 64, mode="mxfp4"); quantize(None)
quantize([[1.0]]); quantize(w, global_scale=g); quantize(w, mode="nvfp4", global_scale=3.0)
quantize(w, mode="nvfp4", global_scale=halves(g)); quantize(w, mode="nvfp4", global_scale=x)
dequantize(q, s); dequantize(ints(q), s, b); dequantize(q[0], s[0], b[0]); dequantize(q, s, b, bits=8)
dequantize(q, s[:4], b[:4]); dequantize(q4, s4, b, mode="nvfp4"); dequantize(q4, ints(s4), mode="nvfp4")
dequantize(q, s, b, global_scale=g); dequantize(q, s, b, dtype=ints(q).dtype); dequantize(q, None)
quantized_matmul(x[:, :64], q, s, b); quantized_matmul(x, q, s); quantized_matmul(x, q, s, b, transpose=False)
quantized_matmul(x, q, s, b, bits=8); quantized_matmul(x, w, s, b); quantized_matmul(x, q, s, b[:4])
quantized_matmul(ints(x), q4, s4, mode="nvfp4"); quantized_matmul(x, q, ints(s), ints(b))
quantized_matmul(x[:, None], Q, S, B); quantized_matmul(x, q, s, b, transpose="no"); quantized_matmul(1.0, q, s, b)
gather_qmm(x[0], Q, S, B, rhs_indices=i); gather_qmm(x, Q, S, B, rhs_indices=halves(i)); gather_qmm(x, Q, S, B, rhs_indices=1)
gather_qmm(x, Q, S, B, rhs_indices=i > 0); gather_qmm(x, Q, S, B, lhs_indices=i); gather_qmm(x[:, :64], Q, S, B, rhs_indices=i)
qqmm(x, q4); qqmm(x, q, s, mode="affine"); qqmm(x, q4, s4, global_scale_x=g); qqmm(x, q4[None], s4[None])
qqmm(ints(x), q4, s4); qqmm(x[:, :64], q4, s4)
attend(a, a, a); attend(a, a, a, scale=None); attend(a[0], a, a, scale=1); attend(a, a, a, scale=1, mask="full")
attend(a, a, a, scale=1, mask=3); attend(a, a, a, scale=1, mask=x); attend(a, a, a[:, :, :2], scale=1)
attend(a, a[..., :4], a, scale=1); attend(a[:, :1], a, a, scale=1); attend(ints(a), ints(a), ints(a), scale=1)
attend(halves(a), halves(a), halves(a), scale=1, mask=g); attend(a, a, a, scale=1, window_size=0)
attend(a, a, a, scale=1, window_size=-2); attend(a, a, a, scale=1, window_size=None); attend(a, a, a, scale=1, sinks=x[0])
attend(halves(a), halves(a), halves(a), scale=1, sinks=x[:, 0]); rms_norm(x, x[0, :7], 1e-5); rms_norm(x, x, 1e-5)
"""


@pytest.mark.parametrize("call", re.split(r"; |\n", ILLEGAL.strip()))
def test_an_illegal_call_raises_mlxs_class(call):
    w, stack = Draw(0).floats(8, 128, dtype="float32"), Draw(1).floats(3, 8, 128, dtype="float32")
    arrays = {
        "w": w,
        "x": w[:2],
        "g": np.array(3, "float32"),
        "i": np.array([0, 0], "int32"),
        "a": w[:, :6].reshape(1, 2, 3, 8),
    }
    planes = *flatmul.quantize(w), *flatmul.quantize(stack), *flatmul.quantize(w, mode="nvfp4")
    arrays.update(zip(["q", "s", "b", "Q", "S", "B", "q4", "s4"], planes, strict=True))

    def raised(functions, library, arrays):
        casts = {
            "ints": lambda own: own.astype(library.int32),
            "halves": lambda own: own.astype(library.float16),
        }
        with pytest.raises((TypeError, ValueError)) as caught:
            mx.eval(
                eval(
                    call,
                    {**functions, "attend": functions["scaled_dot_product_attention"], **casts, **arrays},
                )
            )
        return caught.type

    assert raised(vars(flatmul), np, arrays) == raised(
        THEIRS, mx, {name: to_mlx(own) for name, own in arrays.items()}
    )
