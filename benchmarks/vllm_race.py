#!/usr/bin/env python3
"""Races flatmul against Machete and Marlin inside vLLM, on one GPTQ checkpoint of Llama-3-8B's shape with random weights.

    python benchmarks/vllm_race.py [flatmul machete marlin]

The engines start side by side and then take turns. Each needs 18 GiB of the GPU. It prints a line of JSON for each, with the
medians of three rounds, and with whether one request's log-probabilities are the same alone and in a batch.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

CONTEXT, BATCHES, STEPS, ROUNDS, GROUP = 1024, (1, 16, 64), 32, 3, 128
HIDDEN, WIDTH, KEYS, VOCABULARY, LAYERS = 4096, 14336, 1024, 128256, 32
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 8192,
    "quantization_config": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "sym": True,
        "desc_act": False,
    },
}
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}
# The arguments and the environment of each engine. Machete is vLLM's first choice on Hopper.
ENGINES: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "flatmul": ({"quantization": "flatmul"}, {}),
    "machete": ({}, {}),
    "marlin": ({}, {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}),
}


def write_checkpoint(folder: Path) -> None:
    """Weights that were left unset, or tiny, would save power and hide rounding."""
    torch.manual_seed(0)
    ones = torch.ones(HIDDEN, dtype=torch.bfloat16)
    with torch.device("cuda"):
        ends = {
            f"{name}.weight": (0.02 * torch.randn(VOCABULARY, HIDDEN)).bfloat16().cpu()
            for name in ("model.embed_tokens", "lm_head")
        }
        save_file({**ends, "model.norm.weight": ones}, folder / "ends.safetensors")
        for layer in range(LAYERS):
            block = {f"{name}_layernorm.weight": ones.clone() for name in ("input", "post_attention")}
            for name, (rows, columns) in SHAPES.items():
                groups = columns // GROUP
                scales = torch.empty(groups, rows).uniform_(0.002, 0.004) * torch.randn(groups, rows).sign()
                block |= {
                    f"{name}.qweight": torch.randint(
                        -(2**31), 2**31, (columns // 8, rows), dtype=torch.int32
                    ),
                    f"{name}.qzeros": torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32),
                    f"{name}.scales": scales.bfloat16(),
                    f"{name}.g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
                }
            named = {f"model.layers.{layer}.{name}": own.cpu() for name, own in block.items()}
            save_file(named, folder / f"layer-{layer}.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    torch.cuda.empty_cache()


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


class Engine:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        from vllm import LLM
        from vllm.v1.executor import uniproc_executor

        # The TCP store of release 0.26 would listen on every interface.
        uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/store-{os.getpid()}"
        self.llm = LLM(
            str(folder),
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=2 * CONTEXT,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=9300 << 20,
            gpu_memory_utilization=0.1,
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            **options,
        )
        rows = torch.randint(VOCABULARY, (max(BATCHES), CONTEXT), generator=torch.Generator().manual_seed(0))
        self.prompts = [{"prompt_token_ids": row} for row in rows.tolist()]

    def greedy(self, tokens: int, **options: Any) -> Any:
        from vllm import SamplingParams

        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)

    def begin_decoding(self, batch: int, steps: int) -> Any:
        engine = self.llm.llm_engine
        names = [f"{time.monotonic_ns()}-{index}" for index in range(batch)]
        for name, prompt in zip(names, self.prompts, strict=False):
            # The first requests decode while the others' prompts are read.
            engine.add_request(name, prompt, self.greedy(steps + 32))
        while len(engine.step()) < batch:
            pass
        for _ in range(4):
            engine.step()
        return engine

    def finish(self) -> None:
        while self.llm.llm_engine.has_unfinished_requests():
            self.llm.llm_engine.step()

    def step_ms(self, batch: int) -> float:
        engine = self.begin_decoding(batch, 3 * STEPS)
        times = [seconds(lambda: [engine.step() for _ in range(STEPS)]) for _ in range(3)]
        self.finish()
        return 1e3 * statistics.median(times) / STEPS

    def read(self, batch: int) -> None:
        self.llm.generate(self.prompts[:batch], self.greedy(1), use_tqdm=False)

    def prompt_tokens_per_s(self, batch: int) -> float:
        # The first brings the card to the clock at which it stays.
        self.read(batch)
        return batch * CONTEXT / seconds(lambda: self.read(batch))

    def round(self) -> dict[str, float]:
        steps = {f"step_ms_{batch}": self.step_ms(batch) for batch in BATCHES}
        return steps | {f"prompt_tokens_per_s_{batch}": self.prompt_tokens_per_s(batch) for batch in (1, 16)}

    def bits(self) -> dict[str, Any]:
        def first(batch: int) -> list[dict[int, float]]:
            results = self.llm.generate(self.prompts[:batch], self.greedy(16, logprobs=5), use_tqdm=False)
            return [
                {token: own.logprob for token, own in step.items()} for step in results[0].outputs[0].logprobs
            ]

        alone = first(1)
        return {"same_bits": all(first(batch) == alone for batch in BATCHES), "first_logprobs": alone[0]}

    def kernels(self) -> dict[str, Any]:
        """The milliseconds of a step's busiest kernels. Ours overlap, so their sum exceeds the step."""

        def busiest(work: Callable[[], object], steps: int) -> dict[str, float]:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                seconds(lambda: [work() for _ in range(steps)])
            self.finish()
            times = sorted((own.self_device_time_total, own.key[:40]) for own in profile.key_averages())
            return {name: round(micros / steps / 1e3, 3) for micros, name in times[:-7:-1]}

        found = {f"kernels_{batch}": busiest(self.begin_decoding(batch, 8).step, 8) for batch in BATCHES}
        return found | {"kernels_prompts": busiest(lambda: self.read(16), 1)}


def serve(name: str, folder: Path, orders: Connection) -> None:
    options, environment = ENGINES[name]
    os.environ.update(
        environment, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1"
    )
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # This takes about as long as writing the checkpoint.
    from vllm import LLM, ModelRegistry  # noqa: F401
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # vLLM would start another process to look at the class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    orders.recv()
    began = time.perf_counter()
    engine = Engine(folder, options)
    orders.send({"engine": name, "start_s": round(time.perf_counter() - began)})
    while True:
        orders.send(getattr(engine, orders.recv())())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engines", nargs="*", default=list(ENGINES), help=f"some of {', '.join(ENGINES)}")
    parser.add_argument("--kernels", action="store_true", help="also list the busiest kernels of a step")
    parser.add_argument(
        "--after", type=Path, help="once the engines have started, wait until this file exists"
    )
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    if unknown := set(arguments.engines) - ENGINES.keys():
        parser.error(f"there is no engine {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        pipes = []
        for name in arguments.engines:
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(name, Path(folder), theirs), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        write_checkpoint(Path(folder))
        for pipe in pipes:
            pipe.send("start")
        results = [pipe.recv() for pipe in pipes]
        while arguments.after and not arguments.after.exists():
            time.sleep(0.2)

        def in_turn(order: str) -> list[dict[str, Any]]:
            answers = []
            for name, pipe in zip(arguments.engines, pipes, strict=True):
                pipe.send(order)
                answers.append(pipe.recv())
                print(f"{order} of {name}: {answers[-1]}", file=sys.stderr, flush=True)
            return answers

        bits, rounds = in_turn("bits"), [in_turn("round") for _ in range(ROUNDS)]
        for result, own, *times in zip(results, bits, *rounds, strict=True):
            medians = {key: round(statistics.median(each[key] for each in times), 3) for key in times[0]}
            print(json.dumps(result | medians | own), flush=True)
        if arguments.kernels:
            in_turn("kernels")


if __name__ == "__main__":
    main()
