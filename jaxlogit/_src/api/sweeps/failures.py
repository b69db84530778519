"""The errors and warnings for the fits of a sweep that failed."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.aliases import Features
from jaxlogit._src.api.sweeps.batches import map_grids
from jaxlogit._src.execution.running import is_readable, primals
from jaxlogit._src.host.inputs import conversion, rounding
from jaxlogit._src.host.inputs.warn import warn
from jaxlogit._src.host.reports import culprits, diagnosis, reporting, stalls
from jaxlogit._src.numerics.arrays import library_of
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.results import (
    ConvergenceWarning,
    Params,
    Result,
    SeparationWarning,
    Status,
)
from jaxlogit._src.solving.stages.solving import Controls

_REMEDIES = {
    Status.MAX_ITER: "raise `max_iter`",
    Status.STALLED: "rounding stopped progress",
    Status.DIVERGED: "lower the learning rate",
    Status.SEPARATED: "add a penalty, and give every class rows in every fit",
    Status.INVALID_INPUT: "give every fit a row of positive weight",
}


def failed(status: Array | np.ndarray, tol: ArrayLike | None) -> Array | np.ndarray:
    """Which fits failed. With `tol=0`, reaching `max_iter` was asked for and is no failure."""
    converged, ran_out = Status.CONVERGED.value, Status.MAX_ITER.value
    if tol is None:
        return status > converged
    return status > library_of(tol).where(tol == 0, ran_out, converged)


def report_lanes(
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    fits: Result,
    X: Features,
    what: str = "fits",
    has_grid: bool = True,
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
    separated = "" if empty else _separating_columns(settings, inputs, fits, names, has_grid)
    kinds = [Status(code) for code in np.unique(codes[bad])]
    causes = [f"{(codes == kind).sum()} {kind.name} ({_REMEDIES[kind]})" for kind in kinds]
    warn(
        f"{bad.sum()} of {bad.size} {what} did not converge: {'; '.join(causes)}. "
        f"The first is at index {np.argwhere(bad)[0].tolist()}; `status` marks them all."
        f"{empty}{separated}{stalled}",
        SeparationWarning if Status.SEPARATED in kinds else ConvergenceWarning,
    )


def _separating_columns(
    settings: Settings, inputs: Inputs, fits: Result, names: list[str] | None, has_grid: bool
) -> str:
    """A sentence on the columns that separate all the rows, at the first penalty where any do."""
    params, separated = primals(fits.params), np.asarray(fits.status) == Status.SEPARATED
    if not (separated.ndim and separated.any() and is_readable(inputs, params)):
        return ""
    lane = tuple(np.argwhere(separated)[0])
    # If the whole data is separated, so is every fold, and so are most resamples. Where fewer than
    # half are, the cause lies in the rows that they lack.
    at_this_penalty = separated[lane[0]] if has_grid else separated
    if at_this_penalty.mean() < 0.5:
        return ""
    if has_grid:
        inputs = map_grids(lambda grid: np.asarray(grid)[lane[0]], inputs)
    coef, intercept = (np.asarray(a)[lane] for a in (params.coef, params.intercept))
    columns = culprits.describe(settings, inputs, Params(coef, intercept), names)
    return f" The data is separated along {columns}." if columns else ""
