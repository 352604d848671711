"""NumPy arrays, torch tensors and other DLPack tensors, behind one small interface.

A result is of the same kind as the first argument, and on its device.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi

from tvmops._gpu import VECTOR_BYTES

Device = tuple[str, int]
CPU: Device = ("cpu", 0)

# Any alignment is right, but a vector that straddles two cache lines is slow.
_ALIGNMENT = 64
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu"}  # DLPack's codes; 3 is pinned host memory
_last_streams = threading.local()


class StridedError(ValueError):
    """Only its own library could copy this tensor."""


class Kind:
    """Any DLPack tensor."""

    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        """Its shape, type and device in whatever hashable form is quickest to get."""
        tensor = self._tensor(array)
        return tuple(tensor.shape), str(tensor.dtype), self.device(array)

    def dtype(self, array: Any) -> str:
        return str(self._tensor(array).dtype)

    def device(self, array: Any) -> Device:
        code, index = array.__dlpack_device__()
        return _DEVICE_KINDS.get(int(code), f"DLPack device type {int(code)}"), int(index)

    def readable(self, array: Any) -> Any:
        """What a kernel can take: the array itself, or a dense copy."""
        tensor = self._tensor(array)
        if self.device(array) == CPU and str(tensor.dtype) != "bfloat16":
            return _NUMPY.readable(np.from_dlpack(array))
        if not tensor.is_contiguous():
            raise StridedError("expected a contiguous tensor, got a strided one")
        misaligned = self.device(array) != CPU and tensor.data_ptr() % VECTOR_BYTES
        return tensor.copyto(tensor.device) if misaligned else tensor

    @contextlib.contextmanager
    def launching(self, like: Any) -> Iterator[None]:
        """Surrounds the work on a GPU. It goes on TVM's current stream, which exporting a tensor
        orders after its producer; another library would not know to wait for that stream."""
        yield
        if not isinstance(like, tvm_ffi.Tensor):
            tvm.device(*self.device(like)).sync()

    def empty(self, shape: Sequence[int], dtype: str, like: Any) -> Any:
        return tvm.runtime.empty(tuple(shape), dtype, tvm.device(*self.device(like)))

    def stream(self, like: Any) -> int:
        return int(tvm_ffi.get_raw_stream(tvm.device(*self.device(like))) or 0)

    def copy(self, array: Any) -> Any:
        source = self._tensor(self.readable(array))
        return source.copyto(source.device)

    def result(self, array: Any, like: Any) -> Any:
        """Hands back what `empty` gave."""
        library = sys.modules.get(type(like).__module__.partition(".")[0])
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        convert = getattr(library, "from_dlpack", None)
        return array if convert is None or isinstance(like, tvm_ffi.Tensor) else convert(array)

    def _tensor(self, array: Any) -> Any:
        if isinstance(array, tvm_ffi.Tensor):
            return array
        try:
            return tvm_ffi.from_dlpack(array)
        except BufferError:
            return _exported(array)


class _NumPy(Kind):
    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        return array.shape, array.dtype, CPU

    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def device(self, array: Any) -> Device:
        return CPU

    def readable(self, array: Any) -> Any:
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            array = np.array(array, order="C")
        if array.dtype == _BFLOAT16:  # which NumPy cannot export
            return _exported(array.view(np.uint16))._create_view(array.shape, "bfloat16")
        return array if flags.writeable else _exported(array)

    def empty(self, shape: Sequence[int], dtype: str, like: Any) -> Any:
        element = np.dtype(dtype)
        memory = np.empty(math.prod(shape) * element.itemsize + _ALIGNMENT, np.uint8)
        start = -tvm_ffi.from_dlpack(memory).data_ptr() % _ALIGNMENT
        return np.ndarray(shape, element, memory, start)

    def copy(self, array: Any) -> Any:
        return np.array(array, order="C")

    def result(self, array: Any, like: Any) -> Any:
        return array


class _Torch(Kind):
    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        return array.shape, array.dtype, array.device

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def device(self, array: Any) -> Device:
        return array.device.type, array.device.index or 0

    def readable(self, array: Any) -> Any:
        if array.requires_grad:
            array = array.detach()
        # A lazily negated tensor would be exported without its sign.
        array = (array.resolve_neg() if array.is_neg() else array).contiguous()
        return array.clone() if array.is_cuda and array.data_ptr() % VECTOR_BYTES else array

    @contextlib.contextmanager
    def launching(self, like: Any) -> Iterator[None]:
        """TVM takes the current stream from torch's tensors. But it reuses a thread's scratch
        memory as soon as a launch is queued, so a new stream must wait for the one before."""
        cuda = sys.modules["torch"].cuda
        with cuda.device(like.device):
            stream = cuda.current_stream()
            before = vars(_last_streams).get(str(like.device), stream)
            if before != stream and not cuda.is_current_stream_capturing():
                stream.wait_stream(before)
            vars(_last_streams)[str(like.device)] = stream
            yield

    def empty(self, shape: Sequence[int], dtype: str, like: Any) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def stream(self, like: Any) -> int:
        return int(sys.modules["torch"].cuda.current_stream(like.device).cuda_stream)

    def copy(self, array: Any) -> Any:
        return self.readable(array).clone()

    def result(self, array: Any, like: Any) -> Any:
        return array


def _exported(array: Any) -> Any:
    """TVM asks for the first version of DLPack, which has no read-only tensors."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


_NUMPY = _NumPy()
_kinds: dict[type, Kind] = {}


def register(array_type: type, kind: Kind) -> None:
    _kinds[array_type] = kind


def kind_of(name: str, array: Any) -> Kind:
    kind = _kinds.get(type(array))
    if kind is None:
        torch = sys.modules.get("torch")
        if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
            kind = _NUMPY
        elif torch is not None and isinstance(array, torch.Tensor):
            kind = _Torch()
        elif hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            kind = Kind()
        else:
            raise TypeError(
                f"{name}: expected a NumPy array or a DLPack tensor, got {type(array).__name__}"
            )
        _kinds[type(array)] = kind
    return kind
