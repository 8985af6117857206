"""A token's logits have the same bits however a model is run."""

import warnings

import pytest
import torch
import transformers
from common import needs_cuda
from flatmul.torch import quantize_model
from models import COVERED, TOKENS, build, rounded_copy, with_cache
from transformers.generation import ContinuousBatchingConfig

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", COVERED)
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


@needs_cuda
@pytest.mark.parametrize("graphs", [None, True])
def test_generate_batch_gives_the_tokens_of_generate_with_cuda_graphs_too(graphs):
    model, prompts = quantize_model(build("llama").cuda()), [[5, 6, 7], list(range(3, 44))]
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32, use_cuda_graph=graphs)
    results = model.generate_batch(prompts, config, batching, progress_bar=False).values()
    wanted = [model.generate(torch.tensor([own], device="cuda"), config)[0].tolist() for own in prompts]
    assert sorted(own.prompt_ids + own.generated_tokens for own in results) == sorted(wanted)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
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


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_compiled_model_has_one_graph_and_the_same_bits(device, name):
    model, tokens = quantize_model(build(name).to(device)), TOKENS.to(device)
    real = torch.ones_like(tokens)
    real[0, 2:4] = 0
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        *(own(tokens, attention_mask=real, use_cache=False).logits for own in (compiled, model))
    )


@pytest.mark.parametrize("padding", [0, 3])
def test_generate_has_the_same_bits_with_a_static_cache_and_a_compiled_step(device, padding):
    model, tokens = quantize_model(build("llama").to(device)), TOKENS.to(device)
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


def test_a_routers_logits_are_still_output():
    model = build("mixtral")
    reference = rounded_copy(model)
    torch.testing.assert_close(
        *(own(TOKENS, output_router_logits=True).router_logits for own in (model, reference))
    )
