"""The numbers that define one problem, in the user's own units."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.basics.models import Model
from jaxlogit._src.design import Design, kind_of
from jaxlogit._src.design.sparse import SparseMatrix
from jaxlogit._src.problem.firth import FirthObjective
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties import Penalty


def floats(tree: Any) -> Any:
    """Every array in JAX's float dtype. A sparse matrix has it already, and keeps its indices."""

    def is_sparse(node: Any) -> bool:
        return isinstance(node, SparseMatrix)

    return jax.tree.map(
        lambda a: a if is_sparse(a) else jnp.asarray(a, float), tree, is_leaf=is_sparse
    )


class Inputs(NamedTuple):
    """A pytree, in which None stands for an argument that was not given."""

    X: Any
    y: Any
    weights: Any
    offset: Any
    l2: Any
    l1: Any = None
    lower: Any = None
    upper: Any = None

    def as_floats(self) -> "Inputs":
        return floats(self)

    def total_weight(self) -> Array:
        return jnp.asarray(len(self.y), float) if self.weights is None else self.weights.sum()

    def shares(self) -> Array:
        """The weights, scaled to sum to 1."""
        if self.weights is None:
            return jnp.full(len(self.y), 1 / len(self.y), self.y.dtype)
        return self.weights / self.weights.sum()

    def valid(self, model: Model) -> Array:
        """Whether the values can be fitted. A NaN in X shows later, in the first pass over it."""
        checks = [models.valid_labels(model, self.y)]
        for amount in (self.weights, self.l2, self.l1):
            if amount is not None:
                checks.append((amount >= 0) & (amount < jnp.inf))
        if self.weights is not None:
            checks.append(divide(1, self.weights.sum()) > 0)
        if self.offset is not None:
            checks.append(jnp.isfinite(self.offset))
        if self.lower is not None:
            checks += [self.lower <= self.upper, self.lower < jnp.inf, self.upper > -jnp.inf]
        return jnp.stack([check.all() for check in checks]).all()

    def standardized(self) -> "Inputs":
        """Penalties as if each column that is not constant had a weighted variance of 1."""
        variance = self.design(intercept=True).column_variance(self.shares())
        variance = jnp.where(variance > 0, variance, 1)
        l1 = None if self.l1 is None else self.l1 * jnp.sqrt(variance)
        return self._replace(l2=self.l2 * variance, l1=l1)

    def design(self, intercept: bool) -> Design:
        fixed = kind_of(self.X).conditioned(
            lax.stop_gradient(self.X), intercept, weighted=self.weights is not None
        )
        return replace(fixed, X=self.X)

    def objective(self, model: Model, design: Design, firth: bool = False) -> Objective:
        """The problem in the coordinates of `design`."""
        scale = design.scale
        penalty = Penalty(
            design.pad(self.l2 * scale**2),
            None if self.l1 is None else design.pad(self.l1 * scale),
            None if self.lower is None else design.pad(self.lower / scale, -jnp.inf),
            None if self.upper is None else design.pad(self.upper / scale, jnp.inf),
        )
        targets = models.targets(model, self.y)
        plain = Objective(design, targets, self.shares(), self.offset, penalty, model)
        return FirthObjective.of(plain, self.total_weight()) if firth else plain
