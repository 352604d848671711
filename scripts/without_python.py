"""Small depthwise layers beside XNNPACK, in µs: whole calls, and less a call that has no work."""

import contextlib
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmops._tools.suites import SUITES, _worker
from tvmops.bench._run import worker
from tvmops.testing._examples import EXAMPLES

SUITE = SUITES["depthwise2d"]
ROWS = [row for row in SUITE.rows if "MobileNetV2" in row.label]
EMPTY = {**ROWS[0].sizes, "channels": 1, "size": (1, 1)}


def microseconds(workers: Mapping[str, Any], sizes: Mapping[str, Any]) -> Any:
    times: dict[str, list[float]] = {name: [] for name in workers}
    for name, process in workers.items():
        first = next(c for c in SUITE.contenders if c.name == name).channels_first
        operator = EXAMPLES[SUITE.channels_first if first else SUITE.channels_last]
        arrays = operator.inputs(call := operator.call(**sizes), np.random.default_rng(0))
        expected = operator.expected(call, arrays)
        process.call(_worker.prepare, SUITE.name, name, call, arrays, expected, "cpu")
    for name in list(workers) * 9:
        times[name].append(min(workers[name].call(_worker.one_round, 0.03, "cpu")))
    return np.array([1e6 * statistics.median(each) for each in times.values()])


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker(False)) for name in ("tvmops", "XNNPACK")}
        empty = microseconds(workers, EMPTY)
        print(f"A call with no work takes us {empty[0]:.1f} µs, and XNNPACK {empty[1]:.1f} µs.")
        for row in ROWS:
            whole = microseconds(workers, row.sizes)
            pairs = (f"{a:.1f} | {b:.1f} | {b / a:.2f}×" for a, b in (whole, whole - empty))
            print("|", " | ".join([row.label, *pairs]), "|", flush=True)
