#!/usr/bin/env python3
"""Compare the token ids that flatmul and transformers give for chats, under each template in a folder.

    cargo build --release --example tokenize
    python3 tools/compare_templates.py FOLDER

FOLDER holds .jinja files, as models/templates in llama.cpp's source does. Each gets a tokenizer of single bytes, in
which the tags that the template spells are special tokens. The exit code is 1 if a chat that transformers renders
is refused here, or gets other ids.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TOKENIZE = Path(__file__).resolve().parents[1] / "target/release/examples/tokenize"
TAG = re.compile(r"<[^\s<>{}'\"\\]{2,40}>|\[/?[A-Z_]{3,40}\]")
SYSTEMS = [None, "", "Answer in one line.", " Sé breve. /no_think\n"]
# None spells a tag, which stays text here and becomes a token in transformers.
USERS = ["Why is the sky blue?", "", " 你好 🙂 \"a\" & 'b' < c \\ {{ 1 }}\r\n\n\tend /think ", "word " * 2000]
CHATS = [(system, user) for system in SYSTEMS for user in USERS]

Ids = list[int]


def tokenizer_for(template: str) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(TAG.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def their_ids(tokenizer: PreTrainedTokenizerFast, system: str | None, user: str) -> Ids | None:
    """None if transformers refuses the chat. A template can raise any error."""
    texts = {"system": system, "user": user}
    messages = [{"role": role, "content": text} for role, text in texts.items() if text is not None]
    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    except Exception:  # noqa: BLE001
        return None


def our_ids(tokenizer: PreTrainedTokenizerFast, tokenize: Path) -> list[Ids | str]:
    """For each chat its ids, or why it is refused."""
    lines = "".join(json.dumps(chat) + "\n" for chat in CHATS)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        output = subprocess.check_output([tokenize, folder], input=lines.encode())
    return [json.loads(line) for line in output.splitlines()]


def compare(path: Path, tokenize: Path) -> Counter[str]:
    """Counts how the chats that transformers renders fare here, and prints the first that fails."""
    tokenizer = tokenizer_for(path.read_text(encoding="utf-8"))
    outcomes: Counter[str] = Counter()
    for (system, user), ours in zip(CHATS, our_ids(tokenizer, tokenize), strict=True):
        if (theirs := their_ids(tokenizer, system, user)) is None:
            continue
        outcome = "matched" if ours == theirs else "refused" if isinstance(ours, str) else "different"
        if outcome != "matched" and outcomes.total() == outcomes["matched"]:
            print(f"{path.name}: {outcome} for system {system!r} and user {user[:40]!r}: {str(ours)[:200]}")
        outcomes[outcome] += 1
    return outcomes


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenize", type=Path, default=TOKENIZE, help="the built `tokenize` example")
    arguments = parser.parse_args(argv)
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{arguments.folder} has no .jinja files")
    rendered = [outcomes for path in paths if (outcomes := compare(path, arguments.tokenize))]
    # A template counts as its worst chat.
    kinds = ["different", "refused", "matched"]
    templates = Counter(next(kind for kind in kinds if outcomes[kind]) for outcomes in rendered)
    chats = sum(rendered, Counter[str]())
    for name, count, outcomes in [
        ("templates", len(paths), templates),
        ("chats", len(paths) * len(CHATS), chats),
    ]:
        here = ", ".join(f"{outcomes[kind]} {kind}" for kind in reversed(kinds))
        print(f"{count} {name}, of which transformers renders {outcomes.total()}: {here}")
    return int(templates["matched"] < len(rendered))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
