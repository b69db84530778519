"""Linear regression in closed form."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import Features, Numbers
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import is_concrete, is_readable, run
from jaxlogit._src.host.inputs import conversion, naming
from jaxlogit._src.host.inputs.cancellation import check_differences
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.numerics.arrays import cross, divide, epsilon, matmul
from jaxlogit._src.numerics.factorizations import thin_svd
from jaxlogit._src.problem.inputs import Inputs, floats
from jaxlogit._src.problem.models.logistic import Linear
from jaxlogit._src.problem.results import Params


def normal_equation(
    X: Features, y: Numbers, *, l2: Numbers = 0.0, weights: Numbers | None = None
) -> Params:
    """The `Linear()` parameters that solve `(X'WX + diag(l2)) coef = X'Wy`, for centred X and y.

    The intercept is not penalized. The system is solved by a singular value decomposition of the
    design, which never squares its condition number. Where several answers fit equally well,
    it returns the shortest on columns of unit variance, so duplicated features share equally.
    Invalid input raises, or gives NaN under a transformation.

    Args:
        X: `(n, d)` dense features.
        y: `(n,)` real outcomes.
        l2: A scalar, or one value a feature.
        weights: One a row. `W` holds each row's share of their sum.

    >>> params = normal_equation([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> [round(value, 4) for value in params.to_vector().tolist()]
    [1.0, 2.0]
    """
    matrix, _, exact = conversion.centred_matrix(X, None, weights, centres=False)
    inputs = conversion.gather(Linear(), X, matrix, y, weights=weights, l2=l2)
    conversion.require_dense(matrix, "`normal_equation`", "Use `fit` with `model=Linear()`.")
    check_differences(exact, Linear(), inputs, False, conversion.column_names(X))
    params, valid = run(_checked_solution, inputs, cache=SMALL)
    if is_concrete(valid, inputs) and not valid:
        if is_readable(inputs):
            diagnosis.check_values(Linear(), inputs, conversion.column_names(X))
        raise ValueError(
            "The input cannot be fitted. Check that `X` and `y` are finite and do not overflow, "
            "and that weights and penalties are zero or more."
        )
    return naming.attach(params, naming.of_data(X, y))


def _checked_solution(inputs: Inputs) -> tuple[Params, Array]:
    inputs = floats(inputs.cleaned(Linear()))
    rows, summary = inputs.summarized(Linear())
    params = _solve(inputs, rows.weights)
    valid = summary.valid & jnp.isfinite(params.to_vector()).all()
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), params), valid


def _solve(inputs: Inputs, shares: Array) -> Params:
    n, d = inputs.X.shape
    table = jnp.column_stack([inputs.X, inputs.y])
    # Measuring from a row of positive weight makes a constant column exactly zero.
    origin = table[shares.argmax()]
    mean = matmul(shares, table - origin)
    centred = table - origin - mean
    rows, y = centred[:, :d], centred[:, d]
    l2 = jnp.broadcast_to(inputs.l2, d)
    # The square root has no derivative at a weight of zero, which rows of padding have.
    weighted = jnp.sqrt(lax.stop_gradient(shares))[:, None] * centred
    fixed_rows, fixed_y, fixed_l2 = lax.stop_gradient((weighted[:, :d], weighted[:, d], l2))
    scale = divide(1, jnp.sqrt(jnp.sum(fixed_rows**2, axis=0) + fixed_l2))
    system = jnp.concatenate([fixed_rows, jnp.diag(jnp.sqrt(fixed_l2))]) * scale
    left, singular, right = thin_svd(system)
    # The decomposition's own rounding leaves singular values of a few epsilons.
    kept = jnp.where(singular > 16 * epsilon() * singular.max(initial=0), singular, 0)
    factor = scale[:, None] * right.T * divide(1, kept)

    def gradient(coef: Array) -> Array:
        return cross(rows, shares * (matmul(rows, coef) - y)) + l2 * coef

    def pseudo_inverse(_: object, rhs: Array) -> Array:
        return matmul(factor, cross(factor, rhs))

    # The derivative is implicit, because that of the SVD is infinite where singular values repeat.
    coef = lax.custom_root(
        gradient,
        matmul(factor, cross(left[:n], fixed_y)),
        lambda _, coef: coef,
        partial(lax.custom_linear_solve, solve=pseudo_inverse, symmetric=True),
    )
    mean += origin
    return Params(coef, mean[d] - matmul(mean[:d], coef), Linear())
