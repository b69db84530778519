"""The functions that take a fit's parameters refuse any that are not the optimum, and no others."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import statsmodels.api as sm
from fuzz.cases import draw

import jaxlogit as jl

N = 400
rng = np.random.default_rng(0)
X, ONES = rng.normal(size=(N, 6)), np.ones(N)
y = 1.0 * (rng.logistic(size=N) < 2 * X[:, 0] - X[:, 1])
BEST = reference.optimum(X, y)
FUNCTIONS = [jl.covariance, jl.marginal_effects, jl.diagnostics, jl.loo_logits]
OTHER_FITS = {
    "penalty": reference.optimum(X, y, l2=0.01),
    "weights": reference.optimum(X, y, weights=rng.lognormal(size=N)),
    "offset": reference.optimum(X, y, offset=rng.normal(1, 1, N)),
    "fit_intercept": reference.optimum(X, y, fit_intercept=False),
    "rows": reference.optimum(X[:300], y[:300]),
}


def stacked(*fits):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *fits)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_another_fit_is_refused_and_the_cause_is_named(function):
    assert np.isfinite(jax.tree.leaves(function(BEST, X, y, weights=ONES))[0]).all()
    for cause, params in OTHER_FITS.items():
        with pytest.raises(ValueError, match=f"not the optimum.*{cause}"):
            function(params, X, y, weights=ONES)
    # At these every curvature underflows, as it does for columns in other units.
    with pytest.raises(ValueError, match="not the optimum"):
        function(jl.Params(1e6 * BEST.coef, 0.0), X, y, weights=ONES)


@pytest.mark.slow_except("covariance")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_traced_it_is_nan_in_its_own_lane(function):
    lanes = jax.jit(jax.vmap(lambda params: function(params, X, y, weights=ONES)))
    found, wanted = lanes(stacked(BEST, *OTHER_FITS.values())), function(BEST, X, y, weights=ONES)
    for leaf, alone in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        if leaf.dtype != bool:
            np.testing.assert_allclose(leaf[0], alone, rtol=1e-3, atol=1e-5)
            assert np.isnan(leaf[1:]).all()


def test_a_forgotten_offset_of_counts(dtype):
    offset = np.log(np.linspace(50, 150, N))
    visits = np.random.default_rng(1).poisson(np.exp(offset - 3 + 0.5 * X[:, 0]))
    peer = sm.Poisson(visits, sm.add_constant(X), offset=offset).fit(disp=0)
    params = jl.Params.from_vector(peer.params.astype(np.float32), jl.Poisson())
    found = jl.covariance(params, X, visits, offset=offset)
    np.testing.assert_allclose(np.diag(found) ** 0.5, peer.bse, rtol=1e-5)
    with pytest.raises(ValueError, match="`offset`"):
        jl.covariance(params, X, visits, offset=0 * offset)


@pytest.mark.slow
def test_firth_must_be_repeated():
    params = jl.fit(X, y, firth=True).params
    A, p = sm.add_constant(X), np.asarray(jl.predict_proba(params, X), float)
    wanted = np.linalg.inv((A.T * p * (1 - p)) @ A)
    np.testing.assert_allclose(jl.covariance(params, X, y, firth=True), wanted, atol=1e-6)
    for wrong, options in [(params, {"weights": ONES}), (BEST, {"firth": True})]:
        with pytest.raises(ValueError, match="`firth`"):
            jl.covariance(wrong, X, y, **options)


def test_loo_logits_checks_kinks_and_bounds():
    def fit(l1, upper):
        return reference.box_optimum(X, y, l1=l1, bounds=(-np.inf, upper))

    def left_out(params, l1, upper):
        return jl.loo_logits(params, X, y, l1=l1, bounds=(None, upper))

    # At 1.0 every coefficient is zero, so only their gradients show that another `l1` was meant.
    options = [(0.02, np.inf), (1.0, np.inf), (0.02, 0.3), (0.0, np.inf)]
    for fitted in options:
        for given in options:
            if given == fitted:
                assert np.isfinite(left_out(fit(*fitted), *given)).all()
                continue
            with pytest.raises(ValueError, match="not the optimum"):
                left_out(fit(*fitted), *given)


def test_loo_logits_checks_every_class_of_one_vs_all():
    model, labels = jl.OneVsAll(3), (X[:, :3] + X[::-1, :3]).argmax(axis=1)
    params = reference.optimum(X, labels, model=model, l2=0.01)
    assert np.isfinite(jl.loo_logits(params, X, labels, l2=0.01)).all()
    moved = jl.Params(params.coef, params.intercept + np.array([0, 0, 0.1]), model)
    with pytest.raises(ValueError, match="not the optimum"):
        jl.loo_logits(moved, X, labels, l2=0.01)


@pytest.mark.filterwarnings("ignore::jaxlogit.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::jaxlogit.PrecisionWarning")
@pytest.mark.parametrize("function", [jl.covariance, jl.loo_logits])
def test_on_hard_columns_a_converged_fit_passes_and_a_penalized_one_does_not(function):
    """The fuzzer's tables have wild cells, large means, extreme units and collinear columns."""
    passed = 0
    for seed in range(161, 176):
        case = draw(seed, "fit", jl.Binary(), "none")
        data = {"X": case.X, "y": case.y, "weights": ONES if case.weights is None else case.weights}
        plain, penalized = jl.fit(**data), jl.fit(**data, l2=0.1)
        if not plain.converged:
            continue
        function(plain.params, **data)
        passed += 1
        with contextlib.suppress(ValueError):
            function(penalized.params, **data)
            assert reference.objective(penalized.params, **data) < plain.loss + 1e-3, case
    assert passed >= 12


@pytest.mark.slow
def test_the_derivative_of_a_variance_through_the_fit(x64):
    def variance(weights):
        return jl.covariance(jl.fit(X, y, weights=weights).params, X, y, weights=weights)[1, 1]

    def peer(weights):
        model = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), freq_weights=weights)
        return model.fit(start_params=model.fit(tol=1e-14).params, maxiter=1).bse[1] ** 2

    direction = X[:, 0] ** 2
    slope = jnp.dot(jax.jit(jax.grad(variance))(ONES), direction)
    up, down = (peer(ONES + step * direction) for step in (1e-5, -1e-5))
    assert slope == pytest.approx((up - down) / 2e-5, rel=1e-5)
