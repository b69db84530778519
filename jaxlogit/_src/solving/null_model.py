"""The null model, which has intercepts and no features."""

from dataclasses import replace
from functools import partial

from jax import Array

from jaxlogit._src.execution.control import only_if
from jaxlogit._src.numerics.arrays import integer, real
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.solving.derivatives.implicit import with_derivatives
from jaxlogit._src.solving.stages.solving import Controls, solve

_MAX_ITER = 200
"""This is only a safeguard: Newton's method needs a handful of steps for intercepts alone."""


def null_theta(settings: Settings, inputs: Inputs, objective: Objective) -> Array:
    """The optimal parameters of the null model, in the coordinates of `objective`.

    They are found by a fit where there is no closed form: with an offset, with a penalty on the
    intercept, and for some models.
    """
    theta = Objective.base_rate(objective)
    if not settings.intercept:
        return theta
    fitted = partial(_fitted, settings, inputs, objective, theta)
    if inputs.intercept_l2 is not None or not settings.model._starts_at_optimum:
        return fitted()
    if inputs.offset is None:
        return theta
    # Padding may have filled in an offset of zeros.
    return fitted() if inputs.unpadded is None else only_if(inputs.offset.any(), fitted, theta)


def _fitted(settings: Settings, inputs: Inputs, objective: Objective, theta: Array) -> Array:
    own = Settings(
        settings.model,
        True,
        settings.platform,
        integer(_MAX_ITER),
        balanced=settings.balanced,
        summed=settings.summed,
        wide=settings.wide,
    )
    rows = inputs.y, inputs.weights, inputs.offset
    alone = Inputs(inputs.X.intercept_only(), *rows, real(0), class_weight=inputs.class_weight)
    alone = alone._replace(intercept_l2=inputs.intercept_l2)
    result = with_derivatives(own, *solve(own, alone.objective(own), Controls()), alone)
    return objective.from_tree(replace(objective.params(theta), intercept=result.params.intercept))
