"""A formula and a frame, as the arrays of a fit.

As in R's `model.frame`, every term is evaluated first. Then the rows with a missing term are
dropped, and then the levels that no remaining row has.
"""

import re
from collections.abc import Hashable, Mapping, Sized
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxlogit._src.aliases import Labels, Numbers
from jaxlogit._src.host.inputs import frames as host_frames
from jaxlogit._src.host.inputs.options import MAX_DENSE_PARAMETERS, refuse_per_example
from jaxlogit._src.host.inputs.warn import users_frame
from jaxlogit.formula import _frames, _outcome, _precision, _syntax
from jaxlogit.formula._encoding import DesignMatrix, Encoding
from jaxlogit.formula._evaluation import Evaluated, Evaluator, Scope, reads_other_rows
from jaxlogit.formula._frames import DataFrame

_BY_ROW = ("weights", "offset", "clusters", "strata", "groups", "folds")
_ARRAYS = np.ndarray, pd.Series, pd.DataFrame


@dataclass(frozen=True)
class Recipe:
    """The part of a `Study` that is needed to predict new rows."""

    formula: str
    encoding: Encoding
    outcome: _outcome.Outcome
    sources: dict[str, str | None]
    """The expressions for the fit's offset and strata. None means that new rows must pass one."""
    n_rows: int
    n_dropped: int
    n_weightless: int

    def notes(self) -> tuple[str, ...]:
        counts = {"a missing value": self.n_dropped, "a weight of 0": self.n_weightless}
        dropped = [
            f"{n:,} of {self.n_rows:,} rows dropped for {why}" for why, n in counts.items() if n
        ]
        return self.formula, self.outcome.describe(), *dropped

    def new_rows(
        self, data: DataFrame, offset: Numbers | None, strata: Labels | None
    ) -> tuple[np.ndarray, DesignMatrix | None, dict[str, np.ndarray]]:
        """A mask of the complete rows, their design matrix if any, and their offset and strata."""
        offset = np.full(len(data), offset) if isinstance(offset, Real) else offset
        encoding, given = self.encoding, {"offset": offset, "strata": strata}
        given = {**self.sources, **{name: a for name, a in given.items() if a is not None}}
        for name in (name for name, source in given.items() if source is None):
            raise ValueError(
                f"The fit had an array as `{name}`, or an expression that reads other rows. Pass "
                f"the new rows' as `{name}=`."
            )
        for factor in encoding.tied_to_rows:
            raise ValueError(
                f"The value of {factor!r} in one row depends on the other rows, so it cannot be "
                "applied to new or changed ones. Make it a column of `data`, or use `center`, "
                "`scale`, `bs` or fixed cut points."
            )
        names = _frames.column_names(data)
        read = _syntax.variables(_expressions(given, names).values(), names, encoding.scope.context)
        columns = _frames.select(data, [*encoding.variables, *read])
        columns |= {name: encoding.as_in_fit(name, columns[name]) for name in encoding.variables}
        every_row = pd.RangeIndex(len(data))
        evaluate = Evaluator(columns, every_row, encoding.scope)
        rows, values, by_row = _model_frame(data, encoding.expressions, given, evaluate)
        X = None
        if len(rows):
            X = _checked(encoding.matrix(values, len(rows)), encoding.columns, data, rows)
        return every_row.isin(rows), X, {name: a.to_numpy() for name, a in by_row.items()}


@dataclass(frozen=True)
class Study:
    """The arrays and options of a fit, with the recipe that made them."""

    recipe: Recipe
    frame: pd.DataFrame
    """The variables of the terms and the offset, in the rows fitted."""
    X: DesignMatrix
    y: np.ndarray
    options: dict[str, Any]
    """The keywords for `jaxlogit.fit`, `infer` or `cross_validate`."""
    needs_float64: bool = False

    @classmethod
    def of(
        cls, formula: str, data: DataFrame, event: Hashable, options: dict[str, Any],
        for_inference: bool = False,
    ) -> "Study":  # fmt: skip
        context = _callers_variables()
        refuse_per_example(options.get("solver"))
        if "fit_intercept" in options or "names" in options:
            raise TypeError("The formula names the columns, and drops the intercept by `- 1`.")
        names, (left, right) = _frames.column_names(data), _syntax.sides(formula)
        if re.search(r"(?<![\w.`])offset\(", right) and "offset" not in context:
            raise ValueError("An offset is no term here. Pass its expression as `offset='...'`.")
        if isinstance(options.get("offset"), Real):  # as an expression, new rows get it too
            options = options | {"offset": repr(float(options["offset"]))}
        given = _by_row(options) | {"outcome": left}
        texts = _expressions(given, names)
        taken = _syntax.variables(texts.values(), names, context)
        terms = _syntax.terms(right, [name for name in names if name not in taken])
        variables = _syntax.variables(terms.expressions.values(), names, context)
        scope = Scope(_needed(context, [*terms.expressions.values(), *texts.values()], data))
        columns = _frames.select(data, [*variables, *taken])

        weighed = _rows_with_weight(data, given, columns, scope)
        evaluate = Evaluator(columns, weighed, scope, is_training=True)
        rows, values, by_row = _model_frame(data, terms.expressions, given, evaluate)
        outcome, y = _outcome.encode(left, by_row.pop("outcome"), options.get("model"), event)
        needs_dense = "dense X" in getattr(options.get("solver"), "needs", ())
        may_index = not (for_inference or needs_dense or options.get("firth"))
        max_columns = MAX_DENSE_PARAMETERS if for_inference else np.inf
        encoding, X = Encoding.of(terms, values, rows, columns, scope, may_index, max_columns)

        sources: dict[str, str | None] = {
            name: texts.get(name) for name in ("offset", "strata") if name in given
        }
        if offset := sources.get("offset"):
            variables += _syntax.variables([offset], names, scope.context)
            if reads_other_rows(offset, columns, scope, Evaluated(by_row["offset"])):
                sources["offset"] = None
        dropped = len(weighed) - len(rows), len(data) - len(weighed)
        recipe = Recipe(formula, encoding, outcome, sources, len(data), *dropped)
        frame = pd.DataFrame(
            {name: _frames.padded(columns[name], rows) for name in variables}, rows
        )

        options = options | {name: column.to_numpy() for name, column in by_row.items()}
        options |= {"model": outcome.model, "fit_intercept": encoding.has_intercept}
        if "second way" in options:
            options["clusters"] = options["clusters"], options.pop("second way")
        if isinstance(options.get("class_weight"), Mapping | pd.Series):
            options["class_weight"] = outcome.class_factors(dict(options["class_weight"].items()))
        numbers = (value.values for value in values.values() if not value.is_factor)
        needs_float64 = any(map(_precision.is_lost_in_float32, numbers))
        X = _checked(X, encoding.columns, data, rows)
        return cls(recipe, frame, X, y, options, needs_float64)


def _callers_variables() -> Mapping[str, object]:
    frame = users_frame()[0]
    return {} if frame is None else {**frame.f_globals, **frame.f_locals}


def _model_frame(
    data: DataFrame, expressions: dict[str, str], given: dict[str, Any], evaluate: Evaluator
) -> tuple[pd.Index, dict[str, Evaluated], _frames.Columns]:
    """The complete rows; and in them the factors, and the outcome, the weights and the like."""
    host_frames.check_rows_aligned(data=data, **given)
    by_row = {name: _column(name, source, data, evaluate) for name, source in given.items()}
    factors = {factor: evaluate(text) for factor, text in expressions.items()}
    named = [*by_row.items(), *((name, factor.values) for name, factor in factors.items())]
    rows = _frames.shared_rows(evaluate.rows, (column for _, column in named))
    if evaluate.is_training and rows.empty:
        name, emptiest = min(named, key=lambda pair: len(pair[1]))
        raise ValueError(
            f"None of the {len(data)} rows of `data` has every value. {name!r} has {len(emptiest)}."
        )
    factors = {name: f._replace(values=f.values.reindex(rows)) for name, f in factors.items()}
    return rows, factors, {name: column.reindex(rows) for name, column in by_row.items()}


def _by_row(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are an expression, or have a value for each row."""
    given = {
        name: a
        for name, a in options.items()
        if name in _BY_ROW and (isinstance(a, str | list | tuple) or np.ndim(a))
    }
    ways: Any = given.get("clusters")
    if not (isinstance(ways, list | tuple) and len(ways) == 2):
        if np.ndim(ways) != 2:
            return given
        is_frame = hasattr(ways, "columns")
        ways = [ways[name] for name in ways.columns] if is_frame else np.asarray(ways, object).T
    if len(ways) > 2:
        raise ValueError(f"`clusters` has {len(ways)} columns. Pass one or two.")
    return given | dict(zip(["clusters", "second way"], ways, strict=False))


def _expressions(given: Mapping[str, object], names: list[Hashable]) -> dict[str, str]:
    return {n: _syntax.as_python(text, names) for n, text in given.items() if isinstance(text, str)}


def _column(name: str, source: str | Sized, data: DataFrame, evaluate: Evaluator) -> pd.Series:
    """Evaluate `source`, which is a column's name, an expression or an array."""
    if isinstance(source, str):
        values = evaluate(_syntax.as_python(source, list(data.columns))).values
        if values.ndim > 1:
            raise ValueError(f"The {name}, {source!r}, has several columns. It must be one.")
        return values
    if len(source) != len(data):
        raise ValueError(f"`{name}` has {len(source)} values, but `data` has {len(data)} rows.")
    return _frames.series(source)


def _rows_with_weight(
    data: DataFrame, given: dict[str, Any], columns: _frames.Columns, scope: Scope
) -> pd.Index:
    """The rows whose weight is not 0. The others may hold anything, and set no level or scale.

    If the weights in `given` are an expression, it is replaced in place by its values.
    """
    rows = pd.RangeIndex(len(data))
    if "weights" not in given:
        return rows
    weights = _column("weights", given["weights"], data, Evaluator(columns, rows, scope))
    if isinstance(given["weights"], str):
        given["weights"] = weights.reindex(rows).to_numpy()
    is_zero = weights == 0
    # If every weight is 0, the rows are kept, so that the fit raises its own error.
    return rows if is_zero.all() else rows.difference(weights.index[is_zero])


def _needed(
    context: Mapping[str, object], expressions: list[str], data: DataFrame
) -> dict[str, object]:
    """The part of `context` that the formula names. The rest would keep the caller's data alive."""
    trees = [_syntax.tree(text) for text in expressions]
    values = {name for tree in trees for name in _syntax.names_in(tree)}
    values = {_syntax.unaliased(name).partition(".")[0] for name in values} - set(data.columns)
    called = {name for tree in trees for name in _syntax.functions_in(tree, methods=False)}
    needed = {name: context[name] for name in values | called if name in context}
    needed = {name: value for name, value in needed.items() if value is not TRANSFORMS.get(name)}
    for name, value in needed.items():
        if isinstance(value, _ARRAYS) and value.shape[:1] == (len(data),):
            raise ValueError(
                f"The formula reads {name!r}, which has a value for each row but is no column of "
                "`data`. Make it one, so that new rows can have their own."
            )
    return needed


def _checked(X: DesignMatrix, names: list[str], data: DataFrame, rows: pd.Index) -> DesignMatrix:
    bad = ~np.isfinite(np.asarray(getattr(X, "dense", X)))
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"Column {names[column]!r} is not finite in {bad[:, column].sum()} rows, the first "
            f"at index {getattr(data, 'index', range(len(data)))[rows[row]]}. Change the "
            "transformation, or drop those rows."
        )
    return X
