"""The Fisher information, held as a factor of its inverse.

Here the parameters are one flat vector: each column of the design in turn, and within it each
softmax class but class 0. The information is never formed in those coordinates, since float32
would lose twice the digits that the columns' correlation costs.

`curvature/penalized.py` factors by the same `whitening` and `refined`, but keeps every class, since
a penalty tells them apart. Without one, leaving out class 0 makes every matrix smaller, and leaves
a triangular factor whose zero columns show the parameters that separation has left undetermined.
Softmax's information is also formed here as a sum of squares, which keeps more digits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.numerics.arrays import cross, epsilon, matmul
from jaxlogit._src.numerics.factorizations import solve_small
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.matrix import Matrix
from jaxlogit._src.numerics.matrices.whitening import Gram, refined, whiten
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Rows
from jaxlogit._src.solving.curvature.exact import data_gram, with_matrices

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

    @property
    def rows(self) -> Rows:
        return self.objective.rows

    @property
    def matrix(self) -> Any:
        return self.objective.design.matrix

    @property
    def targets(self) -> Array:
        return self.objective.model._targets(self.rows.y)

    @property
    def n_params(self) -> Array:
        return (~self.aliased).sum() * (len(self.factor) // len(self.aliased))

    def undetermined(self, jacobian: Array) -> Array:
        """Which of some quantities, given by their gradients, change along a flat direction."""
        change = jnp.abs(matmul(jacobian, self.flat.T))
        rounding = resolution() * jnp.abs(self.flat).max(axis=1)
        return (change > jnp.abs(jacobian).sum(axis=1, keepdims=True) * rounding).any(axis=1)

    def scores(self, slopes: Array) -> Array:
        """Each row's score in the basis of the factor, given the `free_classes` of its `slopes`."""
        matrix, factor = self.matrix, self.factor
        if not matrix.has_blocks:
            return lax.map(lambda c: (slopes * logit_moves(matrix, c)).sum(axis=1), factor.T).T
        return matrix.scan(lambda a, _, s: (_scores(a, s, factor), None), None, slopes)[0]

    def row_matrices(self) -> tuple[Array, Array]:
        """For each row, over the free classes: its logits' covariance, and its loss's Hessian."""
        model, covariances = self.objective.model, logit_covariances(self.matrix, self.factor)
        curvature = model._curvature(self.logits, self.targets)
        if self.logits.ndim == 1:
            return covariances, model._variance(curvature)[:, None, None]
        column = jax.vmap(lambda dz: free_classes(model._hessian_times(curvature, dz)), out_axes=2)
        return covariances, column(jnp.eye(self.logits.shape[1])[1:])


def resolution() -> float:
    """The share of a flat direction's largest entry below which another entry is rounding.

    It lies between the rounding itself and its square root, since correlated columns magnify it.
    """
    return epsilon() ** 0.6


def free_classes(per_class: Array) -> Array:
    """A slope or a gradient as a matrix, with a column for each class that has parameters."""
    return per_class[:, None] if per_class.ndim == 1 else per_class[:, 1:]


def unflatten(vector: Array, shape: tuple[int, ...]) -> Array:
    """Reshape a flat vector to the `shape` of `theta`, with zeros for softmax's class 0."""
    return vector if len(shape) == 1 else jnp.pad(vector.reshape(shape[0], -1), ((0, 0), (1, 0)))


def logit_moves(matrix: Matrix, vector: Array) -> Array:
    """How each row's logits change along a raveled `vector` of parameters, as `(n, k)`."""
    if len(vector) == matrix.shape[1]:
        return matrix.times(vector)[:, None]
    return matrix.times(vector.reshape(matrix.shape[1], -1))


def logit_covariances(matrix: Matrix, factor: Array) -> Array:
    """Each row's `(k, k)` covariance of its logits, if the parameters' is `factor @ factor.T`."""
    (n, width), k = matrix.shape, len(factor) // matrix.shape[1]

    def add_column(total: Array, column: Array) -> tuple[Array, None]:
        moves = logit_moves(matrix, column)
        return total + moves[:, :, None] * moves[:, None], None

    def of_row(row: Array) -> Array:
        root = matmul(row, factor.reshape(width, -1)).reshape(k, -1)
        return matmul(root, root.T)

    def of_block(block: Array, _: None) -> tuple[Array, None]:
        if k == 1:
            return jnp.sum(matmul(block, factor) ** 2, axis=1)[:, None, None], None
        return lax.map(of_row, block, batch_size=_ROWS_AT_ONCE), None

    if isinstance(matrix, Dense):
        return matrix.scan(of_block, None)[0]
    return lax.scan(add_column, jnp.zeros((n, k, k)), factor.T)[0]


def without_own_row(hat: Array, vector: Array) -> tuple[Array, Array]:
    """`vector / (1 - leverage)` and `1 - leverage`, for a row's `(k, k)` block of the hat matrix.

    With several logits, the second is near that of the direction of most leverage.
    """
    identity = jnp.eye(len(vector))
    rest = identity - hat
    inverse = jax.vmap(solve_small, (None, 0))(lax.stop_gradient(rest), identity)
    room = jnp.nan_to_num(1 / (1 + jnp.trace(inverse - identity)))
    # A division by zero would reach the other rows' derivatives.
    return solve_small(jnp.where(room > 0, rest, identity), vector), room


def _scores(block: Array, slopes: Array, basis: Array) -> Array:
    return matmul((block[:, :, None] * slopes[:, None, :]).reshape(len(block), -1), basis)


def _expected_square_score(objective: Objective, logits: Array, basis: Array) -> Array:
    """The softmax information in a `basis`, as the expected outer product of the scores.

    The usual form, `diag(p) - outer(p, p)`, is a difference that loses digits. This one is a sum.
    """
    model = objective.model

    def of_block(block: Array, weights: Array, z: Array) -> Array:
        def add_label(total: Array, label: tuple[Array, Array]) -> tuple[Array, None]:
            indicator, chance = label
            scores = _scores(block, free_classes(model.slope(z, indicator)), basis)
            return total + cross(scores * (weights * chance)[:, None], scores), None

        labels = jnp.eye(z.shape[1], dtype=z.dtype), model._curvature(z, z).T
        return lax.scan(add_label, jnp.zeros_like(basis), labels)[0]

    return objective.design.matrix.total(of_block, objective.rows.weights, logits)


def _information(objective: Objective, theta: Array, logits: Array) -> tuple[Gram, int]:
    """A function from a basis to the information in that basis, and the number of parameters.

    `theta` is needed only for the objective's further terms.
    """
    width = objective.design.width
    whole = data_gram(objective, objective.curvature_of(logits), False)
    whole = with_matrices(whole, [term.matrix(theta) for term in objective.terms])
    if not objective.model._coupled:
        return whole, objective.size
    size = objective.size - width

    def of_free_classes(basis: Array | None) -> Array:
        basis = jnp.eye(size) if basis is None else basis
        if objective.design.matrix.has_blocks:
            return _expected_square_score(objective, logits, basis)
        # Class 0 has no parameters, and columns of zeros keep the basis square.
        padded = jnp.pad(basis.reshape(width, -1, size), ((0, 0), (1, 0), (0, width)))
        return whole(padded.reshape(objective.size, -1))[:size, :size]

    return of_free_classes, size


def rough_factor(objective: Objective, theta: Array, logits: Array) -> Array:
    """A factor of the inverse information that is accurate to a few percent.

    It has a zero column for each parameter that adds no curvature.
    """
    information, size = _information(objective, theta, logits)
    return whiten(information, jnp.zeros(size))


def refined_factor(objective: Objective, theta: Array, logits: Array, rough: Array) -> Array:
    """Refine a `rough` factor to the dtype's precision. The result is differentiable."""
    return refined(rough, _information(objective, theta, logits)[0](rough))
