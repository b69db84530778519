"""Small array and pytree operations that every layer uses."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")

# Float32 products default to TF32 on NVIDIA GPUs and to bfloat16 on TPUs.
PRECISION = lax.Precision.HIGHEST


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=PRECISION)


def cross(a: Array, b: Array) -> Array:
    """`a.T @ b`, without a transposed copy of `a`."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), precision=PRECISION)


def inner(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def along_rows(vector: Array, like: Array) -> Array:
    """`vector` shaped to multiply the rows of `like`, which may have a class axis."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))


def divide(top: Array | float, bottom: Array) -> Array:
    """`top / bottom`, and 0 where `bottom` is not positive."""
    positive = bottom > 0
    return jnp.where(positive, top / jnp.where(positive, bottom, 1), 0)


def epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def select(condition: Array, if_true: T, if_false: T) -> T:
    """`where` over pytrees. Under `vmap`, `lax.cond` would copy X for each lane."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def only_if(condition: Array, function: Callable[[Any], T], operand: Any, otherwise: T) -> T:
    """`lax.cond` as a loop of one step or none, which under `vmap` runs only if some lane asks."""

    def once(state: tuple[Array, T]) -> tuple[Array, T]:
        # Tied to the loop's state, the work cannot be hoisted out of the loop.
        return jnp.zeros((), bool), function(lax.optimization_barrier((state[0], operand))[1])

    return lax.while_loop(lambda state: state[0], once, (condition, otherwise))[1]


def zeros_like_result(function: Callable[..., T], *args: Any) -> T:
    """A placeholder that lets a loop hold the only compiled copy of `function`."""
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, *args))


def define_jvp(function: Any, *by_argument: Callable[..., Array]) -> None:
    """Unlike `defjvps`, this does no work for an argument that stays constant."""

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        parts = [
            part(*primals, tangent)
            for part, tangent in zip(by_argument, tangents, strict=True)
            if not isinstance(tangent, SymbolicZero)
        ]
        return function(*primals), sum(parts[1:], parts[0])

    function.defjvp(rule, symbolic_zeros=True)
