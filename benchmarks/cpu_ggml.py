"""ggml's matmul and attention, called through ctypes."""

from __future__ import annotations

import argparse
import ctypes as ct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cpu_calls import HEAD_DIM, KV_HEADS, SCALE, Array, Call, UnsupportedError, Weights, copies_for

# ggml's numbers for its weight types.
TYPES = {"q4_0": 2, "q4_1": 3, "q3_K": 11, "q4_K": 12, "q6_K": 14, "q8_0": 8, "iq4_xs": 23, "mxfp4": 39}
# The layouts into which ggml can pack weights as it loads them.
LAYOUTS = ("repack", "amx")


class GgmlInit(ct.Structure):
    _fields_ = (("size", ct.c_size_t), ("buffer", ct.c_void_p), ("no_alloc", ct.c_bool))


class Ggml:
    """The few libggml entry points that are needed, and the peers built on them."""

    F32, F16 = 0, 1

    def __init__(self, directory: Path, threads: int) -> None:
        suffix = "dylib" if sys.platform == "darwin" else "so"
        self.libraries = [
            ct.CDLL(str(directory / f"libggml-{part}.{suffix}"), mode=ct.RTLD_GLOBAL)
            for part in ("base", "cpu")
        ]
        p, i, n, z, f = ct.c_void_p, ct.c_int, ct.c_int64, ct.c_size_t, ct.c_float
        signatures: dict[str, tuple[Any, ...]] = {  # result first, then arguments
            "version": (ct.c_char_p,),
            "log_set": (None, p, p),
            "init": (p, GgmlInit),
            "free": (None, p),
            "row_size": (z, i, n),
            "quantize_chunk": (z, i, p, p, n, n, n, p),
            "new_tensor_3d": (p, p, i, n, n, n),
            "new_graph_custom": (p, p, z, ct.c_bool),
            "build_forward_expand": (None, p, p),
            "mul_mat": (p, p, p, p),
            "soft_max_ext": (p, p, p, p, f, f),
            "flash_attn_ext": (p, p, p, p, p, p, f, f, f),
            "backend_cpu_init": (p,),
            "backend_cpu_reg": (p,),
            "backend_cpu_buffer_type": (p,),
            "backend_cpu_set_n_threads": (None, p, i),
            "backend_reg_dev_get": (p, p, z),
            "backend_reg_get_proc_address": (p, p, ct.c_char_p),
            "backend_buft_name": (ct.c_char_p, p),
            "backend_supports_op": (ct.c_bool, p, p),
            "backend_alloc_ctx_tensors_from_buft": (p, p, p),
            "backend_buffer_free": (None, p),
            "backend_tensor_set": (None, p, p, z, z),
            "backend_tensor_get": (None, p, p, z, z),
            "backend_graph_compute": (i, p, p),
            "gallocr_new": (p, p),
            "gallocr_alloc_graph": (ct.c_bool, p, p),
            "gallocr_free": (None, p),
        }
        self.c: Any = argparse.Namespace()
        for name, (result, *arguments) in signatures.items():
            setattr(self.c, name, self.symbol(f"ggml_{name}", result, *arguments))
        self.quiet = ct.CFUNCTYPE(None, i, p, p)(lambda *_: None)
        self.c.log_set(self.quiet, None)
        self.backend = self.c.backend_cpu_init()
        self.c.backend_cpu_set_n_threads(self.backend, threads)
        self.plain = self.c.backend_cpu_buffer_type()

    def symbol(self, name: str, result: Any, *arguments: Any) -> Any:
        for library in self.libraries:
            if hasattr(library, name):
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
                return function
        raise UnsupportedError(f"libggml lacks {name}")

    def describe(self) -> str:
        """Version and compiled-in instruction sets: a generic build is many times slower."""
        names = ("avx2", "avx512", "avx512_vnni", "neon", "dotprod", "matmul_int8")
        found = [name for name in names if self.symbol(f"ggml_cpu_has_{name}", ct.c_int)()]
        return f"{self.c.version().decode()} [{' '.join(found) or 'NO WIDE SIMD'}]"

    def buffer_type(self, layout: str) -> int:
        registry = self.c.backend_cpu_reg()
        address = self.c.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        list_types = ct.CFUNCTYPE(ct.POINTER(ct.c_void_p), ct.c_void_p)(address)
        for buffer_type in list_types(self.c.backend_reg_dev_get(registry, 0)):
            if not buffer_type:
                break
            if layout.upper().encode() in self.c.backend_buft_name(buffer_type):
                return int(buffer_type)
        raise UnsupportedError(f"no {layout} buffer in this build")

    @contextmanager
    def context(self) -> Iterator[int]:
        context = self.c.init(GgmlInit(8 << 20, None, True))
        try:
            yield context
        finally:
            self.c.free(context)

    @contextmanager
    def allocated(self, context: int, buffer_type: int) -> Iterator[None]:
        buffer = self.c.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        if not buffer:
            raise MemoryError("ggml could not allocate its tensors")
        try:
            yield
        finally:
            self.c.backend_buffer_free(buffer)

    def upload(self, tensor: int, data: Array) -> None:
        data = np.ascontiguousarray(data)
        self.c.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)

    @contextmanager
    def call(self, context: int, outputs: list[int], shape: tuple[int, ...]) -> Iterator[Call]:
        """One graph for each output. They share their intermediate and output storage."""
        allocator = self.c.gallocr_new(self.plain)
        graphs = [self.c.new_graph_custom(context, 16, False) for _ in outputs]
        for graph, output in zip(graphs, outputs, strict=True):
            self.c.build_forward_expand(graph, output)
            if not self.c.gallocr_alloc_graph(allocator, graph):
                raise MemoryError("ggml could not allocate its graph")

        def result() -> Array:
            out = np.empty(shape, np.float32)
            self.c.backend_tensor_get(outputs[0], out.ctypes.data, 0, out.nbytes)
            return out

        compute = partial(self.c.backend_graph_compute, self.backend)
        try:
            yield Call(lambda i: compute(graphs[i]), result, len(graphs))
        finally:
            self.c.gallocr_free(allocator)

    def quantize(self, name: str, kind: int, rows: Array) -> tuple[Array, Array]:
        """Return the packed rows and the values that they stand for."""
        count, k = rows.shape
        decode = self.symbol(f"dequantize_row_{name}", None, ct.c_void_p, ct.c_void_p, ct.c_int64)
        packed = np.empty((count, self.c.row_size(kind, k)), np.uint8)
        self.c.quantize_chunk(kind, rows.ctypes.data, packed.ctypes.data, 0, count, k, None)
        values = np.empty_like(rows)
        decode(packed.ctypes.data, values.ctypes.data, rows.size)
        return packed, values

    @contextmanager
    def matmul(
        self, name: str, kind: int, layout: str | None, rows: Array, index: Array, pool: int
    ) -> Iterator[Weights]:
        n, k = len(index), rows.shape[1]
        if name.endswith(("_K", "_xs")) and k % 256:
            raise UnsupportedError("K is not a multiple of 256")
        packed, values = self.quantize(name, kind, rows)
        packed = packed[index]

        @contextmanager
        def bind(x: Array) -> Iterator[Call]:
            with self.context() as context:
                source = self.c.new_tensor_3d(context, self.F32, k, len(x), 1)
                with self.allocated(context, self.plain):
                    self.upload(source, x)
                    outputs = [self.c.mul_mat(context, w, source) for w in tensors]
                    with self.call(context, outputs, (len(x), n)) as call:
                        yield call

        with self.context() as store:
            count = copies_for(pool, packed.nbytes)
            tensors = [self.c.new_tensor_3d(store, kind, k, n, 1) for _ in range(count)]
            with self.allocated(store, self.buffer_type(layout) if layout else self.plain):
                probe = self.c.new_tensor_3d(store, self.F32, k, 1, 1)
                product = self.c.mul_mat(store, tensors[0], probe)
                if not self.c.backend_supports_op(self.backend, product):
                    raise UnsupportedError("no kernel for this type and shape in this build")
                for tensor in tensors:
                    self.upload(tensor, packed)
                yield Weights(values, bind)

    @contextmanager
    def attention(self, flash: bool, fold: bool, q: Array, k: Array, v: Array, pool: int) -> Iterator[Call]:
        """f16 KV. `fold` presents the query heads of one KV head as extra query rows."""
        folded = q.reshape(KV_HEADS, -1, HEAD_DIM) if fold else q
        heads, length, _ = folded.shape
        keys = k.astype(np.float16)
        values = (v if flash else v.transpose(0, 2, 1)).astype(np.float16, order="C")
        with self.context() as context:
            new = partial(self.c.new_tensor_3d, context)
            query = new(self.F32, *folded.shape[::-1])
            caches = [
                (new(self.F16, *keys.shape[::-1]), new(self.F16, *values.shape[::-1]))
                for _ in range(copies_for(pool, 2 * keys.nbytes))
            ]
            with self.allocated(context, self.plain):
                self.upload(query, folded)
                outputs = []
                for key, value in caches:
                    self.upload(key, keys)
                    self.upload(value, values)
                    if flash:
                        out = self.c.flash_attn_ext(context, query, key, value, None, SCALE, 0, 0)
                    else:
                        scores = self.c.mul_mat(context, key, query)
                        weights = self.c.soft_max_ext(context, scores, None, SCALE, 0)
                        out = self.c.mul_mat(context, value, weights)
                    outputs.append(out)
                shape = (length, heads, HEAD_DIM) if flash else folded.shape
                order = (1, 0, 2) if flash else (0, 1, 2)
                with self.call(context, outputs, shape) as call:
                    yield Call(
                        call.run,
                        lambda: call.result().transpose(order).reshape(q.shape),
                        call.copies,
                    )
