"""Finding which value makes an input invalid. The status of a fit only says that one does."""

from typing import Any, cast

import numpy as np
from jax import Array

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.host.inputs.conversion import CheckedMatrix, stored_cells
from jaxlogit._src.host.inputs.frames import describe_column
from jaxlogit._src.host.inputs.warn import offered
from jaxlogit._src.numerics.arrays import along_rows, by_row
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model, n_cuts

_ENCODE = "`codes, classes = jaxlogit.encode_labels(y)`"


def _weights(inputs: Inputs) -> np.ndarray:
    return np.ones(len(inputs.y)) if inputs.weights is None else np.asarray(inputs.weights, float)


def counted_rows(inputs: Inputs) -> np.ndarray:
    """The indices of the rows that have a weight."""
    return np.flatnonzero(by_row(_weights(inputs)))


def on_host(X: Any) -> Any:
    """X as a NumPy array, or as a SciPy matrix if it is sparse or categorical."""
    if not isinstance(X, SparseMatrix | FactorTable):
        return np.asarray(X)
    from scipy.sparse import csc_array, hstack

    if isinstance(X, SparseMatrix):
        rows = np.broadcast_to(np.asarray(X.rows)[:, None], X.values.shape)
        return csc_array((np.ravel(X.values), (rows.ravel(), np.ravel(X.columns))), X.shape)
    codes, starts = np.asarray(X.codes), np.cumsum([0, *X.levels])
    rows, factors = np.nonzero((codes >= 0) & (codes < X.levels))
    places = rows, starts[factors] + codes[rows, factors]
    levels = csc_array((np.ones(len(rows)), places), (len(codes), starts[-1]))
    return hstack([csc_array(np.asarray(X.dense, float)), levels], "csc")


def _first(name: str, values: np.ndarray, bad: np.ndarray, unit: str) -> str:
    if values.ndim == 0:
        return f"`{name}` is {values:g}"
    place = tuple(np.argwhere(bad)[0])
    return f"`{name}` is {values[place]:g} at {unit} {place[0]}"


def check_finite_matrix(
    X: CheckedMatrix, names: list[str] | None, counts: AnyArray | None = None
) -> None:
    cells = np.atleast_2d(stored_cells(X))
    bad = ~np.isfinite(cells)
    if counts is not None:
        bad &= (counts[np.asarray(X.rows)] if isinstance(X, SparseMatrix) else counts)[:, None]
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        row, column = map(
            int, (X.rows[place[0]], X.columns[place]) if isinstance(X, SparseMatrix) else place
        )
        what = "NaN" if np.isnan(cells[place]) else f"infinite, or too large for {cells.dtype},"
        raise ValueError(
            f"`X` is {what} at row {row}, {describe_column(column, names)} "
            f"({bad.sum()} such cells in all). Drop those rows, or fill in the values."
        )


def _check_labels(model: Model, y: Any, counts: np.ndarray) -> None:
    if counts.ndim == y.ndim == 2:
        y = np.where(counts, y, 0)
    bad = ~np.asarray(model.valid_labels(model._exact_labels(y))) & by_row(counts)
    if not bad.any():
        return
    row = bad.argmax()
    found = f"`y` is {y[row]:g} at row {row}" if y.ndim == 1 else f"Row {row} of `y` is {y[row]}"
    if not np.isfinite(y[row]).all():
        raise ValueError(
            f"{found}. Drop the rows whose label is missing or infinite. If they are the padding "
            "of `shard_rows`, pass the `weights` that it returned."
        )
    if not model._has_classes or not model._is_built_in:
        raise ValueError(f"{found}, but {model} takes {model.describe_labels()}")
    if y.ndim == 2:
        raise ValueError(
            f"{found}, but {model} takes a matrix of numbers in [0, 1], whose rows sum to 1 under "
            "Softmax. Normalize the rows, or `fit` OneVsAll(k, multilabel=True)."
        )
    count = len(np.unique(y[by_row(counts)]))
    if model.intercept_shape:
        raise ValueError(
            f"{found}, but {model} takes the class numbers 0 to k - 1, and `y` has {count} "
            f"distinct values. Number them with {_ENCODE}, and set k to `len(classes)`."
        )
    remedy = f"Turn its two labels into 0 and 1 with {_ENCODE}."
    if count > 2:
        remedy = (
            f"For {count} classes, fit `model=Softmax({count})`, with labels from {_ENCODE}. "
            "For counts, fit `y / trials`, with the trials as weights."
        )
    raise ValueError(f"{found}, but {model} takes booleans or numbers in [0, 1]. {remedy}")


def _check_not_negative(given: AnyArray | None, name: str, unit: str) -> None:
    if given is None:
        return
    values = np.asarray(given, float)
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        found = _first(name, values, bad, unit)
        raise ValueError(f"{found}. Use finite values that are zero or more.")


def check_values(model: Model, inputs: Inputs, names: list[str] | None = None) -> None:
    """Raise for the first value that cannot be fitted or scored."""
    counts = _weights(inputs) != 0
    check_finite_matrix(inputs.X, names, by_row(counts))
    _check_labels(model, np.asarray(inputs.y, float), counts)
    _check_not_negative(inputs.weights, "weights", "row")
    _check_not_negative(inputs.l2, "l2", "index")
    _check_not_negative(inputs.l1, "l1", "index")
    if inputs.weights is not None and not np.any(inputs.weights):
        prior = offered(
            intercept_l2=" A fit gives the prior only under `reduction='sum'`, with a penalty on "
            "every parameter: `l2` and `intercept_l2`."
        )
        raise ValueError(
            f"`weights` are all zero. Give at least one row a positive weight.{''.join(prior)}"
        )
    if inputs.offset is not None:
        offset = np.asarray(inputs.offset, float)
        offset = np.where(along_rows(counts, offset), offset, 0)
        if not np.isfinite(offset).all():
            found = _first("offset", offset, ~np.isfinite(offset), "row")
            raise ValueError(f"{found}. Use finite offsets, or drop those rows.")
    if inputs.lower is not None and inputs.upper is not None:
        bounds = inputs.lower, inputs.upper
        lower, upper = np.broadcast_arrays(*(np.atleast_1d(a).T for a in bounds))
        bad = ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))
        if bad.any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            raise ValueError(
                f"`bounds` are ({lower[at]:g}, {upper[at]:g}) at feature {at[-1]}, which holds no "
                "finite value. Give `(lower, upper)` with lower <= upper."
            )


def class_shares(model: Model, inputs: Inputs) -> np.ndarray:
    """Numbers proportional to the total weight of each class. `Binary` has classes 0 and 1."""
    if not model._has_classes:
        return np.zeros(0)
    y, weights = np.asarray(inputs.y, float), _weights(inputs)
    y = np.where(along_rows(weights if y.ndim == 2 else by_row(weights), y) > 0, y, 0)
    return np.asarray(model._class_shares(model._summarize(cast(Array, y), cast(Array, weights))))


def check_two_classes(model: Model, inputs: Inputs) -> None:
    present = np.flatnonzero(class_shares(model, inputs))
    if len(present) == 1 and model._has_one_class_a_row:
        among = "" if inputs.weights is None else " among the rows of positive weight"
        raise ValueError(
            f"`y` has one class only ({present[0]}){among}, so there is nothing to tell apart. "
            "Include rows of at least two classes."
        )


def levels_of_one_class(model: Model, inputs: Inputs) -> np.ndarray:
    """The indices of those levels of a categorical X whose rows all have the same label."""
    X, y = inputs.X, np.asarray(inputs.y, float)
    if not (isinstance(X, FactorTable) and model._has_classes and y.ndim == 1):
        return np.zeros(0, int)
    rows, factors = np.nonzero((np.asarray(X.codes) >= 0) & (by_row(_weights(inputs))[:, None] > 0))
    starts = np.cumsum([X.dense.shape[1], *X.levels])
    columns = starts[factors] + np.asarray(X.codes)[rows, factors]
    low, high = np.full(X.shape[1], np.inf), np.full(X.shape[1], -np.inf)
    np.minimum.at(low, columns, np.floor(y[rows]))
    np.maximum.at(high, columns, np.ceil(y[rows]))
    return np.flatnonzero(low == high)


def empty_classes(model: Model, inputs: Inputs) -> str:
    """A sentence that names the classes without rows, or "" if every class has some."""
    empty = np.flatnonzero(class_shares(model, inputs) == 0)
    if not len(empty):
        return ""
    which = "Each of the classes" if len(empty) > 1 else "Class"
    prior = [] if n_cuts(model) else offered(intercept_l2=", or set `intercept_l2`")
    return (
        f"{which} {', '.join(map(str, empty))} has no rows, so its intercept has no finite "
        "optimum; it is given a probability near 0. Add rows of it, or number only the "
        f"other classes and lower k{''.join(prior)}."
    )
