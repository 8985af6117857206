"""The plug-in in vLLM's real engine, on a GPU if there is one. test_decoder.py has what needs no engine."""

import gc
import os
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import flatmul.vllm
import pytest
import torch
from common import needs_cuda, skip_without_vllm
from served import adapted, as_gptq, as_released, prompt, scores, tensors_of, trainer, write

skip_without_vllm()

from transformers import Cache
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.config import ModelConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.v1.executor import uniproc_executor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a CPU, vLLM's own kernels are interpreted.
TOKENS, CROWD = (200, 40) if DEVICE == "cuda" else (8, 3)
# It repeats itself, so n-grams give drafts.
PROMPT = prompt(0, 7) * 6
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
DEFAULTS = {
    "quantization": "flatmul",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "block_size": 16,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 512,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.02,
}


@contextmanager
def engine(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        # The TCP store of release 0.26 would listen on every interface.
        store = f"file://{folder}/store-{os.urandom(4).hex()}"
        patch.setattr(uniproc_executor, "get_distributed_init_method", lambda *_: store, raising=False)
        llm = LLM(str(folder), **DEFAULTS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


def know(module, name):
    """Of one of its own models, vLLM would otherwise learn the interfaces in a new process."""
    ModelRegistry.register_model(name, getattr(import_module(f"vllm.model_executor.models.{module}"), name))


def sampling(tokens=TOKENS, **options):
    return SamplingParams(
        **{"temperature": 0, "logprobs": 5, **options}, max_tokens=tokens, ignore_eos=True, detokenize=False
    )


def generate(llm, prompts, params, **options):
    return llm.generate([{"prompt_token_ids": own} for own in prompts], params, use_tqdm=False, **options)


def bits(result):
    (answer,) = result.outputs
    return list(answer.token_ids), [
        {token: own.logprob for token, own in step.items()} for step in answer.logprobs
    ]


def ask(llm, **options):
    return bits(generate(llm, [PROMPT], sampling(), **options)[0])


def chosen(answer):
    return [step[token] for token, step in zip(*answer, strict=True)]


def under_loads(llm, params):
    """The answer to `PROMPT` under five loads, each as the requests before it and after it."""
    crowd = [
        (prompt(seed, 1 + 13 * seed % 90), sampling(2 + 37 * seed % TOKENS)) for seed in range(1, 1 + CROWD)
    ]
    sampled = [
        (own, sampling(TOKENS // 2, temperature=1.0, top_k=9, logprobs=20)) for own, _ in crowd[: CROWD // 3]
    ]
    long, twins = [(prompt(99, 300), sampling(2))], [(PROMPT[:33] + [5], sampling(3)), (PROMPT, sampling(5))]
    for before, after in (
        ([], crowd[:1]),
        (crowd, []),
        (long, long),
        (twins, twins),
        (sampled, crowd[: CROWD // 2]),
    ):
        prompts, every = zip(*before, (PROMPT, params), *after, strict=True)
        yield generate(llm, prompts, list(every))[len(before)]


def counted(llm, name):
    return sum(own.value for own in llm.get_metrics() if own.name == f"vllm:{name}")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", pytest.param("gpt_oss", marks=needs_cuda)])
def test_an_answer_depends_on_no_load_cache_or_draft(family, tmp_path):
    write(tmp_path, family)
    seeded = sampling(temperature=0.9, top_p=0.8, seed=3)
    with engine(tmp_path) as llm:
        alone, drawn = ask(llm), bits(generate(llm, [PROMPT], seeded)[0])
        assert len(alone[0]) == TOKENS and drawn[0] != alone[0]
        assert [bits(own) for own in under_loads(llm, sampling())] == [alone] * 5
        assert [bits(own) for own in under_loads(llm, seeded)] == [drawn] * 5
    both = {"enable_prefix_caching": True, "speculative_config": NGRAMS}
    for options in [both, *([{name: own} for name, own in both.items()] if DEVICE == "cuda" else [])]:
        with engine(tmp_path, max_num_batched_tokens=128, disable_log_stats=False, **options) as llm:
            results = list(under_loads(llm, sampling()))
            assert [bits(own) for own in results] == [alone] * 5
            assert any(own.num_cached_tokens for own in results) == ("enable_prefix_caching" in options)
            assert (counted(llm, "spec_decode_num_drafts") > 0) == ("speculative_config" in options)


@pytest.mark.skipif(
    not hasattr(Cache, "get_recurrent_states_to_keep"),
    reason="this transformers keeps its own recurrent layers",
)
def test_a_recurrent_model_has_the_trainers_bits_under_load_and_in_chunks(tmp_path):
    """The prompt is cut elsewhere under each load, and slots are used again. Prefix caching is asked for, as by default."""
    model = trainer(as_released(write(tmp_path, "qwen3_5_moe_text")), DEVICE)
    options = {"additional_config": {"flatmul": {"fuse": False}}, "enable_prefix_caching": True}
    with engine(tmp_path, max_num_batched_tokens=32, max_num_seqs=3, **options) as llm:
        alone = ask(llm)
        assert chosen(alone) == scores(model, PROMPT + alone[0])[-TOKENS:]
        crowd = [(prompt(seed, 1 + 13 * seed), sampling(2 + seed)) for seed in range(3)]
        prompts, every = zip(*crowd[:2], (PROMPT, sampling()), crowd[2], (PROMPT, sampling()), strict=True)
        assert [bits(own) for own in generate(llm, prompts, list(every))[2::2]] == [alone] * 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_fused_model_with_state_depends_on_no_load_or_chunk(family, tmp_path):
    with engine(write(tmp_path, family)) as llm:
        alone = ask(llm)
    with engine(tmp_path, max_num_batched_tokens=37, max_num_seqs=4) as llm:
        assert [bits(own) for own in under_loads(llm, sampling())] == [alone] * 5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"speculative_config": NGRAMS}, "recurrent layers with speculative_config.method = 'ngram'"),
        ({"mamba_ssm_cache_dtype": "float16"}, "mamba_ssm_cache_dtype = 'float16'"),
        ({"mamba_cache_dtype": "float16"}, "mamba_cache_dtype = 'float16'"),
        (
            {"tensor_parallel_size": 4, "distributed_executor_backend": "external_launcher"},
            "divide the 2 key heads",
        ),
        ({"hf_overrides": {"linear_key_head_dim": 48}}, "heads of 48 and 64"),
    ],
)
def test_what_would_spoil_a_state_is_refused_by_name(options, words, tmp_path):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        EngineArgs(str(write(tmp_path, "qwen3_5_text")), **DEFAULTS | options).create_engine_config()


@pytest.mark.skipif(
    DEVICE == "cpu" and bool(find_spec("vllm.v1.worker.cpu_model_runner")), reason="refused on a CPU"
)
def test_a_draft_model_changes_no_bit(tmp_path):
    with engine(write(tmp_path, "llama")) as llm:
        wanted = ask(llm)
    drafts = {
        "method": "draft_model",
        "model": str(tmp_path),
        "quantization": "flatmul",
        "num_speculative_tokens": 2,
    }
    with engine(tmp_path, speculative_config=drafts, disable_log_stats=False) as llm:
        assert ask(llm) == wanted
        assert counted(llm, "spec_decode_num_accepted_tokens") > 0


@needs_cuda
def test_an_engine_in_processes_of_its_own_has_the_same_bits(tmp_path, monkeypatch):
    """That is how `vllm serve` runs it, with vLLM's own sizes for the batches and the graphs."""
    with engine(write(tmp_path, "llama")) as llm:
        wanted = ask(llm)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    with engine(tmp_path, max_num_seqs=None, max_num_batched_tokens=None, block_size=None) as llm:
        assert [bits(own) for own in under_loads(llm, sampling())] == [wanted] * 5


@pytest.mark.parametrize("family", ["qwen3", pytest.param("mixtral", marks=needs_cuda)])
def test_without_fusion_it_has_the_trainers_bits(family, tmp_path):
    model = trainer(write(tmp_path, family), DEVICE)
    options = {"additional_config": {"flatmul": {"fuse": False}}, "enable_lora": True, "max_loras": 2}
    with engine(tmp_path, **options) as llm:
        plain = ask(llm)
        assert chosen(plain) == scores(model, PROMPT + plain[0])[-TOKENS:]
        model = adapted(model, 1, **{"targets": ["k_proj", "o_proj"]} if family == "mixtral" else {})
        model.save_pretrained(tmp_path / "one")
        request = LoRARequest("one", 1, str(tmp_path / "one"))
        (result,) = generate(llm, [PROMPT], sampling(prompt_logprobs=0), lora_request=request)
    read = [step[token].logprob for token, step in zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)]
    assert read + chosen(bits(result)) == scores(model, PROMPT + bits(result)[0])
    assert bits(result) != plain


def test_adapters_come_and_go_without_changing_each_others_bits(tmp_path):
    write(tmp_path, "llama")
    requests = [None]
    for number, rank in enumerate([8, 16, 4], 1):
        adapted(trainer(tmp_path, "cpu"), number, rank).save_pretrained(tmp_path / str(number))
        requests.append(LoRARequest(str(number), number, str(tmp_path / str(number))))
    with engine(tmp_path, enable_lora=True, max_loras=2, enable_prefix_caching=True) as llm:
        alone = [ask(llm, lora_request=own) for own in requests]
        assert len({str(own) for own in alone}) == 4
        order = [3, 0, 1, 2, 1, 0]
        results = generate(llm, [PROMPT] * 6, sampling(), lora_request=[requests[own] for own in order])
        assert [bits(own) for own in results] == [alone[own] for own in order]
        assert ask(llm) == alone[0]


def test_sleeping_and_reloading_give_the_bits_of_a_fresh_engine(tmp_path):
    old, new = (write(tmp_path / str(seed), "qwen3_moe", seed) for seed in (0, 1))
    with engine(new) as llm:
        wanted = ask(llm)
    with engine(old, load_format="dummy", enable_sleep_mode=DEVICE == "cuda") as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors_of(old).items()})
        before = ask(llm)
        assert before != wanted
        llm.sleep(level=1)
        llm.wake_up()
        assert ask(llm) == before
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        sent = [(name, own.to(DEVICE)) for name, own in tensors_of(new).items()]
        for bucket in sent[::2], sent[1::2]:
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": bucket})
        llm.wake_up(tags=["kv_cache"])
        assert ask(llm) == wanted


def test_compiling_and_graphs_change_no_bit(tmp_path, monkeypatch):
    from vllm.compilation.counter import compilation_counter as counter

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    as_gptq(write(tmp_path, "gemma3_text"))
    with engine(tmp_path, enforce_eager=True, kv_cache_dtype="fp8") as llm:
        wanted = ask(llm)
    graphs, captures = counter.num_graphs_seen, counter.num_cudagraph_captured
    with engine(
        tmp_path, compilation_config={"mode": 3, "cudagraph_mode": "FULL"}, kv_cache_dtype="fp8"
    ) as llm:
        assert [bits(own) for own in under_loads(llm, sampling())] == [wanted] * 5
    assert counter.num_graphs_seen > graphs and (counter.num_cudagraph_captured > captures) == (
        DEVICE == "cuda"
    )


@needs_cuda
@pytest.mark.parametrize("act_order", [False, True])
def test_it_agrees_with_vllms_own_kernels(act_order, tmp_path):
    know("qwen3", "Qwen3ForCausalLM")
    as_gptq(write(tmp_path, "qwen3", dtype=torch.float16), act_order)
    found = []
    for options in {"quantization": None, "enforce_eager": True}, {}:
        with engine(tmp_path, **options) as llm:
            tokens = prompt(1, 200)
            (result,) = generate(llm, [tokens], sampling(1, prompt_logprobs=0))
            steps = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
            found.append(torch.tensor([step[token].logprob for token, step in steps]))
    error = (found[0] - found[1]).norm() / (found[0] - found[0].mean()).norm()
    print(f"relative error {error:.2e}, largest {(found[0] - found[1]).abs().max():.2e}")
    # The precision "high".
    assert error < 4e-3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "cache_dtype = 'fp8_e5m2'"),
        (
            {"pipeline_parallel_size": 2, "distributed_executor_backend": "external_launcher"},
            "pipeline_parallel_size",
        ),
        ({"runner": "pooling"}, "runner_type"),
        ({"cpu_offload_gb": 1}, "cpu_offload_gb"),
        ({"enable_lora": True, "lora_dtype": "float16"}, "lora_dtype"),
        ({"model_impl": "transformers"}, "--model-impl"),
        ({"hf_overrides": {"hidden_act": "relu"}}, "the activation relu"),
        (
            {"hf_overrides": {"architectures": ["LlamaForSequenceClassification"]}},
            "layers of LlamaForSequence",
        ),
        ({"additional_config": {"flatmul": {"bit": 4}}}, "options are a dict with some of"),
        ({"additional_config": {"flatmul": {"bits": 7}}}, "not 7"),
    ],
)
def test_what_would_break_the_promise_is_refused_by_name(options, words, tmp_path):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        EngineArgs(str(write(tmp_path, "llama")), **DEFAULTS | options).create_engine_config()


def test_nothing_changes_without_the_flag(tmp_path):
    know("mistral", "MistralForCausalLM")
    options = DEFAULTS | {"quantization": None}
    config = EngineArgs(str(write(tmp_path, "mistral")), **options).create_engine_config()
    assert config.model_config.architectures == ["MistralForCausalLM"]
    assert config.load_config.load_format == "auto" and config.compilation_config.mode == 3


def test_another_release_is_refused_only_with_the_flag(tmp_path, monkeypatch):
    know("mistral", "MistralForCausalLM")
    folder = str(write(tmp_path, "mistral"))
    monkeypatch.setattr("vllm.version.__version__", "0.37.0rc1")
    monkeypatch.setattr(ModelConfig, "__post_init__", ModelConfig.__post_init__)
    flatmul.vllm.register()
    assert flatmul.vllm.cpu_platform() is None and ModelConfig(folder).architecture == "MistralForCausalLM"
    with pytest.raises(RuntimeError, match="vLLM 0.37.0rc1. It is made for 0.26 to 0.36"):
        ModelConfig(folder, quantization="flatmul")
