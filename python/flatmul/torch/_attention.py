"""Our attention as an attention function of transformers."""

import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from . import _ops

NAME = "flatmul"

# The options that `attend` applies.
_APPLIED = {"position_bias", "position_ids", "s_aux", "softcap", "cu_seq_lens_q", "output_attentions"}
# What these say is in the mask too, or they are meant for other kernels.
_REDUNDANT = {"sliding_window", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "deterministic"}
# A model hands the arguments that it has no use for down to every layer.
_OF_THE_MODEL = {
    "cache",
    "cache_position",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "input_ids",
    "interpolate_pos_encoding",
    "labels",
    "logits_to_keep",
    "mm_token_type_ids",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "past_key_values",
    "return_dict",
    "shift_labels",
    "token_type_ids",
    "use_cache",
}
KNOWN_OPTIONS = frozenset(_APPLIED | _REDUNDANT | _OF_THE_MODEL)

_WAY_OUT = "model.set_attn_implementation('eager') gives the model its own attention back"


def _check(options: dict[str, Any], dropout: float, mask: Tensor | None) -> None:
    if dropout:
        raise ValueError("flatmul's attention has no dropout; call model.eval()")
    for name, value in options.items():
        if name not in KNOWN_OPTIONS and value is not None and value is not False:
            raise ValueError(
                f"flatmul's attention does not know the option {name}; leave it out, or {_WAY_OUT}"
            )
    borders = options.get("cu_seq_lens_q")
    if mask is None and borders is not None and len(borders) > 2:
        raise ValueError(
            "flatmul's attention needs a mask to keep packed sequences apart, and got only cu_seq_lens_q; "
            "pass position_ids and use_cache=False too"
        )
    if options.get("output_attentions"):
        warnings.warn(f"flatmul's attention has no weights to output; {_WAY_OUT}", stacklevel=2)


def _first_positions(mask: Tensor, positions: Tensor) -> Tensor:
    """The position of each sequence's key 0, which makes its bits independent of padding and of dropped keys.

    The first query that sees a key stands at the last that it sees. Whatever the positions, no key that is seen is
    taken for padding.
    """
    seen = mask.any(1)
    query = seen.any(2).int().argmax(1, keepdim=True)
    row = seen.gather(1, query[:, :, None].expand(-1, -1, seen.shape[2]))[:, 0]
    own_key = seen.shape[2] - 1 - row.flip(1).int().argmax(1)
    first = positions.expand(len(mask), -1).gather(1, query)[:, 0] - own_key
    return torch.maximum(first, -seen.any(1).int().argmax(1))


def _with_bias(bias: Tensor, mask: Tensor | str | None, queries: int, keys: int) -> Tensor:
    """One additive mask for both."""
    bias = bias[..., :keys]
    if mask is None:
        return bias
    if isinstance(mask, str):
        return torch.where(bias.new_ones(queries, keys, dtype=torch.bool).tril(), bias, -math.inf)
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function of transformers, for the masks that its `sdpa` gets."""
    _check(options, dropout, attention_mask)
    # Learned queries come once for the whole batch.
    query = query.expand(len(key), -1, -1, -1) if len(query) == 1 else query
    (batch, _, queries, size), positions = query.shape, options.get("position_ids")
    mask: Tensor | str | None = attention_mask
    first = None
    if attention_mask is None:
        if queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            # Keys past the queries are the empty slots of a static cache.
            mask, key, value = "causal", key[:, :, :queries], value[:, :, :queries]
    elif attention_mask.dtype == torch.bool and positions is not None and positions.ndim == 2:
        first = _first_positions(attention_mask.expand(batch, -1, queries, -1), positions)
    if (bias := options.get("position_bias")) is not None:
        mask = _with_bias(bias, mask, queries, key.shape[2]).to(query.dtype)
    out = _ops.attention(
        query,
        key,
        value,
        scale=size**-0.5 if scaling is None else scaling,
        mask=mask,
        sinks=options.get("s_aux"),
        soft_cap=options.get("softcap"),
        first_positions=first,
    )
    return out.transpose(1, 2).contiguous(), None


def register() -> None:
    """Makes `NAME` known to transformers, if this process uses that."""
    if sys.modules.get("transformers.modeling_utils") is not None:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask

        AttentionInterface.register(NAME, attend)
        AttentionMaskInterface.register(NAME, sdpa_mask)
