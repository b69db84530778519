"""Small array operations that every layer uses, in either way of running."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.with_jax import float_dtype

_EPSILONS = {dtype: float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64)}


def epsilon() -> float:
    """Of the passes over X, which limit the steering's precision whatever its own dtype."""
    return _EPSILONS[float_dtype()]


def is_half(a: Any) -> bool:
    """Such an X stays as it is, and is widened a block of rows at a time."""
    return a.dtype in (np.float16, jnp.bfloat16)


def native(value: Any) -> Any:
    """JAX refuses a NumPy array of the other byte order, such as FITS and netCDF files give."""
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def along_rows(vector: Any, like: Any) -> Array:
    """`vector` shaped to multiply the rows of `like`, which may have a class axis."""
    missing = like.ndim - vector.ndim
    return vector.reshape(vector.shape + (1,) * missing) if missing else vector


def divide(top: Any, bottom: Array) -> Array:
    """`top / bottom`, and 0 where `bottom` is not positive."""
    positive = bottom > 0
    # Only a derivative would see the division by zero.
    return xp.where(positive, top / (bottom if xp.on_host else xp.where(positive, bottom, 1)), 0)


def norm(a: Array) -> Array:
    return xp.sqrt(xp.inner(a, a))


def power_of_two(size: Array) -> Array:
    """The largest that `size` reaches, within float32's range."""
    clipped = xp.clip(size, 2.0**-100, 2.0**127).astype(np.float32)
    return (clipped.view(np.int32) & 0x7F800000).view(np.float32).astype(size.dtype)


def by_row(a: Any) -> Array:
    """The largest value in each row of `a`, which may have a class axis."""
    return a if a.ndim == 1 else a.max(axis=1)


def arbitrary(shape: tuple[int, ...]) -> np.ndarray:
    """Fixed numbers in general position, of either sign and of a size from 1 to 2."""
    numbers = np.random.default_rng(0).uniform(-1, 1, shape)
    return (numbers + np.sign(numbers)).astype(float_dtype())


def diagonal_matrix(vector: Array) -> Array:
    return xp.where(xp.eye(len(vector)) > 0, vector, 0)


def define_jvp(function: Any, *by_argument: Callable[..., Array]) -> None:
    """Unlike `defjvps`, this does no work for an argument that stays constant."""

    @in_standard_modes
    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        parts = [
            part(*primals, tangent)
            for part, tangent in zip(by_argument, tangents, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return function(*primals), sum(parts[1:], parts[0])

    function.defjvp(rule, symbolic_zeros=True)
