"""Columns in extreme units, and rows of extreme leverage."""

import jax
import numpy as np
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose
from problems import K, simulate

import jaxlogit as jl

Z, y = simulate(d=3)
PEER = sm.Logit(y, sm.add_constant(Z))


def in_units(unit):
    return Z * [1, unit, 1], np.array([1, 1, unit, 1])


def extreme(dtype, side):
    """A unit whose square the dtype cannot hold."""
    return (1e24 if dtype == np.float32 else 1e170) ** side


@pytest.mark.slow_except("float32-*-model")
@pytest.mark.parametrize("kind", ["model", "HC0"])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_table_follows_the_units_of_a_column(dtype, side, kind):
    X, units = in_units(extreme(dtype, side))
    table = jl.infer(X, y, kind=kind)
    expected = PEER.fit(disp=0, cov_type="nonrobust" if kind == "model" else kind)
    assert_allclose(table.se * units.astype(dtype), expected.bse, rtol=1e-4)
    assert_allclose(table.p, expected.pvalues, rtol=2e-3)
    assert_allclose(table.upper * units.astype(dtype), expected.conf_int()[:, 1], atol=1e-4)
    assert np.argwhere(np.isnan(table.covariance)).tolist() == [[2, 2]]
    assert_allclose(float(table.covariance[1, 2]) * units[2], expected.cov_params()[1, 2], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("side", [-1, 1])
def test_so_does_all_that_starts_from_a_fit(dtype, side):
    X, units = in_units(extreme(dtype, side))
    params, expected = jl.fit(X, y).params, PEER.fit(disp=0)
    effects = np.asarray(jl.marginal_effects(params, X, y).se) * units[1:]
    assert_allclose(effects, expected.get_margeff().margeff_se, rtol=1e-4)
    ends = [np.asarray(jl.infer(own, y, intervals="profile").lower) for own in (X, Z)]
    assert_allclose(ends[0] * units, ends[1], atol=1e-4)
    posterior = jl.laplace(params, X, y)
    assert np.argwhere(np.isnan(posterior.covariance)).tolist() == [[2, 2]]
    draws = np.asarray(posterior.sample(jax.random.key(0), 4000).coef) * units[1:]
    assert_allclose(draws.std(axis=0), expected.bse[1:], rtol=0.05)
    with pytest.raises(ValueError, match="cannot hold the variance"):
        jl.covariance(params, X, y)


@pytest.mark.slow
def test_and_its_derivative_under_jit_and_vmap():
    def error(weight, unit):
        table = jl.infer(Z * jax.numpy.array([1, unit, 1]), y, weights=weight * np.ones(len(y)))
        return table.se[2] * unit, table.result.status

    each = jax.vmap(jax.value_and_grad(error, has_aux=True), (None, 0))
    (se, status), slope = jax.jit(each)(1.0, np.float32([1, 1e-24, 1e24, 1e-35]))
    expected = PEER.fit(disp=0).bse[2]
    assert_allclose(se[:3], expected, rtol=1e-4)
    assert_allclose(slope[:3], -expected / 2, rtol=1e-3)
    assert np.isnan(se[3]) and status[3] == jl.Status.INVALID_INPUT


@pytest.mark.parametrize("unit", [1e-35, 1e35])
def test_a_column_beyond_the_working_range_is_refused_and_not_called_aliased(unit):
    X = in_units(unit)[0]
    with pytest.raises(ValueError, match="Column 'b' of `X` is in units so extreme"):
        jl.infer(X, y, names=["a", "b", "c"])
    with pytest.raises(ValueError, match="Column 1 of `X` is in units so extreme"):
        jl.loo_logits(jl.fit(X, y).params, X, y)


def with_lone_row(case):
    """The first row has a column all or nearly to itself."""
    labels, lone = 1.0 * y, 1.0 * (np.arange(len(y)) == 0)
    labels[0], noise = 0.9, np.random.default_rng(1).normal(size=len(y))
    columns = {"alone": lone, "constant": 1 - lone, "outlier": 300 * lone + noise - y}
    return np.column_stack([Z, columns.get(case, lone + 1e-3 * noise)]), labels


def left_out(X, y, **options):
    params = reference.optimum(X[1:], y[1:], **options)
    return X[0] @ params.coef + params.intercept


@pytest.mark.slow_except("float32-alone-0", "float32-outlier-0")
@pytest.mark.parametrize(
    "case, l2", [("alone", 0), ("constant", 0), ("alone", 1e-6), ("nearly", 0), ("outlier", 0)]
)
def test_leaving_out_a_row_of_leverage_near_one_gives_the_refit(dtype, case, l2):
    X, labels = with_lone_row(case)
    found = jl.loo_logits(jl.fit(X, labels, l2=l2).params, X, labels, l2=l2)
    expected = left_out(Z if case in ("alone", "constant") else X, labels, l2=l2)
    assert_allclose(found[0], expected, rtol=1e-3, atol=1e-3)
    assert_allclose(found[-1], left_out(X[::-1], labels[::-1], l2=l2), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", [jl.Softmax(K), jl.OneVsAll(K)], ids=["softmax", "one-vs-all"])
def test_also_with_several_logits(model):
    X, targets = with_lone_row("alone")[0], np.eye(K)[simulate(model, d=3)[1]]
    targets[0] = 0.6, 0.3, 0.1
    found = jl.loo_logits(jl.fit(X, targets, model=model).params, X, targets)
    refit = jl.fit(Z[1:], targets[1:], model=model).params
    assert_allclose(found[0], jl.logits(refit, Z)[0], atol=1e-3)
    if isinstance(model, jl.Softmax):
        assert np.isnan(jl.infer(X, targets, model=model, kind="HC3").se[-1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["alone", "outlier"])
def test_also_under_jit_vmap_and_grad(case):
    X, labels = with_lone_row(case)

    def first(l2):
        return jl.loo_logits(jl.fit(X, labels, l2=l2).params, X, labels, l2=l2)[0]

    found, slope = jax.jit(jax.vmap(jax.value_and_grad(first)))(np.float32([1e-5, 2e-5]))
    low, middle, high = (left_out(X, labels, l2=l2) for l2 in (1e-6, 1e-5, 1.9e-5))
    assert_allclose(found[0], middle, rtol=1e-3)
    assert_allclose(slope[0], (high - low) / 1.8e-5, rtol=0.01)
