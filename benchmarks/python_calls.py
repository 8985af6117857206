#!/usr/bin/env python3
"""Time flatmul's Python calls on the CPU: their overhead, and `quantized_matmul` against MLX's.

    pip install . torch 'mlx[cpu]'
    python benchmarks/python_calls.py

The weights are affine4-g64. Figures are medians over alternating rounds.
"""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flatmul
import numpy as np
import torch

SIDE = 4096
# 200 MB of weights, so that each copy has left the cache by its next turn.
COPIES = 20
ROUNDS = 9


def overhead() -> None:
    """A product so small that all its time is the call's."""
    for name, ones in ("NumPy", partial(np.ones, dtype="float32")), ("torch", torch.ones):
        weights, rows = flatmul.prepare(*flatmul.quantize(ones((16, 64)))), ones((1, 64))
        for label, out in ("", None), (", with out", weights.matmul(rows)):
            seconds = statistics.median(
                timeit.repeat(partial(weights.matmul, rows, out), number=2000, repeat=15)
            )
            print(f"Weights.matmul, {name}{label}: {seconds / 2000 * 1e6:.1f} us")


def millis(call: Callable[..., object], copies: Sequence[Sequence[Any]]) -> float:
    start = time.perf_counter()
    for copy in copies:
        call(*copy)
    return (time.perf_counter() - start) / len(copies) * 1e3


def race(dtype: str) -> None:
    import mlx.core as mx

    def theirs(*arrays: Any) -> None:
        mx.eval(mx.quantized_matmul(*arrays))

    planes = mx.quantize(mx.random.normal((SIDE, SIDE)).astype(getattr(mx, dtype)))
    copies = [[plane + 0 for plane in planes] for _ in range(COPIES)]
    for rows in 1, 16:
        x = mx.random.normal((rows, SIDE)).astype(getattr(mx, dtype))
        mx.eval(x, copies)
        ours, wanted = (
            f(x, *planes).astype(mx.float32) for f in (flatmul.quantized_matmul, mx.quantized_matmul)
        )
        if not mx.linalg.norm(ours - wanted) < 0.02 * mx.linalg.norm(wanted):
            raise ArithmeticError(f"the results differ in {dtype} at M={rows}")
        calls = [(partial(theirs, x), copies[:2]), (partial(flatmul.quantized_matmul, x), copies)]
        rounds = [[millis(*call) for call in calls] for _ in range(ROUNDS)]
        peer, own = map(statistics.median, zip(*rounds, strict=True))
        print(f"{dtype}, M={rows}: MLX {peer:.1f} ms, flatmul {own:.2f} ms ({peer / own:.1f}x)")


if __name__ == "__main__":
    overhead()
    race("float32")
    race("bfloat16")
