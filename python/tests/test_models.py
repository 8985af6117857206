"""`quantize_model` on models of many kinds: it works rightly, says what it left, or refuses and changes nothing."""

import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from flatmul.torch import QuantizedLinear, quantize_model
from models import CONFIGS, TOKENS, build, rounded_copy
from torch import nn
from torch.nn.utils import prune
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:quantize_model covers")]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("padding", [0, 2])
def test_a_model_gives_the_logits_of_its_dequantized_weights(device, name, padding):
    model, tokens = build(name).to(device), TOKENS.to(device)
    reference, real = rounded_copy(model), torch.ones_like(tokens)
    real[1, 7 - padding :] = 0
    inputs = {"attention_mask": real, **({"decoder_input_ids": tokens} if name == "t5" else {})}
    got, wanted = (own(tokens, **inputs).logits[real == 1] for own in (model, reference))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    options = {
        "attention_mask": real[:1],
        "max_new_tokens": 3,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
    }
    assert torch.equal(model.generate(tokens[:1], **options), reference.generate(tokens[:1], **options))


def test_torchs_own_encoder_runs(device):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 64, device=device)
    reference, padded = (
        rounded_copy(model),
        torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device),
    )
    got, wanted = (own(x, src_key_padding_mask=padded)[~padded] for own in (model, reference))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", [{}, {"bits": 2, "group_size": 32}, {"mode": "nvfp4"}])
def test_the_head_and_the_embedding_keep_8_bits_and_their_tie(tied, options):
    model = quantize_model(build("llama", tie_word_embeddings=tied), **options)
    assert model.model.layers[0].mlp.up_proj.bits == options.get("bits", 4)
    model.half().tie_weights()
    head, table = model.lm_head, model.model.embed_tokens
    assert [(own.mode, own.bits) for own in (head, table)] == [("affine", 8)] * 2
    assert (head.prepared.memory is table.prepared.memory) == torch.equal(head.weight, table.weight) == tied


def test_an_embedding_that_keeps_its_floats_can_be_trained():
    model = quantize_model(build("llama"), keep_float=lambda name: "embed" in name)
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.embed_tokens.weight.grad[3].any() and model.lm_head.bits == 8


def test_a_plain_models_head_is_found_and_its_bits_can_be_chosen():
    for options, bits in ({}, 8), ({"head_bits": 6}, 6), ({"head_bits": None}, 4):
        model = quantize_model(
            nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 50)), **options
        )
        assert (model[1].bits, model[2].bits) == (4, bits)


@pytest.mark.parametrize(
    ("name", "changes", "floats", "bits"),
    [
        ("mixtral", {"hidden_act": "relu"}, "stay floats: .*MixtralExperts", "MixtralExperts"),
        ("mixtral", {"intermediate_size": 72}, "stay floats: down_proj with inputs", None),
        ("qwen3_5_text", {"linear_key_head_dim": 16}, "stay floats: Conv1d", "Qwen3_5RMSNormGated"),
        ("bloom", {}, "", "BloomAttention"),
        (
            "llama",
            {"intermediate_size": 72},
            "stay floats: down_proj with inputs that are not whole groups",
            None,
        ),
    ],
)
def test_the_caller_is_told_what_stays_float_and_what_depends_on_the_batch(name, changes, floats, bits):
    with pytest.warns(UserWarning, match=floats) as caught:
        quantize_model(build(name, **changes))
    _, found, rest = str(caught[-1].message).partition("depend on the batch")
    assert bits in rest if bits else not found


def test_a_model_that_is_covered_whole_gets_no_warning():
    model = build("llama")
    with warnings.catch_warnings(action="error"):
        quantize_model(model, keep_float=lambda name: name.endswith("o_proj"))


@pytest.mark.parametrize(
    ("model", "advice"), [(nn.Linear(64, 8), "from_linear"), (nn.Sequential(nn.Conv1d(4, 4, 1)), "100.0%")]
)
def test_a_model_with_nothing_to_replace_is_reported(model, advice):
    with pytest.warns(UserWarning, match=advice):
        assert quantize_model(model) is model


def test_quantizing_again_with_other_settings_is_refused():
    model = quantize_model(build("llama"))
    before = model(TOKENS).logits
    for options in {"bits": 8}, {"mode": "mxfp4"}, {"precision": "fast"}, {"keep_float": lambda _: True}:
        with pytest.raises(ValueError, match="already quantized"):
            quantize_model(model, **options)
    assert torch.equal(quantize_model(model)(TOKENS).logits, before)


def test_layers_that_were_quantized_by_hand_stay_and_are_reported():
    model = nn.Sequential(QuantizedLinear.from_linear(nn.Linear(64, 64), bits=8), nn.Linear(64, 64))
    with pytest.warns(UserWarning, match="already quantized with other settings, and keep those: 0"):
        assert [layer.bits for layer in quantize_model(model)] == [8, 4]


def test_a_failure_leaves_the_model_as_it_was():
    model = build("llama")
    modules = list(model.modules())
    with pytest.raises(ZeroDivisionError):
        quantize_model(model, keep_float=lambda name: 1 / (name != "lm_head") < 0)
    model.lm_head.weight[3, 5] = torch.nan
    with pytest.raises(ValueError, match="embed_tokens.weight holds a NaN"):
        quantize_model(model)
    assert list(model.modules()) == modules and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["lm_head", "model.norm", "model.layers.0.mlp.act_fn"])
def test_hooks_stay_on_a_replaced_layer_until_they_are_removed(name):
    model, calls = build("llama"), []
    layer = model.get_submodule(name)
    handles = [
        layer.register_forward_pre_hook(lambda *_: calls.append("before"), with_kwargs=True),
        layer.register_forward_hook(lambda _, __, y: calls.append("after") or 0 * y),
    ]
    hooked = quantize_model(model)(TOKENS).logits
    assert model.get_submodule(name) is not layer and calls == ["before", "after"]
    for handle in handles:
        handle.remove()
    assert not torch.equal(model(TOKENS).logits, hooked) and len(calls) == 2


def test_a_layer_that_is_pruned_or_wrapped_is_left_and_reported():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    prune.l1_unstructured(model[0], "weight", 0.5)
    model[1].forward = torch.neg
    with pytest.warns(UserWarning, match=r"stay floats: Linear \(2 times\)"):
        assert [type(layer) for layer in quantize_model(model)] == [nn.Linear, nn.Linear, QuantizedLinear]


class SparseAttention(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **_):
        heads = hidden_states.unflatten(-1, (4, 16)).transpose(1, 2)
        attention_interface = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        out, _ = attention_interface(self, heads, heads, heads, None, block_indices=torch.zeros(1))
        return out.flatten(2), None


class ParticularAttention(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **options):
        return super().forward(hidden_states * (self.config._attn_implementation == "sdpa"), **options)


@pytest.mark.parametrize(
    ("kind", "reason"), [(SparseAttention, "block_indices"), (ParticularAttention, "sdpa")]
)
def test_a_model_whose_attention_we_cannot_stand_in_for_keeps_its_own(kind, reason):
    model = build("llama", num_key_value_heads=4)
    model.model.layers[0].self_attn = kind(model.config, 0)
    with pytest.warns(UserWarning, match=f"keeps its own attention, since {kind.__name__} .*{reason}"):
        reference = rounded_copy(model)
    torch.testing.assert_close(model(TOKENS).logits, reference(TOKENS).logits)


def test_an_attention_option_that_would_be_ignored_is_refused():
    model = quantize_model(build("llama"))
    with pytest.raises(ValueError, match="block_indices"):
        model(TOKENS, block_indices=torch.zeros(1))
    with pytest.raises(ValueError, match="packed sequences"):
        model(TOKENS[:1], cu_seq_lens_q=torch.tensor([0, 3, 7]))
    assert torch.equal(model(TOKENS, block_indices=None, token_type_ids=TOKENS).logits, model(TOKENS).logits)


def test_other_models_of_the_same_config_are_left_alone():
    config = build("llama").config
    first, earlier = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    quantize_model(first)
    later = transformers.AutoModelForCausalLM.from_config(config)
    assert [own.config._attn_implementation for own in (first, earlier, later)] == ["flatmul", "sdpa", "sdpa"]
    assert first.model.layers[0].self_attn.config is first.config


def test_a_transformers_model_inside_another_module_gets_our_attention():
    assert quantize_model(nn.Sequential(build("llama")))[0].config._attn_implementation == "flatmul"


def test_a_saved_model_runs_in_a_new_process(tmp_path):
    model = quantize_model(build("llama"))
    torch.save((model, TOKENS, model(TOKENS).logits), tmp_path / "model.pt")
    program = (
        "import sys, torch; model, tokens, wanted = torch.load(sys.argv[1], weights_only=False);"
        "assert torch.equal(model(tokens).logits, wanted)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)
