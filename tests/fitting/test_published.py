"""Published tables and real data sets, at default settings."""

import numpy as np
import pytest
import reference
import statsmodels.api as sm
from statsmodels.discrete.tests.results.results_discrete import Anes, RandHIE, Spector

import jaxlogit as jl
from experiments.bench import workloads

# The decimals printed; for islr_default, four significant digits.
TABLES = {
    "ucla_admissions": 6,
    "islr_default": np.array([2, 6, 9, 4]),
    "esl_saheart": 7,
    "challenger": 4,
    "challenger_grouped": 5,
    "beetles": 3,
}


def load(shared, published, name):
    file = shared / "data" / "classic" / f"{name.removesuffix('_firth')}.csv"
    table = np.genfromtxt(file, delimiter=",", names=True)
    return np.column_stack([table[term] for term in published[name]["terms"][1:]]), table


def assert_reproduces(found, entry, dtype, printed):
    coef = np.array(entry["coef"])
    allowed = printed if dtype == np.float64 else 1e-3 * (np.abs(coef) + entry["se"])
    np.testing.assert_array_less(np.abs(np.ravel(found) - coef), allowed)


@pytest.mark.parametrize("name", TABLES)
def test_published_coefficients(shared, published, dtype, name):
    X, table = load(shared, published, name)
    trials = table["trials"] if "trials" in table.dtype.names else None
    y = table["y"] if table["y"].max() <= 1 else table["y"] / trials
    found = jl.fit(X, y, weights=trials).params.to_vector()
    assert_reproduces(found, published[name], dtype, 0.5 * 10.0 ** -TABLES[name])


def test_anes96(shared, published, dtype):
    X, table = load(shared, published, "anes96")
    theta = np.asarray(jl.fit(X, table["y"], model=jl.Softmax(7)).params.to_vector())
    assert_reproduces((theta[:, 1:] - theta[:, :1]).T, published["anes96"], dtype, 1e-6)


def test_firth_on_endometrial(shared, published, dtype):
    X, table = load(shared, published, "endometrial_firth")
    found = jl.fit(X, table["y"], firth=True).params.to_vector()
    assert_reproduces(found, published["endometrial_firth"], dtype, 0.5e-5)


@pytest.mark.slow
def test_vowel_error_rates(shared, published):
    X, table = load(shared, published, "esl_vowel")
    y, train = jl.encode_labels(table["y"])[0], table["is_train"] == 1
    wrong = jl.predict(jl.fit(X[train], y[train], model=jl.Softmax(11)).params, X) != y
    assert round(float(wrong[train].mean()), 2) == published["esl_vowel"]["train_error"]
    assert round(float(wrong[~train].mean()), 2) == published["esl_vowel"]["test_error"]


@pytest.mark.optimized
@pytest.mark.parametrize(
    "name", ["adult", "covtype15k", "flights", "letter", "leukemia", "mnist5k"]
)
def test_real_data_is_solved_scaled_and_raw(shared, name):
    folder = shared / "data" / "bench"
    scaled, y = workloads.real(name, folder)
    model = jl.Softmax(int(y.max()) + 1) if y.max() > 1 else jl.Binary()
    for X in (scaled, np.load(folder / f"{name}.npz")["X"].astype(np.float32)):
        result = jl.fit(X, y, model=model, l2=1e-4)
        assert result.converged
        assert reference.newton_decrement(result.params, X, y, 1e-4) < reference.allowed_gap(len(y))


@pytest.mark.slow_except("float32-logit")
@pytest.mark.parametrize(
    ("data", "model", "table"),
    [
        ("spector", jl.Binary(), Spector.logit),
        ("spector", jl.Probit(), Spector.probit),
        ("anes96", jl.Softmax(7), Anes.mnlogit_basezero),
        ("randhie", jl.Poisson(), RandHIE.poisson),
    ],
    ids=["logit", "probit", "softmax", "poisson"],
)
def test_statas_tables_on_the_data_that_statsmodels_ships(data, model, table, dtype):
    data, table = getattr(sm.datasets, data).load_pandas(), table() if callable(table) else table
    found = jl.infer(data.exog, data.endog, model=model)
    # Stata lists the intercept last.
    coef, se = (np.roll(table_part, 1, axis=0) for table_part in (table.params, table.bse))
    np.testing.assert_array_less(np.abs(found.coef - coef), 1e-3 * se)
    np.testing.assert_allclose(found.se, se, rtol=1e-3)
