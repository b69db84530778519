"""Expressions in a frame's columns, evaluated one operation at a time.

To pandas, `NaN > 0` is False. Here an operation sees only the rows that its operands have, and is
missing in the others, as in R.
"""

import ast
import builtins
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.materializers.types.factor_values import FactorValuesMetadata
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.cast import as_columns

from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit.formula import _frames, _precision, _sizes, _syntax

_SEE_EVERY_ROW = {
    *("isna", "isnull", "notna", "notnull", "isnan", "isnat", "isfinite"),
    *("fillna", "nan_to_num", "combine_first", "fmax", "fmin"),
    *("ffill", "bfill", "interpolate", "lag", "shift", "diff", "pct_change", "rolling"),
}
"""These functions need the incomplete rows: they test or fill them, or read neighbouring rows."""
_OPERATIONS = ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute
_SEQUENCES = np.ndarray, pd.Series, pd.Index, pd.api.extensions.ExtensionArray, list
_TRIAL_ROWS = 16
"""This is under 1% of the pilot sample, so that even clipping at a percentile is detected."""
_AGREEMENT = 1e-6
"""The tolerance, relative to a column's range. It allows for a term computed in float32."""


@dataclass(frozen=True)
class Scope:
    """What expressions read besides columns. Training fills in `statistics` and `states`."""

    context: dict[str, object] = field(repr=False)
    """The caller's constants and functions."""
    statistics: dict[str, object] = field(default_factory=dict)
    """The value of each call that summarizes columns, such as `x.mean()`."""
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The state of each call of a stateful transform, such as `scale` or `bs`."""

    def copy(self) -> "Scope":
        return Scope(self.context, dict(self.statistics), dict(self.states))


class Evaluated(NamedTuple):
    values: pd.Series | pd.DataFrame
    """The values in the rows where none is missing, indexed by row position."""
    metadata: FactorValuesMetadata | None = None
    """How formulaic is to encode them, if one of its transforms has said."""

    @property
    def is_factor(self) -> bool:
        if self.metadata and self.metadata.kind is not Factor.Kind.UNKNOWN:
            return self.metadata.kind is Factor.Kind.CATEGORICAL
        values = self.values
        return values.ndim == 1 and _frames.is_factor(values) and not _frames.is_time(values)


class Evaluator(ast.NodeTransformer):
    """Evaluates from the inside out, replacing each operation that gives a column by a name."""

    def __init__(
        self, columns: _frames.Columns, rows: pd.Index, scope: Scope, is_training: bool = False
    ) -> None:
        """Only `rows` have values. Any other row up to the last of them counts as missing."""
        self.rows, self.is_training = rows, is_training
        self._scope = scope if is_training else scope.copy()
        self._given = {_syntax.alias(name): column for name, column in columns.items()}

    def __call__(self, expression: str) -> Evaluated:
        node = _syntax.tree(expression)
        self._columns = {n: self._given[n] for n in _syntax.names_in(node) if n in self._given}
        self._arrays: set[str] = set()
        self._names = vars(builtins) | TRANSFORMS | _sizes.LIMITED_TRANSFORMS | self._scope.context
        try:
            # What is infinite is reported later, by its column.
            with np.errstate(divide="ignore", over="ignore"):
                return self._evaluated(*self._run(self._simplified(node)))
        except Exception as error:  # the expression is the user's code
            raise ValueError(
                f"{_syntax.unaliased(expression, '`')!r} cannot be applied to `data`. "
                f"{type(error).__name__}: {error}"
            ) from error

    def visit(self, node: ast.AST) -> ast.AST:
        source = ast.unparse(node)
        if source in self._scope.statistics:
            return self._named(self._scope.statistics[source])
        node = self._simplified(node)
        if not isinstance(node, _OPERATIONS) or not self._operands(node):
            return node
        rows, value = self._run(node)
        if isinstance(value, FactorValues):  # it says how it is to be encoded, so it stays whole
            return node
        if _is_column(value, rows):
            name = self._named(None)
            self._columns[name.id] = self._evaluated(rows, value).values
            if isinstance(value, np.ndarray):
                self._arrays.add(name.id)
            return name
        is_summary = isinstance(value, _SEQUENCES) and np.shape(value)[:1] != (len(rows),)
        if isinstance(node, ast.Call) and (is_summary or pd.api.types.is_scalar(value)):
            self._scope.statistics[source] = value
            return self._named(value)
        return node

    def _simplified(self, node: ast.AST) -> ast.AST:
        """Replace the node's operands, in place, by names for their values."""
        # Lambdas and comprehensions bind their own names, and a conditional may skip a branch.
        if isinstance(node, ast.Lambda | ast.IfExp) or "generators" in node._fields:
            return node
        if not isinstance(node, ast.Call):
            return self.generic_visit(node)
        source, function = ast.unparse(node), node.func
        node.func = ast.Constant(None)  # hidden, so that a method is not evaluated as an operand
        self.generic_visit(node)
        self._simplified(function)  # in place
        node.func = function
        if isinstance(function, ast.Name) or not self._operands(function):
            called = eval(ast.unparse(function), self._names)
            if getattr(called, "__is_stateful_transform__", False):
                state = self._scope.states.setdefault(source, {})
                node.func = self._named(partial(called, _state=state))
            elif isinstance(function, ast.Name) and function.id in self._columns:
                node.func = self._named(called)
        return node

    def _named(self, value: object) -> ast.Name:
        name = f"_value_{len(self._names)}"
        self._names[name] = value
        return ast.Name(name, ast.Load())

    def _operands(self, node: ast.AST) -> _frames.Columns:
        return {n: self._columns[n] for n in _syntax.names_in(node) if n in self._columns}

    def _run(self, node: ast.AST) -> tuple[pd.Index, Any]:
        """The rows that the operation sees, and its value."""
        operands = self._operands(node)
        rows = _frames.shared_rows(self.rows, operands.values())
        match node:
            case ast.Call(func=ast.Attribute(attr="where" | "mask"), args=[condition, *_]):
                rows = _frames.shared_rows(self.rows, self._operands(condition).values())
            case ast.BinOp(ast.Name(a), ast.BitAnd() | ast.BitOr(), ast.Name(b)) if all(
                name in operands and operands[name].dtype == bool for name in (a, b)
            ):
                # One operand may decide the result although the other is missing. pandas' nullable
                # booleans have that three-valued logic.
                operands, rows = {n: c.astype("boolean") for n, c in operands.items()}, self.rows
            case ast.Call() if operands and _sees_every_row(node):
                operands = {n: c[c.index.isin(self.rows)] for n, c in operands.items()}
                rows = pd.RangeIndex(self.rows[-1] + 1 if len(self.rows) else 0)
        operands = {n: _frames.padded(c, rows).reset_index(drop=True) for n, c in operands.items()}
        try:
            return rows, _precision.computed(partial(self._apply, node), operands, self.is_training)
        except Exception:
            if len(rows):
                raise
            return rows, pd.Series([], dtype=float)  # many functions refuse to work on no rows

    def _apply(self, node: ast.AST, operands: _frames.Columns) -> Any:
        arrays = {
            name: np.array(operands[name])
            for name in self._arrays & operands.keys()
            if operands[name].dtype != "boolean"
        }
        return eval(ast.unparse(node), self._names | operands | arrays)

    def _evaluated(self, rows: pd.Index, value: object) -> Evaluated:
        metadata = getattr(value, "__formulaic_metadata__", None)
        value = as_columns(value)
        value = value.__wrapped__ if isinstance(value, FactorValues) else value
        if isinstance(value, dict):
            values = pd.DataFrame({key: np.asarray(v, float) for key, v in value.items()}, rows)
            values = values.dropna()
        elif pd.api.types.is_scalar(value) or _is_column(value, rows):
            value = value.sort_index() if isinstance(value, pd.Series) else value
            values = _frames.canonical(pd.Series(value, pd.RangeIndex(len(rows))).set_axis(rows))
        else:
            raise ValueError("It does not give one value for each row.")
        return Evaluated(values.reindex(_frames.shared_rows(self.rows, [values])), metadata)


def _sees_every_row(call: ast.Call) -> bool:
    match call.func, call.args:
        case ast.Attribute(attr="replace"), _:
            return True
        # With a function of the user's inside, `transform` could hide a missing value.
        case ast.Attribute(attr="transform"), [ast.Constant()]:
            return True
    return not _SEE_EVERY_ROW.isdisjoint(_syntax.functions_in(call))


def _is_column(value: object, rows: pd.Index) -> bool:
    if not isinstance(value, _SEQUENCES):
        return False
    if isinstance(value, pd.Series):  # a table of counts, say, has labels of its own
        return len(value) == len(rows) and pd.RangeIndex(len(rows)).isin(value.index).all()
    return np.shape(value) == (len(rows),)


def reads_other_rows(
    expression: str, columns: _frames.Columns, scope: Scope, trained: Evaluated
) -> bool:
    """Whether the expression departs from its `trained` values when given only a few rows.

    One that does, as `x.rank()`, would mean something else on new rows, so predictions refuse it.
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
            # The relative 1e-12 allows for float64's rounding in a column with a large mean.
            if not np.isclose(found.to_numpy(float), wanted.to_numpy(float), 1e-12, allowed).all():
                return True
    return False
