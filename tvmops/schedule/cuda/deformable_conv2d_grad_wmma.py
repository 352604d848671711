"""Deformable convolution's gradients on tensor cores, for float16 and bfloat16.

The first product leaves a tile of the columns' gradient in shared memory, in float32. Neighbouring
lanes take one sample's channels from there, scatter them, and add up their dots by shuffles.
The second samples the columns again and multiplies them by the output's gradient, for a split of
the pixels. Partial sums are added in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvmops._core.types import Expr
from tvmops.compute._gradient import Gradient
from tvmops.compute._sampler import Corner, coordinate_gradients
from tvmops.compute.deformable_conv2d import Deformable
from tvmops.schedule._choice.knobs import Config
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import at_least, ceil_div, round_up
from tvmops.schedule.cuda._chip import Gpu
from tvmops.schedule.cuda._nests.matrices import LANES, Copied
from tvmops.schedule.cuda._nests.nest import GpuNest
from tvmops.schedule.cuda._nests.results import CoordinateGradients, InputGradient, emit_gradients
from tvmops.schedule.cuda._nests.sampling import (
    Sampled,
    channels_last,
    pixel_of,
    sample_at,
    tap_and_channel,
)
from tvmops.schedule.cuda._sizes import deformable_wmma as sizes
from tvmops.schedule.cuda._sizes.deformable import channel_run, pixel_count
from tvmops.schedule.cuda.deformable_conv2d_wmma import weight_or_zero


@dataclass
class _Kernels:
    nest: GpuNest
    gradient: Gradient[Deformable]
    config: Config

    def __post_init__(self) -> None:
        nest, self.problem = self.nest, self.gradient.forward
        self.pixels = nest.jobs(self.problem.batch, *self.problem.window.out_size)
        self.entries, self.outputs = sizes.entries(self.problem), self.problem.group_outputs
        self.grad = channels_last(nest, nest.read("grad"), self.problem.layout, LANES)
        if self.gradient.wants("offset", "mask", "kernel"):
            self.image = channels_last(nest, nest.read("data"), self.problem.layout, LANES)

    def _grad(self, g: Expr, place: Callable[[Expr], tuple[Expr, Expr]]) -> Copied:
        """`place(step)` gives a pixel, and an output within the group."""

        def checked(step: Expr) -> tuple[list[Expr], Expr]:
            row, o = place(step)
            return [row, g * self.outputs + o], tirx.all(row < self.pixels.count, o < self.outputs)

        return Copied(self.nest, self.grad, checked)

    def sample_grads(self, data_grad: InputGradient | None) -> None:
        nest, problem, pixels = self.nest, self.problem, self.pixels
        product = sizes.product_of(self.config)
        depth, steps = product.depth, ceil_div(self.outputs, product.depth)
        shape = (problem.groups, round_up(self.entries, product.columns), steps * depth)
        packed = nest.packed(
            "kernel", problem.dtype, shape, lambda w, g, k, o: weight_or_zero(problem, w, g, o, k)
        )
        # A span of channels is part of one sample and one tile, and belongs to a team of lanes.
        span = math.gcd(channel_run(problem), product.columns)
        team, spans = span // LANES, problem.offset_channels // span
        wants_coordinates = self.gradient.wants("offset", "mask")
        coordinates = CoordinateGradients(nest, problem, spans if wants_coordinates else 1)

        tiles = (at_least(ceil_div(pixels.count, product.rows), 1), problem.groups)
        for (t, g, u), thread in nest.launch(
            product.threads, *tiles, shape[1] // product.columns, min_blocks_per_sm=1
        ):
            top, left = t * product.rows, u * product.columns
            operands = (
                lambda p, o: self._grad(g, lambda step: (top + p, step * depth + o)),
                lambda k, o: Copied(
                    nest, packed, lambda step: ((g, left + k, step * depth + o), True)
                ),
            )
            sums = product.sums(nest, problem.dtype, thread, steps, operands)
            points = nest.jobs(product.rows, product.columns // span, team)
            for i in nest.loop(points.count // product.threads):
                p, piece, member = points(i * product.threads + thread)
                row, start = top + p, piece * span
                exists = tirx.all(row < pixels.count, left + start < self.entries)
                tap, channel = tap_and_channel(problem, g, left + start)
                tap, channel = nest.hidden(tap), nest.hidden(channel // span) * span
                pixel = list(map(nest.hidden, pixels(row)))
                group = channel // problem.offset_channels
                found = nest.local("float32", 3)
                with nest.when(exists):
                    sample = sample_at(nest, problem, pixel, group, tap, True)
                    corners = [
                        Corner(nest.opaque(y), nest.opaque(x), on_map, nest.opaque(weight))
                        for y, x, on_map, weight in problem.sampler.corners(*sample)
                    ]
                    if wants_coordinates:
                        own = member * LANES
                        dots = self._dots(
                            pixel[0], corners, channel + own, lambda j: sums(p, start + own + j)
                        )
                        for j, value in enumerate(coordinate_gradients(*sample, dots)):
                            nest.store(found, [j], value)
                    # Here neighbouring lanes take neighbouring channels, so that atomics coalesce.
                    if data_grad is not None:
                        for j in nest.loop(LANES):
                            c = j * team + member
                            grad = nest.let(sums(p, start + c))
                            data_grad.add(pixel, tap, channel + c, corners, grad)
                if not wants_coordinates:
                    continue
                nest.sum_over_lanes(found, team)
                slot = group * problem.taps + tap
                with nest.when(tirx.all(exists, member == 0)):
                    coordinates.store(channel // span % spans, row, slot, found)
        coordinates.finish()

    def _dots(
        self, n: Expr, corners: list[Corner], channel: Expr, grad: Callable[[Expr], Expr]
    ) -> list[Expr]:
        nest, grads = self.nest, self.nest.array("float32", LANES, grad)
        dots, values = nest.local("float32", 4), nest.local(self.image.dtype, LANES)
        for i, corner in enumerate(corners):
            with nest.when(corner.on_map):
                at = nest.opaque(pixel_of(self.problem, n, corner))
                nest.load_or_zero(values, self.image, [at, channel], True)
                for lane in nest.unrolled(LANES):
                    nest.add(dots, [i], grads(lane) * values(lane))
        return [dots(i) for i in range(4)]

    def kernel_grad(self) -> None:
        nest, problem, pixels = self.nest, self.problem, self.pixels
        product = sizes.product_of(self.config, across_depth=True)
        tiles = (ceil_div(self.entries, product.rows), ceil_div(self.outputs, product.columns))
        wanted = ceil_div(2 * nest.chip.sms, problem.groups * math.prod(tiles))
        splits = max(1, min(wanted, pixel_count(problem) // (2 * product.depth)))
        steps = nest.extent("steps", ceil_div(pixels.count, splits * product.depth))
        partial = nest.scratch(
            "partial", "float32", splits, problem.groups, self.entries, self.outputs
        )
        for (split, g, t, u), thread in nest.launch(
            product.threads, splits, problem.groups, *tiles, min_blocks_per_sm=1
        ):
            top, left = t * product.rows, u * product.columns

            def row(step: Expr, p: Expr) -> Expr:
                return (split * steps + step) * product.depth + p

            def columns(k: Expr, p: Expr) -> Sampled:
                def place(step: Expr) -> tuple[list[Expr], Expr, Expr, Expr]:
                    exists = tirx.all(row(step, p) < pixels.count, top + k < self.entries)
                    return pixels(row(step, p)), top + k, exists, True

                return Sampled(nest, problem, self.image, g, place)

            operands = (columns, lambda o, p: self._grad(g, lambda step: (row(step, p), left + o)))
            sums = product.sums(nest, problem.dtype, thread, steps, operands)
            vectors = (product.rows, product.columns // 4)
            for k, vector in nest.cooperative_fetch(thread, product.threads, *vectors):
                with nest.when(tirx.all(top + k < self.entries, left + vector * 4 < self.outputs)):
                    for lane in nest.vectorized(4):
                        o = vector * 4 + lane
                        nest.store(partial, [split, g, top + k, left + o], sums(k, o))
        read = nest.folded(partial)
        for g, k, o in nest.each(*partial.shape[1:]):
            at = (g * self.outputs + o, k % problem.group_inputs, k // problem.group_inputs)
            nest.store(nest.result("kernel"), problem.weight_index(*at), read(g, k, o))


def _emit(nest: GpuNest, gradient: Gradient[Deformable], gpu: Gpu, config: Config) -> None:
    emit_gradients(nest, gradient, _Kernels(nest, gradient, config))


STRATEGY = Strategy(
    lambda gradient, gpu: sizes.tile_space(gradient.forward, gpu),
    lambda gradient, gpu: sizes.gradient_default(gradient.forward, gpu),
    _emit,
    sizes.NAME,
    lambda gradient, gpu: sizes.applies(gradient.forward, gpu),
)
