"""What the two estimators share: reading the training data, and predicting.

A prediction is one product, so it runs in NumPy, where no row count needs a compilation.
"""

import copy
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import sparse, special
from sklearn import __version__, linear_model
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, compute_class_weight, metadata_routing
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxlogit._src.aliases import Bounds, Features, Labels, Numbers
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit.sklearn import _parameters

Matrix: TypeAlias = np.ndarray | sparse.csr_array | sparse.csr_matrix

# Where scikit-learn's versions differ, the estimators follow the one that is installed.
BEFORE_1_10 = __version__.startswith("1.9.")
# From 1.10, metadata routing sends weights unasked to scikit-learn's own estimators.
_MIXINS = () if BEFORE_1_10 else (metadata_routing.AutoRequestMixin,)


class LinearClassifier(*_MIXINS, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    class_weight: _parameters.ClassWeight
    classes_: np.ndarray
    coef_: Matrix
    intercept_: np.ndarray
    fit_intercept: bool
    standardize: bool
    bounds: Bounds | None

    def _training_data(
        self, X: Features, y: Labels, sample_weight: Numbers | None
    ) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """The validated X, the class numbers, and each row's weight times its class weight."""
        _parameters.check_shared(self)
        refuse_masked(X=X, y=y, sample_weight=sample_weight)
        matrix, labels = validate_data(
            self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32]
        )
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        weights = row_weights(sample_weight, len(labels))
        if self.class_weight is not None:
            # "balanced" divides by the total of each class, which may be zero.
            with np.errstate(divide="ignore"):
                factors = compute_class_weight(
                    self.class_weight, classes=classes, y=labels, sample_weight=weights
                )
            weights = weights * np.where(weights > 0, factors[codes], 0)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise ValueError(
                    f"`class_weight` must be finite and 0 or more: {self.class_weight}"
                )
        present = classes[np.bincount(codes, weights) > 0]
        if len(present) < 2:
            raise ValueError(
                f"`y` has at most one class of positive weight, {present.tolist()}, so there is "
                "nothing to tell apart. Include rows of at least two classes."
            )
        self.classes_ = classes
        return matrix, codes, weights

    def decision_function(self, X: Features) -> np.ndarray:
        """The logits: `(n,)`, of `classes_[1]`, or `(n, k)` for more than two classes."""
        check_is_fitted(self, "coef_")
        refuse_masked(X=X)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        logits = safe_sparse_dot(X, self.coef_.T, dense_output=True) + self.intercept_
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def _class_logits(self, X: Features) -> np.ndarray:
        logits = self.decision_function(X)
        return np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits

    def predict(self, X: Features) -> np.ndarray:
        """The likeliest label of each row; on a tie, the first in `classes_`."""
        likeliest = self._class_logits(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Features) -> np.ndarray:
        """`(n, k)` probabilities, in the order of `classes_`."""
        return special.softmax(self._class_logits(X), axis=1)

    def predict_log_proba(self, X: Features) -> np.ndarray:
        """The logarithm of `predict_proba`, finite even where that rounds to 0."""
        return special.log_softmax(self._class_logits(X), axis=1)

    def score(self, X: Features, y: Labels, sample_weight: Numbers | None = None) -> float:
        """The accuracy."""
        refuse_masked(y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def to_sklearn(self) -> linear_model.LogisticRegression:
        """scikit-learn's own estimator with these coefficients, which predicts without JAX.

        It has the same penalty, but a refit would know nothing of `standardize` or `bounds`.
        """
        check_is_fitted(self, "coef_")
        (alpha, l1_ratio), model = self._fitted_penalty(), linear_model.LogisticRegression()
        strength = (
            {"alpha": alpha} if hasattr(model, "alpha") else {"C": 1 / alpha if alpha else np.inf}
        )
        model.set_params(
            l1_ratio=l1_ratio,
            solver="saga" if l1_ratio else "lbfgs",
            fit_intercept=self.fit_intercept,
            class_weight=self.class_weight,
            **strength,
        )
        for name in ("classes_", "coef_", "intercept_", "n_features_in_", "feature_names_in_"):
            if hasattr(self, name):
                setattr(model, name, copy.deepcopy(getattr(self, name)))
        model.n_iter_ = np.max(self.n_iter_).reshape(1)
        return model

    def _fitted_penalty(self) -> tuple[float, float]:
        """The `alpha` and `l1_ratio` at which `coef_` was fitted."""
        raise NotImplementedError

    def sparsify(self) -> Self:
        """Store `coef_` as a SciPy sparse array."""
        check_is_fitted(self, "coef_")
        self.coef_ = sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array again."""
        check_is_fitted(self, "coef_")
        self.coef_ = dense(self.coef_)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def dense(coef: Any) -> np.ndarray:
    return coef.toarray() if sparse.issparse(coef) else np.asarray(coef)


def row_weights(sample_weight: Numbers | None, n: int) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(n, 1.0 if sample_weight is None else sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, ensure_non_negative=True,
        input_name="sample_weight",
    )  # fmt: skip
    if weights.shape != (n,):
        raise ValueError(f"`sample_weight` has shape {weights.shape}: give one a row, {(n,)}.")
    if not weights.any():
        raise ValueError("`sample_weight` is all zero. Give at least one row a positive weight.")
    return weights
