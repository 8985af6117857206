"""The modules of transformers' Qwen3.5 that do arithmetic of their own, between their layers.

The bits of torch's sigmoid depend on where an element lies in its tensor, so attention's gate and the shared expert's are
ours. This module is imported only for a model that has them.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_5 import modeling_qwen3_5 as dense
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as sparse

from ._delta_net import GatedDeltaNet, GatedNorm, ShortConvolution
from ._recognize import is_plain
from ._rowwise import activate


def _attend(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    cache: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    x, size = hidden_states, layer.head_dim
    # Each head has its query, and then its gate.
    q, gate = layer.q_proj(x).unflatten(2, (-1, 2, size)).unbind(3)
    k, v = (own(x).unflatten(2, (-1, size)) for own in (layer.k_proj, layer.v_proj))
    q, k, v = (own.transpose(1, 2) for own in (layer.q_norm(q), layer.k_norm(k), v))
    q, k = dense.apply_rotary_pos_emb(q, k, *position_embeddings)
    if cache is not None:
        k, v = cache.update(k, v, layer.layer_idx, kwargs=options)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(
        layer.config._attn_implementation, dense.eager_attention_forward
    )
    dropout = layer.attention_dropout if layer.training else 0.0
    y, weights = attend(layer, q, k, v, attention_mask, dropout=dropout, scaling=layer.scaling, **options)
    return layer.o_proj((y * activate(gate, "sigmoid")).flatten(2)), weights


# transformers finds the layers whose attention weights it outputs by their class, so ours derive from that.
class GatedAttention(dense.Qwen3_5Attention):
    forward = _attend  # type: ignore[assignment]


class MoeGatedAttention(sparse.Qwen3_5MoeAttention):
    forward = _attend  # type: ignore[assignment]


class SharedExpertBlock(sparse.Qwen3_5MoeSparseMoeBlock):
    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        _, weights, ids = self.gate(x)
        shared = activate(self.shared_expert_gate(x), "sigmoid") * self.shared_expert(x)
        return (self.experts(x, ids, weights) + shared).view(hidden_states.shape)


def _becoming(kind: type[nn.Module]) -> Callable[[nn.Module], nn.Module]:
    def make(old: nn.Module) -> nn.Module:
        # What is there by now is the old class's own, which dropping the hub's kernels leaves behind.
        vars(old).pop("forward", None)
        old.__class__ = kind
        return old

    return make


def _as_delta_net(old: Any) -> nn.Module:
    _becoming(ShortConvolution)(old.conv1d)
    _becoming(GatedNorm)(old.norm)
    return _becoming(GatedDeltaNet)(old)


def _fits_the_kernels(layer: Any) -> bool:
    norms = dense.Qwen3_5RMSNormGated, sparse.Qwen3_5MoeRMSNormGated
    return (
        type(layer.conv1d) is nn.Conv1d
        and type(layer.norm) in norms
        and all(is_plain(own, ("weight",)) for own in (layer.conv1d, layer.norm))
        and layer.activation in ("silu", "swish")
        and layer.conv_kernel_size <= 8
        and all(size % 32 == 0 and size <= 256 for size in (layer.head_k_dim, layer.head_v_dim))
    )


def replacement(module: nn.Module) -> Callable[[nn.Module], nn.Module] | None:
    """What makes ours of `module`."""
    kind, forward = type(module), vars(module).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not kind.forward:
        return None
    if kind is sparse.Qwen3_5MoeSparseMoeBlock:
        return _becoming(SharedExpertBlock)
    # Earlier releases pass their caches under other names, and with other methods.
    if "cache" not in inspect.signature(kind.forward).parameters or not hasattr(
        Cache, "get_recurrent_states_to_keep"
    ):
        return None
    if kind in (dense.Qwen3_5GatedDeltaNet, sparse.Qwen3_5MoeGatedDeltaNet):
        return _as_delta_net if _fits_the_kernels(module) else None
    attentions: dict[type, type[nn.Module]] = {
        dense.Qwen3_5Attention: GatedAttention,
        sparse.Qwen3_5MoeAttention: MoeGatedAttention,
    }
    return _becoming(attentions[kind]) if kind in attentions else None
