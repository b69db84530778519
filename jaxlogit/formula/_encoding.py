"""The right side of a formula, with the levels, knots and scales of its training rows."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor, Term

from jaxlogit._src.api.categorical import CategoricalMatrix
from jaxlogit._src.host import frames as host_frames
from jaxlogit.formula import _frames
from jaxlogit.formula._across_rows import reads_other_rows, with_fixed_statistics

MANY_LEVELS = 50
"""From here a factor's 0/1 columns cost more than holding one index a row."""


@dataclass(frozen=True)
class Encoding:
    spec: Any
    for_new_rows: Any
    """The same columns, with constants for statistics such as `x.mean()`."""
    tied_to_rows: list[str]
    """The terms whose value in a row still depends on the other rows."""
    dtypes: dict[str, Any]
    """Of each variable."""
    levels: dict[str, list[Any]]
    """Of each variable that is a factor. The first is the reference."""
    indexed: dict[str, str]
    """The terms that are held as one index a row, each with its variable."""
    context: Mapping[str, Any] = field(repr=False)

    @classmethod
    def of(
        cls, formula: Any, variables: list[str], frame: pd.DataFrame, context: dict[str, Any],
        may_index: bool,
    ) -> tuple["Encoding", Any]:  # fmt: skip
        """Also returns the matrix of these rows. `context` gains their statistics."""
        _refuse_times(formula, frame)
        levels = {v: _frames.levels_of(frame[v]) for v in variables if _frames.is_factor(frame[v])}
        indexed = _indexed_terms(formula, frame) if may_index else {}
        levels |= {variable: _frames.levels_of(frame[variable]) for variable in indexed.values()}
        dense = SimpleFormula([term for term in formula if str(term) not in indexed])
        matrix = _materialize(ModelSpec(formula=dense, na_action="ignore"), frame, context)
        spec = matrix.model_spec
        for factor, state in spec.factor_contrasts.items():
            for variable in set(variables) & spec.factor_variables[factor]:
                if set(frame[variable].unique()) <= set(state.levels):
                    base = getattr(state.contrasts, "base", None)
                    levels[variable] = sorted(state.levels, key=lambda level: level != base)
        portable, tied = _for_new_rows(matrix, frame, context)
        dtypes = {variable: frame[variable].dtype for variable in variables}
        encoding = cls(spec, portable, tied, dtypes, levels, indexed, context)
        return encoding, encoding._joined(matrix, frame)

    @property
    def variables(self) -> list[str]:
        return list(self.dtypes)

    @property
    def has_intercept(self) -> bool:
        return "1" in self.spec.terms

    @property
    def terms(self) -> dict[str, list[str]]:
        """Each but the intercept, with its columns."""
        names = self.spec.column_names
        dense = {
            str(t): [names[i] for i in at] for t, at in self.spec.term_indices.items() if t != "1"
        }
        return dense | {
            term: [f"{term}[T.{level}]" for level in self.levels[variable][1:]]
            for term, variable in self.indexed.items()
        }

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.terms.values() for column in columns]

    def matrix(self, frame: pd.DataFrame) -> Any:
        """Of new rows, with no missing values. It has no column for the intercept."""
        for term in self.tied_to_rows:
            raise ValueError(
                f"The value of {term!r} in one row depends on the other rows, so it cannot be "
                "applied to new or changed ones. Make it a column of `data`, or use `center`, "
                "`scale`, `bs` or fixed cut points."
            )
        frame = pd.DataFrame(
            {name: self._as_in_fit(frame[name]).array for name in self.dtypes}, frame.index
        )
        frame = _frames.without_overflow(frame, self.spec.formula, self.dtypes.keys() - self.levels)
        return self._joined(_materialize(self.for_new_rows, frame, self.context), frame)

    def _as_in_fit(self, column: pd.Series) -> pd.Series:
        """The dtype decides what a term means: whether 3 is a level, or what `~` does to 1."""
        dtype = self.dtypes[column.name]
        levels = self.levels.get(str(column.name), [False, True] if dtype.kind == "b" else None)
        if levels is None:
            if _frames.is_factor(column) or _frames.is_time(column) != _frames.is_time(dtype):
                raise TypeError(
                    f"Column {column.name!r} held {dtype if _frames.is_time(dtype) else 'numbers'} "
                    f"in the fit, but here it is {column.dtype}. Convert it."
                )
            return column.astype(dtype) if column.dtype == bool or dtype.kind == "f" else column
        # To a dictionary, True and 1 and 1.0 are one level.
        places, (rows, seen) = {level: i for i, level in enumerate(levels)}, column.factorize()
        codes = np.array([places.get(level, -1) for level in seen])[rows]
        if (new := codes < 0).any():
            raise ValueError(
                f"Column {column.name!r} has the level {column[new].tolist()[0]!r}, which the fit "
                f"did not see; {new.sum()} rows have such a level. Drop them, or use one of "
                f"{levels[:10]}{' and so on' * (len(levels) > 10)}."
            )
        if isinstance(dtype, pd.CategoricalDtype):  # `C(levels=...)` may have added some
            categories = list(dict.fromkeys([*dtype.categories, *levels]))
            dtype = pd.CategoricalDtype(categories, dtype.ordered)
        return pd.Series(levels, dtype=dtype).iloc[codes]

    def _joined(self, matrix: Any, frame: pd.DataFrame) -> Any:
        own = [i for term, at in self.spec.term_indices.items() if term != "1" for i in at]
        dense = pd.DataFrame(matrix).iloc[:, own]
        values = np.asarray(host_frames.unwrap(dense, "X", may_miss=True), float)
        if not self.indexed:
            return host_frames.labelled(values, self.columns)
        levels = [self.levels[variable] for variable in self.indexed.values()]
        codes = [
            pd.Index(known).get_indexer(frame[variable]) - 1
            for variable, known in zip(self.indexed.values(), levels, strict=True)
        ]
        made = CategoricalMatrix(values, np.stack(codes, 1), [len(known) - 1 for known in levels])
        return CategoricalMatrix._of(made.dense, made.codes, made.levels, tuple(self.columns))


def _materialize(spec: Any, frame: pd.DataFrame, context: Mapping[str, Any]) -> Any:
    try:
        # What is not finite is reported later, by its column.
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            return spec.get_model_matrix(frame.reset_index(drop=True), context=context)
    except (FormulaicError, DataMismatchWarning) as error:
        raise ValueError(f"The formula cannot be applied to `data`. {error}") from error


def _refuse_times(formula: Any, frame: pd.DataFrame) -> None:
    for name in (factor.expr for term in formula for factor in term.factors):
        if name in frame and _frames.is_time(frame[name]):
            raise TypeError(f"Column {name!r} is {frame[name].dtype}. {_frames.TIME_REMEDY}")


def _for_new_rows(
    matrix: Any, frame: pd.DataFrame, context: dict[str, Any]
) -> tuple[Any, list[str]]:
    """A spec that gives the `matrix` of `frame` row by row, and the terms for which it fails."""
    spec = portable = matrix.model_spec
    fixed = {
        factor: Factor(with_fixed_statistics(factor.expr, frame, context), eval_method="python")
        for term in spec.terms
        for factor in term.factors
        if factor.eval_method is Factor.EvalMethod.PYTHON
    }
    terms = [Term([fixed.get(factor, factor) for factor in term.factors]) for term in spec.terms]
    if terms != spec.terms:
        blank = ModelSpec(formula=SimpleFormula(terms), na_action="ignore")
        portable = _materialize(blank, frame, context).model_spec
    tied = [
        str(term)
        for term, own in zip(spec.terms, terms, strict=True)
        if fixed.keys() & term.factors
        and reads_other_rows(
            partial(_materialize, portable.subset([own]), context=context),
            frame,
            _frames.variables([term], frame.columns, context),
            pd.DataFrame(matrix).iloc[:, spec.term_indices[term]],
        )
    ]
    return portable, tied


def _indexed_terms(formula: Any, frame: pd.DataFrame) -> dict[str, str]:
    """Main effects in no interaction, whose coding then changes no other term's."""
    if "1" not in list(formula):
        return {}
    factors, found = [factor for term in formula for factor in term.factors], {}
    for term in formula:
        name = str(term.factors[0].expr)
        wrapped = re.fullmatch(r"C\(`?(.+?)`?\)", name)
        variable = wrapped[1] if wrapped else name
        alone = len(term.factors) == 1 and factors.count(term.factors[0]) == 1
        is_factor = variable in frame and (wrapped or _frames.is_factor(frame[variable]))
        if alone and is_factor and frame[variable].nunique() >= MANY_LEVELS:
            found[str(term)] = variable
    return found
