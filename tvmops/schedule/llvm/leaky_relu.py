"""Leaky ReLU on a CPU: the tensor as one flat run, in vectors. Memory sets its speed."""

from __future__ import annotations

import math

from tvm import te

from tvmops._core.types import Expr
from tvmops.compute._problem import is_sized
from tvmops.compute.leaky_relu import LeakyRelu
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy, any_knobs
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule.llvm._chip import AHEAD, Cpu
from tvmops.schedule.llvm._nests.nest import CpuNest


def _space(problem: LeakyRelu, cpu: Cpu) -> Space:
    return Space({"vectors": (1, 2, 4, 8), "steps": (1, 4, 16, 64, 256), "threaded": (0, 1)})


def _default(problem: LeakyRelu, cpu: Cpu) -> Config:
    """What fits in L1 is done before other threads could be woken."""
    small = is_sized(problem) and 4 * math.prod(problem.out_shape) <= cpu.l1_bytes
    return {"vectors": 4, "steps": 16, "threaded": int(not small)}


def _emit(nest: CpuNest, problem: LeakyRelu, cpu: Cpu, config: Config) -> None:
    """No element is visited twice, so the output may be the input."""
    length, steps = nest.extent("length", math.prod(problem.out_shape)), config["steps"]
    lanes, out = config["vectors"] * cpu.lanes(problem.accumulator), nest.result().view(length)

    def element(at: Expr) -> None:
        nest.store(
            out, [at], problem.of(*(nest.read(key).view(0)(at) for key in problem.operand_shapes))
        )

    operands = list(map(nest.read, problem.operand_shapes))
    vectors = nest.extent("vectors", length // lanes)
    for (chunk,) in (nest.parallel if config["threaded"] else nest.grid)(ceil_div(vectors, steps)):
        for step in nest.loop(te.min(steps, vectors - chunk * steps)):
            nest.foresee((chunk * steps + step) * lanes + AHEAD, lanes, operands, out)
            for lane in nest.vectorized(lanes):
                element((chunk * steps + step) * lanes + lane)
    for at in nest.loop(length, start=vectors * lanes):
        element(at)


STRATEGIES = (Strategy(_space, _default, _emit, same_bits=any_knobs),)
