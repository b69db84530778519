"""Turning the status of a fit into an error or a warning that names the cause and the remedy."""

from dataclasses import replace

import numpy as np
from jax.typing import ArrayLike

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.running import is_readable, platform_of
from jaxlogit._src.host.inputs.combinations import is_accepted
from jaxlogit._src.host.inputs.rounding import ENABLE_X64
from jaxlogit._src.host.inputs.warn import offered, warn
from jaxlogit._src.host.reports import culprits, diagnosis
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.models.base import Model, n_cuts
from jaxlogit._src.problem.results import (
    ConvergenceWarning,
    Params,
    Result,
    SeparationWarning,
    Status,
)
from jaxlogit._src.solving.solvers.base import Solver


def stall_remedy(cause: str, dtype: np.dtype, has_gap: bool = True) -> str:
    """Advice for a stalled fit, which starts with the `cause` if one was found."""
    remedies = offered(tol="raise `tol`") if has_gap else []
    if dtype == np.float32 and plan.has_float64(platform_of(())):
        remedies += offered(x64=ENABLE_X64, dtype="pass `X` as float64")
    options = " or ".join(remedies)
    if cause:
        return f"{cause} Or {options}." if options else cause
    return _sentence(options or "centre the columns, and drop any that are nearly collinear")


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def warn_unless_converged(
    result: Result, rose: ArrayLike, measure: str, has_rate: bool, cause: str = "",
    needs_solver: bool = False,
) -> None:  # fmt: skip
    """Warn of the failures that `fit` and `minimize` share.

    `measure` says in words what `result.gap` is, `rose` whether the objective increased, and
    `has_rate` whether the solver has a learning rate. If the call `needs_solver`, the default is
    not offered.
    """
    status, steps = int(result.status), int(result.n_iter)
    has_gap = bool(np.isfinite(result.gap))
    left = f"{measure} is about {float(result.gap):.2g}" if has_gap else f"{measure} has no bound"
    default = "" if needs_solver else ", or leave `solver=None`"
    lower_rate = f"The learning rate is too large: lower it{default}."
    if status == Status.DIVERGED:
        message = f"The objective stopped being finite after {steps} iterations. {lower_rate}"
    elif status == Status.MAX_ITER and has_rate and rose:
        message = f"The objective was rising when `max_iter` ({steps}) ran out. {lower_rate}"
    elif status == Status.MAX_ITER:
        remedy = f", change the learning rate or scale the columns{default}" if has_rate else ""
        message = f"Not solved after {steps} iterations: {left}. Raise `max_iter`{remedy}."
    elif status == Status.STALLED:
        remedy = stall_remedy(cause, result.loss.dtype, has_gap)
        message = f"Rounding in {result.loss.dtype} stopped progress where {left}. {remedy}"
    else:
        return
    warn(message, ConvergenceWarning)


def raise_invalid(model: Model, inputs: Inputs, names: list[str] | None) -> None:
    if is_readable(inputs):
        diagnosis.check_values(model, inputs, names)
    for instance in (inputs.penalty, model):
        if instance is not None and not instance._is_built_in:
            method = "loss" if instance is model else "value"
            name = type(model._reported if instance is model else instance).__name__
            raise ValueError(
                "The objective or its gradient is not finite at the start, which without `init` "
                f"has `coef` at zero. Check `{name}.{method}` there, and the "
                "fields that it reads. A penalty with a kink, as a norm has at zero, needs a "
                "`prox`."
            )
    raise ValueError(
        "The input cannot be fitted. Check that `X`, `y` and `init` are finite and do not "
        "overflow, that labels are in range, and that weights and penalties are zero or more."
    )


def warn_of_separation(
    settings: Settings, inputs: Inputs, params: Params, marked: AnyArray, names: list[str] | None,
    solver: Solver | None = None, sample: Inputs | None = None,
) -> None:  # fmt: skip
    """`marked` has the features along which the data separates. A stream passes a `sample`."""
    if settings.intercept and is_readable(inputs):
        diagnosis.check_two_classes(settings.model, inputs)
        if cause := diagnosis.empty_classes(settings.model, inputs):
            return warn(cause, SeparationWarning)
    if columns := culprits.describe(settings, sample or inputs, params, names, marked):
        takes_firth = is_accepted(replace(settings, firth=True), inputs, solver)
        remedies = offered(
            l2="add a penalty with `l2`",
            C="pass a finite `C`",
            firth="fit with `firth=True`" if takes_firth else "",
        ) or ["drop those columns, or merge their levels with others"]
    else:
        prior = "" if n_cuts(settings.model) else "add a penalty with `intercept_l2`"
        remedies = ["add rows with other labels", *offered(intercept_l2=prior)]
    warn(
        f"The data is separated along {columns or 'the intercept'}, so no finite optimum "
        "exists. The parameters predict well, but their sizes mean nothing. "
        + _sentence(", or ".join(remedies)),
        SeparationWarning,
    )
