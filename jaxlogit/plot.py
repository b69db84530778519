"""Figures of fits and predictions. Each function draws on `ax`, or on a new figure, and returns it.

This module needs matplotlib: `pip install matplotlib`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

import jaxlogit as jl
from jaxlogit import metrics
from jaxlogit._src.api.labels import refuse_masked
from jaxlogit._src.execution.running import on_host
from jaxlogit._src.host import naming
from jaxlogit._src.sweeps.scoring import over_folds

try:
    from matplotlib import colormaps, pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("jaxlogit.plot needs matplotlib: pip install matplotlib") from error

__all__ = [
    "calibration_curve",
    "coefficient_path",
    "convergence",
    "decision_boundary",
    "roc_curve",
    "validation_curve",
]

_GRID_POINTS = 300
_MARKERS = "o^sDvP*X<>"
_NAMED_FEATURES = 10
_GUIDE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 1}


def decision_boundary(
    params: jl.Params,
    X: ArrayLike,
    y: ArrayLike,
    *,
    feature_map: Callable[[Any], Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows of `X`, which has two columns, over the region in which each class is predicted.

    If `params` was fitted on other features, `feature_map` makes them from rows of two columns,
    as `lambda X: polynomial_features(X, 6)` does. A soft label is drawn as its likeliest class.
    """
    refuse_masked(X=X, y=y)
    points, labels = np.asarray(X, float), _rows(y)
    if isinstance(params.model, jl.Linear) or getattr(params.model, "multilabel", False):
        raise ValueError(
            f"{params.model} does not put each row in one class, so it has no regions to draw. "
            "Use Binary(), Softmax(k) or OneVsAll(k)."
        )
    if points.ndim != 2 or points.shape[1] != 2 or not points.size or not np.isfinite(points).all():
        raise ValueError(
            f"X must be rows of two finite numbers, but has shape {points.shape} or a missing "
            "value. Pass the two original columns, and their expansion as feature_map."
        )
    binary = isinstance(params.model, jl.Binary)
    if np.ndim(params.coef) != (1 if binary else 2):
        raise ValueError("params holds a batch of models. Draw one at a time: result[i].params.")
    k = 2 if binary else np.shape(params.coef)[1]
    if not binary and labels.shape == (len(points), k):
        labels = labels.argmax(axis=1)
    if labels.shape != (len(points),) or not ((labels >= 0) & (labels <= k - 1)).all():
        raise ValueError(f"y must have shape {(len(points),)} and hold classes from 0 to {k - 1}.")

    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    across, up = np.meshgrid(*np.linspace(low - margin, high + margin, _GRID_POINTS).T)
    grid = np.column_stack([across.ravel(), up.ravel()])
    if feature_map is None:
        naming.check_columns(params, X)
    features = grid if feature_map is None else feature_map(grid)
    if np.shape(features) != (len(grid), len(params.coef)):
        raise ValueError(
            f"params has {len(params.coef)} features, but a point of the plane gives "
            f"{np.shape(features)[1:]}. Pass the feature_map that the model was fitted on."
        )
    z = np.asarray(jl.logits(params, features), float).reshape(*across.shape, -1)
    if binary:
        z = np.concatenate([np.zeros_like(z), z], axis=-1)

    ax = _axes(ax)
    for c in range(k):
        color = colormaps["tab10"](c) if k <= 10 else colormaps["turbo"](c / (k - 1))
        # Contours of a class's lead are smooth, where those of the predicted label would be stairs.
        lead = z[..., c] - np.delete(z, c, axis=-1).max(axis=-1)
        if lead.max() > 0:
            ax.contourf(across, up, lead, [0, np.inf], colors=[color], alpha=0.15)
        if lead.min() < 0 < lead.max() and (c == 1 or not binary):
            ax.contour(across, up, lead, [0], colors="black", linewidths=1.2)
        x1, x2 = points[np.floor(labels + 0.5) == c].T
        marker = _MARKERS[c % len(_MARKERS)]
        ax.scatter(x1, x2, s=16, color=color, marker=marker, linewidths=0, label=f"y = {c}")
    first, second = getattr(X, "columns", ("$x_1$", "$x_2$"))
    # A blank strip above the regions, where the legend hides no row.
    strip = (0.04 + 0.07 * math.ceil(k / 4)) * np.ptp(up)
    ax.set(xlabel=first, ylabel=second, ylim=(up.min(), up.max() + strip))
    ax.legend(loc="upper center", ncols=4, fontsize="small", frameon=False, handletextpad=0)
    return ax


def convergence(
    results: jl.Result | Mapping[str, jl.Result],
    *,
    minimum: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The objective at each iteration of fits made with `history=True`.

    `results` is one `Result`, a batch of them, or a mapping from names to either. Given the
    objective's `minimum`, it draws the gap to it on a log scale, down to the dtype's rounding.
    """
    named = results if isinstance(results, Mapping) else {"": results}
    curves = {}
    for name, result in named.items():
        if np.ndim(result.history) != np.ndim(result.status) + 1:
            raise ValueError("This Result holds no history of the objective. Use history=True.")
        history = np.asarray(result.history)
        for lane in np.ndindex(history.shape[:-1]):
            values = history[lane][: np.asarray(result.n_iter)[lane] + 1].astype(float)
            if minimum is not None:
                # A gap of 0 has no place on a log scale.
                rounding = np.finfo(history.dtype).eps * abs(float(minimum))
                values = np.maximum(values - float(minimum), rounding)
            curves[f"{name} {list(lane) if lane else ''}".strip()] = values

    ax = _axes(ax)
    for label, values in curves.items():
        ax.plot(values, marker="." if len(values) <= 30 else None, label=label)
    ax.set(xlabel="iteration", ylabel="objective J")
    if minimum is not None:
        ax.set(ylabel="J above its minimum", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if any(curves) and len(curves) <= 12:
        ax.legend(fontsize="small")
    return ax


def roc_curve(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The true against the false positive rate over all thresholds, with its area in the legend.

    If `y_score` is `(n, k)`, there is a curve for each class against the rest.
    """
    areas = metrics.roc_auc_score(y_true, y_score, sample_weight=sample_weight, average=None)
    ax = _unit_square(ax, "false positive rate", "true positive rate")
    classes = _by_class(y_true, y_score, sample_weight, label)
    for (name, scores, positive, weights), area in zip(classes, np.atleast_1d(areas), strict=True):
        # Tied rows cross a threshold together, which makes a slanted segment.
        _, threshold = np.unique(-scores, return_inverse=True)
        false, true = (
            np.cumsum(np.bincount(threshold + 1, weights * side)) for side in (~positive, positive)
        )
        text = f"{name}, AUC {area:.3f}" if name else f"AUC {area:.3f}"
        ax.plot(false / false[-1], true / true[-1], label=text)
    ax.legend(loc="lower right", fontsize="small")
    return ax


def calibration_curve(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 10,
    sample_weight: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often a class occurs against its mean predicted probability, in bins of equal width.

    Empty bins are left out. If `y_proba` is `(n, k)`, there is a curve for each class.
    """
    if not isinstance(n_bins, int | np.integer) or n_bins < 1:
        raise ValueError(f"n_bins must be a positive integer, not {n_bins!r}.")
    # The score has the same demands on its input, and raises where they are not met.
    metrics.brier_score_loss(y_true, y_proba, sample_weight=sample_weight)
    ax = _unit_square(ax, "predicted probability", "observed frequency")
    for name, proba, positive, weights in _by_class(y_true, y_proba, sample_weight, label):
        bins = np.searchsorted(np.linspace(0, 1, n_bins + 1)[1:-1], proba)
        total, predicted, observed = (np.bincount(bins, weights * v) for v in (1, proba, positive))
        used = total > 0
        ax.plot(predicted[used] / total[used], observed[used] / total[used], "o-", ms=4, label=name)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", fontsize="small")
    return ax


def coefficient_path(
    penalties: ArrayLike,
    result: jl.Result,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against the penalty, from a `Result` with one lane for each penalty.

    The ten features that reach the largest size are coloured and named, and the rest are grey. A
    feature that is zero throughout is left out. A multiclass feature has a line for each class. A
    lane that diverged, was separated or had invalid input leaves a gap, marked with a cross.
    """
    if np.ndim(result.status) != 1:
        raise ValueError(
            "result must have one leading axis, over the penalties, as path's has. "
            f"Its lanes have shape {np.shape(result.status)}."
        )
    grid, order = _ascending(penalties, len(result.status))
    coef = np.atleast_3d(np.asarray(result.params.coef, float))[order]
    titles = [f"feature {j}" for j in range(coef.shape[1])] if names is None else list(names)
    if len(titles) != coef.shape[1]:
        raise ValueError(f"names has {len(titles)} entries. Pass {coef.shape[1]}, one a feature.")
    naming.check_order("names", titles, "result", result.params.feature_names)
    failed = np.asarray(result.status)[order] > jl.Status.STALLED
    sizes = np.abs(coef[~failed]).max(axis=(0, 2), initial=0)
    coef[failed] = np.nan
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]

    ax = _penalty_axes(ax, grid, failed, "coefficient")
    for rank, j in enumerate(ranked[:_NAMED_FEATURES]):  # C7 is grey, like the unnamed ones
        ax.plot(grid, coef[:, j], color=f"C{rank + (rank >= 7)}")[0].set_label(str(titles[j]))
    if len(ranked) > _NAMED_FEATURES:
        rest = coef[:, ranked[_NAMED_FEATURES:]].reshape(len(grid), -1)
        ax.plot(grid, rest, color="0.75", linewidth=0.6, zorder=1)
    ax.axhline(0, **_GUIDE)
    if len(ranked) or failed.any():
        ax.legend(loc="upper right", fontsize="x-small", ncols=2)
    return ax


def validation_curve(penalties: ArrayLike, cv: Any, *, ax: Axes | None = None) -> Axes:
    """The mean held-out score against the penalty, from what `cross_validate` returns.

    Folds count by `cv.fold_weights`, as they did in the choice. The band is one standard error to
    either side, and vertical lines mark `cv.best` and `cv.best_1se`. A penalty with a failed fold
    leaves a gap, marked with a cross.
    """
    scores = np.asarray(cv.scores, float)
    if scores.ndim != 2:
        raise ValueError(f"cv.scores must have shape (grid, folds), not {scores.shape}.")
    grid, order = _ascending(penalties, len(scores))
    scores = np.where(np.isfinite(scores), scores, np.nan)[order]
    given = getattr(cv, "fold_weights", None)
    weights = np.ones(scores.shape[1]) if given is None else np.asarray(given, float)
    with on_host():
        mean, error = over_folds(scores, weights)

    ax = _penalty_axes(ax, grid, np.isnan(mean), "held-out score")
    (line,) = ax.plot(grid, mean, ".-", label="mean over the folds")
    color = line.get_color()
    if np.count_nonzero(weights) > 1:
        low, high = mean - error, mean + error
        ax.fill_between(grid, low, high, color=color, alpha=0.2, lw=0, label="± 1 standard error")
    for index, style, name in [(cv.best, "--", "best"), (cv.best_1se, ":", "one-error rule")]:
        chosen = np.asarray(penalties, float)[int(index)]
        ax.axvline(chosen, color="black", linestyle=style, lw=1, label=f"{name}: {chosen:.3g}")
    ax.legend(fontsize="small")
    return ax


def _rows(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values, float)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _unit_square(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = _axes(ax)
    if not any(line.get_gid() == "diagonal" for line in ax.lines):
        ax.plot([0, 1], [0, 1], gid="diagonal", **_GUIDE)
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return ax


def _by_class(
    y_true: ArrayLike, y_score: ArrayLike, sample_weight: ArrayLike | None, label: str | None
) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """For each curve, its name and each row's score, membership and weight."""
    true, scores = _rows(y_true), _rows(y_score)
    weights = np.ones(len(true)) if sample_weight is None else _rows(sample_weight)
    if scores.ndim == 1:
        return [(label or "", scores, true == 1, weights)]
    member = true == 1 if true.ndim == 2 else true[:, None] == np.arange(scores.shape[1])
    prefix = f"{label}, " if label else ""
    return [(f"{prefix}class {c}", s, member[:, c], weights) for c, s in enumerate(scores.T)]


def _ascending(penalties: ArrayLike, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted penalties, and the order that sorts them."""
    grid = np.asarray(penalties, float)
    if grid.shape != (lanes,):
        raise ValueError(
            f"penalties has shape {grid.shape}, but there are {lanes} fits. Pass one number for "
            "each; for penalties by feature, pass their common scale."
        )
    if not (np.isfinite(grid) & (grid >= 0)).all():
        raise ValueError("penalties must be finite and not negative. Pass them, not their logs.")
    order = np.argsort(grid, kind="stable")
    return grid[order], order


def _penalty_axes(ax: Axes | None, grid: np.ndarray, failed: np.ndarray, ylabel: str) -> Axes:
    ax = _axes(ax)
    if grid[0] > 0:
        ax.set_xscale("log")
    elif grid[-1] > 0:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(grid[grid > 0][0])))
    if failed.any():
        floor = np.full(failed.sum(), 0.03)
        ax.plot(grid[failed], floor, "rx", transform=ax.get_xaxis_transform(), label="failed fit")
    ax.set(xlabel="penalty", ylabel=ylabel)
    return ax
