"""What the references and workloads of all gradients share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvmops._core.workload import Workload
from tvmops.testing._arrays import Array, rounded


def chosen(
    wrt: str | Sequence[str] | None, operands: Mapping[str, Any], exact: Mapping[str, Array]
) -> tuple[Array, ...]:
    """The gradients that `wrt` names, each in its operand's type."""
    given = [key for key in operands if key in exact and operands[key] is not None]
    names = given if wrt is None else [wrt] if isinstance(wrt, str) else wrt
    return tuple(np.ascontiguousarray(rounded(exact[key], operands[key].dtype)) for key in names)


def reference_of(
    forward: Callable[..., Array], gradients: Callable[..., Mapping[str, Array]]
) -> Callable[..., tuple[Array, ...]]:
    """Gives `gradients` the arguments of `forward` by name, with its defaults."""

    def reference(
        grad: Array, *args: Any, wrt: Any = None, deterministic: Any = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        with np.errstate(invalid="ignore", over="ignore"):
            return chosen(
                wrt, bound.arguments, gradients(grad.astype(np.float64), **bound.arguments)
            )

    name = forward.__name__.replace("_python", "_grad_python")
    reference.__name__ = reference.__qualname__ = name
    reference.__module__ = "tvmops.testing"  # where pickle finds it
    reference.__doc__ = f"The gradients of `{forward.__name__}`, as the compute's are given."
    return reference


def grad_inputs(
    inputs: Callable[..., list[Array]], call: Workload, rng: np.random.Generator, **hints: Any
) -> list[Array]:
    """A random gradient, then the operator's own `inputs`."""
    grad, arrays = call.args[0], inputs(replace(call, args=call.args[1:]), rng, **hints)
    return [rounded(rng.uniform(-1, 1, grad.shape), grad.dtype), *arrays]


def channels_first(
    gradients: Callable[..., Mapping[str, Array]], *images: str
) -> Callable[..., Mapping[str, Array]]:
    """The same gradients with channels first in `grad` and the operands `images`."""

    def moved(arrays: Mapping[str, Any], source: int, destination: int) -> dict[str, Any]:
        given = (key for key in ("grad", *images) if arrays.get(key) is not None)
        return {**arrays, **{key: np.moveaxis(arrays[key], source, destination) for key in given}}

    return lambda grad, **rest: moved(gradients(**moved({"grad": grad, **rest}, 1, -1)), -1, 1)
