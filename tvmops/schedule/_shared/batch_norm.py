"""Sparse batch norm and its gradients on any target: one pass for the sums, one for the values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tvm import te

from tvmops._core.types import Expr, Extent
from tvmops.compute._problem import accumulator_type
from tvmops.compute.sparse_batch_norm import (
    PARAMETERS,
    RUNNING,
    WIDE,
    BatchNorm,
    Moments,
    Statistics,
    from_deviations,
    origin,
)
from tvmops.compute.sparse_batch_norm_grad import BatchNormGrad, GradSums, Sums, terms
from tvmops.schedule._ir.nest import Nest
from tvmops.schedule._ir.vectors import Memory, cast

Problem = BatchNorm | Statistics
GradientProblem = BatchNormGrad | GradSums
# From the rows and the channels: a kernel over each row, first channel and number of lanes.
Vectors = Callable[[Extent, int], Iterable[tuple[Expr, Expr, int]]]
_ROWS_AHEAD = 32


def emit(nest: Nest, problem: Problem, vectors: Vectors) -> None:
    if isinstance(problem, Statistics):
        _store_sums(nest)
        return
    own = _own_sums(nest) if problem.training and not problem.parts else None
    coefficients = nest.scratch(
        "coefficients", accumulator_type(problem.dtype), 3, problem.channels
    )
    for (c,) in nest.each(problem.channels):
        given = _parameters(nest, c)
        found = _merged(nest, nest.read("statistics"), c) if problem.parts else own and own(c)
        moments = Moments(*found) if found else None
        for i, value in enumerate(problem.coefficients(given, moments)):
            nest.store(coefficients, [i, c], value)
        for key in filter(nest.wants, RUNNING):
            assert moments is not None
            nest.store(nest.result(key), [c], problem.updated(key, given[key], moments))
    if nest.wants("out"):
        _element_wise(nest, "out", ["values"], coefficients, problem.normalized, vectors)


def emit_gradient(nest: Nest, problem: GradientProblem, vectors: Vectors) -> None:
    if isinstance(problem, GradSums):
        _store_sums(nest)
        return
    training, channels = problem.forward.training, problem.forward.channels
    summed = training or problem.wants("weight", "bias")
    own = _own_sums(nest) if summed and not problem.parts else None
    dtype = accumulator_type(problem.forward.dtype)
    coefficients = nest.scratch("coefficients", dtype, 4 if training else 1, channels)
    for (c,) in nest.each(channels):
        given = _parameters(nest, c)
        part = whole = None if own is None else Sums(*own(c))
        if problem.parts:
            part = Sums(*_stored(nest.read("sums"), problem.rank, c))
            whole = Sums(*_merged(nest, nest.read("sums"), c))
        if part is not None and whole is not None:
            for key, value in problem.of_parameters(given, part, whole).items():
                if problem.wants(key):
                    nest.store(nest.result(key), [c], value)
        for i, value in enumerate(problem.coefficients(given, whole)):
            nest.store(coefficients, [i, c], value)
    if problem.wants("values"):
        _element_wise(nest, "values", ["grad", "values"], coefficients, problem.of_values, vectors)


def tables(nest: Nest) -> list[Memory]:
    """The operands that have rows."""
    return [nest.read(key) for key in ("values", "grad") if nest.has(key)]


def _parameters(nest: Nest, c: Expr) -> dict[str, Expr]:
    return {key: nest.read(key)(c) for key in PARAMETERS if nest.has(key)}


def _element_wise(
    nest: Nest,
    result: str,
    operands: Sequence[str],
    coefficients: Memory,
    formula: Callable[..., Expr],
    vectors: Vectors,
) -> None:
    for row, first, lanes in vectors(*nest.read("values").shape):
        for lane in nest.vectorized(lanes):
            c = first + lane
            values = [nest.read(key)(row, c) for key in operands]
            values += [coefficients(i, c) for i in range(coefficients.shape[0])]
            nest.store(nest.result(result), [row, c], formula(*values))


def _store_sums(nest: Nest) -> None:
    own = _own_sums(nest)
    for (c,) in nest.each(nest.read("values").shape[1]):
        for i, total in enumerate(own(c)):
            nest.store(nest.result(), [i, c], total)


def _own_sums(nest: Nest) -> Callable[[Expr], Sequence[Expr]]:
    """A channel's `Moments`; where there is a gradient, its `Sums`."""
    values, count = nest.read("values"), 4 if nest.has("grad") else 2
    rows, channels = values.shape

    def of_row(row: Expr, c: Expr, lanes: int) -> list[Expr]:
        def once(value: Expr) -> Expr:
            return nest.let(value) if lanes > 1 else value

        def wide(memory: Memory, at: Expr) -> Expr:
            return once(cast(memory(at, c, lanes=lanes), WIDE))

        nest.foresee((row + _ROWS_AHEAD) * channels + c, lanes, tables(nest))
        deviation = once(wide(values, row) - wide(values, 0))
        return terms(deviation, wide(nest.read("grad"), row) if count == 4 else deviation)[:count]

    read = nest.column_sums(rows, channels, WIDE, count, of_row)

    def of_channel(c: Expr) -> Sequence[Expr]:
        about, totals = origin(values, c), [read(kind, c) for kind in range(count)]
        return Sums.of(rows, about, totals) if count == 4 else from_deviations(rows, about, *totals)

    return of_channel


def _stored(stack: Memory, part: Expr, c: Expr) -> list[Expr]:
    return [stack(part, i, c) for i in range(stack.shape[1])]


def _merged(nest: Nest, stack: Memory, c: Expr) -> list[Expr]:
    """Every process's `Moments` or `Sums`, weighed together."""
    rows, weighted, *rest = (nest.register(WIDE) for _ in range(stack.shape[1]))
    for p in nest.loop(stack.shape[0]):
        rows.add(stack(p, 0, c))
        weighted.add(stack(p, 0, c) * stack(p, 1, c))
    mean = nest.let(weighted.value / te.max(rows.value, 1))
    for p in nest.loop(stack.shape[0]):
        part = (Sums if rest[1:] else Moments)(*_stored(stack, p, c))
        for total, addend in zip(rest, part.addends(mean), strict=True):
            total.add(addend)
    return [rows.value, mean, *(total.value for total in rest)]
