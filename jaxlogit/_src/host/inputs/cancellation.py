"""Refusing columns whose small difference float32 would lose, such as a start and an end time.

Some such differences are only the rounding in a total or in proportions, and are better lost. So
one is refused only if rounding to whole numbers cannot explain it, or if `y` depends on it.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs.frames import describe_column
from jaxlogit._src.host.inputs.rounding import (
    ENABLE_X64,
    EPSILON,
    REFUSED,
    is_rounded,
    rounding_error,
)
from jaxlogit._src.host.inputs.sparse_input import dense, is_sparse
from jaxlogit._src.numerics.arrays import by_row
from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit._src.numerics.matrices.whitening import FINEST_RESOLUTION
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.models.logistic import Linear
from jaxlogit._src.problem.models.poisson import Poisson

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_COLUMNS, _FIRST_ROWS = 256, 128
"""Every fit pays for the first look, so it reads only the largest columns, and two rows for each
beyond the first rows."""
_SECOND_CELLS = 2**19
"""The second look, which is rare, reads enough to show a correlation with `y` of a few percent."""
_MOST_CLASSES = 32
"""The labels of more classes are pooled into this many."""
_FALSE_ALARMS = 1e-4
"""About this share of the tables whose lost differences are all noise are refused."""
_BLURRED = 0.03
"""From this ratio of rounding error to spread, an exact difference is refused whatever `y` is."""
ASSUMED_L2 = 1e-6
"""The ridge assumed for a traced strength, a grid or a `Penalty`: weaker than most in use."""


class _Rows(NamedTuple):
    """Some rows of the suspect columns, each column divided by its size."""

    centred: np.ndarray
    errors: np.ndarray
    """What rounding to float32 adds."""
    floor: np.ndarray
    """For each column, the variation that the penalties hide."""
    unit: np.ndarray
    """For each column, the size of a 1 if its numbers are written down to the ones, or else NaN."""


class LostDifference(ValueError):
    """Float64 can fit these columns, and float32 cannot."""


def check_differences(
    given: "AnyArray | csr_array | None", model: Model, inputs: Inputs, standardize: bool,
    names: list[str] | None, divisor: float = 1.0,
) -> None:  # fmt: skip
    """Raise if rounding the `given` X loses a combination of its columns that may matter.

    The penalties of `inputs` are divided by `divisor`, to put them on the scale of the mean loss.
    """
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
        hidden = _hidden_by_penalties(inputs, X.shape[1], divisor)
        # The sizes of a sparse X's columns are slow to find, and most penalties hide them all.
        if is_csr and not standardize and EPSILON * abs(X.data).max() < REFUSED * hidden.min():
            return
        rows = some_rows(_FIRST_ROWS + 2 * min(X.shape[1], _MOST_COLUMNS))
        if len(rows) < 4:  # two columns need four rows, or they could cancel by chance
            return
        sample = X[rows]
        sizes = _dense(abs(sample).max(axis=0)).ravel()
        if standardize:  # a range is about six standard deviations
            hidden = hidden * (_dense(sample.max(axis=0)) - _dense(sample.min(axis=0))).ravel() / 6
        suspects = np.flatnonzero(EPSILON * sizes > REFUSED * hidden)
        # With more columns than half the rows, some combination would cancel by chance.
        order = np.argsort(-sizes[suspects], kind="stable")
        columns = np.sort(suspects[order[: min(_MOST_COLUMNS, len(rows) // 2)]])
        strata = model._strata if isinstance(model, Conditional) else None
        if len(columns) < (2 if strata is None else 1):
            return
        origin = 0 if inputs.origin is None else inputs.origin[columns]

        def read(rows: np.ndarray) -> _Rows:
            exact = _dense(X[:, columns][rows] if is_csr else X[np.ix_(rows, columns)])
            exact = np.where(np.isfinite(exact), exact, 0)
            # A column counts in ones if most of its numbers have a last whole digit other than 0.
            has_ones = (np.floor(exact) % 10 != 0).mean(axis=0) > 0.5
            values = exact - origin
            sizes = np.abs(values).max(axis=0) + np.finfo(np.float32).tiny
            groups = np.zeros(len(rows), int) if strata is None else np.asarray(strata.of_row)[rows]
            centred, errors = (
                _centred(a / sizes, groups) for a in (values, rounding_error(values))
            )
            return _Rows(
                centred, errors, hidden[columns] / sizes, np.where(has_ones, 1 / sizes, np.nan)
            )

        # The first look is no use with strata: its few scattered rows seldom share a stratum.
        if strata is None and _is_clear(read(rows)):
            return
        rows = some_rows(_SECOND_CELLS // len(columns))
        targets = _targets(model, inputs, rows) if is_readable(inputs.y, inputs.offset) else None
        lost = columns[_lost_columns(read(rows), targets, alone=strata is not None)]
    if lost.size:
        listed = " and ".join(describe_column(int(index), names) for index in lost[:5])
        if len(lost) == 1:
            raise LostDifference(
                f"Float32 cannot hold how {listed} of `X` varies within a stratum. Subtract each "
                f"stratum's mean from it, or {ENABLE_X64}."
            )
        raise LostDifference(
            f"In `X`, {listed} nearly cancel, and float32 cannot hold what they leave, on which "
            f"`y` may depend. Put that difference in place of one of them, or {ENABLE_X64}. If it "
            "is only rounding, drop one of them."
        )


def _hidden_by_penalties(inputs: Inputs, width: int, divisor: float) -> np.ndarray:
    """For each column, roughly the least variation that the penalties let a fit use."""
    given = [a for a in (inputs.l2, inputs.l1) if a is not None]
    if not is_readable(given):
        return np.full(width, ASSUMED_L2**0.5)
    l2, l1 = (
        0 if a is None else np.asarray(a, float).T.reshape(-1, *np.shape(a)[:1]).min(axis=0)
        for a in (inputs.l2, inputs.l1)
    )
    further = 0 if inputs.penalty is None else ASSUMED_L2
    hidden = np.sqrt(l2 / divisor + (l1 / divisor) ** 2 + further)
    return np.broadcast_to(hidden, inputs.X.shape[1:])[:width]


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    if not groups.any():
        return values - values.mean(axis=0)
    totals = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(totals, groups, values)
    return values - totals[groups] / np.bincount(groups)[groups, None]


def _targets(model: Model, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    """A column for each class, or else `y` on the scale of the logits."""
    y = np.asarray(inputs.y, float)[rows]
    if y.ndim == 1 and model._has_classes and model.logit_shape:
        y = y[:, None] % _MOST_CLASSES == np.arange(min(*model.logit_shape, _MOST_CLASSES))
    elif isinstance(model, Linear | Poisson):
        # Adding a half gives a count of 0 a logarithm.
        y = np.log(y + 0.5) if isinstance(model, Poisson) else y
        y = y if inputs.offset is None else y - np.asarray(inputs.offset)[rows]
    return np.nan_to_num(y.astype(float)).reshape(len(y), -1)


def _is_clear(rows: _Rows) -> bool:
    """Whether every combination varies by far more than its rounding."""
    margin = rows.floor**2 + FINEST_RESOLUTION - np.mean(rows.errors**2, axis=0) / REFUSED**2
    try:
        np.linalg.cholesky(rows.centred.T @ rows.centred / len(rows.centred) + np.diag(margin))
    except np.linalg.LinAlgError:
        return False
    return True


def _lost_columns(rows: _Rows, targets: np.ndarray | None, alone: bool) -> np.ndarray:
    """The main columns of the combination that rounding harms most, if any matters.

    A column on its own counts only if `alone`. Without `targets`, any pair of columns matters.
    """
    (centred, errors, floor, unit), n = rows, len(rows.centred)
    _, spreads, vectors = np.linalg.svd(np.linalg.qr(np.r_[centred / n**0.5, np.diag(floor)], "r"))
    # Where float64 has nothing left either, the columns are exactly collinear.
    vectors = (vectors.T / spreads)[:, spreads > FINEST_RESOLUTION]
    parts = np.abs(vectors) * centred.std(axis=0)[:, None]
    # A combination's main columns are those with at least a tenth of its largest part.
    main, basis = parts > parts.max(axis=0) / 10, centred @ vectors
    blur = np.minimum((errors @ vectors).std(axis=0), 1)
    harmed = (blur > REFUSED) & (alone | (main.sum(axis=0) > 1)) & (basis.std(axis=0) > REFUSED)
    # Rounding each column to a whole number leaves under a third of this.
    units = np.linalg.norm(np.where(main, unit[:, None] * vectors, 0), axis=0)
    matters = (basis.std(axis=0) > units) & (blur > _BLURRED)
    if targets is None:
        matters |= main.sum(axis=0) <= 2
    elif harmed.any():
        targets = targets - targets.mean(axis=0)
        effects = basis.T @ targets / n
        unexplained = (targets - basis @ effects).var(axis=0)
        tests = harmed.sum() * targets.shape[1]
        # A Bonferroni bound on the squared z-scores of all the effects.
        is_real = n * effects**2 > 2 * np.log(tests / _FALSE_ALARMS) * unexplained
        is_blurred = (blur[:, None] * effects) ** 2 > REFUSED**2 * unexplained
        matters |= (is_real & is_blurred).any(axis=1)
    return np.flatnonzero(main[:, harmed & matters][:, -1:])


def _dense(a: "np.ndarray | csr_array") -> np.ndarray:
    return dense(a).astype(float)
