"""Rao's score for adding a column to a fit (Proceedings of the Cambridge Phil. Soc. 44, 1948).

With `r` what the fit's columns leave of the new one, in a regression weighted by the rows'
curvatures `v`, the score is `r @ residuals` and its information is `r**2 @ v`.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import AnyArray, Features, Numbers
from jaxlogit._src.api.inference import arguments, printing
from jaxlogit._src.api.inference.after_fit import UnpenalizedFit
from jaxlogit._src.api.inference.finished_fit import single_fit
from jaxlogit._src.api.inference.information import Information
from jaxlogit._src.api.inference.sandwich import Errors
from jaxlogit._src.api.inference.tables import p_value
from jaxlogit._src.api.sweeps.refits import each_wanted
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import (
    is_concrete,
    is_plain,
    is_readable,
    platform_of,
    primals,
    run,
)
from jaxlogit._src.host.inputs import conversion, frames, padding
from jaxlogit._src.host.inputs.sparse_input import canonical, is_sparse, sparse_matrix
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.numerics.arrays import as_float, epsilon, float_dtype, matmul, power_of_two
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.numerics.matrices.whitening import FINEST_RESOLUTION
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.results import Params

if TYPE_CHECKING:
    import pandas as pd

_BLOCK_CELLS, _FEWEST_COLUMNS = 2**21, 16
"""Smaller blocks are slowed by their launches, and narrower ones waste most of a cache line."""
_SPANNED_ROUNDINGS = 8
"""A column is spanned if it cancels to this many roundings: its own, X's and a product's."""
_LEAST_LEFT = 0.01
"""A sparse column's information is a difference, which below this share loses two digits."""
_MODERATE = 2.0**30
"""Within this factor of 1, a column's squares can be summed in float32."""
_SPARSE_ENTRIES = 2**22
"""A sparse block of this many entries takes about 200 MB while it is converted."""
_FILLED_SHARE = 1 / 25
"""A stored entry costs far more than a dense cell, so a block fuller than this is filled in."""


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


class _Null(NamedTuple):
    """What the tests need of the fit. The rows' weights are shares of their total."""

    basis: Array
    """The fit's columns, made orthonormal under the `curvatures`, as `(columns, rows)`."""
    residuals: Array
    """These and the `curvatures` include the weights."""
    curvatures: Array
    shares: Array
    amounts: Array
    """Maps a column's coordinates in the basis to the size of each column of X within it."""
    n_obs: Array
    has_intercept: Array


class _Scores(NamedTuple):
    """One value for each candidate."""

    z: Array
    se: Array
    is_finite: Array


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

    def cut(null: _Null) -> _Null:
        residuals, curvatures, shares = padding.first_lanes(null[1:4], n)
        basis = padding.first(null.basis, n, axis=1)
        return null._replace(basis=basis, residuals=residuals, curvatures=curvatures, shares=shares)

    null = fit.run(_null_of, cut, takes_firth=False)
    row, weights = None, primals(fit.inputs.weights)
    if fit_intercept and is_readable(weights):
        row = 0 if weights is None else int(np.argmax(weights))

    def scores_of(block: Any) -> _Scores:
        return run(_scores, null, *_converted(block, row), cache=SMALL)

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
    (n, m), width = table.shape, _block_width(table.shape[0])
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


def _null_of(info: Information, inputs: Inputs, errors: Errors) -> _Null:
    model, design, shares = info.objective.model, info.objective.design, info.rows.weights
    curvatures = info.objective.curvature_of(info.logits).total
    # X was rounded before it was shifted.
    squares = design.moments(jnp.abs(curvatures))[2]
    squares += jnp.abs(curvatures).sum() * design.per_column(design.shift * design.scale) ** 2
    return _Null(
        info.scores(jnp.ones((len(shares), 1))).T,
        -shares * model.slope(info.logits, info.targets),
        curvatures,
        shares,
        lax.stop_gradient(jnp.sqrt(squares)[:, None] * info.factor),
        errors.copies(inputs).sum(),
        jnp.asarray(design.intercept),
    )


def _block_width(rows: int) -> int:
    return max(_BLOCK_CELLS // rows, _FEWEST_COLUMNS)


def _scores(null: _Null, candidates: Array | SparseMatrix, origin: Array | None = None) -> _Scores:
    """Score each candidate. `origin` was subtracted from each column before it was rounded."""
    if isinstance(candidates, SparseMatrix):
        return _of_sparse(null, candidates)
    m, width = candidates.shape[1], _block_width(candidates.shape[0])
    if m <= width:
        return _of_block(null, candidates, origin)

    @jax.checkpoint  # or reverse mode would keep every block, as floats
    def from_column(first: Array) -> _Scores:
        cut = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=width, axis=-1)
        return _of_block(null, *jax.tree.map(cut, (candidates, origin)))

    # The last block overlaps the one before it, so that one program serves all.
    blocks = lax.map(from_column, np.minimum(np.arange(0, m, width, dtype=np.int32), m - width))
    whole = (m - 1) // width * width
    return jax.tree.map(lambda a: jnp.concatenate([a.ravel()[:whole], a[-1, whole - m :]]), blocks)


def _of_block(null: _Null, block: Array, origin: Array | None = None) -> _Scores:
    columns, unit = as_float(block), jnp.ones(block.shape[1])
    is_finite = jnp.ones(block.shape[1], bool)
    if jnp.issubdtype(block.dtype, jnp.floating):
        columns = jnp.where(null.shares[:, None] > 0, columns, 0)
        is_finite = jnp.isfinite(columns).all(axis=0)
        # A NaN would reach the other columns' derivatives, and extreme units would overflow.
        unit = 1 / power_of_two(jnp.where(is_finite, jnp.abs(lax.stop_gradient(columns)).max(0), 1))
        columns = jnp.where(is_finite, columns * unit, 0)
    # A byte's mean is too small to cost digits, and a scan of bytes should be quick.
    shift = _shift(null, columns) if block.dtype.itemsize > 1 else jnp.zeros_like(unit)
    columns -= shift
    weighted = null.basis * null.curvatures[None]
    coordinates = matmul(weighted, columns)
    left = columns - matmul(null.basis.T, coordinates)
    # Rounding leaves a little of the basis in `left`, which would pass for information.
    again = matmul(jnp.concatenate([null.residuals[None], weighted]), left)
    information = matmul(null.curvatures, left * left) - (again[1:] ** 2).sum(axis=0)
    sizes = (coordinates**2 + matmul(null.amounts, coordinates) ** 2).sum(axis=0)
    noise = max(_SPANNED_ROUNDINGS * epsilon(), FINEST_RESOLUTION) ** 2 * sizes
    if jnp.issubdtype(block.dtype, jnp.floating):  # it was rounded before it was shifted
        noise += (max(epsilon(), FINEST_RESOLUTION) * shift) ** 2 * null.curvatures.sum()
    if origin is not None:
        noise += (FINEST_RESOLUTION * origin * unit) ** 2 * null.curvatures.sum()
    found = _standardized(null, again[0], information, information > noise)
    return _Scores(found.z, found.se * unit, is_finite)


def _shift(null: _Null, columns: Array) -> Array:
    """Beside an intercept, the point of each column's range that is nearest zero.

    It serves the blocks that `_converted` cannot centre, as they are traced or rounded already.
    """
    columns = lax.stop_gradient(columns)
    counted = jnp.where(null.shares[:, None] > 0, columns, columns[null.shares.argmax()])
    return jnp.where(null.has_intercept, jnp.clip(0, counted.min(axis=0), counted.max(axis=0)), 0)


def _of_sparse(null: _Null, candidates: SparseMatrix) -> _Scores:
    """Score by products with the stored entries. A column that would lose digits is made dense."""
    m, platform = candidates.shape[1], platform_of(candidates)
    counted = null.shares[candidates.rows][:, None] > 0
    X = replace(candidates, values=jnp.where(counted, candidates.values, 0))
    is_moderate = jnp.abs(X.values) < _MODERATE  # which NaN is not
    moderate, others = (
        replace(X, values=jnp.where(a, X.values, 0)) for a in (is_moderate, ~is_moderate)
    )

    def along(vector: Array) -> Array:
        return moderate.transpose_times(vector, platform)

    coordinates = lax.map(along, null.basis * null.curvatures[None])
    score = along(null.residuals) - matmul(matmul(null.basis, null.residuals), coordinates)
    squares = moderate.transpose_times(null.curvatures, platform, jnp.square)
    information = squares - (coordinates**2).sum(axis=0)
    is_sound = (others.counts(platform) == 0) & (squares > _MODERATE**-2)
    is_sound &= information > _LEAST_LEFT * squares

    def filled_in(column: Array) -> _Scores:
        cells = jnp.where(X.columns == column, X.values, 0).sum(axis=1)
        dense = jax.ops.segment_sum(cells, X.rows, X.shape[0])[:, None]
        return jax.tree.map(jnp.squeeze, _of_block(null, dense))

    wanted = ~is_sound & (X.counts(platform) > 0) & jnp.isfinite(null.n_obs)
    found = _standardized(null, score, information, is_sound)
    again = partial(each_wanted, filled_in, wanted, found, m, checkpoints=True)
    return only_if(wanted.any(), again, found)


def _standardized(null: _Null, score: Array, information: Array, is_usable: Array) -> _Scores:
    # NaN goes in last, so that it stays out of the other columns' derivatives.
    se = lax.rsqrt(null.n_obs * jnp.where(is_usable, information, 1))
    z, se = (jnp.where(is_usable, a, np.nan) for a in (null.n_obs * score * se, se))
    return _Scores(z, se, jnp.ones(len(z), bool))


def _tests(z: Array, se: Array) -> tuple[Array, Array, Array, Array, Array]:
    from jax.scipy.special import log_ndtr  # here, to keep `import jaxlogit` quick

    # NaN goes in last, so that it stays out of the other candidates' derivatives.
    missing = jnp.isnan(z)
    z, se = jnp.where(missing, 0, z), jnp.where(missing, 1, se)
    log_p = jnp.minimum(math.log(2) + log_ndtr(-jnp.abs(z)), 0)
    found = z, p_value(z), log_p, z * se, se
    return jax.tree.map(lambda a: jnp.where(missing, np.nan, a), found)
