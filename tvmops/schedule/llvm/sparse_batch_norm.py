"""Sparse batch norm on a CPU: two passes over the values, each at the speed of memory.

In the first, each thread takes one run of rows and sums their deviations and squares together, a
*block* of rows by channels at a time in registers. The threads' sums then become three coefficients
a channel. In the second, each thread goes over the same run, which may still be in its cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from tvmops._core.types import Expr, Extent
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import Blocks
from tvmops.schedule._shared import batch_norm as shared
from tvmops.schedule.llvm._chip import AHEAD, Cpu
from tvmops.schedule.llvm._nests.nest import CpuNest


def _space(problem: shared.Problem, cpu: Cpu) -> Space:
    return Space({"block_rows": (1, 2, 4, 8, 16, 32, 64), "block_vectors": (1, 2, 4)})


def _default(problem: shared.Problem, cpu: Cpu) -> Config:
    return {"block_rows": 32, "block_vectors": 2}


def vectors_in_rows(nest: CpuNest, config: Config) -> shared.Vectors:
    def vectors(rows: Extent, channels: int) -> Iterator[tuple[Expr, Expr, int]]:
        blocks = Blocks.of(channels, config["block_vectors"] * nest.chip.lanes("float32"))
        out = nest.result("values" if nest.has("grad") else "out")
        for (row,) in nest.parallel(rows):
            nest.foresee(row * channels + AHEAD, channels, shared.tables(nest), out)
            for block in (nest.unrolled if blocks.count <= 4 else nest.loop)(blocks.count):
                yield row, blocks.index(block, 0), blocks.width

    return vectors


def _emit(nest: CpuNest, problem: shared.Problem, cpu: Cpu, config: Config) -> None:
    nest.summed_rows = config["block_rows"]
    shared.emit(nest, problem, vectors_in_rows(nest, config))


STRATEGIES = (Strategy(_space, _default, _emit),)
