"""Fitted models that remember their columns."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

import jaxlogit as jl
from jaxlogit._src.aliases import Labels, Numbers
from jaxlogit._src.api.inference import printing
from jaxlogit.formula import _pickles
from jaxlogit.formula._frames import DataFrame
from jaxlogit.formula._precision import float64
from jaxlogit.formula._study import Recipe

_PRINTED_ROWS = 40
_NO_EXPOSURE = -(2.0**100)
"""A finite offset that gives the same means as log(0)."""


class FormulaModel:
    _recipe: Recipe

    @property
    def formula(self) -> str:
        return self._recipe.formula

    @property
    def terms(self) -> dict[str, list[str]]:
        """Each term's columns, in the order of `params.coef`."""
        return self._recipe.encoding.terms

    @property
    def classes(self) -> list[Any] | None:
        """The outcome's levels. Of two, the second is the event."""
        return self._recipe.outcome.classes

    @property
    def n_dropped(self) -> int:
        """The number of rows that were dropped for a missing value."""
        return self._recipe.n_dropped

    def _by_class(self) -> list[Any] | None:
        return self.classes if self._recipe.outcome.model.intercept_shape else None

    def _predictions(
        self, data: DataFrame, complete: np.ndarray, kinds: list[str], found: list[np.ndarray]
    ) -> pd.DataFrame:
        classes = self._by_class()
        names = pd.MultiIndex.from_product([kinds, classes]) if classes else kinds
        values = np.full((len(complete), len(names)), np.nan)
        if found:
            values[complete] = np.column_stack(found)
        return pd.DataFrame(values, getattr(data, "index", None), names)


@dataclass(frozen=True, repr=False, eq=False)
class FormulaFit(FormulaModel):
    """What `fit` returns. It has the attributes of its `result` too, such as `params`."""

    _recipe: Recipe
    result: jl.Result

    def __getattr__(self, name: str) -> Any:
        return delegated(self, "result", name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recipe": _pickles.flattened_recipe(self._recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _recipe=_pickles.restored_recipe(state["_recipe"]))

    def predict(
        self, data: DataFrame, *, offset: Numbers | None = None, strata: Labels | None = None
    ) -> pd.DataFrame:
        """A frame with each row's `mean`, which is NaN if the row has a missing value.

        With several classes, `frame["mean"]` has a column for each. An `offset` or `strata` that
        the fit took from a column comes from `data`.
        """
        return self._predict(self.result.params, data, offset, strata)

    def _predict(
        self, params: jl.Params, data: DataFrame, offset: Numbers | None, strata: Labels | None
    ) -> pd.DataFrame:
        complete, X, by_row = self._recipe.new_rows(data, offset, strata)
        predict = jl.predict_proba if params.model._has_probabilities else jl.predict
        if "offset" in by_row and not params.model._quadratic:
            by_row["offset"] = np.maximum(by_row["offset"], _NO_EXPOSURE)
        with float64(params.coef.dtype == np.float64):
            found = [] if X is None else [np.asarray(predict(params, X, **by_row))]
        return self._predictions(data, complete, ["mean"], found)

    def to_frame(self) -> pd.DataFrame:
        """The coefficients, after any intercept."""
        return self._coefficients({"coef": self.result.params})

    def _coefficients(self, fits: dict[str, jl.Params]) -> pd.DataFrame:
        model, columns = self._recipe.outcome.model, self._recipe.encoding.columns
        first, classes = self._recipe.outcome.intercepts(), self.classes
        classes = classes or list(range(sum(model.logit_shape)))
        with float64(self.result.params.coef.dtype == np.float64):
            values = np.column_stack([params.to_vector() for params in fits.values()]).astype(float)
        names = pd.MultiIndex.from_product([fits, classes]) if model.logit_shape else list(fits)
        frame = pd.DataFrame(values, pd.Index([*first, *columns], name="term"), names)
        has_intercept = self._recipe.encoding.has_intercept and "strata" not in self._recipe.sources
        return frame if has_intercept else frame.iloc[1:]

    def _summary(self) -> str:
        return repr(self.result)

    def _page(self) -> printing.Page:
        frame = self.to_frame()
        shown = (frame if len(frame) <= _PRINTED_ROWS else frame[frame.any(axis=1)])[:_PRINTED_ROWS]
        heading = [" ".join(map(str, c)) if isinstance(c, tuple) else c for c in frame.columns]
        rows = [[str(term), *(f"{value:.5g}" for value in row)] for term, row in shown.iterrows()]
        title, *notes = self._recipe.notes()
        notes += [line.strip() for line in self._summary().splitlines()]
        if len(shown) < len(frame):
            notes.append(f"{len(frame) - len(shown):,} more rows are in `to_frame()`")
        return printing.Page(title, [[["", *heading], *rows]], notes)

    def __repr__(self) -> str:
        return printing.as_text(self._page())

    def _repr_html_(self) -> str:
        return printing.as_html(self._page())


@dataclass(frozen=True, repr=False, eq=False)
class FormulaCrossValidation(FormulaFit):
    """What `cross_validate` returns: the fit at the best penalty, and the attributes of `cv`."""

    cv: jl.CrossValidation

    def __getattr__(self, name: str) -> Any:
        owner = "cv" if name in jl.CrossValidation.__dataclass_fields__ else "result"
        return delegated(self, owner, name)

    def predict(
        self, data: DataFrame, *, offset: Numbers | None = None, strata: Labels | None = None,
        at: Literal["best", "best_1se"] = "best",
    ) -> pd.DataFrame:  # fmt: skip
        """As `FormulaFit.predict`, at either choice of the penalty."""
        if at not in ("best", "best_1se"):
            raise ValueError(f"`at` must be 'best' or 'best_1se', not {at!r}.")
        return self._predict(self._choices()[at], data, offset, strata)

    def to_frame(self) -> pd.DataFrame:
        """The coefficients at `best` and at `best_1se`."""
        return self._coefficients(self._choices())

    def _choices(self) -> dict[str, jl.Params]:
        return {"best": self.result.params, "best_1se": self.cv.result_1se.params}

    def _summary(self) -> str:
        return repr(self.cv)


def delegated(model: FormulaModel, owner: str, name: str) -> Any:
    # Private names are not delegated, or unpickling would recurse in search of `owner`.
    if name.startswith("_") or owner not in vars(model):
        raise AttributeError(f"{type(model).__name__} has no attribute {name!r}")
    return getattr(vars(model)[owner], name)
