"""transformers' `from_pretrained` and `save_pretrained`, through its interface for quantizers. Importing this registers ours."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import _transformers
from ._checkpoint import Checkpoint
from ._model import finish
from ._plan import Matrices, Plan, Settings, Target, bias_name
from ._prepared import Prepared, check_finite
from ._weights import QuantizedWeights

NAME = "flatmul"


@register_quantization_config(NAME)
class FlatmulConfig(QuantizationConfigMixin):
    """The `quantization_config` of `from_pretrained`. A float checkpoint is quantized as it loads, as `quantize_model` would.

    A checkpoint that is quantized already, by flatmul, mlx-lm or a tool that flatmul reads, keeps its weights. Only
    `precision` then counts. `keep_float` lists layers by their names, or by the last parts of those.
    """

    def __init__(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        head_bits: int | None = 8,
        precision: str | None = None,
        keep_float: Sequence[str] = (),
    ) -> None:
        if isinstance(keep_float, str) or callable(keep_float):
            raise TypeError(f"keep_float is a list of names, not {keep_float!r}")
        scheme = Settings.of(group_size, bits, mode, head_bits, precision, None).scheme
        self.quant_method = NAME  # type: ignore[assignment]
        self.group_size, self.bits, self.mode = scheme.group_size, scheme.bits, scheme.mode
        self.head_bits, self.precision, self.keep_float = head_bits, precision, list(keep_float)

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """That of a checkpoint, which also has the settings of each layer that differs."""
        names = "group_size", "bits", "mode", "head_bits", "precision", "keep_float"
        own = cls(**{name: config_dict[name] for name in names if name in config_dict})
        own.__dict__.update(
            {name: value for name, value in config_dict.items() if isinstance(value, Mapping)}
        )
        return (own, kwargs) if return_unused_kwargs else own

    def _settings(self) -> Settings:
        def is_kept(name: str) -> bool:
            return any(f".{name}".endswith(f".{end}") for end in self.keep_float)

        return Settings.of(self.group_size, self.bits, self.mode, self.head_bits, self.precision, is_kept)


class _Quantize(ConversionOps):
    """Takes a float matrix as it is read, and gives transformers a placeholder of its shape."""

    def __init__(self, quantizer: "FlatmulQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Tensor]:
        results = {}
        for name, floats in input_dict.items():
            results[name] = floats = floats[0] if isinstance(floats, list) else floats
            if target := self.quantizer.awaited.get(name):
                parameter = name.rpartition(".")[2]
                if target.schemes[parameter][0]:
                    check_finite(name, floats)
                self.quantizer.made[name] = target.prepared(parameter, floats)
                results[name] = floats.new_zeros(()).expand(floats.shape)
        return results


def _check_fit(name: str, what: str, found: Sequence[int] | None, wanted: Tensor | None) -> None:
    shapes = [None if own is None else tuple(own) for own in (found, getattr(wanted, "shape", None))]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the {what} of {name} has shape {shapes[0]} in the checkpoint, and {shapes[1]} in the model"
        )


@register_quantizer(NAME)
class FlatmulQuantizer(HfQuantizer):
    """The model keeps its own modules while transformers loads it, and gets ours afterwards."""

    quantization_config: FlatmulConfig
    is_trainable = is_compileable = True  # type: ignore[assignment]

    def __init__(self, quantization_config: FlatmulConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._forget()

    def _forget(self) -> None:
        self.plan: Any = None
        # Of a float checkpoint: the target of each parameter that is quantized as it is read, and what became of it.
        self.awaited: dict[str, Target] = {}
        self.made: dict[str, Prepared] = {}
        # Of a quantized one: where each target's matrices lie in it. Tied targets have the same paths.
        self.checkpoint: Any = None
        self.paths: dict[str, dict[str, list[list[str]]]] = {}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and (
            len(set(device_map.values())) > 1 or "disk" in device_map.values()
        ):
            raise ValueError(f"flatmul loads a model onto one device, and the device_map is {device_map}")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        # `from_pretrained` would go on to download kernels that `drop_hub_kernels` drops.
        model.set_use_kernels = lambda *_, **__: None
        config = self.quantization_config
        stored = config.__dict__.pop("checkpoint", config.to_dict() if self.pre_quantized else None)
        beside = Path(checkpoint_files[0]).with_name("hf_quant_config.json") if checkpoint_files else None
        if stored is None and beside and beside.is_file():
            stored = json.loads(beside.read_text())
        settings, tied = config._settings(), model.all_tied_weights_keys
        if stored is None:
            self.plan = Plan(model, settings)
            # A tied matrix must reach transformers, which compares and shares it.
            self.awaited = {
                f"{target.names[0]}.{parameter}": target
                for target in self.plan.targets
                if len(target.names) == 1 and not {f"{target.names[0]}.weight"} & {*tied, *tied.values()}
                for parameter in target.schemes
            }
            return
        # Every module that could be quantized is a target, and those that the checkpoint has as floats stay so.
        narrowest = Settings.of(None, None, "nvfp4", None, config.precision, None)
        self.plan, self.checkpoint = Plan(model, narrowest), Checkpoint(model, checkpoint_files, stored)
        self._find_stored(model)

    def _find_stored(self, model: Any) -> None:
        """Hides the quantized targets from transformers, so that it neither loads nor makes their floats."""
        plan, checkpoint = self.plan, self.checkpoint
        for target in plan.targets:
            target.schemes = dict.fromkeys(target.schemes, (None,))
            if paths := checkpoint.paths(target, model.get_submodule(target.names[0])):
                self.paths[target.names[0]] = paths
        ties = [
            [name.removesuffix(".weight") for name in pair] for pair in model.all_tied_weights_keys.items()
        ]
        for one, other in [*(pair[::-1] for pair in ties), *ties]:
            if other in self.paths and "weight" not in checkpoint.layers.get(one, ()):
                self.paths.setdefault(one, self.paths[other])
        plan.targets = [
            own
            for own in plan.targets
            if own.names[0] in self.paths or not issubclass(own.kind, nn.Embedding)
        ]
        plan.unfit.clear()
        read = [
            path
            for paths in self.paths.values()
            for groups in paths.values()
            for group in groups
            for path in group
        ]
        if unread := checkpoint.unread(read):
            raise NotImplementedError(
                f"the checkpoint has quantized {unread[0]}, for which flatmul has no layer in this model"
            )
        for name in self.paths:
            module = model.get_submodule(name)
            # As plain attributes on the meta device, they still tell their shapes.
            vars(module).update(
                {key: own if own is None else own.detach() for key, own in module._parameters.items()}
            )
            module._parameters.clear()
        _transformers.forget_ties(model)
        stems = {
            re.sub(r"\d+", r"\\d+", re.escape(name.removeprefix(f"{model.base_model_prefix}.")))
            for name in (*self.paths, *read)
        }
        ignored = [
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(rf"(^|\.){stem}\." for stem in stems),
            r"\.[qkv]_scale$",
        ]
        model._keys_to_ignore_on_load_unexpected = set(ignored)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.awaited

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """transformers reserves a GPU's memory by this. A scale and a bias add less than a bit to most weights."""
        target = self.awaited.get(param_name)
        scheme = target and target.schemes[param_name.rpartition(".")[2]][0]
        return (scheme.bits + 1) / 8 if scheme else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _read(self, target: Target, old: nn.Module, device: torch.device, dtype: torch.dtype) -> Matrices:
        name, matrices = target.names[0], {}
        for parameter, groups in self.paths[name].items():
            path = groups[0][0]
            if path in self.made:
                bias = self.checkpoint.tensors(name).get("bias") if name in self.checkpoint.layers else None
            else:
                try:
                    (scheme, tensors), bias = self.checkpoint.read(groups)
                    if scheme is None:
                        tensors = {"weight": tensors["weight"].to(dtype)}
                    self.made[path] = Prepared(
                        scheme, {key: own.to(device) for key, own in tensors.items()}, dtype
                    )
                except (ValueError, NotImplementedError) as error:
                    raise type(error)(f"{path}: {error}") from None
            wanted = target.bias(parameter, old)
            # AutoGPTQ saves a bias of zeros for a layer that has none.
            bias = None if bias is None or (wanted is None and not bias.any()) else bias.to(dtype)
            _check_fit(name, "matrix", self.made[path].shape, target.ours(parameter, getattr(old, parameter)))
            _check_fit(name, bias_name(parameter), getattr(bias, "shape", None), wanted)
            matrices[parameter] = self.made[path], bias
        return matrices

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        devices = {own.device for own in model.parameters()}
        if len(devices) != 1 or torch.device("meta") in devices:
            raise ValueError(
                f"flatmul loads a model onto one device, and this is on {sorted(map(str, devices))}"
            )
        (device,), dtype = devices, model.config.dtype

        def ready(target: Target, old: nn.Module) -> Matrices | None:
            if target.names[0] in self.paths:
                return self._read(target, old, device, dtype)
            names = {parameter: f"{target.names[0]}.{parameter}" for parameter in target.schemes}
            if not any(name in self.made for name in names.values()):
                return None
            made = {
                own: self.made.get(name) or target.prepared(own, getattr(old, own))
                for own, name in names.items()
            }
            return {
                parameter: (prepared, target.bias(parameter, old)) for parameter, prepared in made.items()
            }

        del model.set_use_kernels
        self.plan.apply(model, ready)
        finish(model, self.plan)
        self._forget()
        return model

    def get_state_dict_and_metadata(
        self, model: Any, *_: Any, **__: Any
    ) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config, which here gets each layer's scheme."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        settings = {
            name: own
            for name, own in self.quantization_config.to_dict().items()
            if not isinstance(own, Mapping)
        }
        usual, layers = {name: settings[name] for name in ("group_size", "bits", "mode")}, {}
        state, seen = {name: own.as_subclass(Tensor) for name, own in model.state_dict().items()}, set()
        for name, layer in model.named_modules(remove_duplicate=False):
            if not isinstance(layer, QuantizedWeights):
                continue
            if layer.prepared in seen:
                for part in layer.prepared.layout:
                    del state[f"{name}.{part}"]
            elif layer.prepared.scheme and asdict(layer.prepared.scheme) != usual:
                layers[name] = asdict(layer.prepared.scheme)
            seen.add(layer.prepared)
        model.config.quantization_config = FlatmulConfig.from_dict({**settings, **layers})
        # This is where mlx-lm and the `flatmul` command look.
        model.config.quantization = {**usual, **layers}
        # Our names are the model's, whatever those of the float checkpoint were.
        model._weight_conversions = []
        return state, {}


def _with_other_checkpoints(choose: Callable[..., Any]) -> Callable[..., Any]:
    """transformers gives a quantized checkpoint to its own tool's quantizer, and refuses mlx-lm's. It has no hook for
    that choice, so this wraps it. Nothing changes unless the caller passes a `FlatmulConfig`.
    """

    @wraps(choose)
    def wrapped(config: Any, quantization_config: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(quantization_config, FlatmulConfig):
            places = (
                (config, "quantization"),
                (config, "quantization_config"),
                (config.get_text_config(decoder=True), "quantization_config"),
            )
            found = [vars(owner).pop(name) for owner, name in places if vars(owner).get(name)]
            found = [own.to_dict() if hasattr(own, "to_dict") else own for own in found]
            # Our own copy is amended while the model loads.
            quantization_config = FlatmulConfig.from_dict(quantization_config.to_dict())
            if stored := next((own for own in found if "quant_method" in own), found[0] if found else None):
                precision = quantization_config.precision or (
                    stored.get("precision") if stored.get("quant_method") == NAME else None
                )
                is_mlxs = stored.get("quant_method", NAME) == NAME
                ours = {
                    **(stored if is_mlxs else {}),
                    "quant_method": NAME,
                    "precision": precision,
                    "checkpoint": stored,
                }
                config.quantization_config, quantization_config = ours, None
        return choose(config, quantization_config, *arguments, **options)

    return wrapped


modeling_utils.get_hf_quantizer = _with_other_checkpoints(modeling_utils.get_hf_quantizer)
