"""Finding the few columns that cause a separation.

Where columns are collinear, many directions move the logits alike, and the one that a fit takes may
use every column. The one reported has the least cancellation in the rows whose logits it leaves
unchanged. A level that was left out as the reference counts as a column too.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs.conversion import stored_cells
from jaxlogit._src.host.inputs.frames import describe_column
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.sparse_input import dense, is_sparse
from jaxlogit._src.host.inputs.warn import reference_level
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.numerics.arrays import TRUE, arbitrary, by_row
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.results import Params
from jaxlogit._src.solving.stages.solving import Controls
from jaxlogit._src.solving.stopping.separation import separating_direction

_MOST_COLUMNS, _MOST_STORED, _MOST_CELLS = 2048, 2**23, 2**28
"""Within these sizes of X, the search for collinear columns takes a second or two."""
_FLAT = 1e-11
"""A correlation matrix's eigenvalue below this is what float32 leaves of an exact dependence."""
_UNUSED = 1e-3
"""A part of a direction below this share of the largest counts as zero. It is ten times the
direction's error."""


def describe(
    settings: Settings, inputs: Inputs, params: Params, names: list[str] | None,
    marked: AnyArray | None = None,
) -> str:  # fmt: skip
    """List the columns along which the data separates. `marked` has any that a fit has found."""
    if marked is None:
        marked = _direction(settings, inputs, params)[0] != 0
    found, (n, d) = np.flatnonzero(marked), inputs.X.shape
    if len(found) > 1 and is_readable(inputs, params):
        size = stored_cells(inputs.X).size
        if d <= min(n, _MOST_COLUMNS) and size <= _MOST_STORED and n * d <= _MOST_CELLS:
            if fewest := _fewest(settings, inputs, params, names, np.asarray(marked)):
                return _listed(fewest)
        elif (pure := diagnosis.levels_of_one_class(settings.model, inputs)).size:
            found = pure
    return _listed([describe_column(int(index), names) for index in found])


def _listed(columns: list[str]) -> str:
    shown = ", ".join(columns[:10])
    return f"{shown} and {len(columns) - 10} more" if len(columns) > 10 else shown


def _fewest(
    settings: Settings, inputs: Inputs, params: Params, names: list[str] | None, marked: np.ndarray
) -> list[str]:
    """The fewest columns that separate as the `marked` ones do; empty if those are not aliased."""
    free = np.flatnonzero(marked | _unpenalized(inputs))
    X = diagnosis.on_host(inputs.X)[diagnosis.counted_rows(inputs)][:, free].astype(float)
    described = [describe_column(int(index), names) for index in free]
    references = _references(X)
    for first, last in references:
        level = reference_level(names[free[first]]) if names else None
        level = level or f"of {described[first]} to {described[last]}"
        described += [f"the reference level {level}"]
    X = _with_columns(X, [*references.values()])
    null = _null_space(X, settings.intercept or isinstance(settings.model, Conditional))
    if not null[: len(free)][marked[free]].any():
        return []
    coef, intercept = _direction(settings, inputs, params)
    if not coef[free].any():
        return []
    if inputs.origin is not None:
        intercept += coef @ np.asarray(inputs.origin)
    coef = np.pad(coef[free], (0, len(references)))
    moves = np.abs(X @ coef + intercept)
    # The rows that move still count for a little, to choose among columns that have no others.
    costs = abs(X).T @ np.where(moves > _UNUSED * moves.max(), _UNUSED, 1)
    parts = np.abs(_cheapest(coef, null, costs)) * dense(abs(X).max(axis=0)).ravel()
    return [described[index] for index in np.flatnonzero(parts > _UNUSED * parts.max())]


def _unpenalized(inputs: Inputs) -> np.ndarray:
    free = np.full(inputs.X.shape[1], inputs.penalty is None)
    for strength in (a for a in (inputs.l2, inputs.l1) if a is not None):
        free &= by_row(np.atleast_1d(strength)) == 0
    return free


def _direction(settings: Settings, inputs: Inputs, params: Params) -> tuple[np.ndarray, float]:
    """The `coef` and `intercept` of a separating direction, which are zero if none is found."""
    single = replace(settings, history=False, length=0, mesh=None, own_units=False)
    start = Params(params.coef, params.intercept, settings.model._reported)
    found = Job.of(single, inputs, Controls(init=start)).run(_traced_direction)
    coef, intercept = (np.asarray(a, float) for a in (found.coef, found.intercept))
    if coef.ndim == 1:  # ordered cuts enter the logits with the other sign
        return coef, -np.median(intercept) if intercept.ndim else float(intercept)
    # One mixture of the classes uses the columns that any of them does.
    mixture = arbitrary(intercept.shape)
    return coef @ mixture, intercept @ mixture


def _traced_direction(settings: Settings, inputs: Inputs, controls: Controls) -> Params:
    objective = inputs.staged(settings).objective(settings)
    theta = objective.from_tree(floats(controls.init))
    direction = separating_direction(objective, theta, 0 * theta, TRUE)
    return objective.params(direction)


def _references(X: Any) -> dict[tuple[int, int], np.ndarray]:
    """The column that each run of indicators lacks, by the run's first and last column.

    A row of a factor has at most one 1. One of paired comparisons has a 1 and a -1.
    """
    runs: list[tuple[int, int, np.ndarray]] = []
    in_a_run = False
    for index in range(X.shape[1]):
        column = dense(X[:, [index]]).ravel()
        if not column.any():  # a level without rows neither ends a run nor lengthens it
            continue
        goes_on, in_a_run = in_a_run, bool((np.abs(column) == (column != 0)).all())
        if not in_a_run:
            continue
        if goes_on and np.abs(runs[-1][2] + column).max() <= 1:
            first, _, total = runs.pop()
            runs.append((first, index, total + column))
        else:
            runs.append((index, index, column))
    return {
        (first, last): -total if total.min() < 0 else 1 - total
        for first, last, total in runs
        if last > first and np.ptp(total)
    }


def _with_columns(X: Any, columns: list[np.ndarray]) -> Any:
    if not is_sparse(X):
        return np.column_stack([X, *columns])
    import scipy.sparse

    return scipy.sparse.hstack([X, *(scipy.sparse.csc_array(a[:, None]) for a in columns)], "csc")


def _null_space(X: Any, ignores_constants: bool) -> np.ndarray:
    """A basis of the directions that change no logit; or if it `ignores_constants`, all alike."""
    if ignores_constants and not is_sparse(X):
        X = X - X[0]  # or a large mean would cancel the Gram matrix's digits
    total = X.sum(axis=0) if ignores_constants else np.zeros(X.shape[1])
    gram = dense(X.T @ X) - np.outer(total, total) / X.shape[0]
    spread = np.sqrt(np.where(np.diagonal(gram) > 0, np.diagonal(gram), 1))
    values, vectors = np.linalg.eigh(gram / np.outer(spread, spread))
    null = vectors[:, values < _FLAT]
    return np.where(null**2 > _FLAT, null, 0) / spread[:, None]


def _cheapest(coef: np.ndarray, null: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Minimize `costs @ abs(coef + null @ t)`, by the dual linear program, which is smaller."""
    from scipy.optimize import linprog

    own, moves = costs * coef, costs[:, None] * null
    scales = np.where(costs @ np.abs(null) == 0, 1, np.abs(moves).max(axis=0))
    dual = linprog(
        own / np.abs(own).max(), A_eq=(moves / scales).T, b_eq=0 * scales, bounds=(-1, 1)
    )
    if not dual.success:
        return coef
    return coef - null @ (dual.eqlin.marginals / scales) * np.abs(own).max()
