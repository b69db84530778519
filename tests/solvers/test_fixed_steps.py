"""With `tol=0`, a named solver takes its steps in a scan, with no test between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import K, N, name, simulate
from scipy.special import expit

import jaxlogit as jl

X, y = simulate()
SOLVERS = jl.Newton(), jl.IRLS(), jl.NewtonCG(), jl.LBFGS(), jl.BFGS(), jl.ConjugateGradient()


@pytest.mark.slow_except("Newton-Binary", "LBFGS-Binary")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K), jl.OneVsAll(K)], ids=name)
@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_they_are_the_steps_of_a_search_that_is_cut_short(solver, model):
    X, y = simulate(model)
    steps = 2 if solver.hessian != "none" else 5
    options = {"model": model, "solver": solver, "l2": 1e-3, "max_iter": steps, "history": True}
    fixed = jl.fit(X, y, tol=0, **options)
    with pytest.warns(jl.ConvergenceWarning):
        searched = jl.fit(X, y, tol=1e-30, **options)
    assert int(fixed.status) == jl.Status.MAX_ITER and int(fixed.n_iter) == steps
    np.testing.assert_allclose(fixed.params.coef, searched.params.coef, atol=1e-6)
    np.testing.assert_allclose(fixed.history, searched.history, rtol=1e-6)
    assert float(fixed.gap) == pytest.approx(float(searched.gap), rel=0.05, abs=1e-12)


@pytest.mark.core
def test_mapped_newton_steps_reach_the_optimum_and_have_its_derivative(dtype):
    def fitted(l2):
        return jl.fit(X, y, l2=l2, solver=jl.Newton(), tol=0, max_iter=8).params.to_vector()

    grid, A = np.array([0.1, 0.001, -1], dtype), np.c_[np.ones(N), X]
    found = jax.jit(jax.vmap(lambda l2: jax.jvp(fitted, (l2,), (jnp.ones_like(l2),))))(grid)
    thetas, changes = np.asarray(found, float)
    for l2, theta, change in zip(grid[:2], thetas, changes, strict=False):
        np.testing.assert_allclose(theta, reference.optimum(X, y, l2=l2).to_vector(), atol=1e-6)
        p, ridge = expit(A @ theta), np.r_[0, np.ones(X.shape[1])]
        hessian = A.T * (p * (1 - p)) @ A / N + np.diag(l2 * ridge)
        np.testing.assert_allclose(change, -np.linalg.solve(hessian, ridge * theta), atol=1e-4)
    assert np.isnan(thetas[2]).all() and not changes[2].any()


def test_the_line_search_holds_from_a_start_where_newton_overshoots():
    start = jl.Params(np.full(X.shape[1], 30.0), 0.0)
    result = jl.fit(X, y, solver=jl.Newton(), init=start, tol=0, max_iter=20, history=True)
    assert (np.diff(result.history) <= 1e-7).all()
    assert reference.true_gap(result.params, X, y) <= 1e-6


def test_a_column_that_is_the_rounded_sum_of_two_is_left_alone():
    narrow = X.astype(np.float32)
    table = np.c_[narrow, narrow[:, 0] + narrow[:, 1]]
    coef = np.asarray(jl.fit(table, y, solver=jl.Newton(), tol=0, max_iter=20).params.coef)
    np.testing.assert_allclose(coef, [*reference.optimum(X, y).coef, 0], atol=1e-5)


def test_bad_input_is_still_refused():
    with pytest.raises(ValueError, match="row 0"):
        jl.fit(np.r_[X[:1] * np.nan, X[1:]], y, solver=jl.Newton(), tol=0, max_iter=20)


@pytest.mark.optimized
def test_the_gap_is_dead_code_unless_it_is_read():
    def fusions(field):
        def fit(l2, X, y):
            return getattr(jl.fit(X, y, l2=l2, solver=jl.Newton(), tol=0, max_iter=8), field)

        table, lanes = np.zeros((2000, 20), np.float32), np.zeros(8, np.float32)
        program = jax.jit(jax.vmap(fit, (0, None, None))).lower(lanes, table, table[:, 0])
        return program.compile().as_text().count(" fusion(")

    # The budget is about a tenth above what the program has.
    assert fusions("params") <= 135 < fusions("gap")
