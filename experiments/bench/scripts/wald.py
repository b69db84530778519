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
