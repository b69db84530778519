"""Small array operations that every layer uses."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.programs import is_x64

T = TypeVar("T")

# Float32 products default to TF32 on NVIDIA GPUs and to bfloat16 on TPUs.
PRECISION = lax.Precision.HIGHEST
matmul = partial(jnp.matmul, precision=PRECISION)
einsum = partial(jnp.einsum, precision=PRECISION)


FALSE, TRUE = cast(Array, np.False_), cast(Array, np.True_)
"""Constants for a loop's state. Unlike JAX's arrays, they belong to no trace and no device."""


def integer(value: int) -> Array:
    """An integer constant for a loop's state, such as a count or a status."""
    return cast(Array, np.int32(value))


def float_dtype() -> type[np.floating[Any]]:
    return np.float64 if is_x64() else np.float32


def epsilon() -> float:
    """The epsilon of the dtype in force, which in a solver may be wider than the caller's."""
    return float(np.finfo(float_dtype()).eps)


def real(value: float) -> Array:
    """A constant of the dtype in force. A Python float would make JAX trace a loop twice."""
    return cast(Array, float_dtype()(value))


def as_float(a: ArrayLike) -> Array:
    return jnp.asarray(a, float)


def library_of(*arrays: object) -> ModuleType:
    """NumPy if all the arrays are NumPy's, so that nothing is compiled for them; or else `jnp`."""
    return np if all(isinstance(a, np.ndarray | np.generic) for a in arrays) else jnp


def cross(a: Array, b: Array, precision: lax.PrecisionLike = PRECISION) -> Array:
    """`a.T @ b`, without a transposed copy of `a`."""
    dtype = jnp.result_type(a, b)
    return lax.dot_general(a.astype(dtype), b.astype(dtype), (((0,), (0,)), ((), ())), precision)


def transposed(product: Array) -> Array:
    """The transpose of a product's result. XLA would fold it into the product, and slow that."""
    return product if product.ndim == 1 else lax.optimization_barrier(product).T


def inner(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def pick(a: ArrayLike, index: ArrayLike) -> Array:
    """`a[index]`, for indices that are in range."""
    return jnp.asarray(a).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def class_mean(a: Array) -> Array:
    # A CPU's product is quicker than its sum along a short last axis.
    return matmul(a, jnp.full(a.shape[-1], 1 / a.shape[-1], a.dtype))[..., None]


_INDICATORS_AT_ONCE = 2**22
"""A CPU stores the indicators of the classes, and this many take 16 MB."""


def weight_by_class(y: Array, weights: Array, k: int) -> Array:
    if library_of(y, weights) is np:
        return np.bincount(y.astype(int).clip(0, k - 1), weights, k)  # type: ignore[return-value]

    # A scatter would add one weight at a time, and lose float32's digits.
    def total(label: Array) -> Array:
        return jnp.where(y == label, weights, 0).sum()

    labels, n = jnp.arange(k, dtype=y.dtype), y.shape[0]
    at_once = k if jax.export.is_symbolic_dim(n) else max(_INDICATORS_AT_ONCE // n, 1)
    if k <= at_once:
        return jax.vmap(total)(labels)
    in_turn = partial(in_batches, total, at_once=at_once)
    return lax.platform_dependent(labels, cpu=in_turn, default=jax.vmap(total))


def in_batches(function: Callable[[Array], Array], items: Array, at_once: int) -> Array:
    """`lax.map` in equal batches, so that `function` is compiled once."""
    size = max(size for size in range(1, min(at_once, len(items)) + 1) if len(items) % size == 0)
    if size == len(items):
        return jax.vmap(function)(items)
    return lax.map(function, items, batch_size=size if size > 1 else None)


def is_half(a: Array | np.ndarray) -> bool:
    """Whether `a` has half precision. Such an X is widened only a block of rows at a time."""
    return a.dtype in (np.float16, jnp.bfloat16)


def native(value: T) -> T:
    """JAX refuses a NumPy array of the other byte order, such as FITS and netCDF files give."""
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return cast(T, value.astype(value.dtype.newbyteorder("=")))
    return value


def along_rows(vector: Array | np.ndarray, like: Array | np.ndarray) -> Array:
    """`vector` shaped to multiply the rows of `like`, which may have a class axis."""
    missing = like.ndim - vector.ndim
    return cast(Array, vector.reshape(vector.shape + (1,) * missing) if missing else vector)


def divide(top: ArrayLike, bottom: Array) -> Array:
    """`top / bottom`, and 0 where `bottom` is not positive."""
    positive = bottom > 0
    # Only a derivative would see the division by zero.
    return jnp.where(positive, top / jnp.where(positive, bottom, 1), 0)


def norm(a: Array) -> Array:
    return jnp.sqrt(inner(a, a))


def power_of_two(size: Array) -> Array:
    """The largest power of two that is at most `size`, well within the range of its dtype."""
    limits, bits = np.finfo(size.dtype), np.dtype(f"i{size.dtype.itemsize}")
    # Even the last digit of the least result is a normal number, which XLA does not flush to 0.
    clipped = jnp.clip(size, 2.0 ** (limits.minexp + limits.nmant + 3), 2.0 ** (limits.maxexp - 1))
    # This clears the mantissa.
    return (clipped.view(bits) & -(2**limits.nmant)).view(size.dtype)


def by_row(a: Any) -> Array:
    """The largest value in each row of `a`, which may have a class axis."""
    return a if a.ndim == 1 else a.max(axis=1)


def arbitrary(shape: tuple[int, ...]) -> np.ndarray:
    """Fixed numbers in general position, of either sign and of a size from 1 to 2."""
    numbers = np.random.default_rng(0).uniform(-1, 1, shape)
    return (numbers + np.sign(numbers)).astype(float_dtype())


def diagonal_matrix(vector: Array) -> Array:
    return jnp.where(jnp.eye(len(vector), dtype=bool), vector, 0)


def diagonal_of(matrix: Array) -> Array:
    """The diagonal, without the gather of `jnp.diagonal`, which takes more kernels."""
    return jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(axis=-1)


def define_jvp(function: jax.custom_jvp[Array], *by_argument: Callable[..., Array]) -> None:
    """Unlike `defjvps`, this does no work for an argument that stays constant."""

    @in_standard_modes
    def rule(
        primals: tuple[Array, ...], tangents: tuple[Array | SymbolicZero, ...]
    ) -> tuple[Array, Array]:
        parts = [
            part(*primals, tangent)
            for part, tangent in zip(by_argument, tangents, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return function(*primals), sum(parts[1:], parts[0])

    function.defjvp(rule, symbolic_zeros=True)


def lengthened(a: Any, length: int, value: float | None = None, axis: int = 0) -> Any:
    """Pad `a` to `length` along `axis`, with `value` or else with repeats of its first entry."""
    if a is None or np.ndim(a) <= axis:
        return a
    a = np.asarray(a).swapaxes(0, axis)
    whole = np.empty((length, *a.shape[1:]), a.dtype)
    whole[: len(a)], whole[len(a) :] = a, (a[:1] if len(a) else 0) if value is None else value
    return whole.swapaxes(0, axis)
