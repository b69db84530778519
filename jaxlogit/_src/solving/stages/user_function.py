"""A user's own function as a problem for the solvers, which stop by its gradient's norm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.jaxprs import opened, with_own_constants
from jaxlogit._src.execution.manual_axes import Untouched, call_user
from jaxlogit._src.numerics.arrays import as_float, divide, epsilon, matmul
from jaxlogit._src.numerics.factorizations import eigh
from jaxlogit._src.numerics.linear_cg import Operator
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scaling(Preconditioner):
    inverse: Array | None = None

    def solve(self, r: Array) -> Array:
        return r if self.inverse is None else matmul(self.inverse, r)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UserFunction:
    args: Untouched
    fun: Callable[..., Array] | Jaxpr = field(metadata={"static": True})
    """Once it is `traced`, a jaxpr of the `args` and then `theta`."""
    structure: PyTreeDef = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    work: int = field(default=2**24, metadata={"static": True})
    """The cost of a user's function is unknown. At this least guess, a launch takes 32 steps."""

    _calls_user_code = True
    convex = False

    def from_tree(self, tree: PyTree) -> Array:
        return jnp.concatenate([as_float(leaf).ravel() for leaf in jax.tree.leaves(tree)])

    def as_tree(self, theta: Array) -> PyTree:
        parts = jnp.split(theta, [*accumulate(map(math.prod, self.shapes[:-1]))])
        leaves = [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    params = as_tree

    def __call__(self, theta: Array) -> Array:
        fun, args = self.fun, self.args.values
        if isinstance(fun, Jaxpr):
            return jax.core.eval_jaxpr(fun, (), *args, theta)[0]
        return call_user(lambda params: fun(params, *args), self.as_tree(theta))

    def traced(self, theta: Array) -> Self:
        """The same function, with all that it closes over among its `args`."""
        # Not by `closure_convert`, whose cache would keep JAX's copies of the user's arrays.
        traced, value = jax.make_jaxpr(lambda theta: self(theta), return_shape=True)(theta)
        if getattr(value, "shape", None) != ():
            raise TypeError(f"`fun` must return one number, but it returned {value}.")
        jaxpr, args = with_own_constants(opened(traced)), tuple(traced.consts)
        work = max(sum(a.size for a in args), self.work)
        return replace(self, args=Untouched(args), fun=jaxpr, work=work)

    def evaluate(self, theta: Array) -> Point:
        theta = as_float(theta)
        return Point(theta, *_value_and_gradient(self, theta))

    def hessian(self, point: Point) -> Operator:
        return lambda direction: _hessian_times(self, point.theta, direction)

    def newton_scaling(self, point: Point) -> Scaling:
        """The Hessian with its eigenvalues made positive, so that every step descends."""
        hessian = _hessian(self, point.theta)
        diagonal = jnp.abs(jnp.diagonal(hessian))
        scale = jnp.where(diagonal > 0, jnp.sqrt(divide(1, diagonal)), 1)
        values, vectors = eigh(scale[:, None] * hessian * scale)
        basis = scale[:, None] * vectors
        # On a unit diagonal, a smaller eigenvalue is rounding.
        return Scaling(matmul(basis / jnp.maximum(jnp.abs(values), 10 * epsilon()), basis.T))


def _value_and_gradient(function: UserFunction, theta: Array) -> tuple[Array, Array]:
    value, gradient = lax.stop_gradient(jax.value_and_grad(function)(theta))
    return (value.astype(theta.dtype), gradient)


def _hessian_times(function: UserFunction, theta: Array, direction: Array) -> Array:
    times = exact_hessian if has_second_derivative(function, theta) else _hessian_by_differences
    return lax.stop_gradient(times(function, theta)(direction))


def _hessian(function: UserFunction, theta: Array) -> Array:
    identity = jnp.eye(len(theta), dtype=theta.dtype)
    if has_second_derivative(function, theta):
        hessian = jax.vmap(exact_hessian(function, theta))(identity)
    else:
        # A callback need not have a `vmap`.
        hessian = lax.map(_hessian_by_differences(function, theta), identity)
    return lax.stop_gradient(hessian)


def has_second_derivative(function: UserFunction, theta: Array) -> bool:
    """Whether JAX can differentiate it twice. It cannot if the gradient is from a callback."""
    try:
        jax.eval_shape(lambda: exact_hessian(function, theta)(theta))
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def exact_hessian(function: UserFunction, theta: Array) -> Operator:
    """Hessian-vector products in reverse mode, which is the only one that a `custom_vjp` has."""
    pull_back = jax.vjp(jax.grad(function), theta)[1]
    return lambda direction: pull_back(direction)[0]


def _hessian_by_differences(function: UserFunction, theta: Array) -> Operator:
    def times(direction: Array) -> Array:
        # No parameter moves by more than this share of its size, or of 1. At the cube root of
        # epsilon, a central difference loses as much to rounding as to truncation.
        largest_share = (jnp.abs(direction) / jnp.maximum(jnp.abs(theta), 1)).max()
        step = divide(epsilon() ** (1 / 3), largest_share)
        ends = jnp.stack([theta + step * direction, theta - step * direction])
        ahead, behind = lax.map(jax.grad(function), ends)
        return divide(ahead - behind, 2 * step)

    return times
