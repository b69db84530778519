"""Leave-one-out logits from one fit, by one Newton step for each row left out."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src import fitting
from jaxlogit._src.aliases import Bounds, Features, Numbers
from jaxlogit._src.curvature.penalized import inverse_hessian
from jaxlogit._src.execution.running import is_concrete, primals
from jaxlogit._src.inputs import conversion
from jaxlogit._src.inputs.options import MAX_DENSE_PARAMETERS
from jaxlogit._src.matrices.dense import Dense
from jaxlogit._src.models.base import Model
from jaxlogit._src.numerics.arrays import cross, matmul
from jaxlogit._src.numerics.factorizations import solve_small
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Rows
from jaxlogit._src.reports import diagnosis
from jaxlogit._src.results import Params, bare
from jaxlogit._src.stages.solving import Controls, each_class
from jaxlogit._src.stopping.optimality import is_optimum

_ROWS_AT_ONCE = 256
"""Each row needs a matrix of classes by parameters, too much memory for a whole block at once."""


def loo_logits(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    l2: Numbers = 0.0,
    l1: Numbers | None = None,
    intercept_l2: Numbers = 0.0,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Bounds | None = None,
) -> Array:
    """Each row's logits under a fit that left that row out, approximately.

    Each row takes one Newton step from the optimum, which is exact to second order in its
    influence. Coefficients at zero under `l1`, or at a bound, stay there. It forms the Hessian, so
    it is limited to 8,192 parameters.

    Args:
        params: The optimum for all the rows. Any others raise, or if traced give NaN.
        X, y, l2, l1, intercept_l2, weights, offset, fit_intercept, standardize, bounds: As they
            were in that fit.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> left_out = loo_logits(fit(X, y, l2=0.1).params, X, y, l2=0.1)
    >>> (left_out > 0).tolist()
    [True, False, True, False]
    """
    params, batch = conversion.parameters(params)
    if batch:
        raise ValueError("`params` is a batch of fits. Map over it with `jax.vmap`.")
    if "rows" not in params.model._supports:
        raise ValueError(f"`loo_logits` does not support {params.model}. Use `cross_validate`.")
    size = len(params.coef) if params.model._per_class else params.coef.size
    if size > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"`loo_logits` is limited to {MAX_DENSE_PARAMETERS:,} parameters, and this model has "
            f"{size:,}. Use `cross_validate`."
        )
    settings, inputs, controls = fitting.prepare(
        X, y, model=params.model, weights=weights, offset=offset, l2=l2, l1=l1, bounds=bounds,
        fit_intercept=fit_intercept, standardize=standardize, intercept_l2=intercept_l2, at=params,
    )  # fmt: skip
    conversion.require_dense(inputs.X, "`loo_logits`", "Use `cross_validate`.")
    conversion.matrix(inputs.X, features=len(params.coef))
    controls = controls._replace(init=bare(params))
    logits, valid = fitting.run_unpadded(_loo_logits, settings, inputs, controls)
    if is_concrete(valid) and not valid:
        diagnosis.check_values(settings.model, primals(inputs), conversion.column_names(X))
        raise ValueError(
            "`params` is not the optimum for this data and these arguments. The likely cause is a "
            "penalty, weights or an offset that differ from the fit's. Pass the `l2`, `l1`, "
            "`weights` (times any class weights), `offset`, `fit_intercept`, `standardize` and "
            "`bounds` of a fit that converged on these rows. For any other, use `cross_validate`."
        )
    return logits


def _loo_logits(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Array, Array]:
    objective, params = inputs.staged(settings).objective(settings), floats(controls.init)
    if settings.model._per_class:
        logits, optimal = each_class(_one_step, objective, params)
    else:
        logits, optimal = _one_step(objective, params)
    valid = objective.summary.valid & optimal.all()
    return jnp.where(valid, logits, np.nan), valid


def _one_step(objective: Objective, params: Params) -> tuple[Array, Array]:
    """The approximate leave-one-out logits, and whether `params` is the optimum."""
    design, penalty, theta = objective.design, objective.penalty, objective.from_tree(params)
    logits = objective.logits_at(theta)
    factor = inverse_hessian(objective, logits, penalty.interior(theta)).factor
    # The objective is a mean over rows, so removing a row removes its share of the penalty too.
    slope = penalty.hessian_times(theta)
    if penalty.l1 is not None:
        slope = slope + (penalty.l1 * jnp.sign(theta).T).T
    relaxation = cross(factor, slope.ravel())
    found = _left_out(objective.model, design.matrix, objective.rows, logits, factor, relaxation)
    return found, is_optimum(objective, params, factor)


def _left_out(
    model: Model, matrix: Dense, rows: Rows, logits: Array, factor: Array, relaxation: Array
) -> Array:
    """Each row's logits after one Newton step without that row, by the Woodbury identity.

    `factor @ factor.T` is the inverse Hessian. `relaxation` is `factor.T` times the penalty's
    gradient, and gives the move that comes from weakening the penalty.
    """
    k = len(factor) // matrix.shape[1]

    def of_row(row: Array) -> tuple[Array, Array]:
        root = matmul(row, factor.reshape(len(row), -1)).reshape(k, -1)
        return matmul(root, root.T), matmul(root, relaxation)

    def of_block(block: Array, _: None) -> tuple[tuple[Array, Array], None]:
        return lax.map(of_row, block, batch_size=_ROWS_AT_ONCE), None

    def one_row(z: Array, y: Array, share: Array, influence: Array, relaxed: Array) -> Array:
        def loss(z: Array) -> Array:
            return share * model.loss(z.reshape(1, *model.logit_shape), y[None])[0]

        flat = z.ravel()
        without = jnp.eye(k) - matmul(influence, jax.hessian(loss)(flat))
        push = matmul(influence, jax.grad(loss)(flat)) + share * relaxed
        return z + solve_small(without, push).reshape(z.shape)

    influence, relaxed = matrix.scan(of_block, None)[0]
    return jax.vmap(one_row)(logits, model._targets(rows.y), rows.weights, influence, relaxed)
