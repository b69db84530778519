"""The objective of a stream. Passes are costly, so each evaluation also sums the curvature."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.api.streaming.blocks import Blocks
from jaxlogit._src.api.streaming.source import Chunk
from jaxlogit._src.api.streaming.statistics import Statistics
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.blocks import Deferred, row_map
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.host.inputs.sparse_input import is_sparse
from jaxlogit._src.numerics.arrays import as_float, divide, float_dtype
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.numerics.matrices.matrix import Matrix
from jaxlogit._src.numerics.matrices.sparse import SEGMENT, Sparse, SparseMatrix
from jaxlogit._src.numerics.matrices.staging import coordinates
from jaxlogit._src.problem.deferred import DeferredMatrix
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.restating import restated
from jaxlogit._src.problem.rows import Rows, RowSummary
from jaxlogit._src.solving.stages.quasi_newton import with_prior

_PRIOR_LOGIT_SPREAD = 2.0
"""The prior's standard deviation, in logits, for the effect of a column's typical non-zero value.
"""


class Stream(NamedTuple):
    """A stream as a compiled program sees it: arrays whose shapes do not depend on its length."""

    blocks: Blocks
    n_rows: Array | np.floating
    summary: RowSummary
    ranges: Array | np.ndarray
    variance: Array | None
    sample: Chunk
    """The first pass's sample of rows, padded to form one block."""

    @classmethod
    def of(cls, settings: Settings, given: Inputs, statistics: Statistics, n_rows: int) -> "Stream":
        sample, k = statistics.sample, math.prod(settings.model.logit_shape)
        (count, d), sparse = sample.X.shape, is_sparse(sample.X)
        whole = _sums_hessian(settings, given, d, sparse)
        length = plan.stream_block_rows(
            n_rows, (d + 1) * k if whole else sample.X.size // count + 1 + k
        )
        offset = None if sample.offset is None else sample.offset.shape[1:]
        blocks = Blocks(length, d, None, sample.y.shape[1:], offset, float_dtype())
        its_own = replace(blocks, length=plan.round_up(count, 1, 1024))
        if sparse:
            needed = int(plan.ceil_div(np.diff(sample.X.indptr), SEGMENT).sum())
            room = max(needed * length // count, plan.ceil_div(statistics.longest, SEGMENT))
            blocks = replace(blocks, segments=plan.segment_capacity(room, 2))
            its_own = replace(its_own, segments=plan.segment_capacity(needed, 1))
        shares = sample.weights / sample.weights.sum(dtype=float)
        block = its_own.joined([sample._replace(weights=shares)])
        found = cls(
            blocks,
            np.float64(n_rows),
            statistics.summary,
            statistics.ranges,
            statistics.variance,
            block,
        )
        return jax.tree.map(lambda a: a.astype(float_dtype()) if a.dtype.kind == "f" else a, found)

    def objective(self, settings: Settings, given: Inputs) -> Objective:
        """The objective over the stream's rows, with the penalties that `given` holds."""
        blocks, model, sparse = self.blocks, settings.model, self.blocks.segments is not None
        # A sparse column with a zero in it has no shift, since its range holds 0.
        shift, scale = coordinates(self.ranges[0], self.ranges[1], settings.intercept)
        layout = shift, scale, Static((settings.platform, settings.intercept))

        def over(matrix: Matrix | DeferredMatrix, rows: Rows, n: int, **more: Any) -> Objective:
            design = Design(matrix, shift, scale, settings.intercept, n)
            net, terms = given._replace(X=design).penalties(settings, self.variance)
            more |= {"terms": terms, "n_rows": self.n_rows, "wide": settings.wide}
            objective = Objective(design, rows, self.summary, net, model, **more)
            return restated(objective, settings.summed)

        block, width = Deferred(blocks), settings.width(blocks.columns)
        entries = blocks.length * width if blocks.segments is None else blocks.segments * SEGMENT
        matrix = DeferredMatrix(
            blocks, _matrix, (block[0], *layout), shape=(blocks.length, width), entries=entries,
            platform=settings.platform,
        )  # fmt: skip
        rows = Rows(
            _floats(block[2]),
            _floats(block[1]),
            None if blocks.offset is None else _floats(block[3]),
        )
        has_hessian = _sums_hessian(settings, given, blocks.columns, sparse)
        whole = over(matrix, rows, blocks.length, sums="hessian" if has_hessian else "moments")
        if whole.terms:
            return whole
        X, y, weights, offset = self.sample
        sample = over(_matrix(X, *layout), Rows(weights, y, offset), len(y))
        if has_hessian:
            # A rare column can separate the sample. A weak prior keeps the sample's optimum, from
            # which the search starts, where the whole stream still has curvature.
            _, sizes, squares = sample.design.moments(weights, jnp.abs)
            typical = jnp.where(sizes > 0, divide(squares, sizes), 1)[int(settings.intercept) :]
            sample = with_prior(sample, (typical / _PRIOR_LOGIT_SPREAD) ** 2 / len(y))
        return replace(whole, sample=sample)


def _sums_hessian(settings: Settings, given: Inputs, d: int, sparse: bool) -> bool:
    """Whether each pass sums the whole Hessian, which needs a dense X with few parameters."""
    model, k = settings.model, math.prod(settings.model.logit_shape)
    fits = plan.stream_sums_hessian(settings.width(d) ** 2 * k * model._hessian_block)
    return fits and not sparse and given.penalty is None and "rows" in model._supports


def _matrix(X: Array | SparseMatrix, shift: Array, scale: Array, layout: Static) -> Matrix:
    platform, intercept = layout.value
    if isinstance(X, SparseMatrix):
        return Sparse(X.shifted(shift.astype(X.values.dtype)), platform, scale, intercept)
    return Dense(X, platform, shift, scale, intercept)


_floats = row_map(as_float)
