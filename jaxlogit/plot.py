"""Figures of fits and predictions. Each function draws on `ax`, or on a new figure, and returns it.

This module needs matplotlib: `pip install matplotlib`.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jax.typing import ArrayLike

import jaxlogit as jl
from jaxlogit import metrics
from jaxlogit._src.aliases import Features, Numbers
from jaxlogit._src.api.sweeps.scoring import over_folds
from jaxlogit._src.host.inputs import naming
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit._src.limits import check_size

try:
    from matplotlib import colormaps, pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("jaxlogit.plot needs matplotlib: pip install matplotlib") from error

if TYPE_CHECKING:  # importing it needs formulaic and pandas
    import jaxlogit.formula

__all__ = [
    "calibration_curve",
    "coefficient_path",
    "convergence",
    "decision_boundary",
    "odds_ratios",
    "predicted_probability",
    "roc_curve",
    "validation_curve",
]

_GRID_POINTS = 300
_MARKERS = "o^sDvP*X<>"
_NAMED_FEATURES = 10
"""Matplotlib's cycle has this many colours."""
_MARKED_POINTS, _NAMED_CURVES = 30, 12
"""With more, the markers would merge into the line, and the legend would cover the curves."""
_MAX_BINS = 10**6
"""This is far more bins than a figure has pixels."""
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_NAMED = "named"
"""The `gid` of a line whose label holds the user's text."""
_GUIDE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 1}


def decision_boundary(
    params: jl.Params,
    X: Numbers,
    y: Numbers,
    *,
    feature_map: Callable[[np.ndarray], Features] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows of `X`, which has two columns, over the region in which each class is predicted.

    Args:
        params: The parameters of one fit. If it had an offset, regions are drawn at an offset of 0.
        X, y: The rows to draw. A soft label is drawn as its likeliest class.
        feature_map: If `params` was fitted on other features, makes them from rows of two columns,
            as `lambda X: polynomial_features(X, 6)` does.
        ax: Where to draw. The default is a new figure.

    >>> ax = decision_boundary(Params.from_vector([0.0, 1, -1]), [[0.0, 1], [1, 0]], [0, 1])
    """
    refuse_masked(X=X, y=y)
    points, labels = np.asarray(X, float), _rows(y)
    if not params.model._has_one_class_a_row:
        raise ValueError(
            f"{params.model} does not put each row in one class, so it has no regions to draw. "
            "Use Binary(), Softmax(k) or OneVsAll(k)."
        )
    if points.ndim != 2 or points.shape[1] != 2 or not points.size or not np.isfinite(points).all():
        raise ValueError(
            f"X must be rows of two finite numbers, but has shape {points.shape} or a missing "
            "value. Pass the two original columns, and their expansion as feature_map."
        )
    binary = params.model._has_threshold
    if np.ndim(params.coef) != 1 + len(params.model.logit_shape):
        raise ValueError("params holds a batch of models. Draw one at a time: result[i].params.")
    k = getattr(params.model, "k", 2)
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
    features: Any = grid if feature_map is None else feature_map(grid)
    if np.shape(features) != (len(grid), len(params.coef)):
        raise ValueError(
            f"params has {len(params.coef)} features, but a point of the plane gives "
            f"{np.shape(features)[1:]}. Pass the feature_map that the model was fitted on."
        )
    scores = jl.logits if params.model._logistic else jl.predict_proba
    z = np.asarray(scores(params, features, offset=0), float).reshape(*across.shape, -1)
    if binary:
        z = np.concatenate([np.zeros_like(z) if params.model._logistic else 1 - z, z], axis=-1)
    ax = _axes(ax)
    for c in range(k):
        color = colormaps["tab10"](c) if k <= 10 else colormaps["turbo"](c / (k - 1))
        # A class's lead over the others has smooth contours. The predicted label's would be jagged.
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
    style = _AS_TEXT if hasattr(X, "columns") else {}
    ax.set_xlabel(first, **style)
    ax.set_ylabel(second, **style)
    ax.set_ylim(up.min(), up.max() + strip)
    _legend(ax, loc="upper center", ncols=4, fontsize="small", frameon=False, handletextpad=0)
    return ax


def convergence(
    results: jl.Result | Mapping[str, jl.Result],
    *,
    minimum: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The objective at each iteration of fits made with `history=True`.

    Args:
        results: One `Result`, a batch of them, or a mapping from names to either.
        minimum: The objective's least value. The gap to it is then drawn on a log scale, down to
            the dtype's rounding.
        ax: Where to draw. The default is a new figure.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> ax = convergence(fit(X, y, history=True))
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
        ax.plot(values, marker="." if len(values) <= _MARKED_POINTS else None, **_named(label))
    ax.set(xlabel="iteration", ylabel="objective J")
    if minimum is not None:
        ax.set(ylabel="J above its minimum", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if any(curves) and len(curves) <= _NAMED_CURVES:
        _legend(ax, fontsize="small")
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

    Args:
        y_true, y_score, sample_weight: As in `metrics.roc_auc_score`.
        label: The curve's name in the legend.
        ax: Where to draw. The default is a new figure.

    >>> ax = roc_curve([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9])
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
        ax.plot(false / false[-1], true / true[-1], **_named(text))
    _legend(ax, loc="lower right", fontsize="small")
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

    Args:
        y_true, y_proba, sample_weight: As in `metrics.brier_score_loss`.
        n_bins: The number of bins that divide [0, 1].
        label: The curve's name in the legend.
        ax: Where to draw. The default is a new figure.

    >>> ax = calibration_curve([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9], n_bins=2)
    """
    if not isinstance(n_bins, int | np.integer) or n_bins < 1:
        raise ValueError(f"n_bins must be a positive integer, not {n_bins!r}.")
    check_size(n_bins, _MAX_BINS, "bins", "Lower `n_bins`.")
    # The score has the same demands on its input, and raises where they are not met.
    metrics.brier_score_loss(y_true, y_proba, sample_weight=sample_weight)
    ax = _unit_square(ax, "predicted probability", "observed frequency")
    for name, proba, positive, weights in _by_class(y_true, y_proba, sample_weight, label):
        bins = np.searchsorted(np.linspace(0, 1, n_bins + 1)[1:-1], proba)
        total, predicted, observed = (np.bincount(bins, weights * v) for v in (1, proba, positive))
        used = total > 0
        points = predicted[used] / total[used], observed[used] / total[used]
        ax.plot(*points, "o-", ms=4, **_named(name))
    _legend(ax, loc="upper left", fontsize="small")
    return ax


def coefficient_path(
    penalties: ArrayLike | jl.Path,
    result: jl.Result | None = None,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against the penalty, from a `Result` with one lane for each penalty.

    The ten features that reach the largest size are coloured and named, and the rest are grey. A
    feature that is zero throughout is left out. A multiclass feature has a line for each class. A
    lane that diverged, was separated or had invalid input leaves a gap, marked with a cross.

    Args:
        penalties: One number for each lane; or a `Path`, which carries them, in place of both
            arguments.
        result: The fits.
        names: One a feature. The default is the fitted frame's columns.
        ax: Where to draw. The default is a new figure.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> ax = coefficient_path(path(X, y, l2="auto", n_penalties=5), names=["dose"])
    """
    if result is None:
        penalties, result = _carried_grid(penalties), cast(jl.Result, penalties)
    if not hasattr(result, "status"):
        raise ValueError(
            "A cross-validation holds a path for each fold, and none of all the rows. Call "
            "jaxlogit.path with its penalties, and draw that."
        )
    if np.ndim(result.status) != 1:
        raise ValueError(
            "result must have one leading axis, over the penalties, as path's has. "
            f"Its lanes have shape {np.shape(result.status)}."
        )
    grid, order = _ascending(penalties, len(result.status))
    coef = np.atleast_3d(np.asarray(result.params.coef, float))[order]
    names = result.params.feature_names if names is None else names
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
        line = ax.plot(grid, coef[:, j], color=f"C{rank if rank < 7 else rank + 1}")[0]
        line.set(**_named(str(titles[j])))
    if len(ranked) > _NAMED_FEATURES:
        rest = coef[:, ranked[_NAMED_FEATURES:]].reshape(len(grid), -1)
        ax.plot(grid, rest, color="0.75", linewidth=0.6, zorder=1)
    ax.axhline(0, **_GUIDE)
    _legend(ax, loc="upper right", fontsize="x-small", ncols=2)
    return ax


def validation_curve(
    penalties: ArrayLike | jl.CrossValidation,
    cv: jl.CrossValidation | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """The mean held-out score against the penalty, from what `cross_validate` returns.

    Folds count by `cv.fold_weights`, as they did in the choice. The band is one standard error to
    either side, and vertical lines mark `cv.best` and `cv.best_1se`. A penalty with a failed fold
    leaves a gap, marked with a cross.

    Args:
        penalties: One number for each row of `cv.scores`; or `cv` alone, if it carries its `grid`.
        cv: The scores.
        ax: Where to draw. The default is a new figure.

    >>> X, y = np.linspace(0, 1, 60)[:, None], np.arange(60) % 3 == 0
    >>> ax = validation_curve(cross_validate(X, y, l2=[1.0, 0.1]))
    """
    if cv is None:
        penalties, cv = _carried_grid(penalties), cast(jl.CrossValidation, penalties)
    scores = np.asarray(cv.scores, float)
    if scores.ndim != 2:
        raise ValueError(
            f"cv.scores must have shape (grid, folds), not {scores.shape}. Under `per_label`, draw "
            "`cv.scores.mean(axis=1)` against the grid, which has a curve for each label."
        )
    grid, order = _ascending(penalties, len(scores))
    scores = np.where(np.isfinite(scores), scores, np.nan)[order]
    given = getattr(cv, "fold_weights", None)
    weights = np.ones(scores.shape[1]) if given is None else np.asarray(given, float)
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
    _legend(ax, fontsize="small")
    return ax


def odds_ratios(table: jl.Inference, *, ax: Axes | None = None) -> Axes:
    """A forest plot of `exp(coef)` and its interval, from `infer` or `jaxlogit.formula.infer`.

    Intercepts and cuts are left out. An interval without an end runs to the edge, and a coefficient
    that has no estimate is named as such.

    Args:
        table: The table of one fit.
        ax: Where to draw. The default is a new figure.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> ax = odds_ratios(infer(X, y, names=["dose"]))
    """
    table = getattr(table, "table", table)
    if not isinstance(table, jl.Inference) or np.ndim(table.level):
        raise TypeError("table must be what infer returns for one fit. Of a batch, pass table[i].")
    labels, features = table._labels, len(table.result.params.coef)
    if labels.ratio is None or not features:
        raise ValueError(f"{labels.title} has no ratios to draw, or no column. Print the table.")
    names = [
        name if label is None else f"{name} ({label})"
        for name in table.names[-features:]
        for label in labels.classes or [None]
    ]
    with np.errstate(over="ignore"):
        ratio, low, high = (
            np.exp(np.asarray(a, float)[-features:].ravel())
            for a in (table.coef, table.lower, table.upper)
        )
    for flag, of_table in [("aliased", table.aliased), ("separated", table.separated)]:
        marked = np.asarray(of_table)[-features:].ravel()
        names = [
            f"{name}: {flag}" if mark else name for name, mark in zip(names, marked, strict=True)
        ]
    seen = np.concatenate([ratio, low, high, [1]])
    seen = seen[(seen > 0) & (seen < np.inf)]
    edges, rows = (seen.min() / 1.5, seen.max() * 1.5), np.arange(len(names))
    ax = _axes(ax)
    ax.hlines(rows, np.clip(low, *edges), np.clip(high, *edges), color="C0")
    ax.plot(ratio, rows, "s", color="C0", ms=5)
    for end, edge, marker in [(low == 0, edges[0], "<"), (high == np.inf, edges[1], ">")]:
        ax.plot(np.full(end.sum(), edge), rows[end], marker, color="C0", clip_on=False)
    ax.axvline(1, **_GUIDE)
    ax.set_yticks(rows, names, **_AS_TEXT)
    title = f"{labels.ratio.replace('_', ' ')}, with its {100 * float(table.level):.6g}% interval"
    ax.set(xscale="log", xlim=edges, ylim=(len(names) - 0.5, -0.5), xlabel=title)
    return ax


def predicted_probability(
    model: "jl.formula.FormulaInference",
    variable: str,
    *,
    at: Mapping[str, Hashable] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean along one variable, with its band, from `jaxlogit.formula.infer`.

    Args:
        model: The fitted formula.
        variable: A column of its data.
        at: Values for the others. The default is their medians or commonest levels.
        ax: Where to draw. The default is a new figure.

    >>> data = pd.DataFrame({"dose": [0.0, 1, 2, 3], "cured": [0, 1, 0, 1]})
    >>> ax = predicted_probability(formula.infer("cured ~ dose", data), "dose")
    """
    if not hasattr(model, "profile_rows"):
        raise TypeError("model must be what jaxlogit.formula.infer returns.")
    rows = model.profile_rows(variable, at)
    found, along = model.predict(rows), rows[variable].tolist()
    is_curve = rows[variable].dtype.kind == "f" and len(along) > 2
    places = along if is_curve else np.arange(len(along))
    curves = [np.atleast_2d(found[name].to_numpy().T) for name in ("mean", "lower", "upper")]
    is_single = len(curves[0]) == 1
    ax, labels = _axes(ax), [""] if is_single else model.classes or []
    for label, mean, low, high in zip(labels, *curves, strict=True):
        (line,) = ax.plot(places, mean, "-" if is_curve else "o", **_named(str(label)))
        if is_curve:
            ax.fill_between(places, low, high, color=line.get_color(), alpha=0.2, lw=0)
        else:
            ax.vlines(places, low, high, color=line.get_color())
    if not is_curve:
        ax.set_xticks(places, list(map(str, along)), **_AS_TEXT)
    if not is_single:
        _legend(ax, fontsize="small")
    ax.set_xlabel(variable, **_AS_TEXT)
    of_event = f" of {model.classes[1]}" if model.classes and is_single else ""
    has_classes = model.result.params.model._has_classes
    quantity = f"probability{of_event}" if has_classes else "mean"
    ax.set_ylabel(f"predicted {quantity}", **_AS_TEXT)
    return ax


def _named(label: str) -> dict[str, Any]:
    return {"label": label, "gid": _NAMED} if label else {}


def _legend(ax: Axes, **options: Any) -> None:
    """Draw a legend of all that is on `ax`. Names are shown literally, even with `$` or `_`."""
    named = [line for line in ax.lines if line.get_gid() == _NAMED]
    others = [handle for handle in ax.get_legend_handles_labels()[0] if handle not in named]
    if not (handles := [*others, *named]):
        return
    legend = ax.legend(handles, [" "] * len(handles), **options)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), **(_AS_TEXT if handle in named else {}))


def _carried_grid(found: object) -> ArrayLike:
    if (grid := getattr(found, "grid", None)) is None:
        raise TypeError("This carries no grid. Pass one number for each penalty before it.")
    return grid


def _rows(values: Numbers) -> np.ndarray:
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
    if scores.ndim > 2 or len(scores) != len(true):
        raise ValueError(
            f"The predictions have lanes, in the shape {scores.shape}. Draw one at a time."
        )
    weights = np.ones(len(true)) if sample_weight is None else _rows(sample_weight)
    # A row of no weight may hold NaN.
    true, scores, weights = (a[weights > 0] for a in (true, scores, weights))
    label = "" if label is None else str(label)
    if scores.ndim == 1:
        return [(label, scores, true == 1, weights)]
    member = true == 1 if true.ndim == 2 else true[:, None] == np.arange(scores.shape[1])
    prefix = f"{label}, " if label else ""
    return [(f"{prefix}class {c}", s, member[:, c], weights) for c, s in enumerate(scores.T)]


def _ascending(penalties: object, lanes: int) -> tuple[np.ndarray, np.ndarray]:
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
