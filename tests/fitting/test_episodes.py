"""What few-shot work needs: absent classes, padding, unrolled steps and labels by class."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference
import scipy.sparse
from numpy.testing import assert_allclose
from problems import MODELS, D, K, N, name, simulate

import jaxlogit as jl

X, y = simulate(jl.Softmax(K))
BINARY = simulate()[1]
KEPT = np.arange(N) % 4 != 0


def central(function, at, step=1e-5):
    return (function(at + step) - function(at - step)) / (2 * step)


@pytest.mark.slow_except("float32-0.05")
@pytest.mark.parametrize("l2", [0.05, 0.0])
def test_a_class_without_rows_gives_the_derivative_of_the_limit(l2, dtype):
    tilt = np.random.default_rng(0).normal(size=X.shape)

    def score(t):
        result = jl.fit(X + t * tilt, y + (y > 0), model=jl.Softmax(K + 2), l2=l2 * (1 + t))
        return jl.nll(result.params, X[:50], (y + (y > 0))[:50]), result.status

    def exact(t):
        return reference.objective(
            reference.optimum(X + t * tilt, y, model=jl.Softmax(K), l2=l2 * (1 + t)), X[:50], y[:50]
        )

    slope, status = jax.jit(jax.grad(score, has_aux=True))(0.0)
    assert status == jl.Status.SEPARATED
    assert_allclose(slope, central(exact, 0.0), rtol=5e-3)


@pytest.mark.slow
def test_a_label_that_never_occurs_leaves_the_others_their_gradients():
    labels = np.c_[BINARY, np.zeros(N), y == 1]

    def coef(l2):
        return jl.fit(X, labels, model=jl.OneVsAll(3, multilabel=True), l2=l2).params.coef

    slopes = jax.jit(jax.jacrev(coef))(0.05)
    for c in (0, 2):
        assert_allclose(
            slopes[:, c],
            central(lambda l2, c=c: reference.optimum(X, labels[:, c], l2=l2).coef, 0.05),
            atol=3e-3,
        )
    assert not slopes[:, 1].any()


@pytest.mark.slow_except("descent-Binary")
@pytest.mark.parametrize("model", [jl.Binary(), jl.OneVsAll(K)], ids=name)
@pytest.mark.parametrize(
    "make", [jl.GradientDescent, lambda rate: optax.sgd(rate, 0.5)], ids=["descent", "optax"]
)
def test_unrolled_derivatives_agree_with_finite_differences(model, make, x64):
    X, y = simulate(model)
    start = np.random.default_rng(0).normal(size=(D + 1, *model.logit_shape))

    def score(values, derivative="implicit"):
        rate, size, l2, stretch = values
        init, steps = jl.Params.from_vector(size * start, model), {"tol": 0, "max_iter": 6}
        result = jl.fit(
            stretch * X,
            y,
            model=model,
            l2=l2,
            init=init,
            solver=make(rate),
            derivative=derivative,
            **steps,
        )
        return jl.nll(result.params, X[:50], y[:50]) + result.loss

    at = np.array([0.5, 0.3, 0.1, 1.0])
    expected = [central(lambda t, unit=unit: score(at + t * unit), 0.0) for unit in np.eye(4)]
    assert_allclose(jax.grad(score)(at, "unrolled"), expected, rtol=1e-6)


@pytest.mark.slow
def test_each_lane_unrolls_the_steps_that_it_took():
    def first(rate, **options):
        result = jl.fit(X, BINARY, l2=0.5, solver=jl.GradientDescent(rate), **options)
        return result.params.coef[0], result

    unrolled = jax.grad(
        lambda rate: first(rate, tol=1e-3, max_iter=200, derivative="unrolled"), has_aux=True
    )
    slopes, fits = jax.jit(jax.vmap(unrolled))(jnp.array([0.1, 0.5, 1e3]))
    assert (
        fits.n_iter[0] > fits.n_iter[1] and fits.status[2] == jl.Status.DIVERGED and slopes[2] == 0
    )
    for lane, rate in enumerate([0.1, 0.5]):
        fixed = {"tol": 0, "max_iter": int(fits.n_iter[lane])}
        assert_allclose(
            slopes[lane],
            central(lambda r, fixed=fixed: first(r, **fixed)[0], rate, 3e-3),
            rtol=5e-3,
        )


@pytest.mark.slow
@pytest.mark.parametrize("model", [jl.Binary(), jl.OneVsAll(3)], ids=str)
def test_an_unrolled_history_has_the_gradient_of_each_step(model):
    X, y = simulate(model)

    def query(params):
        return jl.nll(params, X[1::2], y[1::2])

    def steps(rate, count, **options):
        options |= {"solver": jl.GradientDescent(rate), "derivative": "unrolled", "model": model}
        return jl.fit(X[::2], y[::2], tol=0, max_iter=count, **options)

    by_history = jax.jacrev(lambda rate: steps(rate, 4, history=query).history)(0.5)
    by_params = jax.grad(lambda rate: query(steps(rate, 2).params))(0.5)
    assert by_history[0] == 0 and by_history[2] == pytest.approx(float(by_params), rel=1e-4) != 0


def test_only_a_solver_with_a_rate_is_unrolled():
    with pytest.raises(ValueError, match="GradientDescent"):
        jl.fit(X, BINARY, derivative="unrolled")


def padded(X, y, junk, model):
    offset = np.zeros((N, *model.logit_shape))
    X, y = X.copy(), y.astype(float)
    X[~KEPT], offset[~KEPT], y[~KEPT] = junk, junk, -100 if junk == 0 else junk
    return X, y, offset


@pytest.mark.slow_except("Binary-*")
@pytest.mark.parametrize("junk", [np.nan, np.inf, -3e38, 1e9, 0])
@pytest.mark.parametrize("model", [*MODELS, jl.Poisson(), jl.Ordinal(K)], ids=name)
def test_a_row_of_no_weight_may_hold_anything(model, junk):
    clean, y = simulate(model)
    clean = clean + 100
    X, y, offset = padded(clean, y, junk, model)
    expected = jl.fit(X[KEPT], y[KEPT], model=model, l2=0.01)
    result = jl.fit(X, y, model=model, l2=0.01, weights=KEPT, offset=offset)
    assert result.converged and abs(result.loss - expected.loss) < 2e-6
    assert_allclose(
        jl.nll(result.params, X, y, weights=KEPT, offset=offset),
        jl.nll(result.params, X[KEPT], y[KEPT], offset=0),
        rtol=1e-5,
    )


def test_nan_in_rows_of_no_weight_of_a_large_jax_array():
    X, y = simulate(n=30_000, d=40)  # too large to be staged by NumPy
    kept = np.arange(len(y)) % 3 > 0
    result = jl.fit(jnp.asarray(np.where(kept[:, None], X, np.nan)), y, weights=kept)
    assert reference.true_gap(result.params, X[kept], y[kept]) <= reference.allowed_gap(len(y))


@pytest.mark.slow
def test_padding_is_ignored_by_every_entry_point(kept_sparse):
    junk, labels, _ = padded(X, BINARY, np.nan, jl.Binary())
    expected, weights = jl.infer(X[KEPT], BINARY[KEPT], kind="HC1"), {"weights": KEPT}
    fits = [
        jl.fit(pd.DataFrame(junk), pd.Series(labels), **weights),
        jl.fit(scipy.sparse.csr_array(junk), labels, **weights),
        jl.fit(jnp.asarray(junk), labels, solver=jl.GradientDescent(1.0), **weights),
        jl.fit_stream(lambda: [(junk, labels, KEPT)]),
        jl.cross_validate(junk, labels, groups=np.arange(N) // 3, **weights).result,
        jl.fit(
            *jl.shard_rows(jax.make_mesh((1,), ("rows",)), junk, labels, **weights)[:2], **weights
        ),
    ]
    assert_allclose(
        [fit.params.to_vector() for fit in fits], [expected.coef] * len(fits), atol=5e-3
    )
    assert_allclose(jl.infer(junk, labels, kind="HC1", **weights).se, expected.se, rtol=1e-4)
    assert_allclose(
        jl.normal_equation(junk, labels, **weights).coef,
        jl.normal_equation(X[KEPT], BINARY[KEPT]).coef,
        atol=1e-5,
    )
    assert jl.metrics.roc_auc_score(labels, junk[:, 0], sample_weight=KEPT) == pytest.approx(
        jl.metrics.roc_auc_score(BINARY[KEPT], X[KEPT, 0])
    )
    junk[5, 2] = np.nan
    with pytest.raises(ValueError, match=r"row 5, column 2 \(1 such"):
        jl.fit(junk, labels, **weights)


@pytest.mark.slow_except("implicit")
@pytest.mark.parametrize("derivative", ["implicit", "unrolled"])
def test_padding_changes_no_gradient_in_a_batch_of_ragged_tasks(derivative):
    model = jl.Softmax(K)
    how = (
        {"solver": jl.GradientDescent(0.5), "tol": 0, "max_iter": 4}
        if derivative == "unrolled"
        else {}
    )

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def task(X, y, weights):
        result = jl.fit(X, y, model=model, l2=0.05, weights=weights, derivative=derivative, **how)
        return jl.nll(result.params, X, y, weights=weights)

    tasks = [
        (X, y, KEPT),
        *((*padded(X, y, junk, model)[:2], KEPT) for junk in (np.nan, 1e30)),
        (X, y, ~KEPT),
    ]
    values, gradients = task(*map(np.stack, zip(*tasks, strict=True)))
    assert_allclose(values[1:3], values[0], rtol=1e-5)
    assert_allclose(gradients[1:3], [gradients[0]] * 2, atol=2e-6)
    assert not gradients[:3, ~KEPT].any() and gradients[1].any()


def test_lanes_that_share_x_differ_in_whether_its_nan_counts():
    junk = padded(X, BINARY, np.nan, jl.Binary())[0]
    fits = jax.vmap(lambda weights: jl.fit(junk, BINARY, weights=weights))(
        np.stack([KEPT, KEPT | True])
    )
    assert fits.status.tolist() == [jl.Status.CONVERGED, jl.Status.INVALID_INPUT]
    assert reference.true_gap(fits[0].params, X[KEPT], BINARY[KEPT]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_soft_labels_of_half_precision_are_accepted(half):
    teacher = jax.nn.softmax(jnp.asarray(2 * X[:, :K], half))
    wide = np.asarray(teacher, float)
    assert abs(wide.sum(axis=1) - 1).max() > 1e-4
    options = {"model": jl.Softmax(K), "l2": 0.01}
    fits = [
        jl.fit(X, teacher, **options),
        jl.fit(X, wide, **options),
        jl.fit_stream(lambda: [(X, teacher)], **options),
    ]
    fits += [jax.jit(lambda teacher: jl.fit(X, teacher, **options))(teacher)]
    for result in fits:
        assert result.converged
        assert (
            reference.true_gap(result.params, X, wide / wide.sum(axis=1, keepdims=True), l2=0.01)
            < 1e-6
        )
    assert np.isfinite(jl.nll(fits[0].params, X, teacher))
    with pytest.raises(ValueError, match="sum to 1"):
        jl.fit(X, teacher * 0.9, **options)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_one_vs_all_standardizes_each_class_under_its_own_weights(layout):
    rng, model = np.random.default_rng(0), jl.OneVsAll(K)
    weights = rng.poisson(1.0, (N, K)) * (np.abs(X[:, :K] - X[:, :K].mean(0)) < X[:, :K].std(0))
    options = {"model": model, "weights": weights, "standardize": True}

    def alone(c, l2):
        variance = np.diagonal(np.cov(X.T, aweights=weights[:, c], ddof=0))
        return reference.optimum(X, y == c, weights=weights[:, c], l2=l2 * variance).coef

    def coef(l2):
        return jl.fit(layout(X), y, l2=l2, **options).params.coef

    def expected(l2):
        return np.column_stack([alone(c, l2) for c in range(K)])

    fits = jl.path(layout(X), y, l2=[1.0, 0.1], **options)
    for found in (coef(0.1), jax.jit(coef)(0.1), fits.params.coef[1]):
        assert_allclose(found, expected(0.1), atol=3e-3)
    slope = jax.grad(lambda l2: coef(l2)[0, 0])(0.1)
    assert_allclose(slope, central(expected, 0.1, 1e-3)[0, 0], rtol=1e-2)
    kept = jl.path(layout(X), y, l1="auto", n_penalties=2, **options).params.coef != 0
    assert not kept[0].any() and kept[1].any()


@pytest.mark.slow
def test_one_vs_all_takes_weights_and_penalties_by_class():
    rng, model = np.random.default_rng(0), jl.OneVsAll(K, multilabel=True)
    weights, l2 = rng.poisson(1.0, (N, K)), rng.uniform(0, 0.1, (D, K))
    labels = np.where(weights > 0, np.eye(K)[y], np.nan)

    def fit(l2):
        return jl.fit(X, labels, model=model, weights=weights, l2=l2)

    each = [reference.optimum(X, y == c, weights=weights[:, c], l2=l2[:, c]) for c in range(K)]
    cv = jl.cross_validate(X, labels, model=model, weights=weights, l2=l2[None])
    for result in (fit(l2), jax.jit(fit)(l2), cv.result):
        assert_allclose(result.params.coef.T, [params.coef for params in each], atol=3e-3)
        assert_allclose(
            jl.loss(result.params, X, labels, weights=weights, l2=l2), result.loss, rtol=1e-6
        )
    assert_allclose(jax.grad(lambda l2: fit(l2).loss)(l2), fit(l2).params.coef ** 2 / 2, atol=1e-5)
    assert not jl.fit(X, y, model=model, l1=np.outer(np.ones(D), [0, 9, 0])).params.coef[:, 1].any()
