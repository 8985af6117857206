"""The cosines and sines of a model's own rope, with bits that do not depend on the batch.

On a CPU, torch may choose between two formulas for a whole vector of angles, by the largest among them. Which angles
share a vector follows from the tensor's size and the number of threads. In float64 the formulas differ by far less than
rounding to float32 keeps.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class WideAngles(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.cos, Tensor.sin, torch.cos, torch.sin) and args and not kwargs and args[0].is_cpu:
            return func(args[0].double()).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class Rotary(nn.Module):
    """It comes before the model's own class, whose `forward` knows each kind of scaling."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(own, Tensor) and own.is_cuda for own in arguments):
            return super().forward(*arguments, **options)
        with WideAngles():
            return super().forward(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[-1],), self.__getstate__()


@cache
def _rotary_class(original: type) -> type[Rotary]:
    """transformers finds the modules whose frequencies it initializes by the name of their class."""
    return type(original.__name__, (Rotary, original), {"__module__": __name__})


def _blank(original: type) -> Rotary:
    return object.__new__(_rotary_class(original))


def is_rotary(module: nn.Module) -> bool:
    kind = type(module)
    is_named = kind.__module__.startswith("transformers.") and kind.__name__.endswith("RotaryEmbedding")
    return is_named and "forward" not in vars(module)


def as_rotary(old: nn.Module) -> nn.Module:
    old.__class__ = _rotary_class(old.__class__)
    return old
