"""A small difference between float64 columns is fitted or refused, unless it is only rounding."""

import jax
import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse as sp
from fuzz.structures import b_splines
from scipy.special import expit

import jaxlogit as jl

RNG, ROWS = np.random.default_rng(0), 600
START = np.round(1.7e9 + RNG.uniform(0, 3e7, ROWS))
SECONDS, OTHER = np.round(RNG.exponential(30, ROWS)), RNG.normal(size=ROWS)
SCORE = SECONDS / 20 - 1.5 + OTHER
Y = 1.0 * (SCORE + RNG.logistic(size=ROWS) > 0)
TIMES = np.c_[START, OTHER, START + SECONDS]
# Only the middle class depends on the duration, so the labels as numbers do not.
THREE = np.where(Y > 0, 1, RNG.choice([0, 2], ROWS))
MASKED = np.r_[np.full((ROWS, 3), np.nan), TIMES], np.r_[Y, Y], np.repeat([0, 1], ROWS)
CLOSE = np.c_[OTHER, RNG.normal(size=ROWS), OTHER + 1e-9 * SECONDS]
RARE = np.arange(ROWS) % 100 == 7
WIDE = np.c_[TIMES, RNG.normal(size=(ROWS, 700))]

CALLS = {
    "fit": lambda: jl.fit(TIMES, Y, l2=1e-3),
    "integers": lambda: jl.fit(TIMES.astype(int), Y),
    "milliseconds": lambda: jl.fit(np.c_[1e3 * START, OTHER, 1e3 * START + SECONDS], Y),
    "no large mean": lambda: jl.fit(CLOSE, Y),
    "a wide lasso": lambda: jl.fit(WIDE, Y, l1=0.02),
    "softmax": lambda: jl.fit(TIMES, THREE, model=jl.Softmax(3)),
    "a faint effect": lambda: jl.fit(TIMES, OTHER + 1e-3 * SECONDS, model=jl.Linear()),
    "no effect, in whole seconds": lambda: jl.fit(TIMES, OTHER > 0),
    "a rare duration": lambda: jl.fit(np.c_[START, OTHER, START + SECONDS * RARE], Y),
    "an offset": lambda: jl.fit(
        TIMES + 0.5, 1e3 * RARE + SECONDS / 20, offset=1e3 * RARE, model=jl.Linear()
    ),
    "masked rows": lambda: jl.fit(*MASKED[:2], weights=MASKED[2]),
    "sparse": lambda: jl.fit(sp.csr_array(TIMES), Y, l2=1e-3),
    "categorical": lambda: jl.fit(
        jl.CategoricalMatrix.from_frame(pd.DataFrame(TIMES).assign(site=np.where(Y, "a", "b"))), Y
    ),
    "traced labels": lambda: jax.eval_shape(lambda y: jl.fit(TIMES, y), Y),
    "a traced penalty": lambda: jax.eval_shape(lambda l2: jl.fit(TIMES, Y, l2=l2), 0.1),
    "infer": lambda: jl.infer(TIMES, Y),
    "path": lambda: jl.path(TIMES, Y, l2=[0.1, 1.0]),
    "cross_validate": lambda: jl.cross_validate(TIMES, Y, l2=[0.1, 1.0]),
    "bootstrap": lambda: jl.bootstrap(jax.random.key(0), TIMES, Y),
    "stream": lambda: jl.fit_stream(lambda: [(TIMES, Y)]),
    "normal_equation": lambda: jl.normal_equation(TIMES, SCORE),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_difference_that_float32_loses_is_refused(call):
    with pytest.raises(ValueError, match=r"column .?0.? and column .?2.? nearly cancel.*x64"):
        CALLS[call]()


def test_the_remedies_fit_the_duration():
    best = reference.optimum(np.c_[START - START.mean(), OTHER, SECONDS], Y)
    with jax.enable_x64(True):
        wide = jl.fit(TIMES, Y)
    replaced = jl.fit(np.c_[START, OTHER, SECONDS], Y)
    frame = pd.DataFrame(TIMES, columns=["start", "other", "end"]).assign(y=Y)
    by_formula = jl.formula.fit("y ~ start + other + end", frame)
    for result in (wide, replaced, by_formula.result):
        assert result.converged
        np.testing.assert_allclose(result.params.coef[1:], best.coef[1:], rtol=1e-3)
    logits = np.c_[START - START.mean(), OTHER, SECONDS] @ best.coef + best.intercept
    np.testing.assert_allclose(np.ravel(by_formula.predict(frame)), expit(logits), atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_difference_that_is_rounding_or_that_a_penalty_hides_is_let_through(seed):
    rng = np.random.default_rng(seed)
    shares, x = rng.dirichlet(np.ones(6), 5000), rng.random(5000)
    y = 8 * shares[:, 0] + 3 * np.sin(9 * x) + rng.logistic(size=5000) > 1
    for X, options in [
        (shares, {}),
        (np.c_[b_splines(x, 8), b_splines(shares[:, 0], 4), x], {}),
        (shares.round(7), {}),
        (shares.astype(np.float32).astype(float) / 3, {}),
        (x[:, None] ** np.arange(1, 16), {"l2": 1e-4}),
        (np.c_[x, x + 1e-9 * y], {"l2": 1e-4}),
        (np.c_[x, x + 1e-9 * y] * 1e9, {"l1": 1e-3, "standardize": True}),
    ]:
        assert jl.fit(X, y, **options).converged


def test_a_time_that_varies_little_within_strata_is_refused():
    pair = np.arange(ROWS) // 2
    with pytest.raises(ValueError, match=r"column 0 .* within a stratum"):
        jl.fit((START[pair] + SECONDS)[:, None], np.arange(ROWS) % 2, strata=pair)


def test_traced_labels_and_unknown_penalties_let_sound_tables_through():
    shares, x = RNG.dirichlet(np.ones(6), ROWS).round(6), np.linspace(0, 1, ROWS)
    bumps, y = np.exp(-(((x[:, None] - np.linspace(0, 1, 20)) / 0.3) ** 2)), np.sin(25 * x) > 0
    assert jax.vmap(lambda y: jl.fit(shares, y, tol=1e-4))(Y[None]).converged.all()
    assert jax.vmap(lambda l2: jl.fit(bumps, y, l2=l2))(np.array([0.01])).converged.all()
    assert jl.fit(bumps, y, penalty=jl.Quadratic(0.01 * np.eye(20))).converged
    assert jl.path(bumps, y, l2="auto", n_penalties=3).converged.all()
