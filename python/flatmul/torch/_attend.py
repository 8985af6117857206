"""Our attention as an attention function of transformers."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from . import _padding
from ._attention import attention
from ._library import autocast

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
# `generate_batch` passes these to every layer.
_OF_A_PAGED_CACHE = {"block_table", "logits_indices", "logits_processor_args", "read_index", "write_index"}
KNOWN_OPTIONS = frozenset(_APPLIED | _REDUNDANT | _OF_THE_MODEL | _OF_A_PAGED_CACHE)

_WAY_OUT = "model.set_attn_implementation('eager') gives the model its own attention back"


def _check(options: dict[str, Any], dropout: float, mask: Tensor | None) -> None:
    if dropout:
        raise ValueError("flatmul's attention has no dropout; call model.eval()")
    if "write_index" in options and (
        "max_length_k" not in options or isinstance(options["max_length_k"], dict)
    ):
        raise NotImplementedError(
            "flatmul's attention serves generate_batch in transformers 5.27, for layers that update the cache themselves"
        )
    for name, value in options.items():
        if name not in KNOWN_OPTIONS and value is not None and value is not False:
            raise ValueError(
                f"flatmul's attention does not know the option {name}; leave it out, or {_WAY_OUT}"
            )
    borders = options.get("cu_seq_lens_q")
    if mask is None and borders is not None and len(borders) > 2 and "write_index" not in options:
        raise ValueError(
            "flatmul's attention needs a mask to keep packed sequences apart, and got only cu_seq_lens_q; "
            "pass position_ids and use_cache=False too"
        )
    if options.get("output_attentions"):
        warnings.warn(f"flatmul's attention has no weights to output; {_WAY_OUT}", stacklevel=2)


def _attend_packed(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], **scores: Any
) -> Tensor:
    """For `generate_batch`, which lays its sequences end to end, with each one's keys gathered from its cache."""
    query_starts, key_starts = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
    key_counts, window = (
        key_starts.diff(),
        options.get("sliding_window") or getattr(module, "sliding_window", None),
    )
    last_positions = options["position_ids"][0, (query_starts[1:] - 1).clamp(min=0).long()]
    # Each key is a page of its own.
    table = key_starts[:-1, None] + torch.arange(options["max_length_k"], dtype=torch.int32, device=q.device)
    k, v = (own[0].transpose(0, 1)[:, :, None] for own in (k, v))
    return attention(
        q[0].transpose(0, 1),
        k,
        v,
        mask="causal",
        window_size=window or -1,
        query_starts=query_starts,
        max_queries=options["max_length_q"],
        key_counts=key_counts,
        first_positions=(last_positions + 1 - key_counts).clamp(min=0),
        page_table=table,
        **scores,
    )[None]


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
    query, key, value, sinks = autocast(query), autocast(key), autocast(value), options.get("s_aux")
    scores: Any = {
        "scale": query.shape[3] ** -0.5 if scaling is None else scaling,
        "sinks": None if sinks is None else autocast(sinks),
        "soft_cap": options.get("softcap"),
    }
    if "write_index" in options:
        return _attend_packed(module, query, key, value, options, **scores), None
    if query.shape[0] == 1 and key.shape[0] > 1:
        # Learned queries come once for the whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    (batch, _, queries, _), bias = query.shape, options.get("position_bias")
    mask: Tensor | str | None = attention_mask
    first = None
    if attention_mask is None:
        if queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            # Keys past the queries are the empty slots of a static cache.
            mask, key, value = "causal", key[:, :, :queries], value[:, :, :queries]
    elif attention_mask.dtype != torch.bool:
        mask = autocast(attention_mask)
    elif attention_mask.shape[-1] == key.shape[2]:
        mask, first, order = _padding.unpad(attention_mask, options.get("position_ids"), batch, queries)
        if order is not None:
            key, value = (own.gather(2, order[:, None, :, None].expand_as(own)) for own in (key, value))
            if bias is not None:
                bias = bias[..., : key.shape[2]].expand(batch, -1, -1, -1)
                bias = bias.gather(3, order[:, None, None].expand_as(bias))
    if bias is not None:
        mask = _with_bias(bias, mask, queries, key.shape[2]).to(query.dtype)
    return attention(query, key, value, mask=mask, first_positions=first, **scores).transpose(
        1, 2
    ).contiguous(), None


def _unless_ours(switch: Callable[..., None]) -> Callable[..., None]:
    """`generate_batch` takes only the attention functions on its own list, and has no hook for others."""

    @wraps(switch)
    def wrapped(manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *arguments, **options)

    return wrapped


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.generation.continuous_batching import ContinuousBatchingManager as Manager

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _padding.make_mask)
    # Early releases of transformers 5 lack it. They run all but `generate_batch`.
    if switch := getattr(Manager, "switch_to_cb_friendly_attn", None):
        Manager.switch_to_cb_friendly_attn = _unless_ours(switch)  # type: ignore[method-assign]


def register() -> None:
    """Makes `NAME` known to transformers, if this process uses that."""
    if sys.modules.get("transformers.modeling_utils") is not None:
        _register()
