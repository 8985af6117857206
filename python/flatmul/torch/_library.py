"""Registering an operation with `torch.library`, and passing the dispatcher by where nothing looks on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._gradients import differentiate, refuse_tangents, save
from .._rules import Rule


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler, a tracer, a transform or a tensor's subclass needs to see a call with `tensor`."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or tensor.is_meta
    )


def autocast(x: Tensor) -> Tensor:
    """`x` in the type in which torch's own products would take it."""
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    rule: Rule | None = None,
    mutates: Sequence[str] = (),
) -> Callable[..., Any]:
    """Makes `run` an operation of `torch.ops.flatmul`, and returns what calls it, with positional arguments.

    The dispatcher takes several times as long as a launch. So an eager call goes straight to `run`, which must give its
    result the gradient of `rule` itself.
    """
    name, bracket, rest = schema.partition("(")
    operation = torch.library.custom_op(f"flatmul::{name}", run, mutates_args=mutates, schema=bracket + rest)
    operation.register_fake(fake)
    if rule is not None:

        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            return differentiate(rule, ctx, ctx.needs_input_grad, *gradients)

        operation.register_autograd(backward, setup_context=partial(save, rule))

    def call(*arguments: Any) -> Any:
        if is_traced(arguments[0]):
            refuse_tangents(arguments)
            return operation(*arguments)
        return run(*arguments)

    return call
