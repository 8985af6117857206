"""Norms and activations on our kernels, in the place of a model's own."""

import torch
from torch import Tensor, nn

from . import _rowwise


class Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return _rowwise.activate(x, self.name)


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, adds_one: bool) -> None:
        """With `adds_one`, as in Gemma, the factor is `1 + weight`."""
        super().__init__()
        self.weight, self.variance_epsilon, self.adds_one = weight, eps, adds_one

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.adds_one:
            return _rowwise.norm(x, weight.float() + 1, self.variance_epsilon)
        return (_rowwise.norm if x.dtype == weight.dtype else _rowwise.rms_norm)(
            x, weight, self.variance_epsilon
        )


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.float()
        return _rowwise.layer_norm(x, self.weight, self.bias, self.eps)
