"""Our decoder as a model of vLLM's."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.models.interfaces import SupportsLoRA

from .. import _dummy
from .._adapters import Adapters
from .._decoder import Decoder
from .._family import Family
from .._loader import Loader
from .._shards import Ranks
from .._store import Store
from . import lora, sampler
from .attention import Backend, caches_of
from .promise import options_of


@torch.library.custom_op("flatmul::decode", mutates_args=())
def _decode(
    ids: Tensor | None, embeddings: Tensor | None, positions: Tensor, name: str, like: Tensor
) -> Tensor:
    """The whole decoder as one operation. A compiler could only round it otherwise, and would pick sums by the batch."""
    return get_forward_context().no_compile_layers[name].decode(ids, embeddings, positions)


@_decode.register_fake
def _(ids: Tensor | None, embeddings: Tensor | None, positions: Tensor, name: str, like: Tensor) -> Tensor:
    return like.new_empty((positions.shape[0], like.shape[1]))


class _Start(QuantizeMethodBase):
    """vLLM tells a module's `quant_method` when the checkpoint has ended."""

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError

    apply = create_weights

    def process_weights_after_loading(self, layer: "FlatmulForCausalLM") -> None:
        layer.start()


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class FlatmulForCausalLM(nn.Module, SupportsLoRA):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        model_config, group = vllm_config.model_config, get_tp_group()
        self.config, self.quant_method = model_config.hf_config, _Start()
        family, options = Family(self.config), options_of(vllm_config, model_config)
        self.like = torch.empty(0, family.hidden, dtype=model_config.dtype)
        ranks, store = (
            Ranks(group.rank_in_group, group.world_size, partial(group.all_gather, dim=0)),
            Store(options, self.like),
        )
        self.decoder = Decoder(family, store, ranks, model_config.max_model_len)
        self.loader, self.is_dummy = (
            Loader(self.decoder, store),
            vllm_config.load_config.load_format == "dummy",
        )
        self.name = f"{prefix}.model".lstrip(".")
        vllm_config.compilation_config.static_forward_context[self.name] = self
        # vLLM finds these, and gives each a cache.
        self.attentions = nn.ModuleList(
            Attention(
                own.heads[0],
                family.head_size,
                own.scale,
                own.heads[1],
                cache_config=vllm_config.cache_config,
                per_layer_sliding_window=own.window,
                prefix=f"{self.name}.layers.{own.layer}.self_attn.attn",
                attn_backend=Backend,
            )
            for own in self.decoder.attentions
        )
        for layer, own in zip(self.attentions, self.decoder.attentions, strict=True):
            # vLLM frees the pages behind any window that the config has, even one that this family ignores.
            layer.sliding_window = own.window
        if adapting := vllm_config.lora_config:
            tokens = max(
                vllm_config.scheduler_config.max_num_batched_tokens,
                vllm_config.compilation_config.max_cudagraph_capture_size or 0,
            )
            self.decoder.adapters = Adapters(
                self.decoder.dense, adapting.max_loras, adapting.max_lora_rank, tokens, options.fuses
            )
            # vLLM takes adapters for the modules of these names, and wraps those that it finds, which is none.
            self.embedding_modules = dict.fromkeys(self.decoder.adapters.names, "")
        sampler.install()

    @property
    def lora_manager(self) -> Any:
        return vars(self).get("_lora_manager")

    @lora_manager.setter
    def lora_manager(self, manager: Any) -> None:
        assert self.decoder.adapters
        self._lora_manager = lora.adopt(manager, self.decoder.adapters)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """It returns the names of the parameters that it has set, and the model has none."""
        self.loader.add(weights)
        if self.loader.has_started and self.decoder.adapters:
            self.decoder.adapters.forget()
        return set()

    def start(self) -> None:
        if self.loader.has_started:
            return
        if self.is_dummy:
            self.loader.start_with(_dummy.random_part)
        else:
            self.loader.start()

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.decoder.embed(input_ids)

    @torch.no_grad()
    def decode(self, ids: Any, embeddings: Tensor | None, positions: Tensor) -> Tensor:
        x = self.decoder.embed(ids) if embeddings is None else embeddings.clone()
        return self.decoder(x, positions, caches_of(list(self.attentions)))

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return _decode(input_ids, inputs_embeds, positions, self.name, self.like)
        return self.decode(input_ids, inputs_embeds, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.decoder.logits(hidden_states)
        # On a CPU, Triton's interpreter compares bfloat16 wrongly.
        return logits if logits.is_cuda else logits.float()
