"""NumPy helpers for references, and the one rule by which results are compared."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import numpy.typing as npt

# It teaches NumPy the name "bfloat16". A packed check does without.
with contextlib.suppress(ImportError):
    import ml_dtypes  # noqa: F401

Array = npt.NDArray[Any]

TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}


def pair(value: Any) -> tuple[int, ...]:
    return per_axis(value, 2)


def per_axis(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(int(item) for item in np.broadcast_to(value, (rank,)))


def rounded(values: Array, dtype: Any) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def assert_close(actual: Array, expected: Array, tolerance: float | None = None) -> None:
    """Every element must be within `tolerance` times its own size plus the typical size.

    The second term allows for sums that cancel. Infinities and NaN must match.
    """
    if tolerance is None:
        tolerance = TOLERANCE[str(expected.dtype)]
    if actual.shape != expected.shape:
        raise AssertionError(f"expected shape {expected.shape}, got {actual.shape}")
    wide = np.float64 if expected.dtype == np.float64 else np.float32
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    sizes = np.abs(expected)
    finite = np.isfinite(sizes)
    typical = sizes.mean(where=finite, dtype=np.float64) if finite.any() else 0.0
    with np.errstate(invalid="ignore"):
        if (
            finite.all()
            and (np.abs(actual - expected) <= tolerance * (sizes + wide(typical))).all()
        ):
            return
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * float(typical))
