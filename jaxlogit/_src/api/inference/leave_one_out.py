"""Leave-one-out logits from one fit, by one Newton step for each row left out."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxlogit._src.aliases import Bounds, Features, Numbers, PyTree, Reduction
from jaxlogit._src.api.inference.finished_fit import NOT_OPTIMAL, FinishedFit, single_fit
from jaxlogit._src.api.inference.information import logit_covariances, logit_moves, without_own_row
from jaxlogit._src.api.inference.ranges import staged_in_range
from jaxlogit._src.api.sweeps.batches import one_fit
from jaxlogit._src.api.sweeps.refits import each_wanted, where_wanted
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.host.inputs import conversion, padding
from jaxlogit._src.host.inputs.options import MAX_DENSE_PARAMETERS
from jaxlogit._src.numerics.arrays import along_rows, by_row, cross, epsilon, matmul
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.results import Params, Status
from jaxlogit._src.solving.curvature.penalized import inverse_hessian
from jaxlogit._src.solving.stages.solving import Controls, each_class, splits_by_class
from jaxlogit._src.solving.stopping.optimality import is_optimum

_LEAST_ROOM = 0.1
"""A row is refitted if 1 less its leverage is below this share of the mean of that over the rows.

In a tall table that is a leverage above 0.9, where one step can be off by a large part of itself.
In a wide one all leverages are high, and the step serves well.
"""
_ROUNDINGS = 1e3
"""It is also refitted below this many roundings, which leave the step fewer than three digits."""
_NOT_OPTIMAL = (
    f"{NOT_OPTIMAL} The likely cause is a penalty, weights or an offset that differ from the "
    "fit's. Pass the `l2`, `l1`, `penalty`, `reduction`, `weights` (times any class weights), "
    "`offset`, `fit_intercept`, `standardize` and `bounds` of a fit that converged on these rows. "
    "For any other, use `cross_validate`."
)


def loo_logits(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    l2: Numbers = 0.0,
    l1: Numbers | None = None,
    intercept_l2: Numbers = 0.0,
    penalty: Penalty | None = None,
    reduction: Reduction = "mean",
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Bounds | None = None,
) -> Array:
    """Each row's logits under a fit that left that row out, approximately.

    Each row takes one Newton step from the optimum, which is exact to second order in its
    influence. Coefficients at zero under `l1`, or at a bound, stay there. A row whose leverage is
    near 1 is refitted instead. It forms the Hessian, so it is limited to 8,192 parameters.

    Args:
        params: The optimum for all the rows. Any others raise, or if traced give NaN.
        X, y, l2, l1, intercept_l2, reduction, weights, offset, fit_intercept, standardize, bounds:
            As they were in that fit.
        penalty: That of the fit. It must be smooth, as a `Quadratic` is.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> left_out = loo_logits(fit(X, y, l2=0.1).params, X, y, l2=0.1)
    >>> (left_out > 0).tolist()
    [True, False, True, False]
    """
    params = single_fit(params)
    if "rows" not in params.model._supports:
        raise ValueError(f"`loo_logits` does not support {params.model}. Use `cross_validate`.")
    if isinstance(penalty, Penalty) and not penalty.smooth:
        raise ValueError(
            f"`loo_logits` needs a smooth `penalty`, and {type(penalty).__name__} has a prox. Use "
            "`cross_validate`."
        )
    fit = FinishedFit(
        params, X, y, l2=l2, l1=l1, intercept_l2=intercept_l2, penalty=penalty, reduction=reduction,
        weights=weights, offset=offset, fit_intercept=fit_intercept, standardize=standardize,
        bounds=bounds,
    )  # fmt: skip
    solved_at_once = params.model._one_class if penalty is None else params.model
    size = len(params.coef) * math.prod(solved_at_once.logit_shape)
    if size > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"`loo_logits` is limited to {MAX_DENSE_PARAMETERS:,} parameters, and this model has "
            f"{size:,}. Use `cross_validate`."
        )
    conversion.require_dense(fit.inputs.X, "`loo_logits`", "Use `cross_validate`.")
    logits, valid = fit.job().run(
        _loo_logits, cut=lambda found: (padding.first(found[0], len(fit.inputs.y)), found[1])
    )
    fit.require((valid, _NOT_OPTIMAL))
    return logits


def _loo_logits(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Array, Array]:
    objective, params = staged_in_range(settings, inputs).objective(settings), floats(controls.init)
    if splits_by_class(objective, None):
        logits, room, optimal = each_class(_one_step, objective, params)
        room = room.min(axis=1)
    else:
        logits, room, optimal = _one_step(objective, params)
    valid, counts = objective.summary.valid & optimal.all(), by_row(objective.rows.weights) > 0
    least = jnp.maximum(_LEAST_ROOM * jnp.mean(room, where=counts), _ROUNDINGS * epsilon())
    # Leverages add up to at most the number of parameters, so no more rows can be near 1.
    most = min(len(room), math.ceil(objective.size / (1 - _LEAST_ROOM)))
    wanted = valid & counts & (room < least)
    refits = _refitted(most, Partial(_refit, settings, inputs), wanted, lax.stop_gradient(logits))
    logits = jnp.where(along_rows(wanted, logits), refits, logits)
    return jnp.where(valid, logits, np.nan), valid


def _refit(settings: Settings, inputs: Inputs, row: Array) -> Array:
    """A row's logits under the fit without it, or NaN if that fit is unfinished."""
    staged = inputs.staged(settings, "whole")
    is_out = along_rows(jnp.arange(len(staged.y)) == row, staged.weights)
    rest = staged._replace(X=inputs.X, weights=jnp.where(is_out, 0, staged.weights))
    result = one_fit(replace(settings, sound_rows=False), rest, Controls())
    objective = staged.objective(settings)
    logits = objective.logits_at(objective.from_tree(result.params))[row]
    return jnp.where(result.status == Status.MAX_ITER.value, np.nan, logits)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refitted(most: int, refit: Partial, wanted: Array, otherwise: Array) -> Array:
    return where_wanted(refit, wanted, otherwise, most)


@_refitted.defjvp
@in_standard_modes
def _refitted_jvp(most: int, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    refit, wanted, otherwise = primals

    def refits(refit: Partial) -> Array:
        each = partial(each_wanted, refit, wanted, otherwise, most, checkpoints=True)
        return only_if(wanted.any(), each, otherwise)

    return jax.jvp(refits, (refit,), tangents[:1])


def _slope_of_shared_penalties(objective: Objective, theta: Array) -> Array:
    """The gradient of the penalties that lose weight when a row is left out.

    Under `reduction="mean"` each row carries its share of them. Under "sum" they stay as they are.
    """
    if objective.divisor is not None:
        return jnp.zeros_like(theta)
    slope, l1 = objective.penalties_at(theta)[1], objective.penalty.l1
    return slope if l1 is None else slope + along_rows(l1, theta) * jnp.sign(theta)


def _one_step(objective: Objective, params: Params) -> tuple[Array, Array, Array]:
    """Each row's logits after a Newton step without it, and 1 less its leverage.

    Also whether `params` is the optimum.
    """
    model, matrix, penalty = objective.model, objective.design.matrix, objective.penalty
    theta = objective.from_tree(params)
    logits = objective.logits_at(theta)
    factor = inverse_hessian(objective, theta, logits, penalty.interior(theta)).factor
    slope = _slope_of_shared_penalties(objective, theta)
    relaxed = logit_moves(matrix, matmul(factor, cross(factor, slope.ravel())))

    def left_out(
        z: Array, y: Array, share: Array, influence: Array, relaxed: Array
    ) -> tuple[Array, Array]:
        def loss(z: Array) -> Array:
            return share * model.loss(z.reshape(1, *model.logit_shape), y[None])[0]

        # By the Woodbury identity, the step needs only a system in the row's own logits.
        flat = z.ravel()
        push = matmul(influence, jax.grad(loss)(flat)) + share * relaxed
        step, room = without_own_row(matmul(influence, jax.hessian(loss)(flat)), push)
        return z + step.reshape(z.shape), room

    (weights, y, _), influence = objective.rows, logit_covariances(matrix, factor)
    found = jax.vmap(left_out)(logits, model._targets(y), weights, influence, relaxed)
    return *found, is_optimum(objective, params, factor)
