"""The objective of a stream. Reading is what costs, so each evaluation sums the curvature too."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.design import Design
from jaxlogit._src.design.matrix import Matrix
from jaxlogit._src.design.sparse import Sparse
from jaxlogit._src.design.staging import coordinates
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.kernels import Deferred
from jaxlogit._src.host.sparse_input import is_sparse
from jaxlogit._src.optimum.warm_start import with_prior
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective, Point, Rows
from jaxlogit._src.streaming.blocks import Blocks
from jaxlogit._src.streaming.source import Source
from jaxlogit._src.streaming.survey import Survey

_PRIOR_LOGIT_SPREAD = 2.0
"""Of the effect of a column's typical non-zero value."""


class _StreamedMatrix(Deferred):
    has_blocks, can_take_rows, fuses = False, False, Matrix.fuses
    entries = 0
    """That are held in memory."""
    shape: tuple[int, int]


@dataclass(frozen=True)
class StreamObjective(Objective):
    platform = None

    @classmethod
    def of(
        cls, settings: Settings, given: Inputs, source: Source, survey: Survey
    ) -> "StreamObjective":
        """`given` has the penalties."""
        (count, d), model, sparse = (
            survey.sample.X.shape,
            settings.model,
            is_sparse(survey.sample.X),
        )
        shift, scale = coordinates(
            survey.ranges[0], survey.ranges[1], settings.intercept and not sparse
        )
        width, k = d + settings.intercept, int(np.prod(model.logit_shape))
        sums_hessian = not sparse and plan.stream_sums_hessian(width**2 * k ** (1 + model.coupled))
        cells = width * k if sums_hessian else survey.sample.X.size // count + 1 + k

        def matrix(X: Any) -> Any:
            if sparse:
                return Sparse(X, settings.platform, scale, settings.intercept)
            return Dense(
                X, settings.platform, shift if shift.any() else None, scale, settings.intercept
            )

        def over(chunks: Any, weight: Any, n_rows: int) -> Any:
            blocks = Blocks(chunks, weight, plan.stream_block_rows(source.n_rows, cells))
            streamed = _StreamedMatrix(blocks, lambda block: matrix(block.X))
            streamed.shape = blocks.length, width
            whole = Deferred(blocks, lambda block: block)
            rows = Rows(whole[2], whole[1], None if survey.sample.offset is None else whole[3])
            design = Design(streamed, shift, scale, settings.intercept, n_rows)
            penalty = given._replace(X=design).penalty(settings, survey.variance)
            return cls(
                design,
                rows,
                survey.tally,
                penalty,
                model,
                sums="hessian" if sums_hessian else "moments",
            )

        sample = over([survey.sample], survey.sample.weights.sum(dtype=float), count)
        if sums_hessian:
            # A rare column can separate the sample. A weak prior keeps a start from it where the
            # whole stream still has curvature.
            sizes = np.abs((survey.sample.X - shift.astype(np.float32)) * scale.astype(np.float32))
            typical = np.where(sizes.any(axis=0), (sizes**2).sum(axis=0) / sizes.sum(axis=0), 1)
            sample = with_prior(sample, (typical / _PRIOR_LOGIT_SPREAD) ** 2 / count)
        return replace(over(source, survey.tally.weight, source.n_rows), sample=sample)

    def default_method(self, lanes_share_X: bool) -> plan.Method:
        return plan.Method("factored") if self.sums == "hessian" else plan.Method("matrix_free", 4)

    def can_factor_hessian(self, has_lanes: bool) -> bool:
        return self.sums == "hessian" or self.size <= plan.FEW_PRODUCTS

    def in_float64(self) -> "StreamObjective":
        """Its blocks are made in whichever dtype is in force."""
        return self

    def evaluate(self, theta: Array) -> Point:
        return super().evaluate(theta)._replace(product=None)

    def logits(self, point: Point) -> Array:
        return self.logits_at(point.theta)
