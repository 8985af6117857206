#!/usr/bin/env python3
"""Train a LoRA adapter on a 4-bit model by policy gradient, with a sampler that matches its trainer bit for bit.

    pip install . torch transformers peft
    python python/examples/policy_gradient.py [--device cuda] [--steps 8]

The reward is the share of an answer's tokens that hold a digit. The log-probabilities of `generate`, in a padded batch
with a cache, are checked at each step against those of the training pass, so no importance ratio is needed.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import peft
import torch
from flatmul.torch import FlatmulConfig, log_probabilities
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The recipe needs", "The town was founded long ago, and by"]
# Answers to each prompt, whose mean reward is the baseline.
GROUP = 12
ANSWER = 8


def train(
    model: Any,
    prompts: Mapping[str, Tensor],
    reward: Callable[[Tensor], Tensor],
    steps: int,
    rate: float = 5e-4,
) -> Iterator[float]:
    """Yields each step's mean reward. `prompts` are padded on the left, and `reward` takes the answers' tokens."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([own for own in model.parameters() if own.requires_grad], lr=rate)
    prompts = {name: own.repeat_interleave(GROUP, 0) for name, own in prompts.items()}
    # Answers come from the model's own distribution, and all have one length.
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": ANSWER,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    for _ in range(steps):
        sample = model.eval().generate(
            **prompts, **sampling, output_logits=True, return_dict_in_generate=True
        )
        tokens, answers = sample.sequences, sample.sequences[:, -ANSWER:]
        sampled = log_probabilities(torch.stack(sample.logits, 1), answers)

        real = torch.cat([prompts["attention_mask"], torch.ones_like(answers)], 1)[:, :-1]
        inputs = {
            "attention_mask": real,
            "position_ids": (real.cumsum(1) - 1).clamp(min=0),
            "use_cache": False,
        }
        logits = model.train()(tokens[:, :-1], **inputs, logits_to_keep=ANSWER).logits
        trained = log_probabilities(logits.float(), answers)
        if not torch.equal(trained, sampled):
            raise ArithmeticError(
                f"the trainer misses the sampler by up to {(trained - sampled).abs().max()}"
            )

        rewards = reward(answers).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        (-advantages.view(-1, 1) * trained).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield rewards.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    torch.manual_seed(0)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    config = FlatmulConfig(bits=4)
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODEL, quantization_config=config, dtype=dtype, device_map=options.device
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(options.device)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    has_digit = torch.tensor(
        [any(own in "0123456789" for own in piece) for piece in pieces], device=options.device
    )
    for step, reward in enumerate(
        train(model, prompts, lambda answers: has_digit[answers].float().mean(1), options.steps)
    ):
        print(
            f"step {step}: reward {reward:.3f}, and the sampler's log-probabilities are the trainer's",
            flush=True,
        )


if __name__ == "__main__":
    main()
