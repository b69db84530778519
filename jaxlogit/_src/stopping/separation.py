"""The test for separation: a direction that fits some rows better for ever and none worse.

Large margins alone prove nothing. The candidate is the fit itself, projected so that it leaves
the rows that are not yet saturated unchanged, and it counts only if it then harms no row. So a
verdict of separation is always backed by a direction that shows it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, by_row, epsilon
from jaxlogit._src.basics.linear_cg import Operator, Progress, conjugate_gradients
from jaxlogit._src.basics.model import Model
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.control import only_if, select, surely, where_needed, while_loop
from jaxlogit._src.execution.kernels import Found, cheap_kernel, cheap_row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Rows, curvature_of_rows

SATURATED_MARGIN = 4.6  # odds of 100 to 1
_ROUNDS = 6
_MAX_PROJECTION_STEPS = 100
"""These two cap the passes spent on data that is not separated."""
_LEAST_LIFT = 0.5
"""A projection that leaves no row this many logits of gain has left nothing but rounding."""
_SAMPLE_LIFT = 0.005
"""A sample is projected this far, because other rows may move much more than its own."""


class _Search(NamedTuple):
    direction: Array
    held: Array
    """For each row and class, whether the direction must leave its logit level with the label's."""
    rounds: Any
    found: Any
    searching: Any
    doubtful: Any = np.False_
    """A projection has lifted some rows and harmed others, which may be its own doing."""
    plain: Any = np.False_
    """The search has begun again, with no preconditioner."""


class _Effect(NamedTuple):
    """The most that a direction does to any row."""

    lift: Array
    slip: Array
    """Of a held row."""
    harms: Array


def _precision() -> float:
    """The share of a direction's effect that may be rounding."""
    return max(100 * epsilon(), 1e-9)


@dataclass(frozen=True)
class _Projector:
    objective: Objective
    margins: Array
    free: Array
    precondition: Operator

    def effect(self, direction: Array, held: Array, slack: Array | None = None) -> Found:
        """With the rows that are then held: those before, and any harmed by more than `slack`."""
        objective = self.objective
        moves = objective.design.times(direction)
        return _effect(objective.model, objective.rows, moves, held, slack, objective.present)

    def is_unpenalized(self, direction: Array) -> Any:
        """Whether it lies where the quadratic penalties are flat."""
        flat = np.True_
        for term in self.objective.quadratic_terms:
            size = xp.inner(direction, term.diagonal(direction) * direction)
            flat &= (
                xp.inner(direction, term.hessian_times(direction, direction)) <= epsilon() * size
            )
        return flat

    def project(
        self, direction: Array, held: Array, least_lift: float, steps: Any, plain: Any = np.False_
    ) -> Array:
        """`direction`, less the part that moves the `held` rows.

        The preconditioner lets it drift where all rows are saturated. A `plain` one does not.
        """
        objective, logits = self.objective, _holding_logits(held, self.margins)
        kind = "curvature" if objective.model.logistic else "held_curvature"
        curvature = curvature_of_rows(objective.model, logits, objective.rows, kind)

        def operator(v: Array) -> Array:
            bends = (term.hessian_times(v, v) for term in objective.quadratic_terms)
            return self.free * sum(bends, objective.data_hessian_times(curvature, v))

        def unfinished(progress: Progress) -> Array:
            rest = direction - progress.solution
            left = self.effect(rest, held).maxima
            moves = (left.slip > _precision() * left.lift / 10) | ~self.is_unpenalized(rest)
            return (left.lift > least_lift) & moves

        def precondition(r: Array) -> Array:
            return self.free * select(plain, self.objective.centre(r), self.precondition(r))

        moves = operator(direction)
        return (
            direction
            - conjugate_gradients(operator, moves, precondition, unfinished, steps).solution
        )


def separating_rows(
    objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Any
) -> Array:
    """The rows of `theta` that a separating direction uses: none, if none is found."""
    nothing = xp.zeros(len(point.theta), bool)
    has_intercept = objective.design.intercept and not objective.model.has_classes
    if not objective.can_separate or (objective.penalty.on_every_feature and not has_intercept):
        return nothing
    wanted &= _may_separate(objective, _unpenalized(objective))
    return only_if(wanted, lambda at: _search(objective, at, preconditioner), point, nothing)


def _unpenalized(objective: Objective) -> Array:
    """A quadratic penalty may leave a combination free, though it has every row."""
    others = [term for term in objective.terms if not term.penalty.quadratic]
    return objective.penalty.unpenalized & ~objective.held_by(others)


def _may_separate(objective: Objective, free: Array) -> Array:
    """A classifier's intercept alone separates only if a class is empty, which its tally shows."""
    return free[int(objective.design.intercept and objective.model.has_classes) :].any()


def _search(objective: Objective, point: Point, preconditioner: Preconditioner) -> Array:
    lower, upper = objective.penalty.box(point.theta)
    # A bound on the side that a coefficient has gone to keeps it finite.
    unbounded = xp.isinf(xp.where(point.theta > 0, upper, lower))
    free = along_rows(_unpenalized(objective), point.theta) & unbounded
    precondition = preconditioner.within(None if objective.smooth else free).solve
    fitted = free * objective.centre(point.theta)

    def on(rows: Objective, logits: Array) -> tuple[_Projector, Array]:
        margins = _margins(rows.model, rows.rows.y, logits)
        return _Projector(rows, margins, free, precondition), _unsaturated(margins)

    whole, held = on(objective, objective.logits(point))

    def attempt(search: _Search) -> _Search:
        first, direction, slack = search.rounds == 0, search.direction, None
        held = objective.unpack(search.held)
        if not surely(first):
            steps = ~first * _MAX_PROJECTION_STEPS
            direction = whole.project(direction, held, _LEAST_LIFT, steps, search.plain)
            # Without this, rounding left in other columns could hide the harm that a real one does.
            size = by_row(xp.abs(direction))
            noise = ~first & (size < 10 * _precision() * size.max())
            direction = xp.where(along_rows(noise, direction), 0, direction)
            slack = objective.design.times(xp.where(first | noise, 0, _precision() * size), jnp.abs)
        held, _, effect = whole.effect(direction, held, slack)
        lifts = effect.lift > xp.where(first, 0, 1)
        allowed = (direction == 0) | xp.isinf(xp.where(direction > 0, upper, lower))
        found = lifts & ~effect.harms & allowed.all() & whole.is_unpenalized(direction)
        more = ~found & lifts & (search.rounds < _ROUNDS)
        held = select(first, search.held, objective.pack(held))
        doubtful = search.doubtful | (more & ~first)
        after = _Search(direction, held, search.rounds + 1, found, more, doubtful, search.plain)
        afresh = start._replace(rounds=np.int32(1), searching=np.True_, plain=np.True_)
        return select(doubtful & ~(found | more | search.plain), afresh, after)

    searching = _may_separate(objective, free)
    if objective.sample is not None:
        # A direction that leaves all held rows alone leaves the sample's alone, and survives this.
        sample, its_held = on(objective.sample, objective.sample.logits_at(point.theta))
        left = sample.project(fitted, its_held, _SAMPLE_LIFT, _MAX_PROJECTION_STEPS)
        searching &= ~sample.effect(fitted, its_held).maxima.harms | (
            whole.effect(left, held).maxima.lift > _LEAST_LIFT
        )
    saturated = where_needed(
        searching, lambda: _saturates(objective.rows.weights, whole.margins).maxima, np.False_
    )
    start = _Search(fitted, objective.pack(held), np.int32(0), np.False_, saturated)
    search = while_loop(lambda search: search.searching, attempt, start)
    return search.found & by_row(search.direction != 0)


_margins = cheap_row_map(lambda model, y, z: model.certainty(z, model.targets(y)))
_unsaturated = cheap_row_map(lambda margins: margins < SATURATED_MARGIN)


@cheap_kernel
def _saturates(weights: Array, margins: Array) -> Found:
    return Found(maxima=(along_rows(weights > 0, margins) & (margins > SATURATED_MARGIN)).any())


@cheap_row_map
def _holding_logits(held: Array, margins: Array) -> Array:
    """A held row needs curvature to be held by, however saturated it is. Others get none."""
    return xp.where(held, -xp.clip(margins, -SATURATED_MARGIN, SATURATED_MARGIN), -1e4)


@cheap_kernel
def _effect(
    model: Model, rows: Rows, dz: Array, held: Array, slack: Array | None, present: Any
) -> Found:
    # A class without rows is no separation of those that have some.
    counts = along_rows(rows.weights > 0, dz) & present
    gains = xp.where(counts, model.margins(dz, model.targets(rows.y)), 0)
    blur = 0 if slack is None else along_rows(slack, gains)
    harmed = gains < -blur
    slip = xp.where(held, xp.abs(gains), 0).max()
    # A long move along aliased columns seems to lift rows by its rounding, which also hides harm.
    lift = (gains - 10 * blur).max()
    return Found(held | harmed, None, _Effect(lift, slip, harmed.any()))
