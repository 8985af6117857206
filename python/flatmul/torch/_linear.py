"""Linear layers and embeddings on our kernels."""

from typing import Any, Self

from torch import Tensor, nn

from . import _attend
from ._library import autocast
from ._prepared import Prepared
from ._products import dense_linear, linear, lookup
from ._weights import QuantizedWeights


class _Matrix(QuantizedWeights):
    def _check_shapes(self, shape: tuple[int, ...], bias: Tensor | None) -> None:
        if len(shape) != 2 or (bias is not None and bias.shape != shape[:1]):
            found = shape, None if bias is None else tuple(bias.shape)
            raise ValueError(f"weight must be a matrix, and bias have a number for each row, not {found}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The model that this layer is loaded with may name our attention in its config.
        _attend.register()


class QuantizedLinear(_Matrix, nn.Linear):  # type: ignore[misc]
    """`x @ W.T + bias`, where a row's bits do not depend on the batch. It is made, saved and loaded as `QuantizedWeights` is.

    It is an `nn.Linear` without parameters, so that peft can adapt it.
    """

    def _begin(self, prepared: Prepared, bias: Tensor | None, precision: str | None) -> None:
        super()._begin(prepared, bias, precision)
        self.out_features, self.in_features = prepared.shape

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
        return cls.from_floats(linear.weight, linear.bias, group_size, bits, mode, precision=precision)

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies x `[..., in_features]`, and gives `[..., out_features]` in the type of x, or in autocast's."""
        return linear(autocast(x), self)


class QuantizedEmbedding(_Matrix, nn.Embedding):  # type: ignore[misc]
    """A table whose rows are dequantized as they are looked up. It is made, saved and loaded as `QuantizedWeights` is."""

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False
    # A factor of the rows, as Gemma has.
    embed_scale: Tensor | None

    def _begin(self, prepared: Prepared, bias: Tensor | None, precision: str | None) -> None:
        if bias is not None:
            raise ValueError("an embedding has no bias")
        super()._begin(prepared, None, precision)
        self.num_embeddings, self.embedding_dim = prepared.shape
        self.register_buffer("embed_scale", None, persistent=False)
        # A model's device and type are those of its first parameter. `generate` asks in each step, and without this
        # one it would search through a whole block.
        self.like = nn.Parameter(prepared.memory.new_empty(0, dtype=prepared.float_type), requires_grad=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}like"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict({**state_dict, f"{prefix}like": self.like.detach()}, prefix, *rest)

    def forward(self, ids: Tensor) -> Tensor:
        """The rows `[..., embedding_dim]` that `ids` name."""
        rows, scale = lookup(ids, self), self.embed_scale
        return rows if scale is None else rows * scale.to(rows.dtype)


class DenseLinear(nn.Linear):
    """An `nn.Linear` that is trained as usual, and whose rows have the same bits in any batch. It suits small matrices.

    x may have any float type, and the result has that too.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Multiplies x `[..., in_features]`, and gives `[..., out_features]`."""
        return dense_linear(autocast(x), self.weight, self.bias)
