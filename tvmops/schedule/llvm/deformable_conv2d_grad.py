"""Deformable convolution's gradients on a CPU: two matrix products round one visit to each sample.

A job owns a *block* of input channels in some of the images, so no two write the same gradient and
nothing needs an atomic. It copies its channels of an image into a dense plane, beside another that
gathers their gradient. For each *tile* of output pixels and each tap it then

1. multiplies the output's gradient by the weights, which gives the gradient of the columns;
2. loads each sample's corners once, to scatter that gradient, to take its dots with them for the
   offset and the mask, and to sample the column again;
3. multiplies those columns by the output's gradient, and adds that to the weights' gradient.

Only one tile's columns for one tap ever exist. Partial sums, each block's for the offsets and
masks and each batch split's for the weights, are added up last, in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import te

from tvmops._core.types import Expr
from tvmops.compute._gradient import Gradient
from tvmops.compute._sampler import coordinate_gradients
from tvmops.compute.deformable_conv2d import Deformable
from tvmops.schedule._choice.knobs import Config
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import ceil_div, round_up
from tvmops.schedule._ir.vectors import Memory, broadcast
from tvmops.schedule._shared.deformable import require_exact_coordinates
from tvmops.schedule.llvm._chip import Cpu
from tvmops.schedule.llvm._nests.images import Image, Patch
from tvmops.schedule.llvm._nests.nest import CpuNest
from tvmops.schedule.llvm._nests.sampling import TileSampler
from tvmops.schedule.llvm._sizes.deformable_grad import Tiling, default, space


@dataclass
class _Kernel:
    nest: CpuNest
    gradient: Gradient[Deformable]
    sizes: Tiling

    def __post_init__(self) -> None:
        nest, sizes, wants = self.nest, self.sizes, self.gradient.wants
        self.problem = problem = self.gradient.forward
        self.dtype = problem.accumulator
        self.grad, self.data = (nest.image(nest.read(k), problem.layout) for k in ("grad", "data"))
        self.sampler = TileSampler(nest, problem, sizes.tile_pixels)
        self.pixels, self.area = self.grad.area, self.data.area
        self.tiles = nest.extent("tiles", ceil_div(self.pixels, sizes.tile_pixels))
        self.wants_coordinates = wants("offset", "mask")
        self.panels = (problem.taps, sizes.slots // sizes.panel, problem.group_outputs, sizes.panel)

    def write(self) -> None:
        nest, sizes, problem, wants = self.nest, self.sizes, self.problem, self.gradient.wants
        if wants("kernel"):
            shape = (sizes.batch_splits, sizes.blocks, *self.panels)
            self.kernel_partials = nest.scratch("kernel_partials", self.dtype, *shape)
        if self.wants_coordinates:
            runs = (problem.batch, sizes.blocks * sizes.runs // sizes.job_blocks, self.tiles)
            shape = (*runs, problem.taps, 3, sizes.tile_pixels)
            self.coordinate_partials = nest.scratch("coordinate_partials", self.dtype, *shape)
        for split, first in nest.parallel(sizes.batch_splits, sizes.blocks // sizes.job_blocks):
            for i in nest.loop(sizes.job_blocks):
                self._block(split, first * sizes.job_blocks + i)
        if wants("kernel"):
            self._gather_kernel()
        if self.wants_coordinates:
            self._gather_coordinates()

    def _block(self, split: Expr, block: Expr) -> None:
        nest, sizes, problem, wants = self.nest, self.sizes, self.problem, self.gradient.wants
        dtype, tile, outputs = self.dtype, sizes.tile_pixels, problem.group_outputs
        channel = block * sizes.block_channels
        output = channel // problem.group_inputs * outputs
        # The last pixel of a plane stands for all that are off the map.
        planes = (sizes.runs, self.area + 1, sizes.run_slots)
        plane = (
            nest.scratch("plane", dtype, *planes)
            if self.wants_coordinates or wants("kernel")
            else None
        )
        plane_grad = nest.scratch("plane_grad", dtype, *planes) if wants("data") else None
        # Rows of an odd number of cache lines, so that a column spreads over L1's sets.
        rows = round_up(tile, sizes.block_rows)
        grads = nest.scratch("grads", dtype, rows, round_up(outputs, 32) + 16)
        columns = nest.scratch("columns", dtype, rows, sizes.slots)
        for memory in (grads, columns):
            nest.clear(memory)
        weights = self._packed(channel, output) if self.wants_coordinates or wants("data") else None
        if wants("kernel"):
            size = math.prod(self.panels)
            nest.clear(self.kernel_partials, (split * sizes.blocks + block) * size, size)
        if plane is not None:
            for run in nest.loop(sizes.runs):
                skipped = self.area if sizes.run == sizes.run_slots else 0
                start = plane.address([run, skipped, 0])
                nest.clear(plane, start, (self.area + 1 - skipped) * sizes.run_slots)

        def whole_runs(memory: Memory, image: Image, n: Expr) -> Iterator[tuple[Expr, ...]]:
            for run in nest.loop(sizes.runs):
                patch = Patch(image, n, channel + run * sizes.run, sizes.run, 0, self.area)
                yield patch, memory, memory.address([run, 0, 0]), sizes.run_slots

        first_image, last_image = nest.split_range(problem.batch, split, sizes.batch_splits)
        for n in nest.loop(last_image, start=first_image):
            for part in whole_runs(plane, self.data, n) if plane else ():
                nest.copy_in(*part)
            if plane_grad is not None:
                nest.clear(plane_grad)
            for t in nest.loop(self.tiles):
                count = self.sampler.enter(n, t)
                patch = Patch(self.grad, n, output, outputs, t * tile, count)
                nest.copy_in(patch, grads, 0, grads.shape[1])
                for tap in nest.loop(problem.taps):
                    if weights is not None:
                        self._column_grad(columns, grads, weights, tap, count)
                    for run in nest.loop(sizes.runs):
                        where = (n, block * sizes.runs + run, t, tap)
                        self._visit(where, count, columns, plane, plane_grad)
                    if wants("kernel"):
                        self._kernel_grad((split, block, tap), columns, grads, count)
            if plane_grad is not None:
                for part in whole_runs(
                    plane_grad, nest.image(nest.result("data"), problem.layout), n
                ):
                    nest.copy_out(*part)

    def _weight_places(self) -> Iterator[tuple[Expr, Expr, Expr, list[Expr]]]:
        """Each output, channel and tap of a block, with their place in its panels."""
        sizes, problem = self.sizes, self.problem
        for o, c in self.nest.grid(problem.group_outputs, sizes.block_channels):
            slot = sizes.slot(c)
            for tap in self.nest.loop(problem.taps):
                yield o, c, tap, [tap, slot // sizes.panel, o, slot % sizes.panel]

    def _packed(self, channel: Expr, output: Expr) -> Memory:
        nest, problem = self.nest, self.problem
        weights, kernel = nest.scratch("weights", self.dtype, *self.panels), nest.read("kernel")
        if self.sizes.slots > self.sizes.block_channels:
            nest.clear(weights)
        for o, c, tap, place in self._weight_places():
            index = problem.weight_index(output + o, channel % problem.group_inputs + c, tap)
            nest.store(weights, place, kernel(*index))
        return weights

    def _column_grad(
        self, columns: Memory, grads: Memory, weights: Memory, tap: Expr, count: Expr
    ) -> None:
        nest, sizes, rows = self.nest, self.sizes, self.sizes.block_rows
        for panel, step in nest.grid(self.panels[1], ceil_div(count, rows)):
            for row, slot, value in nest.product(
                (rows, sizes.panel // sizes.lanes, sizes.lanes),
                self.dtype,
                nest.loop(self.problem.group_outputs),
                lambda o, row: [grads(step * rows + row, o)],
                lambda o, slot: weights(tap, panel, o, slot, lanes=sizes.lanes),
            ):
                nest.store(columns, [step * rows + row, panel * sizes.panel + slot], value)

    def _kernel_grad(
        self, part: Sequence[Expr], columns: Memory, grads: Memory, count: Expr
    ) -> None:
        nest, sizes = self.nest, self.sizes
        for panel in nest.loop(self.panels[1]):
            for first, rows in nest.runs(self.problem.group_outputs, sizes.block_rows):
                for row, slot, value in nest.product(
                    (rows, sizes.panel // sizes.lanes, sizes.lanes),
                    self.dtype,
                    nest.loop(count),
                    lambda p, row: [grads(p, first + row)],
                    lambda p, slot: columns(p, panel * sizes.panel + slot, lanes=sizes.lanes),
                ):
                    nest.add(self.kernel_partials, [*part, panel, first + row, slot], value)

    def _visit(
        self,
        where: Expr,
        count: Expr,
        columns: Memory,
        plane: Memory | None,
        plane_grad: Memory | None,
    ) -> None:
        """Uses up one run's gradient in `columns`, and leaves the columns themselves there."""
        nest, sizes, lanes = self.nest, self.sizes, self.sizes.run_lanes
        run = where[1] % sizes.runs
        group = where[1] * sizes.run // self.problem.offset_channels
        samples, starts, weights, _ = self.sampler.samples(group, where[3], self.area, True)
        if self.wants_coordinates:
            dots = nest.scratch("dots", self.dtype, sizes.tile_pixels, 4)
            nest.clear(dots, 4 * count, 4 * (sizes.tile_pixels - count))
        for p in nest.loop(count):
            pixels = [nest.let(starts(i, p)) for i in range(4)]
            blend = [nest.let(broadcast(weights(i, p), lanes)) for i in range(4)]
            sums = [nest.register(self.dtype, lanes) for _ in range(4 * self.wants_coordinates)]
            for vector in nest.loop(sizes.run_slots // lanes):
                corners = [(run, pixel, vector * lanes) for pixel in pixels]
                column = (p, run * sizes.run_slots + vector * lanes)
                grad = nest.let(columns(*column, lanes=lanes))
                values = [nest.let(plane(*at, lanes=lanes)) for at in corners] if plane else []
                for total, value in zip(sums, values, strict=False):
                    total.add(grad * value)
                if self.gradient.wants("kernel"):
                    terms = [weight * value for weight, value in zip(blend, values, strict=True)]
                    nest.store(columns, column, sum(terms[1:], terms[0]))
                if plane_grad is not None:
                    for at, weight in zip(corners, blend, strict=True):
                        nest.add(plane_grad, at, weight * grad)
            for i in range(0, len(sums), min(4, lanes)):
                nest.store(dots, [p, i], nest.totals([s.value for s in sums[i : i + lanes]]))
        if self.wants_coordinates:
            part = (where[0], where[1] // sizes.job_blocks, *where[2:])
            size = 3 * sizes.tile_pixels
            with nest.when(where[1] % sizes.job_blocks == 0):
                nest.clear(
                    self.coordinate_partials, self.coordinate_partials.address([*part, 0, 0]), size
                )
            for p in self.sampler.along_tile():
                found = coordinate_gradients(
                    *self.sampler.at(samples, p), [dots(p, i) for i in range(4)]
                )
                for i, gradient in enumerate(found):
                    nest.add(self.coordinate_partials, [*part, i, p], gradient)

    def _gather_kernel(self) -> None:
        nest, sizes, problem = self.nest, self.sizes, self.problem
        for (block,) in nest.parallel(sizes.blocks):
            channel = block * sizes.block_channels
            output = channel // problem.group_inputs * problem.group_outputs
            for o, c, tap, place in self._weight_places():
                total = nest.register(self.dtype)
                for split in nest.loop(sizes.batch_splits):
                    total.add(self.kernel_partials(split, block, *place))
                index = problem.weight_index(output + o, channel % problem.group_inputs + c, tap)
                nest.store(nest.result("kernel"), index, total.value)

    def _gather_coordinates(self) -> None:
        nest, problem, tile = self.nest, self.problem, self.sizes.tile_pixels
        runs = problem.offset_channels // (self.sizes.run * self.sizes.job_blocks)
        lanes = self.sizes.cpu.lanes(self.dtype)
        for n, t in nest.parallel(problem.batch, self.tiles):
            sums = nest.scratch("sums", self.dtype, 3, tile)
            for group, tap in nest.grid(problem.offset_groups, problem.taps):
                for i, vector in nest.grid(3, tile // lanes):
                    total = nest.register(self.dtype, lanes)
                    for run in nest.loop(runs):
                        where = (n, group * runs + run, t, tap, i, vector * lanes)
                        total.add(self.coordinate_partials(*where, lanes=lanes))
                    nest.store(sums, [i, vector * lanes], total.value)
                slot = group * problem.taps + tap
                places = (("offset", 2 * slot), ("offset", 2 * slot + 1), ("mask", slot))
                for i, (key, c) in enumerate(places):
                    if self.gradient.wants(key):
                        image = nest.image(nest.result(key), problem.layout)
                        for p in nest.loop(te.min(tile, self.pixels - t * tile)):
                            nest.store(image.memory, image.index(n, c, t * tile + p), sums(i, p))


def _emit(nest: CpuNest, gradient: Gradient[Deformable], cpu: Cpu, config: Config) -> None:
    problem = gradient.forward
    require_exact_coordinates(nest, problem.window)
    kernel = _Kernel(nest, gradient, Tiling(problem, cpu, **config))
    if gradient.wants("data", "offset", "mask", "kernel"):
        kernel.write()
    if gradient.wants("bias"):
        nest.channel_sums(kernel.grad, problem.batch, problem.accumulator, nest.result("bias"))


STRATEGIES = (Strategy(space, default, _emit),)
