"""The numbers that define one problem, in the user's own units."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.numerics.arrays import FALSE, along_rows, as_float, epsilon, is_half, real
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.numerics.matrices.masked_rows import (
    broken_rows,
    is_kept,
    rows_in_use,
    with_masked_rows_cleared,
)
from jaxlogit._src.numerics.matrices.staging import Layout, Ranges, stage, typical_difference
from jaxlogit._src.problem.firth import FirthObjective
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.class_weights import weighted_by_class
from jaxlogit._src.problem.models.several_logits import SeveralLogits
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.penalties.elastic_net import ElasticNet
from jaxlogit._src.problem.penalties.quadratic import SplitQuadratic
from jaxlogit._src.problem.restating import restated
from jaxlogit._src.problem.rows import Rows, RowSummary
from jaxlogit._src.problem.terms import Term

_STATIC = {"static": True}
_KINK_ROUNDINGS = 32
"""How many roundings of the caller's dtype a gradient, such as `l1_max` finds, may be off by."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """The model, the limit on steps, and the static settings that pick the program."""

    model: Model
    intercept: bool = field(metadata=_STATIC)
    platform: str = field(metadata=_STATIC)
    max_iter: Array
    standardize: bool = field(default=False, metadata=_STATIC)
    firth: bool = field(default=False, metadata=_STATIC)
    history: bool | Callable[[PyTree], PyTree] = field(default=False, metadata=_STATIC)
    progress: bool = field(default=False, metadata=_STATIC)
    own_units: bool = field(default=False, metadata=_STATIC)
    """Whether the solver acts on the user's own parameters, with no shift or scale."""
    penalizes_all: bool = field(default=False, metadata=_STATIC)
    mesh: Mesh | None = field(default=None, metadata=_STATIC)
    """The mesh over which a sweep spreads its lanes."""
    unrolled: bool = field(default=False, metadata=_STATIC)
    balanced: bool = field(default=False, metadata=_STATIC)
    """Whether each class gets the same total weight."""
    summed: bool = field(default=False, metadata=_STATIC)
    """Whether J holds the sum of the rows' losses, and not their mean."""
    wide: bool = field(default=True, metadata=_STATIC)
    """Whether the solver can use float64."""
    fixed_steps: bool = field(default=False, metadata=_STATIC)
    """Whether `tol` is known to be 0, and the steps are few enough for a scan."""
    length: int = field(default=0, metadata=_STATIC)
    """`max_iter` where it is the length of a history or of a scan, and otherwise 0."""
    sound_rows: bool = field(default=False, metadata=_STATIC)
    """Whether every row is known to count, or to be padding that holds only valid numbers."""

    def width(self, features: int) -> int:
        """The columns of the working matrix: the `features`, and any for the intercept."""
        return features + 1 if self.intercept else features

    @property
    def _calls_user_code(self) -> bool:
        return callable(self.history)


def floats(tree: PyTree) -> PyTree:
    """Convert every array to JAX's float dtype, except a model's own."""

    def is_model(node: object) -> bool:
        return isinstance(node, Model)

    return jax.tree.map(lambda a: a if is_model(a) else as_float(a), tree, is_leaf=is_model)


class Inputs(NamedTuple):
    """The arrays that define a problem, as a pytree. None stands for an argument not given."""

    X: Any
    y: Any
    weights: Any
    offset: Array | None
    l2: Any
    l1: Array | None = None
    lower: Array | None = None
    upper: Array | None = None
    penalty: Penalty | None = None
    class_weight: Array | None = None
    unpadded: Array | None = None
    """If X has been padded, the counts of its own rows and columns, and of a grid's penalties."""
    origin: Array | None = None
    """What was subtracted from the user's X before it was rounded to float32."""
    intercept_l2: Array | None = None

    def staged(self, settings: Settings, ranges: Ranges = "pilot") -> "Inputs":
        """Convert to floats, with X as a `Design`. With "whole" `ranges`, weights are filled in.

        Coordinates ignore weights, so that lanes can share them.
        """
        if isinstance(self.X, Design):
            return self
        model = settings.model
        sound, used = self.with_sound_rows(model, settings.sound_rows)
        X, y, weights = model._features(self.X, used), sound.y, sound.weights
        if weights is None and ranges == "whole":
            weights = jnp.ones(len(y), y.dtype)
        ranges = "none" if settings.own_units else ranges
        live = None if self.unpadded is None else self.unpadded[0]
        # A penalty on the intercept would not be diagonal over shifted columns.
        layout = Layout(settings.intercept, self.intercept_l2 is None, settings.platform, ranges)
        design = stage(X, layout, used, live, self.origin)
        if X is not self.X:
            design = replace(design, removed=typical_difference(self.X, X, used))
        return Inputs(design, y, weights, sound.offset, *floats(self[4:]))

    def with_sound_rows(self, model: Model, known: bool = False) -> tuple["Inputs", Array | None]:
        """Convert labels, weights and offsets to floats, with placeholders for bad ones.

        A row that has a weight, and anything bad in it, gets a weight of NaN. Also returns the rows
        that X must be right in, or None for all, as when all are `known` to count.
        """
        y, weights, offset = floats(self[1:4])
        if y is not None:
            y = model._exact_labels(y, is_half(self.y))
        if weights is None or known:
            return self._replace(y=y, weights=weights, offset=offset), None
        used, by_cell = rows_in_use(self.X, weights), weights.ndim == y.ndim == 2

        def by_weight(flags: Array) -> Array:
            return along_rows(flags if flags.ndim <= weights.ndim else flags.all(axis=1), weights)

        valid = jnp.asarray((model._one_class if by_cell else model).valid_labels(y))
        if y.ndim == 1:
            valid &= is_kept(y, used)
        placeholder = real(0)
        if not by_cell:  # the first good label, by a sum, since an index would gather sharded rows
            first = (jnp.arange(y.shape[0]) == valid.argmax()) & valid
            placeholder = lax.stop_gradient(jnp.where(along_rows(first, y), y, 0).sum(axis=0))
        y = jnp.where(along_rows(valid, y), y, placeholder)
        good = by_weight(valid) & by_weight(~broken_rows(self.X))
        if offset is not None:
            kept = is_kept(offset, along_rows(used, offset))
            offset, good = jnp.where(kept, offset, 0), good & by_weight(kept)
        weights = jnp.where(good | (weights == 0), weights, np.nan)
        return self._replace(y=y, weights=weights, offset=offset), used

    def cleaned(self, model: Model, known: bool = False) -> "Inputs":
        """`with_sound_rows` and a clean copy of X, for callers that do not stage X."""
        sound, used = self.with_sound_rows(model, known)
        return sound if used is None else sound._replace(X=with_masked_rows_cleared(self.X, used))

    def valid_penalties(self) -> Array:
        strengths = self.l2, self.l1, self.intercept_l2
        checks = [(a >= 0) & (a < np.inf) for a in strengths if a is not None]
        if self.lower is not None and self.upper is not None:
            checks.append(
                (self.lower <= self.upper) & (self.lower < np.inf) & (self.upper > -np.inf)
            )
        if self.penalty is not None:
            checks.append(jnp.asarray(self.penalty.valid()))
        return reduce(and_, [check.all() for check in checks])

    def summarized(self, model: Model, may_be_empty: bool = False) -> tuple[Rows, RowSummary]:
        """The rows and their summary. A NaN in X is not seen here, but shows in the first pass."""
        shares, summary = summarize_rows(model, self.weights, self.y, self.offset, may_be_empty)
        rows = Rows(shares, self.y, self.offset)
        return rows, summary._replace(valid=summary.valid & self.valid_penalties())

    def objective(self, settings: Settings) -> Objective:
        """The objective of staged inputs, in the design's coordinates."""
        model, inputs = settings.model, self
        if settings.balanced or self.class_weight is not None:
            y, weights = weighted_by_class(model, self.y, self.weights, self.class_weight)
            inputs = self._replace(y=y, weights=weights)
        rows, summary = inputs.summarized(model, may_be_empty=settings.summed)
        if settings.own_units and isinstance(model, SeveralLogits):
            # Such a solver's parameters are left as its steps make them.
            summary = summary._replace(labels=FALSE)
        variance = self.X.column_variance(rows.weights) if settings.standardize else None
        net, terms = self.penalties(settings, variance)
        n = real(self.X.n_rows) if self.unpadded is None else self.unpadded[0]
        given = Objective(
            self.X, rows, summary, net, model, terms=terms, n_rows=n, wide=settings.wide
        )
        objective = restated(given, settings.summed)
        return FirthObjective.of(objective) if settings.firth else objective

    def penalties(
        self, settings: Settings, variance: Array | None
    ) -> tuple[ElasticNet, tuple[Term, ...]]:
        """The penalties in working units. Given the `variance`, the columns are standardized."""
        design, scale = self.X, self.X.scale
        unit = scale
        if variance is not None:
            unit = along_rows(scale, variance) * jnp.sqrt(jnp.where(variance > 0, variance, 1))

        def working(given: Array | None, factor: Array, first: ArrayLike = 0.0) -> Any:
            if given is None:
                return None
            return design.per_column(along_rows(given, factor) * along_rows(factor, given), first)

        l2 = working(self.l2, unit**2, 0.0 if self.intercept_l2 is None else self.intercept_l2)
        if self.unpadded is not None:  # a ridge keeps the empty columns from looking aliased
            l2 += along_rows(design.per_column(jnp.arange(len(scale)) >= self.unpadded[1]), l2)
        net = ElasticNet(
            l2,
            working(self.l1, unit),
            working(self.lower, 1 / scale, -np.inf),
            working(self.upper, 1 / scale, np.inf),
            settings.penalizes_all,
            _KINK_ROUNDINGS * epsilon(),
        )
        if self.penalty is None:
            return net, ()
        shape, penalty = (design.width, *settings.model.logit_shape), self.penalty
        # A solver with a learning rate takes the steps of a hand-written loop.
        if isinstance(penalty, SplitQuadratic) and len(scale) and not settings.own_units:
            penalty = penalty.factored(settings.platform)
        return net, (Term.of(penalty, unit, design.first_feature, shape),)


def summarize_rows(
    model: Model, weights: Array | None, y: Array, offset: Array | None, may_be_empty: bool = False
) -> tuple[Array, RowSummary]:
    """Each row's share of the weight, and the totals. NumPy's arrays stay NumPy's.

    If the rows `may_be_empty`, weights that are all zero are valid, and their shares are zero.
    """
    valid = model.valid_labels(y).all()
    if may_be_empty and weights is not None:
        valid |= ~weights.any()
    if weights is None:
        n = y.shape[0]
        weight = jnp.asarray(n, float) if jax.export.is_symbolic_dim(n) else real(n)
        shares = jnp.full(n, 1 / n, y.dtype)
    else:
        weight = weights.sum(axis=0)
        # One of several labels may be missing in every row.
        may_be_zero = may_be_empty or weights.ndim == 2
        shares = weights / (weight + (weight == 0) if may_be_zero else weight)
        valid &= (weights >= 0).all()
    valid, mean_offset = valid & (weight.sum() < np.inf), None
    if offset is not None:
        valid &= (abs(offset) < np.inf).all()
        mean_offset = (along_rows(shares, offset) * offset).sum(axis=0)
    if may_be_empty and weights is not None:
        # Without any row the summary would be NaN, so it is then that of labels of zero.
        has_rows, even = weight.any(), 1 / y.shape[0]
        labels = model._summarize(jnp.where(has_rows, y, 0), jnp.where(has_rows, shares, even))
    else:
        valid, labels = valid & (weight.sum() > 0), model._summarize(y, shares)
    return shares, RowSummary(valid, weight, labels, mean_offset)
