#!/usr/bin/env python3
"""Check that a small random Bonsai 2 has the logits of its MLX files once llama.cpp's converter has made a GGUF file of it.

    pip install torch transformers 'mlx[cpu]' mlx-lm
    cargo build --release --examples
    python3 tools/compare_rotations.py path/to/llama.cpp

That converter writes the keys of the rotation and orders the heads. It has no ternary blocks, so it gets the weights as
floats. The exit code is 1 if a position's relative L2 error is above 1e-5.
"""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from compare_conversions import BOUND, to_gguf
from random_models import ROOT, TESTS, Tensors, draw, error, our_logits
from safetensors.torch import load_file, save_file

BLOCK = 128


def unpacked(drawn: Tensors) -> tuple[Tensors, list[str], dict[int, list[int]]]:
    """The tensors as transformers would save them, the names of the rotated ones, and the signs of each width."""
    tensors, rotated, signs = {}, [], {}
    for name, tensor in drawn.items():
        path, _, last = name.rpartition(".")
        if last in ("scales", "biases", "signs") or "mtp." in name:
            continue
        name = name.removeprefix("language_model.")
        if f"{path}.signs" in drawn:
            codes = (tensor.view(torch.int32)[:, :, None] >> torch.arange(0, 32, 2) & 3).flatten(1)
            scales, biases = (
                drawn[f"{path}.{own}"].float().repeat_interleave(128, 1) for own in ("scales", "biases")
            )
            tensor, signs[codes.shape[1]] = codes * scales + biases, drawn[f"{path}.signs"].int().tolist()
            rotated.append(name)
        elif "conv1d" in name:
            tensor = tensor.mT
        elif "norm" in name and "linear_attn" not in name:
            tensor = tensor.float() - 1
        tensors[name] = tensor.float().contiguous()
    return tensors, rotated, signs


def write_source(drawn: Path, config: dict[str, Any], folder: Path) -> None:
    """What the converter takes: floats in the rotated basis, and a list of those."""
    (tensors, rotated, signs), is_tied = (
        unpacked(load_file(drawn / "model.safetensors")),
        config["tie_word_embeddings"],
    )
    roles = {name: "inverse-after-lookup" if "embed" in name else "fold-before-matmul" for name in rotated}
    files = {
        "config": {
            key: own
            for key, own in config.items()
            if key not in ("modules", "quantization", "quantization_config")
        }
        | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]},
        "tokenizer": {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []},
        "hadamard_packing": {
            "schema_version": 3 if is_tied else 2,
            "kind": "hadamard-weight-fold",
            "status": "requires-matching-runtime",
            "transform": {
                "name": "normalized-signed-sylvester-walsh-hadamard",
                "block_size": BLOCK,
                "sign_mode": "explicit",
            },
            "signs": signs,
            "tensors": [{"name": name, "axis": -1, "role": role} for name, role in roles.items()],
            "tied_output": is_tied,
        },
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("--examples", type=Path, default=ROOT / "target/release/examples")
    arguments = parser.parse_args(argv)
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    # As its option --no-mtp does.
    importlib.import_module("conversion").get_model_class("Qwen3_5ForCausalLM").no_mtp = True

    cases, passed = map(json.loads, (TESTS / "architectures.jsonl").read_text().splitlines()), True
    # With as many value heads to a key head as there are key heads, a wrong order could pass.
    settings = next(case["config"] for case in cases if "rotated" in case) | {"linear_num_value_heads": 6}
    for is_tied in False, True:
        with tempfile.TemporaryDirectory() as scratch:
            drawn, source, file = (Path(scratch, name) for name in ("drawn", "source", "model.gguf"))
            config = draw(
                arguments.examples,
                drawn,
                settings | {"tie_word_embeddings": is_tied},
                "--rotated",
                str(BLOCK),
            )
            write_source(drawn, config, source)
            to_gguf(source, file)
            found = error(our_logits(arguments.examples, file), our_logits(arguments.examples, drawn))
        print(f"{'tied' if is_tied else 'with an output layer':24} {found:.1e}")
        passed &= found <= BOUND
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
