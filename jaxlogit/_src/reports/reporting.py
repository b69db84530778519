"""Turning the status of a fit into an error or a warning that names the cause and the remedy."""

import numpy as np
from jax.typing import ArrayLike

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.inputs.frames import describe_column
from jaxlogit._src.inputs.rounding import ENABLE_X64
from jaxlogit._src.inputs.warn import warn
from jaxlogit._src.models.base import Model
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.reports import diagnosis
from jaxlogit._src.results import ConvergenceWarning, Result, SeparationWarning, Status

_LOWER_RATE = "The learning rate is too large: lower it, or leave `solver=None`."


def stall_remedy(cause: str, dtype: np.dtype) -> str:
    """Advice for a stalled fit, which starts with the `cause` if one was found."""
    x64 = f" or {ENABLE_X64}" * (dtype == np.float32)
    return f"{cause} Or raise `tol`{x64}." if cause else f"Raise `tol`{x64}."


def warn_unless_converged(
    result: Result, rose: ArrayLike, measure: str, has_rate: bool, cause: str = ""
) -> None:
    """Warn of the failures that `fit` and `minimize` share.

    `measure` says in words what `result.gap` is, `rose` whether the objective increased, and
    `has_rate` whether the solver has a learning rate.
    """
    status, steps = int(result.status), int(result.n_iter)
    left = f"{measure} is about {float(result.gap):.2g}"
    if status == Status.DIVERGED:
        message = f"The objective stopped being finite after {steps} iterations. {_LOWER_RATE}"
    elif status == Status.MAX_ITER and has_rate and rose:
        message = f"The objective was rising when `max_iter` ({steps}) ran out. {_LOWER_RATE}"
    elif status == Status.MAX_ITER:
        remedy = ", change the learning rate, scale the columns or leave `solver=None`" * has_rate
        message = f"Not solved after {steps} iterations: {left}. Raise `max_iter`{remedy}."
    elif status == Status.STALLED:
        remedy = stall_remedy(cause, result.loss.dtype)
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
    model: Model, inputs: Inputs, separating: AnyArray, intercept: bool, names: list[str] | None
) -> None:
    """`separating` marks the features along which the data separates."""
    found = np.flatnonzero(separating)
    if intercept and is_readable(inputs):
        # A factor's columns sum to the intercept's, so the separating direction may use every
        # level except the one at fault. Levels with a single class are named instead.
        found = pure if (pure := diagnosis.levels_of_one_class(model, inputs)).size else found
        diagnosis.check_two_classes(model, inputs)
        if cause := diagnosis.empty_classes(model, inputs):
            return warn(cause, SeparationWarning)
    columns = [describe_column(int(index), names) for index in found]
    listed = ", ".join(columns[:10]) + f" and {len(columns) - 10} more" * (len(columns) > 10)
    remedy = "Add a penalty with `l2`" + ", or pass `firth=True`" * ("firth" in model._supports)
    if not columns:
        remedy = "A class may have no rows. Add a penalty with `intercept_l2`"
    warn(
        f"The data is separated along {listed or 'the intercept'}, so no finite optimum exists. "
        f"The parameters predict well, but their sizes mean nothing. {remedy}.",
        SeparationWarning,
    )
