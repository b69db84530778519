"""Judges unpenalized fits by the reference minima, and their standard errors by statsmodels'."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from experiments.bench import reference
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import MissingDataError
from experiments.bench.scripts import wald

ERROR_TOLERANCE = 1e-3  # relative: a standard error is read to three digits


class WaldJudge:
    """Each data set is a lane."""

    def __init__(self, data: wald.DataSets) -> None:
        if find_spec("statsmodels") is None:
            raise MissingDataError("needs statsmodels' standard errors: `pip install statsmodels`")
        problems = [Problem(X, [Lane(y)]) for X, y in data]
        self.judges = [Judge(problem, reference.minima(problem)) for problem in problems]
        self.errors = [table.errors for table in wald.with_statsmodels(data)]

    def fits(self, thetas: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self.judges, thetas, strict=True)
        return np.array([judge.vector_excess(theta) for judge, theta in pairs])

    def tables(self, tables: Sequence[wald.Table]) -> np.ndarray:
        pairs = zip(tables, self.errors, strict=True)
        errors = [deviation(table.errors / expected, 1) for table, expected in pairs]
        fits = self.fits([table.theta for table in tables])
        return np.maximum(fits, np.array(errors) / ERROR_TOLERANCE)


def deviation(actual: np.ndarray, expected: np.ndarray | float) -> float:
    """The largest difference, which a NaN makes infinite so that it fails any comparison."""
    largest = float(np.abs(actual - expected).max())
    return np.inf if np.isnan(largest) else largest
