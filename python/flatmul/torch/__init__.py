"""Layers for PyTorch, for inference: they have no gradients.

Their operations are registered with `torch.library`, so `torch.compile` and CUDA graphs can take them.
"""

from ._linear import QuantizedLinear
from ._model import quantize_model
from ._ops import attention, rms_norm
from ._parallel import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "ColumnParallelLinear",
    "QuantizedLinear",
    "RowParallelLinear",
    "attention",
    "quantize_model",
    "rms_norm",
]
