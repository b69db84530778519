"""Covariance, marginal effects and diagnostics at parameters that the user has fitted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import ErrorKind, Features, Numbers, PyTree, WeightKind
from jaxlogit._src.aliases import Labels as RowLabels
from jaxlogit._src.api.inference import arguments, estimation, goodness, information
from jaxlogit._src.api.inference.estimation import Quantities, coefficients
from jaxlogit._src.api.inference.finished_fit import NOT_OPTIMAL, FinishedFit, single_fit
from jaxlogit._src.api.inference.information import Information
from jaxlogit._src.api.inference.printing import Labels
from jaxlogit._src.api.inference.ranges import staged_in_range
from jaxlogit._src.api.inference.sandwich import Errors, covariance_of
from jaxlogit._src.api.inference.tables import Estimates, wald, without_last
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_concrete, primals
from jaxlogit._src.host.inputs import padding
from jaxlogit._src.host.inputs.frames import check_rows_aligned
from jaxlogit._src.host.inputs.warn import offering
from jaxlogit._src.host.reports import reporting
from jaxlogit._src.numerics.arrays import along_rows, as_float, by_row, matmul
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.results import Params
from jaxlogit._src.solving.stages.solving import Controls

T = TypeVar("T")


class Diagnostics(NamedTuple):
    """What `diagnostics` returns, with a value for each row."""

    leverage: Array
    """The diagonal of the hat matrix; for softmax, its blocks' traces. It sums to the rank."""
    pearson: Array
    """Residuals whose squares sum to Pearson's chi-square: `(n,)`, or `(n, k)`."""
    deviance: Array
    """Residuals whose squares sum to the deviance. For softmax they have no sign."""


def covariance(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    kind: ErrorKind = "model",
    clusters: RowLabels | None = None,
    weights: Numbers | None = None,
    weight_kind: WeightKind | None = None,
    offset: Numbers | None = None,
    strata: RowLabels | None = None,
    fit_intercept: bool = True,
    firth: bool = False,
) -> Array:
    """The covariance matrix of the `params` of an unpenalized fit, intercept first.

    It is `inv(H)` for the Hessian `H` of the summed loss, or the sandwich `inv(H) @ M @ inv(H)`,
    where `M` sums the outer products of the rows' or the clusters' scores.

    For softmax it is that of the `(d + 1, k - 1)` coefficients against class 0, raveled. The row
    and the column of an aliased or separated coefficient are NaN.

    Args:
        params: The optimum for `X` and `y`. Any others raise, or if traced give NaN.
        X, y, weights, offset, strata, fit_intercept, firth: As they were in that fit.
        kind, clusters, weight_kind: As in `infer`.

    >>> X, y, trials = [[0.0], [1.0]], [0.2, 0.5], [50, 40]
    >>> params = fit(X, y, weights=trials).params
    >>> round(float(covariance(params, X, y, weights=trials)[1, 1]), 3)
    0.225
    """
    fit = UnpenalizedFit(
        params, X, y, kind=kind, clusters=clusters, weight_kind=weight_kind, weights=weights,
        offset=offset, strata=strata, fit_intercept=fit_intercept, firth=firth,
    )  # fmt: skip
    spare = fit.padded.spare_columns * len(params.model._identified_logits)

    def cut(found: tuple[Array, Array]) -> tuple[Array, Array]:
        size = len(found[0]) - spare
        return padding.first(found[0], size)[:, :size], found[1]

    matrix, is_beyond = fit.run(_covariance, cut)
    if is_concrete(is_beyond) and is_beyond:
        raise ValueError(
            f"A column's units are so extreme that {matrix.dtype} cannot hold the variance of its "
            "coefficient. Rescale the column, or read `se` from `infer`, which it can hold."
        )
    return matrix


def marginal_effects(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    kind: ErrorKind = "model",
    clusters: RowLabels | None = None,
    weights: Numbers | None = None,
    weight_kind: WeightKind | None = None,
    offset: Numbers | None = None,
    fit_intercept: bool = True,
    firth: bool = False,
    names: Sequence[str] | None = None,
    level: Numbers = 0.95,
) -> Estimates:
    """The slope of the mean in each feature, averaged over the rows, with its errors.

    For `Binary`, that is the weighted mean of `p * (1 - p)`, times `coef`.
    The arrays are `(d,)`, or `(d, k)` for softmax. The errors come from the delta method.

    Args:
        params: The optimum for `X` and `y` without a penalty, as in `covariance`.
        X, y, weights, offset, fit_intercept, firth: As they were in that fit.
        kind, clusters, weight_kind, names, level: As in `infer`.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> round(float(marginal_effects(fit(X, y).params, X, y).coef[0]), 2)
    0.18
    """
    fit = UnpenalizedFit(
        params, X, y, kind=kind, clusters=clusters, weight_kind=weight_kind, names=names,
        level=level, weights=weights, offset=offset, fit_intercept=fit_intercept, firth=firth,
    )  # fmt: skip
    arguments.require_rows(
        params.model, "`marginal_effects`", "Use `jaxlogit.formula`, or `predict_proba`."
    )
    terms = arguments.terms(fit.names, fit.inputs.X.shape[1], intercept=False)
    classes = tuple(range(getattr(params.model, "k", 0)))
    labels = Labels("Average marginal effects", fit.errors.describe(), terms, classes)
    arrays = fit.run(_effects, lambda a: a | without_last(a, fit.padded.spare_columns), fit.level)
    return Estimates(**arrays, _labels=labels)


def diagnostics(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    fit_intercept: bool = True,
    firth: bool = False,
) -> Diagnostics:
    """Each row's `leverage`, and its `pearson` and `deviance` residuals, as R's `glm` has them.

    For `Binary`, with `v = p * (1 - p)`, the leverage is `w * v * x @ covariance @ x`, and
    Pearson's residual is `(y - p) * sqrt(w / v)`. The squares of `deviance` sum to the deviance.

    Args:
        params: The optimum for `X` and `y` without a penalty, as in `covariance`.
        X, y, weights, offset, fit_intercept, firth: As they were in that fit.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> round(float(diagnostics(fit(X, y).params, X, y).leverage.sum()), 3)
    2.0
    """
    arguments.require_rows(
        single_fit(params).model, "`diagnostics`", "Use `nll` with `reduce=False`."
    )
    fit = UnpenalizedFit(
        params, X, y, weights=weights, offset=offset, fit_intercept=fit_intercept, firth=firth
    )
    return fit.run(_diagnostics, lambda rows: padding.first_lanes(rows, len(fit.inputs.y)))


class UnpenalizedFit(FinishedFit):
    """A finished fit without a penalty, and the standard errors that are asked of it."""

    def __init__(
        self, params: Params, X: Features, y: Numbers, *, weights: Numbers | None,
        offset: Numbers | None, fit_intercept: bool, strata: RowLabels | None = None,
        firth: bool = False, kind: ErrorKind = "model", clusters: RowLabels | None = None,
        weight_kind: WeightKind | None = None, names: Sequence[str] | None = None,
        level: Numbers = 0.95,
    ) -> None:  # fmt: skip
        params = single_fit(params)
        super().__init__(
            params, X, y, weights=weights, offset=offset, fit_intercept=fit_intercept,
            strata=strata, firth=firth,
        )  # fmt: skip
        arguments.check_problem(params.model, self.inputs.X)
        if is_concrete(params):
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
                raise ValueError("`params` holds NaN or infinity. Pass `result.params` of a fit.")
            if not fit_intercept and np.any(params.intercept):
                raise ValueError(
                    "`params.intercept` is not zero, but `fit_intercept` is false. Pass the "
                    "`fit_intercept` of the fit."
                )
        check_rows_aligned(X=X, y=y, clusters=clusters)
        self.errors = arguments.errors(
            self.settings.model, self.inputs, kind, clusters, weight_kind
        )
        self.names = arguments.feature_names(names, X, len(params.coef))
        self.level = arguments.level(level)
        self.padded = self.job(self.errors, self.level)

    def run(
        self, finish: Callable[..., T], cut: Callable[[PyTree], PyTree], *more: Array,
        takes_firth: bool = True,
    ) -> T:  # fmt: skip
        """Return `finish(info, inputs, errors, *more)`. Raise or warn if the fit is unsuitable.

        `cut` removes any padding from that answer. The messages name `firth` only if the entry
        point `takes_firth`.
        """
        settings, inputs, job = self.settings, self.inputs, self.padded
        errors = replace(self.errors, clusters=job.by_row(self.errors.clusters, axis=1))
        answer, valid, separated, counts = job.run(
            _answer, errors, Static(finish), *more, cut=lambda found: (cut(found[0]), *found[1:])
        )
        if is_concrete(valid, separated):
            firth = ", `firth`" if takes_firth else ""
            advice = (
                "The likely cause is a penalty or bounds in the fit: refit without them, or use "
                "`jaxlogit.bootstrap`. Otherwise pass the `weights` (times any class weights), "
                f"`offset`{firth} and `fit_intercept` of a fit that converged on these rows."
            )
            self.require((valid, f"{NOT_OPTIMAL} {advice}"))
            if (separated := np.asarray(separated)).any():
                features = separated[len(separated) - job.inputs.X.shape[1] :][: inputs.X.shape[1]]
                given = primals((settings, inputs, self.params))
                with offering("firth") if takes_firth and not errors.sampling else offering():
                    reporting.warn_of_separation(*given, features, self.names)
        arguments.warn_of_few_clusters(*counts)
        return answer


def _answer(
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    errors: Errors,
    finish: Static,
    *more: Array,
) -> tuple[PyTree, Array, Array, tuple[Array | None, Array]]:
    """The traced part of `UnpenalizedFit.run`.

    Returns the answer, whether it is valid, which columns separate the data, and the numbers of
    clusters and of parameters.
    """
    inputs = staged_in_range(settings, inputs)
    info, optimal = estimation.at_params(settings, inputs, floats(controls.init))
    valid = info.objective.summary.valid & jnp.isfinite(info.logits).all() & optimal
    answer = jax.tree.map(
        lambda a: a & valid if a.dtype == bool else jnp.where(valid, a, np.nan),
        finish.value(info, inputs, errors, *more),
    )
    counts = errors.count_clusters(errors.copies(inputs)), info.n_params
    return answer, valid, by_row(coefficients(info).separated), counts


def _covariance(info: Information, inputs: Inputs, errors: Errors) -> tuple[Array, Array]:
    """The matrix, and whether it has an entry that the dtype cannot hold."""
    found = coefficients(info)
    covariance = found.masked(covariance_of(found.jacobian, info, errors, errors.copies(inputs)))
    matrix = covariance.matrix
    return matrix, (jnp.isnan(matrix) & ~jnp.isnan(covariance.scaled)).any()


def _effects(info: Information, inputs: Inputs, errors: Errors, level: Array) -> dict[str, Array]:
    found = _mean_slopes(info)
    covariance = covariance_of(found.jacobian, info, errors, errors.copies(inputs))
    # If every row is separated, every slope and its Jacobian vanish, so the test for separated
    # effects finds nothing. A factor of zeros marks that case.
    separated = (found.separated | ~info.factor.any()) & ~found.aliased
    return wald(found.values, covariance, as_float(level), found.aliased, separated)


def _mean_slopes(info: Information) -> Quantities:
    """The average slope of the mean in each feature."""
    model, design = info.objective.model, info.objective.design

    def slopes(move: Array) -> Array:
        move = information.unflatten(move, info.theta.shape)
        z, coef = info.logits + info.matrix.times(move), design.to_user(info.theta + move)[0]

        def mean_response(dz: Array | float) -> Array:
            return matmul(
                info.rows.weights, jax.jvp(model.mean, (z,), (jnp.zeros_like(z) + dz,))[1]
            )

        if coef.ndim == 1:
            return coef * mean_response(1.0)
        return matmul(coef, lax.map(mean_response, jnp.eye(coef.shape[1])))

    moves = jnp.eye(len(info.factor))
    here = jnp.zeros(len(moves))
    jacobian = lax.map(lambda move: jax.jvp(slopes, (here,), (move,))[1].ravel(), moves).T
    return Quantities.of(info, slopes(here), jacobian, info.aliased[design.first_feature :])


def _diagnostics(info: Information, inputs: Inputs, _: Errors) -> Diagnostics:
    model, logits, (covariances, hessians) = info.objective.model, info.logits, info.row_matrices()
    leverage = info.rows.weights * jnp.sum(covariances * hessians, axis=(1, 2))
    root_weights = jnp.ones_like(leverage) if inputs.weights is None else jnp.sqrt(inputs.weights)
    residuals, variance = model._pearson(logits, info.targets)
    weighted = along_rows(root_weights, residuals) * residuals
    pearson = weighted / jnp.where(weighted == 0, 1, jnp.sqrt(variance))
    deviance = root_weights * jnp.sqrt(goodness.row_deviances(model, info.rows.y, logits))
    signs = jnp.sign(residuals) if logits.ndim == 1 else 1
    return Diagnostics(leverage, pearson, signs * deviance)
