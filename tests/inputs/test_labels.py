"""The order of classes, series that go by their labels, and masked labels."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from problems import N, simulate

import jaxlogit as jl
from jaxlogit import plot
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV

X, y = simulate()
P = np.linspace(0.1, 0.9, N)
PARAMS = jl.Params(np.zeros(X.shape[1]), 0.0)
LEVELS = ["low", "mid", "high"]


def encoded(labels, **options):
    return [part.tolist() for part in jl.encode_labels(labels, **options)]


def ordered(labels, levels=LEVELS):
    return pd.Categorical(labels, levels, ordered=True)


def in_arrow(categorical):
    return pa.array(categorical).to_pandas(types_mapper=pd.ArrowDtype)


ORDERED = {
    "categorical": ordered,
    "series": lambda labels: pd.Series(ordered(labels)),
    "index": lambda labels: pd.Index(ordered(labels)),
    "frame": lambda labels: pd.DataFrame({"grade": ordered(labels)}),
    "enum": lambda labels: pl.Series(labels, dtype=pl.Enum(LEVELS)),
    "polars frame": lambda labels: pl.Series(labels, dtype=pl.Enum(LEVELS)).to_frame(),
    "arrow": lambda labels: pa.array(ordered(labels)),
    "arrow table": lambda labels: pa.table({"grade": ordered(labels)}),
    "arrow in pandas": lambda labels: in_arrow(ordered(labels)),
    "arrow chunks": lambda labels: pa.chunked_array(
        [pa.array(ordered(labels[:1], ["high"])), pa.array(ordered(labels[1:]))]
    ),
}


@pytest.mark.filterwarnings("error")
def test_classes_keep_their_order_unless_sorted():
    labels = ["high", "low"]
    assert encoded(labels, classes=LEVELS) == [[2, 0], LEVELS]
    assert encoded(labels, classes=2 * LEVELS, sort=True) == [[0, 1], sorted(LEVELS)]
    assert encoded(labels[::-1], sort=False) == [[1, 0], labels]
    with pytest.raises(ValueError, match="repeats a label"):
        encoded(labels, classes=[*LEVELS, "low"])


@pytest.mark.parametrize("holder", ORDERED)
def test_a_declared_order_is_kept(holder):
    labels = ORDERED[holder](["high", "low", "high"])
    assert encoded(labels) == [[2, 0, 2], LEVELS]
    assert encoded(labels, sort=True) == [[0, 1, 0], ["high", "low"]]
    assert encoded(labels, classes=["low", "high"]) == [[1, 0, 1], ["low", "high"]]
    with pytest.raises(ValueError, match="missing at row 1"):
        encoded(ORDERED[holder](["high", None, "low"]))


def test_levels_in_the_order_of_their_rows_are_sorted():
    arrow = pa.array(["mid", "low"]).dictionary_encode()
    for labels in [arrow, arrow.to_pandas(), pl.Series(["mid", "low"], dtype=pl.Categorical)]:
        assert encoded(labels) == [[1, 0], ["low", "mid"]]


def test_arrow_chunks_in_different_orders_are_refused():
    chunks = [pa.array(ordered(["low"], levels)) for levels in (LEVELS, LEVELS[::-1])]
    with pytest.raises(ValueError, match="disagree"):
        jl.encode_labels(pa.chunked_array(chunks))


@pytest.mark.parametrize("index", [[1, 0], [True, False]])
def test_a_series_of_class_weights_goes_by_its_labels(index):
    result = jl.fit(X, y, class_weight=pd.Series([5.0, 2.0], index))
    gap = reference.true_gap(result.params, X, y, weights=np.where(y, 5.0, 2.0))
    assert gap <= reference.allowed_gap(N)


@pytest.mark.parametrize("index", [["yes", "no"], [1, 2], [1, 1]])
def test_class_weights_with_other_labels_are_refused(index):
    with pytest.raises(ValueError, match="`class_weight`"):
        jl.fit(X, y, class_weight=pd.Series([5.0, 2.0], index))


FRAME = pd.DataFrame(X).add_prefix("x")
BY_FEATURE = pd.Series(np.logspace(1, -3, X.shape[1]), FRAME.columns)


def test_a_series_indexed_by_the_columns_is_one_fit_of_a_sweep():
    backwards = BY_FEATURE[::-1]
    fits, cv = jl.path(FRAME, y, l2=backwards), jl.cross_validate(FRAME, y, l2=backwards, folds=2)
    assert fits.status.shape == (1,) and cv.scores.shape == (1, 2)
    for result in fits[0], cv.result:
        gap = reference.true_gap(result.params, X, y, l2=BY_FEATURE.to_numpy())
        assert gap <= reference.allowed_gap(N)


def test_other_series_are_grids():
    def lanes(X, **penalties):
        return jax.eval_shape(lambda: jl.path(X, y, **penalties).status).shape

    assert lanes(FRAME, l2=pd.Series({"weak": 0.1, "strong": 1.0})) == (2,)
    assert lanes(FRAME, l2=BY_FEATURE.reset_index(drop=True)) == (len(BY_FEATURE),)


@pytest.mark.parametrize("sweep", [jl.path, jl.cross_validate])
@pytest.mark.parametrize("name", ["l1", "l2"])
def test_a_series_that_may_be_of_features_or_of_fits_is_refused(sweep, name):
    for features, penalties in [
        (FRAME, BY_FEATURE[1:]),
        (FRAME, BY_FEATURE.to_frame()),
        (X, BY_FEATURE),
        (pd.DataFrame(X), BY_FEATURE.reset_index(drop=True)),
    ]:
        with pytest.raises(ValueError, match=f"index of `{name}`.*may name features or fits"):
            sweep(features, y, **{name: penalties})


def test_strengths_by_group_are_no_grid():
    with pytest.raises(ValueError, match="all groups share one strength"):
        jl.GroupLasso(pd.Series({"dose": 0.1, "site": 1.0}), ["dose", "dose", "site"])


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
