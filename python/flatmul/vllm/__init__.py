"""The plug-in for vLLM, which finds it by its entry points: `vllm serve MODEL --quantization flatmul`.

vLLM keeps the server, the scheduler, the cache's pages and the sampling. The model is our own `_decoder`, since vLLM's layers
change from release to release, and leave no room for fused plans. What touches vLLM's internals is in `_glue`.
"""

import re
from functools import wraps
from importlib import metadata
from typing import Any

__all__ = ["cpu_platform", "register"]

NAME = "flatmul"
# The classes of `_glue.model`. The second is for models with recurrent layers.
ARCHITECTURES = "FlatmulForCausalLM", "FlatmulHybridForCausalLM"
OLDEST, NEWEST = (0, 26), (0, 36)


def _is_supported() -> bool:
    from vllm.version import __version__

    return OLDEST <= tuple(map(int, re.findall(r"\d+", __version__)[:2])) <= NEWEST


def _refuse_the_flag(cause: Exception | None) -> None:
    from vllm.config import ModelConfig
    from vllm.version import __version__

    post_init = ModelConfig.__post_init__

    @wraps(post_init)
    def wrapped(config: Any, *arguments: Any, **options: Any) -> None:
        if config.quantization == NAME:
            raise RuntimeError(
                f"this flatmul cannot serve with vLLM {__version__}. It is made for 0.{OLDEST[1]} to 0.{NEWEST[1]}, "
                "and tested with those two"
            ) from cause
        post_init(config, *arguments, **options)

    ModelConfig.__post_init__ = wrapped


def register() -> None:
    """vLLM calls this in each of its processes. Nothing changes for a model whose quantization is not "flatmul"."""
    if not _is_supported():
        return _refuse_the_flag(None)
    try:
        from ._glue.config import install

        install()
    except (ImportError, AttributeError) as error:
        # A build of vLLM that lacks a hook must still serve its own models.
        _refuse_the_flag(error)


def cpu_platform() -> str | None:
    """vLLM calls this to find its platform. Ours steps in only where there is no other, and vLLM could not serve at all."""
    from vllm.platforms import builtin_platform_plugins

    others = [own for own in metadata.entry_points(group="vllm.platform_plugins") if own.module != __name__]
    if others or not _is_supported() or any(find() for find in builtin_platform_plugins.values()):
        return None
    return f"{__name__}._glue.cpu_platform.FlatmulCpuPlatform"
