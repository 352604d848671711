"""Searches for the fastest schedule of each workload on one chip, and logs every trial."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tvm.target import Target

from tvmops import _cli as cli
from tvmops import _records as records
from tvmops._suites import SUITES
from tvmops._table import OPERATORS
from tvmops._target import host_target
from tvmops.tune._measure import Measurer
from tvmops.tune._tasks import choose
from tvmops.tune._tuner import Task, Tuner, Verdict

_TRIALS = 48


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tvmops.tune", description=__doc__)
    add = parser.add_argument
    add("--target", default="llvm", choices=("llvm",), help="llvm is this CPU (the default)")
    add = parser.add_argument_group("what to tune (default: every suite)").add_argument
    add("--op", action="append", default=[], choices=OPERATORS, metavar="NAME", help="%(choices)s")
    add("--suite", action="append", default=[], choices=SUITES)
    add("--row", metavar="TEXT", help="only the suites' rows whose label holds TEXT")
    add("--shape", action="append", default=[], help="such as channels=64,size=56x56,stride=2")
    add = parser.add_argument_group("how long").add_argument
    add(
        "--trials", type=cli.positive_int, metavar="N",
        help=f"settings a workload, those in the log included (default: {_TRIALS})",
    )  # fmt: skip
    add("--time", type=cli.seconds, help="a budget for the whole run, such as 90s, 10m or 2h")
    add("--timeout", type=cli.seconds, default=60, help="for one build or run (default: 60s)")
    add("--seed", type=int, default=0)
    add = parser.add_argument_group("results").add_argument
    add("--log", type=cli.output_file, metavar="FILE", help="every trial is appended to it")
    add("--best", type=cli.output_file, metavar="FILE", help="also append each winner to FILE")
    return parser


def _tune(
    options: argparse.Namespace, tasks: list[Task], target: Target, log: Path
) -> list[Verdict]:
    logged = records.read_log(log) if log.exists() else []
    trials = options.trials or (None if options.time else _TRIALS)
    end = options.time and time.monotonic() + options.time
    verdicts = []
    with contextlib.closing(Measurer(target, options.timeout)) as measurer:
        for done, task in enumerate(tasks):
            now = time.monotonic()
            if end and now > end:
                print(f"Out of time: {len(tasks) - done} workloads were left", file=sys.stderr)
                break
            deadline = end and now + (end - now) / (len(tasks) - done)
            verdicts.append(Tuner(task, measurer, log, logged).run(trials, deadline, options.seed))
    return verdicts


def _report(verdicts: Sequence[Verdict]) -> None:
    names = [f"{v.task.workload.op} {v.task.label}" for v in verdicts]
    width = max(map(len, names), default=0)
    print(f"{'workload':{width}}  trials  failed  default ms  best ms   gain  best knobs")
    for name, v in zip(names, verdicts, strict=True):
        default, best = (f"{r.cost * 1e3:.4g}" if r else "-" for r in (v.default, v.best))
        gain = f"{v.default.cost / v.best.cost:.2f}x" if v.default and v.best else "-"
        knobs = " ".join(f"{k}={value}" for k, value in v.best.config.items()) if v.best else ""
        counts = f"{v.trials:6}  {v.failures:6}"
        print(f"{name:{width}}  {counts}  {default:>10}  {best:>7}  {gain:>5}  {knobs}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        tasks = choose(options.op, options.suite, options.shape, options.row)
    except ValueError as error:
        parser.error(str(error))
    target = host_target()
    log = options.log or records.default_folder() / f"{target.kind.name}.log"
    print(f"Tuning {len(tasks)} workloads for {target}\nLog: {log}", file=sys.stderr)
    try:
        verdicts = _tune(options, tasks, target, log)
        for verdict in verdicts:
            if options.best and verdict.best:
                records.append(options.best, verdict.best)
    except KeyboardInterrupt:
        print(
            f"\nStopped. Finished trials are in {log}; the same command resumes.", file=sys.stderr
        )
        return 130
    except OSError as error:
        print(f"Stopped: {error}", file=sys.stderr)
        return 1
    _report(verdicts)
    used = (*records.user_logs(), *records.shipped_logs())
    if log.resolve() not in map(Path.resolve, used):
        print(
            f"Schedules will use these records once TVMOPS_TUNE_LOGS names {log}", file=sys.stderr
        )
    return int(not all(verdict.best for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
