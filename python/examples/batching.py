#!/usr/bin/env python3
"""Continuous batching of a Llama with a paged cache, where all arithmetic is flatmul's and torch only holds arrays.

python python/examples/batching.py "The capital of France is" "One, two, three,"
"""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import flatmul.torch as ft
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PAGE, PAGES_EACH, MAX_SEQUENCES, MAX_TOKENS = 16, 16, 4, 32


class Engine:
    def __init__(self, model: Any) -> None:
        """`model` is a quantized Llama of transformers."""
        config, fuse, self.model, self.blocks = model.config, ft.QuantizedWeights.fuse, model, []
        self.heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        for own in model.model.layers:
            qkv = fuse(own.self_attn.q_proj, own.self_attn.k_proj, own.self_attn.v_proj)
            shape = MAX_SEQUENCES * PAGES_EACH, self.heads[1], PAGE, config.head_dim
            k, v = (torch.empty(shape, dtype=model.dtype, device=model.device) for _ in range(2))
            self.blocks.append((own, qkv, fuse(own.mlp.gate_proj, own.mlp.up_proj), k, v))
        angles = np.outer(np.arange(PAGE * PAGES_EACH), model.model.rotary_emb.inv_freq.tolist())
        self.table = torch.tensor(
            np.hstack([np.cos(angles), np.sin(angles)]).astype("f4"), device=model.device
        )

    @torch.no_grad()
    def step(self, batch: list[tuple[Any, range]]) -> list[tuple[int, float]]:
        """For each request and its new positions: the likeliest next token, and its log-probability."""

        def ints(values: list[Any]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.model.device)

        rows, eps = [(own, at) for own, span in batch for at in span], self.model.config.rms_norm_eps
        starts, counts = [0, *accumulate(len(span) for _, span in batch)], [span.stop for _, span in batch]
        pages = [own.pages + [0] * (PAGES_EACH - len(own.pages)) for own, _ in batch]
        packed: Any = {"query_starts": ints(starts), "key_counts": ints(counts), "page_table": ints(pages)}
        slots = ints([own.pages[at // PAGE] * PAGE + at % PAGE for own, at in rows])
        common: Any = {
            "positions": ints([at for _, at in rows]),
            "table": self.table,
            "slots": slots,
            "eps": eps,
        }
        x = ft.lookup(ints([own.tokens[at] for own, at in rows]), self.model.model.embed_tokens)
        for own, qkv, gate_up, k, v in self.blocks:
            first, second = own.input_layernorm.weight, own.post_attention_layernorm.weight
            q = ft.fused_qkv(
                x, qkv, heads=self.heads, norm_weight=first, key_cache=k, value_cache=v, **common
            )[0]
            mixed = ft.attention(q, k, v, scale=own.self_attn.scaling, mask="causal", **packed)
            ft.fused_linear(mixed.flatten(1), own.self_attn.o_proj, residual=x)
            inner = ft.fused_linear(x, gate_up, norm_weight=second, eps=eps, activation="silu")
            ft.fused_linear(inner, own.mlp.down_proj, residual=x)
        last = x[ints([start - 1 for start in starts[1:]])]
        logits = ft.fused_linear(last, self.model.lm_head, norm_weight=self.model.model.norm.weight, eps=eps)
        return list(zip(*(own.tolist() for own in ft.argmax(logits)), strict=True))

    def generate(self, prompts: list[list[int]], length: int) -> Iterator[Any]:
        """Yields each request as it gets its last token. The next one then takes its place and its pages."""
        if not all(0 < len(prompt) <= PAGE * PAGES_EACH - length for prompt in prompts) or length < 1:
            raise ValueError(f"a prompt and its answer each need a token, and have up to {PAGE * PAGES_EACH}")
        waiting = deque(SimpleNamespace(tokens=[*own], logs=[], pages=[], cached=0) for own in prompts)
        free = list(range(MAX_SEQUENCES * PAGES_EACH))
        while waiting:
            batch: list[tuple[Any, range]] = []
            room = MAX_TOKENS
            while waiting and room and len(batch) < MAX_SEQUENCES:
                own = waiting.popleft()
                span = range(own.cached, min(len(own.tokens), own.cached + room))
                own.pages += [free.pop() for _ in range(-(-span.stop // PAGE) - len(own.pages))]
                own.cached, room = span.stop, room - len(span)
                batch.append((own, span))
            for (own, _), (token, log) in reversed(list(zip(batch, self.step(batch), strict=True))):
                if own.cached == len(own.tokens):
                    own.tokens, own.logs = [*own.tokens, token], [*own.logs, log]
                if len(own.logs) < length:
                    waiting.appendleft(own)
                else:
                    free += own.pages
                    yield own


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text: Any = AutoTokenizer.from_pretrained(name)
    engine = Engine(AutoModelForCausalLM.from_pretrained(name, quantization_config=ft.FlatmulConfig(bits=4)))
    for request in engine.generate([text.encode(prompt) for prompt in sys.argv[1:]], 16):
        print(f"{text.decode(request.tokens)!r}, with log-probability {sum(request.logs):.3f}")
