"""Puts a model's layers on our kernels, says which are, and undoes it."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from tvmops._backends import BACKENDS
from tvmops._core.checks import FLOAT_TYPES
from tvmops.torch import _convolutions as convolutions
from tvmops.torch._carafe import CARAFE, CARAFEPack
from tvmops.torch._dcn import DcnLayer
from tvmops.torch._deformable import DeformableLayer, DeformConv2d
from tvmops.torch._mmcv_attention import MultiScaleDeformableAttention
from tvmops.torch._patch import is_patched
from tvmops.torch.hosts import is_gather

_log = logging.getLogger("tvmops")
# On a `DeformConv2d` of ours that was torchvision's.
_SWAPPED = "_was_torchvisions"
_OUR_LAYERS = (DeformableLayer, CARAFE, CARAFEPack, DcnLayer, MultiScaleDeformableAttention)
_PATCHED_LAYERS = {
    "torchvision.ops": ("DeformConv2d",),
    "mmcv.ops": ("DeformConv2d", "ModulatedDeformConv2d", "CARAFE", "CARAFENaive", "CARAFEPack"),
}


class Layer(NamedTuple):
    name: str
    type: str
    taken: bool
    reason: str
    """Why it was left, or by what it was taken."""

    def __str__(self) -> str:
        outcome = "taken" if self.taken else "left"
        return f"{self.name or '(the model)'} ({self.type}): {outcome}, {self.reason}"


class Report(list[Layer]):
    """Prints as a line for each layer."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no depthwise, deformable or CARAFE layer"


def accelerate(model: nn.Module) -> nn.Module:
    """Makes depthwise `Conv1d`, `Conv2d` and `Conv3d` layers and torchvision's `DeformConv2d` run
    on our kernels, in place, and returns the model. It warns if no layer then does.

    Parameters, hooks and state-dict keys stay. It tells the logger "tvmops" what it did, as INFO.
    """
    count = 0
    for name, layer in _candidates(model):
        if _taken_by(layer):
            continue
        if reason := _obstacle(layer):
            _log.info("left %r alone: %s", name, reason)
            continue
        if isinstance(layer, convolutions.STOCK):
            convolutions.take(layer)
        else:
            layer.__class__ = DeformConv2d
            vars(layer)[_SWAPPED] = True
        count += 1
        _log.info("%r now runs on tvmops", name)
    _log.info("accelerated %d layers", count)
    if not any(layer.taken for layer in report(model)):
        warnings.warn(
            "tvmops.torch.accelerate took no layer: tvmops.torch.report(model) says why. For a "
            "model that calls torchvision's or mmcv's functions, use tvmops.torch.patch()",
            stacklevel=2,
        )
    return model


def report(model: nn.Module) -> Report:
    """Each layer that we have a kernel for: its `name` and `type`, whether it is `taken`, and the
    `reason`. It cannot see calls of a function, which `patch` serves."""

    def entry(name: str, layer: nn.Module) -> Layer:
        means = _taken_by(layer)
        # A convolution goes back to torch by itself, when the model moves to another device.
        if not means or isinstance(layer, convolutions.STOCK):
            reason = _obstacle(layer) or (None if means else "accelerate() would take it")
            if reason:
                return Layer(name, type(layer).__name__, False, reason)
        return Layer(name, type(layer).__name__, True, str(means))

    return Report(entry(*each) for each in _candidates(model))


def restore(model: nn.Module) -> nn.Module:
    """Undoes `accelerate`, in place, and returns the model."""
    for layer in _checked(model).modules():
        if convolutions.is_taken(layer):
            convolutions.give_back(layer)
        elif vars(layer).pop(_SWAPPED, False):
            from torchvision import ops

            layer.__class__ = ops.DeformConv2d
    return model


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return model


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    others = (*_OUR_LAYERS, *_host_layers())
    for name, layer in _checked(model).named_modules():
        depthwise = isinstance(layer, convolutions.STOCK) and 1 < layer.groups == layer.in_channels
        if depthwise or isinstance(layer, others) or is_gather(layer):
            yield name, layer


def _host_layers() -> tuple[type, ...]:
    hosts = ((sys.modules.get(host), names) for host, names in _PATCHED_LAYERS.items())
    return tuple(getattr(host, n) for host, names in hosts for n in names if hasattr(host, n))


def _taken_by(layer: nn.Module) -> str | None:
    if convolutions.is_taken(layer) or _SWAPPED in vars(layer):
        return "by accelerate()"
    if isinstance(layer, _OUR_LAYERS):
        return "as a layer of tvmops"
    patched = is_patched() and (isinstance(layer, _host_layers()) or is_gather(layer))
    return "by patch()" if patched else None


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, convolutions.STOCK):
        return convolutions.obstacle(layer)
    if type(layer) is not getattr(sys.modules.get("torchvision.ops"), "DeformConv2d", None):
        return "only patch() reaches the function that it calls"
    weight = layer.weight
    if str(weight.dtype).removeprefix("torch.") not in FLOAT_TYPES:
        return f"its weight is {weight.dtype}"
    if weight.device.type not in (backend.device for backend in BACKENDS.values()):
        return f"its weight is on {weight.device}"
    return None
