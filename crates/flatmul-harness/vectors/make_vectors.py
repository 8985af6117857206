#!/usr/bin/env python3
"""Generate golden vectors by running the `mlx` package on the CPU, and the `gguf` package.

    python make_vectors.py --seed 1 --out .

The seed picks all values and every free dimension; the regression shapes stay
fixed. Equal seeds and package versions give byte-identical output.
"""

import argparse
import hashlib
import itertools
import json
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, ...]
Fields = dict[str, Any]
Tensors = dict[str, mx.array]
Floats = NDArray[np.floating[Any]]

FLOATS = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}
SAFETENSORS_DTYPES = {
    mx.float32: "F32",
    mx.float16: "F16",
    mx.bfloat16: "BF16",
    mx.uint32: "U32",
    mx.uint8: "U8",
    mx.bool_: "BOOL",
}
# Bound on max|got - reference| / max|reference|, by the case's dtype.
TOLERANCE = {"f32": 2e-5, "f16": 4e-3, "bf16": 3e-2}


def scheme(mode: str, group_size: int, bits: int) -> Fields:
    return {"mode": mode, "group_size": group_size, "bits": bits}


AFFINE = [scheme("affine", g, b) for b in (1, 2, 3, 4, 5, 6, 8) for g in (32, 64, 128)]
MXFP4, MXFP8, NVFP4 = scheme("mxfp4", 32, 4), scheme("mxfp8", 32, 8), scheme("nvfp4", 16, 4)
MICRO_FLOAT = [MXFP4, MXFP8, NVFP4]
DEFAULT = scheme("affine", 64, 4)


def label(s: Fields) -> str:
    return f"affine{s['bits']}_g{s['group_size']}" if s["mode"] == "affine" else str(s["mode"])


class Draw:
    """Seeded source of tensors and dimensions."""

    def __init__(self, seed: int, stream: int) -> None:
        self.rng = np.random.default_rng([seed, stream])

    def normal(self, shape: Shape, dtype: str, std: float = 1.0) -> mx.array:
        return to_mlx(self.rng.standard_normal(shape) * std, dtype)

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def odd(self, low: int, high: int) -> int:
        return self.between(low, high) | 1

    def indices(self, shape: Shape | int, count: int, sort: bool = False) -> mx.array:
        values = self.rng.integers(0, count, shape, dtype=np.uint32)
        return mx.array(np.sort(values) if sort else values)

    def keep_mask(self, shape: Shape) -> mx.array:
        """A boolean mask that keeps at least one key in every row."""
        noise = self.rng.random(shape)
        return mx.array((noise < 0.6) | (noise == noise.min(-1, keepdims=True)))


class Suite:
    """The cases of one safetensors file. Equal tensors are stored once."""

    def __init__(self, name: str) -> None:
        self.file = f"{name}.safetensors"
        self.cases: list[Fields] = []
        self.tensors: dict[str, tuple[int, str, Shape, bytes]] = {}
        self.key_by_content: dict[tuple[str, Shape, bytes], str] = {}

    def add(
        self,
        name: str,
        op: str,
        params: Fields,
        inputs: Tensors,
        outputs: Tensors,
        compare: str,
        **extra: object,
    ) -> None:
        self.cases.append(
            {
                "name": name,
                "op": op,
                "file": self.file,
                "params": params,
                "inputs": self._store(name, inputs),
                "outputs": self._store(name, outputs),
                "compare": compare,
                **extra,
            }
        )

    def add_run(
        self,
        name: str,
        op: str,
        function: Callable[..., mx.array],
        dtype: str,
        params: Fields,
        inputs: Tensors,
        **extra: object,
    ) -> None:
        """Record `function(**inputs, **params)`, and for 16-bit types its f32 twin."""
        outputs = {"y": function(**inputs, **params)}
        if dtype != "f32":
            widened = {role: widen(tensor) for role, tensor in inputs.items()}
            outputs["y_f32"] = function(**widened, **params)
        self.add(name, op, params, inputs, outputs, "tolerance", dtype=dtype, **extra)

    def _store(self, case: str, tensors: Tensors) -> dict[str, str]:
        keys = {}
        for role, tensor in tensors.items():
            dtype, data = SAFETENSORS_DTYPES[tensor.dtype], raw_bytes(tensor)
            content = (dtype, tuple(tensor.shape), data)
            keys[role] = self.key_by_content.setdefault(content, f"{case}/{role}")
            self.tensors[keys[role]] = (tensor.itemsize, *content)
        return keys

    def serialize(self) -> bytes:
        """Widest items first after a padded header, so every tensor is aligned."""
        header, body = {}, bytearray()
        for key, (_, dtype, shape, data) in sorted(self.tensors.items(), key=lambda t: -t[1][0]):
            span = [len(body), len(body) + len(data)]
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": span}
            body += data
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text + body


def to_mlx(values: ArrayLike, dtype: str) -> mx.array:
    return mx.array(np.asarray(values, np.float32)).astype(FLOATS[dtype])


def widen(tensor: mx.array) -> mx.array:
    return tensor.astype(mx.float32) if mx.issubdtype(tensor.dtype, mx.floating) else tensor


def raw_bytes(tensor: mx.array) -> bytes:
    if tensor.dtype == mx.bfloat16:
        tensor = tensor.view(mx.uint16)
    return np.array(tensor).tobytes()


def quantized(w: mx.array, s: Fields, **options: Any) -> Tensors:
    return dict(zip(("wq", "scales", "biases"), mx.quantize(w, **s, **options), strict=False))


def edge_rows(rng: np.random.Generator, group_size: int, huge: float) -> tuple[list[str], Floats]:
    """One row of two groups per kind of input."""
    shape = (2, group_size)

    def noise() -> Floats:
        return rng.standard_normal(shape)

    def with_first(groups: Floats, *values: float) -> Floats:
        groups[:, : len(values)] = values
        return groups

    outlier = noise() * 0.02
    outlier[(0, 1), rng.integers(0, group_size, 2)] = (100, -100)
    rows = {
        "normal": noise(),
        "weight_like": noise() * 0.02,
        "zero": np.zeros(shape),
        "constant": np.ones(shape) * [[rng.uniform(0.1, 3)], [-rng.uniform(0.1, 3)]],
        "tiny": noise() * [[1e-8], [3e-6]],
        "huge": rng.uniform(-huge, huge, shape),
        "outlier": outlier,
        "positive": np.abs(noise()) + 1,
        "negative": -np.abs(noise()) - 1,
        "narrow_offset": noise() * 1e-2 + [[5], [-5]],
        "symmetric": with_first(rng.uniform(-1, 1, shape), 1, -1),
        "ternary": with_first(rng.integers(-1, 2, shape) * 0.03125, 0.03125, -0.03125),
        "ties_e2m1": with_first(rng.integers(-24, 25, shape) / 4, 6, -0.0, 0.25, -0.75, 2.5, 5),
        "ties_affine": with_first(rng.integers(-30, 1, shape) / 2, -15, 0, -7.5, -12.5, -14.5),
    }
    return list(rows), np.stack([groups.ravel() for groups in rows.values()])


def add_quantized(
    suite: Suite, s: Fields, options: Fields, dtype: str, w: mx.array, kinds: list[str]
) -> None:
    packed = quantized(w, s, **options)
    dense = mx.dequantize(packed["wq"], packed["scales"], packed.get("biases"), **s, **options, dtype=w.dtype)
    name = f"{Path(suite.file).stem}/{label(s)}{'_global' if options else ''}_{dtype}"
    inputs, outputs = {"w": w, **options}, {**packed, "dequantized": dense}
    suite.add(name, "quantize", s, inputs, outputs, "exact", dtype=dtype, rows=kinds)


def quantize_suite(draw: Draw) -> Suite:
    suite = Suite("quantize")
    for dtype, group_size in itertools.product(FLOATS, (16, 32, 64, 128)):
        kinds, values = edge_rows(draw.rng, group_size, huge=2e4 if dtype == "f16" else 1e30)
        w = to_mlx(values, dtype)
        variants: list[tuple[Fields, Fields]] = [
            (s, {}) for s in AFFINE + MICRO_FLOAT if s["group_size"] == group_size
        ]
        if group_size == NVFP4["group_size"]:
            # The huge row exceeds this bound on purpose: its scale must saturate.
            bound = mx.array(draw.rng.uniform(100, 200), mx.float32)
            variants.append((NVFP4, {"global_scale": bound}))
        for s, options in variants:
            add_quantized(suite, s, options, dtype, w, kinds)
    return suite


def extremes_suite(draw: Draw) -> Suite:
    """The quantizers on NaN, on infinities and at both ends of each type's range."""
    suite = Suite("extremes")
    nan, inf = np.nan, np.inf
    for dtype in FLOATS:
        top, least = {"f32": (3.4e38, 2**-149), "f16": (65504, 2**-24), "bf16": (3.38e38, 2**-133)}[dtype]
        some = {"nan": [nan], "minus_nan": [-nan], "inf": [inf], "minus_inf": [-inf], "largest": [top, -top]}
        some |= {"both_infinities": [-inf, inf], "nan_and_inf": [nan, inf, -nan]}
        rows = {
            kind: np.r_[first, 0.0, -0.0, draw.rng.normal(size=30 - len(first))]
            for kind, first in some.items()
        }
        alike = {"nan": nan, "minus_nan": -nan, "inf": inf, "minus_inf": -inf, "largest": top}
        rows |= {f"all_{kind}": np.full(32, value) for kind, value in alike.items()}
        # Larger subnormals are left out: a scale below 2^-127 wraps around in MLX, and is 2^-127 here.
        rows["subnormal"] = draw.rng.integers(-2, 3, 32) * least
        rows["least_with_nan"] = np.r_[least, -nan, np.zeros(30)]
        values = np.stack(list(rows.values())).astype(np.float32)
        # MLX's own conversion to bf16 would drop the sign of a NaN.
        upper_halves = mx.array((values.view(np.uint32) >> 16).astype(np.uint16))
        w = upper_halves.view(mx.bfloat16) if dtype == "bf16" else to_mlx(values, dtype)
        for s in MICRO_FLOAT + [scheme("affine", 32, bits) for bits in (1, 3, 8)]:
            add_quantized(suite, s, {}, dtype, w, list(rows))
        add_quantized(suite, NVFP4, {"global_scale": mx.array(3.0)}, dtype, w, list(rows))
    return suite


def run_qmm(
    x: mx.array, wq: mx.array, scales: mx.array, biases: mx.array | None = None, **params: Any
) -> mx.array:
    return mx.quantized_matmul(x, wq, scales, biases, **params)


def run_gather_qmm(
    x: mx.array, wq: mx.array, scales: mx.array, biases: mx.array | None = None, **params: Any
) -> mx.array:
    return mx.gather_qmm(x, wq, scales, biases, **params)


def run_qqmm(x: mx.array, wq: mx.array, scales: mx.array, **params: Any) -> mx.array:
    return mx.qqmm(x, wq, scales, **params)


def run_attention(
    q: mx.array, k: mx.array, v: mx.array, causal: bool = False, mask: mx.array | None = None, **params: Any
) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, mask="causal" if causal else mask, **params)


def draw_weights(
    draw: Draw, s: Fields, dtype: str, transpose: bool, k: int, n: int, batch: Shape = ()
) -> Tensors:
    shape = (*batch, n, k) if transpose else (*batch, k, n)
    return quantized(draw.normal(shape, dtype, std=0.25), s)


def qmm_suite(draw: Draw) -> Suite:
    suite = Suite("quantized_matmul")

    def add(name: str, s: Fields, dtype: str, transpose: bool, x: mx.array, weights: Tensors) -> None:
        name = f"qmm/{name}_{label(s)}_{'t' if transpose else 'n'}_{dtype}"
        params = {**s, "transpose": transpose}
        suite.add_run(name, "quantized_matmul", run_qmm, dtype, params, {"x": x, **weights})

    # Every scheme, orientation and dtype; only the packed axis is a round size.
    for s, transpose, dtype in itertools.product(AFFINE + MICRO_FLOAT, (True, False), FLOATS):
        packed, free = s["group_size"] * draw.between(2, 3), draw.odd(5, 17)
        if s == NVFP4:
            # Half a 32-wide tile is left over. MLX's CPU encoder needs size % 32 == 0.
            packed, free = 16 * draw.odd(3, 7), free + 1
        k, n = (packed, free) if transpose else (free, packed)
        x = draw.normal((draw.between(1, 3), k), dtype)
        add("sweep", s, dtype, transpose, x, draw_weights(draw, s, dtype, transpose, k, n))

    # Group size 32 across several 64-wide K tiles, with partial M and N tiles.
    for row, k in enumerate((64, 128, 256)):
        activations = {(m, d): draw.normal((m, k), d) for m in (8, 33, 65) for d in FLOATS}
        for (column, bits), transpose in itertools.product(enumerate((2, 4, 8)), (True, False)):
            s, dtype = scheme("affine", 32, bits), list(FLOATS)[(row + column) % 3]
            n = 67 if transpose else 96
            weights = draw_weights(draw, s, dtype, transpose, k, n)
            for m in (8, 33, 65):
                add(f"tiles_m{m}_k{k}_n{n}", s, dtype, transpose, activations[m, dtype], weights)
    for s, transpose in itertools.product(MICRO_FLOAT, (True, False)):
        weights = draw_weights(draw, s, "bf16", transpose, 128, 96)
        add("tiles_m33_k128_n96", s, "bf16", transpose, draw.normal((33, 128), "bf16"), weights)

    # A long reduction on both sides of the 32-row boundary, where split-K applies.
    k = 128 * draw.odd(9, 11)
    weights = draw_weights(draw, DEFAULT, "bf16", True, k, draw.odd(9, 15))
    for m in (1, 32, 33):
        add(f"long_k_m{m}", DEFAULT, "bf16", True, draw.normal((m, k), "bf16"), weights)

    batches = {
        "vector": ((), ()),
        "batched_x": ((2, 3, 2), ()),
        "batched_both": ((3, 2), (3,)),
        "broadcast": ((3, 2), (2, 1)),
    }
    for (name, (rows, batch)), transpose in itertools.product(batches.items(), (True, False)):
        weights = draw_weights(draw, DEFAULT, "f32", transpose, 64, 64, batch)
        add(name, DEFAULT, "f32", transpose, draw.normal((*rows, 64), "f32"), weights)
    return suite


def gather_suite(draw: Draw) -> Suite:
    suite = Suite("gather_qmm")
    schemes = [DEFAULT, scheme("affine", 32, 3), scheme("affine", 32, 8), *MICRO_FLOAT]
    for (index, s), transpose in itertools.product(enumerate(schemes), (True, False)):
        dtype, experts = list(FLOATS)[index % 3], draw.between(3, 5)
        k, n = (128, draw.odd(9, 21)) if transpose else (draw.odd(9, 21), 64)
        weights = draw_weights(draw, s, dtype, transpose, k, n, (experts,))
        layouts: dict[str, tuple[Shape, Tensors]] = {
            "top2": ((3, 1, 1), {"rhs_indices": draw.indices((3, 2), experts)}),
            "sorted": ((20, 1), {"rhs_indices": draw.indices((20,), experts, sort=True)}),
            "lhs": ((2, 2), {"lhs_indices": draw.indices((experts,), 2)}),
            "both": (
                (2, 2, 2),
                {"lhs_indices": draw.indices((2, 1), 4), "rhs_indices": draw.indices(3, experts)},
            ),
        }
        for layout, (rows, indices) in layouts.items():
            name = f"gather/{layout}_{label(s)}_{'t' if transpose else 'n'}_{dtype}"
            params = {**s, "transpose": transpose, "sorted_indices": layout == "sorted"}
            inputs = {"x": draw.normal((*rows, k), dtype), **weights, **indices}
            suite.add_run(name, "gather_qmm", run_gather_qmm, dtype, params, inputs)
    return suite


def qqmm_suite(draw: Draw) -> Suite:
    suite = Suite("qqmm")
    variants = [(s, False) for s in MICRO_FLOAT] + [(NVFP4, True)]
    for (s, scaled), m in itertools.product(variants, (1, 5)):
        x, w = draw.normal((m, 128), "f32"), draw.normal((draw.odd(9, 21), 128), "f32")
        if scaled:
            bounds = {"global_scale_x": mx.abs(x).max(), "global_scale_w": mx.abs(w).max()}
            inputs = {"x": x, **quantized(w, s, global_scale=bounds["global_scale_w"]), **bounds}
        else:
            inputs = {"x": x, **quantized(w, s)}
        name = f"qqmm/{label(s)}{'_global' if scaled else ''}_m{m}"
        suite.add_run(name, "qqmm", run_qqmm, "f32", s, inputs)
    return suite


def attention_suite(draw: Draw) -> Suite:
    suite = Suite("attention")

    def qkv(
        dtype: str, batch: int, heads: int, kv_heads: int, q_len: int, k_len: int, dim: int, v_dim: int = 0
    ) -> Tensors:
        return {
            "q": draw.normal((batch, heads, q_len, dim), dtype),
            "k": draw.normal((batch, kv_heads, k_len, dim), dtype),
            "v": draw.normal((batch, kv_heads, k_len, v_dim or dim), dtype),
        }

    def add(
        name: str, dtype: str, inputs: Tensors, causal: bool = False, window_size: int = -1, **extra: object
    ) -> None:
        scale = float(np.float32(inputs["q"].shape[-1] ** -0.5))
        params = {"scale": scale, "causal": causal, "window_size": window_size}
        name = f"attention/{name}_{dtype}"
        suite.add_run(name, "attention", run_attention, dtype, params, inputs, **extra)

    # Short query blocks at head dim 128; the keys end inside a fifth 32-row block.
    k_len = draw.odd(129, 157)
    caches = {dtype: qkv(dtype, 1, 2, 1, 1, k_len, 128) for dtype in ("f16", "bf16")}
    for q_len, dtype in zip((1, 9, 16, 17), itertools.cycle(caches)):
        base = {**caches[dtype], "q": draw.normal((1, 2, q_len, 128), dtype)}
        sinks = {"sinks": draw.normal((2,), dtype) + 4}
        name = f"verify_q{q_len}"
        add(f"{name}_plain", dtype, base)
        add(f"{name}_causal", dtype, base, causal=True)
        add(f"{name}_bool", dtype, {**base, "mask": draw.keep_mask((q_len, k_len))})
        add(f"{name}_additive", dtype, {**base, "mask": draw.normal((q_len, k_len), dtype)})
        add(f"{name}_causal_sinks", dtype, {**base, **sinks}, causal=True)

    # Head mapping and mask broadcasting, with two batches and several KV heads.
    for q_len in (1, 9, 16, 17):
        k_len = draw.odd(19, 37)
        base = qkv("f32", 2, 4, 2, q_len, k_len, 16)
        tree = mx.where(draw.keep_mask((q_len, k_len)), 0.0, -np.inf)
        extras = {
            "padding": {"mask": draw.keep_mask((2, 1, 1, k_len))},
            "per_head": {"mask": draw.normal((4, q_len, k_len), "f32")},
            "minus_inf": {"mask": tree},
            "sinks": {"sinks": draw.normal((4,), "f32") + 2},
        }
        for name, extra in extras.items():
            add(f"gqa_q{q_len}_{name}", "f32", {**base, **extra})

    base = qkv("f32", 1, 2, 2, 9, draw.odd(19, 37), 32)
    add("window", "f32", base, window_size=draw.between(3, 7))
    add("window_causal", "f32", base, causal=True, window_size=draw.between(3, 7))
    add("heads_24_over_4", "bf16", qkv("bf16", 1, 24, 4, 9, draw.odd(33, 47), 32))
    add("square_causal", "f16", qkv("f16", 1, 2, 2, 33, 33, 64), causal=True)
    add("dim192_v128", "bf16", qkv("bf16", 1, 2, 1, 3, draw.odd(19, 37), 192, 128), causal=True)
    add("dim256", "f16", qkv("f16", 1, 2, 1, 9, draw.odd(19, 37), 256))
    add("long_keys", "f16", qkv("f16", 1, 4, 1, 9, draw.odd(1025, 1100), 16))
    add("one_key", "f32", qkv("f32", 1, 2, 1, 1, 1, 64), causal=True)
    add("large_logits", "f32", {**base, "q": base["q"] * 40})

    # Query row 4 sees no key at all. Only the result with sinks is well defined.
    blind = {**base, "mask": mx.arange(9)[:, None] != 4}
    add("masked_row_sinks", "f32", {**blind, "sinks": draw.normal((2,), "f32")})
    add("masked_row", "f32", blind, backend_specific=True)
    return suite


# Each suite draws from its own stream of the seed.
# Byte offsets of the f16 fields in a block; every other byte may take any value.
GGUF_HALF_FIELDS: dict[str, tuple[int, ...]] = {
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q8_0": (0,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "MXFP4": (),
}


def random_blocks(rng: np.random.Generator, name: str, size: int, count: int) -> NDArray[np.uint8]:
    blocks = rng.integers(0, 256, (count, size), dtype=np.uint8)
    blocks[0], blocks[1] = 0x00, 0xFF
    for offset in GGUF_HALF_FIELDS[name]:
        halves = (rng.standard_normal((count, 1)) * 0.01).astype("<f2")
        halves[2:5, 0] = (0, 3e-7, 65504)
        blocks[:, offset : offset + 2] = halves.view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(110, 140, count)
        blocks[2:5, 0] = (0, 1, 250)
    return blocks


def gguf_suite(draw: Draw) -> Suite:
    suite = Suite("gguf")
    for name in GGUF_HALF_FIELDS:
        kind = gguf.GGMLQuantizationType[name]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        sources = {"random": random_blocks(draw.rng, name, size, 12).reshape(6, -1)}
        if not name.endswith("_K"):  # The package has no encoder for K-quants.
            _, values = edge_rows(draw.rng, elements, huge=2e4)
            sources["encoded"] = gguf.quantize(values.astype(np.float32), kind)
        params = {"type": name, "type_id": int(kind), "block": elements, "block_bytes": size}
        for source, blocks in sources.items():
            inputs = {"blocks": mx.array(blocks)}
            outputs = {"dequantized": mx.array(gguf.dequantize(blocks, kind))}
            suite.add(f"gguf/{name}_{source}", "gguf_dequantize", params, inputs, outputs, "exact")
    return suite


SUITES = (quantize_suite, qmm_suite, gather_suite, qqmm_suite, attention_suite, gguf_suite, extremes_suite)


def manifest_text(summary: Fields, cases: list[Fields]) -> str:
    """JSON with one case per line, so that it can be searched and diffed."""
    fields = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in summary.items()]
    lines = ",\n".join("  " + json.dumps(case) for case in cases)
    return "\n".join(["{", *fields, ' "cases": [', lines, " ]", "}", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, required=True, help="non-negative integer")
    parser.add_argument("--out", type=Path, required=True, help="output directory")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must not be negative")

    mx.set_default_device(mx.cpu)
    args.out.mkdir(parents=True, exist_ok=True)
    files, cases = {}, []
    for stream, build in enumerate(SUITES):
        suite = build(Draw(args.seed, stream))
        data = suite.serialize()
        (args.out / suite.file).write_bytes(data)
        files[suite.file] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        cases += suite.cases
        print(f"{suite.file}: {len(suite.cases)} cases, {len(data)} bytes")

    summary = {
        "seed": args.seed,
        "packages": {name: version(name) for name in ("mlx", "gguf", "numpy")},
        "backend": f"cpu {platform.machine()}",
        "tolerance": TOLERANCE,
        "files": files,
    }
    (args.out / "manifest.json").write_text(manifest_text(summary, cases))


if __name__ == "__main__":
    main()
