"""Where weights have two meanings, `weight_kind` must say which."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import jaxlogit as jl
from jaxlogit import formula

KEY = jax.random.key(0)
DOSE = np.linspace(-1, 1, 60)[:, None]
TRIALS = 20 + np.arange(60) % 7
SHARE = np.random.default_rng(0).binomial(TRIALS, expit(DOSE[:, 0])) / TRIALS


def robust_errors(X, y, **options):
    model = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), **options)
    return model.fit(tol=1e-14, cov_type="HC0").bse


@pytest.mark.parametrize(
    "options", [{"kind": "HC0"}, {"kind": "HC3"}, {"clusters": np.arange(60) // 3}], ids=str
)
def test_robust_errors_of_weighted_fractions_are_refused(options):
    params, data = jl.Params(np.zeros(1), 0.0), pd.DataFrame({"x": DOSE[:, 0], "y": SHARE})
    for call in [
        partial(jl.infer, DOSE, SHARE),
        partial(jl.infer, DOSE, np.c_[SHARE, 1 - SHARE], model=jl.Softmax(2)),
        partial(jl.infer, DOSE, SHARE, model=jl.Poisson()),
        partial(jl.covariance, params, DOSE, SHARE),
        partial(jl.marginal_effects, params, DOSE, SHARE),
        partial(formula.infer, "y ~ x", data),
    ]:
        with pytest.raises(ValueError, match="need `weight_kind`"):
            call(weights=TRIALS, **options)


def test_each_kind_of_weight_has_its_own_robust_errors():
    errors = partial(jl.infer, DOSE, SHARE, weights=TRIALS, kind="HC0")
    groups = robust_errors(DOSE, SHARE, var_weights=TRIALS)
    repeats = robust_errors(DOSE.repeat(TRIALS, 0), SHARE.repeat(TRIALS))
    np.testing.assert_allclose(errors(weight_kind="sampling").se, groups, rtol=2e-5)
    np.testing.assert_allclose(errors(weight_kind="frequency").se, repeats, rtol=2e-5)


@pytest.mark.slow
def test_traced_only_the_ambiguous_lane_has_nan_errors():
    kept, whole = np.arange(60) % 4 > 0, 1.0 * (SHARE > 0.5)
    y = np.stack([SHARE, SHARE, np.where(kept, whole, 0.5)])
    weights = np.stack([TRIALS, kept, kept * TRIALS])
    tables = jax.jit(jax.vmap(lambda y, w: jl.infer(DOSE, y, weights=w, kind="HC0")))(y, weights)
    assert np.isfinite(tables.coef).all()
    assert np.isnan([tables.se[0], tables.p[0], tables.lower[0], *tables.covariance[0]]).all()
    for lane in (1, 2):
        counts = weights[lane]
        wanted = robust_errors(DOSE.repeat(counts, 0), y[lane].repeat(counts))
        np.testing.assert_allclose(tables.se[lane], wanted, rtol=2e-5)


def draws(counts, **options):
    """With a class for each row and no features, a fit's probabilities are the shares drawn."""
    n, model = len(counts), jl.Softmax(len(counts))
    return jl.bootstrap(KEY, np.zeros((n, 0)), np.arange(n), model=model, weights=counts, **options)


@pytest.mark.parametrize("scale", [1, 10**6])
def test_a_frequency_bootstrap_is_multinomial(scale):
    counts = scale * np.array([40, 60, 100, 50, 150])
    fits = draws(counts, weight_kind="frequency", n_resamples=2000)
    p, total = counts / counts.sum(), counts.sum()
    drawn = total * np.asarray(jax.nn.softmax(fits.params.intercept), float)
    if scale == 1:
        np.testing.assert_allclose(drawn, drawn.round(), atol=1e-3)
    standardized = (drawn - counts) / np.sqrt(counts)
    # Four standard errors of 2,000 draws.
    np.testing.assert_allclose(standardized.mean(axis=0), 0, atol=0.09)
    wanted = np.eye(5) - np.sqrt(np.outer(p, p))
    np.testing.assert_allclose(np.cov(standardized.T), wanted, atol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["frequency", "sampling"])
def test_the_spread_of_a_bootstrap_is_the_error_of_its_kind(kind):
    X, y = np.r_[DOSE, DOSE], np.repeat([1, 0], 60)
    counts = np.tile(TRIALS, 2) * np.r_[SHARE, 1 - SHARE]
    resample = jax.jit(
        lambda w: jl.bootstrap(KEY, X, y, weights=w, weight_kind=kind, n_resamples=500)
    )
    wanted = robust_errors(
        X, y, **{"freq_weights" if kind == "frequency" else "var_weights": counts}
    )
    assert np.std(resample(counts).params.coef) == pytest.approx(wanted[1], rel=0.12)
    if kind == "frequency":
        assert (resample(counts + 0.5).status == jl.Status.INVALID_INPUT).all()


@pytest.mark.slow
def test_a_frequency_weight_repeats_a_stratum_and_stays_within_a_cluster():
    # Pairs in which only the case is exposed, and only the control; and a row that is dropped.
    X, y, strata = [[1.0], [0], [0], [1], [9]], [1, 0, 1, 0, 0], [0, 0, 1, 1, 1]
    options = {"weights": [300, 300, 100, 100, 0], "strata": strata, "n_resamples": 500}
    coef = jl.bootstrap(KEY, X, y, weight_kind="frequency", **options).params.coef
    assert np.mean(coef) == pytest.approx(np.log(3), abs=0.02)
    assert np.std(coef) == pytest.approx((1 / 300 + 1 / 100) ** 0.5, rel=0.12)

    options = {"weights": TRIALS, "clusters": np.arange(60) // 3, "n_resamples": 3}
    first, second = (
        jl.bootstrap(KEY, DOSE, SHARE, weight_kind=kind, **options).params.coef
        for kind in ("frequency", "sampling")
    )
    np.testing.assert_array_equal(first, second)


def test_the_bootstrap_refuses_before_it_compiles():
    bootstrap, y = partial(jl.bootstrap, KEY, DOSE), SHARE > 0.5
    by_label = {"model": jl.OneVsAll(2), "weights": np.c_[TRIALS, TRIALS + 1]}
    for options, message in [
        ({"weights": TRIALS}, "need `weight_kind`"),
        ({"weights": TRIALS, "weight_kind": "survey"}, "'frequency'.*'sampling'"),
        ({"weights": TRIALS / 2, "weight_kind": "frequency"}, "10.5 at row 1.*whole number"),
        (by_label | {"weight_kind": "frequency"}, "not one whole number"),
        ({"n_resamples": 10**9}, "limit is 10,000,000. Lower `n_resamples`"),
    ]:
        with pytest.raises(ValueError, match=message):
            bootstrap(y, **options)
    with pytest.raises(ValueError, match="need `weight_kind`"):
        jax.eval_shape(lambda w: bootstrap(y, weights=w), np.ones(60))
    with pytest.raises(ValueError, match="limit is 2,147,483,648"):
        jl.bootstrap_weights(KEY, 10**5, n_resamples=10**6)
    masked = jax.eval_shape(lambda: bootstrap(y, weights=np.arange(60) > 5, n_resamples=2))
    assert masked.status.shape == (2,)
