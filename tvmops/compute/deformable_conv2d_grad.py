"""The gradients of deformable convolution.

With `columns` the samples that the kernel multiplies, and `column_grad` their gradient:

    kernel_grad = columns' * grad            column_grad = grad * kernel'

A sample hands its gradient to its four corners by their weights. Its *dots*, the products of that
gradient with each corner's channels, give the gradients of its offset and mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tvmops.compute import deformable_conv2d as forward
from tvmops.compute._gradient import Formulas, gradient_of
from tvmops.compute._problem import arrange, by_axis, open_axes
from tvmops.compute.deformable_conv2d import Corner, Deformable


def slopes(positions: Sequence[Any], mask: Any, dots: Sequence[Any]) -> list[Any]:
    """The gradients of one sample's dy, dx and mask. A corner off the map has a dot of zero."""
    down, across = (position - te.floor(position) for position in positions)
    top, bottom = ((1 - across) * left + across * right for left, right in (dots[:2], dots[2:]))
    dy, dx = bottom - top, (1 - down) * (dots[1] - dots[0]) + down * (dots[3] - dots[2])
    if mask is not None:
        dy, dx = dy * mask, dx * mask
    return [dy, dx, (1 - down) * top + down * bottom]


def _formulas(
    problem: Deformable,
    grad: te.Tensor,
    data: te.Tensor,
    offset: te.Tensor,
    kernel: te.Tensor,
    mask: te.Tensor | None,
    bias: te.Tensor | None,
) -> Formulas:
    layout, real, taps = problem.layout, problem.accumulator, problem.taps
    zero, pixels = tirx.const(0, real), (problem.batch, *problem.window.out_size)

    def read(tensor: te.Tensor, n: Any, y: Any, x: Any, c: Any) -> Any:
        return tensor(*arrange(layout, N=n, C=c, H=y, W=x)).astype(real)

    def sample(n: Any, y: Any, x: Any, slot: Any) -> tuple[list[Any], Any]:
        shift = [read(offset, n, y, x, 2 * slot + axis) for axis in (0, 1)]
        at = problem.positions((y, x), slot % taps, shift, sloped=True)
        return at, None if mask is None else read(mask, n, y, x, slot)

    def corners(n: Any, y: Any, x: Any, tap: Any, c: Any) -> list[Corner]:
        return problem.corners(*sample(n, y, x, c // problem.offset_channels * taps + tap))

    def value(n: Any, c: Any, corner: Corner) -> Any:
        return tirx.if_then_else(corner.on_map, read(data, n, corner.row, corner.column, c), zero)

    def column_entry(n: Any, y: Any, x: Any, tap: Any, c: Any) -> Any:
        o = te.reduce_axis((0, problem.group_outputs), "o")
        output = c // problem.group_inputs * problem.group_outputs + o
        weight = kernel(*problem.weight_index(output, c % problem.group_inputs, tap))
        return te.sum(read(grad, n, y, x, output) * weight.astype(real), axis=o)

    column_grad = te.compute((*pixels, taps, problem.channels), column_entry, name="column_grad")

    def dot(n: Any, y: Any, x: Any, slot: Any, which: Any) -> Any:
        k = te.reduce_axis((0, problem.offset_channels), "k")
        tap, c = slot % taps, slot // taps * problem.offset_channels + k
        chosen = zero
        for i, corner in enumerate(corners(n, y, x, tap, c)):
            chosen = tirx.if_then_else(which == i, value(n, c, corner), chosen)
        return te.sum(column_grad(n, y, x, tap, c) * chosen, axis=k)

    dots = te.compute((*pixels, problem.offset_groups * taps, 4), dot, name="dots")

    def slopes_at(at: dict[str, Any], slot: Any) -> list[Any]:
        where = (at["N"], at["H"], at["W"], slot)
        return slopes(*sample(*where), [dots(*where, i) for i in range(4)])

    def of_offset(*index: Any) -> Any:
        at = by_axis(layout, index)
        dy, dx, _ = slopes_at(at, at["C"] // 2)
        return tirx.Select(at["C"] % 2 == 0, dy, dx)

    def of_mask(*index: Any) -> Any:
        at = by_axis(layout, index)
        return slopes_at(at, at["C"])[2]

    def of_data(*index: Any) -> Any:
        """Written as a gather over every sample. The schedules scatter instead."""
        at, axes = by_axis(layout, index), [te.reduce_axis((0, e)) for e in (*pixels[1:], taps)]
        where, total = (at["N"], *axes, at["C"]), zero
        for row, column, on_map, weight in corners(*where):
            here = tirx.all(on_map, row == at["H"], column == at["W"])
            total += tirx.Select(here, weight * column_grad(*where), zero)
        return te.sum(total, axis=axes)

    def of_kernel(*index: Any) -> Any:
        at = by_axis(problem.kernel_layout, index)
        n, y, x = axes = [te.reduce_axis((0, extent)) for extent in pixels]
        tap = at["H"] * problem.window.kernel[1] + at["W"]
        c = at["O"] // problem.group_outputs * problem.group_inputs + at["I"]
        terms = [corner.weight * value(n, c, corner) for corner in corners(n, y, x, tap, c)]
        return te.sum(sum(terms[1:], terms[0]) * read(grad, n, y, x, at["O"]), axis=axes)

    def of_bias(o: Any) -> Any:
        n, y, x = axes = [te.reduce_axis((0, extent)) for extent in pixels]
        return te.sum(read(grad, n, y, x, o), axis=axes)

    return {
        "data": of_data,
        "offset": of_offset,
        "kernel": of_kernel,
        "mask": of_mask,
        "bias": of_bias,
    }


deformable_conv2d_nchw_grad = gradient_of(
    forward.deformable_conv2d_nchw, _formulas, open_axes("NCHW", "out_")
)
deformable_conv2d_nhwc_grad = gradient_of(
    forward.deformable_conv2d_nhwc, _formulas, open_axes("NHWC", "out_")
)
