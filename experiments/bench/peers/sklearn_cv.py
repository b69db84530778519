"""scikit-learn's `LogisticRegressionCV`, with its warm starts, scores and final refit."""

from __future__ import annotations

from collections.abc import Callable

from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit

from experiments.bench.peers import sklearn_loop
from experiments.bench.problem import Answer, Problem

DTYPES = sklearn_loop.DTYPES
solvers = sklearn_loop.solvers


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    split = PredefinedSplit(problem.folds)
    # Folds are of one size, so the first fold's C is every fold's.
    Cs = [sklearn_loop.inverse_penalty(lane) for lane in problem.lanes[:: split.get_n_splits()]]

    def fit(tol: float) -> Answer:
        model = LogisticRegressionCV(
            Cs=Cs,
            l1_ratios=(0.0,),
            cv=split,
            scoring="neg_log_loss",
            solver=solver,
            tol=tol,
            max_iter=sklearn_loop.MAX_ITER,
            intercept_scaling=sklearn_loop.INTERCEPT_SCALING,
            random_state=0,
            use_legacy_attributes=False,
        ).fit(problem.X, problem.lanes[0].y)
        by_penalty = model.coefs_paths_[:, 0, :, 0].swapaxes(0, 1)
        return [(theta[:-1], theta[-1]) for folds in by_penalty for theta in folds]

    return fit
