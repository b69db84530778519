"""L1, elastic net, bounds and standardizing."""

import jax
import numpy as np
import pytest
import reference
from fuzz.judge import judge
from problems import MODELS, D, N, name, simulate
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl

OPEN = (np.full(D, -np.inf), np.full(D, np.inf))


def assert_optimal(result, X, y, allowed=1e-6, same_zeros=True, **options):
    best = reference.box_optimum(X, y, model=result.params.model, **options)
    options.pop("bounds", None)
    values = [reference.objective(params, X, y, **options) for params in (result.params, best)]
    assert result.converged and abs(values[0] - values[1]) <= allowed
    if same_zeros:
        np.testing.assert_array_equal(result.params.coef == 0, best.coef == 0)


@pytest.mark.slow_except("float32-Binary")
@pytest.mark.parametrize(
    "model", [pytest.param(MODELS[0], marks=pytest.mark.core), *MODELS[1:]], ids=name
)
def test_every_model_has_exact_zeros_and_keeps_its_bounds(dtype, model):
    X, y = simulate(model)
    X = X * [1, 30, 0.1, 1, 1] + [0, 100, 0, 0, 0]
    box = (np.array([0, -1, 0, 0.1, -np.inf]), np.array([np.inf, 0.01, 0, 0.2, 0]))
    for l1, l2, bounds in [
        (0.04, 0, OPEN),
        (np.linspace(0.08, 0, D), 0.1, OPEN),
        (0, 0, box),
        (0.02, 0, box),
    ]:
        options = {"l1": l1 * np.ones(D), "l2": l2, "bounds": bounds}
        result = jl.fit(X, y, model=model, **options)
        unique = not isinstance(model, jl.Softmax) or np.all(options["l1"] > 0)
        assert_optimal(result, X, y, reference.allowed_gap(N, dtype), unique, **options)
        lower, upper = (side.astype(dtype) for side in bounds)
        assert ((lower <= result.params.coef.T) & (upper >= result.params.coef.T)).all()


def test_elastic_net_equals_scikit_learn_and_meets_the_optimality_conditions(hard_cases):
    case = hard_cases["l1_exact_zeros"]()
    X, y, l1 = case["X"], case["y"], case["l1"]
    for ratio in (1.0, 0.5):
        peer = LogisticRegression(
            C=ratio / (l1 * len(y)), l1_ratio=ratio, solver="saga", tol=1e-9, max_iter=9999
        )
        params = jl.fit(X, y, l1=l1, l2=l1 * (1 - ratio) / ratio).params
        np.testing.assert_allclose(params.coef, peer.fit(X, y).coef_[0], atol=1e-4)
        assert np.flatnonzero(params.coef).tolist() == [0, 1, 2]
        gradient = X.T @ (expit(np.asarray(jl.logits(params, X))) - y) / len(y)
        assert np.abs(gradient[3:]).max() <= l1


def test_raw_correlated_columns():
    X, y = load_breast_cancer(return_X_y=True)
    for l1 in (1e-2, 1e-3, 3e-4):
        assert_optimal(jl.fit(X, y, l1=l1), X, y, l1=l1)
    # Here column 2 is about to enter: in or out, the objective is the same to 1e-10.
    assert_optimal(jl.fit(X, y, l1=1e-4), X, y, same_zeros=False, l1=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[:2], ids=name)
def test_more_columns_than_rows(model):
    X, y = simulate(model, n=60, d=600)
    # The last has more coefficients than a working set holds.
    for l1, l2 in [(0.1, 0), (0.01, 0), (1e-3, 1.0)]:
        assert_optimal(
            jl.fit(X, y, model=model, l1=l1, l2=l2), X, y, same_zeros=not l2, l1=l1, l2=l2
        )
    with pytest.warns(jl.SeparationWarning):
        jl.fit(X, y, model=model, l1=0, l2=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(3)], ids=name)
def test_a_lasso_on_whole_sets_of_dummies_is_solved(model):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        dummies = [np.eye(k)[rng.integers(k, size=300)] for k in (2, 3, 5)]
        X = np.column_stack([rng.normal(size=300), *dummies])
        z = (X - X.mean(axis=0)) @ rng.normal(0, 0.6, 11) + rng.logistic(size=300)
        y = np.digitize(z, [-0.7, 0.7] if isinstance(model, jl.Softmax) else [0])
        cv = jl.cross_validate(X, y, model=model, l1=np.logspace(-1, -4, 4))
        assert cv.fits.converged.all()
        options = {"l1": 1e-3, "weights": 1.0 * (np.asarray(cv.folds) != 0)}
        best = reference.box_optimum(X, y, model=model, **options)
        values = [reference.objective(p, X, y, **options) for p in (cv.fits[2, 0].params, best)]
        assert values[0] - values[1] <= reference.allowed_gap(300)


def test_bounds_of_zero_drop_features_lane_by_lane():
    X, y = simulate()
    subsets = np.array([[1, 0, 1, 0, 0], [0, 1, 1, 1, 0]], bool)
    results = jax.vmap(lambda reach: jl.fit(X, y, bounds=(-reach, reach)))(
        np.where(subsets, np.inf, 0)
    )
    for result, kept in zip(results, subsets, strict=True):
        np.testing.assert_allclose(
            result.params.coef[kept], reference.optimum(X[:, kept], y).coef, atol=1e-4
        )
        assert not result.params.coef[~kept].any()


def test_standardize_equals_a_fit_to_scaled_columns():
    X, y = simulate()
    X = X * [1e3, 1, 1e-3, 1, 0] + [5e3, 0, 0, 0, 0.1]
    weights = np.arange(N) % 3
    X[weights == 0] = 1e33  # a mark for no data, whose square overflows
    spread = np.repeat(X, weights, axis=0)[:, :4].std(axis=0)
    result = jl.fit(X, y, l1=0.02, l2=0.05, weights=weights, standardize=True)
    kept = weights > 0
    best = reference.box_optimum(
        X[kept, :4] / spread, y[kept], l1=0.02, l2=0.05, weights=weights[kept]
    )
    np.testing.assert_allclose(result.params.coef[:4] * spread, best.coef, atol=1e-3)
    assert result.converged and result.params.coef[4] == 0


def test_x64_sees_a_tiny_difference_between_bounded_columns(x64):
    X, y = simulate()
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    result = jl.fit(X, y, l1=np.zeros(D), l2=0, bounds=OPEN)
    assert reference.true_gap(result.params, X, y) < 1e-10


@pytest.mark.slow_except("none")
@pytest.mark.parametrize("fault", ["none", "wild cells", "large means", "twins"])
def test_no_column_outside_a_working_set_could_lower_the_objective(fault):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(120, 900))
    y = X[:, :6] @ rng.normal(size=6) + rng.logistic(size=120) > 0
    if fault == "wild cells":
        X[rng.integers(120, size=20), rng.integers(900, size=20)] = 1e5
    X[:, ::3] += 100 * (fault == "large means")
    if fault == "twins":  # whose gradients agree to float32's last digits
        X[:, 450:] = X[:, :450] * (1 + 1e-6)
    X, grid = X.astype(np.float32), np.array([0.1, 0.06, 0.03], np.float32)
    for fits in (jl.path(X, y, l1=grid), jax.jit(lambda X: jl.path(X, y, l1=grid))(X)):
        assert fits.converged.all()
        assert judge(fits[-1], jl.Binary(), X, 1.0 * y, l1=grid[-1]) == "solved"


@pytest.mark.parametrize("bounds", [(0, None), (None, 0)])
def test_soft_labels_do_not_drift_away_from_a_bound_on_one_side(bounds):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 4))
    y = 0.9 * np.eye(3)[(X[:, :3] + rng.gumbel(size=(120, 3))).argmax(axis=1)] + 0.1 / 3
    found = jl.fit(X, y, model=jl.Softmax(3), bounds=bounds)
    # A common shift meets such a bound, so it costs nothing.
    assert found.converged and reference.true_gap(found.params, X, y) < 1e-6


@pytest.mark.parametrize(("seed", "far"), [(0, False), (1, False), (11, False), (0, True)])
def test_a_softmax_lasso_with_uneven_weights_or_from_a_far_start(seed, far):
    """A long step can saturate all of a coefficient's rows, and leave it without curvature."""
    rng, model = np.random.default_rng(seed), jl.Softmax(4)
    X = rng.normal(size=(800, 36))
    X[:, 3:8] = rng.random((800, 5)) < 0.01
    y = (X[:, :4] + rng.gumbel(size=(800, 4))).argmax(axis=1)
    units = 10 ** rng.uniform(-4, 5, 18).repeat(2)
    X, init = (X * units).astype(np.float32), None
    options = {"weights": None if far else np.exp(5 * rng.normal(size=800)), "l1": 1e-3}
    if far:
        init = jl.Params(10 * rng.normal(size=(36, 4)) / units[:, None], np.zeros(4), model)
    result = jl.fit(X, y, model=model, init=init, **options)
    assert judge(result, model, X, y, **options) == "solved"


def test_a_start_does_not_stay_in_a_column_that_has_no_rows():
    rng = np.random.default_rng(0)
    X, y = np.c_[rng.normal(size=200), np.arange(200) < 4], np.arange(200) % 4 == 0
    options = {"weights": 1 - X[:, 1], "init": jl.Params(np.array([0, -0.7]), 0.0)}
    result = jl.fit(X, y, l1=0.01, **options)
    fits = jl.path(X, y, l1=[0.05, 0.01], penalty_factor=[1, 0], **options)
    assert result.converged and result.params.coef[1] == 0
    assert fits.converged.all() and not fits.params.coef[:, 1].any()


def test_a_cold_fit_at_a_weak_penalty_takes_about_the_steps_of_a_path_down_to_it():
    rng, model = np.random.default_rng(1), jl.Poisson()
    X = rng.normal(size=(90, 500))
    y = rng.poisson(np.exp(X[:, :3] @ [4, 3, -2]))
    walked = jl.path(X, y, model=model, l1=np.geomspace(jl.l1_max(X, y, model=model), 1, 12))
    cold = jl.fit(X, y, model=model, l1=1.0)
    assert cold.converged and walked.converged.all()
    assert walked.n_iter.sum() <= 250 and cold.n_iter <= 250
    np.testing.assert_allclose(cold.loss, walked.loss[-1], rtol=1e-6)
