"""What a user can choose, in vLLM's `--additional-config '{"flatmul": {...}}'`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._scheme import Scheme
from ..torch._plan import Settings

_DEFAULTS = {
    "group_size": None,
    "bits": None,
    "mode": "affine",
    "head_bits": 8,
    "precision": None,
    "keep_float": (),
    "fuse": True,
}


@dataclass(frozen=True)
class Options:
    settings: Settings
    # Otherwise each operation is the one that a transformers model runs under `flatmul.torch`.
    fuses: bool
    # The `quantization_config` of a checkpoint that is quantized already.
    checkpoint: Mapping[str, Any] | None

    @staticmethod
    def of(given: Any, checkpoint: Mapping[str, Any] | None) -> "Options":
        if not isinstance(given, Mapping) or given.keys() - _DEFAULTS.keys():
            raise ValueError(
                f"flatmul's options are a dict with some of {', '.join(_DEFAULTS)}, not {given!r}"
            )
        own: Any = {**_DEFAULTS, **given}
        kept, fuses = own.pop("keep_float"), own.pop("fuse")
        if not isinstance(kept, list | tuple):
            raise TypeError(f"keep_float is a list of names, not {kept!r}")
        if not isinstance(fuses, bool):
            raise TypeError(f"fuse is true or false, not {fuses!r}")
        if checkpoint and checkpoint.get("quant_method") == "flatmul":
            own["precision"] = own["precision"] or checkpoint.get("precision")
        settings = Settings.of(
            **own, keep_float=lambda path: any(f".{path}".endswith(f".{end}") for end in kept)
        )
        return Options(settings, fuses, checkpoint)

    def scheme(self, path: str, inputs: int, is_head: bool) -> Scheme | None:
        """What the floats of a layer are quantized to, as `FlatmulConfig` has it. `is_head` covers embeddings and routers."""
        settings = self.settings
        wanted = settings.head_scheme if is_head else settings.scheme
        is_kept = self.checkpoint is not None or (settings.keep_float and settings.keep_float(path))
        if not is_kept and inputs % wanted.group_size:
            warnings.warn(
                f"layers with {inputs} inputs stay floats, since those are not whole groups of {wanted.group_size}; "
                "a smaller group_size may fit",
                stacklevel=1,
            )
        return None if is_kept or inputs % wanted.group_size else wanted
