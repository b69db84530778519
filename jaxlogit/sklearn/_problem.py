"""One data set, to be fitted under any row weights and penalties in scikit-learn's conventions."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import jaxlogit as jl
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.host import frames
from jaxlogit.sklearn import _parameters

_SAMPLED_ROWS = 1024
"""Enough to find a column's usual range."""


class Solution(NamedTuple):
    """NumPy arrays, after any grid axis. A binary model counts as one class."""

    coef: np.ndarray
    """`(classes, features)`."""
    intercept: np.ndarray
    n_iter: np.ndarray


class Problem:
    def __init__(self, estimator: Any, X: Any, codes: np.ndarray, weights: np.ndarray) -> None:
        k, self.X, self.y, self.shift = len(estimator.classes_), X, codes, np.zeros(X.shape[1])
        if estimator.fit_intercept and not sparse.issparse(X):
            # Taken off before rounding to float32, a large mean costs a column none of its digits.
            counted = np.flatnonzero(weights)
            sample = X[counted[:: len(counted) // _SAMPLED_ROWS + 1]]
            self.shift = np.clip(0, sample.min(axis=0), sample.max(axis=0)).astype(float)
        if self.shift.any():
            with np.errstate(over="ignore"):
                self.X = np.subtract(X, self.shift, out=np.empty(X.shape, float_dtype()))
        if hasattr(estimator, "feature_names_in_") and isinstance(self.X, np.ndarray):
            self.X = frames.labelled(self.X, estimator.feature_names_in_)
        self.binary = k == 2
        self.options: dict[str, Any] = {
            "model": jl.Binary() if self.binary else jl.Softmax(k),
            "fit_intercept": estimator.fit_intercept,
            "tol": _parameters.allowed_gap(estimator.tol, len(codes)),
            "max_iter": _parameters.iteration_limit(estimator.max_iter),
        }

    def solve(
        self, weights: np.ndarray, alpha: Any, l1_ratio: float, start: Solution | None = None
    ) -> Solution:
        """The optimum at `alpha`, or side by side at each of an array of them."""
        if not weights.any():
            raise ValueError("A training fold has no row of positive weight. Change `cv`.")
        per_row = np.asarray(alpha) / weights.sum()
        result = (jl.path if per_row.ndim else jl.fit)(
            self.X,
            self.y,
            weights=None if (weights == 1).all() else weights,
            l2=per_row * (1 - l1_ratio),
            l1=per_row * l1_ratio if l1_ratio > 0 and per_row.any() else None,
            init=None if start is None else self._as_params(start),
            **self.options,
        )
        coef, intercept = (
            np.array(a, float) for a in (result.params.coef, result.params.intercept)
        )
        if self.binary:
            coef, intercept = coef[..., None], intercept[..., None]
        coef = coef.swapaxes(-1, -2)
        intercept = intercept - coef @ self.shift
        if not self.binary:
            intercept -= intercept.mean(axis=-1, keepdims=True)
        return Solution(coef, intercept, np.array(result.n_iter, np.int32))

    def _as_params(self, start: Solution) -> jl.Params:
        coef: Any = start.coef.T
        intercept = start.intercept + start.coef @ self.shift
        if self.binary:
            coef, intercept = coef[:, 0], intercept[0]
        return jl.Params(coef, intercept, self.options["model"])
