"""Coefficients and their standard errors, for each of several data sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

DataSets = Sequence[tuple[np.ndarray, np.ndarray]]


class Table(NamedTuple):
    """Intercept first."""

    theta: np.ndarray
    errors: np.ndarray


def with_jaxlogit(data: DataSets) -> list[Table]:
    import jaxlogit as jl

    tables = (jl.infer(X, y) for X, y in data)
    return [Table(np.array(table.coef), np.array(table.se)) for table in tables]


def with_statsmodels(data: DataSets, **options: Any) -> list[Table]:
    import statsmodels.api as sm

    fits = (sm.Logit(y, sm.add_constant(X)).fit(disp=0, **options) for X, y in data)
    return [Table(fit.params, fit.bse) for fit in fits]


def _specifications(data: DataSets) -> tuple[Any, list[str]]:
    """The first data set as a frame. Each later one has only the last of its columns."""
    import pandas as pd

    frame = pd.DataFrame(data[0][0]).add_prefix("x")
    formulas = [f"y ~ {' + '.join(frame.columns[-X.shape[1] :])}" for X, _ in data]
    return frame.assign(y=data[0][1]), formulas


def with_jaxlogit_formulas(data: DataSets) -> list[Table]:
    from jaxlogit import formula

    frame, formulas = _specifications(data)
    return [Table(model.coef, model.se) for model in (formula.infer(f, frame) for f in formulas)]


def with_statsmodels_formulas(data: DataSets) -> list[Table]:
    import statsmodels.formula.api as smf

    frame, formulas = _specifications(data)
    fits = (smf.logit(formula, frame).fit(disp=0) for formula in formulas)
    return [Table(fit.params.to_numpy(), fit.bse.to_numpy()) for fit in fits]
