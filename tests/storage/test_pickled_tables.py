"""Tables, cross-validations and estimators that 0.1 and 0.2 pickled, from the data below."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.base import clone

import jaxlogit as jl

ROWS = np.arange(60)
X = pd.DataFrame({"age": np.sin(ROWS), "dose": np.cos(2.0 * ROWS)})
y = (X.age + np.sin(7.0 * ROWS) > 0).to_numpy()


def stored(name):
    return pickle.loads(
        (Path(__file__).parents[1] / f"fixtures/pickled_0.2_{name}.pkl").read_bytes()
    )


def test_a_table_opens_whole_and_is_compared_with_a_new_one():
    found = stored("inference")
    full, peer = found["full"], sm.Logit(y, sm.add_constant(X)).fit(disp=0)
    assert str(full) == str(pickle.loads(pickle.dumps(full))) == found["text"]
    assert full.result.params.feature_names == ["age", "dose"]
    np.testing.assert_allclose(full.covariance, peer.cov_params(), atol=1e-6)
    np.testing.assert_allclose(
        [full.deviance, full.null_deviance, full.aic, full.bic, full.mcfadden_r2],
        [-2 * peer.llf, -2 * peer.llnull, peer.aic, peer.bic, peer.prsquared],
        rtol=1e-5,
    )
    np.testing.assert_allclose(found["effects"].to_frame().se, peer.get_margeff().margeff_se, 1e-4)
    wanted = 2 * (peer.llf - sm.Logit(y, sm.add_constant(X.age)).fit(disp=0).llf)
    for table in (full, jl.infer(X, y)):
        test = jl.likelihood_ratio_test(found["reduced"], table)
        assert test.statistic == pytest.approx(wanted, abs=2e-5)


def test_a_table_and_a_cross_validation_of_0_1_open_whole():
    fixtures, peer = (
        Path(__file__).parents[1] / "fixtures",
        sm.Logit(y, sm.add_constant(X)).fit(disp=0),
    )
    table, cv = (
        pickle.loads((fixtures / f"pickled_0.1_{name}.pkl").read_bytes())
        for name in ("inference", "cross_validation")
    )
    for found in (table, cv):
        assert str(found) == str(pickle.loads(pickle.dumps(jax.device_get(found))))
    np.testing.assert_allclose(table.to_frame().se, peer.bse, 1e-4)
    assert f"AIC {peer.aic:.3f}" in str(table)
    with pytest.raises(ValueError, match="Call `infer` again"):
        jl.likelihood_ratio_test(table, jl.infer(X, y))
    assert cv.result.converged and f"score {cv.scores[cv.best].mean():.4g}" in str(cv)


def test_a_cross_validation_opens_whole():
    cv, text = stored("cross_validation")
    assert str(cv) == str(jax.device_get(cv)) == text
    assert cv.result_1se.params.feature_names == ["age", "dose"]
    np.testing.assert_allclose([cv.grid, cv.l2], [[1, 0.01]] * 2)
    assert cv.l1 is None and cv.fold_weights.tolist() == [20] * 3


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_the_estimators_predict_and_refit():
    single, search = stored("estimators")
    assert (single.C, single.standardize, search.Cs_.tolist()) == (0.5, True, [0.1, 10])
    labels = np.where(y, "yes", "no")
    for model in (single, search):
        p = expit(X @ model.coef_[0] + model.intercept_)
        np.testing.assert_allclose(model.predict_proba(X)[:, 1], p)
        assert model.score(X, labels) == np.mean((p > 0.5) == y)
        np.testing.assert_allclose(clone(model).fit(X, labels).coef_, model.coef_, atol=1e-4)
