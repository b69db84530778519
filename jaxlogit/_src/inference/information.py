"""The Fisher information, held as a factor of its inverse.

Here the parameters are one flat vector: each column of the design in turn, and within it each
softmax class but class 0. The information is never formed in those coordinates, since float32
would lose twice the digits that the columns' correlation costs.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.exact import data_gram, with_matrices
from jaxlogit._src.matrices.whitening import Gram, refined, whiten
from jaxlogit._src.models.base import Model
from jaxlogit._src.numerics.arrays import cross, epsilon, matmul
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Rows

_ROWS_AT_ONCE = 256
"""Each row needs a matrix of classes by parameters, too much memory for a whole block at once."""


class Information(NamedTuple):
    """What the data says about the parameters near `theta`."""

    objective: Objective
    theta: Array
    logits: Array
    factor: Array
    """`factor @ factor.T` inverts the Hessian of the mean loss."""
    aliased: Array
    """Whether each column of the design is aliased."""
    flat: Array
    """Each row is a generic direction in the Hessian's null space, along which the loss is flat."""

    def undetermined(self, jacobian: Array) -> Array:
        """Which of some quantities, given by their gradients, change along a flat direction."""
        change = jnp.abs(matmul(jacobian, self.flat.T))
        rounding = resolution() * jnp.abs(self.flat).max(axis=1)
        return (change > jnp.abs(jacobian).sum(axis=1, keepdims=True) * rounding).any(axis=1)


class Fitted(NamedTuple):
    """The parts of an `Information` that a pass over the rows needs."""

    model: Model
    matrix: Any
    rows: Rows
    logits: Array
    factor: Array
    theta: Array | None = None

    @classmethod
    def of(
        cls, objective: Objective, logits: Array, factor: Array, theta: Array | None = None
    ) -> "Fitted":
        return cls(objective.model, objective.design.matrix, objective.rows, logits, factor, theta)

    @property
    def targets(self) -> Array:
        return self.model._targets(self.rows.y)

    def scores(self, slopes: Array) -> Array:
        """Each row's score in the basis of the factor, given the `free_classes` of its `slopes`."""
        if not self.matrix.has_blocks:
            return lax.map(lambda c: (slopes * self.moves(c)).sum(axis=1), self.factor.T).T
        return self.matrix.scan(lambda a, _, s: (_scores(a, s, self.factor), None), None, slopes)[0]

    def row_matrices(self) -> tuple[Array, Array]:
        """For each row, over the free classes: its logits' covariance, and its loss's Hessian."""
        logits, factor = self.logits, self.factor
        if not self.matrix.has_blocks:
            return self._row_matrices_by_products()

        def covariance(row: Array) -> Array:
            root = matmul(row, factor.reshape(len(row), -1)).reshape(-1, len(factor))
            return matmul(root, root.T)

        def of_block(block: Array, _: None) -> tuple[Array, None]:
            if logits.ndim == 1:
                return jnp.sum(matmul(block, factor) ** 2, axis=1)[:, None, None], None
            return lax.map(covariance, block, batch_size=_ROWS_AT_ONCE), None

        return self.matrix.scan(of_block, None)[0], self._row_hessians()

    def _row_hessians(self) -> Array:
        curvature = self.model._curvature(self.logits, self.targets)
        if self.logits.ndim == 1:
            return self.model._variance(curvature)[:, None, None]
        response = partial(self.model._hessian_times, curvature)
        moves = jnp.eye(self.logits.shape[1])[1:]
        return jax.vmap(lambda dz: free_classes(response(dz)), out_axes=2)(moves)

    def moves(self, column: Array) -> Array:
        """How the logits of the free classes change along one `column` of the factor."""
        shape = (self.matrix.shape[1], *self.logits.shape[1:])
        return free_classes(self.matrix.times(unflatten(column, shape)))

    def _row_matrices_by_products(self) -> tuple[Array, Array]:
        def add(total: Array, column: Array) -> tuple[Array, None]:
            moves = self.moves(column)
            return total + moves[:, :, None] * moves[:, None], None

        hessians = self._row_hessians()
        return lax.scan(add, jnp.zeros_like(hessians), self.factor.T)[0], hessians


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InverseInformation(Preconditioner):
    """Multiplies a gradient by the inverse information, `factor @ factor.T`."""

    factor: Array

    def solve(self, r: Array) -> Array:
        return unflatten(matmul(self.factor, cross(self.factor, free_classes(r).ravel())), r.shape)


def resolution() -> float:
    """The share of a flat direction's largest entry below which another entry is rounding."""
    return epsilon() ** 0.6


def free_classes(per_class: Array) -> Array:
    """A slope or a gradient as a matrix, with a column for each class that has parameters."""
    return per_class[:, None] if per_class.ndim == 1 else per_class[:, 1:]


def against_class_0(theta: Array) -> Array:
    return theta if theta.ndim == 1 else theta[:, 1:] - theta[:, :1]


def unflatten(vector: Array, shape: tuple[int, ...]) -> Array:
    """Reshape a flat vector to the `shape` of `theta`, with zeros for softmax's class 0."""
    return vector if len(shape) == 1 else jnp.pad(vector.reshape(shape[0], -1), ((0, 0), (1, 0)))


def _scores(block: Array, slopes: Array, basis: Array) -> Array:
    return matmul((block[:, :, None] * slopes[:, None, :]).reshape(len(block), -1), basis)


def _expected_square_score(fitted: Fitted) -> Array:
    """The softmax information in the factor's basis, as the expected outer product of the scores.

    The usual form, `diag(p) - outer(p, p)`, is a difference that loses digits. This one is a sum.
    """
    model, basis = fitted.model, fitted.factor

    def of_block(block: Array, weights: Array, z: Array) -> Array:
        def add_label(total: Array, label: tuple[Array, Array]) -> tuple[Array, None]:
            indicator, chance = label
            scores = _scores(block, free_classes(model.slope(z, indicator)), basis)
            return total + cross(scores * (weights * chance)[:, None], scores), None

        labels = jnp.eye(z.shape[1], dtype=z.dtype), model._curvature(z, z).T
        return lax.scan(add_label, jnp.zeros_like(basis), labels)[0]

    return fitted.matrix.total(of_block, fitted.rows.weights, fitted.logits)


def _information(objective: Objective, theta: Array, logits: Array) -> tuple[Gram, int]:
    """A function from a basis to the information in that basis, and the number of parameters.

    `theta` is needed only for the objective's further terms.
    """
    design, model = objective.design, objective.model
    size = objective.size - model._coupled * design.width
    if not (model._coupled and design.matrix.has_blocks):
        whole = data_gram(objective, objective.curvature_of(logits), False)
        whole = with_matrices(whole, [term.matrix(theta) for term in objective.terms])
        if not model._coupled:
            return whole, size

        def against_first(basis: Array | None) -> Array:
            # Class 0 has no parameters, and columns of zeros keep the basis square.
            by_class = (jnp.eye(size) if basis is None else basis).reshape(design.width, -1, size)
            padded = jnp.pad(by_class, ((0, 0), (1, 0), (0, design.width)))
            return whole(padded.reshape(objective.size, -1))[:size, :size]

        return against_first, size

    def in_basis(basis: Array | None) -> Array:
        fitted = Fitted.of(objective, logits, jnp.eye(size) if basis is None else basis)
        return _expected_square_score(fitted)

    return in_basis, size


def rough_factor(objective: Objective, theta: Array, logits: Array) -> Array:
    """A factor of the inverse information that is accurate to a few percent.

    It has a zero column for each parameter that adds no curvature.
    """
    information, size = _information(objective, theta, logits)
    return whiten(information, jnp.zeros(size))


def refined_factor(objective: Objective, theta: Array, logits: Array, rough: Array) -> Array:
    """Refine a `rough` factor to the dtype's precision. The result is differentiable."""
    return refined(rough, _information(objective, theta, logits)[0](rough))
