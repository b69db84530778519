"""`laplace` and `loo_logits` with a `Quadratic`: against mgcv, lme4 and float64 NumPy.

The figures are those of mgcv 1.9-4 and lme4 2.0-6 on the data of `smooths.py`, where `B` and `S`
are `p_spline(20)`, `g` is `factor(GROUP)`, and `yg` is `GROUPED_Y`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
from inference.smooths import DOSE, GROUP, GROUPED_Y, Y, exact_laplace, p_spline
from problems import D, K, N, simulate
from scipy.special import log_softmax

import jaxlogit as jl

B, S = p_spline(20)
MEMBERS = np.eye(40)[GROUP]
SUM = {"reduction": "sum"}
BASIS = {"fit_intercept": False, **SUM}


def posterior(X, y, model=None, **options):
    return jl.laplace(jl.fit(X, y, model=model, **options).params, X, y, **options)


def smooth(strength):
    return posterior(B, Y, penalty=jl.Quadratic(strength * S), **BASIS)


def best_logarithm(evidence):
    found = scipy.optimize.minimize_scalar(lambda a: -float(evidence(np.exp(a))), (0.0, 1.0))
    return np.exp(found.x), -found.fun


def test_the_evidence_is_the_reml_score_of_mgcv(dtype):
    # gam(y ~ B - 1, binomial, paraPen = list(B = list(S, sp = sp)), method = "REML")$gcv.ubre
    for strength, score in [(0.1, 394.9167814), (10, 380.7605855), (1000, 387.9690363)]:
        assert abs(smooth(strength).log_evidence + score) < (2e-4 if dtype == np.float32 else 1e-6)


def test_the_chosen_strength_and_the_band_are_those_of_mgcv():
    # m <- gam(y ~ B - 1, binomial, paraPen = list(B = list(S)), method = "REML"); m$sp
    slope = jax.jit(jax.grad(lambda log_strength: smooth(jnp.exp(log_strength)).log_evidence))
    strength = np.exp(scipy.optimize.brentq(lambda a: slope(np.float32(a)), 0, 8, xtol=1e-5))
    np.testing.assert_allclose(strength, 42.46821535, rtol=2e-3)
    # predict(m, se.fit = TRUE)
    found = smooth(42.46821535)
    logits, se = jl.logits(found.params, B[:3]), np.sqrt(found.logit_variance(B[:3]))
    np.testing.assert_allclose(logits, [1.1829971287, 1.2133615350, 0.2643211656], atol=1e-5)
    np.testing.assert_allclose(se, [0.2080337514, 0.2341265149, 0.1591965640], rtol=1e-5)


@pytest.mark.slow
def test_the_variance_of_a_random_intercept_against_lme4_and_mgcv(x64):
    def given(fixed, variance):
        options = {"l2": 1 / variance, "offset": fixed[0] + fixed[1] * DOSE, **BASIS}
        return posterior(MEMBERS, GROUPED_Y, **options).log_evidence

    # m <- glmer(yg ~ dose + (1 | g), family = binomial); fixef(m); VarCorr(m); logLik(m)
    loss = jax.jit(jax.value_and_grad(lambda a: -given(a[:2], jnp.exp(a[2]))))
    best = scipy.optimize.minimize(loss, np.zeros(3), jac=True)
    found = [*best.x[:2], np.exp(best.x[2]), -best.fun]
    np.testing.assert_allclose(found, [-0.4554715, 1.1103006, 0.9645130, -383.7968756], atol=2e-5)

    def joint(variance):
        precision = jl.Quadratic(np.diag(np.r_[0, np.ones(40)]) / variance)
        return posterior(np.c_[DOSE, MEMBERS], GROUPED_Y, penalty=precision, **SUM)

    # gam(yg ~ dose + s(g, bs = "re"), binomial, method = "REML"), whose variance is 1 / sp
    found = best_logarithm(lambda variance: joint(variance).log_evidence)
    np.testing.assert_allclose(found, [1.012356468, -384.8366276], atol=1e-5)
    fixed = joint(found[0]).params.to_vector()[:2]
    np.testing.assert_allclose(fixed, [-0.4366119559, 1.062373512], atol=1e-5)
    # The joint mode is what glmer reports under nAGQ = 0, at the variance that it finds.
    found = joint(0.9637390349).params.to_vector()[:2]
    np.testing.assert_allclose(found, [-0.4350679699, 1.058554097], atol=1e-6)


def test_random_intercepts_alone_have_the_likelihood_of_lme4():
    # m <- glmer(yg ~ 0 + (1 | g), family = binomial); VarCorr(m); logLik(m)
    def evidence(variance):
        members = scipy.sparse.csr_array(MEMBERS)
        return posterior(members, GROUPED_Y, l2=1 / variance, **BASIS).log_evidence

    below, at, above = (evidence(0.9243837802 * factor) for factor in (0.95, 1, 1.05))
    assert abs(at + 389.9912313) < 2e-4 and at > max(below, above)


@pytest.mark.parametrize("stored", [np.float64, np.float32])
@pytest.mark.parametrize("strength", [0.013, 1.3e4, 1.3e9])
def test_any_strength_keeps_its_digits_and_its_null_space(strength, stored):
    found = posterior(B, Y, penalty=jl.Quadratic(stored(strength) * S.astype(stored)), **BASIS)
    _, covariance, evidence = exact_laplace(B, Y, strength * S, 2)
    assert abs(found.log_evidence - evidence) < 1e-3
    np.testing.assert_allclose(found.covariance[1:, 1:], covariance, atol=1e-4 * covariance.max())


def test_a_weak_ridge_fills_the_null_space_of_a_strong_penalty():
    found = posterior(B, Y, l2=1e-3, penalty=jl.Quadratic(1e5 * S), **BASIS)
    evidence = exact_laplace(B, Y, 1e5 * S + 1e-3 * np.eye(20), 0)[2]
    assert abs(found.log_evidence - evidence) < 1e-3


@pytest.mark.slow_except("float32-True")
@pytest.mark.parametrize("standardize", [False, True])
def test_two_smooths_beside_other_columns_under_a_mean(dtype, standardize):
    (first, rough), (second, _) = p_spline(8), p_spline(8, DOSE[::-1])
    X = np.c_[first[:, 1:], second[:, 1:], 30 * np.sin(GROUP) + 100, GROUP % 2]
    matrix = scipy.linalg.block_diag(1e3 * rough[1:, 1:], 1e-3 * rough[1:, 1:], 0, 0)
    l2, weights = np.r_[np.zeros(15), 0.01], 1 + np.arange(600) % 2
    options = {"l2": l2, "weights": weights, "standardize": standardize}
    found = posterior(X, Y, penalty=jl.Quadratic(matrix), **options)
    rows = np.repeat(np.arange(600), weights)
    units = X[rows].std(axis=0) if standardize else np.ones(16)
    precision = scipy.linalg.block_diag(0, 900 * (matrix + np.diag(l2)) * np.outer(units, units))
    _, covariance, evidence = exact_laplace(np.c_[np.ones(900), X[rows]], Y[rows], precision, 4)
    close = 1e-3 if dtype == np.float32 else 1e-7
    assert abs(found.log_evidence - evidence) < close
    np.testing.assert_allclose(found.covariance, covariance, atol=close * covariance.max())


@pytest.mark.slow
def test_derivatives_in_the_data_under_standardize():
    X, y = simulate()

    def evidence(a):
        options = {"weights": 1 + a[0] * (1 + np.cos(np.arange(N))), "standardize": True, **SUM}
        penalty = jl.Quadratic(p_spline(D)[1])
        return posterior(X * (1 + a[1] * np.arange(D)), y, penalty=penalty, **options).log_evidence

    at = np.array([0.2, 0.1])
    found = jax.grad(evidence)(at)
    with jax.enable_x64(True):
        expected = np.array([evidence(at + m) - evidence(at - m) for m in 1e-4 * np.eye(2)]) / 2e-4
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_standardize_is_a_prior_by_each_columns_variance():
    X, y = simulate()
    X = X * [1, 100, 0.01, 1, 1] + 2
    found = posterior(X, y, l2=0.05, standardize=True)
    precision = np.diag(np.r_[0, N * 0.05 * X.var(axis=0)])
    _, covariance, evidence = exact_laplace(np.c_[np.ones(N), X], y, precision, 1)
    assert abs(found.log_evidence - evidence) < 1e-3
    np.testing.assert_allclose(np.diag(found.covariance), np.diag(covariance), rtol=1e-3)


def test_softmax_keeps_the_prior_of_what_its_classes_share():
    X, y = simulate(jl.Softmax(K))
    differences = np.diff(np.eye(D), axis=0)
    matrix = 20 * differences.T @ differences
    found = posterior(X, y, jl.Softmax(K), penalty=jl.Quadratic(matrix), **SUM)
    A, theta = np.c_[np.ones(N), X], np.asarray(found.params.to_vector(), float)
    log_p, one = log_softmax(A @ theta, axis=1), scipy.linalg.block_diag(0, matrix)
    rows = np.exp(log_p)[:, :, None] * (np.eye(K) - np.exp(log_p)[:, None, :])
    hessian = np.einsum("ni,nj,nab->iajb", A, A, rows).reshape(theta.size, -1)
    hessian += np.kron(one, np.eye(K))
    # Where the prior is flat, the classes sum to zero.
    basis = scipy.linalg.null_space(np.kron(scipy.linalg.null_space(one).T, np.ones(K)))
    hessian = basis.T @ hessian @ basis
    covariance = basis @ np.linalg.inv(hessian) @ basis.T
    np.testing.assert_allclose(found.covariance, covariance, atol=1e-4 * covariance.max())
    evidence = log_p[np.arange(N), y].sum() - np.sum(theta * (one @ theta)) / 2
    evidence += K * np.log(np.linalg.eigvalsh(one)[2:] / (2 * np.pi)).sum() / 2
    evidence -= np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    assert abs(found.log_evidence - evidence) < 1e-3
    centred = np.kron(A[:4], np.eye(K) - 1 / K)
    expected = np.diag(centred @ covariance @ centred.T).reshape(4, K)
    np.testing.assert_allclose(found.logit_variance(X[:4]), expected, rtol=1e-4)


@pytest.mark.slow
def test_first_and_second_derivatives_under_jit_and_vmap():
    def evidence(a, find):
        # The last argument turns the null space.
        turned = S * (1 + a[1] * np.arange(20)) * (1 + a[1] * np.arange(20))[:, None]
        return find(jnp.exp(a[0]) * turned)

    def ours(a):
        return evidence(a, lambda m: posterior(B, Y, penalty=jl.Quadratic(m), **BASIS).log_evidence)

    def exact(a):
        with jax.enable_x64(True):
            return evidence(a, lambda m: exact_laplace(B, Y, np.asarray(m), 2)[2])

    points, (h, _) = np.array([[0.0, 0.0], [5.0, 0.02]]), 1e-3 * np.eye(2)
    slopes = jax.jit(jax.vmap(jax.grad(ours)))(points)
    expected = [[exact(a + m) - exact(a - m) for m in 1e-5 * np.eye(2)] for a in points]
    np.testing.assert_allclose(slopes, np.array(expected) / 2e-5, rtol=2e-3)
    bend = jax.jit(jax.hessian(lambda a: ours(jnp.stack([a, 0.02]))))(5.0)
    expected = exact(points[1] + h) - 2 * exact(points[1]) + exact(points[1] - h)
    np.testing.assert_allclose(bend, expected / 1e-6, rtol=5e-3)


@pytest.mark.parametrize("stored", [np.float64, np.float32])
def test_a_basis_beside_an_intercept_is_refused_with_the_remedy(stored):
    with pytest.raises(ValueError, match=r"improper.*pass `fit_intercept=False`"):
        posterior(B, Y, penalty=jl.Quadratic((1.3e4 * S).astype(stored)), **SUM)


@pytest.mark.slow_except("150")
@pytest.mark.parametrize("size", [130, 150, 200])
def test_a_null_space_that_rounding_has_blurred_is_refused(size):
    basis, matrix = p_spline(size)
    exact, rounded = 13.1 * matrix, (13.1 * matrix).astype(np.float32)
    with pytest.raises(ValueError, match=r"null space is unclear.*float64 NumPy"):
        posterior(basis, Y, penalty=jl.Quadratic(rounded), **BASIS)
    found = posterior(basis, Y, penalty=jl.Quadratic(exact), **BASIS)
    assert abs(found.log_evidence - exact_laplace(basis, Y, exact, 2)[2]) < 1e-3
    # Beside a ridge, the rank does not matter.
    found = posterior(basis, Y, l2=1.0, penalty=jl.Quadratic(rounded), **BASIS)
    assert abs(found.log_evidence - exact_laplace(basis, Y, exact + np.eye(size), 0)[2]) < 1e-3


@pytest.mark.slow
def test_a_blurred_null_space_gives_nan_if_traced():
    basis, matrix = p_spline(150)

    def evidence(strength):
        return posterior(basis, Y, penalty=jl.Quadratic(strength * matrix), **BASIS).log_evidence

    assert np.isnan(jax.jit(jax.value_and_grad(evidence))(13.1)).all()


def test_other_penalties_are_refused():
    params, groups = smooth(10.0).params, jl.GroupLasso(0.1, np.arange(20) // 2)
    with pytest.raises(TypeError, match="must be a `Quadratic`, not a GroupLasso"):
        jl.laplace(params, B, Y, penalty=groups)
    with pytest.raises(ValueError, match="needs a smooth `penalty`"):
        jl.loo_logits(params, B, Y, penalty=groups)
    for function in (jl.laplace, jl.loo_logits):
        with pytest.raises(ValueError, match=r"not the optimum.*`reduction`"):
            function(params, B, Y, penalty=jl.Quadratic(10 * S), fit_intercept=False)


@dataclass(frozen=True)
class Cauchy(jl.Penalty):
    """It is not convex, and it ties the classes together."""

    strength: float

    def value(self, coef):
        return self.strength * jnp.log1p(4 * (coef**2).reshape(len(coef), -1).sum(axis=1)).sum()


LEFT_OUT = {
    "spline": ((B, Y), None, {"penalty": jl.Quadratic(0.01 * S)}),
    "stiff": ((B, Y), None, {"penalty": jl.Quadratic(1e8 * S), **BASIS}),
    "own": (simulate(), None, {"penalty": Cauchy(0.01), "l1": 0.01}),
    "softmax": (simulate(jl.Softmax(K)), jl.Softmax(K), {"penalty": Cauchy(2.0), **SUM}),
    "one-vs-all": (simulate(jl.Softmax(K)), jl.OneVsAll(K), {"penalty": Cauchy(0.01)}),
}


@pytest.mark.slow_except("spline")
@pytest.mark.parametrize("case", LEFT_OUT)
def test_left_out_logits_against_refits(case):
    (X, y), model, options = LEFT_OUT[case]
    params = jl.fit(X, y, model=model, **options).params
    found, own = jl.loo_logits(params, X, y, **options)[:6], jl.logits(params, X)[:6]
    fits = (jl.fit(X, y, model=model, weights=w, **options) for w in 1 - np.eye(6, len(y)))
    expected = np.array([jl.logits(fit.params, X[row]) for row, fit in enumerate(fits)])
    assert np.abs(found - expected).max() < 0.03 * np.abs(own - expected).max()
