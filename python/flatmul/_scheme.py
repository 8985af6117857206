"""MLX's modes, and the arrays that hold weights in each."""

import math
import operator
import re
from dataclasses import dataclass

from ._arrays import Array, Arrays, promote

# The default group size and bits. Only affine has others.
_MODES = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}

Layout = list[tuple[tuple[int, ...], str]]
"""The shape and the type of each array."""


@dataclass(frozen=True)
class Scheme:
    mode: str
    group_size: int
    bits: int

    @staticmethod
    def of(group_size: int | None, bits: int | None, mode: str) -> "Scheme":
        if not isinstance(mode, str):
            raise TypeError(f"mode must be a string, not {type(mode).__name__}")
        if mode not in _MODES:
            raise ValueError(f"unknown mode {mode!r}; expected one of {', '.join(_MODES)}")
        defaults = _MODES[mode]
        group_size = defaults[0] if group_size is None else operator.index(group_size)
        bits = defaults[1] if bits is None else operator.index(bits)
        groups, widths = ((32, 64, 128), (1, 2, 3, 4, 5, 6, 8)) if mode == "affine" else zip(defaults)
        for what, value, legal in ("group_size", group_size, groups), ("bits", bits, widths):
            if value not in legal:
                raise ValueError(f"{mode} takes a {what} of {' or '.join(map(str, legal))}, not {value}")
        return Scheme(mode, group_size, bits)

    @staticmethod
    def named(format: str) -> "Scheme":
        """The inverse of `format`. Other tools' checkpoints also have the modes "int", "uint" and "fp8"."""
        if parts := re.fullmatch(r"(affine|u?int|fp)(\d)-g(\d+)", format):
            return Scheme("fp8" if parts[1] == "fp" else parts[1], int(parts[3]), int(parts[2]))
        return Scheme.of(None, None, format)

    @property
    def is_mlxs(self) -> bool:
        return self.mode in _MODES

    @property
    def format(self) -> str:
        if self.is_mlxs and self.mode != "affine":
            return self.mode
        return f"{self.mode.removesuffix('8')}{self.bits}-g{self.group_size}"

    def layout(self, shape: tuple[int, ...], dtype: str) -> Layout:
        """Of the codes, the scales and any biases that floats of this shape and type become."""
        if len(shape) < 2:
            raise ValueError(f"weights must have 2 axes or more, not shape {shape}")
        *leading, columns = shape
        if columns % self.group_size:
            raise ValueError(f"the last axis of weights {shape} is not whole groups of {self.group_size}")
        codes, groups = (*leading, columns * self.bits // 32), (*leading, columns // self.group_size)
        sides = [(groups, dtype)] * 2 if self.mode == "affine" else [(groups, "uint8")]
        return [(codes, "uint32"), *sides]

    def read(
        self, arrays: Arrays, w: Array, scales: Array, biases: Array | None
    ) -> tuple[list[Array], tuple[int, ...]]:
        """The checked arrays, with one type for scales and biases, and the shape of the floats they stand for."""
        if (biases is None) == (self.mode == "affine"):
            raise ValueError(f"{self.mode} weights {'need' if biases is None else 'have no'} biases")
        planes, dtype = [w, scales], "uint8"
        if biases is not None:
            dtype = promote("scales and biases", arrays.dtype(scales), arrays.dtype(biases))
            planes = [w, arrays.cast(scales, dtype), arrays.cast(biases, dtype)]
        shape = (*scales.shape[:-1], math.prod(scales.shape[-1:]) * self.group_size)
        names = ["w", "scales", "biases"]
        for name, plane, (wanted, kind) in zip(names, planes, self.layout(shape, dtype), strict=False):
            if arrays.dtype(plane) != kind:
                raise ValueError(f"{name} must be {kind} in {self.format}, not {arrays.dtype(plane)}")
            if tuple(plane.shape) != wanted:
                raise ValueError(
                    f"with scales {tuple(scales.shape)} in {self.format}, {name} must have shape {wanted}, "
                    f"not {tuple(plane.shape)}"
                )
        return planes, shape

    def check_global(self, arrays: Arrays, scale: Array, count: int = 1) -> None:
        if self.mode != "nvfp4":
            raise ValueError(f"only nvfp4 has a global scale, and the mode is {self.mode}")
        if arrays.dtype(scale) != "float32" or math.prod(scale.shape) not in (1, count):
            found = f"{arrays.dtype(scale)} of shape {tuple(scale.shape)}"
            raise ValueError(f"a global scale is one float32 for a matrix, not {found}")

    def global_scales(self, arrays: Arrays, scale: Array | None, count: int = 1) -> list[float | None]:
        """One for each of `count` matrices."""
        if scale is None:
            return [None] * count
        self.check_global(arrays, scale, count)
        return arrays.broadcast(scale.reshape(-1), [count]).tolist()


def as_matrix(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def as_stack(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])
