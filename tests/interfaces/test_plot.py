import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import sklearn.calibration
import sklearn.metrics
from matplotlib import pyplot
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure

import jaxlogit as jl
from jaxlogit import formula, plot

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (60, 2))
P = rng.integers(1, 8, size=60) / 8
Y = 1 * (rng.random(60) < P)
COUNTS = rng.integers(4, size=60)
LINE = jl.Params(np.ones(2), np.array(-1.0))
NAN = np.nan


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    # Some mistakes only show when the figure is laid out.
    ax.figure.draw_without_rendering()


def contours(ax, filled):
    found = [c for c in ax.collections if isinstance(c, ContourSet) and c.filled == filled]
    return [c.get_paths()[0] for c in found]


def curves(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines if line.get_label()[0] != "_"}


def result(coef=None, status=0, n_iter=0, history=None):
    params = jl.Params(coef, None)
    return jl.Result(params, None, None, np.array(n_iter), np.array(status), history)


def test_a_linear_boundary_and_its_rows(ax):
    assert plot.decision_boundary(LINE, pd.DataFrame(X, columns=["age", "dose"]), Y, ax=ax) is ax
    (boundary,) = contours(ax, filled=False)
    np.testing.assert_allclose(boundary.vertices.sum(axis=1), 1, atol=1e-6)
    for label, dots in enumerate(ax.get_legend_handles_labels()[0]):
        np.testing.assert_array_equal(dots.get_offsets(), X[label == Y])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("age", "dose")


def test_a_feature_map_bends_the_boundary(ax):
    params = jl.Params.from_vector(np.array([-1, 0, 0, 1, 0, 1]))
    expand = partial(jl.polynomial_features, degree=2)
    plot.decision_boundary(params, X, Y, feature_map=expand, ax=ax)
    (boundary,) = contours(ax, filled=False)
    np.testing.assert_allclose(np.hypot(*boundary.vertices.T), 1, atol=1e-4)


@pytest.mark.parametrize("model", [jl.Softmax(3), jl.OneVsAll(3)])
def test_each_class_is_shaded_where_it_is_predicted(model, ax):
    coef = np.array([[1.0, -1, 0], [0, 0, 1]])
    predicted = (X @ coef).argmax(axis=1)
    plot.decision_boundary(jl.Params(coef, np.zeros(3), model), X, np.eye(3)[predicted], ax=ax)
    shaded = [region.contains_points(X) for region in contours(ax, filled=True)]
    np.testing.assert_array_equal(np.transpose(shaded), np.eye(3)[predicted])


def test_a_model_that_predicts_one_class_has_no_boundary(ax):
    plot.decision_boundary(jl.Params(np.zeros(2), np.array(1.0)), X, Y, ax=ax)
    assert (len(contours(ax, filled=True)), len(contours(ax, filled=False))) == (1, 0)


def test_convergence_draws_each_lane_up_to_its_last_step(ax):
    history = np.float32([[3, 2, 1, NAN], [3, 1.5, NAN, NAN]])
    fits = {"rate": result(status=[0, 0], n_iter=[2, 1], history=history)}
    assert plot.convergence(fits, minimum=1.0, ax=ax) is ax
    assert curves(ax)["rate [0]"].tolist() == [[0, 2], [1, 1], [2, 2**-23]]
    assert curves(ax)["rate [1]"].tolist() == [[0, 2], [1, 0.5]]
    assert ax.get_yscale() == "log"


def test_without_axes_a_new_figure_is_made():
    pyplot.switch_backend("agg")
    ax = plot.convergence(result(n_iter=1, history=np.array([2.0, 1.0, NAN])))
    assert pyplot.fignum_exists(ax.figure.number)
    pyplot.close(ax.figure)
    assert ax.lines[0].get_ydata().tolist() == [2, 1]


def test_roc_equals_scikit_learn(ax):
    assert plot.roc_curve(Y[:, None], P, sample_weight=COUNTS, label="a", ax=ax) is ax
    false, true, _ = sklearn.metrics.roc_curve(Y, P, sample_weight=COUNTS, drop_intermediate=False)
    label = f"a, AUC {sklearn.metrics.auc(false, true):.3f}"
    np.testing.assert_allclose(curves(ax)[label], np.column_stack([false, true]), atol=1e-15)


def test_multiclass_curves_are_of_each_class_against_the_rest(ax):
    proba = scipy.special.softmax(X @ np.array([[1.0, -1, 0], [0, 0, 1]]), axis=1)
    classes = COUNTS % 3
    plot.roc_curve(classes, proba, ax=ax)
    expected = sklearn.metrics.roc_auc_score(classes, proba, multi_class="ovr", average=None)
    areas = [np.trapezoid(xy[:, 1], xy[:, 0]) for xy in curves(ax).values()]
    np.testing.assert_allclose(areas, expected, rtol=1e-14)


def test_calibration_equals_scikit_learn_on_repeated_rows(ax):
    assert plot.calibration_curve(Y, P, n_bins=4, sample_weight=COUNTS, label="a", ax=ax) is ax
    repeated = np.repeat(Y, COUNTS), np.repeat(P, COUNTS)
    observed, predicted = sklearn.calibration.calibration_curve(*repeated, n_bins=4)
    np.testing.assert_allclose(curves(ax)["a"], np.column_stack([predicted, observed]), rtol=1e-14)


def test_float64_scores_are_drawn_as_they_are(ax):
    plot.roc_curve(Y, scipy.special.expit(22 + 8 * P), ax=ax)
    false, true, _ = sklearn.metrics.roc_curve(Y, P, drop_intermediate=False)
    drawn = curves(ax)[f"AUC {sklearn.metrics.auc(false, true):.3f}"]
    np.testing.assert_allclose(drawn, np.column_stack([false, true]), atol=1e-15)


@pytest.mark.parametrize("draw", [plot.roc_curve, plot.calibration_curve])
def test_rows_of_no_weight_are_not_drawn(draw, ax):
    draw(Y, P, ax=ax)
    draw(np.r_[Y, NAN], np.r_[P, NAN], sample_weight=np.arange(61) < 60, ax=ax)
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), ax.lines[2].get_xydata())


TEXTS = ["_base", "cost $5_000_$"]
"""matplotlib would leave the first out of a legend, and fail to parse the second."""


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize(
    "draw",
    [
        lambda name, ax: plot.roc_curve(Y, P, label=name, ax=ax),
        lambda name, ax: plot.calibration_curve(Y, P, label=name, ax=ax),
        lambda name, ax: plot.convergence({name: result(history=np.ones(1))}, ax=ax),
        lambda name, ax: plot.coefficient_path([1], result([[1.0]], [0]), names=[name], ax=ax),
    ],
)
def test_names_in_a_legend_stay_text_and_other_labels_stay_mathematics(draw, ax):
    ax.plot([1], [1], label="$x^2$")
    for name in TEXTS:
        draw(name, ax)
    assert [text.split(", AUC")[0] for text in legend_of(ax)] == ["$x^2$", *TEXTS]
    assert [text.get_parse_math() for text in ax.get_legend().get_texts()] == [True, False, False]


def test_names_stay_text_when_a_later_plot_draws_the_legend_and_under_tex(ax):
    with matplotlib.rc_context({"text.usetex": True}):
        plot.coefficient_path([1], result(np.ones((1, 2)), [0]), names=TEXTS, ax=ax)
    assert not any(text.get_usetex() for text in ax.get_legend().get_texts())
    plot.validation_curve([1], SimpleNamespace(scores=[[1, 2]], best=0, best_1se=0), ax=ax)
    assert legend_of(ax)[-2:] == TEXTS
    ax.figure.clear()  # its ticks would need TeX


def test_names_on_axes_stay_text():
    axes = Figure().subplots(3)
    plot.decision_boundary(LINE, pd.DataFrame(X, columns=TEXTS), Y, ax=axes[0])
    levels = np.array([*TEXTS, "other"])
    data = pd.DataFrame({"y": levels[COUNTS % 3], "site": levels[Y]})
    model = formula.infer("y ~ site", data, model=jl.Softmax(3))
    plot.predicted_probability(model, "site", ax=axes[1])
    plot.odds_ratios(jl.infer(X, Y, names=TEXTS), ax=axes[2])
    axes[0].figure.draw_without_rendering()
    assert [axes[0].get_xlabel(), axes[0].get_ylabel()] == legend_of(axes[1])[:2] == TEXTS
    for ticks in axes[1].get_xticklabels(), axes[2].get_yticklabels():
        assert [tick.get_text() for tick in ticks] == TEXTS


def test_a_path_is_sorted_and_leaves_out_failed_lanes_and_unused_features(ax):
    fits = result(np.array([[0, 0, 0], [1, 0, -2], [9, 9, 9]]), [0, 0, jl.Status.SEPARATED])
    assert plot.coefficient_path([1, 0.1, 0], fits, names=["a", "b", "c"], ax=ax) is ax
    assert list(curves(ax)) == ["failed fit", "c", "a"]
    np.testing.assert_array_equal(curves(ax)["c"], [[0, NAN], [0.1, -2], [1, 0]])
    assert curves(ax)["failed fit"][:, 0].tolist() == [0]
    assert ax.get_xscale() == "symlog"


def test_a_wide_multiclass_path_names_its_ten_largest_features(ax):
    coef = np.ones((2, 12, 3)) * np.arange(1, 13)[:, None]
    plot.coefficient_path([0.1, 1], result(coef, [0, 0]), ax=ax)
    assert list(curves(ax)) == [f"feature {j}" for j in range(11, 1, -1)]
    assert len(ax.lines) == 1 + 12 * 3


def test_validation_curve_has_its_band_and_both_choices(ax):
    scores = np.array([[0.6, 0.7, 0.8], [0.3, 0.5, 0.7], [0.2, 0.4, 0.6], [0.1, NAN, 0.1]])
    penalties = [1, 0.1, 0.01, 0.001]
    cv = SimpleNamespace(scores=scores, best=np.array(2), best_1se=np.array(1))
    assert plot.validation_curve(penalties, cv, ax=ax) is ax
    drawn = curves(ax)
    expected = [[0.001, NAN], [0.01, 0.4], [0.1, 0.5], [1, 0.7]]
    np.testing.assert_allclose(drawn["mean over the folds"], expected, rtol=1e-14)
    marks = [drawn[name][0, 0] for name in ("failed fit", "best: 0.01", "one-error rule: 0.1")]
    assert marks == [0.001, 0.01, 0.1]
    x, height = ax.collections[0].get_paths()[0].vertices.T
    for penalty, row in zip(penalties[:3], scores, strict=False):
        edges = height[x == penalty]
        band = row.mean() + scipy.stats.sem(row) * np.array([-1, 1])
        np.testing.assert_allclose([edges.min(), edges.max()], band, rtol=1e-14)


def test_validation_curve_counts_folds_as_the_choice_did(ax):
    scores = np.array([[0.2, 0.6, NAN], [0.5, 0.1, NAN]])
    cv = SimpleNamespace(scores=scores, fold_weights=[30, 10, 0], best=0, best_1se=1)
    plot.validation_curve([0.1, 1], cv, ax=ax)
    np.testing.assert_allclose(curves(ax)["mean over the folds"], [[0.1, 0.3], [1, 0.4]])
    x, height = ax.collections[0].get_paths()[0].vertices.T
    assert np.ptp(height[x == 1]) / 2 == pytest.approx(np.sqrt(0.75 * 0.1**2 + 0.25 * 0.3**2))


@pytest.mark.parametrize(
    ("draw", "arguments", "message"),
    [
        (plot.decision_boundary, (LINE, np.ones((60, 3)), Y), "two finite numbers"),
        (plot.decision_boundary, (LINE, X, Y[:5]), "y must have shape"),
        (plot.decision_boundary, (LINE, X, 2 * Y - 1), "from 0 to 1"),
        (plot.decision_boundary, (jl.Params(np.ones(5), 0.0), X, Y), "feature_map"),
        (plot.decision_boundary, (jl.Params(np.ones((2, 2)), np.ones(2)), X, Y), "batch"),
        (plot.decision_boundary, (jl.Params(np.ones(2), 0.0, jl.Linear()), X, Y), "no regions"),
        (plot.convergence, (result(),), "history=True"),
        (plot.roc_curve, (0 * Y, P), "undefined"),
        (plot.calibration_curve, (Y, 2 * P), "probabilities"),
        (partial(plot.calibration_curve, n_bins=0), (Y, P), "n_bins"),
        (partial(plot.calibration_curve, n_bins=10**12), (Y, P), "Too many bins"),
        (plot.coefficient_path, ([1], result(np.ones(2))), "leading axis"),
        (plot.coefficient_path, ([1, 2], result(np.ones((1, 2)), [0])), "one number for each"),
        (partial(plot.coefficient_path, names=["a"]), ([1], result(np.ones((1, 2)), [0])), "names"),
        (plot.validation_curve, ([-1], SimpleNamespace(scores=[[1, 2]])), "not their logs"),
    ],
)
def test_bad_input_raises_before_a_figure_is_opened(draw, arguments, message):
    before = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        draw(*arguments)
    assert pyplot.get_fignums() == before


def test_only_plot_needs_matplotlib_and_says_so():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxlogit; import jaxlogit.plot"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr.endswith("needs matplotlib: pip install matplotlib\n")


@pytest.mark.slow
def test_a_cross_validation_is_no_path():
    cv = jl.cross_validate(np.arange(20.0)[:, None], np.arange(20) % 2, l2=[1.0, 0.1])
    with pytest.raises(ValueError, match="a path for each fold"):
        plot.coefficient_path(cv)
