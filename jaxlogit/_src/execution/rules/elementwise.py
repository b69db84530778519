"""Rules that work cell by cell."""

import operator
from collections.abc import Callable

import numpy as np
from jax import lax

from jaxlogit._src.execution.jaxprs import Value
from jaxlogit._src.execution.rules.table import Kernel, Type, Types, rule

# On scalars, Python's operators are much quicker than NumPy's functions.
_OF_ONE_DTYPE: dict[str, Callable[..., Value]] = {
    "add": operator.add, "add_any": np.add, "sub": operator.sub, "mul": operator.mul,
    "neg": operator.neg, "abs": operator.abs, "sign": np.sign, "square": np.square,
    "max": np.maximum, "min": np.minimum, "floor": np.floor, "ceil": np.ceil,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "shift_left": np.left_shift,
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "tanh": np.tanh,
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "clamp": lambda low, a, high: np.minimum(np.maximum(a, low), high),
}  # fmt: skip
_TESTS: dict[str, Callable[..., Value]] = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le, "gt": operator.gt,
    "ge": operator.ge, "is_finite": np.isfinite,
}  # fmt: skip


def _register(name: str, function: Callable[..., Value]) -> None:
    # A wider `out_dtype` shows in the types, and no `accuracy` asks for more than NumPy gives.
    @rule(name, ignores="out_dtype accuracy")
    def make(inputs: Types, output: Type) -> Kernel:
        dtypes = {a.dtype for a in inputs} | (set() if name in _TESTS else {output.dtype})
        return function if len(dtypes) == 1 else None


for _name, _function in (_OF_ONE_DTYPE | _TESTS).items():
    _register(_name, _function)


def _power(a: Value, b: Value) -> Value:
    # NumPy takes a square root for a power of a half, but that of minus infinity is NaN.
    if np.count_nonzero(halves := b == 0.5):
        a = np.where(halves & (a == -np.inf), np.inf, a)
    return np.power(a, b)


_register("pow", _power)


@rule("div")
def _divide(inputs: Types, output: Type) -> Kernel:
    if output.dtype.kind == "f":
        return operator.truediv
    # XLA rounds toward zero, and a division by zero sets every bit.
    return lambda a, b: np.where(b == 0, ~output.dtype.type(0), (a - np.fmod(a, b)) // b)


@rule("rem")
def _remainder(inputs: Types, output: Type) -> Kernel:
    if output.dtype.kind == "f":
        return np.fmod
    return lambda a, b: np.where(b == 0, a, np.fmod(a, b))


@rule("integer_pow")
def _integer_power(inputs: Types, output: Type, *, y: int) -> Kernel:
    def power(a: Value, exponent: int) -> Value:
        if exponent == 1:
            return a
        half = power(a * a, exponent // 2)
        return a * half if exponent % 2 else half

    if y == 0:
        return np.ones_like
    return (lambda a: power(a, y)) if y > 0 else lambda a: 1 / power(a, -y)


@rule("shift_right_logical")
def _shift_in_zeros(inputs: Types, output: Type) -> Kernel:
    return _shift_right(np.dtype(f"u{output.dtype.itemsize}"), output)


@rule("shift_right_arithmetic")
def _shift_in_signs(inputs: Types, output: Type) -> Kernel:
    return _shift_right(np.dtype(f"i{output.dtype.itemsize}"), output)


def _shift_right(seen_as: np.dtype, output: Type) -> Kernel:
    return lambda a, b: np.right_shift(a.view(seen_as), b.view(seen_as)).view(output.dtype)


@rule("round")
def _round(inputs: Types, output: Type, *, rounding_method: lax.RoundingMethod) -> Kernel:
    return np.rint if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else None


@rule("select_n")
def _select(inputs: Types, output: Type) -> Kernel:
    if inputs[0].dtype != bool or len(inputs) != 3:
        return None
    if not inputs[0].shape:
        return lambda which, if_false, if_true: if_true if which else if_false
    return lambda which, if_false, if_true: np.where(which, if_true, if_false)


@rule("convert_element_type", ignores="new_dtype weak_type")
def _convert(inputs: Types, output: Type) -> Kernel:
    dtype = output.dtype
    if not (inputs[0].dtype.kind == "f" and dtype.kind in "iu"):
        return lambda a: a.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    # Unlike the largest integer, the power of two above it is a float.
    largest, beyond = dtype.type(limits.max), float(limits.max + 1)

    def saturated(a: Value) -> Value:
        inside = np.where(a < beyond, np.maximum(a, float(limits.min)), 0).astype(dtype)
        return np.where(a >= beyond, largest, inside)

    return saturated


@rule("bitcast_convert_type", ignores="new_dtype")
def _bitcast(inputs: Types, output: Type) -> Kernel:
    return (lambda a: a.view(output.dtype)) if inputs[0].shape == output.shape else None


@rule("reduce_precision")
def _narrow(inputs: Types, output: Type, *, exponent_bits: int, mantissa_bits: int) -> Kernel:
    own, single = np.finfo(output.dtype), np.finfo(np.float32)
    if exponent_bits >= own.nexp and mantissa_bits >= own.nmant:
        return lambda a: a
    if (exponent_bits, mantissa_bits) != (single.nexp, single.nmant):
        return None
    # XLA rounds before it flushes, so a number just below the least normal one goes up to it.
    least = float(single.tiny) * (1 - float(single.eps) / 4)
    return lambda a: np.where(abs(a) < least, 0, a.astype(np.float32)).astype(output.dtype)
