"""Puts our work on a GPU in order with its caller's. It needs only TVM's runtime."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p

import tvm_ffi

from tvmops._core import cuda_files
from tvmops._core.types import Tensor

_NO_TIMING = 2
_per_thread = threading.local()


def _driver(name: str, *arguments: object) -> None:
    driver = cuda_files.library(cuda_files.DRIVER)
    if status := getattr(driver, name)(*arguments):
        driver.cuGetErrorName(status, byref(reason := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed: {(reason.value or b'').decode()}")


def _current(device: tvm_ffi.Device) -> c_void_p:
    return c_void_p(tvm_ffi.get_raw_stream(device) or 0)


@contextlib.contextmanager
def on_device(device: tvm_ffi.Device) -> Iterator[None]:
    """TVM makes current whichever device it touches, and leaves it so."""
    select, before = tvm_ffi.get_global_func("__tvm_set_device"), ctypes.c_int(device.index)
    # A thread may have no device yet. Choosing the first for it would make a context there.
    with contextlib.suppress(RuntimeError):
        _driver("cuCtxGetDevice", byref(before))
    select(device.dlpack_device_type(), device.index)
    try:
        yield
    finally:
        select(device.dlpack_device_type(), before.value)


@contextlib.contextmanager
def ordered(device: tvm_ffi.Device, arrays: Sequence[Tensor]) -> Iterator[None]:
    """Surrounds work on `arrays`. It goes on torch's current stream if any is torch's, else on
    TVM's. Other libraries' streams are out of sight, so for theirs, or a mixture, this waits for
    the whole device before and after."""
    torch = sys.modules.get("torch")
    torchs = [torch is not None and isinstance(array, torch.Tensor) for array in arrays]
    known = all(torchs) or all(isinstance(array, tvm_ffi.Tensor) for array in arrays)
    with contextlib.ExitStack() as stack:
        if torch is not None and any(torchs):
            stack.enter_context(torch.cuda.device(device.index))
            stream = torch.cuda.current_stream().cuda_stream
            stack.enter_context(tvm_ffi.use_raw_stream(device, stream))
        stack.enter_context(on_device(device))
        if not known:
            _driver("cuCtxSynchronize")
        yield
        if not known:
            wait(device)


@contextlib.contextmanager
def after_this_threads_last(device: tvm_ffi.Device) -> Iterator[None]:
    """For kernels that take scratch memory from TVM. Its pool hands a thread the same memory again
    as soon as a launch is queued, whatever the stream."""
    _driver("cuStreamIsCapturing", _current(device), byref(capturing := ctypes.c_int()))
    if capturing.value:
        raise RuntimeError(
            "a CUDA graph cannot capture an exported library, whose scratch memory other calls "
            "reuse: call tvmops.ops or tvmops.torch instead"
        )
    events = vars(_per_thread)
    if (event := events.get(str(device))) is None:
        _driver("cuEventCreate", byref(event := c_void_p()), _NO_TIMING)
        events[str(device)] = event
    _driver("cuStreamWaitEvent", _current(device), event, 0)
    try:
        yield
    finally:
        _driver("cuEventRecord", event, _current(device))


def copy(source: tvm_ffi.Tensor, to: tvm_ffi.Tensor) -> tvm_ffi.Tensor:
    """On the current stream of `to`'s device. TVM's own copies all go on the default one."""
    size = c_size_t(source.numel() * source.dtype.itemsize)
    addresses = c_void_p(to.data_ptr()), c_void_p(source.data_ptr())
    if size.value:
        _driver("cuMemcpyAsync", *addresses, size, _current(to.device))
    return to


def wait(device: tvm_ffi.Device) -> None:
    """For its current stream."""
    _driver("cuStreamSynchronize", _current(device))
