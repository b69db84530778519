"""Feature maps, which give a linear model a curved boundary."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import run
from jaxlogit._src.host.inputs.conversion import matrix, numeric
from jaxlogit._src.host.inputs.frames import FOR_FEATURES
from jaxlogit._src.host.inputs.options import count
from jaxlogit._src.limits import MAX_ENTRIES

# The program holds an index for each column and a step for each degree, however few the rows.
_MAX_COLUMNS = 10_000_000
_MAX_DEGREE = 100


def polynomial_features(X: ArrayLike, degree: int) -> Array:
    """Every product of 1 to `degree` columns of `X`, as floats, without a constant column.

    Columns come by degree, and as `x1^2, x1*x2, x2^2` within one: `comb(d + degree, d) - 1` in
    all. An output of more than 10 million columns or 2^31 entries (8 GiB in float32) is refused
    before anything is allocated.

    Args:
        X: `(n, d)`, and dense.
        degree: From 1 to 100. It sets the output's shape, so it is static.

    >>> polynomial_features([[2, 3]], 2).tolist()
    [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """
    degree = count(degree, "degree", 1)
    if degree > _MAX_DEGREE:
        raise ValueError(f"`degree` must be at most {_MAX_DEGREE}, not {degree}.")
    if hasattr(X, "todense"):
        raise TypeError("The features are dense, so X must be too. Pass X.todense().")
    shape = numeric(X, "X", remedies=FOR_FEATURES).shape
    if len(shape) == 2:
        _check_size(1 if jax.export.is_symbolic_dim(shape[0]) else shape[0], shape[1], degree)
    return run(_monomials, matrix(X), Static(degree), cache=SMALL)


def _check_size(rows: int, features: int, degree: int) -> None:
    columns = math.comb(features + degree, degree) - 1
    if columns > _MAX_COLUMNS or rows * columns > MAX_ENTRIES:
        shown = f"{columns:,}" if columns < 10**24 else f"about 10^{math.log10(columns):.0f}"
        raise ValueError(
            f"degree={degree} on X of shape {(rows, features)} makes {shown} columns. The limits "
            f"are {_MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} entries. "
            "Lower the degree, or expand fewer columns or rows at a time."
        )


def _monomials(X: Array, degree: Static) -> Array:
    X, features = X.astype(float), np.arange(X.shape[1])
    blocks, first_factors = [X], features
    for _ in range(degree.value - 1):
        # Feature j multiplies the monomials that hold no earlier feature: a tail of the last block.
        tails = len(first_factors) - np.searchsorted(first_factors, features)
        shifts = np.repeat(np.cumsum(tails) - len(first_factors), tails)
        first_factors = np.repeat(features, tails)
        blocks.append(X[:, first_factors] * blocks[-1][:, np.arange(len(shifts)) - shifts])
    return jnp.concatenate(blocks, axis=1)
