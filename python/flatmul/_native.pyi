from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# A NumPy array or a DLPack capsule.
Lent: TypeAlias = Any
Stream: TypeAlias = tuple[int, Callable[[int], Lent]] | None
# The count of experts, their ids, those of the inputs, and the count of rows.
Routing: TypeAlias = tuple[int, Lent, Lent | None, Lent | None] | None
# The elements, any scales and biases, and the scale of FP8.
LentCache: TypeAlias = tuple[Lent, Sequence[Lent] | None, float]
# A weight and an epsilon.
Norm: TypeAlias = tuple[Lent, float] | None
# The format; the type, shape and bytes of each array; the global factor; and the order.
Piece: TypeAlias = tuple[str, list[tuple[str, list[int], bytearray]], float, list[int] | None]

VERSION: str

class Device:
    def __init__(self, gpu: int | None, threads: int | None) -> None: ...
    def check_indices(self) -> None: ...

class Adapter:
    def __init__(self) -> None: ...
    def new_remarks(self) -> list[str]: ...

class Weights:
    def __init__(
        self,
        device: Device,
        format: str,
        arrays: Sequence[Lent],
        global_scales: Sequence[float | None],
        transposed: bool,
        stream: Stream,
        adapter: Adapter | None,
    ) -> None: ...
    @staticmethod
    def fuse(parts: Sequence[Weights], stream: Stream) -> Weights: ...
    @staticmethod
    def of_checkpoint(
        device: Device,
        config: str,
        layers: Sequence[dict[str, tuple[str, list[int], bytes]]],
        stream: Stream,
        adapter: Adapter | None,
    ) -> Weights: ...
    def describe(self) -> tuple[str, int, int]: ...
    def export(self, sibling: int, outputs: Sequence[Lent]) -> None: ...
    def can_refill(self, new: Weights, dtype: str, precision: str | None) -> bool: ...
    def lookup(self, ids: Lent, y: Lent, stream: Stream) -> None: ...
    def matmul(
        self,
        x: Lent,
        y: Lent,
        bias: Lent | None,
        precision: str | None,
        routing: Routing,
        stream: Stream,
    ) -> None: ...

def multiply_unprepared(
    device: Device,
    weights: tuple[str, Sequence[Lent], Sequence[float | None]],
    x: Lent,
    y: Lent,
    precision: str | None,
    ids: tuple[Lent, Lent | None] | None,
) -> None: ...
def multiply_dense(
    device: Device, x: Lent, w: Lent, bias: Lent | None, y: Lent, precision: str | None, stream: Stream
) -> None: ...
def multiply_fused(
    weights: Weights,
    x: Lent,
    y: Lent,
    bias: Lent | None,
    norm: Norm,
    epilogue: str,
    heads: tuple[
        Sequence[int], Norm, tuple[Lent, Lent, bool] | None, tuple[LentCache, LentCache, Lent] | None
    ]
    | None,
    precision: str | None,
    next: Weights | None,
    stream: Stream,
) -> None: ...
def attention(
    device: Device,
    qkv: tuple[Lent, LentCache, LentCache],
    outputs: tuple[Lent, Lent | None],
    scores: Sequence[Lent | None],
    numbers: Sequence[Lent | None],
    options: tuple[float, str, int | None, float | None, str | None, int, str, int],
    stream: Stream,
) -> None: ...
def append(
    device: Device,
    x: Lent,
    cache: LentCache,
    layout: str,
    slots: Lent | None,
    numbers: Sequence[Lent | None],
    stream: Stream,
) -> None: ...
def short_convolution(
    device: Device,
    inputs: Sequence[Lent],
    sequences: Sequence[Lent],
    outputs: Sequence[Lent],
    silu: bool,
    stream: Stream,
) -> None: ...
def delta_rule(
    device: Device,
    inputs: Sequence[Lent],
    sequences: Sequence[Lent],
    outputs: Sequence[Lent],
    rollback: tuple[Lent, Sequence[Lent]] | None,
    tiled: bool,
    stream: Stream,
) -> None: ...
def hadamard(
    device: Device, inputs: Sequence[Lent], y: Lent, block: int, inverse: bool, stream: Stream
) -> None: ...
def read_layer(config: str, layer: dict[str, tuple[str, list[int], bytes]]) -> Piece: ...
def export_planes(weights: Weights) -> list[Piece]: ...
def prepare_planes(
    device: Device,
    format: str,
    arrays: Sequence[Lent],
    runs: Sequence[tuple[int, float | None, Sequence[int] | None]],
    allocate: Callable[[int], Lent],
) -> str: ...
def reopen(device: Device, description: str, memory: Lent) -> Weights: ...
def quantize(
    device: Device, format: str, floats: Lent, global_scale: float | None, outputs: Sequence[Lent]
) -> None: ...
def dequantize(
    device: Device, format: str, arrays: Sequence[Lent], global_scale: float | None, output: Lent
) -> None: ...
def fingerprint(device: Device, arrays: Sequence[Lent]) -> list[int]: ...
def rowwise(
    device: Device,
    name: str,
    inputs: Sequence[Lent],
    outputs: Sequence[Lent],
    scalars: Sequence[float],
    stream: Stream,
) -> None: ...
def requantize(
    device: Device, x: Lent, format: str, global_scale: Lent | None, y: Lent, stream: Stream
) -> None: ...
def is_versioned(capsule: object) -> bool: ...
def retag(capsule: object, floats: bool) -> bool: ...
def finish_calls() -> None: ...
def resume_calls(is_child: bool) -> None: ...
