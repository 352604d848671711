"""From a Relax module to something to call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.s_tir import dlight
from tvm.target import Target

from tvmops._backends import backend_of, fastest_target
from tvmops._runtime import streams
from tvmops._runtime.arrays import CPU, UnusableError, adapter_of, copied
from tvmops._runtime.tensors import empty_tensor, without_offset
from tvmops.relax import _dense as dense
from tvmops.relax import _kernels as kernels
from tvmops.relax import _threads as threads
from tvmops.relax._fallback import Normalization, ThreadsAndVectors
from tvmops.relax._pass import scheduling

# TVM's own kernels assume it, and crash on less.
_ALIGNMENT = 64


class CompiledModel:
    """Takes NumPy arrays or DLPack tensors. Returns TVM tensors: a tuple, or a lone one bare."""

    def __init__(self, executable: Any, target: Target, main: relax.Function) -> None:
        self.executable = executable
        """TVM's, for `export_library` and for a `VirtualMachine` of your own."""
        self._target, self._inputs = target, [p.name for p in main.params]
        self._lock = threading.Lock()  # a virtual machine has one program counter

    def __call__(self, *arrays: Any) -> Any:
        if len(arrays) != len(self._inputs):
            raise TypeError(f"expected the inputs {self._inputs}, got {len(arrays)} arrays")
        device = self._device
        with self._lock, contextlib.ExitStack() as stack:
            if device != tvm.cpu():
                given = zip(self._inputs, arrays, strict=True)
                on_gpu = [a for name, a in given if adapter_of(name, a).device(a) != CPU]
                stack.enter_context(streams.ordered(device, on_gpu))
                stack.callback(streams.wait, device)  # the next call reuses the machine's memory
            out = self._main(*map(self._tensor, self._inputs, arrays))
        if isinstance(out, tvm_ffi.Tensor):
            return out
        return out[0] if len(out) == 1 else tuple(out)

    @functools.cached_property
    def _device(self) -> tvm.runtime.Device:
        try:
            return backend_of(self._target).open(self._target)
        except RuntimeError as error:
            raise RuntimeError(f"this model cannot run here: {error}") from None

    @functools.cached_property
    def _main(self) -> Any:
        self._machine = relax.VirtualMachine(self.executable, self._device)
        if backend_of(self._target).is_host:
            threads.use_pool(self.executable.jit())
        return self._machine["main"]

    def _tensor(self, name: str, array: Any) -> Any:
        adapter = adapter_of(name, array)
        try:
            given = adapter.readable(array)
        except UnusableError as error:
            raise ValueError(f"{name}: {error}") from None
        tensor = given if isinstance(given, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(given)
        if 0 in tensor.shape:
            return empty_tensor(tensor.shape, tensor.dtype, self._device)
        if tensor.device == self._device and tensor.data_ptr() % _ALIGNMENT == 0:
            return without_offset(tensor)
        if tensor.device not in (self._device, tvm.cpu()):  # a copy would pass its stream's work
            with streams.ordered(tensor.device, [array]):
                streams.wait(tensor.device)
        return copied(tensor, self._device)


def compile(mod: tvm.IRModule, target: Any = None) -> CompiledModel:
    """Compiles `mod` for inference, by default for this machine.

    Our operators and depthwise convolutions get our schedules. The rest are fused by TVM and get
    its `dlight` rules; on a CPU, where those cover little, convolutions and matrix products get
    the deformable schedule without its offsets, and all else threads and vectors.
    """
    if not isinstance(mod, tvm.IRModule) or "main" not in mod:
        raise TypeError(
            f"mod: expected an IRModule with a function 'main', got {type(mod).__name__}"
        )
    relax.analysis.post_order_visit(mod["main"].body, _refuse_training)
    target = fastest_target(target)
    on_cpu = backend_of(target).is_host
    stock = importlib.import_module(backend_of(target).relax_pipeline)
    passes = [
        relax.transform.DecomposeOpsForInference(),
        relax.transform.CanonicalizeBindings(),
        *[dense.matmuls_as_convolutions] * on_cpu,
        relax.transform.FoldConstant(),
        scheduling(target, [kernels.of_operator, *[dense.of_convolution] * on_cpu]),
        *stock.library_dispatch_passes(target),
        *stock.legalize_passes(target),
        *[dlight.ApplyDefaultSchedule(Normalization(), ThreadsAndVectors())] * on_cpu,
        *stock.dataflow_lower_passes(target),
        *stock.finalize_passes(target),
        *[threads.add_launcher_setter] * on_cpu,
    ]
    with target, backend_of(target).own_compiler(target):
        executable = relax.build(mod, target, relax_pipeline=tvm.transform.Sequential(passes))
    return CompiledModel(executable, target, mod["main"])


def _refuse_training(call: Any) -> None:
    """TVM's decomposition would silently use the running statistics."""
    name = getattr(call.op, "name", "") if isinstance(call, relax.Call) else ""
    if name == "relax.nn.batch_norm" and call.attrs.training:
        raise ValueError(
            "mod: expected a model exported after eval(), got a batch norm that trains"
        )
