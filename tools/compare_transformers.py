#!/usr/bin/env python3
"""Compare flatmul's logits at `exact` with those of transformers in f32, on a small model of each kind.

    pip install torch transformers 'mlx[cpu]' mlx-lm
    cargo build --release --examples
    python3 tools/compare_transformers.py

The kinds are the lines of architectures.jsonl. Each model gets random weights, and flatmul reads it as transformers
saves it. transformers lacks Bonsai 2, which is compared with mlx-lm. The exit code is 1 if a position's relative L2
error is above 1e-5.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from random_models import ROOT, TESTS, TOKENS, Logits, draw, error, our_logits, transformers_model

BOUND = 1e-5
CASES = TESTS / "architectures.jsonl"


def mlx_logits(folder: Path) -> Logits:
    """Of a model that is packed as Bonsai 2 is."""
    import mlx.core as mx
    from mlx_lm.models import prism_hadamard_qwen35 as bonsai
    from mlx_lm.utils import load_model

    config = json.loads((folder / "config.json").read_text())
    model = load_model(folder, model_config={"text_config": config})[0]
    model.set_dtype(mx.float32)
    # Its own lookup rounds to f16 whatever the model's type.
    table = model.model.embed_tokens
    rows = mx.dequantize(
        table.weight, table.scales, table.biases, group_size=table.group_size, bits=table.bits
    )
    embedded = bonsai.hadamard_rotate(rows[mx.array([TOKENS])], table.block, table.signs, inverse=True)
    return np.array(model(mx.array([TOKENS]), input_embeddings=embedded)[0])


def both_logits(examples: Path, case: dict[str, Any]) -> tuple[Logits, Logits]:
    with tempfile.TemporaryDirectory() as scratch:
        drawn, saved = Path(scratch, "drawn"), Path(scratch, "saved")
        if "rotated" in case:
            draw(examples, drawn, case["config"], "--rotated", str(case["rotated"]))
            return our_logits(examples, drawn), mlx_logits(drawn)
        model = transformers_model(drawn, draw(examples, drawn, case["config"]))
        model.save_pretrained(saved)
        return our_logits(examples, saved), model(torch.tensor([TOKENS])).logits[0].detach().numpy()


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--examples", type=Path, default=ROOT / "target/release/examples")
    parser.add_argument("--write", action="store_true", help="keep a sample of their logits for cargo test")
    arguments = parser.parse_args(argv)

    cases, passed = [json.loads(line) for line in CASES.read_text().splitlines()], True
    for case in cases:
        ours, theirs = both_logits(arguments.examples, case)
        print(f"{case['name']:48} {error(ours, theirs):.1e}")
        passed &= error(ours, theirs) <= BOUND
        case["logits"] = {row: [round(float(logit), 5) for logit in theirs[row, :12]] for row in (1, 20, 47)}
    if arguments.write:
        CASES.write_text("".join(json.dumps(case) + "\n" for case in cases))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
