"""A fit, its probabilities and its standard errors for each data set, timed without the imports."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.bench.scripts import wald
from experiments.bench.timing import time_once

MAPS = Path("/proc/self/maps")


class Answers(NamedTuple):
    theta: np.ndarray  # intercept first
    probabilities: np.ndarray
    table: wald.Table


class Loop(NamedTuple):
    seconds: float
    answers: list[Answers]
    new_maps: int | None  # None where the system does not list them


def with_jaxlogit(data: wald.DataSets) -> Loop:
    import jaxlogit as jl

    def analyse(X: np.ndarray, y: np.ndarray) -> Answers:
        params = jl.fit(X, y).params
        probabilities = np.array(jl.predict_proba(params, X))
        (table,) = wald.with_jaxlogit([(X, y)])
        return Answers(np.append(params.intercept, params.coef), probabilities, table)

    return _loop(analyse, data)


def with_peers(data: wald.DataSets, statsmodels_tol: float, **options: Any) -> Loop:
    from sklearn.linear_model import LogisticRegression

    import_module("statsmodels.api")  # before the clock starts

    def analyse(X: np.ndarray, y: np.ndarray) -> Answers:
        model = LogisticRegression(C=np.inf, **options).fit(X, y)
        probabilities = model.predict_proba(X)[:, 1]
        (table,) = wald.with_statsmodels([(X, y)], tol=statsmodels_tol)
        return Answers(np.append(model.intercept_, model.coef_), probabilities, table)

    return _loop(analyse, data)


def _loop(analyse: Callable[[np.ndarray, np.ndarray], Answers], data: wald.DataSets) -> Loop:
    before = _count_maps()
    seconds, answers = time_once(lambda: [analyse(X, y) for X, y in data])
    return Loop(seconds, answers, _count_maps() - before if before else None)


def _count_maps() -> int:
    return len(MAPS.read_bytes().splitlines()) if MAPS.exists() else 0
