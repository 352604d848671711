"""The part of the benchmark that runs in each contender's own process."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from tvmops._suites import SUITES
from tvmops._timing import time_calls, wait_until_idle
from tvmops._workload import Workload
from tvmops.testing._arrays import Array, assert_close

# Peers round coordinates and order their sums in their own ways.
_PEER_TOLERANCE = 1e-3

_calls: list[Callable[[], Any]] = []


def prepare(
    suite: str, name: str, workload: Workload, arrays: list[Array], expected: Array, device: str
) -> float:
    """Checks the contender's output in each setting. Returns the time that one call took."""
    contender = next(c for c in SUITES[suite].contenders if c.name == name)
    _calls.clear()
    elapsed = []
    for run in contender.prepare(workload, arrays, device):
        start = time.perf_counter()
        value = run.call()
        elapsed.append(time.perf_counter() - start)
        if contender.role != "scale":
            tolerance = None if contender.role == "ours" else _PEER_TOLERANCE
            right = expected if run.expected is None else run.expected
            assert_close(run.result(value), right, tolerance)
        _calls.append(run.call if device == "cpu" else _finishing(run.call))
    wait_until_idle()
    return min(elapsed)


def one_round(seconds: float) -> list[float]:
    """The median time in each setting, after a warm-up."""
    medians = []
    for call in _calls:
        warm_up = time_calls(call, seconds / 3)
        # A call that outlasts the round warms itself up.
        times = warm_up if warm_up[0] > seconds else time_calls(call, seconds)
        medians.append(statistics.median(times))
        wait_until_idle()
    return medians


def _finishing(call: Callable[[], Any]) -> Callable[[], None]:
    synchronize = sys.modules["torch"].cuda.synchronize

    def finished() -> None:
        call()
        synchronize()

    return finished
