"""From a workload to machine code and back into a process, with no linker or C compiler."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
import tvm_ffi_orcjit
from tvm import te
from tvm.target import Target

from tvmops._table import OPERATORS
from tvmops._workload import TensorSpec, Workload


@dataclass(frozen=True)
class Packing:
    """A kernel's "main" takes parameter `index` as its "pack" writes it."""

    index: int
    spec: TensorSpec
    layout: str
    """Equal for kernels that can share a packed weight."""


@dataclass(frozen=True)
class Binary:
    objects: tuple[bytes, ...]
    packing: Packing | None

    def load(self) -> tvm_ffi.Module:
        return tvm_ffi_orcjit.default_session().load_module(list(self.objects))


def lower(
    workload: Workload,
    target: Target,
    config: Mapping[str, int] | None = None,
    *,
    prepacked: bool = False,
) -> tvm.IRModule:
    size = functools.cache(te.var)
    tensors = [
        te.placeholder([size(e) if isinstance(e, str) else e for e in t.shape], t.dtype, f"in{i}")
        for i, t in enumerate(workload.tensors)
    ]
    operator = OPERATORS[workload.op]
    out = workload.call(operator.definition.compute, tensors)
    return operator.scheduler(target).module([out], [*tensors, out], config, prepacked=prepacked)


def build(
    workload: Workload,
    target: Target,
    config: Mapping[str, int] | None = None,
    *,
    prepacked: bool = False,
) -> Binary:
    return compile_module(lower(workload, target, config, prepacked=prepacked), target)


def compile_module(module: tvm.IRModule, target: Target) -> Binary:
    objects: list[bytes] = []

    def collect(_: str, files: list[str], **options: Any) -> None:
        objects.extend(Path(file).read_bytes() for file in files)

    collect.object_format = "o"  # type: ignore[attr-defined]
    with target, tempfile.TemporaryDirectory(prefix="tvmops-") as folder:
        library = tvm.tirx.build(module, target)
        library.export_library(f"{folder}/unused", fcompile=collect, workspace_dir=folder)
    return Binary(tuple(objects), _packing(module))


def _packing(module: tvm.IRModule) -> Packing | None:
    if "pack" not in module:
        return None
    pack = module["pack"]
    packed = pack.params[1]
    spec = TensorSpec(tuple(map(int, packed.shape)), str(packed.dtype))
    return Packing(int(pack.attrs["tvmops_weight"]), spec, str(tvm_ffi.structural_hash(pack)))
