"""Held-out scores of fitted coefficients, by any of scikit-learn's scorers."""

import copy
import inspect
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.utils import _safe_indexing

from jaxlogit.sklearn._problem import Solution
from jaxlogit.sklearn._single import LogisticRegression

_SHARED_PARAMETERS = (
    "fit_intercept",
    "class_weight",
    "solver",
    "tol",
    "max_iter",
    "standardize",
    "bounds",
)


def _fold_scorer(scoring: Any, classes: np.ndarray, keywords: dict[str, Any]) -> Any:
    """As in scikit-learn, a metric is told the classes, since a fold may lack one.

    The later of two is then the positive one. What the user has set is kept.
    """
    scorer = metrics.get_scorer(scoring)
    if not hasattr(scorer, "_score_func"):
        return scorer
    takes, labels = inspect.signature(scorer._score_func).parameters, classes.tolist()
    told: dict[str, Any] = {"labels": classes} if "labels" in takes else {}
    if len(labels) == 2 and "pos_label" in takes:
        if told and scorer._kwargs.get("average", "binary") != "binary":
            told["pos_label"] = None
        elif told or takes["pos_label"].default not in labels:
            told["pos_label"] = classes[1]
    # `make_scorer` would drop the scorer's requests for metadata.
    scorer = copy.copy(scorer)
    scorer._kwargs = {name: told[name] for name in told.keys() - keywords.keys()} | scorer._kwargs
    return scorer


def fold_models(search: Any, path: Solution, l1_ratio: float) -> list[LogisticRegression]:
    """A fitted estimator for each penalty in the grid of `search`."""
    shared, models = {name: getattr(search, name) for name in _SHARED_PARAMETERS}, []
    for C, coef, intercept, n_iter in zip(search.Cs_, *path, strict=True):
        model = LogisticRegression(C=float(C), l1_ratio=float(l1_ratio), **shared)
        model.classes_, model.n_features_in_ = search.classes_, search.n_features_in_
        model.coef_, model.intercept_, model.n_iter_ = coef, intercept, n_iter.reshape(1)
        models.append(model)
    return models


def held_out_scores(
    scoring: Any,
    models: list[LogisticRegression],
    X: Any,
    y: np.ndarray,
    rows: Any,
    keywords: dict[str, Any],
) -> list[float]:
    scorer = _fold_scorer(scoring, models[0].classes_, keywords)
    keywords = {
        name: _safe_indexing(value, rows) if np.shape(value)[:1] == y.shape else value
        for name, value in keywords.items()
    }
    X, y = X[rows], y[rows]
    return [scorer(model, X, y, **keywords) for model in models]
