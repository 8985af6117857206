"""peft's LoRA layer around one of ours. It is imported only where peft is in use."""

from typing import Any, NoReturn, cast

import torch
from peft.tuners import lora
from torch import Tensor, nn

from .._gradients import is_tracked, refuse_second_gradients
from .._products import dense_linear
from .._rules import through_weights
from .._scheme import as_matrix
from . import _memory
from ._library import autocast, is_traced
from ._linear import DenseLinear, QuantizedLinear
from ._products import product


def _adapted(
    x: Tensor, a: Tensor, b: Tensor, memory: Tensor, base: Any, scaling: float
) -> tuple[Tensor, Tensor]:
    """The result of peft's own `forward`, bit for bit, and the product with A."""
    y, narrow = product(x, memory, base.bias, x.dtype, base.precision), dense_linear(x, a)
    change = dense_linear(narrow, b)
    return y.add_(change if scaling == 1 else change.mul_(scaling)), narrow


class _Adapted(torch.autograd.Function):
    """One node for a layer and its adapter. With a node for each product, a GPU would wait for Python."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, memory: Tensor, base: Any, scaling: float
    ) -> Tensor:
        y, narrow = _adapted(x, a, b, memory, base, scaling)
        ctx.save_for_backward(x, a, b, memory, narrow)
        ctx.scaling = scaling
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradients()
        (x, a, b, memory, narrow), (needs_x, needs_a, needs_b, *_) = ctx.saved_tensors, ctx.needs_input_grad
        rows, of_x = as_matrix(gradient), None
        of_narrow = rows.mm(b.to(rows.dtype))
        if ctx.scaling != 1:
            of_narrow, narrow = of_narrow.mul_(ctx.scaling), narrow * ctx.scaling
        if needs_x:
            of_x = (
                through_weights(_memory.opened(memory), rows, None)
                .addmm_(of_narrow, a.to(rows.dtype))
                .view(x.shape)
            )
        of_a = of_narrow.T.mm(as_matrix(x)) if needs_a else None
        return of_x, of_a, rows.T.mm(as_matrix(narrow)) if needs_b else None, None, None, None


def _is_bare(module: nn.Module, kind: type) -> bool:
    """Whether nothing would notice if `module` were not called."""
    hooks = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    return type(module) is kind and not hooks and "forward" not in vars(module)


class LoraLinear(lora.Linear):
    """Its adapters' products run on our dense kernels, in the type of x, as under autocast."""

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if arguments or options or is_traced(x) or (found := self._lone_adapter()) is None:
            return super().forward(x, *arguments, **options)
        x = autocast(x)
        return _Adapted.apply(x, *found) if is_tracked((x, *found[:2])) else _adapted(x, *found)[0]

    def _lone_adapter(self) -> Any:
        """The arguments of `_adapted` after x, if one plain adapter is all that there is to run."""
        names, modules = self.active_adapters, cast(Any, self._modules)
        if len(names) != 1 or names[0] not in modules["lora_A"] or self.lora_variant or self.disable_adapters:
            return None
        base, (a, b, dropout) = (
            modules["base_layer"],
            (modules[own][names[0]] for own in ("lora_A", "lora_B", "lora_dropout")),
        )
        is_bare = _is_bare(base, QuantizedLinear) and _is_bare(a, DenseLinear) and _is_bare(b, DenseLinear)
        if not is_bare or self.lora_bias[names[0]] or (dropout.training and type(dropout) is not nn.Identity):
            return None
        return a.weight, b.weight, base.prepared.memory, base, self.scaling[names[0]]

    def _use_our_kernels(self) -> None:
        for layer in *self.lora_A.values(), *self.lora_B.values():
            if type(layer) is nn.Linear:
                layer.__class__ = DenseLinear

    def update_layer(self, *arguments: Any, **options: Any) -> None:
        super().update_layer(*arguments, **options)
        self._use_our_kernels()

    def _cast_input_dtype(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # type: ignore[override]
        # Variants such as DoRA also give x to torch's own products.
        return super()._cast_input_dtype(x, dtype) if self.lora_variant else x

    def merge(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "quantizing the sum would round most of an adapter away; merge it into the float model, and quantize that"
        )


def adopt(wrapper: nn.Module) -> None:
    """`wrapper` is a layer of peft's. It may not have its adapters yet."""
    if type(wrapper) is lora.Linear:
        wrapper.__class__ = LoraLinear
        if hasattr(wrapper, "lora_B"):
            wrapper._use_our_kernels()  # type: ignore[operator]
