"""The operations that an engine needs, for NumPy and as torch's registered ones."""

import flatmul
import flatmul.torch as ours
import ml_dtypes
import numpy as np
import pytest
import torch
from common import assert_same, normal
from flatmul.torch import QuantizedWeights

pytestmark = pytest.mark.usefixtures("no_grad")
rng = np.random.default_rng(0)
sdpa = flatmul.scaled_dot_product_attention


def empty_cache(kind, *shape, device="cpu"):
    floats = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    return flatmul.quantize(floats, 32, 4) if kind == "affine" else floats.to(getattr(torch, kind))


def as_floats(cache, scale):
    return flatmul.dequantize(*cache, 32, 4) if isinstance(cache, tuple) else cache.bfloat16() * scale


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn", "affine"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_packed_and_paged_step_has_the_bits_of_separate_calls_on_each_sequence(
    device, kind, compiled
):
    def random(*shape):
        return torch.randn(shape, device=device).bfloat16()

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    weights = QuantizedWeights.fuse(
        *(QuantizedWeights.from_floats(random(n, 64) / 8, random(n)) for n in (128, 64, 64))
    )
    x, gains, head_gains, table = random(9, 64), random(64), random(6, 32), random(20, 32).float()
    caches, scale = (
        [empty_cache(kind, 5, 2, 4, 32, device=device) for _ in range(2)],
        2.0 if "8" in kind else 1.0,
    )
    pages, positions, slots = (
        integers([3, 1], [0, 4]),
        integers(0, 1, 2, 3, 4, 5, 0, 1, 0),
        integers(12, 13, 14, 15, 4, 5, 0, 1, -1),
    )
    scales, out = {"key_scale": scale, "value_scale": scale}, random(9, 4, 32)
    starts, counts = integers(0, 6, 8), integers(6, 2)

    def step(x, keys, values, out):
        written = {"key_cache": keys, "value_cache": values, "slots": slots.long(), **scales}
        turned = {"head_weights": head_gains, "positions": positions, "table": table}
        q, _, _ = ours.fused_qkv(x, weights, heads=(4, 2, 2), norm_weight=gains, **turned, **written)
        sequences = {"query_starts": starts, "key_counts": counts, "page_table": pages, **scales}
        return ours.attention(
            q, keys, values, scale=0.2, mask="causal", out=out, return_log_sum_exp=True, **sequences
        )[1]

    sums = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)(x, *caches, out)
    assert not out[8].any() and sums[:, 8].isneginf().all()
    heads = ours.linear(ours.rms_norm(x, gains, 1e-6), weights).view(9, 8, 32)
    normed = torch.stack([ours.rms_norm(heads[:, head], head_gains[head], 1e-6) for head in range(6)], 1)
    q, k = ours.rope(normed, positions, table).split([4, 2], 1)
    for rows in slice(0, 6), slice(6, 8):
        own = [empty_cache(kind, 1, 2, rows.stop - rows.start, 32, device=device) for _ in range(2)]
        queries, *new = (part[rows].transpose(0, 1)[None] for part in (q, k, heads[:, 6:]))
        for cache, floats in zip(own, new, strict=True):
            ours.write_cache(floats, cache, scale=scale)
            rounded = (
                flatmul.quantize(floats, 32, 4) if kind == "affine" else (floats / scale).to(cache.dtype)
            )
            assert torch.equal(as_floats(cache, scale), as_floats(rounded, scale))
        wanted, logs = sdpa(queries, *own, scale=0.2, mask="causal", return_log_sum_exp=True, **scales)
        assert torch.equal(out[rows], wanted[0].transpose(0, 1)) and torch.equal(sums[:, rows], logs[0])
        plain = sdpa(queries, *(as_floats(cache, scale) for cache in own), scale=0.2, mask="causal")
        assert (wanted - plain).norm() < 0.02 * plain.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_gate_and_residual_have_the_bits_of_separate_calls(device, compiled):
    x, gains = torch.randn(2, 3, 64, device=device).bfloat16(), torch.randn(64, device=device).bfloat16()
    up, down = (
        QuantizedWeights.from_floats(torch.randn(shape, device=device).bfloat16())
        for shape in [(256, 64), (64, 128)]
    )
    wanted = x + ours.linear(ours.gate(*ours.linear(ours.rms_norm(x, gains, 1e-6), up).chunk(2, -1)), down)

    def block(x):
        return ours.fused_linear(
            ours.fused_linear(x, up, norm_weight=gains, activation="silu"), down, residual=x
        )

    y = (torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block)(x)
    assert torch.equal(y, wanted) and torch.equal(x, wanted)


def test_prefetching_changes_no_bit(device):
    x, first, second = (
        torch.randn(shape, device=device).bfloat16() for shape in [(3, 64), (128, 64), (64, 64)]
    )
    weights, upcoming = flatmul.prepare(first), flatmul.prepare(second)
    wanted = flatmul.fused_linear(x, weights, activation="silu")
    assert torch.equal(flatmul.fused_linear(x, weights, activation="silu", prefetch=upcoming), wanted)
    q = flatmul.fused_qkv(x, weights, heads=(2, 1, 1), prefetch=upcoming)[0]
    assert torch.equal(q.flatten(1), weights.matmul(x)[:, :64])
    with pytest.raises(TypeError, match="prefetch must come from"):
        flatmul.fused_linear(x, weights, prefetch=second)


def test_a_tree_is_the_mask_of_its_ancestors_and_a_ring_holds_the_last_keys():
    q, (k, v) = normal(rng, 1, 2, 3, 16), normal(rng, 2, 1, 1, 9, 16)
    mask = np.ones((3, 9), bool)
    mask[0, 7:] = mask[1, 8] = mask[2, 7] = False
    assert_same(sdpa(q, k, v, scale=0.3, tree=np.array([[-1, 0, 0]])), sdpa(q, k, v, scale=0.3, mask=mask))
    rings, options = np.zeros((2, 1, 1, 6, 16), "float32"), {"scale": 0.3, "mask": "causal", "window_size": 4}
    sequences = {"ring": True, "key_counts": np.array([6]), "first_positions": np.array([3])}
    for ring, floats in zip(rings, (k, v), strict=True):
        flatmul.write_cache(floats[:, :, 3:], ring, **sequences)
    assert_same(rings[0][:, :, :3], k[:, :, 6:])
    assert_same(sdpa(q, *rings, **options, **sequences), sdpa(q, k, v, **options))


def test_numpy_gets_torchs_bits():
    x, w, ids = normal(rng, 5, 64), normal(rng, 3, 64, 64), rng.integers(3, size=(5, 2))
    table, slots = normal(rng, 9, 8), np.array([3, 0, -1, 7, 5])

    def everything(x, w, ids, table, slots, cache):
        weights, stack = flatmul.prepare(*flatmul.quantize(w[0])), flatmul.prepare(*flatmul.quantize(w))
        narrow = flatmul.prepare(*flatmul.quantize(w[..., :32], 32), group_size=32)
        caches = {"key_cache": cache[..., :16], "value_cache": cache[..., 16:], "slots": slots}
        return [
            *flatmul.fused_qkv(
                x, weights, x[1], heads=(2, 1, 1), positions=ids[:, 0], table=table, adjacent=True, **caches
            ),
            flatmul.fused_linear(x, weights, norm_weight=x[0], residual=x + 1),
            flatmul.experts(x, stack, narrow, ids - 1, x[:, :2], activation="gpt-oss", skip_negative=True),
            *flatmul.add_rms_norm(x, x, x[0], 1e-5),
            *flatmul.top_k(x, 3, renormalize=False),
            *flatmul.argmax(x),
            flatmul.log_probabilities(x, ids),
            flatmul.log_softmax(x),
            flatmul.layer_norm(x, x[0], x[1], 1e-5),
            flatmul.dense_linear(x, w[0].T),
            flatmul.rope(x.reshape(5, 4, 16), ids[:, 0], table),
            weights.lookup(ids),
        ]

    cache, theirs = (
        np.zeros((2, 1, 4, 32), ml_dtypes.float8_e4m3fn),
        torch.zeros(2, 1, 4, 32).to(torch.float8_e4m3fn),
    )
    tensors = map(torch.from_numpy, (x, w, ids, table, slots))
    for array, tensor in zip(
        everything(x, w, ids, table, slots, cache), everything(*tensors, theirs), strict=True
    ):
        assert_same(array, tensor.numpy())
    assert cache.any() and cache.tobytes() == theirs.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_scores_and_dense_products_have_the_same_bits_in_any_batch(device, dtype):
    x, weight = 3 * torch.randn(2, 35, 5003, device=device, dtype=dtype), torch.randn(9, 5003, device=device)
    ids, logs = torch.randint(5003, (2, 35), device=device), ours.log_softmax(x)
    torch.testing.assert_close(logs, x.double().log_softmax(-1).float())
    assert torch.equal(ours.log_probabilities(x, ids), logs.gather(2, ids[..., None])[..., 0])
    assert torch.equal(ours.argmax(x)[1], logs.amax(2)) and torch.equal(ours.log_softmax(x[1, 3]), logs[1, 3])
    for _ in range(2):
        y, wanted = ours.dense_linear(x, weight), x.double() @ weight.double().T
        assert (y - wanted).norm() < (1e-5 if dtype == torch.float32 else 4e-3) * wanted.norm()
        assert torch.equal(ours.dense_linear(x[1, 3], weight), y[1, 3])
        weight.data.normal_()


def test_other_ranks_experts_are_skipped_quietly(device):
    x, floats = torch.randn(7, 64, device=device), torch.randn(4, 32, 64, device=device)
    ids, whole = torch.randint(4, (7, 2), device=device), QuantizedWeights.from_floats(floats)
    own = ours.gather(x, QuantizedWeights.from_floats(floats[2:]), ids - 2, skip_negative=True)
    flatmul.check_indices()
    assert torch.equal(own, ours.gather(x, whole, ids) * (ids >= 2)[..., None])


def test_bad_input_is_refused_by_name():
    x, heads, ids = normal(rng, 2, 64), normal(rng, 1, 1, 2, 64), np.array([0, 64])
    weights = flatmul.prepare(normal(rng, 64, 64))
    for call, error, words in [
        (lambda: flatmul.log_probabilities(x, ids), IndexError, "out of range"),
        (lambda: flatmul.log_probabilities(x, ids[:1]), ValueError, "leading axes"),
        (lambda: weights.lookup(ids), IndexError, "out of range"),
        (lambda: flatmul.rope(heads[0].swapaxes(0, 1), ids, x), IndexError, "out of range"),
        (lambda: flatmul.write_cache(x[:, None], heads, ids), IndexError, "out of range"),
        (lambda: flatmul.write_cache(x[:, None].astype("float16"), heads, ids), ValueError, "f16"),
        (lambda: flatmul.gate(x, x[:1]), ValueError, "one type and shape"),
        (lambda: flatmul.activate(x, "relu"), ValueError, "not 'relu'"),
        (lambda: flatmul.top_k(x, 65), ValueError, "1 to 64"),
        (lambda: flatmul.dense_linear(x, x.T), ValueError, r"\[N, K\]"),
        (lambda: flatmul.fused_linear(x, weights, residual=x), ValueError, "overlaps"),
        (lambda: flatmul.fused_linear(x, weights, residual=x + 1, activation="silu"), ValueError, "not both"),
        (lambda: flatmul.fused_qkv(x, weights, heads=(3, 1, 1)), ValueError, "64 outputs"),
        (
            lambda: flatmul.fused_qkv(x, weights, heads=(2, 1, 1), table=x),
            ValueError,
            "both positions and table",
        ),
        (lambda: sdpa(heads, heads, heads, scale=1, query_starts=ids), ValueError, "3 axes"),
        (lambda: sdpa(heads, heads, heads, scale=1, out=heads), ValueError, "overlaps"),
        (lambda: sdpa(heads, heads, heads, scale=1, key_scale=2), ValueError, "not FP8"),
        (lambda: sdpa(heads, flatmul.quantize(heads), heads, scale=1), ValueError, "alike"),
    ]:
        with pytest.raises(error, match=words):
            call()
