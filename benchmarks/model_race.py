#!/usr/bin/env python3
"""Race a whole model on the CPU against llama.cpp, in alternating rounds.

    pip install gguf numpy
    python3 benchmarks/model_race.py MODEL_FOLDER --llama-bench llama.cpp/build/bin/llama-bench

llama-bench gets random weights of the model's shapes, all Q4_0, the output layer too. That is 4.5 bits a
weight, as in affine4-g64. A figure is the median over the rounds, in tokens a second.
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

PROMPT_TOKENS, ANSWER_TOKENS = 512, 128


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
        values = random.standard_normal(shape, np.float32) / 50
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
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
    parser.add_argument("model", type=Path, help="a folder with config.json and float safetensors")
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--flatmul", default="target/release/flatmul")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        twin = Path(folder) / "twin.gguf"
        write_twin(json.loads((args.model / "config.json").read_text()), twin)
        theirs = [args.llama_bench, "-m", twin, "-t", args.threads, "-r", 1, "-o", "jsonl", "-fa", "0,1"]
        ours = [args.flatmul, "generate", "--raw", "--json", "--device", "cpu", "--model", args.model]
        ours += ["--format", "affine4-g64"]
        ours += ["--threads", args.threads]
        for _ in range(args.rounds):
            runs = lines(*theirs, "-p", PROMPT_TOKENS, "-n", ANSWER_TOKENS)
            prompt = max(run["avg_ts"] for run in runs if run["n_prompt"])
            rates["llama.cpp"].append((prompt, max(run["avg_ts"] for run in runs if run["n_gen"])))
            for precision in ("fast", "high"):
                command = [*ours, "--precision", precision, "--max-tokens"]
                # A word is a token, and a model that is counting does not stop.
                [long] = lines(*command, 1, " the" * PROMPT_TOKENS)
                [short] = lines(*command, ANSWER_TOKENS, "1, 2, 3, 4,")
                pair = long["prefill_tokens_per_s"], short["decode_tokens_per_s"]
                rates[f"flatmul {precision}"].append(pair)
    medians = {
        name: [statistics.median(r) for r in zip(*pairs, strict=True)] for name, pairs in rates.items()
    }
    peer_prompt, peer_decode = medians["llama.cpp"]
    for name, (prompt, decode) in medians.items():
        print(f"{name:<13} prompt {prompt:7.1f} ({prompt / peer_prompt:.2f}x)", end="")
        print(f"   decoding {decode:6.1f} ({decode / peer_decode:.2f}x)")


if __name__ == "__main__":
    main()
