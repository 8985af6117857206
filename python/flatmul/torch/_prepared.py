"""A matrix, or a stack of them, in a tensor that torch moves, frees, shares and counts."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from .._arrays import torch_on, type_name
from .._scheme import Scheme
from .._weights import read
from . import _memory
from ._memory import PLANES

Layout: TypeAlias = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and the type of each stored tensor."""


def layout_of(scheme: Scheme | None, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    """Of floats that are quantized to one of MLX's schemes, or that stay as they are."""
    if scheme is None:
        return {"weight": (shape, dtype)}
    planes = zip(PLANES, scheme.layout(shape, type_name(dtype)), strict=False)
    return {name: (size, getattr(torch, kind)) for name, (size, kind) in planes}


def check_finite(name: str, floats: Tensor) -> None:
    if floats.numel() and not all(map(torch.isfinite, floats.aminmax())):
        raise ValueError(f"{name} holds a NaN or an infinity, which cannot be quantized")


class Prepared(nn.Module):
    """Layers with tied weights share one. It adds nothing to a `state_dict`, and is pickled as its stored tensors."""

    memory: Tensor
    # None for floats.
    scheme: Scheme | None
    shape: tuple[int, ...]
    layout: Layout
    # That of the floats that it stands for.
    float_type: torch.dtype
    # How often it has changed.
    generation = 0

    def __init__(
        self, scheme: Scheme | None, tensors: Mapping[str, Tensor], float_type: torch.dtype | None = None
    ):
        """`tensors` are stored ones, or a "weight" of floats, which is quantized to `scheme`."""
        super().__init__()
        self.scheme, weight = scheme, tensors["weight"]
        floats = [own.dtype for name, own in tensors.items() if name in PLANES and own.is_floating_point()]
        self.float_type = float_type or (floats[0] if floats else torch.bfloat16)
        if scheme and weight.is_floating_point() and len(tensors) == 1:
            if not scheme.is_mlxs:
                raise NotImplementedError(
                    f"{scheme.format} is another tool's, and floats cannot be quantized to it"
                )
            self.layout = layout_of(scheme, tuple(weight.shape), weight.dtype)
        else:
            if scheme is None or scheme.is_mlxs:
                # This checks them, and gives scales and biases one type.
                _, planes = read(torch_on(weight.device), scheme, [*map(tensors.get, PLANES), None], True)
                tensors = {**tensors, **dict(zip(PLANES, planes, strict=False))}
            self.layout = {name: (tuple(own.shape), own.dtype) for name, own in tensors.items()}
        self._hold(tensors)

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        name = self.scheme.format if self.scheme else _memory.SHORT_NAMES[tensors["weight"].dtype]
        self.register_buffer("memory", _memory.prepare(name, tensors), persistent=False)
        self.shape = _memory.opened(self.memory).shape
        self.generation += 1

    def tensors(self, device: torch.device | str | None = None) -> dict[str, Tensor]:
        """The stored ones, on the layer's device or on `device`."""
        if self.memory.is_meta:
            return {
                name: self.memory.new_empty(shape, dtype=dtype)
                for name, (shape, dtype) in self.layout.items()
            }
        found = _memory.export(self.memory)
        if "row_factors" in self.layout:
            found.setdefault("row_factors", torch.ones(self.shape[:-1], dtype=torch.float32, device="cpu"))
        if "order" in self.layout:
            found.setdefault(
                "order",
                torch.arange(self.shape[-1], dtype=torch.int32, device="cpu").repeat(*self.shape[:-2], 1),
            )
        return {name: found[name].to(device or self.memory.device) for name in self.layout}

    def graph_fault(self, new: "Prepared", name: str) -> str | None:
        """Why a graph that has captured these weights would be wrong once `new` has taken their place, if it would."""
        if not _memory.is_captured(self.memory):
            return None
        if (self.scheme, self.memory.shape) != (new.scheme, new.memory.shape):
            cause = "need another layout. Load them into a model that no graph has captured"
        elif _memory.stale_products(self.memory, new.memory):
            cause = "have another magnitude. Load them with update_weights(..., recapture=True), and capture it again"
        else:
            return None
        return f"a graph that has captured {name} would be wrong for the new values, which {cause}"

    def take(self, new: "Prepared") -> None:
        """Takes the weights of `new`, which has the same scheme and shape, and in place if they have the same size."""
        if (self.memory.shape, self.memory.device) != (new.memory.shape, new.memory.device):
            self.memory = new.memory
        elif torch.equal(self.memory, new.memory):
            return
        else:
            _memory.refill(self.memory, new.memory)
        self.layout, self.generation = new.layout, self.generation + 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """This is behind `to`, `cuda`, `half` and `share_memory`. A layout suits one device and one type of scale."""

        def converted(dtype: torch.dtype) -> torch.dtype:
            return fn(self.memory.new_empty(0, dtype=dtype)).dtype

        device = fn(self.memory.new_empty(0)).device
        layout = {
            name: (shape, converted(dtype) if name in PLANES else dtype)
            for name, (shape, dtype) in self.layout.items()
        }
        if (
            self.memory.is_meta
            or device.type == "meta"
            or (device, layout) == (self.memory.device, self.layout)
        ):
            super()._apply(fn, recurse)
        else:
            tensors = {name: own.to(device, layout[name][1]) for name, own in self.tensors("cpu").items()}
            self.memory = Prepared(self.scheme, tensors).memory
            self.generation += 1
        self.layout, self.float_type = layout, converted(self.float_type)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_buffers": self.tensors()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_buffers": {}})
        self._hold(state["_buffers"])

    def extra_repr(self) -> str:
        return f"{self.shape}, {self.scheme.format if self.scheme else type_name(self.layout['weight'][1])}"
