"""The test for separation: a direction that fits some rows better for ever and none worse.

Large margins alone prove nothing. The candidates are the fit itself and its Newton step. Each is
projected so that it leaves the rows that are not yet saturated unchanged, and it counts only if it
then harms no row. So a report of separation is always backed by a direction that shows it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.execution.blocks import Totals, row_map, row_totals
from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import FALSE, TRUE, along_rows, by_row, inner, integer
from jaxlogit._src.numerics.linear_cg import Progress, conjugate_gradients, least_residual
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.problem.rows import Rows, curvature_of_rows

SATURATED_MARGIN = 4.6  # odds of 100 to 1
_ROUNDS = 6
"""Each round holds the rows that the last has harmed. The limit caps passes on other data."""
_LEAST_LIFT = 1.0
"""A projection that leaves no row this many logits of gain has left nothing but rounding."""
_LEAST_GAIN = 1e-3
"""A row that was held gains far fewer logits than this, and a free saturated row far more."""


class _Search(NamedTuple):
    direction: Array
    follows_step: Array
    rounds: Array
    found: Array
    searching: Array


def separating_rows(objective: Objective, theta: Array, step: Array, wanted: Array) -> Array:
    """The rows of `theta` that a separating direction uses: none, if none is found."""
    has_free_intercept = objective.design.intercept and objective.first_separating_row == 0
    may_be_free = has_free_intercept or not objective.penalty.on_every_feature
    if not (objective.can_separate and may_be_free):
        return jnp.zeros(len(theta), bool)
    return by_row(separating_direction(objective, theta, step, wanted) != 0)


def separating_direction(objective: Objective, theta: Array, step: Array, wanted: Array) -> Array:
    """A separating direction in the working parameters, or zeros if none is found."""
    nothing = jnp.zeros_like(theta)
    wanted &= _unpenalized(objective)[objective.first_separating_row :].any()
    wanted &= objective.model._may_separate(objective.summary.labels)

    def search() -> Array:
        return call(_search, objective, theta, step, wanted, like=nothing, x64=objective.wide)

    return only_if(wanted, search, nothing)


def _unpenalized(objective: Objective) -> Array:
    """A quadratic penalty may leave a combination free, though it has every row."""
    others = [term for term in objective.terms if not term.penalty.quadratic]
    return objective.penalty.unpenalized & ~objective.held_by(others)


def _search(_: Lanes, objective: Objective, theta: Array, step: Array, wanted: Array) -> Array:
    objective, theta, step = widened((objective, theta, step))
    design, model, rows = objective.design, objective.model, objective.rows
    lower, upper = objective.penalty.box(theta)
    # A bound on the side that a coefficient has gone to keeps it finite.
    free = along_rows(_unpenalized(objective), theta) & jnp.isinf(
        jnp.where(theta > 0, upper, lower)
    )
    # The share of a direction's effect that may be the rounding of X.
    precision = max(100 * objective.resolution, 1e-9)
    logits = objective.logits_at(theta)
    # Every row counts alike in this, or the projection would drift where all are saturated.
    squares = along_rows(objective.typical_squares(), theta) + _quadratic_diagonal(objective)
    scaling = free / jnp.where(squares > 0, squares, 1 / objective.n_rows)

    def project(direction: Array, held: Array, steps: Array) -> Array:
        """`direction`, less the part that moves the `held` rows."""
        curvature = curvature_of_rows(model, held, rows, type(model)._held_curvature)

        def operator(v: Array) -> Array:
            return free * (objective.data_hessian_times(curvature, v) + _bend(objective, v))

        def unfinished(progress: Progress) -> Array:
            # No cell of the working matrix is much above 2.
            lifts = 4 * jnp.abs(direction - progress.solution).sum() > _LEAST_LIFT
            enough = max((precision / 1e4) ** 2, least_residual())
            return lifts & (progress.remaining > enough * progress.decrease)

        def precondition(r: Array) -> Array:
            return free * objective.centre(scaling * objective.centre(r))

        moves = operator(direction)
        return (
            direction
            - conjugate_gradients(operator, moves, precondition, unfinished, steps).solution
        )

    def attempt(search: _Search) -> _Search:
        # The first round tries the fit itself, and the second holds only the unsaturated rows.
        projects, holds_harmed = search.rounds > 0, search.rounds > 1
        least = jnp.where(holds_harmed, _LEAST_GAIN, -np.inf)
        held = _holding_logits(model, rows.y, logits, design.times(search.direction), least)
        # Rounding makes conjugate gradients take a few times the steps that would do in theory.
        steps = jnp.where(projects & search.searching, min(10 * objective.size, 500), 0)
        direction = project(search.direction, held, steps)
        # Without this, rounding left in other columns could hide the harm that a real one does.
        size = by_row(jnp.abs(direction))
        size = jnp.where((size < 10 * precision * size.max()) & projects, 0, size)
        direction = jnp.where(along_rows(size > 0, direction), direction, 0)
        slack = design.times(jnp.where(projects, precision * size, 0), jnp.abs)
        lift, harms = _effect(model, rows, design.times(direction), slack, objective.present).maxima
        allowed = (direction == 0) | jnp.isinf(jnp.where(direction > 0, upper, lower))
        bend = inner(direction, _bend(objective, direction))
        flat = bend <= objective.resolution * inner(direction**2, _quadratic_diagonal(objective))
        lifts = lift > _LEAST_LIFT
        found = lifts & ~harms & allowed.all() & flat
        more = ~found & lifts & (search.rounds < _ROUNDS)
        after = _Search(direction, search.follows_step, search.rounds + 1, found, more)
        # Along a separating direction, a Newton step gains about one logit.
        afresh = _Search(10 * _LEAST_LIFT * free * step, TRUE, integer(1), found, TRUE)
        return select(found | more | search.follows_step, after, afresh)

    start = _Search(free * objective.centre(theta), FALSE, integer(0), FALSE, wanted)
    search = lax.while_loop(lambda search: search.searching, attempt, start)
    return jnp.where(search.found, search.direction, 0)


def _bend(objective: Objective, v: Array) -> Any:
    return sum(term.hessian_times(v, v) for term in objective.quadratic_terms)


def _quadratic_diagonal(objective: Objective) -> Any:
    return sum(term.diagonal(jnp.zeros(objective.shape)) for term in objective.quadratic_terms)


@row_map
def _holding_logits(model: Model, y: Array, z: Array, dz: Array, least_gain: Array) -> Array:
    """A held row needs curvature to be held by, however saturated it is. Others get none."""
    margins = model._certainty(z, model._targets(y))
    held = (margins < SATURATED_MARGIN) | (model._margins(dz, model._targets(y)) < least_gain)
    return jnp.where(held, -jnp.clip(margins, -SATURATED_MARGIN, SATURATED_MARGIN), -1e4)


@row_totals
def _effect(model: Model, rows: Rows, dz: Array, slack: Array, present: ArrayLike) -> Totals:
    """The most that a move of the logits lifts a row, and whether it harms any."""
    # A class without rows is no separation of those that have some.
    counts = along_rows(rows.weights > 0, dz) & present
    gains = jnp.where(counts, model._margins(dz, model._targets(rows.y)), 0)
    slack = along_rows(slack, gains)
    # A long move along aliased columns seems to lift rows by its rounding, which also hides harm.
    return Totals(maxima=((gains - 10 * slack).max(), (gains < -slack).any()))
