"""glum's coordinate descent along an L1 path."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from glum import GeneralizedLinearRegressor

from experiments.bench.problem import Answer, Problem

DTYPES = ("float32", "float64")


def solvers(problem: Problem) -> list[str]:
    return ["irls-cd"]


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X = np.asfortranarray(problem.X)

    def fit(tol: float) -> Answer:
        model = GeneralizedLinearRegressor(
            family="binomial",
            alpha=[lane.l1 for lane in problem.lanes],
            alpha_search=True,
            l1_ratio=1,
            solver=solver,
            gradient_tol=tol,
            max_iter=10_000,
        ).fit(X, problem.lanes[0].y)
        return list(zip(model.coef_path_, model.intercept_path_, strict=True))

    return fit
