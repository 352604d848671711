"""Makes a torch operator, with its gradient, of an operator on images.

A result is channels last in memory if the first argument is. So is each image's gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tvmops.compute._problem import LAYOUTS
from tvmops.ops._call import Translate
from tvmops.ops._gradient import of_gradient
from tvmops.torch._launch import Call, Launcher
from tvmops.torch._library import define, scattered

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_TO_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


@dataclass(frozen=True)
class ImageOperator:
    name: str
    arguments: str
    """As in a schema; the tensors come first."""
    tensors: tuple[str, ...]
    """As `tvmops.ops` names them."""
    images: tuple[int, ...]
    """Which of them have a layout."""
    translate: Translate
    options: Callable[..., tuple[Any, ...]]
    """From a layout and the other arguments, to those of `translate`."""
    out_shape: Callable[..., Sequence[Any]]
    autocast: Callable[..., Any]
    second_order: Callable[..., Any] | None = None
    """From the gradients of the gradient operator's results, its arguments and which of
    those need one, to theirs."""
    check_gradients: Callable[[Tensor, Sequence[bool]], None] = lambda grad, wanted: None

    def define(self) -> tuple[Any, Any]:
        """The operator, and that of its gradients."""
        count = len(self.tensors)
        launch, launch_gradients = Launcher(count, self._call), Launcher(count + 1, self._gradients)

        def save(ctx: Any, inputs: Sequence[Any], output: Any, count: int = count) -> None:
            ctx.save_for_backward(*inputs[:count])
            ctx.options = inputs[count:]

        def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
            wanted = list(ctx.needs_input_grad[:count])
            found = gradients(grad, *ctx.saved_tensors, *ctx.options, wanted)
            return scattered(found, wanted, len(ctx.needs_input_grad))

        def second_backward(ctx: Any, grads: Sequence[Tensor]) -> Any:
            assert self.second_order is not None
            *options, wanted = ctx.options
            found = self.second_order(
                scattered(grads, wanted, count),
                (*ctx.saved_tensors, *options),
                ctx.needs_input_grad,
            )
            return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

        def run_gradients(*arguments: Any) -> list[Tensor]:
            self.check_gradients(arguments[0], arguments[-1])
            return launch_gradients(*arguments)

        gradients = define(
            f"{self.name}_grad(Tensor grad, {self.arguments}, bool[] wanted) -> Tensor[]",
            run_gradients,
            self._fake_gradients,
            self.second_order and second_backward,
            lambda ctx, inputs, output: save(ctx, inputs, output, count + 1),
        )
        operator = define(
            f"{self.name}({self.arguments}) -> Tensor",
            lambda *given: launch(*given)[0],
            self._fake,
            backward,
            save,
            self.autocast,
        )
        return operator, gradients

    def _call(self, reorder: bool, *arguments: Any) -> Call:
        rank, last = arguments[0].dim(), reorder and _is_channels_last(arguments[0])
        layout = LAYOUTS.get(rank, LAYOUTS[4])[last]
        options = self.options(layout, *arguments[len(self.tensors) :])
        order = _TO_LAST[rank] if last else None
        return Call(self.translate, self.tensors, options, order, self.images, [0])

    def _fake(self, *arguments: Any) -> Tensor:
        return _empty(self.out_shape(*arguments), arguments[0], _is_channels_last(arguments[0]))

    def _gradients(self, reorder: bool, _: Tensor, *arguments: Any) -> Call:
        own = self._call(reorder, *arguments[:-1])
        asked = [i for i, w in enumerate(arguments[-1]) if w]
        return Call(
            of_gradient(self.translate),
            ("grad", *self.tensors),
            ([self.tensors[i] for i in asked], *own.options),
            own.order,
            (0, *(i + 1 for i in self.images)),
            [place for place, i in enumerate(asked) if i in self.images],
        )

    def _fake_gradients(self, grad: Tensor, *arguments: Any) -> list[Tensor]:
        self.check_gradients(grad, arguments[-1])
        last, asked = _is_channels_last(arguments[0]), (i for i, w in enumerate(arguments[-1]) if w)
        return [_empty(arguments[i].shape, arguments[i], last and i in self.images) for i in asked]


def _is_channels_last(image: Tensor) -> bool:
    return image.dim() in _FORMATS and not image.is_contiguous() and bool(image.stride(1) == 1)


def _empty(shape: Sequence[Any], like: Tensor, channels_last: bool) -> Tensor:
    order = _FORMATS[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)
