"""Whole Newton steps in one kernel, for small, well-behaved binary fits on a CPU.

Such a fit would spend most of its time on safeguards and on launches. This attempt has neither. It
converges only at a well-conditioned optimum, and any other problem is then fitted afresh.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.arrays import epsilon
from jaxlogit._src.basics.model import Model
from jaxlogit._src.curvature.factored import has_digits
from jaxlogit._src.design.whitening import inverse_factor
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import TINY
from jaxlogit._src.execution.running import aligned_zeros
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Rows, add_offset
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.driver import Outcome, Search, drive
from jaxlogit._src.stopping.verdict import Verdict

MAX_STEPS = 12
"""From the base rate, a problem that needs more is near separation."""


class NewtonSystem(NamedTuple):
    """At one point."""

    value: Array
    step: Array
    gain: Array
    factor: Array
    """Of the inverse Hessian."""
    inflation: Array
    """The largest of the columns' variance inflation factors."""


class _Table(NamedTuple):
    """Stored column by column, in blocks of rows, a narrow table fills the vector registers."""

    model: Model
    columns: Array
    rows: Rows
    blocks: Any
    """How many are in use, so that one kernel serves all row counts. None if there is only one."""
    l2: Array

    def newton_system(self, point: Point) -> NewtonSystem:
        def add_block(index: Any, sums: Any) -> Any:
            columns, (weights, y, offset) = jax.tree.map(lambda a: a[index], self[1:3])
            z = add_offset(xp.matmul(point.theta, columns), offset)
            gradient = xp.matmul(columns, weights * self.model.slope(z, y))
            hessian = xp.matmul(columns * (weights * self.model.curvature(z, y)), columns.T)
            return jax.tree.map(
                jnp.add, sums, (jnp.sum(weights * self.model.loss(z, y)), gradient, hessian)
            )

        ridge = self.l2 * point.theta
        sums = xp.inner(ridge, point.theta) / 2, ridge, jnp.diag(self.l2)
        one = self.blocks is None
        value, gradient, hessian = (
            add_block(0, sums) if one else lax.fori_loop(0, self.blocks, add_block, sums)
        )
        factor = inverse_factor(hessian, 0)[0]
        whitened, inflation = (
            xp.cross(factor, gradient),
            jnp.diagonal(hessian) * (factor**2).sum(axis=1),
        )
        step, gain = -xp.matmul(factor, whitened), xp.inner(whitened, whitened) / 2
        return NewtonSystem(
            value, step, gain, factor, jnp.where(inflation > 0, inflation, jnp.inf).max()
        )


@dataclass(frozen=True)
class _WholeSteps(Solver):
    hessian = "cholesky"

    def step(self, problem: Problem, point: Point, state: Any, preconditioner: Any) -> Step:
        return Step(point._replace(theta=point.theta + preconditioner.step), state, np.True_)


class _SmallStep(NamedTuple):
    """The judge: the Newton step moves no logit by more than `tol`.

    The probabilities that it predicts then lie inside (0, 1) and balance the labels, which
    separated data does not allow, and the gap is at most `tol**2 / 8`.
    """

    tol: Array
    reach: Array
    """Each column's largest size."""
    shift: Array

    def goal(self, point: Point) -> Array:
        return self.tol

    def blank(self, point: Point) -> Verdict:
        zero, square = xp.real(0), xp.zeros((len(point.theta),) * 2)
        system = NewtonSystem(zero, xp.zeros_like(point.theta), zero, square, zero)
        return Verdict.unexamined(point)._replace(evidence=system)

    def estimate(self, problem: Any, point: Point, system: NewtonSystem, cautious: bool) -> Array:
        return xp.inner(self.reach, xp.abs(system.step))

    def examine(self, problem: Any, point: Point, system: NewtonSystem, wanted: Any) -> Verdict:
        small = self.estimate(problem, point, system, False) <= self.tol
        rounding = epsilon() * xp.inner(self.reach + self.shift, xp.abs(point.theta))
        solved = (
            small & has_digits(system.inflation * len(self.reach)) & (rounding <= allowed_move())
        )
        return Verdict.unexamined(point)._replace(
            gap=system.gain,
            solved=solved,
            finished=small,
            last_step=system.step,
            gain=system.gain,
            evidence=system,
        )


def allowed_move() -> float:
    """Its square is within every default `tol`, and the step itself leaves only rounding."""
    return 3 * epsilon() ** 0.5


@partial(kernel, cache=TINY)
def _steps(table: _Table, theta: Array, tol: Array, shift: Array, valid: Array) -> Found:
    judge = _SmallStep(tol, jnp.abs(table.columns).max(axis=(0, 2)), shift)
    search, start = Search(table, judge, _WholeSteps(), MAX_STEPS), Point(theta, xp.real(0), theta)  # type: ignore[arg-type]
    return Found(sums=drive(search, table.newton_system, start, valid))  # type: ignore[arg-type]


def applies(objective: Objective, max_iter: int) -> bool:
    design, binary = objective.design, objective.model.logistic and len(objective.shape) == 1
    small = plan.tries_plain_newton(design.n_rows, design.width, objective.platform, xp.on_host)
    return (
        binary
        and small
        and objective.is_plain
        and objective.smooth
        and design.matrix.can_take_rows
        and max_iter >= MAX_STEPS
    )


def attempt(objective: Objective, theta: Array, tol: float) -> Outcome:
    """Its `evidence` is the last `NewtonSystem`."""
    design, matrix = objective.design, objective.design.matrix
    if xp.on_host:
        count, length = plan.NEWTON_BLOCKS
        used = -(-design.n_rows // length)

        def in_blocks(a: Any) -> np.ndarray:
            whole = aligned_zeros((count, *a.shape[1:], length))
            for block, start in zip(whole, range(0, used * length, length), strict=False):
                part = np.asarray(a)[start : start + length].T
                block[..., : part.shape[-1]] = part
            return whole

        columns, rows = jax.tree.map(in_blocks, (matrix.X, objective.rows))
    else:
        columns, used = lax.optimization_barrier(matrix.X.T)[None], None
        rows = jax.tree.map(lambda a: a[None], objective.rows)
    # A penalty gives the columns of padding a curvature.
    l2 = design.widen(objective.penalty.l2) + (xp.arange(matrix.shape[1]) >= design.width)
    table = _Table(objective.model, columns, rows, used, l2)
    shift = design.widen(design.per_column(xp.abs(design.shift * design.scale)))
    found = _steps(table, design.widen(theta), xp.real(tol), shift, objective.tally.valid).sums
    system = found.evidence._replace(factor=design.trim(found.evidence.factor, 0, 1))
    theta, value = xp.rounded(design.trim(found.theta)), system.value - system.gain
    return found._replace(
        theta=theta,
        value=value,
        rose=np.False_,
        separating=design.trim(found.separating),
        evidence=system,
    )
