"""Quantizing a transformers model in place."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._scheme import Scheme
from . import _ops
from ._linear import QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

# Whether each class is GELU with tanh, and not SiLU. torch gives their last elements other bits than the rest.
_ACTIVATIONS = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True, "NewGELUActivation": True}


class Activation(nn.Module):
    def __init__(self, gelu: bool) -> None:
        super().__init__()
        self.gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        return _ops.activate(x, self.gelu)


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = weight, eps

    def forward(self, x: Tensor) -> Tensor:
        return _ops.rms_norm(x, self.weight, self.variance_epsilon)


def _as_norm(module: Any) -> RMSNorm | None:
    """Ours, if `module` is a norm that computes the same. Some of that name add 1 to their weight, or take a gate."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if not type(module).__name__.endswith("RMSNorm") or weight is None or eps is None or weight.ndim != 1:
        return None
    ours, x = (
        RMSNorm(weight, eps),
        torch.linspace(-1, 2, len(weight), device=weight.device).to(weight.dtype)[None],
    )
    return ours if torch.allclose(ours(x), module(x), rtol=0.03, atol=1e-4) else None


def _first_positions(mask: Tensor, positions: Tensor) -> Tensor:
    """The position of each sequence's key 0, which makes its bits independent of padding and of dropped keys.

    The first query that sees a key stands at the last that it sees. Whatever the positions, no key that is seen is
    taken for padding.
    """
    seen = mask.any(1)
    query = seen.any(2).int().argmax(1, keepdim=True)
    row = seen.gather(1, query[:, :, None].expand(-1, -1, seen.shape[2]))[:, 0]
    own_key = seen.shape[2] - 1 - row.flip(1).int().argmax(1)
    first = positions.expand(len(mask), -1).gather(1, query)[:, 0] - own_key
    return torch.maximum(first, -seen.any(1).int().argmax(1))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function of transformers, for the masks that its `sdpa` gets."""
    if dropout or options.get("position_bias") is not None:
        raise ValueError(
            "flatmul's attention has no dropout and no position bias; is the model in eval mode?"
        )
    (batch, _, queries, size), positions = query.shape, options.get("position_ids")
    mask: Tensor | str | None = attention_mask
    first = None
    if attention_mask is None:
        if queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            # Keys past the queries are the empty slots of a static cache.
            mask, key, value = "causal", key[:, :, :queries], value[:, :, :queries]
    elif attention_mask.dtype == torch.bool and positions is not None and positions.ndim == 2:
        first = _first_positions(attention_mask.expand(batch, -1, queries, -1), positions)
    out = _ops.attention(
        query,
        key,
        value,
        scale=size**-0.5 if scaling is None else scaling,
        mask=mask,
        sinks=options.get("s_aux"),
        soft_cap=options.get("softcap"),
        first_positions=first,
    )
    return out.transpose(1, 2).contiguous(), None


def _use_our_attention(model: Any) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register("flatmul", _attend)
    AttentionMaskInterface.register("flatmul", sdpa_mask)
    model.set_attn_implementation("flatmul")


def quantize_model(
    model: Model,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    precision: str | None = None,
    keep_float: Callable[[str], bool] | None = None,
) -> Model:
    """Quantize a model's `nn.Linear` layers in place, on the device that they are on, and return the model.

    A transformers model also gets our attention, RMS norm and activation. For Llama and its like, a token's logits
    then have the same bits whatever the batch, its padding, or the number of tokens in a pass.

    A layer keeps its floats if `keep_float` is true of its name, or if its inputs are not whole groups. It still
    runs on our kernels. Embeddings stay as they are.
    """
    scheme, replaced = Scheme.of(group_size, bits, mode), dict[int, nn.Module]()
    if precision not in (None, "exact", "high", "fast"):
        raise ValueError(f"precision is 'exact', 'high' or 'fast', not {precision!r}")
    for name, parameter in model.named_parameters():
        if parameter.device.type not in ("cpu", "cuda") or parameter.dtype == torch.float64:
            found = f"{parameter.dtype} on {parameter.device}"
            raise ValueError(f"{name} is {found}, and must be 16 or 32 bits wide, on the CPU or on CUDA")

    def replacement(name: str, module: nn.Module) -> nn.Module | None:
        if type(module) is nn.Linear:
            if module.in_features % scheme.group_size or (keep_float and keep_float(name)):
                return QuantizedLinear(module.weight, bias=module.bias, precision=precision)
            return QuantizedLinear.from_linear(module, group_size, bits, mode, precision=precision)
        gelu = _ACTIVATIONS.get(type(module).__name__)
        return _as_norm(module) if gelu is None else Activation(gelu)

    # Only names are held, so that each layer's floats are freed as soon as it is replaced.
    names = [(name, id(module)) for name, module in model.named_modules(remove_duplicate=False) if name]
    with torch.no_grad():
        for name, identity in names:
            if new := replaced.get(identity) or replacement(name, model.get_submodule(name)):
                replaced[identity] = new.train(model.training)
                model.set_submodule(name, new)
    if hasattr(model, "set_attn_implementation"):
        _use_our_attention(model)
    return model
