#!/usr/bin/env python3
"""Time speculative decoding against plain decoding, on five prompts, and require the same output.

Flags that this script does not know go to `flatmul generate`:

    python3 benchmarks/speculative.py --precision fast --threads 2
"""

import argparse
import json
import statistics
import subprocess
from typing import Any

PASSAGE = (
    "The town council met on Tuesday to discuss the old stone bridge, which has been closed since the spring "
    "floods. Engineers said that repairs would take eight months and cost two million pounds, while a new steel "
    "bridge would take two years and cost five million. Shopkeepers on the east bank said that trade had fallen "
    "by a third. The council voted seven to two for the repairs, and will run a free ferry until they are done."
)
PROMPTS = {
    "write code": "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "edit code": "Add type hints to this code:\n\ndef mean(values):\n    total = 0\n    for value in values:\n"
    "        total += value\n    return total / len(values)",
    "explain": "Explain how vaccines train the immune system.",
    "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "summary": f"Summarize this report:\n\n{PASSAGE}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatmul", default="target/release/flatmul")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="affine4-g64")
    parser.add_argument("--max-tokens", default="128")
    parser.add_argument("--rounds", type=int, default=3)
    args, others = parser.parse_known_args()

    def generate(prompt: str, *flags: str) -> Any:
        command = [args.flatmul, "generate", prompt, "--json", "--model", args.model]
        command += ["--format", args.format]
        command += ["--max-tokens", args.max_tokens, *flags, *others]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise SystemExit(result.stderr)
        return json.loads(result.stdout)

    gains = []
    for name, prompt in PROMPTS.items():
        rounds = [(generate(prompt), generate(prompt, "--draft", args.draft)) for _ in range(args.rounds)]
        if len({str((run["tokens"], run["logprobs"])) for pair in rounds for run in pair}) > 1:
            raise SystemExit(f"{name}: the outputs differ")
        plain, drafted = (
            statistics.median(run["decode_tokens_per_s"] for run in runs)
            for runs in zip(*rounds, strict=True)
        )
        gains.append(drafted / plain)
        share = f"{rounds[-1][1]['accepted']} of {rounds[-1][1]['drafted']} accepted"
        print(
            f"{name:<12} {plain:6.1f} -> {drafted:6.1f} tokens a second, {gains[-1]:.2f}x, {share}",
            flush=True,
        )
    print(f"geometric mean {statistics.geometric_mean(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
