"""Running many fits of one X, side by side in chunks or one after another from warm starts."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.api.fitting import fit_once
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if, select, traced_once
from jaxlogit._src.execution.running import with_auto_axes
from jaxlogit._src.host.reports.progress import ProgressBar
from jaxlogit._src.numerics.arrays import arbitrary, divide, float_dtype, pick
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.models.base import n_cuts
from jaxlogit._src.problem.results import Params, Result, Status
from jaxlogit._src.solving.stages.solving import Controls, splits_by_class
from jaxlogit._src.solving.stages.working_set import Screening

T = TypeVar("T")


def lanes_per_chunk(settings: Settings, inputs: Inputs, controls: Controls) -> int:
    """How many fits can run side by side in memory, from a rough count of what each holds."""
    (n, d), k = inputs.X.shape, math.prod(settings.model.logit_shape)
    block = min(n * d, plan.CACHED_CELLS)  # the cells of X that a pass reads at once
    # A search holds a few dozen arrays like the logits, and with its memory of past steps about a
    # hundred like the parameters.
    numbers = 24 * n * k + 100 * d * k
    has_dense_hessian = controls.solver is not None and "few parameters" in controls.solver.needs
    if settings.firth or has_dense_hessian:
        # The Hessian, what its factorization holds, and the weighted blocks that it is summed from.
        numbers += 8 * (d * k) ** 2 + 2 * block * k
    if inputs.penalty is not None or "rows" not in settings.model._supports:
        # Hessian products, and a Hessian of the size that `plan.can_factor_hessian` allows a lane.
        numbers += 16 * n * k + 8 * min(d * k, 256) ** 2
    if settings.standardize:
        numbers += 2 * block  # each lane finds the columns' variances under its own weights
    return plan.lanes_per_chunk(numbers * np.dtype(float_dtype()).itemsize, settings.platform)


def one_fit(settings: Settings, inputs: Inputs, controls: Controls) -> Result:
    """One fit of a sweep, with no progress bar of its own and without the solver's state."""
    result = fit_once(replace(settings, progress=False), inputs, controls)[0]
    return replace(result, solver_state=None)


def over_mesh(settings: Settings, mesh: Mesh | None) -> Settings:
    """The settings for spreading the fits over the devices of `mesh`, if one is given."""
    if mesh is None:
        return settings
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"`mesh` must be a `jax.sharding.Mesh`, not a {type(mesh).__name__}. For all devices, "
            "pass `jax.make_mesh((jax.device_count(),), ('devices',))`."
        )
    return replace(settings, mesh=with_auto_axes(mesh), platform=mesh.devices.flat[0].platform)


def over_lanes(lane: Callable[[Array], T], indices: Array) -> T:
    """Map `lane` over `indices` with `vmap`, or call it directly if there is only one."""
    if len(indices) == 1:
        return jax.tree.map(lambda leaf: leaf[None], lane(indices[0]))
    return jax.vmap(lane)(indices)


def side_by_side(settings: Settings, lane: Callable[[Array], T], count: int, most: int) -> T:
    """Stack `lane(i)` for each `i` below `count`, by `vmap`s of at most `most` lanes a device."""
    mesh = settings.mesh
    devices = 1 if mesh is None else mesh.size
    chunks = plan.ceil_div(count, most * devices)
    size = devices * plan.ceil_div(count, chunks * devices)
    bar = ProgressBar(count, "fit") if settings.progress else None
    on_one_device = partial(over_lanes, lane)

    def chunk(first: Array) -> T:
        # The last chunk is filled with repeats, so that one program serves them all.
        lanes = jnp.minimum(first + jnp.arange(size), count - 1)
        if bar:
            bar.show(first)
        if mesh is None:
            return on_one_device(lanes)
        own = PartitionSpec(mesh.axis_names)
        return jax.shard_map(
            on_one_device, mesh=mesh, in_specs=own, out_specs=own, check_vma=False
        )(lanes)

    stacked = lax.map(chunk, size * jnp.arange(chunks))
    if bar:
        bar.close(jnp.asarray(count))
    return jax.tree.map(lambda a: a.reshape(chunks * size, *a.shape[2:])[:count], stacked)


def map_grids(function: Callable[[Array], AnyArray], inputs: Inputs) -> Inputs:
    """Apply `function` to every array of `inputs` that has a leading grid axis."""
    l1, l2, penalty = jax.tree.map(function, (inputs.l1, inputs.l2, inputs.penalty))
    return inputs._replace(l2=l2, l1=l1, penalty=penalty)


def at_penalty(inputs: Inputs, index: Array) -> Inputs:
    """The problem at one `index` of the grid."""
    return map_grids(lambda grid: pick(grid, index), inputs)


def is_given(inputs: Inputs) -> Array | None:
    """Which values of a padded grid are the user's. None if it is not padded."""
    return None if inputs.unpadded is None else jnp.arange(len(inputs.l2)) < inputs.unpadded[2]


def has_kinks(inputs: Inputs) -> bool:
    """Whether a penalty is not smooth.

    Each fit then has its own active set, and gains more from a warm start than from sharing passes
    over X.
    """
    return inputs.l1 is not None or not (inputs.penalty is None or inputs.penalty.smooth)


def strength(settings: Settings, inputs: Inputs) -> Array:
    """One number for each value of the grid, which orders them from weak to strong."""
    sizes = [p.reshape(len(p), -1).mean(axis=1) for p in (inputs.l2, inputs.l1) if p is not None]
    if inputs.penalty is not None and jax.tree.leaves(inputs.penalty):
        # A `Penalty` counts by its mean value per coefficient at one arbitrary point.
        coef = jnp.asarray(arbitrary((inputs.X.shape[1], *settings.model.logit_shape)))
        values = jax.vmap(lambda penalty: penalty.value(coef))(inputs.penalty)
        sizes.append(jnp.where(jnp.isfinite(values), values, 0) / coef.size)
    return lax.stop_gradient(sum(sizes[1:], sizes[0]))


def _null_params(settings: Settings, inputs: Inputs) -> Params:
    """The parameters of the intercept-only model, which are optimal if there is no offset."""
    objective = lax.stop_gradient(inputs).objective(
        replace(settings, standardize=False, firth=False)
    )
    return objective.params(objective.base_rate())


def _screening(settings: Settings, inputs: Inputs, controls: Controls) -> Screening | None:
    """The columns' statistics, which no penalty changes, if the fits have a use for them."""
    if controls.solver is not None or not has_kinks(inputs):
        return None
    objective = lax.stop_gradient(inputs).objective(settings)
    return None if splits_by_class(objective, None) else Screening.of(objective)


class _Walk(NamedTuple):
    """What a path carries from one penalty to the next."""

    last: Params
    before: Params
    screening: Screening | None


def warm_started(settings: Settings, inputs: Inputs, controls: Controls) -> Result:
    """Fit the grid from strong to weak, starting each fit on the line through the last two."""
    strengths, given = strength(settings, inputs), is_given(inputs)
    # Padding goes last, and is skipped.
    order = jnp.argsort(-strengths if given is None else jnp.where(given, -strengths, np.nan))
    levels = jnp.log(strengths[order])
    strides = jnp.concatenate([jnp.zeros(2), levels[:-1] - levels[1:]])
    # Each start continues the last move, scaled by the ratio of the gaps in log strength. The ratio
    # is at most 1, because the path is not trusted to stay straight for longer.
    onward = jnp.clip(jnp.nan_to_num(divide(strides[1:], strides[:-1])), 0, 1)
    bar = ProgressBar(len(order), "fit") if settings.progress else None

    def visit(walk: _Walk, position: Array) -> tuple[_Walk, Result]:
        if bar:
            bar.show(position)
        # Without a penalty there may be many optima, and the last fit must not pick one.
        is_penalized = strengths[order[position]] > 0
        start = select(is_penalized, _extrapolated(walk.last, walk.before, onward[position]), first)

        def fit_from(start: Params) -> Result:
            state = controls.state if walk.screening is None else walk.screening
            own = at_penalty(inputs, order[position]), controls._replace(init=start, state=state)
            return fit_once(replace(settings, progress=False), *own)[0]

        if given is None:
            result = fit_from(start)
        else:
            traced, blank = traced_once(fit_from, start)
            result = only_if(given[position], lambda: traced(start), blank)
        usable = result.status <= Status.STALLED.value
        last = select(usable, lax.stop_gradient(result.params), walk.last)
        after = _Walk(last, walk.last, walk.screening and result.solver_state)
        return after, replace(result, solver_state=None)

    strongest = at_penalty(inputs, order[0])
    first = floats(controls.init) or _null_params(settings, strongest)
    walk = _Walk(first, first, _screening(settings, strongest, controls))
    results = lax.scan(visit, lax.stop_gradient(walk), jnp.arange(len(order)))[1]
    if bar:
        bar.close(jnp.asarray(len(order)))
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], results)


def _extrapolated(last: Params, before: Params, share: Array) -> Params:
    """Continue the move from `before` to `last`. A coefficient that would cross 0 stops there."""
    coef = last.coef + share * (last.coef - before.coef)
    intercept = last.intercept + share * (last.intercept - before.intercept)
    if n_cuts(last.model):
        intercept = last.intercept  # Extrapolated ordinal cuts could cross.
    return replace(last, coef=jnp.where(coef * last.coef > 0, coef, 0), intercept=intercept)
