"""The errors and warnings for the fits of a sweep that failed."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.aliases import Features
from jaxlogit._src.execution.running import is_readable, primals
from jaxlogit._src.inputs import conversion, rounding
from jaxlogit._src.inputs.warn import warn
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.reports import diagnosis, reporting, stalls
from jaxlogit._src.results import ConvergenceWarning, Result, SeparationWarning, Status
from jaxlogit._src.stages.solving import Controls

_REMEDIES = {
    Status.MAX_ITER: "raise `max_iter`",
    Status.STALLED: "rounding stopped progress",
    Status.DIVERGED: "lower the learning rate",
    Status.SEPARATED: "add a penalty, and give every class rows in every fit",
    Status.INVALID_INPUT: "give every fit a row of positive weight",
}


def failed(status: Array | np.ndarray, tol: ArrayLike | None) -> Array | np.ndarray:
    """Which fits failed. With `tol=0`, reaching `max_iter` was asked for and is no failure."""
    counted = False if tol is None else tol == 0
    return status > counted * Status.MAX_ITER.value


def report_lanes(
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    fits: Result,
    X: Features,
    what: str = "fits",
) -> None:
    """Raise on bad input, and warn once of all the fits that failed."""
    if not is_readable(fits.status, controls.tol):
        return
    codes = np.atleast_1d(fits.status)
    bad = np.asarray(failed(codes, controls.tol))
    if not bad.any():
        return
    (settings, inputs), names = primals((settings, inputs)), conversion.column_names(X)
    if (codes == Status.INVALID_INPUT).all():
        reporting.raise_invalid(settings.model, inputs, names)
    empty = ""
    if is_readable(inputs):
        diagnosis.check_values(settings.model, inputs, names)
        if settings.intercept and not settings.firth:
            diagnosis.check_two_classes(settings.model, inputs)
            empty = f" {diagnosis.empty_classes(settings.model, inputs)}".rstrip()
    stalled = ""
    if (first := np.flatnonzero(codes == Status.STALLED)[:1]).size:
        if inputs.origin is not None and controls.tol is None and (codes == Status.STALLED).all():
            rounding.refuse_centred(inputs.origin, names)
        coef = primals(fits.params.coef)
        coef = coef.reshape(codes.size, -1)[first[0]]
        cause = stalls.explain(settings.model, inputs, coef, names)
        stalled = f" {reporting.stall_remedy(cause, coef.dtype)}"
    kinds = [Status(code) for code in np.unique(codes[bad])]
    causes = [f"{(codes == kind).sum()} {kind.name} ({_REMEDIES[kind]})" for kind in kinds]
    warn(
        f"{bad.sum()} of {bad.size} {what} did not converge: {'; '.join(causes)}. "
        f"The first is at index {np.argwhere(bad)[0].tolist()}; `status` marks them all."
        f"{empty}{stalled}",
        SeparationWarning if Status.SEPARATED in kinds else ConvergenceWarning,
    )
