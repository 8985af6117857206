"""Quantized matmul and attention whose results do not depend on the batch.

The functions that MLX has take its arguments. Arrays are NumPy's or any DLPack tensors, on the CPU or on CUDA,
and a result is of the kind of the first. `prepare` is the fast path, and `flatmul.torch` has layers.
"""

from ._attention import scaled_dot_product_attention
from ._devices import check_indices, set_threads
from ._layers import rms_norm
from ._native import VERSION
from ._products import gather_qmm, qqmm, quantized_matmul
from ._quantize import dequantize, quantize
from ._weights import Weights, fuse, prepare

__version__: str = VERSION

__all__ = [
    "Weights",
    "check_indices",
    "dequantize",
    "fuse",
    "gather_qmm",
    "prepare",
    "qqmm",
    "quantize",
    "quantized_matmul",
    "rms_norm",
    "scaled_dot_product_attention",
    "set_threads",
]
