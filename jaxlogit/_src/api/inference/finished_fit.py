"""What the functions share that start from the parameters of a finished fit."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import Features, Numbers
from jaxlogit._src.api import fitting
from jaxlogit._src.host.inputs import conversion
from jaxlogit._src.host.inputs.warn import offering
from jaxlogit._src.numerics.arrays import matmul
from jaxlogit._src.numerics.factorizations import solve_small
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.matrix import Matrix
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.results import Params, bare
from jaxlogit._src.solving.stages.solving import Controls

_ROWS_AT_ONCE = 256
"""Each row needs a matrix of classes by parameters, too much memory for a whole block at once."""


def single_fit(params: Params) -> Params:
    params, batch = conversion.parameters(params)
    if batch:
        raise ValueError(f"`params` has lanes {batch}. Select one, or use `jax.vmap`.")
    return params


@offering()
def prepare_at(
    params: Params, X: Features, y: Numbers, **keywords: object
) -> tuple[Settings, Inputs, Controls]:
    """`fitting.prepare` for the problem that `params` solve. They become the controls' `init`."""
    settings, inputs, _ = fitting.prepare(X, y, model=params.model, at=params, **keywords)
    conversion.matrix(inputs.X, features=len(params.coef))
    return settings, inputs, Controls(init=bare(params))


def without_own_row(hat: Array, vector: Array) -> tuple[Array, Array]:
    """`vector / (1 - leverage)` and `1 - leverage`, for a row's `(k, k)` block of the hat matrix.

    With several logits, the second is near that of the direction of most leverage.
    """
    identity = jnp.eye(len(vector))
    rest = identity - hat
    inverse = jax.vmap(solve_small, (None, 0))(lax.stop_gradient(rest), identity)
    room = jnp.nan_to_num(1 / (1 + jnp.trace(inverse - identity)))
    # A division by zero would reach the other rows' derivatives.
    return solve_small(jnp.where(room > 0, rest, identity), vector), room


def logit_moves(matrix: Matrix, vector: Array) -> Array:
    """How each row's logits change along a raveled `vector` of parameters, as `(n, k)`."""
    if len(vector) == matrix.shape[1]:
        return matrix.times(vector)[:, None]
    return matrix.times(vector.reshape(matrix.shape[1], -1))


def logit_covariances(matrix: Matrix, factor: Array) -> Array:
    """Each row's `(k, k)` covariance of its logits, if the parameters' is `factor @ factor.T`."""
    (n, width), k = matrix.shape, len(factor) // matrix.shape[1]

    def add_column(total: Array, column: Array) -> tuple[Array, None]:
        moves = logit_moves(matrix, column)
        return total + moves[:, :, None] * moves[:, None], None

    def of_row(row: Array) -> Array:
        root = matmul(row, factor.reshape(width, -1)).reshape(k, -1)
        return matmul(root, root.T)

    def of_block(block: Array, _: None) -> tuple[Array, None]:
        if k == 1:
            return jnp.sum(matmul(block, factor) ** 2, axis=1)[:, None, None], None
        return lax.map(of_row, block, batch_size=_ROWS_AT_ONCE), None

    if isinstance(matrix, Dense):
        return matrix.scan(of_block, None)[0]
    return lax.scan(add_column, jnp.zeros((n, k, k)), factor.T)[0]
