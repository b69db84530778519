"""glum's binomial regression, once for each lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from glum import GeneralizedLinearRegressor

from experiments.bench.problem import Answer, Lane, Problem

DTYPES = ("float32", "float64")


def solvers(problem: Problem) -> list[str]:
    return ["irls-ls", "lbfgs"]


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X = np.asfortranarray(problem.X)

    def fit(lane: Lane, tol: float) -> tuple[np.ndarray, np.ndarray]:
        model = GeneralizedLinearRegressor(
            family="binomial",
            alpha=lane.l2,
            l1_ratio=0,
            solver=solver,
            gradient_tol=tol,
            max_iter=10_000,
        ).fit(X, lane.y, sample_weight=lane.weights)
        return model.coef_, model.intercept_

    return lambda tol: [fit(lane, tol) for lane in problem.lanes]
