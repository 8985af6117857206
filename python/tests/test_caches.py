"""What attention copies of a cache before the kernel runs, and what it then declares settled."""

import tracemalloc

import flatmul
import numpy as np
import pytest
import torch
from common import BF16, assert_same, needs_cuda, normal
from flatmul import _native
from flatmul.torch import attention

rng = np.random.default_rng(0)


@pytest.fixture
def settled(monkeypatch):
    """The settled keys of each native call."""
    seen, native = [], _native.attention

    def spy(*arguments):
        *_, (_, _, _, _, _, settled_keys, _, _), _ = arguments
        seen.append(settled_keys)
        native(*arguments)

    monkeypatch.setattr(_native, "attention", spy)
    return seen


def paged_call(device, page=16, size=32):
    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    k, v = torch.randn(2, 6, 2, page, size, device=device).bfloat16()
    return {
        "q": torch.randn(2, 4, 2, size, device=device).bfloat16(),
        "k": k,
        "v": v,
        "key_counts": integers([2 * page, page + 4]),
        "query_counts": integers([2, 1]),
        "first_positions": integers([0, 3]),
        "page_table": integers([[4, 1], [0, 3]]),
    }


def with_gaps(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


SEQUENCES = ["key_counts", "query_counts", "first_positions", "page_table"]
COPIED = [
    *((name, torch.Tensor.long) for name in SEQUENCES),
    *((name, with_gaps) for name in ["k", "v", *SEQUENCES]),
    ("q", torch.Tensor.float),
    ("k", torch.Tensor.float),
]


@pytest.mark.parametrize(("name", "change"), COPIED)
def test_nothing_is_settled_once_the_wrapper_has_copied_it(device, settled, name, change):
    given = paged_call(device)
    changed = {**given, name: change(given[name])}
    wanted = flatmul.scaled_dot_product_attention(**changed, scale=0.2)
    assert torch.equal(flatmul.scaled_dot_product_attention(**changed, scale=0.2, settled_keys=16), wanted)
    assert settled == [0, 0]
    with pytest.raises(ValueError, match="33 keys are settled, of only 32"):
        flatmul.scaled_dot_product_attention(**changed, scale=0.2, settled_keys=33)


def test_the_callers_own_arrays_stay_settled_unless_a_compiler_may_copy_them(device, settled):
    given = paged_call(device)
    given["q"] = with_gaps(given["q"])

    def step():
        return attention(**given, scale=0.2, settled_keys=16)

    assert torch.equal(step(), torch.compile(step, fullgraph=True, backend="aot_eager")())
    assert settled == [16, 0]


@needs_cuda
@pytest.mark.parametrize(("name", "change"), COPIED)
def test_a_replay_reads_the_wrappers_copies_only_once_they_are_written(name, change):
    """In a graph the kernel follows the copy at once, and the copy's memory still holds the last replay's values."""
    torch.manual_seed(0)
    calls = [paged_call("cuda", 1024, 128) for _ in range(2)]
    for own in SEQUENCES:
        calls[1][own] = calls[1][own].flip(0)
    calls = [{**call, name: change(call[name])} for call in calls]
    wanted = [flatmul.scaled_dot_product_attention(**call, scale=0.1) for call in calls]
    given = {own: tensor.clone() for own, tensor in calls[0].items()}
    given[name], graph = change(given[name]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flatmul.scaled_dot_product_attention(**given, scale=0.1, settled_keys=1024)
    for turn in range(20):
        for own, tensor in calls[turn % 2].items():
            given[own].copy_(tensor)
        torch.cuda.synchronize()
        graph.replay()
        assert torch.equal(out, wanted[turn % 2])


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("columns", [3, 4096])
@pytest.mark.parametrize("pool_of", [lambda pool: pool.astype(BF16), np.asfortranarray])
def test_only_the_pages_in_use_are_converted(columns, pool_of):
    q, pools = normal(rng, 2, 2, 1, 8), [pool_of(normal(rng, 4096, 1, 16, 8)) for _ in "kv"]
    table = np.full((2, columns), -1, "int32")
    table[:, :3] = [[4095, 7, 300], [7, 0, -1]]
    options = {"scale": 0.3, "page_table": table, "key_counts": np.array([41, 18], "int32")}
    wanted = flatmul.scaled_dot_product_attention(
        q, *(np.array(own, "float32", order="C") for own in pools), **options
    )
    got, peak = peak_bytes(lambda: flatmul.scaled_dot_product_attention(q, *pools, **options))
    assert_same(got, wanted)
    assert peak < pools[0].nbytes / 10
    for page in 4096, -1:
        table[0, 1] = page
        with pytest.raises(IndexError):
            flatmul.scaled_dot_product_attention(q, *pools, **options)


def test_tensors_give_the_bits_of_a_pool_that_was_converted_whole(device):
    given = paged_call(device)
    given["q"] = given["q"].float()
    whole = {**given, "k": given["k"].float(), "v": given["v"].float()}
    assert torch.equal(attention(**given, scale=0.2), attention(**whole, scale=0.2))


def test_only_the_slots_in_use_of_a_ragged_cache_are_converted(monkeypatch):
    lent, native = [], _native.attention
    monkeypatch.setattr(
        _native, "attention", lambda device, qkv, *rest: lent.extend(qkv) or native(device, qkv, *rest)
    )
    monkeypatch.setattr(np, "empty", np.zeros)
    q, (k, v) = normal(rng, 2, 2, 1, 8), normal(rng, 2, 2, 1, 500, 8, dtype=BF16)
    options = {"scale": 0.3, "key_counts": np.array([9, 20])}
    got = flatmul.scaled_dot_product_attention(q, k, v, **options)
    assert not lent[1][0][:, :, 20:].any() and not lent[2][0][:, :, 20:].any()
    assert_same(
        got, flatmul.scaled_dot_product_attention(q, k.astype("float32"), v.astype("float32"), **options)
    )
