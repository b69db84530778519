"""The lasso and the group lasso on more columns than rows, where most columns are screened out."""

import jax
import numpy as np
import pytest
from fuzz.judge import judge
from problems import name

import jaxlogit as jl
from experiments.bench.passes import count_passes

ROWS, COLUMNS = 60, 520
GROUPS = np.random.default_rng(0).integers(150, size=COLUMNS)  # scattered, and of uneven sizes


def wide(model=None):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(ROWS, COLUMNS))
    scores = X[:, :6] @ rng.normal(size=(6, getattr(model, "k", 2)))
    return X.astype(np.float32), (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


@pytest.mark.slow_except("float32-Binary")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(3)], ids=name)
def test_no_group_outside_a_working_set_could_lower_the_objective(model, dtype):
    X, y = wide(model)
    X = X * 10.0 ** np.random.default_rng(1).uniform(-1, 0.3, COLUMNS).astype(np.float32)
    fits = jl.path(X, y, model=model, penalty=jl.GroupLasso("auto", GROUPS), n_penalties=5)
    assert not fits.params.coef[0].any()
    for index in (1, 4):
        penalty = jl.GroupLasso(float(fits.grid[index]), GROUPS)
        assert judge(fits[index], model, X, 1.0 * y, penalty=penalty) == "solved"


@pytest.mark.parametrize("strength", [0.0, 0.02])
def test_a_group_lasso_beside_l1_from_a_cold_start(strength):
    X, y = wide()
    options = {"penalty": jl.GroupLasso(strength, GROUPS), "l1": 0.03}
    result = jl.fit(X, y, **options)
    assert judge(result, jl.Binary(), X, 1.0 * y, **options) == "solved"
    assert 0 < np.count_nonzero(result.params.coef) < COLUMNS / 4


@pytest.mark.slow
def test_a_traced_group_lasso_on_each_of_several_tables_is_the_plain_one():
    X, y = wide()
    tables, grid = np.stack([X, X[:, ::-1]]), np.float32([0.1, 0.05])

    def losses(X):
        return jl.path(X, y, penalty=jl.GroupLasso(grid, GROUPS), fit_intercept=False).loss

    plain = np.stack([losses(X) for X in tables])
    np.testing.assert_allclose(jax.jit(jax.vmap(losses))(tables), plain, atol=1e-6)


def test_a_row_of_codes_and_a_bound_on_one_side_hide_no_column():
    X, y = wide()
    X[0], y[0] = 1e5, 1
    grid, bounds = np.float32([0.1, 0.07, 0.05]), (0.0, np.inf)
    fits = jl.path(X, y, l1=grid, bounds=bounds)
    assert judge(fits[-1], jl.Binary(), X, 1.0 * y, l1=grid[-1], bounds=bounds) == "solved"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["l1", "groups"])
def test_a_path_reads_X_less_than_twice_a_penalty(kind):
    X, y = wide()
    grid = np.geomspace(0.2, 0.04, 20)
    options = {"l1": grid} if kind == "l1" else {"penalty": jl.GroupLasso(grid / 1.5, GROUPS)}
    assert 20 <= count_passes(lambda: jl.path(X, y, **options), X.shape) < 40


@pytest.mark.slow
def test_counts_of_very_different_sizes_take_few_steps():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(60, 600))
    y = rng.poisson(np.exp(X[:, :4] @ [2, -2, 1, 1] + 3))
    result = jl.fit(X, y, model=jl.Poisson(), l1=0.01)
    # With curvatures in float32 it takes 200.
    assert result.converged and result.n_iter <= 160
