"""Plain calls that differ a little trace nothing anew, and padding changes no answer."""

from functools import partial

import jax
import numpy as np
import pytest
import reference
from problems import D, K, N, lane, simulate

import jaxlogit as jl
from jaxlogit._src.execution import plan

X, y = simulate()
KEY = jax.random.key(0)
FEWER = X[:233, :4], y[:233]


def assert_solved(result, X=X, y=y, **options):
    assert reference.true_gap(jax.device_get(result.params), X, y, **options) <= 1e-6


@pytest.mark.core
def test_a_fit_with_other_keywords(new_programs):
    jl.fit(X, y)
    offset, l2, start = np.sin(np.arange(N)), np.linspace(0, 1, D), jl.Params(np.ones(D), 1.0)
    with new_programs() as seen:
        fits = [jl.fit(X, y, offset=offset), jl.fit(X, y, l2=l2), jl.fit(X, y, max_iter=10**12)]
        unmoved = jl.fit(X, y, init=start, tol=0, max_iter=0)
        loose = jl.fit(X, y, tol=0.1)
    assert not seen
    for result, options in zip(fits, [{"offset": offset}, {"l2": l2}, {}], strict=True):
        assert_solved(result, **options)
    np.testing.assert_allclose(unmoved.params.to_vector(), 1, rtol=1e-6)
    assert int(loose.n_iter) < int(fits[2].n_iter)


def test_a_tol_that_is_given_is_not_the_default():
    """Only the default goes on to a share of a tiny objective."""
    X, y = simulate(n=40, d=30)
    default, given = (jl.fit(X, y, l2=1e-9, tol=tol) for tol in (None, 1e-6))
    assert int(default.n_iter) > int(given.n_iter)


@pytest.mark.parametrize("kind", ["l2", "l1"])
def test_a_path_of_another_length(kind, new_programs):
    jl.path(X, y, **{kind: "auto"}, n_penalties=12)
    with new_programs() as seen:
        fits = jl.path(*FEWER, **{kind: "auto"}, n_penalties=9)
    assert not seen and fits.loss.shape == fits.grid.shape == (9,)
    find = reference.optimum if kind == "l2" else reference.box_optimum
    for index, strength in enumerate(np.asarray(fits.grid)):
        least = reference.objective(find(*FEWER, **{kind: strength}), *FEWER, **{kind: strength})
        assert np.asarray(fits.loss)[index] == pytest.approx(least, abs=1e-6)


def test_cross_validation_over_another_grid_never_chooses_its_padding(new_programs):
    jl.cross_validate(X, y, l2=np.logspace(-2, 2, 8))
    grid = np.logspace(-1, 2, 5)  # whose first value is the best, and is what pads it
    with new_programs() as seen:
        found = jax.device_get(jl.cross_validate(X, y, l2=grid))
    assert not seen and found.scores.shape == found.fits.status.shape == (5, 5)
    assert found.best == found.scores.mean(axis=1).argmin() == 0 and found.best_1se < 5
    assert_solved(found.result, l2=grid[0])


def test_a_refit_and_a_table_share_the_solver_of_a_fit(empty_caches, monkeypatch):
    traced, evaluate = [], jl.Newton.step
    monkeypatch.setattr(jl.Newton, "step", lambda *args: traced.append(1) or evaluate(*args))
    jl.fit(X, y)
    jl.infer(X, y)
    assert len(traced) == 1
    jl.cross_validate(X, y, l2=[0.1, 0.01])
    assert len(traced) == 2  # once more, for the folds' lanes


@pytest.mark.parametrize("clustered", [False, True])
def test_a_bootstrap_of_another_size_keeps_its_draws(clustered, new_programs):
    clusters = np.arange(N) // 9 if clustered else None
    for key in jax.random.split(KEY, 4):  # a loop traces a little when its lanes first end apart
        jl.bootstrap(key, X, y, n_resamples=8, clusters=clusters)
    options = {"n_resamples": 5, "clusters": clusters[:233] if clustered else None}
    with new_programs() as seen:
        fits = jl.bootstrap(KEY, *FEWER, **options)
    assert not seen and fits.loss.shape == (5,)
    units = 26 if clustered else 233
    for index, weights in enumerate(np.asarray(jl.bootstrap_weights(KEY, 233, **options))):
        drawn = jax.random.randint(jax.random.fold_in(KEY, index), (units,), 0, units, np.int32)
        counts = np.bincount(drawn, minlength=units)
        np.testing.assert_array_equal(weights, counts[clusters[:233]] if clustered else counts)
        assert_solved(lane(jax.device_get(fits), index), *FEWER, weights=weights)


def test_a_bootstrap_keeps_the_draws_of_a_key_whose_length_would_change_them():
    with jax.threefry_partitionable(False):
        fits = jax.device_get(jl.bootstrap(KEY, *FEWER, n_resamples=2))
        drawn = jax.random.randint(jax.random.fold_in(KEY, 1), (233,), 0, 233, np.int32)
    assert_solved(lane(fits, 1), *FEWER, weights=np.bincount(drawn, minlength=233))


AFTER_A_FIT = {
    "covariance": (jl.covariance, 0),
    "clusters": (lambda p, X, y: jl.covariance(p, X, y, clusters=np.arange(len(y)) // 4), 0),
    "marginal_effects": (jl.marginal_effects, 0),
    "diagnostics": (jl.diagnostics, 0),
    "loo_logits": (partial(jl.loo_logits, l2=0.1), 0.1),
    "laplace": (partial(jl.laplace, l2=0.1), 0.1),
    "l1_max": (lambda p, X, y: jl.l1_max(X, y, model=p.model), 0),
    "auto": (lambda p, X, y: jl.path(X, y, model=p.model, l2="auto", n_penalties=2).grid, 0),
}


@pytest.mark.slow_except("covariance-Binary", "laplace-Softmax")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K)], ids=["Binary", "Softmax"])
@pytest.mark.parametrize("name", AFTER_A_FIT)
def test_what_starts_from_a_fit_is_as_without_padding(name, model, new_programs, monkeypatch):
    (function, l2), (X, y) = AFTER_A_FIT[name], simulate(model)
    tables = [(X, y), (X[:233, :4], y[:233])]
    first, second = [(reference.optimum(*table, model=model, l2=l2), *table) for table in tables]
    function(*first)
    with new_programs() as seen:
        padded = function(*second)
    assert not seen
    monkeypatch.setattr(plan, "is_padded", lambda cells, platform: False)
    for a, b in zip(*map(jax.tree.leaves, (padded, function(*second))), strict=True):
        assert isinstance(a, jax.Array) and a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
