"""What goes beyond MLX: prepared weights, fused products, experts, and paged and ragged attention."""

import gc
import re
import subprocess
import sys
from pathlib import Path

import flatmul
import numpy as np
import pytest
from common import BF16, FLOATS, assert_close, assert_same, normal
from flatmul import _devices, _products

rng = np.random.default_rng(0)


def test_the_readme_example_runs_without_torch():
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{example}"], check=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("precision", [None, "exact", "high", "fast"])
def test_a_row_has_the_same_bits_in_any_batch(dtype, precision):
    weights, x = (
        flatmul.prepare(*flatmul.quantize(normal(rng, 40, 128, dtype=dtype))),
        normal(rng, 70, 128, dtype=dtype),
    )
    y = weights.matmul(x, precision=precision)
    assert_same(weights.matmul(x[66], precision=precision), y[66])
    assert_same(
        weights.matmul(x.reshape(7, 10, 128)[:, :2], precision=precision), y.reshape(7, 10, 40)[:, :2]
    )


def test_out_bias_and_dtype():
    w, x, bias = normal(rng, 40, 100), normal(rng, 2, 3, 100), normal(rng, 40, dtype=BF16)
    weights, wide = flatmul.prepare(w), np.zeros((2, 3, 50), "float16")
    out = wide[..., 5:45]
    assert weights.matmul(x, out, bias=bias) is out
    assert_close(out, x @ w.T + bias)
    assert_same(weights.matmul(x, bias=bias, dtype=np.float16), out)
    assert not wide[..., :5].any() and not wide[..., 45:].any()


@pytest.mark.parametrize("mode", ["affine", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("transpose", [True, False])
def test_export_gives_back_a_stack(mode, transpose):
    planes = flatmul.quantize(normal(rng, 2, 3, 5, 64, dtype=BF16), mode=mode)
    for got, wanted in zip(
        flatmul.prepare(*planes, transpose=transpose, mode=mode).export(), planes, strict=True
    ):
        assert_same(got, wanted)


def test_fused_weights_give_each_matrixs_product():
    parts, x = (
        [flatmul.prepare(*flatmul.quantize(normal(rng, n, 64))) for n in (24, 5, 9)],
        normal(rng, 3, 64),
    )
    fused = flatmul.fuse(*parts)
    assert (fused.shape, fused.widths) == ((38, 64), (24, 5, 9))
    assert_same(fused.matmul(x), np.hstack([part.matmul(x) for part in parts]))
    with pytest.raises(ValueError, match="one format"):
        flatmul.fuse(parts[0], flatmul.prepare(normal(rng, 3, 64)))


def test_each_expert_has_its_own_global_scale():
    w, largest, ids = normal(rng, 3, 8, 64), np.array([4, 5, 9], "float32"), np.array([[2, 0], [1, 2]])
    planes, x = flatmul.quantize(w, mode="nvfp4"), normal(rng, 2, 64)
    y = flatmul.prepare(*planes, mode="nvfp4", global_scale=largest).gather(x, ids)
    for (token, choice), expert in np.ndenumerate(ids):
        alone = flatmul.prepare(
            *(plane[expert] for plane in planes), mode="nvfp4", global_scale=largest[expert]
        )
        assert_same(y[token, choice], alone.matmul(x[token]))


def test_a_paged_ragged_batch_has_the_bits_of_each_sequence_alone():
    q, (k, v) = normal(rng, 2, 4, 3, 32, dtype=BF16), normal(rng, 2, 6, 2, 16, 32, dtype=BF16)
    table, keys, queries = np.array([[4, 1, 5], [0, 3, -1]]), np.array([41, 18]), np.array([3, 2])
    options = {"scale": 0.2, "mask": "causal", "soft_cap": 3.0}
    out = flatmul.scaled_dot_product_attention(
        q, k, v, page_table=table, key_counts=keys, query_counts=queries, **options
    )
    for index in range(2):
        own = (np.concatenate(pool[table[index]], 1)[None, :, : keys[index]] for pool in (k, v))
        alone = flatmul.scaled_dot_product_attention(q[index, None, :, : queries[index]], *own, **options)
        assert_same(out[index, :, : queries[index]], alone[0])
    assert not out[1, :, 2].any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4", 1, 2, 3, 4, 5, 6, 8])
def test_unprepared_weights_give_the_bits_of_prepared_ones(mode, dtype):
    options = {"mode": mode} if isinstance(mode, str) else {"bits": mode, "group_size": 32}
    # Experts begin inside a panel, and K ends inside the second round of transposing.
    planes, x = (
        flatmul.quantize(normal(rng, 3, 37, 608, dtype=dtype), **options),
        normal(rng, 5, 608, dtype=dtype),
    )
    first, ids = [plane[0] for plane in planes], np.array([[2, 0], [1, 2]], "int32")
    for rows, precision in (x[:1], None), (x, "fast"):
        wanted = flatmul.prepare(*first, **options).matmul(rows, precision=precision)
        assert_same(flatmul.quantized_matmul(rows, *first, **options, precision=precision), wanted)
    got = flatmul.gather_qmm(x[:2, None, None], *planes, rhs_indices=ids, **options)
    assert_same(got[:, :, 0], flatmul.prepare(*planes, **options).gather(x[:2], ids))


@pytest.mark.parametrize("row", [0, 1023])
def test_a_huge_scale_is_found_by_whichever_thread_has_it(row):
    codes, scales = np.full((1024, 128), 0xFFFF_FFFF, "uint32"), np.ones((1024, 16), BF16)
    scales[row] = 2.0**110
    # Sums of integers times that scale would overflow.
    y = flatmul.quantized_matmul(np.full((1, 1024), 2.0**-20, BF16), codes, scales, 0 * scales)
    assert_same(y[0], scales[:, 0] * BF16.type(15 / 1024))


def test_only_transposed_weights_are_kept_and_only_while_they_live_unchanged():
    planes, x = flatmul.quantize(normal(rng, 64, 64)), normal(rng, 1, 64)
    key = id(planes[0])
    flatmul.quantized_matmul(x, *planes)
    assert key not in _products._prepared
    flatmul.quantized_matmul(x, *planes, False)
    kept = _products._prepared[key]
    flatmul.quantized_matmul(x, *planes, False)
    assert _products._prepared[key] is kept
    for index in range(3):
        planes[index][7, -1] += 1
        assert_same(flatmul.quantized_matmul(x, *planes, False), flatmul.prepare(*planes, False).matmul(x))
    del planes
    gc.collect()
    assert key not in _products._prepared


def test_every_nvrtc_is_found_in_its_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert _devices.nvrtc_folders() == []
    folders = [tmp_path / "nvidia/cu13/lib", tmp_path / "nvidia/cuda_nvrtc/lib"]
    for folder, major in zip(folders, (13, 12), strict=True):
        folder.mkdir(parents=True)
        (folder / f"libnvrtc.so.{major}").touch()
    assert _devices.nvrtc_folders() == folders
