"""One data set, to be fitted under any row weights and penalties in scikit-learn's conventions."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

import jaxlogit as jl
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.running import platform_of
from jaxlogit._src.host.inputs import frames
from jaxlogit._src.host.inputs.warn import offering, substituting, warn
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit.sklearn import _parameters, _warnings
from jaxlogit.sklearn._base import LinearClassifier, Matrix

_SAMPLED_ROWS = 1024
"""This many rows are enough to find a column's usual range."""
_ABSENT_LOGIT = np.log(1e-6)
"""The logit of a class with no rows. It puts the loss within the usual tolerance of its limit."""


class Solution(NamedTuple):
    """A fit as NumPy arrays, with a leading axis if it is a path. A binary model has one class."""

    coef: np.ndarray
    """`(classes, features)`."""
    intercept: np.ndarray
    n_iter: np.ndarray


class Problem:
    def __init__(
        self, estimator: LinearClassifier, X: Matrix, codes: np.ndarray, weights: np.ndarray
    ) -> None:
        k, self.X, self.y, self.shift = len(estimator.classes_), X, codes, np.zeros(X.shape[1])
        # As in scikit-learn, float64 data gets a float64 fit.
        widens = X.dtype == np.float64 and plan.has_float64(platform_of(X))
        self.dtype = np.float64 if widens else float_dtype()
        if estimator.fit_intercept and not sparse.issparse(X):
            # A large mean would use up the digits of a float32 intercept.
            counted = np.flatnonzero(weights)
            sample = X[counted[:: len(counted) // _SAMPLED_ROWS + 1]]
            self.shift = np.clip(0, sample.min(axis=0), sample.max(axis=0)).astype(float)
        if self.shift.any():
            with np.errstate(over="ignore"):
                self.X = np.subtract(X, self.shift, out=np.empty(X.shape, self.dtype))
        if hasattr(estimator, "feature_names_in_") and isinstance(self.X, np.ndarray):
            self.X = frames.labelled(self.X, estimator.feature_names_in_)
        self.classes, self.binary = estimator.classes_, k == 2
        self.options: dict[str, Any] = {
            "model": jl.Binary() if self.binary else jl.Softmax(k),
            "fit_intercept": estimator.fit_intercept,
            "standardize": estimator.standardize,
            "bounds": estimator.bounds,
            "tol": _parameters.allowed_gap(estimator.tol, len(codes), self.dtype),
            "max_iter": _parameters.iteration_limit(estimator.max_iter),
        }

    @offering("C", "dtype")  # an estimator's `tol` never loosens a fit
    @substituting(_warnings.OF_BOTH_LIBRARIES)
    def solve(
        self,
        weights: np.ndarray,
        alpha: float | np.ndarray,
        l1_ratio: float,
        start: Solution | None = None,
    ) -> Solution:
        """The optimum at `alpha`, or side by side at each of an array of them."""
        if not weights.any():
            raise ValueError("A training fold has no row of positive weight. Change `cv`.")
        present = np.bincount(self.y, weights, len(self.classes)) > 0
        if present.sum() == 1 and self.options["fit_intercept"]:
            return self._of_one_class(present, np.shape(alpha))
        per_row = np.asarray(alpha) / weights.sum()
        with jax.enable_x64(self.dtype == np.float64):
            result = (jl.path if per_row.ndim else jl.fit)(
                self.X,
                self.y,
                weights=None if (weights == 1).all() else weights,
                l2=per_row * (1 - l1_ratio),
                l1=per_row * l1_ratio if l1_ratio > 0 and per_row.any() else None,
                init=None if start is None else self._as_params(start),
                **self.options,
            )
        coef = np.array(result.params.coef, float)
        intercept = np.array(result.params.intercept, float)
        if self.binary:
            coef, intercept = coef[..., None], intercept[..., None]
        coef = coef.swapaxes(-1, -2)
        intercept = intercept - coef @ self.shift
        if not self.binary:
            intercept -= intercept.mean(axis=-1, keepdims=True)
        return Solution(coef, intercept, np.array(result.n_iter, np.int32))

    def _of_one_class(self, present: np.ndarray, grid: tuple[int, ...]) -> Solution:
        """With one class, a fit at any penalty tends to zero slopes and a probability of 1."""
        warn(
            f"A training fold has one class only, {self.classes[present].tolist()[0]!r}, so it "
            "predicts that class at every penalty. Choose a `cv` that trains on every class.",
            jl.SeparationWarning,
        )
        logits = np.where(present, 0, _ABSENT_LOGIT)
        intercept = np.diff(logits) if self.binary else logits - logits.mean()
        coef = np.zeros((*grid, len(intercept), len(self.shift)))
        return Solution(coef, np.tile(intercept, (*grid, 1)), np.zeros(grid, np.int32))

    def _as_params(self, start: Solution) -> jl.Params:
        coef: Any = start.coef.T
        intercept = start.intercept + start.coef @ self.shift
        if self.binary:
            coef, intercept = coef[:, 0], intercept[0]
        return jl.Params(coef, intercept, self.options["model"])
