"""Which pairs of tables `likelihood_ratio_test` takes as nested."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.linalg import orth

import jaxlogit as jl

N = 400
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4))
y = (rng.logistic(size=N) < X @ [0.1, 1.0, -0.5, 0.3]) * 1.0
a, b, c, d = X.T
year, level, order = rng.integers(1990, 2025, N), rng.integers(3, size=N), rng.permutation(N)
counts, noise = rng.integers(3, size=N), rng.normal(size=N)
repeats = np.repeat(np.arange(N), counts)


def model(*columns, y=y, **options):
    return {"X": np.column_stack([np.zeros((len(y), 0)), *columns]), "y": y, **options}


def deviance(X, y, weights=None, offset=None, fit_intercept=True):
    A = np.c_[np.ones((len(y), int(fit_intercept))), X]
    A = orth(A / np.linalg.norm(A, axis=0))
    return sm.GLM(y, A, sm.families.Binomial(), offset, freq_weights=weights).fit().deviance


FULL = model(b, c, d)
NESTED = {
    "the intercept alone": (model(), FULL),
    "a sum of columns": (model(b + c), FULL),
    "other units": (model(1e4 * b + 1e6, 1e-5 * d), FULL),
    "six digits": (model(np.round(b - c / 3, 6)), FULL),
    "a small difference": (model(c), model(b, b + c / 1000, d)),
    "centred years": (model((year - 2000) ** 2), model(year, year**2, b)),
    "aliased columns": (model(b, 2 * b), model(b + c, c, b, d)),
    "every dummy": (model(level == 1), model(*np.eye(3)[level].T, fit_intercept=False)),
    "no intercept": (model(b + 3, fit_intercept=False), FULL),
    "a coefficient held fixed": (model(c, offset=0.8 * b), FULL),
    "one offset": (model(c, offset=noise), FULL | {"offset": noise}),
    "rows in another order": (model(c[order], y=y[order]), FULL),
    "repeats for weights": (model(c[repeats], y=y[repeats]), FULL | {"weights": counts}),
}
REFUSED = {
    "another column": (model(a), FULL, "not nested"),
    "one more column": (model(b, a), FULL, "not nested"),
    "beside an aliased column": (model(a), model(b, c, b + c), "not nested"),
    "a function of a column": (model(np.tanh(b)), FULL, "not nested"),
    "a little of another": (model(b + a / 100), FULL, "not nested"),
    "a power of years": (model(year, (year - 2000) ** 2), model(year, b, c), "not nested"),
    "an intercept": (model(b), FULL | {"fit_intercept": False}, "not nested"),
    "a column out of step": (model(c[order]), FULL, "not nested"),
    "labels out of step": (model(c, y=y[order]), FULL, "not nested"),
    "another offset": (model(c, offset=noise), FULL, "not nested"),
    "an offset in the full one": (model(c), FULL | {"offset": noise / 10}, "not nested"),
    "one other label": (model(c, y=np.r_[1 - y[0], y[1:]]), FULL, "different data"),
    "other weights": (model(c, weights=np.arange(N) % 2 + 0.5), FULL, "different data"),
}


@pytest.mark.parametrize("case", NESTED)
def test_nested_models_are_tested(case, dtype):
    reduced, full = NESTED[case]
    test = jl.likelihood_ratio_test(jl.infer(**reduced), jl.infer(**full))
    assert test.statistic == pytest.approx(deviance(**reduced) - deviance(**full), abs=1e-3)


@pytest.mark.parametrize("case", REFUSED)
def test_other_pairs_are_refused(case, dtype):
    reduced, full, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        jl.likelihood_ratio_test(jl.infer(**reduced), jl.infer(**full))


@pytest.mark.slow
def test_a_softmax_offset_counts_by_its_differences():
    def table(*columns, offset=None):
        return jl.infer(**model(*columns, y=level, offset=offset, model=jl.Softmax(3)))

    full, spanned = table(b, c, d), np.outer(b, [0.1, 0.2, 0.4]) + noise[:, None]
    assert jl.likelihood_ratio_test(table(c + d, offset=spanned), full).df == 4
    for reduced in (table(a), table(c, offset=np.outer(noise, [0, 0, 1]))):
        with pytest.raises(ValueError, match="not nested"):
            jl.likelihood_ratio_test(reduced, full)


@pytest.mark.slow
def test_lanes_that_are_not_nested_are_nan_plain_and_traced():
    columns = np.stack([b + c, a, c[order], c])[..., None]
    reduced = jax.vmap(jl.infer)(columns, np.stack([y, y, y[order], 1 - y]))
    np.testing.assert_array_equal(reduced[[0, 3]].coef, reduced.coef[::3])
    for beyond in (4, np.int64(4), np.array([0, 4])):
        with pytest.raises(IndexError):
            reduced[beyond]
    wanted = [deviance(column, y) - deviance(**FULL) for column in (b + c, c)]
    for test in (jl.likelihood_ratio_test, jax.jit(jl.likelihood_ratio_test)):
        found = test(reduced, jl.infer(**FULL)).statistic
        np.testing.assert_allclose(found, [wanted[0], np.nan, wanted[1], np.nan], atol=1e-3)
