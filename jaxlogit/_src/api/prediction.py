"""Logits, probabilities and classes from fitted parameters."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import Features, Labels, Numbers, PyTree
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import (
    home_of,
    is_concrete,
    is_plain,
    on_device,
    platform_of,
    run,
)
from jaxlogit._src.host.inputs import conversion, frames, naming, options, padding, widening
from jaxlogit._src.host.inputs.strata import stratified
from jaxlogit._src.host.inputs.user_defined import mean_takes_float64
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.limits import MAX_ENTRIES, check_size
from jaxlogit._src.numerics.arrays import is_half, matmul
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.numerics.matrices.sharded import shard_count
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.problem.inputs import Inputs, floats
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.results import Params, bare, names_of
from jaxlogit._src.problem.rows import add_offset

T = TypeVar("T")


def batched_logits(params: Params, X: Any) -> Array:
    """The logits without an offset, `(*batch, n, *classes)`, from one product with X."""

    def one(coef: Array, intercept: Array) -> Array:
        if isinstance(X, SparseMatrix | FactorTable):
            return X.times(coef) + intercept
        if is_half(X) and X.ndim == 2 and shard_count(X) == 1 and X.shape[0] != 0:
            return Dense(X, platform_of(X)).times(coef) + intercept
        return matmul(floats(X), coef) + intercept

    for _ in _batch(params.model, params.intercept):
        one = jax.vmap(one)
    return one(*floats((params.coef, params.model._common_intercept(params.intercept))))


def _batch(model: Model, intercept: Array) -> tuple[int, ...]:
    return intercept.shape[: intercept.ndim - len(model.intercept_shape)]


def each_model(
    function: Callable[[Model, Array], T], model: Model, intercept: Array, z: Array
) -> T:
    """Map `function(model, logits)` over a batch of fits.

    The fields of a user's model are mapped too, if their leading axes are those of the batch.
    """
    batch, (leaves, structure) = _batch(model, intercept), jax.tree.flatten(model)

    def one(leaves: list[Array], intercept: Array, z: Array) -> T:
        own = jax.tree.unflatten(structure, leaves)
        return function(own, own._completed(z, intercept))

    axes = [
        0 if not model._is_built_in and a.shape[: len(batch)] == batch else None for a in leaves
    ]
    for _ in batch:
        one = jax.vmap(one, (axes, 0, 0))
    return one(leaves, intercept, z)


def check_logits(params: Params, X: conversion.CheckedMatrix) -> None:
    """Refuse more logits than one device can hold, since XLA would abort the process."""
    rows = X.shape[0] if X.ndim == 2 else 1
    if not jax.export.is_symbolic_dim(size := rows * params.intercept.size):
        devices = shard_count(X) if isinstance(X, Array) else 1
        remedy = "Pass fewer rows, or fewer lanes of `params`, at a time."
        check_size(size // devices, MAX_ENTRIES, "logits", remedy)


def from_logits(finish: Callable[..., Any], params: Params, inputs: Inputs, *more: object) -> Any:
    """Compute the logits, and return `finish(params, logits, inputs, *more)`.

    `finish` returns a pair: a value for each row, or None, and a summary of all rows. A plain call
    pads a small table, so that tables of similar size share a compiled program.
    """
    params, how = bare(params), Static((finish, options.all_rows_count(inputs.weights)))
    inputs = inputs._replace(X=padding.trimmed(inputs.X, params.intercept.size))
    is_single = not _batch(params.model, params.intercept)
    if not (is_single and is_plain(params, inputs, more) and padding.can_pad(params.model, inputs)):
        return run(_from_logits, how, params, inputs, *more, cache=SMALL)
    padded = padding.padded(params.model, inputs)
    padded_params = padding.padded_params(params, padded)
    rows, total = run(_from_logits, how, padded_params, padded, *more, cache=SMALL)
    rows = None if rows is None else padding.first(rows, inputs.X.shape[0])
    return on_device((rows, total), home_of((params, inputs)))


def _from_logits(how: Static, params: Params, inputs: Inputs, *more: object) -> Any:
    finish, sound_rows = how.value
    inputs = inputs.cleaned(params.model, sound_rows)
    rest = floats(inputs._replace(X=None))
    return finish(floats(params), batched_logits(params, inputs.X), rest, *more)


def _predictions(
    params: Params, z: Array, inputs: Inputs, link: Static, extra: PyTree
) -> tuple[Array, Array]:
    def finish(model: Model, z: Array) -> tuple[Array, Array]:
        if z.shape == model.logit_shape != ():  # A user's `mean` is promised an axis of rows.
            answer, finite = finish(model, z[None])
            return answer[0], finite
        return link.value(model, z, *floats(extra)), jnp.isfinite(z).all()

    answer, finite = each_model(
        finish, params.model, params.intercept, add_offset(z, inputs.offset)
    )
    return answer, finite.all()


def _apply(
    finish: Callable[..., Array],
    given: Params,
    X: Features,
    offset: Numbers | None,
    strata: Labels | None,
    *extra: Numbers,
) -> Array:
    params, batch = conversion.parameters(given)
    naming.check_columns(params, X)
    naming.require_offset(params, offset)
    naming.check_per_class(names_of(params).classes, offset=offset)
    frames.check_rows_aligned(X=X, offset=offset, strata=strata)
    matrix = conversion.matrix(X, features=params.coef.shape[len(batch)])
    check_logits(params, matrix)
    if widening.needs_float64(
        mean_takes_float64, (given, X), params, matrix, None, offset, strata, extra
    ):
        return widening.in_float64(partial(_apply, finish, given, X, offset, strata, *extra))
    n, classes = matrix.shape[0], params.model.logit_shape
    shift = None
    if offset is not None and matrix.ndim == 1:
        shift = conversion.floating(offset, "offset")
        shift = shift.reshape(classes) if shift.ndim else shift + np.zeros(classes, bool)
    elif offset is not None:
        shift = conversion.floating(conversion.exact_offset(offset, n, classes), "offset")
    params = replace(params, model=stratified(params.model, strata, n))
    inputs = Inputs(matrix, None, None, shift, None)
    answer, finite = from_logits(_predictions, params, inputs, Static(finish), extra)
    if is_concrete(finite, params, matrix, shift) and not finite:
        diagnosis.check_finite_matrix(matrix, conversion.column_names(X))
        # In a batch, the NaN of an invalid lane stays in that lane.
        leaves = () if batch else (params.coef, params.intercept)
        for name, value in [("offset", shift), ("params", leaves)]:
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
                raise ValueError(f"`{name}` holds NaN or infinity. Pass finite values.")
    return answer


def _identity(model: Model, z: Array) -> Array:
    return z


def _log_probabilities(model: Model, z: Array) -> Array:
    return classifier(model).log_probabilities(z)


def _probabilities(model: Model, z: Array) -> Array:
    return classifier(model).mean(z)


def _classes(model: Model, z: Array, threshold: Array) -> Array:
    return model.predict(z, threshold)


def classifier(model: Model) -> Model:
    if not model._has_probabilities:
        raise TypeError(f"A {model} model has no probabilities: use `predict`.")
    return model


def logits(params: Params, X: Features, *, offset: Numbers | None = None) -> Array:
    """`X @ coef + intercept + offset`: `(n,)`, or `(n, k)` for `k` classes.

    Like the other predictions, it maps over the leading axes of batched `params`, and takes a
    single row as a 1-D `X`.

    Args:
        params: Of one fit, or of a batch of them.
        X: `(n, d)` features. A frame's columns are checked against `params.feature_names`.
        offset: `(n,)`, or `(n, k)`. Parameters that were fitted with one need one, which may be 0.

    >>> logits(Params.from_vector([-3.0, 1.0, 1.0]), [[1.0, 2.0], [3.0, 3.0]]).tolist()
    [0.0, 3.0]
    """
    return _apply(_identity, params, X, offset, None)


def predict_proba(
    params: Params, X: Features, *, offset: Numbers | None = None, strata: Labels | None = None
) -> Array:
    """The probability of class 1, `(n,)`; or of each class, `(n, k)`.

    It is `sigmoid(logits)` for `Binary`, and `softmax(logits)` for `Softmax`.
    Multiclass rows sum to 1, unless the model is `multilabel`. For your own model it is `mean`.

    Args:
        params, X, offset: As in `logits`.
        strata: For a conditional logit, a label for each row. A probability is then the row's
            chance of being the one that its stratum chooses.

    >>> predict_proba(Params.from_vector([-3.0, 1.0]), [[3.0]]).tolist()
    [0.5]
    """
    return _apply(_probabilities, params, X, offset, strata)


def predict_log_proba(
    params: Params, X: Features, *, offset: Numbers | None = None, strata: Labels | None = None
) -> Array:
    """The logarithm of `predict_proba`, finite even where that rounds to 0.

    Args:
        params, X, offset, strata: As in `predict_proba`.

    >>> predict_log_proba(Params.from_vector([0.0, 1.0]), [[-1000.0]]).tolist()
    [-1000.0]
    """
    return _apply(_log_probabilities, params, X, offset, strata)


def predict(
    params: Params,
    X: Features,
    *,
    offset: Numbers | None = None,
    threshold: Numbers = 0.5,
    strata: Labels | None = None,
) -> Array:
    """Class numbers; for a model without classes, its `mean`.

    A binary or multilabel prediction is 1 where its probability reaches `threshold`. Otherwise the
    likeliest class wins, and the lowest class on a tie. Under a transformation, where a NaN in `X`
    cannot raise, its row gets -1.

    Args:
        params, X, offset, strata: As in `predict_proba`.
        threshold: A probability; for multiple labels, one for all or one for each.

    >>> predict(Params.from_vector([-3.0, 1.0]), [[2.0], [3.0], [4.0]]).tolist()
    [0, 1, 1]
    """
    checked, labels = conversion.parameters(params)[0], frames.last_axis_labels(threshold)
    naming.check_order("threshold", labels, "params", checked.classes)
    threshold, model = conversion.floating(threshold, "threshold"), checked.model
    if threshold.shape not in ((), model.logit_shape):
        raise ValueError("`threshold` must be a scalar, or one value a label if `multilabel`.")
    if is_concrete(threshold):
        values = np.asarray(threshold)
        if not np.all((values >= 0) & (values <= 1)):
            raise ValueError(f"`threshold` is {values}. Give a probability, from 0 to 1.")
        if not model._has_threshold and np.any(values != 0.5):
            raise ValueError(f"{model} has no `threshold`: compare `predict_proba` with it.")
    return _apply(_classes, params, X, offset, strata, threshold)
