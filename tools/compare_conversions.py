#!/usr/bin/env python3
"""Check that flatmul reads what the converters of llama.cpp and mlx-lm write, and that `flatmul quantize` writes what mlx-lm does.

    pip install torch transformers 'mlx[cpu]' mlx-lm
    cargo build --release --bins --examples
    python3 tools/compare_conversions.py path/to/llama.cpp

The models are those of architectures.jsonl from Qwen3.5 on, with random weights, under the names that their releases
have. The exit code is 1 if a position's relative L2 error is above 1e-5, or a quantized tensor differs.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from random_models import ROOT, TESTS, TOKENS, Logits, draw, error, our_logits, state_dict, transformers_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BOUND = 1e-5
# mlx-lm always truncates the range of yarn's ramp, and rounds the square root of Gemma 3's width to bf16.
YARN = {"rope_type": "yarn", "factor": 16.0, "truncate": True, "original_max_position_embeddings": 64}
# The class that a release names, and the settings that GGUF has no key for or that mlx-lm needs.
RELEASES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5_text": ("Qwen3_5ForConditionalGeneration", {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe_text": ("Qwen3_5MoeForConditionalGeneration", {"mtp_num_hidden_layers": 1}),
    "gemma3_text": (
        "Gemma3ForConditionalGeneration",
        {
            "query_pre_attn_scalar": 32,
            "sliding_window_pattern": 6,
            "num_hidden_layers": 6,
            "rope_local_base_freq": 1e4,
            "hidden_size": 256,
        },
    ),
    "gemma4_text": ("Gemma4ForConditionalGeneration", {}),
    "gpt_oss": ("GptOssForCausalLM", {"swiglu_limit": 7.0, "rope_scaling": YARN}),
}


def release(examples: Path, changes: dict[str, Any], scratch: Path) -> Logits:
    """Writes the model to `release` as its makers would, and returns transformers' logits."""
    kind = changes["model_type"]
    config = draw(examples, scratch / "drawn", changes | RELEASES[kind][1])
    model = transformers_model(scratch / "drawn", config)
    model.save_pretrained(scratch / "release", save_original_format=False)
    # llama.cpp's converter counts the tokens.
    tokenizer = {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}
    (scratch / "release/tokenizer.json").write_text(json.dumps(tokenizer))
    file, settings = scratch / "release/model.safetensors", scratch / "release/config.json"
    tensors, config = load_file(file), json.loads(settings.read_text()) | config
    tensors |= {
        name: own for name, own in state_dict(scratch / "drawn", kind).items() if name.startswith("mtp.")
    }
    if kind == "gpt_oss":
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            codes, scales = mx.quantize(mx.array(tensors.pop(name).transpose(1, 2).numpy()), mode="mxfp4")
            blocks = torch.tensor(np.array(codes.view(mx.uint8))).unflatten(2, (-1, 16))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": torch.tensor(np.array(scales))}
            model.get_parameter(name).data = convert_moe_packed_tensors(
                blocks, tensors[f"{name}_scales"]
            ).float()
        config["quantization_config"] = {"quant_method": "mxfp4"}
    else:
        inner = "language_model.model." if kind == "gemma3_text" else "model.language_model."
        tensors = {name.replace("model.", inner, 1): own for name, own in tensors.items()}
        tied = config["tie_word_embeddings"]
        config = {
            "model_type": kind.removesuffix("_text"),
            "text_config": config,
            "tie_word_embeddings": tied,
            "vocab_size": config["vocab_size"],
        }
    save_file({name: own.contiguous() for name, own in tensors.items()}, file, {"format": "pt"})
    settings.write_text(json.dumps(config | {"architectures": [RELEASES[kind][0]]}))
    return np.array(model(torch.tensor([TOKENS])).logits[0].detach())


def to_gguf(folder: Path, file: Path) -> None:
    conversion = importlib.import_module("conversion")
    kind = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    kind.set_vocab = lambda _: None
    kind(folder, importlib.import_module("gguf").LlamaFileType.ALL_F32, file, eager=True).write()


def sample(examples: Path, file: Path) -> dict[str, Any]:
    """What gguf.rs needs to write a file of the same form, with a pattern for weights, and our logits for that file."""
    gguf = importlib.import_module("gguf")
    reader, copy = gguf.GGUFReader(file), file.with_stem("pattern")
    family = reader.fields["general.architecture"].contents()
    settings = {key: field.contents() for key, field in reader.fields.items() if key.startswith(family)}
    shapes = {tensor.name: tensor.shape.tolist()[::-1] for tensor in reader.tensors}
    writer = gguf.GGUFWriter(copy, family)
    for key, value in settings.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for number, (name, shape) in enumerate(sorted(shapes.items())):
        index = np.arange(np.prod(shape)).reshape(shape)
        offset = 0 if len(shape) > 1 else -1 if name.endswith("ssm_a") else 1
        writer.add_tensor(name, (offset + ((index * index + 31 * number) % 1021 - 510) / 4096).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    logits = [round(float(logit), 5) for logit in our_logits(examples, copy)[19, :12]]
    return {"settings": settings | {"general.architecture": family}, "shapes": shapes, "logits": logits}


def to_mlx(folder: Path, out: Path) -> Logits:
    """Quantizes as `mlx_lm.convert` does, and returns mlx-lm's logits."""
    model, config = quantize_model(*load_model(folder), group_size=64, bits=4)
    save_model(out, model)
    save_config(config, out / "config.json")
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([TOKENS]))[0])


def differing(ours: Path, theirs: Path) -> list[str]:
    def contents(folder: Path) -> dict[str, object]:
        files = [cast(dict[str, mx.array], mx.load(str(path))) for path in folder.glob("model*.safetensors")]
        return {
            name: (own.dtype, own.shape, bytes(own.view(mx.uint8)))
            for file in files
            for name, own in file.items()
        }

    first, second = contents(ours), contents(theirs)
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def compare(build: Path, changes: dict[str, Any], scratch: Path) -> bool:
    examples, source = build / "examples", scratch / "release"
    theirs = release(examples, changes, scratch)
    errors = {"release": error(our_logits(examples, source), theirs)}
    to_gguf(source, scratch / "model.gguf")
    errors["GGUF"] = error(our_logits(examples, scratch / "model.gguf"), theirs)
    theirs = to_mlx(source, scratch / "mlx")
    errors["mlx-lm"] = error(our_logits(examples, scratch / "mlx"), theirs)
    wrong = []
    # gpt-oss is released quantized.
    if changes["model_type"] != "gpt_oss":
        command = [
            str(build / "flatmul"),
            "quantize",
            "--format",
            "affine4-g64",
            "--out",
            str(scratch / "ours"),
        ]
        subprocess.run([*command, str(source)], check=True, stdout=subprocess.DEVNULL)
        wrong = differing(scratch / "ours", scratch / "mlx")
    print(
        *(f"{key} {value:.1e}," for key, value in errors.items()), f"{len(wrong)} tensors differ", *wrong[:5]
    )
    return max(errors.values()) <= BOUND and not wrong


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("--build", type=Path, default=ROOT / "target/release")
    parser.add_argument(
        "--write", action="store_true", help="if all agree, keep the GGUF files' form for cargo test"
    )
    arguments = parser.parse_args(argv)
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]

    passed, samples = True, []
    for case in map(json.loads, (TESTS / "architectures.jsonl").read_text().splitlines()):
        if case["config"].get("model_type") in RELEASES:
            print(f"{case['name']:48}", end=" ", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                passed &= compare(arguments.build, case["config"], Path(scratch))
                samples.append(sample(arguments.build / "examples", Path(scratch, "model.gguf")))
    if passed and arguments.write:
        (TESTS / "gguf.jsonl").write_text("".join(json.dumps(own) + "\n" for own in samples))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
