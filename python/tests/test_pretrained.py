"""`from_pretrained` and `save_pretrained`."""

import json
from pathlib import Path

import flatmul
import pytest
import torch
from flatmul.torch import FlatmulConfig, QuantizedLinear, QuantizedWeights, quantize_model
from models import COVERED, TOKENS, build
from safetensors.torch import load_file, save_file
from test_checkpoints import CONFIGS, X, layer
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.usefixtures("no_grad")


def load(folder, device="cpu", **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, device_map=device, **options
    )
    assert not any(report.values())
    return model


def write(folder, config, quantization, tensors):
    config.save_pretrained(folder)
    (folder / "config.json").write_text(
        json.dumps({**json.loads((folder / "config.json").read_text()), **quantization})
    )
    save_file({name: own.clone().contiguous() for name, own in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("name", COVERED)
def test_a_model_is_quantized_as_it_loads_and_what_is_saved_loads_again(device, name, tmp_path):
    model, tokens = build(name), TOKENS.to(device)
    model.save_pretrained(tmp_path / "floats")
    quantize_model(model.to(device), 32, 3, keep_float=lambda name: name.endswith(("o_proj", "attn.c_proj")))
    wanted, config = model(tokens).logits, FlatmulConfig(32, 3, keep_float=["o_proj", "attn.c_proj"])
    loaded = load(tmp_path / "floats", device, quantization_config=config)
    assert torch.equal(loaded(tokens).logits, wanted)
    for own, options in (model, {}), (loaded, {"quantization_config": FlatmulConfig()}):
        own.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
        again = load(tmp_path / "saved", device, **options)
        assert (
            torch.equal(again(tokens).logits, wanted)
            and again.get_memory_footprint() == model.get_memory_footprint()
        )


def test_no_kernel_is_fetched_from_the_hub_and_those_of_a_float_model_are_dropped(tmp_path, monkeypatch):
    build("llama").save_pretrained(tmp_path)
    assert not quantize_model(load(tmp_path, use_kernels=True)).use_kernels
    monkeypatch.setattr("transformers.modeling_utils.kernelize", pytest.fail)
    assert not load(tmp_path, quantization_config=FlatmulConfig()).train().use_kernels


def test_floats_of_another_shape_are_reported_as_transformers_does(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    options = {"quantization_config": FlatmulConfig(), "vocab_size": 60}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)
    assert model(TOKENS).logits.shape == (2, 7, 60)


def test_only_one_float_matrix_is_held_at_a_time(tmp_path, monkeypatch):
    build("mixtral").save_pretrained(tmp_path)
    held, finish = [], flatmul.torch._pretrained.FlatmulQuantizer.postprocess_model

    def spy(quantizer, model):
        held.extend(own.untyped_storage().nbytes() for own in model.parameters() if own.ndim > 1)
        return finish(quantizer, model)

    monkeypatch.setattr(flatmul.torch._pretrained.FlatmulQuantizer, "postprocess_model", spy)
    load(tmp_path, quantization_config=FlatmulConfig())
    assert set(held) == {4}


def test_a_folder_that_the_first_release_wrote_for_mlx_lm_loads_whole():
    folder = Path(__file__).parents[2] / "crates/flatmul-cli/tests/written-by-0.1.0"
    model = load(folder, quantization_config=FlatmulConfig())
    state, saved = model.state_dict(), load_file(folder / "model.safetensors")
    assert any("switch_mlp" in name for name in saved)
    for name, tensor in saved.items():
        ours = name.replace("switch_mlp.down", "experts.down")
        for half, projection in enumerate(["gate", "up"]):
            if f"switch_mlp.{projection}" in name:
                state[ours] = state[name.replace(f"switch_mlp.{projection}", "experts.gate_up")].chunk(2, 1)[
                    half
                ]
        assert state[ours].dtype == tensor.dtype and torch.equal(state[ours], tensor)
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_each_tools_layout_loads_and_is_saved_with_its_makers_weights(device, name, tmp_path):
    (tensors, product), model = layer(name), build("llama", hidden_size=256, intermediate_size=32)
    state, path = model.state_dict(), "model.layers.0.mlp.up_proj"
    del state[f"{path}.weight"], state["lm_head.weight"]
    write(
        tmp_path,
        model.config,
        {"quantization_config": CONFIGS[name]},
        state | {f"{path}.{key}": own for key, own in tensors.items()},
    )
    loaded = load(tmp_path, device, quantization_config=FlatmulConfig())
    loaded.save_pretrained(tmp_path / "saved")
    again, x = load(tmp_path / "saved", device), X.to(device, copy=True).requires_grad_()
    assert torch.equal(again(TOKENS.to(device)).logits, loaded(TOKENS.to(device)).logits)
    for up in (
        loaded.get_submodule(path),
        again.get_submodule(path),
        QuantizedLinear.from_checkpoint(tensors, CONFIGS[name]).to(device),
    ):
        with torch.enable_grad():
            y = up(x)
            (gradient,) = torch.autograd.grad(y.sum(), x)
        assert (y.cpu() - product).norm() < 1e-6 * product.norm()
        torch.testing.assert_close(gradient, up(torch.eye(256, device=device)).sum(1))


def test_experts_that_another_tool_keeps_apart_are_stacked(tmp_path):
    model, config = build("mixtral"), {"quant_method": "fp8", "weight_block_size": [32, 32]}
    model.save_pretrained(tmp_path)
    state, rounded = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in state if ".experts." in name]:
        scales = torch.rand(2, 2) + 0.5
        state[name], state[f"{name}_scale_inv"] = state[name].to(torch.float8_e4m3fn), scales
        rounded[name] = state[name].float() * scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
    write(
        tmp_path / "floats",
        model.config,
        {},
        {name: rounded.get(name, own) for name, own in state.items() if "scale" not in name},
    )
    write(tmp_path, model.config, {"quantization_config": config}, state)
    loaded = load(tmp_path, quantization_config=FlatmulConfig())
    assert loaded.model.layers[0].mlp.experts.down_proj.mode == "fp8"
    torch.testing.assert_close(loaded(TOKENS).logits, load(tmp_path / "floats")(TOKENS).logits)


def test_each_expert_keeps_its_own_act_order(device):
    name = next(name for name in CONFIGS if CONFIGS[name].get("desc_act"))
    (first, _), config = layer(name), CONFIGS[name]
    layers = [
        first,
        {**first, "g_idx": first["g_idx"].sort().values},
        {**first, "g_idx": first["g_idx"].flip(0)},
    ]
    stack, other = (
        QuantizedWeights.from_checkpoint(own, config).to(device) for own in (layers, layers[::-1])
    )
    other.load_state_dict(stack.state_dict())
    x, ids = X.to(device, copy=True).requires_grad_(), torch.tensor([[2, 0, 1]], device=device)
    with torch.enable_grad():
        y = flatmul.torch.gather(x[None], QuantizedWeights.fuse(other, stack), ids)[0]
        alone = [QuantizedLinear.from_checkpoint(layers[own], config).to(device)(x) for own in (2, 0, 1)]
        wanted = torch.stack(alone).repeat(1, 2)
        torch.testing.assert_close(y, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), x) for own in (y, wanted)))


def test_siblings_keep_their_own_global_scales_when_fused_and_saved():
    (first, _), config = layer("modelopt-nvfp4"), CONFIGS["modelopt-nvfp4"]
    parts = [
        QuantizedWeights.from_checkpoint({**first, "weight_scale_2": n * first["weight_scale_2"]}, config)
        for n in (1, 2)
    ]
    fused, other = QuantizedLinear.fuse(*parts), QuantizedLinear.fuse(*parts[::-1])
    other.load_state_dict(fused.state_dict())
    assert torch.equal(other(X), torch.cat([flatmul.torch.linear(X, own) for own in parts]))


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path):
    model = quantize_model(build("llama"))
    model.save_pretrained(tmp_path)
    state, path = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj"
    settings = {"quantization": model.config.quantization, "quantization_config": model.config.quantization}
    for changed, words in [
        (
            {name: own for name, own in state.items() if name != f"{path}.biases"},
            "up_proj: affine weights need biases",
        ),
        (
            {name: own[:32] if path in name else own for name, own in state.items()},
            r"up_proj has shape \(32, 64\)",
        ),
        ({**state, "model.norm.scales": torch.ones(1)}, "model.norm, for which flatmul has no layer"),
    ]:
        write(tmp_path, model.config, settings, changed)
        with pytest.raises((ValueError, NotImplementedError), match=words):
            load(tmp_path, quantization_config=FlatmulConfig())
