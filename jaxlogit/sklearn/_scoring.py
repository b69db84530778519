"""Held-out scores of fitted coefficients, by any of scikit-learn's scorers."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import sklearn
from scipy import sparse
from sklearn import metrics

from jaxlogit.sklearn._base import Matrix
from jaxlogit.sklearn._parameters import Scoring
from jaxlogit.sklearn._problem import Solution
from jaxlogit.sklearn._single import LogisticRegression

if TYPE_CHECKING:  # it imports this module
    from jaxlogit.sklearn._cross_validated import LogisticRegressionCV

_SHARED_PARAMETERS = (
    "fit_intercept",
    "class_weight",
    "solver",
    "tol",
    "max_iter",
    "standardize",
    "bounds",
)


def _fold_scorer(scoring: Scoring, classes: np.ndarray) -> Callable[..., float]:
    """A scorer that, as in scikit-learn, tells its metric the classes, since a fold may lack one.

    The later of two classes is then the positive one. Keywords that the user has set are kept.
    """
    scorer = metrics.get_scorer(scoring)
    # Only a scorer's `repr` says which metric it has, and which keywords were set.
    if not (made := re.match(r"make_scorer\((\w*)(.*)", repr(scorer), re.DOTALL)):
        return scorer
    given = dict(re.findall(r", (\w+)=(\w*)", made[2]))
    takes = set(scorer.get_metadata_routing().score.requests)
    if sklearn.get_config()["enable_metadata_routing"] and made[1] in metrics.__all__:
        # `set_score_request` leaves only the keywords that it names.
        takes |= set(inspect.signature(getattr(metrics, made[1])).parameters)
    told = {"labels": classes} if "labels" in takes - given.keys() else {}
    later_is_positive = (
        len(classes) == 2
        and "pos_label" in takes - given.keys()
        and ("labels" in takes or 1 not in classes.tolist())
    )
    if later_is_positive and not ("labels" in takes and given.get("average", "binary") != "binary"):
        told["pos_label"] = classes[1]

    def score(model: LogisticRegression, X: Matrix, y: np.ndarray, **keywords: object) -> float:
        if later_is_positive:
            # A scorer picks its column of probabilities by the default `pos_label`, which is 1.
            model, predict = copy.copy(model), model.predict
            model.classes_, model.predict = np.arange(2), predict  # type: ignore[method-assign]
        with sklearn.config_context(enable_metadata_routing=True):
            return scorer(model, X, y, **told | keywords)

    return score


def fold_models(
    search: "LogisticRegressionCV", path: Solution, l1_ratio: float
) -> list[LogisticRegression]:
    """A fitted estimator for each penalty in the grid of `search`."""
    shared, models = {name: getattr(search, name) for name in _SHARED_PARAMETERS}, []
    for C, coef, intercept, n_iter in zip(search.Cs_, *path, strict=True):
        model = LogisticRegression(C=float(C), l1_ratio=float(l1_ratio), **shared)
        model.classes_, model.n_features_in_ = search.classes_, search.n_features_in_
        model.coef_, model.intercept_, model.n_iter_ = coef, intercept, n_iter.reshape(1)
        models.append(model)
    return models


def _take(values: Any, rows: np.ndarray) -> Any:
    if hasattr(values, "iloc"):
        return values.iloc[rows]
    return (values.tocsr() if sparse.issparse(values) else np.asarray(values))[rows]


def held_out_scores(
    scoring: Scoring,
    models: list[LogisticRegression],
    X: Matrix,
    y: np.ndarray,
    rows: np.ndarray,
    keywords: dict[str, Any],
) -> list[float]:
    scorer = _fold_scorer(scoring, models[0].classes_)
    keywords = {
        name: _take(value, rows) if np.shape(value)[:1] == y.shape else value
        for name, value in keywords.items()
    }
    X, y = X[rows], y[rows]
    return [scorer(model, X, y, **keywords) for model in models]
