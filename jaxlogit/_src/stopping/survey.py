"""What a bound on the gap needs of the rows: their lasting curvature, and their rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, by_row, divide, epsilon
from jaxlogit._src.basics.model import Model
from jaxlogit._src.design.matrix import Matrix, square
from jaxlogit._src.execution.kernels import Found, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Curvature, Rows, curvature_of_rows

_LATER_ROUNDINGS = 128
"""A product adds up hundreds of rows in one run, and each addition rounds the earlier terms again.

Over 400 rows, that has been seen to make 25 times the square of one rounding.
"""
_PARTIAL_SUMS = 1e-4
"""A sum's roundings average out over rows, until those of its partial sums are all that is left.

Those are taken to be a hundredth of the terms' size, as measured on tables sorted by label.
"""


class Survey(NamedTuple):
    lasting: Curvature
    """The share of each row's curvature that the bound may count on."""
    squares: Array
    """For each parameter, at least the diagonal of the Hessian that `lasting` gives."""
    intercepts: Array
    """That Hessian for the intercepts alone."""
    noise: Array
    """For each parameter, the square of the rounding in its gradient."""
    blur: Array
    """How far the rounding of the logits may move them, in the norm of the curvature."""
    stiffness: Array
    """The same for a move of 1 in the intercepts."""

    @classmethod
    def of(cls, objective: Objective, point: Point, level: Array) -> "Survey":
        """For showing a gap of at most `level`."""
        design, model, logits = objective.design, objective.model, objective.logits(point)
        parts = _lasting(model, logits, objective.rows, divide(0.25, level))
        lasting = Curvature(parts[0], parts[1], parts[2])
        sizes = design.widen(by_row(xp.abs(point.theta)))
        found = _survey(model, design.matrix, objective.rows, logits, lasting, sizes).sums
        totals, squares, intercepts, blur, stiffness = found
        squares, shift = design.trim(squares), design.per_column(design.shift * design.scale)
        # The user's X was rounded before it was shifted, by a third of a last digit on average.
        noise = squares[:, 1:] + shift[:, None] ** 2 * totals[1:] / (9 * _LATER_ROUNDINGS)
        noise = noise.reshape(objective.shape)
        for term in objective.terms:
            # Its gradient is taken to be a sum of a few parts of the size of its diagonal's.
            slope = term.value_and_gradient(point.theta)[1]
            parts = (
                term.diagonal(point.theta) * point.theta if term.penalty.smooth else point.gradient
            )
            noise = noise + 4 * (slope**2 + parts**2)
        return cls(
            lasting,
            along_rows(squares[:, 0], point.theta) + xp.zeros(objective.shape),
            intercepts,
            (epsilon() / 2) ** 2 * noise,
            xp.sqrt(blur),
            xp.sqrt(stiffness),
        )

    @property
    def blame(self) -> Array:
        """For softmax, each class's share of the rounding in a row of the gradient."""
        return divide(self.noise, self.noise.sum(axis=1, keepdims=True))

    def balanced(self, objective: Objective, point: Point) -> Point:
        """Softmax's slopes add up to 0. The classes that are to `blame` give up any excess.

        Shared equally, it would swamp the gradient of a class that is nearly separated.
        """
        if not objective.model.coupled:
            return point
        of_data = point.gradient - objective.penalties_at(point.theta)[1]
        # Past four standard errors it is no rounding, but soft labels whose sum is not quite 1.
        most = 4 * xp.sqrt(self.noise.sum(axis=1, keepdims=True))
        excess = xp.clip(of_data.sum(axis=1, keepdims=True), -most, most)
        return point._replace(gradient=point.gradient - self.blame * excess)


@row_map
def _lasting(model: Model, z: Array, rows: Rows, per_weight: Array) -> Curvature:
    factor, z = model.lasting(z, model.targets(rows.y), along_rows(rows.weights, z) * per_weight)
    weights = along_rows(rows.weights, jnp.asarray(factor)) * factor
    return curvature_of_rows(model, z, rows._replace(weights=weights))


@kernel
def _survey(
    model: Model, matrix: Matrix, rows: Rows, z: Array, lasting: Curvature, sizes: Array
) -> Found:
    weights, y = rows.weights, model.targets(rows.y)
    slopes = model.slope(z, y).reshape(len(z), -1)
    noise = (weights * (_LATER_ROUNDINGS * weights + _PARTIAL_SUMS))[:, None] * slopes**2
    by_column = jnp.concatenate([lasting.total[:, None], noise], axis=1)

    mass, own = lasting.factors
    intercepts = jnp.diag(jnp.atleast_1d(mass.sum(axis=0)))
    if model.coupled and own is not None:
        between = xp.cross(mass[:, None] * own, own) * (1 - jnp.eye(own.shape[1]))
        intercepts = jnp.diag(between.sum(axis=1)) - between

    # Each addition to a logit rounds its earlier terms again: on average, half of them.
    additions = max(matrix.entries / len(z) / 2, 2)
    terms = jnp.sqrt(additions * matrix.times(square(sizes), square))
    if rows.offset is not None:
        terms += by_row(jnp.abs(rows.offset))
    error = jnp.where(weights > 0, epsilon() / 2 * terms, 0)
    curvature = weights * model.largest_curvature(z, y, error)
    blur = jnp.where(curvature > 0, curvature * error**2, 0).sum()
    squares = matrix.moments(by_column)[1]
    return Found(sums=(by_column.sum(axis=0), squares, intercepts, blur, curvature.sum()))


def has_wild_cells(objective: Objective, survey: Survey) -> Array:
    """The columns in which the rounding of a few cells outweighs a thousandth of a typical one.

    That they cancel, or that their gradient is only rounding, then says nothing of the other rows.
    """
    typical, mass = objective.design.typical_sizes(survey.lasting.total)
    return epsilon() * xp.sqrt(divide(by_row(survey.squares), mass)) > 1e-3 * typical
