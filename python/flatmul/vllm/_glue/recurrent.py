"""The layers through which vLLM gives each request a slot for its recurrent state, and tells the decoder of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from .._family import Delta
from .._step import StateSlots


@dataclass(eq=False)
class Batch:
    # vLLM's `CommonAttentionMetadata`.
    common: Any

    def sequences(self) -> StateSlots:
        """A request's slot is its one page. The requests that pad a graph's batch have page 0, no rows or no length."""
        starts, pages = self.common.query_start_loc, self.common.block_table_tensor[:, 0]
        rows = starts.diff()
        positions = self.common.seq_lens - rows
        is_real = (pages > 0) & (rows > 0) & (positions >= 0)
        return StateSlots(starts, torch.where(is_real, pages, -1), positions.clamp(min=0))


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        return Batch(common_attn_metadata)


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "FLATMUL_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Recurrent(nn.Module, MambaBase):
    """vLLM puts the pools in its `kv_cache`: the convolution's history, and then the state."""

    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, delta: Delta, config: Any, layer_name: str) -> None:
        """`delta` is this rank's share."""
        super().__init__()
        self.delta, self.dtype, self.layer_name = delta, config.model_config.dtype, layer_name
        config.compilation_config.static_forward_context[layer_name] = self

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self.delta.slot_shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self.dtype, torch.float32

    def get_attn_backend(self) -> type[Backend]:
        return Backend
