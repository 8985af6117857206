#!/usr/bin/env python3
"""Race flatmul's CPU kernels against ggml, ONNX Runtime and PyTorch, in alternating rounds.

    python benchmarks/cpu_race.py matmul    --ggml-lib llama.cpp/build/bin
    python benchmarks/cpu_race.py attention --ggml-lib llama.cpp/build/bin

A peer that is not installed is named and left out. Each call uses the next of several copies of the
weights or of the KV cache, which together outrun the last cache. Packing weights is not timed;
quantizing activations is. Every cell is checked against float64. A cell is the median over rounds
of each round's median.
"""

from __future__ import annotations

import os

# NumPy computes only the references; its idle workers must not compete with a peer.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import importlib
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from cpu_calls import (
    HEAD_DIM,
    KV_HEADS,
    QUERY_HEADS,
    SCALE,
    Array,
    AttentionPeer,
    MatmulPeer,
    UnsupportedError,
    Weights,
    median_micros,
)
from cpu_frameworks import ort_matmul, torch_matmul
from cpu_ggml import LAYOUTS, TYPES, Ggml

# A weight matrix is a random arrangement of this many rows, which keeps the reference cheap.
DISTINCT_ROWS = 256
# Long enough for the threads of the previous runner to stop spinning.
PAUSE_SECONDS = 0.2


@dataclass
class Runner:
    """One line of a table. `run` times each column once, in microseconds."""

    name: str
    run: Callable[[], list[float]]
    # The kind of peer that it is; None for flatmul.
    kind: str | None
    rounds: list[list[float]] = field(default_factory=list)

    def medians(self) -> list[float]:
        return [statistics.median(cell) for cell in zip(*self.rounds, strict=True)]


def flatmul(args: argparse.Namespace, *arguments: str) -> list[float]:
    common = ["--device", "cpu", "--threads", str(args.threads), "--json"]
    done = subprocess.run(
        [args.flatmul, "bench", *arguments, *common], capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line)["us"] for line in done.stdout.splitlines()]


def matmul_peers(ggml: Ggml | None, threads: int) -> Iterator[tuple[str, str, MatmulPeer]]:
    """Each installed peer's name, the kind of its activations, and its product."""
    for name, number in TYPES.items() if ggml else ():
        assert ggml
        yield f"ggml {name}", "int8", partial(ggml.matmul, name, number, None)
        for layout in LAYOUTS:
            yield f"ggml {name} {layout}", "int8", partial(ggml.matmul, name, number, layout)
    if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"):
        ort = importlib.import_module("onnxruntime")
        ort.capi._pybind_state.set_global_thread_pool_sizes(threads, 1)
        print(f"ONNX Runtime {ort.__version__}")
        for level, kind in ((4, "int8"), (0, "float")):
            for group in (32, 64):
                yield f"ort g{group} level{level}", kind, partial(ort_matmul, group, level)
    else:
        print("ONNX Runtime is not installed")
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        torch.set_num_threads(threads)
        print(f"PyTorch {torch.__version__}")
        yield "torch g64 bf16", "float", partial(torch_matmul, 64)
    else:
        print("PyTorch is not installed")


def race_matmul(args: argparse.Namespace, ggml: Ggml | None) -> None:
    peers = [peer for peer in matmul_peers(ggml, args.threads) if re.search(args.peers, peer[0])]
    for shape in args.shapes:
        k, n = map(int, shape.split("x"))
        random = np.random.default_rng(0)
        rows = 0.02 * random.standard_normal((DISTINCT_ROWS, k), np.float32)
        index = random.integers(0, DISTINCT_ROWS, n)
        inputs = [random.standard_normal((m, k), np.float32) for m in args.rows]

        def run(weights: Weights, inputs: list[Array] = inputs, index: Array = index) -> list[float]:
            times = []
            for x in inputs:
                want = x.astype(np.float64) @ weights.dequantized_rows.astype(np.float64).T
                with weights.bind(x) as call:
                    times.append(median_micros(call, want[:, index], args.seconds))
            return times

        ours = partial(flatmul, args, "matmul", "--format", args.format, "--shapes", shape)
        ours = partial(ours, "--rows", ",".join(map(str, args.rows)), "--precision")
        runners = [Runner(f"flatmul {p}", partial(ours, p), None) for p in args.precisions]
        with ExitStack() as stack:
            for name, kind, peer in peers:
                try:
                    weights = stack.enter_context(peer(rows, index, args.pool_mib << 20))
                except UnsupportedError as reason:
                    print(f"left out {name}: {reason}", file=sys.stderr)
                else:
                    runners.append(Runner(name, partial(run, weights), kind))
            race(f"K={k} N={n}", [f"M={m}" for m in args.rows], runners, args.rounds)


def race_attention(args: argparse.Namespace, ggml: Ggml | None) -> None:
    random = np.random.default_rng(0)
    cases = []
    for keys in args.keys:
        for queries in args.queries:
            # Multiples of 1/32 in this range are exact in f16: every peer sees the same data.
            q, k, v = (
                np.rint(32 * random.standard_normal((*shape, HEAD_DIM), np.float32).clip(-4, 4)) / 32
                for shape in [(QUERY_HEADS, queries), (KV_HEADS, keys), (KV_HEADS, keys)]
            )
            grouped = q.reshape(KV_HEADS, -1, HEAD_DIM).astype(np.float64)
            weights = np.exp(SCALE * grouped @ k.astype(np.float64).transpose(0, 2, 1))
            want = weights @ v.astype(np.float64) / weights.sum(-1, keepdims=True)
            cases.append((q, k, v, want.reshape(q.shape)))

    def run(peer: AttentionPeer) -> list[float]:
        times = []
        for q, k, v, want in cases:
            with peer(q, k, v, args.pool_mib << 20) as call:
                times.append(median_micros(call, want, args.seconds))
        return times

    ours = partial(flatmul, args, "attention", "--heads", f"{QUERY_HEADS}/{KV_HEADS}")
    ours = partial(ours, "--head-dim", str(HEAD_DIM), "--mask", "none")
    ours = partial(ours, "--keys", ",".join(map(str, args.keys)))
    ours = partial(ours, "--queries", ",".join(map(str, args.queries)), "--dtype")
    runners = [Runner(f"flatmul {dtype}", partial(ours, dtype), None) for dtype in ("bf16", "f16")]
    for way in ("flash", "flash folded", "unfused", "unfused folded") if ggml else ():
        assert ggml
        peer = partial(ggml.attention, "flash" in way, "folded" in way)
        if re.search(args.peers, f"ggml {way}"):
            runners.append(Runner(f"ggml {way}", partial(run, peer), "f16"))
    columns = [f"{keys}x{queries}" for keys in args.keys for queries in args.queries]
    race(f"{QUERY_HEADS}/{KV_HEADS} heads of {HEAD_DIM}, keys x queries", columns, runners, args.rounds)


def race(title: str, columns: list[str], runners: list[Runner], rounds: int) -> None:
    """Print each runner's milliseconds, then flatmul's speed over the best peer of each kind."""
    for _ in range(rounds):
        for runner in runners:
            time.sleep(PAUSE_SECONDS)
            runner.rounds.append(runner.run())
    print(f"\n| {title}, ms | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for runner in runners:
        print(f"| {runner.name} | {' | '.join(f'{us / 1e3:.3g}' for us in runner.medians())} |")
    for kind in dict.fromkeys(runner.kind for runner in runners if runner.kind):
        best = np.min([runner.medians() for runner in runners if runner.kind == kind], axis=0)
        for ours in (runner for runner in runners if runner.kind is None):
            ratios = " | ".join(f"{ratio:.2f}x" for ratio in best / ours.medians())
            print(f"| {ours.name} over the best {kind} peer | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("suite", choices=("matmul", "attention"))
    add("--flatmul", default="target/release/flatmul", help="the flatmul command")
    add("--ggml-lib", type=Path, help="directory that holds libggml-base and libggml-cpu")
    add("--peers", default="", help="regular expression that selects peers by name")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=0.15, help="time spent on a peer's cell in each round")
    add(
        "--pool-mib",
        type=int,
        default=192,
        help="a peer's copies; flatmul's are 4 times the last cache, if more",
    )
    add("--format", default="affine4-g64")
    add("--precisions", nargs="+", default=["fast", "high", "exact"])
    add("--shapes", nargs="+", default=["4096x4096", "4096x14336"], help="KxN")
    add("--rows", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64, 512])
    add("--keys", type=int, nargs="+", default=[1024, 4096, 16384])
    add("--queries", type=int, nargs="+", default=[1, 9, 16])
    args = parser.parse_args()
    try:
        subprocess.run([args.flatmul, "devices", "--threads", str(args.threads)], check=True)
        ggml = Ggml(args.ggml_lib, args.threads) if args.ggml_lib else None
    except OSError as cause:
        sys.exit(f"error: {cause}")
    print(f"ggml {ggml.describe()}" if ggml else "ggml is left out: there is no --ggml-lib")
    (race_matmul if args.suite == "matmul" else race_attention)(args, ggml)


if __name__ == "__main__":
    main()
