"""The decoder that the plug-in for vLLM serves, with its loader, its ranks and its adapters. None of this needs vLLM."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flatmul
import pytest
import torch
from flatmul.torch import log_probabilities
from flatmul.vllm._adapters import Adapters, Pair
from flatmul.vllm._decoder import Decoder
from flatmul.vllm._delta import DeltaNet
from flatmul.vllm._family import Family
from flatmul.vllm._loader import Loader
from flatmul.vllm._options import Options
from flatmul.vllm._sampling import keep_likeliest, largest
from flatmul.vllm._shards import Ranks
from flatmul.vllm._step import Cache, Sequences, State, StateSlots
from flatmul.vllm._store import Store
from served import (
    FAMILIES,
    adapted,
    as_gptq,
    as_released,
    prompt,
    rewrite,
    scores,
    tensors_of,
    trainer,
    write,
)
from test_checkpoints import CONFIGS, layer
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = prompt(0, 41)
ALONE = Ranks()


class Served:
    """Runs one sequence, whose cache is one page."""

    def __init__(self, folder, device="cpu", ranks=ALONE, tensors=None, **options):
        config, settings = (
            AutoConfig.from_pretrained(folder),
            json.loads((folder / "config.json").read_text()),
        )
        checkpoint = settings.get("quantization_config") or settings.get("quantization")
        self.like = torch.empty(0, dtype=config.dtype, device=device)
        store = Store(Options.of(options, checkpoint), self.like)
        self.decoder = Decoder(Family(config), store, ranks, 64)
        self.loader = Loader(self.decoder, store)
        self.loader.add((tensors or tensors_of(folder)).items())
        self.loader.start()

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.like.device)

    def pools(self, mixer):
        if not isinstance(mixer, DeltaNet):
            return self.like.new_empty(2, 1, mixer.heads[1], 64, self.decoder.family.head_size)
        history, state = mixer.own.slot_shapes
        return [self.like.new_empty(1, *history), self.like.new_empty(1, *state, dtype=torch.float32)]

    def states(self, tokens=TOKENS, step=64, defers=False):
        decoder, states = self.decoder, []
        pools = [self.pools(own) for own in decoder.mixers]
        for first in range(0, len(tokens) - 1, step):
            ids = self.ints(tokens[:-1][first : first + step])
            count, places = len(ids), self.ints(range(first, first + len(ids)))
            batch = Sequences(
                self.ints([0, count]), count, self.ints([first + count]), self.ints([[0]]), places
            )
            slots = StateSlots(batch.query_starts, self.ints([0]), places[:1])
            caches = [State(*own, slots) if isinstance(own, list) else Cache(*own, batch) for own in pools]
            states.append(decoder(decoder.embed(ids), places, caches.__getitem__, defers))
        return torch.cat(states)

    def scores(self, tokens=TOKENS, **options):
        logits = self.decoder.logits(self.states(tokens, **options))
        return log_probabilities(logits, self.ints(tokens[1:])).tolist()


def assert_near(got, wanted):
    """For float32 activations."""
    torch.testing.assert_close(torch.tensor(got), torch.tensor(wanted), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_trainers_bits_without_fusion(device, family, tmp_path):
    model = trainer(write(tmp_path, family), device)
    wanted = scores(model, TOKENS)
    assert Served(tmp_path, device, fuse=False).scores() == wanted
    model.save_pretrained(tmp_path / "quantized")
    assert Served(tmp_path / "quantized", device, fuse=False).scores(step=7, defers=True) == wanted
    fused = Served(tmp_path, device)
    assert fused.scores() == fused.scores(step=1) == fused.scores(defers=True)


def test_the_last_mlp_can_wait_for_the_rows_that_need_logits(device, tmp_path):
    served = Served(write(tmp_path, "llama"), device)
    finished, deferred = served.states(), served.states(defers=True)
    assert not torch.equal(finished, deferred[:, 0])
    # vLLM asks for a row twice if a request wants the log-probabilities of its prompt.
    for rows in slice(30, None), [39, 2], slice(None):
        assert torch.equal(served.decoder.logits(deferred[rows]), served.decoder.logits(finished[rows]))


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_plans_compute_what_transformers_does(family, tmp_path):
    write(tmp_path, family, dtype=torch.float32)
    kept = [
        "embed_tokens",
        "lm_head",
        "gate",
        "router",
        "experts",
        "shared_expert_gate",
        *(f"in_proj_{own}" for own in ["qkv", "z", "a", "b"]),
        *(f"{own}_proj" for own in ["q", "k", "v", "o", "out", "gate", "up", "down"]),
    ]
    assert_near(
        Served(tmp_path, keep_float=kept).scores(),
        scores(AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS),
    )


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_each_tools_layout_is_read(name, tmp_path):
    """Its neighbour stays floats, so the two cannot be joined."""
    write(tmp_path, "llama", dtype=torch.float32, intermediate_size=32, num_hidden_layers=1, mlp_bias=False)
    state, path = tensors_of(tmp_path), "model.layers.0.mlp.up_proj"
    del state[f"{path}.weight"]
    state |= {f"{path}.{last}": own for last, own in layer(name)[0].items()}
    rewrite(tmp_path, state, quantization_config=CONFIGS[name])
    assert_near(Served(tmp_path).scores(), scores(trainer(tmp_path, "cpu"), TOKENS))


def test_a_folder_in_mlx_lms_layout_is_read():
    folder, tokens = (
        Path(__file__).parents[2] / "crates/flatmul-cli/tests/written-by-0.1.0",
        list(range(3, 20)),
    )
    assert Served(folder, fuse=False).scores(tokens) == scores(trainer(folder, "cpu"), tokens)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_text_model_of_a_release_of_qwen3_5_is_read(family, tmp_path):
    folders = [write(tmp_path / name, family, dtype=torch.float32) for name in ("release", "mlx-lm")]
    wanted = scores(trainer(folders[0], "cpu"), TOKENS)
    assert scores(trainer(as_released(folders[0]), "cpu"), TOKENS) == wanted
    assert Served(folders[0], fuse=False).scores() == wanted
    assert Served(as_released(folders[1], by_mlx_lm=True), fuse=False).scores() == wanted


def test_the_mxfp4_experts_of_gpt_oss_are_read(tmp_path):
    floats = tensors_of(write(tmp_path, "gpt_oss", dtype=torch.float32))
    packed = dict(floats)
    for name in [name for name in floats if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, scales = flatmul.quantize(packed.pop(name).mT.contiguous(), mode="mxfp4")
        floats[name] = flatmul.dequantize(codes, scales, mode="mxfp4", dtype=torch.float32).mT
        packed |= {
            f"{name}_blocks": codes.view(torch.uint8).unflatten(-1, (-1, 16)),
            f"{name}_scales": scales,
        }
    rewrite(tmp_path, floats)
    wanted = scores(AutoModelForCausalLM.from_pretrained(tmp_path), TOKENS)
    rewrite(tmp_path, packed, quantization_config={"quant_method": "mxfp4"})
    assert_near(Served(tmp_path).scores(), wanted)


def on_ranks(count, work):
    """What `work` gives on each of `count` threads, for that thread's `Ranks`."""
    barrier, posted = threading.Barrier(count, timeout=120), [None] * count

    def run(rank):
        def gather(tensor):
            posted[rank] = tensor
            barrier.wait()
            joined = torch.cat(posted)
            barrier.wait()
            return joined

        return work(Ranks(rank, count, gather))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def pairs(model):
    return {
        path.removeprefix("base_model.model."): Pair(
            own.lora_A.default.weight.detach(), own.lora_B.default.weight.detach(), own.scaling["default"]
        )
        for path, own in model.named_modules()
        if hasattr(own, "lora_A")
    }


def adapt(served, held, slot):
    decoder = served.decoder
    decoder.adapters = decoder.adapters or Adapters(decoder.dense, len(held), 16, 64, decoder.fuses)
    decoder.adapters.choose(held, torch.full([64], slot, dtype=torch.int32))
    return served


@pytest.mark.parametrize(
    ("family", "count"),
    [("llama", 4), ("gpt_oss", 2), ("gemma3_text", 2), ("qwen3_moe", 2), ("qwen3_5_moe_text", 2)],
)
def test_ranks_share_a_model_out(family, count, tmp_path):
    """With four, two ranks hold each head of keys, and the borders cut groups of 128."""
    write(tmp_path, family, dtype=torch.float32)
    if family in ("llama", "qwen3_moe"):
        as_gptq(tmp_path)
    recurrent = ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj", "shared_expert_gate"]
    model = adapted(
        trainer(tmp_path, "cpu"), 1, targets=recurrent if "3_5" in family else ["k_proj", "o_proj"]
    )

    def work(ranks):
        served = Served(tmp_path, ranks=ranks)
        assert served.scores(defers=True) == served.scores()
        adapt(served, [pairs(model)], 0)
        return served.scores(), served.scores(step=9)

    found = [own for both in on_ranks(count, work) for own in both]
    assert found == found[:1] * 2 * count
    assert_near(found[0], scores(model, TOKENS))


def test_an_adapter_has_the_same_bits_in_any_slot(device, tmp_path):
    write(tmp_path, "qwen3")
    models = [adapted(trainer(tmp_path, device), seed, rank) for seed, rank in ((1, 8), (2, 16))]
    one, two = map(pairs, models)
    for fuse in False, True:
        served = Served(tmp_path, device, fuse=fuse)
        plain, first = served.scores(), adapt(served, [one, None, None], 0).scores()
        assert adapt(served, [two, two, one], 2).scores(step=5, defers=True) == first != plain
        assert adapt(served, [two, two, one], 3).scores() == plain
        served.decoder.adapters.are_needed = True
        assert served.scores() == plain
        if not fuse:
            assert [first, adapt(served, [two, two, one], 1).scores()] == [
                scores(own, TOKENS) for own in models
            ]


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    adapters = adapt(Served(write(tmp_path, "qwen3_moe")), [None], 1).decoder.adapters
    pair = Pair(torch.zeros(8, 256), torch.zeros(256, 8), 1.0)
    adapters.check({"model.layers.0.self_attn.q_proj": pair})
    with pytest.raises(NotImplementedError, match="and not model.layers.0.mlp.experts.0.up_proj"):
        adapters.check({"model.layers.0.mlp.experts.0.up_proj": pair})
    with pytest.raises(ValueError, match=r"do not make the \(128, 256\)"):
        adapters.check({"model.layers.0.self_attn.k_proj": pair})


@pytest.mark.parametrize("kind", ["floats", "stacked floats", "stored", "gptq"])
def test_new_weights_come_in_any_batches_and_keep_their_addresses(device, kind, tmp_path):
    old, new = (write(tmp_path / str(seed), "qwen3_moe", seed, tie_word_embeddings=True) for seed in (0, 1))
    if kind == "gptq":
        as_gptq(old), as_gptq(new)
    served, wanted = Served(old, device), Served(new, device).scores()
    sent = {
        "stacked floats": lambda: AutoModelForCausalLM.from_pretrained(new).state_dict(),
        "stored": lambda: trainer(new, "cpu").state_dict(),
    }.get(kind, lambda: tensors_of(new))()
    addresses = [own.prepared[0].memory.data_ptr() for own in served.decoder.dense]
    named = list(sent.items())
    for start in range(3):
        bucket = [(name, own.to(device, copy=True)) for name, own in named[start::3]]
        served.loader.add(bucket)
        for _, own in bucket:
            own.view(torch.uint8).zero_()
    assert served.scores() == wanted
    assert [own.prepared[0].memory.data_ptr() for own in served.decoder.dense] == addresses


def test_one_of_joined_layers_can_be_replaced_alone(tmp_path):
    state, name = tensors_of(write(tmp_path, "llama")), "model.layers.1.self_attn.k_proj.weight"
    served = Served(tmp_path)
    before, state[name] = served.scores(), -state[name]
    served.loader.add([(name, state[name])])
    assert served.scores() == Served(tmp_path, tensors=state).scores() != before


def test_a_faulty_checkpoint_is_refused_by_name(tmp_path):
    state, name = tensors_of(write(tmp_path, "llama")), "model.layers.1.mlp.up_proj.weight"
    for tensors, words in [
        ({key: own for key, own in state.items() if key != name}, "lacks model.layers.1.mlp.up_proj"),
        ({key: own for key, own in state.items() if key != "model.norm.weight"}, "lacks model.norm.weight"),
        ({**state, name: state[name].T}, r"up_proj: the shape must be \(384, 256\)"),
        ({**state, name: state[name] / 0}, "up_proj holds a NaN or an infinity"),
        ({**state, "model.layers.2.mlp.up_proj.weight": state[name]}, "no layer model.layers.2.mlp.up_proj"),
        ({**state, "lm_head.bias": torch.ones(300)}, "has no lm_head.bias"),
    ]:
        with pytest.raises(ValueError, match=words):
            Served(tmp_path, tensors=tensors)
    as_gptq(tmp_path, act_order=True)
    with pytest.raises(NotImplementedError, match="o_proj: the inputs of a layer with act-order"):
        Served(tmp_path, ranks=Ranks(0, 2))
    with pytest.raises(NotImplementedError, match="floats cannot be quantized to it"):
        Served(tmp_path).loader.add([(name, state[name])])


def test_of_equal_logits_the_earlier_is_listed_and_kept(device):
    x = torch.tensor([[1.0, 3, 2, 3, 2, 2, 0]], device=device).repeat(3, 1)
    assert largest(x, 4).indices.tolist() == [[1, 3, 2, 4]] * 3
    assert largest(x.repeat(1, 50), 300).indices[0, :3].tolist() == [1, 3, 8]
    # The probabilities are 0.304 twice, 0.112 three times, 0.041 and 0.015.
    k, p = torch.tensor([3, 7, 7], device=device), torch.tensor([1.0, 0.7, 1e-30], device=device)
    assert keep_likeliest(x, k, p).isfinite().int().tolist() == [
        [0, 1, 1, 1, 1, 1, 0],
        [0, 1, 1, 1, 0, 0, 0],
        [0, 1, 0, 0, 0, 0, 0],
    ]
