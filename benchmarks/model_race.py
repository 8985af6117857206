#!/usr/bin/env python3
"""Race a whole model on the CPU against llama.cpp, in alternating rounds.

    pip install gguf numpy
    python3 benchmarks/model_race.py random:1b --llama-bench llama.cpp/build/bin/llama-bench

llama-bench gets random weights of the model's shapes, all Q4_0, the output layer too. That is 4.5 bits a
weight, as in affine4-g64. A figure is the median over the rounds, in milliseconds. llama.cpp's is its better one,
with or without flash attention. In a step it has logits for the last row, where flatmul has them for every row.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

PROMPT_TOKENS, CONTEXT, ROWS = 512, 128, 16
RANDOM_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "vocab_size": 128_256,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
}
# For each type, the byte at which a block's f16 factors start, and factors that keep random codes near 0.02.
FACTORS = {"Q4_0": (0, [4e-3]), "Q8_0": (0, [3e-4]), "Q4_K": (0, [8e-5, 6e-4]), "Q6_K": (208, [1.5e-5])}


def random_blocks(random: np.random.Generator, kind: str, rows: int, columns: int) -> NDArray[np.uint8]:
    (elements, size), (start, factors) = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]], FACTORS[kind]
    blocks = random.integers(256, size=(rows, columns // elements, size), dtype=np.uint8)
    signs = random.choice([-1, 1], (*blocks.shape[:2], 1))
    blocks[:, :, start : start + 2 * len(factors)] = (signs * factors).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_twin(config: dict[str, Any], path: Path) -> None:
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    kv = width // heads * kv_heads
    block = {"attn_q": (width, width), "attn_k": (kv, width), "attn_v": (kv, width)}
    block |= {"attn_output": (width, width), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    block |= {"ffn_down": (width, inner)}
    # An output layer of its own can be repacked, which a tied one is not.
    matrices, norms = {"token_embd": (vocabulary, width), "output": (vocabulary, width)}, ["output_norm"]
    for index in range(config["num_hidden_layers"]):
        matrices |= {f"blk.{index}.{name}": shape for name, shape in block.items()}
        norms += [f"blk.{index}.attn_norm", f"blk.{index}.ffn_norm"]
    kind = gguf.GGMLQuantizationType.Q4_0
    for name, shape in matrices.items():
        writer.add_tensor(f"{name}.weight", random_blocks(random, kind.name, *shape), raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def lines(*command: object) -> list[Any]:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr)
    return [json.loads(line) for line in result.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="random:1b, or a folder with config.json and float safetensors")
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--flatmul", default="target/release/flatmul")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    is_random = args.model == "random:1b"
    config = RANDOM_1B if is_random else json.loads(Path(args.model, "config.json").read_text())
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        twin = Path(folder) / "twin.gguf"
        write_twin(config, twin)
        theirs = [args.llama_bench, "-m", twin, "-t", args.threads, "-o", "jsonl", "-fa", "0,1", "-n", 0]
        ours = [args.flatmul, "bench", "model", "--json", "--device", "cpu", "--model", args.model]
        ours += ["--threads", args.threads, "--context", CONTEXT, "--rows", f"1,{ROWS}"]
        for _ in range(args.rounds):
            runs = lines(*theirs, "-p", f"1,{ROWS}", "-d", CONTEXT, "-r", 9)
            runs += lines(*theirs, "-p", PROMPT_TOKENS, "-r", 1)
            times["llama.cpp"].append(
                [
                    min(statistics.median(run["samples_ns"]) for run in runs if run["n_prompt"] == rows) / 1e6
                    for rows in (1, ROWS, PROMPT_TOKENS)
                ]
            )
            for precision in ("fast", "high"):
                runs = lines(*ours, "--prompt", PROMPT_TOKENS, "--precision", precision)
                times[f"flatmul {precision}"].append([run["us"] / 1e3 for run in runs])
    print(f"| ms | one row | {ROWS} rows | a prompt of {PROMPT_TOKENS} |\n|---|--:|--:|--:|")
    for name, rounds in times.items():
        own, peer = np.median(rounds, axis=0), np.median(times["llama.cpp"], axis=0)
        cells = (f"{ms:.1f} ({ratio:.2f}x)" for ms, ratio in zip(own, peer / own, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
