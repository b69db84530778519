"""The links, the losses and the predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import MODELS, D, K, N, lane, name, simulate
from scipy import special

import jaxlogit as jl

pytestmark = pytest.mark.core


def random_params(model, *batch):
    classes = (model.k,) if hasattr(model, "k") else ()
    return jl.Params.from_vector(
        np.random.default_rng(1).normal(size=(*batch, D + 1, *classes)), model
    )


def test_links_equal_scipy(dtype):
    z, rtol = np.array([-80.0, -5, 0, 0.5, 12]), 20 * np.finfo(dtype).eps
    p = np.array([1e-30, 0.01, 0.25, 0.75])
    np.testing.assert_allclose(jl.sigmoid(z), special.expit(z), rtol=rtol)
    np.testing.assert_allclose(jl.softmax(z[1:]), special.softmax(z[1:]), rtol=rtol)
    np.testing.assert_allclose(jl.logit(p), special.logit(p), rtol=rtol)
    np.testing.assert_allclose(jl.odds(p), p / (1 - p), rtol=rtol)


@pytest.mark.parametrize("z", [-1e4, -20.0, 0.0, 20.0, 1e4])
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(2)], ids=name)
def test_loss_and_two_derivatives_are_right_at_zero_and_far_out(dtype, model, z):
    def loss(z):
        theta = jnp.array([z, 0]) if model == jl.Binary() else jnp.array([[0, z], [0, 0]])
        return jl.nll(jl.Params.from_vector(theta, model), [[0.0]], [1])

    found = [f(z) for f in (loss, jax.grad(loss), jax.grad(jax.grad(loss)))]
    expected = [np.logaddexp(0, -z), -special.expit(-z), special.expit(z) * special.expit(-z)]
    np.testing.assert_allclose(found, expected, rtol=50 * np.finfo(dtype).eps)
    np.testing.assert_allclose(jax.grad(jl.sigmoid)(z), expected[2], rtol=1e-5)


@pytest.mark.parametrize("model", MODELS, ids=name)
def test_loss_equals_the_reference_and_maps_over_batches(dtype, model):
    (X, y), params = simulate(model), random_params(model, 2, 3)
    rng = np.random.default_rng(2)
    options = {
        "l2": rng.random(D),
        "l1": 0.1,
        "weights": rng.random(N),
        "offset": rng.normal(size=(N, *params.intercept.shape[2:])),
    }
    losses = jl.loss(params, X, y, **options)
    assert losses.shape == (2, 3) and losses.dtype == dtype
    expected = reference.objective(lane(params, (1, 2)), X, y, **options)
    np.testing.assert_allclose(losses[1, 2], expected, rtol=20 * np.finfo(dtype).eps)
    rows = jl.nll(params, X, y, reduce=False)
    np.testing.assert_allclose(rows.mean(axis=-1), jl.nll(params, X, y), rtol=1e-5)


def test_gradient_and_hessian_at_zero():
    X, y = simulate()
    A = np.c_[np.ones(N), X]

    def loss(theta):
        return jl.nll(jl.Params.from_vector(theta), X, y)

    np.testing.assert_allclose(jax.grad(loss)(np.zeros(D + 1)), A.T @ (0.5 - y) / N, atol=1e-6)
    np.testing.assert_allclose(jax.hessian(loss)(np.zeros(D + 1)), A.T @ A / 4 / N, atol=1e-6)


def test_probabilities_of_each_model():
    X, _ = simulate()
    params = random_params(jl.Softmax(K))
    z = X @ np.asarray(params.coef) + np.asarray(params.intercept)
    each = special.expit(z)
    for model, expected in [
        (jl.Softmax(K), special.softmax(z, axis=1)),
        (jl.OneVsAll(K), each / each.sum(axis=1, keepdims=True)),
        (jl.OneVsAll(K, multilabel=True), each),
    ]:
        its = jl.Params(params.coef, params.intercept, model)
        np.testing.assert_allclose(jl.predict_proba(its, X), expected, rtol=1e-5)
        np.testing.assert_allclose(jl.predict_log_proba(its, X), np.log(expected), atol=1e-5)
        classes = z >= 0 if getattr(model, "multilabel", False) else z.argmax(axis=1)
        np.testing.assert_array_equal(jl.predict(its, X), classes)
        np.testing.assert_allclose(jl.predict_proba(its, X[3]), expected[3], rtol=1e-5)


def test_thresholds_and_ties():
    line, X = jl.Params.from_vector([0.0, 1.0]), [[-1.0], [0.0], [30.0]]
    assert jl.predict(line, X).tolist() == [0, 1, 1]
    assert jl.predict(line, X, threshold=0.2).tolist() == [1, 1, 1]
    assert jl.predict(line, X, threshold=1.0).tolist() == [0, 0, 0]
    assert jl.predict(line, X, offset=[2, -1, 0]).tolist() == [1, 0, 1]
    tied = jl.Params(np.zeros((1, 3)), np.array([0.0, 1, 1]), jl.Softmax(3))
    assert jl.predict(tied, X).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="probability"):
        jl.predict(line, X, threshold=50)


def test_bad_input_to_a_loss_or_prediction_raises_or_is_nan():
    (X, y), params = simulate(), random_params(jl.Binary())
    with pytest.raises(ValueError, match="encode_labels"):
        jl.nll(params, X, 2 * y - 1)
    assert np.isnan(jax.jit(jl.nll)(params, X, 2 * y - 1))
    assert jl.nll(params, X, y[:, None]) == jl.nll(params, X, y)
    with pytest.raises(ValueError, match="4 columns, but the parameters are for 5"):
        jl.predict(params, X[:, :4])
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        jl.predict(params, X)
    assert jax.jit(jl.predict)(params, X)[7] == -1


def test_encode_labels():
    codes, classes = jl.encode_labels([5, -1, 5, 2])
    assert (codes.tolist(), classes.tolist()) == ([2, 0, 2, 1], [-1, 2, 5])
    assert jl.encode_labels(["b"], classes=["a", "b", "c"])[0].tolist() == [1]
    with pytest.raises(ValueError, match="'z' at row 1"):
        jl.encode_labels(["b", "z"], classes=["a", "b"])
    for missing in (["a", None], ["a", np.nan], [1.0, np.nan]):
        with pytest.raises(ValueError, match="missing at row 1"):
            jl.encode_labels(missing)
