"""`reduction="sum"`: against float64 references, and against penalties divided by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse
from problems import MODELS, D, K, N, name, simulate
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl

SUM = {"reduction": "sum"}
PRIOR = {"l2": 2.0, "intercept_l2": 0.5, **SUM}
WEIGHTS = 0.5 * (np.arange(N) % 4)
TOTAL = WEIGHTS.sum()
X, Y = simulate()
ROUGHNESS = np.diff(np.eye(D), axis=0).T @ np.diff(np.eye(D), axis=0)
PENALTIES = {
    "l1": lambda s: {"l1": 4 * s, "l2": s, "standardize": True},
    "intercept": lambda s: {"l2": s * np.arange(D), "intercept_l2": 30 * s},
    "quadratic": lambda s: {"penalty": jl.Quadratic(20 * s * ROUGHNESS)},
    "groups": lambda s: {"penalty": jl.GroupLasso(6 * s, [0, 0, 1, 1, 2]), "l1": s},
    "firth": lambda s: {"l2": 3 * s, "firth": True},
}


def assert_same(found, expected, atol=2e-4):
    np.testing.assert_allclose(found.params.to_vector(), expected.params.to_vector(), atol=atol)


@pytest.mark.slow_except("*Binary*")
@pytest.mark.parametrize("model", MODELS, ids=name)
def test_the_optimum_and_its_loss(model, dtype):
    X, y = simulate(model)
    result = jl.fit(X, y, model=model, l2=5.0, weights=WEIGHTS, history=True, **SUM)
    options = {"l2": 5.0 / TOTAL, "weights": WEIGHTS}
    expected = TOTAL * reference.objective(result.params, X, y, **options)
    scale = y.var() if model == jl.Linear() else 1
    assert reference.true_gap(result.params, X, y, **options) < reference.allowed_gap(N, dtype)
    assert result.converged and result.gap <= scale * TOTAL * reference.allowed_gap(N, dtype)
    direct = jl.loss(result.params, X, y, l2=5.0, weights=WEIGHTS, **SUM)
    found = [result.loss, result.history[result.n_iter], direct]
    np.testing.assert_allclose(found, expected, rtol=10 * np.finfo(dtype).eps)


def test_it_is_the_objective_of_scikit_learn_with_class_weights():
    options = {"class_weight": {0: 1.0, 1: 3.0}}
    peer = LogisticRegression(C=0.05, tol=1e-10, **options).fit(X, Y, sample_weight=WEIGHTS)
    found = jl.fit(X, Y, l2=20.0, weights=WEIGHTS, **options, **SUM).params.to_vector()
    np.testing.assert_allclose(found, np.r_[peer.intercept_, peer.coef_[0]], atol=1e-4)


@pytest.mark.slow_except("groups")
@pytest.mark.parametrize("kind", PENALTIES)
def test_every_penalty_is_divided_by_the_total_weight(kind):
    summed = jl.fit(X, Y, weights=WEIGHTS, **PENALTIES[kind](1.0), **SUM)
    mean = jl.fit(X, Y, weights=WEIGHTS, **PENALTIES[kind](1 / TOTAL))
    assert_same(summed, mean)
    np.testing.assert_allclose(summed.loss, TOTAL * mean.loss, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["l1", "groups"])
def test_a_working_set_sees_the_divided_penalty(kind):
    X, y = simulate(n=200, d=3000)

    def fitted(strength, **options):
        groups = jl.GroupLasso(0.6 * strength, np.arange(3000) // 3)
        return jl.fit(X, y, **{"l1": strength} if kind == "l1" else {"penalty": groups}, **options)

    summed, mean = fitted(12.0, **SUM), fitted(12.0 / 200)
    assert 10 < np.count_nonzero(mean.params.coef) < 300
    np.testing.assert_allclose(summed.loss, 200 * mean.loss, rtol=3e-6)


@pytest.mark.slow
def test_each_label_has_its_own_total_weight():
    X, y = simulate(jl.Softmax(K))
    weights = np.column_stack([WEIGHTS, np.ones(N), np.zeros(N)])

    def fitted(weights):
        return jl.fit(X, y, model=jl.OneVsAll(K), weights=weights, l1=1.0, **PRIOR)

    each = [jl.fit(X, y == c, weights=weights[:, c], l1=1.0, **PRIOR) for c in range(K)]
    found = fitted(weights)
    expected = np.column_stack([one.params.to_vector() for one in each])
    np.testing.assert_allclose(found.params.to_vector(), expected, atol=2e-4)
    np.testing.assert_allclose(found.loss, sum(one.loss for one in each), rtol=1e-6)
    z = jl.logits(found.params, X)
    slopes = jax.grad(lambda weights: fitted(weights).loss)(weights)
    np.testing.assert_allclose(slopes, np.logaddexp(0, z) - np.eye(K)[y] * z, atol=1e-4)


def test_tol_and_gap_are_in_the_units_of_the_sum():
    steps = {"solver": jl.GradientDescent(0.5), "max_iter": 500}
    summed = jl.fit(X, Y, l2=5.0, tol=0.1, **steps, **SUM)
    mean = jl.fit(X, Y, l2=5.0 / N, tol=0.1 / N, **steps)
    assert summed.converged and summed.n_iter == mean.n_iter
    assert 1e-3 < N * reference.true_gap(summed.params, X, Y, l2=5.0 / N) <= summed.gap <= 0.1


@pytest.mark.parametrize("kind", ["ridge", pytest.param("groups", marks=pytest.mark.slow)])
def test_derivatives_in_the_weights_and_the_penalty(kind):
    def outputs(weights, strength):
        options = {"l2": strength} if kind == "ridge" else PENALTIES[kind](strength / 5)
        result = jl.fit(X, Y, weights=weights, **options, **SUM)
        return jnp.stack([result.loss, result.params.coef.sum()])

    weights, move = WEIGHTS + 0.5, np.cos(np.arange(N)) + 0.5
    by_weights, by_strength = jax.jacrev(outputs, (0, 1))(weights, 5.0)
    with jax.enable_x64(True):
        steps = [(1e-3 * move, 0), (0, 1e-3)]
        expected = [outputs(weights + w, 5.0 + s) - outputs(weights - w, 5.0 - s) for w, s in steps]
        expected = np.array(expected) / 2e-3
    np.testing.assert_allclose([by_weights @ move, by_strength], expected, rtol=2e-3)


@pytest.mark.slow
def test_unrolled_derivatives():
    def last(weights, reduction):
        total = weights.sum() if reduction == "mean" else 1.0
        result = jl.fit(
            X, Y, l2=5.0 / total, weights=weights, reduction=reduction, tol=0, max_iter=5,
            solver=jl.GradientDescent(0.5), derivative="unrolled", history=True,
        )  # fmt: skip
        return total * (result.loss + result.history[2])

    found, expected = (jax.value_and_grad(last)(WEIGHTS + 0.5, each) for each in ("sum", "mean"))
    np.testing.assert_allclose(np.r_[found], np.r_[expected], rtol=1e-4, atol=1e-5)


@pytest.mark.slow_except("Binary")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K), jl.Linear()], ids=name)
def test_no_rows_give_the_prior(model):
    rows = np.full((N, D), np.nan), np.full((N, *model.logit_shape), np.nan)
    options = {"weights": np.zeros(N), **PRIOR}
    result = jl.fit(*rows, model=model, **options)
    assert result.converged and result.loss == 0 and not result.params.to_vector().any()
    posterior = jl.laplace(result.params, *rows, **options)
    expected = np.diag(np.repeat([2] + [0.5] * D, result.params.intercept.size))
    np.testing.assert_allclose(posterior.covariance, expected, atol=1e-5)
    assert abs(posterior.log_evidence) < 1e-5
    ones = jax.tree.map(jnp.ones_like, result.params)
    assert jl.loss(ones, *rows, **options) == (2 * D + 0.5) / 2 * ones.intercept.size


def test_rows_arrive_under_jit_and_vmap():
    def after(count, intercept_l2):
        weights = 1.0 * (jnp.arange(N) < count)
        return jl.fit(X, Y, weights=weights, **PRIOR | {"intercept_l2": intercept_l2})

    counts, A = np.array([0, 1, 30, N, 0]), np.c_[np.ones(N), X]
    found = jax.jit(jax.vmap(after))(counts, np.array([0.5] * 4 + [0.0]))
    assert found.status.tolist() == [0] * 4 + [jl.Status.INVALID_INPUT]
    for count, theta in zip(counts[:4], np.asarray(found.params.to_vector(), float), strict=False):
        slope = A[:count].T @ (expit(A[:count] @ theta) - Y[:count]) + np.r_[0.5, [2] * D] * theta
        assert np.abs(slope).max() < 1e-4


def test_the_value_of_a_first_row():
    slopes = jax.grad(lambda w: jl.fit(X, Y, weights=w, **PRIOR).params.coef[0])(jnp.zeros(N))
    np.testing.assert_allclose(slopes, X[:, 0] * (Y - 0.5) / PRIOR["l2"], atol=1e-6)


def test_l1_max():
    expected = np.abs(X.T @ (WEIGHTS * (Y - np.average(Y, weights=WEIGHTS)))).max()
    np.testing.assert_allclose(jl.l1_max(X, Y, weights=WEIGHTS, **SUM), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["l1", "l2", "penalty"])
def test_automatic_grids_are_in_the_units_of_the_sum(kind):
    grid = {kind: jl.GroupLasso("auto", [0, 0, 1, 1, 2]) if kind == "penalty" else "auto"}
    options = {"weights": WEIGHTS, "n_penalties": 4, **grid}
    summed = jl.path(X, Y, intercept_l2=50.0, **options, **SUM)
    mean = jl.path(X, Y, intercept_l2=50.0 / TOTAL, **options)
    np.testing.assert_allclose(summed.grid, TOTAL * mean.grid, rtol=1e-4)
    assert_same(summed, mean)


def test_folds_keep_the_prior_and_their_scores_stay_means():
    cv = jl.cross_validate(X, Y, l2=[3.0, 30.0], folds=3, **SUM)
    for fold in range(3):
        out = np.asarray(cv.folds) == fold
        params = reference.optimum(X[~out], Y[~out], l2=30.0 / (~out).sum())
        assert abs(cv.scores[1, fold] - reference.objective(params, X[out], Y[out])) < 1e-5
    assert reference.true_gap(cv.result.params, X, Y, l2=float(cv.l2[cv.best]) / N) < 1e-6


@pytest.mark.slow
def test_resamples_keep_the_prior():
    key, draws = jax.random.key(0), {"n_resamples": 3, "clusters": np.arange(N) ** 2 // 4000}
    fits = jl.bootstrap(key, X, Y, l2=30.0, **draws, **SUM)
    for lane, w in enumerate(np.asarray(jl.bootstrap_weights(key, N, **draws))):
        assert reference.true_gap(fits[lane].params, X, Y, l2=30.0 / w.sum(), weights=w) < 1e-6


@pytest.mark.slow
def test_lanes_of_labels_with_their_own_weights_and_a_free_column():
    X, y = simulate(jl.Softmax(K), n=600, d=40)
    l2, key = np.r_[0, np.full(39, 30.0)], jax.random.key(0)
    options = {"model": jl.OneVsAll(K), "class_weight": "balanced"}
    summed = jl.bootstrap(key, X, y, n_resamples=40, l2=l2, **options, **SUM)
    weights = jl.bootstrap_weights(key, 600, n_resamples=40)[7]
    assert_same(summed[7], jl.fit(X, y, l2=l2 / 600, weights=weights, **options), atol=2e-3)


@pytest.mark.slow_except("dense")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_a_stream(form):
    def chunks():
        return ((form(X[part]), Y[part], WEIGHTS[part]) for part in np.split(np.arange(N), 4))

    result, options = jl.fit_stream(chunks, l2=30.0, **SUM), {"l2": 30 / TOTAL, "weights": WEIGHTS}
    assert reference.true_gap(result.params, X, Y, **options) < 1e-6
    expected = TOTAL * reference.objective(result.params, X, Y, **options)
    np.testing.assert_allclose(result.loss, expected, rtol=1e-6)


def test_a_row_that_is_left_out_takes_no_penalty_with_it():
    found = jl.loo_logits(jl.fit(X, Y, l2=40.0, **SUM).params, X, Y, l2=40.0, **SUM)
    for row in range(5):
        rest = reference.optimum(np.delete(X, row, 0), np.delete(Y, row), l2=40.0 / (N - 1))
        assert abs(found[row] - X[row] @ rest.coef - rest.intercept) < 1e-4


def test_a_weak_prior_does_not_hide_a_difference_that_float32_loses():
    rng = np.random.default_rng(0)
    start, length = rng.uniform(0, 1e7, 2000), rng.uniform(0, 4, 2000)
    X, y = np.c_[start, start + length], length + rng.logistic(size=2000) > 2
    with pytest.raises(ValueError, match="nearly cancel"):
        jl.fit(X, y, l2=2e6, weights=np.full(2000, 1e4), **SUM)


def test_refusals():
    with pytest.raises(ValueError, match="must be 'mean' or 'sum', not 'none'"):
        jl.fit(X, Y, reduction="none")
    with pytest.raises(ValueError, match="must be 'mean' or 'sum'"):
        jl.loss(jl.Params(np.zeros(D), 0.0), X, Y, reduction=None)
    for options in [{"l2": 1.0, **SUM}, PRIOR | {"reduction": "mean"}]:
        with pytest.raises(ValueError, match=r"all zero.*penalty on every parameter"):
            jl.fit(X, Y, weights=np.zeros(N), **options)
