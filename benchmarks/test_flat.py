"""Run with `python3 -m unittest discover benchmarks`."""

import io
import json
import tempfile
import unittest
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import flat


def sweep(
    device: str, time: Callable[[int], float], rows: Iterable[int] = range(1, 129), **more: bool
) -> str:
    shape = {"device": device, "format": "affine4-g64", "k": 64, "n": 32, "kernel": "tile", **more}
    return "".join(json.dumps({**shape, "m": m, "us": time(m)}) + "\n" for m in rows)


def jump(after: int, factor: float) -> Callable[[int], float]:
    return lambda rows: 10 * factor if rows > after else 10


def run(text: str) -> tuple[int, str]:
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(output), redirect_stderr(output):
        path = Path(folder, "sweeps.jsonl")
        path.write_text(text)
        return flat.main([str(path)]), output.getvalue()


class Flat(unittest.TestCase):
    def test_attention_may_jump_only_where_its_rows_need_another_step(self) -> None:
        for after, factor, code in [(21, 1.59, 0), (21, 1.61, 1), (22, 1.14, 0), (22, 1.15, 1)]:
            shape = {"device": "cuda:0", "mask": "none", "kl": 1024, "kernel": "tile"}
            lines = [json.dumps({**shape, "ql": q, "us": jump(after, factor)(q)}) for q in range(1, 65)]
            self.assertEqual(run("\n".join(3 * lines))[0], code, (after, factor))

    def test_each_limit_passes_just_inside_and_fails_just_outside(self) -> None:
        limits = [
            ("cuda:0", 16, 17 / 16 + 0.1),
            ("cuda:0", 24, 25 / 24 + 0.1),
            ("cuda:0", 32, 40 / 32 + 0.1),
            ("cuda:0", 33, 34 / 33 + 0.1),
            ("cuda:1", 120, 128 / 120 + 0.1),
            ("cuda:0", 50, 1 / 1.05),
            ("cpu", 1, 2.2),
            ("cpu", 32, 33 / 32 + 0.2),
            ("cpu", 50, 1 / 1.15),
        ]
        for device, after, limit in limits:
            with self.subTest(device=device, after=after):
                self.assertEqual(run(3 * sweep(device, jump(after, limit**0.99)))[0], 0)
                code, output = run(3 * sweep(device, jump(after, limit**1.01)))
                self.assertEqual(code, 1)
                self.assertIn(f"cliff: M={after + 1} " if limit > 1 else f"inversion: M={after} ", output)

    def test_a_slow_descent_is_an_inversion(self) -> None:
        self.assertEqual(run(3 * sweep("cuda:0", lambda rows: 10 - rows / 100))[0], 1)

    def test_the_median_decides(self) -> None:
        good, bad = sweep("cpu", float), sweep("cpu", jump(8, 5))
        self.assertEqual([run(good + bad + good)[0], run(bad + good + bad)[0]], [0, 1])

    def test_losing_kernels_and_long_batches_are_left_out(self) -> None:
        lines = sweep("cpu", jump(128, 9), range(1, 200)) + sweep("cpu", jump(4, 9), picked=False)
        self.assertEqual(run(3 * lines)[0], 0)

    def test_what_cannot_be_judged_is_refused(self) -> None:
        refused = [
            ("", "no cell"),
            ("[1]\n", "sweeps.jsonl:1"),
            (3 * sweep("cpu", lambda _: 0), "positive"),
            (3 * sweep("cpu", float, [4]), "no curve"),
            (3 * sweep("cpu", float, [1, 2, 4]), "M=3 was timed 0 times"),
            (2 * sweep("cpu", float), "timed 2 times, not 3"),
            (3 * sweep("tpu", float), "`tpu`"),
        ]
        for text, words in refused:
            code, output = run(text)
            self.assertEqual(code, 2)
            self.assertIn(words, output)
