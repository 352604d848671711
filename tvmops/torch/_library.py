"""Registers operators under `torch.ops.tvmops`. Exported programs hold their names and schemas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# `torch.library.custom_op` would do the same, for twice the time a call.
_LIBRARY = torch.library.Library("tvmops", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    autocast: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Returns how to call the operator. The tensors must come first among its arguments.

    With no `backward`, asking for one is an error; left alone, torch would give zeros. Under
    autocast, `autocast(operator, its type, *arguments)` is called instead, with autocast off.
    """
    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.tvmops, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    for device in ("cpu", "cuda") if autocast else ():
        mixed = functools.partial(_with_autocast, device, autocast, operator)
        _LIBRARY.impl(name, mixed, f"Autocast{device.upper()}")

    def refuse(*_: Any) -> None:
        raise NotImplementedError(
            f"tvmops has no gradient of {name}: it has first derivatives only"
        )

    def forward(ctx: Any, *arguments: Any) -> Any:
        save(ctx, arguments, output := run(*arguments))
        return output

    recorded = operator
    if "!" not in schema:
        torch.library.register_autograd(
            operator, backward or refuse, setup_context=save, lib=_LIBRARY
        )
    if schema.endswith(("Tensor", "Tensor)")):
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward or refuse)}
        recorded = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]
    count = _leading_tensors(operator)

    def call(*arguments: Any) -> Any:
        """Where nothing is watching, it skips the dispatcher, which would double its time."""
        if torch.compiler.is_compiling() or _watched():
            return operator(*arguments)
        learning = False
        for tensor in arguments[:count]:
            if tensor is not None:
                if type(tensor) not in _PLAIN or not _has_plain_memory(tensor):
                    return operator(*arguments)
                learning = learning or tensor.requires_grad
        return recorded(*arguments) if learning and torch.is_grad_enabled() else run(*arguments)

    return call


def _with_autocast(device: str, autocast: Any, operator: Any, *arguments: Any) -> Any:
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        if arguments[0].dtype == torch.float64:
            return operator(*arguments)
        return autocast(operator, dtype, *arguments)


def _has_plain_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor._is_zerotensor()


def _leading_tensors(operator: Any) -> int:
    return sum("Tensor" in str(argument.type) for argument in operator._schema.arguments)


def _watched() -> bool:
    """Whether autocast, a mode, a transform, a tracer or the profiler needs to see it."""
    if forward_ad._current_level >= 0:
        # torch would drop the tangents without a word.
        raise NotImplementedError("tvmops has no forward-mode derivatives")
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def scattered(found: Sequence[Tensor], wanted: Sequence[bool], inputs: int) -> tuple[Any, ...]:
    """The gradients that were wanted, each in its input's place."""
    remaining = iter(found)
    return *(next(remaining) if w else None for w in wanted), *[None] * (inputs - len(wanted))


def tensor(name: str, value: Any, *ranks: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if ranks and value.dim() not in ranks:
        expected = " or ".join([str(rank) for rank in ranks])
        raise ValueError(f"{name}: expected rank {expected}, got shape {tuple(value.shape)}")
    return value


def per_axis(value: Any, rank: int) -> list[int]:
    """Its type, length and range are checked with the rest of the call."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * rank if len(values) == 1 else values


def cast(dtype: torch.dtype, *values: Any) -> list[Any]:
    """The floating-point tensors among them."""
    return [v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() else v for v in values]


def exporting_to_onnx() -> bool:
    tracing = torch.compiler.is_compiling() or torch._C._is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()
