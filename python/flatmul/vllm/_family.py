"""The families of models that the decoder covers, and what their configs say."""

import importlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..torch._angles import WideAngles

# Each `model_type`, with the module and the prefix of its classes in transformers.
_FAMILIES = {
    "llama": ("llama", "Llama"),
    "mistral": ("mistral", "Mistral"),
    "mixtral": ("mixtral", "Mixtral"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3_moe": ("qwen3_moe", "Qwen3Moe"),
    "qwen3_5_text": ("qwen3_5", "Qwen3_5"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5Moe"),
    "gemma3_text": ("gemma3", "Gemma3"),
    "gpt_oss": ("gpt_oss", "GptOss"),
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
# Settings that change the arithmetic if they are on.
_UNCOVERED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "logit_scale",
    "llama_4_scaling",
    "interleaved_sliding_window",
)


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    renormalizes: bool
    # The activation, alpha and limit of `flatmul.gate`.
    gate: tuple[str, float, float]
    # Of an expert that every token takes, if there is one.
    shared_width: int | None = None


@dataclass(frozen=True)
class Delta:
    """The sizes of a recurrent layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.keys + self.values

    @property
    def slot_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one sequence's history and state."""
        return (max(self.taps - 1, 1), self.channels), (self.value_heads, self.key_size, self.value_size)

    def share(self, ranks: int) -> "Delta":
        if self.key_heads % ranks:
            raise ValueError(
                f"tensor_parallel_size {ranks} must divide the {self.key_heads} key heads of the recurrent layers"
            )
        return replace(self, key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks)


def _delta(config: Any) -> Delta:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta = Delta(*(getattr(config, f"linear_{name}") for name in names))
    if delta.taps > 8 or any(size % 32 or size > 256 for size in (delta.key_size, delta.value_size)):
        raise NotImplementedError(
            "flatmul's recurrent layers have up to 8 taps, and heads whose sizes are multiples of 32 up to 256; "
            f"this model's have {delta.taps}, and heads of {delta.key_size} and {delta.value_size}"
        )
    return delta


class Family:
    def __init__(self, config: Any, architecture: str | None = None) -> None:
        """`config` is transformers'. It raises for a model that the decoder would not compute rightly."""
        self.is_tied = bool(getattr(config, "tie_word_embeddings", False))
        if config.model_type in ("qwen3_5", "qwen3_5_moe"):
            # The releases also see. Only their text model is served.
            config = config.text_config
            architecture = architecture and architecture.replace("ForConditionalGeneration", "ForCausalLM")
            self.is_tied |= bool(config.tie_word_embeddings)
        kind = config.model_type
        # Qwen3.5 has recurrent layers, gates attention's output, turns only part of a head, and may have a shared expert.
        self.is_qwen3_5 = kind in ("qwen3_5_text", "qwen3_5_moe_text")
        if kind not in _FAMILIES or architecture not in (None, f"{_FAMILIES[kind][1]}ForCausalLM"):
            covered = ", ".join(f"{prefix}ForCausalLM" for _, prefix in _FAMILIES.values())
            raise NotImplementedError(
                f"flatmul does not cover the layers of {architecture or kind}, so its answers could depend on the "
                f"load. It serves {covered}"
            )
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        found = [name for name in _UNCOVERED if getattr(config, name, None)]
        found += [] if getattr(config, "is_causal", True) else ["is_causal = false"]
        found += [] if activation in _ACTIVATIONS else [f"the activation {activation}"]
        other = "linear_attention" if self.is_qwen3_5 else "sliding_attention"
        found += sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention", other})
        found += (
            [f"the activation {activation}"]
            if self.is_qwen3_5 and _ACTIVATIONS.get(activation) == "gelu"
            else []
        )
        if found:
            raise NotImplementedError(f"flatmul does not cover {' or '.join(found)}, which this model has")
        self.config, self.kind, self.activation = config, kind, _ACTIVATIONS[activation]
        self.hidden, self.eps = config.hidden_size, config.rms_norm_eps
        self.heads = config.num_attention_heads
        self.kv_heads = getattr(config, "num_key_value_heads", None) or self.heads
        self.head_size = getattr(config, "head_dim", None) or self.hidden // self.heads
        # Gemma scales its embeddings, and also norms what a branch gives.
        self.is_gemma = kind == "gemma3_text"
        self.norms_add_one = self.is_gemma or self.is_qwen3_5
        self.delta = (
            _delta(config) if "linear_attention" in (getattr(config, "layer_types", None) or ()) else None
        )
        self.scale = (config.query_pre_attn_scalar if self.is_gemma else self.head_size) ** -0.5
        self.norms_heads = kind in ("qwen3", "qwen3_moe", "gemma3_text") or self.is_qwen3_5
        # gpt-oss has sinks, and a bias in its routers and experts.
        self.is_gpt_oss = kind == "gpt_oss"
        self.output_bias = kind not in ("mistral", "mixtral", "qwen2") and config.attention_bias
        self.qkv_bias = self.output_bias or kind == "qwen2"
        self.mlp_bias = kind == "llama" and config.mlp_bias

    def recurrence(self, layer: int) -> Delta | None:
        """What that layer has in the place of attention."""
        return self.delta if self.delta and self.config.layer_types[layer] == "linear_attention" else None

    def window(self, layer: int) -> int | None:
        """How many keys a query of that layer sees, if not all."""
        config = self.config
        kinds = getattr(config, "layer_types", None)
        is_sliding = kinds[layer] == "sliding_attention" if kinds else self.kind != "llama"
        return (getattr(config, "sliding_window", None) or None) if is_sliding else None

    def experts(self, layer: int) -> Experts | None:
        config, gate = self.config, (self.activation, 1.702, 7.0)
        if self.kind in ("mixtral", "gpt_oss"):
            if self.is_gpt_oss:
                gate = "gpt-oss", 1.702, getattr(config, "swiglu_limit", 7.0)
            return Experts(
                config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True, gate
            )
        if self.kind == "qwen3_5_moe_text":
            sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
            return Experts(*sizes, True, gate, config.shared_expert_intermediate_size)
        if (
            self.kind != "qwen3_moe"
            or layer in config.mlp_only_layers
            or (layer + 1) % config.decoder_sparse_step
        ):
            return None
        count, width = config.num_experts, config.moe_intermediate_size
        return (
            Experts(count, config.num_experts_per_tok, width, config.norm_topk_prob, gate) if count else None
        )

    def rope_kind(self, layer: int) -> tuple[str, ...]:
        """Layers of one kind share a table."""
        return (self.config.layer_types[layer],) if self.is_gemma else ()

    def rope_table(self, kind: tuple[str, ...], length: int, device: torch.device) -> Tensor:
        """The table of `flatmul.rope`. transformers computes it, which knows each kind of scaling, and is what a trainer runs."""
        module, prefix = _FAMILIES[self.kind]
        source = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
        # A trainer has its frequencies from the CPU too.
        with torch.device("cpu"):
            rotary = getattr(source, f"{prefix}{'Text' if self.is_qwen3_5 else ''}RotaryEmbedding")(
                self.config
            )
        like = torch.empty(0, dtype=torch.float32, device=device)
        positions = torch.arange(length, device=device)[None]
        # Qwen3.5 has positions in time, height and width, which are the same for text.
        positions = positions.expand(3, 1, length) if self.is_qwen3_5 else positions
        with WideAngles():
            halves = rotary.to(device)(like, positions, *kind)
        # Most models give each angle twice.
        turned = halves[0].shape[2] if self.is_qwen3_5 else self.head_size
        return torch.cat([own[0, :, : turned // 2] for own in halves], 1)
