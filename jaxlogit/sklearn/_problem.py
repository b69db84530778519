"""One data set, to be fitted under any row weights and penalties in scikit-learn's conventions."""

from typing import Any, NamedTuple

import numpy as np

import jaxlogit as jl
from jaxlogit._src.host import frames
from jaxlogit.sklearn import _parameters
from jaxlogit.sklearn._padding import is_small, pad_matrix


class Solution(NamedTuple):
    """NumPy arrays, after any grid axis. A binary model counts as one class."""

    coef: np.ndarray
    """`(classes, features)`."""
    intercept: np.ndarray
    n_iter: np.ndarray


class Problem:
    def __init__(self, estimator: Any, X: Any, codes: np.ndarray, weights: np.ndarray) -> None:
        (self.rows, self.features), k = X.shape, len(estimator.classes_)
        self.X, self.shift = pad_matrix(X, np.flatnonzero(weights), estimator.fit_intercept)
        if hasattr(estimator, "feature_names_in_") and isinstance(self.X, np.ndarray):
            self.X = frames.labelled(self.X, estimator.feature_names_in_)
        self.extra_rows, self.extra_columns = np.subtract(self.X.shape, X.shape)
        self.y = np.pad(codes, (0, self.extra_rows), mode="edge")
        self.binary = k == 2
        self.options: dict[str, Any] = {
            "model": jl.Binary() if self.binary else jl.Softmax(k),
            "fit_intercept": estimator.fit_intercept,
            "tol": _parameters.allowed_gap(estimator.tol, self.rows, len(self.y)),
            "max_iter": _parameters.iteration_limit(estimator.max_iter),
        }

    def path(self, weights: np.ndarray, alphas: np.ndarray, l1_ratio: float) -> Solution:
        """The optimum at each of `alphas`."""
        if not is_small(self.rows, self.features):
            return self.solve(weights, alphas, l1_ratio)
        # Hundreds of small fits take less time than compiling a path for them.
        fits = [self.solve(weights, alpha, l1_ratio) for alpha in alphas]
        return Solution(*map(np.stack, zip(*fits, strict=True)))

    def solve(
        self, weights: np.ndarray, alpha: Any, l1_ratio: float, start: Solution | None = None
    ) -> Solution:
        """The optimum at `alpha`, or side by side at each of an array of them."""
        if not weights.any():
            raise ValueError("A training fold has no row of positive weight. Change `cv`.")
        per_row = np.asarray(alpha) / weights.sum()
        uses_l1 = l1_ratio > 0 and per_row.any()
        result = (jl.path if per_row.ndim else jl.fit)(
            self.X,
            self.y,
            weights=np.pad(weights, (0, self.extra_rows)),
            l2=self._per_column(per_row * (1 - l1_ratio)),
            l1=self._per_column(per_row * l1_ratio) if uses_l1 else None,
            init=None if start is None else self._as_params(start),
            **self.options,
        )
        coef, intercept = (
            np.array(a, float) for a in (result.params.coef, result.params.intercept)
        )
        if self.binary:
            coef, intercept = coef[..., None], intercept[..., None]
        coef = coef[..., : self.features, :].swapaxes(-1, -2)
        intercept = intercept - coef @ self.shift
        if not self.binary:
            intercept -= intercept.mean(axis=-1, keepdims=True)
        return Solution(coef, intercept, np.array(result.n_iter, np.int32))

    def _per_column(self, penalty: np.ndarray) -> np.ndarray:
        """An added column is zero, so any positive penalty holds its coefficient at zero."""
        if not self.extra_columns:
            return penalty
        padded = np.ones((*penalty.shape, self.X.shape[1]))
        padded[..., : self.features] = penalty[..., None]
        return padded

    def _as_params(self, start: Solution) -> jl.Params:
        coef: Any = np.pad(start.coef.T, ((0, self.extra_columns), (0, 0)))
        intercept = start.intercept + start.coef @ self.shift
        if self.binary:
            coef, intercept = coef[:, 0], intercept[0]
        return jl.Params(coef, intercept, self.options["model"])
