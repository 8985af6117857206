"""The two libraries whose arrays a call works in, and how other arrays get there and back without a copy.

Types are named as NumPy names them, such as "bfloat16".
"""

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np

from . import _devices, _native

if TYPE_CHECKING:
    from ._native import Lent, Stream

Array: TypeAlias = Any
"""A NumPy array, or any tensor that has `__dlpack__`."""

FLOATS = ("float32", "float16", "bfloat16")
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# DLPack's numbers for the CPU and for pinned memory, and for CUDA.
_HOST, _CUDA = (1, 3), 2
# Bytes that cover the calls of a decoding step, which are too short to hide an allocation.
_KEPT_SCRATCH = 16 << 20


class Arrays(ABC):
    """One library's arrays on one device."""

    kind: type
    uint8: Any
    uint32: Any
    gpu: int | None = None

    @property
    def device(self) -> _native.Device:
        return _devices.device(self.gpu)

    def stream(self, lasting: bool = False) -> "Stream":
        """On CUDA, the current one, and what allocates on it: scratch for one call, or else memory that is `lasting`."""
        return None

    def wait(self) -> None:  # noqa: B027
        """Wait for the caller's stream, ahead of work on the device's own."""

    def dtype(self, array: Array) -> str:
        return _name(array.dtype)

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str) -> Array: ...

    @abstractmethod
    def count(self, count: int) -> Array:
        """0, 1, 2 and so on, as int32."""

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array: ...

    @abstractmethod
    def broadcast(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def is_readable(self, array: Array) -> bool:
        """Whether the kernels can read it as it lies."""

    @abstractmethod
    def readable(self, array: Array) -> Array:
        """The array itself if the kernels can read it, and otherwise a copy."""

    @abstractmethod
    def lend(self, array: Array) -> "Lent":
        """What the native call takes for `readable(array)`."""

    @abstractmethod
    def lend_output(self, array: Array) -> "Lent": ...

    @abstractmethod
    def flatten_output(self, array: Array) -> Array:
        """The same memory as a matrix. Raises ValueError where that would take a copy."""

    @abstractmethod
    def lend_rows(self, array: Array) -> "Lent":
        """`lend`, for a native call that takes all axes but the last as one."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """A contiguous one."""

    @abstractmethod
    def contiguous(self, array: Array) -> Array: ...

    def indices(self, name: str, array: Array) -> Array:
        """Integers of 32 bits. One that does not fit stays out of range."""
        dtype = self.dtype(array)
        if "int" not in dtype:
            raise ValueError(f"{name} must be integers, not {dtype}")
        if dtype.endswith("32"):
            return array
        return self.cast(self.cast(array, "int64").clip(-(2**31), 2**31 - 1), "int32")

    def positions(self, array: Array) -> Array:
        """`indices` as uint32, in which a negative one is out of range."""
        return self.readable(self.indices("positions", array)).view(self.uint32)

    def ones(self, count: int, dtype: str) -> Array:
        array = self.empty([count], dtype)
        array[...] = 1
        return array


@cache
def _name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


class _NumPy(Arrays):
    kind, uint8, uint32 = np.ndarray, np.uint8, np.uint32

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def count(self, count: int) -> Array:
        return np.arange(count, dtype=np.int32)

    def cast(self, array: Array, dtype: str) -> Array:
        return np.asarray(array, dtype)

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return np.broadcast_to(array, shape)

    def is_readable(self, array: Array) -> bool:
        flags, dtype = array.flags, array.dtype
        in_rows = flags.c_contiguous or (array.strides[-1] == dtype.itemsize and min(array.strides) >= 0)
        return in_rows and flags.aligned and dtype.isnative

    def readable(self, array: Array) -> Array:
        return array if self.is_readable(array) else np.array(array, array.dtype.newbyteorder("="), order="C")

    lend = readable

    def lend_rows(self, array: Array) -> "Lent":
        return self.readable(array.reshape(math.prod(array.shape[:-1]), array.shape[-1]))

    def copy(self, array: Array) -> Array:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def lend_output(self, array: Array) -> "Lent":
        return array

    def flatten_output(self, array: Array) -> Array:
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1], copy=False)


class _Torch(Arrays):
    def __init__(self, place: Any) -> None:
        import torch

        if place.type not in ("cpu", "cuda"):
            raise ValueError(f"arrays must be on the CPU or on CUDA, not on {place}")
        self.torch, self.place, self.capsule = torch, place, torch.utils.dlpack.to_dlpack
        self.uint8, self.uint32, self.of_thread = torch.uint8, torch.uint32, threading.local()
        self.kind, self.gpu = torch.Tensor, place.index if place.type == "cuda" else None

    def stream(self, lasting: bool = False) -> "Stream":
        if self.gpu is None:
            return None
        # `torch.cuda.current_stream` takes longer than a launch. This is what torch's own compiled code calls.
        stream = self.torch._C._cuda_getCurrentRawStream(self.gpu)
        return stream, self._allocate if stream or lasting else self._kept_scratch

    def _allocate(self, size: int) -> "Lent":
        return self.capsule(self.torch.empty(size, dtype=self.torch.uint8, device=self.place))

    def _kept_scratch(self, size: int) -> "Lent":
        """No graph captures the default stream, and one thread's calls on it run in turn. So they can share a scratch."""
        if size > _KEPT_SCRATCH:
            return self._allocate(size)
        if not hasattr(self.of_thread, "scratch"):
            self.of_thread.scratch = self._allocate(_KEPT_SCRATCH)
        return self.of_thread.scratch

    def wait(self) -> None:
        if self.gpu is not None:
            self.torch.cuda.current_stream(self.gpu).synchronize()

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        # Sizes one by one are parsed faster than a tuple.
        sizes: Any = shape or [()]
        return self.torch.empty(*sizes, dtype=getattr(self.torch, dtype), device=self.place)

    def count(self, count: int) -> Array:
        return self.torch.arange(count, dtype=self.torch.int32, device=self.place)

    def cast(self, array: Array, dtype: str) -> Array:
        wanted = getattr(self.torch, dtype)
        return array if array.dtype is wanted else array.to(wanted)

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return array.expand(tuple(shape))

    def is_readable(self, array: Array) -> bool:
        in_rows = array.is_contiguous() or array.stride(-1) == 1
        return in_rows and not array.is_neg() and not array.data_ptr() % array.itemsize

    def readable(self, array: Array) -> Array:
        return array if self.is_readable(array) else array.clone(memory_format=self.torch.contiguous_format)

    def lend(self, array: Array) -> "Lent":
        return self.capsule(self.readable(array))

    def lend_rows(self, array: Array) -> "Lent":
        if array.is_contiguous() and not array.is_neg() and not array.data_ptr() % array.itemsize:
            return self.capsule(array)
        return self.lend(array.reshape(math.prod(array.shape[:-1]), array.shape[-1]))

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self.torch.contiguous_format)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def lend_output(self, array: Array) -> "Lent":
        return self.capsule(array)

    def flatten_output(self, array: Array) -> Array:
        try:
            return array.view(math.prod(array.shape[:-1]), array.shape[-1])
        except RuntimeError as error:
            raise ValueError(
                f"the rows of out, with strides {array.stride()}, are not evenly spaced"
            ) from error


NUMPY = _NumPy()


@cache
def torch_on(place: Any) -> Arrays:
    return _Torch(place)


class _Relabelled:
    """A tensor on the CPU whose 16-bit elements cross DLPack as bf16 if `floats`, and otherwise as uint16."""

    def __init__(self, tensor: Array, floats: bool) -> None:
        self.tensor, self.floats, self.changed, self.versioned = tensor, floats, False, False

    def __dlpack__(self, max_version: tuple[int, int] | None = None, **_: object) -> object:
        # For a tensor that does not know this argument, the consumer catches the TypeError and asks again without it.
        options = {} if max_version is None else {"max_version": max_version}
        capsule = self.tensor.__dlpack__(**options)
        self.changed, self.versioned = _native.retag(capsule, self.floats), _native.is_versioned(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


class _Writable:
    """The memory of `view`, without its read-only flag.

    NumPy sets that flag on whatever comes in DLPack's unversioned capsule, which cannot say whether it may be written.
    """

    def __init__(self, view: Array) -> None:
        self.view = view
        self.__array_interface__ = {**view.__array_interface__, "data": (view.ctypes.data, False)}


def is_torch(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def gradients() -> Any:
    """The module `_gradients`, which needs torch."""
    from . import _gradients

    return _gradients


def _gpu(array: Array) -> int | None:
    if isinstance(array, np.ndarray | np.generic):
        return None
    if is_torch(array):
        return torch_on(array.device).gpu
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"expected a NumPy array or a DLPack tensor, not {type(array).__name__}")
    kind, ordinal = array.__dlpack_device__()
    if kind not in _HOST and kind != _CUDA:
        raise ValueError(f"arrays must be on the CPU or on CUDA, not on DLPack's device {kind}")
    return ordinal if kind == _CUDA else None


def _to_numpy(array: Array) -> Array:
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    tensor: Any = _Relabelled(array.detach().resolve_neg() if is_torch(array) else array, floats=False)
    view = np.from_dlpack(tensor)
    if not tensor.versioned:
        view = np.asarray(_Writable(view))
    return view.view(_BFLOAT16) if tensor.changed else view


def enter(required: Sequence[Array], optional: Sequence[Array | None] = ()) -> tuple[Arrays, list[Array]]:
    """The library that a call works in, and all its arrays as that library's."""
    given = [*required, *(array for array in optional if array is not None)]
    if is_torch(given[0]):
        # The usual call, of tensors on one device, is told quickly.
        place, tensor = given[0].device, sys.modules["torch"].Tensor
        for array in given:
            if not isinstance(array, tensor) or array.device != place:
                break
        else:
            return torch_on(place), [*required, *optional]
    gpus = {_gpu(array) for array in given}
    if len(gpus) > 1:
        names = sorted("the CPU" if gpu is None else f"cuda:{gpu}" for gpu in gpus)
        raise ValueError(f"the arrays of one call must be on one device, not on {' and '.join(names)}")
    if all(map(is_torch, given)):
        return torch_on(given[0].device), [*required, *optional]
    if gpus == {None}:
        return NUMPY, [None if array is None else _to_numpy(array) for array in (*required, *optional)]
    import torch

    tensors: list[Array] = [
        own if own is None or is_torch(own) else torch.from_dlpack(own) for own in (*required, *optional)
    ]
    return torch_on(tensors[0].device), tensors


def leave(result: Array, first: Array, *others: Array | None) -> Array:
    """A new `result` of the caller's arrays, as the kind of the first. A gradient through it is refused."""
    result = convert(result, first)
    return gradients().computed(result, (first, *others)) if is_torch(result) else result


def finish(result: Any, operation: str, *arguments: Any) -> Any:
    """`leave`, for an `operation` that has a rule in `_rules`. It may have a tuple of results."""
    first = arguments[0]
    if type(result) is tuple:
        result = tuple(convert(own, first) for own in result)
    elif type(result) is not type(first):
        result = convert(result, first)
    return gradients().attach(result, operation, arguments) if is_torch(first) else result


def convert(result: Array, like: Array) -> Array:
    """`result` as the kind of array that `like` is. It stays as it is for a library without `from_dlpack`."""
    is_numpy = isinstance(result, np.ndarray)
    if isinstance(like, np.ndarray | np.generic) or (is_torch(like) and not is_numpy):
        return result
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules["torch" if is_torch(like) else type(like).__module__.split(".")[0]]
    if not hasattr(library, "from_dlpack"):
        return result
    if is_numpy and result.dtype == _BFLOAT16:
        result = _Relabelled(result.view(np.uint16), floats=True)
    return library.from_dlpack(result)


def type_name(dtype: object) -> str:
    """The name of any library's type, or of a type's name."""
    return getattr(dtype, "__name__", str(dtype)).rsplit(".", 1)[-1]


@cache
def promote(name: str, *dtypes: str) -> str:
    """MLX's common type, which must be a float of at most 32 bits."""
    floats = {dtype for dtype in dtypes if "int" not in dtype and dtype != "bool"}
    if not floats or not floats.issubset(FLOATS):
        found = " and ".join(dict.fromkeys(dtypes))
        raise ValueError(f"{name} must be float32, float16 or bfloat16, not {found}")
    return floats.pop() if len(floats) == 1 else "float32"


def refuse_stream(stream: object) -> None:
    if stream is not None:
        raise ValueError("stream must be None: a call runs where its arrays are, on the current stream")
