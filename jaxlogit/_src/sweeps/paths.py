"""Fits along a grid of penalties."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxlogit._src.api import fitting
from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.models import Model
from jaxlogit._src.basics.types import Result
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host import conversion, diagnosis, naming
from jaxlogit._src.optimum.null_model import null_theta
from jaxlogit._src.optimum.solving import Controls
from jaxlogit._src.problem.inputs import Inputs, Settings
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
    naming.check_grids(X, **given)
    lengths = {len(grid) for grid in grids.values() if grid.ndim}
    if len(lengths - {1}) > 1:
        raise ValueError(
            f"`l2` has {len(grids['l2'])} values and `l1` has {len(grids['l1'])}, but they are "
            "paired, not crossed. For every combination, flatten `jnp.meshgrid(l2, l1)`."
        )
    size = max(lengths, default=1)
    for name, grid in grids.items():
        library = np if isinstance(grid, np.ndarray) else jnp
        grids[name] = library.broadcast_to(grid, (size, *grid.shape[1:]))
    return settings, inputs._replace(**grids), controls


def path(
    X: Any, y: Any, *, l2: Any = 0.0, l1: Any = None, mesh: Mesh | None = None, **options: Any
) -> Result:
    """One fit for each penalty: a `Result` with a leading grid axis, in the grid's order.

    `l2` and `l1` are each a scalar, `(grid,)` or `(grid, d)`, and are paired, not crossed.
    `options` are `fit`'s other keywords. L2 fits run side by side and share each pass over X;
    a `mesh` spreads them over its devices. L1 fits run from strong to weak, each from the last, so
    they use one device.

    >>> fits = path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], l1=[1.0, 0.01])
    >>> (fits.params.coef[:, 0] > 0).tolist()
    [False, True]
    """
    settings, inputs, controls = prepare_grid(X, y, l2, l1, options)
    settings = batches.over_mesh(settings, mesh if l1 is None else None)
    results = fitting.run(_path, settings, inputs, controls)
    report_lanes(settings, inputs, controls, results, X)
    return naming.attach(results, naming.of_data(X, y))


def _path(settings: Settings, inputs: Inputs, controls: Controls) -> Result:
    inputs = inputs.staged(settings, lanes=len(inputs.l2) if inputs.l1 is None else 1)
    most = batches.lanes_per_chunk(settings, inputs, controls)
    # Fits that are too large to share a pass can at least start from one another.
    alone = most == 1 and settings.mesh is None and controls.solver is None and not settings.history
    if inputs.l1 is not None or alone:
        return batches.warm_started(settings, inputs, controls)
    return batches.side_by_side(
        settings,
        lambda index: batches.one_fit(settings, batches.at_penalty(inputs, index), controls),
        len(inputs.l2),
        most,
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
    settings, inputs, controls = fitting.prepare(
        X, y, model=model, l2=l2, l1=1.0, weights=weights, offset=offset,
        fit_intercept=fit_intercept, standardize=standardize, bounds=bounds,
    )  # fmt: skip
    largest = fitting.run(_l1_max, settings, inputs, controls)
    if is_concrete(largest, inputs) and not float(largest) > 0:
        diagnosis.check_values(settings.model, inputs, conversion.column_names(X))
        if settings.intercept:
            diagnosis.check_two_classes(settings.model, inputs)
    return largest


def _l1_max(settings: Settings, inputs: Inputs, _: Controls) -> Array:
    inputs = inputs.staged(settings)
    objective = inputs.objective(settings)
    point = objective.evaluate(null_theta(settings, inputs, objective))
    lower, upper = objective.penalty.box(point.theta)
    descent = xp.maximum(point.gradient * (lower < 0), -point.gradient * (upper > 0))
    descent = xp.where((lower > 0) | (upper < 0), np.inf, descent)
    features = slice(int(settings.intercept), None)
    needed = descent[features] / along_rows(objective.penalty.l1[features], descent)
    return xp.where(objective.tally.valid & point.finite, needed.max(initial=0), np.nan)
