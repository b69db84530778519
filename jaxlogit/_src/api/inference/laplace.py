"""The Gaussian posterior at a fit (MacKay, Neural Computation 4, 1992)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import Features, Numbers, Reduction, Table
from jaxlogit._src.api import prediction
from jaxlogit._src.api.inference import arguments
from jaxlogit._src.api.inference.finished_fit import NOT_OPTIMAL, FinishedFit, single_fit
from jaxlogit._src.api.inference.limit import is_separated
from jaxlogit._src.api.inference.prior import gaussian_prior, is_resolved
from jaxlogit._src.api.inference.ranges import staged_in_range
from jaxlogit._src.api.inference.sandwich import Covariance
from jaxlogit._src.execution import exporting
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import on_device, run
from jaxlogit._src.host.inputs import conversion, options
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.limits import check_lanes
from jaxlogit._src.numerics.arrays import matmul
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.models.centring import Centring
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties.quadratic import Quadratic
from jaxlogit._src.problem.results import Params, bare
from jaxlogit._src.solving.curvature.penalized import inverse_hessian
from jaxlogit._src.solving.stages.solving import Controls
from jaxlogit._src.solving.stopping.optimality import is_optimum

_NODES = np.linspace(-8, 8, 257)
"""Quadrature nodes, in standard deviations.

They give float32's accuracy as long as a logit's standard deviation is at most 30.
"""
_DRAWS = 1024
"""Each draw is paired with its antithetic one, which leaves a standard error of 0.016 at most."""
_AT_ONCE = 16
"""This many perturbations of the parameters share one pass over X."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Laplace:
    """What `laplace` returns: a pytree."""

    params: Params
    """The posterior's mode."""
    covariance: Array
    """The posterior covariance of `params.to_vector().ravel()`, or NaN beyond the dtype's range."""
    log_evidence: Array
    """`log p(y)`, with the parameters integrated out."""
    _root: Array
    """A square root of the covariance, which is `_root @ _root.T`."""

    @in_standard_modes
    def sample(self, key: Array, n: int) -> Params:
        """`n` draws, as `Params` with a leading axis."""
        n = options.count(n, "n", 1)
        check_lanes(n, len(self._one_root()), "Draw fewer at a time.")
        noise = jax.random.normal(options.random_key(key), (n, len(self._root.T)), self._root.dtype)
        moves = _as_params(matmul(noise, self._root.T), self.params)
        model = jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *jnp.shape(a))), self.params.model)
        coef, intercept = self.params.coef + moves.coef, self.params.intercept + moves.intercept
        return replace(self.params, coef=coef, intercept=intercept, model=model)

    @in_standard_modes
    def predict_proba(
        self, X: Features, *, offset: Numbers | None = None, key: Array | None = None
    ) -> Array:
        """`jaxlogit.predict_proba`, averaged over the posterior.

        With one logit a row that is a quadrature. With several it is a mean over 2,048 draws,
        which needs a `key`.
        """
        root, params = self._one_root(), bare(self.params)
        model = prediction.classifier(params.model)
        if model.logit_shape and key is None:
            raise ValueError(
                f"The predictive probabilities of {model} have no closed form, so they are a mean "
                "over draws. Pass `key=jax.random.key(0)`."
            )
        z = prediction.logits(self.params, X, offset=offset)
        key = options.random_key(key) if model.logit_shape else None
        return _by_row(_predictive, params, root, X, z, key)

    @in_standard_modes
    def logit_variance(self, X: Features) -> Array:
        """The posterior variance of each logit, in the shape of `jaxlogit.logits`.

        Softmax ignores a shift of all classes, so there it is that of the logits less their mean.
        """
        root = self._one_root()
        # The logits bring the checks of X. An offset is known, and adds no variance.
        z = prediction.logits(replace(self.params, has_offset=False), X)
        return _by_row(_logit_variance, bare(self.params), root, X, z)

    def _one_root(self) -> Array:
        if self._root.ndim > 2:
            raise ValueError(
                f"This posterior has lanes {self._root.shape[:-2]}. Map over it with `jax.vmap`."
            )
        return self._root

    def __repr__(self) -> str:
        return f"Laplace(log_evidence={self.log_evidence}, covariance {np.shape(self.covariance)})"


exporting.register(Laplace, "jaxlogit.Laplace")


def _as_params(vectors: Array, like: Params) -> Params:
    return Params.from_vector(
        vectors.reshape(len(vectors), -1, *like.model.logit_shape), like.model
    )


def _by_row(
    function: Callable[..., Array], params: Params, root: Array, X: Features, z: Array,
    *more: Array | None,
) -> Array:  # fmt: skip
    """Run `function(params, root, X, z, *more)`, where X may also be a single row."""
    matrix = conversion.matrix(X, features=len(params.coef))
    if matrix.ndim == 1:
        return run(function, params, root, matrix[None], z[None], *more, cache=SMALL)[0]
    return run(function, params, root, matrix, z, *more, cache=SMALL)


def _total(term: Callable[[Array], Array], items: Array) -> Array:
    # The checkpoint keeps reverse-mode differentiation from storing every item's logits.
    add = jax.checkpoint(lambda before, item: (before + term(item), None))
    return lax.scan(add, jnp.zeros_like(jax.eval_shape(term, items[0])), items)[0]


def _logit_variance(params: Params, root: Array, X: Table, *_: Array) -> Array:
    def squares(vectors: Array) -> Array:
        return jnp.square(prediction.batched_logits(_as_params(vectors, params), X)).sum(axis=0)

    vectors = jnp.pad(root.T, ((0, -len(root.T) % _AT_ONCE), (0, 0)))
    by_class = vectors.reshape(len(vectors), -1, *params.model.logit_shape)
    vectors = Centring(params.model, None)(by_class)
    return _total(squares, vectors.reshape(-1, _AT_ONCE, len(root)))


def _predictive(params: Params, root: Array, X: Table, z: Array, key: Array | None) -> Array:
    """The posterior mean of the probabilities: by quadrature, or with a `key` by Monte Carlo."""
    mean = params.model.mean
    if key is None:
        variance = _logit_variance(params, root, X)
        # The variance is kept positive, because the square root has no derivative at zero.
        spread = jnp.sqrt(jnp.maximum(variance, jnp.finfo(z.dtype).tiny))
        density = np.exp(-(_NODES**2) / 2)
        nodes = jnp.asarray(np.column_stack([_NODES, density / density.sum()]), z.dtype)
        return _total(lambda node: node[1] * mean(z + node[0] * spread), nodes)

    def of_draws(key: Array) -> Array:
        vectors = matmul(jax.random.normal(key, (_AT_ONCE, len(root.T)), z.dtype), root.T)
        dz = prediction.batched_logits(_as_params(vectors, params), X)
        return jax.vmap(mean)(jnp.concatenate([z + dz, z - dz])).sum(axis=0)

    return _total(of_draws, jax.random.split(key, _DRAWS // _AT_ONCE)) / (2 * _DRAWS)


def laplace(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    l2: Numbers = 0.0,
    intercept_l2: Numbers = 0.0,
    penalty: Quadratic | None = None,
    reduction: Reduction = "mean",
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Laplace:
    """Laplace's approximation to the posterior, for the Gaussian prior that the penalties are.

    Its precision is `diag(l2)` plus the matrix of `penalty`, and under `reduction="mean"` that
    times `sum(w)`. With `H` the Hessian of minus the log posterior, and `m` parameters:

        log_evidence = log p(y | params) + log prior(params) + m * log(2 * pi) / 2 - log(det(H)) / 2

    Along the precision's null space the prior is flat, with density 1. If the loss cannot see a
    shift of all classes, it is over the values that sum to zero. `Linear` has noise of variance 1.
    It is differentiable in every argument, and has the size limit of `covariance`.

    Args:
        params: The optimum for these arguments. Any others raise, or if traced give NaN.
        X, y, l2, intercept_l2, reduction, weights, offset, fit_intercept, standardize: As they
            were in that fit.
        penalty: That of the fit, which must be a `Quadratic`.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> posterior = laplace(fit(X, y, l2=0.1).params, X, y, l2=0.1)
    >>> round(float(posterior.predict_proba([[3.0]])[0]), 2)
    0.66
    """
    params = single_fit(params)
    if params.model._class_axis or "rows" not in params.model._supports:
        raise ValueError(
            f"`laplace` does not support {params.model}. Use `Softmax` or `Binary`, or "
            "`jaxlogit.bootstrap`."
        )
    if penalty is not None and type(penalty) is not Quadratic:
        raise TypeError(
            f"`laplace` needs a Gaussian prior, so `penalty` must be a `Quadratic`, not a "
            f"{type(penalty).__name__}. For a matrix, pass `Quadratic(matrix)`. For any other "
            "penalty, use `jaxlogit.bootstrap`."
        )
    fit = FinishedFit(
        params, X, y, l2=l2, intercept_l2=intercept_l2, penalty=penalty, reduction=reduction,
        weights=weights, offset=offset, fit_intercept=fit_intercept, standardize=standardize,
    )  # fmt: skip
    arguments.check_size(params.model, fit.inputs.X)
    job = fit.job()
    found, checks = job.run(_laplace, cut=lambda a: (_unpadded(job, *a[0]), a[1]))
    fit.require(
        (checks.resolved, _UNRESOLVED),
        (checks.optimal, _NOT_OPTIMAL),
        (checks.proper, _IMPROPER if penalty is None else f"{_IMPROPER} {_SPANS_INTERCEPT}"),
    )
    return Laplace(on_device(params, None), *found)


_UNRESOLVED = (
    "The small eigenvalues of the matrix in `penalty` run on into its rounding, so its null space "
    "is unclear, and the evidence depends on that. Pass the matrix as a float64 NumPy array, or "
    "enable x64 if JAX computes it. Otherwise use fewer knots, or differences of a lower order."
)
_NOT_OPTIMAL = (
    f"{NOT_OPTIMAL} The likely cause is a penalty, weights or an offset that differ from the "
    "fit's. Pass the `l2`, `intercept_l2`, `penalty`, `reduction`, `weights` (times any class "
    "weights), `offset`, `fit_intercept` and `standardize` of a fit that converged on these rows, "
    "without `l1` or `bounds`."
)
_IMPROPER = (
    "The posterior is improper: some parameter without a penalty is not determined by the data, as "
    "with aliased columns, separated data or an absent class. Give `l2` and `intercept_l2` values "
    "above 0."
)
_SPANS_INTERCEPT = (
    "Or remove what `penalty` leaves free twice. A basis whose rows sum to 1, as B-splines do, "
    "holds an intercept already: pass `fit_intercept=False`, and of each further such basis drop "
    "one column, with its row and column of the matrix."
)


class _Checks(NamedTuple):
    resolved: Array
    optimal: Array
    proper: Array


def _laplace(
    settings: Settings, inputs: Inputs, controls: Controls
) -> tuple[tuple[Array, Array, Array], _Checks]:
    """The fields of a `Laplace` after `params`, which are NaN unless all the checks hold."""
    objective, params = staged_in_range(settings, inputs).objective(settings), floats(controls.init)
    shape, weight = objective.shape, objective.summary.weight
    divisor = weight if objective.divisor is None else objective.divisor
    theta, k = objective.from_tree(params), objective.size // objective.design.width
    factor, log_determinant, centred = inverse_hessian(
        objective, theta, objective.logits_at(theta), jnp.ones(shape, bool)
    )
    optimal = objective.summary.valid & is_optimum(objective, params, factor)
    optimal &= settings.intercept or (params.intercept == 0).all()
    proper = jnp.isfinite(log_determinant) & ~is_separated(objective, theta)

    # The softmax loss ignores a shift common to all classes. Where such a shift has a prior, it
    # keeps that prior in the posterior and adds nothing to the evidence.
    prior = gaussian_prior(objective, divisor)
    log_evidence = (jnp.sum((k - centred) * prior.log_precisions) - log_determinant) / 2
    # A squared error lacks the constant of its negative log-likelihood.
    normalizer = math.log(2 * math.pi) / 2 if objective.model._quadratic else 0.0
    log_evidence -= divisor * objective.evaluate(theta).value + weight * normalizer
    root = _users_root(objective, factor, prior.root, centred) / jnp.sqrt(divisor)
    found = Covariance.of(root).matrix, log_evidence, root
    checks = _Checks(is_resolved(objective), optimal, proper)
    # Multiplying by NaN makes the derivatives NaN too. With `where` they would be zero, which would
    # pass for the optimum of the prior's strength.
    spoiler = jnp.where(checks.resolved, 1, np.nan)
    return jax.tree.map(lambda a: spoiler * jnp.where(optimal & proper, a, np.nan), found), checks


def _unpadded(job: Job, covariance: Array, log_evidence: Array, root: Array) -> tuple[Any, ...]:
    """A spare column has only its prior, so it adds nothing to the evidence."""
    k = math.prod(job.settings.model.logit_shape)
    spare, size = job.spare_columns, len(covariance) - k * job.spare_columns
    # The root has a column for each parameter, and under softmax then one for each feature.
    solved = k * job.settings.width(job.inputs.X.shape[1])
    columns = np.r_[: solved - k * spare, solved : root.shape[1] - spare]
    return np.asarray(covariance)[:size, :size], log_evidence, np.asarray(root)[:size, columns]


def _users_root(objective: Objective, factor: Array, prior_root: Array, centred: Array) -> Array:
    """A square root of the inverse Hessian in the user's units, ordered as `Params.to_vector`.

    Under softmax it gains a column for the shift common to all classes, in each row of the
    parameters that has a prior. `centred` marks the rows whose shift `factor` leaves out.
    """
    design, shape = objective.design, objective.shape
    moves = factor.T.reshape(-1, *shape)
    if objective.model._coupled:
        common = prior_root.T / math.sqrt(shape[1])
        moves = jnp.concatenate([moves, jnp.broadcast_to(common[..., None], (len(common), *shape))])

    def in_users_units(move: Array) -> Array:
        coef, intercept = design.to_user(move)
        intercept -= (centred[0] & objective.unpenalized[0]) * intercept.mean()
        return jnp.concatenate([intercept[None], coef]).ravel()

    return jax.vmap(in_users_units, out_axes=1)(moves)
