"""Held-out scores of fitted coefficients, by any of scikit-learn's scorers."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import sklearn
from scipy import sparse
from sklearn import metrics

from jaxlogit.sklearn._base import Matrix
from jaxlogit.sklearn._parameters import Scoring
from jaxlogit.sklearn._single import LogisticRegression


def fold_scorer(scoring: Scoring, classes: np.ndarray) -> Callable[..., float]:
    """A scorer that, as in scikit-learn, tells its metric the classes, since a fold may lack one.

    The later of two classes is then the positive one. Keywords that the user has set are kept.
    """
    scorer = metrics.get_scorer(scoring)
    if not hasattr(scorer, "_score_func"):  # a function of the user's
        return scorer
    # Nothing public gives a scorer's metric and keywords. scikit-learn's own class reads these too.
    metric = scorer._score_func
    given = (metric.keywords if isinstance(metric, partial) else {}) | scorer._kwargs
    # The first two are the true and the predicted values, whatever their names.
    takes = list(inspect.signature(metric).parameters)[2:]
    unset = set(takes) - given.keys()
    told = {"labels": classes} if "labels" in unset else {}
    later_is_positive = (
        len(classes) == 2
        and "pos_label" in unset
        and ("labels" in takes or 1 not in classes.tolist())
    )
    averages_classes = "labels" in takes and given.get("average", "binary") != "binary"
    if later_is_positive and not averages_classes:
        told["pos_label"] = classes[1]

    def score(model: LogisticRegression, X: Matrix, y: np.ndarray, **keywords: object) -> float:
        if later_is_positive:
            # A scorer picks its column of probabilities by the default `pos_label`, which is 1.
            model, predict = copy.copy(model), model.predict
            model.classes_, model.predict = np.arange(2), predict  # type: ignore[method-assign]
        with sklearn.config_context(enable_metadata_routing=True):
            return scorer(model, X, y, **told | keywords)

    return score


def at_rows(value: Any, rows: np.ndarray, n: int) -> Any:
    """A scorer's keyword in these `rows`, if it has a value for each of the `n`."""
    if np.shape(value)[:1] != (n,):
        return value
    if hasattr(value, "iloc"):
        return value.iloc[rows]
    return (value.tocsr() if sparse.issparse(value) else np.asarray(value))[rows]
