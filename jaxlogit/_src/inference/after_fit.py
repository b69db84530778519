"""Covariance, marginal effects and diagnostics at parameters that the user has fitted."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api import fitting
from jaxlogit._src.basics.arrays import along_rows, by_row
from jaxlogit._src.basics.types import Params
from jaxlogit._src.execution.kernels import Found, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host import conversion, diagnosis, reporting
from jaxlogit._src.host.frames import check_rows_aligned
from jaxlogit._src.inference import arguments, estimation, goodness, information
from jaxlogit._src.inference.coefficients import coefficients, delta_method
from jaxlogit._src.inference.information import Fitted, Information
from jaxlogit._src.inference.sandwich import Errors, count_parameters
from jaxlogit._src.inference.tables import Estimates, Labels, wald
from jaxlogit._src.optimum.solving import Controls
from jaxlogit._src.problem.inputs import Inputs, Settings, floats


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
    X: Any,
    y: Any,
    *,
    kind: str = "model",
    clusters: Any = None,
    weights: Any = None,
    weight_kind: str = "frequency",
    offset: Any = None,
    fit_intercept: bool = True,
    firth: bool = False,
) -> Array:
    """The covariance matrix of the `params` of an unpenalized fit, intercept first.

    For softmax it is that of the `(d + 1, k - 1)` coefficients against class 0, raveled. The row
    and the column of an aliased or separated coefficient are NaN. The keywords are `infer`'s.

    >>> X, y, trials = [[0.0], [1.0]], [0.2, 0.5], [50, 40]
    >>> params = fitting.fit(X, y, weights=trials).params
    >>> round(float(covariance(params, X, y, weights=trials)[1, 1]), 3)
    0.225
    """
    fit = _Fit.checked(params, X, y, weights, offset, fit_intercept, firth)
    check_rows_aligned(X=X, y=y, clusters=clusters)
    return fit.run(_covariance, arguments.errors(fit.inputs, kind, clusters, weight_kind))


def marginal_effects(
    params: Params,
    X: Any,
    y: Any,
    *,
    kind: str = "model",
    clusters: Any = None,
    weights: Any = None,
    weight_kind: str = "frequency",
    offset: Any = None,
    fit_intercept: bool = True,
    firth: bool = False,
    names: Sequence[str] | None = None,
    level: Any = 0.95,
) -> Estimates:
    """The slope of the probability in each feature, averaged over the rows, with its errors.

    The arrays are `(d,)`, or `(d, k)` for softmax. The errors come from the delta method. The
    keywords are `infer`'s.
    """
    fit = _Fit.checked(params, X, y, weights, offset, fit_intercept, firth, names)
    check_rows_aligned(X=X, y=y, clusters=clusters)
    errors = arguments.errors(fit.inputs, kind, clusters, weight_kind)
    terms = arguments.terms(fit.names, fit.inputs.X.shape[1], intercept=False)
    classes = tuple(range(getattr(params.model, "k", 0)))
    labels = Labels("Average marginal effects", errors.describe(), terms, classes)
    return Estimates(**fit.run(_effects, errors, arguments.level(level)), _labels=labels)


def diagnostics(
    params: Params,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    firth: bool = False,
) -> Diagnostics:
    """Each row's `leverage`, and its `pearson` and `deviance` residuals, as R's `glm` has them."""
    return _Fit.checked(params, X, y, weights, offset, fit_intercept, firth).run(_diagnostics)


class _Fit(NamedTuple):
    settings: Settings
    inputs: Inputs
    params: Params
    names: list[str] | None

    @classmethod
    def checked(
        cls, params: Any, X: Any, y: Any, weights: Any, offset: Any, intercept: bool, firth: bool,
        names: Any = None,
    ) -> "_Fit":  # fmt: skip
        params, batch = conversion.parameters(params)
        if batch:
            raise ValueError(f"`params` has lanes {batch}. Select one, or use `jax.vmap`.")
        d = len(params.coef)
        settings, inputs, _ = fitting.prepare(
            X, y, model=params.model, weights=weights, offset=offset, fit_intercept=intercept,
            firth=firth, at=params,
        )  # fmt: skip
        arguments.check_problem(params.model, inputs.X)
        conversion.matrix(inputs.X, features=d)
        if is_concrete(params):
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
                raise ValueError("`params` holds NaN or infinity. Pass `result.params` of a fit.")
            if not intercept and np.any(params.intercept):
                raise ValueError(
                    "`params.intercept` is not zero, but `fit_intercept` is false. Pass the "
                    "`fit_intercept` of the fit."
                )
        return cls(settings, inputs, params, arguments.feature_names(names, X, d))

    def run(self, finish: Callable[..., Any], *more: Any) -> Any:
        settings, inputs = self.settings, self.inputs
        controls = Controls(init=self.params)
        answer, valid, separated, counts = fitting.run(
            _answer, settings, inputs, controls, Static(finish), *more
        )
        if is_concrete(valid, separated):
            if not valid and is_concrete(inputs):
                diagnosis.check_values(settings.model, inputs, self.names)
            if np.any(separated):
                features = np.asarray(separated)[int(settings.intercept) :]
                reporting.warn_of_separation(
                    settings.model, inputs, features, settings.intercept, self.names
                )
        arguments.warn_of_few_clusters(*counts)
        return answer


def _answer(
    settings: Settings, inputs: Inputs, controls: Controls, finish: Static, *more: Any
) -> tuple[Any, Array, Array, Any]:
    """With whether the input is valid, which columns separate, and the clusters and parameters.

    Any `more` starts with the `Errors`.
    """
    inputs = inputs.staged(settings)
    info = estimation.at_params(settings, inputs, floats(controls.init))
    valid = info.objective.tally.valid & xp.isfinite(info.logits).all()
    separated = coefficients(info, Errors(None, "model", False), xp.ones(1)).separated
    answer = jax.tree.map(
        lambda a: a & valid if a.dtype == bool else xp.where(valid, a, np.nan),
        finish.value(info, inputs, *more),
    )
    n_clusters = more[0].count_clusters(more[0].copies(inputs)) if more else None
    return answer, valid, by_row(separated), (n_clusters, count_parameters(info))


def _covariance(info: Information, inputs: Inputs, errors: Errors) -> Array:
    return coefficients(info, errors, errors.copies(inputs)).masked_covariance()


def _effects(info: Information, inputs: Inputs, errors: Errors, level: Array) -> dict[str, Array]:
    design, fitted = info.objective.design, Fitted.of(info.objective, info.logits, info.factor)
    scale, first = design.widen(design.per_column(design.scale)), int(design.intercept)
    values, jacobian = _mean_slopes(fitted, design.widen(info.theta), scale).sums
    values, jacobian = design.trim(values)[first:], design.trim(jacobian, 0, 1)
    jacobian = jacobian[len(jacobian) - values.size :]
    found = delta_method(
        values, jacobian, info.aliased[first:], info, errors, errors.copies(inputs)
    )
    # If every row is separated, every slope vanishes, and with it the sign that it means nothing.
    separated = (found.separated | ~info.factor.any()) & ~found.aliased
    return wald(found.values, found.covariance, xp.rounded(level), found.aliased, separated)


@kernel
def _mean_slopes(fitted: Fitted, theta: Array, scale: Array) -> Found:
    """In each column of the design, and their Jacobian in the flat parameters."""
    model = fitted.model

    def slopes(move: Array) -> Array:
        move = information.unflatten(move, theta.shape)
        curvature = model.curvature(fitted.logits + fitted.matrix.times(move), fitted.targets)
        coef = (theta + move) * along_rows(scale, theta)

        def mean_response(dz: Array) -> Array:
            # The loss's slope is `p - y`, so its Hessian is how `p` follows the logits.
            return xp.matmul(fitted.rows.weights, model.hessian_times(curvature, dz))

        if coef.ndim == 1:
            return coef * mean_response(jnp.ones(()))
        return xp.matmul(coef, lax.map(mean_response, jnp.eye(coef.shape[1])))

    moves = jnp.eye(len(fitted.factor))
    here = jnp.zeros(len(moves))
    jacobian = lax.map(lambda move: jax.jvp(slopes, (here,), (move,))[1].ravel(), moves).T
    return Found(sums=(slopes(here), jacobian))


def _diagnostics(info: Information, inputs: Inputs) -> Diagnostics:
    found = _row_diagnostics(Fitted.of(info.objective, info.logits, info.factor), inputs.weights)
    return Diagnostics(*map(inputs.X.real_rows, found))


@row_map
def _row_diagnostics(fitted: Fitted, weights: Array | None) -> Diagnostics:
    model, logits, (covariances, hessians) = fitted.model, fitted.logits, fitted.row_matrices()
    leverage = fitted.rows.weights * jnp.sum(covariances * hessians, axis=(1, 2))
    root_weights = jnp.ones_like(leverage) if weights is None else jnp.sqrt(weights)
    residuals = -model.slope(logits, fitted.targets)
    # For softmax the curvature is each class's probability, which is Pearson's divisor.
    spread = jnp.sqrt(model.curvature(logits, fitted.targets))
    weighted = along_rows(root_weights, residuals) * residuals
    pearson = weighted / jnp.where(weighted == 0, 1, spread)
    deviance = root_weights * jnp.sqrt(goodness.row_deviances(model, fitted.rows.y, logits))
    signs = jnp.sign(residuals) if logits.ndim == 1 else 1
    return Diagnostics(leverage, pearson, signs * deviance)
