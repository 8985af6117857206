"""From the layers of a checkpoint, however it names and stacks its experts, to the pieces that a `Store` lists."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._scheme import Scheme
from ..torch._stored import Stored, stored_of
from ._shards import select

# Mixtral's names, and mlx-lm's for a stack.
_RENAMED = {
    "block_sparse_moe": "mlp",
    "switch_mlp": "experts",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
# transformers keeps a stack as a parameter of the experts, and gpt-oss's has more tensors beside it.
_PARAMETER = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(|_bias|_blocks|_scales)")
_STACK = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj")
# Tables that the decoder computes, the scales of a quantized cache, and Qwen3.5's vision tower and head for drafts.
_UNUSED = re.compile(
    r"\.rotary_emb\.|\.([qkv]|kv|prob)_(scale|zero_point)$|\.[kv]_cache\.scale$"
    r"|^(model\.visual|vision_tower|(language_model\.)?mtp)\."
)
# Where the text model of one that also sees lies, in transformers' checkpoints and in mlx-lm's.
_TEXT_MODEL, _MLX_TEXT_MODEL = "model.language_model.", "language_model."


def split_name(name: str) -> tuple[str, str] | None:
    """The layer of a tensor, and its name within that, unless nothing needs it."""
    if _UNUSED.search(name):
        return None
    # peft's names, as a trainer with adapters sends them.
    name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
    if found := _PARAMETER.fullmatch(name):
        return found[1], f"stack{found[2]}"
    layer, _, last = name.rpartition(".")
    return layer, last


def our_path(layer: str) -> str:
    layer = layer.replace(_TEXT_MODEL, "model.", 1).removeprefix(_MLX_TEXT_MODEL)
    return ".".join(_RENAMED.get(own, own) for own in layer.split("."))


def is_mlx_lms(layer: str) -> bool:
    """Whether mlx-lm has converted this layer of Qwen3.5. It adds 1 to the norms' weights, and moves a convolution's axes."""
    return layer.startswith(_MLX_TEXT_MODEL)


def is_bias(last: str) -> bool:
    return last in ("bias", "stack_bias")


def _cuts(path: str, shape: torch.Size, interleaved: bool) -> Iterator[tuple[str, int, slice]]:
    """Each piece of a stack, with its expert and its rows."""
    found, half = _STACK.fullmatch(path), shape[1] // 2
    assert found
    halves = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    parts = (
        dict(zip(("gate", "up"), halves, strict=True)) if found[2] == "gate_up" else {found[2]: slice(None)}
    )
    for expert in range(shape[0]):
        for name, rows in parts.items():
            yield f"{found[1]}.{expert}.{name}_proj", expert, rows


def biases(layer: str, last: str, tensor: Tensor) -> dict[str, Tensor]:
    """By the names of our vectors."""
    path = our_path(layer)
    if not _STACK.fullmatch(path):
        return {f"{path}.bias": tensor}
    # Only gpt-oss has such a parameter.
    cuts = _cuts(path, tensor.shape, interleaved=last == "stack_bias")
    return {f"{piece}.bias": tensor[expert, rows] for piece, expert, rows in cuts}


def pieces(
    layer: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any], is_gpt_oss: bool
) -> dict[str, Callable[[], Stored]]:
    """What reads each piece of a layer. gpt-oss's own stacks alternate the rows of gate and up, and as floats are transposed."""
    path, stack = our_path(layer), None
    if not _STACK.fullmatch(path):
        return {path: lambda: stored_of(tensors, config, layer)}
    if "stack" in tensors:
        stack = None, {"weight": tensors["stack"].mT if is_gpt_oss else tensors["stack"]}
    elif {"stack_blocks", "stack_scales"} <= tensors.keys():
        codes = tensors["stack_blocks"].flatten(-2).contiguous().view(torch.uint32)
        stack = Scheme.named("mxfp4"), {"weight": codes, "scales": tensors["stack_scales"]}  # type: ignore[assignment]
    whole = stack or stored_of(tensors, config, layer)
    if whole[1]["weight"].ndim != 3:
        raise ValueError(f"a stack of experts has 3 axes, not shape {tuple(whole[1]['weight'].shape)}")
    return {
        piece: lambda expert=expert, rows=rows: select(select(whole, expert), rows)  # type: ignore[misc]
        for piece, expert, rows in _cuts(path, whole[1]["weight"].shape, is_gpt_oss and stack is not None)
    }
