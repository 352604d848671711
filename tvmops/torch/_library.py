"""Registers operators under `torch.ops.tvmops`. Exported programs hold their names and schemas."""

from __future__ import annotations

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
) -> Callable[..., Any]:
    """Returns how to call the operator. The tensors must come first among its arguments.

    With no `backward`, asking for one is an error; left alone, torch would give zeros.
    """
    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.tvmops, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    if "!" in schema:
        return operator

    def refuse(*_: Any) -> None:
        raise NotImplementedError(
            f"tvmops has no gradient of {name}: it has first derivatives only"
        )

    def forward(ctx: Any, *arguments: Any) -> Any:
        save(ctx, arguments, output := run(*arguments))
        return output

    torch.library.register_autograd(operator, backward or refuse, setup_context=save, lib=_LIBRARY)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward or refuse)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    count, listed = _leading_tensors(operator), schema.endswith("[]")

    def call(*arguments: Any) -> Any:
        """Where nothing is watching, it skips the dispatcher, which would double its time."""
        if torch.compiler.is_compiling() or _watched():
            return operator(*arguments)
        learning = False
        for tensor in arguments[:count]:
            if tensor is not None:
                if (
                    type(tensor) not in _PLAIN
                    or not tensor.is_cpu
                    or tensor.layout != torch.strided
                ):
                    return operator(*arguments)
                learning = learning or tensor.requires_grad
        if not (learning and torch.is_grad_enabled()):
            return run(*arguments)
        return operator(*arguments) if listed else function.apply(*arguments)

    return call


def _leading_tensors(operator: Any) -> int:
    return sum("Tensor" in str(argument.type) for argument in operator._schema.arguments)


def _watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see every operator."""
    if forward_ad._current_level >= 0:
        # torch would drop the tangents without a word.
        raise NotImplementedError("tvmops has no forward-mode derivatives")
    return bool(
        torch._C._len_torch_dispatch_stack()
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
    """Torch checks the type against the schema, and `tvmops.ops` the length and the range."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * rank if len(values) == 1 else values


def autocast_type(like: Tensor) -> torch.dtype | None:
    device = "cuda" if like.is_cuda else "cpu"
    enabled = torch.is_autocast_enabled(device) and like.dtype != torch.float64
    return torch.get_autocast_dtype(device) if enabled else None


def cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors]


def exporting_to_onnx() -> bool:
    tracing = torch.compiler.is_compiling() or torch._C._is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()
