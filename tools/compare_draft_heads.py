#!/usr/bin/env python3
"""Find the guesses that their makers' code gives for small random draft heads, which `cargo test` holds flatmul's against.

    pip install torch transformers dflash
    cargo build --release --examples
    python3 tools/compare_draft_heads.py

The heads are the lines of draft_heads.jsonl. DFlash and DFlash 2 run in the package dflash. transformers has no MTP
head, so that is put together from its blocks, in the order that vLLM's qwen3_5_mtp.py has. The exit code is 1 if the
guesses are not those in the file.
"""

import argparse
import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from random_models import ROOT, SEED, TESTS, TOKENS, Tensors, draw, state_dict, transformers_model
from transformers import AutoConfig

CASES = TESTS / "draft_heads.jsonl"
LENGTHS = (2, 7, 20, 21, 47)
MTP_GUESSES = 3


def block_guesses(target: Any, head: Any, text: list[int]) -> list[int]:
    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([[text[-1]] + [head.mask_token_id] * (head.block_size - 1)])
    scale = head.config.dflash_config.get("input_embedding_scale", 1.0)
    hidden = head(
        position_ids=torch.arange(len(text) - 1 + head.block_size)[None],
        noise_embedding=target.get_input_embeddings()(block) * scale,
        target_hidden=extract_context_feature(states, head.target_layer_ids),
    )[:, 1:]
    if isinstance(head, DFlash2DraftModel):
        return list(head.propose(hidden, block[:, 0], target.lm_head, 0.0)[0][0].tolist())
    return list(head.compute_logits(hidden, target.lm_head)[0].argmax(-1).tolist())


def mtp_guesses(target: Any, tensors: Tensors, text: list[int]) -> list[int]:
    config = copy.deepcopy(target.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    head = type(target.model)(config).eval()
    own = {name.removeprefix("mtp."): tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    join, norms = own.pop("fc.weight"), [copy.deepcopy(head.norm), copy.deepcopy(head.norm)]
    for norm, name in zip(norms, ("embedding", "hidden"), strict=True):
        norm.load_state_dict({"weight": own.pop(f"pre_fc_norm_{name}.weight")})
    head.load_state_dict(own | {"embed_tokens.weight": target.model.embed_tokens.weight})

    states, following = target.model(torch.tensor([text[:-1]])).last_hidden_state, text[1:]
    for _ in range(MTP_GUESSES):
        pairs = torch.cat([norms[0](head.embed_tokens(torch.tensor([following]))), norms[1](states)], -1)
        state = head(inputs_embeds=pairs @ join.T, use_cache=False).last_hidden_state[:, -1:]
        states, following = torch.cat([states, state], 1), [*following, int(target.lm_head(state).argmax())]
    return following[-MTP_GUESSES:]


@torch.no_grad()
def guesses(examples: Path, case: dict[str, Any], scratch: Path) -> dict[str, list[int]]:
    config = draw(examples, scratch / "target", case["target"])
    target = transformers_model(scratch / "target", config)
    if case["head"] is None:
        tensors = state_dict(scratch / "target", config["model_type"])
        return {str(length): mtp_guesses(target, tensors, TOKENS[:length]) for length in LENGTHS}
    config = draw(examples, scratch / "head", case["head"], seed=SEED + 1)
    kind = DFlash2DraftModel if "selector_rank" in config["dflash_config"] else DFlashDraftModel
    head = kind(AutoConfig.for_model(**config)).eval()
    head.load_state_dict(state_dict(scratch / "head", "qwen3"))
    return {str(length): block_guesses(target, head, TOKENS[:length]) for length in LENGTHS}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--examples", type=Path, default=ROOT / "target/release/examples")
    parser.add_argument("--write", action="store_true", help="put the guesses in the file")
    arguments = parser.parse_args(argv)

    cases, passed = [json.loads(line) for line in CASES.read_text().splitlines()], True
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            theirs = guesses(arguments.examples, case, Path(scratch))
        print(f"{case['name']:36} {'as in the file' if theirs == case['guesses'] else 'not as in the file'}")
        passed &= theirs == case["guesses"]
        case["guesses"] = theirs
    if arguments.write:
        CASES.write_text("".join(json.dumps(case) + "\n" for case in cases))
    return 0 if passed or arguments.write else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
