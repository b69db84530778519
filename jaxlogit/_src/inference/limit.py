"""The problem that separated data leaves behind.

Along a separating direction, some rows rule some classes out for good. What remains has a finite
optimum, but does not determine every parameter. Those that it does determine have the estimates
and errors that an ordinary fit approaches as it runs for ever.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import select
from jaxlogit._src.basics.lanes import range_over_lanes
from jaxlogit._src.inference import information
from jaxlogit._src.inference.aliasing import unused
from jaxlogit._src.problem.objective import Objective

_LIKELY_MARGIN = 4.6  # odds of 100 to 1, which a solved fit gives every separated row
_CERTAIN_MARGIN = 14.0
_LOOSE_VARIANCE = 10.0
_RULED_OUT = 1e4
_DIRECTIONS = 2  # one could miss a parameter by a chance cancellation


class Limit(NamedTuple):
    push: Array
    """Added to the logits, it gives the classes that are ruled out a probability of zero."""
    factor: Array
    """A rough factor of the inverse information."""
    flat: Array

    def objective(self, plain: Objective) -> Objective:
        return replace(plain, offset=self.push + (0 if plain.offset is None else plain.offset))


def find_limit(objective: Objective, logits: Array, aliased: Array, separated: Array) -> Limit:
    """For data that is not `separated`, nothing is ruled out."""
    objective, logits = lax.stop_gradient((objective, logits))
    factor = information.rough_factor(objective, logits)
    has_column = jnp.repeat(~aliased, len(factor) // len(aliased))
    # Curvature can also vanish by underflow, at parameters that are no optimum.
    wanted = separated | jnp.any(unused(factor) & has_column)
    ordinary = Limit(jnp.zeros_like(logits), factor, jnp.zeros((_DIRECTIONS, len(factor))))
    if not objective.can_separate:
        return ordinary
    return lax.cond(
        range_over_lanes(wanted, wanted)[1],
        lambda: select(wanted, _rule_out(objective, logits, factor, has_column), ordinary),
        lambda: ordinary,
    )


def _leads(objective: Objective, z: Array) -> Array:
    """For each row and class, how far the label's logit is ahead."""
    z = z if z.ndim == 2 else jnp.stack([jnp.zeros_like(z), z], axis=1)
    return jnp.where(objective.class_targets() > 0, z, jnp.inf).min(axis=1, keepdims=True) - z


def _rule_out(objective: Objective, logits: Array, factor: Array, has_column: Array) -> Limit:
    def push(ruled_out: Array) -> Array:
        lowered = -_RULED_OUT * ruled_out.astype(logits.dtype)
        return lowered if logits.ndim == 2 else lowered[:, 1] - lowered[:, 0]

    # With rare events most margins are wide, but only those of separated rows are also loose.
    covariances = information.row_matrices(objective, logits, factor)[0]
    variance = jnp.trace(covariances, axis1=1, axis2=2) / jnp.sum(objective.weights > 0)
    needed = jnp.where(variance > _LOOSE_VARIANCE, _LIKELY_MARGIN, _CERTAIN_MARGIN)
    suspects = _leads(objective, logits) > needed[:, None]

    without_suspects = logits + push(suspects)
    factor = information.rough_factor(objective, without_suspects)
    curvature = models.row_curvature(objective.model, without_suspects)

    def flatten(direction: Array) -> tuple[Array, Array]:
        def project(_: int, v: Array) -> Array:
            pull = objective.hessian_times(curvature, v)[0]
            return v - information.newton_step(objective, factor, pull)

        start = information.unflatten(direction * (unused(factor) & has_column), objective)
        v = lax.fori_loop(0, 12, project, start)
        gains = _leads(objective, objective.design.times(v))
        moves = jnp.abs(gains) > information.resolution(v) * jnp.abs(v).max()
        return information.free_classes(v).ravel(), moves

    arbitrary = np.random.default_rng(0).uniform(1, 2, (_DIRECTIONS, len(factor)))
    flat, moves = jax.vmap(flatten)(jnp.asarray(arbitrary, logits.dtype))
    # A suspect that no flat direction moves is an ordinary row, and keeps its say.
    ruled_out = push(suspects & moves.any(axis=0))
    return Limit(ruled_out, information.refined_factor(objective, logits + ruled_out, factor), flat)
