"""`flatmul.torch`, on the CPU and on CUDA."""

import copy
import inspect
import io

import flatmul
import pytest
import torch
import transformers
from common import needs_cuda
from flatmul.torch import QuantizedLinear, attention, quantize_model, rms_norm
from torch import nn

# These models have a layer whose inputs are not whole groups.
pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:quantize_model covers")]


def layer_on(device, **options):
    return QuantizedLinear.from_linear(nn.Linear(128, 24, device=device), **options)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_the_state_dict_has_mlxs_layout_and_loads(device, mode):
    linear, x = nn.Linear(128, 24, device=device), torch.randn(3, 128, device=device)
    layer, other = QuantizedLinear.from_linear(linear, mode=mode), layer_on(device, mode=mode)
    state, planes = layer.state_dict(), flatmul.quantize(linear.weight.cpu(), mode=mode)
    assert list(state) == [*["weight", "scales", "biases"][: len(planes)], "bias"]
    assert all(torch.equal(saved.cpu(), plane) for saved, plane in zip(state.values(), planes, strict=False))
    dense = flatmul.dequantize(*list(state.values())[:-1], mode=mode, dtype=torch.float32)
    torch.testing.assert_close(layer(x), x @ dense.T + linear.bias)

    file = io.BytesIO()
    torch.save(state, file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(x), layer(x)) and torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_a_state_dict_that_does_not_fit_changes_nothing(device):
    layer, x = layer_on(device), torch.randn(128, device=device)
    before, state = layer(x), layer.state_dict()
    for changed, complaint in [
        (
            {**layer_on(device, bits=8).state_dict(), "bias": state["bias"]},
            r"weight must be torch.uint32 \(24, 16\)",
        ),
        ({"bias": state["bias"]}, "Missing key.*scales"),
        ({**state, "zeros": x}, "Unexpected key.*zeros"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            layer.load_state_dict(changed)
    assert torch.equal(layer(x), before)


def test_a_layer_moves_and_changes_type(device):
    layer, x = layer_on("cpu"), torch.randn(3, 128)
    wanted = layer(x)
    state = layer.to(device, torch.bfloat16).state_dict()
    assert [(own.dtype, own.device.type) for own in state.values()] == [
        (torch.uint32, device),
        *[(torch.bfloat16, device)] * 3,
    ]
    torch.testing.assert_close(layer(x.to(device, torch.bfloat16)).float().cpu(), wanted, atol=0.03, rtol=0)


def block_on(device):
    layer, weight = layer_on(device), torch.randn(128, device=device)

    def block(x):
        heads = layer(rms_norm(x, weight, 1e-5)).unflatten(-1, (3, 8)).transpose(0, 1)[None]
        return attention(heads, heads[:, :1], heads[:, 1:2], scale=0.3, mask="causal") * 2

    return block


def test_a_compiled_graph_gives_the_same_bits(device):
    block = block_on(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 2, 5:
        x = torch.randn(rows, 128, device=device)
        assert torch.equal(compiled(x), block(x))


@needs_cuda
def test_a_cuda_graph_gives_the_same_bits():
    block, x, graph = block_on("cuda"), torch.randn(5, 128, device="cuda"), torch.cuda.CUDAGraph()
    block(x)
    with torch.cuda.graph(graph):
        y = block(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, block(x))


MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},
}


def model_on(device, name, dtype=torch.float32):
    sizes = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(
        name, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15, **sizes, **MODELS[name]
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device, dtype).eval()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_keeps_its_floats_gives_transformers_logits(device, name):
    model, tokens = model_on(device, name), torch.randint(50, (3, 12), device=device)
    real = torch.ones_like(tokens)
    real[1, :4] = real[2, 7:] = 0
    wanted = model(tokens, attention_mask=real).logits[real == 1]
    quantize_model(model, keep_float=lambda _: True)
    assert not any(
        type(own) is nn.Linear or type(own).__name__.endswith(name[1:] + "RMSNorm") for own in model.modules()
    )
    torch.testing.assert_close(
        model(tokens, attention_mask=real).logits[real == 1], wanted, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_have_the_same_bits_in_a_pass_in_steps_and_in_a_padded_batch(device, name, dtype):
    model, tokens = quantize_model(model_on(device, name, dtype)), torch.randint(50, (2, 19), device=device)
    assert model.lm_head.state_dict()["weight"].dtype == torch.uint32
    own = tokens[:1, 3:]
    wanted = model(own).logits
    # transformers has renamed it.
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for cache in transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 40):
        steps = [model(piece, **{argument: cache}).logits for piece in own.split([3] + [1] * 13, 1)]
        assert torch.equal(torch.cat(steps, 1), wanted)
    real = torch.ones_like(tokens)
    real[0, :3] = 0
    padded = model(tokens, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits
    assert torch.equal(padded[:1, 3:], wanted)
