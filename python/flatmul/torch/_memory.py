"""Prepared weights in a tensor of bytes.

The tensor describes itself, so whatever torch does with it, a copy too, an operation needs nothing else:

    prepared weights | zeros | a description, as JSON | its length, in 8 bytes

Reading that takes a wait on a GPU. So what was read is kept on the tensor's storage, until torch counts a write.
"""

import bisect
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from .._arrays import torch_on
from .._scheme import as_matrix
from .._weights import Form, Weights, wrap

if TYPE_CHECKING:
    from .._native import Piece

PLANES = ("weight", "scales", "biases")
"""The stored tensors that MLX has."""
EXTRAS = ("order", "row_factors")
"""Those of other tools' layers: the input that each column meets under act-order (for each expert), and each row's global scale."""

_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "u32": torch.uint32,
    "u8": torch.uint8,
}
SHORT_NAMES = {dtype: name for name, dtype in _TYPES.items()}


@dataclass
class _Opened:
    weights: Weights
    description: bytes
    version: int | None
    # The type of x and the precision of each product that a CUDA graph has captured, with the weights that it ran on.
    captured: dict[tuple[torch.dtype, str | None], Weights] = field(default_factory=dict)


def _version(memory: Tensor) -> int | None:
    return None if memory.is_inference() else memory._version


def _description(memory: Tensor) -> bytes:
    length = int.from_bytes(memory[-8:].cpu().numpy().tobytes(), "little")
    text = memory[-8 - length : -8].cpu().numpy().tobytes() if 0 < length < len(memory) else b""
    if not text.startswith(b'{"stack"'):
        raise ValueError("this tensor holds no prepared weights; after to_empty, load the layer's state_dict")
    return text


def _open(memory: Tensor, description: bytes) -> _Opened:
    arrays, known = torch_on(memory.device), json.loads(description)
    native = _native.reopen(arrays.device, known["weights"], arrays.lend_output(memory))
    (name, rows, columns), stack = native.describe(), tuple(known["stack"])
    form = Form(None, [], True, [], stack, rows // math.prod(stack), columns, name)
    return _Opened(wrap(native, arrays, [form], None), description, _version(memory))


def _all_opened(memory: Tensor) -> dict[int, _Opened]:
    """Those of the tensor's storage, by address. They do not keep it alive, and so are freed with it."""
    return vars(memory.untyped_storage()).setdefault("_flatmul", {})


def _opened(memory: Tensor, description: bytes | None = None) -> _Opened:
    known = _all_opened(memory).get(memory.data_ptr())
    if known is not None and known.version == _version(memory) and description is None:
        return known
    description = description or _description(memory)
    if known is None or known.description != description:
        captured = known.captured if known else {}
        known = _all_opened(memory)[memory.data_ptr()] = _open(memory, description)
        known.captured = captured
    known.version = _version(memory)
    return known


def opened(memory: Tensor) -> Weights:
    """The weights in `memory`. Use them only while that is held."""
    return _opened(memory).weights


def opened_for(memory: Tensor, x: Tensor, precision: str | None) -> Weights:
    """`opened`, for a product with `x`, or for a lookup of those ids."""
    known = _opened(memory)
    if x.is_cuda and torch._C._cuda_isCurrentStreamCapturing():
        known.captured[x.dtype, precision] = known.weights
    return known.weights


def _runs(
    rows: int, factors: Tensor | None, order: Tensor | None
) -> list[tuple[int, float | None, list[int] | None]]:
    """Cuts the rows where their factor changes, and between experts that have orders."""
    orders = [None] if order is None else as_matrix(order).tolist()
    if factors is None:
        return [(rows // len(orders), None, own) for own in orders]
    pairs = zip(factors.reshape(len(orders), -1).tolist(), orders, strict=True)
    return [(len(list(run)), factor, own) for each, own in pairs for factor, run in itertools.groupby(each)]


def prepare(format: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Prepares stored tensors of `format`. A "weight" of floats alone is quantized to it first."""
    weight, order, factors = (tensors.get(name) for name in ("weight", *EXTRAS))
    assert weight is not None
    arrays, stack, memory = torch_on(weight.device), weight.shape[:-2], weight
    runs = _runs(math.prod(weight.shape[:-1]), factors, order)
    # By the bounds of `Weights::description`. The size does not depend on the values of a usual layer's factors.
    orders = 0 if order is None else len(runs) * order.shape[-1]
    room = 1024 + 32 * max(len(runs), 4 * math.prod(stack)) + 9 * orders

    def allocate(size: int) -> Any:
        nonlocal memory
        # Writes to a tensor that was made in inference mode could not be seen.
        with torch.inference_mode(False):
            memory = torch.empty(size + room, dtype=torch.uint8, device=weight.device)
        return arrays.lend_output(memory)

    planes = [
        arrays.lend(as_matrix(tensors[name].detach()).contiguous()) for name in PLANES if name in tensors
    ]
    arrays.wait()
    described = _native.prepare_planes(arrays.device, format, planes, runs, allocate)
    description = json.dumps({"stack": stack, "weights": described}).encode()
    end = description.rjust(room - 8, b"\0") + len(description).to_bytes(8, "little")
    memory[-room:] = torch.frombuffer(bytearray(end), dtype=torch.uint8)
    _opened(memory, description)
    return memory


def tensors_of(pieces: Sequence["Piece"], stack: Sequence[int] = ()) -> dict[str, Tensor]:
    """The stored tensors of rows that lie one after the other, on the CPU."""
    tensors = {}
    for name, parts in zip(PLANES, zip(*(piece[1] for piece in pieces), strict=True), strict=False):
        dtype, (_, width), _ = parts[0]
        data = parts[0][2] if len(parts) == 1 else bytearray().join(part[2] for part in parts)
        flat = torch.frombuffer(data, dtype=_TYPES[dtype]) if data else torch.empty(0, dtype=_TYPES[dtype])
        tensors[name] = flat.view(*stack, len(flat) // width // math.prod(stack), width)
    if given := next((piece[3] for piece in pieces if piece[3]), None):
        # An expert has the order of the piece that holds its first row.
        ends = list(itertools.accumulate(piece[1][0][1][0] for piece in pieces))
        firsts = range(0, ends[-1], ends[-1] // math.prod(stack))
        orders = [pieces[bisect.bisect(ends, first)][3] or range(len(given)) for first in firsts]
        tensors["order"] = torch.tensor(orders, dtype=torch.int32, device="cpu").view(*stack, -1)
    if any(piece[2] != 1 for piece in pieces):
        factors = [
            torch.full([piece[1][0][1][0]], piece[2], dtype=torch.float32, device="cpu") for piece in pieces
        ]
        tensors["row_factors"] = torch.cat(factors).view(*stack, -1)
    return tensors


def export(memory: Tensor) -> dict[str, Tensor]:
    """The stored tensors, on the CPU."""
    weights = opened(memory)
    weights._arrays.wait()
    return tensors_of(_native.export_planes(weights._native), weights.shape[:-2])


def is_captured(memory: Tensor) -> bool:
    """Whether a CUDA graph may hold its address."""
    known = _all_opened(memory).get(memory.data_ptr())
    return bool(known and known.captured)


def stale_products(memory: Tensor, new: Tensor) -> list[torch.dtype]:
    """The types of x of the captured products that would be wrong if `new` took the place of `memory`'s bytes."""
    known = _all_opened(memory).get(memory.data_ptr())
    return [
        dtype
        for (dtype, precision), old in (known.captured.items() if known else ())
        if dtype.is_floating_point
        and not old._native.can_refill(opened(new)._native, SHORT_NAMES[dtype], precision)
    ]


def refill(memory: Tensor, new: Tensor) -> None:
    """Copies `new`, which has the same size, to `memory`."""
    stale = stale_products(memory, new)
    # A product reads its weights before the work ahead of it has ended, so the copy overlaps none.
    if memory.is_cuda:
        torch.cuda.synchronize(memory.device)
    memory.copy_(new)
    torch_on(memory.device).wait()
    known = _opened(memory, _opened(new).description)
    known.captured = {key: old for key, old in known.captured.items() if key[0] not in stale}
