"""What every schedule has in common: choosing knobs, and turning tensors into an IRModule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, te, tirx
from tvm.target import Target

from tvmops.compute._problem import DEFINITIONS, Definition, Problem, is_idle, is_sized
from tvmops.schedule._knobs import Config, Space
from tvmops.schedule._lookup import tuned_config
from tvmops.schedule._signature import standalone
from tvmops.schedule._stages import Stages


@dataclass(frozen=True)
class Backend:
    """A kind of target."""

    kind: str
    default_target: Callable[[], Target]
    chip: Callable[[Target], Any]
    """The facts from which templates derive their sizes."""
    schedule_plain: Callable[[s_tir.Schedule, str], None]
    alignment: int | None = None
    """The bytes that its tensors must be aligned to, if more than their elements need."""
    finish: Callable[[tirx.PrimFunc], tirx.PrimFunc] = lambda function: function
    """Turns its schedules' annotations into what TVM's code generator reads."""


@dataclass(frozen=True)
class Template:
    """One operator's schedule for one kind of target, with its knobs still open."""

    backend: Backend
    space: Callable[[Any, Any], Space]
    default: Callable[[Any, Any], Config]
    apply: Callable[[Stages, Any, Any, Config], s_tir.Schedule]


@dataclass(frozen=True)
class Schedule:
    """`schedule(outs, args=None, *, config=None)` returns an IRModule for `tvm.build`.

    Its parameters are `args`, else the compute's tensors in signature order and then `outs`. The
    target is the enclosing `with target:`, else the one given to `dispatch`, else this machine.
    Knobs come from `config`, else the best tuning record, else a default rule.
    """

    _definition: Definition
    _template: Template
    _target: Target | None = None

    def __call__(
        self,
        outs: Sequence[te.Tensor],
        args: Sequence[te.Tensor] | None = None,
        *,
        config: Mapping[str, int] | None = None,
    ) -> tvm.IRModule:
        backend = self._template.backend
        target = Target.current(allow_none=True) or self._target or backend.default_target()
        if target.kind.name != backend.kind:
            raise ValueError(
                f"target: expected the kind {backend.kind!r} for this schedule, "
                f"got {target.kind.name!r}"
            )
        if config is not None and not isinstance(config, Mapping):
            raise TypeError(f"config: expected a dict of knob values, got {config!r}")
        return Scheduler(self._definition, self._template, target).module(outs, args, config)

    def __repr__(self) -> str:
        return f"<{self._template.backend.kind} schedule of {self._definition.name}>"


def schedule_of(compute: Callable[..., Any], template: Template) -> Schedule:
    return Schedule(DEFINITIONS[compute], template)


@dataclass(frozen=True)
class Scheduler:
    """An operator's template on one chip."""

    definition: Definition
    template: Template
    target: Target

    @functools.cached_property
    def chip(self) -> Any:
        return self.template.backend.chip(self.target)

    def space(self, problem: Problem) -> Space:
        return self.template.space(problem, self.chip)

    def default(self, problem: Problem) -> Config:
        return self.template.default(problem, self.chip)

    def tuned(self, problem: Problem) -> Config | None:
        if not is_sized(problem):
            return None
        return tuned_config(self.definition.describe, problem, self.target, self.space(problem))

    def module(
        self,
        outs: Sequence[te.Tensor],
        args: Sequence[te.Tensor] | None = None,
        config: Mapping[str, int] | None = None,
        *,
        prepacked: bool = False,
    ) -> tvm.IRModule:
        """With `prepacked`, "main" takes its weight from a second function, "pack"."""
        stages = Stages(self.definition.name, outs, args, prepacked=prepacked)
        backend = self.template.backend
        problem = self.definition.describe(**stages.operands(), **stages.options)
        stages.require_shapes(problem.operand_shapes)
        if is_idle(problem):
            return tvm.IRModule({"main": stages.function(None, None, False)})

        if config is None:
            config = self.tuned(problem) or {}
        knobs = self.space(problem).checked({**self.default(problem), **config})
        sch = self.template.apply(stages, problem, self.chip, knobs)
        plain = backend.schedule_plain
        for stage in stages.plain:
            plain(sch, stage)
        functions = {
            "main": backend.finish(stages.function(sch, backend.alignment, problem.runs_when_empty))
        }
        if stages.packing:
            index, weight, packed = stages.packing
            pack = standalone("pack", weight, packed, plain)
            functions["pack"] = pack.with_attr("tvmops_weight", index)
        return tvm.IRModule(functions)
