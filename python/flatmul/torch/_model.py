"""Quantizing a model in place."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from . import _report, _transformers
from ._plan import Plan, Settings
from ._prepared import check_finite
from ._weights import QuantizedWeights

Model = TypeVar("Model", bound=nn.Module)


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.device.type not in ("cpu", "cuda") or parameter.dtype == torch.float64:
            found = f"{parameter.dtype} on {parameter.device}"
            raise ValueError(f"{name} is {found}, and must be 16 or 32 bits wide, on the CPU or on CUDA")


def finish(model: nn.Module, plan: Plan) -> None:
    """What follows once `plan` has replaced the modules."""
    obstacles = {own: _transformers.attention_obstacle(own) for own in _transformers.models_in(model)}
    for own, obstacle in obstacles.items():
        _transformers.copy_config(own)
        _transformers.forget_ties(own)
        if obstacle is None and any(map(_transformers.is_switchable, own.modules())):
            _transformers.use_our_attention(own)
    if report := _report.shortfalls(
        model, plan.unfit, plan.conflicts, list(filter(None, obstacles.values()))
    ):
        warnings.warn(report, stacklevel=3)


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
    """Quantize a model's linear layers, embeddings and experts in place, on their device, and return the model.

    It also gets our norms and activations, and a transformers model our attention. For Llama and its like, a token's
    logits then have the same bits whatever the batch, its padding, or the number of tokens in a pass. For other
    models, a warning says which weights stay floats, and which modules' bits can depend on the batch.

    A language model's head, its embeddings and its routers are affine with `head_bits`, or like the other layers if
    that is None or equals `bits`. A layer keeps its floats if `keep_float` is true of its name, or if its inputs are
    not whole groups. It still runs on our kernels, and is frozen, unless it is an embedding. peft's adapters stay
    floats that are trained.
    """
    settings = Settings.of(group_size, bits, mode, head_bits, precision, keep_float)
    _check_parameters(model)
    _transformers.drop_hub_kernels(model)
    plan = Plan(model, settings)
    for target in plan.targets:
        for name in (name for name, schemes in target.schemes.items() if schemes[0]):
            check_finite(
                f"{target.names[0]}.{name}", model.get_parameter(f"{target.names[0]}.{name}").detach()
            )
    if plan.conflicts and all(not issubclass(own.kind, nn.Linear) for own in plan.targets):
        raise ValueError(
            f"{plan.conflicts[0] or 'the layer'} is already quantized with other settings, and its floats are gone; "
            "load the float model again and quantize that"
        )
    if not plan.targets and not any(isinstance(own, QuantizedWeights) for own in model.modules()):
        warnings.warn(_report.nothing_to_quantize(model), stacklevel=2)
        return model
    plan.apply(model)
    finish(model, plan)
    for own in _transformers.models_in(model):
        from ._pretrained import FlatmulConfig, FlatmulQuantizer

        own.hf_quantizer = FlatmulQuantizer(FlatmulConfig(group_size, bits, mode, head_bits, precision))
    return model
