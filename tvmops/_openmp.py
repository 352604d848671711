"""Runs kernels on torch's own threads. Two pools in one process would spin against each other."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

import tvm
import tvm_ffi
from tvm.target import codegen

from tvmops._build import Binary
from tvmops._memory_file import memory_file, object_code

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_forked = False


def torch_threads() -> int | None:
    """How many threads torch would lend the calling one; None if it cannot."""
    count = int(sys.modules["torch"].get_num_threads())
    # A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    return None if not _addresses() or (_forked and count > 1) else count


def load(binary: Binary) -> tvm_ffi.Module:
    module = Binary((*binary.objects, _launcher()), None).load()
    module["use_openmp"](*_addresses())
    return module


@functools.cache
def _addresses() -> list[ctypes.c_void_p]:
    """Looked up through torch's library, so that they are those of the runtime it uses."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    if not all(hasattr(library, name) for name in _FUNCTIONS):
        return []
    return [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _FUNCTIONS]


@functools.cache
def _launcher() -> bytes:
    triple = codegen.llvm_get_system_triple()
    source = Path(__file__).with_suffix(".ll").read_text()
    with memory_file() as path:
        path.write_text(f'target triple = "{triple}"\n{source}')
        return object_code(tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll"))


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
