"""Logits, probabilities and classes from fitted parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics import links, models
from jaxlogit._src.basics.arrays import matmul
from jaxlogit._src.basics.models import Linear, Model, class_shape
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.sparse import SparseMatrix
from jaxlogit._src.host import conversion, diagnosis, frames
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.problem.inputs import floats


def batched_logits(params: Params, X: Any, offset: Array | None) -> Array:
    """`(*batch, n, *classes)`, from one product with X however large the batch."""

    def one(coef: Array, intercept: Array) -> Array:
        z = (X.times(coef) if isinstance(X, SparseMatrix) else matmul(X, coef)) + intercept
        return models.add_offset(z, offset)

    for _ in range(params.intercept.ndim - len(class_shape(params.model))):
        one = jax.vmap(one)
    return one(params.coef, params.intercept)


@partial(jax.jit, static_argnums=0)
def _compiled(finish: Callable[..., Array], *arrays: Any) -> tuple[Array, Array]:
    params, X, offset, extra = floats(arrays)
    z = batched_logits(params, X, offset)
    return finish(params.model, z, *extra), jnp.isfinite(z).all()


def _apply(finish: Callable[..., Array], params: Params, X: Any, offset: Any, *extra: Any) -> Array:
    params, batch = conversion.parameters(params)
    frames.check_rows_aligned(X=X, offset=offset)
    names, classes = conversion.column_names(X), class_shape(params.model)
    X = conversion.matrix(X, features=params.coef.shape[len(batch)])
    if offset is not None and X.ndim == 1:
        offset = conversion.floating(offset, "offset").reshape(classes)
    elif offset is not None:
        offset = conversion.per_row(offset, "offset", X.shape[0], classes)
    answer, finite = _compiled(finish, params, X, offset, extra)
    if is_concrete(finite, params, X, offset) and not finite:
        diagnosis.check_finite_matrix(X, names)
        for name, value in [("offset", offset), ("params", params)]:
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
                raise ValueError(f"`{name}` holds NaN or infinity. Pass finite values.")
    return answer


def _identity(model: Model, z: Array) -> Array:
    return z


def _log_probabilities(model: Model, z: Array) -> Array:
    if isinstance(model, Linear):
        raise TypeError("A Linear() model has no probabilities: use `predict`.")
    return models.log_probabilities(model, z)


def _probabilities(model: Model, z: Array) -> Array:
    if models.labels_are_independent(model):
        return links.sigmoid(z)
    return jnp.exp(_log_probabilities(model, z))


def _classes(model: Model, z: Array, threshold: Array) -> Array:
    if isinstance(model, Linear):
        return z
    if models.labels_are_independent(model):
        chosen, unknown = z >= links.logit(threshold), jnp.isnan(z)
    else:
        chosen, unknown = z.argmax(axis=-1), jnp.isnan(z).any(axis=-1)
    return jnp.where(unknown, -1, chosen).astype(jnp.int32)


def logits(params: Params, X: Any, *, offset: Any = None) -> Array:
    """`X @ coef + intercept + offset`: `(n,)`, or `(n, k)` for `k` classes.

    Like the other predictions, it maps over the leading axes of batched `params`, and takes a
    single row as a 1-D `X`.

    >>> logits(Params.from_vector([-3.0, 1.0, 1.0]), [[1.0, 2.0], [3.0, 3.0]]).tolist()
    [0.0, 3.0]
    """
    return _apply(_identity, params, X, offset)


def predict_proba(params: Params, X: Any, *, offset: Any = None) -> Array:
    """The probability of class 1, `(n,)`; or of each class, `(n, k)`.

    Multiclass rows sum to 1, unless the model is `multilabel`.
    """
    return _apply(_probabilities, params, X, offset)


def predict_log_proba(params: Params, X: Any, *, offset: Any = None) -> Array:
    """The logarithm of `predict_proba`, finite even where that rounds to 0."""
    return _apply(_log_probabilities, params, X, offset)


def predict(params: Params, X: Any, *, offset: Any = None, threshold: Any = 0.5) -> Array:
    """Class numbers; for `Linear()`, fitted values.

    A binary or multilabel prediction is 1 where `logits >= logit(threshold)`. Otherwise the
    largest logit wins, and the lowest class on a tie. Under a transformation, where a NaN in `X`
    cannot raise, its row gets -1.
    """
    threshold = conversion.floating(threshold, "threshold")
    model = conversion.parameters(params)[0].model
    if threshold.shape not in ((), class_shape(model)):
        raise ValueError("`threshold` must be a scalar, or one value a label if `multilabel`.")
    if is_concrete(threshold):
        values = np.asarray(threshold)
        if not np.all((values >= 0) & (values <= 1)):
            raise ValueError(f"`threshold` is {values}. Give a probability, from 0 to 1.")
        if not models.labels_are_independent(model) and np.any(values != 0.5):
            raise ValueError(f"{model} has no `threshold`: compare `predict_proba` with it.")
    return _apply(_classes, params, X, offset, threshold)
