"""The information at the optimum, or at parameters that the user brings."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.derivatives.implicit import with_derivatives
from jaxlogit._src.execution.control import select
from jaxlogit._src.inference import aliasing, information
from jaxlogit._src.inference.information import Information
from jaxlogit._src.inference.limit import Limit, find_limit
from jaxlogit._src.numerics.arrays import FALSE, TRUE, along_rows, as_float
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.results import Params, Result, Status
from jaxlogit._src.stages.solving import Causes, Controls, solve
from jaxlogit._src.stopping.optimality import is_optimum
from jaxlogit._src.stopping.separation import separating_rows

_MAX_POLISHING_STEPS = 50
"""A backstop: from a solved point Newton's method takes two, or on separated data a few dozen."""


def without_columns(inputs: Inputs, aliased: Array) -> Inputs:
    """They become zeros, with a ridge that keeps the Hessian regular."""
    design = inputs.X
    return inputs._replace(X=design.masked(~aliased), l2=as_float(aliased[int(design.intercept) :]))


def fixed_if_invalid(inputs: Inputs, result: Result) -> Inputs:
    """An invalid lane must pass no NaN to the gradient of what lanes share. X would be copied."""
    rest, valid = inputs._replace(X=None), result.status != Status.INVALID_INPUT.value
    return select(valid, rest, lax.stop_gradient(rest))._replace(X=inputs.X)


def at_optimum(
    settings: Settings, inputs: Inputs, controls: Controls
) -> tuple[Information, Result, Causes]:
    """Fit without the aliased columns, and go on to the dtype's precision."""
    plain = replace(settings, firth=False)
    *_, basis = aliasing.compare_columns(settings.model, inputs)
    aliased = aliasing.unused(basis)
    inputs = without_columns(inputs, aliased)
    if (init := floats(controls.init)) is not None:
        coef = init.coef * along_rows(~aliased[int(settings.intercept) :], init.coef)
        controls = controls._replace(init=replace(init, coef=coef))
    minimized = lax.stop_gradient(inputs).objective(settings)
    result, causes = solve(settings, minimized, controls, precise=controls.solver is None)
    if controls.solver is not None:
        default = replace(settings, own_units=False, max_iter=_MAX_POLISHING_STEPS)
        polished, more = solve(default, minimized, Controls(init=result.params), precise=True)
        near = (result.status != Status.MAX_ITER.value) & (polished.status == result.status)
        near |= (result.status == Status.STALLED.value) & (polished.status < Status.DIVERGED.value)
        result = select(near, replace(result, params=polished.params, loss=polished.loss), result)
        causes = causes._replace(theta=jnp.where(near, more.theta, causes.theta))
    theta, separated = causes.theta, result.status == Status.SEPARATED.value
    aliased = _extended(minimized, aliased)
    limit = find_limit(minimized, theta, minimized.logits_at(theta), aliased, separated)
    result = with_derivatives(settings, result, causes, inputs)

    # The working parameters have digits that the user's intercept may lack.
    objective = fixed_if_invalid(inputs, result).objective(plain)
    tracked = objective.from_tree(result.params)
    theta = theta + (tracked - lax.stop_gradient(tracked))
    return _information(objective, theta, limit, aliased), result, causes


def at_params(settings: Settings, inputs: Inputs, params: Params) -> tuple[Information, Array]:
    """With whether they are the optimum, or for separated data that of the limit."""
    visible, shares, basis = aliasing.compare_columns(settings.model, inputs)
    design, aliased = inputs.X, aliasing.unused(basis)
    minimized = inputs.objective(settings)
    theta = minimized.from_tree(params)
    own = aliasing.reassign(theta[: design.width], visible, shares, basis)
    objective = without_columns(inputs, aliased).objective(replace(settings, firth=False))
    theta, aliased = jnp.concatenate([own, theta[design.width :]]), _extended(objective, aliased)
    fixed, fixed_theta = lax.stop_gradient((objective, theta))
    separated = FALSE
    if not settings.firth:
        separated = separating_rows(fixed, fixed_theta, 0 * fixed_theta, TRUE).any()
        separated |= fixed.has_empty_class()
    limit = find_limit(fixed, fixed_theta, fixed.logits_at(fixed_theta), aliased, separated)
    info = _information(objective, theta, limit, aliased)
    factor = jax.vmap(lambda column: information.unflatten(column, theta.shape).ravel(), 1, 1)
    return info, is_optimum(limit.objective(minimized), params, factor(info.factor))


def _extended(objective: Objective, aliased: Array) -> Array:
    """A restated problem may have more columns, of which it has emptied any that it cannot use."""
    if len(aliased) == objective.design.width:
        return aliased
    sizes = objective.design.moments(objective.rows.weights)[2]
    return jnp.concatenate([aliased, sizes[len(aliased) :] == 0])


def _information(objective: Objective, theta: Array, limit: Limit, aliased: Array) -> Information:
    objective = limit.objective(objective)
    logits = objective.logits_at(theta)
    factor = information.refined_factor(objective, theta + limit.stretch, logits, limit.factor)
    return Information(objective, theta, logits, factor, aliased, limit.flat)
