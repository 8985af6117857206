#!/usr/bin/env python3
"""Compare `flatmul quantize` with `mlx_lm.convert`, tensor by tensor, and have mlx-lm run our result.

    pip install 'mlx[cpu]' mlx-lm
    cargo build --release
    python3 tools/compare_convert.py FLOAT_MODEL affine4-g64 mxfp4

The exit code is 1 if a name, a type, a shape, a bit or a quantization setting differs.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import cast

import mlx.core as mx
import mlx_lm

FLATMUL = Path(__file__).resolve().parents[1] / "target/release/flatmul"


def contents(folder: Path) -> dict[str, object]:
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    found: dict[str, object] = {key: settings[key] for key in ("bits", "group_size", "mode")}
    for path in folder.glob("model*.safetensors"):
        for name, array in cast(dict[str, mx.array], mx.load(str(path))).items():
            found[name] = (array.dtype, array.shape, bytes(array.view(mx.uint8)))
    return found


def differences(flatmul: Path, model: str, name: str) -> tuple[int, list[str]]:
    """How many things were compared, and those that differ."""
    affine = re.fullmatch(r"affine(\d)-g(\d+)", name)
    settings = {"q_bits": int(affine[1]), "q_group_size": int(affine[2])} if affine else {"q_mode": name}
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "ours"), Path(scratch, "theirs")
        command = [str(flatmul), "quantize", "--format", name, "--out", str(folders[0]), "--", model]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        mlx_lm.convert(model, str(folders[1]), quantize=True, **settings)
        ours, theirs = map(contents, folders)
        for found, folder in zip((ours, theirs), folders, strict=True):
            loaded = mlx_lm.load(str(folder))[0]
            loaded.set_dtype(mx.float32)
            found["logits"] = loaded(mx.array([[1, 2]])).tolist()
    return len(theirs), sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a float model's folder, or its id on the hub")
    parser.add_argument("formats", nargs="+")
    parser.add_argument("--flatmul", type=Path, default=FLATMUL)
    arguments = parser.parse_args(argv)
    failed = False
    for name in arguments.formats:
        count, differing = differences(arguments.flatmul, arguments.model, name)
        print(f"{name}: {len(differing)} of {count} differ", *differing[:5])
        failed |= bool(differing)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
