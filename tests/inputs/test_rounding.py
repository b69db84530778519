"""What float32 cannot hold is centred, used in float64 or refused, in any argument."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from jax.experimental.sparse import BCOO
from scipy.special import expit

import jaxlogit as jl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 3))
Y = RNG.logistic(size=80) < X[:, 0]
# One intercept may be rounded well by chance, but not five.
STEEP, FIVE = (RNG.logistic(size=80) + X @ [3, 2, 1]).argsort().argsort() // 16, jl.Softmax(5)
STAMPS = np.round(1.7e9 + 300 * X[:, 0])
STAMPED, LINEAR = np.c_[X[:, 1:], STAMPS], jl.Linear()
START = RNG.uniform(1.6e9, 1.7e9, 80)


def shard(*arrays):
    return jl.shard_rows(jax.make_mesh((1,), ("rows",)), *arrays)


def stream(*chunk, **options):
    return jl.fit_stream(lambda: [chunk], max_iter=0, **options)


CASES = {
    "dense": ("column 2", lambda: jl.fit(STAMPED, Y)),
    "under jit": ("column 2", lambda: jax.eval_shape(lambda y: jl.fit(STAMPED, y), Y)),
    "infer": ("column 2", lambda: jl.infer(STAMPED, Y)),
    "no intercept": ("column 0", lambda: jl.fit(X + 1e5, Y, fit_intercept=False)),
    "a learning rate": ("column 0", lambda: jl.fit(X + 1e5, Y, solver=jl.GradientDescent(0.1))),
    "a steep slope": ("the intercept", lambda: jl.fit(X + 5e5, STEEP, model=FIVE, l2=1e-3)),
    "in a sweep": ("the intercept", lambda: jl.path(X + 5e5, STEEP, model=FIVE, l2=[1e-3, 1e-2])),
    "csr": ("column 2", lambda: jl.fit(sp.csr_array(STAMPED), Y)),
    "integer coo": ("column 2", lambda: jl.fit(sp.coo_array(STAMPED.astype(int)), Y)),
    "often absent": ("column 2", lambda: jl.fit(sp.csr_array(STAMPED * Y[:, None]), Y)),
    "bcoo": ("column 2", lambda: jl.fit(BCOO.fromdense(STAMPED.astype(np.int32)), Y)),
    "on the device": ("column 2", lambda: jl.fit(jnp.asarray(STAMPED, jnp.int32), Y)),
    "sparse stream": ("column 2", lambda: stream(sp.csr_array(STAMPED), Y)),
    "y": ("`y`", lambda: jl.fit(X, STAMPS, model=LINEAR)),
    "y rounded to one value": ("`y`", lambda: jl.fit(X, 1.7e9 + X[:, 0], model=LINEAR)),
    "normal_equation": ("`y`", lambda: jl.normal_equation(X, STAMPS)),
    "y under jit": ("`y`", lambda: jax.eval_shape(lambda X: jl.normal_equation(X, STAMPS), X)),
    "y of a stream": ("`y`", lambda: stream(X, STAMPS, model=LINEAR)),
    "sharded y": ("`y`", lambda: shard(X, STAMPS)),
    "a duration": ("`y - offset`", lambda: jl.fit(X, START + X[:, 0], offset=START, model=LINEAR)),
    "Linear's offset": ("`y - offset`", lambda: jl.fit(X, X[:, 1], offset=STAMPS, model=LINEAR)),
    "a classifier's offset": ("`offset`", lambda: jl.fit(X, Y, offset=STAMPS, max_iter=0)),
    "sharded offset": (r"`others\[0\]`", lambda: shard(X, Y, STAMPS)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_timestamp_is_refused(case):
    subject, call = CASES[case]
    with pytest.raises(ValueError, match=f"cannot hold {subject}.*Subtract the mean"):
        call()


def test_a_rare_column_of_a_tall_sparse_matrix():
    tall = sp.csr_array((STAMPS, (np.arange(80), np.ones(80, int))), (100_000, 2))
    with pytest.raises(ValueError, match="column 1"):
        jl.fit(tall, np.arange(100_000) % 2)


def test_ordinary_values_and_both_remedies_are_silent():
    jl.l1_max(sp.random_array((80, 50_000), density=0.02, rng=0), Y)
    jl.l1_max(sp.csr_array(np.c_[X, np.full(80, 0.1), 0.3 * Y, START]), Y)
    for y in [START, np.full(80, 1.7e9 + 1), 2020 + X[:, 0]]:
        jl.normal_equation(X, y)
    jl.fit(X, Y, offset=12 + 1e-5 * X[:, 0])
    shard(X, 0.5 + 1e-6 * X[:, 0], np.arange(80))
    slopes = np.linalg.lstsq(np.c_[X, np.ones(80)], STAMPS - 1.7e9)[0][:3]
    centred = jl.fit(X, STAMPS - STAMPS.mean(), model=LINEAR)
    np.testing.assert_allclose(centred.params.coef, slopes, atol=0.3)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jl.normal_equation(X, STAMPS).coef, slopes, atol=1e-5)


def test_a_loss_of_the_fifth_digit_is_a_warning():
    with pytest.warns(jl.PrecisionWarning, match="column 0"):
        found = jl.normal_equation(X + np.array([1e4, 0, 0]), X[:, 0])
    np.testing.assert_allclose(found.coef, [1, 0, 0], atol=2e-4)


MEANS = np.array([1e5, 0, -2e4])
FAR = X + MEANS
WAYS = {
    "fit": lambda X: jl.fit(X, Y, l2=0.1),
    "jit": lambda X: jax.jit(lambda l2: jl.fit(X, Y, l2=l2))(0.1),
    "a row of no weight": lambda X: jl.fit(
        np.r_[X, X[:1] * np.nan], np.r_[Y, 0], l2=0.1, weights=np.arange(81) < 80
    ),
    "cross_validate": lambda X: jl.cross_validate(X, Y, l2=[0.1], folds=2).result,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_large_mean_is_centred_before_it_is_rounded(way):
    found, wanted = WAYS[way](FAR), jl.fit(X, Y, l2=0.1).params
    coef, intercept = (np.asarray(a, float) for a in (found.params.coef, found.params.intercept))
    moved = jl.Params(coef, intercept + coef @ MEANS)
    assert found.converged and reference.true_gap(moved, X, Y, l2=0.1) <= 1e-6
    np.testing.assert_allclose(coef, wanted.coef, atol=1e-5)
    np.testing.assert_allclose(jl.logits(found.params, FAR), FAR @ coef + intercept, atol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_float64_parameters_predict_in_float64(form):
    params, z = jl.Params(np.array([0, 0, 0.01]), np.array(-1.7e7)), (STAMPS - 1.7e9) / 100
    p = jl.predict_proba(params, form(STAMPED))
    assert p.dtype == np.float32
    np.testing.assert_allclose(p, expit(z), rtol=1e-6)
    np.testing.assert_array_equal(jl.predict(params, form(STAMPED)), z >= 0)
    loss = np.mean(np.logaddexp(0, z) - Y * z)
    np.testing.assert_allclose(jl.nll(params, form(STAMPED), Y), loss, rtol=1e-6)
    with pytest.raises(ValueError, match=r"`params` is float64.*outside `jit`"):
        jax.jit(lambda X: jl.predict_proba(params, X))(STAMPED)


@pytest.mark.parametrize(
    "form",
    [np.asarray, sp.csr_array, lambda X: jl.CategoricalMatrix(X, np.zeros((80, 1), int), [1])],
    ids=["dense", "sparse", "categorical"],
)
def test_a_duration_between_two_float64_times(form):
    times = np.c_[START, START + X[:, 0]]
    times[0] = 0
    table = form(times)
    found = jl.logits(jl.Params(np.array([-1.0, 1.0, 0.0])[: table.shape[1]], 0.0), table)
    np.testing.assert_allclose(found, np.r_[0, X[1:, 0]], atol=1e-6)


def test_a_nan_elsewhere_costs_no_digits():
    lanes = jl.Params(np.array([[0, 0, 0.01], [np.nan] * 3]), np.array([-1.7e7, np.nan]))
    np.testing.assert_allclose(jl.logits(lanes, STAMPED)[0], (STAMPS - 1.7e9) / 100, atol=1e-6)
    times, z = np.c_[START, START + X[:, 0]], X[1:, 0]
    times[0] = np.nan
    loss = jl.nll(jl.Params(np.array([-1.0, 1.0]), 0.0), times, Y, weights=np.arange(80) > 0)
    np.testing.assert_allclose(loss, np.mean(np.logaddexp(0, z) - Y[1:] * z), rtol=1e-6)


def test_traced_parameters_refuse_columns_that_they_would_round():
    params = jl.Params(np.zeros(3, np.float32), 0.0)
    for use in (jax.jit(lambda p: jl.logits(p, STAMPED)), jax.grad(lambda p: jl.nll(p, FAR, Y))):
        with pytest.raises(ValueError, match="cannot hold column"):
            use(params)


def test_a_stalled_lane_of_centred_columns_is_only_warned_of():
    with pytest.warns(jl.ConvergenceWarning, match="1 of 2 fits"):
        assert jl.path(X + 5e5, STEEP, model=FIVE, l2=[1e-3, 1e4]).converged.tolist() == [
            False,
            True,
        ]


def test_after_fit_functions_centre_as_the_fit_did():
    found, wanted = (jl.loo_logits(jl.fit(A, Y, l2=0.1).params, A, Y, l2=0.1) for A in (FAR, X))
    np.testing.assert_allclose(found, wanted, atol=5e-3)


def in_float32(a):
    return jax.lax.mul(a, jnp.ones(a.shape, np.float32))


@dataclass(frozen=True)
class Squares(jl.Model):
    """Its method named `narrow` refuses float64."""

    scale: float
    narrow: str = ""
    k: int | None = None

    def loss(self, z, y):
        z = in_float32(z) if self.narrow == "loss" else z
        return self.scale * ((z.sum(axis=1) if self.k else z) - y) ** 2

    def mean(self, z):
        return in_float32(z) if self.narrow == "mean" else z


class NarrowRidge(jl.Penalty):
    def value(self, coef):
        return jnp.sum(in_float32(coef) ** 2)


@pytest.mark.parametrize("narrow", ["", "loss", "mean"])
@pytest.mark.parametrize("k", [None, 2])
def test_large_terms_do_not_send_float64_to_code_that_refuses_it(narrow, k):
    coef = np.full((1, k) if k else 1, 1 / (k or 1), np.float32)
    params = jl.Params(coef, 0 * coef[0], Squares(1.0, narrow, k))
    assert jl.predict_proba(params, [[2000.0]]).sum() == 2000
    assert jl.nll(params, [[2000.0]], [1998.5]) == 2.25
    assert jl.loss(params, [[2000.0]], [2000.5], penalty=NarrowRidge()) == 0.25 + (coef**2).sum()


def test_large_terms_beside_a_field_that_differs_by_lane():
    lanes = jl.Params(np.ones((2, 1)), np.zeros(2), Squares(np.array([1.0, 2.0])))
    assert jl.predict(lanes, [[2000.0]]).tolist() == [[2000], [2000]]
    assert jl.nll(lanes, [[2000.0]], [1999]).tolist() == [1, 2]
