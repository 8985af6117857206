"""Reading the quantized layers of a checkpoint: ours, mlx-lm's, or another tool's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ._experts import STACKS
from ._plan import Target
from ._stored import SIGNS, Stored, stored_of
from ._weights import joined

# The gate, the up and the down of an expert, in most models and in Mixtral.
_PROJECTIONS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


class Checkpoint:
    def __init__(self, model: Any, files: Sequence[str] | None, config: Mapping[str, Any]) -> None:
        """`config` is the checkpoint's `quantization_config`."""
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("flatmul reads quantized checkpoints only from safetensors files")
        self.config, modules = config, dict(model.named_modules(remove_duplicate=False))
        renamings = [own for own in get_model_conversion_mapping(model) if isinstance(own, WeightRenaming)]
        # The file and the key of each tensor, by the model's name for its layer and by the last part of its name.
        self.layers: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        for file in files:
            with safe_open(file, "pt") as opened:
                for key in opened.offset_keys():
                    name = key
                    for renaming in () if key.rpartition(".")[0] in modules else renamings:
                        name = renaming.rename_source_key(name)[0]
                    if name.partition(".")[0] not in modules:
                        name = f"{model.base_model_prefix}.{name}"
                    path, _, last = name.rpartition(".")
                    self.layers[path][last] = file, key
        self.layers = dict(self.layers)

    def _is_quantized(self, path: str) -> bool:
        return bool(SIGNS & self.layers.get(path, {}).keys())

    def paths(self, target: Target, module: nn.Module) -> dict[str, list[list[str]]] | None:
        """For each of a quantized target's matrices: the layers of the checkpoint whose rows it has, in turn, each
        as one path or as one for each expert. It is None if transformers can load the target, as floats.
        """
        if target.arrangement is None:
            return next(({"weight": [[name]]} for name in target.names if self._is_quantized(name)), None)
        name, experts = target.names[0], range(len(module.get_parameter(STACKS[0])))
        if f"{name}.{STACKS[0]}" in self.layers:
            return {stack: [[f"{name}.{stack}"]] for stack in STACKS}
        # mlx-lm stacks the experts, and other tools keep each apart.
        for prefixes in (
            [name],
            [f"{name.rpartition('.')[0]}.switch_mlp"],
            [f"{name}.{own}" for own in experts],
        ):
            for projections in _PROJECTIONS:
                gate, up, down = ([f"{prefix}.{own}" for prefix in prefixes] for own in projections)
                if any(map(self._is_quantized, gate + up + down)):
                    return dict(zip(STACKS, ([gate, up], [down]), strict=True))
        return None

    def unread(self, paths: Sequence[str]) -> list[str]:
        """The quantized layers that are not among `paths`."""
        read = set(paths)
        return [
            path
            for path, parts in self.layers.items()
            if path not in read and (SIGNS - {"scale"}) & parts.keys()
        ]

    def tensors(self, path: str) -> dict[str, Tensor]:
        if path not in self.layers:
            raise ValueError(f"the checkpoint lacks {path}")
        tensors = {}
        for last, (file, key) in self.layers[path].items():
            with safe_open(file, "pt") as opened:
                tensors[last] = opened.get_tensor(key)
        return tensors

    def _stored(self, path: str, tensors: dict[str, Tensor]) -> Stored:
        _, key = next(iter(self.layers[path].values()))
        return stored_of(tensors, self.config, key.rpartition(".")[0])

    def read(self, groups: list[list[str]]) -> tuple[Stored, Tensor | None]:
        """One of the matrices of `paths`, on the CPU, and its bias."""
        matrices, biases = [], []
        for group in groups:
            layers = [self.tensors(path) for path in group]
            stored = [self._stored(path, tensors) for path, tensors in zip(group, layers, strict=True)]
            own = [tensors["bias"] for tensors in layers if "bias" in tensors]
            is_stack = ".experts.0." in group[0]
            matrices.append(joined(stored, stack=True) if is_stack else stored[0])
            biases += [torch.stack(own) if is_stack else own[0]] if own else []
        return matrices[0] if len(matrices) == 1 else joined(matrices, stack=False), torch.cat(
            biases, -1
        ) if biases else None
