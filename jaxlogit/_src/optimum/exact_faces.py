"""The binary lasso and elastic net by Newton steps in float64, for plain fits of a modest X.

Such a fit has few columns in play, and would spend most of its time on launches and on allowing
for float32's rounding. Here each step solves the quadratic model exactly, and the verdict is the
duality gap itself. Whatever this attempt cannot show to be solved is then fitted afresh.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.basics.factorizations import inverse_cholesky
from jaxlogit._src.basics.types import Status
from jaxlogit._src.curvature.factored import has_digits
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.shortcut import allowed_move
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties import ElasticNet, kink_noise
from jaxlogit._src.solvers.driver import Outcome
from jaxlogit._src.stopping.certificate import GapCertificate

_MAX_STEPS = 200
"""A cold start at a weak penalty takes a few for each doubling of the columns in play."""
_MAX_FACES, _MAX_HALVINGS = 500, 20
"""At these limits the fit costs more than it would with safeguards."""
_DAMPING = 1e-8
"""Of the diagonal, for repeated columns and whole sets of dummies. Half of the digits remain."""
_NEAR = 0.97
"""A column whose gradient is this close to its penalty may enter, and each costs its square."""
_LEAST_ENTRANTS = 32
"""So many columns cost no more than the calls that handle them."""
_ROUGH_MOVE = 0.5
"""While columns wait to enter, a step that is surely downhill ends the round."""
_SLOW = 0.25
"""A step that is more than this share of the last has an outdated Hessian."""

Vector = Any


class _GivesUp(Exception):
    pass


class _Rows(NamedTuple):
    """At some logits, and weighted."""

    loss: float
    slope: Vector
    curvature: Vector


class _Lasso(NamedTuple):
    """The problem on some of the columns."""

    columns: Any
    penalty: ElasticNet
    weights: Vector
    y: Vector
    offset: Vector

    def on(self, chosen: Vector) -> "_Lasso":
        penalty = ElasticNet(self.penalty.l2[chosen], self.penalty.l1[chosen])
        return self._replace(columns=self.columns[chosen], penalty=penalty)

    def gradient(self, slope: Vector) -> Vector:
        """The data's, from the rows' slopes."""
        return self.columns @ slope

    def rows_at(self, theta: Vector) -> _Rows:
        z = theta @ self.columns + self.offset
        decay, positive = np.exp(-np.abs(z)), z > 0
        # The slope's limit is kept apart from the rest, so that a saturated row keeps its digits.
        smaller, limit = decay / (1 + decay), positive - self.y
        return _Rows(
            np.sum(self.weights * (np.log1p(decay) + limit * z)),
            self.weights * (limit + np.where(positive, -smaller, smaller)),
            self.weights * smaller / (1 + decay),
        )


class _Solution(NamedTuple):
    part: _Lasso
    chosen: Vector
    """The columns of `part`. The others have a gradient within their `l1`."""
    theta: Vector
    slope: Vector
    """Of each row: the dual point."""
    gradient: Vector
    """Of the chosen columns, by those slopes."""
    n_iter: int


def applies(objective: Objective) -> bool:
    """On the host, and without lanes."""
    design, penalty = objective.design, objective.penalty
    return (
        objective.model.logistic
        and len(objective.shape) == 1
        and objective.is_plain
        and penalty.l1 is not None
        and penalty.lower is None
        and design.matrix.can_take_rows
        and plan.solves_faces_exactly(design.n_rows, design.width, objective.platform)
    )


def attempt(
    objective: Objective, theta: Vector, judge: GapCertificate, max_iter: int
) -> Outcome | None:
    if not objective.tally.valid or objective.has_empty_class():
        return None
    n = objective.design.n_rows
    rows = (0.0 if a is None else np.asarray(a, float)[:n] for a in objective.rows)
    whole = _Lasso(objective.design.host_columns, objective.penalty, *rows)
    try:
        found = _search(whole, theta, min(max_iter, _MAX_STEPS))
    except _GivesUp:
        return None
    theta = xp.rounded(found.theta)
    reported = objective.from_tree(objective.rounded_params(theta)[0])
    value, gap = _duality_gap(found.part, reported[found.chosen], found.slope, found.gradient)
    reached = Outcome(
        theta, value, gap, np.int32(found.n_iter), np.int32(Status.CONVERGED), None, np.False_,
        xp.zeros(len(theta), bool),
    )  # fmt: skip
    return reached if gap <= judge.goal(reached) else None  # type: ignore[arg-type]


def _search(whole: _Lasso, theta: Vector, most_steps: int) -> _Solution:
    """On a growing set of columns, until none outside it would move."""
    l1, chosen = whole.penalty.l1, np.flatnonzero(theta)
    part, n_iter, rough = whole.on(chosen), 0, True
    slope = part.rows_at(theta[chosen]).slope
    while True:
        gradient = whole.gradient(slope)
        if not np.isfinite(gradient).all():
            raise _GivesUp
        pull = np.abs(gradient) / l1
        if not rough and not (np.delete(pull, chosen) > 1).any():
            return _Solution(part, chosen, theta, slope, gradient[chosen], n_iter)
        kept = (theta != 0) | (l1 == 0)
        entrants = np.flatnonzero((pull > _NEAR) & ~kept)
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        most = max(kept.sum(), _LEAST_ENTRANTS)
        kept[entrants[np.argsort(-pull[entrants])[:most]]] = True
        chosen, rough = np.flatnonzero(kept), (pull[~kept] > 1).any()
        if not plan.factors_in_numpy(len(slope), len(chosen)):
            raise _GivesUp
        part, enough = whole.on(chosen), _ROUGH_MOVE if rough else allowed_move() / 10
        found, slope, steps = _newton(part, theta[chosen], enough, most_steps - n_iter)
        theta, n_iter = xp.overwrite(np.zeros(len(l1)), chosen, found), n_iter + steps


def _newton(
    problem: _Lasso, theta: Vector, enough: float, most_steps: int
) -> tuple[Vector, Vector, int]:
    """Until no logit moves by more than `enough`. Also returns the rows' slopes, and the steps.

    Those slopes are the ones that the last step predicts, which balance the penalty exactly.
    """
    penalty, rows = problem.penalty, problem.rows_at(theta)
    inverse, last_move = None, np.inf
    for count in range(1, most_steps + 1):
        if inverse is None:
            curvature, last_move = rows.curvature, np.inf
            inverse = _inverse_hessian(problem, curvature)
        gradient = problem.gradient(rows.slope) + penalty.hessian_times(theta)
        target = _minimize_model(inverse, gradient, penalty.l1, theta)
        response = curvature * ((target - theta) @ problem.columns)
        # By the present curvature, this never gets small along a direction that separates.
        move = np.max(np.abs(response) / rows.curvature, initial=0, where=response != 0)
        if move <= enough:
            return target, rows.slope + response, count
        theta, rows = _backtrack(problem, theta, rows, target)
        if move > min(_SLOW * last_move, 1):
            inverse = None
        last_move = move
    raise _GivesUp


def _inverse_hessian(problem: _Lasso, curvature: Vector) -> Any:
    scaled, free = problem.columns * np.sqrt(curvature), problem.penalty.unpenalized
    hessian = scaled @ scaled.T
    own = hessian[np.ix_(free, free)]
    inflation = np.diagonal(own) @ (inverse_cholesky(own) ** 2).sum(axis=1)
    # Unpenalized columns that nearly cancel may hide a direction that separates.
    if not has_digits(inflation):
        raise _GivesUp
    np.fill_diagonal(hessian, np.diagonal(hessian) * (1 + _DAMPING * ~free) + problem.penalty.l2)
    factor = inverse_cholesky(hessian)
    if not np.isfinite(factor).all():
        raise _GivesUp
    return factor @ factor.T


def _minimize_model(inverse: Any, gradient: Vector, l1: Vector, theta: Vector) -> Vector:
    """Face by face, as Lawson and Hanson solve least squares with signs: always downhill."""
    entry, reached = l1 + kink_noise(l1), theta
    signs = np.sign(np.where(theta == 0, -gradient * (np.abs(gradient) > entry), theta))
    for _ in range(_MAX_FACES):
        held = (signs == 0) & (l1 > 0)
        # Only what vanishes at the optimum meets the inverse, so its rounding vanishes too.
        target, pull = theta - inverse @ (~held * (gradient + l1 * signs)), held * -gradient
        if held.any():
            rows = inverse[held]
            force = np.linalg.solve(rows[:, held], target[held])
            target, pull[held] = np.where(held, 0, target - force @ rows), pull[held] + force
        crossed, released = l1 * signs * target < 0, np.abs(pull) > entry
        if crossed.any():
            room = np.where(crossed, reached / (reached - target), np.inf)
            signs = np.where(room == room.min(), 0, signs)
            reached = np.where(room == room.min(), 0, reached + room.min() * (target - reached))
        elif released.any():
            reached, signs = target, np.where(released, np.sign(pull), signs)
        else:
            return target
    raise _GivesUp


def _backtrack(problem: _Lasso, theta: Vector, rows: _Rows, target: Vector) -> tuple[Vector, _Rows]:
    before = rows.loss + problem.penalty.value(theta)
    for _ in range(_MAX_HALVINGS):
        rows = problem.rows_at(target)
        # The last steps gain less than the sum's rounding.
        if rows.loss + problem.penalty.value(target) <= before * (1 + 1e-13):
            return target, rows
        target = (theta + target) / 2
    raise _GivesUp


def _duality_gap(part: _Lasso, theta: Vector, slope: Vector, gradient: Vector) -> tuple[Any, Any]:
    """The objective at `theta`, and its gap to the dual point that the rows' `slope` gives."""
    (l2, l1), rows = (part.penalty.l2, part.penalty.l1), part.rows_at(theta)
    shrink = np.max(divide(np.abs(gradient), l1), initial=1, where=l2 == 0)
    change, gradient = slope / shrink - rows.slope, gradient / shrink
    # Within this, the dual point's probabilities lie in [0, 1], and chi-squared bounds their cost.
    inside = (np.abs(change) <= rows.curvature).all()
    divergence = divide(change**2, rows.curvature).sum() if inside else np.inf
    conjugate = divide(np.maximum(np.abs(gradient) - l1, 0) ** 2, 2 * l2).sum()
    added = part.penalty.value(theta)
    return rows.loss + added, divergence + np.abs(added + conjugate + gradient @ theta)
