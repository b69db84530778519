"""A user's loss with `k` logits a row, against `Softmax` with soft labels or offsets."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
from problems import K, simulate
from scipy.special import log_softmax

import jaxlogit as jl

X, Y = simulate(jl.Softmax(K))
Y = Y.astype(np.int32)


@dataclass(frozen=True)
class Smoothed(jl.Model):
    k: int
    smoothing: float

    def loss(self, z, y):
        targets = optax.smooth_labels(jax.nn.one_hot(y.astype(int), self.k), self.smoothing)
        return optax.softmax_cross_entropy(z, targets)

    def mean(self, z):
        return jax.nn.softmax(z, axis=1)


@dataclass(frozen=True)
class Adjusted(jl.Model):
    k: int
    log_prior: jax.Array

    def loss(self, z, y):
        return optax.softmax_cross_entropy_with_integer_labels(z + self.log_prior, y)

    def mean(self, z):
        return jax.nn.softmax(z)


@dataclass(frozen=True)
class Focal(jl.Softmax):
    gamma: float

    def loss(self, z, y):
        log_p = jax.nn.log_softmax(z)
        return -(y * (1 - jnp.exp(log_p)) ** self.gamma * log_p).sum(axis=1)


@dataclass(frozen=True)
class MeanAndSpread(jl.Model):
    k: int = 2

    def loss(self, z, y):
        return z[:, 1] + ((y - z[:, 0]) * jnp.exp(-z[:, 1])) ** 2 / 2

    def mean(self, z):
        return z[..., 0]


def soft(smoothing, y=Y, k=K):
    return (1 - smoothing) * jnp.eye(k, dtype=float)[y] + smoothing / k


def assert_same(found, expected, atol=1e-4):
    assert np.all(found.converged) and np.all(expected.converged)
    np.testing.assert_allclose(found.params.to_vector(), expected.params.to_vector(), atol=atol)
    np.testing.assert_allclose(found.loss, expected.loss, atol=1e-6)


@pytest.mark.parametrize("l2", [0.0, 1e-2])
def test_label_smoothing_is_softmax_with_soft_labels(dtype, l2):
    found = jl.fit(X, Y, model=Smoothed(K, 0.1), l2=l2)
    assert_same(found, jl.fit(X, soft(0.1), model=jl.Softmax(K), l2=l2))
    assert type(found.params.model) is Smoothed
    np.testing.assert_allclose(jl.loss(found.params, X, Y, l2=l2), found.loss, atol=1e-6)
    np.testing.assert_allclose(jl.predict_proba(found.params, X).sum(axis=1), 1, atol=1e-6)


@pytest.mark.slow
def test_logit_adjustment_is_an_offset():
    log_prior = np.log([0.7, 0.2, 0.1])
    offset = np.tile(log_prior, (len(Y), 1))
    expected = jl.fit(X, Y, model=jl.Softmax(K), offset=offset, l1=0.01)
    assert_same(jl.fit(X, Y, model=Adjusted(K, log_prior), l1=0.01), expected, atol=1e-3)


@pytest.mark.slow
def test_the_model_s_fields_are_mapped_and_differentiated():
    def own(smoothing):
        params = jl.fit(X, Y, model=Smoothed(K, smoothing), l2=1e-2).params
        return params.intercept[0] + params.coef[0, 1]

    def built_in(smoothing):
        params = jl.fit(X, soft(smoothing), model=jl.Softmax(K), l2=1e-2).params
        return params.intercept[0] + params.coef[0, 1]

    grid = jnp.array([0.05, 0.3])
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(f)))(grid) for f in (own, built_in))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.slow
def test_a_focal_loss_reaches_scipy_s_minimum():
    def value(theta):
        theta = theta.reshape(-1, K)
        log_p = log_softmax(theta[0] + X @ theta[1:], axis=1)[np.arange(len(Y)), Y]
        return np.mean(-((1 - np.exp(log_p)) ** 2) * log_p) + 1e-3 * (theta[1:] ** 2).sum() / 2

    least = scipy.optimize.minimize(value, np.zeros((X.shape[1] + 1) * K), tol=1e-10).fun
    found = jl.fit(X, Y, model=Focal(K, 2.0), l2=1e-3)
    assert found.converged and value(np.asarray(found.params.to_vector(), float)) < least + 1e-6
    assert (jl.predict(found.params, X) == jl.logits(found.params, X).argmax(axis=1)).all()


@pytest.mark.slow
def test_logits_that_do_not_act_by_their_differences():
    y = X[:, 0] + np.exp(X[:, 1] / 2) * np.random.default_rng(0).normal(size=len(X))

    def value(theta):
        z = theta[:2] + X @ theta[2:].reshape(-1, 2)
        return np.mean(z[:, 1] + ((y - z[:, 0]) * np.exp(-z[:, 1])) ** 2 / 2)

    least = scipy.optimize.minimize(value, np.zeros(2 * X.shape[1] + 2), tol=1e-10).fun
    found = jl.fit(X, y, model=MeanAndSpread())
    assert found.converged
    assert value(np.asarray(found.params.to_vector(), float).ravel()) < least + 1e-6


@pytest.mark.optimized
def test_a_large_table_with_seven_classes():
    X, y = simulate(jl.Softmax(7), n=20_000, d=30)
    found = jl.fit(X, y.astype(np.int32), model=Smoothed(7, 0.1), l2=1e-4)
    expected = jl.fit(X, soft(0.1, y.astype(int), 7), model=jl.Softmax(7), l2=1e-4)
    assert found.converged and abs(found.loss - expected.loss) < 1e-6


@pytest.mark.slow
def test_cross_validation_and_leave_one_out():
    options = {"l2": [1.0, 1e-2], "folds": np.arange(len(Y)) % 3, "metric": "accuracy"}
    found = jl.cross_validate(X, Y, model=Smoothed(K, 0.0), **options)
    expected = jl.cross_validate(X, Y, model=jl.Softmax(K), **options)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
    np.testing.assert_allclose(found.logits, expected.logits, atol=1e-3)
    l2 = options["l2"][int(found.best)]
    left_out = [jl.loo_logits(cv.result.params, X, Y, l2=l2) for cv in (found, expected)]
    np.testing.assert_allclose(*left_out, atol=1e-3)


def test_separation_is_found_only_where_the_loss_falls_for_ever():
    y = X[:, :K].argmax(axis=1).astype(np.int32)
    with pytest.warns(jl.SeparationWarning):
        assert jl.fit(X, y, model=Smoothed(K, 0.0)).status == jl.Status.SEPARATED
    assert jl.fit(X, y, model=Smoothed(K, 0.1)).converged


@pytest.mark.slow
def test_an_absent_class_is_named_and_leaves_the_derivative_of_the_limit():
    def slope(model):
        return jax.jit(
            jax.grad(lambda l2: (jl.fit(X, Y % 2, model=model, l2=l2).params.coef ** 2).sum())
        )

    np.testing.assert_allclose(slope(Smoothed(K, 0.0))(0.1), slope(jl.Softmax(K))(0.1), rtol=1e-2)
    with pytest.warns(jl.SeparationWarning, match="intercept_l2"):
        jl.fit(X, Y % 2, model=Smoothed(K, 0.0), l2=0.1)


def test_a_formula_and_a_single_row():
    frame = pd.DataFrame(X, columns=list("abcde")).assign(y=Y + 1)
    found = jl.formula.fit("y ~ a + b + c + d + e", frame, model=Smoothed(K, 0.0), l2=0.01)
    expected = jl.formula.fit("y ~ a + b + c + d + e", frame, model=jl.Softmax(K), l2=0.01)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-4)
    params = found.result.params
    np.testing.assert_allclose(
        jl.predict_proba(params, X[0]), jl.predict_proba(params, X)[0], rtol=1e-5
    )


def test_a_field_k_that_holds_a_float_is_no_count_of_logits():
    @dataclass(frozen=True)
    class Huber(jl.Model):
        k: float

        def loss(self, z, y):
            return optax.huber_loss(z, y, delta=self.k)

        def mean(self, z):
            return z

    assert jl.fit(X, X[:, 0] + Y, model=Huber(2)).params.coef.shape == X.shape[1:]


def test_mistakes_are_named(tmp_path):
    class Unsummed(Smoothed):
        def loss(self, z, y):
            return -jax.nn.one_hot(y, self.k) * jax.nn.log_softmax(z)

    with pytest.raises(TypeError, match=r"`Unsummed.loss` must return one value for each row"):
        jl.fit(X, Y, model=Unsummed(K, 0.1))
    for labels in (Y + 1, Y + 1.0):
        with pytest.raises(ValueError, match=r"`y` is 3 at row .* class numbers 0 to k - 1"):
            jl.fit(X, labels, model=Smoothed(K, 0.1))
    with pytest.raises(ValueError, match="is for classes"):
        jl.cross_validate(X, X[:, 0], model=MeanAndSpread(), metric="accuracy")
    with pytest.raises(TypeError, match=r"model=Softmax\(3\)"):
        jl.save(tmp_path / "own.npz", jl.Params(np.ones((2, K)), np.ones(K), Smoothed(K, 0.1)))
    with pytest.raises(ValueError, match="at least 2"):
        jl.fit(X, Y, model=Smoothed(1, 0.1))
    with pytest.raises(ValueError, match="Inference does not support"):
        jl.infer(X, Y, model=Smoothed(K, 0.1))
    with pytest.raises(ValueError, match="IRLS cannot fit"):
        jl.fit(X, Y, model=Smoothed(K, 0.1), solver=jl.IRLS())
    with pytest.raises(ValueError, match="several logits"):
        jl.fit_stream(lambda: [(X, Y)], model=Smoothed(K, 0.1))


LIMITS = np.array([np.inf, 0.2, 0.2, 0.2, 0.2])


@pytest.mark.parametrize(
    "options",
    [{"l1": [0, 0.01, 0.01, 0.01, 0.01]}, {"bounds": (-LIMITS, LIMITS)}, {"bounds": (0.5, None)}],
)
def test_kinks_and_bounds_without_a_ridge_are_solved(options):
    found = jl.fit(X, Y, model=Smoothed(K, 0.1), **options)
    expected = jl.fit(X, soft(0.1), model=jl.Softmax(K), **options)
    assert found.converged
    np.testing.assert_allclose(found.loss, expected.loss, atol=1e-6)
    p, q = (jl.predict_proba(result.params, X) for result in (found, expected))
    np.testing.assert_allclose(p, q, atol=1e-3)
