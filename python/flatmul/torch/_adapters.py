"""Noticing that peft has wrapped one of our layers, whether before or after it was quantized."""

from torch import nn

from ._linear import DenseLinear, QuantizedEmbedding, QuantizedLinear
from ._weights import QuantizedWeights


def _trainable(layer: QuantizedWeights) -> nn.Module:
    """A layer of floats with the dequantized weights."""
    weight = nn.Parameter(layer.weight.clone())
    if isinstance(layer, QuantizedEmbedding) and layer.embed_scale is None:
        return nn.Embedding(*weight.shape, padding_idx=layer.padding_idx, _weight=weight)  # type: ignore[misc]
    if not isinstance(layer, QuantizedLinear):
        raise TypeError(
            f"peft cannot train this {type(layer).__name__} whole; add the adapter before quantize_model"
        )
    new = DenseLinear(layer.in_features, layer.out_features, bias=False, device="meta")
    new.weight = weight
    if layer.bias is not None:
        new.bias = nn.Parameter(layer.bias.clone())
    return new


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """What it returns takes the place of `child`."""
    if not isinstance(child, QuantizedWeights) or not type(parent).__module__.startswith("peft."):
        return None
    if name == "base_layer":
        from ._lora import adopt

        adopt(parent)
    # For `modules_to_save`, peft is about to train a copy of the layer.
    return _trainable(child) if name == "original_module" and name not in parent._modules else None


# peft has no table of quantized layers to add ours to, and torch tells of each module that is put into another.
nn.modules.module.register_module_module_registration_hook(_on_registration)
