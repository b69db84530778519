"""`covariance`, `marginal_effects` and `diagnostics`, at the parameters of a float64 peer."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, softmax

import jaxlogit as jl

N, K = 200, 3


def assert_same_matrix(actual, expected):
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=1e-5)


def problem(model):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(N, 3))
    classes = getattr(model, "k", 2)
    y = (X @ rng.normal(size=(3, classes)) / 2 + rng.gumbel(size=(N, classes))).argmax(axis=1)
    X = X * [1, 1000, 0.01] + [0, 5000, 0]
    A = sm.add_constant(X)
    peer = (sm.Logit if classes == 2 else sm.MNLogit)(y, A)
    theta = peer.fit(disp=0).params
    params = jl.Params.from_vector(
        theta if classes == 2 else np.c_[np.zeros(4), theta] + 1e-3, model
    )
    groups = rng.integers(20, size=N)
    return SimpleNamespace(X=X, y=y, A=A, peer=peer, theta=theta, params=params, groups=groups)


@pytest.fixture(scope="module")
def binary():
    return problem(jl.Binary())


@pytest.fixture(scope="module")
def multiclass():
    return problem(jl.Softmax(K))


@pytest.fixture(params=["binary", "multiclass"])
def case(request):
    return request.getfixturevalue(request.param)


def covariance(case, **options):
    """Class by class, as statsmodels orders it. Unit weights let the tests share one program."""
    matrix = jl.covariance(case.params, case.X, case.y, **{"weights": np.ones(N)} | options)
    order = np.arange(len(matrix)).reshape(4, -1).T.ravel()
    return np.asarray(matrix)[np.ix_(order, order)]


def test_model_robust_and_clustered_errors_equal_statsmodels(case):
    def peer(**options):
        return case.peer.fit(disp=0, **options)._results.cov_params()

    robust = peer(cov_type="HC0")
    assert_same_matrix(covariance(case), peer())
    assert_same_matrix(covariance(case, kind="HC0"), robust)
    assert_same_matrix(covariance(case, kind="HC1"), robust * N / (N - len(robust)))
    for kind, corrected in [("model", True), ("HC0", False)]:
        expected = peer(
            cov_type="cluster", cov_kwds={"groups": case.groups, "use_correction": corrected}
        )
        labels = [f"site {group}" for group in case.groups]
        assert_same_matrix(covariance(case, kind=kind, clusters=labels), expected)


def test_hc3_is_the_one_step_jackknife(case):
    theta = case.theta.ravel(order="F")
    information, steps = -case.peer.hessian(theta), []
    logits = np.c_[np.zeros(N), case.A @ case.theta]
    for row, p, label in zip(case.A, softmax(logits, axis=1)[:, 1:], case.y, strict=True):
        own = np.kron(np.diag(p) - np.outer(p, p), np.outer(row, row))
        score = np.kron(np.eye(len(p) + 1)[label, 1:] - p, row)
        steps.append(np.linalg.solve(information - own, score))
    assert_same_matrix(covariance(case, kind="HC3"), np.transpose(steps) @ steps)


def test_frequency_weights_equal_repeats_in_every_sandwich(binary):
    rows = np.sort(np.random.default_rng(0).integers(N, size=N))
    params = jl.Params.from_vector(sm.Logit(binary.y[rows], binary.A[rows]).fit(disp=0).params)
    repeated = SimpleNamespace(params=params, X=binary.X[rows], y=binary.y[rows])
    weighted = SimpleNamespace(params=params, X=binary.X, y=binary.y)
    counts = np.bincount(rows, minlength=N)
    for kind in ("HC0", "HC1", "HC3"):
        expected = covariance(repeated, kind=kind)
        assert_same_matrix(covariance(weighted, kind=kind, weights=counts), expected)
    expected = covariance(repeated, clusters=binary.groups[rows])
    assert_same_matrix(covariance(weighted, clusters=binary.groups, weights=counts), expected)


def test_marginal_effects_equal_statsmodels(case):
    effects = jl.marginal_effects(case.params, case.X, case.y, weights=np.ones(N), names=[*"abc"])
    peer = case.peer.fit(disp=0).get_margeff()
    np.testing.assert_allclose(effects.se, peer.margeff_se, rtol=2e-5)
    np.testing.assert_allclose(effects.z, peer.margeff / peer.margeff_se, rtol=2e-5, atol=1e-5)
    assert effects.names == ("a", "b", "c")
    assert str(effects).startswith("Average marginal effects, with model-based")


def test_leverage_and_residuals_of_grouped_data(binary):
    rng = np.random.default_rng(2)
    trials = rng.integers(1, 9, N)
    successes = rng.binomial(trials, expit(binary.A @ binary.theta))
    peer = sm.GLM(np.c_[successes, trials - successes], binary.A, sm.families.Binomial())
    peer = peer.fit(tol=1e-14)
    fit = jl.Params.from_vector(peer.params), binary.X, successes / trials
    rows = jl.diagnostics(*fit, weights=trials)
    np.testing.assert_allclose(rows.leverage, peer.get_influence().hat_matrix_diag, rtol=2e-5)
    np.testing.assert_allclose(rows.pearson, peer.resid_pearson, atol=1e-5)
    np.testing.assert_allclose(rows.deviance, peer.resid_deviance, atol=1e-5)


def test_softmax_diagnostics(multiclass):
    rows = jl.diagnostics(multiclass.params, multiclass.X, multiclass.y, weights=np.ones(N))
    p, labels = multiclass.peer.fit(disp=0).predict(), np.eye(K)[multiclass.y]
    assert rows.leverage.sum() == pytest.approx(4 * (K - 1), rel=1e-5)
    np.testing.assert_allclose(rows.pearson, (labels - p) / np.sqrt(p), rtol=2e-5)
    np.testing.assert_allclose(rows.deviance**2, -2 * np.log(p[labels > 0]), rtol=2e-5)


def test_an_aliased_column_hands_its_coefficient_to_the_earlier_one(binary):
    X = np.c_[binary.X[:, :2], 2 * binary.X[:, 0]]
    peer = sm.Logit(binary.y, binary.A[:, :3]).fit(disp=0)
    intercept, first, second = peer.params
    params = jl.Params.from_vector([intercept, first / 2, second, first / 4])
    effects = jl.marginal_effects(params, X, binary.y, weights=np.ones(N))
    np.testing.assert_allclose(effects.coef, [*peer.get_margeff().margeff, np.nan], rtol=2e-5)
    np.testing.assert_allclose(effects.se, [*peer.get_margeff().margeff_se, np.nan], rtol=2e-5)


def test_a_sandwich_gives_no_confident_error_for_a_separating_column(binary):
    dummy = (binary.y == 1) & (binary.groups < 3)
    peer = sm.Logit(binary.y[~dummy], binary.A[~dummy, :3]).fit(disp=0, cov_type="HC0")
    fit = jl.Params.from_vector([*peer.params, 12.0]), np.c_[binary.X[:, :2], dummy], binary.y
    with pytest.warns(jl.SeparationWarning, match="along column 2, so"):
        matrix = jl.covariance(*fit, weights=np.ones(N), kind="HC0")
    assert_same_matrix(matrix[:3, :3], peer.cov_params())
    assert np.isnan(matrix[3]).all()
    with pytest.warns(jl.SeparationWarning):
        effects = jl.marginal_effects(*fit, weights=np.ones(N))
    assert effects.separated.tolist() == [False, False, True]


def test_bad_input_names_the_cause(binary):
    params, X, y = binary.params, binary.X, binary.y
    with pytest.raises(ValueError, match="has 2 columns, but the parameters are for 3"):
        jl.covariance(params, X[:, :2], y)
    with pytest.raises(ValueError, match="`fit_intercept` is false"):
        jl.covariance(params, X, y, fit_intercept=False)
    with pytest.raises(ValueError, match="`params` holds NaN"):
        jl.covariance(jl.Params(params.coef, np.nan), X, y)
    with pytest.raises(ValueError, match="`weights` is -1 at row 0"):
        jl.covariance(params, X, y, weights=-np.ones(N))


@pytest.mark.slow
def test_an_invalid_table_adds_nothing_to_the_gradient_of_shared_weights():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 1)), np.float32(rng.random(60) < 0.5)

    def total(scale, labels):
        tables = jax.vmap(lambda y: jl.infer(X, y, weights=1 + scale * X[:, 0] ** 2))(labels)
        return jax.numpy.where(tables.result.converged, tables.se[:, 1], 0).sum()

    slope = jax.jit(jax.grad(total))
    of_both, of_one = (slope(1.0, np.stack([y, y * other])) for other in (1, np.nan))
    assert of_both < 0 and of_one == pytest.approx(float(of_both) / 2, rel=1e-4)
