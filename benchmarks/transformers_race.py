#!/usr/bin/env python3
"""Race a transformers model in 4 bits against itself in bf16: `generate`, eager and compiled, and a LoRA training step.

    pip install . torch transformers peft
    python benchmarks/transformers_race.py eager compiled training calls policy

The model has the shape of Llama-3.2-1B, and random weights. Figures are medians over alternating rounds. `policy` times
nothing: it runs python/examples/policy_gradient.py's loop, which compares the sampler's bits with the trainer's.
"""

import argparse
import copy
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from flatmul.torch import quantize_model

PROMPT, ANSWER, TRAINED = 64, 64, 2048


def models(layers: int, device: str) -> list[Any]:
    """In bf16, and in 4 bits."""
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = transformers.AutoConfig.for_model(
        "llama", num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return [model, quantize_model(copy.deepcopy(model), bits=4)]


def race(rivals: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The seconds of each. A call must wait for its result."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    warm_up = 2
    times = [list(map(seconds, rivals)) for _ in range(warm_up + rounds)]
    return list(map(statistics.median, zip(*times[warm_up:], strict=True)))


def generation(both: list[Any], rounds: int, compiled: bool) -> None:
    """With a static cache, `generate` compiles the model's step by itself, into a CUDA graph."""
    prompt = torch.randint(1000, (1, PROMPT), device=both[0].device)
    options: Any = {"max_new_tokens": ANSWER, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options |= {"cache_implementation": "static"} if compiled else {}

    def answer(model: Any) -> None:
        if (
            len(model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist())
            != PROMPT + ANSWER
        ):
            raise ArithmeticError("an answer was cut short")

    theirs, ours = race([partial(answer, own) for own in both], rounds)
    name = "compiled" if compiled else "eager"
    print(
        f"{name}: bf16 {ANSWER / theirs:.0f} tokens/s, flatmul {ANSWER / ours:.0f} ({theirs / ours:.2f}x as fast)"
    )


def training(both: list[Any], rounds: int) -> None:
    tokens, steps = torch.randint(1000, (1, TRAINED), device=both[0].device), []

    def step(model: Any, optimizer: torch.optim.Optimizer) -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():
            raise ArithmeticError("the loss is not finite")

    for own in both:
        model = peft.get_peft_model(own, peft.LoraConfig(r=16, target_modules="all-linear")).train()
        steps.append(
            partial(
                step, model, torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], 1e-4)
            )
        )
    theirs, ours = race(steps, rounds)
    print(f"training: bf16 {theirs * 1e3:.1f} ms, flatmul {ours * 1e3:.1f} ({ours / theirs:.2f}x as long)")


def calls(both: list[Any], rounds: int) -> None:
    """One row through the smallest layer, so that all the time is the call's."""
    theirs, ours = (own.model.layers[0].self_attn.k_proj for own in both)
    x, count = theirs.weight.new_ones(1, 1, theirs.in_features), 1000
    operands = ours.prepared.memory, None, ours.shape, x.dtype, None

    @torch.no_grad()
    def repeat(call: Callable[..., torch.Tensor], *others: Any) -> None:
        for _ in range(count):
            y = call(x, *others)
        y.tolist()

    times = race(
        [
            partial(repeat, theirs),
            partial(repeat, ours),
            partial(repeat, torch.ops.flatmul.linear, *operands),
        ],
        rounds,
    )
    print(
        "calls: nn.Linear {:.1f} us, QuantizedLinear {:.1f}, its operation through the dispatcher {:.1f}".format(
            *(own / count * 1e6 for own in times)
        )
    )


def policy(both: list[Any], rounds: int) -> None:
    train = runpy.run_path(str(Path(__file__).parents[1] / "python/examples/policy_gradient.py"))["train"]
    tokens = torch.randint(1000, (2, PROMPT), device=both[1].device)
    real = torch.ones_like(tokens)
    real[0, :21] = 0
    rewards = train(
        both[1], {"input_ids": tokens, "attention_mask": real}, lambda own: (own % 2).float().mean(1), rounds
    )
    print(f"policy: the sampler had the trainer's bits in {len(list(rewards))} steps")


RACES: dict[str, Callable[[list[Any], int], None]] = {
    "eager": partial(generation, compiled=False),
    "compiled": partial(generation, compiled=True),
    "training": training,
    "calls": calls,
    "policy": policy,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("races", nargs="+", choices=RACES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.races:
        RACES[name](models(arguments.layers, arguments.device), arguments.rounds)
