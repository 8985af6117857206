#!/usr/bin/env python3
"""Judge whether time is flat in the row count, from sweeps of `flatmul bench matmul` or `bench attention`.

    for sweep in 1 2 3; do flatmul bench matmul --rows 1..128 --json; done > sweeps.jsonl
    python3 benchmarks/flat.py sweeps.jsonl

t(M) is the median time of M rows over the sweeps, for M up to 128.

    no inversion   t(M) <= 1.05 * t(M') for every larger M'
    no cliff       t(M+1) <= t(M) * (r + 0.10), where r = (M+1)/M

On a CPU the constants are 1.15 and 0.20. On CUDA, from M = 32 on, r is the growth of the padded
row count where M+1 rows need another step of 8. For attention M counts queries, each of which is as many
rows as the head ratio, and a step is 64 rows. On wgpu every step is 16 rows, the side of NVIDIA's matrices.

The sweeps must share their dtype, precision and heads, which their lines do not name. The exit code is 0 if
every curve is flat, 1 if one is not, and 2 if the input cannot be judged.
"""

import argparse
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

MAX_ROWS = 128


class InputError(Exception):
    """The sweeps cannot be judged."""


@dataclass(frozen=True)
class Rule:
    inversion: float
    slack: float
    # The rows in a step of the matrix instruction, and the row count from which a step is allowed for.
    step: int = 1
    first_step: int = 1
    # The instruction's rows that one of M takes.
    width: int = 1
    # The step for attention, if it has one.
    query_step: int = 0

    def growth(self, rows: int) -> float:
        """The most that t(rows + 1) / t(rows) may be."""
        before, after = (math.ceil(count * self.width / self.step) for count in (rows, rows + 1))
        padded = after / before if rows >= self.first_step else 1
        return max(padded, (rows + 1) / rows) + self.slack


RULES = {
    "cpu": Rule(inversion=1.15, slack=0.20),
    "cuda": Rule(inversion=1.05, slack=0.10, step=8, first_step=32, query_step=64),
    "wgpu": Rule(inversion=1.05, slack=0.10, step=16, query_step=16),
}


class Shape(NamedTuple):
    device: str
    name: str
    is_attention: bool

    def __str__(self) -> str:
        return f"{self.device} {self.name}"


class Cell(NamedTuple):
    shape: Shape
    rows: int
    kernel: str
    micros: float


class Point(NamedTuple):
    """The median of the sweeps at one row count."""

    rows: int
    kernel: str
    micros: float

    def __str__(self) -> str:
        return f"M={self.rows} {self.micros:.2f} us ({self.kernel})"


class Comparison(NamedTuple):
    """The time of `point` over that of `base`, and the most that it may be."""

    kind: str
    point: Point
    base: Point
    limit: float

    @property
    def ratio(self) -> float:
        return self.point.micros / self.base.micros

    def __str__(self) -> str:
        return f"{self.kind}: {self.point} is {self.ratio:.3f}x {self.base}; the limit is {self.limit:.3f}x"


def parse_cell(line: str) -> Cell | None:
    """A line's cell, or None for a kernel that `--all-kernels` timed and the planner did not pick."""
    fields = json.loads(line)
    if "ql" in fields:
        name, rows = f"mask {fields['mask']}, {int(fields['kl'])} keys", fields["ql"]
        if fields.get("sequences", 1) != 1:
            name += f", {int(fields['sequences'])} sequences"
        if "tokens" in fields:
            name += f", packed with a prompt of {int(fields['prompt'])}" if "prompt" in fields else ", packed"
    else:
        name, rows = f"{fields['format']} {int(fields['k'])}x{int(fields['n'])}", fields["m"]
    cell = Cell(
        Shape(str(fields["device"]), name, "ql" in fields),
        int(rows),
        str(fields["kernel"]),
        float(fields["us"]),
    )
    if cell.rows < 1 or not 0 < cell.micros < math.inf:
        raise ValueError("m and us must be positive and finite")
    return cell if fields.get("picked", True) else None


def read_cells(path: Path) -> Iterator[Cell]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    for number, line in enumerate(lines, 1):
        try:
            cell = parse_cell(line) if line.strip() else None
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{path}:{number} is not a line of `bench --json`: {error!r}") from error
        if cell is not None:
            yield cell


def curves(cells: Iterable[Cell], sweeps: int) -> dict[Shape, list[Point]]:
    """Each shape's medians, in the order of their rows. A gap could hide a cliff, so it is refused."""
    groups: dict[Shape, dict[int, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        if cell.rows <= MAX_ROWS:
            groups[cell.shape][cell.rows].append(cell)
    if not groups:
        raise InputError(f"there is no cell of at most {MAX_ROWS} rows")
    result: dict[Shape, list[Point]] = {}
    for shape, by_rows in groups.items():
        span = range(min(by_rows), max(by_rows) + 1)
        if len(span) < 2:
            raise InputError(f"{shape}: one row count is no curve")
        for rows in span:
            if len(by_rows[rows]) != sweeps:
                raise InputError(f"{shape}: M={rows} was timed {len(by_rows[rows])} times, not {sweeps}")
        result[shape] = [
            Point(rows, by_rows[rows][0].kernel, statistics.median(cell.micros for cell in by_rows[rows]))
            for rows in span
        ]
    return result


def comparisons(points: list[Point], rule: Rule) -> Iterator[Comparison]:
    """Each point against the quickest one of more rows, and the next point against it."""
    for index, point in enumerate(points[:-1]):
        later = points[index + 1 :]
        yield Comparison("inversion", point, min(later, key=lambda other: other.micros), rule.inversion)
        yield Comparison("cliff", later[0], point, rule.growth(point.rows))


def judge(shape: Shape, points: list[Point], head_ratio: int) -> bool:
    """Prints a curve's verdict with its violations, or else with its closest call."""
    rule = RULES.get(shape.device.partition(":")[0])
    if rule is None:
        raise InputError(f"there is no rule for the device `{shape.device}`")
    if shape.is_attention and rule.query_step:
        rule = replace(rule, step=rule.query_step, first_step=1, width=head_ratio)
    compared = list(comparisons(points, rule))
    violations = [comparison for comparison in compared if comparison.ratio > comparison.limit]
    print(f"{shape}, M={points[0].rows}..{points[-1].rows}: {'NOT FLAT' if violations else 'flat'}")
    for violation in violations:
        print(f"  {violation}")
    if not violations:
        print(f"  closest {max(compared, key=lambda comparison: comparison.ratio / comparison.limit)}")
    return not violations


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="lines of one or more sweeps")
    parser.add_argument("--sweeps", type=int, default=3, help="how often each cell was timed (default: 3)")
    parser.add_argument("--head-ratio", type=int, default=6, help="query heads for a KV head (default: 6)")
    arguments = parser.parse_args(argv)
    if min(arguments.sweeps, arguments.head_ratio) < 1:
        parser.error("--sweeps and --head-ratio must be positive")
    try:
        cells = (cell for path in arguments.files for cell in read_cells(path))
        found = curves(cells, arguments.sweeps).items()
        verdicts = [judge(shape, points, arguments.head_ratio) for shape, points in found]
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{sum(verdicts)} of {len(verdicts)} curves are flat")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
