"""Held-out scores of fitted coefficients, by any of scikit-learn's scorers."""

import copy
import inspect
import re
from collections.abc import Callable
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


def at_rows(value: Any, rows: np.ndarray, n: int) -> Any:
    """A scorer's keyword in these `rows`, if it has a value for each of the `n`."""
    if np.shape(value)[:1] != (n,):
        return value
    if hasattr(value, "iloc"):
        return value.iloc[rows]
    return (value.tocsr() if sparse.issparse(value) else np.asarray(value))[rows]
