"""Leaky ReLU on arrays."""

from __future__ import annotations

from typing import Any

from tvmops import _checks as check
from tvmops._workload import Workload
from tvmops.compute.leaky_relu import describe
from tvmops.ops._arrays import kind_of
from tvmops.ops._call import Specs, run


def leaky_relu(x: Any, alpha: float = 0.01, *, out: Any = None) -> Any:
    """`x if x > 0 else alpha * x`. It fills and returns any `out`, which may be `x`."""
    kind = kind_of("x", x)
    order = kind.memory_order(x)
    if order is None or not (out is None or (type(out) is type(x) and out.shape == x.shape)):
        return _run(x, alpha, out)
    # Any layout is the same to an element-wise operator, so go in memory's order and copy nothing.
    result = _run(
        kind.permuted(x, order), alpha, None if out is None else kind.permuted(out, order)
    )
    return (
        kind.permuted(result, [order.index(a) for a in range(len(order))]) if out is None else out
    )


def _run(x: Any, alpha: float, out: Any) -> Any:
    if out is None:
        return run(_translate, {"x": x}, alpha)
    return run(_translate, {"x": x, "out": out}, alpha, into=["out"])


def _translate(specs: Specs, alpha: float) -> Workload:
    x, out = specs["x"], specs.get("out", specs["x"])
    problem = describe(x, alpha)
    check.same_type(x=x, out=out)
    if out.shape != x.shape:
        raise ValueError(f"out: expected shape {x.shape}, that of x, got {out.shape}")
    return Workload(problem.name, (x, problem.alpha))
