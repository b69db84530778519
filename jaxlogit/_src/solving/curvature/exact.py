"""The whole Hessian, for any model and any layout of X, factored down to the rounding of X."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.blocks import Totals, row_totals
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.numerics.arrays import (
    along_rows,
    by_row,
    cross,
    diagonal_matrix,
    diagonal_of,
    divide,
    epsilon,
    in_batches,
    inner,
    matmul,
)
from jaxlogit._src.numerics.matrices.matrix import Matrix
from jaxlogit._src.numerics.matrices.whitening import (
    Gram,
    aliases_in,
    inverse_factor,
    least_damped,
    whitening,
)
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.centring import Centring, least_curvatures, pinned, pins_for
from jaxlogit._src.problem.objective import ONE_ROUNDING, Objective, Point
from jaxlogit._src.problem.rows import Curvature, respond_to_move
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner
from jaxlogit._src.solving.curvature.cholesky import Cholesky

_ALIASED_EPSILONS = 10
"""A combination of columns that cancels to this many of X's roundings counts as exactly zero."""
ALIASED_GRADIENT = 4 * ONE_ROUNDING
"""Such a column keeps a gradient of up to four roundings, in units of the tolerated gradient."""
_FLAT_COLUMNS, _WIDE_DAMPING = 2.5, 0.1
"""A step along a flat direction fixes one coefficient, which is too slow for more than two.

With more such directions, the factor is damped by a tenth of its diagonal.
"""


def data_gram(objective: Objective, curvature: Curvature, has_lanes: bool) -> Gram:
    """The Hessian of the loss over `theta.ravel()`, as a function of the basis."""
    design, size, model = objective.design, objective.size, objective.model
    if design.matrix.has_blocks and not (model.logit_shape or has_lanes):
        return partial(design.gram, curvature.total)
    logits = design.matrix.shape[0] * size // design.width
    at_once = Static(plan.products_at_once(logits, size, has_lanes))

    def gram(basis: Array | None) -> Array:
        if basis is None and design.matrix.has_blocks and model._coupled and not has_lanes:
            return objective.data_hessian(curvature)  # one pass, not a product for each parameter
        vectors = jnp.eye(size) if basis is None else basis
        images = _products(model, at_once, design.matrix, curvature.factors, vectors).sums
        found = images if basis is None else matmul(images, basis)
        return (found + found.T) / 2

    return gram


def with_matrices(gram: Gram, matrices: list[Array]) -> Gram:
    """Add further parts of the Hessian to `gram`."""

    def total(basis: Array | None) -> Array:
        parts = (m if basis is None else cross(basis, matmul(m, basis)) for m in matrices)
        return sum(parts, gram(basis))

    return total


@row_totals
def _products(
    model: Model,
    at_once: Static[int],
    matrix: Matrix,
    factors: tuple[Array, PyTree],
    vectors: Array,
) -> Totals:
    def product(vector: Array) -> Array:
        direction = vector.reshape(-1, *model.logit_shape)
        return matrix.sweep(direction, partial(respond_to_move, model), *factors)[0].ravel()

    return Totals(in_batches(product, vectors.T, at_once.value))


def ridge_of(objective: Objective) -> Array:
    return objective.penalty.hessian_times(jnp.ones(objective.shape)).ravel()


def _rounding(objective: Objective, first: Array, matrices: list[Array]) -> Array:
    """The curvature that rounding could give each parameter. `first` is the data's Hessian."""
    classes, norms = objective.size // objective.design.width, diagonal_of(first)
    # Without an intercept, the fullest column takes the place of a column of ones.
    mean_curvature = (norms[:classes] if objective.design.intercept else norms).max()
    # Neither outlying cells nor a large mean may hide what the other rows say of a column.
    sizes = objective.typical_squares() * mean_curvature
    if objective.design.intercept:
        totals = (first[:classes] * np.tile(np.eye(classes, dtype=bool), len(sizes))).sum(axis=0)
        norms = norms - divide(totals**2, jnp.tile(norms[:classes], len(sizes)))
    of_data = np.finfo(objective.dtype).eps ** 2 * jnp.minimum(norms, jnp.repeat(sizes, classes))
    of_terms = (jnp.repeat(term.rounding_squares(sizes), classes) for term in objective.terms)
    # Unlike the data's Hessian, these are not formed anew in each basis, so their rounding stays.
    of_matrices = (_ALIASED_EPSILONS * epsilon() * diagonal_of(matrix) for matrix in matrices)
    return sum(of_matrices, _ALIASED_EPSILONS**2 * sum(of_terms, of_data))


def _combined_rounding(objective: Objective, aliases: Array) -> Array:
    rounding = jnp.repeat(objective.rounding_squares(), objective.size // objective.design.width)
    return by_row(matmul(rounding, aliases**2).reshape(objective.shape))


def _whitened(objective: Objective, data: Gram, matrices: list[Array]) -> Cholesky:
    """Factor the Hessian of the `data`, the ridge and the further penalties' `matrices`."""
    of_data, gram = data(None), with_matrices(data, matrices)
    first, rounding = sum(matrices, of_data), _rounding(objective, of_data, matrices)
    pins = pins_for(objective.model, first)

    def in_basis(basis: Array | None) -> Array:
        return pinned(gram(basis), pins, basis)

    classes = objective.model._hessian_block
    found = whitening(in_basis, ridge_of(objective), pinned(first, pins), rounding, classes)
    return Cholesky(objective.centre, found.vectors, _combined_rounding(objective, found.aliases))


def _aliased_in_active_set(
    objective: Objective, point: Point, matrix: Array, rounding: Array
) -> tuple[Array, Array]:
    """The free parameters that earlier ones make up for, and their `combined_rounding`.

    A combination along which L1 has a slope is not among them, since a step must follow it.
    """
    (residual, free), centre = objective.residual(point), objective.centre
    assert free is not None
    centred = centre(jnp.ones(objective.shape)) < 0.5
    if centre.applies:  # or the move that all classes share would pass for an aliased column
        matrix = pinned(matrix, least_curvatures(matrix, free & centred))
    matrix = (matrix + diagonal_matrix(rounding)) * free.ravel() * free.ravel()[:, None]
    (vectors, damping), norms = least_damped(matrix), diagonal_of(matrix)
    flat, aliases = aliases_in(vectors, rounding + damping * norms, norms)
    combined = _combined_rounding(objective, aliases)
    slopes = jnp.abs(matmul(residual.ravel(), aliases)).reshape(objective.shape)
    is_level = slopes <= ALIASED_GRADIENT * objective.tolerated_gradient(point, combined)
    aliased = flat.reshape(objective.shape) & is_level
    # Centring would move one class of a row along with the others.
    aliased |= centred & along_rows(by_row(aliased), aliased)
    return aliased, by_row(aliased) * combined


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WholeHessian(Preconditioner):
    """The Hessian itself, for kinks and bounds. It is factored anew for each active set."""

    centre: Centring
    matrix: Array
    aliased: Array | None = None
    """The parameters that no step should move."""
    combined_rounding: Array | None = None

    def damped(self, damping: Array) -> "WholeHessian":
        return replace(self, matrix=self.matrix + diagonal_matrix(damping.ravel()))

    def _diagonal(self, shape: tuple[int, ...]) -> Array:
        return diagonal_of(self.matrix).reshape(shape)

    def within(self, free: Array | None) -> Cholesky:
        if free is not None and self.aliased is not None:
            free &= ~self.aliased
        matrix = pinned(self.matrix, pins_for(self.centre.model, self.matrix, free))
        if free is not None:
            matrix = matrix * free.ravel() * free.ravel()[:, None]
        factor, damping = least_damped(matrix)
        flat = damping * inner(diagonal_of(matrix), (factor**2).sum(axis=1))
        too_many = flat > _FLAT_COLUMNS * math.prod(self.centre.model.logit_shape)
        factor = only_if(too_many, lambda: inverse_factor(matrix, _WIDE_DAMPING)[0], factor)
        return Cholesky(self.centre, factor)


def exact(objective: Objective, has_lanes: bool = False) -> Builder:
    def build(point: Point) -> Preconditioner:
        curvature = objective.curvature_at(point)

        def of_data(basis: Array | None) -> Array:
            if basis is None and point.sums is not None and point.sums.hessian is not None:
                return point.sums.hessian
            return data_gram(objective, curvature, has_lanes)(basis)

        matrices = [term.matrix(point.theta) for term in objective.smooth_terms]
        if objective.smooth:
            return _whitened(objective, of_data, matrices)
        first = of_data(None)
        whole = sum(matrices, first + diagonal_matrix(ridge_of(objective)))
        if objective.prox_term is not None or objective.penalty.on_every_feature:
            return WholeHessian(objective.centre, whole)

        def find() -> tuple[Array, Array]:
            rounding = _rounding(objective, first, matrices)
            return _aliased_in_active_set(objective, point, whole, rounding)

        none = jnp.zeros(objective.shape, bool), jnp.zeros(objective.design.width)
        aliased = only_if(objective.has_free_feature(), find, none)
        return WholeHessian(objective.centre, whole, *aliased)

    return build
