"""What the functions share that start from the parameters of a finished fit."""

from jax import Array

from jaxlogit._src.aliases import Bounds, Features, Labels, Numbers, Reduction
from jaxlogit._src.api import fitting
from jaxlogit._src.api.inference.ranges import check_values
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host.inputs import conversion
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.warn import offering
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.results import Params, bare
from jaxlogit._src.solving.stages.solving import Controls

NOT_OPTIMAL = "`params` is not the optimum for this data and these arguments."


def single_fit(params: Params) -> Params:
    params, batch = conversion.parameters(params)
    if batch:
        raise ValueError(f"`params` has lanes {batch}. Select one, or use `jax.vmap`.")
    return params


class FinishedFit:
    """The parameters of a `single_fit`, with the problem that the user says they solve."""

    def __init__(
        self, params: Params, X: Features, y: Numbers, *, weights: Numbers | None,
        offset: Numbers | None, fit_intercept: bool, l2: Numbers = 0.0, l1: Numbers | None = None,
        intercept_l2: Numbers = 0.0, penalty: Penalty | None = None, reduction: Reduction = "mean",
        standardize: bool = False, bounds: Bounds | None = None, strata: Labels | None = None,
        firth: bool = False,
    ) -> None:  # fmt: skip
        with offering():
            self.settings, self.inputs, _ = fitting.prepare(
                X, y, at=params, model=params.model, weights=weights, offset=offset,
                fit_intercept=fit_intercept, l2=l2, l1=l1, intercept_l2=intercept_l2,
                penalty=penalty, reduction=reduction, standardize=standardize, bounds=bounds,
                strata=strata, firth=firth,
            )  # fmt: skip
            conversion.matrix(self.inputs.X, features=len(params.coef))
        self.params, self.names = params, conversion.column_names(X)

    def job(self, *more: object) -> Job:
        """`Job.of` this problem. Its function finds the parameters as `controls.init`."""
        return Job.of(self.settings, self.inputs, Controls(init=bare(self.params)), *more)

    def require(self, *checks: tuple[Array, str]) -> None:
        """Raise the message of the first check that has failed, unless the checks are traced.

        A bad value in the data fails them too, so that is looked for first.
        """
        if not is_concrete([holds for holds, _ in checks]):
            return
        for holds, message in checks:
            if not holds:
                check_values(self.settings, self.inputs, self.names)
                raise ValueError(message)
