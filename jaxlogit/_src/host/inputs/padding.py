"""A plain call pads a small table to one of a few shapes, so that many tables share a program.

The rows that are added have no weight, and the columns are zero.
"""

import math
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.alignment import aligned_zeros
from jaxlogit._src.execution.running import home_of, is_concrete, platform_of
from jaxlogit._src.numerics.arrays import float_dtype, is_half, lengthened
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.results import Params

T = TypeVar("T")

_FREE_CELLS = 2**22
"""Padding may add this many numbers to any call, 16 MB. Beyond that it may only double them."""


def filled_in(X: object) -> Any:
    """Convert a small sparse or categorical X to a dense one, if that is quicker to fit."""
    if isinstance(X, SparseMatrix) and plan.fills_in(*X.shape, np.count_nonzero(X.values)):
        values, columns, rows = map(np.asarray, (X.values, X.columns, X.rows))
        dense, stored = np.zeros(X.shape, values.dtype), values != 0
        dense.ravel()[(rows[:, None] * X.shape[1] + columns)[stored]] = values[stored]
        return dense
    return X.filled_in() if isinstance(X, FactorTable) and plan.fills_in(*X.shape, X.entries) else X


def can_pad(model: Model, inputs: Inputs) -> bool:
    """Whether a plain call may pad these inputs. Strata and a `Penalty` need the true sizes."""
    X = inputs.X
    if inputs.penalty is not None or isinstance(model, Conditional) or isinstance(X, FactorTable):
        return False
    if isinstance(X, SparseMatrix):
        return X.shape[0] > 0 and _adds_little(model, X)
    holder = None if isinstance(X, np.ndarray) else platform_of(X)
    one_device = not isinstance(home_of(inputs), NamedSharding)
    is_table = X.ndim == 2 and len(X) > 0
    return is_table and one_device and plan.is_padded(X.size, holder) and _adds_little(model, X)


def _adds_little(model: Model, X: AnyArray | SparseMatrix) -> bool:
    def numbers(rows: int, columns: int) -> int:
        cells = 0 if isinstance(X, SparseMatrix) else rows * columns
        return cells + (rows + columns) * math.prod(model.intercept_shape)

    return is_cheap(numbers(*X.shape), numbers(*_padded_shape(X, math.prod(model.logit_shape))))


def is_cheap(own: int, padded: int) -> bool:
    """Whether to pad this many numbers. A few rows of many columns or classes are left alone."""
    return padded - own <= max(own, _FREE_CELLS)


def _padded_shape(X: AnyArray | SparseMatrix, logits: int) -> tuple[int, int]:
    if isinstance(X, SparseMatrix):
        return plan.padded_sparse_shape(*X.shape)
    rows, width = plan.padded_shape(X.shape[0], X.shape[1] + 1, logits)
    return rows, width - 1


def trimmed(X: T, logits: int) -> T:
    """Drop the empty segments that pad a sparse X, if their `logits` would take much memory."""
    if not (isinstance(X, SparseMatrix) and isinstance(X.values, np.ndarray)):
        return X
    if len(X.rows) * logits <= _FREE_CELLS:
        return X
    used = np.flatnonzero(X.values.any(axis=1)).max(initial=0) + 1
    return jax.tree.map(lambda a: a[: plan.round_up(int(used), 8)], X)


def padded(model: Model, inputs: Inputs, fits: int = 1, has_grid: bool = False) -> Inputs:
    """Pad the inputs to a shape that suits this many `fits` in one batch.

    If it `has_grid`, `l2` and `l1` have a leading axis over the penalties. Absent weights and
    offsets are filled in, so that fits with and without them share a program.
    """
    X, (n, d), grid_axes = inputs.X, inputs.X.shape, 1 if has_grid else 0
    logits, l2, offset = fits * math.prod(model.logit_shape), inputs.l2, inputs.offset
    if isinstance(X, SparseMatrix):
        X = replace(X, shape=_padded_shape(X, logits))
    else:
        X = aligned_zeros(_padded_shape(X, logits))
        X[:n, :d] = np.asarray(inputs.X)
        X[n:] = X[0]  # repeating a real row leaves the columns' ranges unchanged
    rows, columns = X.shape
    weights = np.ones(n) if inputs.weights is None and inputs.y is not None else inputs.weights
    if weights is not None:
        weights = lengthened(np.asarray(weights, float_dtype()), rows, 0)
    if l2 is not None:
        l2 = np.asarray(l2)[..., None] if np.ndim(l2) == grid_axes else l2
        # On a larger table, reading zeros would slow every pass.
        if offset is None and plan.is_small(n, d + 1, logits):
            offset = cast(jax.Array, np.zeros((n, *model.logit_shape)))

    def by_row(a: AnyArray | None) -> Any:
        return lengthened(a if a is None or is_half(a) else np.asarray(a, float_dtype()), rows)

    def side(bound: AnyArray | None, limit: float) -> Any:
        if bound is None:
            return None
        by_feature = np.broadcast_to(bound, (d, *np.shape(bound)[1:]))
        return lengthened(by_feature.astype(float_dtype()), columns, limit)

    return inputs._replace(
        X=X,
        y=by_row(inputs.y),
        weights=weights,
        offset=by_row(offset),
        l2=lengthened(l2, columns, axis=grid_axes),
        l1=lengthened(inputs.l1, columns, axis=grid_axes),
        lower=side(inputs.lower, -np.inf),
        upper=side(inputs.upper, np.inf),
        origin=lengthened(inputs.origin, columns, 0),
        unpadded=cast(jax.Array, np.array([n, d, len(l2) if has_grid else 1], float_dtype())),
    )


def padded_params(params: Params | None, inputs: Inputs) -> Any:
    return params and replace(params, coef=lengthened(params.coef, inputs.X.shape[1], 0))


def first(a: AnyArray, count: int, axis: int = 0) -> Any:
    """The first `count` entries along `axis`, which undoes the padding of `lengthened`."""
    return (np.asarray(a) if is_concrete(a) else a)[*[slice(None)] * axis, :count]


def first_lanes(tree: T, count: int) -> T:
    return jax.tree.map(lambda a: first(a, count), tree)


def unpadded_params(tree: T, features: int) -> T:
    """Remove the coefficients of the padded columns from every `Params` in `tree`."""

    def cut(node: object) -> object:
        if not isinstance(node, Params):
            return node
        axis = node.coef.ndim - 1 - len(node.model.logit_shape)
        return replace(node, coef=first(node.coef, features, axis))

    return jax.tree.map(cut, tree, is_leaf=lambda node: isinstance(node, Params))
