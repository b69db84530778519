"""`infer`: the checks of its arguments, a fit, and the table of its tests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import ErrorKind, Features, Numbers, Transformation, WeightKind
from jaxlogit._src.aliases import Labels as RowLabels
from jaxlogit._src.api import fitting
from jaxlogit._src.api.inference import arguments, estimation, goodness, sketch
from jaxlogit._src.api.inference.estimation import coefficients
from jaxlogit._src.api.inference.printing import Labels
from jaxlogit._src.api.inference.profile import profile
from jaxlogit._src.api.inference.ranges import check_values, staged_in_range
from jaxlogit._src.api.inference.sandwich import Errors, covariance_of
from jaxlogit._src.api.inference.tables import Inference, quantile, wald, without_last
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host.inputs import naming, padding
from jaxlogit._src.host.inputs.frames import check_rows_aligned
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.warn import offering
from jaxlogit._src.numerics.arrays import as_float, by_row
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.models.base import Model, n_cuts
from jaxlogit._src.problem.results import Params, Status
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.stages.solving import Causes, Controls


@offering("x64")
def infer(
    X: Features,
    y: Numbers,
    *,
    model: Model | None = None,
    kind: ErrorKind = "model",
    clusters: RowLabels | tuple[RowLabels, RowLabels] | None = None,
    intervals: Literal["wald", "profile"] = "wald",
    profiled: str | int | RowLabels | None = None,
    weights: Numbers | None = None,
    weight_kind: WeightKind | None = None,
    offset: Numbers | None = None,
    strata: RowLabels | None = None,
    fit_intercept: bool = True,
    firth: bool = False,
    names: Sequence[str] | None = None,
    level: Numbers = 0.95,
    init: Params | None = None,
    solver: Solver | Transformation | None = None,
    max_iter: int | None = None,
) -> Inference:
    """Fit without a penalty, to the dtype's precision, and test each coefficient.

    The arrays of the table have the intercept first: `(d + 1,)`, or for softmax `(d + 1, k - 1)`,
    against class 0. A coefficient that the data cannot determine is NaN, and is marked in
    `aliased` or `separated`. It composes with `jit`, `vmap` and `grad`.

    Args:
        X, y, weights, offset, strata, fit_intercept, firth, init, solver, max_iter: As in `fit`.
        model: Any but `OneVsAll` and `Linear`. The cuts of an `Ordinal` are its first rows.
        kind: `"model"` inverts the observed information. `"HC0"` is the sandwich, which holds
            even if the model is wrong; `"HC1"` and `"HC3"` widen it for small samples.
        clusters: One label a row, for errors that allow any dependence within a cluster. They
            are `"HC1"` unless `kind` is `"HC0"`. Traced labels must be integers. A pair of
            them, or two columns, gives two-way errors.
        intervals: `"profile"` gives profile-likelihood intervals and likelihood-ratio p-values,
            penalized under `firth`. Then `z` is the signed root of that statistic.
        profiled: The columns of `X` to profile, by name or by number from 0. The other rows of
            the table keep Wald's intervals and tests. The default is every row.
        weight_kind: `"frequency"` if a weight counts repeats of its row. `"sampling"` makes each
            row one observation, with sandwich errors: for survey and propensity weights, and for
            groups of trials. None is `"frequency"`, but robust errors of a fractional `y` with
            weights other than 0 and 1 need the one or the other.
        names: One for each column of `X`. The default is a data frame's own.
        level: The confidence level of the intervals.

    >>> table = infer([[0.0], [1.0]], [0.2, 0.5], weights=[50, 40], names=["exposed"])
    >>> round(float(table.odds_ratio[1]), 3), round(float(table.se[1]), 3)
    (4.0, 0.474)
    """
    settings, inputs, controls = fitting.prepare(
        X, y, model=model, weights=weights, offset=offset, fit_intercept=fit_intercept,
        firth=firth, strata=strata, init=init, solver=solver, max_iter=max_iter,
    )  # fmt: skip
    d = inputs.X.shape[1]
    arguments.check_problem(settings.model, inputs.X)
    check_rows_aligned(X=X, y=y, clusters=clusters)
    errors = arguments.errors(settings.model, inputs, kind, clusters, weight_kind)
    profiles = arguments.is_profile(intervals, errors)
    if settings.firth and errors.sampling:
        raise ValueError(
            "`firth=True` reads weights as counts, so it does not combine with "
            "`weight_kind='sampling'`. Use one or the other."
        )
    names = arguments.feature_names(names, X, d)
    level = arguments.level(level)
    chosen = arguments.profiled_columns(profiled, profiles, arguments.terms(names, d, False), X)
    arrays, causes = _run(settings, inputs, controls, errors, level, profiles, chosen)
    if is_concrete(status := arrays["result"].status) and int(status) == Status.INVALID_INPUT:
        check_values(settings, inputs, names)
    with offering("x64") if errors.sampling else offering("x64", "firth"):
        fitting.report(settings, inputs, controls, arrays["result"], causes, names)
    arrays["result"] = naming.attach(arrays["result"], naming.of_data(X, y, offset, init, names))
    arguments.warn_of_few_clusters(arrays["n_clusters"], arrays["n_params"])
    arguments.warn_of_gaps(arrays, errors)
    model = settings.model
    title = model.title or f"Regression by {type(model).__name__}"
    terms = arguments.terms(names, d, settings.intercept, n_cuts(model))
    labels = Labels(
        "Firth's logistic regression" if settings.firth else title,
        errors.describe(),
        terms,
        tuple(model._identified_logits) if model.logit_shape else (),
        not (settings.firth or errors.sampling or errors.clusters is not None),
        model._ratio,
        profiles,
        profiled=None if chosen is None else tuple((len(terms) - d + chosen).tolist()),
    )
    return Inference(**arrays, _labels=labels)


def _run(
    settings: Settings, inputs: Inputs, controls: Controls, errors: Errors, level: Array,
    profiles: bool, chosen: np.ndarray | None,
) -> tuple[dict[str, Any], Causes]:  # fmt: skip
    """Run `_infer`, and cut any padding from the table."""
    job = Job.of(settings, inputs, controls, errors, level, chosen).with_defaults()
    d = inputs.X.shape[1]

    def cut(found: tuple[dict[str, Any], Causes]) -> tuple[dict[str, Any], Causes]:
        table, causes = found
        table |= without_last(table, job.spare_columns)
        table["_sketch"] = sketch.unpadded(table["_sketch"], settings.width(d))
        return table, causes._replace(separating=padding.first(causes.separating, d))

    errors = replace(errors, clusters=job.by_row(errors.clusters, axis=1))
    return job.run(_infer, errors, level, Static(profiles), chosen, cut=cut)


def _infer(
    settings: Settings,
    given: Inputs,
    controls: Controls,
    errors: Errors,
    level: Array,
    profiles: Static[bool],
    chosen: Array | None,
) -> tuple[dict[str, Any], Causes]:
    inputs = staged_in_range(settings, given)
    info, result, causes = estimation.at_optimum(settings, inputs, controls)
    inputs = estimation.fixed_if_invalid(inputs, result)
    kept = estimation.without_columns(inputs, info.aliased[: inputs.X.width])
    found, copies = coefficients(info), errors.copies(inputs)
    count, level = copies.sum(), as_float(level)
    valid = result.status != Status.INVALID_INPUT.value
    covariance = covariance_of(found.jacobian, info, errors, copies).unless(~valid)
    values, measures = jax.tree.map(
        lambda a: jnp.where(valid, a, np.nan),
        (found.values, goodness.measures(settings, kept, errors, info)),
    )
    table = wald(values, covariance, level, found.aliased & valid, found.separated & valid)
    intercepts = len(values) - inputs.X.shape[1]
    if profiles.value:
        minimized, unusable = kept.objective(settings), found.aliased | ~valid
        rows = slice(None) if chosen is None else intercepts + chosen
        ends = profile(minimized, info.theta, rows, table["se"], unusable, count, quantile(level))
        table |= ends if chosen is None else {n: table[n].at[rows].set(a) for n, a in ends.items()}
    rest = {
        "covariance": found.masked(covariance).matrix,
        "n_obs": count,
        "n_params": info.n_params,
        "result": result,
        "n_clusters": errors.count_clusters(copies),
        "_sketch": sketch.sketch_of(settings.model, inputs, kept.X),
        "_measures": measures,
    }
    separating = by_row(found.separated)[intercepts:]
    return table | rest, causes._replace(separating=separating)
