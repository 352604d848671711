"""The libraries that `patch` serves. No file here imports its library before the user has."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from tvmops.torch.hosts import _attention, _dcn, _mmcv, _torchvision
from tvmops.torch.hosts._replace import supply

__all__: list[str] = []

HOOKS: dict[str, Callable[[ModuleType, ExitStack], None]] = {
    "torchvision": _torchvision.override_kernels,
    "mmcv": _mmcv.supply_extension,
    "mmcv.ops": _mmcv.replace_functions,
    **_attention.HOOKS,
    **_dcn.HOOKS,
}
"""What to do once each module is imported. A hook pushes its own undoing onto the stack."""


def supply_extensions(undo: ExitStack) -> None:
    """Lets libraries be imported whose compiled parts were never built."""
    supply(_attention.EXTENSION, dict, undo)
    _dcn.supply_modules(undo)


def is_gather(layer: object) -> bool:
    """Whether it is a host's deformable attention, DCNv3 or DCNv4."""
    return any(host.is_layer(kind) for kind in type(layer).__mro__ for host in (_attention, _dcn))
