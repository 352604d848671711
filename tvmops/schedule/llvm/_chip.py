"""CPU targets, and the facts about a chip from which schedules derive their sizes."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.target import Target, codegen

from tvmops._core.instructions import FLAGS, missing
from tvmops._core.threads import start_pool, thread_count

# A hypervisor may hide these from a CPU that has them, and LLVM may not know a new CPU's name.
_VECTOR_FEATURES = ("avx", "avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq")
# Likewise. Only bfloat16 uses them, so they are no part of the chip that a tuning record names.
_PAIR_FEATURES = ("avx512bf16", "amx-tile", "amx-bf16")
_DOTS = {
    "avx512bf16": "llvm.x86.avx512bf16.dpbf16ps.512",
    "bf16": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
}
# The ways to multiply bfloat16 in pairs. A product takes two tiles by two.
IN_VECTORS, IN_TILES = 1, 2
TILE_SIDE, TILE_BLOCK = 16, 32
LINE_BYTES = 64
MAX_SCRATCH_BYTES = 4 * 2**20  # of one thread
# Two FMA units with a latency of four cycles need this many independent sums.
BUSY_SUMS = 8
# About what a shared last-level cache keeps for one program. Within it, prefetching only costs.
CACHED_BYTES = 12 * 2**20
# How many elements ahead a pass over memory prefetches.
AHEAD = 1024


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    registers: int
    cores: int
    l1_bytes: int
    l2_bytes: int
    bfloat16_dot: str | None = None
    """LLVM's name for the instruction, if it has one."""
    fast_pairs: tuple[int, ...] = ()
    """The ways that beat float32 here. Intel's vector instruction does not."""

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // tvm.DataType(dtype).itemsize

    def busiest(self, jobs: int) -> int:
        """How many of them the core with the most gets."""
        return -(-jobs // self.cores)


def host_target() -> Target:
    """The llvm target for this CPU's instructions and the cores that this process may use.

    It also sizes TVM's thread pool to match, which by itself would take half the cores.
    """
    return host_target_for(start_pool())


@functools.cache
def host_target_for(cores: int) -> Target:
    config = dict(
        llvm_target_of(
            codegen.llvm_get_system_triple(), codegen.llvm_get_system_cpu(), cores
        ).export()
    )
    present = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    implied = set(codegen.llvm_get_cpu_features(Target(config)))
    corrections = [
        ("+" if present[feature] else "-") + feature
        for feature in _VECTOR_FEATURES
        if feature in present and bool(present[feature]) != (feature in implied)
    ]
    hidden = missing(sorted((implied & FLAGS.keys()) - set(_VECTOR_FEATURES)))
    corrections += [f"-{feature}" for feature in hidden]
    unnamed = [each for each in _PAIR_FEATURES if present.get(each) and each not in implied]
    corrections += [f"+{feature}" for feature in unnamed if not missing([feature])]
    return Target({**config, "mattr": corrections} if corrections else config)


def llvm_target_of(triple: str, cpu: str, cores: int) -> Target:
    return Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu, "num-cores": cores})


def identity(target: Target) -> str:
    features = sorted(
        f for f in map(str, target.attrs.get("mattr", ())) if f[1:] not in _PAIR_FEATURES
    )
    chip = " ".join([_architecture(target), str(target.attrs.get("mcpu", "generic")), *features])
    return f"{chip} with a thread count of {_cores(target)}"


def requirements_of(target: Target) -> tuple[str, list[str]]:
    """The architecture and the extensions that a CPU needs to run an llvm target's code."""
    return _architecture(target), sorted(FLAGS.keys() & set(codegen.llvm_get_cpu_features(target)))


def cpu_of(target: Target) -> Cpu:
    return _cpu_of(str(target), _cores(target))


@functools.cache
def _cpu_of(text: str, cores: int) -> Cpu:
    target = Target(text)
    if _architecture(target) in ("aarch64", "arm64"):
        vector_bytes, registers = 16, 32
    elif codegen.target_has_features("avx512f", target):
        vector_bytes, registers = 64, 32
    else:
        vector_bytes, registers = 32 if codegen.target_has_features("avx", target) else 16, 16
    caches = _host_caches() if target.attrs.get("mcpu") == codegen.llvm_get_system_cpu() else {}
    # Where the chip is not at hand, assume the smallest caches that its generation came with.
    l2_bytes = 2**20 if vector_bytes == 64 else 2**18
    features = set(codegen.llvm_get_cpu_features(target))
    dot = next((_DOTS[f] for f in _DOTS if f in features and registers == 32), None)
    is_intel = vector_bytes == 64 and "sse4a" not in features
    has_tiles = "amx-bf16" in features and "linux" in triple_of(target)
    ways = (IN_TILES,) * has_tiles + (IN_VECTORS,) * (not is_intel) if dot else ()
    l1_bytes, l2_bytes = caches.get(1, 2**15), caches.get(2, l2_bytes)
    return Cpu(vector_bytes, registers, cores, l1_bytes, l2_bytes, dot, ways)


def triple_of(target: Target) -> str:
    return str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def _architecture(target: Target) -> str:
    return triple_of(target).split("-")[0]


def _cores(target: Target) -> int:
    return max(1, int(target.attrs.get("num-cores", 0)) or thread_count())


def _host_caches() -> dict[int, int]:
    """Data cache bytes by level."""
    sizes = {}
    for folder in Path(os.sep, "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = (
                (folder / f).read_text().strip() for f in ("type", "level", "size")
            )
            if kind != "Instruction" and int(size.removesuffix("K")) > 0:
                sizes[int(level)] = int(size.removesuffix("K")) * 1024
        except (OSError, ValueError):
            continue
    return sizes
