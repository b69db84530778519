import inspect
import itertools
import pickle
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import reference
import sklearn
from scipy import sparse
from sklearn import exceptions, linear_model, metrics
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import jaxlogit as jl
from jaxlogit._src.execution import plan
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV
from jaxlogit.sklearn._parameters import allowed_gap

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")

EXACT = {"solver": "newton-cholesky", "tol": 1e-12}


def table(n=120, d=4, k=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = (X @ rng.normal(size=(d, k)) / d**0.5 + rng.gumbel(size=(n, k))).argmax(axis=1)
    return X + 3, np.array(["ant", "bee", "cat"])[y]


def gap(model, X, y, alpha=1.0, l1_ratio=0.0, weights=None):
    """How far the estimator's objective is above an independent minimum."""
    k, codes = len(model.classes_), np.searchsorted(model.classes_, y)
    params = jl.Params(model.coef_[0], model.intercept_[0])
    if k > 2:
        params = jl.Params(model.coef_.T, model.intercept_, jl.Softmax(k))
    per_row = alpha / (len(y) if weights is None else weights.sum())
    terms = {"l2": per_row * (1 - l1_ratio), "weights": weights}
    if not l1_ratio:
        return reference.true_gap(params, X, codes, fit_intercept=model.fit_intercept, **terms)
    terms["l1"] = per_row * l1_ratio
    best = reference.box_optimum(X, codes, model=params.model, **terms)
    found, least = (reference.objective(p, X, codes, **terms) for p in (params, best))
    return found - least


@pytest.mark.slow
@estimator_checks.parametrize_with_checks(
    [LogisticRegression(), LogisticRegressionCV(Cs=[0.1, 10.0])],
)
@pytest.mark.core
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_fit_has_the_precision_of_X(dtype):
    X, y = table()
    X = X.astype(dtype)
    model = LogisticRegression().fit(X, y)
    assert model.coef_.dtype == dtype and not jax.config.jax_enable_x64
    assert gap(model, X, y) <= reference.allowed_gap(len(y), dtype)
    exact = linear_model.LogisticRegression(**EXACT).fit(X.astype(float), y)
    assert_close(model.coef_, exact.coef_, 1e-9 if dtype == np.float64 else 1e-4)


@pytest.mark.parametrize("ours", [LogisticRegression, LogisticRegressionCV])
@pytest.mark.core
def test_scikit_learn_s_parameters_are_all_taken(ours):
    theirs = getattr(linear_model, ours.__name__)
    assert inspect.signature(theirs).parameters.keys() <= ours().get_params().keys()
    X, y = table()
    grid = {"Cs": [0.1, 10.0]} if ours is LogisticRegressionCV else {}
    copied = ours(**theirs(**grid).get_params()).fit(X, y)
    np.testing.assert_array_equal(copied.coef_, ours(**grid).fit(X, y).coef_)


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"ant": 3.0}], ids=str)
@pytest.mark.core
def test_matches_scikit_learn(k, class_weight):
    X, y = table(k=k)
    weights = np.arange(len(y)) % 4
    ours = LogisticRegression(C=0.3, class_weight=class_weight).fit(X, y, weights)
    theirs = linear_model.LogisticRegression(C=0.3, class_weight=class_weight, **EXACT)
    theirs.fit(X, y, weights)
    for name in ["coef_", "intercept_"]:
        assert type(getattr(ours, name)) is np.ndarray
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 0, 1e-4, strict=True)
    for name in ["decision_function", "predict_proba", "predict_log_proba"]:
        found, wanted = getattr(ours, name)(X), getattr(theirs, name)(X)
        np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    assert ours.n_iter_.shape == theirs.n_iter_.shape


@pytest.mark.parametrize(
    ("keywords", "alpha", "l1_ratio"),
    [
        ({}, 1, 0),
        ({"C": 0.25}, 4, 0),
        ({"alpha": 4.0}, 4, 0),
        ({"C": np.inf}, 0, 0),
        ({"alpha": 0, "l1_ratio": 1}, 0, 0),
        ({"penalty": None}, 0, 0),
        ({"penalty": "l2", "l1_ratio": 0.5}, 1, 0),
        ({"penalty": "l1", "solver": "liblinear", "C": 0.1}, 10, 1),
        ({"penalty": "elasticnet", "l1_ratio": 0.3, "solver": "saga"}, 1, 0.3),
        ({"l1_ratio": 1, "tol": 0.1}, 1, 1),
        ({"fit_intercept": False, "tol": 1e-12}, 1, 0),
    ],
    ids=str,
)
@pytest.mark.core
@pytest.mark.filterwarnings("ignore:.*overrules")
def test_every_spelling_of_a_penalty_is_solved(keywords, alpha, l1_ratio):
    X, y = table()
    model = LogisticRegression(**keywords).fit(X, y)
    assert abs(gap(model, X, y, alpha, l1_ratio)) <= reference.allowed_gap(len(y))


def test_x64_is_solved_to_its_own_tolerance(x64):
    X, y = table(k=3)
    assert gap(LogisticRegression().fit(X, y), X, y) <= 1e-10
    gaps = [allowed_gap(tol, 120) for tol in [1e-2, 1e-4, 1e-5, 0]]
    assert gaps == [None, None, pytest.approx(1e-12, rel=1e-9, abs=0), 1e-14]


def test_labels_of_any_kind(hard_cases):
    names = [name for name in hard_cases if name.startswith("labels_")]
    assert len(names) >= 4
    for name in names:
        X, y = (hard_cases[name]()[key] for key in "Xy")
        model = LogisticRegression().fit(X, y)
        np.testing.assert_array_equal(model.classes_, np.unique(y), strict=True)
        assert gap(model, X, y) <= reference.allowed_gap(len(y))
        assert model.score(X, y) > 0.6


def test_raw_units_and_timestamps_are_solved_at_the_defaults():
    X, y = table()
    X = X * [2e7, 600, 1e-3, 1] + [8e7, 1.7e9, 0, 0]
    assert gap(LogisticRegression().fit(X, y), X, y) <= reference.allowed_gap(len(y))


def test_warm_start_and_a_small_max_iter():
    X, y = table()
    model = LogisticRegression(C=0.01, warm_start=True).fit(X, y).set_params(C=1, max_iter=1)
    with pytest.warns(jl.ConvergenceWarning, match="max_iter"):
        model.fit(X, y)
    assert model.n_iter_.tolist() == [1]
    assert gap(model, X, y) > 1e-6
    with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
        for _ in range(4):
            model.sparsify().fit(X, y)
    assert gap(model, X, y) <= 1e-6
    assert gap(model.set_params(max_iter=100).fit(X[:, :2], y), X[:, :2], y) <= 1e-6


def test_a_warm_start_leaves_nothing_in_a_column_that_the_new_rows_lack():
    X, y = table()
    model = LogisticRegression(C=np.inf, warm_start=True).fit(X, y)
    assert abs(model.coef_[0, 0]) > 0.05
    assert model.fit(X * (np.arange(X.shape[1]) > 0), y).coef_[0, 0] == 0


def test_column_names_are_kept_and_reach_warnings():
    X, y = table()
    frame = pd.DataFrame({"noise": X[:, 0], "leak": y == "bee"})
    with pytest.warns(jl.SeparationWarning, match="'leak'"):
        model = LogisticRegression(C=np.inf).fit(frame, y)
    assert model.feature_names_in_.tolist() == ["noise", "leak"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["leak", "noise"]])


def assert_share_kernels(tables, container, new_programs):
    """The first table compiles all that the others need."""
    counts = []
    for X, y in tables:
        with new_programs() as seen:
            model = LogisticRegression(C=1 / len(y)).fit(container(X), y)
            logits = model.decision_function(container(X))
        counts.append(len(seen))
        assert gap(model, X, y, len(y)) <= reference.allowed_gap(len(y))
        np.testing.assert_allclose(logits, X @ model.coef_[0] + model.intercept_)
    assert counts[0] and not any(counts[1:])


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_matrix], ids=["dense", "sparse"])
def test_folds_that_differ_by_a_row_share_kernels(container, new_programs):
    X, y = table(n=703, d=33)
    X = np.where(X > 3.5, X, 0)
    assert_share_kernels([(X[:n], y[:n]) for n in [680, 681, 682, 703]], container, new_programs)


def test_sparse_folds_that_differ_in_width_share_kernels(new_programs):
    """As those of a pipeline do, when each fold finds its own vocabulary."""
    X, y = table(n=4000, d=230)
    X = np.where(X > 6.1, X, 0)
    shapes = [(3980, 200), (3981, 230), (4000, 171)]
    assert_share_kernels([(X[:n, :d], y[:n]) for n, d in shapes], sparse.csr_array, new_programs)


def test_padding_is_bounded_and_leaves_few_shapes():
    sizes = np.unique(np.geomspace(1, 10**7, 400).astype(int)).tolist()
    for n, d in itertools.product(sizes, sizes[::5]):
        for logits in [1, 10]:
            rows, width = plan.padded_shape(n, d, logits)
            assert rows >= n and width >= d
            if n <= 8192 and d <= 64 and logits == 1:
                assert rows <= max(2 * n, 1024) and width < d + 16
            elif n * d * logits <= 2**18:
                assert rows <= max(1.5 * n, n + 31) and width <= max(1.5 * d, d + 3)
            else:
                assert rows <= max(1.125 * n, n + 31) and width <= max(1.125 * d, d + 3)
        rows, width = plan.padded_sparse_shape(n, d)
        assert n <= rows <= max(1.25 * n, n + 1023)
        assert d <= width <= (max(2 * d, 1024) if d <= 8192 else 1.25 * d)
    small = {plan.padded_shape(n, d, 1) for n in range(1, 8193, 7) for d in range(1, 65)}
    assert len(small) <= 16
    assert len({plan.padded_shape(n, 100, 1) for n in range(2**14 + 1, 2**15 + 1)}) <= 8


def test_pipeline_grid_search_and_pickle():
    X, y = table(n=121, k=3)

    def search(estimator):
        grid = {"logisticregression__C": [0.01, 0.3, 10]}
        pipeline = make_pipeline(StandardScaler(), estimator)
        return GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3).fit(X, y)

    ours = pickle.loads(pickle.dumps(search(LogisticRegression())))
    theirs = search(linear_model.LogisticRegression(**EXACT))
    assert ours.best_params_ == theirs.best_params_
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


def assert_close(found, wanted, atol):
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("k", "keywords"),
    [
        (2, {}),
        (3, {"scoring": "neg_log_loss", "class_weight": "balanced"}),
        (2, {"scoring": "roc_auc", "use_legacy_attributes": False}),
        (3, {"scoring": "neg_brier_score", "use_legacy_attributes": True, "l1_ratios": [0.0]}),
        (2, {"scoring": "neg_log_loss", "refit": False, "cv": ShuffleSplit(4, random_state=0)}),
    ],
    ids=str,
)
def test_cross_validation_matches_scikit_learn(k, keywords):
    X, y = table(n=121, k=k)
    weights, keywords = 1 + np.arange(len(y)) % 3, {"Cs": [0.001, 0.3], **keywords}
    ours = LogisticRegressionCV(**keywords).fit(X, y, weights)
    theirs = linear_model.LogisticRegressionCV(**keywords, **EXACT).fit(X, y, weights)
    for name in ["Cs_", "C_"]:
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-12)
    # The gap allowed, 1e-6, is a distance of about 1e-3; an intercept gets 3 times each slope's.
    for name, atol in {"scores_": 1e-4, "coef_": 1e-3, "coefs_paths_": 1e-2}.items():
        assert_close(getattr(ours, name), getattr(theirs, name), atol)
    assert ours.n_iter_.shape == theirs.n_iter_.shape
    assert np.shape(ours.l1_ratio_) == np.shape(theirs.l1_ratio_)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y), abs=1e-4)


def test_cross_validation_solves_every_fit_of_an_elastic_net_grid():
    X, y = table()
    folds = list(KFold(2).split(X))
    model = LogisticRegressionCV(
        alphas=[0.5, 8.0], l1_ratios=[0, 0.5, 1], cv=folds, scoring="neg_log_loss",
        use_legacy_attributes=False,
    ).fit(X, y)  # fmt: skip
    assert abs(gap(model, X, y, model.alpha_, model.l1_ratio_)) <= 1e-6
    ratio, index = np.unravel_index(model.scores_.mean(axis=0).argmax(), (3, 2))
    assert (model.l1_ratio_, model.C_) == ([0, 0.5, 1][ratio], [2, 0.125][index])
    for fold, ratio, index in np.ndindex(2, 3, 2):
        train, theta = folds[fold][0], model.coefs_paths_[fold, ratio, index]
        model.coef_, model.intercept_ = theta[:, :-1], theta[:, -1]
        penalty = model.alphas_[index], model.l1_ratios_[ratio]
        assert abs(gap(model, X[train], y[train], *penalty)) <= 1e-6


def test_a_large_table_s_grid_is_solved_side_by_side():
    X, y = table(n=703, d=33)
    folds = list(KFold(2).split(X))
    model = LogisticRegressionCV(Cs=[0.01, 1], cv=folds, use_legacy_attributes=False).fit(X, y)
    assert gap(model, X, y, model.alpha_) <= 1e-6
    for fold, index in np.ndindex(2, 2):
        (train, test), theta = folds[fold], model.coefs_paths_[fold, 0, index]
        model.coef_, model.intercept_ = theta[:, :-1], theta[:, -1]
        assert gap(model, X[train], y[train], model.alphas_[index]) <= 1e-6
        assert model.scores_[fold, 0, index] == np.mean(model.predict(X[test]) == y[test])


def test_a_class_missing_from_a_fold_warns_and_is_still_scored():
    X, y = table()
    y[0] = "cat"
    model = LogisticRegressionCV(Cs=2, cv=KFold(3), scoring="neg_log_loss")
    with pytest.warns(jl.SeparationWarning, match="Class 2 has no rows"):
        model.set_params(use_legacy_attributes=False).fit(X, y)
    assert model.Cs_.tolist() == [1e-4, 1e4]
    assert np.isfinite(model.scores_).all()


@pytest.mark.core
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("labels", [[1, 2], [-1, 1], ["no", "yes"], [3, 1, 2]], ids=str)
def test_a_scorer_sees_the_labels_and_a_fitted_estimator(labels):
    X, y = table(k=len(labels))
    y, weights = np.array(labels)[jl.encode_labels(y)[0]], 1 + np.arange(len(y)) % 3
    Cs, folds, first = [0.02, 1.0], list(KFold(2).split(X)), labels[0]
    peers = [
        [
            linear_model.LogisticRegression(C=C, **EXACT).fit(X[train], y[train], weights[train])
            for C in Cs
        ]
        for train, _ in folds
    ]

    def by_hand(model, X, y, sample_weight):
        assert model.classes_.tolist() == sorted(labels) and model.n_features_in_ == 4
        assert model.n_iter_.shape == (1,)
        return model.C + np.average(model.predict(X)[y == first] == first)

    def recall(**options):
        return metrics.make_scorer(metrics.recall_score, **options)

    pairs = [(by_hand, by_hand), ("f1_macro", metrics.get_scorer("f1_macro"))]
    of_first = {"labels": [first], "average": "macro"}
    pairs.append((recall(**of_first), recall(**of_first, pos_label=None)))
    if len(labels) == 2:
        precision = metrics.make_scorer(
            metrics.average_precision_score,
            response_method="decision_function",
            pos_label=1 if 1 in labels else labels[1],
        )
        pairs += [(recall(pos_label=first),) * 2, ("recall", recall(pos_label=labels[1]))]
        pairs.append(("average_precision", precision))
    for scoring, meaning in pairs:
        model = LogisticRegressionCV(Cs=Cs, cv=folds, scoring=scoring, use_legacy_attributes=False)
        model.fit(pd.DataFrame(X, columns=[*"abcd"]), pd.Series(y), weights)
        wanted = [
            [meaning(peer, X[test], y[test], sample_weight=weights[test]) for peer in by_C]
            for by_C, (_, test) in zip(peers, folds, strict=True)
        ]
        assert_close(model.scores_[:, 0], wanted, 1e-9)


@pytest.mark.core
def test_a_scorer_that_requests_weights_is_still_told_the_classes():
    X, y = table()
    y, weights, folds = np.where(y == "ant", 1, 2), 1 + np.arange(len(y)) % 3, KFold(2)
    options = {"Cs": [0.02, 1.0], "cv": folds, "use_legacy_attributes": False}
    later = metrics.make_scorer(metrics.recall_score, pos_label=2)
    wanted = LogisticRegressionCV(scoring=later, **options).fit(X, y, weights).scores_
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = metrics.make_scorer(metrics.recall_score).set_score_request(sample_weight=True)
        found = LogisticRegressionCV(scoring=scorer, **options).fit(X, y, weights).scores_
    assert_close(found, wanted, 0)


@pytest.mark.core
def test_a_scorer_still_shows_its_metric_and_its_keywords():
    scorer = metrics.make_scorer(metrics.recall_score, average="macro")
    found = getattr(scorer, "_score_func", None), getattr(scorer, "_kwargs", None)
    assert found == (metrics.recall_score, {"average": "macro"}), (
        "scikit-learn has renamed what `fold_scorer` reads, so no metric would be told the classes"
    )


@pytest.mark.core
def test_a_metric_keeps_the_keywords_of_a_partial_and_may_call_the_truth_labels():
    def scores(metric, **keywords):
        scoring = metrics.make_scorer(metric, **keywords)
        model = LogisticRegressionCV(Cs=[1.0], cv=2, scoring=scoring, use_legacy_attributes=False)
        return model.fit(*table()).scores_

    of_first = scores(metrics.recall_score, pos_label="ant")
    assert_close(scores(partial(metrics.recall_score, pos_label="ant")), of_first, 0)
    accuracy = scores(lambda labels, predicted: np.mean(labels == predicted))
    assert_close(accuracy, scores(metrics.accuracy_score), 0)


@pytest.mark.core
def test_an_estimators_warning_points_at_the_users_line():
    with pytest.warns(jl.ConvergenceWarning) as caught:
        LogisticRegression(max_iter=1).fit(*table())
    assert caught.pop(jl.ConvergenceWarning).filename == __file__


@pytest.mark.parametrize("k", [2, 3])
def test_a_training_fold_of_one_class_warns_and_does_not_sway_the_choice(k):
    X, y = table(k=k)
    rows, options = np.arange(len(y)), {"Cs": [0.001, 0.3], "use_legacy_attributes": False}
    sound = list(KFold(2).split(X))
    model = LogisticRegressionCV(cv=[(rows[y == "bee"], rows), *sound], **options)
    with pytest.warns(jl.SeparationWarning, match="one class only, 'bee'"):
        model.fit(X, y)
    assert_close(model.scores_[0, 0], [np.mean(y == "bee")] * 2, 0)
    assert_close(model.coef_, LogisticRegressionCV(cv=sound, **options).fit(X, y).coef_, 0)


@pytest.mark.core
@pytest.mark.parametrize("category", [jl.ConvergenceWarning, exceptions.ConvergenceWarning])
def test_a_filter_on_either_library_s_class_catches_the_warning(category):
    X, y = table()
    for model, labels in [
        (LogisticRegression(max_iter=1), y),
        (LogisticRegressionCV(Cs=[0.1, 10], cv=2, max_iter=1), y),
        (LogisticRegression(C=np.inf), X[:, 0] > 3),
    ]:
        with warnings.catch_warnings(action="error", category=category), pytest.raises(category):
            model.fit(X, labels)
    with pytest.warns(jl.ConvergenceWarning) as told:
        jl.fit(X, y == "ant", max_iter=1)
    assert told[0].category is jl.ConvergenceWarning


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"penalty": None, "C": 0.1}, "penalty=None will ignore the C"),
        ({"penalty": None, "alpha": 3}, "penalty=None will ignore the C and alpha"),
        ({"penalty": "l2", "l1_ratio": 0.5}, "overrules `l1_ratio=0.5`"),
    ],
    ids=str,
)
def test_a_parameter_that_penalty_overrules_warns(keywords, message):
    with pytest.warns(UserWarning, match=message):
        model = LogisticRegression(**keywords).fit(*table())
    assert_close(model.coef_, LogisticRegression(keywords["penalty"]).fit(*table()).coef_, 0)


@pytest.mark.core
@pytest.mark.parametrize("routing", [False, True])
def test_metadata_is_routed_or_refused_as_scikit_learn_does(routing):
    X, y = table()
    w = 1 + np.arange(len(y)) % 3

    def outcomes(single, search):
        def new(requested=False):
            scorer = metrics.make_scorer(metrics.accuracy_score)
            if requested and routing:
                scorer.set_score_request(sample_weight=True)
            return search(Cs=[0.1, 10], cv=2, scoring=scorer)

        for call in [
            lambda: new().fit(X, y, groups=w),
            lambda: new().fit(X, y, w).score(X, y),
            lambda: new().fit(X, y).score(X, y, unknown=w),
            lambda: make_pipeline(new(True)).fit(X, y).score(X, y, sample_weight=w),
            lambda: make_pipeline(single()).fit(X, y).score(X, y, sample_weight=w),
        ]:
            try:
                yield call()
            except (TypeError, ValueError) as error:
                yield repr(error)

    with sklearn.config_context(enable_metadata_routing=routing):
        theirs = outcomes(linear_model.LogisticRegression, linear_model.LogisticRegressionCV)
        assert list(outcomes(LogisticRegression, LogisticRegressionCV)) == list(theirs)


def test_groups_reach_the_splitter_under_metadata_routing():
    X, y = table()
    groups, splitter = np.arange(len(y)) // 7, GroupKFold(3)
    listed = LogisticRegressionCV(Cs=[0.1, 10], cv=list(splitter.split(X, y, groups)))
    routed = LogisticRegressionCV(Cs=[0.1, 10], cv=splitter)
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        routed.fit(X, y, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        accuracy = routed.fit(X, y, groups=groups).score(X, y)
        assert routed.set_score_request(sample_weight=True) is routed
    assert accuracy == np.mean(routed.predict(X) == y)
    assert_close(routed.scores_, listed.fit(X, y).scores_, 0)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LogisticRegression(C=0), "`C` must be above 0"),
        (LogisticRegression(C=[1, 2]), "`C` must be a number"),
        (LogisticRegression(alpha=np.nan), "`alpha` must be finite"),
        (LogisticRegression(C=2, alpha=2), "Set one"),
        (LogisticRegression(l1_ratio=1.5), "between 0 and 1"),
        (LogisticRegression("elasticnet", l1_ratio=None), "needs `l1_ratio`"),
        (LogisticRegression(penalty="ridge"), "`penalty` must be"),
        (LogisticRegression(solver="adam"), "`solver` must be"),
        (LogisticRegression(max_iter=-1), "max_iter"),
        (LogisticRegression(class_weight={"ant": -1}), "`class_weight` must be"),
        (LogisticRegression(class_weight={"ant": 0}), "one class"),
        (LogisticRegressionCV(Cs=3, alphas=[1.0]), "Set one"),
        (LogisticRegressionCV(Cs=[]), "at least one"),
        (LogisticRegressionCV(cv=[]), "no folds"),
        (LogisticRegressionCV(Cs=2, scoring=lambda model, X, y: np.nan), "NaN"),
    ],
)
def test_bad_parameters_are_named(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*table())
