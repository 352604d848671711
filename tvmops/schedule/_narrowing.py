"""One more schedule primitive: skipping the turns of a loop that can have no effect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import tirx


def narrow_loops(
    function: tirx.PrimFunc, conditions: Mapping[Any, Any], stops: Mapping[Any, Any]
) -> tirx.PrimFunc:
    """By a loop's variable: which of its turns are to run, and where it may stop early."""

    def narrow(loop: Any) -> Any:
        var, extent, body = loop.loop_var, loop.extent, loop.body
        if var not in conditions and var not in stops:
            return loop
        if var in conditions:
            body = tirx.IfThenElse(conditions[var], body, None)
        if var in stops:
            extent = tirx.min(extent, stops[var])
        return tirx.For(var, loop.min, extent, loop.kind, body, None, loop.annotations)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, narrow)))
