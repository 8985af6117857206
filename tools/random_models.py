"""flatmul's small random models, as transformers and mlx-lm run them. The scripts beside this one use it."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "crates/flatmul-llm/tests"
# As in that folder's common/mod.rs.
SEED = 7
TOKENS = [(index * index + 31 * index + 5) % 251 for index in range(48)]

Tensors = dict[str, torch.Tensor]
Logits = NDArray[np.float32]


def draw(
    examples: Path, folder: Path, changes: dict[str, Any], *flags: str, seed: int = SEED
) -> dict[str, Any]:
    """Writes the tiny model with these changes to its config, and returns that config."""
    command = [str(examples / "random_checkpoint"), str(folder), "--as-drawn", "--seed", str(seed), *flags]
    subprocess.run([*command, "--config", json.dumps(changes)], check=True)
    config = json.loads((folder / "config.json").read_text())
    return {key: value for key, value in config.items() if value is not None}


def our_logits(examples: Path, model: Path) -> Logits:
    command = [str(examples / "logits"), "--device", "cpu", str(model), *map(str, TOKENS)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return np.frombuffer(output, dtype="<f4").reshape(len(TOKENS), -1)


def error(ours: Logits, theirs: Logits) -> float:
    """The relative L2 error at the worst position."""
    return float(np.max(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)))


def state_dict(folder: Path, model_type: str) -> Tensors:
    """A drawn model's tensors in f32, with the names and the layout that transformers' modules have."""
    drawn = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("language_model."): tensor.float() for name, tensor in drawn.items()}
    for name, tensor in tensors.items():
        if name.endswith("conv1d.weight"):
            tensors[name] = tensor.transpose(1, 2)
        elif model_type.startswith("qwen3_5") and "norm" in name and "linear_attn" not in name:
            tensors[name] = tensor - 1

    def stack(block: str, layer: str) -> torch.Tensor:
        count = sum(bool(re.fullmatch(rf"{block}\d+\.{layer}_proj\.weight", name)) for name in tensors)
        return torch.stack([tensors.pop(f"{block}{expert}.{layer}_proj.weight") for expert in range(count)])

    first = "0.gate_proj.weight"
    for block in [name.removesuffix(first) for name in tensors if name.endswith(f"experts.{first}")]:
        gate, up, down = (stack(block, layer) for layer in ("gate", "up", "down"))
        if model_type != "gpt_oss":
            tensors |= {f"{block}gate_up_proj": torch.cat([gate, up], 1), f"{block}down_proj": down}
            continue
        biases = [tensors.pop(f"{block}{layer}_proj.bias") for layer in ("gate", "up", "down")]
        tensors[f"{block}gate_up_proj"] = torch.stack([gate, up], 2).flatten(1, 2).transpose(1, 2)
        tensors[f"{block}gate_up_proj_bias"] = torch.stack(biases[:2], 2).flatten(1, 2)
        tensors |= {f"{block}down_proj": down.transpose(1, 2), f"{block}down_proj_bias": biases[2]}
    return tensors


def transformers_model(folder: Path, config: dict[str, Any]) -> Any:
    """The drawn model in `folder`, in f32."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    tensors = state_dict(folder, config["model_type"])
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict({name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")})
    return model.eval()
