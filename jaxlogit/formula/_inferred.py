"""A model with its table: predictions with intervals, effects by variable, and tests."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

import jaxlogit as jl
from jaxlogit._src.aliases import Labels, Numbers
from jaxlogit._src.api.inference import printing
from jaxlogit._src.host.inputs.warn import warn
from jaxlogit.formula import _effects, _frames, _hypotheses, _pickles, _precision
from jaxlogit.formula._encoding import DesignMatrix
from jaxlogit.formula._evaluation import Evaluated
from jaxlogit.formula._fitted import FormulaModel, delegated
from jaxlogit.formula._frames import DataFrame
from jaxlogit.formula._hypotheses import WaldTest
from jaxlogit.formula._means import Means, means_and_slopes
from jaxlogit.formula._study import Recipe, Study

_ROWS_AT_ONCE = 4096
"""Each row has a gradient for every class, so those of a large frame would not fit in memory."""
_POINTS = 100
"""The number of rows in a profile, which is enough for a smooth curve."""
_ESTIMABLE = 1e-6
"""A row is estimable if it obeys the design's linear dependencies to this relative tolerance.

That is far above the rounding of the float64 least squares that finds them.
"""
_TINY = 1e-300
"""A floor under a size, which only keeps a column of zeros from dividing by zero."""


@dataclass(frozen=True, repr=False, eq=False)
class FormulaInference(FormulaModel):
    """What `infer` returns. It prints as its `table`, and has that table's attributes too."""

    _study: Study
    table: jl.Inference

    @property
    def _recipe(self) -> Recipe:  # type: ignore[override]
        return self._study.recipe

    def __getattr__(self, name: str) -> Any:
        return delegated(self, "table", name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_study": _pickles.flattened_study(self._study)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _study=_pickles.restored_study(state["_study"]))

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str | None:
        return self.table._repr_html_()

    def predict(
        self, data: DataFrame, *, offset: Numbers | None = None, strata: Labels | None = None
    ) -> pd.DataFrame:
        """As `FormulaFit.predict`, with the ends of the mean's interval as `lower` and `upper`.

        The interval is Wald's on the scale of the logit. It is NaN where it rests on a separated
        coefficient.
        """
        complete, X, by_row = self._recipe.new_rows(data, offset, strata)
        found = []
        if X is not None:
            means = self._means(X, **by_row)
            known = self._is_estimable(means.design, by_row.get("strata"))[:, None]
            found = [np.where(known, a, np.nan) for a in (means.values, *self._interval(means))]
        return self._predictions(data, complete, ["mean", "lower", "upper"], found)

    def profile_rows(self, variable: str, at: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Rows to `predict`, in which `variable` runs over its range or its levels.

        The others are `at` the values given, or else at their medians or commonest levels.
        """
        frame, encoding, at = self._study.frame, self._recipe.encoding, at or {}
        for name in {variable, *at} - set(frame.columns):
            raise ValueError(f"{name!r} is none of the model's variables: {encoding.variables}.")

        def levels(name: str) -> list[Any] | None:
            column = _frames.series(frame[name])
            is_discrete = Evaluated(column).is_factor or column.isin([0, 1]).all()
            return encoding.levels.get(name) or (_frames.levels_of(column) if is_discrete else None)

        varied = frame[variable]
        if _frames.is_time(varied) and not levels(variable):
            raise TypeError(f"No rows can be laid out along {variable!r}. {_frames.TIME_REMEDY}")
        along = levels(variable) or np.linspace(varied.min(), varied.max(), _POINTS)
        typical = {
            name: column.mode().iloc[0]
            if levels(name) or column.dtype == object
            else column.median()
            for name, column in frame.items()
        }
        return pd.DataFrame({**typical, **at, variable: along})

    def marginal_effects(self) -> pd.DataFrame:
        """Each variable's average effect on the mean, through every term that it is in.

        That is its slope; or for a 0/1 variable or a level, the change from 0 or from the reference
        level. Rows count by their weights, and the errors come from the delta method.
        """
        if "strata" in self._recipe.sources:
            raise ValueError(
                "A conditional logit has no intercepts, and so no average effects. Read its odds "
                "ratios."
            )
        recipe = self._recipe
        # An expression for the offset may read the variable too.
        offset = None if recipe.sources.get("offset") else self._study.options.get("offset")

        def means(frame: pd.DataFrame) -> Means:
            complete, X, by_row = recipe.new_rows(frame, offset, None)
            if X is None or not complete.all():  # the change has left a term's domain
                whole = np.full(np.shape(self._study.X), np.nan)
                whole[complete] = np.nan if X is None else np.asarray(X)
                return self._means(whole)
            return self._means(X, **by_row)

        names, effects, gradients = _effects.by_variable(self._study, means, self._is_estimable)
        se = self._errors(gradients)
        with np.errstate(all="ignore"):
            z, reach = effects / se, self._quantile * se
            columns = printing.wald_columns(effects, se, z, effects - reach, effects + reach)
        labels = printing.Labels("", "", tuple(names), tuple(self._by_class() or ()))
        return printing.frame(labels, (), columns)

    def test(self, hypothesis: str) -> WaldTest:
        """A Wald test of linear constraints, such as `"a = 0, a:b = 0"` or `"a - 2 * b = 1"`.

        A constraint names rows of the table. A term's name alone tests all its columns. Under
        softmax, each constraint holds for every class.
        """
        matrix, values = _hypotheses.constraints(hypothesis, self.table, self.terms)
        return _hypotheses.wald_test(self.table, matrix, values)

    def drop1(self) -> pd.DataFrame:
        """Tests each term that no interaction contains, as R's `drop1`.

        The test is the likelihood ratio of a refit on the same rows; with robust errors, Wald's.
        """
        return _hypotheses.drop_each(self._study, self.table)

    @property
    def _quantile(self) -> float:
        return NormalDist().inv_cdf((1 + float(self.table.level)) / 2)

    def _means(
        self, X: DesignMatrix, offset: ArrayLike | None = None, strata: np.ndarray | None = None
    ) -> Means:
        has_intercept = self._recipe.encoding.has_intercept
        return Means.of(self.table.result.params, has_intercept, X, offset, strata)

    def _errors(self, gradients: np.ndarray) -> np.ndarray:
        """Delta-method standard errors of quantities whose gradients lie along the last axis."""
        covariance, separated = np.asarray(self.table.covariance), np.ravel(self.table.separated)
        left_out = np.ravel(self.table.aliased) | separated
        covariance = np.where(left_out | left_out[:, None], 0, covariance)
        se = _precision.standard_errors(gradients, covariance)
        return np.where(gradients[..., separated].any(axis=-1), np.nan, se)

    def _interval(self, means: Means) -> tuple[np.ndarray, np.ndarray]:
        if means.logits.ndim == 1 and not isinstance(means.model, jl.Conditional):
            reach = self._quantile * self._errors(means.design)
            ends = [means_and_slopes(means.model, means.logits + r)[0] for r in (-reach, reach)]
            return np.minimum(*ends), np.maximum(*ends)
        p = means.values
        blocks = (slice(i, i + _ROWS_AT_ONCE) for i in range(0, len(p), _ROWS_AT_ONCE))
        se = np.concatenate([self._errors(means.gradient(rows)) for rows in blocks])
        with np.errstate(all="ignore"):
            factor = np.exp(self._quantile * np.where(se == 0, 0, se / (p * (1 - p))))
            return p / (p + (1 - p) * factor), p / (p + (1 - p) / factor)

    @cached_property
    def _aliases(self) -> np.ndarray:
        """A basis of the fitted design's null space, with a column for each aliased coefficient."""
        options, aliased = self._study.options, np.asarray(self.table.aliased)
        if not aliased.any():
            return np.zeros((0, 0))
        X, strata = np.asarray(self._study.X), options.get("strata")
        design = self._means(X, strata=strata).design
        typical = np.abs(design if strata is None else X).max(axis=0)
        if strata is not None:  # a stratum with one outcome carries no information
            design = design[pd.Series(self._study.y).groupby(strata).transform("nunique") > 1]
        aliased = aliased.reshape(len(aliased), -1)[len(aliased) - design.shape[1] :, 0]
        size = np.maximum(np.linalg.norm(design[:, ~aliased], axis=0), _TINY)
        combinations = np.eye(len(aliased))[:, aliased]
        combinations[~aliased] = (
            -np.linalg.lstsq(design[:, ~aliased] / size, design[:, aliased])[0] / size[:, None]
        )
        # The scale comes from the columns' typical sizes and not from each row's own, or rounding
        # error alone would make a row of zeros look inestimable.
        return combinations / np.maximum(typical @ np.abs(combinations), _TINY)

    def _is_estimable(self, design: np.ndarray, strata: np.ndarray | None = None) -> np.ndarray:
        if not self._aliases.size:
            return np.ones(len(design), bool)
        known = (np.abs(design @ self._aliases) <= _ESTIMABLE).all(axis=1)
        if strata is not None:  # a row's probability depends on the others in its stratum
            known = pd.Series(known).groupby(strata).transform("all").to_numpy()
        if not known.all():
            warn(
                "Some values are NaN, because they depend on an aliased column, of which the data "
                "says nothing: as a combination of levels that never occurs. Simplify the formula.",
                UserWarning,
            )
        return known
