"""Solvers know one problem: a mean of the rows' own losses, plus penalties. Others become that."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.execution.blocks import row_map
from jaxlogit._src.numerics.arrays import along_rows
from jaxlogit._src.numerics.matrices.matrix import Masked
from jaxlogit._src.problem.deferred import derived_matrix
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.models.logistic import Binary
from jaxlogit._src.problem.models.ordinal import Cuts, Ordinal, Spacing
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Rows
from jaxlogit._src.problem.terms import Term


def restated(objective: Objective, summed: bool) -> Objective:
    """The problem as it is solved. If `summed`, the user's J has a sum in place of the mean."""
    objective = _per_unit_weight(objective) if summed else objective
    match objective.model:
        case Ordinal() as model:
            return _as_binary(objective, model)
        case Conditional() as model:
            return _by_whole_strata(objective, model)
    return objective


def _per_unit_weight(objective: Objective) -> Objective:
    """Divide J by the total weight, which leaves its optimum and changes only the penalties.

    Under one-vs-all, that total may differ by class. Without any weight only the penalties are
    left. They are divided by 1, and the problem is valid if they hold every parameter.
    """
    net, summary = objective.penalty, objective.summary
    divisor = jnp.where(summary.weight > 0, summary.weight, 1)

    def divided(strength: Array) -> Array:
        by_class = divisor[None]
        return along_rows(strength, by_class) / along_rows(by_class, strength)

    valid = summary.valid & ((summary.weight > 0).any() | ~objective.unpenalized.any())
    return replace(
        objective,
        penalty=replace(net, l2=divided(net.l2), l1=None if net.l1 is None else divided(net.l1)),
        terms=tuple(replace(term, factor=1 / divisor) for term in objective.terms),
        summary=summary._replace(valid=valid),
        divisor=divisor,
    )


def _as_binary(objective: Objective, model: Ordinal) -> Objective:
    """Two binary rows for each ordinal one, and a parameter for each gap between two cuts."""
    design, between, gaps = objective.design, objective.summary.labels[1:-1], model.k - 2
    rows = _doubled(model, objective.rows)
    matrix = derived_matrix(
        Cuts,
        (design.matrix, objective.rows.y, 1.0 * (between > 0)),
        (2 * design.matrix.shape[0], design.width + gaps),
    )
    shift = jnp.concatenate([design.shift, jnp.zeros(gaps)])
    scale = jnp.concatenate([design.scale, jnp.ones(gaps)])
    spacing = [Term(Spacing(between), jnp.ones(gaps), design.width)] if gaps else []
    return replace(
        objective,
        design=replace(design, matrix=matrix, shift=shift, scale=scale),
        rows=Rows(rows[0], rows[1], None if objective.rows.offset is None else rows[2]),
        penalty=objective.penalty.extended(gaps),
        model=Binary(),
        terms=(*objective.terms, *spacing),
        restated=model,
    )


@row_map
def _doubled(model: Ordinal, rows: Rows) -> tuple[Array, Array, Array | None]:
    """Each row is not above its own cut, and is above the one before. The end classes have one."""
    counts = jnp.stack([rows.y < model.k - 1, rows.y > 0], axis=1)
    above = jnp.tile(jnp.arange(2, dtype=rows.y.dtype), len(rows.y))
    offset = None if rows.offset is None else jnp.repeat(rows.offset, 2)
    return (rows.weights[:, None] * counts).ravel(), above, offset


def _by_whole_strata(objective: Objective, model: Conditional) -> Objective:
    """The rows of a stratum must share one weight, and are never cut into blocks."""
    weights, y, _ = objective.rows
    uneven = jnp.any((weights > 0) & (weights != model.strata.largest(weights, weights > 0)))
    return replace(
        objective,
        design=replace(objective.design, matrix=Masked(objective.design.matrix)),
        rows=objective.rows._replace(y=model._counted_labels(y, weights)),
        summary=objective.summary._replace(valid=objective.summary.valid & ~uneven),
    )
