"""A token's logits have the same bits however a model is run."""

import warnings

import pytest
import torch
import transformers
from common import needs_cuda
from flatmul.torch import quantize_model
from models import COVERED, RECURRENT, TOKENS, build, rounded_copy, with_cache
from transformers.generation import ContinuousBatchingConfig

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", [name for name in COVERED if name not in RECURRENT])
def test_all_matrices_are_quantized_with_the_same_bits_in_a_pass_in_steps_and_in_generate_batch(device, name):
    with warnings.catch_warnings(action="error"):
        model = quantize_model(build(name).to(device))
    floats = [
        key for key, own in model.state_dict().items() if key.endswith("weight") and own.is_floating_point()
    ]
    assert all(model.get_parameter(key).ndim == 1 for key in floats) and all(
        own.ndim == 1 for own in model.parameters()
    )

    prompts, seen = (
        [torch.randint(3, 50, [length]).tolist() for length in (70 if name != "gpt2" else 40, 3, 11)],
        set(),
    )
    hook = model.lm_head.register_forward_hook(
        lambda *call: seen.update(map(tuple, call[2].flatten(0, -2).tolist()))
    )
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        # Long prompts are cut into pieces, which share their steps with other sequences' tokens.
        ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32, use_cuda_graph=False),
        progress_bar=False,
    )
    hook.remove()
    assert len(results) == 3
    for result in results.values():
        tokens, first = (
            torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=device),
            len(result.prompt_ids),
        )
        wanted = model(tokens).logits
        assert (
            wanted[0, first - 1 :].argmax(1).tolist() == result.generated_tokens
            and len(result.generated_tokens) == 6
        )
        assert set(map(tuple, wanted[0, first - 1 :].tolist())) <= seen
        for cache in (
            transformers.DynamicCache(config=model.config),
            transformers.StaticCache(model.config, 80),
        ):
            pieces = tokens.split([2, first - 2] + [1] * 5, 1)
            assert torch.equal(
                torch.cat([model(own, **with_cache(model, cache)).logits for own in pieces], 1), wanted
            )


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_recurrent_model_has_the_same_bits_in_a_pass_in_steps_and_in_a_batch(device, name, dtype):
    """transformers has no `generate_batch` for these."""
    with warnings.catch_warnings(action="error"):
        model = quantize_model(build(name).to(device, dtype))
    tokens = torch.randint(3, 50, (3, 75), device=device)
    wanted = model(tokens).logits
    assert torch.equal(model(tokens[1:2, :37]).logits, wanted[1:2, :37])
    for cache in transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 80):
        pieces = tokens.split([2, 1, 67, 2, 1, 1, 1], 1)
        assert torch.equal(
            torch.cat([model(own, **with_cache(model, cache)).logits for own in pieces], 1), wanted
        )


def test_a_recurrent_model_takes_rejected_drafts_back(device):
    model, tokens = quantize_model(build("qwen3_5_text").to(device)), TOKENS[:1].repeat(1, 2).to(device)
    options = {
        "max_new_tokens": 24,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted, rows = model.generate(tokens, **options), []
    model.lm_head.register_forward_hook(lambda *call: rows.append(call[2].shape[1]))
    got = model.generate(tokens, prompt_lookup_num_tokens=3, **options)
    assert torch.equal(torch.stack(got.logits), torch.stack(wanted.logits)) and sum(rows) > 24


def test_packed_sequences_start_their_own_states(device):
    layer = quantize_model(build("qwen3_5_text").to(device)).model.layers[0].linear_attn
    x, starts = torch.randn(1, 9, 64, device=device), torch.tensor([0, 4, 9], device=device)
    assert torch.equal(layer(x, cu_seq_lens_q=starts), torch.cat([layer(x[:, :4]), layer(x[:, 4:])], 1))
    with pytest.raises(ValueError, match="cu_seq_lens_q packs take use_cache=False"):
        layer(x, attention_mask=torch.ones(1, 9), cu_seq_lens_q=starts)


@needs_cuda
@pytest.mark.parametrize("graphs", [None, True])
def test_generate_batch_gives_the_tokens_of_generate_with_cuda_graphs_too(graphs):
    model, prompts = quantize_model(build("llama").cuda()), [[5, 6, 7], list(range(3, 44))]
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32, use_cuda_graph=graphs)
    results = model.generate_batch(prompts, config, batching, progress_bar=False).values()
    wanted = [model.generate(torch.tensor([own], device="cuda"), config)[0].tolist() for own in prompts]
    assert sorted(own.prompt_ids + own.generated_tokens for own in results) == sorted(wanted)


@pytest.mark.parametrize("name", ["llama", "gpt2", *RECURRENT])
def test_padding_inside_a_row_changes_no_bit(device, name):
    """It gets there when prompts that are padded on the right are continued."""
    model = quantize_model(build(name, max_position_embeddings=256).to(device))
    tokens, real = (
        torch.randint(50, (3, 150), device=device),
        torch.ones(3, 150, dtype=torch.bool, device=device),
    )
    real[0, 5:42] = real[0, 100:103] = real[1, :7] = real[1, 70:140] = real[1, 149:] = False
    positions, cache = (real.cumsum(1) - 1).clamp(min=0), transformers.DynamicCache(config=model.config)
    whole = model(tokens, attention_mask=real, position_ids=positions).logits
    steps = [
        model(
            tokens[:, a:b],
            attention_mask=real[:, :b],
            position_ids=positions[:, a:b],
            **with_cache(model, cache),
        ).logits
        for a, b in [(0, 101), (101, 148), (148, 149), (149, 150)]
    ]
    for row in range(3):
        wanted = model(tokens[row, real[row]][None]).logits[0]
        assert torch.equal(whole[row, real[row]], wanted) and torch.equal(
            torch.cat(steps, 1)[row, real[row]], wanted
        )


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_5_moe_text"])
def test_a_compiled_model_has_one_graph_and_the_same_bits(device, name):
    model, tokens = quantize_model(build(name).to(device)), TOKENS.to(device)
    real = torch.ones_like(tokens)
    real[0, 2:4] = 0
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        *(own(tokens, attention_mask=real, use_cache=False).logits for own in (compiled, model))
    )


@pytest.mark.parametrize(("name", "padding"), [("llama", 0), ("llama", 3), ("qwen3_5_text", 3)])
def test_generate_has_the_same_bits_with_a_static_cache_and_a_compiled_step(device, name, padding):
    model, tokens = quantize_model(build(name).to(device)), TOKENS.to(device)
    real, config = (
        torch.ones_like(tokens),
        transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None),
    )
    real[0, :padding], config._compile_all_devices = 0, True
    options = {
        "max_new_tokens": 4,
        "eos_token_id": None,
        "pad_token_id": 0,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    static = model.generate(
        tokens, attention_mask=real, cache_implementation="static", compile_config=config, **options
    )
    assert torch.equal(
        torch.stack(static.logits), torch.stack(model.generate(tokens, attention_mask=real, **options).logits)
    )


@pytest.mark.parametrize("name", COVERED)
def test_a_model_follows_autocast(device, name):
    model, tokens = build(name).to(device), TOKENS.to(device)
    wanted = rounded_copy(model)(tokens).logits
    with torch.autocast(device, torch.bfloat16):
        logits = model(tokens).logits
        assert logits.dtype == torch.bfloat16 and torch.equal(model(tokens[1:, :4]).logits, logits[1:, :4])
    # Rounding may change a token's experts, so the typical token is judged.
    assert ((logits - wanted).norm(dim=2) / wanted.norm(dim=2)).median() < 0.03


def test_rope_has_the_same_bits_however_torch_shares_it_among_threads():
    """With three, a thread's share starts inside a position's angles."""
    rotary, threads = quantize_model(build("llama", head_dim=64)).model.rotary_emb, torch.get_num_threads()
    x, positions = torch.zeros(1), torch.arange(400)[None]
    wanted = torch.cat([torch.cat(rotary(x, own), 2) for own in positions.split(1, 1)], 1)
    torch.set_num_threads(3)
    try:
        for count in range(390, 400):
            assert torch.equal(torch.cat(rotary(x, positions[:, :count]), 2), wanted[:, :count])
    finally:
        torch.set_num_threads(threads)


def test_a_routers_logits_are_still_output():
    model = build("mixtral")
    reference = rounded_copy(model)
    torch.testing.assert_close(
        *(own(TOKENS, output_router_logits=True).router_logits for own in (model, reference))
    )
