"""The test for separation in `jaxlogit._src.stopping.separation`, with nothing kept for each row.

Which rows are held follows from the fit and from the directions already tried, so every pass works
it out again. What the sample can settle costs no pass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.models import Softmax
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.stopping.separation import (
    MAX_PROJECTION_STEPS,
    ROUNDS,
    SATURATED_MARGIN,
    holding_curvature,
    label_leads,
    precision_of,
    row_sizes,
)
from jaxlogit._src.streaming.blocks import Totals, block_kernel
from jaxlogit._src.streaming.objective import StreamObjective

_SAMPLE_LIFT = 0.005
"""The sample is projected this far, because other rows may move much more than its own."""


class _Search(NamedTuple):
    theta: Array
    tried: Array
    """Directions that harmed some rows, which are held from then on. Unused places are zero."""


class _Effect(NamedTuple):
    """The most that a direction does to any row."""

    lift: Array
    harm: Array
    harm_beyond_rounding: Array
    slip: Array
    """Of a held row."""


def separating_rows(
    whole: StreamObjective, sample: StreamObjective, point: Point, preconditioner: Preconditioner
) -> Array:
    """The rows of `theta` that a separating direction uses: none, if none is found."""
    free = along_rows(whole.penalty.unpenalized, point.theta)
    nothing, precision = jnp.zeros(len(free), bool), precision_of(point.theta)
    if not free[int(whole.design.intercept) :].any():
        return nothing
    search = _Search(point.theta, jnp.zeros((ROUNDS, *point.theta.shape)))

    def effect(rows: StreamObjective, direction: Array) -> _Effect:
        return rows.over_rows(_effect, search, direction).maxima

    def project(rows: StreamObjective, direction: Array, least_lift: float) -> Array:
        def operator(v: Array) -> tuple[Array, None]:
            return free * rows.over_rows(_held_pull, search, v).sums if is_concrete(v) else v, None

        def unfinished(progress: Progress) -> Array:
            left = effect(rows, direction - progress.solution)
            return (left.lift > least_lift) & (left.slip > precision * left.lift / 10)

        def precondition(r: Array) -> Array:
            return free * preconditioner.solve(r)

        pull = operator(direction)[0]
        removed = conjugate_gradients(
            operator, pull, precondition, unfinished, MAX_PROJECTION_STEPS
        )
        return direction - removed.solution

    fitted = free * whole.centre(point.theta)
    if effect(sample, fitted).harm <= 0:
        found = effect(whole, fitted)
        if found.harm <= 0 and found.lift > SATURATED_MARGIN:
            return row_sizes(fitted) > 0
    # A direction that leaves all held rows alone leaves the sample's alone, and so survives this.
    if effect(whole, project(sample, fitted, _SAMPLE_LIFT)).lift <= 0.5:
        return nothing

    direction = fitted
    for attempt in range(ROUNDS):
        direction = project(whole, direction, 0.5)
        noise = row_sizes(direction) < 10 * precision * row_sizes(direction).max()
        direction = jnp.where(along_rows(noise, direction), 0, direction)
        found = effect(whole, direction)
        if not found.lift > 1:
            break
        if found.harm_beyond_rounding <= 0:
            return ~noise
        search = search._replace(tried=search.tried.at[attempt].set(direction))
    return nothing


def _gains(objective: Objective, direction: Array) -> Array:
    """How far `direction` puts each row's label ahead of each other class."""
    if objective.targets.ndim == 1 or isinstance(objective.model, Softmax):
        return label_leads(objective.targets, objective.design.times(direction))
    return jax.vmap(label_leads, 1, 1)(objective.targets, objective.design.times(direction))


def _real_harm(objective: Objective, direction: Array) -> Array:
    gains = _gains(objective, direction)
    rounding = precision_of(direction) * objective.design.times(row_sizes(direction), jnp.abs)
    return -gains - along_rows(rounding, gains)


def _held(objective: Objective, search: _Search) -> tuple[Array, Array]:
    def hold_harmed(index: Array, held: Array) -> Array:
        return held | (_real_harm(objective, search.tried[index]) > 0)

    margins = _gains(objective, search.theta)
    count = jnp.any(search.tried.reshape(ROUNDS, -1) != 0, axis=1).sum()
    return lax.fori_loop(0, count, hold_harmed, margins < SATURATED_MARGIN), margins


@block_kernel
def _held_pull(objective: Objective, search: _Search, direction: Array) -> Totals:
    curvature = holding_curvature(objective.model, *_held(objective, search))
    return Totals(objective.hessian_times(curvature, direction)[0])


@block_kernel
def _effect(objective: Objective, search: _Search, direction: Array) -> Totals:
    gains = _gains(objective, direction)
    slip = jnp.where(_held(objective, search)[0], jnp.abs(gains), 0)
    harm = _real_harm(objective, direction)
    return Totals(maxima=_Effect(gains.max(), -gains.min(), harm.max(), slip.max()))
