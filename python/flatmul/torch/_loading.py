"""What `from_pretrained` makes of a checkpoint's matrices.

The model keeps its own modules while transformers loads it. A loader's plan then replaces them, with the matrices that
its `ready` gives.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from . import _transformers
from ._checkpoint import Checkpoint
from ._plan import Matrices, Plan, Settings, Target, bias_name
from ._prepared import Prepared, check_finite


class FloatLoader(ConversionOps):
    """Quantizes each matrix as it is read, and gives transformers a placeholder of its shape."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.plan, ties = Plan(model, settings), model.all_tied_weights_keys
        # A tied matrix must reach transformers, which compares and shares it.
        tied = {*ties, *ties.values()}
        self.awaited = {
            f"{target.names[0]}.{parameter}": target
            for target in self.plan.targets
            if len(target.names) == 1 and f"{target.names[0]}.weight" not in tied
            for parameter in target.schemes
        }
        self.shapes = {name: model.get_parameter(name).shape for name in self.awaited}
        self.made: dict[str, Prepared] = {}

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Tensor]:
        results = {}
        for name, floats in input_dict.items():
            results[name] = floats = floats[0] if isinstance(floats, list) else floats
            if floats.shape != self.shapes.get(name):
                # transformers reports a shape that does not fit, but only of what is not to be quantized.
                self.awaited.pop(name, None)
                continue
            target, parameter = self.awaited[name], name.rpartition(".")[2]
            if target.schemes[parameter][0]:
                check_finite(name, floats)
            self.made[name] = target.prepared(parameter, floats)
            results[name] = floats.new_zeros(()).expand(floats.shape)
        return results

    def ready(self, device: torch.device, target: Target, old: nn.Module) -> Matrices | None:
        names = {parameter: f"{target.names[0]}.{parameter}" for parameter in target.schemes}
        if not any(name in self.made for name in names.values()):
            return None
        return {
            own: (self.made.get(name) or target.prepared(own, getattr(old, own)), target.bias(own, old))
            for own, name in names.items()
        }


def _check_fit(name: str, what: str, found: Sequence[int] | None, wanted: Tensor | None) -> None:
    shapes = [None if own is None else tuple(own) for own in (found, getattr(wanted, "shape", None))]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the {what} of {name} has shape {shapes[0]} in the checkpoint, and {shapes[1]} in the model"
        )


class StoredLoader:
    """Reads the layers that are quantized already, and leaves the rest of the checkpoint to transformers."""

    def __init__(self, model: Any, checkpoint: Checkpoint, precision: str | None) -> None:
        # With the smallest groups, every module that could be quantized is a target.
        plan = Plan(model, Settings.of(None, None, "nvfp4", None, precision, None))
        self.plan, self.checkpoint, self.dtype = plan, checkpoint, model.config.dtype
        # Where each quantized target's matrices lie. Tied targets have the same paths.
        self.paths: dict[str, dict[str, list[list[str]]]] = {}
        self.made: dict[str, Prepared] = {}
        for target in plan.targets:
            # What the checkpoint has as floats stays so.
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
        self._hide(model, read)

    def _hide(self, model: Any, read: list[str]) -> None:
        """Keeps transformers from loading or making the quantized targets' floats, and from reporting their tensors."""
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

    def ready(self, device: torch.device, target: Target, old: nn.Module) -> Matrices | None:
        name, dtype, matrices = target.names[0], self.dtype, {}
        if name not in self.paths:
            return None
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
