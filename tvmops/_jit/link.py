"""Links a shared library and writes its manifest. This alone needs a linker."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm.target import Target
from tvm_ffi import libinfo

import tvmops
from tvmops._backends import backend_of
from tvmops._core import system
from tvmops._runtime import launchers
from tvmops._runtime.saved import FORMAT, manifest_path
from tvmops.schedule.llvm._chip import requirements_of, triple_of

_COMPILERS = ("cc", "gcc", "clang")
_CROSS = {"win32": "w64-mingw32-gcc", "darwin": "apple-darwin-clang", "linux": "linux-gnu-gcc"}
_ZIG_TARGETS = {"win32": "windows-gnu", "darwin": "macos", "linux": "linux-gnu.2.28"}


@dataclass(frozen=True)
class Linker:
    command: Sequence[str]
    for_system: str
    dlltool: Sequence[str] = ()

    def for_tvm(self, objects: Sequence[bytes]) -> bytes:
        """A library that TVM's runtime loads, and gives its functions to."""
        if self.for_system == "win32":  # a DLL must say where each of its imports comes from
            return self._run(objects, {"tvm_ffi.lib": self._imports(objects)}, [])
        lookup = ["-undefined", "dynamic_lookup"] * (self.for_system == "darwin")
        return self._run(objects, {}, lookup)

    def standalone(self, objects: Sequence[bytes], sources: Mapping[str, str]) -> bytes:
        """A library that needs only the system's own, with C files and their headers."""
        flags = {"linux": ["-fPIC", "-Wl,-z,defs"], "win32": ["-static-libgcc"], "darwin": []}
        files = {name: text.encode() for name, text in sources.items()}
        return self._run(objects, files, ["-std=gnu11", "-O2", *flags[self.for_system]])

    def _imports(self, objects: Sequence[bytes]) -> bytes:
        """tvm-ffi's wheel has its import library only on Windows."""
        if sys.platform == "win32":
            return Path(libinfo.find_windows_implib()).read_bytes()
        if not self.dlltool:
            raise ValueError(
                f"expected the package ziglang, to link for Windows, got {self.command[0]}"
            )
        names = set(re.findall(rb"TVMFFI\w+", b" ".join(objects)))
        with tempfile.TemporaryDirectory(prefix="tvmops-") as folder:
            Path(folder, "a.def").write_bytes(
                b"\n".join([b"LIBRARY tvm_ffi.dll", b"EXPORTS", *names])
            )
            subprocess.run([*self.dlltool, "-d", "a.def", "-l", "a.lib"], cwd=folder, check=True)
            return Path(folder, "a.lib").read_bytes()

    def _run(
        self, objects: Sequence[bytes], others: Mapping[str, bytes], flags: list[str]
    ) -> bytes:
        """It sees only plain names, in a folder of its own: not every linker reads Unicode."""
        files = {**{f"{i}.o": code for i, code in enumerate(objects)}, **others}
        if self.for_system == "win32":  # LLVM's objects name it, and not every C runtime has it
            files["fltused.c"] = b"int _fltused = 1;\n"
        flags += {"linux": ["-s", "-lm"], "win32": ["-s", "-lntdll"], "darwin": []}[self.for_system]
        with tempfile.TemporaryDirectory(prefix="tvmops-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            made = system.library_file("kernels", self.for_system)
            inputs = [name for name in files if not name.endswith(".h")]
            command = [*self.command, "-shared", "-o", made, *inputs, *flags]
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
            if done.returncode:
                raise RuntimeError(f"{self.command[0]} could not link the library: {done.stderr}")
            return Path(folder, made).read_bytes()


def linker_for(target: Target, name: str, given: str | None) -> Linker:
    """The compiler that was `given`, else this machine's own, else the one from pip.

    `name` is the argument by which a user gives one.
    """
    architecture = system.architecture(_triple(target).partition("-")[0])
    wanted = system.system_of(_triple(target))
    native = (architecture, wanted) == (system.architecture(), sys.platform)
    names = [given] if given else _COMPILERS if native else [f"{architecture}-{_CROSS[wanted]}"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return Linker([os.path.abspath(found)], wanted)
    if not given and (zig := importlib.util.find_spec("ziglang")):
        program = str(Path(str(zig.origin)).with_name("zig"))
        command = [program, "cc", "-target", f"{architecture}-{_ZIG_TARGETS[wanted]}"]
        machine = "arm64" if architecture == "aarch64" else "i386:x86-64"
        return Linker(command, wanted, [program, "dlltool", "-m", machine])
    advice = "" if given else "; `pip install tvmops[link]` brings one"
    raise ValueError(
        f"{name}: expected a C compiler for {architecture}, "
        f"got no {' or '.join(map(repr, names))} on PATH{advice}"
    )


def _triple(target: Target) -> str:
    return triple_of(backend_of(target).host_target(target))


def described(library: bytes, target: Target) -> dict[str, Any]:
    """What every manifest says."""
    architecture, features = requirements_of(backend_of(target).host_target(target))
    return {
        "tvmops": tvmops.__version__,
        "tvm": tvm.__version__,
        "target": json.loads(str(target)),
        "architecture": architecture,
        "features": features,
        "sha256": hashlib.sha256(library).hexdigest(),
    }


def save(
    objects: Sequence[bytes], target: Target, path: Path, linker: Linker, fields: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the manifest, which ends with `fields`."""
    backend = backend_of(target)
    if backend.is_host:
        objects = [*objects, launchers.code(_triple(target))]
    library = linker.for_tvm(objects)
    runtime = [system.library_file(name, linker.for_system) for name in backend.runtime_libraries]
    manifest = {"format": FORMAT, **described(library, target), "runtime": runtime, **fields}
    path.parent.mkdir(parents=True, exist_ok=True)
    # Written aside and then renamed, as a running process may have the old library mapped.
    with tempfile.TemporaryDirectory(prefix=".tvmops-", dir=path.parent) as folder:
        (draft := Path(folder, "library.so")).touch(0o777)  # as a linker would, less the umask
        draft.write_bytes(library)
        manifest_path(draft).write_text(json.dumps(manifest, indent=1) + "\n")
        draft.replace(path)
        manifest_path(draft).replace(manifest_path(path))
    return manifest
