"""Frozen weights as a module: what every quantized layer holds, and how it is saved, loaded and refilled."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import _checkpoints, _native
from .._quantize import dequantize
from .._rules import floats
from .._scheme import Scheme
from . import _memory
from ._memory import EXTRAS, PLANES
from ._prepared import Layout, Prepared, check_finite, layout_of
from ._tensors import READ_ONLY, Dequantized, Exported


def _floats(prepared: Prepared) -> Tensor:
    scheme, dtype = prepared.scheme, prepared.float_type
    if scheme is None:
        return prepared.tensors()["weight"]
    if scheme.is_mlxs and all(name in PLANES for name in prepared.layout):
        return dequantize(*prepared.tensors().values(), **{**asdict(scheme), "dtype": dtype})
    weights, like, height = (
        _memory.opened(prepared.memory),
        prepared.memory.new_empty(0, dtype=dtype),
        prepared.shape[-2],
    )
    firsts = range(0, torch.Size(prepared.shape[:-1]).numel(), height)
    return torch.cat([floats(weights, range(first, first + height), like) for first in firsts]).view(
        prepared.shape
    )


def joined(
    parts: Sequence[tuple[Scheme | None, Mapping[str, Tensor]]], stack: bool
) -> tuple[Scheme | None, dict[str, Tensor]]:
    """The stored tensors of several matrices as those of a stack, or else of one with all their rows."""
    scheme, names = parts[0][0], [name for name in PLANES if name in parts[0][1]]
    if any(own != scheme or [name for name in PLANES if name in tensors] != names for own, tensors in parts):
        raise ValueError(f"matrices that are joined must have one format, not {[own for own, _ in parts]}")

    def join(tensors: list[Tensor], axis: int) -> Tensor:
        if len({(own.dtype, own.shape if stack else own.shape[axis:][1:]) for own in tensors}) > 1:
            raise ValueError(f"cannot join tensors of {[(own.dtype, tuple(own.shape)) for own in tensors]}")
        # CUDA joins no uint32.
        signed = [own.view(torch.int32) if own.dtype == torch.uint32 else own for own in tensors]
        return (torch.stack(signed) if stack else torch.cat(signed, axis)).view(tensors[0].dtype)

    tensors = {name: join([own[name] for _, own in parts], -2) for name in names}
    if (given := next((own["order"] for _, own in parts if "order" in own), None)) is not None:
        orders = [own.get("order", given.sort().values) for _, own in parts]
        if not stack and not all(torch.equal(own, given) for own in orders):
            raise NotImplementedError(
                "matrices whose rows are joined must share one order of their columns (act-order)"
            )
        tensors["order"] = torch.stack(orders) if stack else given
    if any("row_factors" in own for _, own in parts):
        ones = [own["weight"].new_ones(own["weight"].shape[:-1], dtype=torch.float32) for _, own in parts]
        tensors["row_factors"] = join(
            [own.get("row_factors", one) for (_, own), one in zip(parts, ones, strict=True)], -1
        )
    return scheme, tensors


def read_layer(tensors: Mapping[str, Tensor], config: Any) -> tuple[Scheme, dict[str, Tensor]]:
    """One layer of another tool's checkpoint, as our stored tensors on the CPU."""
    raw = {name: _checkpoints.raw(own) for name, own in tensors.items() if own is not None}
    piece = _native.read_layer(_checkpoints.as_json(config), raw)
    return Scheme.named(piece[0]), _memory.tensors_of([piece])


class _Link:
    """From the arrays of one `state_dict` back to their layer."""

    def __init__(self, layer: "QuantizedWeights") -> None:
        self.layer, self.prepared = weakref.ref(layer), weakref.ref(layer.prepared)
        self.generation = layer.prepared.generation

    def write(self, name: str, plane: Tensor) -> None:
        layer = self.layer()
        if layer is None:
            return
        if (layer.prepared, layer.prepared.generation) != (self.prepared(), self.generation):
            raise RuntimeError(
                f"this {name} is from before its layer last changed, so writing it cannot reach the layer; "
                "take a new state_dict(), or write a clone()"
            )
        new = layer._staged({name: plane}, layer.prepared.scheme)
        if fault := layer.prepared.graph_fault(new, f"this {name}"):
            raise RuntimeError(fault)
        layer.prepared.take(new)
        self.generation = layer.prepared.generation


class QuantizedWeights(nn.Module):
    """A frozen matrix `[N, K]`, or a stack of experts `[E, N, K]`, with its bias, for the operations of this package.

    It takes the arrays of `flatmul.quantize`, and holds only their prepared form, in the buffer `prepared.memory`.
    Its `state_dict` gives them back under MLX's names: `weight`, `scales`, `biases` and `bias`. Without `scales`,
    `weight` is floats. Writing those tensors in place changes the layer, as it does in torch's own.
    """

    prepared: Prepared
    bias: Tensor | None
    precision: str | None
    # The other schemes that `load_state_dict` takes, and then changes to. None is floats.
    _other_schemes: tuple[Scheme | None, ...] = ()
    # Whether floats come and go as `[K, N]`, as those of transformers' Conv1D do.
    _transposed = False
    # What `group_size`, `bits` and `mode` say of floats.
    _nominal = Scheme.of(None, None, "affine")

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
        scheme = Scheme.of(group_size, bits, mode)
        self._check_shapes(tuple(weight.shape), bias)
        tensors = {
            name: own for name, own in zip(PLANES, (weight, scales, biases), strict=True) if own is not None
        }
        self._begin(Prepared(None if scales is None else scheme, tensors), bias, precision)
        self._nominal = scheme

    def _check_shapes(self, shape: tuple[int, ...], bias: Tensor | None) -> None:
        if len(shape) not in (2, 3) or (bias is not None and bias.shape != shape[:-1]):
            found = shape, None if bias is None else tuple(bias.shape)
            raise ValueError(
                f"weight must be a matrix or a stack, and bias have a number for each row, not {found}"
            )

    def _begin(self, prepared: Prepared, bias: Tensor | None, precision: str | None) -> None:
        # The other bases of a layer, such as nn.Linear, would make parameters.
        nn.Module.__init__(self)
        self._check_shapes(prepared.shape, bias)
        self.prepared, self.precision = prepared, precision
        self.register_buffer(
            "bias", None if bias is None else bias.detach().to(prepared.memory.device, copy=True)
        )

    @classmethod
    def _holding(cls, prepared: Prepared, bias: Tensor | None, precision: str | None) -> Self:
        own = cls.__new__(cls)
        own._begin(prepared, bias, precision)
        return own

    @classmethod
    def from_floats(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        *,
        precision: str | None = None,
    ) -> Self:
        """`weight`, quantized as `flatmul.quantize` does."""
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"weight must be float32, float16 or bfloat16, not {weight.dtype}")
        return cls._holding(Prepared(Scheme.of(group_size, bits, mode), {"weight": weight}), bias, precision)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
        quantization_config: Any,
        *,
        precision: str | None = None,
    ) -> Self:
        """A layer of another tool's checkpoint, or a list of experts, as `flatmul.prepare` takes them, with any "bias"."""
        layers = [tensors] if isinstance(tensors, Mapping) else tensors
        stack, biases = not isinstance(tensors, Mapping), [own["bias"] for own in layers if "bias" in own]
        scheme, stored = joined([read_layer(own, quantization_config) for own in layers], stack)
        device = max(layers[0].values(), key=lambda own: own.nbytes).device
        prepared = Prepared(scheme, {name: own.to(device) for name, own in stored.items()})
        return cls._holding(
            prepared, (torch.stack(biases) if stack else biases[0]) if biases else None, precision
        )

    @classmethod
    def fuse(cls, *parts: "QuantizedWeights") -> Self:
        """Weights of one format and K, such as Q, K and V, as one with the rows of each in turn."""
        if not parts or len({own.bias is None for own in parts}) > 1:
            raise ValueError("fuse takes one or more weights, of which all or none have a bias")
        first, biases = parts[0], [own.bias for own in parts if own.bias is not None]
        scheme, stored = joined([(own.prepared.scheme, own.prepared.tensors()) for own in parts], stack=False)
        prepared = Prepared(scheme, stored, first.prepared.float_type)
        return cls._holding(prepared, torch.cat(biases, -1) if biases else None, first.precision)

    @property
    def shape(self) -> tuple[int, ...]:
        """N and K, after the count of experts if it is a stack."""
        return self.prepared.shape

    @property
    def group_size(self) -> int:
        """How many weights share a scale."""
        return (self.prepared.scheme or self._nominal).group_size

    @property
    def bits(self) -> int:
        """Those of a code."""
        return (self.prepared.scheme or self._nominal).bits

    @property
    def mode(self) -> str:
        """One of MLX's, or for another tool's layer also "int", "uint" or "fp8"."""
        return (self.prepared.scheme or self._nominal).mode

    @property
    def weight(self) -> Tensor:
        """The floats that the layer multiplies by, for models that look at them. They are read-only, and each
        operation that reads them dequantizes them.
        """
        prepared = self.prepared
        like = prepared.memory.new_empty(0, dtype=prepared.float_type)
        return Dequantized(partial(_floats, prepared), prepared.shape, like)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*PLANES, "group_size", "bits", "mode"):
            raise AttributeError(f"cannot set {name}: {READ_ONLY}")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """For when the model is printed."""
        return f"bias={self.bias is not None}"

    def _layout(self, scheme: Scheme | None) -> Layout:
        """That of its `state_dict` in `scheme`."""
        prepared = self.prepared
        if scheme is None and self._transposed:
            return layout_of(None, prepared.shape[::-1], prepared.float_type)
        return (
            prepared.layout
            if scheme == prepared.scheme
            else layout_of(scheme, prepared.shape, prepared.float_type)
        )

    def _faults(self, given: Mapping[str, Tensor], scheme: Scheme | None, prefix: str) -> list[str]:
        return [
            f"{prefix}{name} must be {dtype} {shape}, not {own.dtype} {tuple(own.shape)}"
            for name, (shape, dtype) in self._layout(scheme).items()
            if (own := given.get(name)) is not None
            and (
                own.shape != shape
                or not (own.dtype == dtype or (dtype.is_floating_point and own.is_floating_point()))
            )
        ]

    def _staged(self, given: Mapping[str, Tensor], scheme: Scheme | None) -> Prepared:
        """New weights from tensors of `scheme` that have no `_faults`. The layer's own stand in for missing ones."""
        old, layout = self.prepared, self._layout(scheme)
        device = given["weight"].device if old.memory.is_meta and "weight" in given else old.memory.device
        kept = {} if all(name in given for name in layout) else old.tensors()
        tensors = {
            name: given[name].detach().to(device, dtype) if name in given else kept[name]
            for name, (_, dtype) in layout.items()
        }
        if scheme is None and self._transposed:
            tensors["weight"] = tensors["weight"].T
        return Prepared(scheme, tensors, old.float_type)

    def _staged_update(self, given: Mapping[str, Tensor], prefix: str) -> Prepared:
        """New weights in the layer's scheme, from some stored tensors or from a "weight" of floats."""
        old, weight = self.prepared, given.get("weight")
        are_floats = (
            old.scheme is not None and weight is not None and weight.is_floating_point() and len(given) == 1
        )
        unknown = [f"the layer has no {prefix}{name}" for name in given if name not in old.layout]
        if faults := unknown + self._faults(given, None if are_floats else old.scheme, prefix):
            raise ValueError("; ".join(faults))
        if weight is None or not are_floats:
            return self._staged(given, old.scheme)
        weight = weight.detach().to(old.memory.device, old.layout.get("biases", ((), old.float_type))[1])
        check_finite(f"{prefix}weight", weight)
        return Prepared(old.scheme, {"weight": weight.T if self._transposed else weight}, old.float_type)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        link = _Link(self)
        # Writes to tensors that were made in inference mode could not be seen.
        with torch.inference_mode(False):
            for name, plane in self.prepared.tensors().items():
                if self.prepared.scheme is None and self._transposed:
                    plane = plane.T.contiguous()
                destination[prefix + name] = Exported.of(plane, partial(link.write, name, plane))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        (_, _, missing, _, errors), old = rest, self.prepared
        given = {
            name: state_dict[prefix + name] for name in (*PLANES, *EXTRAS) if prefix + name in state_dict
        }
        fitting = (
            own
            for own in self._other_schemes
            if set(given) == set(self._layout(own)) and not self._faults(given, own, prefix)
        )
        scheme = next(fitting, old.scheme)
        keys = [prefix + name for name in self._layout(scheme)]
        missing.extend(key for key in keys if key not in state_dict)
        if faults := self._faults(given, scheme, prefix):
            errors.extend(faults)
        elif any(key in state_dict for key in keys):
            new = self._staged(given, scheme)
            if fault := old.graph_fault(new, f"{prefix}weight"):
                errors.append(fault)
            elif scheme == old.scheme:
                old.take(new)
            else:
                # A layer that was tied to this one keeps the old weights.
                self.prepared = new
                self._other_schemes = (old.scheme, *(own for own in self._other_schemes if own != scheme))
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, *rest)
