"""Columns in another order are refused, wherever their names can be known."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference

import jaxlogit as jl
from jaxlogit import metrics, plot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
NAMES, OTHER_ORDER = ["age", "dose", "weight"], ["age", "weight", "dose"]
X = RNG.normal(size=(80, 3))
Y = RNG.logistic(size=80) < X @ [0.3, 1.0, -0.7]
FRAME = pd.DataFrame(X, columns=NAMES)
SWAPPED = FRAME[OTHER_ORDER]
MISMATCH = "'weight' at position 1, where .* has 'dose'"


@pytest.fixture(scope="module")
def params():
    return jl.fit(FRAME, Y).params


def from_a_file(folder, params, **keywords):
    jl.save(folder / "model.npz", params, **keywords)
    return jl.load(folder / "model.npz")


SOURCES = {
    "polars": lambda _: jl.fit(pl.DataFrame(X, NAMES), Y).params,
    "path": lambda _: jl.path(FRAME, Y, l2=[0.1, 1]).params,
    "a lane": lambda _: jl.path(FRAME, Y, l2=[0.1, 1])[1].params,
    "the refit": lambda _: jl.cross_validate(FRAME, Y, l2=[0.1], folds=2).result.params,
    "a fold": lambda _: jl.cross_validate(FRAME, Y, l2=[0.1], folds=2).fits[0, 1].params,
    "bootstrap": lambda _: jl.bootstrap(jax.random.key(0), FRAME, Y, n_resamples=2)[0].params,
    "infer": lambda _: jl.infer(FRAME, Y).result.params,
    "infer's names": lambda _: jl.infer(X, Y, names=NAMES).result.params,
    "stream": lambda _: jl.fit_stream(lambda: [(X[:9], Y[:9]), (FRAME[9:], Y[9:])]).params,
    "normal_equation": lambda _: jl.normal_equation(FRAME, Y),
    "saved": lambda folder: from_a_file(folder, jl.fit(FRAME, Y).params),
    "given": lambda folder: from_a_file(folder, jl.fit(X, Y).params, feature_names=NAMES),
    "pickled": lambda _: pickle.loads(pickle.dumps(jl.fit(FRAME, Y))).params,
    "copied": lambda _: copy.deepcopy(jl.fit(FRAME, Y).params),
}


@pytest.mark.parametrize("source", SOURCES)
def test_parameters_know_their_columns(source, tmp_path):
    params = SOURCES[source](tmp_path)
    with pytest.raises(ValueError, match=rf"{MISMATCH}.*params\.feature_names"):
        jl.logits(params, SWAPPED)
    wanted = np.asarray(params.coef) @ X.T + np.asarray(params.intercept)[..., None]
    np.testing.assert_allclose(jl.logits(params, SWAPPED[params.feature_names]), wanted, atol=1e-5)


USES = {
    "predict": lambda params, X: jl.predict(params, X),
    "predict_proba": lambda params, X: jl.predict_proba(params, X),
    "polars": lambda params, X: jl.predict_log_proba(params, pl.DataFrame(X.to_dict("list"))),
    "one row": lambda params, X: jl.logits(params, X.iloc[0]),
    "nll": lambda params, X: jl.nll(params, X, Y),
    "loss of one row": lambda params, X: jl.loss(params, X.iloc[0], 1),
    "jit": lambda params, X: jax.jit(lambda l2: jl.loss(params, X, Y, l2=l2))(0.1),
    "covariance": lambda params, X: jl.covariance(params, X, Y),
    "marginal_effects": lambda params, X: jl.marginal_effects(params, X, Y),
    "diagnostics": lambda params, X: jl.diagnostics(params, X, Y),
    "loo_logits": lambda params, X: jl.loo_logits(params, X, Y),
    "init": lambda params, X: jl.fit(X, Y, init=params),
    "init of a path": lambda params, X: jl.path(X, Y, l2=[1.0], init=params),
    "init of a stream": lambda params, X: jl.fit_stream(lambda: [(X, Y)], init=params),
    "history": lambda _, X: jl.fit(FRAME, Y, history=lambda params: jl.nll(params, X, Y)),
    "a series": lambda _, X: jl.logits(jl.Params(pd.Series(1.0, NAMES), 0.0), X),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_refuses_another_order(params, use):
    with pytest.raises(ValueError, match=MISMATCH):
        USES[use](params, SWAPPED)


def test_a_fit_under_jit_knows_its_columns_there():
    with pytest.raises(ValueError, match=MISMATCH):
        jax.eval_shape(lambda l2: jl.logits(jl.fit(FRAME, Y, l2=l2).params, SWAPPED), 0.1)


@pytest.mark.parametrize("names", [list("uvw"), ["age", "mg", "weight"], [0, 1, 2]])
def test_other_names_go_by_position_with_a_warning(params, names):
    with pytest.warns(UserWarning, match="by position") as told:
        found = jl.nll(params, pd.DataFrame(X, columns=names), Y)
    assert found == pytest.approx(reference.objective(params, X, Y), rel=1e-6)
    assert [warning.filename for warning in told] == [__file__]


def test_a_moved_name_is_refused_and_numbers_are_names(params):
    with pytest.raises(ValueError, match="'weight' at position 1"):
        jl.logits(params, pd.DataFrame(X, columns=["years", "weight", "mg"]))
    numbered = jl.fit(pd.DataFrame(X), Y).params
    with pytest.raises(ValueError, match="would not match"):
        jl.logits(numbered, pd.DataFrame(X)[[2, 1, 0]])
    with pytest.warns(UserWarning, match="by position"):
        jl.logits(numbered, pd.DataFrame(X, columns=[1, 2, 3]))


def test_names_are_no_part_of_the_tree_or_the_fields(params):
    plain, swapped = jl.fit(X, Y).params, jl.fit(SWAPPED, Y).params
    assert jax.tree.structure(params) == jax.tree.structure(plain)
    assert not jax.tree.map(np.subtract, params, plain).coef.any()
    assert len(dataclasses.astuple(params)) == 3 and repr(params) == repr(plain)
    assert jl.Params(**vars(params)).feature_names is None is plain.feature_names
    # A compiled program must not hand its first caller's names to the next.
    same = jax.jit(lambda params: params)
    assert same(params).feature_names is same(swapped).feature_names is None
    np.testing.assert_array_equal(jl.logits(params, X), jl.logits(plain, FRAME))


def test_plots_refuse_another_order():
    with pytest.raises(ValueError, match="would not match"):
        plot.decision_boundary(jl.fit(FRAME[NAMES[1:]], Y).params, SWAPPED[OTHER_ORDER[1:]], Y)
    with pytest.raises(ValueError, match="another order"):
        plot.coefficient_path([0.1, 1], jl.path(FRAME, Y, l2=[0.1, 1]), names=OTHER_ORDER)


def test_lists_of_names_in_another_order(params, tmp_path):
    with pytest.raises(ValueError, match="`names` has the names of `X` in another order"):
        jl.infer(FRAME, Y, names=OTHER_ORDER)
    with pytest.raises(ValueError, match=r"`feature_names` has the names .* another order"):
        from_a_file(tmp_path, params, feature_names=OTHER_ORDER)
    assert from_a_file(tmp_path, params, feature_names=list("uvw")).feature_names == list("uvw")


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_a_frame_of_penalties(library):
    grid = library.DataFrame({"age": [0.0, 1.0], "weight": [9.0, 1.0], "dose": [0.1, 1.0]})
    for call, name in [(jl.path, "l2"), (jl.path, "l1"), (jl.cross_validate, "l2")]:
        with pytest.raises(ValueError, match=rf"{MISMATCH}.*{name}\[X\.columns\]"):
            call(FRAME, Y, **{name: grid})
    with pytest.raises(ValueError, match=r"`l1` has .* where `l2` has"):
        jl.path(X, Y, l2=grid[NAMES], l1=grid)
    fits = jl.path(FRAME, Y, l2=grid[NAMES])
    assert reference.true_gap(fits[0].params, X, Y, l2=np.array([0, 0.1, 9])) < 1e-6


def test_a_series_of_penalties_is_checked_against_whatever_has_names(params):
    right, wrong = pd.Series(0.1, NAMES), pd.Series(0.1, OTHER_ORDER)
    for call in [
        lambda: jl.loss(params, X, Y, l2=wrong),
        lambda: jl.loo_logits(params, X, Y, l2=wrong),
        lambda: jl.fit(X, Y, bounds=(-right, wrong)),
        lambda: jl.fit_stream(lambda: [(FRAME, Y)], l1=wrong),
    ]:
        with pytest.raises(ValueError, match=MISMATCH):
            call()
    with pytest.warns(UserWarning, match="each of its rows is one fit"):
        jl.path(FRAME, Y, l2=right)


def test_the_columns_of_labels():
    labels = pd.DataFrame({"cough": Y, "fever": X[:, 0] + RNG.logistic(size=80) > 0})
    other, model = labels[["fever", "cough"]], jl.OneVsAll(2, multilabel=True)
    params = jl.fit(X, labels, model=model, l2=0.1).params
    for call in [
        lambda: jl.nll(params, X, other),
        lambda: jl.logits(params, X, offset=other),
        lambda: jl.predict(params, X, threshold=other.mean()),
        lambda: jl.fit(X, labels, model=model, offset=other),
        lambda: jl.fit_stream(lambda: [(X, labels), (X, other)], model=model),
        lambda: metrics.accuracy_score(labels, other),
        lambda: metrics.roc_auc_score(labels, other),
    ]:
        with pytest.raises(ValueError, match="in another order"):
            call()
