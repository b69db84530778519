"""Expressions that read more than their own row, as `x - x.mean()` does.

On new rows they would mean something else. So a statistic keeps its training value, and whatever
still depends on other rows is found by trial.
"""

import ast
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit._src.design.staging import pilot_rows
from jaxlogit.formula import _frames

_TRIAL_ROWS = 16
"""Under 1% of the pilot's, so that even clipping at a percentile shows."""
_AGREEMENT = 1e-6
"""Of a column's size: room for a term that is worked out in float32."""


def with_fixed_statistics(text: str, frame: pd.DataFrame, context: dict[str, Any]) -> str:
    """`text`, with a new constant of `context` for each call that sums up columns of `frame`."""
    if text in frame.columns:
        return text
    known, tree = len(context), _frames.syntax_tree(text)
    fixed = _Statistics(frame, context).generic_visit(tree)
    return text if len(context) == known else ast.unparse(fixed)


class _Statistics(ast.NodeTransformer):
    def __init__(self, frame: pd.DataFrame, context: dict[str, Any]) -> None:
        self._frame, self._context = frame, context

    def generic_visit(self, node: ast.AST) -> ast.AST:
        # In these a name may be a variable of their own, and not the column.
        has_scope = isinstance(node, ast.Lambda) or "generators" in node._fields
        return node if has_scope else super().generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        text = ast.unparse(self.generic_visit(node))
        if _frames.names_in(text).isdisjoint(self._frame.columns):
            return node
        value = _frames.value_of(text, self._frame.reset_index(drop=True), self._context)
        is_data = isinstance(value, np.ndarray | pd.Series) or pd.api.types.is_scalar(value)
        if not is_data or np.shape(value)[:1] == (len(self._frame),):
            return node
        name = f"_statistic_{len(self._context)}"
        self._context[name] = value
        return ast.Name(name)


def reads_other_rows(
    apply: Callable[[pd.DataFrame], Any], frame: pd.DataFrame, variables: Iterable[str], values: Any
) -> bool:
    """Whether `apply` misses its training `values` on the rows at either end of some variable."""
    pilot = pilot_rows(len(frame))
    values, count = np.asarray(values)[pilot].astype(float), min(_TRIAL_ROWS, len(pilot) // 2)
    if not np.isfinite(values).all():
        return False  # the fit will refuse them
    allowed = _AGREEMENT * np.abs(values).max(axis=0)
    for variable in variables:
        column = frame[variable].iloc[pilot]
        order = np.argsort(column.astype(str) if _frames.is_factor(column) else column)
        for rows in np.asarray(order)[[range(count), range(-count, 0)]] if count else []:
            try:
                with warnings.catch_warnings(action="ignore"):  # these rows are not the user's
                    trial = frame.iloc[pilot[rows]].reset_index(drop=True)
                    found = np.asarray(apply(trial), float)
            except ValueError:  # as when bands have moved, and so are unknown levels
                return True
            if not (np.abs(found - values[rows]) <= allowed).all():
                return True
    return False
