"""From the tensors of a checkpoint's layer to our stored tensors, whichever tool wrote them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._scheme import Scheme
from ._memory import EXTRAS, PLANES
from ._weights import read_layer

Stored = tuple[Scheme | None, dict[str, Tensor]]

SIGNS = {"scales", "qweight", "weight_packed", "weight_scale", "weight_scale_inv", "scale"}
"""Only a quantized layer has a tensor of one of these names."""
# MLX's global scale is the weight that this product of a code and a scale stands for.
_LARGEST_NVFP4 = 2688


def _is_another_tools(config: Mapping[str, Any]) -> bool:
    """Whether a `quantization_config` is neither mlx-lm's nor ours."""
    return config.get("quant_method", "flatmul") != "flatmul" or "quantization" in config


def stored_of(tensors: Mapping[str, Tensor], config: Mapping[str, Any], name: str) -> Stored:
    """`config` is the checkpoint's `quantization_config`, and `name` the layer's name in the checkpoint."""
    if _is_another_tools(config) and SIGNS & tensors.keys():
        return read_layer(tensors, config)
    if "weight" not in tensors:
        raise ValueError("tensor `weight` is missing")
    if "scales" not in tensors:
        return None, {"weight": tensors["weight"]}
    stored = {name: tensors[name] for name in (*PLANES, *EXTRAS) if name in tensors}
    if "global_scale" in tensors:
        factor = tensors["global_scale"].float().reshape(*stored["weight"].shape[:-2], 1) / _LARGEST_NVFP4
        stored["row_factors"] = factor.expand(stored["weight"].shape[:-1])
    # As in mlx-lm, a layer may have settings of its own.
    own = config.get(name)
    settings = own if isinstance(own, Mapping) else config
    group_size, bits, mode = settings.get("group_size"), settings.get("bits"), settings.get("mode", "affine")
    is_foreign = mode in ("int", "uint", "fp8")
    return Scheme(mode, group_size, bits) if is_foreign else Scheme.of(group_size, bits, mode), stored  # type: ignore[arg-type]
