"""An ordinary search for C over a pipeline, in which only the estimator's import differs."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

GRID = [0.001, 0.01, 0.1, 1.0, 10.0, 100.0]
FOLDS = 5


class Refit(NamedTuple):
    C: float
    theta: np.ndarray  # intercept first


def with_jaxlogit(X: np.ndarray, y: np.ndarray) -> Refit:
    from jaxlogit.sklearn import LogisticRegression

    return _search(LogisticRegression(), X, y)


def with_scikit_learn(X: np.ndarray, y: np.ndarray, **options: Any) -> Refit:
    from sklearn.linear_model import LogisticRegression

    return _search(LogisticRegression(**options), X, y)


def preprocessing(X: np.ndarray) -> ColumnTransformer:
    is_text = np.array([isinstance(cell, str) for cell in X[0]])
    return make_column_transformer(
        (StandardScaler(), ~is_text), (OneHotEncoder(handle_unknown="ignore"), is_text)
    )


def _search(estimator: Any, X: np.ndarray, y: np.ndarray) -> Refit:
    pipeline = Pipeline([("columns", preprocessing(X)), ("model", estimator)])
    # By default a fit that fails is passed over, which would count as speed.
    search = GridSearchCV(pipeline, {"model__C": GRID}, cv=FOLDS, error_score="raise").fit(X, y)
    model = search.best_estimator_["model"]
    return Refit(model.C, np.append(model.intercept_, model.coef_))
