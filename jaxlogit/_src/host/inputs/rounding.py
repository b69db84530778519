"""Centring or refusing values whose variation float32 would lose, such as timestamps."""

from typing import TYPE_CHECKING, NoReturn, TypeGuard

import jax
import numpy as np

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.host.inputs.frames import describe_column
from jaxlogit._src.host.inputs.warn import warn
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.results import PrecisionWarning

if TYPE_CHECKING:
    from scipy.sparse import csr_array

EPSILON = float(np.finfo(np.float32).eps)
HARMFUL = 1e-4
"""At this ratio of rounding error to spread, a coefficient's fourth digit is in doubt."""
REFUSED = 1e-3
"""The square of this ratio is the default `tol`, so more could move the optimum beyond that."""
_BEYOND_CENTRING = 0.03
"""Past this ratio centring is no help: float32 rounds the intercept too coarsely for any slope."""
ENABLE_X64 = "enable x64 with `jax.config.update('jax_enable_x64', True)`"
FEWEST_VALUES = 10
"""Fewer values than this can lie close by chance, as in the many rare columns of a sparse X."""


def _can_inspect(given: AnyArray | None) -> TypeGuard[AnyArray]:
    """Whether to check `given`. Under x64 nothing is rounded, so there is no need.

    A traced array cannot be read, and a sharded one would have to be gathered from its devices.
    """
    if float_dtype() == np.float64 or given is None or isinstance(given, jax.core.Tracer):
        return False
    return given.size > 0 and (isinstance(given, np.ndarray) or len(given.devices()) == 1)


def is_rounded(given: AnyArray | None) -> TypeGuard[AnyArray]:
    return _can_inspect(given) and given.dtype.itemsize > (2 if given.dtype.kind in "iu" else 4)


def _sample(given: AnyArray) -> np.ndarray:
    return np.asarray(given)[pilot_rows(len(given))].astype(np.float64, copy=False)


def rounding_error(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) - values


def _lie_close(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """A quick screen: a column is safe if two of its values differ by about 1% or more.

    Rounding is then under a tenth of `HARMFUL`, as a share of that difference.
    """
    return np.abs(first) * EPSILON > 1e-5 * np.abs(first - last)


def _share_lost(values: np.ndarray, error: float) -> float:
    # Values that differ only by float64's own rounding are a constant.
    return error / values.std() if np.ptp(values) > 1e-14 * np.abs(values[0]) else 0.0


def _report_loss(subject: str, values: np.ndarray, error: float, remedy: str) -> None:
    if (share := _share_lost(values, error)) > HARMFUL:
        message = (
            f"Float32 cannot hold {subject}: its mean is {values.mean():.6g} and its spread only "
            f"{values.std():.3g}. {remedy} first, or {ENABLE_X64}."
        )
        if share > REFUSED:
            raise ValueError(message)
        warn(message, PrecisionWarning)


def check_dense(
    given: AnyArray, names: list[str] | None, centres: bool = False
) -> np.ndarray | None:
    """Warn of or refuse the columns whose variation float32 would lose.

    If `centres` is true, those that centring can save are accepted. The result is then the float32
    vector to subtract from each row, and otherwise None.
    """
    if not is_rounded(given):
        return None
    given = np.asarray(given)
    sample, origin = _sample(given), np.zeros(given.shape[1], np.float32)
    with np.errstate(all="ignore"):
        step = np.abs(sample[0]) * EPSILON
        suspects = np.flatnonzero(_lie_close(sample[0], sample[-1]))
        # Rounding errors are smaller than `step`, so columns with a far wider spread are skipped.
        for index in suspects[step[suspects] > HARMFUL * sample[:, suspects].std(axis=0)]:
            column, subject = given[:, index].astype(np.float64), describe_column(index, names)
            error = rounding_error(column).std()
            if centres and HARMFUL < _share_lost(column, error) < _BEYOND_CENTRING:
                origin[index] = column.mean()
            else:
                _report_loss(f"{subject} of `X`", column, error, "Subtract the mean")
    return origin if origin.any() else None


def refuse_centred(origin: AnyArray, names: list[str] | None) -> NoReturn:
    """Raise for a fit that solved the centred problem, but whose intercept float32 cannot hold."""
    index = int(np.abs(origin).argmax())
    raise ValueError(
        f"Float32 cannot hold the intercept that goes with {describe_column(index, names)} of `X`, "
        f"whose mean is {origin[index]:.6g}. Subtract the mean first, or {ENABLE_X64}."
    )


def check_sparse(X: "csr_array") -> None:
    """Check the nonzero values in each column of a CSR matrix. A zero often means no value."""
    if not is_rounded(X.data):
        return
    rows = pilot_rows(X.shape[0])
    # Past 2**24 float32 skips integers, so all rows are read, in case a sample misses that column.
    sample = X if len(rows) == X.shape[0] or X.data.max() > 2**24 else X[rows]
    values, columns = sample.data, sample.indices
    if not values.all():
        values, columns = values[values != 0], columns[values != 0]
    with np.errstate(all="ignore"):
        first, last = np.zeros((2, X.shape[1]))
        first[columns[::-1]], last[columns] = values[::-1], values
        suspect = _lie_close(first, last).take(columns)
        values, columns = values[suspect].astype(np.float64), columns[suspect]
        if not (error := rounding_error(values)).any():
            return
        counts = np.bincount(columns)

        def spread(a: np.ndarray) -> np.ndarray:
            apart = a - (np.bincount(columns, a) / counts)[columns]
            return np.sqrt(np.bincount(columns, apart**2) / counts)

        enough = counts >= min(FEWEST_VALUES, len(rows))
        for index in np.flatnonzero(enough & (spread(error) > HARMFUL * spread(values)))[:10]:
            own, remedy = columns == index, "Subtract the mean from its stored values"
            _report_loss(f"column {index} of `X`", values[own], error[own].std(), remedy)


def check_outcome(y: AnyArray, offset: AnyArray | None = None) -> None:
    """Check that float32 keeps the variation of `y - offset`, which a linear model fits."""
    if not _can_inspect(y):
        return
    with np.errstate(all="ignore"):
        values, subject, remedy = _sample(y), "`y`", "Subtract the mean"
        error = rounding_error(values)
        if _can_inspect(offset):
            known, subject, remedy = _sample(offset), "`y - offset`", f"{remedy} and the offset"
            values, error = values - known, error - rounding_error(known)
        _report_loss(subject, values, error.std(), remedy)


def check_logits(offset: AnyArray | None, name: str = "offset") -> None:
    """Check that float32 keeps the variation of an offset that is added to logits."""
    if not is_rounded(offset):
        return
    sample = _sample(offset)
    with np.errstate(all="ignore"):
        # However little an offset varies, logits matter on a scale of 1.
        large = np.abs(np.ravel(sample[0])) * EPSILON > HARMFUL
        for column in sample.reshape(len(sample), -1).T[large]:
            _report_loss(f"`{name}`", column, rounding_error(column).std(), "Subtract the mean")


def check_rows(model: Model, y: AnyArray, offset: AnyArray | None) -> None:
    if model._quadratic:
        check_outcome(y, offset)
    else:
        check_logits(offset)
