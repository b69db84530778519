"""Fits along a grid of penalties."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.api import fitting
from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.models import Model
from jaxlogit._src.basics.types import Params, Result
from jaxlogit._src.design.sharded import program
from jaxlogit._src.host import conversion, diagnosis, reporting
from jaxlogit._src.optimum.solving import Controls, Settings, null_params
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.sweeps import batches
from jaxlogit._src.sweeps.failures import report_lanes


def prepare_grid(
    X: Any, y: Any, l2: Any, l1: Any, options: dict[str, Any]
) -> tuple[Settings, Inputs, Controls]:
    """As `fitting.prepare`, with penalties that have a leading grid axis."""
    settings, inputs, controls = fitting.prepare(X, y, l1=None if l1 is None else 0.0, **options)
    given = {"l2": 0.0 if l2 is None else l2} | ({} if l1 is None else {"l1": l1})
    grids = {name: conversion.floating(value, name) for name, value in given.items()}
    d = inputs.X.shape[1]
    for name, grid in grids.items():
        if grid.shape[1:] not in ((), (d,)) or grid.size == 0:
            raise ValueError(
                f"`{name}` must be a scalar, (grid,) or (grid, {d}), with at least one value, "
                f"not {grid.shape}."
            )
    lengths = {len(grid) for grid in grids.values() if grid.ndim}
    if len(lengths - {1}) > 1:
        raise ValueError(
            f"`l2` has {len(grids['l2'])} values and `l1` has {len(grids['l1'])}, but they are "
            "paired, not crossed. For every combination, flatten `jnp.meshgrid(l2, l1)`."
        )
    size = max(lengths, default=1)
    grids = {name: jnp.broadcast_to(g, (size, *g.shape[1:])) for name, g in grids.items()}
    return settings, inputs._replace(**grids), controls


def path(X: Any, y: Any, *, l2: Any = 0.0, l1: Any = None, **options: Any) -> Result:
    """One fit for each penalty: a `Result` with a leading grid axis, in the grid's order.

    `l2` and `l1` are each a scalar, `(grid,)` or `(grid, d)`, and are paired, not crossed.
    `options` are `fit`'s other keywords. L2 fits run side by side and share each pass over X;
    L1 fits run from strong to weak, each from the last.

    >>> fits = path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], l1=[1.0, 0.01])
    >>> (fits.params.coef[:, 0] > 0).tolist()
    [False, True]
    """
    settings, inputs, controls = prepare_grid(X, y, l2, l1, options)
    results = fitting.run(_compiled_path, settings, inputs, controls)
    report_lanes(settings, inputs, controls, results.status, X)
    return results


@program
def _compiled_path(settings: Settings, inputs: Inputs, controls: Controls) -> Result:
    inputs = inputs.as_floats()
    if inputs.l1 is not None:
        return batches.warm_started(settings, inputs, controls)
    return batches.side_by_side(
        lambda index: batches.one_fit(settings, batches.at_penalty(inputs, index), controls),
        len(inputs.l2),
        batches.lanes_per_chunk(settings, inputs, controls),
        settings.progress,
    )


def l1_max(
    X: Any,
    y: Any,
    *,
    model: Model | None = None,
    l2: Any = 0.0,
    weights: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Any = None,
) -> Array:
    """The smallest `l1` at which every coefficient is zero: where an L1 path starts.

    It does not depend on `l2`. Invalid input raises, or gives NaN under a transformation.

    >>> float(l1_max([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]))
    0.25
    """
    settings, inputs, _ = fitting.prepare(
        X, y, model=model, l2=l2, l1=1.0, weights=weights, offset=offset,
        fit_intercept=fit_intercept, standardize=standardize, bounds=bounds,
    )  # fmt: skip
    largest = _compiled_l1_max(settings, inputs)
    if reporting.is_concrete(largest, inputs) and not largest > 0:
        diagnosis.check_values(settings.model, inputs, conversion.column_names(X))
        if settings.intercept:
            diagnosis.check_two_classes(settings.model, inputs)
    return largest


@program
def _compiled_l1_max(settings: Settings, inputs: Inputs) -> Array:
    inputs = inputs.as_floats()
    start = null_params(settings, inputs)
    if inputs.offset is not None and settings.intercept:
        alone = Inputs(jnp.zeros((len(inputs.y), 0)), inputs.y, inputs.weights, inputs.offset, 0.0)
        level = batches.one_fit(replace(settings, standardize=False), alone, Controls()).params
        start = Params(start.coef, level.intercept, start.model)
    penalized = inputs.standardized() if settings.standardize else inputs
    objective = penalized.objective(settings.model, inputs.design(settings.intercept))
    point = objective.evaluate(objective.from_tree(start))
    lower, upper = objective.penalty.box(point.theta)
    pull = jnp.maximum(point.gradient * (lower < 0), -point.gradient * (upper > 0))
    pull = jnp.where((lower > 0) | (upper < 0), jnp.inf, pull)
    features = slice(int(settings.intercept), None)
    needed = pull[features] / along_rows(objective.penalty.l1[features], pull)
    return jnp.where(inputs.valid(settings.model) & point.finite, needed.max(initial=0), jnp.nan)
