"""What deformable convolution's GPU schedules share: its samples, and the input's gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from tvm import te, tirx

from tvmops._core.types import Expr
from tvmops.compute._gradient import Gradient
from tvmops.compute._problem import arrange
from tvmops.compute._sampler import Corner
from tvmops.compute.deformable_conv2d import Deformable
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule._ir.vectors import Memory, cast, zeros
from tvmops.schedule._shared.deformable import require_exact_coordinates
from tvmops.schedule.cuda._nests.matrices import LANES
from tvmops.schedule.cuda._nests.nest import GpuNest

# Of neighbouring samples, which the repeatable gradient passes over together.
_CHUNK = 64


def channels_last(nest: GpuNest, image: Memory, layout: str, lanes: int) -> Memory:
    """The whole batch as (pixel, channel). `lanes` divides the channels."""
    axis = layout.index("C")
    batch, channels = image.shape[0], image.shape[axis]
    area = nest.extent("area", math.prod(image.shape[1:axis] + image.shape[axis + 1 :]))
    shape = (nest.extent("rows", batch * area), channels)
    if layout == "NHWC":
        return image.view(*shape)
    # Neighbouring threads read neighbouring pixels, and each writes up to a whole sector.
    copy, source = nest.scratch("copy", image.dtype, *shape), image.view(batch, channels, area)
    run = lanes * math.gcd(channels // lanes, 2)
    for band, piece, within in nest.each(ceil_div(shape[0], 32), channels // run, 32):
        row = band * 32 + within
        with nest.when(row < shape[0]):
            n, pixel = te.truncdiv(row, area), te.truncmod(row, area)
            for first, _ in nest.runs(run, lanes, 2):
                for lane in nest.vectorized(lanes):
                    c = piece * run + first + lane
                    nest.store(copy, [row, c], source(n, c, pixel))
    return copy


def sample_at(
    nest: GpuNest,
    problem: Deformable,
    pixel: Sequence[Expr],
    group: Expr,
    tap: Expr,
    for_gradient: bool = False,
) -> tuple[list[Expr], Expr | None]:
    """One sample's position and mask."""
    (n, y, x), slot = pixel, group * problem.taps + tap

    def read(operand: str, c: Expr) -> Expr:
        value = nest.read(operand)(*arrange(problem.layout, N=n, C=c, H=y, W=x))
        return nest.let(cast(value, problem.accumulator))

    shift = [read("offset", 2 * slot + axis) for axis in (0, 1)]
    at = list(map(nest.opaque, problem.positions((y, x), tap, shift, for_gradient)))
    return at, read("mask", slot) if nest.has("mask") else None


def pixel_of(problem: Deformable, n: Expr, corner: Corner) -> Expr:
    """Its row in `channels_last`, or -1 if it is off the map."""
    height, width = problem.window.size
    return tirx.Select(corner.on_map, (n * height + corner.row) * width + corner.column, -1)


def tap_and_channel(problem: Deformable, g: Expr, entry: Expr) -> tuple[Expr, Expr]:
    """Of an entry in a group's column, which goes tap by tap."""
    inputs = problem.group_inputs
    return entry // inputs, g * inputs + entry % inputs


class Sampled:
    """A vector of one column for a `MatrixProduct`, blended from its four corners.

    `place(step)` gives its output pixel, its first entry in the column, whether both exist, and
    whether its corners differ from the last step's.
    """

    def __init__(
        self,
        nest: GpuNest,
        problem: Deformable,
        image: Memory,
        group: Expr,
        place: Callable[[Expr], tuple[Sequence[Expr], Expr, Expr, Expr]],
    ) -> None:
        self._nest, self._problem, self._image = nest, problem, image
        self._group, self._place = group, place
        self._pixels, self._weights = nest.local("int32", 4), nest.local("float32", 4)
        self._values = [nest.local(image.dtype, LANES) for _ in range(4)]

    def load(self, step: Expr) -> None:
        nest, problem = self._nest, self._problem
        pixel, entry, exists, moved = self._place(step)
        tap, channel = tap_and_channel(problem, self._group, entry)
        with nest.when(moved):
            for i in range(4):
                nest.store(self._pixels, [i], tirx.const(-1, "int32"))
                nest.store(self._weights, [i], zeros("float32"))
            with nest.when(exists):
                pixel = list(map(nest.hidden, pixel))
                slot = nest.hidden(channel // problem.offset_channels), nest.hidden(tap)
                sample = sample_at(nest, problem, pixel, *slot)
                for i, corner in enumerate(problem.sampler.corners(*sample)):
                    nest.store(self._pixels, [i], pixel_of(problem, pixel[0], corner))
                    nest.store(self._weights, [i], corner.weight)
        first = nest.hidden(channel // LANES) * LANES
        for i, held in enumerate(self._values):
            at = nest.let(self._pixels(i))
            nest.load_or_zero(held, self._image, [at, first], at >= 0)

    def value(self, lane: Expr) -> Expr:
        terms = [self._weights(i) * held(lane) for i, held in enumerate(self._values)]
        return sum(terms[1:], terms[0])


def store_coordinates(
    nest: GpuNest, problem: Deformable, pixel: Sequence[Expr], slot: Expr, found: Sequence[Expr]
) -> None:
    """The gradients of one sample's y, x and mask."""
    (n, y, x), places = pixel, (("offset", 2 * slot), ("offset", 2 * slot + 1), ("mask", slot))
    for (key, c), value in zip(places, found, strict=True):
        if nest.wants(key):
            nest.store(nest.result(key), arrange(problem.layout, N=n, C=c, H=y, W=x), value)


class InputGradient:
    """Takes the columns' gradient, and scatters it to each sample's corners with atomics.

    To be repeatable it keeps that gradient whole instead. A thread then owns one row of one input
    channel, and goes in order through the samples that reach it.
    """

    def __init__(self, nest: GpuNest, problem: Deformable, repeatable: bool) -> None:
        self._nest, self._problem, dtype = nest, problem, problem.accumulator
        self._shape = (problem.batch, *problem.window.size, problem.channels)
        self._direct = problem.layout == "NHWC" and problem.dtype == dtype
        self._sums = (
            nest.result("data") if self._direct else nest.scratch("sums", dtype, *self._shape)
        )
        entries = (problem.batch, *problem.window.out_size, problem.taps, problem.channels)
        self._columns = nest.scratch("columns", dtype, *entries) if repeatable else None
        lanes = nest.widest(dtype, problem.channels)
        for *at, vector in nest.each(*self._shape[:-1], problem.channels // lanes):
            nest.store(self._sums, [*at, vector * lanes], zeros(dtype, lanes))

    def add(
        self, pixel: Sequence[Expr], tap: Expr, channel: Expr, corners: list[Corner], grad: Expr
    ) -> None:
        nest = self._nest
        if self._columns is not None:
            nest.store(self._columns, [*pixel, tap, channel], grad)
            return
        for row, column, on_map, weight in corners:
            with nest.when(on_map):
                nest.add_atomically(self._sums, (pixel[0], row, column, channel), weight * grad)

    def finish(self) -> None:
        nest, layout = self._nest, self._problem.layout
        if self._columns is not None:
            self._gather(self._columns)
        if self._direct:
            return
        lanes = nest.widest(self._problem.dtype, self._shape[-1]) if layout == "NHWC" else 1
        extents = dict(zip("NHWC", self._shape, strict=True)) | {"C": self._shape[-1] // lanes}
        for at in nest.each_element(layout, **extents):
            for lane in nest.vectorized(lanes):
                own = at | {"C": at["C"] * lanes + lane}
                value = self._sums(*arrange("NHWC", **own))
                nest.store(nest.result("data"), arrange(layout, **own), value)

    def _gather(self, columns: Memory) -> None:
        nest, problem = self._nest, self._problem
        pixels = nest.jobs(*problem.window.out_size)
        shape = (problem.batch, problem.offset_groups, problem.taps, ceil_div(pixels.count, _CHUNK))
        reach = nest.scratch("reach", "int32", *shape, 2)

        def each_corner(
            n: Expr, group: Expr, tap: Expr, chunk: Expr, visit: Callable[..., None]
        ) -> None:
            for i in nest.loop(te.min(pixels.count - chunk * _CHUNK, _CHUNK)):
                pixel = (n, *pixels(chunk * _CHUNK + i))
                sample = sample_at(nest, problem, pixel, group, tap)
                for corner in problem.sampler.corners(*sample):
                    with nest.when(corner.on_map):
                        visit(pixel, corner)

        for at in nest.each(*shape):
            top, bottom = nest.register("int32"), nest.register("int32")
            top.set(tirx.max_value("int32"))

            def widen(_: Sequence[Expr], corner: Corner) -> None:
                top.set(te.min(top.value, corner.row))
                bottom.set(te.max(bottom.value, corner.row))

            each_corner(at[0], at[1], at[2], at[3], widen)
            for i, bound in enumerate((top, bottom)):
                nest.store(reach, [*at, i], bound.value)

        for n, y, c in nest.each(problem.batch, problem.window.size[0], problem.channels):
            for tap, chunk in nest.grid(*reach.shape[2:4]):

                def add(pixel: Sequence[Expr], corner: Corner) -> None:
                    with nest.when(corner.row == y):
                        term = corner.weight * columns(*pixel, tap, c)
                        nest.add(self._sums, [n, y, corner.column, c], term)

                where = (n, c // problem.offset_channels, tap, chunk)
                with nest.when(tirx.all(reach(*where, 0) <= y, y <= reach(*where, 1))):
                    each_corner(*where, add)


class GradientKernels(Protocol):
    def sample_grads(self, data_grad: InputGradient | None) -> None:
        """Those of the offsets and masks, and what `data_grad` needs."""

    def kernel_grad(self) -> None: ...


def emit_gradients(nest: GpuNest, gradient: Gradient[Deformable], kernels: GradientKernels) -> None:
    problem = gradient.forward
    require_exact_coordinates(nest, problem)
    if gradient.wants("data"):
        data_grad = InputGradient(nest, problem, gradient.deterministic)
        kernels.sample_grads(data_grad)
        data_grad.finish()
    elif gradient.wants("offset", "mask"):
        kernels.sample_grads(None)
    if gradient.wants("kernel"):
        kernels.kernel_grad()
    if gradient.wants("bias"):
        nest.channel_sums(
            nest.read("grad"), problem.layout, problem.accumulator, nest.result("bias")
        )
