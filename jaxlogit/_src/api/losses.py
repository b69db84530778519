"""The objective as pure functions of the parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.api.prediction import from_logits
from jaxlogit._src.basics.types import Params
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host import conversion, diagnosis, naming
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.objective import Rows, add_offset
from jaxlogit._src.problem.penalties import ElasticNet


def _losses(params: Params, z: Array, inputs: Inputs, reduce: Static) -> tuple[Any, Any]:
    (shares, y, offset), tally = inputs.tallied(params.model)
    rows = Rows(shares if reduce.value else inputs.weights, y, offset)
    each, mean, _ = _weighted_losses(params.model, z, rows, tally.valid, reduce)
    if not reduce.value:
        return each, None
    penalty = ElasticNet(inputs.l2, inputs.l1).value
    for _ in range(mean.ndim):
        penalty = jax.vmap(penalty)
    return None, mean + penalty(params.coef)


@kernel
def _weighted_losses(model: Any, z: Array, rows: Rows, valid: Array, reduce: Static) -> Found:
    # A factor, so that invalid input spoils gradients too and cannot pass for a flat loss.
    each = model.loss(add_offset(z, rows.offset), model.targets(rows.y)) * jnp.where(
        valid, 1, jnp.nan
    )
    each = each if rows.weights is None else each * rows.weights
    return Found(sums=each.sum(axis=-1)) if reduce.value else Found(each)


def _evaluate(reduce: bool, params: Params, X: Any, y: Any, **others: Any) -> Array:
    params, batch = conversion.parameters(params)
    naming.check_columns(params, X)
    matrix = conversion.matrix(X, features=params.coef.shape[len(batch)])
    if matrix.ndim == 1:
        matrix, y = matrix[None], conversion.floating(y, "y")[None]
        others |= {
            name: conversion.floating(others[name], name)[None]
            for name in ("weights", "offset")
            if others[name] is not None
        }
    inputs = conversion.gather(params.model, matrix, y, params=params, **others)
    rows, total = from_logits(_losses, params, inputs, Static(reduce))
    value = total if reduce else rows
    if is_readable(value, inputs) and not np.isfinite(value).all():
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
