"""`exp`, sigmoid, `tanh` and `erf` in float32, from arithmetic that a CPU does on whole vectors.

LLVM would call the C library once for each lane. The polynomials are minimax fits. Each function
is within 3 units in the last place, keeps a NaN, and has the right limits at both infinities.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from tvmops._core.types import Expr
from tvmops.schedule._ir.vectors import broadcast, cast, lanes_of

# The first part has few bits, so that a whole multiple of it is exact.
_LN2 = (0.693359375, -2.12194440e-4)
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# (exp(r) - 1 - r) / r², for |r| up to ln(2) / 2
_EXP = (0.499999931, 0.166665149, 0.0416684511, 0.00836940386, 0.00138133884)
# (tanh(x) / x - 1) / x², in x², for |x| up to 0.625
_TANH = (-0.333332851, 0.133315152, -0.0537451446, 0.0206552184, -0.00572162988)
# erf(x) / x - 1, in x², for |x| up to 1
_ERF = (
    0.128379166, -0.376126271, 0.112836002, -0.0268544446, 0.00518953534, -0.000802084128,
    7.88911953e-05,
)  # fmt: skip
# log(erfc(x)) / x, for x from 1 to 4
_ERFC = (
    -1.12869716, -0.634958297, -0.106549104, 0.0240255091, -0.00376466024, 0.00035233217,
    -1.41338385e-05,
)  # fmt: skip


def _with(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    var = tirx.Var("t", value.ty)
    return tirx.Let(var, value, use(var))


def _number(value: float, like: Expr) -> Expr:
    return broadcast(tirx.const(value, "float32"), lanes_of(like))


def _bits_as(dtype: str, x: Expr) -> Expr:
    return tirx.reinterpret(dtype + str(x.ty).partition("32")[2], x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *rest = coefficients
    return _polynomial(x, rest) * x + first if rest else _number(first, x)


def _power_of_two(n: Expr) -> Expr:
    return _bits_as("float32", (n + 127) << 23)


def _bounded_exp(
    x: Expr, scaled: Callable[[Expr, Expr], Expr] = lambda a, n: a * _power_of_two(n)
) -> Expr:
    """exp(r) × 2ⁿ. Adding a large number rounds n, and leaves it in the sum's low bits."""

    def reduced(rounded: Expr) -> Expr:
        n = _bits_as("int32", rounded) - _ROUNDER_BITS
        rest = _with(cast(n, "float32"), lambda k: x - k * _LN2[0] - k * _LN2[1])
        return scaled(_with(rest, lambda r: _polynomial(r, (1, 1, *_EXP))), n)

    return _with(x * math.log2(math.e) + _ROUNDER, reduced)


def _exp(x: Expr) -> Expr:
    """The power comes in two halves, so that it overflows and underflows rightly."""

    def in_halves(near: Expr, n: Expr) -> Expr:
        return near * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))

    return _with(_at_most(_at_least(x, -104), 89), lambda t: _bounded_exp(t, in_halves))


def _small_exp(x: Expr) -> Expr:
    """Of what is not positive."""

    def from_above(near: Expr, n: Expr) -> Expr:
        return near * _power_of_two(n + 32) * 2.0**-32

    return _with(_at_least(x, -104), lambda t: _bounded_exp(t, from_above))


def _at_least(x: Expr, bound: float) -> Expr:
    """It keeps a NaN."""
    return tirx.Select(x < bound, _number(bound, x), x)


def _at_most(x: Expr, bound: float) -> Expr:
    return tirx.Select(x > bound, _number(bound, x), x)


def _odd(x: Expr, limit: float, small: Expr, large: Callable[[Expr], Expr]) -> Expr:
    far = _with(large(te.abs(x)), lambda y: tirx.Select(x < 0, -y, y))
    return tirx.Select(te.abs(x) < limit, small * x + x, far)


def _sigmoid(x: Expr) -> Expr:
    return _with(_small_exp(-te.abs(x)), lambda e: tirx.Select(x < 0, e, _number(1, x)) / (1 + e))


def _tanh(x: Expr) -> Expr:
    return _odd(x, 0.625, _polynomial(x * x, _TANH) * (x * x), lambda a: 1 - 2 / (_exp(a + a) + 1))


def _erf(x: Expr) -> Expr:
    def large(a: Expr) -> Expr:
        return 1 - _with(_at_most(a, 4), lambda t: _with(_polynomial(t, _ERFC) * t, _bounded_exp))

    return _odd(x, 1, _polynomial(x * x, _ERF), large)


def _registered(name: str, function: Callable[[Expr], Expr]) -> tvm.ir.Op:
    """An intrinsic of our own, so that TVM writes the formula out last. Its earlier passes would
    take long over it, and some fail on its bindings."""
    name = f"tirx.tvmops_{name}"
    tvm.ir.register_op_attr(name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(name, "TVectorizable", True)
    tirx.register_intrin_lowering(name, "llvm", f=lambda call: _with(call.args[0], function))
    return tvm.ir.Op.get(name)


_INTRINSICS = {
    tvm.ir.Op.get(f"tirx.{name}"): _registered(name, function)
    for name, function in {"exp": _exp, "sigmoid": _sigmoid, "tanh": _tanh, "erf": _erf}.items()
}
_STOCK = {ours: stock for stock, ours in _INTRINSICS.items()}


def with_vector_maths(code: Any) -> Any:
    """An expression or a statement, with those calls replaced. One inside another stays TVM's: its
    code generator expands every binding, so each level would take a hundred times as long."""

    def stock(call: Expr) -> Expr:
        return tirx.call_intrin(call.ty, _STOCK[call.op], *call.args) if call.op in _STOCK else call

    def ours(call: Expr) -> Expr:
        if call.op not in _INTRINSICS or str(call.ty) != "float32":
            return call
        argument = tvm_ffi.structural_map(call.args[0], (tvm.ir.Call, stock))
        return tirx.call_intrin(call.ty, _INTRINSICS[call.op], argument)

    return tvm_ffi.structural_map(code, (tvm.ir.Call, ours))
