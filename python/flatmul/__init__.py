"""Quantized matmul and attention whose results do not depend on the batch.

The functions that MLX has take its arguments. Arrays are NumPy's or any DLPack tensors, on the CPU or on CUDA,
and a result is of the kind of the first. `prepare` is the fast path, and `flatmul.torch` has layers.
"""

from ._attention import scaled_dot_product_attention
from ._caches import write_cache
from ._devices import check_indices, set_threads
from ._fused import experts, fused_linear, fused_qkv
from ._layers import activate, add, add_rms_norm, gate, hadamard, layer_norm, rms_norm, rope, weighted_sum
from ._native import VERSION
from ._products import dense_linear, gather_qmm, qqmm, quantized_matmul
from ._quantize import dequantize, quantize
from ._recurrent import delta_rule, short_convolution
from ._scores import argmax, log_probabilities, log_softmax, top_k
from ._weights import Weights, fuse, prepare

__version__: str = VERSION

__all__ = [
    "Weights",
    "activate",
    "add",
    "add_rms_norm",
    "argmax",
    "check_indices",
    "delta_rule",
    "dense_linear",
    "dequantize",
    "experts",
    "fuse",
    "fused_linear",
    "fused_qkv",
    "gate",
    "gather_qmm",
    "hadamard",
    "layer_norm",
    "log_probabilities",
    "log_softmax",
    "prepare",
    "qqmm",
    "quantize",
    "quantized_matmul",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "set_threads",
    "short_convolution",
    "top_k",
    "weighted_sum",
    "write_cache",
]
