"""Turns the command line's choice of operators, suites and shapes into tasks."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmops import _checks as check
from tvmops._cli import matching
from tvmops._suites import SUITES
from tvmops._table import OPERATORS
from tvmops._workload import Workload
from tvmops.testing._arrays import Sample


@dataclass(frozen=True)
class Task:
    suite: str
    op: str
    label: str
    sizes: Mapping[str, Any]
    hints: Mapping[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def workload(self) -> Workload:
        return OPERATORS[self.op].workload(**self.sizes)

    def sample(self) -> Sample:
        operator = OPERATORS[self.op]
        inputs = operator.inputs(self.workload, np.random.default_rng(0), **self.hints)
        return Sample(inputs, operator.expected(self.workload, inputs))


def choose(
    ops: Sequence[str], suites: Sequence[str], shapes: Sequence[str], row: str | None
) -> list[Task]:
    """Each choice narrows the work; `shapes` take the place of the suites' rows."""
    if shapes and not (ops or suites):
        raise ValueError("--shape: expected --op or --suite as well, to say which operator")
    tasks = []
    for suite in (SUITES[name] for name in dict.fromkeys(suites or SUITES)):
        for op in (name for name in suite.operators if not ops or name in ops):
            tasks += [Task(suite.name, op, shape, _sizes(op, shape)) for shape in shapes] or [
                Task(suite.name, op, r.label, r.sizes, r.hints) for r in matching(suite.rows, row)
            ]
    if not tasks:
        raise ValueError("expected --op, --suite and --row to have a workload in common, got none")
    return tasks


def _sizes(op: str, text: str) -> dict[str, Any]:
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
        operator.problem(operator.workload(**sizes))
    except (TypeError, ValueError) as error:
        raise ValueError(f"--shape {text!r}: {error}") from None
    return sizes


def _value(name: str, text: str, parameter: inspect.Parameter) -> Any:
    if isinstance(parameter.default, bool):
        return check.one_of(name, text.lower(), ("true", "false", "1", "0")) in ("true", "1")
    parts = text.split("x")
    if "float" in str(parameter.annotation):
        with contextlib.suppress(ValueError):
            return float(text)
    if all(part.isdecimal() for part in parts):
        values = [
            check.integer(name, int(part), int(parameter.name != "padding")) for part in parts
        ]
        return values[0] if len(values) == 1 else tuple(values)
    if isinstance(parameter.default, str):
        return text
    raise ValueError(f"{name}: expected a number such as 64 or 56x56, got {text!r}")
