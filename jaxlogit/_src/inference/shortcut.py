"""Plain Newton steps, for the many small, well-behaved binary fits of a `vmap` on a CPU.

A fit of a few thousand rows spends most of its time on safeguards. This attempt has none. It
only reports whether it ended at a well-conditioned optimum, and any other lane is fitted afresh.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import cross, epsilon, inner, matmul
from jaxlogit._src.basics.models import Binary
from jaxlogit._src.basics.types import Result, Status
from jaxlogit._src.design.sharded import shard_count
from jaxlogit._src.design.whitening import inverse_factor
from jaxlogit._src.inference.information import Information, row_slopes
from jaxlogit._src.optimum.solving import Controls, Settings
from jaxlogit._src.problem.inputs import Inputs

_MAX_CELLS = 2**19
_MAX_STEPS = 12
_LAST_STEP_EPSILONS = 200
_MAX_VARIANCE_INFLATION = 100
_MAX_SHIFT_IN_RANGES = 10


class _Walk(NamedTuple):
    theta: Array
    factor: Array
    inflation: Array
    step_size: Array
    gap: Array
    n_iter: Array


def applies(settings: Settings, inputs: Inputs, controls: Controls) -> bool:
    plain = isinstance(settings.model, Binary) and not settings.firth and controls.solver is None
    n, d = inputs.X.shape
    on_one_cpu = jax.default_backend() == "cpu" and shard_count(inputs.X) == 1
    return plain and on_one_cpu and n * (d + 1) <= _MAX_CELLS


def attempt(
    settings: Settings, inputs: Inputs, controls: Controls
) -> tuple[Information, Result, Array]:
    """The information, the fit, and whether they can be trusted."""
    model, design = settings.model, inputs.design(settings.intercept)
    objective = inputs.objective(model, design)
    weights, offset = objective.weights, 0 if inputs.offset is None else inputs.offset
    # Stored column by column, a narrow table fills the vector registers.
    rows = design.scan(lambda block, _: (block, None), weights)[0]
    columns = lax.optimization_barrier(rows.T)
    # Under separation each step moves some logit by about 1, so steps never get this small.
    small = _LAST_STEP_EPSILONS * epsilon(weights)

    def advance(walk: _Walk) -> _Walk:
        z = matmul(walk.theta, columns) + offset
        gradient = matmul(columns, weights * row_slopes(model, z, objective.targets))
        hessian = matmul(columns * objective.variance(models.row_curvature(model, z)), columns.T)
        factor = inverse_factor(hessian, 0)[0]
        whitened = cross(factor, gradient)
        step = matmul(factor, whitened)
        return _Walk(
            theta=walk.theta - step,
            factor=factor,
            inflation=jnp.diagonal(hessian) * jnp.sum(factor**2, axis=1),
            step_size=jnp.abs(step).sum(),
            gap=inner(whitened, whitened) / 2,
            n_iter=walk.n_iter + 1,
        )

    def unfinished(walk: _Walk) -> Array:
        return (walk.step_size > small) & (walk.n_iter < min(_MAX_STEPS, settings.max_iter))

    theta = objective.base_rate() if controls.init is None else objective.from_tree(controls.init)
    infinity = jnp.full((), jnp.inf, theta.dtype)
    start = _Walk(theta, jnp.diag(theta), theta, infinity, infinity, jnp.int32(0))
    walk = lax.while_loop(unfinished, advance, start)

    trusted = (
        (walk.step_size <= small)
        & jnp.all((walk.inflation > 0) & (walk.inflation < _MAX_VARIANCE_INFLATION))
        & jnp.all(jnp.abs(design.shift * design.scale) < _MAX_SHIFT_IN_RANGES)
        & inputs.valid(model)
    )
    logits = matmul(walk.theta, columns) + offset
    loss = inner(weights, models.row_loss(model, logits, objective.targets))
    status = jnp.int32(Status.CONVERGED.value)
    result = Result(objective.params(walk.theta), loss, walk.gap, walk.n_iter, status)
    aliased, flat = jnp.zeros(design.width, bool), jnp.zeros((1, design.width))
    return Information(objective, walk.theta, logits, walk.factor, aliased, flat), result, trusted
