"""Predictions and losses on tables of nearly one size share a program, as fits do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.sparse import SparseMatrix
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import aligned_zeros, home_of, is_plain, platform_of
from jaxlogit._src.problem.inputs import Inputs


def on_padded_rows(
    function: Callable[..., tuple[Any, Any]], params: Params, inputs: Inputs, *more: Any
) -> tuple[Any, Any]:
    """`function(params, inputs, *more)`, which gives a value for each row or None, and a total.

    Added rows have no weight, and added columns no coefficient.
    """
    X, sparse = inputs.X, isinstance(inputs.X, SparseMatrix)
    home = home_of((params, inputs)) if is_plain(params, inputs, more) else NotImplemented
    holder = None if isinstance(X, np.ndarray) else platform_of(X)
    pads = home is not NotImplemented and not isinstance(home, NamedSharding)
    if not (pads and (sparse or (X.ndim == 2 and plan.stages_in_numpy(X.size, holder)))):
        return SMALL.call(function, params, inputs, *more)

    (n, d), depth = X.shape, params.intercept.ndim - len(params.model.logit_shape)
    shape = (
        plan.padded_sparse_shape(n, d) if sparse else plan.padded_shape(n, d, params.intercept.size)
    )

    def widened(a: Any, axis: int, size: int) -> Any:
        if a is None or a.ndim == 0:
            return a
        return _grown(a, (*a.shape[:axis], size, *a.shape[axis + 1 :]))

    y, weights = widened(inputs.y, 0, shape[0]), inputs.weights
    if y is not None:
        y[n:], weights = y[0], np.ones(n) if weights is None else weights
    padded = Inputs(
        replace(X, shape=shape) if sparse else _grown(X, shape),
        y,
        *(widened(a, 0, shape[0]) for a in (weights, inputs.offset)),
        *(widened(a, 0, shape[1]) for a in (inputs.l2, inputs.l1)),
    )
    params = Params(
        widened(params.coef, depth, shape[1]), np.asarray(params.intercept), params.model
    )
    padded = padded if home is None else jax.device_put(padded, home)
    rows, total = SMALL.call(function, params, padded, *more)
    if rows is not None:
        rows = jax.device_put(np.asarray(rows)[*[slice(None)] * depth, :n], home)
    return rows, total


def _grown(a: Any, shape: tuple[int, ...]) -> np.ndarray:
    grown = aligned_zeros(shape)
    grown[*map(slice, a.shape)] = a
    return grown
