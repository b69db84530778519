"""Which fold holds out each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.labels import group_numbers
from jaxlogit._src.basics.arrays import divide, matmul
from jaxlogit._src.basics.models import Binary, Linear, Model, targets
from jaxlogit._src.design.sharded import program
from jaxlogit._src.host import conversion, options
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.problem.inputs import Inputs


def assign_folds(
    model: Model, inputs: Inputs, folds: Any, groups: Any, key: Any
) -> tuple[Any, int]:
    """A fold number for each row, and the number of folds."""
    n = len(inputs.y)
    if hasattr(folds, "split") or (isinstance(folds, list) and isinstance(folds[0], tuple)):
        raise TypeError(
            "`folds` must be a count or a fold number for each row. From scikit-learn's splits, "
            "set `folds[test] = i` for each `i, (train, test)`."
        )
    if np.ndim(folds):
        if groups is not None or key is not None:
            raise ValueError("`groups` and `key` only shape folds given as a count. Drop them.")
        return _given(folds, n)
    count = options.count(folds, "folds", 2)
    units, n_units = (None, n) if groups is None else group_numbers(groups, "groups", n)
    if count > n_units:
        what = "rows" if groups is None else "groups"
        raise ValueError(f"`folds` is {count}, but there are only {n_units} {what}. Use fewer.")
    inputs = inputs._replace(X=None, l2=None, l1=None)
    key = None if key is None else options.random_key(key)
    if units is None:
        return _stratified(count, inputs, key), count
    return _grouped((count, n_units, model), inputs, units, key), count


def _given(folds: Any, n: int) -> tuple[np.ndarray, int]:
    if not is_concrete(folds):
        raise TypeError(
            "`folds` sets the shape of the result, so it cannot be traced. Close over a NumPy "
            "array of fold numbers, or pass a count and a `key`."
        )
    numbers = np.asarray(conversion.per_row(folds, "folds", n, ()))
    bad = ~((numbers >= -1) & (numbers == np.round(numbers)))
    if bad.any():
        raise ValueError(
            f"`folds` is {numbers[bad.argmax()]:g} at row {bad.argmax()}. Number the folds from 0, "
            "with -1 for a row that always trains."
        )
    used = np.unique(numbers[numbers >= 0])
    if len(used) == 0 or used[-1] != len(used) - 1 or np.ptp(numbers) == 0:
        raise ValueError(
            f"`folds` holds out the folds {used.astype(int).tolist()[:10]}. Number them from 0 "
            "with no gaps, and leave rows to train on."
        )
    return numbers.astype(np.int32), len(used)


def _shuffled(key: Any, n: int) -> Array:
    return jnp.arange(n) if key is None else jax.random.permutation(key, n)


@program
def _stratified(count: int, inputs: Inputs, key: Any) -> Array:
    """Deal the rows out in order of their label, so that every fold gets its share of each."""
    y, n = inputs.as_floats().y, len(inputs.y)
    label = y if y.ndim == 1 else y.argmax(axis=1)
    if inputs.weights is not None:
        label = jnp.where(inputs.weights > 0, label, jnp.inf)
    rows = _shuffled(key, n)
    rows = rows[jnp.argsort(label[rows], stable=True)]
    return jnp.zeros(n, jnp.int32).at[rows].set(jnp.arange(n, dtype=jnp.int32) % count)


@program
def _grouped(static: tuple[int, int, Model], inputs: Inputs, groups: Array, key: Any) -> Array:
    """Largest first, each group joins the fold that has least of its classes."""
    (count, n_groups, model), inputs = static, inputs.as_floats()
    y = targets(model, inputs.y)
    if isinstance(model, Binary | Linear):
        y = jnp.stack([1 - y, y], axis=1) if isinstance(model, Binary) else jnp.ones((len(y), 1))
    held = jax.ops.segment_sum(inputs.shares()[:, None] * y, groups, n_groups)
    held = divide(held, held.sum(axis=0))
    order = _shuffled(key, n_groups)
    order = order[jnp.argsort(-held[order].sum(axis=1), stable=True)]

    def place(filled: Array, group: Array) -> tuple[Array, Array]:
        # The small term sends a group of a new class to the emptiest fold.
        fold = jnp.argmin(matmul(filled, group + 1e-3 * group.sum()))
        return filled.at[fold].add(group), fold

    chosen = lax.scan(place, jnp.zeros((count, y.shape[1]), y.dtype), held[order])[1]
    return jnp.zeros(n_groups, jnp.int32).at[order].set(chosen.astype(jnp.int32))[groups]
