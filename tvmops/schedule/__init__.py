"""Schedules: one package a kind of target, one module an operator."""

from tvmops.schedule import llvm

__all__ = ["llvm"]
