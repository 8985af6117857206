"""Small checkpoints and adapters for the tests of serving, and the trainer that those are compared with."""

import json

import peft
import torch
from flatmul.torch import FlatmulConfig, log_probabilities
from models import CONFIGS, LLAMA, slow_the_decay
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 300
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
}
_WINDOW = {"sliding_window": 24}
_MIXED = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3 = {
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **_LLAMA3},
    },
    "mistral": _WINDOW,
    "mixtral": {},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 8, "mlp_only_layers": [1]},
    "qwen3_5_text": {"num_hidden_layers": 3},
    "qwen3_5_moe_text": {"num_hidden_layers": 3, "moe_intermediate_size": 128},
    "gemma3_text": _MIXED,
    "gpt_oss": _WINDOW,
}


def write(folder, family, seed=0, dtype=torch.bfloat16, **changes):
    """A checkpoint of floats, in which no bias is zero, and no norm's weight is one."""
    torch.manual_seed(seed)
    settings = {**CONFIGS.get(family, LLAMA), **_SIZES, **FAMILIES[family], **changes}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    slow_the_decay(model)
    model.to(dtype).save_pretrained(folder)
    return folder


def rewrite(folder, tensors, **config):
    save_file(
        {name: own.contiguous() for name, own in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def tensors_of(folder):
    return {name: own.clone() for name, own in load_file(folder / "model.safetensors").items()}


def as_released(folder, by_mlx_lm=False):
    """Makes a Qwen3.5 the text model of one that also sees, and has a head for drafts."""
    text, tensors = json.loads((folder / "config.json").read_text()), {}
    for name, own in tensors_of(folder).items():
        name = name.replace("model.language_model.", "model.")
        if by_mlx_lm:
            own = (
                own.mT
                if "conv1d" in name
                else own + 1
                if "norm" in name and "linear_attn" not in name
                else own
            )
        tensors[
            f"language_model.{name}" if by_mlx_lm else name.replace("model.", "model.language_model.")
        ] = own
    for name in "vision_tower" if by_mlx_lm else "model.visual", "mtp":
        tensors[f"{name}.norm.weight"] = torch.ones(8)
    text["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "text_config": text,
    }
    (folder / "config.json").write_text("{}")
    rewrite(folder, tensors, dtype=text["dtype"], **config)
    return folder


def as_gptq(folder, act_order=False):
    """Gives each layer of the blocks, but for routers, random codes of 4 bits in groups of 128."""
    tensors = tensors_of(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        (rows, columns), path = tensors.pop(name).shape, name.removesuffix("weight")
        groups = torch.arange(columns, dtype=torch.int32) // 128
        tensors[f"{path}qweight"] = torch.randint(-(2**31), 2**31, (columns // 8, rows), dtype=torch.int32)
        tensors[f"{path}qzeros"] = torch.full((columns // 128, rows // 8), 0x77777777, dtype=torch.int32)
        tensors[f"{path}scales"] = (0.01 * torch.randn(columns // 128, rows)).half()
        # Layers with one input have one order.
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        tensors[f"{path}g_idx"] = groups[order] if act_order else groups
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": act_order}
    rewrite(folder, tensors, quantization_config=config)
    return folder


def trainer(folder, device, **options):
    config = FlatmulConfig(**options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device).eval()


def adapted(model, seed, rank=8, targets=("q_proj", "v_proj", "o_proj", "gate_proj", "down_proj")):
    """Its scaling is no power of two."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=rank, lora_alpha=1.3 * rank, target_modules=list(targets))
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    return model.eval()


@torch.no_grad()
def scores(model, tokens):
    """The log-probability of each token after the first."""
    tokens = torch.tensor([tokens], device=model.device)
    return log_probabilities(model(tokens[:, :-1]).logits, tokens[:, 1:])[0].tolist()


def prompt(seed, length):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
