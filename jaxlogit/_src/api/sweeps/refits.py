"""Lanes whose rows leave a coefficient undetermined, as when a resample misses a rare column.

Such a problem has many optima, and the one that a solver ends at depends on its start and on its
preconditioner. Both can come from rows that the lane lacks, so it is fitted again on its own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxlogit._src.api.sweeps import batches
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.host.inputs.options import is_known_zero
from jaxlogit._src.numerics.arrays import FALSE, along_rows, as_float, diagonal_of, pick
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.numerics.matrices.whitening import whitening
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.results import Result
from jaxlogit._src.solving.stages.methods import takes_whole_hessian
from jaxlogit._src.solving.stages.solving import Controls

T = TypeVar("T")

_CANCELLED = 1e-5
"""Columns count as collinear if they cancel to this share, some ten times the solver's limit."""
_AT_ONCE = 32
"""How many lanes are refitted together. So few use Newton's method if a single fit does, and
therefore end at the same optimum."""


def without_start(settings: Settings, inputs: Inputs, controls: Controls) -> Controls:
    """The controls for fits to some of the rows, without an `init` that may have seen them all.

    `init` is kept if the answer depends on it: the objective may have several local optima, or the
    user asked for a solver's own steps from there.
    """
    is_convex = settings.model.convex and (inputs.penalty is None or inputs.penalty.convex)
    if not is_convex or settings.firth or settings.own_units or is_known_zero(controls.tol):
        return controls
    return controls._replace(init=None)


def fit_lanes(
    settings: Settings, given: Inputs, staged: Inputs, controls: Controls, vary: Partial, count: int
) -> Result:
    """For each `i` below `count`, what `fit` gives for `vary(staged, i)`, found side by side."""
    most = batches.lanes_per_chunk(settings, given, controls)
    first = vary(staged, jnp.asarray(0))
    tests = _may_differ(settings, first, controls, min(most, count))

    def lane(index: Array) -> tuple[Result, Array]:
        own = vary(staged, index)
        undetermined = _is_undetermined(settings, staged, own) if tests else FALSE
        return batches.one_fit(settings, own, controls), jnp.asarray(undetermined)

    results, undetermined = batches.side_by_side(settings, lane, count, most)
    if not tests:
        return results
    if controls.tol is not None:
        undetermined &= controls.tol != 0
    cold = controls._replace(init=None, state=None)
    alone = Partial(_alone, replace(settings, mesh=None), given.X, staged, cold, vary)
    at_once = min(count, _AT_ONCE) if _takes_newton(settings, first, _AT_ONCE) else 1
    refitted = where_wanted(alone, undetermined, results, count, at_once)

    def with_derivative(value: Array, lane: Array) -> Array:
        if not jnp.issubdtype(lane.dtype, jnp.floating):
            return value
        return value + jnp.where(jnp.isfinite(lane), lane - lax.stop_gradient(lane), 0)

    # What the rows do determine has the same derivative at every optimum.
    return jax.tree.map(with_derivative, refitted, results)


def _takes_newton(settings: Settings, inputs: Inputs, lanes: int) -> bool:
    return takes_whole_hessian(inputs.objective(settings), Lanes(lanes, lanes))


def _may_differ(settings: Settings, inputs: Inputs, controls: Controls, lanes: int) -> bool:
    """Whether a lane could end at another optimum than a single fit, and that can be tested."""
    design = inputs.X
    is_small = plan.takes_newton_steps(design.n_rows, design.width)
    has_gram = design.matrix.has_blocks and plan.can_factor_hessian(0, design.width, True, True)
    if settings.penalizes_all or not (is_small or has_gram):
        return False
    if controls.init is not None or controls.solver is not None:
        return controls.init is not None
    return not _takes_newton(settings, inputs, lanes)


def _is_undetermined(settings: Settings, whole: Inputs, own: Inputs) -> Array:
    """Whether the columns without a penalty are collinear in the rows that have weight."""
    objective = lax.stop_gradient(own).objective(replace(settings, firth=False))
    free = objective.unpenalized[: whole.X.width]
    arguments = whole, settings, own.summarized(settings.model)[0].weights, free
    test = partial(call, _has_aliased_columns, *arguments, like=FALSE)
    return only_if(free[int(settings.intercept) :].any(), test, FALSE)


def _has_aliased_columns(
    _: Lanes, whole: Inputs, settings: Settings, shares: Array, free: Array
) -> Array:
    def in_rows(design: Design, shares: Array) -> Array:
        def for_label(shares: Array) -> Array:
            gram, first = partial(design.gram, shares), design.gram(shares)
            basis = whitening(gram, as_float(~free), first, _CANCELLED**2 * diagonal_of(first))
            return (diagonal_of(basis.vectors) == 0).any()

        return for_label(shares) if shares.ndim == 1 else lax.map(for_label, shares.T).any()

    design = settings.model._visible(whole.X, whole.y, whole.summarized(settings.model)[0].weights)
    # Columns that are independent in a sample of the rows are so in all. A few rows a column show
    # that for most designs, at a fraction of the cost.
    few = 4 * design.width + 64
    if design.n_rows < 2 * few or not design.matrix.can_take_rows:
        return in_rows(design, shares)
    rows = np.random.default_rng(0).choice(design.n_rows, few, replace=False)
    suspect = in_rows(design.take(rows), pick(shares, rows))
    return only_if(suspect, partial(in_rows, design, shares), FALSE)


def _alone(
    settings: Settings, X: object, staged: Inputs, controls: Controls, vary: Partial, index: Array
) -> Result:
    # As in `fit`, the columns are shifted and scaled by the lane's own rows.
    settings = replace(settings, sound_rows=False)
    return batches.one_fit(settings, vary(staged, index)._replace(X=X), controls)


def where_wanted(function: Partial, wanted: Array, otherwise: T, most: int, at_once: int = 1) -> T:
    """Replace lane `i` of `otherwise` by `function(i)` wherever `wanted`, in up to `most` lanes.

    The result has no derivative. A plain call in which no lane is wanted never traces `function`.
    """
    sizes, otherwise = Static((most, at_once)), lax.stop_gradient(otherwise)
    each = partial(call, _in_primitive, function, wanted, otherwise, sizes, like=otherwise)
    return only_if(wanted.any(), each, otherwise)


def _in_primitive(_: Lanes, function: Partial, wanted: Array, otherwise: T, sizes: Static) -> T:
    return each_wanted(function, wanted, otherwise, *sizes.value)


def each_wanted(
    function: Callable[[Array], T], wanted: Array, otherwise: T, most: int, at_once: int = 1,
    checkpoints: bool = False,
) -> T:  # fmt: skip
    """The loop of `where_wanted`. With `checkpoints`, reverse mode stores no X for each lane."""
    order = jnp.pad(jnp.argsort(~wanted)[:most], (0, -most % at_once), mode="edge")

    def chunk(lanes: Array) -> T:
        before = jax.tree.map(lambda a: a[lanes], otherwise)
        return only_if(wanted[lanes].any(), partial(batches.over_lanes, function, lanes), before)

    def merged(found: Array, before: Array) -> Array:
        after = before.at[order].set(found.reshape(len(order), *before.shape[1:]))
        return jnp.where(along_rows(wanted, before), after, before)

    found = lax.map(jax.checkpoint(chunk) if checkpoints else chunk, order.reshape(-1, at_once))
    return jax.tree.map(merged, found, otherwise)
