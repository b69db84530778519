"""Choosing a penalty by cross-validation. A fold is a set of weights on the one shared X."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxlogit._src.aliases import Features, Grid, Labels, Numbers
from jaxlogit._src.api.sweeps import batches
from jaxlogit._src.api.sweeps import per_label as by_label
from jaxlogit._src.api.sweeps.failures import failed, report_lanes
from jaxlogit._src.api.sweeps.folds import assign_folds
from jaxlogit._src.api.sweeps.grids import carried_grid, prepare_grid
from jaxlogit._src.api.sweeps.refits import fit_lanes, without_start
from jaxlogit._src.api.sweeps.scoring import Score, as_metric, over_folds
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_concrete, is_readable, primals
from jaxlogit._src.host.inputs import frames, naming, padding
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.warn import warn
from jaxlogit._src.numerics.arrays import along_rows
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.models.base import Model, n_cuts
from jaxlogit._src.problem.models.several_logits import SeveralLogits
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.results import Params, Result, Status, is_printable
from jaxlogit._src.problem.rows import Rows, row_logits
from jaxlogit._src.solving.stages.solving import Controls, nan_if_invalid
from jaxlogit._src.solving.stages.working_set import picks_columns

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class CrossValidation:
    """What `cross_validate` returns: a pytree.

    Under `per_label`, `scores`, `best` and `best_1se` have a last axis over the labels. So does
    `fold_weights`, if the weights have one.
    """

    scores: Array
    """`(grid, folds)` held-out scores; NaN where a fit diverged or the score is undefined."""
    fits: Result
    """The fit behind each score."""
    best: Array
    """The index into the grid of the best mean score, under `fold_weights`."""
    best_1se: Array
    """The index of the strongest penalty whose score is within one standard error of the best."""
    logits: Array
    """At `best`, each row's logits from the fit that held it out; NaN if none did."""
    result: Result
    """At `best`, the fit to all rows."""
    folds: Array
    """The fold that held out each row."""
    fold_weights: Array
    """What each fold counts for in the choice: its held-out weight, or 0 if it was left out."""
    result_1se: Result
    """At `best_1se`, the fit to all rows."""
    grid: Array | None
    """The strength of each penalty, unless those were given feature by feature."""
    l2: Array | None
    l1: Array | None
    """`l2` and `l1` have a first axis over the grid, so `l1[best]` can be passed to `fit`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "fold_weights" not in state:  # release 0.1 counted the folds alike, and kept no more
            alike = np.ones_like(state["scores"])[..., 0, :]
            vars(self).update(fold_weights=alike, result_1se=None, grid=None, l2=None, l1=None)
        vars(self).update(state)

    @in_standard_modes
    def __repr__(self) -> str:
        if not is_printable((self.scores, self)) or self.fits.status.ndim != 2:
            return f"CrossValidation(scores of shape {np.shape(self.scores)}, ...)"
        cv, status = jax.tree.map(np.asarray, self), np.asarray(self.fits.status)
        lines = [
            f"CrossValidation of {len(status)} penalties in {status.shape[1]} folds: "
            f"{np.sum(status == Status.CONVERGED)} of {status.size} fits converged"
        ]
        for name, at, fit in [
            ("best", cv.best, cv.result),
            ("best_1se", cv.best_1se, cv.result_1se),
        ]:
            line = f"{name:8} {cv._describe(at)}"
            if fit is not None:  # see `__setstate__`
                coef, ending = fit.params.coef, Status(int(fit.status)).name
                line += f", {np.count_nonzero(coef)} of {coef.size} coefficients, {ending}"
            lines.append(line)
        if cv.grid is not None and len(cv.grid) > 1 and np.any(cv.best == cv.grid.argmin()):
            whose = " for some labels" if cv.best.ndim else ""
            lines.append(
                f"The weakest penalty is the best{whose}, so a weaker one may be better still."
            )
        return "\n  ".join(lines)

    def _describe(self, at: Array) -> str:
        if at.ndim:
            return f"{np.array2string(np.asarray(at), threshold=12)} by label"
        mean, error = over_folds(self.scores, self.fold_weights)
        strength = "" if self.grid is None else f" (penalty {self.grid[at]:.3g})"
        return f"{at}{strength}: score {mean[at]:.4g} +- {error[at]:.2g}"


def cross_validate(
    X: Features,
    y: Numbers,
    *,
    l2: Grid = 0.0,
    l1: Grid | None = None,
    penalty: Penalty | Sequence[Penalty] | None = None,
    l1_ratio: Numbers | None = None,
    penalty_factor: Numbers | None = None,
    n_penalties: int = 50,
    folds: int | Numbers = 5,
    groups: Labels | None = None,
    key: Array | None = None,
    metric: str | Callable[[Array, Array, Array], Array] = "nll",
    per_label: bool = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> CrossValidation:
    """Score each penalty on held-out rows, choose the best, and refit there on all rows.

    Each fold counts by the weight of the rows that it holds out, as in cv.glmnet. A penalty with a
    fit that did not converge is never chosen. A fold that fails at every penalty, as one that
    lacks a class does, is left out of the choice.

    Args:
        X, y: As in `fit`.
        l2, l1, penalty, l1_ratio, penalty_factor, n_penalties: The grid, as in `path`.
        folds: A number of stratified folds, or a fold number for each row, where -1 always trains.
        groups: A label for each row. Rows of one group share a fold, as do those of a stratum.
            No stratum may be in two groups, or in two of the `folds` given.
        key: Shuffles the rows before they are dealt to the folds.
        metric: "nll", "accuracy", "brier_score", "roc_auc", "average_precision", the same by
            their names in `jaxlogit.metrics`, or a traceable `fn(y, logits, weights)` for which
            lower is better. It is given all rows, with a weight of zero for those that trained.
        per_label: For `OneVsAll`, each label chooses its own penalty, by the metric of its own
            binary problem. `result`, `result_1se` and `logits` have each label at its choice.
        mesh: Spreads the fits over its devices; under `l1`, the folds.
        options: `fit`'s other keywords. Each fold finds its `class_weight` from its training
            rows, and the scores have none.

    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> cv = cross_validate(X, X[:, 0] + X[::-1, 0] / 2 > 0, l1="auto", n_penalties=10)
    >>> (cv.result_1se.params.coef != 0).tolist()
    [True, False, False, False, False]
    """
    settings, inputs, controls, grid = prepare_grid(
        X, y, l2, l1, penalty, l1_ratio, penalty_factor, n_penalties, options
    )
    settings = batches.over_mesh(settings, mesh)
    controls = without_start(settings, inputs, controls)
    frames.check_rows_aligned(X=X, y=y, folds=folds, groups=groups)
    # An unsuitable metric raises here, before anything is fitted.
    if per_label:
        by_label.check(settings.model, inputs)
        by_label.metric_of_each(metric, settings.model)
    else:
        as_metric(metric, settings.model, np.ndim(inputs.weights) == 2)
    inputs, numbers, n_folds = assign_folds(
        settings.model, inputs, folds, groups, options.get("strata"), key
    )
    found = _choose_and_refit(settings, inputs, controls, numbers, n_folds, metric, bool(per_label))
    report_lanes(settings, inputs, controls, found.fits, X)
    _report_undefined_scores(found, metric)
    if not is_concrete(found.scores) or not np.isnan(found.scores).all():
        report_lanes(settings, inputs, controls, found.result, X, "refits on all rows")
        if is_readable(found.best, found.best_1se) and not np.array_equal(
            found.best, found.best_1se
        ):
            report_lanes(settings, inputs, controls, found.result_1se, X, "refits at `best_1se`")
    found = replace(found, **carried_grid(grid, inputs, found.scores))
    return naming.attach(found, naming.of_data(X, y, options.get("offset"), options.get("init")))


class _Choice(NamedTuple):
    """The fields of a `CrossValidation` that come from the folds."""

    scores: Array
    fits: Result
    best: Array
    best_1se: Array
    logits: Array
    folds: Array
    fold_weights: Array


def _choose_and_refit(
    settings: Settings, inputs: Inputs, controls: Controls, folds: Array, n_folds: int,
    metric: str | Score, per_label: bool,
) -> CrossValidation:  # fmt: skip
    how = Static((n_folds, metric, per_label), callable(metric))
    size, n = len(inputs.l2), len(inputs.y)
    lanes = n_folds * (1 if batches.has_kinks(inputs) else size)

    def cut(found: tuple[_Choice, Array]) -> tuple[_Choice, Array]:
        scores, fits = padding.first_lanes((found[0].scores, found[0].fits), size)
        logits = padding.first(found[0].logits, n)
        return found[0]._replace(scores=scores, fits=fits, logits=logits, folds=folds), found[1]

    job = Job.of(settings, inputs, controls, folds, how, fits=lanes, has_grid=True)
    padded_folds = job.by_row(folds, -1)  # no fold holds out a row of padding
    choice, least_status = job.with_longer_grid().run(_choose_on_folds, padded_folds, how, cut=cut)
    del job  # which holds a copy of X
    # The refits are padded as a single fit is, so that they share its program.
    chosen = choice.best, choice.best_1se, least_status
    job = Job.of(settings, inputs, controls, chosen, has_grid=True).with_longer_grid()
    result, result_1se = job.run(_refits, *chosen)
    # The caller adds the grid.
    return CrossValidation(
        **choice._asdict(), result=result, result_1se=result_1se, grid=None, l2=None, l1=None
    )


def _report_undefined_scores(found: CrossValidation, metric: str | Score) -> None:
    scores, status = primals(found.scores), found.fits.status
    if not is_concrete(scores, status):
        return
    undefined = np.isnan(np.atleast_3d(scores)).any(axis=2) & (
        np.asarray(status) == Status.CONVERGED
    )
    if not undefined.any():
        return
    folds = np.flatnonzero(undefined.any(axis=0))
    message = (
        f"The metric {metric!r} is NaN in fold {folds[:10].tolist()}. "
        "Give every fold held-out rows of positive weight, and for 'roc_auc' of every class."
    )
    if np.isnan(scores).all():
        raise ValueError(message)
    warn(f"{message} Those scores are left out of the choice.", UserWarning)


def _labels(model: Model, y: Array) -> Array:
    """The labels as a metric receives them: class numbers are turned back into integers."""
    is_whole = model.whole_labels if isinstance(model, SeveralLogits) else model.intercept_shape
    return y.astype(int) if y.ndim == 1 and is_whole else y


def _logits(model: Model, inputs: Inputs, params: Params) -> Array:
    # NaN parameters are zeroed, or an invalid lane would spoil the other lanes' gradients.
    design, params = inputs.X, jax.tree.map(lambda a: jnp.where(jnp.isnan(a), 0, a), params)
    product = design.times(
        design.to_working(params.coef, model._common_intercept(params.intercept))
    )
    z = row_logits(model, product, Rows(inputs.weights, inputs.y, inputs.offset))
    return model._completed(z, params.intercept) if n_cuts(model) else z


def _training(folds: Array, inputs: Inputs, fold: Array) -> Inputs:
    held_out = along_rows(folds == fold, inputs.weights)
    return inputs._replace(weights=jnp.where(held_out, 0, inputs.weights))


def _at_lane(folds: Array, n_folds: Static[int], inputs: Inputs, lane: Array) -> Inputs:
    index, fold = lane // n_folds.value, lane % n_folds.value
    return batches.at_penalty(_training(folds, inputs, fold), index)


def _choose_on_folds(
    settings: Settings, unstaged: Inputs, controls: Controls, folds: Array, static: Static
) -> tuple[_Choice, Array]:
    """The choice, and the best status that the refit at each of its two penalties may claim."""
    (n_folds, name, per_label), size = static.value, len(unstaged.l2)
    most = batches.lanes_per_chunk(settings, unstaged, controls)
    inputs = unstaged.staged(settings, "whole")
    metric = (by_label.metric_of_each if per_label else as_metric)(name, settings.model)
    y, quiet = _labels(settings.model, inputs.y), replace(settings, progress=False)

    def one_fold(fold: Array) -> Result:
        return batches.warm_started(quiet, _training(folds, inputs, fold), controls)

    if not batches.has_kinks(inputs):
        vary = Partial(_at_lane, folds, Static(n_folds))
        flat = fit_lanes(settings, unstaged, inputs, controls, vary, size * n_folds)
        fits = jax.tree.map(lambda a: a.reshape(size, n_folds, *a.shape[1:]), flat)
    else:
        # Folds that each have their own working set of columns cannot share a pass over X.
        apart = picks_columns(batches.at_penalty(inputs, jnp.asarray(0)).objective(settings))
        by_fold = batches.side_by_side(settings, one_fold, n_folds, 1 if apart else most)
        fits = jax.tree.map(lambda a: a.swapaxes(0, 1), by_fold)

    def score(lane: Array) -> tuple[Array, Array]:
        index, fold = lane // n_folds, lane % n_folds
        params = jax.tree.map(lambda a: a[index, fold], fits.params)
        held_out = jnp.where(along_rows(folds == fold, inputs.weights), inputs.weights, 0)
        held = held_out.sum(axis=0 if per_label else None)
        return metric.score(y, _logits(settings.model, inputs, params), held_out), held

    def by_penalty_and_fold(function: Callable[[Array], T]) -> T:
        found = batches.side_by_side(quiet, function, size * n_folds, most)
        return jax.tree.map(lambda a: a.reshape(size, n_folds, *a.shape[1:]), found)

    def is_spared(lane: Array) -> Array:
        training = _at_lane(folds, Static(n_folds), inputs, lane)
        return by_label.is_spared(settings.model, training, fits.status.ravel()[lane])

    scores, held = by_penalty_and_fold(score)
    lost = (fits.status == Status.DIVERGED.value) | (fits.status > Status.SEPARATED.value)
    scores = jnp.where(along_rows(lost, scores), np.nan, scores)
    if (given := batches.is_given(inputs)) is not None:
        scores = jnp.where(along_rows(given, scores), scores, np.nan)
    losses, has_failed = metric.sign * scores, failed(fits.status, floats(controls.tol))
    if per_label:
        has_failed = has_failed[..., None] & ~by_penalty_and_fold(is_spared)
        choose, strength, params_at = _choose_by_label, by_label.strengths, by_label.params_at
    else:
        choose, strength, params_at = _choose, batches.strength, _params_at
    best, best_1se, weights, least_status = choose(
        losses, held[0], has_failed | jnp.isnan(scores), strength(settings, inputs), fits.status
    )
    least_status = jnp.where(jnp.isnan(scores).all(), Status.INVALID_INPUT.value, least_status)
    logits = _out_of_fold(settings.model, params_at(fits.params, best), inputs, folds)
    return _Choice(scores, fits, best, best_1se, logits, folds, weights), least_status


def _refits(
    settings: Settings, inputs: Inputs, controls: Controls, best: Array, best_1se: Array,
    least_status: Array,
) -> tuple[Result, Result]:  # fmt: skip
    inputs = inputs.staged(settings, "whole")

    def refit(item: tuple[Array, Array]) -> Result:
        at_choice = by_label.inputs_at if best.ndim else batches.at_penalty
        result = batches.one_fit(settings, at_choice(inputs, item[0]), controls)
        status = jnp.maximum(result.status, item[1])
        return replace(result, params=nan_if_invalid(result.params, status), status=status)

    refits = lax.map(refit, (jnp.stack([best, best_1se]), least_status))
    return jax.tree.map(itemgetter(0), refits), jax.tree.map(itemgetter(1), refits)


def _choose(
    losses: Array, held_out: Array, unusable: Array, strength: Array, status: Array
) -> tuple[Array, Array, Array, Array]:
    """Return `best`, `best_1se`, `fold_weights`, and the best status that each refit may claim.

    A fold counts unless it holds out no weight or is unusable at every penalty. A penalty is
    eligible if it is usable in every fold that counts.
    """
    counted = ~unusable.all(axis=0) & (held_out > 0)
    eligible = ~(unusable & counted[None]).any(axis=1) & counted.any()
    sound = eligible.any()
    weights = jnp.where(jnp.where(sound, counted, ~jnp.isnan(losses).all(axis=0)), held_out, 0)
    mean, error = over_folds(losses, weights)
    mean = jnp.where((eligible | ~sound) & ~jnp.isnan(mean), mean, np.inf)
    best = mean.argmin()
    within = mean <= mean[best] + jnp.nan_to_num(error[best])
    best_1se = jnp.where(within, strength, -np.inf).argmax()
    # If no penalty was eligible, a refit must not look like a success.
    worst = status[jnp.stack([best, best_1se])].max(axis=1)
    return best, best_1se, weights, jnp.where(sound, Status.CONVERGED.value, worst)


def _choose_by_label(
    losses: Array, held_out: Array, unusable: Array, strength: Array, status: Array
) -> tuple[Array, Array, Array, Array]:
    """`_choose` for each label. If the labels share weights, a fold counts if it does for any."""
    has_own = held_out.ndim == 2
    each = jax.vmap(_choose, (2, 1 if has_own else None, 2, 1, None), -1)
    best, best_1se, weights, least_status = each(losses, held_out, unusable, strength, status)
    return best, best_1se, weights if has_own else weights.max(axis=1), least_status.max(axis=1)


def _params_at(params: Params, best: Array) -> Params:
    return jax.tree.map(lambda leaf: leaf[best], params)


def _out_of_fold(model: Model, params: Params, inputs: Inputs, folds: Array) -> Array:
    """Each row's logits under the `params` of the fold that held it out, or NaN if none did."""

    def add_fold(logits: Array, item: tuple[Array, Params]) -> tuple[Array, None]:
        own = (folds == item[0]) & ~jnp.isnan(item[1].intercept).any()
        return jnp.where(along_rows(own, logits), _logits(model, inputs, item[1]), logits), None

    blank = jnp.full((len(folds), *model.intercept_shape), np.nan, inputs.y.dtype)
    return lax.scan(add_fold, blank, (jnp.arange(len(params.coef)), params))[0]
