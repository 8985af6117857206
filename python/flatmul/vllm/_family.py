"""The families of models that the decoder covers, and what their configs say."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Each `model_type`, with the module and the prefix of its classes in transformers.
_FAMILIES = {
    "llama": ("llama", "Llama"),
    "mistral": ("mistral", "Mistral"),
    "mixtral": ("mixtral", "Mixtral"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3_moe": ("qwen3_moe", "Qwen3Moe"),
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


class Family:
    def __init__(self, config: Any, architecture: str | None = None) -> None:
        """`config` is transformers'. It raises for a model that the decoder would not compute rightly."""
        kind = config.model_type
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
        found += sorted(
            set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        )
        if found:
            raise NotImplementedError(f"flatmul does not cover {' or '.join(found)}, which this model has")
        self.config, self.kind, self.activation = config, kind, _ACTIVATIONS[activation]
        self.hidden, self.eps = config.hidden_size, config.rms_norm_eps
        self.heads = config.num_attention_heads
        self.kv_heads = getattr(config, "num_key_value_heads", None) or self.heads
        self.head_size = getattr(config, "head_dim", None) or self.hidden // self.heads
        # Gemma scales its embeddings, adds 1 to the weights of its norms, and also norms what a branch gives.
        self.is_gemma = kind == "gemma3_text"
        self.scale = (config.query_pre_attn_scalar if self.is_gemma else self.head_size) ** -0.5
        self.norms_heads = kind in ("qwen3", "qwen3_moe", "gemma3_text")
        # gpt-oss has sinks, and a bias in its routers and experts.
        self.is_gpt_oss = kind == "gpt_oss"
        self.output_bias = kind not in ("mistral", "mixtral", "qwen2") and config.attention_bias
        self.qkv_bias = self.output_bias or kind == "qwen2"
        self.mlp_bias = kind == "llama" and config.mlp_bias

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
            rotary = getattr(source, f"{prefix}RotaryEmbedding")(self.config)
        like = torch.empty(0, dtype=torch.float32, device=device)
        halves = rotary.to(device)(like, torch.arange(length, device=device)[None], *kind)
        # Most models give each angle twice.
        return torch.cat([own[0, :, : self.head_size // 2] for own in halves], 1)
