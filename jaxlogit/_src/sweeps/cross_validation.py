"""Choosing a penalty by cross-validation. A fold is a set of weights on the one shared X."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api import fitting
from jaxlogit._src.api.prediction import batched_logits
from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.models import Model, class_shape
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.design.sharded import program
from jaxlogit._src.host import frames
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.host.warn import warn
from jaxlogit._src.optimum.solving import Controls, Settings
from jaxlogit._src.optimum.working_set import working_set_size
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.sweeps import batches
from jaxlogit._src.sweeps.failures import failed, report_lanes
from jaxlogit._src.sweeps.folds import assign_folds
from jaxlogit._src.sweeps.paths import prepare_grid
from jaxlogit._src.sweeps.scoring import as_metric


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CrossValidation:
    """What `cross_validate` returns: a pytree."""

    scores: Array
    """`(grid, folds)` held-out scores; NaN where a fit diverged or the score is undefined."""
    fits: Result
    """The fit behind each score."""
    best: Array
    """The index into the grid of the best mean score."""
    best_1se: Array
    """That of the strongest penalty within one standard error of the best."""
    logits: Array
    """At `best`, each row's logits from the fit that held it out; NaN if none did."""
    result: Result
    """At `best`, the fit to all rows."""
    folds: Array
    """The fold that held out each row."""


@dataclass(frozen=True)
class _Settings(Settings):
    n_folds: int = 0
    metric: Any = None


def cross_validate(
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    l1: Any = None,
    folds: Any = 5,
    groups: Any = None,
    key: Any = None,
    metric: Any = "nll",
    **options: Any,
) -> CrossValidation:
    """Score each penalty on held-out rows, choose the best, and refit there on all rows.

    A penalty with a fit that did not converge is never chosen. A fold that fails at every
    penalty, as one that lacks a class does, is left out of the choice.

    Args:
        l2, l1: The grid, as in `path`.
        folds: A number of stratified folds, or a fold number for each row, where -1 always trains.
        groups: A label for each row. Rows of one group share a fold.
        key: Shuffles the rows before they are dealt to the folds.
        metric: "nll", "accuracy", "brier_score", "roc_auc", the same by their names in
            `jaxlogit.metrics`, or a traceable
            `fn(y, logits, weights)` for which lower is better. It is given all rows, with a weight
            of zero for those that trained.
        options: `fit`'s other keywords.
    """
    plain, inputs, controls = prepare_grid(X, y, l2, l1, options)
    frames.check_rows_aligned(X=X, y=y, folds=folds, groups=groups)
    score = as_metric(metric, plain.model).score
    numbers, n_folds = assign_folds(plain.model, inputs, folds, groups, key)
    settings = _Settings(**vars(plain), n_folds=n_folds, metric=metric)

    def call_metric() -> Array:
        n = len(inputs.y)
        logits = jnp.zeros((n, *class_shape(plain.model)))
        return score(_labels(plain.model, jnp.zeros(inputs.y.shape)), logits, jnp.ones(n))

    user_code = call_metric if callable(metric) else None
    found = fitting.run(_compiled, settings, inputs, controls, numbers, user_code=user_code)
    report_lanes(plain, inputs, controls, found.fits.status, X)
    _report_undefined_scores(found, metric)
    if not is_concrete(found.scores) or not np.isnan(found.scores).all():
        report_lanes(plain, inputs, controls, found.result.status[None], X, "refits on all rows")
    return found


def _report_undefined_scores(found: CrossValidation, metric: Any) -> None:
    scores, converged = lax.stop_gradient(found.scores), found.fits.converged
    if not is_concrete(scores, converged):
        return
    undefined = np.isnan(scores) & np.asarray(converged)
    folds = np.flatnonzero(undefined.any(axis=0))
    message = (
        f"The metric {metric!r} is NaN in fold {folds[:10].tolist()}. "
        "Give every fold held-out rows of positive weight, and for 'roc_auc' of every class."
    )
    if undefined.any() and np.isnan(scores).all():
        raise ValueError(message)
    if undefined.any():
        warn(f"{message} Those scores are left out of the choice.", UserWarning)


def _labels(model: Model, y: Array) -> Array:
    return y.astype(int) if y.ndim == 1 and class_shape(model) else y


@program
def _compiled(
    settings: _Settings, inputs: Inputs, controls: Controls, folds: Array
) -> CrossValidation:
    inputs, n_folds = inputs.as_floats(), settings.n_folds
    metric = as_metric(settings.metric, settings.model)
    weights = jnp.ones(len(folds)) if inputs.weights is None else inputs.weights
    labels = _labels(settings.model, inputs.y)
    size, most = len(inputs.l2), batches.lanes_per_chunk(settings, inputs, controls)

    def training(fold: Array) -> Inputs:
        return inputs._replace(weights=jnp.where(folds == fold, 0, weights))

    def score(result: Result, fold: Array) -> Array:
        z = batched_logits(result.params, inputs.X, inputs.offset)
        value = metric.score(labels, z, jnp.where(folds == fold, weights, 0))
        lost = (result.status == Status.DIVERGED.value) | (result.status > Status.SEPARATED.value)
        return jnp.where(lost, jnp.nan, value)

    def one_lane(lane: Array) -> tuple[Result, Array]:
        index, fold = jnp.divmod(lane, n_folds)
        result = batches.one_fit(settings, batches.at_penalty(training(fold), index), controls)
        return result, score(result, fold)

    def one_fold(fold: Array) -> tuple[Result, Array]:
        results = batches.warm_started(replace(settings, progress=False), training(fold), controls)
        return results, lax.map(lambda result: score(result, fold), results)

    if inputs.l1 is None:
        flat = batches.side_by_side(one_lane, size * n_folds, most, settings.progress)
        fits, scores = jax.tree.map(lambda a: a.reshape(size, n_folds, *a.shape[1:]), flat)
    else:
        # Folds that each pick their own columns have no pass to share.
        most = 1 if working_set_size(inputs.X) else most
        by_fold = batches.side_by_side(one_fold, n_folds, most, settings.progress)
        fits, scores = jax.tree.map(lambda a: a.swapaxes(0, 1), by_fold)

    unusable = failed(fits.status, controls) | jnp.isnan(scores)
    best, best_1se, sound = _choose(metric.sign * scores, unusable, batches.strength(inputs))
    chosen = jax.tree.map(lambda leaf: leaf[best], fits)
    result = batches.one_fit(settings, batches.at_penalty(inputs, best), controls)
    # With nothing sound to choose from, the refit must not look like a success.
    status = jnp.where(sound, result.status, jnp.maximum(result.status, chosen.status.max()))
    status = jnp.where(jnp.isnan(scores).all(), Status.INVALID_INPUT.value, status)
    logits = _out_of_fold(chosen.params, inputs, folds)
    return CrossValidation(
        scores, fits, best, best_1se, logits, replace(result, status=status), folds
    )


def _choose(losses: Array, unusable: Array, strength: Array) -> tuple[Array, Array, Array]:
    """`best`, `best_1se`, and whether any penalty was fit to be chosen."""
    telling = ~unusable.all(axis=0)
    eligible = ~(unusable & telling).any(axis=1) & telling.any()
    sound = eligible.any()
    counted = jnp.where(sound, telling, ~jnp.isnan(losses).all(axis=0))
    mean = losses.mean(axis=1, where=counted)
    mean = jnp.where((eligible | ~sound) & ~jnp.isnan(mean), mean, jnp.inf)
    best = mean.argmin()
    error = jnp.nan_to_num(losses[best].std(where=counted, ddof=1) / jnp.sqrt(counted.sum()))
    return best, jnp.where(mean <= mean[best] + error, strength, -jnp.inf).argmax(), sound


def _out_of_fold(params: Params, inputs: Inputs, folds: Array) -> Array:
    def add_fold(logits: Array, item: tuple[Array, Params]) -> tuple[Array, None]:
        z = batched_logits(item[1], inputs.X, inputs.offset)
        return jnp.where(along_rows(folds == item[0], z), z, logits), None

    blank = jnp.full((len(folds), *class_shape(params.model)), jnp.nan, params.coef.dtype)
    return lax.scan(add_fold, blank, (jnp.arange(len(params.coef)), params))[0]
