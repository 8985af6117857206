"""The layers of other tools' checkpoints: AWQ, GPTQ, auto-round, compressed-tensors, FP8 and ModelOpt."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _devices
from ._arrays import Array, Arrays, enter, is_torch, type_name
from ._native import Weights as NativeWeights

Layer: TypeAlias = Mapping[str, Array]
"""A layer's tensors, by the last part of their names."""

# The library takes safetensors' names for types.
_TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64",
    "int32": "I32",
    "uint32": "U32",
    "int8": "I8",
    "uint8": "U8",
}


def raw(array: Array) -> tuple[str, list[int], bytes]:
    """An array's type, its shape and its bytes."""
    if is_torch(array):
        import torch

        dtype, flat = type_name(array.dtype), array.detach().cpu().contiguous().reshape(-1)
        data = flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(array, np.ndarray | np.generic):
        dtype, data = array.dtype.name, np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
    else:
        raise TypeError(f"a checkpoint's tensors are NumPy's or torch's, not {type(array).__name__}")
    return _TYPES.get(dtype, dtype), list(array.shape), data


def as_json(config: Any) -> str:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise TypeError(f"quantization_config must be a dict, not {type(config).__name__}")
    return json.dumps(dict(settings), default=str)


def read(
    layers: Layer | Sequence[Layer], config: Any, device: str | None
) -> tuple[Arrays, NativeWeights, tuple[int, ...]]:
    """Prepares one layer, or a stack of experts, where its tensors are or on `device`. The last is the stack's shape."""
    stack = (len(layers),) if isinstance(layers, Sequence) else ()
    every = list(layers) if isinstance(layers, Sequence) else [layers]
    if not every or not all(isinstance(layer, Mapping) and layer for layer in every):
        raise TypeError("with a quantization_config, w is a dict of a layer's tensors, or a list of those")
    text = as_json(config)
    tensors = [{name: raw(own) for name, own in layer.items() if own is not None} for layer in every]
    # Small tensors, such as `weight_shape`, may have stayed on the CPU.
    largest = max(every[0].values(), key=lambda own: 0 if own is None else own.nbytes)
    arrays, _ = enter([largest])
    arrays.wait()
    adapter, stream = _devices.adapter(device, arrays.gpu), arrays.stream(lasting=True)
    return arrays, NativeWeights.of_checkpoint(arrays.device, text, tensors, stream, adapter), stack
