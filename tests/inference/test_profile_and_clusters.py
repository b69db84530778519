"""Profile likelihood, two-way clusters, and inference on an X that is not dense."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from problems import K, N, simulate
from scipy.special import expit
from scipy.stats import chi2

import jaxlogit as jl

X, y = simulate(n=80, d=2)
CUTOFF = chi2.ppf(0.95, 1)


def held_deviance(A, y, column, value):
    return (
        sm.GLM(y, np.delete(A, column, 1), sm.families.Binomial(), offset=value * A[:, column])
        .fit(tol=1e-12)
        .deviance
    )


def test_the_ends_are_where_the_deviance_has_risen_by_the_cutoff(dtype):
    far = X * [1, 50] + [0, 300]
    table, A = jl.infer(far, y, intervals="profile"), sm.add_constant(far)
    for j in range(3):
        rises = [
            held_deviance(A, y, j, float(end)) - table.deviance
            for end in (table.lower[j], table.upper[j], 0)
        ]
        assert_allclose(rises[:2], CUTOFF, atol=1e-3)
        assert_allclose(
            [table.p[j], table.to_frame()["p"].iloc[j]], chi2.sf(rises[2], 1), rtol=2e-3
        )
    assert_allclose(table.se, jl.infer(far, y).se)


@pytest.mark.slow
def test_firths_profile_is_of_the_penalized_likelihood():
    A = sm.add_constant(np.c_[X, y * (np.arange(80) < 12)])

    def deviance(theta):
        p = expit(A @ theta)
        return (
            2 * np.logaddexp(0, (1 - 2 * y) * (A @ theta)).sum()
            - np.linalg.slogdet(A.T * (p * (1 - p)) @ A)[1]
        )

    table = jl.infer(A[:, 1:], y, firth=True, intervals="profile")
    rises = [
        scipy.optimize.minimize(lambda rest, end=end: deviance(np.r_[rest, end]), np.zeros(3)).fun
        - deviance(np.asarray(table.coef, float))
        for end in (table.lower[3], table.upper[3], 0)
    ]
    assert_allclose(rises, [CUTOFF, CUTOFF, table.z[3] ** 2], atol=2e-3)


def skewed(seed):
    """Few rows, some far out, so that Firth's penalty has several optima beside the estimate."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.standard_t(2, 20), rng.lognormal(0, 1.5, 20)]).astype(np.float32)
    return X, 1.0 * (X @ [2, 1] - 1 + rng.logistic(size=20) > 0)


def firth_deviances(A, y, thetas):
    z = thetas @ A.T
    variances = expit(z) * expit(-z)
    information = np.einsum("...i,ij,ik->...jk", variances, A, A)
    return 2 * np.logaddexp(0, (1 - 2 * y) * z).sum(axis=-1) - np.linalg.slogdet(information)[1]


def firth_rise(X, y, table, j, value):
    """The profile's rise, by a grid over the other two coefficients and descents from its best."""
    A, estimate = sm.add_constant(X.astype(float)), np.asarray(table.coef, float)
    steps = np.sinh(np.linspace(-4, 4, 81))
    grid = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * np.delete(table.se, j)

    def held(rest):
        return firth_deviances(A, y, np.insert(rest, j, value, axis=-1))

    starts = grid[np.argsort(held(grid))[:8]]
    lowest = min(scipy.optimize.minimize(held, a, method="Nelder-Mead").fun for a in starts)
    return lowest - firth_deviances(A, y, estimate)


def assert_on_firths_profile(X, y, table):
    for j in range(3):
        rises = [firth_rise(X, y, table, j, float(a)) for a in (table.lower[j], table.upper[j], 0)]
        assert_allclose(rises, [CUTOFF, CUTOFF, table.z[j] ** 2], atol=5e-3)


SEEDS = [3, 4, 12]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_firths_profile_takes_the_best_of_its_local_optima(dtype, seed):
    X, y = skewed(seed)
    assert_on_firths_profile(X, y, jl.infer(X, y, firth=True, intervals="profile"))


@pytest.mark.slow
def test_it_does_so_under_jit_and_vmap():
    Xs, ys = map(np.stack, zip(*map(skewed, SEEDS), strict=True))
    tables = jax.jit(jax.vmap(lambda X, y: jl.infer(X, y, firth=True, intervals="profile")))(Xs, ys)
    for lane in range(len(SEEDS)):
        assert_on_firths_profile(Xs[lane], ys[lane], tables[lane])


@pytest.mark.slow
def test_the_published_interval_of_the_endometrial_study(shared):
    data = pd.read_csv(shared / "data" / "classic" / "endometrial.csv")
    row = (
        jl.infer(data.drop(columns="y"), data["y"], firth=True, intervals="profile")
        .to_frame()
        .loc["NV"]
    )
    assert_allclose(row[["lower", "upper"]], [0.610, 7.855], atol=1e-3)
    assert row["p"] == pytest.approx(0.0091, abs=5e-5)


def test_a_separated_coefficient_gets_its_one_finite_end():
    A = sm.add_constant(np.c_[X, y * (np.arange(80) < 12), X[:, 0]])
    with pytest.warns(jl.SeparationWarning):
        table = jl.infer(A[:, 1:], y, intervals="profile")
    assert table.upper[3] == np.inf and np.isnan(table.coef[3]) and np.isnan(table.lower[4])
    assert_allclose(
        held_deviance(A[:, :4], y, 3, float(table.lower[3])) - table.deviance, CUTOFF, atol=2e-3
    )
    assert np.isfinite(np.array([table.lower[:3], table.upper[:3], table.p[:3]])).all()
    assert "inf" in next(line for line in repr(table).splitlines() if line.startswith("x2"))


@pytest.mark.slow
@pytest.mark.parametrize("model", [jl.Softmax(K), jl.Ordinal(K), jl.Poisson()], ids=str)
def test_other_models_have_profiles(model):
    X, y = simulate(jl.Softmax(K), n=80, d=2)
    table = jl.infer(X, y, model=model, intervals="profile")
    assert_allclose(table.upper - table.lower, 3.92 * table.se, rtol=0.06)
    if not isinstance(model, jl.Softmax):
        held = jl.infer(X[:, :1], y, model=model, offset=table.upper[-1] * X[:, 1])
        assert_allclose(held.deviance - table.deviance, CUTOFF, atol=2e-3)


@pytest.mark.slow
def test_an_end_is_traced_and_differentiated():
    def upper(weight):
        return jl.infer(X, y, weights=jnp.where(y == 1, weight, 1), intervals="profile").upper[1]

    value, slope = jax.jit(jax.value_and_grad(upper))(2.0)
    assert_allclose([value, slope], [upper(2.0), (upper(2.05) - upper(1.95)) / 0.1], rtol=5e-3)


def test_a_profile_refuses_robust_errors():
    with pytest.raises(ValueError, match="trusts the likelihood"):
        jl.infer(X, y, intervals="profile", kind="HC0")


def test_two_way_clusters_agree_with_statsmodels():
    (X, y), ways = simulate(), np.random.default_rng(0).integers([20, 30], size=(N, 2))
    expected = (
        sm.Logit(y, sm.add_constant(X))
        .fit(disp=0, cov_type="cluster", cov_kwds={"groups": ways})
        .bse
    )
    for clusters in (ways, (ways[:, 0].astype(str), ways[:, 1]), pd.DataFrame(ways)):
        table = jl.infer(X, y, clusters=clusters)
        assert_allclose(table.se, expected, rtol=1e-4)
    assert table.n_clusters == 20 and "two-way" in repr(table)
    assert_allclose(
        jax.jit(lambda ways: jl.covariance(table.result.params, X, y, clusters=ways))(ways),
        table.covariance,
        atol=1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K)], ids=str)
def test_a_sparse_x_gives_the_table_of_its_dense_form(model, kept_sparse):
    X, y = simulate(model)
    X = np.c_[X * (X > 0.3), X[:, 0] * (X[:, 0] > 0.3)]
    sparse = scipy.sparse.csr_array(X)
    for errors in ({}, {"kind": "HC3"}, {"clusters": np.arange(N) % 40}):
        found, expected = (jl.infer(matrix, y, model=model, **errors) for matrix in (sparse, X))
        assert_allclose([found.coef, found.se], [expected.coef, expected.se], atol=1e-4)
    tests = [
        jl.likelihood_ratio_test(jl.infer(X[:, :2], y, model=model), jl.infer(full, y, model=model))
        for full in (sparse, X)
    ]
    assert_allclose(*tests, rtol=1e-3)


@pytest.mark.slow
def test_a_categorical_x_aliases_its_last_level(kept_sparse):
    X, y = simulate()
    matrix = jl.CategoricalMatrix(X, np.arange(N) % 4, [4])
    assert_allclose(jl.infer(matrix, y).se, jl.infer(matrix.toarray(), y).se, rtol=1e-4)
