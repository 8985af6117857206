"""`prepare` on layers that other tools have quantized. tools/compare_quantized.py made them."""

import json
from pathlib import Path

import flatmul
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

FILE = Path(__file__).parents[2] / "crates/flatmul-llm/tests/quantized.safetensors"
with safe_open(FILE, "pt") as file:
    CONFIGS = {name: json.loads(text) for name, text in file.metadata().items()}
TENSORS = load_file(FILE)
X = torch.arange(256).double().sin().float()


def layer(name):
    own = {key.removeprefix(f"{name}."): own for key, own in TENSORS.items() if key.startswith(f"{name}.")}
    return own, own.pop("product")


def as_numpy(tensor):
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return tensor.numpy() if narrow is None else tensor.float().numpy().astype(narrow)


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_each_layout_has_its_makers_weights(name):
    tensors, product = layer(name)
    weights = flatmul.prepare(tensors, quantization_config=CONFIGS[name])
    assert weights.shape == (32, 256)
    assert (weights.matmul(X) - product).norm() < 1e-6 * product.norm()
    arrays = {key: as_numpy(own) for key, own in tensors.items()}
    same = flatmul.prepare(arrays, quantization_config=CONFIGS[name]).matmul(X.numpy())
    assert np.array_equal(same, weights.matmul(X))
    assert torch.equal(flatmul.fuse(weights, weights).matmul(X), weights.matmul(X).repeat(2))


def test_weights_outlive_those_that_are_prepared_after_them(device):
    """On CUDA their memory comes from torch, as does the scratch that calls share."""
    (tensors, product), x = layer("awq"), X.to(device)
    floats = torch.randn(32, 256, device=device)
    read = flatmul.prepare(
        {key: own.to(device) for key, own in tensors.items()}, quantization_config=CONFIGS["awq"]
    )
    dense = flatmul.prepare(floats)
    fused = flatmul.fuse(dense, dense)
    flatmul.prepare(torch.zeros(4, 32, 256, device=device))
    for weights, wanted in (read, product.to(device)), (dense, floats @ x), (fused, (floats @ x).repeat(2)):
        assert (weights.matmul(x) - wanted).norm() < 1e-5 * wanted.norm()


def test_each_expert_has_its_own_global_scale():
    (first, _), config = layer("modelopt-nvfp4"), CONFIGS["modelopt-nvfp4"]
    second = {**first, "weight_scale_2": 2 * first["weight_scale_2"]}
    experts = flatmul.prepare([first, second], quantization_config=config)
    assert repr(experts) == "Weights((2, 32, 256), nvfp4, cpu)"
    (y,) = experts.gather(X[None], torch.tensor([[1, 0]]))
    assert torch.equal(y[0], 2 * y[1])
    assert torch.equal(y[1], flatmul.prepare(first, quantization_config=config).matmul(X))


def test_refusals_name_their_cause():
    (tensors, _), config = layer("awq"), CONFIGS["awq"]
    for given, settings, error, words in [
        ({**tensors, "qzeros": None}, config, ValueError, "`qzeros` is missing"),
        ({**tensors, "scales": tensors["scales"].double()}, config, ValueError, "holds float64"),
        ({"weight": X[None]}, config, ValueError, "not quantized"),
        (tensors, {**config, "version": "gemv"}, NotImplementedError, "`gemv`"),
        (tensors, "awq", TypeError, "must be a dict"),
        (tensors["qweight"], config, TypeError, "dict of a layer's tensors"),
        (tensors, None, TypeError, "needs a quantization_config"),
    ]:
        with pytest.raises(error, match=words):
            flatmul.prepare(given, quantization_config=settings)
    with pytest.raises(TypeError, match="no other argument"):
        flatmul.prepare(tensors, bits=4, quantization_config=config)
    with pytest.raises(NotImplementedError, match="keep"):
        flatmul.prepare(tensors, quantization_config=config).export()
