"""The model that uses no feature."""

from jax import Array

from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.implicit import with_derivatives
from jaxlogit._src.optimum.solving import Controls, solve
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective

_MAX_ITER = 200


def null_theta(settings: Settings, inputs: Inputs, objective: Objective) -> Array:
    """Its optimum. Beside an offset, the intercept has no closed form."""
    theta = Objective.base_rate(objective)
    if inputs.offset is None or not settings.intercept:
        return theta
    plain = Settings(settings.model, True, settings.platform, _MAX_ITER)
    alone = Inputs(inputs.X.intercept_only(), inputs.y, inputs.weights, inputs.offset, xp.real(0))
    result = with_derivatives(plain, solve(plain, alone.objective(plain), Controls())[0], alone)
    return xp.concatenate([result.params.intercept[None], theta[1:]])
