"""`infer`: the checks of its arguments, a fit, and the table of its tests."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxlogit._src.api import fitting
from jaxlogit._src.basics.arguments import ErrorKind, Features, Numbers, Transformation, WeightKind
from jaxlogit._src.basics.arguments import Labels as RowLabels
from jaxlogit._src.basics.arrays import by_row, divide, epsilon
from jaxlogit._src.basics.model import Model, n_cuts
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.control import branch
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.host import naming
from jaxlogit._src.host.frames import check_rows_aligned
from jaxlogit._src.inference import arguments, estimation, goodness, sketch
from jaxlogit._src.inference.coefficients import Coefficients, coefficients
from jaxlogit._src.inference.information import Information
from jaxlogit._src.inference.profile import profile
from jaxlogit._src.inference.sandwich import Errors, count_parameters
from jaxlogit._src.inference.tables import Inference, Labels, quantile, wald
from jaxlogit._src.optimum import shortcut
from jaxlogit._src.optimum.solving import Causes, Controls, as_result
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.solvers.base import Solver

# The shortcut's Hessian is from before its last step, and is factored once. Within these limits,
# its standard errors have five digits in float32, and no column is aliased by X's own rounding.
_LAST_STEP_EPSILONS, _MAX_VARIANCE_INFLATION, _MAX_SHIFT_IN_RANGES = 400, 100, 10


def infer(
    X: Features,
    y: Numbers,
    *,
    model: Model | None = None,
    kind: ErrorKind = "model",
    clusters: RowLabels | tuple[RowLabels, RowLabels] | None = None,
    intervals: Literal["wald", "profile"] = "wald",
    weights: Numbers | None = None,
    weight_kind: WeightKind = "frequency",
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
        weight_kind: `"frequency"` if a weight counts repeats of its row, or its trials.
            `"sampling"`, for survey and propensity weights, gives sandwich errors.
        names: One for each column of `X`. The default is a data frame's own.
        level: Of the confidence intervals.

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
    arrays, causes = fitting.run(
        _infer, settings, inputs, controls, errors, level, Static(profiles)
    )
    labels = _labels(settings, errors, names, d)._replace(profile=profiles)
    fitting.report(settings, inputs, controls, arrays["result"], causes, names)
    arrays["result"] = naming.attach(arrays["result"], naming.of_data(X, y, names))
    arguments.warn_of_few_clusters(arrays["n_clusters"], arrays["n_params"])
    arguments.warn_of_gaps(arrays, errors)
    return Inference(**arrays, _labels=labels)


def _labels(settings: Settings, errors: Errors, names: list[str] | None, d: int) -> Labels:
    model = settings.model
    title = model.title or f"Regression by {type(model).__name__}"
    return Labels(
        "Firth's logistic regression" if settings.firth else title,
        errors.describe(),
        arguments.terms(names, d, settings.intercept, n_cuts(model)),
        tuple(range(1, model.k)) if model.coupled else (),
        not (settings.firth or errors.sampling or errors.clusters is not None),
        model.ratio,
    )


class _Problem(NamedTuple):
    inputs: Inputs
    controls: Controls
    errors: Errors
    started: sketch.Started


class _Findings(NamedTuple):
    """All that depends on X."""

    coefficients: Coefficients
    n_params: Array
    mean_deviance: Array
    mean_loss: Array
    result: Result
    causes: Causes
    sketch: sketch.Sketch
    theta: Array
    aliased: Array
    """Of the design's own columns."""


def _findings(problem: _Problem, info: Information, result: Result, causes: Causes) -> _Findings:
    design = problem.inputs.X
    aliased = info.aliased[: design.width]
    return _Findings(
        coefficients(info, problem.errors, problem.errors.copies(problem.inputs)),
        count_parameters(info),
        *goodness.mean_deviance_and_loss(info.objective, info.theta, info.logits),
        result,
        causes,
        sketch.finish(problem.started, design.masked(~aliased)),
        info.theta,
        aliased,
    )


def _with_safeguards(settings: Settings, problem: _Problem) -> _Findings:
    return _findings(problem, *estimation.at_optimum(settings, problem.inputs, problem.controls))


def _shortcut_first(settings: Settings, problem: _Problem) -> _Findings:
    objective, init = problem.inputs.objective(settings), floats(problem.controls.init)
    design, start = (
        objective.design,
        objective.base_rate() if init is None else objective.from_tree(init),
    )
    outcome = shortcut.attempt(objective, start, _LAST_STEP_EPSILONS * epsilon())
    result, causes = as_result(settings, objective, outcome)
    trusted = result.converged & (outcome.evidence.inflation < _MAX_VARIANCE_INFLATION)
    trusted &= (xp.abs(design.shift * design.scale) < _MAX_SHIFT_IN_RANGES).all()

    def found() -> _Findings:
        logits, nothing = objective.logits_at(outcome.theta), xp.zeros((1, design.width))
        info = Information(
            objective, outcome.theta, logits, outcome.evidence.factor, nothing[0] > 0, nothing
        )
        return _findings(problem, info, result, causes)

    return branch(trusted, found, partial(_with_safeguards, settings, problem))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lane_by_lane(settings: Settings, problem: _Problem) -> _Findings:
    """`_with_safeguards`, but a `vmap` of it is a loop, in which a lane's rows stay in cache."""

    def looping(one: Any) -> Any:
        mapped = custom_vmap(one)

        @mapped.def_vmap
        @in_standard_modes
        def loop(size: int, batched: list[Any], problem: _Problem) -> tuple[Any, Any]:
            def lane(index: Array) -> _Findings:
                own = jax.tree.map(lambda a, b: a[index] if b else a, problem, batched[0])
                return looping(partial(_staged, _shortcut_first, settings))(own)

            found = lax.map(lane, jnp.arange(size))
            return found, jax.tree.map(lambda _: True, found)

        return mapped

    return looping(partial(_staged, _with_safeguards, settings))(problem)


_lane_by_lane.defjvp(
    in_standard_modes(
        lambda settings, *along: jax.jvp(partial(_staged, _with_safeguards, settings), *along)
    )
)


def _staged(find: Any, settings: Settings, problem: _Problem) -> _Findings:
    return find(settings, problem._replace(inputs=problem.inputs.staged(settings)))


def _infer(
    settings: Settings,
    given: Inputs,
    controls: Controls,
    errors: Errors,
    level: Array,
    profiles: Static,
) -> tuple[dict[str, Any], Causes]:
    inputs = given.staged(settings)
    small = controls.solver is None and not settings.firth and settings.model.logistic
    small = small and shortcut.applies(inputs.objective(settings), settings.max_iter)
    started = sketch.start(settings.model, inputs)
    if small and not xp.on_host:
        found = _lane_by_lane(settings, _Problem(given, controls, errors, started))
    else:
        find = _shortcut_first if small else _with_safeguards
        found = find(settings, _Problem(inputs, controls, errors, started))

    copies = errors.copies(inputs)
    count = copies.sum()
    null_deviance, null_loss = goodness.of_null_model(settings, inputs)
    has_groups = given.weights is not None and settings.model.has_classes
    orderings = goodness.log_orderings(settings.model, inputs) if has_groups else 0
    # Sampling weights make the objective no likelihood.
    log_likelihood = np.nan if errors.sampling else orderings - count * found.mean_loss
    figures = {
        "covariance": found.coefficients.masked_covariance(),
        "deviance": count * found.mean_deviance,
        "null_deviance": count * null_deviance,
        "log_likelihood": log_likelihood,
        "aic": 2 * found.n_params - 2 * log_likelihood,
        "bic": xp.log(count) * found.n_params - 2 * log_likelihood,
        "mcfadden_r2": divide(null_loss - found.mean_loss, null_loss),
    }
    valid = found.result.status != Status.INVALID_INPUT.value
    values, covariance, aliased, separated = found.coefficients
    values, covariance, figures = jax.tree.map(
        lambda a: xp.where(valid, a, np.nan), (values, covariance, figures)
    )
    table = wald(values, covariance, xp.rounded(level), aliased & valid, separated & valid)
    if profiles.value:
        minimized = inputs._replace(X=inputs.X.masked(~found.aliased)).objective(settings)
        unusable = aliased | ~valid
        table |= profile(
            minimized, found.theta, table["se"], unusable, count, quantile(xp.rounded(level))
        )
    counts = {"n_obs": count, "n_params": found.n_params, "result": found.result}
    counts |= {"n_clusters": errors.count_clusters(copies), "_sketch": found.sketch}
    causes = found.causes._replace(
        separating=by_row(separated)[len(separated) - inputs.X.shape[1] :]
    )
    return table | figures | counts, causes
