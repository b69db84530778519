"""`infer` against published tables, statsmodels and plain float64 formulas.

Most tables are padded to one shape, so that traced calls share a program: with rows of zero weight,
and with columns of zeros, which are aliased.
"""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit

import jaxlogit as jl

ROWS, COLUMNS = 10_000, 7
WALD = ("coef", "se", "z", "p", "lower", "upper")


def classic(shared, name):
    """X, y and weights."""
    X = pd.read_csv(shared / "data" / "classic" / f"{name}.csv")
    y = X.pop("y")
    trials = X.pop("trials") if "trials" in X else np.ones(len(X))
    return X, np.asarray(y / trials), np.asarray(trials)


def padded(X, y, weights=None, **options):
    (n, d), X = X.shape, np.asarray(X, float)
    weights = np.ones(n) if weights is None else weights
    X = np.pad(np.pad(X, ((0, ROWS - n), (0, 0)), "edge"), ((0, 0), (0, COLUMNS - d)))
    y, weights = (np.pad(np.asarray(a, float), (0, ROWS - n)) for a in (y, weights))
    return jl.infer(X, y, weights=weights, **options)


def simulate(n=300, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, (rng.random(n) < expit(0.3 + X @ np.linspace(0.8, -0.5, d))) * 1.0, rng


def glm(X, y, intercept=True, **options):
    A = np.c_[np.ones(len(X)), X] if intercept else X
    return sm.GLM(y, A, sm.families.Binomial(), **options)


def assert_close(actual, expected, dtype=np.float32, atol=0):
    np.testing.assert_allclose(actual, expected, 2e-5 if dtype == np.float32 else 1e-10, atol)


def assert_as_printed(actual, printed, rtol=1e-6):
    """To half a unit of the last printed digit."""
    for value, shown in zip(np.ravel(actual), np.ravel(printed), strict=True):
        decimals = len(np.format_float_positional(shown).split(".")[1])
        assert abs(value - shown) <= 0.5 * 10.0**-decimals + rtol * abs(shown), (value, shown)


@pytest.mark.parametrize(
    "name",
    [
        "ucla_admissions",
        "islr_default",
        "esl_saheart",
        "challenger",
        "challenger_grouped",
        "beetles",
    ],
)
def test_published_binary_tables(shared, published, name, dtype):
    X, y, weights = classic(shared, name)
    table, expected, width = padded(X, y, weights), published[name], X.shape[1] + 1
    assert table.se.dtype == dtype
    assert_as_printed(table.coef[:width], expected["coef"])
    # R prints the standard errors of its last iteration but one.
    assert_as_printed(table.se[:width], expected["se"], rtol=1e-4)
    assert_as_printed(table.deviance, expected["deviance"])
    assert_as_printed(table.null_deviance, expected["null_deviance"])

    exact = glm(X.to_numpy(), np.c_[y * weights, (1 - y) * weights].round()).fit(tol=1e-14)
    exact = exact.model.fit(start_params=exact.params, maxiter=1)
    assert_close(table.se[:width], exact.bse, dtype)
    assert_close(table.z[:width], exact.tvalues, dtype, atol=1e-5 * (dtype == np.float32))
    assert_close([table.log_likelihood, table.aic], [exact.llf, exact.aic], dtype)


def test_endometrial_is_separated_on_one_column_and_right_on_the_rest(shared, published, dtype):
    X, y, _ = classic(shared, "endometrial")
    with pytest.warns(jl.SeparationWarning, match=r"along column 'NV', so.*firth=True"):
        table = padded(X, y, names=[*X.columns, *"abcd"])
    expected, others = published["endometrial_mle"], np.array([0, 2, 3])
    assert table.result.status == jl.Status.SEPARATED
    assert np.flatnonzero(table.separated).tolist() == [1]
    assert all(np.isnan(getattr(table, name)[1]) for name in WALD)
    assert_as_printed(table.coef[others], expected["coef_without_NV"])
    assert_as_printed(table.se[others], expected["se_without_NV"], rtol=1e-4)
    assert_as_printed(table.deviance, expected["deviance"])
    assert ["NV", "separated"] in [line.split() for line in str(table).splitlines()]


def test_endometrial_with_firth(shared, published):
    X, y, _ = classic(shared, "endometrial")
    table, expected = jl.infer(X, y, firth=True), published["endometrial_firth"]
    assert list(table.names) == expected["terms"]
    for name in ("coef", "se", "deviance"):
        assert_as_printed(getattr(table, name), expected[name])
    with pytest.raises(ValueError, match="not chi-square"):
        jl.likelihood_ratio_test(table, table)


def test_published_softmax_table(shared, published):
    X, y, _ = classic(shared, "anes96")
    table, expected = jl.infer(X, y, model=jl.Softmax(7)), published["anes96"]
    se = np.reshape(expected["se"], (6, 6)).T
    assert_close(table.se, se)
    assert_close(table.z, np.reshape(expected["coef"], (6, 6)).T / se, atol=1e-5)
    assert_close(table.deviance, expected["deviance"])
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0)
    assert_close([table.aic, table.bic, table.mcfadden_r2], [peer.aic, peer.bic, peer.prsquared])
    assert_close(table.to_frame().loc[("age", 3), "se"], se[3, 2])
    assert "class 6" in str(table)


def test_softmax_loses_only_the_class_that_a_dummy_rules_out(shared):
    X, y, _ = classic(shared, "anes96")
    X["educ"] = (X["educ"] > 6) & (y != 3)
    X["income"] = X["age"] + 2 * X["selfLR"]
    with pytest.warns(jl.SeparationWarning, match="along column 'educ', so"):
        table = jl.infer(X.astype(float), y, model=jl.Softmax(7))
    assert np.argwhere(table.separated).tolist() == [[4, 2]]
    assert table.aliased[5].all()
    assert table.n_params == 30

    A = sm.add_constant(X.drop(columns="income").astype(float)).to_numpy()
    with pytest.warns(sm.tools.sm_exceptions.ConvergenceWarning):
        peer = sm.MNLogit(y, A).fit(disp=0, maxiter=20)
    finite = ~np.asarray(table.separated[:5])
    assert_close(table.se[:5][finite], peer.bse[finite])
    assert_close(table.z[:5][finite], peer.tvalues[finite], atol=1e-5)


def test_separation_by_a_combination_of_columns(dtype):
    """The base level of a factor has no events, so the intercept and both dummies diverge."""
    X, y, rng = simulate(d=2)
    level = rng.integers(3, size=len(y))
    y[level == 0] = 0
    with pytest.warns(jl.SeparationWarning, match="reference level of column 2 to column 3, so"):
        table = padded(np.c_[X, level == 1, level == 2], y)
    assert np.flatnonzero(table.separated).tolist() == [0, 3, 4]
    rest = glm(np.c_[X, level == 2][level > 0], y[level > 0]).fit(tol=1e-14)
    assert_close(table.coef[1:3], rest.params[1:3], dtype)
    assert_close(table.se[1:3], rest.bse[1:3], dtype)
    assert_close(table.deviance, rest.deviance, dtype)


def test_float64s_precision_hides_no_separation(x64):
    X, y, rng = simulate(d=2)
    for level in rng.integers(3, size=(8, len(y))):
        with pytest.warns(jl.SeparationWarning):
            table = jl.infer(np.c_[X, level == 1, level == 2], y * (level > 0))
        assert np.flatnonzero(table.separated).tolist() == [0, 3, 4]


def test_rare_events_do_not_spread_separation_to_other_columns():
    X, _, _ = simulate(ROWS, 6)
    y, dummy = np.arange(ROWS) < 5, np.arange(ROWS) >= ROWS - 3000
    with pytest.warns(jl.SeparationWarning, match="along column 6, so"):
        table = padded(np.c_[X, dummy], y)
    assert_close(table.se[:7], glm(X[~dummy], y[~dummy]).fit(tol=1e-14).bse)


def test_complete_separation_determines_nothing():
    X, _, _ = simulate()
    with pytest.warns(jl.SeparationWarning):
        table = padded(X, X[:, 0] > 0)
    assert np.isnan(table.se).all()
    assert table.separated[:4].all()
    assert table.deviance == 0


def test_the_later_of_dependent_columns_is_aliased(dtype):
    X, y, _ = simulate()
    a, b, c = (X + np.array([100, 50, 0])).T
    table = padded(np.c_[a, b, a + b, np.full(len(y), 7.0), c, -3 * c], y)
    assert np.flatnonzero(table.aliased).tolist() == [3, 4, 6, 7]
    assert all(np.isnan(getattr(table, name)[table.aliased]).all() for name in WALD)
    peer, kept = glm(np.c_[a, b, c], y).fit(tol=1e-14), ~np.asarray(table.aliased)
    assert_close(table.coef[kept], peer.params, dtype)
    assert_close(table.se[kept], peer.bse, dtype)
    assert_close(table.aic, peer.aic, dtype)
    assert np.array_equal(np.isfinite(table.covariance), np.outer(kept, kept))
    assert ["x2", "aliased"] in [line.split() for line in str(table).splitlines()]


@pytest.mark.slow_except("float32-decimals-plain")
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(("least", "d"), [(0.1, 2), (1e-17, 3)], ids=["decimals", "computed-zero"])
def test_an_independent_column_with_few_values_is_not_aliased(dtype, least, d, run):
    rng = np.random.default_rng(31)
    dose, age = rng.choice([least, 0.2, 0.3, 0.5], 400), rng.normal(50, 10, 400)
    X = np.c_[dose, age, (dose > least) * rng.normal(size=400) + 1][:, :d]
    counts = rng.poisson(np.exp(2 * dose + 0.02 * (age - 50)))
    peer = sm.Poisson(counts, sm.add_constant(X)).fit(disp=0)
    table = run(partial(jl.infer, model=jl.Poisson()))(X, counts)
    assert not table.aliased.any()
    np.testing.assert_allclose(table.coef, peer.params, atol=1e-4)
    np.testing.assert_allclose(table.se, peer.bse, rtol=1e-4)


def test_float32_keeps_the_errors_of_a_polynomial_in_years():
    _, y, rng = simulate()
    year = rng.integers(1990, 2025, len(y))
    table = padded(np.c_[year, year**2], y)
    centred = glm(np.c_[year - 2000, (year - 2000) ** 2], y).fit(tol=1e-14)
    expand = np.array([[1, -2000, 2000**2], [0, 1, -4000], [0, 0, 1]])
    assert_close(table.se[:3], np.sqrt(np.diag(expand @ centred.cov_params() @ expand.T)))


def test_wald_columns_and_frequency_weights_equal_repeats():
    X, y, rng = simulate()
    counts = rng.integers(0, 4, len(y))
    table = padded(X, y, counts, level=0.9)
    peer = sm.Logit(y.repeat(counts), sm.add_constant(X.repeat(counts, 0))).fit(disp=0)
    frame = table.to_frame().iloc[:4]
    assert list(frame.index) == ["intercept", "x0", "x1", "x2"]
    assert_close(frame[["lower", "upper"]], peer.conf_int(0.1), atol=1e-6)
    assert_close(frame[["odds_ratio_lower", "odds_ratio_upper"]], np.exp(peer.conf_int(0.1)))
    assert_close(table.odds_ratio[:4], np.exp(peer.params))
    assert_close(np.log(table.p[:4]), np.log(peer.pvalues))
    assert_close([table.aic, table.bic, table.mcfadden_r2], [peer.aic, peer.bic, peer.prsquared])
    assert table.n_obs == counts.sum()


def test_huge_groups_keep_their_deviance_and_tiny_p_values_survive():
    x, trials = np.arange(6.0)[:, None], np.full(6, 2.0**20)
    successes = np.random.default_rng(0).binomial(2**20, expit(0.025 + 0.1 * x[:, 0]))
    table = padded(x, successes / trials, trials)
    peer = glm(x, np.c_[successes, trials - successes]).fit()
    assert table.deviance == pytest.approx(peer.deviance, abs=1e-3)

    z = np.asarray(table.z[:2], float)
    table = padded(x, successes / trials, trials * (12.5 / z[0]) ** 2)
    z = np.asarray(table.z[:2], float)
    assert 0 < table.p[0] < 1e-35
    assert_close(table.p[0], 2 * stats.norm.sf(z[0]))
    exponent = int(np.floor((np.log(2) + stats.norm.logsf(z[1])) / np.log(10)))
    assert exponent < -400
    assert f"e{exponent} " in str(table)


def test_likelihood_ratio():
    X, y, _ = simulate()
    reduced, full = padded(X[:, :1], y), padded(X, y)
    statistic = glm(X[:, :1], y).fit().deviance - glm(X, y).fit().deviance
    test = jl.likelihood_ratio_test(reduced, full)
    assert test.df == 2
    assert test.statistic == pytest.approx(statistic, abs=2e-4)
    assert test.p == pytest.approx(stats.chi2.sf(statistic, 2), rel=1e-4)
    for pair, message in [
        ((full, reduced), "smaller model first"),
        ((padded(X[1:, :1], y[1:]), full), "different data"),
        ((reduced, padded(X[::-1], y)), "not nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            jl.likelihood_ratio_test(*pair)
    with pytest.raises(TypeError, match="must come from `infer`"):
        jl.likelihood_ratio_test(reduced.result, full)


@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_differences_of_deviances_of_forty_million_observations(run):
    X, y = np.array([[0.0], [0.0], [1.0], [1.0]]), np.array([0, 1, 0, 1])
    cells = np.array([[14_000_001, 6_000_003], [13_994_005, 6_006_002]])
    expected = np.outer(cells.sum(1), cells.sum(0)) / cells.sum()
    fall = 2 * (cells * np.log(cells / expected)).sum()
    reduced, full = (run(jl.infer)(columns, y, weights=cells.ravel()) for columns in (0 * X, X))
    found = [
        run(jl.likelihood_ratio_test)(reduced, full).statistic,
        reduced.deviance - full.deviance,
        full.null_deviance - full.deviance,
        2 * (full.log_likelihood - reduced.log_likelihood),
        reduced.aic - full.aic + 2,
        reduced.bic - full.bic + np.log(cells.sum()),
        full.mcfadden_r2 * full.null_deviance,
    ]
    np.testing.assert_allclose(found, fall, rtol=1e-5)


def test_the_log_likelihood_of_huge_groups_keeps_its_digits():
    x, trials = np.arange(6.0)[:, None], np.full(6, 2**23)
    successes = np.random.default_rng(0).binomial(trials, expit(0.025 + 0.1 * x[:, 0]))
    table = padded(x, successes / trials, trials)
    peer = glm(x, np.c_[successes, trials - successes]).fit()
    assert table.log_likelihood == pytest.approx(peer.llf, abs=1e-3)


@pytest.mark.slow
def test_an_offset_with_traced_clusters_of_any_integers():
    X, y, rng = simulate()
    offset, codes = rng.normal(size=len(y)), rng.integers(25, size=len(y))
    clustered = jax.jit(lambda labels: jl.infer(X, y, offset=offset, clusters=labels))
    table = clustered(1000 * codes - 7)
    peer = glm(X, y, offset=offset).fit(tol=1e-14, cov_type="cluster", cov_kwds={"groups": codes})
    assert_close(table.coef, peer.params)
    assert_close(table.se, peer.bse)
    assert_close([table.deviance, table.null_deviance], [peer.deviance, peer.null_deviance])
    assert "cluster-robust (HC1)" in str(table)
    assert table.n_clusters == 25 and "clusters 4: too few" in str(clustered(codes % 4))
    assert np.isnan(clustered(0 * codes).se).all()
    with pytest.raises(TypeError, match="must hold integers"):
        clustered(1.0 * codes)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:There are only")
def test_no_more_clusters_than_parameters_warn():
    X, y, _ = simulate()
    rows = np.arange(len(y))

    def after_fit(function, X, y, clusters, **options):
        params = jl.infer(X, y, **options).result.params
        return function(params, X, y, clusters=clusters, **options)

    for call in [jl.infer, *(partial(after_fit, f) for f in (jl.covariance, jl.marginal_effects))]:
        call(X, y, clusters=rows % 5)
        for options in [{"clusters": rows % 4}, {"clusters": rows % 5, "weights": rows % 5}]:
            with pytest.warns(UserWarning, match="only 4 clusters for 4 parameters"):
                call(X, y, **options)
    assert np.linalg.matrix_rank(jl.infer(X, y, clusters=rows % 5).covariance) == 4
    assert jl.infer(np.c_[X, X], y, clusters=rows % 5).n_clusters == 5  # aliased ones do not count


def test_sampling_weights_without_an_intercept():
    X, y, rng = simulate()
    weights = rng.lognormal(size=len(y))
    peer = glm(X, y, intercept=False, var_weights=weights).fit(tol=1e-14, cov_type="HC0")
    for scale in (1, 1000):
        options = {"weights": scale * weights, "weight_kind": "sampling", "fit_intercept": False}
        table = jl.infer(X, y, **options)
        assert_close(table.se, peer.bse)
        assert_close(table.null_deviance, 2 * len(y) * np.log(2))
    assert table.names == ("x0", "x1", "x2")
    assert np.isnan(table.aic)


@pytest.mark.slow
def test_the_derivative_of_a_z_score_and_a_deviance(x64):
    X, y, rng = simulate(60, 2)
    direction = rng.normal(size=X.shape)
    gradient = jax.jit(jax.grad(lambda X: (table := jl.infer(X, y)).z[1] + table.deviance))(X)
    peers = (glm(X + step * direction, y).fit(tol=1e-14) for step in (1e-5, -1e-5))
    up, down = (peer.tvalues[1] + peer.deviance for peer in peers)
    assert np.sum(gradient * direction) == pytest.approx((up - down) / 2e-5, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": jl.OneVsAll(2)}, r"not support OneVsAll.*Use Softmax"),
        ({"model": jl.Linear()}, r"not support Linear.*OLS"),
        ({"kind": "HC2"}, "`kind` must be one of"),
        ({"weight_kind": "survey"}, "'frequency'.*'sampling'"),
        ({"clusters": [0, 1]}, "one label for each of the 4 rows"),
        ({"clusters": ["a"] * 4}, "one cluster only"),
        ({"clusters": ["a", None, "b", "b"]}, "`clusters` is missing at row 1"),
        ({"clusters": [0, 0, 1, 1], "kind": "HC3"}, "Use 'HC1' or 'HC0'"),
        ({"names": ["intercept", "dose"]}, "none for the intercept"),
        ({"firth": True, "weight_kind": "sampling"}, "Use one or the other"),
        ({"level": 95}, "such as 0.95"),
    ],
)
def test_bad_options_name_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        jl.infer([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], **options)


def test_bad_data_names_the_cause():
    X, y, _ = simulate()
    with pytest.raises(ValueError, match="one class only"):
        padded(X, 0 * y)
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 1"):
        padded(X, y)
