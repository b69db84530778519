"""glmnet's Fortran solver along an L1 path."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from glmnet import LogitNet

from experiments.bench.problem import Answer, Problem

DTYPES = ("float64",)


def solvers(problem: Problem) -> list[str]:
    return ["coordinate descent"]


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X = np.asfortranarray(problem.X)
    grid = np.array([lane.l1 for lane in problem.lanes])

    def fit(tol: float) -> Answer:
        model = LogitNet(
            alpha=1, lambda_path=grid, standardize=False, n_splits=0, tol=tol, max_iter=10**7
        ).fit(X, problem.lanes[0].y)
        return list(zip(model.coef_path_[0].T, model.intercept_path_[0], strict=True))

    return fit
