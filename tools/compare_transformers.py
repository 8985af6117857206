#!/usr/bin/env python3
"""Compare flatmul's logits at `exact` with those of transformers in f32, on a small model of each kind.

    pip install torch transformers
    cargo build --release --examples
    python3 tools/compare_transformers.py

The kinds are the lines of architectures.jsonl. Each model gets random weights, and flatmul reads it as transformers
saves it. The exit code is 1 if a position's relative L2 error is above 1e-3.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

BOUND = 1e-3
ROOT = Path(__file__).resolve().parents[1]
CASES = ROOT / "crates/flatmul-llm/tests/architectures.jsonl"
# As in that folder's common/mod.rs.
SEED = 7
TOKENS = [(index * index + 31 * index + 5) % 251 for index in range(48)]


def unstack_experts(path: Path) -> None:
    """Rewrites mlx-lm's stacks of experts as the single tensors that transformers reads."""
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in load_file(path).items():
        parts = enumerate(tensor) if "switch_mlp" in name else [(0, tensor)]
        tensors |= {name.replace("switch_mlp", f"experts.{index}"): part.clone() for index, part in parts}
    save_file(tensors, path, {"format": "pt"})


def both_logits(examples: Path, config: dict[str, object]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    with tempfile.TemporaryDirectory() as scratch:
        drawn, saved = Path(scratch, "drawn"), Path(scratch, "saved")
        flags = ["--seed", str(SEED), "--config", json.dumps(config)]
        subprocess.run([str(examples / "random_checkpoint"), str(drawn), *flags], check=True)
        unstack_experts(drawn / "model.safetensors")
        model = AutoModelForCausalLM.from_pretrained(drawn, dtype=torch.float32)
        model.save_pretrained(saved)
        command = [str(examples / "logits"), "--device", "cpu", str(saved), *map(str, TOKENS)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        theirs = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    return np.frombuffer(output, dtype="<f4").reshape(theirs.shape), theirs


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--examples", type=Path, default=ROOT / "target/release/examples")
    parser.add_argument("--write", action="store_true", help="keep a sample of their logits for cargo test")
    arguments = parser.parse_args(argv)

    cases, passed = [json.loads(line) for line in CASES.read_text().splitlines()], True
    for case in cases:
        ours, theirs = both_logits(arguments.examples, case["config"])
        error = np.max(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))
        print(f"{case['name']:36} {error:.1e}")
        passed &= bool(error <= BOUND)
        case["logits"] = {row: [round(float(logit), 5) for logit in theirs[row, :12]] for row in (1, 20, 47)}
    if arguments.write:
        CASES.write_text("".join(json.dumps(case) + "\n" for case in cases))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
