"""Refusing columns whose small difference float32 would lose, such as a start and an end time.

A difference that says nothing of `y` is let through. It is usually the rounding of a total, or of
proportions, which is better lost.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.inputs.frames import describe_column
from jaxlogit._src.inputs.rounding import ENABLE_X64, EPSILON, REFUSED, is_rounded
from jaxlogit._src.inputs.sparse_input import is_sparse
from jaxlogit._src.matrices.staging import pilot_rows
from jaxlogit._src.matrices.whitening import FINEST_RESOLUTION
from jaxlogit._src.models.base import Model
from jaxlogit._src.numerics.arrays import by_row
from jaxlogit._src.problem.inputs import Inputs

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_COLUMNS, _FIRST_ROWS = 256, 128
"""A first look takes the largest columns, and two rows for each: a few milliseconds at most."""
_SECOND_CELLS = 2**21
"""A second look, which few tables need, shows a correlation with `y` of a few percent."""
_MOST_CLASSES = 32
"""The labels of more classes are pooled into this many."""
_FALSE_ALARMS = 1e-4
"""About this share of the tables whose lost differences are all noise are refused."""


class LostDifference(ValueError):
    """Float64 can fit these columns, and float32 cannot."""


def check_differences(
    given: "AnyArray | csr_array | None", model: Model, inputs: Inputs, standardize: bool,
    names: list[str] | None,
) -> None:  # fmt: skip
    """Raise if rounding the `given` X loses a combination of its columns on which `y` depends."""
    is_csr = hasattr(given, "indptr")
    X: Any = given
    if (is_sparse(X) and not is_csr) or not is_rounded(X.data if is_csr else X):
        return
    X = X if is_csr else np.asarray(X)
    counted = None
    if inputs.weights is not None and is_readable(inputs.weights):
        counted = np.flatnonzero(by_row(np.asarray(inputs.weights) > 0))

    def some_rows(count: int) -> np.ndarray:
        if counted is None:
            return pilot_rows(X.shape[0], count)
        return counted[pilot_rows(len(counted), count)]

    with np.errstate(all="ignore"):
        hidden = _hidden_by_penalties(inputs, X.shape[1])
        # The sizes of a sparse X's columns are slow to find, and most penalties hide them all.
        if is_csr and not standardize and EPSILON * abs(X.data).max() < REFUSED * hidden.min():
            return
        rows = some_rows(_FIRST_ROWS + 2 * min(X.shape[1], _MOST_COLUMNS))
        if len(rows) < 4:
            return
        sample = X[rows]
        sizes = _dense(abs(sample).max(axis=0)).ravel()
        if standardize:  # a range is about six standard deviations
            hidden = hidden * (_dense(sample.max(axis=0)) - _dense(sample.min(axis=0))).ravel() / 6
        suspects = np.flatnonzero(EPSILON * sizes > REFUSED * hidden)
        # With more columns than half the rows, some combination would cancel by chance.
        order = np.argsort(-sizes[suspects], kind="stable")
        columns = np.sort(suspects[order[: min(_MOST_COLUMNS, len(rows) // 2)]])
        if len(columns) < 2:
            return
        origin = 0 if inputs.origin is None else inputs.origin[columns]
        floor = hidden[columns]
        if not _lost_columns(_dense(sample[:, columns]) - origin, floor, None).size:
            return
        rows = some_rows(_SECOND_CELLS // len(columns))
        values = X[:, columns][rows] if is_csr else X[np.ix_(rows, columns)]
        targets = _targets(model, np.asarray(inputs.y)[rows]) if is_readable(inputs.y) else None
        lost = columns[_lost_columns(_dense(values) - origin, floor, targets)]
    if lost.size:
        listed = " and ".join(describe_column(int(index), names) for index in lost[:5])
        raise LostDifference(
            f"In `X`, {listed} nearly cancel, and float32 cannot hold what they leave, on which "
            f"`y` may depend. Put that difference in place of one of them, or {ENABLE_X64}. If it "
            "is only rounding, drop one of them."
        )


def _hidden_by_penalties(inputs: Inputs, width: int) -> np.ndarray:
    """For each column, roughly the least variation that the penalties let a fit use."""
    l2, l1 = (
        np.asarray(a, float).T.reshape(-1, *np.shape(a)[:1]).min(axis=0)
        if a is not None and is_readable(a)
        else np.zeros(())
        for a in (inputs.l2, inputs.l1)
    )
    return np.broadcast_to(np.sqrt(l2 + l1**2), inputs.X.shape[1:])[:width]


def _targets(model: Model, y: np.ndarray) -> np.ndarray:
    """A column for each class, or else `y` itself."""
    if y.ndim == 1 and model._has_classes and model.logit_shape:
        y = y[:, None] % _MOST_CLASSES == np.arange(min(*model.logit_shape, _MOST_CLASSES))
    return np.nan_to_num(y.astype(float)).reshape(len(y), -1)


def _lost_columns(values: np.ndarray, floor: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
    """The main columns of the combination that rounding harms most, if any.

    Given `targets`, only a combination on which one of them depends counts.
    """
    values = np.where(np.isfinite(values), values, 0)
    sizes = np.abs(values).max(axis=0) + np.finfo(np.float32).tiny
    n, floor, errors = len(values), floor / sizes, (values.astype(np.float32) - values) / sizes
    centred = (values - values.mean(axis=0)) / sizes
    # This is ten times as quick as the decomposition, which few tables need.
    margin = floor**2 + FINEST_RESOLUTION - np.mean(errors**2, axis=0) / REFUSED**2
    with suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(centred.T @ centred / n + np.diag(margin))
        return np.zeros(0, int)
    _, spreads, vectors = np.linalg.svd(np.linalg.qr(np.r_[centred / n**0.5, np.diag(floor)], "r"))
    # Where float64 has nothing left either, the columns are exactly collinear.
    vectors = (vectors.T / spreads)[:, spreads > FINEST_RESOLUTION]
    blur = np.minimum((errors @ vectors).std(axis=0), 1)
    parts = np.abs(vectors) * centred.std(axis=0)[:, None]
    main = parts > parts.max(axis=0) / 10
    harmed = (blur > REFUSED) & (main.sum(axis=0) > 1)
    if targets is not None and harmed.any():
        basis, targets = centred @ vectors, targets - targets.mean(axis=0)
        effects = basis.T @ targets / n
        unexplained = (targets - basis @ effects).var(axis=0)
        tests = harmed.sum() * targets.shape[1]
        is_real = n * effects**2 > 2 * np.log(tests / _FALSE_ALARMS) * unexplained
        matters = np.abs(blur[:, None] * effects) > REFUSED * targets.std(axis=0)
        harmed &= (is_real & matters).any(axis=1)
    return np.flatnonzero(main[:, harmed][:, -1:])


def _dense(a: "np.ndarray | csr_array") -> np.ndarray:
    return (a if isinstance(a, np.ndarray) else a.toarray()).astype(float)
