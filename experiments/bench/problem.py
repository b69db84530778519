"""What every contender is asked to solve, and the float64 objective that judges its answer.

NumPy and SciPy only, so that the peers' environment can import it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import logsumexp

# A (coef, intercept) pair for each lane. A (d,) coef is binary; a (d, k) coef is softmax.
Answer = Sequence[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Lane:
    """One fit on a problem's X: a penalty, a fold, a resample or one class against the rest."""

    y: np.ndarray
    l2: float = 0.0
    l1: float = 0.0
    weights: np.ndarray | None = None
    group_size: int = 1  # above 1, `l1` is a group lasso's strength, on runs of so many columns

    def objective(self, X: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> float:
        coef = np.asarray(coef, np.float64)
        z = X @ coef + np.asarray(intercept, np.float64)
        if coef.ndim == 1:
            rows = np.logaddexp(0.0, z) - self.y * z
        else:
            rows = logsumexp(z, axis=1) - z[np.arange(len(z)), self.y]
        norms = np.linalg.norm(coef.reshape(-1, self.group_size), axis=1)
        penalty = self.l2 * np.sum(coef**2) / 2 + self.l1 * self.group_size**0.5 * norms.sum()
        return float(np.average(rows, weights=self.weights) + penalty)


class Factors(NamedTuple):
    """Dense columns, and each row's level of each factor."""

    dense: np.ndarray
    codes: np.ndarray
    levels: tuple[int, ...]

    def one_hot(self) -> sp.csr_matrix:
        each = zip(self.codes.T, self.levels, strict=True)
        dummies = [sp.eye(count, format="csr", dtype=np.float32)[own] for own, count in each]
        return sp.hstack([sp.csr_matrix(self.dense), *dummies], format="csr")


@dataclass(frozen=True)
class Problem:
    X: np.ndarray
    lanes: Sequence[Lane]
    n_logits: int = 1  # of one lane: 1 if binary, the number of classes if softmax
    folds: np.ndarray | None = None  # each row's fold, where lanes are penalties x folds
    factors: Factors | None = None  # X again, for those who need no one-hot columns

    @property
    def is_sweep(self) -> bool:
        """Whether there are several lanes, and they differ only in their penalties."""
        first, *others = self.lanes
        alike = (lane.y is first.y and lane.weights is first.weights for lane in others)
        return bool(others) and all(alike)

    def astype(self, dtype: str) -> Problem:
        return replace(self, X=self.X.astype(dtype, copy=False))


def allowed_gap(n: int) -> float:
    """How far above the optimum a solved objective may lie; 0.005/n is 0.1 standard errors."""
    return min(1e-6, 0.005 / n)


class Judge:
    """Holds answers against each lane's known minimum."""

    def __init__(self, problem: Problem, minima: np.ndarray) -> None:
        self.problem = problem.astype("float64")
        self.minima = minima

    def excess(self, answer: Answer) -> np.ndarray:
        """Each lane's gap in units of the gap allowed, so that at most 1 is solved."""
        X, lanes = self.problem.X, self.problem.lanes
        values = [lane.objective(X, *fit) for lane, fit in zip(lanes, answer, strict=True)]
        excess = (np.array(values) - self.minima) / allowed_gap(X.shape[0])
        if np.any(excess < -0.01):
            raise ArithmeticError("an answer lies below the reference minimum, which is wrong")
        return np.where(np.isnan(excess), np.inf, excess)

    def vector_excess(self, theta: np.ndarray) -> float:
        """That of a single binary lane, from its parameters with the intercept first."""
        return float(self.excess([(theta[1:], theta[0])])[0])
