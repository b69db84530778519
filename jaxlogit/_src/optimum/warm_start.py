"""A start near the optimum of a large problem: from a sample of its rows, or by rough products."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import diagonal_matrix
from jaxlogit._src.curvature.exact import exact
from jaxlogit._src.curvature.factored import Factor
from jaxlogit._src.curvature.sampling import draw_rows, row_importance
from jaxlogit._src.design.whitening import inverse_factor
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import placeholder, select, while_loop
from jaxlogit._src.execution.kernels import cheap_row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.methods import choose_method
from jaxlogit._src.problem.deferred import BlockedObjective
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.driver import Search, Tick, drive
from jaxlogit._src.solvers.newton import Newton
from jaxlogit._src.stopping.verdict import Hopeful, TakenOnTrust

_MAX_STEPS = 8
"""A sample that Newton's method has not solved by then is a poor guide anyway."""
_ROUGH_GAP = 1e-5
"""As a share of 1 + J. TF32 keeps 11 bits of each coefficient, which costs about a tenth of it."""
_ROUGH_PATIENCE = 4
"""Steps that gain nothing, after which the products' rounding is taken to be the cause."""


class _Attempt(NamedTuple):
    point: Point
    tries_candidate: Any
    goes_on: Any


def starting_sample(objective: Objective, lanes_share_X: bool) -> Objective | None:
    """The objective on a few rows, with a weak prior, or None where that would save nothing."""
    design, at_hand = objective.design, objective.sample
    if not (objective.is_plain and objective.smooth):
        return None
    if at_hand is not None:
        saves = at_hand.design.n_rows < design.n_rows and not objective.model.quadratic
        return at_hand if saves and objective.default_method(False).hessian == "factored" else None
    size = plan.warm_start_rows(design.n_rows, objective.size)
    if not size or lanes_share_X or len(objective.shape) > 1 or not design.matrix.can_take_rows:
        return None
    mass = _favour(objective.rows.weights, row_importance(objective, size))
    # A prior worth less than a row keeps a rare dummy, which the sample may separate, in range.
    return with_prior(objective.take(*draw_rows(mass, size)), 0.1 / design.n_rows)


_favour = cheap_row_map(lambda weights, importance: weights * (1 + importance))


def with_prior(sample: Objective, l2: Any) -> Objective:
    l2 = sample.penalty.l2 + sample.design.per_column(l2)
    return replace(sample, penalty=replace(sample.penalty, l2=l2))


def approach(
    rough: Objective, theta: Array, max_iter: int, lanes_share_X: bool, tick: Tick
) -> tuple[Array, Any]:
    """As far as a `rough` objective can lead, and the steps that took. It gives no verdict."""
    rough = BlockedObjective.if_needed(rough)
    method = choose_method(rough, None, lanes_share_X)
    judge = Hopeful(xp.real(_ROUGH_GAP), _ROUGH_GAP)
    search = Search(
        rough, judge, method.solver, max_iter, first_round=method.first_round,
        patience=_ROUGH_PATIENCE,
    )  # fmt: skip
    outcome = drive(search, method.build, rough.evaluate(theta), rough.tally.valid, tick=tick)
    return outcome.theta, outcome.n_iter


def warm_start(objective: Objective, sample: Objective, theta: Array) -> Point:
    """The sample's optimum, unless it fits all the rows worse than `theta` fits the sample."""
    sample = sample.summing_hessian()

    def damped(point: Point) -> Factor:
        gram = sample.gram_at(point) + diagonal_matrix(sample.penalty.l2)
        # Damped enough to factor in float32 at the first try.
        return Factor(sample.centre, inverse_factor(gram, 1e-4)[0], 1.0)

    # Much closer than its own sampling error would be wasted.
    judge = TakenOnTrust(xp.real(1e-12), objective.size / (4 * sample.design.n_rows))
    first = sample.evaluate(theta)
    build = exact(sample) if sample.model.coupled else damped
    candidate = drive(Search(sample, judge, Newton(), _MAX_STEPS), build, first).theta

    def attempt(state: _Attempt) -> _Attempt:
        point = objective.evaluate(select(state.tries_candidate, candidate, theta))
        return _Attempt(point, np.False_, state.tries_candidate & ~(point.value < first.value))

    start = _Attempt(placeholder(objective.evaluate, theta), np.True_, np.True_)
    return while_loop(lambda state: state.goes_on, attempt, start).point
