"""Leave-one-out logits from one fit, by one Newton step for each row left out."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import cross, matmul
from jaxlogit._src.basics.factorizations import solve_small
from jaxlogit._src.basics.models import Binary, OneVsAll, Softmax
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.whitening import inverse_factor, sufficient_damping
from jaxlogit._src.host import conversion, diagnosis
from jaxlogit._src.host.options import MAX_DENSE_PARAMETERS
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.optimum.solving import class_axes
from jaxlogit._src.problem.inputs import Inputs, floats


def loo_logits(
    params: Params,
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    l1: Any = None,
    weights: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Any = None,
) -> Array:
    """Each row's logits under a fit that left that row out, approximately.

    Pass the arguments of the fit that gave `params`. Each row takes one Newton step from the
    optimum, which is exact to second order in its influence. Coefficients at zero under `l1`,
    or at a bound, stay there. It forms the Hessian, so it is limited to 8,192 parameters.
    """
    params, batch = conversion.parameters(params)
    if batch:
        raise ValueError("`params` is a batch of fits. Map over it with `jax.vmap`.")
    size = params.coef.size if isinstance(params.model, Softmax) else len(params.coef)
    if size > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"`loo_logits` is limited to {MAX_DENSE_PARAMETERS:,} parameters, and this model has "
            f"{size:,}. Use `cross_validate`."
        )
    matrix = conversion.matrix(X)
    conversion.require_dense(matrix, "`loo_logits`", "Use `cross_validate`.")
    conversion.matrix(matrix, features=len(params.coef))
    inputs = conversion.gather(
        params.model, matrix, y, weights=weights, offset=offset, l2=l2, l1=l1, bounds=bounds
    )
    logits = _compiled(bool(fit_intercept), bool(standardize), params, inputs)
    if is_concrete(logits, inputs) and not np.isfinite(logits).all():
        diagnosis.check_values(params.model, inputs, conversion.column_names(X))
    return logits


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(intercept: bool, standardize: bool, params: Params, inputs: Inputs) -> Array:
    inputs, model = inputs.as_floats(), params.model
    params = floats(params)
    valid = inputs.valid(model)
    inputs = inputs.standardized() if standardize else inputs
    step = partial(_one_step, intercept)
    if isinstance(model, OneVsAll):
        step = jax.vmap(step, (-1, class_axes(inputs)), -1)
        params, inputs = (
            replace(params, model=Binary()),
            inputs._replace(y=models.targets(model, inputs.y)),
        )
    return jnp.where(valid, step(params, inputs), jnp.nan)


def _one_step(intercept: bool, params: Params, inputs: Inputs) -> Array:
    model, design = params.model, inputs.design(intercept)
    objective = inputs.objective(model, design)
    theta = objective.from_tree(params)
    point, free = objective.evaluate(theta), objective.penalty.interior(theta)
    size, k = objective.size, math.prod(models.class_shape(model))

    def hessian_row(index: Array) -> Array:
        unit = (jnp.arange(size) == index).reshape(theta.shape) & free
        return (free * objective.hessian(point)(unit.astype(theta.dtype))[0]).ravel()

    hessian = lax.map(hessian_row, jnp.arange(size), batch_size=128)
    factor = inverse_factor(hessian, sufficient_damping(hessian))[0]
    factor = jax.vmap(lambda v: objective.centre(v.reshape(theta.shape)).ravel(), 1, 1)(factor)
    inverse = matmul(factor, factor.T).reshape(design.width, k, design.width, k)
    # J is a mean, so a row that leaves takes its share of the penalty with it.
    pull = jax.grad(objective.penalty.value)(theta).ravel()
    relaxation = matmul(factor, cross(factor, pull)).reshape(design.width, k)

    def kernel(block: Array, _: Array) -> tuple[tuple[Array, Array], None]:
        def with_class(part: Array) -> Array:
            spread = matmul(block, part.reshape(design.width, -1)).reshape(len(block), -1, k)
            return jnp.sum(block[:, :, None] * spread, axis=1)

        influence = lax.map(with_class, inverse.swapaxes(0, 1)).swapaxes(0, 1)
        return (influence, matmul(block, relaxation)), None

    def one_row(z: Array, y: Array, share: Array, influence: Array, relaxed: Array) -> Array:
        def loss(z: Array) -> Array:
            return share * models.row_loss(model, z.reshape(y.shape), y)

        flat = z.ravel()
        without = jnp.eye(k) - matmul(influence, jax.hessian(loss)(flat))
        push = matmul(influence, jax.grad(loss)(flat)) + share * relaxed
        return z + solve_small(without, push).reshape(z.shape)

    influence, relaxed = design.scan(kernel, objective.weights)[0]
    return jax.vmap(one_row)(point.logits, objective.targets, objective.weights, influence, relaxed)
