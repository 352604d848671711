"""Whether this CPU has the instructions that some code was built for. It needs no compiler."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable

import numpy  # noqa: F401  (for its table of features)

from tvmops._core import system
from tvmops._core.machine import cpu_report

# LLVM's names for the extensions that our code may use, and Linux's where they differ.
_SAME = (
    "ssse3 sse4a popcnt movbe avx avx2 fma fma4 xop f16c bmi2 tbm gfni avx512f avx512vl avx512bw "
    "avx512dq avx512cd avx512vbmi avx512ifma sve sve2 sme bf16 i8mm"
)
FLAGS = {name: name for name in _SAME.split()} | {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    **{
        f"avx512{x}": f"avx512_{x}"
        for x in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
    },
    "amx-tile": "amx_tile",
    "amx-bf16": "amx_bf16",
    "neon": "asimd",
    "fullfp16": "asimdhp",
    "dotprod": "asimddp",
    "rdm": "asimdrdm",
}
ARCH_PRCTL = 158
_SUPPORTED_STATES = 0x1021


def shortfall(architecture: str, features: Iterable[str]) -> str | None:
    """Why code for `architecture` and LLVM's `features` cannot run here, if it cannot."""
    theirs, ours = system.architecture(architecture), system.architecture()
    if theirs != ours:
        return f"expected an {theirs} CPU, got {ours}"
    absent = missing(features)
    return f"expected a CPU with {', '.join(absent)}, got one without" if absent else None


def missing(features: Iterable[str]) -> list[str]:
    """Those that Linux does not report. Elsewhere, those that NumPy knows to be absent."""
    for line in cpu_report().splitlines():
        name, _, flags = line.partition(":")
        if name.strip() in ("flags", "Features"):
            usable = [f for f in flags.split() if not f.startswith("amx") or _saves_tiles()]
            return [each for each in features if FLAGS.get(each, each) not in usable]
    known = getattr(sys.modules.get("numpy._core._multiarray_umath"), "__cpu_features__", {})
    return [each for each in features if not known.get({"fma": "FMA3"}.get(each, each.upper()), 1)]


def _saves_tiles() -> bool:
    """A sandbox may list AMX, and not have the call by which a process asks for it."""
    states = ctypes.c_uint64()
    return not ctypes.CDLL(None).syscall(ARCH_PRCTL, _SUPPORTED_STATES, ctypes.byref(states))
