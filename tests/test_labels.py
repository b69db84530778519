"""The order of classes, and masked labels in every function that takes labels."""

import jax
import numpy as np
import pytest
from problems import N, simulate

import jaxlogit as jl
from jaxlogit import plot
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV

X, y = simulate()
P = np.linspace(0.1, 0.9, N)
PARAMS = jl.Params(np.zeros(X.shape[1]), 0.0)
LEVELS = ["low", "mid", "high"]


@pytest.mark.filterwarnings("error")
def test_classes_are_sorted_with_a_warning_unless_the_order_is_chosen():
    def encoded(**options):
        return [part.tolist() for part in jl.encode_labels(["high", "low"], **options)]

    by_sorting = [[0, 1], ["high", "low", "mid"]]
    with pytest.warns(UserWarning, match="not sorted.*sort=False"):
        assert encoded(classes=LEVELS) == by_sorting
    assert encoded(classes=LEVELS, sort=True) == encoded(classes=sorted(LEVELS)) == by_sorting
    assert encoded(classes=LEVELS, sort=False) == [[2, 0], LEVELS]
    with pytest.raises(ValueError, match="repeats a label"):
        encoded(classes=[*LEVELS, "low"], sort=False)
    with pytest.raises(ValueError, match="order of `classes`"):
        encoded(sort=False)


TAKES_LABELS = {
    "encode_labels": jl.encode_labels,
    "text": lambda labels: jl.encode_labels(labels.astype(str)),
    "a column": lambda labels: jl.encode_labels(labels[:, None]),
    "classes": lambda labels: jl.encode_labels(y, classes=labels),
    "fit": lambda labels: jl.fit(X, labels),
    "infer": lambda labels: jl.infer(X, y, clusters=labels),
    "traced infer": lambda labels: jax.jit(lambda X: jl.infer(X, y, clusters=labels))(X),
    "covariance": lambda labels: jl.covariance(PARAMS, X, y, clusters=labels),
    "bootstrap": lambda labels: jl.bootstrap(jax.random.key(0), X, y, clusters=labels),
    "folds": lambda labels: jl.cross_validate(X, y, l2=[1.0], folds=labels),
    "groups": lambda labels: jl.cross_validate(X, y, l2=[1.0], folds=2, groups=labels),
    "y_true": lambda labels: jl.metrics.log_loss(labels, P),
    "y_pred": lambda labels: jl.metrics.accuracy_score(y, labels),
    "roc_curve": lambda labels: plot.roc_curve(labels, P),
    "boundary": lambda labels: plot.decision_boundary(jl.Params(np.ones(2), 0.0), X[:, :2], labels),
    "estimator": lambda labels: LogisticRegression().fit(X, labels),
    "its weights": lambda labels: LogisticRegression().fit(X, y, labels + 1),
    "its X": lambda labels: LogisticRegression().fit(X, y).predict(X * labels[:, None]),
    "its score": lambda labels: LogisticRegression().fit(X, y).score(X, labels),
    "its groups": lambda labels: LogisticRegressionCV().fit(X, y, groups=labels),
    "its scoring": lambda labels: LogisticRegressionCV().score(X, labels),
}


@pytest.mark.parametrize("place", TAKES_LABELS)
def test_masked_labels_are_refused(place):
    with pytest.raises(ValueError, match=r"row 7\b"):
        TAKES_LABELS[place](np.ma.array(y, mask=np.arange(N) == 7))


def test_a_mask_that_hides_nothing_is_accepted():
    assert jl.encode_labels(np.ma.masked_equal([5, 3], -9))[0].tolist() == [1, 0]
