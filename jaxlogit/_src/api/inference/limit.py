"""The problem that separated data leaves behind.

Along a separating direction, some rows rule some classes out for good. What remains has a finite
optimum, but does not determine every parameter. Those that it does determine have the estimates
and errors that an ordinary fit approaches as it runs for ever.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.inference import information
from jaxlogit._src.api.inference.aliasing import unused
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import TRUE, along_rows, as_float, cross, matmul, real
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import add_offset
from jaxlogit._src.solving.stopping.separation import SATURATED_MARGIN, separating_rows

_CERTAIN_MARGIN = 14.0  # odds of a million to 1
_LOOSE_VARIANCE = 10.0
"""A logit whose variance is above this is poorly determined.

With a standard error of 3, a margin that looks saturated may be anywhere.
"""
_RULED_OUT = 1e4
"""A margin at which a probability underflows, even in float64."""
_DIRECTIONS = 2
"""A single flat direction could miss a parameter by a chance cancellation."""
_PROJECTIONS = 12
"""Each projection onto the null space gains over a digit: the factor is right to a few percent."""


class Limit(NamedTuple):
    push: Array | None
    """An offset to the logits that gives the classes that are ruled out a probability of zero."""
    factor: Array
    """A rough factor of the inverse information."""
    flat: Array
    stretch: Array | float = 0.0
    """A shift of the parameters that takes the gaps between separated ordinal cuts to infinity."""

    def objective(self, ordinary: Objective) -> Objective:
        if self.push is None:
            return ordinary
        offset = add_offset(self.push, ordinary.rows.offset)
        return replace(ordinary, rows=ordinary.rows._replace(offset=offset))


def is_separated(objective: Objective, theta: Array) -> Array:
    """Whether the objective has no finite optimum, judged from a `theta` that a fit ended at."""
    objective, theta = lax.stop_gradient((objective, theta))
    return separating_rows(objective, theta, 0 * theta, TRUE).any() | objective.has_empty_class()


def find_limit(objective: Objective, theta: Array, aliased: Array, separated: Array) -> Limit:
    """The limiting problem. For data that is not `separated`, it is the ordinary one."""
    objective, theta = lax.stop_gradient((objective, theta))
    logits = objective.logits_at(theta)
    factor = information.rough_factor(objective, theta, logits)
    ordinary = Limit(None, factor, jnp.zeros((_DIRECTIONS, len(factor))), jnp.zeros(theta.shape))
    if not objective.can_separate:
        return ordinary
    has_column = jnp.repeat(~aliased, len(factor) // len(aliased))
    # Curvature can also vanish by underflow, at parameters that are no optimum.
    wanted = separated | (unused(factor) & has_column).any()
    ordinary = ordinary._replace(push=jnp.zeros_like(logits))
    rule_out = partial(call, _rule_out, objective, theta, logits, factor, has_column, like=ordinary)
    return only_if(wanted, rule_out, ordinary)


def _suspects(objective: Objective, logits: Array, factor: Array) -> Array:
    """The rows, or under softmax their classes, whose margins are wide enough to be separated."""
    model, rows = objective.model, objective.rows
    # With rare events most margins are wide, but only separated rows also have a large variance.
    covariances = information.logit_covariances(objective.design.matrix, factor)
    variance = jnp.trace(covariances, axis1=1, axis2=2) / jnp.sum(rows.weights > 0)
    needed = jnp.where(variance > _LOOSE_VARIANCE, SATURATED_MARGIN, _CERTAIN_MARGIN)
    return model._certainty(logits, model._targets(rows.y)) > along_rows(needed, logits)


def _moved(model: Model, y: Array, dz: Array, least: Array) -> Array:
    """Whether a change `dz` in the logits moves each margin by more than `least`."""
    y = model._targets(y)
    return jnp.maximum(jnp.abs(model._margins(dz, y)), jnp.abs(model._margins(-dz, y))) > least


def _push(model: Model, y: Array, ruled_out: Array) -> Array:
    return _RULED_OUT * ruled_out.astype(float) * model._recession(model._targets(y))


def _rule_out(
    _: Lanes, objective: Objective, theta: Array, logits: Array, factor: Array, has_column: Array
) -> Limit:
    """Find the Hessian's null space without the suspects, and rule out those that it moves."""
    model, y = objective.model, objective.rows.y
    suspects, stretch = _suspects(objective, logits, factor), jnp.zeros(theta.shape)
    for term in objective.terms:
        # A gap between ordinal cuts counts as infinite if it leaves both sides a saturated margin.
        wide = (jnp.arange(len(theta)) >= term.start) & (theta < -2 * SATURATED_MARGIN)
        stretch = stretch - _RULED_OUT * wide
    theta, without_suspects = theta + stretch, add_offset(logits, _push(model, y, suspects))
    factor = information.rough_factor(objective, theta, without_suspects)
    hessian = objective.hessian(
        Point(theta, real(0), theta), objective.curvature_of(without_suspects)
    )

    def project(v: Array, _: object) -> tuple[Array, None]:
        curved = matmul(factor, cross(factor, information.free_classes(hessian(v)).ravel()))
        return v - information.unflatten(curved, v.shape), None

    def flatten(direction: Array) -> tuple[Array, Array]:
        start = information.unflatten(direction * (unused(factor) & has_column), objective.shape)
        v = lax.scan(project, start, np.arange(_PROJECTIONS))[0]
        least = information.resolution() * jnp.abs(v).max()
        moves = _moved(model, y, objective.design.times(v), least)
        return information.free_classes(v).ravel(), moves

    arbitrary = np.random.default_rng(0).uniform(1, 2, (_DIRECTIONS, len(factor)))
    flat, moves = lax.map(flatten, as_float(arbitrary))
    # A suspect that no flat direction moves is an ordinary row, and stays in the likelihood.
    push = _push(model, y, suspects & moves.any(axis=0))
    factor = information.refined_factor(objective, theta, add_offset(logits, push), factor)
    return Limit(push, factor, flat, stretch)
