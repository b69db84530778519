"""A `Penalty` as a term of the objective over working parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.numerics.arrays import (
    along_rows,
    arbitrary,
    by_row,
    divide,
    epsilon,
    float_dtype,
    matmul,
)
from jaxlogit._src.numerics.factorizations import eigh
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.penalties.quadratic import FactoredQuadratic

_PROBES = 32
"""This many probes give a diagonal exactly if the matrix's bandwidth is less."""
_MOST_TILT = 3e-3
"""A null space that is turned by more is fitted as it stands, since real columns lie that close."""
_GRADIENT_ROUNDINGS = 16
"""A gradient is a short sum, which is off by fewer last digits of its terms than this."""

T = TypeVar("T")
Linear = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    penalty: Penalty
    unit: Array
    """The factors that turn the penalty's rows of `theta` into its `coef`."""
    start: int = field(metadata={"static": True})
    """The first row of `theta` that the penalty sees."""
    held: Array | None = None
    """The rows of `theta` that the penalty keeps bounded, or None if there are none."""
    factor: Array | None = None
    """A positive number that multiplies the penalty, or None for 1."""

    @classmethod
    def of(cls, penalty: Penalty, unit: Array, start: int, shape: tuple[int, ...]) -> "Term":
        return cls(penalty, unit, start, _touched(cls(penalty, unit, start), shape))

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.unit))

    @property
    def is_factored(self) -> bool:
        return isinstance(self.penalty, FactoredQuadratic)

    def __call__(self, theta: Array) -> Array:
        value = call_user(type(self.penalty).value, self.penalty, self.coef(theta))
        return self.scaled(jnp.asarray(value, theta.dtype))

    def scaled(self, a: Array) -> Array:
        return a if self.factor is None else a * self.factor

    def coef(self, theta: Array) -> Array:
        return theta[self.rows] * along_rows(self.unit, theta)

    def value_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        """The value and the gradient, which is taken to be zero for a penalty with a prox."""
        if self.penalty.smooth:
            return jax.value_and_grad(self)(theta)
        return self(theta), jnp.zeros_like(theta)

    def hessian_times(self, theta: Array, direction: Array) -> Array:
        return jax.jvp(jax.grad(self), (theta,), (direction,))[1]

    def gradient_change(self, theta: Array, step: Array) -> Array:
        """How `step` changes the gradient."""
        linear = self.hessian_times(theta, step)
        # In float32, a difference of two gradients would be mostly rounding.
        if self.penalty.quadratic or float_dtype() == np.float32:
            return linear
        difference = jax.grad(self)(theta + step) - jax.grad(self)(theta)
        sizes = jnp.sqrt(self.diagonal(theta))
        rounding = _GRADIENT_ROUNDINGS * epsilon() * sizes * jnp.abs(sizes * theta).max()
        return jnp.where(jnp.abs(difference - linear) <= rounding, linear, difference)

    def rounding_squares(self, squares: Array) -> Array:
        """The squared change in each column that the rounding of the penalty amounts to.

        Along a turned null space, a fit pays the penalty or moves columns of these mean `squares`,
        whichever costs less.
        """
        if not isinstance(self.penalty, FactoredQuadratic):
            return jnp.zeros_like(squares)
        factors = self.penalty.factors
        weakest = self.scaled(factors.weakest * self.unit**2)
        weakest = jnp.zeros_like(squares).at[self.rows].set(weakest)
        return jnp.minimum(factors.tilt, _MOST_TILT) ** 2 * jnp.minimum(weakest, squares)

    def hidden_gap(self, theta: Array, squares: Array) -> Array | float:
        """Roughly what a matrix that has lost its small eigenvalues to rounding may cost a fit.

        The columns, of these mean `squares`, must hold the smoothest curves against its errors.
        """
        if not isinstance(self.penalty, FactoredQuadratic):
            return 0.0
        doubt, coef = self.scaled(self.penalty.factors.doubt), self.coef(theta)
        # A logistic row has a curvature of a quarter at most.
        curvature = jnp.mean(squares[self.rows] / self.unit**2 / 4 + doubt)
        return divide(jnp.sum((along_rows(doubt, coef) * coef) ** 2), 2 * curvature)

    def diagonal(self, theta: Array) -> Array:
        """A rough estimate of the absolute values on the Hessian's diagonal."""
        return rough_diagonal(partial(self.hessian_times, theta), theta.shape)

    def matrix(self, theta: Array) -> Array:
        """The Hessian over `theta.ravel()`, with any negative eigenvalue made positive."""
        hessian = as_matrix(partial(self.hessian_times, theta), theta.shape)
        if self.penalty.convex:
            return hessian
        size = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diagonal(hessian)), 1e-30))
        values, vectors = eigh(hessian / size / size[:, None])
        vectors = size[:, None] * vectors
        return matmul(vectors * jnp.abs(values), vectors.T)


def as_matrix(operator: Linear, shape: tuple[int, ...]) -> Array:
    """The matrix of a symmetric operator."""
    size = math.prod(shape)
    return jax.vmap(operator)(jnp.eye(size).reshape(size, *shape)).reshape(size, size)


def rough_diagonal(operator: Callable[[Array], T], shape: tuple[int, ...]) -> T:
    """Estimate the absolute values on an operator's diagonal, or on several, from a few probes."""
    size = math.prod(shape)
    signs = np.sign(arbitrary((size,)))

    def probe(turn: Array) -> T:
        vector = jnp.where(jnp.arange(size) % _PROBES == turn, signs, 0).reshape(shape)
        return jax.tree.map(lambda image: vector * image, operator(vector))

    found = lax.map(probe, jnp.arange(min(size, _PROBES)))
    return jax.tree.map(lambda each: jnp.abs(each.sum(axis=0)), found)


def _touched(term: Term, shape: tuple[int, ...]) -> Array:
    """The rows that a penalty acts on, judged at points near and far on both sides of zero."""
    term = lax.stop_gradient(term)

    def moves(size: Array) -> Array:
        coef, penalty = size * arbitrary(shape)[term.rows], term.penalty
        if penalty.smooth:
            return by_row(jax.grad(penalty.value)(coef) != 0)
        # A step so long that any penalty moves what it covers.
        return by_row(penalty.prox(coef, jnp.asarray(1e6, coef.dtype)) != coef)

    touched = call_user(jax.vmap(moves), jnp.array([0.01, -1.0, 1e4, -1e4])).any(axis=0)
    return jnp.zeros(shape[0], bool).at[term.rows].set(touched)
