"""`laplace`, against exact Gaussians, quadrature and a float64 Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from models.test_several_logits import Smoothed
from problems import D, K, N, simulate
from scipy.special import expit, logsumexp, softmax

import jaxlogit as jl

KEY = jax.random.key(0)


def posterior(X, y, model=None, **options):
    return jl.laplace(jl.fit(X, y, model=model, **options).params, X, y, **options)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def test_it_is_exact_for_a_linear_model(dtype):
    X, y = simulate(jl.Linear())
    X, l2, offset = X * [1, 10, 0.1, 1, 1] + 3, np.linspace(0.01, 0.1, D), np.sin(np.arange(N))
    found = posterior(X, y, jl.Linear(), l2=l2, intercept_l2=0.02, offset=offset)
    A, precision = with_ones(X), N * np.r_[0.02, l2]
    marginal = scipy.stats.multivariate_normal(offset, np.eye(N) + A / precision @ A.T)
    close = 1e-5 if dtype == np.float32 else 1e-9
    np.testing.assert_allclose(found.log_evidence, marginal.logpdf(y), rtol=close)
    expected = np.linalg.inv(A.T @ A + np.diag(precision))
    np.testing.assert_allclose(found.covariance, expected, atol=close * expected.max())


def test_the_evidence_and_the_predictive_agree_with_quadrature():
    X, y = simulate(d=1)
    X = 4 * X + 6
    found = posterior(X, y, l2=0.02)  # with a flat prior on the intercept
    mode, root = np.asarray(found.params.to_vector(), float), np.linalg.cholesky(found.covariance)
    steps = np.linspace(-8, 8, 161)
    grid = mode + np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) @ root.T
    z = grid @ with_ones(X).T
    log_joint = (y * z - np.logaddexp(0, z)).sum(axis=1)
    log_joint += scipy.stats.norm.logpdf(grid[:, 1], scale=(N * 0.02) ** -0.5)
    exact = logsumexp(log_joint) + np.log(0.1**2 * np.linalg.det(root))
    assert abs(found.log_evidence - exact) < 0.02  # the method's own error is of the order 1 / n
    new = np.array([[-30.0], [6.0], [12.0]])
    gaussian = softmax(-(((grid - mode) @ np.linalg.inv(root).T) ** 2).sum(axis=1) / 2)
    expected = gaussian @ expit(grid @ with_ones(new).T)
    np.testing.assert_allclose(found.predict_proba(new), expected, rtol=1e-3)
    np.testing.assert_allclose(found.predict_proba(new[1]), expected[1], rtol=1e-3)


@pytest.mark.slow_except("0.0-softmax")
@pytest.mark.parametrize("model", [jl.Softmax(K), Smoothed(K, 0.0)], ids=["softmax", "own"])
@pytest.mark.parametrize("intercept_l2", [0.0, 0.05])
def test_several_classes_against_a_float64_hessian(model, intercept_l2):
    X, y = simulate(jl.Softmax(K))
    X, y, weights = X + 1, y.astype(np.int32), 1.0 + np.arange(N) % 3
    found = posterior(X, y, model, l2=0.01, intercept_l2=intercept_l2, weights=weights)
    A, theta = with_ones(X), np.asarray(found.params.to_vector(), float)
    p, precision = softmax(A @ theta, axis=1), np.repeat(np.r_[intercept_l2, [0.01] * D], K)
    precision = precision * weights.sum()
    rows = p[:, :, None] * (np.eye(K) - p[:, None, :])
    hessian = np.einsum("n,ni,nj,nab->iajb", weights, A, A, rows).reshape(theta.size, -1)
    basis = np.eye(theta.size)
    if not intercept_l2:
        basis = scipy.linalg.null_space((np.arange(theta.size) < K)[None] * 1.0)
    hessian = basis.T @ (hessian + np.diag(precision)) @ basis
    covariance = basis @ np.linalg.inv(hessian) @ basis.T
    np.testing.assert_allclose(found.covariance, covariance, atol=1e-4 * covariance.max())
    held = precision > 0
    expected = weights @ np.log(p[np.arange(N), y])
    expected += scipy.stats.norm.logpdf(theta.ravel()[held], scale=precision[held] ** -0.5).sum()
    expected -= np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    np.testing.assert_allclose(found.log_evidence, expected, atol=1e-3)

    draws = found.sample(KEY, 20_000)
    spread = np.cov(np.asarray(draws.to_vector()).reshape(20_000, -1).T)
    np.testing.assert_allclose(spread, covariance, atol=0.04 * covariance.max())
    far = 5 * X[:4]
    by_draws = jl.predict_proba(draws, far).mean(axis=0)
    np.testing.assert_allclose(found.predict_proba(far, key=KEY), by_draws, atol=0.015)


@pytest.mark.slow
def test_the_gradient_of_the_evidence_under_jit_and_vmap():
    X, y = simulate()

    def evidence(log_l2, scale):
        return posterior(scale * X, y, l2=jnp.exp(log_l2), intercept_l2=0.01).log_evidence

    starts = np.log([[0.01] * D, np.linspace(0.001, 0.3, D)])
    by_l2, by_scale = jax.jit(jax.vmap(jax.grad(evidence, (0, 1)), (0, None)))(starts, 1.0)
    with jax.enable_x64(True):
        moves = 1e-3 * np.eye(D)
        for start, found in zip(starts, by_l2, strict=True):
            differences = [evidence(start + m, 1.0) - evidence(start - m, 1.0) for m in moves]
            np.testing.assert_allclose(found, np.array(differences) / 2e-3, rtol=2e-3, atol=1e-3)
    # Larger columns are a weaker prior.
    np.testing.assert_allclose(by_scale, -2 * by_l2.sum(axis=1), rtol=2e-3, atol=1e-3)


def test_the_variance_of_each_logit():
    X, y = simulate()
    frame = pd.DataFrame(X + 3, columns=list("abcde"))
    found = posterior(frame, y, l2=0.01, offset=np.sin(np.arange(N)))
    A, p = (
        with_ones(X + 3),
        np.asarray(jl.predict_proba(found.params, frame, offset=np.sin(np.arange(N)))),
    )
    hessian = (A.T * (p - p**2)) @ A + np.diag(N * np.r_[0, [0.01] * D])
    expected = np.sum(A.T * np.linalg.solve(hessian, A.T), axis=0)
    for rows in (frame, (X + 3).tolist(), scipy.sparse.csr_array(X + 3)):
        np.testing.assert_allclose(found.logit_variance(rows), expected, rtol=1e-4)
    by_row = jax.jit(jax.vmap(jax.value_and_grad(found.logit_variance)))(X + 3)
    np.testing.assert_allclose(by_row[0], expected, rtol=1e-4)
    np.testing.assert_allclose(by_row[1], 2 * np.linalg.solve(hessian, A.T)[1:].T, atol=1e-5)
    with pytest.raises(ValueError, match="columns would not match"):
        found.logit_variance(frame[list("bacde")])
    with pytest.raises(ValueError, match="NaN at row 0"):
        found.logit_variance(np.full((1, D), np.nan))


def test_what_has_no_posterior_is_refused():
    X, y = simulate()
    params = jl.fit(X, y, l2=0.1).params
    with pytest.raises(ValueError, match="not the optimum"):
        jl.laplace(params, X, y, l2=0.01)
    assert np.isnan(jax.jit(lambda l2: jl.laplace(params, X, y, l2=l2).log_evidence)(0.01))
    with pytest.raises(ValueError, match="improper"):
        posterior(X[:, [0, 0, 1, 2, 3]], y)
    with pytest.raises(ValueError, match="improper"), pytest.warns(jl.SeparationWarning):
        posterior(X, X[:, 0] > 0)
    with pytest.raises(ValueError, match="has 4 columns"):
        jl.laplace(params, X[:, :4], y)
    with pytest.raises(ValueError, match="limited to 8,192"):
        jl.laplace(jl.Params(np.zeros(9000), 0.0), np.zeros((2, 9000)), [0, 1])
    with pytest.raises(ValueError, match="does not support OneVsAll"):
        jl.laplace(jl.Params(np.zeros((D, K)), np.zeros(K), jl.OneVsAll(K)), X, y)
    with pytest.raises(ValueError, match="Pass `key"):
        posterior(*simulate(jl.Softmax(K)), jl.Softmax(K), l2=0.01).predict_proba(X)
