"""vLLM's settings that would break the promise of the same bits: each is set right, or refused by its name."""

from operator import attrgetter
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.logger import init_logger

from .. import NAME, _dummy
from .._family import Family
from .._options import Options

logger = init_logger("vllm.flatmul")

_ABSENT = object()
# Settings of `VllmConfig`, with the values that we serve.
_SERVED: dict[str, tuple[Any, ...]] = {
    "model_config.runner_type": ("generate", "draft"),
    "model_config.enable_return_routed_experts": (False,),
    "model_config.head_dtype": (),
    "cache_config.cache_dtype": ("auto", "fp8", "fp8_e4m3"),
    # Such scales come from whichever batch is the first.
    "cache_config.calculate_kv_scales": (False,),
    "cache_config.kv_offloading_size": (None,),
    "kv_transfer_config": (None,),
    "offload_config.uva.cpu_offload_gb": (0,),
    "offload_config.prefetch.offload_group_size": (0,),
    "parallel_config.pipeline_parallel_size": (1,),
    "parallel_config.decode_context_parallel_size": (1,),
    "parallel_config.prefill_context_parallel_size": (1,),
    "parallel_config.enable_expert_parallel": (False,),
    "parallel_config.enable_eplb": (False,),
    "parallel_config.use_ubatching": (False,),
    # The others borrow layers of the model, or its hidden states.
    "speculative_config.method": ("ngram", "ngram_gpu", "suffix", "draft_model"),
    "lora_config.lora_dtype": ("auto",),
    "lora_config.target_modules": (None,),
}
# The same, for a model with recurrent layers.
_SERVED_WITH_STATE: dict[str, tuple[Any, ...]] = {
    # A rejected draft would stay in the state.
    "speculative_config.method": (),
    "cache_config.mamba_cache_dtype": ("auto",),
    # In another type, a state would be rounded wherever a step happens to end.
    "cache_config.mamba_ssm_cache_dtype": ("auto", "float32"),
    "cache_config.mamba_block_size": (None,),
    "cache_config.use_replayssm": (False,),
}


def options_of(config: Any, model_config: Any) -> Options:
    given = config.additional_config.get(NAME, {}) if isinstance(config.additional_config, dict) else {}
    return Options.of(given, model_config.hf_config.flatmul_checkpoint)


def _setting(config: Any, path: str) -> Any:
    try:
        return attrgetter(path)(config)
    except AttributeError:
        # The feature is off, or this release of vLLM lacks it.
        return _ABSENT


def _refuse(config: Any) -> None:
    dtype = config.model_config.dtype
    for path, served in _SERVED.items():
        if (value := _setting(config, path)) is _ABSENT:
            continue
        is_models_type = path.endswith("dtype") and value in (dtype, str(dtype).removeprefix("torch."))
        if value not in served and not is_models_type:
            takes = " or ".join(map(repr, served or [dtype]))
            raise NotImplementedError(f"flatmul does not serve with {path} = {value!r}; it takes {takes}")
    if config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
        raise NotImplementedError(
            "flatmul does not serve experts with data_parallel_size; start an engine for each"
        )
    heads, ranks = config.model_config.get_total_num_kv_heads(), config.parallel_config.tensor_parallel_size
    if heads % ranks and ranks % heads:
        raise ValueError(
            f"tensor_parallel_size {ranks} must divide the {heads} heads of keys, or be a multiple of them"
        )


def _keep_states(config: Any) -> None:
    """For a model with recurrent layers, of which each request has one state."""
    if (delta := Family(config.model_config.hf_config).delta) is None:
        return
    delta.share(config.parallel_config.tensor_parallel_size)
    for path, served in _SERVED_WITH_STATE.items():
        if (value := _setting(config, path)) is not _ABSENT and value not in served:
            raise NotImplementedError(f"flatmul does not serve recurrent layers with {path} = {value!r}")
    if config.cache_config.enable_prefix_caching:
        logger.info(
            "flatmul switches prefix caching off, since it keeps only the latest state of a recurrent layer"
        )
        config.cache_config.enable_prefix_caching = False


def keep(config: Any) -> None:
    """It runs before vLLM fills in its own defaults."""
    options, compilation = options_of(config, config.model_config), config.compilation_config
    _keep_states(config)
    _refuse(config)
    if config.load_config.load_format == "auto":
        config.load_config.load_format = "hf"
    elif config.load_config.load_format == "dummy":
        _dummy.check(options)
    # The decoder is one operation to a compiler, which so has nothing to gain, and no pieces to capture.
    if not isinstance(compilation.mode, int):
        compilation.mode = CompilationMode.NONE
    compilation.splitting_ops = []
    for name in vars(compilation.pass_config):
        if name.startswith(("fuse_", "enable_")):
            setattr(compilation.pass_config, name, False)
    graphs = compilation.cudagraph_mode
    if not isinstance(graphs, CUDAGraphMode):
        graphs = CUDAGraphMode.PIECEWISE if config.optimization_level > 0 else CUDAGraphMode.NONE
    # Beside graphs of mixed steps, a draft model's steps would be padded for pieces.
    has_draft = config.speculative_config is not None and config.speculative_config.method == "draft_model"
    if graphs.has_piecewise_cudagraphs() or (has_draft and graphs == CUDAGraphMode.FULL):
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    if config.lora_config and not options.fuses:
        # peft trains adapters in float32, and our kernels read them as they are.
        config.lora_config.lora_dtype = torch.float32
    logger.info("flatmul serves this model%s", "" if options.fuses else ", without fusion")
