"""Taking over a model whose quantization is "flatmul", while vLLM makes its configs."""

import copy
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from .. import ARCHITECTURES, NAME


class FlatmulQuantization(QuantizationConfig):
    """It only makes the name known. Our model has none of the layers that vLLM would ask it about."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FlatmulQuantization":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        raise NotImplementedError(
            f"flatmul runs only whole models of its own, and vLLM asks for the layer {prefix}"
        )


def _take_over(model_config: Any) -> None:
    """Names our model in the checkpoint's config, and moves what that says of quantization out of vLLM's sight."""
    from .._family import Family
    from . import model

    config = model_config.hf_config
    architectures = config.architectures or []
    family = Family(config, architectures[0] if architectures else None)
    architecture = ARCHITECTURES[family.delta is not None]
    if family.is_qwen3_5:
        # These give a picture's axes their own positions. A text has the same on all, and the decoder takes one.
        for name in "mrope_section", "mrope_interleaved":
            family.config.rope_parameters.pop(name, None)
    if model_config.model_impl not in ("auto", "vllm"):
        raise ValueError(
            f"flatmul runs its own model, and not that of --model-impl {model_config.model_impl}"
        )
    found = [
        vars(config).pop(name, None) for name in ("quantization", "quantization_config", "compression_config")
    ]
    found = [own for own in found if own]
    stored = next((own for own in found if own.get("quant_method")), found[0] if found else None)
    config.flatmul_checkpoint, config.quantization_config = copy.deepcopy(stored), {"quant_method": NAME}
    config.architectures, model_config.quantization = [architecture, *architectures], NAME
    # Of a class that it knows only by name, vLLM would learn the interfaces in a new process.
    ModelRegistry.register_model(architecture, getattr(model, architecture))


def _before_reading(post_init: Callable[..., None]) -> Callable[..., None]:
    @wraps(post_init)
    def wrapped(model_config: Any, *arguments: Any, **options: Any) -> None:
        # Some of Mistral's folders also have files with names and a config of their own, which vLLM would prefer.
        if model_config.quantization == NAME and model_config.config_format == "auto":
            model_config.config_format = "hf"
        post_init(model_config, *arguments, **options)

    return wrapped


def _after_reading(describe: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM calls `describe` between reading a config and choosing the model's class, and has no hook there."""

    @wraps(describe)
    def wrapped(model_config: Any, *arguments: Any, **options: Any) -> Any:
        config = model_config.hf_config
        stored = getattr(config, "quantization_config", None)
        # What `save_pretrained` wrote needs no flag.
        wanted = model_config.quantization or (
            stored.get("quant_method") if isinstance(stored, dict) else None
        )
        if wanted == NAME and set(ARCHITECTURES).isdisjoint(config.architectures or ()):
            _take_over(model_config)
        return describe(model_config, *arguments, **options)

    return wrapped


class _Checks(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(config: Any) -> None:
        from .promise import keep

        # Such as the parser of gpt-oss's reasoning.
        for architecture in config.model_config.architectures[1:]:
            if architecture in MODELS_CONFIG_MAP:
                MODELS_CONFIG_MAP[architecture].verify_and_update_config(config)
        keep(config)


@cache
def install() -> None:
    register_quantization_config(NAME)(FlatmulQuantization)
    for architecture in ARCHITECTURES:
        ModelRegistry.register_model(architecture, f"{__package__}.model:{architecture}")
        MODELS_CONFIG_MAP[architecture] = _Checks
    ModelConfig.__post_init__ = _before_reading(ModelConfig.__post_init__)
    ModelConfig.get_model_arch_config = _after_reading(ModelConfig.get_model_arch_config)
