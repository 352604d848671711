"""Schedules: one package a kind of target, one module an operator."""

from tvmops.schedule import cuda, llvm

__all__ = ["cuda", "llvm"]
