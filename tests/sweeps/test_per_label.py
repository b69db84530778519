"""`cross_validate(per_label=True)`, against a binary cross-validation of each label."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from problems import D, K, N, simulate

import jaxlogit as jl

X = simulate()[0]
# The labels have a strong signal, a weak one and none.
Y = X[:, :K] * [4, 0.7, 0] + np.random.default_rng(0).logistic(size=(N, K)) > 0
MODEL, FOLDS = jl.OneVsAll(K, multilabel=True), np.arange(N) % 4
GRID = np.array([1e-3, 1e-2, 1e-1, 1.0, 10.0])
WEIGHTS = np.random.default_rng(1).integers(3, size=(N, K)).astype(float)


def by_label(y=Y, **options):
    return jl.cross_validate(X, y, model=MODEL, folds=FOLDS, per_label=True, **options)


def assert_as_alone(cv, label, alone):
    np.testing.assert_allclose(cv.scores[..., label], alone.scores, atol=2e-4)
    assert (cv.best[label], cv.best_1se[label]) == (alone.best, alone.best_1se)
    np.testing.assert_allclose(cv.logits[:, label], alone.logits, atol=5e-3)
    for ours, its in [(cv.result, alone.result), (cv.result_1se, alone.result_1se)]:
        np.testing.assert_allclose(
            ours.params.to_vector()[:, label], its.params.to_vector(), atol=2e-3
        )


def squared_error(y, logits, weights):
    return jnp.average((jax.nn.sigmoid(logits) - y) ** 2, weights=weights)


CASES = {
    "ridge": {"l2": GRID},
    "lasso": {"l1": GRID / 100, "penalty_factor": np.arange(D) + 1.0, "metric": squared_error},
    "weights": {"l2": N * GRID, "weights": WEIGHTS, "metric": "brier_score", "reduction": "sum"},
    "own grids": {"l2": np.stack([GRID, GRID[::-1], GRID], 1)[:, None] * np.ones((D, 1))},
}


@pytest.mark.slow_except("float32-ridge")
@pytest.mark.parametrize("case", CASES)
def test_each_label_chooses_as_it_would_alone(dtype, case):
    cv = by_label(**CASES[case])
    assert cv.scores.shape == (5, 4, K) and len(set(cv.best.tolist())) > 1
    assert cv.fold_weights.shape == ((4, K) if case == "weights" else (4,))
    for label in range(K):
        own = {name: a[..., label] if np.ndim(a) > 1 else a for name, a in CASES[case].items()}
        alone = jl.cross_validate(X, Y[:, label], folds=FOLDS, **own)
        assert_as_alone(cv, label, alone)
        weights = cv.fold_weights[:, label] if case == "weights" else cv.fold_weights
        np.testing.assert_allclose(weights, alone.fold_weights)


def test_the_refit_and_its_form_for_fit():
    cv = by_label(pd.DataFrame(Y, columns=["cat", "dog", "fox"]), l2=GRID)
    assert cv.result.params.classes == ["cat", "dog", "fox"]
    assert f"best     {np.asarray(cv.best)} by label" in repr(cv)
    again = jl.fit(X, Y, model=MODEL, l2=jnp.tile(cv.l2[cv.best], (D, 1)))
    for label, l2 in enumerate(GRID[cv.best]):
        expected = reference.optimum(X, Y[:, label], l2=l2).coef
        for result in (cv.result, again):
            np.testing.assert_allclose(result.params.coef[:, label], expected, atol=1e-3)


def test_a_rare_label_costs_the_others_no_fold():
    y = np.c_[Y[:, :2], np.arange(N) == 1]
    with pytest.warns(jl.SeparationWarning):
        cv = by_label(y, l2=GRID)
    with pytest.warns(jl.SeparationWarning):
        rare = jl.cross_validate(X, y[:, 2], folds=FOLDS, l2=GRID)
    assert cv.fold_weights.all() and cv.best[2] == rare.best and cv.result.converged
    for label in range(2):
        assert_as_alone(cv, label, jl.cross_validate(X, y[:, label], folds=FOLDS, l2=GRID))


@pytest.mark.slow
def test_class_numbers_under_jit_and_vmap():
    X, y = simulate(jl.Softmax(K))

    def swept(l2, y=y, **options):
        return jl.cross_validate(X, y, l2=l2, folds=FOLDS, metric="roc_auc", **options)

    grids = np.stack([GRID, 3 * GRID[::-1]])
    found = jax.jit(jax.vmap(lambda l2: swept(l2, model=jl.OneVsAll(K), per_label=True)))(grids)
    assert "scores of shape (2, 5, 4, 3)" in repr(found)
    for label in range(K):
        assert_as_alone(jax.tree.map(lambda a: a[1], found), label, swept(grids[1], y == label))


def test_refusals():
    with pytest.raises(ValueError, match=r"Pass `model=OneVsAll\(k\)`"):
        jl.cross_validate(X, Y.argmax(axis=1), model=jl.Softmax(K), l2=GRID, per_label=True)
    with pytest.raises(ValueError, match="ties the labels together"):
        by_label(penalty=jl.GroupLasso([0.1, 0.01], np.arange(D)))
