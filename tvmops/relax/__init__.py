"""Whole models in TVM's Relax: importers that know our operators, a pass, and a compiler."""

from tvmops.relax._compile import CompiledModel, compile
from tvmops.relax._importers import from_exported_program, from_onnx
from tvmops.relax._pass import ScheduleOperators

__all__ = ["CompiledModel", "ScheduleOperators", "compile", "from_exported_program", "from_onnx"]
