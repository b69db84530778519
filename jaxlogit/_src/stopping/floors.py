"""Matrices that the lasting Hessian is known to exceed, from the cheapest to the tightest.

A floor `F` turns what is left of a gradient, `r`, into a bound: `r @ F^-1 @ r`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, divide
from jaxlogit._src.curvature.exact import data_gram, pinned, pins_for, whiten_hessian, with_matrices
from jaxlogit._src.design.design import take_rows
from jaxlogit._src.design.staging import pilot_rows
from jaxlogit._src.design.whitening import least_damped
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if, select, surely
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.stopping.survey import Survey, has_wild_cells

_SAFETY = 2.0
"""A factor's own rounding is a few percent, and it is counted on for only half its curvature."""
_NOISE_SHARE = 1 / 32
"""Of the gap to be shown. A floor in which the gradient's rounding takes more is too loose."""
_ALIASED_SLACK = 1e3
"""A column that is known to be aliased inherits the rounding of all that it is made of."""


class Floor(NamedTuple):
    """`F^-1` as a diagonal, a factor for the intercepts and a factor for everything, added up."""

    diagonal: Array
    intercepts: Array
    factor: Array | None
    common: Array | None
    """For softmax under L1 or bounds, the same for each row's mean over the classes."""
    noise: Array
    """The bound on the gradient's rounding."""
    bare: Array
    """Parameters that have no floor. Their gradient has to vanish to within its rounding."""
    covered: Array
    """The others are left where an L1 kink or a bound holds them."""

    def bound(self, r: Array) -> Array:
        total = xp.where(r == 0, 0, self.diagonal * r**2).sum()
        total += (xp.cross(self.intercepts, r[:1].ravel()) ** 2).sum()
        if self.factor is not None:
            total += (xp.cross(self.factor, r.ravel()) ** 2).sum()
        if self.common is not None:
            total += xp.where(self.common > 0, self.common * xp.class_mean(r) ** 2, 0).sum()
        return total


def best_floor(
    objective: Objective, survey: Survey, level: Array, movable: Array, has_lanes: bool,
    wanted: Any, bends: Callable[[], list[Array]] = list,
) -> Floor:  # fmt: skip
    """The cheapest that can show a gap of `level`. Only `movable` parameters need one.

    `bends` gives any further curvature of the penalties that lasts.
    """
    floor = _ridge_floor(objective, survey, level)

    def too_loose(floor: Floor) -> Array:
        return wanted & ((floor.bare & movable).any() | ~(floor.noise <= _NOISE_SHARE * level))

    can_factor = objective.can_factor_hessian(has_lanes)
    if can_factor and not surely(~too_loose(floor)):
        common = _common_floor(objective, survey, level, xp.zeros(objective.shape, bool))
        floor = floor._replace(factor=xp.zeros((objective.size,) * 2), common=common)
        design = objective.design
        samples = design.matrix.can_take_rows and plan.floors_on_pilot(
            design.n_rows, objective.size
        )
        for on_pilot in [True] * samples + [False]:

            def factored(survey: Survey, on_pilot: bool = on_pilot) -> Floor:
                return _gram_floor(objective, survey, level, movable, has_lanes, on_pilot, bends())

            floor = only_if(too_loose(floor), factored, survey, floor)

    def unless_blind(survey: Survey) -> Array:
        wild = along_rows(has_wild_cells(objective, survey), movable)
        return xp.where((wild & floor.bare).any(), np.inf, floor.noise)

    return floor._replace(
        noise=only_if(wanted & floor.bare.any(), unless_blind, survey, floor.noise)
    )


def _forgiven() -> float:
    """Without a floor, the squares of a gradient's entries may add up to this many roundings.

    That is room for some columns that are exact combinations of others, or in float64 for any
    number. It can hide a gap only where columns cancel to 1 part in 10,000, or in 100 million.
    """
    return 200 if float_dtype() == np.float32 else 1e8


def _forgiving(survey: Survey, level: Array) -> Array:
    return xp.where(survey.noise > 0, divide(level, _forgiven() * survey.noise), np.inf)


def _ridge_floor(objective: Objective, survey: Survey, level: Array) -> Floor:
    """Half the ridge, and what its other half leaves of the intercepts' curvature."""
    design, ones = objective.design, xp.ones(objective.shape)
    feature = along_rows(design.per_column(1.0), ones) * ones > 0
    inverse = divide(2, objective.penalty.hessian_times(ones))
    # A ridge counts if the rounding that it lets through leaves seven eighths of the gap.
    strong = feature & (inverse > 0) & (inverse * survey.noise <= level / (8 * objective.size))
    weak = xp.minimum(xp.where(inverse > 0, inverse, np.inf), _forgiving(survey, level))
    inverse, bare = xp.where(strong, inverse, 0), feature & ~strong
    noise, k = xp.inner(inverse, survey.noise), objective.size // design.width

    factor = xp.zeros((k, k))
    if design.intercept:
        coupling = 1 + xp.inner(inverse, survey.squares) / k
        matrix = pinned(survey.intercepts, pins_for(objective.model, survey.intercepts))
        factor, damping = least_damped(matrix)
        hidden = damping * xp.inner(xp.diagonal(matrix), (factor**2).sum(axis=1))
        factor = factor * xp.sqrt(_SAFETY * coupling)
        noise += xp.inner(survey.noise[:1].ravel(), (factor**2).sum(axis=1))
        # Where the damping supplies much of a direction's curvature, the floor is not the data's.
        noise = xp.where((hidden < 0.25) & (xp.diagonal(matrix) > 0).all(), noise, np.inf)
    diagonal = xp.where(bare, weak, inverse)
    return Floor(diagonal, factor, None, None, noise, bare, ones > 0)


def _common_floor(
    objective: Objective, survey: Survey, level: Array, movable: Array
) -> Array | None:
    """The data has no curvature for a move of all classes together: only the ridge has."""
    if objective.centre.rows is None:
        return None
    k, l2 = objective.shape[1], objective.penalty.l2
    forgiving = divide(k * level, _forgiven() * xp.class_mean(survey.noise)[:, 0])
    inverse = xp.where(l2 > 0, xp.minimum(divide(k, l2), forgiving), forgiving)
    return xp.where(movable.all(axis=1) & ~objective.centre.rows, inverse, 0)[:, None]


def _gram_floor(
    objective: Objective, survey: Survey, level: Array, movable: Array, has_lanes: bool,
    on_pilot: bool, bends: list[Array],
) -> Floor:  # fmt: skip
    """The lasting Hessian itself, or the part of it that a few rows give."""
    lasting, part = survey.lasting, objective
    if on_pilot:
        rows: Any = pilot_rows(objective.design.n_rows)
        lasting = jax.tree.map(lambda a: take_rows(a, rows), lasting)
        part = objective.take(rows, xp.real(1))
    bends = [
        *bends,
        *(term.matrix(xp.zeros(objective.shape)) for term in objective.quadratic_terms),
    ]
    gram = with_matrices(data_gram(part, lasting, has_lanes), bends)
    found = whiten_hessian(objective, gram, None if objective.smooth else movable, not on_pilot)
    factor = found.vectors * _SAFETY**0.5
    unseen = ~(found.kept & (found.column_norms > 0)).reshape(objective.shape)
    effect = factor.reshape(*objective.shape, -1)
    if objective.model.coupled:  # the gradient has been `balanced`
        effect = effect - (survey.blame[:, :, None] * effect).sum(axis=1, keepdims=True)
    noise = xp.inner(survey.noise, (effect**2).sum(axis=-1))
    bare, k = unseen & movable, len(survey.intercepts)
    slack = xp.where(found.kept.reshape(objective.shape), 1, _ALIASED_SLACK)
    return Floor(
        xp.where(bare, _forgiving(survey, level) / slack, 0),
        xp.zeros((k, k)),
        factor,
        _common_floor(objective, survey, level, movable),
        select(found.resolved, noise, xp.real(np.inf)),
        bare,
        movable,
    )
