"""Depthwise convolution's gradients on a GPU, tiled as the forward pass is, with no atomics.

For the input's, a thread holds a run of inputs a stride apart: the same taps reach them all. For
the filter's it holds a chunk of taps, and adds up runs of outputs that share their inputs. Shuffles
and partial sums then join the threads' results in a fixed order.
"""

from __future__ import annotations

import operator

from tvm import tirx

from tvmops._core.checks import is_static
from tvmops._core.types import Expr
from tvmops.compute._gradient import Gradient
from tvmops.compute.depthwise_conv import Depthwise
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule._ir.vectors import Memory
from tvmops.schedule._shared.depthwise import TapRun
from tvmops.schedule.cuda import depthwise_conv as forward
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu
from tvmops.schedule.cuda._nests.nest import GpuNest
from tvmops.schedule.cuda.depthwise_conv import replaced, run_axis, vector_at


def _space(gradient: Gradient[Depthwise], gpu: Gpu) -> Space:
    def conflict(config: Config) -> str | None:
        held = config["tap_chunk"] * config["vector"]
        return f"expected tap_chunk * vector of at most 64, got {held}" if held > 64 else None

    choices = {
        "threads": BLOCK_SIZES[:3],
        "tap_chunk": tuple(range(1, min(max(gradient.forward.window.kernel), 16) + 1)),
        "run": forward.RUNS,
        "vector": forward.vectors(gradient.forward),
    }
    return Space(choices, conflict, added={"run": 1, "vector": 1})


def _default(gradient: Gradient[Depthwise], gpu: Gpu) -> Config:
    taps = gradient.forward.window.kernel[run_axis(gradient.forward)]
    chunk = ceil_div(taps, ceil_div(taps, forward.TAP_CHUNK))
    return forward.default(gradient.forward, gpu) | {"tap_chunk": chunk}


def _input_grad(nest: GpuNest, problem: Depthwise, run: int, lanes: int) -> None:
    window, axis, out = problem.window, run_axis(problem), nest.result("Input")
    taps, stride, size = window.kernel[axis], window.stride[axis], problem.parts(out.shape)[2]
    # With the taps reversed, it is a convolution of the gradient.
    chunk = min(taps, forward.TAP_CHUNK) if stride == window.dilation[axis] == 1 else 1
    row, weights = TapRun(run, taps, 1, 1, chunk), forward.packed_weights(nest, problem)
    runs = replaced(size, axis, ceil_div(size[axis], run * stride) * stride)
    for index in nest.each(*problem.index(problem.batch, problem.channels // lanes, runs)):
        n, vector, source = problem.parts(index)
        start = source[axis] // stride * (run * stride) + source[axis] % stride
        source, sums = replaced(source, axis, start), nest.local(problem.accumulator, run, lanes)
        for copy, *others in nest.grid(problem.multiplier, *replaced(window.kernel, axis, 1)):
            output = vector * lanes * problem.multiplier + copy
            for first, count in nest.runs(taps, chunk):
                last = replaced(others, axis, taps - 1 - first)
                # For an output at 0, the window would start here.
                starts = [
                    s - window.source(a, 0, t)
                    for a, (s, t) in enumerate(zip(source, last, strict=True))
                ]
                point = list(map(operator.floordiv, starts, window.stride))

                def value(step: int) -> Memory:
                    at = replaced(point, axis, point[axis] + step)
                    return vector_at(nest, problem, nest.read("grad"), lanes, n, output, at)

                def weight(tap: int, lane: Expr) -> Expr:
                    return weights(*replaced(last, axis, last[axis] - tap), output + lane)

                remainders = map(operator.mod, starts, window.stride)
                with nest.when(tirx.all(*(remainder == 0 for remainder in remainders))):
                    forward.add_products(nest, row, count, sums, value, weight)
        for i in range(run):
            with nest.when(start + i * stride < size[axis]):
                at = replaced(source, axis, start + i * stride)
                for lane in nest.vectorized(lanes):
                    nest.store(out, problem.index(n, vector * lanes + lane, at), sums(i, lane))


def _filter_grad(nest: GpuNest, problem: Depthwise, chunk: int, run: int, lanes: int) -> None:
    window, axis, grad = problem.window, run_axis(problem), nest.read("grad")
    row, out_size = TapRun.of(window, axis, run, chunk), problem.parts(grad.shape)[2]
    whole = is_static(out_size[axis]) and out_size[axis] % run == 0

    def add(item: list[Expr], where: list[Expr], sums: Memory) -> None:
        n, *point = map(nest.hidden, item)
        *taps, vector = map(nest.hidden, where)
        point, output = replaced(point, axis, point[axis] * run), vector * lanes
        taps = replaced(taps, axis, taps[axis] * row.chunk)
        source = list(map(window.source, range(problem.rank), point, taps))
        grads = [
            vector_at(nest, problem, grad, lanes, n, output, replaced(point, axis, point[axis] + i))
            for i in range(run)
        ]
        for step, met in row.meetings(row.chunk):
            at, channel = replaced(source, axis, source[axis] + step), output // problem.multiplier
            value = vector_at(nest, problem, nest.read("Input"), lanes, n, channel, at)
            for i, tap in met:
                # A gradient of zero would not hide an infinite input.
                with nest.when(whole or i == 0 or point[axis] + i < out_size[axis]):
                    nest.multiply_add(sums, [tap], value, grads[i])

    items = (problem.batch, *replaced(out_size, axis, ceil_div(out_size[axis], run)))
    outputs = (*replaced(window.kernel, axis, row.chunks), problem.outputs // lanes)
    shape = (row.chunk, lanes)
    read = nest.sums(items, outputs, problem.accumulator, shape, add, not problem.channels_last)
    for *taps, output in nest.each(*window.kernel, problem.outputs):
        chunks = replaced(taps, axis, taps[axis] // row.chunk)
        total = read(*chunks, output // lanes, taps[axis] % row.chunk, output % lanes)
        nest.store(nest.result("Filter"), problem.weight_index(output, taps), total)


def _emit(nest: GpuNest, gradient: Gradient[Depthwise], gpu: Gpu, config: Config) -> None:
    problem, tile = gradient.forward, (config["run"], config["vector"])
    forward.set_blocks(nest, config)
    if gradient.wants("Input"):
        _input_grad(nest, problem, *tile)
    if gradient.wants("Filter"):
        _filter_grad(nest, problem, config["tap_chunk"], *tile)
    if gradient.wants("bias"):
        grad, out = nest.read("grad"), nest.result("bias")
        nest.channel_sums(grad, problem.layout, problem.accumulator, out)


STRATEGIES = (Strategy(_space, _default, _emit),)
