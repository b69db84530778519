"""`score_test`: the checks of its arguments, its candidates in blocks, and its table."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import AnyArray, Features, Numbers
from jaxlogit._src.api.inference import arguments, printing, score
from jaxlogit._src.api.inference.after_fit import UnpenalizedFit
from jaxlogit._src.api.inference.finished_fit import single_fit
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import is_concrete, is_plain, is_readable, primals, run
from jaxlogit._src.host.inputs import conversion, frames, padding
from jaxlogit._src.host.inputs.sparse_input import canonical, is_sparse, sparse_matrix
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.problem.results import Params

if TYPE_CHECKING:
    import pandas as pd

_SPARSE_ENTRIES = 2**22
"""A sparse block of this many entries takes about 200 MB while it is converted."""
_FILLED_SHARE = 1 / 25
"""A stored entry costs about as much as 25 cells, so a block with more than this is filled in."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class ScoreTest:
    """What `score_test` returns: a pytree of arrays with a value for each candidate."""

    z: Array
    """The score over its standard deviation. It has the sign of the candidate's effect."""
    p: Array
    """The two-sided p-value, which in float32 is 0 below 1e-38."""
    log_p: Array
    """Its natural logarithm, which does not underflow."""
    coef: Array
    """The candidate's coefficient after one Newton step from zero."""
    se: Array
    """The standard error of `coef`, if the candidate has no effect."""
    names: tuple[Hashable, ...] | None = field(default=None, metadata={"static": True})
    """The columns of `candidates`, if that was a frame."""

    @in_standard_modes
    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each candidate, of every lane. Its `p` is in float64."""
        if not is_readable(self.z):
            raise TypeError("`to_frame` reads the values. Call it outside any transformation.")
        *lanes, count = self.z.shape
        names = "coef", "se", "z", "p", "log_p"
        columns = {name: np.asarray(getattr(self, name), float) for name in names}
        columns["p"] = np.exp(columns["log_p"])
        labels = printing.Labels("", "", cast(tuple[str, ...], self.names or range(count)), ())
        return printing.frame(labels, tuple(lanes), columns)

    def __repr__(self) -> str:
        return f"ScoreTest(z of shape {np.shape(self.z)}): read `to_frame()`"


def score_test(
    params: Params,
    X: Features,
    y: Numbers,
    candidates: Features,
    *,
    weights: Numbers | None = None,
    offset: Numbers | None = None,
    fit_intercept: bool = True,
) -> ScoreTest:
    """Rao's score test for adding each of many columns, alone, to one unpenalized fit.

    With `U` the slope of the log-likelihood in a candidate's coefficient, and `I` the observed
    information that is left for it beside the fit's parameters:

        z = U / sqrt(I),    coef = U / I,    se = 1 / sqrt(I)

    Nothing is refitted. A candidate that `X` already spans gets NaN. The test is poor for a column
    that few rows of the rarer class have: follow it up by `infer` with `firth=True`.

    Args:
        params: The optimum for `X` and `y` without a penalty, of a model with one logit a row.
            Any others raise, or if traced give NaN.
        X, y, weights, offset, fit_intercept: As they were in that fit. Weights count repeats.
        candidates: `(n, m)`: an array of any real dtype, a frame or a sparse matrix. It is read a
            block of columns at a time. A NaN in it raises, or if traced spoils its own column.

    >>> X, y = np.zeros((8, 0)), [0, 0, 0, 1, 0, 1, 1, 1]
    >>> found = score_test(fit(X, y).params, X, y, [[0]] * 4 + [[1]] * 4)
    >>> round(float(found.z[0]) ** 2, 3)  # Pearson's chi-square of the two-by-two table
    2.0
    """
    model = single_fit(params).model
    if model.intercept_shape or "rows" not in model._supports:
        raise ValueError(
            f"`score_test` needs one logit a row and no strata, so it does not support {model}. "
            "Compare two fits with `likelihood_ratio_test`."
        )
    fit = UnpenalizedFit(params, X, y, weights=weights, offset=offset, fit_intercept=fit_intercept)
    n, names = len(fit.inputs.y), frames.column_labels(candidates)
    frames.check_rows_aligned(X=X, y=y, weights=weights, offset=offset, candidates=candidates)
    table = _checked(candidates, n)
    arguments.check_cells(fit.inputs.X, "`score_test` holds a number")

    def cut(null: score.Null) -> score.Null:
        residuals, curvatures, shares = padding.first_lanes(null[1:4], n)
        basis = padding.first(null.basis, n, axis=1)
        return null._replace(basis=basis, residuals=residuals, curvatures=curvatures, shares=shares)

    null = fit.run(score.null_of, cut, takes_firth=False)
    row, weights = None, primals(fit.inputs.weights)
    if fit_intercept and is_readable(weights):
        row = 0 if weights is None else int(np.argmax(weights))

    def scores_of(block: Any) -> score.Scores:
        return run(score.scores, null, *_converted(block, row), cache=SMALL)

    if is_plain() and is_concrete(table) and not isinstance(table, jax.Array):
        # Each block is waited for, or JAX would run ahead and hold them all.
        parts = [jax.block_until_ready(scores_of(block)) for block in _blocks(table)]
        library = np if is_readable(parts) else jnp
        found = jax.tree.map(lambda *each: library.concatenate(each), *parts)
    else:
        found = scores_of(table)
    if is_readable(found.is_finite) and (bad := np.flatnonzero(~np.asarray(found.is_finite))).size:
        column = frames.describe_column(bad[0], conversion.column_names(candidates))
        raise ValueError(
            f"In `candidates`, {column} holds NaN, infinity or a value too large for "
            f"{found.z.dtype} ({len(bad):,} such columns in all). Fill in missing values, as with "
            "the column's mean, or give those rows a weight of 0."
        )
    return ScoreTest(*run(_tests, found.z, found.se, cache=SMALL), names)


def _checked(candidates: Features, n: int) -> Any:
    """The candidates as something of `n` rows that can be sliced, with no copy of a large table."""
    table: Any = candidates
    if isinstance(table, FactorTable):
        table = diagnosis.on_host(table)
    if not (is_sparse(table) or isinstance(table, np.ndarray) or frames.column_labels(table)):
        table = conversion.numeric(table, "candidates", may_miss=True)
    if len(table.shape) != 2 or table.shape[0] != n or table.shape[1] == 0:
        raise ValueError(
            f"`candidates` must have a row for each of the {n} rows of `X`, and a column for each "
            f"test, but its shape is {table.shape}. Transpose it, or for one column pass "
            "`np.reshape(candidates, (-1, 1))`."
        )
    is_compressed = getattr(table, "format", None) in ("csc", "csr")
    return canonical(table) if is_sparse(table) and not is_compressed else table


def _blocks(table: Any) -> Iterator[Any]:
    """A few columns at a time. A sparse block is filled in if that is quicker."""
    (n, m), width = table.shape, score.block_width(table.shape[0])
    if not is_sparse(table):
        yield from _in_parts(table, width)
        return
    wide = max(m * _SPARSE_ENTRIES // max(table.nnz, 1) // width, 1) * width
    for block in _in_parts(table, wide):
        if block.nnz < _FILLED_SHARE * n * block.shape[1]:
            yield block
        else:
            yield from (part.toarray() for part in _in_parts(block.tocsc(), width))


def _in_parts(table: Any, width: int) -> Iterator[Any]:
    by_position = getattr(table, "iloc", table)
    return (by_position[:, first : first + width] for first in range(0, table.shape[1], width))


def _converted(block: Any, row: int | None) -> tuple[AnyArray | SparseMatrix, np.ndarray | None]:
    """A block as JAX takes it, and what has been subtracted from its columns.

    Beside an intercept, a `row` is subtracted before rounding, so a large mean costs no digits.
    """
    if is_sparse(block):
        return sparse_matrix(canonical(block)), None
    block = conversion.numeric(block, "candidates", may_miss=True)
    if isinstance(block, jax.Array) or block.dtype.itemsize <= 2:
        return block, None
    if row is None or block.dtype == float_dtype():
        return conversion.floating(block, "candidates"), None
    with np.errstate(all="ignore"):
        centred = np.empty_like(block, float_dtype())
        np.subtract(block, block[row], out=centred, dtype=np.float64)
        return centred, block[row].astype(float_dtype())


def _tests(z: Array, se: Array) -> tuple[Array, Array, Array, Array, Array]:
    from jax.scipy.special import log_ndtr  # here, to keep `import jaxlogit` quick

    # NaN goes in last, so that it stays out of the other candidates' derivatives.
    missing = jnp.isnan(z)
    z, se = jnp.where(missing, 0, z), jnp.where(missing, 1, se)
    log_p = jnp.minimum(math.log(2) + log_ndtr(-jnp.abs(z)), 0)
    found = z, lax.erfc(jnp.abs(z) / 2**0.5), log_p, z * se, se
    return jax.tree.map(lambda a: jnp.where(missing, np.nan, a), found)
