"""What the CPU's schedules share: threads, sums, and a tiled product."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import tvm
from tvm import te, tirx

from tvmops._core.checks import is_static
from tvmops._core.types import Expr, Extent, Stmt
from tvmops.schedule._ir.frame import address_of, assertion
from tvmops.schedule._ir.indexing import Blocks, ceil_div
from tvmops.schedule._ir.loops import SCRATCH_ALIGNMENT
from tvmops.schedule._ir.nest import Nest, Terms
from tvmops.schedule._ir.vectors import Memory, broadcast, cast, exchange, lanes_of, shuffle, zeros
from tvmops.schedule.llvm._chip import Cpu
from tvmops.schedule.llvm._maths import with_vector_maths
from tvmops.schedule.llvm._nests.images import Copies, Image

# Up to here, a stage is over before other threads could be woken.
SERIAL_ELEMENTS = 2048
_CLEARED = 2**14
_FENCE = """
define linkonce_odr void @tvmops_fence(ptr %memory) {
  call void asm sideeffect "", "r,~{memory}"(ptr %memory)
  ret void
}
"""


class CpuNest(Nest, Copies):
    chip: Cpu
    register_scope = "global"  # "local" would come from the heap
    stack_bytes = 1024
    summed_rows = 64
    """How many `column_sums` adds in registers before it adds them to memory."""

    def store(
        self, memory: Memory, index: Sequence[Expr], value: Expr, axis: int = -1, step: int = 1
    ) -> None:
        if (fused := memory.epilogue) is not None and lanes_of(value) == 1:
            memory = replace(memory, epilogue=lambda *given: with_vector_maths(fused(*given)))
        super().store(memory, index, value, axis, step)

    def require_here(self, condition: Expr, message: str) -> None:
        if self._scalars is None:
            self._uses_workspace = True
            with self.when(tirx.Not(condition)):
                self.emit(self._free())
        super().require_here(condition, message)

    @contextlib.contextmanager
    def fenced(self, memory: Memory) -> Iterator[None]:
        """TVM tells LLVM that two buffers never overlap. So where `memory` is written, and is also
        reached `shifted`, only a fence keeps the accesses in order. It costs no instruction."""
        fence = tirx.Evaluate(tirx.call_extern("", "tvmops_fence", memory.buffer.data))
        with self.attribute("pragma_import_llvm", tvm.ir.StringImm(_FENCE)):
            self.emit(fence)
            yield
            self.emit(fence)

    def rolled(self, extent: int) -> Iterator[Expr]:
        """A loop whose length LLVM cannot see, and so cannot unroll in full."""
        count = self.register("int32")
        with self.fenced(count.memory):
            count.set(tirx.const(extent, "int32"))
        yield from self.loop(self.let(count.value))

    def _stored(self, tensor: te.Tensor) -> Memory:
        with self.fenced(memory := super()._stored(tensor)):  # a schedule may read it `shifted`
            return memory

    def _with_workspace(self, loops: Stmt) -> Stmt:
        """From `malloc`, since TVM's allocator ends the process when it has no memory."""
        size, pointer = self._workspace.shape[0], self._workspace.data.ty
        body = [
            tirx.Bind(size, self._workspace_bytes),
            tirx.Bind(
                self._allocated, tirx.call_extern(pointer, "malloc", size + SCRATCH_ALIGNMENT)
            ),
        ]
        address = address_of(self._allocated, body)
        start = tirx.handle_add_byte_offset(self._allocated, -address % SCRATCH_ALIGNMENT)
        body += [
            assertion(address != 0, "there is no memory for the kernel's workspace", "MemoryError"),
            tirx.DeclBuffer(self._workspace, data=tirx.reinterpret(pointer, start)),
        ]
        return tirx.stmt_seq(*body, loops, self._free())

    @functools.cached_property
    def _allocated(self) -> Expr:
        return tirx.Var("allocated", self._workspace.data.ty)

    def _free(self) -> Stmt:
        return tirx.Evaluate(tirx.call_extern("void", "free", self._allocated))

    def foresee(self, start: Expr, count: int, read: Sequence[Memory], *written: Memory) -> None:
        with self.when(self.streams(*read, *written)):
            for i, memory in enumerate((*read, *written)):
                self.prefetch(memory, start, count, write=i >= len(read))

    def image(self, memory: Memory, layout: str) -> Image:
        last, (batch, *rest) = layout.endswith("C"), memory.shape
        area = self.extent("area", math.prod(rest[:-1] if last else rest[1:]))
        return Image(memory.view(batch, *((area, rest[-1]) if last else (rest[0], area))), last)

    def parallel(self, *extents: Extent) -> Iterator[list[Expr]]:
        """The threads take even runs of these jobs."""
        jobs = self.jobs(*extents)
        if is_static(jobs.count) and jobs.count <= 1:
            for job in self.loop(jobs.count):
                yield jobs(job)
            return
        for thread in self.loop(self.threads, kind=tirx.ForKind.PARALLEL):
            start, stop = self.split_range(jobs.count, thread, self.threads)
            with self._scratch_of(thread):
                for job in self.loop(self.hidden(stop), start=self.hidden(start)):
                    yield list(map(self.hidden, jobs(job)))

    def product(
        self,
        shape: tuple[int, int, int],
        dtype: str,
        depth: Iterator[Expr],
        left: Callable[[Expr, int], Sequence[Expr]],
        right: Callable[[Expr, int], Expr],
        step: Callable[[Expr, Expr, Expr], Expr] = lambda total, a, b: total + a * b,
    ) -> Iterator[tuple[int, int, Expr]]:
        """A block of (rows, vectors, lanes) sums in registers, over the loops of `depth`.

        `right(k, first lane)` is a vector. `left(k, row)` is a value for all of a row's vectors,
        or one for each. Yields each sum's row, first lane and value.
        """
        rows, vectors, lanes = shape
        sums = [[self.register(dtype, lanes) for _ in range(vectors)] for _ in range(rows)]
        for k in depth:
            rights = [self.let(right(k, vector * lanes)) for vector in range(vectors)]
            for row, totals in enumerate(sums):
                lefts = [self.let(broadcast(value, lanes)) for value in left(k, row)]
                for vector, total in enumerate(totals):
                    total.set(step(total.value, lefts[vector % len(lefts)], rights[vector]))
        for row, totals in enumerate(sums):
            yield from ((row, vector * lanes, total.value) for vector, total in enumerate(totals))

    def each(self, *extents: Extent) -> Iterator[list[Expr]]:
        if is_static(*extents) and math.prod(extents) <= SERIAL_ELEMENTS:
            yield from self.grid(*extents)
            return
        threaded = max(1, len(extents) - 1)
        for outer in self.parallel(*extents[:threaded]):
            for inner in self.grid(*extents[threaded:]):
                yield [*outer, *inner]

    def split_range(self, total: Extent, part: Expr, parts: Extent) -> tuple[Expr, Expr]:
        """Where one of some even runs starts and stops."""
        length = self.extent("length", ceil_div(total, parts))
        return part * length, te.min((part + 1) * length, total)

    def clear(self, memory: Memory, start: Expr = 0, count: Extent | None = None) -> None:
        """LLVM vectorises this, or calls `memset`."""
        for i in self.loop(math.prod(memory.shape) if count is None else count):
            self.store(memory.view(0), [start + i], zeros(memory.dtype))

    def clear_in_parallel(self, memory: Memory) -> None:
        length = self.extent("length", math.prod(memory.shape))
        for (chunk,) in self.parallel(ceil_div(length, _CLEARED)):
            self.clear(memory, chunk * _CLEARED, te.min(_CLEARED, length - chunk * _CLEARED))

    def column_sums(
        self, rows: Extent, columns: Extent, dtype: str, count: int, terms: Terms
    ) -> Callable[[int, Expr], Expr]:
        threads = self.threads
        # A dynamic count is known only to fill one vector.
        vectors = max(1, 8 // count) if is_static(columns) else 1
        blocks = Blocks.of(columns, self.chip.lanes(dtype) * vectors)
        partial = self.scratch("partial", dtype, threads, blocks.count, count, blocks.width)
        for (job,) in self.parallel(threads):
            own = self.scratch("own", dtype, *partial.shape[1:])
            self.clear(own)
            start, stop = self.split_range(rows, job, threads)
            for step, block in self.grid(ceil_div(stop - start, self.summed_rows), blocks.count):
                sums = [self.register(dtype, blocks.width) for _ in range(count)]
                first = start + step * self.summed_rows
                for row in self.loop(te.min(first + self.summed_rows, stop), start=first):
                    found = terms(row, blocks.index(block, 0), blocks.width)
                    for total, term in zip(sums, found, strict=True):
                        total.add(cast(term, dtype))
                for kind, total in enumerate(sums):
                    self.add(own, [block, kind, 0], total.value)
            for index in self.grid(*own.shape):
                self.store(partial, [job, *index], own(*index))

        def read(kind: int, column: Expr) -> Expr:
            # Opaque, as TVM divides by zero when it works out which part of `partial` this reads.
            total, block = self.register(dtype), self.opaque(column // blocks.width)
            for job in self.loop(threads):
                total.add(partial(job, block, kind, column - blocks.index(block, 0)))
            return self.let(total.value)

        return read

    def channel_sums(self, image: Image, batch: Extent, dtype: str, out: Memory) -> None:
        """A bias's gradient."""
        if image.channels_last:
            rows = self.extent("rows", batch * image.area)
            table = image.memory.view(rows, image.channels)
            read = self.column_sums(
                rows, image.channels, dtype, 1, lambda row, c, lanes: [table(row, c, lanes=lanes)]
            )
            for (c,) in self.each(image.channels):
                self.store(out, [c], read(0, c))
            return
        lanes = 4 * self.chip.lanes(dtype)
        for (c,) in self.parallel(image.channels):
            total = self.register("float64")  # it may take millions of terms, one by one
            for n in self.loop(batch):
                sums = self.register(dtype, lanes)
                for i in self.loop(image.area // lanes):
                    sums.add(cast(image.pixels(n, c, i * lanes, lanes), dtype))
                for pixel in self.loop(image.area, start=image.area // lanes * lanes):
                    total.add(cast(image(n, c, pixel), "float64"))
                total.add(cast(self.totals([sums.value]), "float64"))
            self.store(out, [c], total.value)

    def totals(
        self, vectors: Sequence[Expr], join: Callable[[Expr, Expr], Expr] = tirx.Add
    ) -> Expr:
        """One lane for each vector, holding its sum. Both counts must be powers of two, and the
        vectors at most as many as their lanes."""
        vectors, distance = [self.let(vector) for vector in vectors], 1
        while len(vectors) > 1:
            pairs = (
                exchange(a, b, distance) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            )
            vectors, distance = [self.let(join(a, b)) for a, b in pairs], 2 * distance
        total = vectors[0]
        while (half := lanes_of(total) // 2) >= distance:
            low, high = (shuffle([total], range(i, i + half)) for i in (0, half))
            total = self.let(join(low, high))
        return total
