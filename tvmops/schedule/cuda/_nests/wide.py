"""16-byte accesses round scalar code. TVM's own vectors on a GPU have at most four lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tvm
import tvm_ffi
from tvm import te, tirx

from tvmops._core.types import Buffer, Expr, Stmt
from tvmops.schedule._ir import graph
from tvmops.schedule._ir.loops import Loops

_IF = tirx.if_then_else(te.var("c") > 0, 1, 0).op


def wide_loop(loops: Loops, lanes: int, widest: Callable[[str, int], int]) -> Iterator[Expr]:
    """An unrolled loop of stores. What it reads from neighbouring places is loaded before it, as
    vectors, and what it writes to them is stored after it."""
    lane, analyzer = te.var("lane"), tvm.sym.Analyzer()
    with loops._body() as body:
        yield lane
    loaded: list[tuple[Buffer, Expr, Buffer]] = []
    stored: list[tuple[Buffer, Expr, Buffer]] = []

    def registers(found: list[tuple[Buffer, Expr, Buffer]], memory: Buffer, at: Expr) -> Buffer:
        first = analyzer.simplify(graph.substitute(at, {lane: tirx.const(0, "int32")}))
        modular = analyzer.modular_set(first)
        width = widest(str(memory.dtype), lanes)
        aligned = modular.coeff % width == modular.base % width == 0
        if (
            memory.scope() == "local"
            or not aligned
            or not analyzer.can_prove_equal(at, first + lane)
        ):
            return None
        for other, start, held in found:
            if other.same_as(memory) and tvm_ffi.structural_equal(start, first):
                return held
        held = loops.scratch("wide", str(memory.dtype), lanes, scope="local").buffer
        found.append((memory, first, held))
        return held

    def load(old: Expr) -> Expr:
        held = registers(loaded, old.source, old.indices[0])
        return old if held is None else tirx.BufferLoad(held, [lane])

    def store(old: Stmt) -> Stmt:
        held = registers(stored, old.buffer, old.indices[0])
        return old if held is None else tirx.BufferStore(held, old.value, [lane])

    def move(to: Buffer, at: Expr, source: Buffer, start: Expr) -> None:
        width = widest(str(to.dtype), lanes)
        for i in range(0, lanes, width):
            places = [tirx.Ramp(p + i, 1, width) if width > 1 else p + i for p in (at, start)]
            loops.emit(tirx.BufferStore(to, tirx.BufferLoad(source, places[1:]), places[:1]))

    calls: list[Expr] = []
    tvm_ffi.structural_walk(scalar := body(), (tvm.ir.Call, calls.append))
    if not any(call.op.same_as(_IF) for call in calls):  # which may be guarding a load
        scalar = tvm_ffi.structural_map(scalar, (tvm.ir.TensorLoad, load))
    scalar = tvm_ffi.structural_map(scalar, (tirx.BufferStore, store))
    zero = tirx.const(0, "int32")
    for memory, first, held in loaded:
        move(held, zero, memory, first)
    loops.emit(tirx.For(lane, 0, lanes, tirx.ForKind.UNROLLED, scalar))
    for memory, first, held in stored:
        move(memory, first, held, zero)
