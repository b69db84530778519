"""The inputs on which other libraries go silently wrong."""

import runpy

import jax
import numpy as np
import optax
import pytest
import reference
from problems import name
from scipy.sparse import csr_matrix
from scipy.special import expit

import jaxlogit as jl

SOLVABLE = [
    "unscaled", "tiny_units", "int64_millis", "one_wild_cell", "newton_overshoot", "dummy_trap",
    "constant_columns", "weights_as_counts", "zero_weights", "intercept_penalty", "huge_logits",
    "labels_bool", "gradient_at_zero",
]  # fmt: skip
BEYOND_FLOAT32 = ["timestamp_offset", "float32_correlated"]
SEPARATED = ["complete_separation", "quasi_separation"]


def arguments(case):
    return {key: case[key] for key in ("X", "y", "weights", "l2")}


def padded(case, rows=5000, columns=8):
    """One shape for every case, so that a solver compiles once: empty columns, weightless rows."""
    (n, d), weights = case["X"].shape, case["weights"]
    X = np.pad(
        np.pad(case["X"].astype(float), ((0, rows - n), (0, 0)), "edge"), ((0, 0), (0, columns - d))
    )
    weights = np.pad(np.ones(n) if weights is None else weights, (0, rows - n))
    return {
        "X": X,
        "y": np.pad(case["y"] * 1.0, (0, rows - n)),
        "weights": weights,
        "l2": case["l2"],
    }


def solved(result, case, dtype):
    gap = reference.true_gap(result.params, **case)
    return result.converged and gap <= reference.allowed_gap(len(case["y"]), dtype)


@pytest.mark.parametrize("recipe", SOLVABLE)
def test_the_default_solves(hard_cases, dtype, recipe):
    case = arguments(hard_cases[recipe]())
    # Float32 is run as given. Under x64 one padded shape keeps the suite short.
    case = padded(case) if dtype == np.float64 else case
    result = jl.fit(**case)
    assert solved(result, case, dtype)
    p = np.asarray(jl.predict_proba(result.params, case["X"]), float)
    assert abs(np.average(p - case["y"], weights=case["weights"])) < 1e-4
    assert np.isfinite(jl.predict_log_proba(result.params, case["X"])).all()
    if recipe == "constant_columns":
        assert not result.params.coef[3:].any()


def test_the_default_solves_the_outside_cases(shared):
    recipes = runpy.run_path(str(shared / "hard_cases.py"))["CASES"]
    for recipe in SOLVABLE:
        case = arguments(recipes[recipe]())
        assert solved(jl.fit(**case), case, np.float32), recipe


SOLVERS = [
    None,
    jl.Newton(),
    jl.IRLS(),
    jl.NewtonCG(),
    jl.LBFGS(),
    jl.BFGS(),
    jl.ConjugateGradient(),
]


@pytest.mark.slow_except("float32-NoneType")
@pytest.mark.parametrize(
    ("dtype", "solver"),
    [(np.float32, solver) for solver in [*SOLVERS, jl.GradientDescent(0.5), optax.adam(0.05)]]
    + [(np.float64, None), (np.float64, jl.LBFGS())],
    indirect=["dtype"],
    ids=lambda value: getattr(value, "__name__", name(value)),
)
def test_no_solver_claims_falsely_under_jit(hard_cases, dtype, solver):
    fit = jax.jit(lambda case: jl.fit(**case, solver=solver, max_iter=300))
    for recipe in SOLVABLE + BEYOND_FLOAT32 + SEPARATED:
        case = padded(hard_cases[recipe]())
        result = fit(case)
        assert np.isfinite(result.params.to_vector()).all(), recipe
        if recipe in SEPARATED:
            assert not result.converged, recipe
            assert result.status == jl.Status.SEPARATED or solver not in SOLVERS, recipe
        elif result.converged or (solver in SOLVERS and recipe in SOLVABLE):
            assert solved(result, case, dtype), recipe
        else:
            assert result.status != jl.Status.SEPARATED, recipe


def test_timestamps_are_refused_in_float32_and_are_solved_under_x64(hard_cases):
    case = padded(hard_cases["timestamp_offset"]())
    with pytest.raises(ValueError, match=r"Float32 cannot hold.*column 0"):
        jl.fit(**case)
    with jax.enable_x64(True):
        for each in (case, padded(hard_cases["float32_correlated"]())):
            assert solved(jl.fit(**each), each, np.float64)


@pytest.mark.optimized
@pytest.mark.parametrize("recipe", ["rare_events", "float32_many_rows"])
def test_many_rows(hard_cases, dtype, recipe):
    case = arguments(hard_cases[recipe]())
    result = jl.fit(**case)
    gap = reference.newton_decrement(result.params, case["X"], case["y"], case["l2"])
    assert result.converged and gap < reference.allowed_gap(len(case["y"]), dtype)
    p = np.asarray(jl.predict_proba(result.params, case["X"]), float)
    assert p.sum() == pytest.approx(case["y"].sum(), rel=1e-3)


@pytest.mark.optimized
@pytest.mark.parametrize("layout", [np.asarray, csr_matrix], ids=["dense", "sparse"])
def test_a_tall_table_sorted_by_label(layout, kept_sparse):
    """A float32 sum that adds row after row loses the gradient here."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(800_000, 8)).astype(np.float32)
    y = rng.random(len(X)) < expit((X - 0.5) @ rng.normal(size=8))
    X, y = X[np.argsort(y)], np.sort(y)
    result = jl.fit(layout(X), y)
    gap = reference.newton_decrement(result.params, X, y, 0.0)
    assert result.converged and gap < reference.allowed_gap(len(y))


def test_a_mid_sized_table_is_solved_with_or_without_a_shift():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2**16, 16)).astype(np.float32)
    y = rng.random(len(X)) < expit(X[:, :3].sum(axis=1))
    for level in (0, 1000):
        moved = X + np.float32(level) * (np.arange(16) == 0)
        result = jl.fit(moved, y)
        gap = reference.newton_decrement(result.params, moved, y, 0.0)
        assert result.converged and gap < reference.allowed_gap(len(y))


def test_separation_names_its_columns_and_the_remedies(hard_cases, dtype):
    case = padded(hard_cases["quasi_separation"]())
    with pytest.warns(jl.SeparationWarning, match="along column 3, so.*`l2`.*firth=True"):
        jl.fit(**case)
    case = padded(hard_cases["complete_separation"]())
    with pytest.warns(jl.SeparationWarning):
        params = jl.fit(**case).params
    assert (jl.predict(params, case["X"]) == case["y"])[:200].all()
    case["l2"] = 1e-3
    assert solved(jl.fit(**case), case, dtype)


def test_newton_never_goes_uphill(hard_cases):
    result = jl.fit(**arguments(hard_cases["newton_overshoot"]()), solver=jl.Newton(), history=True)
    assert result.converged and np.nanmax(np.diff(result.history)) < 1e-7


@pytest.mark.slow_except("NoneType")
@pytest.mark.parametrize("solver", [None, jl.LBFGS()], ids=name)
def test_softmax_is_centred_from_any_start(hard_cases, solver):
    case, model = arguments(hard_cases["softmax_unidentified"]()), jl.Softmax(4)
    result = jl.fit(
        **case, model=model, solver=solver, init=jl.Params(np.full((4, 4), 9.0), np.ones(4), model)
    )
    assert solved(result, case, np.float32)
    np.testing.assert_allclose(result.params.to_vector().sum(axis=1), 0, atol=1e-5)


@pytest.mark.slow_except("Softmax")
@pytest.mark.parametrize("model", [jl.Softmax(3), jl.OneVsAll(3)], ids=name)
def test_a_missing_class_keeps_its_column(hard_cases, model):
    case = arguments(hard_cases["class_missing_from_fold"]())
    with pytest.warns(jl.SeparationWarning, match="Class 1 has no rows"):
        result = jl.fit(**case, model=model)
    p = jl.predict_proba(result.params, case["X"])
    assert result.status == jl.Status.SEPARATED and p.shape == (300, 3) and p[:, 1].max() < 1e-5


@pytest.mark.slow_except("NoneType-Softmax-plain")
@pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("model", [jl.Softmax(3), jl.OneVsAll(3)], ids=name)
@pytest.mark.parametrize("solver", [None, optax.adam(1e-4)], ids=name)
@pytest.mark.filterwarnings("ignore::jaxlogit.ConvergenceWarning")
def test_a_missing_class_does_not_hide_an_unfinished_fit(hard_cases, solver, model, way):
    case = arguments(hard_cases["class_missing_from_fold"]())
    result = way(lambda case: jl.fit(**case, model=model, solver=solver, max_iter=1))(case)
    assert result.status == jl.Status.MAX_ITER


def test_one_vs_all_normalizes_sigmoids_that_underflow(hard_cases):
    case = hard_cases["ovr_underflow"]()
    p = jl.predict_proba(jl.fit(**arguments(case), model=jl.OneVsAll(3)).params, case["X_new"])
    np.testing.assert_allclose(p, [[0, 1, 0], [0, 0, 1]], atol=1e-6)


@pytest.mark.slow
def test_only_the_unpenalized_lane_fails(hard_cases, dtype):
    case = hard_cases["vmap_bad_lane"]()
    X, y, grid = case["X"], case["y"], case["l2_grid"]
    results = jax.vmap(lambda l2: jl.fit(X, y, l2=l2))(grid)
    assert results.status[0] == jl.Status.SEPARATED
    assert all(solved(results[i], {"X": X, "y": y, "l2": grid[i]}, dtype) for i in (1, 2, 3))


def test_a_wild_cell_does_not_cost_its_column_the_shift():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70_000, 16)).astype(np.float32)
    y = rng.random(len(X)) < expit(X[:, :3].sum(axis=1))
    X[:, 0] += 1000
    X[:, 1] += 5
    weights = np.r_[0, np.ones(len(X) - 1)]
    X[0, :2] = 999_999
    result = jl.fit(jax.device_put(X), y, weights=weights)
    gap = reference.newton_decrement(result.params, X[1:], y[1:], 0.0)
    assert result.converged and gap < reference.allowed_gap(len(y))
