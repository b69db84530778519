"""Under `jit`, `vmap` and `grad` a fit has float64 inside, and its program stays small."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from fuzz import cases, ways
from fuzz.judge import judge
from problems import simulate
from scipy.special import expit

import jaxlogit as jl
from jaxlogit._src.execution import plan


def cubic_scores():
    """Test scores in their hundreds, a grade and a rank, with all their products up to cubes."""
    rng = np.random.default_rng(0)
    raw = np.c_[
        rng.normal(590, 115, 400).round(-1), rng.normal(3.4, 0.4, 400), rng.integers(1, 5, 400)
    ]
    y = rng.random(400) < expit(raw @ [0.002, 0.8, -0.5] - 3.4)
    return np.asarray(jl.polynomial_features(raw, 3)), y


@pytest.mark.core
def test_every_lane_of_a_cubic_sweep_is_solved():
    (X, y), grid = cubic_scores(), np.float32([0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1])
    fits = jax.jit(jax.vmap(lambda l2: jl.fit(X, y, l2=l2)))(grid)
    assert fits.params.coef.dtype == fits.loss.dtype == np.float32
    for lane, l2 in enumerate(grid):
        assert judge(fits[lane], jl.Binary(), X, y, l2=l2) == "solved"


@pytest.mark.core
def test_the_derivative_of_a_cubic_fit_has_float64s_digits():
    X, y = cubic_scores()

    def fitted(l2):
        return jl.fit(X, y, l2=l2).params.to_vector()

    grid, A = np.float32([1e-6, 1e-4, 1e-2]), np.c_[np.ones(len(X)), X.astype(float)]
    found = jax.jit(jax.vmap(lambda l2: jax.jvp(fitted, (l2,), (jnp.ones_like(l2),))))(grid)
    for l2, theta, change in zip(grid, *np.asarray(found, float), strict=True):
        p, ridge = expit(A @ theta), np.r_[0, np.ones(X.shape[1])]
        root = np.r_[A * np.sqrt(p * (1 - p) / len(A))[:, None], np.diag(np.sqrt(l2 * ridge))]
        upper = np.linalg.qr(root, mode="r")
        expected = -A @ np.linalg.solve(upper, np.linalg.solve(upper.T, ridge * theta))
        assert np.linalg.norm(A @ change - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.slow
def test_large_tables_are_solved_under_vmap():
    drawn = [cases.draw(seed, "vmap", jl.Binary(), "l2") for seed in range(16, 208, 16)]
    assert {case.X.shape for case in drawn} == {(3000, 40)}
    found = Counter(outcome for case in drawn for outcome in ways.outcomes(case))
    assert found["solved"] >= 44 and not found["false"] and not found["missed"], found


@pytest.mark.slow
def test_a_group_with_codes_in_it_hides_no_gap_under_vmap():
    assert "false" not in ways.outcomes(cases.draw(730004, "vmap", jl.Probit(), "groups"))


@pytest.mark.slow
def test_a_large_mean_beside_codes_hides_no_gap_under_l1():
    assert "false" not in ways.outcomes(cases.draw(15, "vmap", jl.Softmax(4), "l1"))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("model", "penalty", "seeds"),
    [
        (jl.Binary(), "none", range(1, 60)),
        (jl.Binary(), "l2", range(16, 208, 16)),
        (jl.Softmax(4), "l2", range(1, 16)),
        (jl.Binary(), "l1", range(1, 16)),
    ],
    ids=["binary", "large", "softmax", "l1"],
)
def test_without_float64_a_fit_may_stall_but_never_claims_falsely(
    monkeypatch, empty_caches, model, penalty, seeds
):
    monkeypatch.setattr(plan, "has_float64", lambda platform: False)
    drawn = (cases.draw(seed, "path", model, penalty) for seed in seeds)
    found = Counter(outcome for case in drawn for outcome in ways.outcomes(case))
    assert not found["false"] and found["solved"] >= found.total() / 3, found


@pytest.mark.core
def test_a_program_for_a_tpu_has_no_float64(monkeypatch):
    monkeypatch.setattr("jaxlogit._src.api.fitting.platform_of", lambda _: "tpu")
    slope = jax.jit(jax.grad(lambda l2, X, y: jl.fit(X, y, l2=l2).params.coef[0]))
    assert "f64" not in jax.export.export(slope, platforms=["tpu"])(0.1, *simulate()).mlir_module()


@dataclass(frozen=True)
class Smoothed(jl.Penalty):
    """Neighbouring coefficients stay close, by a convolution that takes only float32."""

    def value(self, coef):
        return (
            jnp.sum(jax.lax.conv(coef[None, None], jnp.float32([[[1, -1]]]), (1,), "VALID") ** 2)
            / 2
        )


@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_code_that_cannot_take_float64_keeps_float32(way):
    X, y = simulate()
    differences = np.diff(np.eye(X.shape[1]), axis=0)
    result = way(lambda X: jl.fit(X, y, penalty=Smoothed()))(X)
    assert (
        judge(result, jl.Binary(), X, y, penalty=jl.Quadratic(differences.T @ differences))
        == "solved"
    )


def test_a_history_function_sees_the_callers_dtype_and_setting():
    def seen(params):
        return params.coef.dtype == np.float32, jax.random.normal(jax.random.key(0))

    narrow, draw = jl.fit(*simulate(), history=seen, max_iter=20).history
    assert narrow[1] == 1 and draw[1] == jax.random.normal(jax.random.key(0))


@pytest.mark.slow
def test_nested_maps_over_tables_and_penalties():
    tables, grid = [simulate(seed=seed) for seed in range(2)], np.float32([0.1, 0.01, 0.001])
    sweep = jax.vmap(lambda X, y, l2: jl.fit(X, y, l2=l2), (None, None, 0))
    fits = jax.jit(jax.vmap(sweep, (0, 0, None)))(*map(np.stack, zip(*tables, strict=True)), grid)
    for table, lane in np.ndindex(2, 3):
        assert reference.true_gap(fits[table, lane].params, *tables[table], l2=grid[lane]) <= 1e-6


@pytest.mark.optimized
@pytest.mark.parametrize(("rows", "lanes", "most"), [(500, (), 300), (30_000, (32,), 740)])
def test_the_size_of_the_program(rows, lanes, most):
    """Each budget is about a fifth above what the program has."""
    fit = jnp.vectorize(
        lambda l2, X, y: jl.fit(X, y, l2=l2).params.coef, excluded={1, 2}, signature="()->(d)"
    )
    X = np.zeros((rows, 23), np.float32)
    compiled = jax.jit(fit).lower(np.zeros(lanes, np.float32), X, X[:, 0]).compile()
    assert compiled.as_text().count(" fusion(") <= most


def test_no_private_module_of_jax_is_imported():
    for file in Path(jl.__file__).parent.rglob("*.py"):
        assert not re.search(r"\bjax(lib)?\._(?!_)", file.read_text()), file
