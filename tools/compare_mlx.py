#!/usr/bin/env python3
"""Compare flatmul's logits at `exact` with those of mlx-lm in f32, on one mlx-lm checkpoint.

    pip install 'mlx[cpu]' mlx-lm
    mlx_lm.convert --hf-path HuggingFaceTB/SmolLM2-135M-Instruct -q --mlx-path smol-4bit
    cargo build --release --example logits
    python3 tools/compare_mlx.py smol-4bit

The error of a position is the L2 norm of the difference over that of mlx-lm's logits. The exit code is 0 if
every position is within 1e-3, 1 if one is not, and 2 if the comparison cannot be made.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
from numpy.typing import NDArray

BOUND = 1e-3
PROMPT = "Why is the sky blue? Réponds en français, then give the wavelength in nm (380 to 750)."
LOGITS = Path(__file__).resolve().parents[1] / "target/release/examples/logits"


def their_logits(folder: Path, prompt: str) -> tuple[list[int], NDArray[np.float32]]:
    """The prompt's tokens under the chat template, and mlx-lm's logits after each."""
    model, tokenizer, *_ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    return list(tokens), np.array(model(mx.array([tokens]))[0])


def our_logits(program: Path, folder: Path, tokens: list[int], device: str) -> NDArray[np.float32]:
    command = [str(program), "--device", device, "--", str(folder), *map(str, tokens)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return np.frombuffer(output, dtype="<f4").reshape(len(tokens), -1)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a checkpoint that mlx_lm.convert wrote")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--device", default="cpu", help="flatmul's device (default: cpu)")
    parser.add_argument("--logits", type=Path, default=LOGITS, help="the built `logits` example")
    arguments = parser.parse_args(argv)
    for path in (arguments.folder / "config.json", arguments.logits):
        if not path.is_file():
            parser.error(f"{path} is missing")

    tokens, theirs = their_logits(arguments.folder, arguments.prompt)
    try:
        ours = our_logits(arguments.logits.resolve(), arguments.folder, tokens, arguments.device)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"error: flatmul gave no logits: {error}", file=sys.stderr)
        return 2
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    agreeing = int(np.sum(ours.argmax(axis=1) == theirs.argmax(axis=1)))
    print(
        f"{len(tokens)} positions: relative error {np.median(errors):.1e} in the median and "
        f"{errors.max():.1e} at most, against a bound of {BOUND:.0e}; the top token agrees at {agreeing}"
    )
    return 0 if np.all(errors <= BOUND) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
