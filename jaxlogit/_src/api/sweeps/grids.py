"""The penalties of a sweep: as the user gives them, or chosen from the data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import length_hint
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import (
    AnyArray,
    Bounds,
    ClassWeight,
    Features,
    Grid,
    Labels,
    Numbers,
    Reduction,
)
from jaxlogit._src.api import fitting
from jaxlogit._src.api.sweeps.batches import map_grids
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

T = TypeVar("T")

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
) -> tuple[Settings, Inputs, Controls, AnyArray | None]:  # fmt: skip
    """Check a sweep's arguments, replace "auto" by values, and give all grids one length.

    The inputs' penalties have a leading grid axis. The last result holds the strengths that vary
    along it, if each is one number.
    """
    l2 = 0.0 if l2 is None else l2
    listed = penalty.strength if isinstance(penalty, GroupLasso) else penalty
    for name, value in [("l2", l2), ("l1", l1), ("penalty", listed)]:
        check_size(length_hint(value), MAX_GRID, f"values of `{name}`", _SHORTER_GRID)
    auto_groups = isinstance(penalty, GroupLasso) and _is_auto(penalty.strength, "strength")
    auto_l2, auto_l1 = _is_auto(l2, "l2"), _is_auto(l1, "l1")
    is_auto = auto_groups or auto_l2 or auto_l1
    # An "auto" penalty has a strength of 1 until its grid is found.
    l2, l1 = 1.0 if auto_l2 else l2, 1.0 if auto_l1 else l1
    penalties = _each(replace(cast(GroupLasso, penalty), strength=1.0) if auto_groups else penalty)

    # The other arguments are checked as for one fit. The check for cancelling columns needs a
    # ridge, and assumes a weak one for any grid.
    fitting.check_keywords(keywords)
    settings, inputs, controls = fitting.prepare(
        X, y, l2=ASSUMED_L2, l1=None if l1 is None else 0.0, penalty=penalties[0], **keywords
    )
    inputs = _with_grids(settings.model, inputs, X, l2, l1)
    naming.check_penalties(X, penalty)
    d = inputs.X.shape[1]
    inputs = inputs._replace(penalty=_stacked(inputs.penalty, penalties, d))
    factor = _penalty_factor(X, penalty_factor, d)
    size = _paired_length(
        l2=len(inputs.l2), l1=1 if inputs.l1 is None else len(inputs.l1), penalty=len(penalties)
    )
    grid = _strengths(inputs, len(penalties))
    if is_auto:
        if size > 1 or (auto_groups and (auto_l2 or auto_l1)):
            raise ValueError("With a grid of 'auto', give each of the other penalties one value.")
        size = options.count(count, "n_penalties", 1)
        check_size(size, MAX_GRID, "values in `n_penalties`", _SHORTER_GRID)
    check_lanes(size, settings.model._n_parameters(d), _SHORTER_GRID)

    if auto_l2 and auto_l1:
        ratio = _ratio(l1_ratio)
        inputs = inputs._replace(l1=ratio * cast(Array, inputs.l1), l2=(1 - ratio) * inputs.l2)
    elif l1_ratio is not None:
        raise ValueError(
            "`l1_ratio` splits one grid between `l1='auto'` and `l2='auto'`. Pass both."
        )
    if factor is not None:
        inputs = _times_factor(inputs, factor)
    if is_auto:
        find_ends = _group_ends if auto_groups else _lasso_ends if auto_l1 else _ridge_ends
        one = map_grids(lambda a: a[0], inputs)
        if auto_l2 and auto_l1:  # the lasso alone decides where an elastic net's grid starts
            one = one._replace(l2=0 * one.l2)
        grid = _automatic_grid(settings, one, controls, X, find_ends, size)
        inputs = inputs._replace(
            l2=_along(grid, inputs.l2) if auto_l2 else inputs.l2,
            l1=_along(grid, inputs.l1) if auto_l1 else inputs.l1,
            penalty=_along(grid, inputs.penalty) if auto_groups else inputs.penalty,
        )
    inputs = map_grids(lambda a: library_of(a).broadcast_to(a, (size, *a.shape[1:])), inputs)
    return settings, inputs, controls, grid


def carried_grid(grid: AnyArray | None, inputs: Inputs, beside: Array) -> dict[str, Any]:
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


def _with_grids(model: Model, inputs: Inputs, X: Features, l2: Grid, l1: Grid | None) -> Inputs:
    """The `inputs`, with the user's `l2` and `l1` as arrays that have a leading grid axis."""
    d = inputs.X.shape[1]
    shape = (d, *model._class_axis)
    l2, l1 = _by_labels(X, l2, "l2", d), _by_labels(X, l1, "l1", d)
    inputs = inputs._replace(
        l2=_as_grid(l2, "l2", shape), l1=None if l1 is None else _as_grid(l1, "l1", shape)
    )
    naming.check_grids(X, l2=l2, l1=l1)
    return inputs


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
    grid = conversion.floating(value, name, frames.FOR_STRENGTHS)
    if grid.shape[1:] not in ((), shape[:1], shape) or grid.size == 0:
        raise ValueError(
            f"`{name}` must be a scalar, (grid,) or (grid, {shape[0]}), with at least one value, "
            f"not {grid.shape}."
        )
    return grid if grid.ndim else grid[None]


def _stacked(first: Penalty | None, penalties: list[Penalty | None], d: int) -> Penalty | None:
    """The penalties as one pytree like `first`, whose arrays have a leading grid axis."""
    for penalty in penalties:
        if isinstance(penalty, Penalty):
            penalty.check(d)
    if len({jax.tree.structure(penalty) for penalty in penalties}) > 1:
        raise ValueError(
            "The penalties of a grid must be of one class, and differ only in fields that hold "
            "floats. Fit the others in a loop."
        )
    each = (jax.tree.leaves(conversion.with_arrays(penalty)) for penalty in penalties)
    stacked = [library_of(*leaves).stack(leaves) for leaves in zip(*each, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(first), stacked)


def _paired_length(**lengths: int) -> int:
    """The length that the grids share. One of length 1 goes with any other."""
    longest = max(lengths, key=lengths.__getitem__)
    for name, length in lengths.items():
        if length not in (1, lengths[longest]):
            first, second = sorted([name, longest], key=list(lengths).index)
            raise ValueError(
                f"`{first}` has {lengths[first]} values and `{second}` has {lengths[second]}, but "
                "they are paired, not crossed. For every combination, flatten "
                "`jnp.meshgrid(l2, l1)`."
            )
    return lengths[longest]


def _strengths(inputs: Inputs, n_listed: int) -> AnyArray | None:
    """The values that vary along the grid, for a plot's axis; None unless each is one number."""
    if inputs.penalty is not None and n_listed > 1:
        leaves = jax.tree.leaves(inputs.penalty)
    elif inputs.l1 is not None and len(inputs.l1) >= len(inputs.l2):
        leaves = [inputs.l1]
    else:
        leaves = [inputs.l2]
    return leaves[0] if len(leaves) == 1 and leaves[0].ndim == 1 else None


def _ratio(l1_ratio: Numbers | None) -> Array:
    ratio = options.amount(0.5 if l1_ratio is None else l1_ratio, "l1_ratio")
    if is_concrete(ratio) and not 0 < ratio <= 1:
        raise ValueError(f"`l1_ratio` is {ratio}. Use a share above 0, or `l2='auto'` alone.")
    return ratio


def _penalty_factor(X: Features, given: Numbers | None, d: int) -> Array | None:
    if given is None:
        return None
    given = naming.by_label(given, frames.column_labels(X))
    naming.check_per_feature(X, None, penalty_factor=given)
    factor = conversion.per_feature(given, "penalty_factor", d) + np.zeros(d, np.float32)
    if is_readable(factor) and not (np.isfinite(factor).all() and np.min(factor) >= 0):
        raise ValueError(
            "`penalty_factor` must be finite, and zero or more. Drop excluded columns."
        )
    return factor


def _times_factor(inputs: Inputs, factor: Array) -> Inputs:
    """Multiply the grids of `l2` and `l1` by each feature's `factor`."""
    has_no_net = inputs.l1 is None and is_readable(inputs.l2) and not np.any(inputs.l2)
    if inputs.penalty is not None and has_no_net:
        raise ValueError(FACTOR_IS_IDLE)

    def by_feature(grid: Array) -> Array:
        grid = grid[:, None] if grid.ndim == 1 else grid
        return grid * along_rows(factor[None], grid)

    l2, l1 = jax.tree.map(by_feature, (inputs.l2, inputs.l1))
    return inputs._replace(l2=l2, l1=l1)


def _along(grid: AnyArray, unit: T) -> T:
    """A penalty of `unit` strength, times each value of the `grid`."""
    return jax.tree.map(lambda a: along_rows(grid, a) * a, unit)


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

    It is `max(|gradient| / penalty_factor)` at the fit without those coefficients; in the simplest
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
        inputs = inputs._replace(l1=_penalty_factor(X, penalty_factor, inputs.X.shape[1]))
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
        restricted = replace(settings, penalizes_all=False, history=False, progress=False)
        result = fitting.fit_once(restricted, held, Controls())[0]
        theta, found = objective.from_tree(result.params), result.status <= Status.STALLED.value
    point = objective.evaluate(theta)
    return objective, point, found & point.finite


def _features(objective: Objective, inputs: Inputs, a: Array) -> Array:
    """The rows of `a` that belong to the columns of X, without those of intercepts."""
    return a[objective.design.first_feature :][: inputs.X.shape[1]]


def _l1_max(settings: Settings, inputs: Inputs, _: Controls) -> Array:
    """The smallest `l1` at which the KKT conditions hold with all penalized coefficients zero."""
    assert inputs.l1 is not None
    free = by_row(floats(inputs.l1)) == 0 if np.ndim(inputs.l1) else None
    objective, point, found = _at_top(settings, inputs, free)
    (lower, upper), l1 = objective.penalty.box(point.theta), objective.penalty.l1
    assert l1 is not None
    # No penalty holds a coefficient at zero if its bounds exclude zero.
    pull = jnp.where((lower > 0) | (upper < 0), np.inf, objective.penalty.pull(point.gradient))
    needed = _features(objective, inputs, divide(pull, along_rows(l1, pull)))
    return jnp.where(found, needed.max(initial=0), np.nan)


def _automatic_grid(
    settings: Settings, inputs: Inputs, controls: Controls, X: Features,
    find_ends: Callable[[Settings, Inputs, Controls], tuple[Array, Array]], size: int,
) -> Array:  # fmt: skip
    """The values of an "auto" grid, evenly spaced in the logarithm from strong to weak.

    `find_ends` gives the strongest penalty, and the weakest as a share of that.
    """
    ends = Job.of(settings, inputs, controls).run(_constant_ends, Static(find_ends))
    top, span = jax.device_get(ends) if is_concrete(ends) else ends
    with np.errstate(all="ignore"):
        grid = top * span ** np.linspace(0, 1, size, dtype=top.dtype)
    _check_top(settings, inputs, X, grid[0], must_be_positive=True)
    return grid


def _constant_ends(
    settings: Settings, inputs: Inputs, controls: Controls, find_ends: Static
) -> tuple[Array, Array]:
    """A grid has no derivative, and is the same for every solver."""
    settings, inputs = lax.stop_gradient((replace(settings, own_units=False), inputs))
    top, span = find_ends.value(settings, inputs, controls)
    return as_float(top), as_float(span)


def _own_shape(inputs: Inputs) -> tuple[int, int] | Array:
    return inputs.X.shape if inputs.unpadded is None else inputs.unpadded[:2]


def _glmnet_span(inputs: Inputs) -> Array:
    n, d = _own_shape(inputs)
    return jnp.where(n > d, _SPAN_IF_TALL, _SPAN_IF_WIDE)


def _lasso_ends(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Array, Array]:
    span = _glmnet_span(inputs)
    return _l1_max(settings, inputs, controls), span


def _group_ends(settings: Settings, inputs: Inputs, _: Controls) -> tuple[Array, Array]:
    assert isinstance(inputs.penalty, GroupLasso)
    span = _glmnet_span(inputs)
    objective, point, found = _at_top(settings, inputs, None)
    slope = objective.penalty.subgradient(point.theta, point.gradient)[0]
    slope = _features(objective, inputs, slope) / along_rows(objective.terms[0].unit, slope)
    slope = objective.in_users_units(slope)
    # The factor is just large enough that rounding lets no group become active.
    return jnp.where(found, 1.0001 * inputs.penalty.relative_norms(slope).max(), np.nan), span


def _ridge_ends(settings: Settings, inputs: Inputs, _: Controls) -> tuple[Array, Array]:
    n, d = _own_shape(inputs)
    objective, point, found = _at_top(replace(settings, firth=False), inputs, None)
    total, first, second = objective.moments_at(point)
    spread = second - divide(first**2, total) if settings.intercept else second
    each = _features(
        objective, inputs, by_row(divide(spread, along_rows(objective.penalty.l2, spread)))
    )
    # From ten rows a column, even the columns in small units have effects that can be estimated.
    # The median then keeps the largest columns from setting the weak end.
    middle = jnp.nanmedian(jnp.where(each > 0, each, np.nan))
    typical = jnp.where(n > 10 * d, middle, each.sum() / d)
    top = jnp.where(found, _STRONGEST_RIDGE * each.sum(), np.nan)
    return top, _WEAKEST_RIDGE * typical * d / n / top
