"""Columns in another order are refused, wherever their names can be known."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import optax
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
    "device_get": lambda _: jax.device_get(jl.fit(FRAME, Y)).params,
    "through jit": lambda _: jax.jit(lambda params: params)(jl.fit(FRAME, Y).params),
    "stacked": lambda _: jax.tree.map(lambda a: np.stack([a, a]), jl.fit(FRAME, Y).params),
    "from init": lambda _: jl.fit(X, Y, init=jl.fit(FRAME, Y).params).params,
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
def test_other_names_are_refused(params, names):
    other = pd.DataFrame(X, columns=names)
    with pytest.raises(ValueError, match=r"would not match.*to_numpy"):
        jl.nll(params, other, Y)
    assert jl.nll(params, other.to_numpy(), Y) == pytest.approx(reference.objective(params, X, Y))


def test_numbers_are_names():
    with pytest.raises(ValueError, match="would not match"):
        jl.logits(jl.fit(pd.DataFrame(X), Y).params, pd.DataFrame(X)[[2, 1, 0]])


@pytest.mark.core
def test_a_compiled_program_hands_each_caller_its_own_names(params):
    same = jax.jit(lambda params: params)
    for names in (NAMES, OTHER_ORDER, None):
        assert same(dataclasses.replace(params, feature_names=names)).feature_names == names
    for classes in ([0, 1], [False, True]):
        assert str(same(dataclasses.replace(params, classes=classes)).classes) == str(classes)
    bare = jl.Params(params.coef, params.intercept, params.model)
    np.testing.assert_array_equal(
        jl.logits(params, X), jl.logits(bare, FRAME.set_axis(list("uvw"), axis=1))
    )


def test_a_scan_carries_named_parameters(params):
    def refit(before, l2):
        after = jl.fit(X, Y, l2=l2, init=before, solver=jl.GradientDescent(1.0), tol=0, max_iter=99)
        return after.params, None

    last = jax.lax.scan(refit, params, np.float32([1, 0.1]))[0]
    assert last.feature_names == NAMES and reference.true_gap(last, X, Y, l2=0.1) < 1e-6


def test_a_mask_for_optax_needs_no_names():
    frozen = optax.masked(optax.set_to_zero(), jl.Params(False, True))
    solver = optax.chain(optax.sgd(0.1), frozen)
    params = jl.fit(FRAME, Y, offset=X[:, 0], solver=solver, tol=0, max_iter=3).params
    assert params.intercept == 0 and params.coef.all() and params.has_offset


OFFSET = X[:, 0] / 2
WITH_OFFSET = {
    "fit": lambda _: jl.fit(X, Y, offset=OFFSET).params,
    "path": lambda _: jl.path(X, Y, l2=[0.1, 1], offset=OFFSET)[0].params,
    "stream": lambda _: jl.fit_stream(lambda: [(X, Y, None, OFFSET)]).params,
    "saved": lambda folder: from_a_file(folder, jl.fit(X, Y, offset=OFFSET).params),
    "pickled": lambda _: pickle.loads(pickle.dumps(jl.fit(X, Y, offset=OFFSET).params)),
}


@pytest.mark.parametrize("source", WITH_OFFSET)
def test_a_forgotten_offset_is_refused(source, tmp_path):
    params = WITH_OFFSET[source](tmp_path)
    for use in (jl.logits, jl.predict, jl.predict_proba, jax.jit(jl.predict_log_proba)):
        with pytest.raises(ValueError, match=r"fitted with an offset.*`offset=0`"):
            use(params, X)
    for use in (jl.nll, jl.loss, jl.covariance, jl.diagnostics, jl.loo_logits):
        with pytest.raises(ValueError, match="fitted with an offset"):
            use(params, X, Y)
    wanted = X @ np.asarray(params.coef) + float(params.intercept)
    np.testing.assert_allclose(jl.logits(params, X, offset=0), wanted, atol=1e-5)
    np.testing.assert_allclose(jl.logits(params, X, offset=OFFSET), wanted + OFFSET, atol=1e-5)
    assert jl.nll(params, X, Y, offset=0) == pytest.approx(reference.objective(params, X, Y))


@pytest.mark.core
def test_an_offset_of_0_means_none():
    assert not jl.fit(X, Y, offset=0).params.has_offset
    params = jl.Params(np.eye(3), np.zeros(3), jl.Softmax(3), has_offset=True)
    for logits in (jl.logits, jax.jit(jl.logits)):
        np.testing.assert_allclose(logits(params, X, offset=0), X, atol=1e-6)
        np.testing.assert_allclose(logits(params, X[0], offset=0), X[0], atol=1e-6)
    assert jl.nll(params, X[0], 1, offset=0) == jl.nll(params, X[:1], [1], offset=0)


def test_a_boundary_is_drawn_at_an_offset_of_0():
    params = jl.Params(np.array([1.0, -1.0]), 0.0, has_offset=True)
    (line,) = [
        c
        for c in plot.decision_boundary(params, X[:, :2], Y).collections
        if getattr(c, "filled", True) is False
    ]
    np.testing.assert_allclose(*line.allsegs[0][0].T, atol=1e-5)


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


def test_a_series_of_penalties_goes_by_its_labels(params):
    l2 = np.array([0.01, 9.0, 0.3])
    other = pd.Series(l2, NAMES)[OTHER_ORDER]
    wanted = reference.objective(params, X, Y, l2=l2)
    assert jl.loss(params, X, Y, l2=other) == pytest.approx(wanted)
    for fit in (jl.fit(FRAME, Y, l2=other), jl.fit_stream(lambda: [(FRAME, Y)], l2=other)):
        assert reference.true_gap(fit.params, X, Y, l2=l2) < 1e-6
    bounded = jl.fit(FRAME, Y, bounds=(other, other)).params.coef
    np.testing.assert_allclose(bounded, l2, rtol=1e-6)
    with pytest.raises(ValueError, match=MISMATCH):
        jl.fit(X, Y, bounds=(-other[NAMES], other))
    with pytest.raises(ValueError, match="'AGE' at position 0"):
        jl.fit(FRAME, Y, l2=other.rename(str.upper))


def test_the_columns_of_labels(tmp_path):
    labels = pd.DataFrame({"cough": Y, "fever": X[:, 0] + RNG.logistic(size=80) > 0})
    other, model = labels[["fever", "cough"]], jl.OneVsAll(2, multilabel=True)
    params = from_a_file(tmp_path, jl.fit(X, labels, model=model, l2=0.1).params)
    for call in [
        lambda: jl.nll(params, X, other),
        lambda: jl.nll(params, X, other.set_axis(["fever", "rash"], axis=1)),
        lambda: jl.logits(params, X, offset=other),
        lambda: jl.predict(params, X, threshold=other.mean()),
        lambda: jl.fit(X, labels, model=model, offset=other),
        lambda: jl.fit_stream(lambda: [(X, labels), (X, other)], model=model),
        lambda: metrics.accuracy_score(labels, other),
        lambda: metrics.roc_auc_score(labels, other),
    ]:
        with pytest.raises(ValueError, match="in another order"):
            call()
