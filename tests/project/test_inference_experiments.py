"""Many fits in one `vmap`, and the quick forms of the experiments that rest on that."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.image import imread

import jaxlogit as jl
from experiments import coverage, firth_bias

pytestmark = pytest.mark.slow


def test_intervals_cover_as_often_as_they_say(tmp_path):
    shares = coverage.main(out=tmp_path, quick=True)
    three_standard_errors = 3 * np.sqrt(0.95 * 0.05 / 2_000)
    assert shares == pytest.approx(dict.fromkeys(coverage.TRUTH, 0.95), abs=three_standard_errors)
    assert imread(tmp_path / "coverage.png")[..., :3].std() > 0.05


def test_lanes_are_right_whatever_their_neighbours():
    X, y = coverage.simulate(2_000)  # the experiment's shape, so that both run one program
    X[:5], y[:5] = X[0], y[0]
    X[1, :, 2] = X[0, :, 0] + X[0, :, 2] / 50
    X[2, :, 2] = y[0] & (X[0, :, 2] > 1)
    X[3, :, 2] = X[0, :, 1]
    X[4, 7, 2] = np.nan
    tables = jax.vmap(jl.infer)(X, y)[:5]

    def peer(lane, rows=slice(None), columns=3):
        A = sm.add_constant(X[lane, rows, :columns].astype(float))
        return sm.Logit(y[lane, rows], A).fit(disp=0)

    statuses = [jl.Status(int(table.result.status)).name for table in tables]
    assert statuses == ["CONVERGED", "CONVERGED", "SEPARATED", "CONVERGED", "INVALID_INPUT"]
    for lane in (0, 1):
        np.testing.assert_allclose(tables.se[lane], peer(lane).bse, rtol=2e-5)
        np.testing.assert_allclose(tables.z[lane], peer(lane).tvalues, rtol=2e-5, atol=1e-5)
        np.testing.assert_allclose(tables.deviance[lane], -2 * peer(lane).llf, rtol=2e-6)
    np.testing.assert_allclose(tables.se[2], [*peer(2, X[2, :, 2] == 0, 2).bse, np.nan], rtol=2e-5)
    np.testing.assert_allclose(tables.se[3], [*peer(3, columns=2).bse, np.nan], rtol=2e-5)
    assert np.isnan([*tables.p[4], tables.deviance[4]]).all()

    assert tables.to_frame().loc[(1, "x2"), "se"] == tables.se[1, 3]
    tests = jl.likelihood_ratio_test(tables[3], tables)
    assert np.isnan(tests.p).tolist() == [False, False, False, True, True]


def test_firth_is_less_biased_and_always_finite(tmp_path):
    figures = firth_bias.main(out=tmp_path, quick=True)
    plain, firth = figures["maximum likelihood"], figures["Firth"]
    assert np.all(np.abs(firth["bias"][:3]) < plain["bias"][:3] / 3)
    assert plain["no estimate"][0] > 0.01
    assert not firth["no estimate"].any()
    assert imread(tmp_path / "firth_bias.png")[..., :3].std() > 0.05
