"""Reversible changes to another library."""

from __future__ import annotations

import importlib.abc
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType


def replace_attribute(owner: object, name: str, value: object, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:  # inherited
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def replace_globals(pairs: Sequence[tuple[object, object]], undo: ExitStack) -> None:
    """Swaps each old object for its new one in every module, as `from m import f` makes copies."""
    _rebind(pairs)
    undo.callback(_rebind, [(new, old) for old, new in pairs])


def _rebind(pairs: Sequence[tuple[object, object]]) -> None:
    by_id = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # `vars` would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            names.update({k: by_id[id(v)] for k, v in list(names.items()) if id(v) in by_id})


def supply_if_absent(names: Sequence[str], undo: ExitStack) -> None:
    """Importing one of these gives an empty module, where it would have failed."""

    class LastResort(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
            return ModuleSpec(name, self) if name in names else None

        def exec_module(self, module: ModuleType) -> None:
            undo.callback(sys.modules.pop, module.__name__, None)

    sys.meta_path.append(finder := LastResort())
    undo.callback(sys.meta_path.remove, finder)


def has_parameters(name: str, found: Sequence[str], expected: Sequence[str]) -> bool:
    """Warns if not: a function that has changed may no longer mean what ours does."""
    if list(found) != list(expected):
        warnings.warn(
            f"tvmops leaves {name} alone: expected the parameters ({', '.join(expected)}), "
            f"got ({', '.join(found)})",
            stacklevel=2,
        )
        return False
    return True
