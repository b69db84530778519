"""skglm's solvers for groups, warm-started along a path."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from skglm.datafits import LogisticGroup
from skglm.penalties import WeightedGroupL2
from skglm.solvers import GroupBCD, GroupProxNewton
from skglm.utils.data import grp_converter

from experiments.bench.problem import Answer, Lane, Problem

DTYPES = ("float64",)
METHODS = {"GroupProxNewton": GroupProxNewton, "GroupBCD": GroupBCD}


def solvers(problem: Problem) -> list[str]:
    return list(METHODS)


def warm_up(problem: Problem) -> None:
    """Has numba compile the solvers."""
    X = np.random.default_rng(0).standard_normal((50, 4))
    for solver in METHODS:
        prepare(Problem(X, [Lane(X[:, 0] > X[:, 1], l1=0.05, group_size=2)]), solver, 1)(1e-3)


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X, size = np.asfortranarray(problem.X), problem.lanes[0].group_size
    (n, d), signs = X.shape, 2.0 * problem.lanes[0].y - 1
    indices, starts = grp_converter(size, d)

    def fit(tol: float) -> Answer:
        method, answer = METHODS[solver](tol=tol, max_iter=1_000, fit_intercept=True), []
        theta, logits = np.zeros(d + 1), np.zeros(n)
        for lane in problem.lanes:
            penalty = WeightedGroupL2(
                float(lane.l1), np.full(d // size, size**0.5), starts, indices
            )
            method.solve(X, signs, LogisticGroup(starts, indices), penalty, theta, logits)
            answer.append((theta[:-1].copy(), theta[-1]))
        return answer

    return fit
