import os
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
import torch

needs_cuda = pytest.mark.skipif(
    not torch.cuda.is_available() and "cuda" not in os.environ.get("FLATMUL_REQUIRE", ""),
    reason="no CUDA device",
)

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float32"), np.dtype("float16"), BF16]
# Of the largest magnitude in a result, as for the vectors.
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def normal(rng, *shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def assert_same(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert got.tobytes() == wanted.tobytes()


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    errors, wanted = got.astype("float64") - wanted.astype("float64"), wanted.astype("float64")
    assert np.abs(errors).max(initial=0) <= TOLERANCE[got.dtype.name] * np.abs(wanted).max(initial=0)


def skip_without_vllm():
    if not find_spec("vllm") and "vllm" not in os.environ.get("FLATMUL_REQUIRE", ""):
        pytest.skip("no vLLM", allow_module_level=True)
