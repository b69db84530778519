"""adelie's solver along a path of the lasso or the group lasso."""

from __future__ import annotations

from collections.abc import Callable

import adelie
import numpy as np

from experiments.bench.problem import Answer, Problem

DTYPES = ("float64", "float32")


def solvers(problem: Problem) -> list[str]:
    # adelie has two tolerances: the search moves the inner one, at each of these outer ones.
    return [f"irls_tol=1e-{digits}" for digits in (7, 6, 5, 4, 9)]


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X = np.asfortranarray(problem.X)
    y = problem.lanes[0].y.astype(X.dtype)
    grid = np.array([lane.l1 for lane in problem.lanes], X.dtype)

    def fit(tol: float) -> Answer:
        state = adelie.grpnet(
            X,
            adelie.glm.binomial(y),
            groups=np.arange(0, X.shape[1], problem.lanes[0].group_size),
            lmda_path=grid,
            tol=tol,
            irls_tol=float(solver.removeprefix("irls_tol=")),
            early_exit=False,
            n_threads=threads,
            progress_bar=False,
        )
        return list(zip(state.betas.toarray(), state.intercepts, strict=True))

    return fit
