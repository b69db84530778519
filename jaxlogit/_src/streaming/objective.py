"""The objective of a stream. Reading is what costs, so each evaluation sums the curvature too."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.design import Design
from jaxlogit._src.design.sparse import Sparse
from jaxlogit._src.design.staging import coordinates
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.kernels import Deferred
from jaxlogit._src.host.sparse_input import is_sparse
from jaxlogit._src.optimum.warm_start import with_prior
from jaxlogit._src.problem.deferred import DeferredMatrix, DeferredObjective
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.rows import Rows
from jaxlogit._src.streaming.blocks import Blocks
from jaxlogit._src.streaming.source import Source
from jaxlogit._src.streaming.survey import Survey

_PRIOR_LOGIT_SPREAD = 2.0
"""Of the effect of a column's typical non-zero value."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StreamObjective(DeferredObjective):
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
        sums_hessian = sums_hessian and given.penalty is None and "rows" in model.supports
        cells = width * k if sums_hessian else survey.sample.X.size // count + 1 + k

        def matrix(X: Any) -> Any:
            if sparse:
                return Sparse(X, settings.platform, scale, settings.intercept)
            return Dense(
                X, settings.platform, shift if shift.any() else None, scale, settings.intercept
            )

        def over(chunks: Any, weight: Any, n_rows: int) -> Any:
            blocks = Blocks(chunks, weight, plan.stream_block_rows(source.n_rows, cells))
            whole = Deferred(blocks)
            streamed = DeferredMatrix(blocks, matrix, whole[0])
            streamed.shape = blocks.length, width
            rows = Rows(whole[2], whole[1], None if survey.sample.offset is None else whole[3])
            design = Design(streamed, shift, scale, settings.intercept, n_rows)
            net, terms = given._replace(X=design).penalties(settings, survey.variance)
            sums: Any = "hessian" if sums_hessian else "moments"
            return model.restate(
                cls(design, rows, survey.tally, net, model, sums=sums, terms=terms)
            )

        sample = over([survey.sample], survey.sample.weights.sum(dtype=float), count)
        if sums_hessian:
            # A rare column can separate the sample. A weak prior keeps a start from it where the
            # whole stream still has curvature.
            sizes = np.abs((survey.sample.X - shift.astype(np.float32)) * scale.astype(np.float32))
            typical = np.where(sizes.any(axis=0), (sizes**2).sum(axis=0) / sizes.sum(axis=0), 1)
            sample = with_prior(sample, (typical / _PRIOR_LOGIT_SPREAD) ** 2 / count)
        whole = over(source, survey.tally.weight, source.n_rows)
        return whole if whole.terms else replace(whole, sample=sample)

    def default_method(self, lanes_share_X: bool) -> plan.Method:
        factors = self.sums == "hessian" or (self.terms and self.can_factor_hessian(False))
        return plan.Method("factored") if factors else plan.Method("matrix_free", 4)

    def can_factor_hessian(self, has_lanes: bool) -> bool:
        return self.sums == "hessian" or self.size <= plan.FEW_PRODUCTS

    def in_float64(self) -> "StreamObjective":
        """Its blocks are made in whichever dtype is in force."""
        return self
