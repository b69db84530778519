"""Finding why a fit stalled: an outlier, a large mean, collinear columns or a user's kink."""

import numpy as np

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs.frames import describe_column
from jaxlogit._src.host.inputs.sparse_input import dense
from jaxlogit._src.host.inputs.warn import offered
from jaxlogit._src.host.reports.diagnosis import counted_rows, on_host
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.penalties.base import Penalty

_SUSPECTS = 8
"""How many columns are examined for large terms in the logits, and how many for large values."""
_HARMFUL = 100
"""A cause is reported from this multiple of a column's spread. Less leaves float32 five digits."""


def explain(
    model: Model,
    inputs: Inputs,
    coef: AnyArray,
    names: list[str] | None,
    sample: Inputs | None = None,
) -> str:
    """Describe the likeliest cause of a stall and its remedy, or return "" if none is found.

    A streamed fit has no X in memory. It passes a `sample` of its rows, and the ranges of its
    columns as `inputs.X`.
    """
    rows, ranges = (inputs, None) if sample is None else (sample, inputs.X)
    in_data = _cause_in_data(rows, coef, names, ranges)
    return in_data or _possible_kinks(model, inputs.penalty)


def _cause_in_data(
    sample: Inputs, coef: AnyArray, names: list[str] | None, ranges: np.ndarray | None
) -> str:
    """Look for the cause in X. If the columns' `ranges` are given, X is a sample of the rows."""
    X, weights = sample.X, sample.weights
    if isinstance(X, FactorTable):
        coef, X = coef[: X.dense.shape[1]], X.dense
    if not is_readable(X, weights, coef) or 0 in X.shape:
        return ""
    X, rows = on_host(X), counted_rows(sample)
    coef = np.asarray(coef, float).reshape(X.shape[1], -1)
    sizes = np.abs(coef).max(axis=1)
    ends = [dense(a).ravel() for a in (X.min(axis=0), X.max(axis=0))] if ranges is None else ranges
    reach = np.abs(np.asarray(ends, float)).max(axis=0)
    suspects = np.union1d(*(np.argsort(-a)[:_SUSPECTS] for a in (reach * sizes, reach)))
    columns = dense(X[:, suspects])[rows].astype(float)
    described = [describe_column(int(index), names) for index in suspects]

    terms = columns @ coef[suspects]
    causes, typical = [], np.ones(len(columns), bool)
    for index, values, name in zip(suspects, columns.T, described, strict=True):
        centre, spread = _centre_and_spread(values)
        typical &= np.abs(values - centre) <= _HARMFUL * spread
        if not spread:
            continue
        extremes = values if ranges is None else ranges[:, index]
        farthest = np.abs(extremes - centre).argmax()
        where = f"row {rows[farthest]}, {name}" if ranges is None else name
        outlying = (
            f"`X` is {extremes[farthest]:.9g} at {where}, whose other values are near "
            f"{centre:.3g} +- {spread:.2g}. If that stands for a missing value, fill it in or drop "
            "such rows; otherwise clip the column or take its logarithm."
        )
        far = f"In `X`, {name} lies at {centre:.6g} +- {spread:.2g}. Subtract its mean."
        # Float32 copes with an outlier far better than with a large mean, hence the square root.
        causes += [((abs(extremes[farthest] - centre) / spread) ** 0.5, outlying)]
        causes += [(abs(centre) / spread, far)]
    if typical.any():
        # Rows with outliers are left out: a shared missing-value code makes columns look collinear.
        causes += [_cancelling(columns[typical], sizes[suspects], terms[typical], described)]
    harm, cause = max(causes, default=(0, ""))
    return cause if harm >= _HARMFUL else ""


def _possible_kinks(model: Model, penalty: Penalty | None) -> str:
    """Suggest a kink in a user's loss or penalty, since a fit cannot tell one from rounding."""
    causes = []
    if not model._is_built_in:
        name = type(model._reported).__name__
        causes += [f"If `{name}.loss` has a kink, as a hinge does, round it off."]
    if penalty is not None and penalty.smooth and not penalty._is_built_in:
        causes += [f"If `{type(penalty).__name__}.value` has a kink, give the penalty a `prox`."]
    return " ".join(causes)


def _centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The median, and the median of the nonzero absolute deviations from it.

    These describe the typical values even if many are 0 or a code for a missing value.
    """
    centre = np.median(values)
    apart = np.abs(values[values != centre] - centre)
    return centre, np.quantile(apart, 0.5, method="lower") if len(apart) else 0.0


def _cancelling(
    columns: np.ndarray, sizes: np.ndarray, terms: np.ndarray, described: list[str]
) -> tuple[float, str]:
    """Measure cancellation in the logits, and name the nearly collinear columns behind it.

    The measure is the spread of the largest column's term over the spread of the terms' sum.
    """
    parts = columns.std(axis=0) * sizes
    large = np.flatnonzero(parts > parts.max() / 10)  # only terms of like size can cancel
    if len(large) < 2:
        return 0.0, ""
    listed = " and ".join(described[index] for index in large)
    ridge = "".join(offered(l2=" Or raise `l2`.", C=" Or lower `C`."))
    return parts.max() / max(terms.std(axis=0).max(), np.finfo(np.float32).tiny), (
        f"In `X`, {listed} are nearly collinear. Drop one, or replace it by what the others "
        f"leave of it.{ridge}"
    )
