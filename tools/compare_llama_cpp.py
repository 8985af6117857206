#!/usr/bin/env python3
"""Compare the token ids that flatmul and llama.cpp give for varied text, with the tokenizers of GGUF files.

    cargo build --release --example tokenize
    python3 tools/compare_llama_cpp.py FILE.gguf ..

llama-tokenize must be on the path. The exit code is 1 if any text gets other ids.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

TOKENIZE = Path(__file__).resolve().parents[1] / "target/release/examples/tokenize"
PIECES = [
    *["Why is the sky blue?", "I'm sure they'LL say it's DON'T", "camelCaseHTTPServer", "snake_case/path\\x"],
    *[" ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\u200d", "\x01", "\x7f"],
    *["7", "42", "1234567", "3.14", "٣٤٥", "½²", "Ⅻ", "...", "?!", "==>", "$€£", '{"a": [1]}', "«»", "—"],
    *["été", "e\u0301te\u0301", "Straße", "İstanbul", "Привет, мир", "Ελλάδα", "שָׁלוֹם", "مرحبا", "नमस्ते"],
    *["สวัสดี", "你好，世界", "こんにちはカタカナ", "안녕", "🙂", "👩‍👩‍👧", "🇫🇷", "𝔘𝔫𝔦", "▁", "\ufffd"],
    *["<|im_start|>", "<|endoftext|>", "<s>", "</s>", "<|eot_id|>", "<|end|>", "<|fim_pad|>", " " * 37],
]


def texts(count: int) -> list[str]:
    """Each starts and ends with a letter, since llama.cpp would add a second start or end token."""
    dice = random.Random(0)
    return ["a" + "".join(dice.choices(PIECES, k=150)) + "z" for _ in range(count)]


def ids(command: list[str], text: str) -> list[list[int]]:
    """The ids on each line of the command's output."""
    output = subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--texts", type=int, default=10)
    parser.add_argument("--tokenize", type=Path, default=TOKENIZE, help="the built `tokenize` example")
    arguments = parser.parse_args(argv)
    failed, samples = False, texts(arguments.texts)
    for file in map(str, arguments.files):
        theirs = ["llama-tokenize", "--model", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
        ours = ids([str(arguments.tokenize), file], "".join(json.dumps(text) + "\n" for text in samples))
        pairs = list(zip(ours, (ids(theirs, text)[0] for text in samples), strict=True))
        wrong = sum(pair[0] != pair[1] for pair in pairs)
        print(
            f"{file}: {wrong} of {len(pairs)} texts differ, in {sum(len(pair[1]) for pair in pairs)} tokens"
        )
        failed |= wrong > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
