"""The worker of `cpu_platform`."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.worker.cpu_worker import CPUWorker

from ... import set_threads
from .. import NAME
from .._sampling import draw

# vLLM's wheel for CPUs binds memory to a NUMA node with this.
_operations = torch.library.Library("_C", "FRAGMENT")
_operations.define("init_cpu_memory_env(int[] nodes) -> ()")
_operations.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


def _without_interpreting(sample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Interpreted, the kernel that draws a token takes about a second for each."""

    def wrapped(
        logits: Tensor,
        requests: Tensor,
        temperatures: Tensor,
        seeds: Tensor,
        positions: Tensor,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        if more or any(own is not False for name, own in options.items() if name != "use_fp64"):
            return sample(logits, requests, temperatures, seeds, positions, *more, **options)
        requests = requests.long()
        return draw(
            logits, (temperatures[requests] > 0).tolist(), seeds[requests].tolist(), positions.tolist()
        )

    return wrapped


class Worker(CPUWorker):
    distributed_init_method: str

    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        if vllm_config.model_config.quantization != NAME:
            raise RuntimeError(
                "vLLM found no GPU. This wheel serves on a CPU only with --quantization flatmul"
            )
        super().__init__(vllm_config, *arguments, **options)
        parallel = vllm_config.parallel_config
        set_threads(max(len(os.sched_getaffinity(0)) // parallel.world_size, 1))
        is_local = parallel.distributed_executor_backend in ("uni", "mp") and parallel.nnodes == 1
        if is_local and parallel.data_parallel_size == 1 and self.distributed_init_method.startswith("tcp:"):
            # torch's TCP store would listen on every interface.
            folder = envs.VLLM_RPC_BASE_PATH
            self.distributed_init_method = f"file://{folder}/flatmul-{vllm_config.instance_id}"

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        if getattr(self, "use_v2_model_runner", True):
            from vllm.v1.worker.gpu.sample import gumbel, sampler

            sampler.gumbel_sample = _without_interpreting(gumbel.gumbel_sample)

    def _should_warm_up_model(self) -> bool:
        return False

    def determine_available_memory(self) -> int:
        """The platform has set it. vLLM would first run its largest step, which takes long and tells nothing here."""
        return self.cache_config.kv_cache_memory_bytes

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return nullcontext()
