"""A change to a layer takes effect or raises, and what was saved loads."""

import copy
import io
from pathlib import Path

import flatmul
import pytest
import safetensors.torch
import torch
from flatmul.torch import QuantizedLinear, quantize_model
from torch import nn

pytestmark = pytest.mark.usefixtures("no_grad")
# Saved by release 0.1.0, with each model's output for `x`. Never write this file again.
SAVED = torch.load(Path(__file__).parent / "saved/state_dicts-0.1.0.pt")


@pytest.mark.parametrize("name", SAVED["models"])
def test_a_state_dict_of_the_first_release_loads_whole(device, name):
    saved = SAVED["models"][name]
    layers = {"proj": nn.Linear(64, 3), "kept": nn.Linear(64, 2, bias=False), "lm_head": nn.Linear(64, 5)}
    model = nn.ModuleDict(layers).to(device, saved["dtype"])
    quantize_model(model, **saved["options"], keep_float=lambda name: name == "kept")
    fresh = copy.deepcopy(model.state_dict())
    for state in saved["state_dict"], fresh, saved["state_dict"]:
        model.load_state_dict(state)
        assert list(model.state_dict()) == list(state)
        for key, tensor in model.state_dict().items():
            assert tensor.dtype == state[key].dtype and torch.equal(tensor.cpu(), state[key].cpu())
    y = torch.cat([layer(SAVED["x"].to(device)) for layer in model.values()], 1)
    torch.testing.assert_close(y.cpu(), saved["y"])


def layer_and_input(device, **options):
    linear = nn.Linear(128, 24, bias=False, device=device)
    return QuantizedLinear.from_linear(linear, **options), torch.randn(3, 128, device=device)


WRITES = [
    lambda scales: scales.mul_(2),
    lambda scales: scales.data.mul_(2),
    lambda scales: scales.detach().copy_(torch.ones_like(scales)),
    lambda scales: scales[3:5].zero_(),
    lambda scales: scales.unbind()[1].neg_(),
    lambda scales: scales.__setitem__(0, 1.0),
    lambda scales: torch.mul(scales, 2, out=scales),
    lambda scales: torch._foreach_mul_([scales], 2),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writing_a_state_dict_in_place_changes_the_layer(device, write, mode):
    layer, x = layer_and_input(device)
    planes = [plane.clone() for plane in layer.state_dict().values()]
    write(planes[1])
    with mode():
        write(layer.state_dict()["scales"])
    assert torch.equal(layer(x), QuantizedLinear(*planes)(x))


def test_a_state_dict_reaches_its_layer_until_that_changes_otherwise(device):
    layer, x = layer_and_input(device)
    before, state, older = layer(x), layer.state_dict(), layer.state_dict()
    for factor in 2, 4:
        state["scales"] *= 2
        state["biases"] *= 2
        assert torch.equal(layer(x), factor * before)
        layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="take a new state_dict"):
        older["scales"].mul_(2)
    with pytest.raises(ValueError, match="read-only"):
        layer.cpu().state_dict()["scales"].numpy()[0] = 0


def test_copies_of_a_state_dict_are_plain_tensors(device):
    layer, x = layer_and_input(device)
    before, state, file = layer(x), layer.state_dict(), io.BytesIO()
    torch.save(state, file)
    for other in [
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(state)),
        copy.deepcopy(state),
        {name: tensor.clone() for name, tensor in state.items()},
    ]:
        assert type(other["scales"]) is torch.Tensor and torch.equal(
            other["scales"].cpu(), state["scales"].cpu()
        )
        other["scales"].zero_()
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_a_layers_weight_can_be_read_and_not_changed(device, mode):
    layer, x = layer_and_input(device, mode=mode)
    before, floats = (
        layer(x),
        flatmul.dequantize(*layer.state_dict().values(), mode=mode, dtype=torch.float32),
    )
    assert torch.equal(layer.weight, floats) and torch.equal(x @ layer.weight.T, x @ floats.T)
    for change in [
        *(lambda write=write: write(layer.weight) for write in WRITES),
        lambda: setattr(layer.weight, "data", floats),
        lambda: setattr(layer, "weight", nn.Parameter(floats)),
        lambda: setattr(layer, "scales", floats),
        lambda: setattr(layer, "bits", 8),
    ]:
        with pytest.raises((RuntimeError, AttributeError), match="load_state_dict"):
            change()
    assert torch.equal(layer(x), before)
    assert layer.half().weight.dtype == torch.float16
