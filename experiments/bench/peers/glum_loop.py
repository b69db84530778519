"""glum's binomial regression, once for each lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tabmat
from glum import GeneralizedLinearRegressor

from experiments.bench.problem import Answer, Lane, Problem

DTYPES = ("float32", "float64")


def solvers(problem: Problem) -> list[str]:
    return ["irls-ls", "lbfgs"] if problem.factors is None else ["lbfgs", "irls-ls", "irls-cd"]


def _matrix(problem: Problem) -> np.ndarray | tabmat.SplitMatrix:
    if problem.factors is None:
        return np.asfortranarray(problem.X)
    (dense, codes, levels), dtype = problem.factors, problem.X.dtype
    factors = [
        tabmat.CategoricalMatrix(own, categories=np.arange(count), dtype=dtype)
        for own, count in zip(np.ascontiguousarray(codes.T), levels, strict=True)
    ]
    return tabmat.SplitMatrix([tabmat.DenseMatrix(np.asfortranarray(dense, dtype)), *factors])


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X = _matrix(problem)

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
