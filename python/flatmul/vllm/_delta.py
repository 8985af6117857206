"""The mixer that keeps a sequence in a state of fixed size: a short convolution, and then the gated delta rule."""

import torch
from torch import Tensor

from .. import _layers
from .._recurrent import delta_rule, short_convolution
from ._family import Delta, Family
from ._shards import Ranks
from ._step import State, Step
from ._store import Store


def _features(heads: range, size: int, first: int = 0) -> range:
    return range(first + heads.start * size, first + heads.stop * size)


class DeltaNet:
    """Each rank holds some key heads, with the value heads that those serve."""

    def __init__(self, family: Family, store: Store, ranks: Ranks, layer: int, delta: Delta) -> None:
        block, hidden = f"model.layers.{layer}", family.hidden
        path, self.layer, self.own = f"{block}.linear_attn", layer, delta.share(ranks.count)
        key_heads, heads = ranks.heads(delta.key_heads), ranks.heads(delta.value_heads)
        values = _features(heads, delta.value_size)
        channels = (
            _features(key_heads, delta.key_size),
            _features(key_heads, delta.key_size, delta.keys),
            _features(heads, delta.value_size, 2 * delta.keys),
        )
        self.norm = store.norm({f"{block}.input_layernorm": 1}, hidden, family.norms_add_one)[0]
        self.input = store.matrix(
            {
                f"{path}.in_proj_qkv": (delta.channels, channels),
                f"{path}.in_proj_z": (delta.values, values),
                f"{path}.in_proj_a": (delta.value_heads, heads),
                f"{path}.in_proj_b": (delta.value_heads, heads),
            },
            hidden,
        )
        self.output = store.matrix({f"{path}.out_proj": (hidden, range(hidden))}, delta.values, values)
        self.matrices = [self.input, self.output]
        self.taps = store.like.new_zeros(delta.taps, self.own.channels, dtype=torch.float32)
        store.fill(self.taps.T[:, None], f"{path}.conv1d.weight", (delta.channels, 1, delta.taps), channels)
        self.decay = store.like.new_zeros(2, len(heads), dtype=torch.float32)
        for target, name in zip(self.decay, ("A_log", "dt_bias"), strict=True):
            store.fill(target, f"{path}.{name}", (delta.value_heads,), heads)
        self.head_norm = store.norm({f"{path}.norm": 1}, delta.value_size, False)[0]

    def _remember(self, raw: Tensor, a: Tensor, b: Tensor, pools: State) -> Tensor:
        own, (starts, slots, positions) = self.own, pools.sequences
        mixed = short_convolution(
            raw, self.taps, starts, silu=True, history=pools.history, slots=slots, positions=positions
        )
        q, k, v = mixed.split([own.keys, own.keys, own.values], 1)
        q, k = (part.unflatten(1, (own.key_heads, -1)) for part in (q, k))
        v = v.unflatten(1, (own.value_heads, -1))
        return delta_rule(
            q, k, v, a, b, self.decay, starts, state=pools.state, slots=slots, positions=positions
        )

    def __call__(self, x: Tensor, step: Step) -> None:
        raw, gate, a, b = step.normed_product(self.input, x, self.norm).split(self.input.heights, 1)
        gate, pools = gate.unflatten(1, (self.own.value_heads, -1)), step.cache(self.layer)
        y = gate.clone() if pools is None else self._remember(raw, a, b, pools)
        y = _layers.gate(gate, _layers.norm(y, self.head_norm, step.eps))
        step.add_product(x, self.output, y.flatten(1), None)
