"""Whole models under autograd, and LoRA through peft."""

import copy
import io

import peft
import pytest
import torch
import transformers
from flatmul.torch import DenseLinear, quantize_model
from models import COVERED, TOKENS, build, rounded_copy, with_cache

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    )
    return peft.get_peft_model(model, config).eval()


def gradients(model, tokens, **inputs):
    output = model(tokens, labels=tokens, **inputs)
    trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
    return output.logits, dict(
        zip(trained, torch.autograd.grad(output.loss, list(trained.values())), strict=True)
    )


def assert_same_gradients(ours, theirs):
    """Within the ceiling of `exact`."""
    ours, theirs = (torch.cat([own[name].flatten() for name in ours]) for own in (ours, theirs))
    assert (ours - theirs).norm() <= 1e-5 * theirs.norm() and theirs.any()


@pytest.mark.parametrize("name", COVERED)
def test_a_models_gradients_are_those_of_the_dequantized_model(device, name):
    model, tokens = build(name).to(device), TOKENS.to(device)
    reference, real = rounded_copy(model), torch.ones_like(tokens)
    real[1, 5:] = 0
    (logits, ours), (_, theirs) = (gradients(own, tokens, attention_mask=real) for own in (model, reference))
    assert_same_gradients(ours, theirs)
    with torch.no_grad():
        assert torch.equal(model(tokens, attention_mask=real).logits, logits)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_text"])
def test_lora_works_before_and_after_quantizing(device, name):
    tokens, model = TOKENS.to(device), build(name).to(device)
    before = quantize_model(adapted(copy.deepcopy(model)))
    reference, after = adapted(rounded_copy(model)), adapted(model)
    found = [gradients(own, tokens) for own in (before, after, reference)]
    assert torch.equal(found[0][0], found[1][0]) and list(found[0][1]) == list(found[1][1]) == list(
        found[2][1]
    )
    for own, (_, ours) in zip((before, after), found, strict=False):
        assert_same_gradients(ours, found[2][1])
        assert all(type(own.get_submodule(key.removesuffix(".weight"))) is DenseLinear for key in ours)


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", torch.float32), ("llama", torch.bfloat16), ("qwen3_5_text", torch.bfloat16)]
)
def test_a_sampler_has_its_trainers_bits_after_each_update(device, name, dtype):
    model, tokens = adapted(quantize_model(build(name).to(device, dtype))), TOKENS.to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, fused=True), []
    model.gradient_checkpointing_enable()
    for _ in range(3):
        with torch.no_grad():
            cache = with_cache(model.get_base_model(), transformers.DynamicCache(config=model.config))
            sampled = torch.cat([model.eval()(own, **cache).logits for own in tokens[:1].split(1, 1)], 1)
        output = model.train()(tokens, labels=tokens, use_cache=False)
        assert torch.equal(output.logits[:1], sampled)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(output.loss.item())
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hook_on_an_adapter_is_called_and_changes_no_bit(device, dtype):
    """Without hooks, a layer and its adapter run as one node."""
    model, tokens, calls = (
        adapted(quantize_model(build("gpt2").to(device, dtype)), lora_alpha=5),
        TOKENS.to(device),
        [],
    )
    logits, joined = gradients(model, tokens)
    for name in joined:
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(lambda *_: calls.append(0))
    hooked, apart = gradients(model, tokens)
    assert torch.equal(hooked, logits) and len(calls) == len(joined)
    if dtype == torch.float32:
        assert_same_gradients(joined, apart)


@torch.no_grad()
def test_adapters_are_saved_loaded_switched_and_not_merged(tmp_path):
    base, model = quantize_model(build("llama")), adapted(quantize_model(build("llama")))
    wanted, file = model(TOKENS).logits, io.BytesIO()
    with model.disable_adapter():
        assert torch.equal(model(TOKENS).logits, base(TOKENS).logits) and not torch.equal(
            base(TOKENS).logits, wanted
        )
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    loaded.load_adapter(tmp_path, "second")
    loaded.set_adapter("second")
    torch.save(loaded, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(TOKENS).logits, wanted) and torch.equal(again(TOKENS).logits, wanted)
    with pytest.raises(NotImplementedError, match="merge it into the float model"):
        loaded.merge_and_unload()


@pytest.mark.parametrize("first", [True, False])
def test_a_layer_can_be_trained_whole(first):
    model, options = (
        build("mixtral"),
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
    )
    model = quantize_model(adapted(model, **options)) if first else adapted(quantize_model(model), **options)
    found = [own for name, own in gradients(model, TOKENS)[1].items() if "modules_to_save" in name]
    assert len(found) == 2 and all(own.any() for own in found)


def test_experts_that_peft_adapts_stay_floats_and_are_reported():
    model = adapted(build("mixtral"), target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.warns(UserWarning, match="stay floats: .*MixtralExperts"):
        quantize_model(model)
    assert all(own.any() for own in gradients(model, TOKENS)[1].values())
