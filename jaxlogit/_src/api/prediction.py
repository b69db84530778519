"""Logits, probabilities and classes from fitted parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import is_half
from jaxlogit._src.basics.types import Params, names_of
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.factors import FactorTable
from jaxlogit._src.design.sharded import shard_count
from jaxlogit._src.design.sparse import SparseMatrix
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import is_concrete, platform_of, run
from jaxlogit._src.execution.with_jax import matmul
from jaxlogit._src.host import conversion, diagnosis, frames, naming
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import add_offset


def batched_logits(params: Params, X: Any) -> Array:
    """`(*batch, n, *classes)` without an offset, from one product however large the batch."""

    def one(coef: Array, intercept: Array) -> Array:
        if isinstance(X, SparseMatrix | FactorTable):
            return X.times(coef) + intercept
        if is_half(X) and X.ndim == 2 and shard_count(X) == 1 and len(X):
            return Dense(X, platform_of(X)).times(coef) + intercept
        return matmul(floats(X), coef) + intercept

    for _ in range(params.intercept.ndim - len(params.model.logit_shape)):
        one = jax.vmap(one)
    return one(*floats((params.coef, params.intercept)))


def from_logits(finish: Callable[..., Any], params: Params, inputs: Inputs, *more: Any) -> Any:
    """`finish(params, logits, inputs, *more)`, which gives values by row or None, and a total.

    A plain call on a small table pads it, and so shares its product with the fits of such tables.
    """
    X, single = inputs.X, params.intercept.shape == params.model.logit_shape
    holder = None if isinstance(X, np.ndarray) else platform_of(X)
    small = isinstance(X, SparseMatrix) or (
        not isinstance(X, FactorTable)
        and X.ndim == 2
        and shard_count(X) == 1
        and plan.stages_in_numpy(X.size, holder)
    )
    host = small and single and X.shape[0] > 0
    return run(_from_logits, Static(finish), params, inputs, *more, host=host, cache=SMALL)


def _from_logits(finish: Static, params: Params, inputs: Inputs, *more: Any) -> Any:
    if not xp.on_host:
        rest = floats(inputs._replace(X=None))
        return finish.value(floats(params), batched_logits(params, inputs.X), rest, *more)
    raw = Settings(params.model, True, platform_of(inputs.X), own_units=True)
    inputs, params = inputs.staged(raw), floats(params)
    z = inputs.X.times(inputs.X.to_working(params.coef, params.intercept))
    rows, total = finish.value(params, z, inputs._replace(X=None), *more)
    return rows if rows is None else inputs.X.real_rows(rows), total


def _predictions(params: Params, z: Array, inputs: Inputs, *more: Any) -> tuple[Array, Array]:
    return _link(params.model, z, inputs.offset, *more)[:2]


@kernel
def _link(model: Any, z: Array, offset: Array | None, link: Static, extra: Any) -> Found:
    z = add_offset(z, offset)
    return Found(link.value(model, z, *floats(extra)), jnp.isfinite(z).all())


def _apply(finish: Callable[..., Array], params: Params, X: Any, offset: Any, *extra: Any) -> Array:
    params, batch = conversion.parameters(params)
    naming.check_columns(params, X)
    naming.check_per_class(names_of(params).classes, offset=offset)
    frames.check_rows_aligned(X=X, offset=offset)
    names, classes = conversion.column_names(X), params.model.logit_shape
    X = frames.drop_labels(conversion.matrix(X, features=params.coef.shape[len(batch)]))
    if offset is not None and X.ndim == 1:
        offset = conversion.floating(offset, "offset").reshape(classes)
    elif offset is not None:
        offset = conversion.per_row(offset, "offset", X.shape[0], classes)
    inputs = Inputs(X, None, None, offset, None)
    answer, finite = from_logits(_predictions, params, inputs, Static(finish), extra)
    if is_concrete(finite, params, X, offset) and not finite:
        diagnosis.check_finite_matrix(X, names)
        for name, value in [("offset", offset), ("params", params)]:
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
                raise ValueError(f"`{name}` holds NaN or infinity. Pass finite values.")
    return answer


def _identity(model: Any, z: Array) -> Array:
    return z


def _log_probabilities(model: Any, z: Array) -> Array:
    return _classifier(model).log_probabilities(z)


def _probabilities(model: Any, z: Array) -> Array:
    return _classifier(model).mean(z)


def _classes(model: Any, z: Array, threshold: Array) -> Array:
    return model.predict(z, threshold)


def _classifier(model: Any) -> Any:
    if not model.has_classes:
        raise TypeError(f"A {model} model has no probabilities: use `predict`.")
    return model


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
    params, labels = conversion.parameters(params)[0], frames.last_axis_labels(threshold)
    naming.check_order("threshold", labels, "params", names_of(params).classes)
    threshold, model = conversion.floating(threshold, "threshold"), params.model
    if threshold.shape not in ((), model.logit_shape):
        raise ValueError("`threshold` must be a scalar, or one value a label if `multilabel`.")
    if is_concrete(threshold):
        values = np.asarray(threshold)
        if not np.all((values >= 0) & (values <= 1)):
            raise ValueError(f"`threshold` is {values}. Give a probability, from 0 to 1.")
        if not model.has_threshold and np.any(values != 0.5):
            raise ValueError(f"{model} has no `threshold`: compare `predict_proba` with it.")
    return _apply(_classes, params, X, offset, threshold)
