"""A path of the group lasso, and its minima by accelerated proximal gradients in float64."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.special import expit

import jaxlogit as jl
from experiments.bench.peers import ADELIE, SKGLM_GROUPS
from experiments.bench.problem import Lane, Problem
from experiments.bench.tasks import Task

SIZE, PENALTIES = 5, 30

SETTLED = 1e-10
"""A step this short leaves a gap far below a thousandth of the one allowed."""


def task(X: np.ndarray, y: np.ndarray) -> Task:
    gradient = (X.T @ (y - y.mean())).reshape(-1, SIZE) / len(y)
    grid = np.linalg.norm(gradient, axis=1).max() / SIZE**0.5 * np.logspace(0, -1.5, PENALTIES)
    lanes = [Lane(y, l1=strength, group_size=SIZE) for strength in grid]
    call = partial(jl.path, penalty=jl.GroupLasso(grid, np.arange(X.shape[1]) // SIZE))
    return Task(Problem(X, lanes), y, call, [SKGLM_GROUPS, ADELIE], minima=minima)


def minima(problem: Problem) -> np.ndarray:
    A = np.column_stack([np.ones(len(problem.X)), problem.X])
    step, theta, values = 4 * len(A) / np.linalg.norm(A, 2) ** 2, np.zeros(A.shape[1]), []
    for lane in problem.lanes:
        ahead, age, moved = theta, 0, np.inf
        while moved > SETTLED:
            new = ahead - step * A.T @ (expit(A @ ahead) - lane.y) / len(A)
            groups = new[1:].reshape(-1, SIZE)
            norms = np.linalg.norm(groups, axis=1, keepdims=True)
            groups *= np.maximum(1 - step * lane.l1 * SIZE**0.5 / norms, 0)
            # The momentum starts again whenever it points uphill.
            age = 0 if (ahead - new) @ (new - theta) > 0 else age + 1
            moved, ahead, theta = (
                np.abs(new - ahead).max(),
                new + age / (age + 3) * (new - theta),
                new,
            )
        values.append(lane.objective(A[:, 1:], theta[1:], theta[0]))
    return np.array(values)
