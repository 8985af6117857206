"""Our `quantization_config` for transformers, and how it takes over the checkpoints of other tools."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from transformers import modeling_utils
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._plan import Settings

NAME = "flatmul"


@register_quantization_config(NAME)
class FlatmulConfig(QuantizationConfigMixin):
    """The `quantization_config` of `from_pretrained`. A float checkpoint is quantized as it loads, as `quantize_model` would.

    A checkpoint that is quantized already, by flatmul, mlx-lm or a tool that flatmul reads, keeps its weights. Only
    `precision` then counts. `keep_float` lists layers by their names, or by the last parts of those.
    """

    def __init__(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        head_bits: int | None = 8,
        precision: str | None = None,
        keep_float: Sequence[str] = (),
    ) -> None:
        if isinstance(keep_float, str) or callable(keep_float):
            raise TypeError(f"keep_float is a list of names, not {keep_float!r}")
        scheme = Settings.of(group_size, bits, mode, head_bits, precision, None).scheme
        self.quant_method = NAME  # type: ignore[assignment]
        self.group_size, self.bits, self.mode = scheme.group_size, scheme.bits, scheme.mode
        self.head_bits, self.precision, self.keep_float = head_bits, precision, list(keep_float)

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """That of a checkpoint, which also has the settings of each layer that differs."""
        names = "group_size", "bits", "mode", "head_bits", "precision", "keep_float"
        own = cls(**{name: config_dict[name] for name in names if name in config_dict})
        own.__dict__.update(
            {name: value for name, value in config_dict.items() if isinstance(value, Mapping)}
        )
        return (own, kwargs) if return_unused_kwargs else own

    def _settings(self) -> Settings:
        def is_kept(name: str) -> bool:
            return any(f".{name}".endswith(f".{end}") for end in self.keep_float)

        return Settings.of(self.group_size, self.bits, self.mode, self.head_bits, self.precision, is_kept)


def _with_other_checkpoints(choose: Callable[..., Any]) -> Callable[..., Any]:
    """transformers gives a quantized checkpoint to its own tool's quantizer, and refuses mlx-lm's. It has no hook for
    that choice, so this wraps it. Nothing changes unless the caller passes a `FlatmulConfig`.
    """

    @wraps(choose)
    def wrapped(config: Any, quantization_config: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(quantization_config, FlatmulConfig):
            places = (
                (config, "quantization"),
                (config, "quantization_config"),
                (config.get_text_config(decoder=True), "quantization_config"),
            )
            found = [vars(owner).pop(name) for owner, name in places if vars(owner).get(name)]
            found = [own.to_dict() if hasattr(own, "to_dict") else own for own in found]
            # Our own copy is amended while the model loads.
            quantization_config = FlatmulConfig.from_dict(quantization_config.to_dict())
            if stored := next((own for own in found if "quant_method" in own), found[0] if found else None):
                precision = quantization_config.precision or (
                    stored.get("precision") if stored.get("quant_method") == NAME else None
                )
                is_mlxs = stored.get("quant_method", NAME) == NAME
                ours = {
                    **(stored if is_mlxs else {}),
                    "quant_method": NAME,
                    "precision": precision,
                    "checkpoint": stored,
                }
                config.quantization_config, quantization_config = ours, None
        return choose(config, quantization_config, *arguments, **options)

    return wrapped


modeling_utils.get_hf_quantizer = _with_other_checkpoints(modeling_utils.get_hf_quantizer)
