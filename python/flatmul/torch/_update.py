"""Giving a quantized model new weights in place."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from . import _memory
from ._experts import QuantizedExperts
from ._memory import EXTRAS, PLANES
from ._weights import QuantizedWeights


def _paths(model: nn.Module) -> dict[str, nn.Module]:
    """Each module by the prefix of its tensors' names, with and without the name of peft's wrapper."""
    modules = {f"{name}.".lstrip("."): own for name, own in model.named_modules(remove_duplicate=False)}
    return modules | {
        prefix.replace("base_layer.", ""): own for prefix, own in modules.items() if "base_layer." in prefix
    }


@torch.no_grad()
def update_weights(
    model: nn.Module,
    named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    *,
    recapture: bool = False,
) -> None:
    """Give some or all of a model's weights new values, at their old addresses, so that captured graphs stay valid.

    The names are those of the float model's `state_dict`, or of this model's. Floats are quantized as the layer's
    were, stored tensors are taken as they are, and other parameters and buffers are copied. All is checked and prepared
    before anything changes, so that takes as much memory again as the layers that are named.

    A captured product of float16 activations is scaled to the power of two that bounds its weights. If new weights need
    another, this raises. With `recapture` it goes on, and the caller must capture such graphs again.
    """
    given, modules = dict(named_tensors), _paths(model)
    for prefix, module in modules.items():
        if isinstance(module, QuantizedExperts):
            given = module.renamed(given, prefix)
    layers: dict[QuantizedWeights, tuple[str, dict[str, Tensor]]] = {}
    copies = []
    for name, tensor in given.items():
        last = name.rpartition(".")[2]
        prefix = name.removesuffix(last)
        owner = modules.get(prefix)
        if isinstance(owner, QuantizedWeights) and last in (*PLANES, *EXTRAS):
            layers.setdefault(owner, (prefix, {}))[1][last] = tensor
            continue
        old = None if owner is None else {**owner._buffers, **owner._parameters}.get(last)
        if old is None:
            raise KeyError(f"the model has no {name}")
        if old.shape != tensor.shape:
            raise ValueError(f"{name} must have shape {tuple(old.shape)}, not {tuple(tensor.shape)}")
        copies.append((old, tensor))
    staged = [
        (prefix, own.prepared, own._staged_update(tensors, prefix))
        for own, (prefix, tensors) in layers.items()
    ]
    for prefix, held, new in staged if not recapture else ():
        if held.memory.shape != new.memory.shape or _memory.stale_products(held.memory, new.memory):
            raise RuntimeError(
                f"a graph that has captured {prefix}weight would be wrong for the new values, whose magnitude or layout "
                "differs; nothing has changed. Pass recapture=True, and capture it again"
            )
    for old, tensor in copies:
        old.copy_(tensor)
    for _, held, new in staged:
        held.take(new)
