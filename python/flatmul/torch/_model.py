"""Quantizing a model in place."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._scheme import Scheme
from . import _ops, _report, _transformers
from ._linear import QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)

# Whether each class is GELU with tanh, and not SiLU. torch gives their last elements other bits than the rest.
_ACTIVATIONS = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True, "NewGELUActivation": True}

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Where a module keeps the hooks that run around its calls.
_CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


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


def _is_plain(module: nn.Module) -> bool:
    """Whether a replacement would lose nothing. Pruning, offloading and sharding each add something to a layer."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    return (
        "forward" not in vars(module)
        and not list(module.children())
        and not any(getattr(module, name) for name in _STATE_HOOKS)
        and all(name in ("weight", "bias") for name in tensors)
        and all(
            type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided for own in tensors.values()
        )
        and all(own.dtype in _FLOATS and own.numel() for own in tensors.values())
    )


def _as_norm(module: Any) -> RMSNorm | None:
    """Ours, if `module` is a norm that computes the same. Some of that name add 1 to their weight, or take a gate."""
    if (
        not type(module).__name__.endswith("RMSNorm")
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return None
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    # A weight that is no parameter is a placeholder, which need not have the size of the input.
    if (
        not isinstance(weight, nn.Parameter)
        or eps is None
        or weight.ndim != 1
        or len(module.state_dict()) > 1
    ):
        return None
    x = torch.linspace(-1, 2, len(weight), device=weight.device).to(weight.dtype)[None]
    ours = RMSNorm(weight, eps)
    # Calling `forward` itself keeps this trial from the caller's hooks.
    return ours if torch.allclose(ours.forward(x), module.forward(x), rtol=0.03, atol=1e-4) else None


def _heads(model: nn.Module) -> set[int]:
    """The ids of the layers that give a score for each token of a vocabulary."""
    tables = [own.weight for own in model.modules() if isinstance(own, nn.Embedding)]
    linears = [
        (name, own) for name, own in model.named_modules() if isinstance(own, nn.Linear | QuantizedLinear)
    ]
    heads = [own.get_output_embeddings() for own in _transformers.models_in(model)]
    heads += [own for name, own in linears if name.rpartition(".")[2] == "lm_head"]
    heads += [own for _, own in linears if any(own.weight is table for table in tables)]
    if not _transformers.models_in(model):
        heads += [own for _, own in linears[-1:] if any(own.out_features == len(table) for table in tables)]
    return set(map(id, heads))


def _head_scheme(scheme: Scheme, bits: int | None) -> Scheme:
    return scheme if bits in (None, scheme.bits) else Scheme.of(max(scheme.group_size, 32), bits, "affine")


def _quantized(
    linear: Any, scheme: Scheme | None, other: Scheme | None, precision: str | None
) -> QuantizedLinear:
    """`linear` in `scheme`, or in floats for None. It also loads a `state_dict` in the `other` scheme."""
    if scheme is None:
        layer = QuantizedLinear(linear.weight, bias=linear.bias, precision=precision)
    else:
        layer = QuantizedLinear.from_linear(linear, **asdict(scheme), precision=precision)
    layer._other_scheme = other
    return layer


def _replace(model: nn.Module, names: list[str], make: Callable[[nn.Module], nn.Module]) -> None:
    old = model.get_submodule(names[0])
    new = make(old).train(old.training)
    # The very same dictionaries move over, so the hooks' handles can still remove them.
    vars(new).update({name: getattr(old, name) for name in _CALL_HOOKS})
    for name in names:
        model.set_submodule(name, new)


class _Plan:
    """Every decision about a model, made before anything in it changes.

    It holds names and no layers, so that each layer's floats are freed as soon as it is replaced.
    """

    def __init__(
        self,
        model: nn.Module,
        scheme: Scheme,
        head_scheme: Scheme,
        precision: str | None,
        keep_float: Callable[[str], bool] | None,
    ) -> None:
        # A module that is used in several places has several names.
        self.linears: list[tuple[list[str], Callable[[nn.Module], nn.Module]]] = []
        self.others: list[tuple[list[str], nn.Module]] = []
        # The layers that stay floats against the caller's wish, and those that are already quantized otherwise.
        self.unfit: list[str] = []
        self.conflicts: list[str] = []
        places: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            places.setdefault(module, []).append(name)
        heads = _heads(model)
        for module, names in places.items():
            replaceable = module is not model and _is_plain(module)
            if isinstance(module, QuantizedLinear) or (replaceable and type(module) is nn.Linear):
                wanted: Scheme | None = head_scheme if id(module) in heads else scheme
                # A head also loads from a model that was saved with all its layers alike.
                other = None if wanted == scheme or module.in_features % scheme.group_size else scheme
                if keep_float and any(map(keep_float, names)):
                    wanted = other = None
                elif wanted and module.in_features % wanted.group_size:
                    wanted = None
                    self.unfit.append(names[0])
                if not isinstance(module, QuantizedLinear):
                    if wanted and not all(map(torch.isfinite, module.weight.aminmax())):
                        raise ValueError(
                            f"{names[0]}.weight holds a NaN or an infinity, which cannot be quantized"
                        )
                    make = partial(_quantized, scheme=wanted, other=other, precision=precision)
                    self.linears.append((names, make))
                elif (None if module._is_dense else module._scheme, module.precision) != (wanted, precision):
                    self.conflicts.append(names[0])
            elif replaceable:
                gelu = _ACTIVATIONS.get(type(module).__name__)
                if new := _as_norm(module) if gelu is None else Activation(gelu):
                    self.others.append((names, new))


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.device.type not in ("cpu", "cuda") or parameter.dtype == torch.float64:
            found = f"{parameter.dtype} on {parameter.device}"
            raise ValueError(f"{name} is {found}, and must be 16 or 32 bits wide, on the CPU or on CUDA")


def quantize_model(
    model: Model,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    head_bits: int | None = 8,
    precision: str | None = None,
    keep_float: Callable[[str], bool] | None = None,
) -> Model:
    """Quantize a model's `nn.Linear` layers in place, on the device that they are on, and return the model.

    A transformers model also gets our attention, RMS norm and activation. For Llama and its like, a token's logits
    then have the same bits whatever the batch, its padding, or the number of tokens in a pass. For other models, a
    warning says which weights stay floats, and which modules' bits can depend on the batch.

    A language model's head is affine with `head_bits`, or like the other layers if that is None or equals `bits`.
    Embeddings stay floats, tied or not. A layer keeps its floats if `keep_float` is true of its name, or if its
    inputs are not whole groups. It still runs on our kernels.
    """
    scheme = Scheme.of(group_size, bits, mode)
    if precision not in (None, "exact", "high", "fast"):
        raise ValueError(f"precision is 'exact', 'high' or 'fast', not {precision!r}")
    _check_parameters(model)
    with torch.no_grad():
        plan = _Plan(model, scheme, _head_scheme(scheme, head_bits), precision, keep_float)
    if plan.conflicts and not plan.linears:
        raise ValueError(
            f"{plan.conflicts[0] or 'the layer'} is already quantized with other settings, and its floats are gone; "
            "load the float model again and quantize that"
        )
    if not plan.linears and not any(isinstance(own, QuantizedLinear) for own in model.modules()):
        warnings.warn(_report.nothing_to_quantize(model), stacklevel=2)
        return model

    obstacles = {own: _transformers.attention_obstacle(own) for own in _transformers.models_in(model)}
    with torch.no_grad():
        for names, make in plan.linears:
            _replace(model, names, make)
        for names, new in plan.others:
            _replace(model, names, lambda _, new=new: new)  # type: ignore[misc]
    for own, obstacle in obstacles.items():
        if obstacle is None and any(map(_transformers.is_switchable, own.modules())):
            _transformers.use_our_attention(own)
        if any(isinstance(layer, QuantizedLinear) and not layer._is_dense for layer in own.modules()):
            own.save_pretrained = _transformers.refuse_save_pretrained
    if report := _report.shortfalls(
        model, plan.unfit, plan.conflicts, list(filter(None, obstacles.values()))
    ):
        warnings.warn(report, stacklevel=2)
    return model
