"""The objective as pure functions of the parameters."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.api.prediction import batched_logits
from jaxlogit._src.basics import models
from jaxlogit._src.basics.types import Params
from jaxlogit._src.host import conversion, diagnosis
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.problem.inputs import Inputs, floats
from jaxlogit._src.problem.penalties import Penalty


@partial(jax.jit, static_argnums=0)
def _compiled(reduce: bool, params: Params, inputs: Inputs) -> Array:
    inputs, model = inputs.as_floats(), params.model
    params = floats(params)
    z = batched_logits(params, inputs.X, inputs.offset)
    rows = models.row_loss(model, z, models.targets(model, inputs.y))
    # A factor, so that invalid input spoils gradients too and cannot pass for a flat loss.
    rows *= jnp.where(inputs.valid(model), 1, jnp.nan)
    if not reduce:
        return rows if inputs.weights is None else rows * inputs.weights
    penalty = Penalty(inputs.l2, inputs.l1).value
    for _ in range(rows.ndim - 1):
        penalty = jax.vmap(penalty)
    return jnp.sum(inputs.shares() * rows, axis=-1) + penalty(params.coef)


def _evaluate(reduce: bool, params: Params, X: Any, y: Any, **others: Any) -> Array:
    params, batch = conversion.parameters(params)
    matrix = conversion.matrix(X, features=params.coef.shape[len(batch)])
    if matrix.ndim == 1:
        matrix, y = matrix[None], conversion.floating(y, "y")[None]
        others |= {
            name: conversion.floating(others[name], name)[None]
            for name in ("weights", "offset")
            if others[name] is not None
        }
    inputs = conversion.gather(params.model, matrix, y, **others)
    value = _compiled(reduce, params, inputs)
    if is_concrete(value, inputs) and not jnp.isfinite(value).all():
        diagnosis.check_values(params.model, inputs, conversion.column_names(X))
    return value


def nll(
    params: Params, X: Any, y: Any, *, weights: Any = None, offset: Any = None, reduce: bool = True
) -> Array:
    """The mean negative log-likelihood, `sum(w * nll_i) / sum(w)`.

    With `reduce=False`, each row's `w * nll_i`. It maps over the leading axes of batched `params`.
    Invalid input raises, or gives NaN under a transformation.

    >>> round(float(nll(Params.from_vector([0.0, 0.0]), [[1.0], [2.0]], [0, 1])), 4)
    0.6931
    """
    return _evaluate(bool(reduce), params, X, y, weights=weights, offset=offset)


def loss(
    params: Params,
    X: Any,
    y: Any,
    *,
    l2: Any = 0.0,
    l1: Any = None,
    weights: Any = None,
    offset: Any = None,
) -> Array:
    """What `fit` minimizes: `nll + sum(l2 * coef**2) / 2 + sum(l1 * |coef|)`.

    `l2` and `l1` are scalars or one value a feature. The intercept is never penalized.
    """
    return _evaluate(True, params, X, y, l2=l2, l1=l1, weights=weights, offset=offset)
