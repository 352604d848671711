"""The gradients of deformable convolution.

With `columns` the samples that the kernel multiplies, and `column_grad` their gradient:

    kernel_grad = columns' * grad            column_grad = grad * kernel'

A sample hands its gradient to its four corners by their weights. Its *dots*, the products of that
gradient with each corner's channels, give the gradients of its offset and mask.
"""

from __future__ import annotations

from typing import Any

from tvm import te, tirx

from tvmops._core.types import Expr
from tvmops.compute import deformable_conv2d as forward
from tvmops.compute._gradient import Formulas, gradient_of
from tvmops.compute._problem import arrange, by_axis
from tvmops.compute._sampler import Corner, coordinate_gradients
from tvmops.compute.deformable_conv2d import Deformable


def _formulas(
    problem: Deformable,
    grad: te.Tensor,
    data: te.Tensor,
    offset: te.Tensor,
    kernel: te.Tensor,
    mask: te.Tensor | None,
    bias: te.Tensor | None,
) -> Formulas:
    layout, dtype, taps = problem.layout, problem.accumulator, problem.taps
    zero, pixels = tirx.const(0, dtype), (problem.batch, *problem.window.out_size)

    def read(tensor: te.Tensor, n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        return tensor(*arrange(layout, N=n, C=c, H=y, W=x)).astype(dtype)

    def sample(n: Expr, y: Expr, x: Expr, slot: Expr) -> tuple[list[Expr], Expr]:
        shift = [read(offset, n, y, x, 2 * slot + axis) for axis in (0, 1)]
        at = problem.positions((y, x), slot % taps, shift, for_gradient=True)
        return at, None if mask is None else read(mask, n, y, x, slot)

    def corners(n: Expr, y: Expr, x: Expr, tap: Expr, c: Expr) -> list[Corner]:
        return problem.sampler.corners(*sample(n, y, x, c // problem.offset_channels * taps + tap))

    def value(n: Expr, c: Expr, corner: Corner) -> Expr:
        return tirx.if_then_else(corner.on_map, read(data, n, corner.row, corner.column, c), zero)

    def column_entry(n: Expr, y: Expr, x: Expr, tap: Expr, c: Expr) -> Expr:
        o = te.reduce_axis((0, problem.group_outputs), "o")
        output = c // problem.group_inputs * problem.group_outputs + o
        weight = kernel(*problem.weight_index(output, c % problem.group_inputs, tap))
        return te.sum(read(grad, n, y, x, output) * weight.astype(dtype), axis=o)

    column_grad = te.compute((*pixels, taps, problem.channels), column_entry, name="column_grad")

    def dot(n: Expr, y: Expr, x: Expr, slot: Expr, which: Expr) -> Expr:
        k = te.reduce_axis((0, problem.offset_channels), "k")
        tap, c = slot % taps, slot // taps * problem.offset_channels + k
        chosen = zero
        for i, corner in enumerate(corners(n, y, x, tap, c)):
            chosen = tirx.if_then_else(which == i, value(n, c, corner), chosen)
        return te.sum(column_grad(n, y, x, tap, c) * chosen, axis=k)

    dots = te.compute((*pixels, problem.offset_groups * taps, 4), dot, name="dots")

    def of_sample(at: dict[str, Any], slot: Expr) -> list[Expr]:
        where = (at["N"], at["H"], at["W"], slot)
        return coordinate_gradients(*sample(*where), [dots(*where, i) for i in range(4)])

    def of_offset(*index: Expr) -> Expr:
        at = by_axis(layout, index)
        dy, dx, _ = of_sample(at, at["C"] // 2)
        return tirx.Select(at["C"] % 2 == 0, dy, dx)

    def of_mask(*index: Expr) -> Expr:
        at = by_axis(layout, index)
        return of_sample(at, at["C"])[2]

    def of_data(*index: Expr) -> Expr:
        """Written as a gather over every sample. The schedules scatter instead."""
        at, axes = by_axis(layout, index), [te.reduce_axis((0, e)) for e in (*pixels[1:], taps)]
        where, total = (at["N"], *axes, at["C"]), zero
        for row, column, on_map, weight in corners(*where):
            here = tirx.all(on_map, row == at["H"], column == at["W"])
            total += tirx.Select(here, weight * column_grad(*where), zero)
        return te.sum(total, axis=axes)

    def of_kernel(*index: Expr) -> Expr:
        at = by_axis(problem.kernel_layout, index)
        n, y, x = axes = [te.reduce_axis((0, extent)) for extent in pixels]
        tap = at["H"] * problem.window.kernel[1] + at["W"]
        c = at["O"] // problem.group_outputs * problem.group_inputs + at["I"]
        terms = [corner.weight * value(n, c, corner) for corner in corners(n, y, x, tap, c)]
        return te.sum(sum(terms[1:], terms[0]) * read(grad, n, y, x, at["O"]), axis=axes)

    def of_bias(o: Expr) -> Expr:
        n, y, x = axes = [te.reduce_axis((0, extent)) for extent in pixels]
        return te.sum(read(grad, n, y, x, o), axis=axes)

    return {
        "data": of_data,
        "offset": of_offset,
        "kernel": of_kernel,
        "mask": of_mask,
        "bias": of_bias,
    }


DEFORM_CONV2D_GRAD = gradient_of(forward.DEFORM_CONV2D, _formulas, scatters=True)
deformable_conv2d_nchw_grad, deformable_conv2d_nhwc_grad = DEFORM_CONV2D_GRAD.computes.values()
