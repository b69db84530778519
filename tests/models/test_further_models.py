"""Probit, complementary log-log, Poisson, ordinal and conditional models against statsmodels."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from fuzz import pieces
from fuzz.judge import judge
from numpy.testing import assert_allclose
from problems import D, N, simulate
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxlogit as jl

X, BINARY = simulate()
_rng = np.random.default_rng(1)
EXPOSURE = _rng.normal(0, 0.3, N)
COUNTS = _rng.poisson(np.exp(0.5 * X[:, 0] - 0.3 * X[:, 1] + EXPOSURE))
GRADES = np.digitize(X @ [1, -0.5, 0, 0.3, 0] + _rng.logistic(size=N), [-1, 0, 1.5])
STRATA = _rng.permutation(np.repeat(np.arange(60), np.tile([2, 3, 4, 7], 15)))
CLUSTERS = np.arange(N) % 30

CASES = {
    "probit": (BINARY, {"model": jl.Probit()}),
    "cloglog": (BINARY, {"model": jl.CLogLog()}),
    "poisson": (COUNTS, {"model": jl.Poisson()}),
    "ordinal": (GRADES, {"model": jl.Ordinal(4)}),
    "strata": (BINARY, {"model": jl.Binary(), "strata": STRATA}),
}
FAMILIES = {
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "cloglog": sm.families.Binomial(sm.families.links.CLogLog()),
    "poisson": sm.families.Poisson(),
}
every_case = pytest.mark.parametrize("name", CASES)


def is_solved(result, name, X=X, **options):
    y, given = CASES[name]
    return judge(result, X=X, y=y, **given, **options) == "solved"


def glm(name, **options):
    model = sm.GLM(CASES[name][0], sm.add_constant(X), FAMILIES[name], offset=EXPOSURE)
    return model.fit(method="newton", tol=1e-12, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_tables_agree_with_statsmodels(name, dtype):
    (y, options), peer, close = CASES[name], glm(name), 3e-5 if dtype == np.float32 else 1e-8
    table = jl.infer(X, y, offset=EXPOSURE, **options)
    assert_allclose(table.coef, peer.params, atol=close)
    assert_allclose(table.se, peer.bse, rtol=close)
    figures = table.deviance, table.null_deviance, table.log_likelihood, table.aic
    assert_allclose(figures, [peer.deviance, peer.null_deviance, peer.llf, peer.aic], rtol=close)


@pytest.mark.slow_except("probit")
@pytest.mark.parametrize("name", FAMILIES)
def test_sandwiches_residuals_and_effects_agree_with_statsmodels(name):
    (y, options), peer = CASES[name], glm(name)
    table = jl.infer(X, y, offset=EXPOSURE, clusters=CLUSTERS, **options)
    assert_allclose(
        table.se, glm(name, cov_type="cluster", cov_kwds={"groups": CLUSTERS}).bse, rtol=1e-4
    )
    params = table.result.params
    found = jl.diagnostics(params, X, y, offset=EXPOSURE)
    assert_allclose(found.pearson, peer.resid_pearson, atol=1e-4)
    assert_allclose(found.deviance, peer.resid_deviance, atol=1e-4)
    slope = FAMILIES[name].link.inverse_deriv(peer.predict(which="linear")).mean()
    effects = jl.marginal_effects(params, X, y, offset=EXPOSURE)
    assert_allclose(effects.coef, slope * peer.params[1:], atol=1e-5)


def test_only_a_logit_has_odds_ratios():
    tables = [jl.infer(X, CASES[name][0], offset=EXPOSURE, **CASES[name][1]) for name in FAMILIES]
    ratios = [table.to_frame().columns[6:7].tolist() for table in tables]
    assert ratios == [[], ["hazard_ratio"], ["rate_ratio"]]
    assert not hasattr(tables[0], "odds_ratio")


@pytest.mark.parametrize("model", [jl.Probit(), jl.CLogLog(), jl.Poisson()], ids=str)
def test_losses_keep_their_digits_far_into_the_tails(model):
    z = np.array([-1e4, -200, -30, -8, -3.1, -2.9, -1, 0, 0.5, 2.2, 3.5, 9, 30], np.float32)
    for label in (0.0, 1.0):
        y = np.full_like(z, label)
        with np.errstate(all="ignore"):
            expected = pieces.ROW_LOSSES[type(model)](z.astype(float), y)
        found = jax.jit(
            lambda z, y: (
                model.loss(z, y),
                model.slope(z, y),
                jax.grad(lambda z: model.slope(z, y).sum())(z),
            )
        )(z, y)
        assert_allclose(found, expected, rtol=5e-5, atol=1e-15)


def test_large_counts_are_solved():
    counts = np.random.default_rng(0).poisson(2e4 * np.exp(X[:, 0] / 2))
    result = jl.fit(X, counts, model=jl.Poisson())
    assert judge(result, jl.Poisson(), X, counts) == "solved"


def ordered_model():
    return OrderedModel(GRADES, X, distr="logit", offset=EXPOSURE)


def test_ordinal_agrees_with_statsmodels(dtype):
    peer = ordered_model().fit(method="newton", disp=0)
    table = jl.infer(X, GRADES, model=jl.Ordinal(4), offset=EXPOSURE)
    params, cuts = table.result.params, peer.model.transform_threshold_params(peer.params)[1:-1]
    assert_allclose(table.coef, np.r_[cuts, peer.params[:D]], atol=2e-5)
    assert_allclose(table.coef, params.to_vector(), atol=1e-6)
    assert_allclose(table.se[3:], peer.bse[:D], rtol=1e-4)
    assert_allclose(table.se[0], peer.bse[D], rtol=1e-4)
    assert_allclose(table.log_likelihood, peer.llf, rtol=1e-6)
    assert_allclose(jl.nll(params, X, GRADES, offset=EXPOSURE), -peer.llf / N, rtol=1e-6)
    p = jl.predict_proba(params, X, offset=EXPOSURE)
    assert_allclose(
        p.cumsum(axis=1)[:, :3], expit(cuts - (X @ params.coef + EXPOSURE)[:, None]), atol=1e-5
    )
    assert (jl.predict(params, X, offset=EXPOSURE) == p.argmax(axis=1)).all()
    robust = jl.infer(X, GRADES, model=jl.Ordinal(4), offset=EXPOSURE, kind="HC0")
    scores, inverse = peer.model.score_obs(peer.params), peer.cov_params()
    assert_allclose(
        robust.se[3:], np.sqrt(np.diag(inverse @ scores.T @ scores @ inverse))[:D], rtol=1e-3
    )


def test_two_ordered_classes_are_the_binary_model():
    ordinal, binary = jl.fit(X, BINARY, model=jl.Ordinal(2)).params, jl.fit(X, BINARY).params
    assert_allclose(ordinal.to_vector(), np.r_[-binary.intercept, binary.coef], atol=1e-4)


@pytest.mark.parametrize("absent", [0, 2, 4])
def test_an_ordinal_class_without_rows_leaves_the_others_as_they_are(absent):
    with pytest.warns(jl.SeparationWarning, match=f"Class {absent} has no rows"):
        result = jl.fit(X, GRADES + (absent <= GRADES), model=jl.Ordinal(5))
    expected = jl.predict_proba(jl.fit(X, GRADES, model=jl.Ordinal(4)).params, X)
    assert_allclose(
        jl.predict_proba(result.params, X), np.insert(expected, absent, 0, 1), atol=2e-3
    )


@pytest.mark.filterwarnings("ignore:Dropped")
def test_the_conditional_logit_agrees_with_statsmodels(dtype):
    peer = ConditionalLogit(BINARY, X, groups=STRATA).fit(method="newton", disp=0)
    table = jl.infer(X, BINARY, strata=STRATA.astype(str))
    assert table.names == tuple(f"x{j}" for j in range(D))
    assert_allclose(table.coef, peer.params, atol=2e-5)
    assert_allclose(table.se, peer.bse, rtol=1e-4)
    assert_allclose(
        [table.log_likelihood, table.null_deviance],
        [peer.llf, -2 * peer.model.loglike(np.zeros(D))],
        rtol=1e-6,
    )
    assert_allclose(jl.nll(table.result.params, X, BINARY, strata=STRATA), -peer.llf / N, rtol=1e-6)
    scores = np.array([peer.model.score_grp(g, peer.params) for g in range(peer.model._n_groups)])
    robust = peer.cov_params() @ scores.T @ scores @ peer.cov_params()
    for errors in ({}, {"clusters": STRATA}):
        assert_allclose(
            jl.infer(X, BINARY, strata=STRATA, kind="HC0", **errors).se,
            np.sqrt(np.diag(robust)),
            rtol=1e-3,
        )


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plain", "sparse", "jit"])
def test_combinations_that_no_stratum_can_compare_are_aliased(how):
    rng, y = np.random.default_rng(0), np.where(STRATA[0] == STRATA, 1, BINARY)
    dummies, years = np.eye(3)[rng.integers(3, size=N)], rng.uniform(0, 5, N)
    age = rng.uniform(20, 80, N)[STRATA] + years
    among_cases_alone = (STRATA[0] == STRATA) * rng.normal(size=N)
    wide, kept = np.c_[dummies, years, age, among_cases_alone, X[:, 0]], [0, 1, 3, 6]

    def infer(X):
        return jl.infer(X, y, strata=STRATA)

    given = scipy.sparse.csr_array(wide) if how == "sparse" else wide
    table, expected = (jax.jit(infer) if how == "jit" else infer)(given), infer(wide[:, kept])
    assert np.flatnonzero(table.aliased).tolist() == [2, 4, 5] and not table.separated.any()
    assert_allclose(np.asarray(table.coef)[kept], expected.coef, atol=1e-4)
    assert_allclose(np.asarray(table.se)[kept], expected.se, rtol=1e-4)
    if how == "plain":
        # The same logits within each stratum, with the work done by the aliased dummy.
        coef = table.result.params.coef + np.r_[1, 1, 1, 0, 0, 0, 0]
        found = jl.covariance(replace(table.result.params, coef=coef), wide, y, strata=STRATA)
        assert_allclose(np.asarray(found)[np.ix_(kept, kept)], expected.covariance, atol=1e-5)


@pytest.mark.slow
def test_what_is_constant_within_strata_is_aliased_and_changes_nothing():
    level = np.random.default_rng(0).normal(0, 300, 60)[STRATA]
    table = jl.infer(np.c_[X + level[:, None], level], BINARY, strata=STRATA)
    assert table.aliased.tolist() == [False] * D + [True]
    assert_allclose(table.coef[:D], jl.infer(X, BINARY, strata=STRATA).coef, atol=1e-3)


@pytest.mark.slow
def test_a_large_stratum_is_near_the_fit_with_an_intercept():
    conditional, plain = jl.fit(X, BINARY, strata=np.zeros(N)), jl.fit(X, BINARY)
    assert_allclose(conditional.params.coef, plain.params.coef, rtol=0.02)


def test_choices_get_a_probability_within_their_stratum():
    params = jl.fit(X, BINARY, strata=STRATA).params
    odds = np.exp(X @ params.coef)
    assert_allclose(
        jl.predict_proba(params, X, strata=STRATA),
        odds / np.bincount(STRATA, odds)[STRATA],
        rtol=1e-4,
    )
    assert (np.bincount(STRATA, jl.predict(params, X, strata=STRATA)) == 1).all()
    with pytest.raises(TypeError, match="strata="):
        jl.predict_proba(params, X)


@pytest.mark.slow
@every_case
def test_sweeps_sparse_data_and_streams(name, kept_sparse):
    y, options = CASES[name]
    assert is_solved(jl.fit(scipy.sparse.csr_array(X), y, l1=0.01, **options), name, l1=0.01)
    cv = jl.cross_validate(X, y, l2=[1.0, 0.01], folds=3, **options)
    assert is_solved(cv.fits[1, 2], name, l2=0.01, weights=1.0 * (np.asarray(cv.folds) != 2))
    strata = {"strata": STRATA} if name == "strata" else {}
    assert_allclose(
        cv.scores[1, 2],
        jl.nll(cv.fits[1, 2].params, X, y, weights=cv.folds == 2, **strata),
        rtol=1e-5,
    )
    top = jl.l1_max(X, y, **options)
    assert np.count_nonzero(
        jl.path(X, y, l1=top * np.array([1.001, 0.99]), **options).params.coef, axis=1
    ).tolist() == [0, 1]
    if not strata:
        assert is_solved(
            jl.fit_stream(lambda: [(X[:100], y[:100]), (X[100:], y[100:])], l2=0.01, **options),
            name,
            l2=0.01,
        )


@pytest.mark.slow
@every_case
def test_mapped_fits_and_their_gradients(name):
    y, options = CASES[name]

    def first(l2):
        result = jl.fit(X, y, l2=l2, **options)
        return result.params.coef[0], result

    slopes, fits = jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(jnp.array([0.02, 0.2, -1.0]))
    assert is_solved(fits[0], name, l2=0.02) and is_solved(fits[1], name, l2=0.2)
    assert fits.status[2] == jl.Status.INVALID_INPUT and slopes[2] == 0
    ends = [pieces.problem_of(X=X, y=y, l2=l2, **options) for l2 in (0.0199, 0.0201)]
    with np.errstate(all="ignore"):
        low, high = (problem.descend(problem.start())[0][-D, 0] for problem in ends)
    assert_allclose(slopes[0], (high - low) / 2e-4, rtol=3e-3)


@pytest.mark.slow
@every_case
def test_separation_is_named_and_the_other_estimates_survive(name):
    y, options = CASES[name]
    rare = (y == (0 if name == "poisson" else y.max())) & (np.arange(N) % 5 == 0)
    with pytest.warns(jl.SeparationWarning, match="column 5"):
        assert jl.fit(np.c_[X, rare], y, **options).status == jl.Status.SEPARATED
    with pytest.warns(jl.SeparationWarning):
        table = jl.infer(np.c_[X, rare], y, **options)
    rest = jl.infer(X, y, weights=~rare, **options)
    assert table.separated[-1] and table.separated.sum() == 1
    assert_allclose([table.coef[:-1], table.se[:-1]], [rest.coef, rest.se], atol=2e-4)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (BINARY * 2, {"model": jl.Probit()}, r"Probit\(\) takes booleans"),
        (COUNTS - 1, {"model": jl.Poisson()}, "takes counts"),
        (GRADES + 1, {"model": jl.Ordinal(4)}, "class numbers 0 to k - 1"),
        (GRADES, {"model": jl.Ordinal(4), "fit_intercept": False}, "cuts"),
        (GRADES, {"model": jl.Ordinal(4), "solver": jl.GradientDescent(1.0)}, "cannot fit"),
        (BINARY / 2, {"strata": STRATA}, "1 for a case"),
        (BINARY, {"strata": np.arange(N)}, "No stratum has both"),
        (BINARY, {"strata": STRATA[1:]}, "one a row"),
        (BINARY, {"strata": STRATA, "weights": 1 + BINARY}, "whole stratum"),
        (BINARY, {"strata": STRATA, "firth": True}, "for Binary"),
        (COUNTS, {"strata": STRATA, "model": jl.Poisson()}, "binary"),
    ],
)
def test_bad_input_is_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        jl.fit(X, y, **options)


def test_counts_that_are_all_zero_have_no_optimum():
    with pytest.warns(jl.SeparationWarning, match="intercept"):
        jl.fit(X, np.zeros(N), model=jl.Poisson(), l2=0.1)


def test_strata_too_large_are_refused_at_once():
    with pytest.raises(ValueError, match="CategoricalMatrix"):
        jl.fit(np.ones((30_000, 1)), np.arange(30_000) % 2, strata=np.zeros(30_000))


@every_case
def test_saved_and_loaded(name, tmp_path):
    y, options = CASES[name]
    params = jl.fit(X, y, **options).params
    with warnings.catch_warnings(action="error"):
        jl.save(tmp_path / "model.npz", params)
    assert np.load(tmp_path / "model.npz")["jaxlogit_format"] == 3
    loaded = jl.load(tmp_path / "model.npz")
    assert loaded.model == params.model
    assert (loaded.to_vector() == params.to_vector()).all()
    assert (
        jl.Params.from_vector(params.to_vector(), params.model).intercept == params.intercept
    ).all()
