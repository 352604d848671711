"""Loads an exported library. Nothing here imports TVM: its runtime library is enough."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tvm_ffi

from tvmops._core import cuda_files
from tvmops._core.instructions import shortfall
from tvmops._core.threads import start_pool
from tvmops._runtime import launchers, streams
from tvmops._runtime.tensors import empty_tensor, without_offset

FORMAT = 1
_CPU = tvm_ffi.device("cpu", 0)


def manifest_path(library: Path) -> Path:
    return library.with_name(f"{library.name}.json")


class Library(Mapping[str, Callable[..., None]]):
    """Its functions by name. Each takes its inputs and then the outputs to fill, all contiguous."""

    def __init__(self, module: tvm_ffi.Module, manifest: dict[str, Any]) -> None:
        self.manifest = manifest
        self._module = module
        # The first release's libraries have only TVM's pool.
        self._on_our_pool = module.implements_function(launchers.ENTRY)
        if self._on_our_pool:
            launchers.use_pool(module)

    def __getitem__(self, name: str) -> Callable[..., None]:
        if name not in self.manifest["functions"]:
            raise KeyError(f"expected one of the functions {list(self)}, got {name!r}")
        return functools.partial(self._call, name, self._module[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest["functions"])

    def __len__(self) -> int:
        return len(self.manifest["functions"])

    def _call(self, name: str, function: tvm_ffi.Function, *arrays: Any) -> None:
        parameters = self.manifest["functions"][name]["parameters"]
        if len(arrays) != len(parameters):
            names = [parameter["name"] for parameter in parameters]
            raise TypeError(f"{name}: expected the arrays {names}, got {len(arrays)}")
        tensors = list(map(_tensor, parameters, arrays))
        spans = [(t.data_ptr(), t.data_ptr() + t.numel() * t.dtype.itemsize) for t in tensors]
        for i, (parameter, (start, stop)) in enumerate(zip(parameters, spans, strict=True)):
            if parameter["output"] and any(start < b and a < stop for a, b in spans[:i]):
                raise ValueError(f"{parameter['name']}: expected memory of its own, got shared")
        if (device := tensors[0].device) != _CPU:
            with streams.ordered(device, arrays), streams.after_this_threads_last(device):
                function(*tensors)
            return
        if not self._on_our_pool:
            start_pool()
        function(*tensors)


def _tensor(parameter: Mapping[str, Any], array: Any) -> Any:
    name, alignment = parameter["name"], parameter["alignment"]
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name}: expected a NumPy array or a DLPack tensor, got {type(array).__name__}"
        )
    if hasattr(array, "__array_interface__") and str(array.dtype) == "bfloat16":
        raise TypeError(f"{name}: expected bfloat16 as a DLPack tensor, which NumPy's cannot be")
    try:
        tensor = tvm_ffi.from_dlpack(array)
    except BufferError as error:
        if parameter["output"]:
            raise ValueError(f"{name}: expected an array that can be written ({error})") from None
        tensor = tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))  # read-only
    if 0 in tensor.shape:
        return empty_tensor(tensor.shape, tensor.dtype, tensor.device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name}: expected a contiguous array, got a strided one")
    if spare := tensor.data_ptr() % alignment:
        raise ValueError(
            f"{name}: expected data aligned to {alignment} bytes, got it off by {spare}"
        )
    return without_offset(tensor)


def load(path: str | os.PathLike[str]) -> Library:
    """Opens a library, once its manifest shows that it is whole and can run on this machine."""
    library = Path(path)
    code, manifest = library.read_bytes(), _manifest(manifest_path(library))
    if hashlib.sha256(code).hexdigest() != manifest["sha256"]:
        raise ValueError(
            f"{library}: expected the file that its manifest describes, got a damaged or other one"
        )
    if reason := shortfall(manifest["architecture"], manifest["features"]):
        raise RuntimeError(f"{library} was built for another machine: {reason}")
    for name in manifest["runtime"]:
        _load_runtime(name, library.parent)
    if _opened.setdefault(library.resolve(), manifest["sha256"]) != manifest["sha256"]:
        raise RuntimeError(f"{library} has changed since this process loaded it; use a new name")
    # `load_module` would go by the name's ending, which may be a version.
    open_library = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
    return Library(open_library(str(library.resolve()), "so"), manifest)


# The system's loader would hand back the old code for a path that it has seen.
_opened: dict[Path, str] = {}


def _manifest(path: Path) -> dict[str, Any]:
    expected = {
        "sha256": str,
        "architecture": str,
        "features": list,
        "runtime": list,
        "functions": dict,
    }
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(
                f"its format is {manifest['format']!r}, and this tvmops reads {FORMAT}"
            )
        if not all(isinstance(manifest[key], kind) for key, kind in expected.items()):
            raise ValueError("a field has the wrong type")
        for function in manifest["functions"].values():
            for parameter in function["parameters"]:
                if not (
                    parameter["name"] and parameter["alignment"] >= 1 and "output" in parameter
                ):
                    raise ValueError("a parameter is incomplete")
    except (ValueError, KeyError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: expected a library's manifest, but {reason}") from None
    return manifest


def _load_runtime(name: str, beside: Path) -> None:
    """From TVM's package if that is installed, since one process must not hold two runtimes."""
    if name in _runtimes:
        return
    package = importlib.util.find_spec("tvm")
    folders = [Path(f, "lib") for f in (package and package.submodule_search_locations) or ()]
    found = next((f / name for f in (*folders, beside.resolve()) if (f / name).exists()), name)
    try:
        if "cuda" in name:  # the loader does not look in NVIDIA's wheels
            cuda_files.library(cuda_files.RUNTIME)
        _runtimes[name] = ctypes.CDLL(str(found), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise RuntimeError(
            f"expected TVM's {name} in {beside.resolve()} or on the library path, but: {error}"
        ) from None


_runtimes: dict[str, ctypes.CDLL] = {}
