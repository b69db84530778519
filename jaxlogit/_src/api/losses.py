"""The objective as pure functions of the parameters."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import Features, Labels, Numbers, Reduction
from jaxlogit._src.api.prediction import check_logits, each_model, from_logits
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs import conversion, naming, options, user_defined, widening
from jaxlogit._src.host.inputs.frames import FOR_LABELS
from jaxlogit._src.host.inputs.strata import stratified
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.penalties.elastic_net import ElasticNet
from jaxlogit._src.problem.results import Params
from jaxlogit._src.problem.rows import Rows, add_offset, row_logits

_Reduction: TypeAlias = Reduction | Literal["none"]


def _losses(
    params: Params, z: Array, inputs: Inputs, how: Static[_Reduction]
) -> tuple[Array | None, Array | None]:
    reduction = how.value
    (shares, y, offset), summary = inputs.summarized(params.model, may_be_empty=reduction == "sum")
    weights = shares
    if reduction != "mean":
        weights = jnp.ones_like(shares) if inputs.weights is None else inputs.weights

    def losses(model: Model, z: Array) -> Array:
        z = row_logits(model, z, Rows(weights, y, None))
        # Multiplying by NaN makes the gradient NaN too, so invalid input cannot look stationary.
        return model._weighted_losses(z, weights, y) * jnp.where(summary.valid, 1, jnp.nan)

    def penalties(coef: Array, intercept: Array) -> Array:
        further = 0 if inputs.penalty is None else inputs.penalty.value(coef)
        if inputs.intercept_l2 is not None:
            further += ElasticNet(inputs.intercept_l2).value(intercept)
        return ElasticNet(inputs.l2, inputs.l1).value(coef) + further

    each = each_model(losses, params.model, params.intercept, add_offset(z, offset))
    if reduction == "none":
        return each, None
    for _ in range(each.ndim - 1):
        penalties = jax.vmap(penalties)
    return None, each.sum(axis=-1) + penalties(params.coef, params.intercept)


def _evaluate(
    reduction: _Reduction, given: Params, X: Features, y: Numbers, weights: Numbers | None,
    offset: Numbers | None, strata: Labels | None, l2: Numbers = 0.0, l1: Numbers | None = None,
    intercept_l2: Numbers = 0.0, penalty: Penalty | None = None,
) -> Array:  # fmt: skip
    others = weights, offset, strata, l2, l1, intercept_l2, penalty
    params, batch = conversion.parameters(given)
    shape = params.coef.shape[len(batch) :]
    naming.check_columns(params, X)
    naming.require_offset(params, offset)
    naming.check_penalties(X, penalty, params)
    matrix = conversion.matrix(X, features=shape[0], weights=weights)
    check_logits(params, matrix)
    penalty = user_defined.checked_penalty(penalty, shape)
    labels: Any = [y] if matrix.ndim == 1 else y

    def takes_float64(model: Model) -> bool:
        y_shape = shape if np.shape(labels)[1:] == shape[1:] else ()
        model = user_defined.with_several_logits(model, labels)
        return user_defined.take_float64(model, penalty, shape, y_shape)

    if widening.needs_float64(takes_float64, (given, X), params, matrix, weights, y, others):
        return widening.in_float64(partial(_evaluate, reduction, given, X, y, *others))
    model = user_defined.with_several_logits(params.model, labels)
    if matrix.ndim == 1:
        matrix, y = matrix[None], conversion.floating(y, "y", FOR_LABELS)[None]
        if weights is not None:
            weights = conversion.floating(weights, "weights")[None]
        if np.ndim(cast(Any, offset)):
            offset = conversion.floating(offset, "offset")[None]
    intercept_ridge = options.intercept_penalty(intercept_l2)
    inputs = conversion.gather(
        params.model, X, matrix, y, weights=weights, offset=offset, strata=strata, l2=l2, l1=l1,
        penalty=penalty, params=params,
    )._replace(intercept_l2=intercept_ridge)  # fmt: skip
    model = stratified(model, strata, matrix.shape[0], inputs.y, inputs.weights)
    params = replace(params, model=model)
    rows, total = from_logits(_losses, params, inputs, Static(reduction))
    value = rows if reduction == "none" else total
    if is_readable(value, inputs) and not np.isfinite(value).all():
        diagnosis.check_values(model, inputs, conversion.column_names(X))
    return value


def nll(
    params: Params,
    X: Features,
    y: Numbers,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    strata: Labels | None = None,
    reduce: bool = True,
) -> Array:
    """The mean negative log-likelihood, `sum(w * nll_i) / sum(w)`.

    Invalid input raises, or gives NaN under a transformation.

    Args:
        params: Of one fit, or of a batch, over whose leading axes it maps.
        X, y, weights, offset, strata: As in `fit`.
        reduce: If false, it returns each row's `w * nll_i`.

    >>> round(float(nll(Params.from_vector([0.0, 0.0]), [[1.0], [2.0]], [0, 1])), 4)
    0.6931
    """
    reduction: _Reduction = "mean" if reduce else "none"
    return _evaluate(reduction, params, X, y, weights, offset, strata)


def loss(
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
    strata: Labels | None = None,
) -> Array:
    """What `fit` minimizes: `nll + sum(l2 * coef**2) / 2 + sum(l1 * |coef|) + penalty.value(coef)`.

    Args:
        params: Of one fit, or of a batch.
        X, y, l2, l1, intercept_l2, penalty, reduction, weights, offset, strata: As in `fit`.

    >>> round(float(loss(Params.from_vector([0.0, 2.0]), [[0.0], [0.0]], [0, 1], l2=0.5)), 4)
    1.6931
    """
    reduction = "sum" if options.is_summed(reduction) else "mean"
    return _evaluate(
        reduction, params, X, y, weights, offset, strata, l2, l1, intercept_l2, penalty
    )
