"""Columns in units so extreme that even the working matrix cannot hold their squares.

The information would lose such a column, and it would pass for an aliased one.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.running import primals, run
from jaxlogit._src.host.inputs.frames import describe_column
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.numerics.arrays import by_row, float_dtype
from jaxlogit._src.problem.inputs import Inputs, Settings

_SPARE_BITS = 20
"""A row's share of a mean square must not underflow. Among a million rows it is 2**-20 of it."""


def staged_in_range(settings: Settings, inputs: Inputs) -> Inputs:
    """The staged `inputs`, which are invalid if a column is beyond the range."""
    staged = inputs.staged(settings)
    is_beyond = _beyond_range(settings, staged).any()
    return staged._replace(y=jnp.where(is_beyond, np.nan, staged.y))


def _beyond_range(settings: Settings, inputs: Inputs) -> Array:
    inputs = lax.stop_gradient(inputs.staged(settings))
    design, limits = inputs.X, np.finfo(float_dtype())

    def measured() -> Array:
        shares = by_row(inputs.summarized(settings.model)[0].weights)
        # A typical size leaves out outlying cells, whose rows saturate.
        typical, squares = design.typical_sizes(shares)[0], design.moments(shares)[2]
        # Its square must stay finite, with four bits to spare for larger cells.
        is_huge = typical > 2.0 ** (limits.maxexp / 2 - 2)
        is_tiny = (typical > 0) & (squares < 2.0 ** (limits.minexp + _SPARE_BITS))
        # A penalty leaves a tiny column no effect to lose.
        is_tiny &= by_row(inputs.penalties(settings, None)[0].unpenalized)
        return (is_huge | is_tiny)[design.first_feature :]

    # Scaling brings a column near 1, unless the scale has met its limit of 2**40 or more.
    is_extreme = (jnp.abs(jnp.log2(design.scale)) > 32).any()
    return only_if(is_extreme, measured, jnp.zeros(len(design.scale), bool))


def check_values(settings: Settings, inputs: Inputs, names: list[str] | None) -> None:
    """Raise if the data is the reason that inference has failed."""
    settings, inputs = primals((settings, inputs))
    diagnosis.check_values(settings.model, inputs, names)
    if (beyond := np.flatnonzero(run(_beyond_range, settings, inputs))).size:
        column = describe_column(beyond[0], names)
        raise ValueError(
            f"{column[0].upper()}{column[1:]} of `X` is in units so extreme that "
            f"{np.dtype(float_dtype())} cannot hold its information. Multiply it by a constant "
            "that brings it near 1."
        )
