"""`xp` while tracing: `jax.numpy`, and the few functions that it lacks."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

on_host = False

# Float32 products default to TF32 on NVIDIA GPUs and to bfloat16 on TPUs.
PRECISION = lax.Precision.HIGHEST

matmul = partial(jnp.matmul, precision=PRECISION)
einsum = partial(jnp.einsum, precision=PRECISION)
stop_gradient, erfc, erf_inv = lax.stop_gradient, lax.erfc, lax.erf_inv
segment_sum, running_max = jax.ops.segment_sum, lax.cummax


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def float_dtype() -> type[np.floating[Any]]:
    return np.float64 if jax.config.jax_enable_x64 else np.float32  # type: ignore[attr-defined]


def real(value: Any) -> Any:
    """A constant of the steering's dtype. A Python float would make JAX trace a loop twice."""
    return float_dtype()(value)


def rounded(a: Any) -> Array:
    """As JAX's float dtype holds it."""
    return jnp.asarray(a, float)


def cross(a: Array, b: Array, precision: Any = PRECISION) -> Array:
    """`a.T @ b`, without a transposed copy of `a`."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), precision=precision)


def inner(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def rounded_product(vector: Array, other: Array) -> tuple[Array, Array]:
    """`vector @ other` rounded once, however much cancels, and the size of that rounding."""
    limits = jnp.finfo(other.dtype)

    def halves(a: Array) -> Array:
        upper = lax.reduce_precision(a, limits.nexp, limits.nmant // 2)
        return jnp.stack([upper, a - upper])

    # Products of halves are exact, and so is any sum of their parts on one coarse grid.
    terms = jnp.einsum("aj,bj...->abj...", halves(vector), halves(other), precision=PRECISION)
    terms = terms.reshape(-1, *other.shape[1:])
    # The tiny addend keeps the grid of a sum of zeros from underflowing.
    grid = jnp.ldexp(2 * limits.eps, jnp.frexp(jnp.abs(terms).sum(axis=0) + 2.0**-60)[1])
    coarse = jnp.round(terms / grid) * grid
    large, small = coarse.sum(axis=0), (terms - coarse).sum(axis=0)
    total = lax.optimization_barrier(large + small)
    return total, jnp.abs((large - total) + small)


def pick(a: Array, index: Any) -> Array:
    """`a[index]`, for indices that are in range."""
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds")


def overwrite(a: Array, index: Any, value: Any) -> Array:
    """`a` with `value` at `index`. The old `a` must not be used again."""
    return a.at[index].set(value)


def largest(values: Array, count: int) -> Array:
    """Where the largest values are, in falling order and by position on a tie."""
    # Without the barrier, XLA merges later slices into this and then sorts every value.
    return lax.optimization_barrier(lax.top_k(values, count))[1]


def weight_by_class(y: Array, weights: Array, k: int) -> Array:
    # A scatter would add one weight at a time, and lose float32's digits.
    def total(label: Array) -> Array:
        return jnp.where(y == label, weights, 0).sum()

    # No more than 2**22 indicators at once.
    at_once = max(size for size in range(1, max(2**22 // len(y), 1) + 1)[:k] if k % size == 0)
    return lax.map(total, jnp.arange(k, dtype=y.dtype), batch_size=at_once)


def sort_together(keys: Array, *others: Array) -> Any:
    return lax.sort((keys, *others), is_stable=False)


def class_mean(a: Array) -> Array:
    return a.mean(axis=-1, keepdims=True)
