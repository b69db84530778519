"""Designs whose columns depend on one another by construction, and penalties with a null space.

Each design is exact in float64, and fills all the columns of X.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy.interpolate import BSpline

import jaxlogit as jl


def b_splines(x, count):
    knots = np.arange(-3, count + 1) / (count - 3)
    return BSpline.design_matrix(x, knots, 3).toarray()


def a_spline(n, d, rng):
    return b_splines(rng.beta(*rng.choice([1, 3], 2), n), d)


def two_splines(n, d, rng):
    return np.hstack([a_spline(n, d // 2, rng) for _ in range(2)])


def a_spline_of_few_values(n, d, rng):
    """With fewer values than knots, only the penalty decides some directions."""
    return b_splines(rng.random(d // 2)[rng.integers(d // 2, size=n)], d)


def a_spline_beside_its_variable(n, d, rng):
    x = rng.random(n)
    return np.c_[b_splines(x, d // 2), x, rng.normal(size=(n, d // 2 - 1))]


def proportions(n, d, rng):
    return rng.dirichlet(np.full(d, rng.choice([0.1, 1, 10])), n)


def differences_of_indicators(n, d, rng):
    first = rng.integers(d, size=n)
    return np.eye(d)[first] - np.eye(d)[(first + rng.integers(1, d, n)) % d]


def nested_factors(n, d, rng):
    outer = d // 4
    inner = rng.integers(d - outer, size=n)
    return np.c_[np.eye(outer)[inner % outer], np.eye(d - outer)[inner]]


def crossed_factors(n, d, rng):
    return np.hstack([np.eye(d // 2)[rng.integers(d // 2, size=n)] for _ in range(2)])


def parts_and_their_total(n, d, rng):
    parts = rng.gamma(2, size=(n, d - 1)) * 10.0 ** rng.uniform(-1, 1, d - 1)
    return np.c_[parts, parts.sum(axis=1)]


STRUCTURES = [
    a_spline, two_splines, a_spline_of_few_values, a_spline_beside_its_variable, proportions,
    differences_of_indicators, nested_factors, crossed_factors, parts_and_their_total,
]  # fmt: skip


@dataclass(frozen=True)
class Differences(jl.Penalty):
    """Squared differences of this `order`, within each of some equal `runs` of coefficients."""

    strength: float
    order: int
    runs: int

    def value(self, coef):
        runs = coef.reshape(self.runs, -1, *coef.shape[1:])
        return self.strength * jnp.sum(jnp.diff(runs, self.order, axis=1) ** 2) / 2

    def operator(self, d):
        return np.kron(np.eye(self.runs), np.diff(np.eye(d // self.runs), self.order, axis=0))

    def as_quadratic(self, d, dtype):
        operator = self.operator(d)
        return jl.Quadratic((float(self.strength) * (operator.T @ operator)).astype(dtype))
