"""The bridge between a user's tensors and the tiled stages that a schedule works on.

A schedule restates its operator in stages that are shaped like its tiles, so that no hot loop has
a remainder. Those stages read and write *views*: the same memory as the function's parameters,
under whatever shape suits them. `Stages` hands out the views, folds the user's element-wise stages
into the result, and at the end puts the user's signature back round the scheduled loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from tvmops import _checks as check
from tvmops._checks import Extent
from tvmops.compute._problem import read_call
from tvmops.schedule import _graph as graph
from tvmops.schedule._graph import cast_index
from tvmops.schedule._interior import split_off_interiors
from tvmops.schedule._placement import placed, redirect_stores


@dataclass(frozen=True)
class Operand:
    """A tensor's shape as the stages see it: constants, and 32-bit variables of their own."""

    shape: tuple[Extent, ...]
    dtype: str


class Element(NamedTuple):
    value: Any
    place: Sequence[Any]
    exists: Any = True
    """False where a tile overhangs the output."""


@dataclass(frozen=True)
class Jobs:
    """Several axes of independent work as one. Fusing loops of run-time extents does as much, but
    TVM then no longer sees that each job needs only its own small part of a buffer."""

    count: Extent
    extents: tuple[Extent, ...]

    def __call__(self, job: Any) -> list[Any]:
        return _reshaped([job], [self.count], self.extents)


class Stages:
    def __init__(
        self, name: str, outs: Any, args: Sequence[te.Tensor] | None, *, prepacked: bool = False
    ) -> None:
        outs = [outs] if isinstance(outs, te.Tensor) else outs
        if not isinstance(outs, Sequence) or not all(isinstance(t, te.Tensor) for t in outs):
            raise TypeError(f"outs: expected a list of TE tensors, got {outs!r}")
        tensors = graph.upstream(outs)
        calls = [(tensor, call) for tensor in tensors if (call := read_call(tensor))]
        if len(outs) != 1 or [call[0] for _, call in calls] != [name]:
            raise ValueError(
                f"outs: expected one tensor that comes from one call of tvmops.compute.{name}, "
                f"got {len(outs)} from {[call[0] for _, call in calls] or 'no such call'}"
            )
        self._out = outs[0]
        self._result, (_, self._operands, self.options) = calls[0]
        self._params = _parameters([t for t in tensors if graph.is_input(t)], outs, args)
        self._views: list[tuple[te.Tensor, int]] = []
        self._outputs: list[tuple[te.Tensor, te.Tensor]] = []
        self._bound: dict[Any, Any] = {}
        self._conditions: list[tuple[Any, str]] = []
        self._sizes = {var: self._bind(var.name, var) for var in _variables(self._params)}
        self.plain: list[str] = []
        """Stages that run ahead of the operator and need only a simple schedule."""
        self._prepacked = prepacked
        self.packing: tuple[int, te.Tensor, te.Tensor] | None = None
        """If prepacked: the weight's place among the parameters, the weight, its packed form."""

    def operands(self) -> dict[str, Operand]:
        return {key: self._operand(tensor) for key, tensor in self._operands.items()}

    def has(self, operand: str) -> bool:
        return operand in self._operands

    def extent(self, name: str, value: Extent) -> Extent:
        """Names a run-time size, since TVM's analyses cope with a variable but not a formula."""
        if check.is_static(value) or isinstance(value, tirx.Var):
            return value
        return int(value) if isinstance(value, tirx.IntImm) else self._bind(name, value)

    def jobs(self, *extents: Extent) -> Jobs:
        named = tuple(self.extent("extent", extent) for extent in extents)
        return Jobs(self.extent("jobs", math.prod(named)), named)

    def require_shapes(self, shapes: dict[str, tuple[Extent, ...]]) -> None:
        """Makes the function check, when it runs, the extents that could not be checked before."""
        for key, operand in self.operands().items():
            for axis, (given, expected) in enumerate(zip(operand.shape, shapes[key], strict=True)):
                if not check.is_static(given, expected) and given is not expected:
                    message = f"{key}: expected the extent {expected} on axis {axis}"
                    self._conditions.append((tirx.EQ(*map(cast_index, (given, expected))), message))

    def read(self, operand: str, shape: Sequence[Extent] | None = None) -> te.Tensor:
        """An operand, reshaped to `shape`."""
        tensor = self._operands[operand]
        own = self._operand(tensor).shape
        shape = own if shape is None else shape
        if graph.is_input(tensor):
            return self._view(tensor, shape)

        def value(*index: Any) -> Any:
            return self._inline(tensor, _reshaped(index, shape, own), self._load)

        self.plain.append(f"{operand}_{len(self.plain)}")
        return te.compute(shape, value, name=self.plain[-1])

    def packed(self, operand: str, shape: Sequence[int], value: Callable[..., Any]) -> te.Tensor:
        """A weight rearranged by `value(weight, *index)`: at each call, or once by the caller."""
        weight = self._operands[operand] if self._prepacked else self.read(operand)
        stage = te.compute(shape, lambda *index: value(weight, *index), name="packed")
        if not self._prepacked:
            self.plain.append("packed")
            return stage
        self.packing = (self._parameter(weight), weight, stage)
        parameter = te.placeholder(tuple(shape), stage.dtype, "packed")
        self._params[self.packing[0]] = parameter
        return self._view(parameter, shape)

    def write(
        self, tiles: Sequence[Extent], shape: Sequence[Extent], element: Callable[..., Element]
    ) -> None:
        """Adds the last stage, "out", shaped as `tiles`, with the user's stages folded in.

        `element` gives each of its elements, and its index in the output reshaped to `shape`.
        """
        own = [self.extent("extent", e) for e in self._operand(self._out).shape]
        if not tvm.sym.Analyzer().can_prove(_same_shape(self._out.shape, self._result.shape)):
            raise _not_element_wise(self._out)

        def fused(*index: Any) -> Any:
            value, place, exists = element(*index)
            # Fresh variables show whether the operator is read anywhere but at this element.
            axes = [te.var(f"i{axis}") for axis in range(len(own))]

            def load(tensor: te.Tensor, at: Sequence[Any]) -> Any:
                if graph.is_input(tensor):
                    return self._load(tensor, at)
                moved = [(a, i) for a, i, e in zip(at, axes, own, strict=True) if str(e) != "1"]
                if not all(tvm.sym.Analyzer().can_prove_equal(cast_index(a), i) for a, i in moved):
                    raise _not_element_wise(self._out)
                return value.astype(str(self._result.dtype))

            address = cast_index(_ravel(place, shape))
            where = dict(zip(axes, _reshaped(place, shape, own), strict=True))
            result = graph.substitute(self._inline(self._out, axes, load), where)
            return placed(result, address, tirx.all(tirx.const(True, "bool"), exists))

        stage = te.compute(tiles, fused, name="out")
        flat = self._view(self._out, [self.extent("elements", math.prod(own))])
        self._outputs.append((stage, flat))
        self._views.append((stage, self._parameter(self._out)))

    def schedule(self) -> s_tir.Schedule:
        """The stages made so far, as plain loops."""
        views = [view for view, _ in self._views]
        function = te.create_prim_func([*views, *self._bound])
        return s_tir.Schedule(function, error_render_level="fast")

    def function(self, schedule: s_tir.Schedule | None, alignment: int | None) -> tirx.PrimFunc:
        """The scheduled loops, if there is any work, under the user's signature."""
        limits = [
            (_elements(t.shape) <= check.MAX_ELEMENTS, f"{t.op.name}: {_TOO_LARGE}")
            for t in self._params
            if not check.is_static(*check.extents_of(t))
        ]
        prologue = [
            *(_assertion(*limit) for limit in limits),
            *(tirx.Bind(var, value) for var, value in self._bound.items()),
            *(_assertion(*condition) for condition in self._conditions),
        ]
        viewed = [parameter for _, parameter in self._views]
        inner = None
        if schedule is not None:
            inner = schedule.mod["main"]
            buffers = dict(zip((view.op for view, _ in self._views), inner.params, strict=False))
            outputs = {buffers[stage.op]: buffers[flat.op] for stage, flat in self._outputs}
            inner = split_off_interiors(redirect_stores(inner, outputs))
        if inner is not None and not check.is_static(*check.extents_of(self._out)):
            inner = _unless_empty(inner, _elements(self._out.shape))
        return _wrap("main", self._params, prologue, inner, viewed, alignment)

    def _bind(self, name: str, value: Any) -> Any:
        var = te.var(name)
        self._bound[var] = cast_index(value)
        return var

    def _operand(self, tensor: te.Tensor) -> Operand:
        extents = check.extents_of(tensor)
        shape = (e if check.is_static(e) else self._inner(e) for e in extents)
        return Operand(tuple(shape), str(tensor.dtype))

    def _inner(self, extent: Any) -> Any:
        if isinstance(extent, tirx.Var):
            return self._sizes[extent]
        return cast_index(self._with_inner_sizes(extent))

    def _with_inner_sizes(self, value: Any) -> Any:
        sizes = {outer: inner.astype(str(outer.ty)) for outer, inner in self._sizes.items()}
        return graph.substitute(value, sizes)

    def _inline(self, tensor: te.Tensor, index: Sequence[Any], load: Any) -> Any:
        return self._with_inner_sizes(graph.inline(tensor, index, load))

    def _load(self, tensor: te.Tensor, index: Sequence[Any]) -> Any:
        shape = [self.extent("extent", e) for e in self._operand(tensor).shape]
        return self._view(tensor, shape)(*map(cast_index, index))

    def _view(self, tensor: te.Tensor, shape: Sequence[Extent]) -> te.Tensor:
        view = te.placeholder(tuple(shape), tensor.dtype, f"{tensor.op.name}_view")
        self._views.append((view, self._parameter(tensor)))
        return view

    def _parameter(self, tensor: te.Tensor) -> int:
        found = graph.position(tensor, self._params)
        assert found is not None  # `_parameters` saw to that
        return found


_TOO_LARGE = f"expected at most {check.MAX_ELEMENTS} elements"


def standalone(
    name: str, source: te.Tensor, stage: te.Tensor, plain: Callable[[s_tir.Schedule, str], None]
) -> tirx.PrimFunc:
    """A function of its own for one simple stage."""
    schedule = s_tir.Schedule(te.create_prim_func([source, stage]))
    plain(schedule, stage.op.name)
    return _wrap(name, [source, stage], [], schedule.mod["main"], [0, 1], None)


def _wrap(
    name: str,
    params: Sequence[te.Tensor],
    prologue: Sequence[Any],
    inner: tirx.PrimFunc | None,
    viewed: Sequence[int],
    alignment: int | None,
) -> tirx.PrimFunc:
    """A function of `params` round `inner`, whose tensors are views of `viewed`."""
    buffers = [_unaligned_buffer(tensor) for tensor in params]
    body, scratch = [*prologue, tirx.Evaluate(0)], []
    for buffer in buffers if alignment else ():
        message = f"{buffer.name}: expected data aligned to {alignment} bytes"
        # TVM's passes refuse a pointer cast to an integer, so LLVM takes its low bits.
        mask = tirx.const((alignment or 1) - 1, "int64")
        low_bits = tirx.call_llvm_pure_intrin(buffer.data.ty, "llvm.ptrmask", buffer.data, mask)
        body.append(_assertion(tirx.isnullptr(low_bits), message))
    if inner is not None:
        for view, index in zip(inner.params, viewed, strict=False):
            body.append(tirx.DeclBuffer(view, data=buffers[index].data))
        body.append(inner.body.block.body)
        scratch = inner.body.block.alloc_buffers
    root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*body), None, scratch)
    function = tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))
    attrs = {"global_symbol": name, "s_tir": True, "tirx.noalias": True, "tirx.is_scheduled": True}
    return function.with_attrs(attrs)


def _unless_empty(function: tirx.PrimFunc, elements: Any) -> tirx.PrimFunc:
    """A GPU refuses a launch of no blocks. TVM puts no barrier under an `if`, hence the loop."""
    root, turns = function.body.block, cast_index(te.min(elements, 1))
    once = tirx.For(te.var("once"), 0, turns, tirx.ForKind.SERIAL, root.body)
    block = s_tir.SBlock([], [], [], "root", once, None, root.alloc_buffers)
    return function.with_body(s_tir.SBlockRealize([], True, block))


def _parameters(
    inputs: Sequence[te.Tensor], outs: Sequence[te.Tensor], args: Sequence[te.Tensor] | None
) -> list[te.Tensor]:
    needed = [*inputs, *outs]
    if args is None:
        return needed
    if not all(isinstance(tensor, te.Tensor) for tensor in args):
        raise TypeError(f"args: expected a list of TE tensors, got {args!r}")
    missing = [t.op.name for t in needed if graph.position(t, args) is None]
    inner = [t.op.name for t in args if not graph.is_input(t) and graph.position(t, outs) is None]
    if missing or inner:
        raise ValueError(
            f"args: expected the inputs and outputs {[t.op.name for t in needed]}, "
            f"got {[t.op.name for t in args]}"
        )
    return list(args)


def _variables(tensors: Sequence[te.Tensor]) -> list[Any]:
    extents = (extent for tensor in tensors for extent in tensor.shape)
    return list(dict.fromkeys(extent for extent in extents if isinstance(extent, tirx.Var)))


def _not_element_wise(out: te.Tensor) -> ValueError:
    return ValueError(
        f"outs: expected only element-wise stages after the operator, got {out.op.name!r}, "
        "which moves its elements; build that as a function of its own"
    )


def _same_shape(a: Sequence[Any], b: Sequence[Any]) -> Any:
    pairs = (tirx.EQ(cast_index(x), cast_index(y)) for x, y in zip(a, b, strict=False))
    return tirx.all(tirx.const(len(a) == len(b), "bool"), *pairs)


def _assertion(condition: Any, message: str) -> Any:
    return tirx.AssertStmt(condition, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])


def _unaligned_buffer(tensor: te.Tensor) -> Any:
    """Left to itself, TVM assumes 64-byte alignment and crashes on anything less."""
    itemsize = tvm.DataType(str(tensor.dtype)).itemsize
    return tirx.decl_buffer(tensor.shape, tensor.dtype, tensor.op.name, data_alignment=itemsize)


def _elements(shape: Sequence[Any]) -> Any:
    return math.prod(extent.astype("int64") for extent in shape)


def _ravel(index: Sequence[Any], shape: Sequence[Extent]) -> Any:
    flat: Any = 0
    for i, extent in zip(index, shape, strict=True):
        flat = flat * extent + i
    return flat


def _reshaped(index: Sequence[Any], shape: Sequence[Extent], new: Sequence[Extent]) -> list[Any]:
    """The same element's index under the shape `new`."""
    if len(shape) == len(new) and all(map(tvm_ffi.structural_equal, shape, new)):
        return list(map(cast_index, index))
    flat, digits = cast_index(_ravel(index, shape)), []
    for extent in reversed(new[1:]):
        digits.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(digits)][: len(new)]
