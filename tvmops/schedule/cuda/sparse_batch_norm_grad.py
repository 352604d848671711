"""Sparse batch norm's gradients on a GPU: two coalesced passes, with no atomics.

The first sums, for each channel, the gradient and its product with the deviations, as split-K
partial sums that shuffles and a small kernel add in a fixed order. These become up to four
coefficients a channel, so the second pass is one multiply-add chain an element.
"""

from __future__ import annotations

from tvmops.compute.sparse_batch_norm_grad import BatchNormGrad
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._shared import batch_norm as shared
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu, vector_widths
from tvmops.schedule.cuda._nests.nest import GpuNest
from tvmops.schedule.cuda.sparse_batch_norm import vectors_of


def _space(problem: shared.GradientProblem, gpu: Gpu) -> Space:
    values = problem.forward if isinstance(problem, BatchNormGrad) else problem
    vectors = vector_widths(values.dtype, values.channels)
    return Space({"threads": BLOCK_SIZES, "vector": vectors}, added={"vector": 1})


def _default(problem: shared.GradientProblem, gpu: Gpu) -> Config:
    return {"threads": 256, "vector": _space(problem, gpu).choices["vector"][-1]}


def _emit(nest: GpuNest, problem: shared.GradientProblem, gpu: Gpu, config: Config) -> None:
    shared.emit_gradient(nest, problem, vectors_of(nest, config))


STRATEGIES = (Strategy(_space, _default, _emit),)
