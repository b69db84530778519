"""The information at the optimum, or at parameters that the user brings."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, epsilon
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.exact import exact
from jaxlogit._src.execution.control import select
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.inference import aliasing, information
from jaxlogit._src.inference.information import Information, InverseInformation
from jaxlogit._src.inference.limit import Limit, find_limit
from jaxlogit._src.optimum.implicit import with_derivatives
from jaxlogit._src.optimum.solving import Causes, Controls, solve
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.driver import Search, drive
from jaxlogit._src.stopping.certificate import default_tol
from jaxlogit._src.stopping.separation import separating_rows
from jaxlogit._src.stopping.verdict import TakenOnTrust

_MAX_POLISHING_STEPS = 30
"""A backstop: from a solved point, each step gains a digit or more."""


def at_optimum(
    settings: Settings, inputs: Inputs, controls: Controls
) -> tuple[Information, Result, Causes]:
    """Fit without the aliased columns, and go on to the dtype's precision."""
    plain = replace(settings, firth=False)
    *_, basis = aliasing.compare_columns(settings.model, inputs)
    aliased = aliasing.unused(basis)
    inputs = inputs._replace(X=inputs.X.masked(~aliased))
    if (init := floats(controls.init)) is not None:
        coef = init.coef * along_rows(~aliased[int(settings.intercept) :], init.coef)
        controls = controls._replace(init=replace(init, coef=coef))
    minimized = xp.stop_gradient(inputs).objective(settings)
    result, causes = solve(settings, minimized, controls)

    theta, separated = minimized.from_tree(result.params), result.status == Status.SEPARATED.value
    aliased = _extended(minimized, aliased)
    limit = find_limit(minimized, theta, minimized.logits_at(theta), aliased, separated)
    near = result.converged | separated | (result.status == Status.STALLED.value)
    # Float32 could only undo what float64 has finished.
    near &= separated | ~causes.in_float64
    remaining, judge = limit.objective(minimized), TakenOnTrust(xp.real(epsilon() ** 2 / 100))
    steps = _MAX_POLISHING_STEPS
    search = Search(remaining, judge, _Polish(), steps, first_round=steps, patience=1)
    found = drive(
        search, lambda _: InverseInformation(limit.factor), remaining.evaluate(theta), near
    )
    params, error = minimized.rounded_params(found.theta)
    # An intercept that cancels large means may round worse than the one that the verdict passed.
    harmless = ~result.converged | (error**2 < default_tol(minimized.design.n_rows) / 100)
    result = select(near & harmless, replace(result, params=params, loss=found.value), result)
    theta = select(near, found.theta, theta)
    result = with_derivatives(settings, result, causes, inputs)

    # The working parameters have digits that the user's intercept may lack.
    objective = inputs.objective(plain)
    tracked = objective.from_tree(result.params)
    theta = theta + (tracked - xp.stop_gradient(tracked))
    return _information(objective, theta, limit, aliased), result, causes


def at_params(settings: Settings, inputs: Inputs, params: Params) -> Information:
    visible, shares, basis = aliasing.compare_columns(settings.model, inputs)
    design, aliased = inputs.X, aliasing.unused(basis)
    theta = inputs.objective(replace(settings, firth=False)).from_tree(params)
    own = aliasing.reassign(theta[: design.width], visible, shares, basis)
    objective = inputs._replace(X=design.masked(~aliased)).objective(replace(settings, firth=False))
    theta, aliased = xp.concatenate([own, theta[design.width :]]), _extended(objective, aliased)
    fixed, fixed_theta = xp.stop_gradient((objective, theta))
    point = fixed.evaluate(fixed_theta)
    separated: Any = np.False_
    if not settings.firth:
        separated = separating_rows(fixed, point, exact(fixed)(point), np.True_).any()
        separated |= fixed.has_empty_class()
    limit = find_limit(fixed, fixed_theta, fixed.logits(point), aliased, separated)
    return _information(objective, theta, limit, aliased)


def _extended(objective: Objective, aliased: Array) -> Array:
    """A restated problem may have more columns, of which it has emptied any that it cannot use."""
    if len(aliased) == objective.design.width:
        return aliased
    sizes = objective.design.moments(objective.rows.weights)[2]
    return xp.concatenate([aliased, sizes[len(aliased) :] == 0])


def _information(objective: Objective, theta: Array, limit: Limit, aliased: Array) -> Information:
    objective = limit.objective(objective)
    logits = objective.logits_at(theta)
    factor = information.refined_factor(objective, theta + limit.stretch, logits, limit.factor)
    return Information(objective, theta, logits, factor, aliased, limit.flat)


@dataclass(frozen=True)
class _Polish(Solver):
    """Whole Newton steps from a solved point, for as long as they shrink the gap."""

    def step(
        self, problem: Problem, point: Point, state: Any, preconditioner: Preconditioner
    ) -> Step:
        def unfinished(progress: Progress) -> Array:
            # Three digits a step, so that two or three steps exhaust the dtype.
            return progress.remaining > 1e-6 * progress.decrease

        if problem.convex:
            step = preconditioner.solve(point.gradient)
        else:
            # Firth's prior has a curvature of its own, which the information leaves out.
            hessian = problem.hessian(point, problem.true_curvature_at(point))  # type: ignore
            solve = preconditioner.solve
            step = conjugate_gradients(hessian, point.gradient, solve, unfinished, 50).solution
        after = problem.evaluate(point.theta - step)
        # A gap that falls by under a fifth has reached its rounding.
        shrinks = preconditioner.bound(after.gradient) < 0.8 * preconditioner.bound(point.gradient)
        return Step(select(shrinks, after, point), state, shrinks)
