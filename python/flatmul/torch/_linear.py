"""A linear layer whose weights are prepared."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from .._quantize import quantize
from .._scheme import Scheme
from .._weights import prepare
from . import _ops

_NAMES = ("weight", "scales", "biases")


class QuantizedLinear(nn.Module):
    """`x @ W.T + bias`, where a row's bits do not depend on the batch.

    It takes the arrays of `flatmul.quantize`, and holds only their prepared form. Its `state_dict` gives them back
    under MLX's names: `weight`, `scales`, `biases` and `bias`. Without `scales`, `weight` is floats.
    """

    bias: Tensor | None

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
        self.group_size, self.bits, self.mode, self.precision = (
            scheme.group_size,
            scheme.bits,
            mode,
            precision,
        )
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            found = tuple(weight.shape), None if bias is None else tuple(bias.shape)
            raise ValueError(f"weight must be a matrix, and bias have a number for each row, not {found}")
        self._hold([weight, scales, biases])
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
        return cls(weight, scales, biases[0] if biases else None, linear.bias, **settings)

    def _hold(self, planes: list[Any]) -> None:
        weight, scales, biases = [*planes, None, None][:3]
        self._weights = prepare(weight, scales, biases, True, self.group_size, self.bits, self.mode)
        self._handle = _ops.register(self._weights)
        self.out_features, self.in_features = self._weights.shape
        # Empty tensors of the arrays' types, on their device.
        self._samples = [plane.new_empty(0) for plane in planes if plane is not None]

    def forward(self, x: Tensor) -> Tensor:
        return _ops.linear(x, self._handle, self.out_features, self.bias, x.dtype, self.precision)

    def extra_repr(self) -> str:
        return f"{self._weights}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """This is behind `to`, `cuda` and `half`."""
        pairs = ((sample, fn(sample)) for sample in self._samples)
        if any((old.dtype, old.device) != (new.dtype, new.device) for old, new in pairs):
            self._hold([fn(plane) for plane in self._weights.export()])
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(zip((prefix + name for name in _NAMES), self._weights.export(), strict=False))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        _, _, missing, _, errors = rest
        keys = [prefix + name for name in _NAMES[: len(self._samples)]]
        missing.extend(key for key in keys if key not in state_dict)
        if any(key in state_dict for key in keys):
            old = self._weights.export()
            new = [state_dict.get(key, plane) for key, plane in zip(keys, old, strict=True)]
            faults = [
                f"{key} must be {own.dtype} {tuple(own.shape)}, not {given.dtype} {tuple(given.shape)}"
                for key, own, given in zip(keys, old, new, strict=True)
                if own.shape != given.shape
                or not (own.dtype == given.dtype or (own.is_floating_point() and given.is_floating_point()))
            ]
            errors.extend(faults)
            if not faults:
                self._hold([given.to(own) for own, given in zip(old, new, strict=True)])
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": list(self._weights.export())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_weights"])
