"""The penalties of a sweep: as the user gives them, or chosen from the data."""

from collections.abc import Sequence
from dataclasses import replace
from operator import length_hint
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import Bounds, ClassWeight, Features, Grid, Labels, Numbers, Reduction
from jaxlogit._src.api import fitting
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import (
    home_of,
    is_concrete,
    is_plain,
    is_readable,
    on_device,
    primals,
)
from jaxlogit._src.host.inputs import conversion, frames, naming, options
from jaxlogit._src.host.inputs.cancellation import ASSUMED_L2
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.limits import MAX_GRID, check_lanes, check_size
from jaxlogit._src.numerics.arrays import along_rows, as_float, by_row, divide, library_of
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.penalties.group_lasso import GroupLasso
from jaxlogit._src.problem.results import Status
from jaxlogit._src.solving.null_model import null_theta
from jaxlogit._src.solving.stages.solving import Controls

_SPAN_IF_TALL, _SPAN_IF_WIDE = 1e-4, 1e-2
"""The ratio of an automatic grid's weakest penalty to its strongest, as in glmnet.

With more columns than rows, a weaker lasso only comes nearer to interpolating the data.
"""

_STRONGEST_RIDGE, _WEAKEST_RIDGE = 10, 1e-3
"""The ends of an automatic ridge grid.

The strongest is this multiple of the Hessian's trace, which leaves at most about a tenth of any
effect. The weakest is this multiple of a typical trace divided by the number of rows.
"""

_SHORTER_GRID = "Use a shorter grid, or sweep it in parts."

FACTOR_IS_IDLE = (
    "`penalty_factor` multiplies `l1` and `l2`, and there is neither; it does not reach a "
    "`Penalty`. Drop it, or write a `Penalty` that weighs the features."
)


def prepare_grid(
    X: Features, y: Numbers, l2: Grid, l1: Grid | None, penalty: Penalty | Sequence[Penalty] | None,
    l1_ratio: Numbers | None, penalty_factor: Numbers | None, count: int, keywords: dict[str, Any],
) -> tuple[Settings, Inputs, Controls, Array | np.ndarray | None]:  # fmt: skip
    """Check a sweep's arguments, replace "auto" by values, and give all grids one length.

    The inputs' penalties have a leading grid axis. The last result is `_strengths` of the grid.
    """
    given = {"l2": 0.0 if l2 is None else l2} | ({} if l1 is None else {"l1": l1})
    listed = penalty.strength if isinstance(penalty, GroupLasso) else penalty
    for name, value in (given | {"penalty": listed}).items():
        check_size(length_hint(value), MAX_GRID, f"values of `{name}`", _SHORTER_GRID)
    by_groups = isinstance(penalty, GroupLasso) and _is_auto(penalty.strength, "strength")
    wanted = [name for name, value in given.items() if _is_auto(value, name)]
    penalties = _each(
        replace(penalty, strength=1.0) if by_groups and isinstance(penalty, GroupLasso) else penalty
    )
    settings, inputs, controls = fitting.prepare(
        X, y, l2=ASSUMED_L2, l1=None if l1 is None else 0.0, penalty=penalties[0], **keywords
    )
    shape, model = (inputs.X.shape[1], *settings.model.logit_shape), settings.model
    given = {name: _by_labels(X, value, name, shape[0]) for name, value in given.items()}
    grids: dict[str, Any] = {
        name: _as_grid(1.0 if name in wanted else value, name, shape[: 1 + bool(model._per_class)])
        for name, value in given.items()
    }
    naming.check_grids(X, **given)
    naming.check_penalties(X, penalty)
    if inputs.penalty is not None:
        grids["penalty"] = _stacked(inputs.penalty, penalties, shape)
    sizes = {name: len(grid) for name, grid in grids.items() if name != "penalty"}
    sizes["penalty"], factor = len(penalties), _factors(X, penalty_factor, shape[0])
    longest = max(sizes, key=sizes.__getitem__)
    for name, size in sizes.items():
        if size not in (1, sizes[longest]):
            first, second = sorted([name, longest], key=list(sizes).index)
            raise ValueError(
                f"`{first}` has {sizes[first]} values and `{second}` has {sizes[second]}, but they "
                "are paired, not crossed. For every combination, flatten `jnp.meshgrid(l2, l1)`."
            )
    size, grid = sizes[longest], _strengths(grids, sizes)
    if wanted or by_groups:
        if size > 1 or (wanted and by_groups):
            raise ValueError("With a grid of 'auto', give each of the other penalties one value.")
        size = options.count(count, "n_penalties", 1)
        check_size(size, MAX_GRID, "values in `n_penalties`", _SHORTER_GRID)
    check_lanes(size, model._n_parameters(shape[0]), _SHORTER_GRID)
    if l1_ratio is not None and len(wanted) < 2:
        raise ValueError(
            "`l1_ratio` splits one grid between `l1='auto'` and `l2='auto'`. Pass both."
        )
    if len(wanted) == 2:
        ratio = _ratio(l1_ratio)
        grids |= {"l1": ratio * grids["l1"], "l2": (1 - ratio) * grids["l2"]}
    if factor is not None:
        has_no_net = l1 is None and is_readable(grids["l2"]) and not np.any(grids["l2"])
        if penalty is not None and has_no_net:
            raise ValueError(FACTOR_IS_IDLE)
        grids |= {name: _by_feature(grids[name], factor) for name in given}
    if wanted or by_groups:
        kind = "groups" if by_groups else wanted[-1]
        one = inputs._replace(**jax.tree.map(lambda a: a[0], grids))
        one = one._replace(l2=0 * one.l2) if len(wanted) == 2 else one
        grid = _spaced(*Job.of(settings, one, controls).run(_ends_of_grid, Static(kind)), size)
        _check_top(settings, one, X, grid[0], must_be_positive=True)
        for name in wanted or ["penalty"]:
            grids[name] = jax.tree.map(lambda a: along_rows(grid, a) * a, grids[name])
    grids = jax.tree.map(lambda a: library_of(a).broadcast_to(a, (size, *a.shape[1:])), grids)
    return settings, inputs._replace(**grids), controls, grid


def carried_grid(grid: Array | np.ndarray | None, inputs: Inputs, beside: Array) -> dict[str, Any]:
    """The `grid`, `l2` and `l1` fields of a result, on the same device as `beside`."""
    fields = {"grid": grid, "l2": inputs.l2, "l1": inputs.l1}
    return on_device(fields, home_of(beside) if is_plain(beside, fields) else None)


def _is_auto(value: object, name: str) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"`{name}` must be numbers or 'auto', not {value!r}.")
    return isinstance(value, str)


def _each(penalty: object) -> list[Any]:
    """The penalty of each fit as a list, whether one was given, several, or a grid in one."""
    several = penalty.grid() if isinstance(penalty, Penalty) else penalty
    if isinstance(several, list | tuple) and not several:
        raise ValueError("`penalty` is an empty grid. Give at least one value.")
    return list(several) if isinstance(several, list | tuple) else [penalty]


def _by_labels(X: Features, value: Any, name: str, d: int) -> Any:
    """Read a series indexed by the columns of `X` as one fit, with a penalty for each feature."""
    index, features = frames.row_index(value), conversion.column_names(X)
    if index is None or (features and conversion.column_names(value) == features):
        return value
    labels = [str(label) for label in index]
    matches = sorted(labels) == sorted(set(features or ()))
    # The index 0, 1, 2, ... is also a series's default, so it need not name the columns.
    if matches and value.ndim == 1 and (d == 1 or not frames.are_positions(tuple(index))):
        return naming.by_label(value, frames.column_labels(X)).to_numpy()[None]
    names = {label for label in index if isinstance(label, str)}
    if matches or (names & set(features) if features else len(names) == d):
        raise ValueError(
            f"The index of `{name}`, {labels[:8]}, may name features or fits. For a penalty on "
            "each feature, index a series by all the column names of `X`, or pass an array of "
            f"shape (1, {d}). For a fit at each of its rows, pass `{name}.to_numpy()`."
        )
    return value


def _as_grid(value: Grid, name: str, shape: tuple[int, ...]) -> Array:
    grid = conversion.floating(value, name)
    if grid.shape[1:] not in ((), shape[:1], shape) or grid.size == 0:
        raise ValueError(
            f"`{name}` must be a scalar, (grid,) or (grid, {shape[0]}), with at least one value, "
            f"not {grid.shape}."
        )
    return grid if grid.ndim else grid[None]


def _stacked(first: Penalty, penalties: list[Penalty], shape: tuple[int, ...]) -> Penalty:
    """The penalties as one pytree like `first`, whose arrays have a leading grid axis."""
    for penalty in penalties:
        if isinstance(penalty, Penalty):
            penalty.check(shape[0])
    if len({jax.tree.structure(penalty) for penalty in penalties}) > 1:
        raise ValueError(
            "The penalties of a grid must be of one class, and differ only in fields that hold "
            "floats. Fit the others in a loop."
        )
    each = (jax.tree.leaves(conversion.with_arrays(penalty)) for penalty in penalties)
    stacked = [library_of(*leaves).stack(leaves) for leaves in zip(*each, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(first), stacked)


def _strengths(grids: dict[str, Any], sizes: dict[str, int]) -> Array | np.ndarray | None:
    """The values that vary along the grid, for a plot's axis; None unless each is one number."""
    varying = [name for name in ("penalty", "l1", "l2") if sizes.get(name, 1) > 1] or ["l1", "l2"]
    leaves = jax.tree.leaves(next(grids[name] for name in varying if name in grids))
    return leaves[0] if len(leaves) == 1 and leaves[0].ndim == 1 else None


def _ratio(l1_ratio: Numbers | None) -> Array:
    ratio = options.amount(0.5 if l1_ratio is None else l1_ratio, "l1_ratio")
    if is_concrete(ratio) and not 0 < ratio <= 1:
        raise ValueError(f"`l1_ratio` is {ratio}. Use a share above 0, or `l2='auto'` alone.")
    return ratio


def _factors(X: Features, given: Numbers | None, d: int) -> Array | None:
    if given is None:
        return None
    given = naming.by_label(given, features := frames.column_labels(X))
    naming.check_per_feature("X", features, penalty_factor=given)
    factor = conversion.per_feature(given, "penalty_factor", d) + np.zeros(d, np.float32)
    if is_readable(factor) and not (np.isfinite(factor).all() and np.min(factor) >= 0):
        raise ValueError(
            "`penalty_factor` must be finite, and zero or more. Drop excluded columns."
        )
    return factor


def _by_feature(grid: Array, factor: Array) -> Array:
    grid = grid[:, None] if grid.ndim == 1 else grid
    return grid * along_rows(factor[None], grid)


def l1_max(
    X: Features,
    y: Numbers,
    *,
    model: Model | None = None,
    l2: Numbers = 0.0,
    intercept_l2: Numbers = 0.0,
    penalty_factor: Numbers | None = None,
    reduction: Reduction = "mean",
    weights: Numbers | None = None,
    class_weight: ClassWeight | None = None,
    offset: Numbers | None = None,
    strata: Labels | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Bounds | None = None,
) -> Array:
    """The smallest `l1` at which every penalized coefficient is zero: where an L1 path starts.

    It is `max(|gradient| / penalty_factor)` at the fit without those coefficients; in the plainest
    case, `max(|X.T @ (y - mean(y))|) / n`. Invalid input raises, or gives NaN under a
    transformation.

    Args:
        X, y, model, weights, class_weight, offset, strata, fit_intercept, standardize, bounds: As
            in `fit`. Pass those of the path.
        reduction: As in `fit`. Under "sum" the result is `sum(w)` times as large.
        l2, intercept_l2: The ridge on the columns that are fitted first, and on the intercept.
        penalty_factor: One a feature: the penalty is `l1 * penalty_factor`. Columns whose factor is
            zero are fitted first.

    >>> float(l1_max([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]))
    0.25
    """
    settings, inputs, controls = fitting.prepare(
        X, y, model=model, l2=l2, l1=1.0, weights=weights, class_weight=class_weight, offset=offset,
        strata=strata, fit_intercept=fit_intercept, standardize=standardize, bounds=bounds,
        intercept_l2=intercept_l2, reduction=reduction,
    )  # fmt: skip
    if penalty_factor is not None:
        inputs = inputs._replace(l1=_factors(X, penalty_factor, inputs.X.shape[1]))
    largest = Job.of(settings, inputs, controls).run(_l1_max)
    _check_top(settings, inputs, X, largest)
    return largest


def _check_top(
    settings: Settings, inputs: Inputs, X: Features, top: Array, must_be_positive: bool = False
) -> None:
    """Raise an error that names the cause if `top`, the strongest penalty, cannot be used."""
    settings, inputs, top = primals((settings, inputs, top))
    if not is_readable(top, inputs) or 0 < float(top) < np.inf:
        return
    diagnosis.check_values(settings.model, inputs, conversion.column_names(X))
    if settings.intercept:
        diagnosis.check_two_classes(settings.model, inputs)
    if must_be_positive:
        raise ValueError(
            "The data gives no grid: no penalized column has an effect, the unpenalized ones "
            "separate it, or `bounds` exclude zero. Pass the grid's values in place of 'auto'."
        )
    if np.isnan(top):
        raise ValueError(
            "The columns without a penalty have no optimum, as when they separate the data. Give "
            "them a `penalty_factor`, or `l2`."
        )


def _at_top(
    settings: Settings, inputs: Inputs, free: Array | None
) -> tuple[Objective, Point, Array]:
    """Fit only the intercept and the `free` features, as at the strongest penalty of a path.

    Returns the objective, its value and gradient there, and whether that optimum was found.
    """
    inputs = inputs.staged(settings)
    objective = inputs.objective(settings)
    if free is None:
        theta, found = null_theta(settings, inputs, objective), objective.summary.valid
    else:
        lower = -np.inf if inputs.lower is None else inputs.lower
        upper = np.inf if inputs.upper is None else inputs.upper
        held = inputs._replace(
            l1=None, lower=jnp.where(free, lower, 0), upper=jnp.where(free, upper, 0), penalty=None
        )
        plain = replace(settings, penalizes_all=False, history=False, progress=False)
        result = fitting.fit_once(plain, held, Controls())[0]
        theta, found = objective.from_tree(result.params), result.status <= Status.STALLED.value
    point = objective.evaluate(theta)
    return objective, point, found & point.finite


def _features(objective: Objective, inputs: Inputs, a: Array) -> Array:
    """The rows of `a` that belong to the columns of X, without those of intercepts."""
    return a[int(objective.design.intercept) :][: inputs.X.shape[1]]


def _l1_max(settings: Settings, inputs: Inputs, _: Controls) -> Array:
    """The smallest `l1` at which the KKT conditions hold with all penalized coefficients zero."""
    assert inputs.l1 is not None
    free = by_row(floats(inputs.l1)) == 0 if np.ndim(inputs.l1) else None
    objective, point, found = _at_top(settings, inputs, free)
    (lower, upper), l1 = objective.penalty.box(point.theta), objective.penalty.l1
    assert l1 is not None
    descent = jnp.maximum(point.gradient * (lower < 0), -point.gradient * (upper > 0))
    descent = jnp.where((lower > 0) | (upper < 0), np.inf, descent)
    needed = _features(objective, inputs, divide(descent, along_rows(l1, descent)))
    return jnp.where(found, needed.max(initial=0), np.nan)


def _spaced(top: Array, span: Array, size: int) -> Array:
    """The values of an "auto" grid, evenly spaced in the logarithm from strong to weak."""
    top, span = jax.device_get((top, span)) if is_concrete(top, span) else (top, span)
    with np.errstate(all="ignore"):
        return top * span ** np.linspace(0, 1, size, dtype=top.dtype)


def _ends_of_grid(
    settings: Settings, inputs: Inputs, controls: Controls, how: Static
) -> tuple[Array, Array]:
    """The strongest penalty of an "auto" grid, and the weakest as a share of that."""
    kind, (n, d) = how.value, inputs.X.shape if inputs.unpadded is None else inputs.unpadded[:2]
    settings, inputs = lax.stop_gradient((replace(settings, own_units=False), inputs))
    span = jnp.where(n > d, _SPAN_IF_TALL, _SPAN_IF_WIDE)
    if kind == "l1":
        top = _l1_max(settings, inputs, controls)
    elif kind == "groups":
        assert isinstance(inputs.penalty, GroupLasso)
        objective, point, found = _at_top(settings, inputs, None)
        slope = objective.penalty.subgradient(point.theta, point.gradient)[0]
        slope = _features(objective, inputs, slope) / along_rows(objective.terms[0].unit, slope)
        slope = objective.in_users_units(slope)
        # The factor is just large enough that rounding lets no group become active.
        top = jnp.where(found, 1.0001 * inputs.penalty.relative_norms(slope).max(), np.nan)
    else:
        objective, point, found = _at_top(replace(settings, firth=False), inputs, None)
        total, first, second = objective.moments_at(point)
        spread = second - settings.intercept * divide(first**2, total)
        each = _features(
            objective, inputs, by_row(divide(spread, along_rows(objective.penalty.l2, spread)))
        )
        # With many rows, even the columns in small units have effects that can be estimated. The
        # median then keeps the largest columns from setting the weak end.
        middle = jnp.nanmedian(jnp.where(each > 0, each, np.nan))
        typical = jnp.where(n > 10 * d, middle, each.sum() / d)
        top = jnp.where(found, _STRONGEST_RIDGE * each.sum(), np.nan)
        span = _WEAKEST_RIDGE * typical * d / n / top
    return as_float(top), as_float(span)
