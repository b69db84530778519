"""`infer`: the host's checks around one compiled program that fits and tests."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxlogit._src.api import fitting
from jaxlogit._src.basics.arrays import divide, inner
from jaxlogit._src.basics.models import Model, Softmax, row_loss
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.design.sharded import program
from jaxlogit._src.host.frames import check_rows_aligned
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.inference import arguments, estimation, goodness, shortcut
from jaxlogit._src.inference.coefficients import Coefficients, coefficients
from jaxlogit._src.inference.information import Information
from jaxlogit._src.inference.sandwich import Errors, count_parameters
from jaxlogit._src.inference.tables import Inference, Labels, wald
from jaxlogit._src.optimum.solving import Clues, Controls, Settings
from jaxlogit._src.problem.inputs import Inputs, floats


def infer(
    X: Any,
    y: Any,
    *,
    model: Model | None = None,
    kind: str = "model",
    clusters: Any = None,
    weights: Any = None,
    weight_kind: str = "frequency",
    offset: Any = None,
    fit_intercept: bool = True,
    firth: bool = False,
    names: Sequence[str] | None = None,
    level: Any = 0.95,
    init: Params | None = None,
    solver: Any = None,
    max_iter: int | None = None,
) -> Inference:
    """Fit without a penalty, to the dtype's precision, and test each coefficient.

    The arrays of the table have the intercept first: `(d + 1,)`, or for softmax `(d + 1, k - 1)`,
    against class 0. A coefficient that the data cannot determine is NaN, and is marked in
    `aliased` or `separated`. It composes with `jit`, `vmap` and `grad`.

    Args:
        model: `Binary()` (the default) or `Softmax(k)`.
        kind: `"model"` inverts the information. `"HC0"` is the sandwich, which holds even if the
            model is wrong; `"HC1"` and `"HC3"` widen it for small samples.
        clusters: One label a row, for errors that allow any dependence within a cluster. They
            are `"HC1"` unless `kind` is `"HC0"`. Traced labels must be integers.
        weight_kind: `"frequency"` if a weight counts repeats of its row, or its trials.
            `"sampling"`, for survey and propensity weights, gives sandwich errors.
        names: One for each column of `X`. The default is a data frame's own.
        level: Of the confidence intervals.

    The other arguments are those of `fit`.

    >>> table = infer([[0.0], [1.0]], [0.2, 0.5], weights=[50, 40], names=["exposed"])
    >>> round(float(table.odds_ratio[1]), 3), round(float(table.se[1]), 3)
    (4.0, 0.474)
    """
    settings, inputs, controls = fitting.prepare(
        X, y, model=model, weights=weights, offset=offset, fit_intercept=fit_intercept,
        firth=firth, init=init, solver=solver, max_iter=max_iter,
    )  # fmt: skip
    d = inputs.X.shape[1]
    arguments.check_problem(settings.model, inputs.X)
    check_rows_aligned(X=X, y=y, clusters=clusters)
    errors = arguments.errors(inputs, kind, clusters, weight_kind)
    if settings.firth and errors.sampling:
        raise ValueError(
            "`firth=True` reads weights as counts, so it does not combine with "
            "`weight_kind='sampling'`. Use one or the other."
        )
    names = arguments.feature_names(names, X, d)
    level = arguments.level(level)
    arrays, clues = fitting.run(_compiled, settings, inputs, controls, errors, level)
    labels = _labels(settings, errors, arguments.terms(names, d, settings.intercept))
    table = Inference(**arrays, _labels=labels)
    if is_concrete(table.result.status) and int(table.result.status) != Status.CONVERGED:
        separated = table.separated.reshape(len(labels.terms), -1).any(axis=1)
        clues = clues._replace(separating=separated[int(settings.intercept) :])
        fitting.report(settings, inputs, controls, table.result, clues, names)
    return table


def _labels(settings: Settings, errors: Errors, terms: tuple[str, ...]) -> Labels:
    title = "Firth's logistic regression" if settings.firth else "Logistic regression"
    classes: tuple[int, ...] = ()
    if isinstance(settings.model, Softmax):
        title, classes = "Softmax regression against class 0", tuple(range(1, settings.model.k))
    maximum_likelihood = not (settings.firth or errors.sampling or errors.clusters is not None)
    return Labels(title, errors.describe(), terms, classes, maximum_likelihood)


class _Problem(NamedTuple):
    inputs: Inputs
    controls: Controls
    errors: Errors


class _Findings(NamedTuple):
    """All that depends on X."""

    coefficients: Coefficients
    n_params: Array
    mean_deviance: Array
    mean_loss: Array
    result: Result
    clues: Clues


def _findings(problem: _Problem, info: Information, result: Result, clues: Clues) -> _Findings:
    objective = info.objective
    return _Findings(
        coefficients(info, problem.errors, problem.errors.copies(problem.inputs)),
        count_parameters(info),
        goodness.mean_deviance(objective, info.logits),
        inner(objective.weights, row_loss(objective.model, info.logits, objective.targets)),
        result,
        clues,
    )


def _carefully(settings: Settings, problem: _Problem) -> _Findings:
    return _findings(problem, *estimation.at_optimum(settings, problem.inputs, problem.controls))


def _shortcut_first(settings: Settings, problem: _Problem) -> _Findings:
    info, result, trusted = shortcut.attempt(settings, problem.inputs, problem.controls)
    clues = Clues(jnp.zeros((), bool), jnp.zeros(problem.inputs.X.shape[1], bool))
    found = _findings(problem, info, result, clues)
    return lax.cond(trusted, lambda: found, lambda: _carefully(settings, problem))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lane_by_lane(settings: Settings, problem: _Problem) -> _Findings:
    """`_carefully`, but a `vmap` of it is a loop, in which a lane's rows stay in the cache."""

    def looping(one: Any) -> Any:
        mapped = custom_vmap(one)

        @mapped.def_vmap
        def loop(size: int, batched: list[Any], problem: _Problem) -> tuple[Any, Any]:
            def lane(index: Array) -> _Findings:
                own = jax.tree.map(lambda a, b: a[index] if b else a, problem, batched[0])
                return looping(partial(_shortcut_first, settings))(own)

            found = lax.map(lane, jnp.arange(size))
            return found, jax.tree.map(lambda _: True, found)

        return mapped

    return looping(partial(_carefully, settings))(problem)


_lane_by_lane.defjvp(lambda settings, *along: jax.jvp(partial(_carefully, settings), *along))


@program
def _compiled(
    settings: Settings, inputs: Inputs, controls: Controls, errors: Errors, level: Array
) -> tuple[dict[str, Any], Clues]:
    inputs, controls = inputs.as_floats(), controls._replace(init=floats(controls.init))
    find = _lane_by_lane if shortcut.applies(settings, inputs, controls) else _carefully
    found = find(settings, _Problem(inputs, controls, errors))

    count = errors.copies(inputs).sum()
    null_deviance, null_loss, log_orderings = goodness.null_model(settings, inputs)
    # Sampling weights make the objective no likelihood.
    log_likelihood = jnp.nan if errors.sampling else log_orderings - count * found.mean_loss
    figures = {
        "covariance": found.coefficients.masked_covariance(),
        "deviance": count * found.mean_deviance,
        "null_deviance": count * null_deviance,
        "log_likelihood": log_likelihood,
        "aic": 2 * found.n_params - 2 * log_likelihood,
        "bic": jnp.log(count) * found.n_params - 2 * log_likelihood,
        "mcfadden_r2": divide(null_loss - found.mean_loss, null_loss),
    }
    valid = found.result.status != Status.INVALID_INPUT.value
    values, covariance, aliased, separated = found.coefficients
    values, covariance, figures = jax.tree.map(
        lambda a: jnp.where(valid, a, jnp.nan), (values, covariance, figures)
    )
    table = wald(values, covariance, jnp.asarray(level, float), aliased & valid, separated & valid)
    counts = {"n_obs": count, "n_params": found.n_params}
    return table | figures | counts | {"result": found.result}, found.clues
