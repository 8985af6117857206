"""Writes what the `gguf` package makes of random bytes in each type of block, for flatmul's tests.

    python tools/gguf_hashes.py

A line has a type, the bytes of a block, and a checksum of the f32 values. There are enough blocks to meet every point of
a grid, and their f16 may be subnormal, infinite or NaN. The types that the package lacks follow their definitions.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

FILE = Path(__file__).parent.parent / "crates/flatmul/tests/gguf.txt"
BLOCKS = 1024
TYPES = (
    "Q4_0,Q4_1,Q5_0,Q5_1,Q8_0,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,TQ1_0,TQ2_0,"
    "IQ1_S,IQ1_M,IQ2_XXS,IQ2_XS,IQ2_S,IQ3_XXS,IQ3_S,IQ4_NL,IQ4_XS,Q1_0,Q2_0,PQ2_0,PTQ1_0"
)


def random_bytes(count: int) -> NDArray[np.uint8]:
    """As in formats.rs."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return ((state ^ state >> 32) * np.uint64(0xD6E8FEB86659FD93) >> 56).astype(np.uint8)


def by_definition(blocks: NDArray[np.uint8], levels: list[int]) -> NDArray[np.float32]:
    """An f16, and then a string of indices into `levels`."""
    width = len(levels).bit_length() - 1
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(BLOCKS, -1, width)
    return (
        blocks[:, :2].copy().view(np.float16) * np.array(levels, np.float32)[bits @ (1 << np.arange(width))]
    )


def ptq1_0(blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Runs of 16, 8 and 2 bytes, and then an f16. A byte is a fraction of 256 with 5 digits in base 3, or in the last run 4."""
    runs = [(blocks[:, :16], 5), (blocks[:, 16:24], 5), (blocks[:, 24:26], 4)]
    digits = [run.astype(int) * 3**place % 256 * 3 // 256 for run, count in runs for place in range(count)]
    return blocks[:, 26:].copy().view(np.float16) * (np.hstack(digits) - 1).astype(np.float32)


# The bytes of a block, and what decodes blocks.
DEFINED: dict[str, tuple[int, Callable[[NDArray[np.uint8]], NDArray[np.float32]]]] = {
    "Q1_0": (18, partial(by_definition, levels=[-1, 1])),
    "Q2_0": (18, partial(by_definition, levels=[-1, 0, 1, 2])),
    "PQ2_0": (34, partial(by_definition, levels=[-1, 0, 1, 2])),
    "PTQ1_0": (28, ptq1_0),
}


def line(name: str) -> str:
    if name in DEFINED:
        size, decode = DEFINED[name]
    else:
        kind = gguf.GGMLQuantizationType[name]
        size, decode = gguf.GGML_QUANT_SIZES[kind][1], partial(gguf.dequantize, qtype=kind)
    values = decode(random_bytes(BLOCKS * size).reshape(BLOCKS, size))
    bits = np.where(np.isnan(values), 1, values.view(np.uint32)).reshape(-1).astype(np.uint64)
    return f"{name} {size} {(bits * np.arange(1, 2 * len(bits), 2, dtype=np.uint64)).sum():x}\n"


with np.errstate(all="ignore"):
    FILE.write_text("".join(map(line, TYPES.split(","))))
