"""Operations and layers for PyTorch, whose forward pass has the same bits in training as in inference.

The operations are registered with `torch.library`, so `torch.compile` and CUDA graphs can take them.
"""

from typing import TYPE_CHECKING, Any

from . import _adapters  # noqa: F401
from ._attention import attention, write_cache
from ._linear import DenseLinear, QuantizedEmbedding, QuantizedLinear
from ._model import quantize_model
from ._parallel import ColumnParallelLinear, RowParallelLinear
from ._products import dense_linear, experts, fused_linear, fused_qkv, gather, linear, lookup
from ._recurrent import delta_rule, short_convolution
from ._rowwise import (
    activate,
    add,
    add_rms_norm,
    argmax,
    gate,
    hadamard,
    layer_norm,
    log_probabilities,
    log_softmax,
    rms_norm,
    rope,
    top_k,
    weighted_sum,
)
from ._update import update_weights
from ._weights import QuantizedWeights

if TYPE_CHECKING:
    from ._pretrained import FlatmulConfig as FlatmulConfig

# `FlatmulConfig` is public too. It is left out here so that `import *` does not need transformers.
__all__ = [
    "ColumnParallelLinear",
    "DenseLinear",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedWeights",
    "RowParallelLinear",
    "activate",
    "add",
    "add_rms_norm",
    "argmax",
    "attention",
    "delta_rule",
    "dense_linear",
    "experts",
    "fused_linear",
    "fused_qkv",
    "gate",
    "gather",
    "hadamard",
    "layer_norm",
    "linear",
    "log_probabilities",
    "log_softmax",
    "lookup",
    "quantize_model",
    "rms_norm",
    "rope",
    "short_convolution",
    "top_k",
    "update_weights",
    "weighted_sum",
    "write_cache",
]


def __getattr__(name: str) -> Any:
    if name != "FlatmulConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._pretrained import FlatmulConfig

    return FlatmulConfig
