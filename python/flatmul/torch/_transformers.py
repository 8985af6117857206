"""What `quantize_model` does to a transformers model as a whole. It imports transformers only if the caller has."""

import ast
import copy
import inspect
import sys
import textwrap
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn

from . import _attend

_LARGEST_HEAD = 576


def models_in(module: nn.Module) -> list[Any]:
    """The outermost transformers models in `module`, which may be one itself."""
    if isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        return [module]
    return [model for child in module.children() for model in models_in(child)]


@cache
def _source(kind: Any) -> list[ast.AST]:
    """The syntax nodes of a module class and its bases, as far as they depend on the attention implementation."""
    nodes: list[ast.AST] = []
    for base in kind.__mro__:
        # The bases of all modules and all models only manage the setting.
        if base.__module__.startswith("torch.") or base.__module__ == "transformers.modeling_utils":
            break
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            if inspect.isfunction(method) and "_attn_implementation" in method.__code__.co_names:
                # Code that was typed at a prompt has no source. `attend` still checks what it is given.
                with suppress(OSError, SyntaxError):
                    nodes += ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
    return nodes


def _attention_calls(module: nn.Module) -> list[ast.Call]:
    """transformers' layers all give this name to the function that they have looked up."""
    calls = (node for node in _source(module.__class__) if isinstance(node, ast.Call))
    return [call for call in calls if getattr(call.func, "id", None) == "attention_interface"]


def _obstacle(module: Any) -> str | None:
    """Why `module` would not run rightly on our attention."""
    known = {None, *_attend.KNOWN_OPTIONS, *inspect.signature(_attend.attend).parameters}
    calls = _attention_calls(module)
    if unknown := {keyword.arg for call in calls for keyword in call.keywords} - known:
        return f"passes {', '.join(sorted(map(str, unknown)))}"
    if calls and getattr(module, "head_dim", 0) > _LARGEST_HEAD:
        return f"has heads of more than {_LARGEST_HEAD} elements"
    # We get sdpa's masks under another name, so such code would take them for those of another implementation.
    if any(
        isinstance(node, ast.Compare) and "'sdpa'" in ast.unparse(node) for node in _source(module.__class__)
    ):
        return "treats sdpa apart from other implementations"
    if hasattr(module, "_supports_sdpa") and any(map(_attention_calls, module.modules())):
        # Models with sinks or a soft cap do not run on sdpa, but work with any function that applies those.
        if not (
            module._supports_sdpa or (module._supports_attention_backend and module._supports_flash_attn)
        ):
            return "runs only on its own attention"
        if module.config.output_attentions:
            return "outputs its attention weights"
    return None


def attention_obstacle(model: nn.Module) -> str | None:
    """Why `model` must keep its own attention, if it must."""
    for module in model.modules():
        if obstacle := _obstacle(module):
            return f"{type(module).__name__} {obstacle}"
    return None


def is_switchable(module: nn.Module) -> bool:
    """Whether `module` looks its attention function up in transformers' table."""
    return any(getattr(node, "id", None) == "ALL_ATTENTION_FUNCTIONS" for node in _source(module.__class__))


def drop_hub_kernels(model: nn.Module) -> None:
    """On a GPU, transformers puts kernels from its hub in the place of norms, rope and whole blocks of experts. Their bits
    may depend on the batch, or differ in training, and some would pass our layers by.
    """
    for own in models_in(model):
        if getattr(own, "use_kernels", False):
            own.use_kernels = False


def copy_config(model: Any) -> None:
    """Our attention and our formats are named in the config. Other models may share that, so this one gets a copy."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def use_our_attention(model: Any) -> None:
    _attend.register()
    model.set_attn_implementation(_attend.NAME)


def forget_ties(model: Any) -> None:
    """Takes weights that are no parameters any more off the lists that `tie_weights` goes by. Our layers stay tied."""
    for own in model.modules():
        if ties := vars(own).get("all_tied_weights_keys"):
            names = {name for name, _ in own.named_parameters(remove_duplicate=False)}
            own.all_tied_weights_keys = {
                target: source for target, source in ties.items() if {target, source} <= names
            }
            own._tied_weights_keys = dict(own.all_tied_weights_keys)
