"""A platform on which vLLM's ordinary wheel, which is built for CUDA, serves our model on a CPU."""

import os
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from vllm.platforms import Platform, PlatformEnum

from .. import NAME

# vLLM's own small kernels are in Triton, which interprets them if it is told so before it is imported.
INTERPRETING = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# Of the cache. vLLM's default is most of the machine's memory.
_DEFAULT_BYTES = 4 << 30


class FlatmulCpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"

    def __init__(self) -> None:
        # Each of vLLM's processes calls these as it shuts down, and a torch without CUDA would raise.
        torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's are for CUDA."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """torch's own seed covers the CPU."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        parallel, cache = config.parallel_config, config.cache_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.cpu_worker.Worker"
        if config.model_config is None or config.model_config.quantization != NAME:
            return
        config.scheduler_config.async_scheduling = False
        # vLLM does this only where it captures graphs.
        config.compilation_config.compile_sizes = config.compilation_config.compile_sizes or []
        config.kernel_config.enable_jit_warmup = False
        if cache.kv_cache_memory_bytes is None:
            share = psutil.virtual_memory().available // 2
            cache.kv_cache_memory_bytes = min(_DEFAULT_BYTES, share) // parallel.world_size
        if any(os.environ.get(name) != value for name, value in INTERPRETING.items()):
            # It is too late for this process, so the workers are new ones.
            os.environ.update(INTERPRETING, VLLM_WORKER_MULTIPROC_METHOD="spawn")
            if (
                os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"
                and parallel.distributed_executor_backend == "uni"
            ):
                parallel.distributed_executor_backend = "mp"
        # The older runner has fewer kernels to interpret, in the releases that still have it.
        if find_spec("vllm.v1.worker.cpu_model_runner"):
            if config.speculative_config and config.speculative_config.method == "draft_model":
                raise NotImplementedError(
                    "on a CPU, a draft model needs a release of vLLM with only the newer runner"
                )
            os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
