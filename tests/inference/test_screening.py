"""`score_test` against statsmodels and float64 NumPy, and `profiled=` for its follow-up."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import scipy.stats
import statsmodels.api as sm
from jax.experimental.sparse import BCOO
from problems import K, N, simulate
from scipy.special import expit

import jaxlogit as jl

X, Y = simulate()
RNG = np.random.default_rng(1)
COUNTS = RNG.binomial(2, np.linspace(0.02, 0.5, 7), (N, 7)).astype(np.int8)


def screen(candidates, X=X, y=Y, model=None, **options):
    return jl.score_test(jl.fit(X, y, model=model, **options).params, X, y, candidates, **options)


def by_hand(candidates, X=X, y=Y, weights=1.0):
    A, theta = np.c_[np.ones(len(y)), X - X.mean(axis=0)], np.zeros(X.shape[1] + 1)
    for _ in range(12):
        p = expit(A @ theta)
        weighted = A.T * (weights * p * (1 - p))
        theta += np.linalg.solve(weighted @ A, A.T @ (weights * (y - p)))
    left = candidates - A @ np.linalg.solve(weighted @ A, weighted @ candidates)
    return weights * (y - p) @ left / np.sqrt(weighted[0] @ left**2)


@pytest.fixture
def small_blocks(monkeypatch, empty_caches):
    monkeypatch.setattr("jaxlogit._src.api.inference.screening._block_width", lambda rows: 3)
    monkeypatch.setattr("jaxlogit._src.api.inference.screening._SPARSE_ENTRIES", 300)


FAMILIES = {
    "logit": (jl.Binary(), sm.families.Binomial(), True),
    "probit": (jl.Probit(), sm.families.Binomial(sm.families.links.Probit()), False),
    "poisson": (jl.Poisson(), sm.families.Poisson(), True),
}


@pytest.mark.slow_except("*logit")
@pytest.mark.parametrize("link", FAMILIES)
def test_against_statsmodels(dtype, link):
    model, family, intercept = FAMILIES[link]
    weights, offset = 1.0 + np.arange(N) % 3, np.sin(np.arange(N)) / 2
    found = screen(COUNTS, model=model, weights=weights, offset=offset, fit_intercept=intercept)
    A, rows = sm.add_constant(X) if intercept else X, {"freq_weights": weights, "offset": offset}
    null = sm.GLM(Y, A, family, **rows).fit(tol=1e-13)
    close = {"rtol": 2e-4, "atol": 1e-5} if dtype == np.float32 else {"rtol": 1e-7}
    for index, column in enumerate(COUNTS.T):
        full, start = sm.GLM(Y, np.c_[A, column], family, **rows), np.r_[null.params, 0]
        statistic, p = map(np.squeeze, full.score_test(start, k_constraints=1, observed=True)[:2])
        covariance = np.linalg.inv(-full.hessian(start, observed=True))
        step = (covariance @ full.score(start))[-1]
        expected = np.sign(step) * statistic**0.5, p, np.log(p), step, covariance[-1, -1] ** 0.5
        ours = [a[index] for a in (found.z, found.p, found.log_p, found.coef, found.se)]
        np.testing.assert_allclose(ours, expected, **close)


FORMS = {
    "int8": np.asarray,
    "list": np.ndarray.tolist,
    "float16": lambda a: a.astype(np.float16),
    "jax": jnp.asarray,
    "pandas": lambda a: pd.DataFrame(a).astype({0: float, 1: "Int64"}),
    "polars": pl.DataFrame,
    "csc": scipy.sparse.csc_matrix,
    "coo": scipy.sparse.coo_array,
    "bcoo": lambda a: BCOO.fromdense(jnp.asarray(a)),
}


def test_every_form_gives_the_same_tests_across_blocks(small_blocks):
    params, expected = jl.fit(X, Y).params, by_hand(COUNTS)
    for name, form in FORMS.items():
        found = jl.score_test(params, X, Y, form(COUNTS))
        np.testing.assert_allclose(found.z, expected, atol=1e-5, err_msg=name)
    found = jl.score_test(params, X, Y, COUNTS > 0)
    np.testing.assert_allclose(found.z, by_hand(1.0 * (COUNTS > 0)), atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_spanned_columns_are_nan_and_nearly_spanned_ones_keep_their_digits(form, dtype):
    rare, years = 1.0 * (np.arange(N) % 20 == 0), 2000 + 10 * X[:, 1]
    known = np.c_[X[:, :1], years, X[:, 2:], rare]
    spanned = np.c_[np.zeros(N), np.full(N, 0.1), 1 - rare, rare, X[:, 0] - 3 * X[:, 1]]
    hard = np.c_[rare + 0.01 * COUNTS[:, 0], 1e-25 * COUNTS[:, 1], 1e25 * COUNTS[:, 1]]
    # The empty columns keep a sparse matrix from being filled in.
    found = screen(form(np.c_[spanned, hard, COUNTS, np.zeros((N, 200))]), known)
    assert all(np.isnan(a[:5]).all() and np.isnan(a[15:]).all() for a in jax.tree.leaves(found))
    expected = by_hand(np.c_[COUNTS[:, [0, 1, 1]], COUNTS], known)
    np.testing.assert_allclose(found.z[5:15], expected, atol=3e-4)
    np.testing.assert_allclose(found.se[6:8], found.se[9] * np.array([1e25, 1e-25]), rtol=1e-4)


def test_a_large_mean_costs_no_digits_and_its_rounding_is_no_column():
    shares = RNG.dirichlet(np.ones(7), N)
    found = screen(np.c_[1.7e9 + COUNTS, shares.sum(axis=1)])
    np.testing.assert_allclose(found.z, np.r_[by_hand(COUNTS), np.nan], atol=1e-5)


@pytest.mark.parametrize(("mean", "kind"), [(30_000, np.int16), (1e6, np.float32)])
def test_a_large_mean_costs_no_digits_in_a_narrow_dtype(mean, kind):
    counts = np.random.default_rng(5).binomial(2, 0.3, (len(X), 4))
    found = screen((counts + mean).astype(kind))
    np.testing.assert_allclose(found.z, screen(counts.astype(np.int8)).z, atol=1e-5)


def test_rows_that_the_fit_has_separated_count_for_nothing():
    certain = (np.arange(N) % 10 == 0) & (Y == 1)
    with pytest.warns(jl.SeparationWarning) as caught:
        found = screen(np.c_[COUNTS, certain], np.c_[X, certain])
    assert "firth" not in str(caught[-1].message)
    expected = by_hand(COUNTS[~certain], X[~certain], Y[~certain])
    np.testing.assert_allclose(found.z, np.r_[expected, np.nan], atol=1e-5)


def test_log_p_holds_far_in_the_tail():
    candidates = Y[:, None] + np.logspace(-1, 1, 7) * COUNTS
    found = screen(candidates, weights=np.full(N, 1000))
    expected = np.log(2) + scipy.stats.norm.logsf(abs(by_hand(candidates, weights=1000)))
    assert expected.min() < -50_000 and found.p[0] == 0
    np.testing.assert_allclose(found.log_p, expected, rtol=1e-4)


@pytest.mark.parametrize("form", [pd.DataFrame, scipy.sparse.csc_array], ids=["frame", "sparse"])
def test_a_missing_value_raises_unless_its_row_is_dropped(form):
    holed = np.c_[COUNTS, np.zeros((N, 100))]
    holed[0, 2] = np.nan
    with pytest.raises(ValueError, match=r"`candidates`, column '?2'? holds NaN.*weight of 0"):
        screen(form(holed))
    found = screen(form(holed), weights=np.arange(N) > 0)
    np.testing.assert_allclose(found.z[:7], by_hand(COUNTS[1:], X[1:], Y[1:]), atol=1e-5)


def test_the_table_keeps_its_names():
    index, names = np.arange(N)[::-1], ["1e5", "007", "NaN", "=A1", "rs1", "é", "True"]
    frame, y = pd.DataFrame(COUNTS, index, names), pd.Series(Y, index)
    found = screen(frame, y=y)
    table = jax.jit(lambda found: found)(found).to_frame()
    assert table.index.tolist() == names and list(table) == ["coef", "se", "z", "p", "log_p"]
    np.testing.assert_allclose(table["p"], 2 * scipy.stats.norm.sf(abs(by_hand(COUNTS))), 1e-4)
    with pytest.raises(ValueError, match="indexes of `y` and `candidates` differ"):
        screen(frame.sort_index(), y=y)


def test_outcomes_under_vmap(small_blocks):
    outcomes = np.stack([Y, Y[::-1], 2 * Y])
    found = jax.vmap(lambda y: screen(COUNTS, y=y))(outcomes)
    expected = [by_hand(COUNTS), by_hand(COUNTS, y=Y[::-1]), np.full(7, np.nan)]
    np.testing.assert_allclose(found.z, expected, atol=1e-5)
    assert found.to_frame().loc[(1, 6), "z"] == found.z[1, 6]


@pytest.mark.slow
@pytest.mark.parametrize("form", [jnp.asarray, BCOO.fromdense], ids=["dense", "sparse"])
def test_jit_and_grad(form, small_blocks):
    def total(weights, candidates):
        found = screen(candidates, weights=weights)
        return found.log_p[1:8].sum(), found.z

    def exact(weights):
        return scipy.stats.norm.logsf(abs(by_hand(COUNTS, weights=weights))).sum()

    # The first of these is spanned, and the last has a missing value.
    candidates = np.c_[X[:, 0], COUNTS, np.r_[np.nan, np.ones(N - 1)]].astype(np.float32)
    weights, move = 1.0 + np.arange(N) % 3, np.cos(np.arange(N))
    slopes, z = jax.jit(jax.grad(total, has_aux=True))(weights, form(candidates))
    expected = np.r_[np.nan, by_hand(COUNTS, weights=weights), np.nan]
    np.testing.assert_allclose(z, expected, atol=1e-5)
    expected = (exact(weights + 1e-5 * move) - exact(weights - 1e-5 * move)) / 2e-5
    np.testing.assert_allclose(slopes @ move, expected, rtol=1e-3)


def test_memory_does_not_grow_with_the_candidates():
    params, many = jl.fit(X, Y).params, np.broadcast_to(COUNTS[:, :1], (N, 200_000))
    jl.score_test(params, X, Y, COUNTS)
    tracemalloc.start()  # which sees all arrays, since the tests evaluate in NumPy
    try:
        with jl.compile_mode("never"):
            found = jl.score_test(params, X, Y, many)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found.z, by_hand(COUNTS)[0], atol=1e-5)
    assert peak < 2 * many.size  # half of one copy in float32


def test_refusals():
    params = jl.fit(X, Y).params
    for wrong in (COUNTS.T, COUNTS[:, 0], COUNTS[:, :0]):
        with pytest.raises(ValueError, match="a row for each of the 240 rows"):
            jl.score_test(params, X, Y, wrong)
    with pytest.raises(TypeError, match="`candidates`, column 'site', is text"):
        jl.score_test(params, X, Y, pd.DataFrame({"site": ["a"] * N}))
    with pytest.raises(ValueError, match="not the optimum"):
        jl.score_test(jl.fit(X, Y, l2=0.1).params, X, Y, COUNTS)
    for model in (jl.Softmax(K), jl.Ordinal(K)):
        blank = jl.Params(np.zeros((5, *model.logit_shape)), np.zeros(model.intercept_shape), model)
        with pytest.raises(ValueError, match="one logit a row"):
            jl.score_test(blank, X, Y, COUNTS)


PROFILES = {
    "firth": {"firth": True},
    "no intercept": {"fit_intercept": False},
    "softmax": {"model": jl.Softmax(K)},
    "ordinal": {"model": jl.Ordinal(K)},
}


@pytest.mark.slow_except("firth")
@pytest.mark.parametrize("case", PROFILES)
def test_only_the_chosen_columns_are_profiled(case):
    X, y = simulate(jl.Softmax(K) if "model" in PROFILES[case] else jl.Binary(), n=60, d=3)
    frame, options = pd.DataFrame(X, columns=["a", "b", "2"]), PROFILES[case]
    wald, whole = (jl.infer(frame, y, intervals=kind, **options) for kind in ("wald", "profile"))
    found = jl.infer(frame, y, intervals="profile", profiled=["2", 0], **options)
    chosen = np.isin(found.names, ["a", "2"])
    for name in ("lower", "upper", "z", "p"):
        ours, of_all, of_none = (getattr(table, name) for table in (found, whole, wald))
        np.testing.assert_allclose(ours[chosen], of_all[chosen], rtol=1e-4)
        np.testing.assert_allclose(ours[~chosen], of_none[~chosen], rtol=1e-6)
    assert np.abs(whole.upper - wald.upper).min() > 1e-4
    table = found.to_frame()
    assert set(table[table["intervals"] == "profile"].reset_index()["term"]) == {"a", "2"}
    last_words = {line.split()[0]: line.split()[-1] for line in repr(found).splitlines() if line}
    assert [last_words[name] for name in frame] == ["profile", "wald", "profile"]
    assert "intervals" not in whole.to_frame()


@pytest.mark.slow
def test_a_follow_up_under_jit_and_vmap():
    def follow_up(column, **options):
        return jl.infer(jnp.column_stack([column, X[:, :2]]), Y, intervals="profile", **options)

    found = jax.jit(jax.vmap(lambda column: follow_up(column, profiled=0)))(COUNTS.T[:2])
    np.testing.assert_allclose(found.upper[1, 1], follow_up(COUNTS[:, 1]).upper[1], rtol=1e-4)
    assert found.to_frame()["intervals"].tolist() == ["wald", "profile", "wald", "wald"] * 2


def test_columns_that_cannot_be_profiled():
    for profiled in (5, -1, "age", [True, False], 1.0, [[0]]):
        with pytest.raises(ValueError, match="not one column of `X`"):
            jl.infer(X, Y, intervals="profile", profiled=profiled)
    with pytest.raises(ValueError, match="also the label of another column"):
        jl.infer(pd.DataFrame(X, columns=range(1, 6)), Y, intervals="profile", profiled=1)
    with pytest.raises(ValueError, match="is empty"):
        jl.infer(X, Y, intervals="profile", profiled=[])
    with pytest.raises(ValueError, match="Pass that too"):
        jl.infer(X, Y, profiled=0)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda column: jl.infer(X, Y, intervals="profile", profiled=column))(0)
