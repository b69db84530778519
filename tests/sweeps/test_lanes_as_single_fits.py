"""A lane is the fit to its own rows: it holds nothing of the rows that it lacks."""

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

import jaxlogit as jl
from jaxlogit._src.execution import plan

KEY = jax.random.key(0)


@pytest.fixture
def many_lanes(monkeypatch, empty_caches):
    """Forty lanes then share a preconditioner, as only thousands would on so small a table."""
    usual = plan.takes_newton_steps

    def for_few_lanes(rows, size, lanes=1, x64=True):
        return lanes < 40 and usual(rows, size, lanes, x64)

    monkeypatch.setattr(plan, "takes_newton_steps", for_few_lanes)


def rare(kind, n=300, d=3):
    """Only the first two rows determine the last column. They have both labels."""
    rng, few = np.random.default_rng(0), np.arange(n) < 2
    X = rng.normal(size=(n, d))
    y = 1.0 * (rng.random(n) < expit(X[:, 0]))
    X[:2], y[:2] = -2 * np.eye(d)[0], [1, 0]
    level = np.where(few, 0, 1 + np.arange(n) % 2)
    columns = {
        "zero": [few],
        "constant": [~few],
        "twin": [X[:, 1] + few],
        "no reference level": [level == 1, level == 2],
        "trap": [level == 0, level == 1, level == 2],
    }
    return np.column_stack([X, *columns[kind]]).astype(np.float32), y


def assert_single_fits(params, X, y, weights, atol=2e-3, **options):
    assert len(weights)
    for lane, own in enumerate(weights):
        single = jl.fit(X, y, weights=own, **options).params
        assert_allclose(params.coef[lane], single.coef, atol=atol)
        assert_allclose(params.intercept[lane], single.intercept, atol=atol)


def lacking(fits, n):
    """The parameters and the weights of a few resamples that draw neither of the rare rows."""
    weights = np.asarray(jl.bootstrap_weights(KEY, n, n_resamples=len(fits.status)))
    lanes = np.flatnonzero(weights[:, :2].sum(axis=1) == 0)[-3:]
    assert np.asarray(fits.converged)[lanes].all()
    return jax.tree.map(lambda a: np.asarray(a)[lanes], fits.params), weights[lanes]


@pytest.mark.slow_except("float32-twin")
@pytest.mark.parametrize("kind", ["zero", "constant", "twin", "no reference level", "trap"])
@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
def test_a_resample_that_loses_a_column_is_the_fit_without_it(dtype, kind, many_lanes):
    X, y = rare(kind)
    params, weights = lacking(jl.bootstrap(KEY, X, y, n_resamples=40), len(y))
    assert_single_fits(params, X, y, weights)
    if kind != "trap":
        without = reference.optimum(X[:, :-1], y, weights=weights[0])
        assert_allclose(params.coef[0], [*without.coef, 0], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zero", "constant"])
@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
def test_so_is_one_of_a_table_too_tall_for_newtons_method(kind):
    X, y = rare(kind, n=20_000)
    params, weights = lacking(jl.bootstrap(KEY, X, y, n_resamples=20), len(y))
    assert_single_fits(params, X, y, weights)
    assert not params.coef[:, -1].any()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sparse", "factor", "softmax", "init", "Newton", "weak ridge"])
@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
def test_and_of_other_matrices_models_and_starts(case, kept_sparse, many_lanes):
    (X, y), options, start = rare("zero"), {}, {}
    if case == "sparse":
        X = sparse.csr_array(X)
    elif case == "factor":
        codes = np.where(X[:, -1], 1, 2 * (np.arange(len(y)) % 2))
        X = jl.CategoricalMatrix(X[:, :-1], codes, levels=[3])
    elif case == "softmax":
        y[2::3], options = 2, {"model": jl.Softmax(3)}
    elif case == "weak ridge":
        options = {"l2": 1e-9}
    else:
        start = {"init": jl.fit(X, y).params}
        options = {"solver": jl.Newton()} if case == "Newton" else {}
    fits = jl.bootstrap(KEY, X, y, n_resamples=40, **options, **start)
    params, weights = lacking(fits, len(y))
    assert_single_fits(params, X, y, weights, **options)


@pytest.mark.slow
@pytest.mark.parametrize("l2", [0.0, 1e-9])
def test_a_lane_of_your_own_vmap_leaves_an_absent_column_at_zero(l2):
    X, y = rare("zero", n=20_000)
    weights = 1.0 * (np.arange(len(y)) >= np.array([[0], [2]]))
    fits = jax.vmap(lambda own: jl.fit(X, y, weights=own, l2=l2))(weights)
    assert fits.converged.all() and fits.params.coef[0, -1] > 1 and fits.params.coef[1, -1] == 0


@pytest.mark.slow
def test_under_jit_and_grad_too(many_lanes):
    X, y = rare("twin")
    counts = np.asarray(jl.bootstrap_weights(KEY, len(y), n_resamples=40))
    lane = np.flatnonzero(counts[:, :2].sum(axis=1) == 0)[0]

    def in_sweep(offset):
        fits = jl.bootstrap(KEY, X, y, n_resamples=40, offset=offset * X[:, 0] ** 2)
        return fits.params.coef[lane, 0], fits

    def alone(offset):
        return reference.optimum(X[:, :-1], y, weights=counts[lane], offset=offset * X[:, 0] ** 2)

    slope, fits = jax.jit(jax.grad(in_sweep, has_aux=True))(0.0)
    params, weights = lacking(fits, len(y))
    assert_single_fits(params, X, y, weights)
    assert_allclose(slope, (alone(1e-2).coef[0] - alone(-1e-2).coef[0]) / 2e-2, atol=2e-3)


@pytest.mark.slow_except("300-l2")
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("n", [300, 20_000])
def test_a_held_out_score_owes_nothing_to_a_start_that_saw_those_rows(n, penalty):
    X, y = rare("zero", n)
    folds = np.where(np.arange(n) < 2, 0, np.arange(n) % 3)
    cv = jl.cross_validate(X, y, folds=folds, init=jl.fit(X, y).params, **{penalty: [0.1, 0.0]})
    without = reference.optimum(X[folds != 0, :-1], y[folds != 0])
    assert_allclose(cv.fits.params.coef[1, 0], [*without.coef, 0], atol=2e-3)
    expected = reference.objective(without, X[folds == 0, :-1], y[folds == 0])
    assert_allclose(cv.scores[1, 0], expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("kind, n", [("twin", 300), ("constant", 20_000)])
def test_a_path_ends_at_the_fit_without_a_penalty(kind, n, penalty):
    (X, y), weights = rare(kind, n), 1.0 * (np.arange(n) >= 2)
    fits = jl.path(X, y, weights=weights, **{penalty: [0.01, 0.001, 0.0]})
    last = jax.tree.map(lambda a: a[-1:], fits.params)
    assert_single_fits(last, X, y, [weights], **{penalty: 0.0})


def test_fixed_steps_still_begin_at_init():
    X, y = rare("zero")
    steps = {"init": jl.fit(X, y).params, "tol": 0, "max_iter": 1}
    weights = jl.bootstrap_weights(KEY, len(y), n_resamples=2)
    assert_single_fits(
        jl.bootstrap(KEY, X, y, n_resamples=2, **steps).params, X, y, weights, **steps
    )


def pairs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 2))
    utility = (X @ [1.5, -1.0] + rng.gumbel(size=240)).reshape(-1, 2)
    return X, (utility == utility.max(axis=1, keepdims=True)).ravel(), np.arange(240) // 2


CUTTING = {
    "folds": lambda X, y, **options: jl.cross_validate(X, y, l2=[1.0, 0.01], **options).result,
    "groups": lambda X, y, **options: jl.cross_validate(X, y, l2=[1.0, 0.01], **options).result,
    "clusters": lambda X, y, **options: jl.bootstrap(KEY, X, y, n_resamples=4, **options),
}


@pytest.mark.parametrize("name", CUTTING)
def test_labels_that_cut_a_stratum_are_refused(name):
    X, y, pair = pairs()
    labels = pair % 10
    labels[7] = 0
    with pytest.raises(ValueError, match=f"`{name}` cuts through a stratum.*row 6 from row 7"):
        CUTTING[name](X, y, strata=pair, **{name: labels})


@pytest.mark.slow
def test_a_row_of_no_weight_cuts_no_stratum():
    X, y, pair = pairs()
    folds, weights = np.where(np.arange(240) == 7, 1, pair % 3), 1.0 * (np.arange(240) != 7)
    assert CUTTING["folds"](X, y, strata=pair, folds=folds, weights=weights).converged


@pytest.mark.slow
@pytest.mark.parametrize("name", ["groups", "clusters"])
def test_traced_labels_that_cut_a_stratum_make_the_fits_invalid(name):
    X, y, pair = pairs()
    sweep = jax.jit(lambda labels: CUTTING[name](X, y, strata=pair, **{name: labels}))
    assert sweep(pair // 2).converged.all()
    cut = sweep(np.arange(240) // 5)
    assert (cut.status == jl.Status.INVALID_INPUT).all() and np.isnan(cut.params.coef).all()


@pytest.mark.slow
def test_traced_clusters_that_cut_a_stratum_have_no_standard_errors():
    X, y, pair = pairs()
    labels = np.stack([pair // 2, np.arange(240) // 5])
    whole, cut = jax.vmap(lambda own: jl.infer(X, y, strata=pair, clusters=own).se)(labels)
    assert np.isfinite(whole).all() and np.isnan(cut).all()
