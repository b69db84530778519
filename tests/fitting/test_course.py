"""The numbers that Andrew Ng's course prints, and the facts that it teaches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxlogit as jl
from jaxlogit import metrics


def read(shared, name):
    table = np.loadtxt(shared / "data" / "course" / f"{name}.txt", delimiter=",")
    return table[:, :-1], table[:, -1]


def assert_prints_as(found, printed, decimals):
    assert np.round(np.asarray(found, float), decimals).tolist() == printed


def cost_and_gradient(theta, X, y, strength=0):
    params = jl.Params.from_vector(np.asarray(theta, float))
    cost, gradient = jax.value_and_grad(jl.loss)(params, X, y, l2=strength / len(y))
    return cost, gradient.to_vector()


def accuracy_percent(params, X, y):
    return 100 * metrics.accuracy_score(y, jl.predict(params, X))


@pytest.fixture
def exams(shared):
    return read(shared, "ex2data1")


@pytest.fixture
def microchips(shared, x64):
    X, y = read(shared, "ex2data2")
    return jl.polynomial_features(X, 6), y


def test_exam_costs_and_gradients(exams, published, x64):
    course = published["ex2data1"]
    for theta, at, decimals in [(np.zeros(3), "zero", 4), (course["test_theta"], "test", 3)]:
        cost, gradient = cost_and_gradient(theta, *exams)
        assert_prints_as(cost, course[f"cost_at_{at}"], 3)
        assert_prints_as(gradient, course[f"grad_at_{at}"], decimals)


def test_exam_fit(exams, published, x64):
    course, result = published["ex2data1"], jl.fit(*exams)
    assert_prints_as(result.params.to_vector(), course["theta"], 3)
    assert_prints_as(result.loss, course["cost"], 3)
    assert_prints_as(
        jl.predict_proba(result.params, np.array([[45, 85]]))[0], course["prob_45_85"], 3
    )
    assert_prints_as(accuracy_percent(result.params, *exams), course["accuracy_pct"], 1)


def test_microchip_costs_and_gradients(microchips, published):
    course = published["ex2data2"]
    for theta, strength, at, decimals in [(0, 1, "zero_lambda1", 3), (1, 10, "ones_lambda10", 2)]:
        cost, gradient = cost_and_gradient(np.full(28, theta), *microchips, strength)
        assert_prints_as(cost, course[f"cost_at_{at}"], decimals)
        assert_prints_as(gradient[:5], course[f"grad5_at_{at}"], 4)


def test_microchip_fit(microchips, published):
    params = jl.fit(*microchips, l2=1 / 118).params
    expected = published["ex2data2"]["accuracy_pct_lambda1"]
    assert_prints_as(accuracy_percent(params, *microchips), expected, 1)


def test_the_regularized_unit_test(published, x64):
    course = published["ex3_unit_test"]
    X, y = np.array(course["X_with_intercept"])[:, 1:], np.array(course["y"])
    cost, gradient = cost_and_gradient(course["theta"], X, y, course["lambda"])
    assert_prints_as(cost, course["cost"], 6)
    assert_prints_as(gradient, course["grad"], 6)


@pytest.mark.parametrize("method", ["normal_equation", "fit"])
def test_house_prices(method, shared, published, x64):
    X, y = read(shared, "ex1data2")
    params = jl.fit(X, y, model=jl.Linear()).params if method == "fit" else jl.normal_equation(X, y)
    course = published["ex1data2"]
    np.testing.assert_allclose(params.to_vector(), course["theta"], rtol=1e-9)
    price = jl.predict(params, np.array([[1650, 3]]))
    np.testing.assert_allclose(price, [course["price_1650_3"]], rtol=1e-9)


def test_odds_and_logit(dtype):
    assert_prints_as(jl.odds(0.99), 99, 3)
    assert_prints_as(jl.logit(0.01), -4.595, 3)


def plane():
    """Quarters, whose sums and squares are exact, so that points on a boundary stay on it."""
    return np.mgrid[-8:17, -8:17].reshape(2, -1).T / 4


def test_a_linear_boundary():
    X = plane()
    predicted = jl.predict(jl.Params.from_vector(np.array([-3, 1, 1])), X)
    np.testing.assert_array_equal(predicted, X[:, 0] + X[:, 1] >= 3)


def test_a_circular_boundary():
    X = plane()
    x1_x2_and_squares = jl.polynomial_features(X, 2)[:, np.array([0, 1, 2, 4])]
    predicted = jl.predict(jl.Params.from_vector(np.array([-1, 0, 0, 1, 1])), x1_x2_and_squares)
    np.testing.assert_array_equal(predicted, np.hypot(*X.T) >= 1)


def simulated():
    """The shape of the microchips' features, so that their compiled fit serves again."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(118, 27))
    return X, 1.0 * (X[:, 0] + rng.logistic(size=118) > 1)


def test_autodiff_gives_the_textbook_gradient(dtype):
    X, y = simulated()
    theta = np.linspace(-0.3, 0.3, 28)
    with_ones = np.column_stack([np.ones(len(y)), X])
    expected = with_ones.T @ (scipy.special.expit(with_ones @ theta) - y) / len(y)
    found = cost_and_gradient(theta, X, y)[1]
    np.testing.assert_allclose(found, expected, rtol=0, atol=2 * np.finfo(dtype).eps)


def test_a_growing_penalty_leaves_the_base_rate(x64):
    X, y = simulated()
    fits = [jl.fit(jnp.asarray(X), y, l2=l2).params for l2 in (1e-2, 1.0, 1e2, 1e4)]
    distances = [np.abs(jl.predict_proba(params, X) - y.mean()).max() for params in fits]
    assert abs(y.mean() - 0.5) > 0.1
    assert (np.diff(distances) < 0).all()
    assert distances[0] > 0.5 and distances[-1] < 1e-4
