"""Tensors that stand for a layer's weights, which exist only in a prepared layout.

A write to a plain copy of them would be lost in silence. With these, it reaches the layer or raises.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "a quantized layer's weights cannot be assigned or written; use update_weights or load_state_dict, or make a new "
    "layer with QuantizedLinear.from_linear"
)


class Exported(Tensor):
    """An array of a `state_dict`, or a view of one. It calls `on_write` after each operation that writes it in place.

    Whatever is computed, copied or saved from it is a plain tensor.
    """

    on_write: Callable[[], None]

    @classmethod
    def of(cls, tensor: Tensor, on_write: Callable[[], None]) -> Self:
        own = tensor.as_subclass(cls)
        own.on_write = on_write
        return own

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        exported = [own for own in tree_leaves((args, kwargs)) if isinstance(own, cls)]

        def keep_watching(result: Tensor) -> Tensor:
            if type(result) is Tensor and result.layout == torch.strided:
                for own in exported:
                    if result.untyped_storage() is own.untyped_storage():
                        return cls.of(result, own.on_write)
            return result

        with torch._C.DisableTorchFunctionSubclass():
            # torch counts the writes to a tensor, unless it was made in inference mode.
            counted = [(own, own._version) for own in exported if not own.is_inference()]
            result = func(*args, **(kwargs or {}))
            for own, version in counted:
                if own._version != version:
                    own.on_write()
            if func in (Tensor.numpy, Tensor.__array__) and not result.flags.owndata:
                result.flags.writeable = False
            return tree_map_only(Tensor, keep_watching, result)

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().clone()

    def __repr__(self, **options: Any) -> str:
        return repr(self._plain())


class Dequantized(Tensor):
    """Read-only floats that `compute` gives whenever an operation reads them. Their shape and type cost nothing."""

    compute: Callable[[], Tensor]

    def __new__(cls, compute: Callable[[], Tensor], shape: Any, like: Tensor, strides: Any = None) -> Self:
        own: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=like.dtype, device=like.device)
        own.compute = compute
        return own

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Because this is defined, torch's own modules leave their fused paths, and call the layer."""
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        formals = func._schema.arguments
        given = {formal.name: own for formal, own in zip(formals, args, strict=False)} | (kwargs or {})
        written = [
            given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write
        ]
        if any(isinstance(own, cls) for own in tree_leaves(written)):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda own: own.compute(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls(lambda: view, view.shape, view, view.stride()), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute().clone()

    def __repr__(self, **options: Any) -> str:
        return repr(self.compute())
