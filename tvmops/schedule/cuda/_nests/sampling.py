"""What deformable convolution's GPU schedules share: taking its samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvmops._core.types import Expr
from tvmops.compute._problem import arrange
from tvmops.compute._sampler import Corner
from tvmops.compute.deformable_conv2d import Deformable
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule._ir.vectors import Memory, cast, zeros
from tvmops.schedule.cuda._nests.matrices import LANES
from tvmops.schedule.cuda._nests.nest import GpuNest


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
