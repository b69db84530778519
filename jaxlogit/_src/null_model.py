"""The null model, which has intercepts and no features."""

from dataclasses import replace

from jax import Array

from jaxlogit._src.derivatives.implicit import with_derivatives
from jaxlogit._src.numerics.arrays import real
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.stages.solving import Controls, solve

_MAX_ITER = 200
"""This is only a safeguard: Newton's method needs a handful of steps for intercepts alone."""


def null_theta(settings: Settings, inputs: Inputs, objective: Objective) -> Array:
    """The optimal parameters of the null model, in the coordinates of `objective`.

    They are found by a fit where there is no closed form: with an offset, with a penalty on the
    intercept, and for some models.
    """
    theta = Objective.base_rate(objective)
    is_plain = inputs.offset is None and inputs.intercept_l2 is None
    if (is_plain and settings.model._starts_at_optimum) or not settings.intercept:
        return theta
    plain = Settings(
        settings.model,
        True,
        settings.platform,
        _MAX_ITER,
        balanced=settings.balanced,
        wide=settings.wide,
    )
    rows = inputs.y, inputs.weights, inputs.offset
    alone = Inputs(inputs.X.intercept_only(), *rows, real(0), class_weight=inputs.class_weight)
    alone = alone._replace(intercept_l2=inputs.intercept_l2)
    result = with_derivatives(plain, *solve(plain, alone.objective(plain), Controls()), alone)
    return objective.from_tree(replace(objective.params(theta), intercept=result.params.intercept))
