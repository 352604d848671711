"""Turns the command line's choice of operators, suites and shapes into tasks."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from tvmops import _checks as check
from tvmops._cli import matching
from tvmops._suites import SUITES
from tvmops._table import OPERATORS
from tvmops.tune._tuner import Task


def choose(
    ops: Sequence[str], suites: Sequence[str], shapes: Sequence[str], row: str | None
) -> list[Task]:
    """Each choice narrows the work; `shapes` take the place of the suites' rows."""
    if shapes and not (ops or suites):
        raise ValueError("--shape: expected --op or --suite as well, to say which operator")
    tasks = []
    for suite in (SUITES[name] for name in dict.fromkeys(suites or SUITES)):
        for op in (name for name in suite.operators if not ops or name in ops):
            tasks += [_from_shape(op, shape) for shape in shapes] or [
                Task(r.label, OPERATORS[op].workload(**r.sizes), r.hints)
                for r in matching(suite.rows, row)
            ]
    if not tasks:
        raise ValueError("expected --op, --suite and --row to have a workload in common, got none")
    return tasks


def _from_shape(op: str, text: str) -> Task:
    """Reads a shape such as "channels=64,size=56x56,stride=2"."""
    operator = OPERATORS[op]
    fields = inspect.signature(operator.workload).parameters
    sizes = {}
    for item in text.split(","):
        name, _, value = (part.strip() for part in item.partition("="))
        if name not in fields or not value:
            raise ValueError(
                f"--shape: expected NAME=VALUE with a name among {', '.join(fields)}, got {item!r}"
            )
        sizes[name] = _value(f"--shape {name}", value, fields[name])
    missing = [name for name, f in fields.items() if f.default is f.empty and name not in sizes]
    if missing:
        raise ValueError(f"--shape: expected a value for {' and '.join(missing)}, got {text!r}")
    try:
        workload = operator.workload(**sizes)
        operator.problem(workload)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--shape {text!r}: {error}") from None
    return Task(text, workload)


def _value(name: str, text: str, field: inspect.Parameter) -> Any:
    if isinstance(field.default, bool):
        return check.one_of(name, text.lower(), ("true", "false", "1", "0")) in ("true", "1")
    parts = text.split("x")
    if all(part.isdecimal() for part in parts):
        values = [check.integer(name, int(part), int(field.name != "padding")) for part in parts]
        return values[0] if len(values) == 1 else tuple(values)
    if isinstance(field.default, str):
        return text
    raise ValueError(f"{name}: expected a number such as 64 or 56x56, got {text!r}")
