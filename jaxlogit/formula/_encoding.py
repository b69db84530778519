"""The right side of a formula, with the levels, knots and scales of its training rows."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor, Term

from jaxlogit._src.host.inputs import frames as host_frames
from jaxlogit._src.host.inputs.categorical import CategoricalMatrix
from jaxlogit.formula import _frames, _precision, _sizes, _syntax
from jaxlogit.formula._evaluation import Evaluated, Scope, reads_other_rows

DesignMatrix: TypeAlias = np.ndarray | CategoricalMatrix

MANY_LEVELS = 50
"""With this many levels, a factor's 0/1 columns cost more than holding one index a row."""


@dataclass(frozen=True)
class Encoding:
    factors: dict[str, tuple[str, ...]]
    expressions: dict[str, str]
    """`factors` and `expressions` are as in `_syntax.Terms`."""
    terms: dict[str, list[str]]
    """The names of each term's columns. The intercept is left out."""
    indexed: list[str]
    """The terms that are held as one index a row."""
    factor_levels: dict[str, list[Any]]
    """The levels of each categorical factor."""
    tied_to_rows: list[str]
    """The factors whose value in a row depends on the other rows."""
    dtypes: dict[str, Any]
    """Each variable's dtype in the training rows."""
    levels: dict[str, list[Any]]
    """The levels of each categorical variable, with the reference level first."""
    scope: Scope

    @classmethod
    def of(
        cls, terms: _syntax.Terms, values: dict[str, Evaluated], rows: pd.Index,
        columns: _frames.Columns, scope: Scope, may_index: bool, max_columns: float,
    ) -> tuple["Encoding", DesignMatrix]:  # fmt: skip
        """Learn an encoding from the factors' `values` in `rows`, and build their design matrix."""
        factors, expressions = terms
        known = {f: _frames.levels_of(v.values) for f, v in values.items() if v.is_factor}
        for factor, value in values.items():
            if not value.is_factor and value.values.ndim == 1:
                _check_numbers(factor, value.values)
        tied = [f for f, v in values.items() if reads_other_rows(expressions[f], columns, scope, v)]
        values = _with_levels(values, known, expressions)
        indexed = _indexed_terms(terms, values, known) if may_index else []
        dense = {term: own for term, own in factors.items() if term not in indexed}
        matrix, names, contrasts = _written_out(dense, values, len(rows), max_columns)
        names |= {t: [f"{t}[T.{level}]" for level in known[factors[t][0]][1:]] for t in indexed}
        # `C(levels=...)` may have added levels, and `hashed` takes any.
        known = {f: known[f] for term in indexed for f in factors[term]}
        known |= {factor: list(state.levels) for factor, state in contrasts.items()}

        variables = _syntax.variables(expressions.values(), columns, scope.context)
        levels = {
            name: _frames.levels_of(columns[name].reindex(rows))
            for name in variables
            if Evaluated(columns[name]).is_factor
        }
        for factor, own in known.items():
            if (name := _syntax.bare_variable(expressions[factor])) in variables:
                base = getattr(getattr(contrasts.get(factor), "contrasts", None), "base", None)
                levels[name] = sorted(own, key=lambda level: level != base)
        dtypes = {name: columns[name].dtype for name in variables}
        encoding = cls(factors, expressions, names, indexed, known, tied, dtypes, levels, scope)
        return encoding, encoding._joined(matrix, values)

    @property
    def variables(self) -> list[str]:
        return list(self.dtypes)

    @property
    def has_intercept(self) -> bool:
        return "1" in self.factors

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.terms.values() for column in columns]

    @property
    def references(self) -> dict[str, str]:
        """The level that each factor's columns leave out, by the name of the first of them."""
        found = {}
        for term in self.terms.keys() & self.factor_levels.keys():
            columns = set(self.terms[term])
            left = [a for a in self.factor_levels[term] if f"{term}[T.{a}]" not in columns]
            if columns and len(left) == 1:
                found[self.terms[term][0]] = repr(f"{term}[{left[0]}]")
        return found

    def as_in_fit(self, name: str, column: pd.Series) -> pd.Series:
        """Convert a column of new rows to its dtype in the fit.

        The dtype decides what a term means: whether 3 is a level, or which time zone an hour is in.
        """
        dtype = self.dtypes[name]
        if not len(column):
            return column.astype(object).astype(dtype)
        if isinstance(dtype, pd.CategoricalDtype):
            # A new category has no place in the order, and no code.
            is_fixed = dtype.ordered or any(".codes" in e for e in self.expressions.values())
            levels = [*dtype.categories, *self.levels[name]]
            if not is_fixed:
                levels.extend(column.unique())
            return _frames.coded(name, column, list(dict.fromkeys(levels)), dtype.ordered)
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = _frames.canonical(column.astype(object))
        if dtype.kind == "b":
            return _frames.coded(name, column, [False, True]).astype(bool)
        if dtype == np.dtype(object):
            if column.dtype != object:
                column = _frames.coded(name, column, self.levels.get(name, []))
            return column.astype(object)
        if dtype.kind in "iuf" and column.dtype.kind in "biuf":
            # One missing value is enough to make floats of a column of integers.
            is_whole = ((column % 1 == 0) & (column.abs() <= _frames.EXACT_IN_FLOAT64)).all()
            return column.astype(float if dtype.kind == "f" else int if is_whole else column.dtype)
        if _frames.is_time(column) and dtype.kind not in "iuf":
            has_zone = [isinstance(d, pd.DatetimeTZDtype) for d in (dtype, column.dtype)]
            if has_zone[0] == has_zone[1]:
                return column.astype(dtype)
        raise TypeError(
            f"Column {name!r} held {'numbers' if dtype.kind in 'iuf' else dtype} in the fit, but "
            f"here it is {column.dtype}. Convert it."
        )

    def matrix(self, values: dict[str, Evaluated], n_rows: int) -> DesignMatrix:
        """The design matrix of new rows, without the intercept, from each factor's `values`."""
        values = _with_levels(values, self.factor_levels, self.expressions)
        dense = {term: own for term, own in self.factors.items() if term not in self.indexed}
        matrix, names, _ = _written_out(dense, values, n_rows)
        for term in (term for term in names if names[term] != self.terms[term]):
            raise ValueError(
                f"In these rows {term!r} has the columns {names[term][:5]}, but in the fit it had "
                f"{self.terms[term][:5]}. Make it give the same kind of values for any rows."
            )
        return self._joined(matrix, values)

    def _joined(self, matrix: np.ndarray, values: dict[str, Evaluated]) -> DesignMatrix:
        if not self.indexed:
            return host_frames.labelled(matrix, self.columns)
        codes = [values[self.factors[term][0]].values.cat.codes - 1 for term in self.indexed]
        counts = [len(self.terms[term]) for term in self.indexed]
        made = CategoricalMatrix(matrix, np.stack(codes, 1), counts)
        return CategoricalMatrix._of(made.dense, made.codes, made.levels, tuple(self.columns))


def _check_numbers(factor: str, values: pd.Series) -> None:
    if _frames.is_time(values):
        kind = "dates or times" if values.dtype == object else values.dtype
        raise TypeError(f"{factor!r} is {kind}. {_frames.TIME_REMEDY}")
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{factor!r} is {values.dtype}. Make it real numbers, or use `C`.")
    _precision.refuse_if_rounded(values.rename(factor))


def _with_levels(
    values: dict[str, Evaluated], levels: dict[str, list[Any]], expressions: dict[str, str]
) -> dict[str, Evaluated]:
    def coded(factor: str) -> pd.Series:
        name = _syntax.bare_variable(expressions[factor]) or factor
        return _frames.coded(name, values[factor].values, levels[factor])

    return values | {factor: values[factor]._replace(values=coded(factor)) for factor in levels}


def _written_out(
    terms: dict[str, tuple[str, ...]], values: dict[str, Evaluated], n_rows: int,
    max_columns: float = np.inf,
) -> tuple[np.ndarray, dict[str, list[str]], dict[str, Any]]:  # fmt: skip
    """The matrix without the intercept, its columns by term, and formulaic's contrasts."""
    levels, widths, context = {}, {}, {}
    for factor, value in values.items():
        own = value.values.reset_index(drop=True)
        if value.is_factor:
            levels[factor] = len(own.astype("category").cat.categories)
        else:
            widths[factor], own = own.size // n_rows, own.astype(float)
        context[factor] = FactorValues(own, value.metadata) if value.metadata else own
    _sizes.check(terms, levels, widths, n_rows, max_columns)
    formula = SimpleFormula([
        Term([Factor(f, eval_method="lookup" if f in values else "literal") for f in factors])
        for factors in terms.values()
    ])  # fmt: skip
    try:
        # What is not finite is reported later, by its column.
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            spec = ModelSpec(formula=formula, na_action="ignore", output="numpy")
            matrix = spec.get_model_matrix(pd.DataFrame(index=range(n_rows)), context=context)
    except (FormulaicError, DataMismatchWarning) as error:
        raise ValueError(f"The formula cannot be applied to `data`. {error}") from error
    spec = matrix.model_spec
    at = dict(zip(terms, spec.term_indices.values(), strict=True))
    at.pop("1", None)
    return (
        np.asarray(matrix, float)[:, [i for own in at.values() for i in own]],
        {term: [spec.column_names[i] for i in own] for term, own in at.items()},
        {factor.expr: state for factor, state in spec.factor_contrasts.items()},
    )


def _indexed_terms(
    terms: _syntax.Terms, values: dict[str, Evaluated], levels: dict[str, list[Any]]
) -> list[str]:
    """The terms to hold as one index a row.

    Only main effects that are in no interaction qualify, since their coding affects no other term.
    """
    uses = Counter(factor for factors in terms.factors.values() for factor in factors)
    return [
        term
        for term, (factor, *others) in terms.factors.items()
        if "1" in terms.factors
        and (not others and uses[factor] == 1 and len(levels.get(factor, ())) >= MANY_LEVELS)
        and (
            not values[factor].metadata or _syntax.has_default_contrasts(terms.expressions[factor])
        )
    ]
