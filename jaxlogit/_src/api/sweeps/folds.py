"""Which fold holds out each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import Labels, Numbers
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import is_concrete, is_readable, run
from jaxlogit._src.host.inputs import conversion, options
from jaxlogit._src.host.inputs.labels import group_numbers
from jaxlogit._src.host.inputs.strata import invalid_if_cut
from jaxlogit._src.limits import check_lanes
from jaxlogit._src.numerics.arrays import by_row, divide, matmul
from jaxlogit._src.problem.inputs import Inputs, floats
from jaxlogit._src.problem.models.base import Model


def assign_folds(
    model: Model, inputs: Inputs, folds: Any, groups: Labels | None, strata: Labels | None,
    key: Array | None,
) -> tuple[Inputs, Any, int]:  # fmt: skip
    """The inputs to fit, a fold number for each row, and the number of folds."""
    n = len(inputs.y)
    if hasattr(folds, "split") or (isinstance(folds, list) and isinstance(folds[0], tuple)):
        raise TypeError(
            "`folds` must be a count or a fold number for each row. From scikit-learn's splits, "
            "set `folds[test] = i` for each `i, (train, test)`."
        )
    if np.ndim(folds):
        if groups is not None or key is not None:
            raise ValueError("`groups` and `key` only shape folds given as a count. Drop them.")
        numbers, count = _given(folds, n)
        _check_count(model, inputs, count)
        return invalid_if_cut(model, inputs, numbers, "folds"), numbers, count
    count = options.count(folds, "folds", 2)
    groups = strata if groups is None else groups
    units, n_units = (None, n) if groups is None else group_numbers(groups, "groups", n)
    if count > n_units:
        what = "rows" if groups is None else "groups"
        raise ValueError(f"`folds` is {count}, but there are only {n_units} {what}. Use fewer.")
    _check_count(model, inputs, count)
    rows = Inputs(None, inputs.y, inputs.weights, None, 0.0)
    key = None if key is None else options.random_key(key)
    order = np.arange(n_units) if key is None else SMALL.call(_shuffled, key, Static(n_units))
    if units is None:
        return inputs, _stratified(count, rows, order), count
    inputs = invalid_if_cut(model, inputs, units, "groups")
    return inputs, run(_grouped, Static(count), model, rows, units, order, cache=SMALL), count


def _check_count(model: Model, inputs: Inputs, folds: int) -> None:
    size = len(inputs.l2)
    remedy = f"There is a fit for each of {folds:,} folds and {size:,} penalties: use fewer."
    check_lanes(folds * size, model._n_parameters(inputs.X.shape[1]), remedy)


def _given(folds: Numbers, n: int) -> tuple[np.ndarray, int]:
    """Check the user's own fold numbers, and return them with the number of folds."""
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


def _shuffled(key: Array, n: Static) -> Array:
    return jax.random.permutation(key, n.value)


def _stratified(count: int, inputs: Inputs, order: Array | np.ndarray) -> Array | np.ndarray:
    """Deal the rows out in order of their label, so that every fold gets its share of each."""
    given = inputs.y, inputs.weights, order
    xp = np if is_readable(given) else jnp
    y, weights, order = jax.tree.map(xp.asarray, given)
    label = y.astype(float) if y.ndim == 1 else y.argmax(axis=1)
    if weights is not None:
        label = xp.where(by_row(weights) > 0, label, np.inf)
    rows = order[xp.argsort(label[order], stable=True)]
    return (xp.argsort(rows) % count).astype(np.int32)


def _grouped(static: Static, model: Model, inputs: Inputs, groups: Array, order: Array) -> Array:
    """Assign whole groups to folds greedily, so that the classes stay balanced.

    The groups are taken from largest to smallest, and each joins the fold that so far has the least
    of its classes.
    """
    (shares, y, _), count, n_groups = floats(inputs).summarized(model)[0], static.value, len(order)
    shares = shares.reshape(len(y), -1)
    y = model._row_shares(y)
    held = jax.ops.segment_sum(jnp.where(shares > 0, shares * y, 0), groups, n_groups)
    held = divide(held, held.sum(axis=0))
    order = order[jnp.argsort(-held[order].sum(axis=1), stable=True)]

    def place(filled: Array, group: Array) -> tuple[Array, Array]:
        # The small term sends a group of a new class to the emptiest fold.
        fold = jnp.argmin(matmul(filled, group + 1e-3 * group.sum()))
        return filled.at[fold].add(group), fold

    chosen = lax.scan(place, jnp.zeros((count, y.shape[1]), y.dtype), held[order])[1]
    return jnp.zeros(n_groups, jnp.int32).at[order].set(chosen.astype(jnp.int32))[groups]
