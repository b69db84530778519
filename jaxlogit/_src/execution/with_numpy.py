"""`xp` on the host: NumPy in float64, and the functions that `with_jax` adds."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from jaxlogit._src.execution.with_jax import float_dtype

on_host = True

_THREADED_DOT = 10_000
"""From this length a BLAS wakes its threads, which then compete with XLA's for the cores."""

real, running_max = np.float64, np.maximum.accumulate
erfc = np.vectorize(math.erfc, [float])


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def stop_gradient(tree: Any) -> Any:
    return tree


def rounded(a: Any) -> Any:
    return np.asarray(a, float_dtype()).astype(float)[()]


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    # Arithmetic on a scalar is ten times as quick as on an array of no dimensions.
    return np.where(condition, if_true, if_false)[()]


def clip(a: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(a, low), high)


def cross(a: Any, b: Any) -> Any:
    return a.T @ b


def inner(a: Any, b: Any) -> Any:
    return np.vdot(a, b) if a.size < _THREADED_DOT else np.einsum("i,i", a.ravel(), b.ravel())


def rounded_product(vector: Any, other: Any) -> tuple[Any, Any]:
    total = vector @ other
    unknown = np.finfo(float).eps * (np.abs(vector) @ np.abs(other))
    return rounded(total), np.abs(total - rounded(total)) + unknown


def pick(a: Any, index: Any) -> Any:
    return np.asarray(a).take(index, axis=0)


def overwrite(a: Any, index: Any, value: Any) -> Any:
    a[index] = value
    return a


def largest(values: Any, count: int) -> Any:
    found = np.sort(np.argpartition(-values, count - 1)[:count])
    return found[np.argsort(-values[found], kind="stable")]


def segment_sum(values: Any, segments: Any, count: int) -> Any:
    totals = np.zeros((count, *values.shape[1:]))
    np.add.at(totals, segments, values)
    return totals


def weight_by_class(y: Any, weights: Any, k: int) -> Any:
    return np.bincount(y.astype(int).clip(0, k - 1), weights, k)


def erf_inv(level: Any) -> Any:
    return real(-NormalDist().inv_cdf((1 - level) / 2) / 2**0.5 if abs(level) < 1 else np.nan)


def sort_together(keys: Any, *others: Any) -> Any:
    order = np.argsort(keys)
    return keys[order], *(a[order].astype(float) for a in others)


def class_mean(a: Any) -> Any:
    # `mean` is three times as slow along a short axis.
    return np.einsum("...k->...", a)[..., None] / a.shape[-1]
