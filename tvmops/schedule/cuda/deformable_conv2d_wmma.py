"""Deformable convolution on tensor cores, for float16 and bfloat16.

A block owns a tile of output pixels and channels. Its threads blend the columns in float32 and
put them straight into shared memory, in the input's type, beside weights packed in that type too.
A layer with too few tiles for the GPU also splits its reduction, and adds the parts in order.
"""

from __future__ import annotations

from tvm import tirx

from tvmops._core.types import Expr
from tvmops.compute.deformable_conv2d import Deformable
from tvmops.schedule._choice.knobs import Config
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import ceil_div, round_up
from tvmops.schedule._ir.vectors import Memory, zeros
from tvmops.schedule._shared.deformable import require_exact_coordinates
from tvmops.schedule.cuda._chip import Gpu
from tvmops.schedule.cuda._nests.matrices import LANES, Copied
from tvmops.schedule.cuda._nests.nest import GpuNest
from tvmops.schedule.cuda._nests.results import SplitOutput
from tvmops.schedule.cuda._nests.sampling import Sampled, channels_last
from tvmops.schedule.cuda._sizes import deformable_wmma as sizes
from tvmops.schedule.cuda._sizes.deformable import channel_run


def weight_or_zero(problem: Deformable, kernel: Memory, g: Expr, o: Expr, entry: Expr) -> Expr:
    """For a matrix padded to whole tiles."""
    tap, c = entry // problem.group_inputs, entry % problem.group_inputs
    value = kernel(*problem.weight_index(g * problem.group_outputs + o, c, tap))
    exists = tirx.all(o < problem.group_outputs, entry < sizes.entries(problem))
    return tirx.if_then_else(exists, value, zeros("float32"))


def _emit(nest: GpuNest, problem: Deformable, gpu: Gpu, config: Config) -> None:
    require_exact_coordinates(nest, problem.window)
    product, splits, entries = sizes.product_of(config), config["splits"], sizes.entries(problem)
    depth, outputs, run = product.depth, problem.group_outputs, channel_run(problem)
    steps = ceil_div(entries, splits * depth)
    pixels = nest.jobs(problem.batch, *problem.window.out_size)
    image = channels_last(nest, nest.read("data"), problem.layout, LANES)
    shape = (problem.groups, round_up(outputs, product.columns), splits * steps * depth)
    packed = nest.packed("kernel", problem.dtype, shape, lambda *at: weight_or_zero(problem, *at))
    along_pixels = problem.layout == "NCHW"
    lanes, order = (1, -1) if along_pixels else (LANES, 1)

    out = SplitOutput(nest, problem, splits, lanes)
    tiles = (ceil_div(pixels.count, product.rows), problem.groups, shape[1] // product.columns)
    for (t, g, u, split), thread in nest.launch(
        product.threads, *tiles, splits, min_blocks_per_sm=1
    ):

        def columns(p: Expr, k: Expr) -> Sampled:
            def place(step: Expr) -> tuple[list[Expr], Expr, Expr, Expr]:
                row, start = t * product.rows + p, (split * steps + step) * depth
                exists = tirx.all(row < pixels.count, start + k < entries)
                moved = True if run % depth else tirx.any(step == 0, start % run == 0)
                return pixels(row), start + k, exists, moved

            return Sampled(nest, problem, image, g, place)

        def weights(o: Expr, k: Expr) -> Copied:
            at = (g, u * product.columns + o)
            return Copied(
                nest, packed, lambda step: ((*at, (split * steps + step) * depth + k), True)
            )

        sums = product.sums(nest, problem.dtype, thread, steps, (columns, weights), along_pixels)
        points = (product.rows, product.columns // lanes)[::order]
        for point in nest.cooperative_fetch(thread, product.threads, *points):
            p, vector = point[::order]
            row, o = t * product.rows + p, u * product.columns + vector * lanes
            with nest.when(tirx.all(row < pixels.count, o < outputs)):
                out.store(split, row, g * outputs + o, lambda lane: sums(p, vector * lanes + lane))
    out.finish()


STRATEGY = Strategy(sizes.space, sizes.default, _emit, sizes.NAME, sizes.applies)
