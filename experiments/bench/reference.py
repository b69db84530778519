"""Float64 minima, from code that shares nothing with jaxlogit or with any peer."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit, softmax

from experiments.bench.problem import Lane, Problem

DECREMENT = 1e-13  # far under any gap allowed, and above float64's rounding of the objective
MAX_NEWTON_STEPS = 100
BLOCK_ROWS = 50_000
PRECONDITIONER_ROWS = 50_000


def minima(problem: Problem) -> np.ndarray:
    """Each lane's minimum. Parameters are a (1 + d, logits) matrix, intercepts first."""
    columns = [np.ones((problem.X.shape[0], 1)), problem.X]
    design = sp.csr_array(sp.hstack(columns)) if sp.issparse(problem.X) else np.hstack(columns)
    theta = np.zeros((design.shape[1], problem.n_logits))
    values = []
    previous = problem.lanes[0]
    for lane in problem.lanes:
        # The last lane's optimum is a good start only for the same labels.
        start = theta if lane.y is previous.y else np.zeros_like(theta)
        theta = (_solve_l1 if lane.l1 else _solve_smooth)(design, lane, start)
        values.append(_objective(design, lane, theta))
        previous = lane
    return np.array(values)


def binary_gap(X: np.ndarray, y: np.ndarray, l2: float, theta: np.ndarray) -> float:
    """The gap near a minimum, as the Newton decrement, for an X too large to copy in float64."""
    ridge = np.r_[0.0, np.full(X.shape[1], l2)]
    gradient, hessian = ridge * theta, np.diag(ridge)
    for start in range(0, len(X), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        design = np.column_stack([np.ones(len(y[rows])), X[rows]])
        p = expit(design @ theta)
        gradient += design.T @ (p - y[rows]) / len(X)
        hessian += (design.T * (p * (1 - p))) @ design / len(X)
    return float(gradient @ np.linalg.solve(hessian, gradient) / 2)


def _objective(design: np.ndarray, lane: Lane, theta: np.ndarray) -> float:
    theta = theta[:, 0] if theta.shape[1] == 1 else theta
    return lane.objective(design[:, 1:], theta[1:], theta[0])


def _row_shares(lane: Lane) -> np.ndarray:
    weights = np.ones(len(lane.y)) if lane.weights is None else lane.weights.astype(np.float64)
    return (weights / weights.sum())[:, None]


def _gradient(design: np.ndarray, lane: Lane, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of the objective without its L1 term, and the probabilities."""
    k = theta.shape[1]
    p = expit(design @ theta) if k == 1 else softmax(design @ theta, axis=1)
    targets = lane.y[:, None] if k == 1 else np.eye(k)[lane.y]
    gradient = design.T @ (_row_shares(lane) * (p - targets))
    gradient[1:] += lane.l2 * theta[1:]
    return gradient, p


def _solve_smooth(design: np.ndarray, lane: Lane, theta: np.ndarray) -> np.ndarray:
    """Newton's method with step halving."""
    for _ in range(MAX_NEWTON_STEPS):
        gradient, p = _gradient(design, lane, theta)
        step = _newton_step(design, lane, gradient, p)
        if np.vdot(gradient, step) < DECREMENT:
            return theta
        value = _objective(design, lane, theta)
        while _objective(design, lane, theta - step) > value:
            step /= 2
        theta = theta - step
    raise ArithmeticError("the reference Newton solver did not converge")


def _newton_step(design: np.ndarray, lane: Lane, gradient: np.ndarray, p: np.ndarray) -> np.ndarray:
    """CG, preconditioned by one Hessian block a class, or by the diagonal if X is sparse."""
    shares = _row_shares(lane)
    ridge = np.r_[0.0, np.full(design.shape[1] - 1, lane.l2)]
    binary, variance = p.shape[1] == 1, shares * p * (1 - p)
    if sp.issparse(design):
        diagonal = (design * design).T @ variance + ridge[:, None]
    else:
        # Blocks that only precondition need only a sample of the rows. A binary one is the step.
        stride = 1 if binary else math.ceil(len(design) / PRECONDITIONER_ROWS)
        roots = np.sqrt(stride * variance[::stride]).T
        scaled = (design[::stride] * root[:, None] for root in roots)
        inverses = np.linalg.inv([rows.T @ rows + np.diag(ridge) for rows in scaled])
        if binary:
            return inverses[0] @ gradient

    def hessian_times(flat: np.ndarray) -> np.ndarray:
        direction = flat.reshape(gradient.shape)
        dz = design @ direction
        dp = p * (dz - np.sum(p * dz, axis=1, keepdims=True))
        return (design.T @ (shares * dp) + ridge[:, None] * direction).ravel()

    def precondition(flat: np.ndarray) -> np.ndarray:
        residual = flat.reshape(gradient.shape)
        if sp.issparse(design):
            solved = residual / diagonal
        else:
            solved = np.einsum("kij,jk->ik", inverses, residual, optimize=True)
        # A shift common to all classes changes no probability: keep the steps free of it.
        return (solved if binary else solved - solved.mean(axis=1, keepdims=True)).ravel()

    shape = (gradient.size, gradient.size)
    hessian = LinearOperator(shape, hessian_times, dtype=float)
    preconditioner = LinearOperator(shape, precondition, dtype=float)
    step, _ = cg(hessian, gradient.ravel(), rtol=1e-2, M=preconditioner)
    return step.reshape(gradient.shape)


def _solve_l1(design: np.ndarray, lane: Lane, theta: np.ndarray) -> np.ndarray:
    """Solves on a set of columns, grown until no column outside it violates optimality."""
    working = theta[:, 0] != 0
    working[0] = True
    theta = theta.copy()
    while True:
        theta[working] = _solve_split(design[:, working], lane, theta[working])
        gradient, _ = _gradient(design, lane, theta)
        violators = ~working & (np.abs(gradient[:, 0]) > lane.l1)
        if not violators.any():
            return theta
        working |= violators


def _solve_split(design: np.ndarray, lane: Lane, theta: np.ndarray) -> np.ndarray:
    """L-BFGS-B on the positive and negative parts of theta, in which the L1 term is linear."""
    l1 = np.r_[0.0, np.full(len(theta) - 1, lane.l1)]

    def join(parts: np.ndarray) -> np.ndarray:
        return np.subtract(*parts.reshape(2, -1, 1))

    def value_and_gradient(parts: np.ndarray) -> tuple[float, np.ndarray]:
        theta = join(parts)
        overlap = l1 @ (2 * parts.reshape(2, -1).min(axis=0))
        gradient = _gradient(design, lane, theta)[0][:, 0]
        return _objective(design, lane, theta) + overlap, np.r_[l1 + gradient, l1 - gradient]

    start = np.maximum(np.r_[theta, -theta], 0).ravel()
    bounds = [(0, None)] * len(start)
    options = {"ftol": 0, "gtol": 1e-9}
    return join(minimize(value_and_gradient, start, jac=True, bounds=bounds, options=options).x)
