"""`reduction="sum"`, as the problem that solvers know: a mean over the rows, plus penalties.

Dividing J by the total weight leaves the optimum where it is, and changes only the penalties.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import along_rows
from jaxlogit._src.problem.objective import Objective


def per_unit_weight(objective: Objective) -> Objective:
    """Divide the penalties by the total weight, which under one-vs-all may differ by class.

    Without any weight only the penalties are left. They are divided by 1, and the problem is valid
    if they hold every parameter.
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
