#!/usr/bin/env python3
"""Race decoding on the CPU against llama.cpp, both from the same GGUF file, in alternating rounds.

    pip install gguf numpy
    python3 benchmarks/gguf_race.py FILE.gguf --llama-bench llama.cpp/build/bin/llama-bench

With --random, a FILE that is not there is first written: random weights in the shape of Qwen3.5-0.8B. Its embedding, which
is also its output layer, is Q6_K unless the rest is Q8_0, as llama-quantize has it.

A figure is the median over the rounds, in tokens a second. llama.cpp's is its better one, with or without flash attention,
and leaves out choosing a token, which flatmul's includes.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
from model_race import FACTORS, lines, random_blocks

BLOCKS, WIDTH, INNER, VOCABULARY = 24, 1024, 3584, 248_320
HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 256
DELTA_HEADS, DELTA_SIZE, TAPS = 16, 128, 4


def add_settings(writer: gguf.GGUFWriter) -> None:
    counts = {
        "block_count": BLOCKS,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "full_attention_interval": 4,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "rope.dimension_count": HEAD_SIZE // 4,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_SIZE,
        "ssm.group_count": DELTA_HEADS,
        "ssm.time_step_rank": DELTA_HEADS,
        "ssm.inner_size": DELTA_HEADS * DELTA_SIZE,
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen35.{key}", count)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    # A token is a number. There is none that ends an answer.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list([str(token) for token in range(VOCABULARY)])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges(["1 0"])


def write_random(path: Path, kind: str) -> None:
    writer, random, values = (
        gguf.GGUFWriter(path, "qwen35"),
        np.random.default_rng(0),
        DELTA_HEADS * DELTA_SIZE,
    )
    add_settings(writer)
    matrices, vectors = {"token_embd": (VOCABULARY, WIDTH)}, {"output_norm.weight": np.ones(WIDTH)}
    for index in range(BLOCKS):
        shapes = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
        floats = {f"{name}_norm.weight": np.ones(WIDTH) for name in ("attn", "post_attention")}
        if index % 4 == 3:
            shapes |= {"attn_q": (2 * HEADS * HEAD_SIZE, WIDTH), "attn_output": (WIDTH, HEADS * HEAD_SIZE)}
            shapes |= {f"attn_{name}": (KV_HEADS * HEAD_SIZE, WIDTH) for name in "kv"}
            floats |= {f"attn_{name}_norm.weight": np.ones(HEAD_SIZE) for name in "qk"}
        else:
            shapes |= {"attn_qkv_gate": (4 * values, WIDTH), "ssm_beta_alpha": (2 * DELTA_HEADS, WIDTH)}
            shapes |= {"ssm_out": (WIDTH, values)}
            floats |= {"ssm_a": -random.uniform(0.01, 1, DELTA_HEADS), "ssm_dt.bias": np.zeros(DELTA_HEADS)}
            floats |= {"ssm_conv1d.weight": random.normal(0, 0.5, (3 * values, TAPS))}
            floats |= {"ssm_norm.weight": np.ones(DELTA_SIZE)}
        matrices |= {f"blk.{index}.{name}": shape for name, shape in shapes.items()}
        vectors |= {f"blk.{index}.{name}": own for name, own in floats.items()}
    for name, shape in matrices.items():
        own = "Q6_K" if name == "token_embd" and kind != "Q8_0" else kind
        writer.add_tensor(
            f"{name}.weight", random_blocks(random, own, *shape), raw_dtype=gguf.GGMLQuantizationType[own]
        )
    for name, vector in vectors.items():
        writer.add_tensor(name, vector.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--random", choices=sorted(FACTORS), help="the type of a random model's matrices")
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--flatmul", default="target/release/flatmul")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    if args.random and not args.file.exists():
        write_random(args.file, args.random)

    theirs = [args.llama_bench, "-m", args.file, "-t", args.threads, "-r", 1, "-o", "jsonl", "-fa", "0,1"]
    ours = [args.flatmul, "generate", "1234", "--raw", "--json", "--device", "cpu", "--model", args.file]
    rates = defaultdict(list)
    for _ in range(args.rounds):
        rates["llama.cpp"].append(max(run["avg_ts"] for run in lines(*theirs, "-p", 0, "-n", args.tokens)))
        for precision in ("fast", "high"):
            [run] = lines(
                *ours, "--threads", args.threads, "--max-tokens", args.tokens, "--precision", precision
            )
            rates[f"flatmul {precision}"].append(run["decode_tokens_per_s"])
    for name, own in rates.items():
        ratio = statistics.median(own) / statistics.median(rates["llama.cpp"])
        print(
            f"{name:<13} {statistics.median(own):6.1f} ({ratio:.2f}x)   rounds:",
            *(f"{rate:.1f}" for rate in own),
        )


if __name__ == "__main__":
    main()
