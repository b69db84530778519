"""Held-out scores of fitted coefficients, by any of scikit-learn's scorers."""

from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.utils import _safe_indexing

from jaxlogit.sklearn._problem import Solution
from jaxlogit.sklearn._single import LogisticRegression

# These refuse a fold that lacks a class, unless they are told all the classes.
_NEED_CLASSES = {
    "neg_log_loss": (metrics.log_loss, False),
    "neg_brier_score": (metrics.brier_score_loss, False),
    "d2_log_loss_score": (metrics.d2_log_loss_score, True),
    "d2_brier_score": (metrics.d2_brier_score, True),
}


def _fold_scorer(scoring: Any, k: int) -> Any:
    if scoring not in _NEED_CLASSES:
        return metrics.get_scorer(scoring)
    function, greater_is_better = _NEED_CLASSES[scoring]
    return metrics.make_scorer(
        function,
        greater_is_better=greater_is_better,
        response_method="predict_proba",
        labels=np.arange(k),
    )


def held_out_scores(
    scoring: Any, path: Solution, X: Any, codes: np.ndarray, rows: Any, keywords: dict[str, Any]
) -> list[float]:
    """The score on `rows` of each fit along `path`. The scorer sees class numbers, not labels."""
    model = LogisticRegression()
    model.classes_ = np.arange(max(path.coef.shape[1], 2))
    scorer = _fold_scorer(scoring, len(model.classes_))
    keywords = {
        name: _safe_indexing(value, rows) if np.shape(value)[:1] == codes.shape else value
        for name, value in keywords.items()
    }
    X, codes, scores = X[rows], codes[rows], []
    for coef, intercept in zip(path.coef, path.intercept, strict=True):
        model.coef_, model.intercept_ = coef, intercept
        scores.append(scorer(model, X, codes, **keywords))
    return scores
