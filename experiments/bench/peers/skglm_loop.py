"""skglm's proximal Newton solver, once for each lane, and warm-started along a path."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from skglm.datafits import Logistic
from skglm.penalties import L1, L1_plus_L2
from skglm.solvers import ProxNewton

from experiments.bench.problem import Answer, Lane, Problem

DTYPES = ("float64",)  # its logistic loss does not compile in float32
MAX_ITER = 1_000


def solvers(problem: Problem) -> list[str]:
    # Its L-BFGS fits no intercept, and AndersonCD is some hundred times slower on this loss.
    return ["ProxNewton"]


def warm_up(problem: Problem) -> None:
    """Has numba compile the solver, on a tiny problem with the same kind of penalty."""
    X = np.random.default_rng(0).standard_normal((50, 5))
    y = X[:, 0] > X[:, 1]
    lane = Lane(y, l1=0.01) if problem.lanes[0].l1 else Lane(y, l2=0.01)
    prepare(Problem(X, [lane]), "ProxNewton", 1)(1e-4)


def _penalty(lane: Lane) -> L1 | L1_plus_L2:
    # Its plain L2 has no proximal operator, which ProxNewton needs.
    return L1(float(lane.l1)) if lane.l1 else L1_plus_L2(float(lane.l2), l1_ratio=0.0)


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    X = np.asfortranarray(problem.X)
    n, d = X.shape
    signs = [2.0 * lane.y - 1 for lane in problem.lanes]
    warm_starts = problem.is_sweep
    # An L2 fit needs every column, so a working set that starts small would only delay it.
    working_set = {} if problem.lanes[0].l1 else {"p0": d}

    def fit(tol: float) -> Answer:
        method = ProxNewton(tol=tol, max_iter=MAX_ITER, fit_intercept=True, **working_set)
        answer: list[tuple[np.ndarray, np.ndarray]] = []
        for lane, y in zip(problem.lanes, signs, strict=True):
            if not (answer and warm_starts):
                theta, logits = np.zeros(d + 1), np.zeros(n)
            method.solve(X, y, Logistic(), _penalty(lane), theta, logits)  # updates both in place
            answer.append((theta[:-1].copy(), theta[-1]))
        return answer

    return fit
