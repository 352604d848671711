"""One more schedule primitive: skipping the turns of a loop that can have no effect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import tirx


def narrow_loops(function: tirx.PrimFunc, conditions: Mapping[Any, Any]) -> tirx.PrimFunc:
    """`conditions` says, by its variable, which turns of a loop are to run."""

    def narrow(loop: Any) -> Any:
        if loop.loop_var not in conditions:
            return loop
        body = tirx.IfThenElse(conditions[loop.loop_var], loop.body, None)
        return tirx.For(
            loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations
        )

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, narrow)))
