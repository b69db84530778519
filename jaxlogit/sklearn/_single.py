"""The estimator for one penalty."""

from typing import Self

import numpy as np

from jaxlogit._src.aliases import Bounds, Features, Labels, Numbers
from jaxlogit.sklearn import _parameters
from jaxlogit.sklearn._base import LinearClassifier, dense
from jaxlogit.sklearn._parameters import ClassWeight, Seed
from jaxlogit.sklearn._problem import Problem, Solution

_WEAKEST_HOLD = 1e-4
"""Under a weaker `alpha`, a coefficient that the rows do not determine could stay at its start."""


class LogisticRegression(LinearClassifier):
    """scikit-learn's `LogisticRegression`, which at its defaults returns the solved optimum.

    It minimizes `sum(w * nll_i) + alpha * (r * sum(|coef|) + (1 - r) * sum(coef**2) / 2)`, for
    `r = l1_ratio`. More than two classes are fitted as one softmax.

    Args:
        C, alpha: The penalty's strength, as `1 / alpha` or as `alpha`. Set at most one.
        l1_ratio: The share of it that is L1.
        penalty: "l1" and "l2" overrule `l1_ratio`, and None removes the penalty.
        class_weight: "balanced", or a factor for each label. It multiplies `sample_weight`.
        tol: Never loosens the fit. In float64, a value below 1e-4 tightens it.
        max_iter: Below 100, the most iterations. From 100 on, at least 2,000 are allowed.
        warm_start: Start from the last fit, if its shape is the same. A full fit with next to no
            penalty starts afresh, so that it keeps nothing of the last.
        standardize, bounds: As in `jaxlogit.fit`. scikit-learn has neither.
        solver, dual, intercept_scaling, random_state, verbose, n_jobs: Accepted, with no effect.

    Attributes:
        classes_, coef_, intercept_, n_iter_, n_features_in_, feature_names_in_: As in
            scikit-learn. The arrays are NumPy's.

    >>> model = LogisticRegression().fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        alpha: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: ClassWeight = None,
        random_state: Seed = None,
        solver: str = "lbfgs",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        standardize: bool = False,
        bounds: Bounds | None = None,
    ) -> None:
        self.standardize, self.bounds = standardize, bounds
        self.penalty, self.C, self.alpha, self.l1_ratio = penalty, C, alpha, l1_ratio
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.tol, self.max_iter, self.warm_start = tol, max_iter, warm_start
        self.solver, self.dual, self.intercept_scaling = solver, dual, intercept_scaling
        self.random_state, self.verbose, self.n_jobs = random_state, verbose, n_jobs

    def fit(self, X: Features, y: Labels, sample_weight: Numbers | None = None) -> Self:
        """Fit to a dense or sparse `X` and labels of any kind."""
        alpha, l1_ratio = self._fitted_penalty()
        matrix, codes, weights = self._training_data(X, y, sample_weight)
        may_stay = alpha < _WEAKEST_HOLD and not _parameters.stops_early(self.max_iter)
        start = None if may_stay else self._start()
        found = Problem(self, matrix, codes, weights).solve(weights, alpha, l1_ratio, start)
        self.coef_ = found.coef.astype(matrix.dtype, order="C")
        self.intercept_ = found.intercept.astype(matrix.dtype)
        self.n_iter_ = found.n_iter.reshape(1)
        return self

    def _fitted_penalty(self) -> tuple[float, float]:
        alpha = _parameters.strength(self.C, self.alpha, self.penalty)
        return alpha, float(_parameters.l1_shares(self.l1_ratio, "l1_ratio", self.penalty, 0))

    def _start(self) -> Solution | None:
        k = len(self.classes_)
        shape = (1 if k == 2 else k, self.n_features_in_)
        if not (self.warm_start and hasattr(self, "coef_") and np.shape(self.coef_) == shape):
            return None
        intercept = np.zeros(shape[0]) + getattr(self, "intercept_", 0)
        return Solution(dense(self.coef_), intercept, np.array(0))
