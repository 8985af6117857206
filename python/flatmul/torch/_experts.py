"""A layer of experts and its router, in the place of those of transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ._library import autocast
from ._products import experts, linear
from ._rowwise import top_k
from ._weights import QuantizedWeights

STACKS = ("gate_up_proj", "down_proj")


@dataclass(frozen=True)
class Arrangement:
    """How a float model keeps its experts, and what its gate computes."""

    # Whether a matrix is `[K, N]`.
    transposed: bool
    # Whether the rows of gate and up alternate.
    interleaved: bool
    gate: tuple[str, float, float]

    def ours(self, name: str, floats: Tensor) -> Tensor:
        """The float model's parameter `name`, as `[E, N, K]` or `[E, N]`, with the gate's rows first."""
        floats = floats.mT if self.transposed and floats.ndim == 3 else floats
        if self.interleaved and name.startswith(STACKS[0]):
            return torch.cat([floats[:, ::2], floats[:, 1::2]], 1)
        return floats


class QuantizedExperts(nn.Module):
    def __init__(self, gate_up: QuantizedWeights, down: QuantizedWeights, arrangement: Arrangement) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.arrangement = gate_up, down, arrangement
        self.num_experts = gate_up.shape[0]

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        activation, alpha, limit = self.arrangement.gate
        stacks = self.gate_up_proj, self.down_proj
        return experts(
            autocast(x), *stacks, ids, weights, activation=activation, alpha=alpha, limit=limit
        ).to(x.dtype)

    def renamed(self, tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """`tensors`, with the float model's parameters as this layer has them."""
        names = {
            f"{stack}{end}": f"{stack}.{part}"
            for stack in STACKS
            for end, part in (("", "weight"), ("_bias", "bias"))
        }
        renamed = dict(tensors)
        for theirs, ours in names.items():
            if prefix + theirs in renamed:
                renamed[prefix + ours] = self.arrangement.ours(theirs, renamed.pop(prefix + theirs))
        return renamed

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        # torch hands this very dictionary on to the stacks.
        renamed = self.renamed(state_dict, prefix)
        state_dict.clear()
        state_dict.update(renamed)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class QuantizedRouter(QuantizedWeights):
    """Gives the logits, and the weights and ids of each token's `top_k` experts."""

    top_k: int
    renormalize: bool

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = linear(autocast(x).reshape(-1, self.shape[-1]), self)
        ids, weights = top_k(logits, self.top_k, self.renormalize)
        return logits, weights, ids.long()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_router, (type(self).__bases__[-1],), self.__getstate__()


@cache
def router_class(original: type) -> type[QuantizedRouter]:
    """transformers finds the routers whose logits it outputs by their class, so ours derives from that."""
    return type(QuantizedRouter.__name__, (QuantizedRouter, original), {"__module__": __name__})


def _blank_router(original: type) -> QuantizedRouter:
    return object.__new__(router_class(original))
