"""transformers' `from_pretrained` and `save_pretrained`, through its interface for quantizers. Importing this registers ours."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantizer

from ._checkpoint import Checkpoint
from ._config import NAME, FlatmulConfig
from ._loading import FloatLoader, StoredLoader
from ._model import finish
from ._weights import QuantizedWeights


@register_quantizer(NAME)
class FlatmulQuantizer(HfQuantizer):
    quantization_config: FlatmulConfig
    is_trainable = is_compileable = True  # type: ignore[assignment]
    # It is there only while a model loads.
    loader: Any = None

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
        if stored is None:
            self.loader = FloatLoader(model, config._settings())
        else:
            self.loader = StoredLoader(model, Checkpoint(model, checkpoint_files, stored), config.precision)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self.loader, FloatLoader) and param_name in self.loader.awaited

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """transformers reserves a GPU's memory by this. A scale and a bias add less than a bit to most weights."""
        is_awaited = self.param_needs_quantization(model, param_name)
        scheme = is_awaited and self.loader.awaited[param_name].schemes[param_name.rpartition(".")[2]][0]
        return (scheme.bits + 1) / 8 if scheme else param.element_size()

    def get_quantize_ops(self) -> FloatLoader:
        return self.loader

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        devices = {own.device for own in model.parameters()}
        if len(devices) != 1 or torch.device("meta") in devices:
            raise ValueError(
                f"flatmul loads a model onto one device, and this is on {sorted(map(str, devices))}"
            )
        loader = self.loader
        del model.set_use_kernels, self.loader
        loader.plan.apply(model, partial(loader.ready, *devices))
        finish(model, loader.plan)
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
        # This is where the `flatmul` command looks, as in a folder of mlx-lm's.
        model.config.quantization = {**usual, **layers}
        # Our names are the model's, whatever those of the float checkpoint were.
        model._weight_conversions = []
        return state, {}
