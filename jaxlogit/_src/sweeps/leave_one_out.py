"""Leave-one-out logits from one fit, by one Newton step for each row left out."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api import fitting
from jaxlogit._src.basics.arguments import Bounds, Features, Numbers
from jaxlogit._src.basics.arrays import diagonal_matrix, matmul
from jaxlogit._src.basics.factorizations import solve_small
from jaxlogit._src.basics.model import Model
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.whitening import inverse_factor, least_damped
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host import conversion, diagnosis
from jaxlogit._src.host.options import MAX_DENSE_PARAMETERS
from jaxlogit._src.optimum.solving import Controls, each_class
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Rows


def loo_logits(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    l2: Numbers = 0.0,
    l1: Numbers | None = None,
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
        params: The optimum for all the rows.
        X, y, l2, l1, weights, offset, fit_intercept, standardize, bounds: As they were in that fit.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> left_out = loo_logits(fit(X, y, l2=0.1).params, X, y, l2=0.1)
    >>> (left_out > 0).tolist()
    [True, False, True, False]
    """
    params, batch = conversion.parameters(params)
    if batch:
        raise ValueError("`params` is a batch of fits. Map over it with `jax.vmap`.")
    if "rows" not in params.model.supports:
        raise ValueError(f"`loo_logits` does not support {params.model}. Use `cross_validate`.")
    size = params.coef.size if params.model.coupled else len(params.coef)
    if size > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"`loo_logits` is limited to {MAX_DENSE_PARAMETERS:,} parameters, and this model has "
            f"{size:,}. Use `cross_validate`."
        )
    matrix = conversion.matrix(X, weights=weights)
    conversion.require_dense(matrix, "`loo_logits`", "Use `cross_validate`.")
    conversion.matrix(matrix, features=len(params.coef))
    settings, inputs, controls = fitting.prepare(
        matrix, y, model=params.model, weights=weights, offset=offset, l2=l2, l1=l1, bounds=bounds,
        fit_intercept=fit_intercept, standardize=standardize, at=params,
    )  # fmt: skip
    logits = fitting.run_unpadded(_loo_logits, settings, inputs, controls._replace(init=params))
    if is_concrete(logits, inputs) and not np.isfinite(logits).all():
        diagnosis.check_values(params.model, inputs, conversion.column_names(X))
    return logits


def _loo_logits(settings: Settings, inputs: Inputs, controls: Controls) -> Array:
    objective, params = inputs.staged(settings).objective(settings), floats(controls.init)
    if settings.model.per_class:
        logits = each_class(_one_step, objective, params)
    else:
        logits = _one_step(objective, params)
    return jnp.where(objective.tally.valid, logits, np.nan)


def _one_step(objective: Objective, params: Params) -> Array:
    design, penalty, theta = objective.design, objective.penalty, objective.from_tree(params)
    width, size, logits = design.width, objective.size, objective.logits_at(theta)
    k, free = size // width, penalty.interior(theta).ravel()

    hessian = objective.data_hessian(objective.curvature_of(logits))
    hessian = (free[:, None] & free) * (hessian + diagonal_matrix(jnp.repeat(penalty.l2, k)))
    factor = inverse_factor(hessian, least_damped(lax.stop_gradient(hessian))[1])[0]
    factor = objective.centre(factor.T.reshape(size, *theta.shape)).reshape(size, size).T
    inverse = matmul(factor, factor.T)
    # J is a mean, so a row that leaves takes its share of the penalty with it.
    slope = penalty.hessian_times(theta)
    if penalty.l1 is not None:
        slope = slope + (penalty.l1 * jnp.sign(theta).T).T
    relaxation = matmul(inverse, slope.ravel()).reshape(width, k)
    inverse = inverse.reshape(width, k, width, k)
    return _left_out(objective.model, design.matrix, objective.rows, logits, inverse, relaxation)


def _left_out(
    model: Model, matrix: Dense, rows: Rows, logits: Array, inverse: Array, relaxation: Array
) -> Array:
    width, k = relaxation.shape

    def of_block(block: Array, _: None) -> tuple[tuple[Array, Array], None]:
        def with_class(part: Array) -> Array:
            spread = matmul(block, part.reshape(width, -1)).reshape(len(block), -1, k)
            return jnp.sum(block[:, :, None] * spread, axis=1)

        influence = lax.map(with_class, inverse.swapaxes(0, 1)).swapaxes(0, 1)
        return (influence, matmul(block, relaxation)), None

    def one_row(z: Array, y: Array, share: Array, influence: Array, relaxed: Array) -> Array:
        def loss(z: Array) -> Array:
            return share * model.loss(z.reshape(y.shape), y)

        flat = z.ravel()
        without = jnp.eye(k) - matmul(influence, jax.hessian(loss)(flat))
        push = matmul(influence, jax.grad(loss)(flat)) + share * relaxed
        return z + solve_small(without, push).reshape(z.shape)

    influence, relaxed = matrix.scan(of_block, None)[0]
    return jax.vmap(one_row)(logits, model.targets(rows.y), rows.weights, influence, relaxed)
