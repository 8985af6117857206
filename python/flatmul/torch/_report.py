"""Telling the caller of `quantize_model` where the model falls short of what was asked."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from . import _attend, _transformers
from ._delta_net import ShortConvolution
from ._linear import DenseLinear
from ._weights import QuantizedWeights

# Parts of the names of classes that have no weights or none to speak of, but add or round in torch's own way.
_TORCHS_ARITHMETIC = ("norm", "gelu", "silu", "softmax", "sigmoid", "tanh", "mish", "xielu", "attention")


def _listed(names: Iterable[str]) -> str:
    counts = Counter(names)
    shown = [name if count == 1 else f"{name} ({count} times)" for name, count in counts.most_common(8)]
    return ", ".join(shown) + (f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else "")


def _matrices(module: nn.Module) -> list[Tensor]:
    return [own for own in module.parameters(recurse=False) if own.ndim > 1]


def _depends_on_the_batch(module: nn.Module) -> bool:
    kind = type(module)
    if _transformers.is_switchable(module):
        return getattr(getattr(module, "config", None), "_attn_implementation", None) != _attend.NAME
    if kind.__module__.startswith(__package__ or "") or isinstance(module, nn.Embedding):
        return False
    if _matrices(module):
        return True
    # A class that only wraps an attention module is judged by that.
    wraps = any("attention" in type(own).__name__.lower() for own in module.children())
    return not wraps and any(part in kind.__name__.lower() for part in _TORCHS_ARITHMETIC)


def _floats(model: nn.Module, unfit: Sequence[str]) -> str | None:
    """Embeddings, adapters, a recurrence's few taps and the layers of `keep_float` are left out, since the caller expects those."""
    others = [
        own
        for own in model.modules()
        if _matrices(own) and not isinstance(own, nn.Embedding | DenseLinear | ShortConvolution)
    ]
    if not others and not unfit:
        return None
    sizes = {
        own: math.prod(own.shape)
        for own in model.modules()
        if isinstance(own, QuantizedWeights) and not isinstance(own, nn.Embedding)
    }
    untouched = sum(matrix.numel() for own in others for matrix in _matrices(own))
    floats = untouched + sum(model.get_submodule(name).weight.numel() for name in unfit)  # type: ignore[operator]
    kinds = [type(own).__name__ for own in others]
    kinds += [f"{name.rpartition('.')[2]} with inputs that are not whole groups" for name in unfit]
    share = floats / max(untouched + sum(sizes.values()), 1)
    return f"Besides any embeddings, {share:.1%} of the weights stay floats: {_listed(kinds)}."


def nothing_to_quantize(model: nn.Module) -> str:
    if isinstance(model, nn.Linear):
        return (
            "quantize_model cannot replace a bare nn.Linear in place, so it stays floats; "
            "use QuantizedLinear.from_linear"
        )
    found = "quantize_model found no nn.Linear that it can replace, and changed nothing."
    return " ".join(filter(None, [found, _floats(model, [])]))


def shortfalls(
    model: nn.Module, unfit: Sequence[str], conflicts: Sequence[str], obstacles: Sequence[str]
) -> str | None:
    """`unfit` and `conflicts` name layers, and `obstacles` say why a model kept its attention."""
    lines = list(filter(None, [_floats(model, unfit)]))
    if conflicts:
        lines.append(
            f"These were already quantized with other settings, and keep those: {_listed(conflicts)}."
        )
    lines += [f"The model keeps its own attention, since {obstacle}." for obstacle in obstacles]
    if kinds := [type(own).__name__ for own in model.modules() if _depends_on_the_batch(own)]:
        lines.append(
            f"These run on torch's kernels, so their bits can depend on the batch: {_listed(kinds)}."
        )
    return "\n  ".join(["quantize_model covers only part of this model.", *lines]) if lines else None
