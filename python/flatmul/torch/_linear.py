"""A linear layer whose weights are prepared."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._arrays import type_name
from .._quantize import dequantize, quantize
from .._scheme import Scheme
from .._weights import Weights, prepare
from . import _attention, _ops
from ._tensors import READ_ONLY, Dequantized, Exported

_NAMES = ("weight", "scales", "biases")


def _floats(weights: Weights, dtype: torch.dtype) -> Tensor:
    scheme, planes = weights._parts[0].scheme, weights.export()
    if scheme is None:
        return planes[0]
    return dequantize(*planes, **{**asdict(scheme), "dtype": dtype})


def _same_bytes(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    pairs = zip(some, others, strict=True)
    return all(torch.equal(*(own.contiguous().view(torch.uint8) for own in pair)) for pair in pairs)


class _Link:
    """From the arrays of one `state_dict` back to their layer."""

    def __init__(self, layer: "QuantizedLinear") -> None:
        self.layer, self.handle = weakref.ref(layer), layer._handle

    def write(self, index: int, plane: Tensor) -> None:
        layer = self.layer()
        if layer is None:
            return
        if layer._handle is not self.handle:
            raise RuntimeError(
                f"this {_NAMES[index]} is from before its layer last changed, so writing it cannot reach the layer; "
                "take a new state_dict(), or write a clone()"
            )
        planes = list(layer._weights.export())
        planes[index] = plane
        layer._hold(planes, layer._scheme)
        self.handle = layer._handle


class QuantizedLinear(nn.Module):
    """`x @ W.T + bias`, where a row's bits do not depend on the batch.

    It takes the arrays of `flatmul.quantize`, and holds only their prepared form. Its `state_dict` gives them back
    under MLX's names: `weight`, `scales`, `biases` and `bias`. Without `scales`, `weight` is floats.
    Writing those tensors in place changes the layer, as it does in torch's own.
    """

    bias: Tensor | None
    group_size: int
    bits: int
    mode: str
    # A second scheme that `load_state_dict` takes, and then changes to.
    _other_scheme: Scheme | None = None
    # The type of `weight` in the modes whose scales are not floats.
    _float_type = torch.bfloat16

    def __init__(
        self,
        weight: Tensor,
        scales: Tensor | None = None,
        biases: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        precision: str | None = None,
    ) -> None:
        super().__init__()
        scheme = Scheme.of(group_size, bits, mode)
        self.precision = precision
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            found = tuple(weight.shape), None if bias is None else tuple(bias.shape)
            raise ValueError(f"weight must be a matrix, and bias have a number for each row, not {found}")
        self._hold([weight, scales, biases], scheme)
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        *,
        precision: str | None = None,
    ) -> Self:
        """The layer with its weights quantized as `flatmul.quantize` does."""
        weight, scales, *biases = quantize(linear.weight.detach(), group_size, bits, mode)
        settings: dict[str, Any] = {
            "group_size": group_size,
            "bits": bits,
            "mode": mode,
            "precision": precision,
        }
        layer = cls(weight, scales, biases[0] if biases else None, linear.bias, **settings)
        layer._float_type = linear.weight.dtype
        return layer

    @property
    def _scheme(self) -> Scheme:
        return Scheme(self.mode, self.group_size, self.bits)

    @property
    def _is_dense(self) -> bool:
        return len(self._samples) == 1

    def _hold(self, planes: list[Any], scheme: Scheme) -> None:
        weight, scales, biases = [*planes, None, None][:3]
        self._weights = prepare(weight, scales, biases, **asdict(scheme))
        self._handle = _ops.register(self._weights)
        self.out_features, self.in_features = self._weights.shape
        self.__dict__.update(asdict(scheme))
        # Empty tensors of the arrays' types, on their device.
        self._samples = [plane.new_empty(0) for plane in planes if plane is not None]

    @property
    def weight(self) -> Tensor:
        """The floats that the layer multiplies by, for models that look at them. They are read-only, and each
        operation that reads them dequantizes them.
        """
        last = self._samples[-1]
        like = last if last.is_floating_point() else last.to(self._float_type)
        return Dequantized(partial(_floats, self._weights, like.dtype), self._weights.shape, like)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*_NAMES, "group_size", "bits", "mode"):
            raise AttributeError(f"cannot set {name}: {READ_ONLY}")
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies x `[..., in_features]`, and gives `[..., out_features]` in the type of x."""
        return _ops.linear(x, self._handle, self.out_features, self.bias, x.dtype, self.precision)

    def extra_repr(self) -> str:
        """Describes the weights and the bias, for when the model is printed."""
        return f"{self._weights}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """This is behind `to`, `cuda` and `half`."""
        pairs = ((sample, fn(sample)) for sample in self._samples)
        if any((old.dtype, old.device) != (new.dtype, new.device) for old, new in pairs):
            self._hold([fn(plane) for plane in self._weights.export()], self._scheme)
        self._float_type = fn(self._samples[0].new_empty(0, dtype=self._float_type)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        link = _Link(self)
        # Writes to tensors that were made in inference mode could not be seen.
        with torch.inference_mode(False):
            for index, plane in enumerate(self._weights.export()):
                destination[prefix + _NAMES[index]] = Exported.of(plane, partial(link.write, index, plane))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _templates(self, state_dict: dict[str, Any], prefix: str) -> tuple[Scheme, list[Tensor]]:
        """The scheme to load in, and arrays like those that it needs. They also stand in for missing ones."""
        if scheme := self._other_scheme:
            layout = scheme.layout(self._weights.shape, type_name(self.weight.dtype))
            given = [state_dict.get(prefix + name) for name in _NAMES[: len(layout)]]
            if [getattr(own, "shape", None) for own in given] == [shape for shape, _ in layout]:
                like = self._samples[0]
                return scheme, [like.new_empty(shape, dtype=getattr(torch, kind)) for shape, kind in layout]
        return self._scheme, list(self._weights.export())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        _, _, missing, _, errors = rest
        scheme, old = self._templates(state_dict, prefix)
        keys = [prefix + name for name in _NAMES[: len(old)]]
        missing.extend(key for key in keys if key not in state_dict)
        new = [state_dict.get(key, plane) for key, plane in zip(keys, old, strict=True)]
        faults = [
            f"{key} must be {own.dtype} {tuple(own.shape)}, not {given.dtype} {tuple(given.shape)}"
            for key, own, given in zip(keys, old, new, strict=True)
            if own.shape != given.shape
            or not (own.dtype == given.dtype or (own.is_floating_point() and given.is_floating_point()))
        ]
        errors.extend(faults)
        if not faults:
            new = [given.to(own) for own, given in zip(old, new, strict=True)]
            if scheme != self._scheme:
                self._other_scheme = None if self._is_dense else self._scheme
                self._hold(new, scheme)
            # Loading what the layer holds already keeps its `state_dict`s and graphs valid.
            elif not _same_bytes(old, new):
                self._hold(new, scheme)
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": list(self._weights.export())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_weights"], self._scheme)
        # The model that this layer is loaded with may name our attention in its config.
        _attention.register()
