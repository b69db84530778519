"""The whole Hessian, for any model and any layout of X, factored down to the rounding of X."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.arrays import diagonal_matrix
from jaxlogit._src.basics.model import Model
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.factored import EXACT_TRUST, Factor
from jaxlogit._src.design.matrix import Matrix
from jaxlogit._src.design.whitening import Gram, Whitening, inverse_factor, least_damped, whiten
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.problem.objective import Centring, Objective, Point
from jaxlogit._src.problem.rows import Curvature, respond_to_move

_ALIASED_EPSILONS = 10
"""A Hessian that is formed from products cannot tell a combination that cancels better from 0."""
_FLAT_COLUMNS, _WIDE_DAMPING = 2.5, 0.1
"""A step along a flat direction closes one coefficient. With more of them, that is too slow."""


def data_gram(objective: Objective, curvature: Curvature, has_lanes: bool) -> Gram:
    """Of the data's Hessian, over `theta.ravel()`."""
    design, size = objective.design, objective.size
    if design.matrix.has_blocks and not (objective.model.logit_shape or has_lanes):
        return partial(design.gram, curvature.total)
    logits, stored = (side * size // design.width for side in design.matrix.shape)
    count = min(stored, plan.round_up(size, 2, 32))
    model, at_once = objective.model, Static(plan.products_at_once(logits, count, has_lanes))

    def gram(basis: Array | None) -> Array:
        by_blocks = design.matrix.has_blocks and model.coupled and not has_lanes
        if basis is None and xp.on_host and by_blocks:
            # Ten times as quick as the products, which a trace has to hold in any case.
            return _by_parameter(objective.data_hessian(curvature, None))
        vectors = design.widen(xp.eye(size) if basis is None else basis)
        vectors = xp.concatenate([vectors, xp.zeros((stored, count - size))], 1)
        images = _products(model, at_once, design.matrix, curvature.factors, vectors).sums
        images = design.trim(images, 1)[:size]
        found = images if basis is None else xp.matmul(images, basis)
        return (found + found.T) / 2

    return gram


def with_matrices(gram: Gram, matrices: list[Array]) -> Gram:
    """With further parts of the Hessian."""

    def total(basis: Array | None) -> Array:
        parts = (m if basis is None else xp.cross(basis, xp.matmul(m, basis)) for m in matrices)
        return sum(parts, gram(basis))

    return total


def _by_parameter(by_class: Array) -> Array:
    """From the layout of `Objective.data_hessian` to that of `theta.ravel()`."""
    return by_class.swapaxes(0, 1).swapaxes(2, 3).reshape(math.prod(by_class.shape[:2]), -1)


@kernel
def _products(model: Model, at_once: Static, matrix: Matrix, factors: Any, vectors: Array) -> Found:
    def product(vector: Array) -> Array:
        direction = vector.reshape(-1, *model.logit_shape)
        return matrix.sweep(direction, partial(respond_to_move, model), *factors)[1].ravel()

    # Equal batches, so that the pass is compiled once.
    batch = max(b for b in range(1, at_once.value + 1) if len(vectors) % b == 0)
    return Found(sums=lax.map(product, vectors.T, batch_size=batch if batch > 1 else None))


def _ridge(objective: Objective) -> Array:
    return objective.penalty.hessian_times(xp.ones(objective.shape)).ravel()


def pinned(matrix: Array, pins: Array | None, basis: Array | None = None) -> Array:
    """With a curvature of `pins` for each row's part that is common to softmax's classes."""
    if pins is None:
        return matrix
    vectors = xp.eye(len(matrix)) if basis is None else basis
    common = vectors.reshape(len(pins), -1, len(matrix)).sum(axis=1)
    return matrix + xp.cross(common, pins[:, None] * common) * (len(pins) / len(matrix))


def pins_for(model: Model, matrix: Array, kept: Array | None = None) -> Array | None:
    """For the rows of which every class is `kept`. At the least curvature, all keep digits."""
    if not model.coupled:
        return None
    diagonal = xp.diagonal(matrix).reshape(-1, *model.logit_shape)
    least = xp.where(diagonal > 0, diagonal, np.inf).min(axis=1)
    return xp.where((least < np.inf) & (True if kept is None else kept.all(axis=1)), least, 0)


def whiten_hessian(
    objective: Objective, gram: Gram, kept: Array | None = None, refines: bool = True
) -> Whitening:
    """With the penalty's part, and for the `kept` parameters alone."""
    first = gram(None) if objective.model.coupled or not refines else None
    pins = None if first is None else pins_for(objective.model, first, kept)
    mask, ridge = None, _ridge(objective)
    if kept is not None:
        mask, ridge = 1.0 * kept.ravel(), xp.where(kept.ravel(), ridge, 1)

    def restrict(matrix: Array) -> Array:
        return pinned(matrix, pins) if mask is None else pinned(matrix, pins) * mask * mask[:, None]

    def in_basis(basis: Array | None) -> Array:
        if basis is None:
            return restrict(gram(None))
        basis = basis if mask is None else mask[:, None] * basis
        return pinned(gram(basis), pins, basis)

    draft = None if first is None else restrict(first)
    classes = objective.shape[1] if objective.model.coupled else 1
    found = whiten(in_basis if refines else None, ridge, draft, _ALIASED_EPSILONS, classes)
    return found if mask is None else found._replace(vectors=mask[:, None] * found.vectors)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WholeHessian(Preconditioner):
    """For kinks and bounds, where it is factored anew for each set of open parameters."""

    centre: Centring
    matrix: Array

    def diagonal(self, shape: tuple[int, ...]) -> Array:
        return xp.diagonal(self.matrix).reshape(shape)

    def within(self, open: Array | None) -> Factor:
        matrix = pinned(self.matrix, pins_for(self.centre.model, self.matrix, open))
        if open is not None:
            matrix = matrix * open.ravel() * open.ravel()[:, None]
        factor, damping = least_damped(matrix)
        flat = damping * xp.inner(xp.diagonal(matrix), (factor**2).sum(axis=1))
        too_many = flat > _FLAT_COLUMNS * math.prod(self.centre.model.logit_shape)
        factor = only_if(too_many, lambda m: inverse_factor(m, _WIDE_DAMPING)[0], matrix, factor)
        return Factor(self.centre, factor, EXACT_TRUST)


def exact(objective: Objective, has_lanes: bool = False) -> Builder:
    def build(point: Point) -> Preconditioner:
        def of_data(basis: Array | None) -> Array:
            if basis is None and objective.sums == "hessian":
                return _by_parameter(point.sums.hessian)
            return data_gram(objective, objective.curvature_at(point), has_lanes)(basis)

        gram = with_matrices(of_data, [term.matrix(point.theta) for term in objective.smooth_terms])
        if objective.smooth:
            return Factor(objective.centre, whiten_hessian(objective, gram).vectors, EXACT_TRUST)
        return WholeHessian(objective.centre, gram(None) + diagonal_matrix(_ridge(objective)))

    return build
