"""A formula and a frame, as the arrays of a fit: the complete rows of every input."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS

from jaxlogit._src.host import frames as host_frames
from jaxlogit.formula import _frames, _outcome
from jaxlogit.formula._across_rows import reads_other_rows, with_fixed_statistics
from jaxlogit.formula._encoding import Encoding

_BY_ROW = ("weights", "offset", "clusters", "strata", "groups", "folds")
_DOT = re.compile(r"(?:^|[\s+(:*])\.(?:$|[\s+\-):*])")


@dataclass(frozen=True)
class Recipe:
    """What is needed of a study to predict new rows."""

    formula: str
    encoding: Encoding
    outcome: _outcome.Outcome
    sources: dict[str, str | None]
    """Of the offset and the strata, if any: the expression, or None if new rows need their own."""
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
        self, data: Any, offset: Any, strata: Any
    ) -> tuple[np.ndarray, Any, dict[str, Any]]:
        """Which are complete, their matrix, and their offset and strata."""
        given = {"offset": offset, "strata": strata}
        given = {**self.sources, **{name: a for name, a in given.items() if a is not None}}
        for name in (name for name, source in given.items() if source is None):
            raise ValueError(
                f"The fit had an array as `{name}`, or an expression that reads other rows. Pass "
                f"the new rows' as `{name}=`."
            )
        encoding = self.encoding
        complete, frame, by_row = complete_rows(data, encoding.variables, given, encoding.context)
        return complete, checked(encoding.matrix(frame), frame) if len(frame) else None, by_row


@dataclass(frozen=True)
class Study:
    recipe: Recipe
    frame: pd.DataFrame
    X: Any
    y: np.ndarray
    options: dict[str, Any]
    """For the function that fits arrays."""

    @classmethod
    def of(
        cls, formula: str, data: Any, event: Any, options: dict[str, Any],
        context: Mapping[str, Any], may_index: bool,
    ) -> "Study":  # fmt: skip
        if "fit_intercept" in options or "names" in options:
            raise TypeError("The formula names the columns, and drops the intercept by `- 1`.")
        columns, (left, right) = _frames.column_names(data), _sides(formula)
        given: dict[str, Any] = {
            name: a
            for name, a in options.items()
            if name in _BY_ROW and (isinstance(a, str) or np.ndim(a))
        }
        ways: Any = given.get("clusters")
        if isinstance(ways, list | tuple) and len(ways) == 2:
            given |= {"clusters": ways[0], "second way": ways[1]}
        elif np.ndim(ways) == 2:
            ways = np.asarray(ways, object)
            given |= dict(zip(["clusters", "second way"], ways.T, strict=False))
        given["outcome"] = left
        terms, read = _parsed(right, columns, given, context)
        variables = _frames.variables(terms, columns, context)
        context = _needed(context, read, columns, len(data))
        complete, frame, by_row = complete_rows(data, variables, given, context)
        if not len(frame):
            empty = _frames.select(data, variables).isna().sum()
            worst = f" Column {empty.idxmax()!r} lacks {empty.max()}." if empty.any() else ""
            raise ValueError(f"None of the {len(data)} rows of `data` has every value.{worst}")
        outcome, y = _outcome.encode(left, by_row.pop("outcome"), options.get("model"), event)
        frame = _frames.without_overflow(frame, terms, variables)
        encoding, X = Encoding.of(terms, variables, frame, context, may_index)
        by_row = {name: column.to_numpy() for name, column in by_row.items()}
        if "second way" in by_row:
            by_row["clusters"] = by_row["clusters"], by_row.pop("second way")
        sources: dict[str, Any] = {
            name: given[name] if isinstance(given[name], str) else None
            for name in ("offset", "strata")
            if name in given
        }
        if sources.get("offset"):
            sources["offset"] = _for_new_rows(sources["offset"], by_row["offset"], frame, context)
        dropped = int((~complete).sum()), int(complete.sum()) - len(frame)
        recipe = Recipe(formula, encoding, outcome, sources, len(data), *dropped)
        fixed = {"model": outcome.model, "fit_intercept": encoding.has_intercept}
        if isinstance(options.get("class_weight"), Mapping):
            fixed["class_weight"] = outcome.class_factors(options["class_weight"])
        return cls(recipe, frame, checked(X, frame), y, options | by_row | fixed)


def _for_new_rows(
    text: str, values: np.ndarray, frame: pd.DataFrame, context: dict[str, Any]
) -> str | None:
    """An expression that gives these `values` row by row, if there is one."""
    text = with_fixed_statistics(text, frame, context)
    read = _frames.expression_variables(text, frame.columns, context)
    apply = partial(_frames.quantity, text, context=context)
    return None if text not in frame and reads_other_rows(apply, frame, read, values) else text


def _sides(formula: Any) -> tuple[str, str]:
    """Unlike formulaic's own left side, the outcome is any expression, such as `visits > 0`."""
    found = (
        re.fullmatch(r"\s*((?:`[^`]*`|[^`~])+?)\s*~(.*)", formula, re.S)
        if isinstance(formula, str)
        else None
    )
    if not found or not found[1].strip():
        raise ValueError(f"`formula` must be text such as 'outcome ~ a + b', not {formula!r:.80}.")
    plain = re.fullmatch(r"`([^`]*)`|C\((\w+)\)|\{(.*)\}", found[1])
    return found[1] if not plain else next(filter(None, plain.groups())), found[2]


def _parsed(
    right: str, columns: list[Any], given: dict[str, Any], context: Mapping[str, Any]
) -> tuple[Any, str]:
    """The terms, and all the text that may name something outside the frame."""
    texts = [text for text in given.values() if isinstance(text, str)]
    if _DOT.search(right) and (numbered := [c for c in columns if not isinstance(c, str)]):
        raise ValueError(
            f"`.` cannot stand for the column {numbered[0]!r}, whose name is no text. Use "
            "`data.rename(columns=str)`."
        )
    if re.search(r"(?<![\w.`])offset\(", right) and "offset" not in context:
        raise ValueError("An offset is no term here. Pass its expression as `offset='...'`.")
    try:
        taken = {v for text in texts for v in _frames.expression_variables(text, columns, context)}
        # What `.` stands for.
        rest = [name for name in columns if name not in taken and isinstance(name, str)]
        terms = Formula.from_spec(f"{right} ", context={
            "__formulaic_variables_available__": rest, "__formulaic_variables_used_lhs__": [],
        })  # fmt: skip
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula cannot be read. {error}") from error
    if not isinstance(terms, SimpleFormula):
        raise ValueError(
            "The formula must have one `~` and no `|`. For fixed effects, pass `strata=`."
        )
    return terms, " ".join([right, *texts])


def _needed(context: Mapping[str, Any], text: str, columns: list[Any], n: int) -> dict[str, Any]:
    """Only what the formula may name, so that a model does not keep its caller's data alive."""
    words = set(re.findall(r"(?<![\w.'\"])\w+(?!\w|\s*=[^=])", re.sub(r"`[^`]*`", "", text)))
    needed = {word: context[word] for word in words - set(columns) if word in context}
    needed = {word: value for word, value in needed.items() if value is not TRANSFORMS.get(word)}
    for name, value in needed.items():
        if isinstance(value, np.ndarray | pd.Series | pd.DataFrame) and value.shape[:1] == (n,):
            raise ValueError(
                f"The formula reads {name!r}, which has a value for each row but is no column of "
                "`data`. Make it one, so that new rows can have their own."
            )
    return needed


def complete_rows(
    data: Any, variables: list[str], given: dict[str, Any], context: Mapping[str, Any]
) -> tuple[np.ndarray, pd.DataFrame, dict[str, Any]]:
    """Which rows lack nothing; and those rows of `variables`, and of each array or expression.

    The last two leave out rows of weight 0, which may hold anything and set no level or scale.
    """
    columns = _frames.column_names(data)
    texts = {name: text for name, text in given.items() if isinstance(text, str)}
    read = [
        v for text in texts.values() for v in _frames.expression_variables(text, columns, context)
    ]
    frame = _frames.select(data, list(dict.fromkeys([*variables, *read])))
    host_frames.check_rows_aligned(data=data, **given)
    arrays = {name: _frames.series(a) for name, a in given.items() if name not in texts}
    complete = frame.notna().to_numpy().all(axis=1)
    for name, values in arrays.items():
        if len(values) != len(frame):
            raise ValueError(
                f"`{name}` has {len(values)} values, but `data` has {len(frame)} rows."
            )
        complete = complete & values.notna().to_numpy()
    frame, by_row = _only(complete, frame, arrays)
    if "weights" in texts:
        by_row["weights"] = _frames.quantity(texts.pop("weights"), frame, context)
    # If all are 0, the fit says so.
    if "weights" in by_row and 0 < (counts := by_row["weights"].to_numpy() != 0).sum() < len(frame):
        frame, by_row = _only(counts, frame, by_row)
    for name, text in texts.items():
        evaluate = _frames.quantity if name in ("outcome", "offset") else _frames.evaluate
        by_row[name] = evaluate(text, frame, context)
    return complete, frame, by_row


def _only(
    rows: np.ndarray, frame: pd.DataFrame, by_row: dict[str, Any]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    frame = frame[rows]
    frame = pd.DataFrame({name: _frames.plain(frame[name]).array for name in frame}, frame.index)
    frame = frame.astype(
        {name: object for name in frame if pd.api.types.is_string_dtype(frame[name].dtype)}
    )
    return frame, {name: _frames.plain(values[rows]) for name, values in by_row.items()}


def checked(X: Any, frame: pd.DataFrame) -> Any:
    """A missing value has been dropped, so any NaN is the formula's own doing."""
    bad = ~np.isfinite(np.asarray(getattr(X, "dense", X)))
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"Column {X.columns[column]!r} is not finite in {bad[:, column].sum()} rows, the first "
            f"at index {frame.index[row]}. Change the transformation, or drop those rows."
        )
    return X
