"""A warning names the columns at fault, and each remedy that it offers works in the same call."""

import re
import warnings
from functools import partial

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from problems import cancelling

import jaxlogit as jl
from jaxlogit.sklearn import LogisticRegression

N = 600
KEY = jax.random.key(0)


def after_fit(X, y, **options):
    with warnings.catch_warnings(action="ignore"):
        params = jl.fit(X, y, **options).params
    options.pop("model", None)
    return jl.covariance(params, X, y, **options)


CALLS = {
    "fit": jl.fit,
    "infer": jl.infer,
    "covariance": after_fit,
    "sparse": lambda X, y, **options: jl.fit(scipy.sparse.csr_array(X), y, **options),
    "stream": lambda X, y, **options: jl.fit_stream(lambda: [(X, y)], **options),
    "path": lambda X, y, l2=0.0, **options: jl.path(X, y, l2=[1.0, l2], **options),
    "folds": lambda X, y, l2=0.0, **options: jl.cross_validate(X, y, l2=[1.0, l2], **options),
    "bootstrap": partial(jl.bootstrap, KEY, n_resamples=4),
}


def warning_of(call, *args, category=jl.SeparationWarning, **options):
    with pytest.warns(category) as caught:
        call(*args, **options)
    assert caught[0].filename == __file__
    return str(caught[0].message)


def blamed(*args, **options):
    return re.search(r"separated along (.*?)(, so no|\.$)", warning_of(*args, **options))[1]


def tournament(winners, players=12):
    """Paired comparisons, in which the `winners` beat everyone but each other."""
    rng = np.random.default_rng(0)
    first = rng.integers(players, size=N)
    X = np.eye(players)[first] - np.eye(players)[(first + rng.integers(1, players, N)) % players]
    lead = X[:, winners].sum(axis=1)
    return X, np.where(lead == 0, rng.random(N) < 0.5, lead > 0)


def factor(pure, k=2, label=0, levels=6):
    """A real column and all of a factor's. The `pure` levels have one label only."""
    rng = np.random.default_rng(1)
    level, y = rng.integers(levels, size=N), rng.integers(k, size=N)
    X = np.column_stack([rng.normal(size=N), np.eye(levels)[level]])
    return X, np.where(np.isin(level, pure), label, y)


@pytest.mark.slow_except("float32-fit-*", "float32-path-winners0")
@pytest.mark.parametrize("winners", [[11], [0], [3, 7]])
@pytest.mark.parametrize("call", CALLS)
def test_the_unbeaten_players_are_named(dtype, call, winners):
    found = blamed(CALLS[call], *tournament(winners), fit_intercept=False)
    assert found == ", ".join(f"column {player}" for player in winners)


@pytest.mark.slow_except("fit")
@pytest.mark.parametrize("call", CALLS)
def test_a_player_or_level_without_a_column_is_named_as_the_reference(call):
    X, y = tournament([0])
    found = blamed(CALLS[call], X[:, 1:], y, fit_intercept=False)
    assert found == "the reference level of column 0 to column 10"
    X, y = factor([0, 3])
    found = blamed(CALLS[call], np.delete(X, 1, axis=1), y)
    assert found == "column 3, the reference level of column 1 to column 5"


@pytest.mark.slow_except("Binary*")
@pytest.mark.parametrize("pure", [[5], [0, 1, 2, 4]], ids=["one", "most"])
@pytest.mark.parametrize(
    "model", [jl.Binary(), jl.Probit(), jl.Poisson(), jl.Softmax(3), jl.OneVsAll(3), jl.Ordinal(3)],
    ids=str,
)  # fmt: skip
def test_the_pure_levels_of_a_full_set_of_dummies_are_named(model, pure):
    X, y = factor(pure, getattr(model, "k", 2))
    coded = jl.CategoricalMatrix(X[:, :1], X[:, 1:].argmax(axis=1), [6])
    for matrix in (X, coded):
        assert blamed(jl.fit, matrix, y, model=model) == ", ".join(f"column {j + 1}" for j in pure)


def test_a_column_that_is_a_sum_of_others_is_named_alone_unless_it_has_a_penalty():
    rng = np.random.default_rng(2)
    flag, other = np.arange(N) < 20, rng.normal(size=N)
    X, y = np.column_stack([other, flag + other, flag]), flag | (rng.random(N) < 0.5)
    assert blamed(jl.fit, X, y) == blamed(jl.infer, X, y) == "column 2"
    assert blamed(jl.fit, X, y, l2=[0, 0, 1]) == "column 0, column 1"


@pytest.mark.slow_except("fit-6")
@pytest.mark.parametrize("levels", [6, 50])
@pytest.mark.parametrize("call", ["fit", "infer", "cross_validate"])
def test_a_formula_names_the_level_whichever_is_the_reference(call, levels):
    X, y = factor([0], levels=levels)
    level = X[:, 1:].argmax(axis=1)
    y = np.where(level == 0, 0, pd.Series(level).groupby(level).cumcount() % 2)
    data = pd.DataFrame({"y": y, "g": [f"g{j:02}" for j in level]})
    call = partial(getattr(jl.formula, call), **{"l2": [0.0]} if call == "cross_validate" else {})
    assert blamed(call, "y ~ g", data) == "the reference level 'g[g00]'"
    assert blamed(call, "y ~ g", data.replace("g00", "z")) == "column 'g[T.z]'"


REMEDIES = {
    "`l2`": {"l2": 0.01},
    "`intercept_l2`": {"intercept_l2": 0.01},
    "`firth=True`": {"firth": True},
    "`tol`": {"tol": 0.1},
    "`C`": {"C": 1.0},
}


def estimator(X, y, **options):
    return LogisticRegression(**{"C": np.inf} | options).fit(X, y)


def try_each_remedy(call, X, y, expected, category=jl.SeparationWarning, **options):
    """Warnings are errors here, so a remedy must be accepted and also end the warning."""
    message = warning_of(call, X, y, category=category, **options)
    assert [remedy for remedy in REMEDIES if remedy in message] == expected
    for remedy in expected:
        call(X, y, **options | REMEDIES[remedy])


@pytest.mark.slow_except("fit-options0-*", "infer-*", "sparse-*")
@pytest.mark.parametrize(
    ("call", "options", "expected"),
    [
        ("fit", {}, ["`l2`", "`firth=True`"]),
        ("fit", {"solver": jl.NewtonCG()}, ["`l2`", "`firth=True`"]),
        ("fit", {"model": jl.Probit()}, ["`l2`"]),
        ("fit", {"bounds": (None, 5.0)}, ["`l2`"]),
        ("fit", {"l1": [0.1] + [0.0] * 5}, ["`l2`"]),
        ("fit", {"penalty": jl.Quadratic(np.diag([1.0] + [0] * 5))}, ["`l2`"]),
        ("sparse", {}, ["`l2`"]),
        ("stream", {}, ["`l2`"]),
        ("infer", {}, ["`firth=True`"]),
        ("infer", {"model": jl.Poisson()}, []),
        ("infer", {"weights": np.ones(N), "weight_kind": "sampling"}, []),
        ("covariance", {}, ["`firth=True`"]),
        ("estimator", {}, ["`C`"]),
    ],
)
def test_each_remedy_for_separation_works(call, options, expected):
    X, y = factor([2])
    try_each_remedy(CALLS.get(call, estimator), X[:, :-1], y, expected, **options)


@pytest.mark.slow_except("fit-Ordinal*")
@pytest.mark.parametrize(
    ("call", "model", "expected"),
    [
        ("fit", jl.Ordinal(4), []),
        ("fit", jl.Softmax(4), ["`intercept_l2`"]),
        ("fit", jl.OneVsAll(4), ["`intercept_l2`"]),
        ("path", jl.Ordinal(4), []),
        ("path", jl.Softmax(4), ["`intercept_l2`"]),
        ("infer", jl.Softmax(4), []),
        ("stream", jl.Softmax(4), []),
    ],
    ids=str,
)
def test_each_remedy_for_an_empty_class_works(call, model, expected):
    X, y = factor([], k=3)
    try_each_remedy(CALLS[call], X[:, :1], y, expected, model=model)
    CALLS[call](X[:, :1], y, model=type(model)(3))


@pytest.mark.slow_except("infer-*")
@pytest.mark.parametrize(
    ("call", "options", "expected"),
    [
        ("fit", {"tol": 1e-9}, ["`l2`", "`tol`"]),
        ("stream", {"tol": 1e-9}, ["`l2`", "`tol`"]),
        ("infer", {}, []),
        ("estimator", {}, ["`C`"]),
    ],
)
def test_each_remedy_for_a_stall_works(call, options, expected):
    X, y = cancelling(1e-6)
    call, X = CALLS.get(call, estimator), X.astype(np.float32)
    try_each_remedy(call, X, y, expected, jl.ConvergenceWarning, **options)
    with jax.enable_x64(True):
        call(X.astype(float), y, **options)


@pytest.mark.slow_except("Ordinal*")
@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"model": jl.Ordinal(2)}, optax.sgd(0.1)),
        ({"strata": np.arange(N) // 4}, jl.IRLS()),
        ({"penalty": jl.Quadratic(np.eye(2))}, jl.IRLS()),
    ],
    ids=["Ordinal", "strata", "penalty"],
)
def test_the_solvers_that_an_error_advises_solve_the_problem(options, refused):
    X, y = factor([])
    with pytest.raises(ValueError, match=r"`solver=None`, `LBFGS\(\)` or `NewtonCG\(\)`"):
        jl.fit(X[:, :2], y, solver=refused, **options)
    for solver in (None, jl.LBFGS(), jl.NewtonCG()):
        assert jl.fit(X[:, :2], y, solver=solver, **options).converged


@pytest.mark.parametrize(
    ("call", "options", "refused"),
    [
        (jl.infer, {"model": jl.Probit(), "firth": True}, "`l2`"),
        (jl.fit, {"l1": 0.1, "derivative": "unrolled"}, "GradientDescent"),
        (jl.fit, {"model": jl.Ordinal(2), "derivative": "unrolled"}, "GradientDescent"),
        (jl.fit, {"l1": 0.1, "model": jl.Softmax(2000), "solver": jl.Newton()}, "LBFGS"),
    ],
)
def test_an_error_advises_nothing_that_the_call_would_refuse(call, options, refused):
    with pytest.raises(ValueError) as caught:
        call(*factor([]), **options)
    assert refused not in str(caught.value)


@pytest.mark.parametrize("rate", [1e-3, 1e30])
def test_the_default_solver_is_not_advised_where_the_steps_are_differentiated(rate):
    X, y = factor([])
    call = partial(jl.fit, X[:, :2], y, l2=0.1, solver=jl.GradientDescent(rate), max_iter=3)
    assert "`solver=None`" in warning_of(call, category=jl.ConvergenceWarning)
    assert call(solver=None).converged
    assert "`solver" not in warning_of(call, derivative="unrolled", category=jl.ConvergenceWarning)
