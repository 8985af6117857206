"""Our decoder as a model of vLLM's."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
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
from .._decoder import Decoder, SelfAttention
from .._delta import DeltaNet
from .._family import Family
from .._loader import Loader
from .._shards import Ranks
from .._step import Cache, State
from .._store import Store
from . import lora, sampler
from .attention import Backend
from .promise import options_of
from .recurrent import Recurrent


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


def _holder(mixer: SelfAttention | DeltaNet, family: Family, config: VllmConfig, model: str) -> nn.Module:
    """The layer of vLLM's that holds a mixer's cache."""
    block = f"{model}.layers.{mixer.layer}"
    if isinstance(mixer, DeltaNet):
        return Recurrent(mixer.own, config, f"{block}.linear_attn")
    layer = Attention(
        mixer.heads[0],
        family.head_size,
        mixer.scale,
        mixer.heads[1],
        cache_config=config.cache_config,
        per_layer_sliding_window=mixer.window,
        prefix=f"{block}.self_attn.attn",
        attn_backend=Backend,
    )
    # vLLM frees the pages behind any window that the config has, even one that this family ignores.
    layer.sliding_window = mixer.window
    return layer


def _caches_of(holders: Sequence[Any]) -> Callable[[int], Cache | State | None]:
    """Those of the step that is running."""
    batches = get_forward_context().attn_metadata
    # The arrays are converted once in each step, and so within any graph that captures it.
    sequences = cache(lambda batch: batch.sequences())

    def of_layer(number: int) -> Cache | State | None:
        if batches is None:
            return None
        layer = holders[number]
        if isinstance(layer, Recurrent):
            history, state = layer.kv_cache
            return State(history, state, sequences(batches[layer.layer_name]))
        keys, values = layer.kv_cache.chunk(2, -1)
        return Cache(keys, values, sequences(batches[layer.layer_name]))

    return of_layer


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
        self.holders = nn.ModuleList(
            _holder(own, family, vllm_config, self.name) for own in self.decoder.mixers
        )
        self.graph_tokens = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        # vLLM copies states into the buffers of a draft model.
        self.may_defer = getattr(vllm_config.speculative_config, "method", None) != "draft_model"
        if adapting := vllm_config.lora_config:
            tokens = max(vllm_config.scheduler_config.max_num_batched_tokens, self.graph_tokens)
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
    def decode(self, ids: Any, embeddings: Tensor | None, positions: Tensor, defers: bool = False) -> Tensor:
        x = self.decoder.embed(ids) if embeddings is None else embeddings.clone()
        return self.decoder(x, positions, _caches_of(list(self.holders)), defers)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return _decode(input_ids, inputs_embeds, positions, self.name, self.like)
        # The logits are made outside any graph, where a short step would wait for the host to launch an MLP.
        defers = self.may_defer and len(positions) > self.graph_tokens
        return self.decode(input_ids, inputs_embeds, positions, defers)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.decoder.logits(hidden_states)
        # On a CPU, Triton's interpreter compares bfloat16 wrongly.
        return logits if logits.is_cuda else logits.float()


class FlatmulHybridForCausalLM(FlatmulForCausalLM):
    """vLLM asks a model's class whether it has recurrent layers, and makes its pages large enough for their states."""

    is_hybrid = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, config: VllmConfig) -> tuple[tuple[int, ...], ...]:
        delta = Family(config.model_config.hf_config).delta
        assert delta
        return delta.share(config.parallel_config.tensor_parallel_size).slot_shapes

    @classmethod
    def get_mamba_state_dtype_from_config(cls, config: VllmConfig) -> tuple[torch.dtype, ...]:
        return config.model_config.dtype, torch.float32
