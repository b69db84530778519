"""Expressions that read more than their own row, as `x.rank()` does, are found by trial.

Such an expression would mean something else on new rows, so predictions must refuse it.
"""

import warnings

import numpy as np
import pandas as pd

from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit.formula import _frames, _syntax
from jaxlogit.formula._evaluation import Evaluated, Evaluator, Scope

_TRIAL_ROWS = 16
"""This is under 1% of the pilot sample, so that even clipping at a percentile is detected."""
_AGREEMENT = 1e-6
"""The tolerance, relative to a column's range. It allows for a term computed in float32."""


def reads_other_rows(
    expression: str, columns: _frames.Columns, scope: Scope, trained: Evaluated
) -> bool:
    """Whether the expression departs from its `trained` values when given only a few rows.

    The trials use the first and last rows, and those at either extreme of each variable.
    """
    if expression.isidentifier() and _syntax.unaliased(expression) in columns:
        return False
    values = trained.values.iloc[pilot_rows(len(trained.values))]
    count = min(_TRIAL_ROWS, len(values) // 2)
    read = {n: columns[n] for n in _syntax.variables([expression], columns, scope.context)}
    orders = [values.index]
    for column in (_frames.padded(column, values.index) for column in read.values()):
        sortable = column.astype(str) if _frames.is_factor(column) else column
        orders.append(sortable.sort_values().index)
    for rows in (end for order in orders for end in (order[:count], order[-count:]) if count):
        trial = {name: _frames.series(_frames.padded(c, rows)) for name, c in read.items()}
        trial = {name: column.astype(read[name].dtype) for name, column in trial.items()}
        try:
            with warnings.catch_warnings(action="ignore"):  # the user did not ask for this trial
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
