"""A user's own function as a problem for the solvers, judged by its gradient's norm."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import jax
from jax import Array

from jaxlogit._src.basics.arrays import divide, epsilon, norm
from jaxlogit._src.basics.factorizations import eigh
from jaxlogit._src.basics.linear_cg import Operator
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import platform_of
from jaxlogit._src.problem.objective import Point


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scaling(Preconditioner):
    inverse: Array | None = None

    def solve(self, r: Array) -> Array:
        return r if self.inverse is None else xp.matmul(self.inverse, r)

    def bound(self, r: Array) -> Array:
        return norm(r)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UserFunction:
    args: Any
    fun: Callable[..., Array] = field(metadata={"static": True})
    fingerprint: Hashable | None = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    convex = False
    work = 2**20
    """Unknown. At this guess, a launch takes 32 steps."""

    @property
    def platform(self) -> str:
        return platform_of(self.args)

    def from_tree(self, tree: Any) -> Array:
        return xp.concatenate([xp.rounded(leaf).ravel() for leaf in jax.tree.leaves(tree)])

    def as_tree(self, theta: Array) -> Any:
        parts = xp.split(theta, [*accumulate(map(math.prod, self.shapes[:-1]))])
        leaves = [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    params = as_tree

    def __call__(self, theta: Array) -> Array:
        return self.fun(self.as_tree(theta), *self.args)

    def evaluate(self, theta: Array) -> Point:
        theta = xp.rounded(theta)
        return Point(theta, *_value_and_gradient(self, theta).sums)

    def hessian(self, point: Point) -> Operator:
        return lambda direction: _hessian_times(self, point.theta, direction).sums

    def newton_scaling(self, point: Point) -> Scaling:
        """The Hessian with its eigenvalues made positive, so that every step descends."""
        hessian = _hessian(self, point.theta).sums
        diagonal = xp.abs(xp.diagonal(hessian))
        scale = xp.where(diagonal > 0, xp.sqrt(divide(1, diagonal)), 1)
        values, vectors = eigh(scale[:, None] * hessian * scale)
        basis = scale[:, None] * vectors
        return Scaling(xp.matmul(basis / xp.maximum(xp.abs(values), 10 * epsilon()), basis.T))


@kernel
def _value_and_gradient(function: UserFunction, theta: Array) -> Found:
    value, gradient = xp.stop_gradient(jax.value_and_grad(function)(theta))
    return Found(sums=(value.astype(theta.dtype), gradient))


@kernel
def _hessian_times(function: UserFunction, theta: Array, direction: Array) -> Found:
    return Found(sums=xp.stop_gradient(jax.jvp(jax.grad(function), (theta,), (direction,))[1]))


@kernel
def _hessian(function: UserFunction, theta: Array) -> Found:
    return Found(sums=xp.stop_gradient(jax.hessian(function)(theta)))
