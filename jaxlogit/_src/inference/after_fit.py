"""Covariance, marginal effects and diagnostics at parameters that the user has fitted."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api import fitting
from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import along_rows, matmul
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.sharded import program
from jaxlogit._src.host import conversion, diagnosis, reporting
from jaxlogit._src.host.frames import check_rows_aligned
from jaxlogit._src.inference import arguments, estimation, goodness, information
from jaxlogit._src.inference.coefficients import coefficients, delta_method
from jaxlogit._src.inference.information import Information
from jaxlogit._src.inference.sandwich import Errors
from jaxlogit._src.inference.tables import Estimates, Labels, wald
from jaxlogit._src.optimum.solving import Settings
from jaxlogit._src.problem.inputs import Inputs, floats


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
            firth=firth,
        )  # fmt: skip
        arguments.check_problem(params.model, inputs.X)
        conversion.matrix(inputs.X, features=d)
        if reporting.is_concrete(params):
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
        info, valid, separated = _examine(settings, inputs, self.params)
        if reporting.is_concrete(valid, separated):
            if not valid and reporting.is_concrete(inputs):
                diagnosis.check_values(settings.model, inputs, self.names)
            if np.any(separated):
                features = separated[int(settings.intercept) :]
                reporting.warn_of_separation(
                    settings.model, inputs, features, settings.intercept, self.names
                )
        return _answer(finish, valid, info, inputs._replace(X=None), *more)


@program
def _examine(
    settings: Settings, inputs: Inputs, params: Params
) -> tuple[Information, Array, Array]:
    """The information, whether the input is valid, and which columns of the design separate.

    This part is slow to compile, so it is a program of its own that every kind of answer shares.
    """
    info = estimation.at_params(settings, *floats((inputs, params)))
    valid = inputs.as_floats().valid(settings.model) & jnp.isfinite(info.logits).all()
    separated = coefficients(info, Errors(None, "model", False), jnp.ones(1)).separated
    return info, valid, separated.reshape(len(separated), -1).any(axis=1)


@program
def _answer(
    finish: Callable[..., Any], valid: Array, info: Information, inputs: Inputs, *more: Any
) -> Any:
    return jax.tree.map(
        lambda a: a & valid if a.dtype == bool else jnp.where(valid, a, jnp.nan),
        finish(info, inputs.as_floats(), *more),
    )


def _covariance(info: Information, inputs: Inputs, errors: Errors) -> Array:
    return coefficients(info, errors, errors.copies(inputs)).masked_covariance()


def _effects(info: Information, inputs: Inputs, errors: Errors, level: Array) -> dict[str, Array]:
    objective = info.objective
    design, model = objective.design, objective.model

    def effects(move: Array) -> Array:
        move = information.unflatten(move, objective)
        curvature = models.row_curvature(model, info.logits + design.times(move))
        coef = design.to_user(info.theta + move)[0]

        def mean_response(dz: Array) -> Array:
            # The loss's slope is `p - y`, so its Hessian is how `p` follows the logits.
            return matmul(objective.weights, models.row_hessian_times(model, curvature, dz))

        if coef.ndim == 1:
            return coef * mean_response(jnp.ones(()))
        return matmul(coef, lax.map(mean_response, jnp.eye(coef.shape[1])))

    moves = jnp.eye(len(info.factor))
    here = jnp.zeros(len(moves))
    jacobian = lax.map(lambda move: jax.jvp(effects, (here,), (move,))[1].ravel(), moves).T
    aliased = info.aliased[int(design.intercept) :]
    copies = errors.copies(inputs)
    found = delta_method(effects(here), jacobian, aliased, info, errors, copies)
    # If every row is separated, every slope vanishes, and with it the sign that it means nothing.
    separated = (found.separated | ~info.factor.any()) & ~found.aliased
    return wald(found.values, found.covariance, level.astype(float), found.aliased, separated)


def _diagnostics(info: Information, inputs: Inputs) -> Diagnostics:
    objective, logits = info.objective, info.logits
    covariances, hessians = information.row_matrices(objective, logits, info.factor)
    leverage = objective.weights * jnp.sum(covariances * hessians, axis=(1, 2))
    root_weights = jnp.ones_like(leverage) if inputs.weights is None else jnp.sqrt(inputs.weights)
    residuals = -information.row_slopes(objective.model, logits, objective.targets)
    # For softmax the curvature is each class's probability, which is Pearson's divisor.
    spread = jnp.sqrt(models.row_curvature(objective.model, logits))
    weighted = along_rows(root_weights, residuals) * residuals
    pearson = weighted / jnp.where(weighted == 0, 1, spread)
    deviance = root_weights * jnp.sqrt(goodness.row_deviances(objective, logits))
    signs = jnp.sign(residuals) if logits.ndim == 1 else 1
    return Diagnostics(leverage, pearson, signs * deviance)
