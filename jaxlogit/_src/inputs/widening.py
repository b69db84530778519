"""Logits that are small differences of large terms, as a timestamp's are, need float64."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxlogit._src.execution.running import is_plain, is_readable
from jaxlogit._src.inputs import conversion, frames, user_defined
from jaxlogit._src.inputs.conversion import CheckedMatrix
from jaxlogit._src.inputs.rounding import ENABLE_X64, EPSILON, FEWEST_VALUES, HARMFUL, REFUSED
from jaxlogit._src.matrices.sparse import SparseMatrix
from jaxlogit._src.matrices.staging import pilot_rows
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit._src.results import Params

_SAMPLED_CELLS = 2**17
"""They take a tenth of a millisecond to read."""


def needs_float64(
    given: tuple[Params, object], params: Params, X: CheckedMatrix, weights: object, *others: object
) -> bool:
    """`params` and `X` are the `given` ones, converted. A call that cannot widen them may raise."""
    if float_dtype() == np.float64:
        return False
    X = frames.drop_labels(X)
    term = _largest_term(params, X) if is_readable(params) else None
    if term is not None and EPSILON * term <= HARMFUL:
        return False
    if is_plain(params, X, weights, others) and user_defined.take_float64(params.model, None, ()):
        return True
    has_digits = getattr(given[0].coef, "dtype", None) == np.float64
    if term and has_digits and EPSILON * term > REFUSED and not params.model._quadratic:
        raise ValueError(
            f"`params` is float64, and its logits have terms of {term:.3g}, which float32 cannot "
            f"add up. Call this outside `jit`, `vmap` and `grad`, or {ENABLE_X64}."
        )
    if is_readable(X) and X.ndim == 2 and X.shape[0] >= FEWEST_VALUES:
        conversion.matrix(given[1], weights=weights)  # which checks the columns, as for a fit
    return False


def in_float64(compute: Callable[[], Array]) -> Array:
    """With only the answer rounded."""
    with jax.enable_x64(True):
        answer = compute()
        return answer.astype(np.float32 if answer.dtype.kind == "f" else np.int32)


def _largest_term(params: Params, X: CheckedMatrix) -> float:
    """Of an intercept, or of a coefficient times a cell of a sample of a host array's rows."""
    coef = np.moveaxis(np.asarray(params.coef), -1 - len(params.model.logit_shape), 0)
    sizes = _sizes(coef).max(axis=tuple(range(1, coef.ndim)), initial=0)
    cells = conversion.stored_cells(X)
    largest = float(_sizes(np.asarray(params.intercept)).max(initial=0))
    if not (isinstance(cells, np.ndarray) and cells.size):
        return largest
    cells = np.atleast_2d(cells)
    rows = pilot_rows(len(cells))
    rows = rows[:: len(rows) * cells.shape[1] // _SAMPLED_CELLS + 1]
    sizes = sizes[X.columns[rows]] if isinstance(X, SparseMatrix) else sizes[: cells.shape[1]]
    with np.errstate(over="ignore"):
        return max(largest, float((_sizes(cells[rows]) * sizes).max()))


def _sizes(values: np.ndarray) -> np.ndarray:
    """An invalid lane or a row of no weight must not hide the others."""
    return np.where(np.isfinite(values), np.abs(values), 0)
