"""Computing predictions and losses in float64 where float32 would lose them to cancellation.

That happens when a logit is a small difference of large terms, as with a column of timestamps.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.running import is_plain, is_readable, platform_of
from jaxlogit._src.host.inputs import conversion
from jaxlogit._src.host.inputs.conversion import CheckedMatrix
from jaxlogit._src.host.inputs.rounding import ENABLE_X64, EPSILON, FEWEST_VALUES, HARMFUL, REFUSED
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.results import Params

_SAMPLED_CELLS = 2**17
"""Every prediction reads up to this many cells, so they must cost little beside the call."""


def needs_float64(
    takes_float64: Callable[[Model], bool], given: tuple[Params, object], params: Params,
    X: CheckedMatrix, weights: object, *others: object,
) -> bool:  # fmt: skip
    """Whether the call should be repeated in float64.

    `given` holds the user's parameters and X, and `params` and `X` are their converted forms. If
    float64 is needed and cannot be used, as under a transformation, this may raise.
    """
    if float_dtype() == np.float64:
        return False
    term = _largest_term(params, X) if is_readable(params) else None
    if term is not None and EPSILON * term <= HARMFUL:
        return False
    can_widen = is_plain(params, X, weights, others) and plan.has_float64(platform_of(X))
    if can_widen and takes_float64(_first_lane(params)):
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
    """Run `compute` under x64, and round only its answer to 32 bits."""
    with jax.enable_x64(True):
        answer = compute()
        return answer.astype(np.float32 if answer.dtype.kind == "f" else np.int32)


def _first_lane(params: Params) -> Model:
    """The model, with the first lane's value of any field that differs by lane."""
    batch = params.coef.shape[: -1 - len(params.model.logit_shape)]
    first = (0,) * len(batch)
    return jax.tree.map(lambda a: a[first] if a.shape[: len(batch)] == batch else a, params.model)


def _largest_term(params: Params, X: CheckedMatrix) -> float:
    """The size of the largest term in any logit: an intercept, or a coefficient times a cell.

    Only a sample of the rows is read, and only if X is held in NumPy arrays.
    """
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
    """Absolute values, with 0 for NaN and infinity, so that one bad lane or row hides no other."""
    return np.where(np.isfinite(values), np.abs(values), 0)
