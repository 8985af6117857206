"""What every CPU peer offers, and how one of its calls is timed and checked."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

QUERY_HEADS, KV_HEADS, HEAD_DIM = 24, 4, 128
SCALE = HEAD_DIM**-0.5
# Loose enough for int8 activations and 16-bit accumulators, far below a wrong layout's error.
TOLERANCE = 0.08
# The rotation carries on from cell to cell, so that a cell does not start on a cached copy.
TURN = itertools.count()


@dataclass
class Call:
    """An operation ready to run: `run(i)` uses copy i, `result()` reads the last output."""

    run: Callable[[int], object]
    result: Callable[[], Array]
    copies: int


@dataclass
class Weights:
    """Weights as a peer holds them. `bind(x)` prepares the product with activations x."""

    dequantized_rows: Array
    bind: Callable[[Array], AbstractContextManager[Call]]


# (distinct rows, index of each weight row among them, pool bytes)
MatmulPeer = Callable[[Array, Array, int], AbstractContextManager[Weights]]
# (q[heads, qL, dim], k[kv heads, kL, dim], v like k, pool bytes)
AttentionPeer = Callable[[Array, Array, Array, int], AbstractContextManager[Call]]


class UnsupportedError(Exception):
    """The peer has no kernel for this case on this machine."""


def copies_for(pool: int, nbytes: int) -> int:
    return max(1, math.ceil(pool / nbytes))


def median_micros(call: Call, want: Array, seconds: float) -> float:
    """Time at least three calls after one to warm up, and check the last output."""
    call.run(next(TURN) % call.copies)
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        copy = next(TURN) % call.copies
        start = time.perf_counter()
        call.run(copy)
        times.append(time.perf_counter() - start)
    error = np.linalg.norm(call.result() - want) / np.linalg.norm(want)
    if not error < TOLERANCE:
        raise ArithmeticError(f"a peer's result is off by {error:.1e}")
    return statistics.median(times) * 1e6
