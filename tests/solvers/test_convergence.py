"""`converged` is a bound, and what can be solved is solved."""

import warnings
from collections import Counter

import jax
import numpy as np
import pytest
import reference
import scipy.sparse
from fuzz import cases, ways
from fuzz.judge import Problem, judge, problems_of
from problems import MODELS, cancelling, name, table
from scipy.special import expit

import jaxlogit as jl

pytestmark = pytest.mark.optimized
PLAIN_WAYS = sorted(set(cases.WAYS) - {"vmap"})


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **options)


@pytest.mark.parametrize("model", MODELS, ids=name)
def test_the_fuzzers_judge_finds_the_optimum_and_tells_a_false_claim(model):
    X, y = table(model)
    result = jl.fit(X, y, model=model, l2=1e-2)
    least = sum(p.descend(0 * t)[1] for p, t in problems_of(model, X, y, result.params, l2=1e-2))
    best = reference.optimum(X, y, model=model, l2=1e-2)
    assert least == pytest.approx(reference.objective(best, X, y, l2=1e-2), abs=1e-10)
    assert judge(result, model, X, y, l2=1e-2) == "solved"
    assert judge(result, model, X, y, l2=3e-2) == "false"
    assert judge(quietly(jl.fit, X, y, model=model, max_iter=0), model, X, y) == "missed"


@pytest.mark.parametrize("mode", ways.MODES)
@pytest.mark.parametrize("way", PLAIN_WAYS)
def test_a_slice_of_the_fuzzer(way, mode):
    found = Counter()
    for seed, model, penalty in [
        *((seed, jl.Binary(), None) for seed in range(1, 13)),
        *((seed, jl.Softmax(4), "l2") for seed in range(17, 21)),
    ]:
        with jl.compile_mode(mode):
            found.update(ways.outcomes(cases.draw(seed, way, model, penalty)))
    assert found["solved"] >= 10 and not found["false"] and not found["missed"], found


def test_a_slice_of_the_fuzzer_under_vmap():
    drawn = (cases.draw(seed, "vmap", jl.Binary(), "l2") for seed in range(40))
    found = Counter(outcome for case in drawn for outcome in ways.outcomes(case))
    assert found["solved"] >= 150 and not found["false"] and not found["missed"], found


def test_small_terms_that_a_sum_loses_after_wild_ones_hide_no_gap():
    assert "false" not in ways.outcomes(cases.draw(1234))


def test_a_logit_that_is_rounded_again_after_a_wild_term_hides_no_gap():
    assert ways.outcomes(cases.draw(2160)) == ["solved"]


def test_the_mean_of_a_sparse_column_hides_no_difference_from_another():
    assert ways.outcomes(cases.draw(1265)) == ["unsolvable"]


@pytest.mark.parametrize("seed", [800057, 800214, 800238, 800313, 800331])
def test_a_group_lasso_beside_codes_is_solved(seed):
    with jl.compile_mode("never"):
        assert ways.outcomes(cases.draw(seed, "fit")) == ["solved"]


@pytest.mark.parametrize("mode", ways.MODES)
def test_a_slice_of_the_fuzzers_structured_designs(mode):
    seeds = range(cases.STRUCTURED_SEEDS + 1, cases.STRUCTURED_SEEDS + 16)
    drawn = (cases.draw(seed, "fit", jl.Binary(), "differences in float32") for seed in seeds)
    with jl.compile_mode(mode):
        found = Counter(outcome for case in drawn for outcome in ways.outcomes(case))
    assert found["solved"] >= 13 and not found["false"] and not found["missed"], found


@pytest.mark.parametrize("seed", [100423, 100530], ids=["wild-strata", "uneven-units-in-a-group"])
def test_further_models_and_penalties_hide_no_gap(seed):
    outcomes = ways.outcomes(cases.draw(seed))
    assert "false" not in outcomes and "missed" not in outcomes


def test_a_short_group_hides_no_gap_along_nearly_collinear_columns():
    case = cases.draw(100004, "fit")
    options = case.options(case.strengths[0])
    result = quietly(jl.fit, case.X, case.y, **options)
    assert judge(result, case.model, case.X, case.y, **options) == "solved"


def test_a_stream_of_which_one_class_needs_float64():
    assert ways.outcomes(cases.draw(13, "stream", jl.OneVsAll(3), "l2")) == ["solved"]


@pytest.mark.parametrize("model", MODELS, ids=name)
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_codes_for_missing_values_are_solved(model, penalty):
    found = Counter()
    for seed in range(4):
        X, y = table(model, seed)
        X[np.random.default_rng(seed).random(X.shape) < 0.003] = 999_999_999
        result = quietly(jl.fit, X, y, model=model, **{penalty: 1e-3})
        found[judge(result, model, X, y, **{penalty: 1e-3})] += 1
    # Softmax may need two classes' coefficients to differ by less than a last digit.
    assert found["solved"] >= 3 and set(found) <= {"solved", "unsolvable"}


def test_soft_labels_that_do_not_quite_add_up_are_solved(dtype):
    X, y = table(jl.Softmax(3))
    soft = np.round(np.eye(3)[y] * 2 / 3 + 1 / 9, 5) * (1 - 8e-5)
    result = jax.jit(lambda X: jl.fit(X, soft, model=jl.Softmax(3)))(X)
    exact = soft / soft.sum(axis=1, keepdims=True)
    assert result.converged and reference.true_gap(result.params, X, exact) < 1e-6


@pytest.mark.parametrize("solver", [jl.LBFGS(), jl.NewtonCG(), jl.BFGS(), jl.Newton()], ids=name)
def test_no_solver_is_fooled_by_a_wild_cell(solver):
    for seed in range(6):
        X, y = table(seed=seed)
        X[0, 0] = 999_999_999
        assert judge(jl.fit(X, y, l2=1e-3, solver=solver), jl.Binary(), X, y, l2=1e-3) == "solved"


@pytest.mark.parametrize("closeness", [1 / 3000, 1 / 30_000])
@pytest.mark.parametrize(
    "options", [{"l1": 1e-9}, {"bounds": (-1e6, 1e6)}, {}], ids=["l1", "bounds", "sparse"]
)
def test_columns_that_cancel_hide_no_gap(kept_sparse, closeness, options):
    X, y = cancelling(closeness)
    result = jl.fit(X if options else scipy.sparse.csr_array(X), y, **options)
    assert judge(result, jl.Binary(), X, y, **options) == "solved"
    traced = jax.jit(lambda X: jl.fit(X, y, **options))(X)
    assert judge(traced, jl.Binary(), X, y, **options) == "solved"


def test_columns_that_cancel_hide_no_gap_among_too_many_to_factor(
    monkeypatch, kept_sparse, empty_caches
):
    monkeypatch.setattr("jaxlogit._src.execution.plan.can_factor_hessian", lambda *sizes: False)
    for closeness in (1 / 3000, 1 / 30_000):
        X, y = cancelling(closeness, d=20)
        result = quietly(jl.fit, scipy.sparse.csr_array(X), y)
        assert judge(result, jl.Binary(), X, y) != "false"


@pytest.mark.parametrize("run", [jl.fit, jax.jit(jl.fit)], ids=["plain", "jit"])
def test_a_million_rows_at_a_large_mean_are_solved(run):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1_000_000, 5))
    y = rng.random(len(X)) < expit(X @ rng.normal(size=5) / 2)
    X = (1000 + X).astype(np.float32)
    result = run(X, y)
    problem = Problem(jl.Binary(), X, y)
    theta = problem.theta(result.params.coef, result.params.intercept)[:, 0]
    p = expit(problem.A @ theta)
    gradient, hessian = problem.A.T @ (p - y), problem.A.T * (p * (1 - p)) @ problem.A
    gap = gradient @ np.linalg.solve(hessian, gradient) / 2 / len(y)
    assert result.converged and gap <= problem.tol


@pytest.mark.parametrize("model", MODELS[:2], ids=name)
@pytest.mark.parametrize("options", [{"l2": 1e-3}, {"l1": 1e-2}, {}], ids=["l2", "l1", "none"])
def test_the_reported_gap_is_at_least_the_true_one(model, options):
    X, y = table(model)
    for tol in (1e-2, 1e-3, 1e-4, 1e-5):
        result = jl.fit(X, y, model=model, tol=tol, **options)
        ((problem, theta),) = problems_of(model, X, y, result.params, **options)
        assert problem.value(theta) - problem.descend(theta)[1] <= result.gap <= tol


@pytest.mark.parametrize("fault", [cases.large_means, cases.a_block_of_codes])
def test_infer_returns_parameters_that_are_still_solved(fault):
    for seed in range(8):
        X, y = table(seed=seed)
        fault(X, np.random.default_rng(seed))
        assert judge(quietly(jl.infer, X, y).result, jl.Binary(), X, y) != "false"
