"""Tiny random models of transformers."""

import copy
import inspect

import torch
import transformers
from flatmul.torch import QuantizedWeights, quantize_model
from torch import nn

SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {**SIZES, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
# A layer with a window, and one without.
MIXED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
# Two recurrent layers, with attention between them.
QWEN3_5 = {
    **LLAMA,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
RECURRENT = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": {
        **QWEN3_5,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 128,
    },
}
COVERED = {
    "llama": {**LLAMA, "tie_word_embeddings": True},
    "mixtral": {**LLAMA, "num_local_experts": 4},
    "qwen3_moe": {**LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {**LLAMA, **MIXED, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "gemma3_text": {**LLAMA, **MIXED, "head_dim": 16},
    "gpt2": {**SIZES, "n_head": 4, "n_positions": 64},
    **RECURRENT,
}
CONFIGS = {
    **COVERED,
    "bloom": {**SIZES, "n_head": 4},
    "mamba": {**SIZES, "time_step_rank": 64},
    "falcon_mamba": SIZES,
    "t5": {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 4, "vocab_size": 50},
}
TOKENS = torch.arange(3, 17).reshape(2, 7)


def slow_the_decay(model):
    """As transformers draws the rates, a recurrent state is forgotten after one token, and a wrong one would hardly show."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 5


def build(name, seed=0, **changes):
    """No bias is zero, and no norm's weight is one."""
    config = transformers.AutoConfig.for_model(name, **{**CONFIGS[name], **changes})
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters() if name in COVERED else ():
            parameter += 0.1 * torch.randn_like(parameter)
    slow_the_decay(model)
    return model


def rounded_copy(model, **options):
    """Quantizes `model`, and returns the float model whose weights are the dequantized ones."""
    reference = copy.deepcopy(model)
    for name, layer in quantize_model(model, **options).named_modules():
        if not isinstance(layer, QuantizedWeights):
            continue
        (path, _, last), floats = name.rpartition("."), layer.weight.clone()
        if floats.ndim == 2:
            theirs = reference.get_submodule(name)
            theirs.weight = nn.Parameter(floats.T if type(theirs).__name__ == "Conv1D" else floats)
            continue
        if reference.config.model_type == "gpt_oss":
            floats = (
                torch.stack(floats.chunk(2, 1), 2).flatten(1, 2) if last == "gate_up_proj" else floats
            ).mT
        setattr(reference.get_submodule(path), last, nn.Parameter(floats.contiguous()))
    return reference


def with_cache(model, cache):
    """transformers has renamed the argument."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}
