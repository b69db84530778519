"""The information at the optimum, or at parameters that the user brings."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import cross, epsilon, inner, select, zeros_like_result
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.models import add_offset
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.curvature.factored import factored
from jaxlogit._src.inference import aliasing, information
from jaxlogit._src.inference.information import Information
from jaxlogit._src.inference.limit import Limit, find_limit
from jaxlogit._src.optimum.implicit import with_derivatives
from jaxlogit._src.optimum.solving import Clues, Controls, Settings, solve
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.stopping.separation import separating_direction

_MAX_POLISHING_STEPS = 30


def at_optimum(
    settings: Settings, inputs: Inputs, controls: Controls
) -> tuple[Information, Result, Clues]:
    """Fit without the aliased columns, and go on to the dtype's precision."""
    design = inputs.design(settings.intercept)
    aliased = aliasing.unused(aliasing.column_basis(design, inputs.shares()))
    inputs, design = aliasing.without(aliased, inputs, design)
    if controls.init is not None:
        coef = (controls.init.coef.T * ~aliased[int(settings.intercept) :]).T
        controls = controls._replace(init=replace(controls.init, coef=coef))
    result, clues = solve(settings, inputs, controls)

    fixed, fixed_design = lax.stop_gradient((inputs, design))
    minimized = fixed.objective(settings.model, fixed_design, settings.firth)
    theta = minimized.from_tree(result.params)
    separated = result.status == Status.SEPARATED.value
    limit = find_limit(minimized, _logits(minimized, theta), aliased, separated)
    near = result.converged | separated | (result.status == Status.STALLED.value)
    point, gap = _polish(limit.objective(minimized), theta, limit.factor, near)
    polished = replace(result, params=minimized.params(point.theta), loss=point.value)
    polished = replace(polished, gap=jnp.where(result.converged, gap, result.gap))
    result = with_derivatives(settings, select(near, polished, result), inputs)

    # The working parameters have digits that the user's intercept may lack.
    objective = inputs.objective(settings.model, design)
    tracked = objective.from_tree(result.params)
    theta = point.theta + (tracked - lax.stop_gradient(tracked))
    return _information(objective, theta, limit, aliased), result, clues


def at_params(settings: Settings, inputs: Inputs, params: Params) -> Information:
    design, shares = inputs.design(settings.intercept), inputs.shares()
    basis = aliasing.column_basis(design, shares)
    aliased = aliasing.unused(basis)
    theta = aliasing.reassign(
        design.to_working(params.coef, params.intercept), design, shares, basis
    )
    inputs, design = aliasing.without(aliased, inputs, design)
    objective = inputs.objective(settings.model, design)

    fixed, fixed_theta = lax.stop_gradient((objective, theta))
    point, separated = fixed.evaluate(fixed_theta), jnp.zeros((), bool)
    if not settings.firth:
        separated = separating_direction(fixed, point, factored(fixed)(point), ~separated)[0]
        separated |= fixed.has_empty_class()
    return _information(
        objective, theta, find_limit(fixed, point.logits, aliased, separated), aliased
    )


def _logits(objective: Objective, theta: Array) -> Array:
    return add_offset(objective.design.times(theta), objective.offset)


def _information(objective: Objective, theta: Array, limit: Limit, aliased: Array) -> Information:
    objective = limit.objective(objective)
    logits = _logits(objective, theta)
    factor = information.refined_factor(objective, logits, limit.factor)
    return Information(objective, theta, logits, factor, aliased, limit.flat)


def _polish(
    objective: Objective, theta: Array, factor: Array, wanted: Array
) -> tuple[Point, Array]:
    """Newton steps from a solved point for as long as they shrink the gap, and that gap."""

    def precondition(r: Array) -> Array:
        return information.newton_step(objective, factor, r)

    def step_from(point: Point) -> Array:
        if objective.convex:
            return precondition(point.gradient)

        def unfinished(progress: Progress) -> Array:
            return progress.remaining > 1e-6 * progress.decrease

        # Firth's prior has a curvature of its own, which the information leaves out.
        hessian = objective.hessian(point)
        return conjugate_gradients(hessian, point.gradient, precondition, unfinished, 50).solution

    def attempt(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        best, least_gap, trial, steps = state
        point = objective.evaluate(trial)
        whitened = cross(factor, information.free_classes(point.gradient).ravel())
        gap = inner(whitened, whitened) / 2
        goes_on = wanted & (gap < 0.8 * least_gap) & (gap > epsilon(gap) ** 2 / 100)
        best, least_gap = select((gap < least_gap) | (steps == 0), (point, gap), (best, least_gap))
        steps = jnp.where(goes_on, steps + 1, _MAX_POLISHING_STEPS)
        return best, least_gap, trial - step_from(point), steps

    blank = zeros_like_result(objective.evaluate, theta)
    start = blank, blank.value + jnp.inf, theta, jnp.int32(0)
    return lax.while_loop(lambda state: state[3] < _MAX_POLISHING_STEPS, attempt, start)[:2]
