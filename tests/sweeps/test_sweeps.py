"""Paths, cross-validation, the bootstrap and leave-one-out."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import MODELS, D, K, N, name, simulate
from scipy.special import expit
from sklearn import metrics

import jaxlogit as jl
from jaxlogit._src.api.fitting import prepare
from jaxlogit._src.api.sweeps.scoring import as_metric

X, y = simulate()
GRID = np.array([1e-2, 10, 1e-4, 0.1])
FOLDS = np.arange(N) % 3


def test_l2_path_keeps_the_grids_order_and_reports_failed_lanes():
    fits = jl.path(X, y, l2=GRID)
    assert all(
        reference.true_gap(f.params, X, y, l2=l2) < 1e-6 for f, l2 in zip(fits, GRID, strict=True)
    )
    with pytest.warns(jl.SeparationWarning, match=r"1 of 4 fits.*index \[2\]"):
        jl.path(X, X[:, 0] > 0, l2=[1, 0.1, 0, 0.01])
    with pytest.raises(ValueError, match="`l2` is -1 at index 1"):
        jl.path(X, y, l2=[1, -1, 0, 1])
    with pytest.raises(ValueError, match="paired, not crossed"):
        jl.path(X, y, l2=GRID, l1=GRID[:3])


@pytest.mark.slow_except("Binary-int")
@pytest.mark.parametrize(
    ("model", "d"),
    [
        pytest.param(jl.Binary(), 600, marks=pytest.mark.core),
        (jl.Softmax(K), D),
        (jl.OneVsAll(K), D),
    ],
    ids=name,
)
def test_l1_path_starts_at_l1_max(model, d):
    X, y = simulate(model, n=80, d=d)
    grid = float(jl.l1_max(X, y, model=model)) * np.array([0.1, 1, 0.5, 0.995])
    fits = jl.path(X, y, model=model, l1=grid, l2=1e-3)
    assert not fits.params.coef[1].any() and fits.params.coef[3].any()
    for fit, l1 in zip(fits, grid, strict=True):
        best = reference.box_optimum(X, y, model=model, l1=l1, l2=1e-3)
        values = [reference.objective(p, X, y, l1=l1, l2=1e-3) for p in (fit.params, best)]
        assert fit.converged and abs(values[0] - values[1]) < 1e-6


def test_l1_max_with_weights_an_offset_and_standardizing():
    weights, offset = np.arange(N) % 3, X[:, 0]
    level = reference.optimum(X[:, :0], y, weights=weights, offset=offset).intercept
    gradient = X.T @ (weights * (expit(level + offset) - y)) / weights.sum()
    expected = np.abs(gradient / np.repeat(X, weights, axis=0).std(axis=0)).max()
    found = jl.l1_max(X, y, weights=weights, offset=offset, standardize=True)
    assert found == pytest.approx(expected, rel=1e-5)


def glmnet_choices(scores, held_out, grid):
    mean = np.average(scores, axis=1, weights=held_out)
    variance = np.cov(scores[mean.argmin()], aweights=held_out, ddof=0)
    within = mean <= mean.min() + np.sqrt(variance / (len(held_out) - 1))
    return mean.argmin(), np.where(within, grid, 0).argmax()


@pytest.mark.parametrize("light", ["few rows", "small weights"])
def test_a_light_fold_does_not_sway_the_choice(light):
    grid, odd = np.logspace(0, -4, 9), np.arange(N) < (2 if light == "few rows" else N // 3)
    folds = np.where(odd, 0, 1 + np.arange(N) % 2)
    weights = np.where(odd & (light == "small weights"), 0.01, 1)
    labels = np.where(odd, X @ reference.optimum(X, y).coef < 0, y)
    found = jl.cross_validate(X, labels, l2=grid, folds=folds, weights=weights)
    held_out = np.bincount(folds, weights)
    np.testing.assert_allclose(found.fold_weights, held_out, rtol=1e-6)
    wanted, unweighted = (glmnet_choices(found.scores, w, grid) for w in (held_out, np.ones(3)))
    assert (found.best, found.best_1se) == wanted
    assert wanted[0] != unweighted[0] and wanted[1] != unweighted[1]


@pytest.mark.core
def test_cross_validation_equals_refits_on_repeated_rows():
    weights, folds = 1 + np.arange(N) % 4, np.where(np.arange(N) < 9, -1, FOLDS)
    found = jl.cross_validate(X, y, l2=GRID, folds=folds, weights=weights, standardize=True)
    rows = np.repeat(np.arange(N), weights)
    expected = np.zeros((4, 3))
    for (index, fold), _ in np.ndenumerate(expected):
        train, test = rows[folds[rows] != fold], rows[folds[rows] == fold]
        params = reference.optimum(X[train], y[train], l2=GRID[index] * X[train].var(axis=0))
        expected[index, fold] = reference.objective(params, X[test], y[test])
        if index == found.best:
            np.testing.assert_allclose(
                found.logits[test], X[test] @ params.coef + params.intercept, atol=5e-3
            )
    np.testing.assert_allclose(found.scores, expected, rtol=1e-3)
    held_out = np.bincount(folds[9:], weights[9:])
    assert (found.best, found.best_1se) == glmnet_choices(expected, held_out, GRID)
    assert np.isnan(found.logits[:9]).all() and found.fits.status.shape == (4, 3)
    l2 = GRID[found.best] * X[rows].var(axis=0)
    assert reference.true_gap(found.result.params, X[rows], y[rows], l2=l2) < 1e-6


def test_a_failed_penalty_is_never_chosen():
    with pytest.warns(jl.SeparationWarning):
        found = jl.cross_validate(X, X[:, 0] > 0, l1=[0, 0.1, 1e-3], folds=3, metric="roc_auc")
    assert (found.fits.status[0] == jl.Status.SEPARATED).all()
    assert found.best != 0 and found.result.converged
    assert found.scores[found.best].mean() == found.scores[1:].mean(axis=1).max()


@pytest.mark.slow
def test_a_fold_that_lacks_a_class_keeps_its_shapes(hard_cases):
    case = hard_cases["class_missing_from_fold"]()
    with pytest.warns(jl.SeparationWarning, match="4 of 12"):
        found = jl.cross_validate(
            case["X"], case["y"], model=jl.Softmax(3), l2=GRID, folds=case["folds"]
        )
    assert found.logits.shape == (300, 3) and np.isfinite(found.scores).all()
    held_out = np.bincount(case["folds"])[1:]
    assert found.best == glmnet_choices(found.scores[:, 1:], held_out, GRID)[0]
    assert found.fold_weights.tolist() == [0, *held_out] and found.result.converged


def test_folds_are_stratified_and_keep_groups_whole():
    def sharpness(y, logits, weights):
        return -jnp.average(jnp.abs(logits), weights=weights)

    def folds(**options):
        found = jl.cross_validate(X, y, l2=GRID, folds=4, metric=sharpness, **options)
        assert GRID[found.best] == GRID.min()
        return np.asarray(found.folds)

    dealt, shuffled = folds(), folds(key=jax.random.key(0))
    for each in (dealt, shuffled):
        assert np.ptp(np.bincount(each)) <= 1 and np.ptp(np.bincount(each, y)) <= 1
    assert (dealt != shuffled).any()
    groups = np.array([f"site {i}" for i in np.random.default_rng(0).integers(30, size=N)])
    grouped = folds(groups=groups)
    assert all(len(set(grouped[groups == group])) == 1 for group in groups)
    assert np.ptp(np.bincount(grouped)) < 12


@pytest.mark.parametrize("model", MODELS[:2], ids=name)
def test_named_metrics_equal_scikit_learn(model):
    X, y = simulate(model)
    params, weights = reference.optimum(X, y, model=model), np.arange(N) % 3
    p = np.asarray(jl.predict_proba(params, X), float)
    for metric, expected in {
        "log_loss": metrics.log_loss(y, p, sample_weight=weights),
        "accuracy": metrics.accuracy_score(y, jl.predict(params, X), sample_weight=weights),
        "brier_score": metrics.brier_score_loss(y, p, sample_weight=weights),
        "roc_auc": metrics.roc_auc_score(y, p, sample_weight=weights, multi_class="ovr"),
    }.items():
        score = jax.jit(as_metric(metric, model).score)(
            y * 1.0, jl.logits(params, X), weights * 1.0
        )
        assert score == pytest.approx(expected, rel=1e-5), metric


def test_bootstrap_fits_its_weights_across_chunks(capsys):
    key = jax.random.key(0)
    fits = jl.bootstrap(key, X, y, n_resamples=601, l2=1e-3, progress=True)
    counts = np.asarray(jl.bootstrap_weights(key, N, n_resamples=601))
    assert fits.converged.all() and (counts.sum(axis=1) == N).all()
    assert (counts == 0).mean() == pytest.approx(np.exp(-1), abs=0.01)
    for i in (0, 300, 600):
        assert reference.true_gap(fits[i].params, X, y, l2=1e-3, weights=counts[i]) < 1e-6
    assert "601/601" in capsys.readouterr().err


def test_cluster_bootstrap_draws_whole_clusters():
    clusters, key = 7 * (np.arange(N) // 8), jax.random.key(1)

    def draw(clusters):
        return jl.bootstrap_weights(key, N, n_resamples=5, clusters=clusters)

    for counts in (draw(clusters), jax.jit(draw)(clusters)):
        by_cluster = np.reshape(counts, (5, 30, 8))
        assert not np.ptp(by_cluster, axis=2).any() and (by_cluster[..., 0].sum(axis=1) == 30).all()


@pytest.mark.slow
def test_large_sweeps_stay_within_two_gigabytes():
    data = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(200_000, 50), (200_000,)]]
    for sweep in (
        lambda X, y: jl.bootstrap(jax.random.key(0), X, y, n_resamples=10_000),
        lambda X, y: jl.cross_validate(X, y, l2=np.logspace(0, -5, 100), folds=10).scores,
    ):
        assert jax.jit(sweep).lower(*data).compile().memory_analysis().temp_size_in_bytes < 2**30


def exact_loo(X, y, **options):
    fits = [
        reference.optimum(np.delete(X, i, 0), np.delete(y, i), **options) for i in range(len(y))
    ]
    return np.array([x @ params.coef + params.intercept for x, params in zip(X, fits, strict=True)])


@pytest.mark.parametrize("model", MODELS, ids=name)
def test_loo_logits_are_near_exact_refits(model):
    X, y = simulate(model, n=80)
    params = reference.optimum(X, y, model=model, l2=0.05)
    exact, found = exact_loo(X, y, model=model, l2=0.05), jl.loo_logits(params, X, y, l2=0.05)
    change = exact - jl.logits(params, X)
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(change)


def test_loo_logits_in_float32_keep_every_direction_of_a_polynomial_in_years():
    X, y = simulate(jl.Binary(), n=80)
    year = np.random.default_rng(0).integers(1990, 2025, 80)
    X = np.c_[year, year**2, X[:, 2:]]
    params = jl.fit(X, y).params
    z = X @ np.asarray(params.coef, float) + float(params.intercept)
    p, centred = expit(z), np.c_[np.ones(80), year - 2000, (year - 2000) ** 2, X[:, 2:]]
    leverage = (np.linalg.qr(centred * np.sqrt(p * (1 - p))[:, None])[0] ** 2).sum(axis=1)
    step = (p - y) / (p * (1 - p)) * leverage / (1 - leverage)
    assert np.linalg.norm(jl.loo_logits(params, X, y) - z - step) < 0.01 * np.linalg.norm(step)


@pytest.mark.slow
def test_loo_logits_can_be_differentiated(x64):
    X, y = simulate(jl.Binary(), n=80)

    def held_out(params, l2):
        return jax.numpy.mean(jl.loo_logits(params, X, y, l2=l2) ** 2)

    slope = jax.grad(lambda l2: held_out(jl.fit(X, y, l2=l2).params, l2))(0.05)
    up, down = (held_out(reference.optimum(X, y, l2=l2), l2) for l2 in (0.0501, 0.0499))
    assert slope == pytest.approx(float(up - down) / 2e-4, rel=1e-4)


def test_loo_log_loss_on_saheart(shared):
    table = np.genfromtxt(
        shared / "data" / "classic" / "esl_saheart.csv", delimiter=",", names=True
    )
    X, y = np.column_stack([table[c] for c in table.dtype.names if c != "y"]), table["y"]
    found = np.asarray(jl.loo_logits(reference.optimum(X, y), X, y))
    losses = [reference.row_losses(jl.Binary(), z, y).mean() for z in (found, exact_loo(X, y))]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_a_metric_that_is_never_defined_raises():
    with pytest.raises(ValueError, match="'roc_auc' is NaN"):
        jl.cross_validate(
            X, y, l1=[0.2, 0.1, 1e-3], folds=np.r_[0, 1, 2, [-1] * (N - 3)], metric="roc_auc"
        )


def test_an_invalid_penalty_leaves_the_gradient_of_the_other_scores_alone():
    X, y = simulate()

    def score(scale, l2):
        return jl.cross_validate(scale * X, y, l2=l2, folds=2).scores[0].mean()

    slope = jax.jit(jax.grad(score))
    beside_invalid, beside_valid = (slope(1.0, np.float32([0.1, other])) for other in (-1, 1))
    assert beside_valid < 0 and beside_invalid == pytest.approx(float(beside_valid), rel=1e-3)


@pytest.mark.parametrize("keyword", ["weight", "at"])
def test_a_sweep_takes_the_keywords_of_fit_and_lists_them(keyword):
    for sweep, *key in [(jl.path,), (jl.cross_validate,), (jl.bootstrap, jax.random.key(0))]:
        with pytest.raises(TypeError, match=f"no keyword `{keyword}`.*'weights'"):
            sweep(*key, X, y, **{keyword: None})


def test_a_sweep_has_the_defaults_of_fit():
    of_sweeps = inspect.signature(prepare).parameters
    assert all(of_sweeps[key] == one for key, one in inspect.signature(jl.fit).parameters.items())


def test_a_list_of_penalties_cannot_start_with_none():
    with pytest.raises(ValueError, match="must be of one class"):
        jl.path(X, y, l2=[0.1, 0.2], penalty=[None, jl.GroupLasso(0.1, np.arange(D))])
