"""Leaky ReLU on a GPU: the tensor as one flat run, a vector to a thread. Memory sets its speed."""

from __future__ import annotations

import math

from tvmops.compute.leaky_relu import LeakyRelu
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu, vector_widths
from tvmops.schedule.cuda._nests.nest import GpuNest


def _space(problem: LeakyRelu, gpu: Gpu) -> Space:
    return Space({"threads": BLOCK_SIZES, "vector": vector_widths(problem.out_dtype)})


def _default(problem: LeakyRelu, gpu: Gpu) -> Config:
    return {"threads": 256, "vector": vector_widths(problem.out_dtype)[-1]}


def _emit(nest: GpuNest, problem: LeakyRelu, gpu: Gpu, config: Config) -> None:
    """No element is visited twice, so the output may be the input."""
    length, lanes = nest.extent("length", math.prod(problem.out_shape)), config["vector"]
    out, nest.block_size = nest.result().view(length), config["threads"]
    for (vector,) in nest.each(ceil_div(length, lanes)):
        left = length - vector * lanes
        for condition, each_lane in (
            (left >= lanes, nest.vectorized(lanes)),
            (left < lanes, nest.loop(left)),
        ):
            with nest.when(condition):
                for lane in each_lane:
                    at = vector * lanes + lane
                    nest.store(
                        out,
                        [at],
                        problem.of(*(nest.read(key).view(0)(at) for key in problem.operand_shapes)),
                    )


STRATEGIES = (Strategy(_space, _default, _emit),)
