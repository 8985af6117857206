"""Random weights for vLLM's `--load-format dummy`, with which training loops start before they send their own."""

import torch

from .._scheme import Scheme
from ..torch._prepared import layout_of
from ..torch._stored import Stored
from ._matrix import Matrix
from ._options import Options

# Of a scale. MX and NVFP4 formats keep theirs as a byte: 2^-8 in E8M0 and in E4M3.
_SCALE, _SCALE_BYTES = 2**-8, {"mxfp4": 119, "mxfp8": 111, "nvfp4": 2}


def check(options: Options) -> None:
    if options.checkpoint is not None:
        raise NotImplementedError(
            "flatmul has no --load-format dummy for a quantized checkpoint, since only its tensors tell each layer's format"
        )


def random_part(matrix: Matrix, index: int) -> Stored:
    """In the format that the part's floats would get."""
    part, generator = matrix.parts[index], torch.Generator().manual_seed(index)
    scheme: Scheme | None = part.scheme
    tensors = {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for name, (shape, dtype) in layout_of(scheme, (part.height, matrix.width), matrix.like.dtype).items()
    }
    if scheme is None:
        tensors["weight"].normal_(0, 0.02, generator=generator)
        return None, tensors
    # No byte is E4M3's NaN.
    tensors["weight"].view(torch.uint8).random_(generator=generator).bitwise_and_(
        0xF7 if scheme.mode == "mxfp8" else 0xFF
    )
    if scheme.mode == "affine":
        tensors["scales"].fill_(_SCALE * 16 / 2**scheme.bits)
        tensors["biases"].fill_(-8 * _SCALE)
    else:
        tensors["scales"].fill_(_SCALE_BYTES[scheme.mode])
    return scheme, tensors
