"""Expressions that read more than their own row, as `x.rank()` does, are found by trial.

On new rows they would mean something else.
"""

import warnings

import numpy as np
import pandas as pd

from jaxlogit._src.matrices.staging import pilot_rows
from jaxlogit.formula import _frames, _syntax
from jaxlogit.formula._evaluation import Evaluated, Evaluator, Scope

_TRIAL_ROWS = 16
"""Under 1% of the pilot's, so that even clipping at a percentile shows."""
_AGREEMENT = 1e-6
"""Of a column's spread: room for a term that is worked out in float32."""


def reads_other_rows(
    expression: str, columns: _frames.Columns, scope: Scope, trained: Evaluated
) -> bool:
    """Whether it misses its `trained` values on the rows at either end of some variable."""
    if expression.isidentifier() and _syntax.unaliased(expression) in columns:
        return False
    values = trained.values.iloc[pilot_rows(len(trained.values))]
    count = min(_TRIAL_ROWS, len(values) // 2)
    read = {n: columns[n] for n in _syntax.variables([expression], columns, scope.context)}
    orders = [values.index]
    for column in (_frames.padded(column, values.index) for column in read.values()):
        orders += [
            (column.astype(str) if _frames.is_factor(column) else column).sort_values().index
        ]
    for rows in (end for order in orders for end in (order[:count], order[-count:]) if count):
        trial = {name: _frames.series(_frames.padded(c, rows)) for name, c in read.items()}
        trial = {name: column.astype(read[name].dtype) for name, column in trial.items()}
        try:
            with warnings.catch_warnings(action="ignore"):  # these rows are not the user's
                found = Evaluator(trial, pd.RangeIndex(count), scope)(expression).values
        except ValueError:
            return True
        wanted = values.loc[rows]
        if found.shape != wanted.shape:
            return True
        if trained.is_factor:
            if found.tolist() != wanted.tolist():
                return True
        else:
            allowed = _AGREEMENT * np.ptp(np.nan_to_num(values.to_numpy(float)), axis=0)
            if not np.isclose(found.to_numpy(float), wanted.to_numpy(float), 1e-12, allowed).all():
                return True
    return False
