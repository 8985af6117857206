"""The 4-bit matmuls of ONNX Runtime and PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cpu_calls import Array, Call, Weights, copies_for


def affine_4bit(rows: Array, group: int) -> tuple[Array, Array, Array]:
    """Return codes, scales and values for value = (code - 8) * scale, scales exact in bf16."""
    grouped = rows.reshape(len(rows), -1, group)
    scales = (np.abs(grouped).max(-1) / 7).astype(np.float32)
    scales = (scales.view(np.uint32) & 0xFFFF0000).view(np.float32)
    centered = np.clip(np.rint(grouped / scales[..., None]), -8, 7)
    values = (centered * scales[..., None]).reshape(rows.shape)
    return (centered + 8).astype(np.uint8).reshape(rows.shape), scales, values


@contextmanager
def ort_matmul(group: int, level: int, rows: Array, index: Array, pool: int) -> Iterator[Weights]:
    """Accuracy level 0 keeps activations in f32, and level 4 quantizes them to int8."""
    ort, onnx = map(importlib.import_module, ("onnxruntime", "onnx"))
    helper, numpy_helper = onnx.helper, onnx.numpy_helper
    n, k = len(index), rows.shape[1]
    codes, scales, values = affine_4bit(rows, group)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4)[index].reshape(n, k // group, group // 2)
    scales = scales[index]
    attributes: dict[str, Any] = {"K": k, "N": n, "block_size": group, "accuracy_level": level}
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", bits=4, **attributes
    )
    graph = helper.make_graph(
        [node],
        "matmul",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["M", k])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["M", n])],
        [numpy_helper.from_array(packed, "w"), numpy_helper.from_array(scales, "s")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    options = ort.SessionOptions()
    options.use_per_session_threads = False  # a pool for each copy would spin against the others
    nbytes = packed.nbytes + scales.nbytes
    copies = [
        ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        for _ in range(copies_for(pool, nbytes))
    ]

    @contextmanager
    def bind(x: Array) -> Iterator[Call]:
        y = np.empty((len(x), n), np.float32)
        bindings = [copy.io_binding() for copy in copies]
        for binding in bindings:
            binding.bind_cpu_input("x", x)
            binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        yield Call(lambda i: copies[i].run_with_iobinding(bindings[i]), y.copy, len(copies))

    yield Weights(values, bind)


@contextmanager
def torch_matmul(group: int, rows: Array, index: Array, pool: int) -> Iterator[Weights]:
    """Activations are bf16."""
    torch = importlib.import_module("torch")
    codes, scales, values = affine_4bit(rows, group)
    aten = torch.ops.aten
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes[index]).int(), 1)
    scales = scales[index].T
    table = torch.from_numpy(np.stack([scales, np.zeros_like(scales)], -1)).bfloat16().contiguous()
    nbytes = packed.nbytes + table.nbytes
    copies = [(packed.clone(), group, table.clone()) for _ in range(copies_for(pool, nbytes))]

    @contextmanager
    def bind(x: Array) -> Iterator[Call]:
        source, last = torch.from_numpy(x).bfloat16(), [torch.empty(0)]

        def run(i: int) -> None:
            last[0] = aten._weight_int4pack_mm_for_cpu(source, *copies[i])

        yield Call(run, lambda: last[0].float().numpy(), len(copies))

    yield Weights(values, bind)
