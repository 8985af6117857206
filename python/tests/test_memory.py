"""Prepared weights lie in a tensor, which torch handles like any other, and which is refilled in place."""

import copy
import gc
import io
import weakref

import pytest
import torch
from common import needs_cuda
from flatmul.torch import QuantizedLinear, quantize_model, update_weights
from models import COVERED, TOKENS, build
from torch import nn

pytestmark = pytest.mark.usefixtures("no_grad")


def layer_on(device, dtype=torch.float32):
    return QuantizedLinear.from_linear(nn.Linear(256, 128, bias=False, device=device, dtype=dtype))


def test_torch_counts_and_frees_the_weights(device):
    layer = layer_on(device)
    layer(torch.randn(256, device=device))
    (memory,), stored = layer.buffers(), sum(own.nbytes for own in layer.state_dict().values())
    assert stored <= memory.nbytes < stored + 2048
    storage = weakref.ref(memory.untyped_storage())
    del memory
    gc.disable()
    layer.to("meta")
    gc.enable()
    assert storage() is None


def test_the_tensor_is_all_that_an_operation_needs(device):
    layer, other, x = layer_on(device), layer_on(device), torch.randn(3, 256, device=device)
    wanted, moved = layer(x), {name: own.clone() for name, own in layer.named_buffers()}
    assert torch.equal(torch.func.functional_call(other, moved, x), wanted)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), wanted)
    # These weights are too large for the arithmetic that the others have.
    huge = QuantizedLinear.from_floats(layer.weight * 2.0**110)
    other(x.bfloat16())
    other.prepared.memory.copy_(huge.prepared.memory)
    assert torch.equal(other(x.bfloat16()), huge(x.bfloat16()))


def test_shared_memory_and_an_empty_layer():
    layer, x = layer_on("cpu"), torch.randn(3, 256)
    wanted, state = layer(x), copy.deepcopy(layer.state_dict())
    assert layer.share_memory().prepared.memory.is_shared() and torch.equal(layer(x), wanted)
    layer.to("meta").to_empty(device="cpu").prepared.memory.zero_()
    with pytest.raises(ValueError, match="holds no prepared weights"):
        layer(x)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), wanted)


def test_a_pickle_has_stored_tensors_and_no_layout():
    layer, file = layer_on("cpu"), io.BytesIO()
    torch.save(layer, file)
    assert layer.state_dict()["weight"].numpy().tobytes() in file.getvalue()
    assert layer.prepared.memory[:4096].numpy().tobytes() not in file.getvalue()


@pytest.mark.parametrize("name", COVERED)
def test_an_updated_model_is_a_fresh_one_at_the_old_addresses(device, name):
    model, tokens = quantize_model(build(name).to(device)), TOKENS.to(device)
    addresses = [own.data_ptr() for own in model.buffers()]
    first, state, floats = model(tokens).logits, copy.deepcopy(model.state_dict()), build(name, seed=1)
    update_weights(model, floats.named_parameters())
    assert torch.equal(model(tokens).logits, quantize_model(floats.to(device))(tokens).logits)
    update_weights(model, state)
    assert torch.equal(model(tokens).logits, first)
    assert addresses == [own.data_ptr() for own in model.buffers()]
    assert torch.equal(copy.deepcopy(model)(tokens).logits, first)


@pytest.mark.parametrize("name", COVERED)
def test_floats_that_the_first_release_saved_for_other_layers_than_linear_ones_load_whole(name):
    floats = build(name, seed=1)
    for path, own in list(floats.named_modules()):
        if type(own) is nn.Linear:
            floats.set_submodule(path, QuantizedLinear.from_linear(own))
    model = quantize_model(build(name))
    fresh, before = copy.deepcopy(model.state_dict()), model(TOKENS).logits
    model.load_state_dict(floats.state_dict())
    torch.testing.assert_close(model(TOKENS).logits, floats(TOKENS).logits)
    model.load_state_dict(fresh)
    assert torch.equal(model(TOKENS).logits, before)


def test_an_update_that_does_not_fit_changes_nothing():
    model, new = quantize_model(build("llama")), build("llama", seed=1).state_dict()
    before, up = model(TOKENS).logits, "model.layers.0.mlp.up_proj."
    for name, tensor, error, words in [
        ("model.nrom.weight", torch.ones(64), KeyError, "no model.nrom.weight"),
        ("model.norm.weight", torch.ones(1), ValueError, r"must have shape \(64,\)"),
        (up + "weight", torch.ones(64, 128), ValueError, r"up_proj.weight must be torch.float32 \(64, 64\)"),
        (up + "weight", torch.full((64, 64), torch.nan), ValueError, "up_proj.weight holds a NaN"),
        (up + "scales", torch.ones(64, 1), ValueError, "up_proj.weight must be torch.uint32"),
    ]:
        with pytest.raises(error, match=words):
            update_weights(model, {**new, name: tensor})
    assert torch.equal(model(TOKENS).logits, before)


def test_a_gradient_through_weights_that_have_changed_since_is_refused():
    layer, x = layer_on("cpu"), torch.randn(256, requires_grad=True)
    with torch.enable_grad():
        total = layer(x).sum()
    update_weights(layer, {"weight": torch.randn(128, 256)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def captured(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return lambda: graph.replay() or result.clone()


@needs_cuda
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_captured_graph_gives_what_a_fresh_model_gives_after_an_update(name):
    model, floats = (build(name, seed).to("cuda", torch.bfloat16) for seed in range(2))
    tokens, mask = TOKENS.cuda(), torch.ones(2, 1, 7, 7, dtype=torch.bool, device="cuda").tril()
    quantize_model(model)
    replay = captured(lambda: model(tokens, attention_mask=mask, use_cache=False).logits)
    before = replay()
    update_weights(model, floats.state_dict())
    wanted = quantize_model(floats)(tokens).logits
    assert torch.equal(replay(), wanted) and not torch.equal(before, wanted)


@needs_cuda
def test_an_update_that_a_graph_in_float16_cannot_follow_is_refused():
    weight, x = torch.randn(128, 256, device="cuda"), torch.randn(3, 256, device="cuda").half()
    layer = QuantizedLinear.from_floats(weight)
    replay = captured(lambda: layer(x))
    update_weights(layer, {"weight": weight.flip(0)})
    assert torch.equal(replay(), QuantizedLinear.from_floats(weight.flip(0))(x))
    with pytest.raises(RuntimeError, match="recapture=True"):
        update_weights(layer, {"weight": 8 * weight})
    with pytest.raises(RuntimeError, match="recapture=True"):
        layer.load_state_dict(QuantizedLinear.from_floats(8 * weight).state_dict())
    with pytest.raises(RuntimeError, match="recapture=True"):
        layer.state_dict()["scales"].mul_(8)
    assert torch.equal(replay(), QuantizedLinear.from_floats(weight.flip(0))(x))
    update_weights(layer, {"weight": 8 * weight}, recapture=True)
    assert torch.equal(captured(lambda: layer(x))(), QuantizedLinear.from_floats(8 * weight)(x))


@needs_cuda
def test_a_load_that_would_move_weights_from_under_a_graph_is_refused():
    model, ids = build("llama").cuda(), TOKENS.cuda()
    floats = model.model.embed_tokens.state_dict()
    table = quantize_model(model).model.embed_tokens
    replay = captured(lambda: table(ids))
    before = replay()
    with pytest.raises(RuntimeError, match="another layout"):
        table.load_state_dict(floats)
    assert torch.equal(replay(), before) and torch.equal(table(ids), before)
