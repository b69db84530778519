"""Rules that combine or order the cells along some axes."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxlogit._src.execution.jaxprs import Value
from jaxlogit._src.execution.rules.table import Kernel, Type, Types, rule


def _wide(dtype: np.dtype) -> np.dtype:
    """NumPy adds row after row, which in float32 would lose the gradient of a tall table."""
    return np.dtype(np.float64) if dtype.kind == "f" else dtype


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (False, True)


@rule("reduce_sum")
def _sum(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    dtype, wide = output.dtype, _wide(output.dtype)
    return lambda a: np.add.reduce(a, tuple(axes), wide).astype(dtype, copy=False)


@rule("reduce_max")
def _largest(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    least = _limits(output.dtype)[0]
    return lambda a: np.maximum.reduce(a, tuple(axes), initial=least)


@rule("reduce_min")
def _least(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    largest = _limits(output.dtype)[1]
    return lambda a: np.minimum.reduce(a, tuple(axes), initial=largest)


@rule("reduce_and")
def _all(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    return (lambda a: np.logical_and.reduce(a, tuple(axes))) if output.dtype == bool else None


@rule("reduce_or")
def _any(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    return (lambda a: np.logical_or.reduce(a, tuple(axes))) if output.dtype == bool else None


@rule("argmax", ignores="index_dtype")
def _argmax(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    return lambda a: np.argmax(a, axes[0]).astype(output.dtype)


@rule("argmin", ignores="index_dtype")
def _argmin(inputs: Types, output: Type, *, axes: Sequence[int]) -> Kernel:
    return lambda a: np.argmin(a, axes[0]).astype(output.dtype)


@rule("cumsum")
def _running_sum(inputs: Types, output: Type, *, axis: int, reverse: bool) -> Kernel:
    dtype, wide = output.dtype, _wide(output.dtype)
    return _running(lambda a: np.add.accumulate(a, axis, wide).astype(dtype), axis, reverse)


@rule("cummax")
def _running_largest(inputs: Types, output: Type, *, axis: int, reverse: bool) -> Kernel:
    return _running(lambda a: np.maximum.accumulate(a, axis), axis, reverse)


@rule("cummin")
def _running_least(inputs: Types, output: Type, *, axis: int, reverse: bool) -> Kernel:
    return _running(lambda a: np.minimum.accumulate(a, axis), axis, reverse)


def _running(forward: Callable[[Value], Value], axis: int, reverse: bool) -> Kernel:
    return (lambda a: np.flip(forward(np.flip(a, axis)), axis)) if reverse else forward


@rule("sort", ignores="is_stable")
def _sort(inputs: Types, output: Type, *, dimension: int, num_keys: int) -> Kernel:
    def ordered(*arrays: Value) -> list[Value]:
        order = np.lexsort(arrays[:num_keys][::-1], dimension)
        return [np.take_along_axis(a, order, dimension) for a in arrays]

    return ordered
