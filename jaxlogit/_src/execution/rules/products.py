"""Rules for matrix products and Cholesky's factor. SciPy takes longer to import than a fit."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from jax import lax

from jaxlogit._src.execution.jaxprs import Value
from jaxlogit._src.execution.rules.table import Kernel, Type, Types, rule

_Pair = tuple[Sequence[int], Sequence[int]]


@rule("dot_general", ignores="preferred_element_type")
def _product(
    inputs: Types, output: Type, *, dimension_numbers: tuple[_Pair, _Pair], precision: object
) -> Kernel:
    # A CPU ignores a `Precision`, but an algorithm in its place rounds the factors.
    is_whole = precision is None or (
        isinstance(precision, tuple) and all(isinstance(p, lax.Precision) for p in precision)
    )
    if not is_whole or any(a.dtype != output.dtype for a in inputs):
        return None
    summed, batch = dimension_numbers
    free = [
        [axis for axis in range(a.ndim) if axis not in (*summed[side], *batch[side])]
        for side, a in enumerate(inputs)
    ]

    def as_matrices(a: Type, *groups: Sequence[int]) -> tuple[list[int], list[int]]:
        order = [axis for group in groups for axis in group]
        return order, [math.prod(a.shape[axis] for axis in group) for group in groups]

    left_order, left_shape = as_matrices(inputs[0], batch[0], free[0], summed[0])
    right_order, right_shape = as_matrices(inputs[1], batch[1], summed[1], free[1])
    return lambda a, b: np.matmul(
        a.transpose(left_order).reshape(left_shape), b.transpose(right_order).reshape(right_shape)
    ).reshape(output.shape)


@rule("cholesky")
def _cholesky(inputs: Types, output: Type) -> Kernel:
    def factored(matrices: Value) -> Value:
        found = np.full(output.shape, np.nan, output.dtype)
        for index in np.ndindex(output.shape[:-2]):
            with suppress(np.linalg.LinAlgError):
                found[index] = np.linalg.cholesky(matrices[index])
        return found

    return factored


@rule("triangular_solve", ignores="conjugate_a")
def _triangular_solve(
    inputs: Types,
    output: Type,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
) -> Kernel:
    if not left_side or unit_diagonal or inputs[0].ndim != output.ndim or not output.size:
        return None

    def solved(a: Value, b: Value) -> Value:
        a, x = a.mT if transpose_a else a, np.array(b, order="C")
        _substitute(a, x, forward=lower != transpose_a)
        return x

    return solved


def _substitute(a: Value, x: Value, forward: bool) -> None:
    """Replace `x` by the solution of `a @ solution = x`, by halves so that most is in products."""
    if a.shape[-1] == 1:
        x /= a
        return
    halves = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
    first, second = halves if forward else halves[::-1]
    _substitute(a[..., first, first], x[..., first, :], forward)
    x[..., second, :] -= a[..., second, first] @ x[..., first, :]
    _substitute(a[..., second, second], x[..., second, :], forward)
