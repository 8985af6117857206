"""An attention back end, through which vLLM gives the decoder its pages and tells it of each batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

from .._step import Sequences


@dataclass(eq=False)
class Batch:
    # vLLM's `CommonAttentionMetadata`.
    common: Any
    max_queries: int | None
    pages: int | None

    def sequences(self) -> Sequences:
        common = self.common
        table = common.block_table_tensor[:, : self.pages]
        return Sequences(
            common.query_start_loc, self.max_queries, common.seq_lens, table, common.slot_mapping.int()
        )


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        drafts = vllm_config.speculative_config
        self.most_drafts = drafts.num_speculative_tokens if drafts else 0

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        """A graph's bounds must hold for every step that it will serve. Tighter ones only help the planner."""
        common, compilation = common_attn_metadata, self.vllm_config.compilation_config
        is_small = common.num_actual_tokens <= (compilation.max_cudagraph_capture_size or 0)
        if is_small and compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
            return Batch(common, None, None)
        is_decoding = common.max_query_len <= 1 + self.most_drafts
        pages = None if is_decoding else -(-max(common.max_seq_len, 1) // self.kv_cache_spec.block_size)
        return Batch(common, max(common.max_query_len, 1), pages)


class Impl(AttentionImpl):
    """The decoder attends by itself, with a plan that also writes the cache."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = (
            num_heads,
            head_size,
            scale,
            num_kv_heads,
        )

    def forward(self, *_: Any, **__: Any) -> Tensor:
        raise NotImplementedError("flatmul's attention back end serves only flatmul's own model")


class Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """Keys lie beside values. Later releases choose this shape themselves."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        # vLLM gives a layer with a window the smallest size.
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
