"""A decoder on our kernels. On a Hopper GPU, a dense block is five launches."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _fused, _layers
from .._attention import Call, attend
from .._scores import top_k
from ..torch import _memory
from ._adapters import Adapters
from ._delta import DeltaNet
from ._family import Experts, Family
from ._matrix import Matrix
from ._shards import Ranks
from ._step import Cache, State, Step
from ._store import Store

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def _norm(family: Family, store: Store, path: str) -> Tensor:
    return store.norm({path: 1}, family.hidden, family.norms_add_one)[0]


def _whole(path: str, height: int) -> dict[str, tuple[int, range]]:
    return {path: (height, range(height))}


class SelfAttention:
    def __init__(self, family: Family, store: Store, ranks: Ranks, layer: int, table: Tensor) -> None:
        block, size = f"model.layers.{layer}", family.head_size
        path, totals = f"{block}.self_attn", (family.heads, family.kv_heads, family.kv_heads)
        heads = [ranks.heads(total) for total in totals]
        rows = [range(own.start * size, own.stop * size) for own in heads]
        parts = {
            f"{path}.{name}_proj": (total * size, own)
            for name, total, own in zip("qkv", totals, rows, strict=True)
        }
        self.is_gated = family.is_qwen3_5
        if self.is_gated:
            parts[f"{path}.q_proj"] = 2 * family.heads * size, range(2 * rows[0].start, 2 * rows[0].stop)
        self.layer, self.table, self.heads = layer, table, [len(own) for own in heads]
        self.scale, self.window = family.scale, family.window(layer)
        self.norm = _norm(family, store, f"{block}.input_layernorm")
        self.qkv = store.matrix(parts, family.hidden, bias=family.qkv_bias)
        self.output = store.matrix(
            _whole(f"{path}.o_proj", family.hidden), family.heads * size, rows[0], bias=family.output_bias
        )
        self.matrices = [self.qkv, self.output]
        counts = {f"{path}.q_norm": self.heads[0], f"{path}.k_norm": self.heads[1]}
        self.head_weights = store.norm(counts, size, family.norms_add_one) if family.norms_heads else None
        self.sinks = store.vector(f"{path}.sinks", family.heads, heads[0]) if family.is_gpt_oss else None
        self.last_norm = (
            _norm(family, store, f"{block}.post_attention_layernorm") if family.is_gemma else None
        )

    def _attend(self, q: Tensor, cache: Cache) -> Tensor:
        starts, max_queries, counts, table, _ = cache.sequences
        # With one query in each sequence, no block has to search the starts for its own.
        is_packed = max_queries != 1 or len(q) != len(counts)
        call = Call(
            q if is_packed else q[:, :, None],
            cache.keys,
            cache.values,
            self.scale,
            causal=True,
            sinks=self.sinks,
            key_counts=counts,
            query_starts=starts if is_packed else None,
            max_queries=max_queries if is_packed else None,
            page_table=table,
            window_size=self.window or -1,
        )
        return attend(call)

    def __call__(self, x: Tensor, step: Step) -> None:
        cache = step.cache(self.layer)
        written = cache and {
            "key_cache": cache.keys,
            "value_cache": cache.values,
            "slots": cache.sequences.slots,
        }
        options = {
            "norm_weight": self.norm,
            "head_weights": self.head_weights,
            "table": self.table,
            **(written or {}),
        }
        if self.is_gated:
            q, gates = step.gated_qkv(self.qkv, x, self.heads, **options)
        else:
            q, gates = step.qkv(self.qkv, x, self.heads, **options), None
        mixed = q.clone() if cache is None else self._attend(q, cache)
        if gates is not None:
            mixed = mixed.view(gates.shape) * _layers.activate(gates, "sigmoid")
        step.add_product(x, self.output, mixed.flatten(1), self.last_norm)


def _gated_matrices(
    store: Store, ranks: Ranks, path: str, hidden: int, width: int, bias: bool, experts: int | None
) -> list[Matrix]:
    share = ranks.share(width)
    parts = {f"{path}.{name}_proj": (width, share) for name in ("gate", "up")}
    return [
        store.matrix(parts, hidden, bias=bias, experts=experts),
        store.matrix(_whole(f"{path}.down_proj", hidden), width, share, bias=bias, experts=experts),
    ]


class Mlp:
    def __init__(self, family: Family, store: Store, ranks: Ranks, layer: int) -> None:
        block, is_gemma, width = f"model.layers.{layer}", family.is_gemma, family.config.intermediate_size
        self.activation = family.activation
        self.norm = _norm(
            family, store, f"{block}.{'pre_feedforward' if is_gemma else 'post_attention'}_layernorm"
        )
        self.matrices = _gated_matrices(
            store, ranks, f"{block}.mlp", family.hidden, width, family.mlp_bias, None
        )
        self.last_norm = _norm(family, store, f"{block}.post_feedforward_layernorm") if is_gemma else None

    def __call__(self, x: Tensor, step: Step) -> None:
        gate_up, down = self.matrices
        step.add_product(x, down, step.gated(gate_up, x, self.norm, self.activation), self.last_norm)


class Mixture:
    """Each rank holds a share of every expert's width."""

    def __init__(self, family: Family, store: Store, ranks: Ranks, layer: int, experts: Experts) -> None:
        block, bias, hidden = f"model.layers.{layer}", family.is_gpt_oss, family.hidden
        self.experts, self.norm = experts, _norm(family, store, f"{block}.post_attention_layernorm")
        router = f"{block}.mlp.{'router' if family.is_gpt_oss else 'gate'}"
        self.router = store.matrix(_whole(router, experts.count), hidden, bias=bias, is_head=True)
        self.stacks = _gated_matrices(
            store, ranks, block + ".mlp.experts.{}", hidden, experts.width, bias, experts.count
        )
        # Those of the shared expert, and the one that says how much of it a token takes.
        self.matrices: list[Matrix] = []
        if experts.shared_width:
            path = f"{block}.mlp.shared_expert"
            self.matrices = _gated_matrices(store, ranks, path, hidden, experts.shared_width, False, None)
            self.matrices.append(store.matrix(_whole(f"{path}_gate", 1), hidden))

    def __call__(self, x: Tensor, step: Step) -> None:
        rows, experts = _layers.norm(x, self.norm, step.eps), self.experts
        ids, weights = top_k(self.router.multiply(rows), experts.chosen, experts.renormalizes)
        products = [own.multiply_chosen for own in self.stacks]
        y = _fused.mix(_layers, products, rows, ids, weights, experts.gate)
        if self.matrices:
            gate_up, down, strength = self.matrices
            shared = step.product(down, step.gated(gate_up, x, self.norm, experts.gate[0]))
            y += _layers.activate(step.product(strength, rows), "sigmoid") * shared
        step.add(x, y)


class Decoder(nn.Module):
    """Its only buffers are the tables of rope, which vLLM then keeps through a deep sleep."""

    adapters: Adapters | None = None

    def __init__(self, family: Family, store: Store, ranks: Ranks, length: int) -> None:
        """Sequences have up to `length` tokens."""
        super().__init__()
        config, like, layers = family.config, store.like, range(family.config.num_hidden_layers)
        self.family, self.ranks, self.fuses = family, ranks, store.options.fuses
        tables = {
            kind: family.rope_table(kind, length, like.device) for kind in set(map(family.rope_kind, layers))
        }
        for kind, table in tables.items():
            self.register_buffer("_".join(("rope", *kind)), table, persistent=False)
        self.embedding = store.matrix(_whole(EMBEDDING, config.vocab_size), family.hidden, is_head=True)
        self.scale = like.new_tensor(family.hidden**0.5).item() if family.is_gemma else None
        self.mixers = [
            DeltaNet(family, store, ranks, own, delta)
            if (delta := family.recurrence(own))
            else SelfAttention(family, store, ranks, own, tables[family.rope_kind(own)])
            for own in layers
        ]
        self.mlps = [
            Mixture(family, store, ranks, own, experts)
            if (experts := family.experts(own))
            else Mlp(family, store, ranks, own)
            for own in layers
        ]
        self.norm = _norm(family, store, "model.norm")
        rows = ranks.share(config.vocab_size)
        self.head = store.matrix({HEAD: (config.vocab_size, rows)}, family.hidden, is_head=True)
        # Those that take adapters, in the order of a step.
        self.dense: list[Matrix] = []
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            self.dense += mixer.matrices + mlp.matrices
        for own, following in itertools.pairwise(self.dense):
            own.next = following

    def embed(self, ids: Tensor) -> Tensor:
        rows = _memory.opened(self.embedding.prepared[0].memory).lookup(ids, self.embedding.like.dtype)
        return rows if self.scale is None else rows.mul_(self.scale)

    def forward(
        self, x: Tensor, positions: Tensor, cache: Callable[[int], Cache | State | None], defers: bool = False
    ) -> Tensor:
        """The normed states `[T, hidden]` that follow from the embeddings x, which it overwrites.

        No cache needs the last block's MLP, and of a prompt's tokens usually only one needs logits. So if it `defers`, it may
        leave that MLP to `logits`. Such states are `[T, 1, hidden]`, so that nothing takes them for finished ones.
        """
        adapters = self.adapters if self.adapters and self.adapters.are_needed else None
        step = Step(positions.int(), cache, self.ranks, self.family.eps, self.fuses, adapters)
        for mixer, mlp in zip(self.mixers, self.mlps[:-1], strict=False):
            mixer(x, step)
            mlp(x, step)
        self.mixers[-1](x, step)
        # An adapter is found by a token's place in the whole step.
        return x[:, None] if defers and adapters is None else self._finish(x, step)

    def _finish(self, x: Tensor, step: Step) -> Tensor:
        self.mlps[-1](x, step)
        return _layers.norm(x, self.norm, step.eps)

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        """Those of any rows of what `forward` gave."""
        if states.ndim == 3:
            step = Step(torch.empty(0), lambda _: None, self.ranks, self.family.eps, self.fuses, None)
            states = self._finish(states[:, 0].clone(), step)
        own, ranks = self.head.multiply(states), self.ranks
        if ranks.count == 1:
            return own
        widths = [
            stop - start for start, stop in itertools.pairwise(ranks.borders(self.family.config.vocab_size))
        ]
        every = ranks.gather(nn.functional.pad(own, (0, max(widths) - own.shape[1]))).unflatten(
            0, (ranks.count, -1)
        )
        return torch.cat([part[:, :width] for part, width in zip(every, widths, strict=True)], 1)
