"""The problem that separated data leaves behind.

Along a separating direction, some rows rule some classes out for good. What remains has a finite
optimum, but does not determine every parameter. Those that it does determine have the estimates
and errors that an ordinary fit approaches as it runs for ever.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.execution.control import one_by_one, only_if, placeholder, scan
from jaxlogit._src.execution.kernels import row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.inference import information
from jaxlogit._src.inference.aliasing import unused
from jaxlogit._src.inference.information import Fitted, InverseInformation
from jaxlogit._src.problem.objective import Objective, add_offset
from jaxlogit._src.stopping.separation import SATURATED_MARGIN

_CERTAIN_MARGIN = 14.0  # odds of a million to 1
_LOOSE_VARIANCE = 10.0
_RULED_OUT = 1e4
_DIRECTIONS = 2  # one could miss a parameter by a chance cancellation
_PROJECTIONS = 12  # each gains more than a digit, since the factor is right to a few percent


class Limit(NamedTuple):
    push: Array | None
    """Added to the logits, it gives the classes that are ruled out a probability of zero."""
    factor: Array
    """A rough factor of the inverse information."""
    flat: Array

    def objective(self, plain: Objective) -> Objective:
        if self.push is None:
            return plain
        offset = add_offset(self.push, plain.rows.offset)
        return replace(plain, rows=plain.rows._replace(offset=offset))


def find_limit(objective: Objective, logits: Array, aliased: Array, separated: Array) -> Limit:
    """For data that is not `separated`, nothing is ruled out."""
    objective, logits = xp.stop_gradient((objective, logits))
    factor = information.rough_factor(objective, logits)
    ordinary = Limit(None, factor, xp.zeros((_DIRECTIONS, len(factor))))
    if not objective.can_separate:
        return ordinary
    has_column = xp.repeat(~aliased, len(factor) // len(aliased))
    # Curvature can also vanish by underflow, at parameters that are no optimum.
    wanted = separated | (unused(factor) & has_column).any()
    ordinary = ordinary._replace(push=placeholder(lambda: logits))
    return only_if(wanted, lambda z: _rule_out(objective, z, factor, has_column), logits, ordinary)


def _margins(model: Any, y: Array, z: Array) -> Array:
    """For each row and class, how far the label's logit is ahead."""
    z = z if z.ndim == 2 else jnp.stack([jnp.zeros_like(z), z], axis=1)
    return jnp.where(model.class_targets(y) > 0, z, jnp.inf).min(axis=1, keepdims=True) - z


@row_map
def _suspects(fitted: Fitted) -> Array:
    # With rare events most margins are wide, but only those of separated rows are also loose.
    variance = jnp.trace(fitted.row_matrices()[0], axis1=1, axis2=2) / jnp.sum(
        fitted.rows.weights > 0
    )
    needed = jnp.where(variance > _LOOSE_VARIANCE, SATURATED_MARGIN, _CERTAIN_MARGIN)
    return _margins(fitted.model, fitted.rows.y, fitted.logits) > needed[:, None]


@row_map
def _moved(model: Any, y: Array, dz: Array, least: Array) -> Array:
    return jnp.abs(_margins(model, y, dz)) > least


@row_map
def _push(model: Any, ruled_out: Array) -> Array:
    lowered = -_RULED_OUT * ruled_out.astype(float)
    return lowered if model.coupled else lowered[:, 1] - lowered[:, 0]


def _rule_out(objective: Objective, logits: Array, factor: Array, has_column: Array) -> Limit:
    model, suspects = objective.model, _suspects(Fitted.of(objective, logits, factor))
    without_suspects = add_offset(logits, _push(model, suspects))
    factor = information.rough_factor(objective, without_suspects)
    curvature, inverse = objective.curvature_of(without_suspects), InverseInformation(factor)

    def project(v: Array, _: Any) -> tuple[Array, None]:
        return v - inverse.solve(objective.data_hessian_times(curvature, v)), None

    def flatten(direction: Array) -> tuple[Array, Array]:
        start = information.unflatten(direction * (unused(factor) & has_column), objective.shape)
        v = scan(project, start, np.arange(_PROJECTIONS))[0]
        least = information.resolution() * xp.abs(v).max()
        moves = _moved(model, objective.rows.y, objective.design.times(v), least)
        return information.free_classes(v).ravel(), moves

    arbitrary = np.random.default_rng(0).uniform(1, 2, (_DIRECTIONS, len(factor)))
    flat, moves = one_by_one(flatten, xp.rounded(arbitrary))
    # A suspect that no flat direction moves is an ordinary row, and keeps its say.
    push = _push(model, xp.asarray(suspects) & moves.any(axis=0))
    return Limit(
        push, information.refined_factor(objective, add_offset(logits, push), factor), flat
    )
