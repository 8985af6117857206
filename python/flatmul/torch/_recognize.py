"""Telling what a model's module computes. A name or an attribute suggests it, and a trial with random numbers decides.

A trial runs on the CPU, on a stand-in for the module. So it calls no hook, and needs no weights.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._layers import gate
from .._scores import top_k
from ._experts import STACKS, Arrangement
from ._norms import Activation, LayerNorm, RMSNorm

# torch gives the last elements of these other bits than the rest.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu", "NewGELUActivation": "gelu"}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def is_plain(
    module: nn.Module, names: tuple[str, ...] = ("weight", "bias"), children: tuple[str, ...] = ()
) -> bool:
    """Whether a replacement would lose nothing. Pruning, offloading and sharding each add something to a layer."""
    tensors, forward = (
        dict([*module.named_parameters(), *module.named_buffers()]),
        vars(module).get("forward"),
    )
    return (
        (forward is None or getattr(forward, "__func__", None) is type(module).forward)
        and all(name in children for name, _ in module.named_children())
        and not any(getattr(module, name) for name in _STATE_HOOKS)
        and all(name in names for name in tensors)
        and all(
            type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided for own in tensors.values()
        )
        and all(own.dtype in _FLOATS and own.numel() for own in tensors.values())
    )


def _random(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _stand_in(module: nn.Module, **tensors: Tensor) -> Any:
    own = copy.copy(module)
    vars(own).pop("forward", None)
    vars(own).update(tensors, _parameters={}, _buffers={})
    return own


def _agree(ours: Tensor, theirs: object) -> bool:
    return (
        isinstance(theirs, Tensor)
        and ours.shape == theirs.shape
        and torch.allclose(ours, theirs.float(), 1e-3, 1e-4)
    )


def _has_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _rms_norm(module: Any) -> Callable[[Any], nn.Module] | None:
    """Some of that name add 1 to their weight, and others take a gate or norm in groups."""
    weight, eps = (
        getattr(module, "weight", None),
        getattr(module, "variance_epsilon", getattr(module, "eps", None)),
    )
    # A weight that is no parameter is a placeholder, which need not have the size of the input.
    if (
        not isinstance(weight, nn.Parameter)
        or weight.ndim != 1
        or eps is None
        or len(module.state_dict()) > 1
    ):
        return None
    x, gains = _random(2, len(weight)), nn.Parameter(_random(len(weight)))
    theirs = _stand_in(module, weight=gains).forward(x)
    fitting = [
        adds_one for adds_one in (False, True) if _agree(RMSNorm(gains, eps, adds_one).forward(x), theirs)
    ]
    return (lambda old: RMSNorm(old.weight, eps, fitting[0])) if fitting else None


def _layer_norm(old: Any) -> nn.Module:
    new = LayerNorm(old.normalized_shape, old.eps, device="meta")
    new.weight, new.bias = old.weight, old.bias
    return new


def row_wise(module: Any) -> Callable[[Any], nn.Module] | None:
    """What makes ours of a norm or an activation."""
    name = type(module).__name__
    if not is_plain(module) or isinstance(module, RMSNorm):
        return None
    if name in _ACTIVATIONS:
        return lambda _: Activation(_ACTIVATIONS[name])
    if type(module) is nn.LayerNorm and module.bias is not None and module.weight.ndim == 1:
        return _layer_norm
    return _rms_norm(module) if name.endswith("RMSNorm") and _has_one_input(module) else None


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with transposed weights."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_embedding(module: Any) -> bool:
    """torch's own, or one that multiplies its rows by `embed_scale`."""
    if (
        not isinstance(module, nn.Embedding)
        or module.max_norm is not None
        or not is_plain(module, ("weight", "embed_scale"))
    ):
        return False
    if type(module) is nn.Embedding:
        return True
    if not type(module).__name__.endswith("ScaledWordEmbedding") or "embed_scale" not in module._buffers:
        return False
    weight, scale, ids = _random(3, 8), _random(), torch.tensor([[2, 0]], device="cpu")
    return _agree(
        weight[ids] * scale,
        _stand_in(module, weight=weight, embed_scale=scale, padding_idx=None).forward(ids),
    )


def renormalizes(module: Any) -> bool | None:
    """Of a router that takes the softmax of its largest logits: whether that is over those alone."""
    weight = getattr(module, "weight", None)
    if not (type(module).__name__.endswith("TopKRouter") and is_plain(module) and _has_one_input(module)):
        return None
    if (
        not isinstance(weight, nn.Parameter)
        or weight.ndim != 2
        or not isinstance(getattr(module, "top_k", None), int)
    ):
        return None
    x, weight = _random(1, 16, weight.shape[1])[0], _random(*weight.shape) * weight.shape[1] ** -0.5
    bias = None if getattr(module, "bias", None) is None else _random(len(weight))
    logits, theirs = (
        nn.functional.linear(x, weight, bias),
        _stand_in(module, weight=weight, bias=bias).forward(x),
    )  # type: ignore[arg-type]
    for renormalize in True, False:
        ids, weights = top_k(logits, module.top_k, renormalize)
        if len(theirs) == 3 and all(map(_agree, (logits, weights, ids.float()), theirs)):
            return renormalize
    return None


def arrangement(module: Any) -> Arrangement | None:
    """That of transformers' stacked experts, if we have their gate."""
    names = *STACKS, *(f"{name}_bias" for name in STACKS)
    if not all(hasattr(module, name) for name in (*STACKS, "_apply_gate", "is_transposed")):
        return None
    if not is_plain(module, names, ("act_fn",)) or getattr(module, "_is_expert_parallel", False):
        return None
    x, numbers = 5 * _random(8, 16), (getattr(module, "alpha", 1.702), getattr(module, "limit", 7.0))
    stand_in = copy.copy(module)
    if isinstance(getattr(module, "act_fn", None), nn.Module):
        stand_in._modules = {"act_fn": _stand_in(module.act_fn)}
        vars(stand_in.act_fn).update(_forward_hooks={}, _forward_pre_hooks={})
    theirs = stand_in._apply_gate(x)
    for interleaved, halves in (False, x.chunk(2, -1)), (True, (x[:, ::2], x[:, 1::2])):
        for activation in "silu", "gelu", "gpt-oss":
            if _agree(gate(halves[0], halves[1], activation, *numbers), theirs):
                return Arrangement(module.is_transposed, interleaved, (activation, *numbers))
    return None
