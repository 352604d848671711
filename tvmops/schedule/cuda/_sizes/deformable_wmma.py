"""The knobs of deformable convolution on tensor cores, and their default rule."""

from __future__ import annotations

import functools

from tvmops.compute.deformable_conv2d import Deformable
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule.cuda._chip import Gpu
from tvmops.schedule.cuda._nests.matrices import LANES, SIDE, MatrixProduct
from tvmops.schedule.cuda._sizes.deformable import channel_run, pixel_count

NAME = "tensor cores"
TILE = {
    "row_warps": (1, 2, 4),
    "column_warps": (1, 2, 4),
    "warp_rows": (1, 2, 4),
    "warp_columns": (1, 2, 4),
    "depth": (16, 32, 64),
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 18)
# In one thread's instructions: blending a value, staging one, a multiply-add on tensor cores, a
# warp's load of one value into a fragment, and a partial sum's trip through memory.
_SAMPLE, _COPY, _PRODUCT, _FRAGMENT, _PARTIAL = 12, 1, 1 / 16, 1 / 2, 40


def applies(problem: Deformable, gpu: Gpu) -> bool:
    """A vector must lie within one sample. The samples' rounding would show in a wider result,
    and pass our tolerance where there are too few taps to even it out."""
    whole = channel_run(problem) % LANES == problem.group_outputs % LANES == 0
    narrow = problem.dtype in gpu.matrix_types and problem.out_dtype == problem.dtype
    return whole and narrow and problem.taps >= 4


def product_of(config: Config, across_depth: bool = False) -> MatrixProduct:
    return MatrixProduct(**{knob: config[knob] for knob in TILE}, across_depth=across_depth)


def entries(problem: Deformable) -> int:
    """In one group's column."""
    return problem.taps * problem.group_inputs


def tile_space(problem: Deformable, gpu: Gpu) -> Space:
    """The columns' samples are a tile's rows, and the output channels its columns."""

    def conflict(config: Config) -> str | None:
        needed = max(product_of(config, across).shared_bytes for across in (False, True))
        if needed > gpu.block_shared_bytes:
            return f"expected tiles of at most {gpu.block_shared_bytes} bytes, got {needed}"
        return None

    def promising(config: Config) -> bool:
        product = product_of(config)
        return (
            128 <= product.threads <= 256
            and product.warp_rows * product.warp_columns <= 8
            and product.rows * product.depth >= LANES * product.threads
            and product.vectors(product.rows) <= 2
            and product.vectors(product.columns) <= 4
            and product.columns < 2 * max(problem.group_outputs, SIDE)
        )

    return Space(dict(TILE), conflict, promising)


def space(problem: Deformable, gpu: Gpu) -> Space:
    tiles = tile_space(problem, gpu)

    def promising(config: Config) -> bool:
        steps = entries(problem) // (config["splits"] * config["depth"])
        return tiles.promising(config) and (config["splits"] == 1 or steps >= 4)

    return Space({**tiles.choices, "splits": _SPLITS}, tiles.conflict, promising)


def default(problem: Deformable, gpu: Gpu) -> Config:
    return _fastest(space(problem, gpu), problem, gpu, pixel_count(problem))


def gradient_default(problem: Deformable, gpu: Gpu) -> Config:
    """Sized for the weight's gradient, whose pixels are split until they fill the GPU."""
    return _fastest(tile_space(problem, gpu), problem, gpu, pixel_count(problem) * problem.taps)


def _fastest(knobs: Space, problem: Deformable, gpu: Gpu, rows: int) -> Config:
    promising = filter(knobs.promising, knobs.legal())
    return min(promising, key=functools.partial(_time, problem, gpu, rows))


def _time(problem: Deformable, gpu: Gpu, rows: int, config: Config) -> tuple[int, float]:
    product, splits = product_of(config), config.get("splits", 1)
    tiles = ceil_div(rows, product.rows) * ceil_div(problem.group_outputs, product.columns)
    blocks = max(1, tiles * problem.groups * splits)
    area = product.rows * product.columns
    loads = area / SIDE * (1 / product.warp_rows + 1 / product.warp_columns)
    step = product.rows * _SAMPLE + product.columns * _COPY + area * _PRODUCT + loads * _FRAGMENT
    steps = ceil_div(entries(problem), splits * product.depth) + 1
    work = steps * product.depth * step + area * _PARTIAL * (splits > 1)
    return gpu.cost(blocks, product.threads, work)
