"""The knobs of depthwise convolution on a CPU, the sizes they imply, and the default rule."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvmops._target import Cpu
from tvmops.compute._problem import is_sized
from tvmops.compute.depthwise_conv import Depthwise
from tvmops.schedule._knobs import Config, Space
from tvmops.schedule._tiling import Blocks, ceil_div, round_up

_MAX_WINDOW_BYTES = 2 * 2**20
_MAX_UNROLLED_TAPS = 11
_TILE_SIDES = (1, 2, 4, 7, 8, 14, 16, 28, 32, 56, 64, 112, 128)
# What the default rule plans for when the size is left open.
_USUAL_SIDE = 56


@dataclass(frozen=True)
class Sizes:
    problem: Depthwise
    width: int
    channels: Blocks
    tile: tuple[int, ...]
    splits: int
    copy_input: bool
    unroll_taps: bool
    vector_bytes: int

    @classmethod
    def of(cls, problem: Depthwise, cpu: Cpu, config: Config) -> Sizes:
        lanes, width = cpu.lanes(problem.accumulator), config["block_width"]
        channels = Blocks.of(problem.outputs, config["block_vectors"] * lanes)
        tile = (
            config.get("tile_depth", 1),
            config["tile_height"],
            round_up(config["tile_width"], width),
        )
        return cls(
            problem, width, channels, tile[-problem.rank :], config["channel_splits"],
            bool(config["copy_input"]), bool(config["unroll_taps"]),
            channels.width * cpu.vector_bytes // lanes,
        )  # fmt: skip

    @property
    def window(self) -> list[int]:
        return [self.problem.window.span(axis, side) for axis, side in enumerate(self.tile)]

    @property
    def window_bytes(self) -> int:
        return math.prod(self.window) * self.vector_bytes


def space(problem: Depthwise, cpu: Cpu) -> Space:
    sides = _out_size(problem)

    def conflict(config: Config) -> str | None:
        sizes = Sizes.of(problem, cpu, config)
        if sizes.copy_input and sizes.window_bytes > _MAX_WINDOW_BYTES:
            return (
                f"expected a tile whose window takes at most {_MAX_WINDOW_BYTES} bytes, "
                f"got {sizes.window_bytes}"
            )
        return None

    def promising(config: Config) -> bool:
        sums = config["block_width"] * config["block_vectors"]
        if not (4 <= sums <= cpu.registers - 2 and config["block_width"] <= sides[-1]):
            return False
        tile = [config[knob] for knob in choices if knob.startswith("tile")]
        if config["copy_input"]:
            fitting = all(min(4, side) <= t < 2 * side for t, side in zip(tile, sides, strict=True))
            return fitting and config["channel_splits"] == 1
        direct = problem.channels_last and config["unroll_taps"] == 1
        return direct and set(tile) == {1} and config["channel_splits"] <= cpu.cores

    choices = {
        "block_width": tuple(range(1, 29)),
        "block_vectors": (1, 2, 4),
        "unroll_taps": (0, 1) if problem.window.kernel[-1] <= _MAX_UNROLLED_TAPS else (0,),
        "copy_input": (0, 1),
        "channel_splits": (1, 2, 4, 8, 16),
        **({"tile_depth": _TILE_SIDES[:7]} if problem.rank == 3 else {}),
        "tile_height": _TILE_SIDES,
        "tile_width": _TILE_SIDES,
    }
    return Space(choices, conflict, promising)


def default(problem: Depthwise, cpu: Cpu) -> Config:
    window, sides, knobs = problem.window, _out_size(problem), space(problem, cpu)
    config = dict.fromkeys(knobs.choices, 1)
    config["unroll_taps"] = int(window.kernel[-1] <= 7)
    small = window.kernel[-1] <= 5 and math.prod(window.kernel) <= 27
    config["copy_input"] = int(not (small and problem.channels_last and problem.multiplier == 1))
    config |= _block(problem, cpu, config, sides[-1])
    if config["copy_input"]:
        config |= _tile(problem, cpu, config, sides)
        if knobs.conflict(config) is None:
            return config
    rows = math.prod(sides[:-1]) * (problem.batch if is_sized(problem) else 1)
    blocks = Sizes.of(problem, cpu, config).channels.count

    def busiest(splits: int) -> float:
        return float(ceil_div(rows * splits, cpu.cores) * (ceil_div(blocks, splits) + 0.5))

    return config | {
        "copy_input": 0,
        "channel_splits": min(knobs.choices["channel_splits"], key=busiest),
    }


def _block(problem: Depthwise, cpu: Cpu, config: Config, side: int) -> Config:
    """The least time for a row, if a cycle does two multiply-adds or two loads, and a multiply-add
    waits four for the one before."""
    window, lanes = problem.window, cpu.lanes(problem.accumulator)
    taps = window.kernel[-1]

    def cycles(block: tuple[int, int]) -> float:
        width, vectors = block
        loads = window.span(-1, width) + taps if config["unroll_taps"] else (width + 1) * taps
        row = max(width * vectors * taps / 2, loads * vectors / 2, 3 * taps) + loads * vectors / 8
        blocks = ceil_div(side, width) * ceil_div(problem.outputs, vectors * lanes)
        return float(blocks * (row + 3))

    def fits(width: int, vectors: int) -> bool:
        weights = min(taps, width) if config["unroll_taps"] else 1
        return (width + weights) * vectors + 1 <= cpu.registers

    blocks = [(w, v) for v in (1, 2) for w in range(1, min(side, 28) + 1) if fits(w, v)]
    width, vectors = min(blocks, key=cycles)
    return {"block_width": width, "block_vectors": vectors}


def _tile(problem: Depthwise, cpu: Cpu, config: Config, sides: list[int]) -> Config:
    """Halos are copied twice, so as large as fits half of L2 and leaves every core a job."""
    knobs = [knob for knob in config if knob.startswith("tile")]
    limits = (16, 128, 128)[-problem.rank :]
    tile = {
        knob: min(t for t in _TILE_SIDES if t >= min(side, limit))
        for knob, side, limit in zip(knobs, sides, limits, strict=True)
    }
    batch = problem.batch if is_sized(problem) else 1
    while max(tile.values()) > 1:
        sizes = Sizes.of(problem, cpu, config | tile)
        jobs = batch * sizes.channels.count * math.prod(map(ceil_div, sides, sizes.tile))
        if sizes.window_bytes <= cpu.l2_bytes // 2 and (jobs >= cpu.cores or max(sizes.tile) <= 16):
            break
        longest = max(tile, key=tile.__getitem__)
        tile[longest] = max(t for t in _TILE_SIDES if 2 * t <= tile[longest] + 1)
    return tile


def _out_size(problem: Depthwise) -> list[int]:
    return list(problem.window.out_size) if is_sized(problem) else [_USUAL_SIDE] * problem.rank
