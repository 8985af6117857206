"""The harness's vectors, as far as MLX's functions express them."""

import json
from functools import cache
from pathlib import Path

import flatmul
import numpy as np
import pytest
from common import assert_close, assert_same
from safetensors.numpy import load_file

FOLDER = Path(__file__).parents[2] / "crates/flatmul-harness/vectors"
CASES = [
    case
    for case in json.loads((FOLDER / "manifest.json").read_text())["cases"]
    if case["op"] != "gguf_dequantize"
]
load = cache(load_file)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_vector(case):
    tensors, options = load(FOLDER / case["file"]), dict(case["params"])
    given, wanted = (
        {role: tensors[key] for role, key in case[side].items()} for side in ("inputs", "outputs")
    )
    if case["op"] == "quantize":
        dense = wanted.pop("dequantized")
        planes = flatmul.quantize(given.pop("w"), **given, **options)
        for plane, role in zip(planes, ["wq", "scales", "biases"][: len(wanted)], strict=True):
            assert_same(plane, wanted[role])
        got = flatmul.dequantize(*planes, **given, **options, dtype=dense.dtype)
        # Which NaN a product gives is the processor's choice.
        assert_same(np.isnan(got), np.isnan(dense))
        assert_same(got[~np.isnan(got)], dense[~np.isnan(dense)])
        return
    reference = wanted.get("y_f32", wanted["y"]).copy()
    if case["op"] == "attention":
        if options.pop("causal"):
            options["mask"] = "causal"
        got = flatmul.scaled_dot_product_attention(**given, **options)
        if case.get("backend_specific"):
            # MLX's CPU back end gives a mean where a query sees no key.
            reference *= given["mask"].any(-1, keepdims=True)
    else:
        got = getattr(flatmul, case["op"])(given.pop("x"), given.pop("wq"), **given, **options)
    assert got.dtype == wanted["y"].dtype
    assert_close(got, reference)
