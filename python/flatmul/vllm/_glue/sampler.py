"""Puts our operations in the place of those of vLLM's samplers whose results depend on the batch."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import logprob

from ... import log_probabilities, log_softmax
from .._sampling import keep_likeliest, largest


def _replace(module: ModuleType, name: str, new: Any) -> None:
    """Also in the modules that have imported it."""
    old = getattr(module, name)
    for path, own in list(sys.modules.items()):
        if path.startswith("vllm.v1.") and vars(own).get(name) is old:
            setattr(own, name, new)


class _Torch:
    """`torch`, for the modules that list the likeliest tokens."""

    topk = staticmethod(largest)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _with_our_log_softmax(sample: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sample)
    def wrapped(sampler: Any, logits: Tensor, *arguments: Any, **options: Any) -> Any:
        # It masks the logits in place.
        tokens, scores = sample(sampler, logits, *arguments, **options)
        return tokens, log_softmax(logits) if sampler.logprobs_mode == "processed_logprobs" else scores

    return wrapped


@cache
def install() -> None:
    """This holds for the whole process, which is a worker of our model's."""
    _replace(topk_topp_sampler, "apply_top_k_top_p", keep_likeliest)
    # The second is there only under vLLM's own runner for CPUs.
    for module in filter(None, [logprob, sys.modules.get("vllm.v1.worker.cpu.logprob")]):
        _replace(module, "compute_token_logprobs", log_probabilities)
        vars(module)["torch"] = _Torch()
    # That of the older runner, in the releases that still have it.
    if find_spec("vllm.v1.sample.sampler"):
        older = import_module("vllm.v1.sample.sampler")
        vars(older)["torch"] = _Torch()
        older.Sampler.compute_logprobs = staticmethod(log_softmax)
        older.TopKTopPSampler.__call__ = _with_our_log_softmax(older.TopKTopPSampler.__call__)
