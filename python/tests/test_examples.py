"""The examples' loops, on a tiny model."""

import runpy
from pathlib import Path

import torch
from flatmul.torch import quantize_model
from models import build
from torch.utils._python_dispatch import TorchDispatchMode

EXAMPLES = Path(__file__).parents[1] / "examples"


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.name().partition(".")[0])
        return operation(*args, **(kwargs or {}))


def test_continuous_batching_takes_no_arithmetic_of_torchs_and_gives_each_request_its_own_bits(device):
    model = quantize_model(build("llama").to(device))
    engine = runpy.run_path(f"{EXAMPLES}/batching.py")["Engine"](model)
    prompts = [torch.randint(50, [length]).tolist() for length in (3, 45, 1, 17, 30, 8)]
    with Seen() as seen:
        together = {tuple(own.tokens[:-5]): own for own in engine.generate(prompts, 5)}
    moves = {
        f"aten::{name}" for name in ("lift_fresh", "slice", "view", "index", "_to_copy", "detach", "alias")
    }
    assert "flatmul::attention" in seen.names and {own for own in seen.names if "flatmul" not in own} <= moves
    for prompt in prompts:
        (alone,), batched = engine.generate([prompt], 5), together[tuple(prompt)]
        assert (alone.tokens, alone.logs) == (batched.tokens, batched.logs)
        logits = model(torch.tensor([alone.tokens[:-1]], device=device)).logits[0, -5:]
        torch.testing.assert_close(torch.tensor(alone.logs), logits.log_softmax(1).amax(1).cpu())


def test_policy_gradient_raises_the_reward(device):
    """The example itself compares the sampler with the trainer."""
    train, tokens = (
        runpy.run_path(f"{EXAMPLES}/policy_gradient.py")["train"],
        torch.randint(3, 50, (2, 6), device=device),
    )
    real = torch.ones_like(tokens)
    real[0, :3] = 0
    model = quantize_model(build("llama").to(device))
    rewards = list(
        train(
            model,
            {"input_ids": tokens, "attention_mask": real},
            lambda own: (own < 25).float().mean(1),
            12,
            2e-2,
        )
    )
    assert min(rewards[-3:]) > max(rewards[:3])
