"""`vllm serve`, as a user starts it on a machine without a GPU."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from common import skip_without_vllm

skip_without_vllm()

import openai

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM would take the GPU")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Those with which test_vllm.py keeps its engines in one process. A user sets none.
_UNSET = (
    "TRITON_INTERPRET",
    "CUDA_VISIBLE_DEVICES",
    "VLLM_ENABLE_V1_MULTIPROCESSING",
    "VLLM_USE_V2_MODEL_RUNNER",
)


@contextmanager
def server(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--quantization", "flatmul"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--kv-cache-memory-bytes", "256M", *arguments]
    environment = {name: own for name, own in os.environ.items() if name not in _UNSET}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    process, deadline = (
        subprocess.Popen(command, env=environment, start_new_session=True),
        time.monotonic() + 900,
    )
    try:
        while True:
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.5)
        yield client
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


@pytest.mark.parametrize("workers", [1, 3])
def test_twenty_requests_at_once_equal_the_same_one_by_one(workers, capfd):
    questions = [
        "What is the capital of France?",
        *(f"{'Please, ' * own}count to {own}." for own in range(19)),
    ]
    with server("--tensor-parallel-size", str(workers)) as client:

        def ask(number):
            drawn = {"temperature": 0.8, "top_p": 0.9, "seed": number} if number % 2 else {"temperature": 0}
            (choice,) = client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": questions[number]}],
                max_tokens=4 if number else 8,
                logprobs=True,
                top_logprobs=3,
                **drawn,
            ).choices
            return choice.message.content, choice.logprobs.model_dump()

        with ThreadPoolExecutor(20) as pool:
            together = list(pool.map(ask, range(20)))
        assert together == list(map(ask, range(20)))
    assert "Paris" in together[0][0]
    assert "Cannot access accelerator" not in "".join(capfd.readouterr())
