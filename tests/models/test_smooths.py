"""P-splines: a basis that spans the intercept, and a penalty with a null space."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz.structures import Differences, b_splines
from scipy.special import expit

import jaxlogit as jl

RNG = np.random.default_rng(1)
DOSE = RNG.random(500)
Y = 1.0 * (np.cos(6 * DOSE) + DOSE + RNG.logistic(size=500) > 0)
STRENGTHS = 1.3 * np.logspace(-4, 6, 11)


def roughness(knots):
    operator = np.diff(np.eye(knots), 2, axis=0)
    return operator.T @ operator


def smooth(basis, strength):
    """The optimum's logits, with a line and the second differences themselves as parameters."""
    knots = basis.shape[1]
    summed = np.tril(np.ones((knots, knots)))
    Z, theta = basis @ summed @ summed, np.zeros(knots)
    ridge = np.r_[0, 0, np.full(knots - 2, strength)]
    for _ in range(25):
        p = expit(Z @ theta)
        hessian = (Z.T * (p - p**2)) @ Z / len(Y) + np.diag(ridge)
        theta -= np.linalg.solve(hessian, Z.T @ (p - Y) / len(Y) + ridge * theta)
    return Z @ theta


def check(result, basis, expected):
    assert result.converged and 0.3 < result.loss < 0.7 and abs(result.params.coef).max() < 100
    logits = basis @ np.asarray(result.params.coef, float) + float(result.params.intercept)
    np.testing.assert_allclose(logits, expected, atol=2e-3)


PENALTIES = {
    "float64": lambda s, knots: jl.Quadratic(s * roughness(knots)),
    "float32": lambda s, knots: jl.Quadratic(np.float32(s) * np.float32(roughness(knots))),
    "your own": lambda s, knots: Differences(s, 2, 1),
}


@pytest.mark.parametrize("kind", PENALTIES)
@pytest.mark.parametrize("knots", [12, pytest.param(40, marks=pytest.mark.slow)])
def test_every_strength_is_solved(kind, knots, dtype):
    basis = b_splines(DOSE, knots)
    for strength in STRENGTHS:
        result = jl.fit(basis, Y, penalty=PENALTIES[kind](strength, knots))
        check(result, basis, smooth(basis, strength))


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_strengths_are_mapped_under_jit(fit_intercept, dtype):
    basis = b_splines(DOSE, 12)

    def at(strength):
        penalty = jl.Quadratic(strength * jnp.asarray(roughness(12)))
        return jl.fit(basis, Y, penalty=penalty, fit_intercept=fit_intercept)

    fits = jax.jit(jax.vmap(at))(STRENGTHS)
    for index, strength in enumerate(STRENGTHS):
        check(fits[index], basis, smooth(basis, strength))


@pytest.mark.parametrize("exact", ["float64", "whole numbers"])
def test_eigenvalues_below_the_rounding_of_float32_count_in_an_exact_matrix(exact):
    basis, strength = b_splines(DOSE, 160), 1234.567 if exact == "float64" else 1000.0
    matrix = strength * roughness(160)
    penalty = jl.Quadratic(matrix if exact == "float64" else jnp.asarray(matrix))
    check(jl.fit(basis, Y, penalty=penalty), basis, smooth(basis, strength))


@pytest.mark.parametrize("log_strength", [-4.0, 9.0])
def test_the_derivative_by_the_strength_is_that_of_the_optimum(log_strength):
    basis = b_splines(DOSE, 12)

    def first_logit(log_strength):
        penalty = jl.Quadratic(jnp.exp(log_strength) * jnp.asarray(roughness(12)))
        return jl.logits(jl.fit(basis, Y, penalty=penalty).params, basis)[0]

    above, below = (smooth(basis, np.exp(log_strength + change))[0] for change in (1e-3, -1e-3))
    expected = (above - below) / 2e-3
    assert jax.grad(first_logit)(log_strength) == pytest.approx(expected, rel=2e-3, abs=1e-6)


def test_a_float32_matrix_that_has_lost_its_smoothest_curves_does_not_converge():
    across = np.random.default_rng(4).random(500)
    basis = (b_splines(DOSE, 7)[:, :, None] * b_splines(across, 7)[:, None]).reshape(500, -1)
    matrix = 1e-3 * np.kron(roughness(7), np.eye(7)) + 1e3 * np.kron(np.eye(7), roughness(7))
    assert jl.fit(basis, Y, penalty=jl.Quadratic(matrix)).converged
    with pytest.warns(jl.ConvergenceWarning, match="x64"):
        assert not jl.fit(basis, Y, penalty=jl.Quadratic(np.float32(matrix))).converged


def test_small_eigenvalues_beside_large_ones_count_and_loss_agrees(dtype):
    basis, matrix = b_splines(DOSE, 20), 1e6 * roughness(20)
    apart = jl.fit(basis, Y, penalty=jl.Quadratic(matrix), l2=1.0)
    together = jl.Quadratic(matrix + np.eye(20))
    result = jl.fit(basis, Y, penalty=together)
    assert result.converged and abs(result.loss - apart.loss) < 1e-6
    assert abs(jl.loss(result.params, basis, Y, penalty=together) - apart.loss) < 1e-6


@pytest.mark.slow
def test_a_traced_matrix_that_curves_down_is_invalid():
    def status(sign):
        matrix = jnp.array([[1, 2 * sign], [2 * sign, 1.0]])
        return jl.fit(np.c_[DOSE, DOSE**2], Y, penalty=jl.Quadratic(matrix)).status

    assert jax.vmap(status)(jnp.array([0.5, 1.0])).tolist() == [0, jl.Status.INVALID_INPUT]


@pytest.mark.parametrize("held_by", ["l1", "bounds"])
def test_a_smooth_beside_columns_that_are_held_at_zero(held_by, dtype):
    basis, noise = b_splines(DOSE, 12), np.random.default_rng(2).normal(size=(500, 3))
    is_noise = np.arange(15) >= 12
    width = np.where(is_noise, 0, np.inf)
    options = {"l1": 1.0 * is_noise} if held_by == "l1" else {"bounds": (-width, width)}
    for strength in STRENGTHS:
        penalty = jl.Quadratic(np.pad(strength * roughness(12), (0, 3)))
        result = jl.fit(np.c_[basis, noise], Y, penalty=penalty, **options)
        check(result, np.c_[basis, noise], smooth(basis, strength))


@pytest.mark.slow
def test_a_smooth_with_too_many_knots_for_a_cheap_hessian():
    rng = np.random.default_rng(3)
    dose = rng.random(60_000)
    basis, y = b_splines(dose, 140), np.cos(6 * dose) + rng.logistic(size=len(dose)) > 0
    whole, less_one = (
        jl.fit(basis, y, penalty=jl.Quadratic(1e-4 * roughness(140)), fit_intercept=intercept)
        for intercept in (True, False)
    )
    assert whole.converged and abs(whole.params.coef).max() < 100
    assert abs(whole.loss - less_one.loss) < 1e-6


def test_proportions_with_tiny_cells_span_the_intercept():
    shares = RNG.dirichlet(np.full(8, 0.05), 500)
    whole, less_one = jl.fit(shares, Y), jl.fit(shares[:, 1:], Y)
    assert whole.converged and abs(whole.params.coef).max() < 100
    assert abs(whole.loss - less_one.loss) < 1e-6
