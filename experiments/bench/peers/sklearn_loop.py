"""scikit-learn's `LogisticRegression`, once for each lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import LogisticRegression

from experiments.bench.problem import Answer, Lane, Problem

DTYPES = ("float32", "float64")
MAX_ITER = 100_000
MAX_CHOLESKY_PARAMETERS = 4_000  # beyond it, one Hessian outlasts other solvers' whole fits
# liblinear penalizes the intercept; a large constant column makes that negligible.
INTERCEPT_SCALING = 100.0


def solvers(problem: Problem) -> list[str]:
    small = problem.X.shape[1] * problem.n_logits <= MAX_CHOLESKY_PARAMETERS
    cholesky = ["newton-cholesky"] if small else []
    liblinear = ["liblinear"] if problem.n_logits == 1 else []
    return [*cholesky, "newton-cg", "lbfgs", *liblinear, "sag", "saga"]


def inverse_penalty(lane: Lane) -> float:
    """scikit-learn's C."""
    total_weight = len(lane.y) if lane.weights is None else float(lane.weights.sum())
    return 1 / (lane.l2 * total_weight) if lane.l2 else np.inf


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    def fit(lane: Lane, tol: float) -> tuple[np.ndarray, np.ndarray]:
        model = LogisticRegression(
            # liblinear takes no infinite C.
            C=min(inverse_penalty(lane), 1e12) if solver == "liblinear" else inverse_penalty(lane),
            solver=solver,
            tol=tol,
            max_iter=MAX_ITER,
            intercept_scaling=INTERCEPT_SCALING,
            random_state=0,
        ).fit(problem.X, lane.y, sample_weight=lane.weights)
        return model.coef_.T.squeeze(), model.intercept_

    return lambda tol: [fit(lane, tol) for lane in problem.lanes]
