"""The numbers that define one problem, in the user's own units."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, is_half
from jaxlogit._src.basics.model import Model
from jaxlogit._src.design.design import Design
from jaxlogit._src.design.junk import broken_rows, is_kept, rows_in_use, without_junk
from jaxlogit._src.design.staging import Ranges, stage, typical_difference
from jaxlogit._src.execution.control import surely
from jaxlogit._src.execution.kernels import Found, cheap_kernel, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import place
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.problem.class_weights import weighted_by_class
from jaxlogit._src.problem.firth import FirthObjective
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties import ElasticNet
from jaxlogit._src.problem.rows import Rows, Tally
from jaxlogit._src.problem.terms import Term

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """What picks the program, and the model. Every other argument of a fit is an array."""

    model: Any
    intercept: bool = field(metadata=_STATIC)
    platform: str = field(metadata=_STATIC)
    max_iter: int = field(default=0, metadata=_STATIC)
    standardize: bool = field(default=False, metadata=_STATIC)
    firth: bool = field(default=False, metadata=_STATIC)
    history: Any = field(default=False, metadata=_STATIC)
    progress: bool = field(default=False, metadata=_STATIC)
    own_units: bool = field(default=False, metadata=_STATIC)
    """The solver acts on the user's own parameters."""
    penalizes_all: bool = field(default=False, metadata=_STATIC)
    mesh: Any = field(default=None, metadata=_STATIC)
    """Over which a sweep spreads its lanes."""
    unrolled: bool = field(default=False, metadata=_STATIC)
    balanced: bool = field(default=False, metadata=_STATIC)
    """Each class gets the same weight."""

    @property
    def calls_user_code(self) -> bool:
        return callable(self.history)


def floats(tree: Any) -> Any:
    """Every array as the steering holds numbers. A model's own are as they should be."""

    def is_model(node: Any) -> bool:
        return isinstance(node, Model)

    return jax.tree.map(lambda a: a if is_model(a) else xp.rounded(a), tree, is_leaf=is_model)


def row_floats(rows: Any) -> Any:
    """A value for each row, as kernels take numbers."""
    if rows is None or not xp.on_host:
        return floats(rows)
    return np.asarray(rows, float_dtype())


class Inputs(NamedTuple):
    """A pytree, in which None stands for an argument that was not given."""

    X: Any
    y: Any
    weights: Any
    offset: Any
    l2: Any
    l1: Any = None
    lower: Any = None
    upper: Any = None
    penalty: Any = None
    class_weight: Any = None

    def staged(self, settings: Settings, lanes: int = 1, ranges: Ranges = "pilot") -> "Inputs":
        """As floats, with X as a `Design` whose padding has no weight.

        Coordinates ignore weights, so that lanes can share them. They must cover every row that
        counts, so weighted data is read whole.
        """
        if isinstance(self.X, Design):
            return self
        weighted = ranges == "whole" or self.weights is not None
        ranges = "none" if settings.own_units else "whole" if weighted else "pilot"
        model, (sound, used) = settings.model, self.with_sound_rows(settings.model)
        logits = lanes * math.prod(model.logit_shape)
        X, y, weights, offset = model.features(self.X, used), sound.y, sound.weights, sound.offset
        design = stage(X, settings.intercept, settings.platform, ranges, logits, used)
        if X is not self.X:
            design = replace(design, removed=typical_difference(self.X, X, used))
        if y is not None and weights is None and (xp.on_host or weighted):
            weights = xp.ones(len(y), y.dtype)
        rows = (
            design.fill(y, y[0] if xp.on_host and y is not None else 0),
            design.fill(weights),
            design.fill(offset),
        )
        return Inputs(design, *rows, *floats(self[4:]))

    def with_sound_rows(self, model: Model) -> tuple["Inputs", Array | None]:
        """With floats for each row, and stand-ins for bad labels and offsets.

        A row that has a weight, and anything bad in it, gets a weight of NaN. Also returns the rows
        that X must be right in, or None for all.
        """
        y, weights, offset = map(row_floats, self[1:4])
        if y is not None:
            y = model.exact_labels(y, is_half(self.y))
        if weights is None or surely((weights > 0).all()):
            return self._replace(y=y, weights=weights, offset=offset), None
        used, by_cell = rows_in_use(self.X, weights), weights.ndim == y.ndim == 2

        def by_weight(flags: Array) -> Array:
            return along_rows(flags if flags.ndim <= weights.ndim else flags.all(axis=1), weights)

        known = xp.asarray((model.per_class if by_cell else model).valid_labels(y))  # type: ignore[union-attr]
        known &= is_kept(y, used) if y.ndim == 1 else True
        stand_in = 0
        if not by_cell:  # the first good label, by a sum, since an index would gather sharded rows
            first = xp.arange(len(y)) == known.argmax()
            stand_in = xp.stop_gradient(xp.where(along_rows(first, y), y, 0).sum(axis=0))
        y = xp.where(along_rows(known, y), y, stand_in)
        good = by_weight(known) & by_weight(~broken_rows(self.X))
        if offset is not None:
            kept = is_kept(offset, along_rows(used, offset))
            offset, good = xp.where(kept, offset, 0), good & by_weight(kept)
        weights = xp.where(good | (weights == 0), weights, np.nan)
        return self._replace(y=y, weights=weights, offset=offset), used

    def cleaned(self, model: Model) -> "Inputs":
        """`with_sound_rows`, and a clean copy of X, for what does not stage it."""
        sound, used = self.with_sound_rows(model)
        return sound if used is None else sound._replace(X=without_junk(self.X, used))

    def valid_penalties(self) -> Array:
        checks = [(a >= 0) & (a < np.inf) for a in (self.l2, self.l1) if a is not None]
        if self.lower is not None:
            checks.append(
                (self.lower <= self.upper) & (self.lower < np.inf) & (self.upper > -np.inf)
            )
        if self.penalty is not None:
            checks.append(_valid(self.penalty).maxima)
        return reduce(and_, [check.all() for check in checks])

    def tallied(self, model: Model) -> tuple[Rows, Tally]:
        """A NaN in X is not seen here. It shows in the first pass."""
        shares, tally, _ = _tally(model, self.weights, self.y, self.offset)
        rows = Rows(shares, self.y, self.offset)
        return rows, tally._replace(valid=tally.valid & self.valid_penalties())

    def objective(self, settings: Settings) -> Objective:
        """Of staged inputs, in the design's coordinates."""
        model, inputs = settings.model, self
        if settings.balanced or self.class_weight is not None:
            y, weights = weighted_by_class(model, self.y, self.weights, self.class_weight)
            inputs = self._replace(y=y, weights=weights)
        rows, tally = inputs.tallied(model)
        variance = self.X.column_variance(rows.weights) if settings.standardize else None
        net, terms = self.penalties(settings, variance)
        plain = model.restate(Objective(self.X, place(rows), tally, net, model, terms=terms))
        return FirthObjective.of(plain) if settings.firth else plain

    def penalties(
        self, settings: Settings, variance: Array | None
    ) -> tuple[ElasticNet, tuple[Term, ...]]:
        """With the columns' `variance`, as if each that is not constant had a variance of 1."""
        design, scale = self.X, self.X.scale
        unit = scale
        if variance is not None:
            unit = along_rows(scale, variance) * xp.sqrt(xp.where(variance > 0, variance, 1))

        def working(given: Any, factor: Array, first: float = 0.0) -> Any:
            if given is None:
                return None
            return design.per_column(along_rows(given, factor) * along_rows(factor, given), first)

        net = ElasticNet(
            working(self.l2, unit**2),
            working(self.l1, unit),
            working(self.lower, 1 / scale, -np.inf),
            working(self.upper, 1 / scale, np.inf),
            settings.penalizes_all,
        )
        if self.penalty is None:
            return net, ()
        shape = (design.width, *settings.model.logit_shape)
        return net, (Term.of(self.penalty, unit, int(design.intercept), shape),)


def tally_rows(model: Model, weights: Any, y: Any, offset: Any) -> Found:
    valid = model.valid_labels(y).all()
    if weights is None:
        weight, shares = xp.real(len(y)), xp.full(len(y), 1 / len(y), y.dtype)
    else:
        weight = weights.sum(axis=0)
        # One of several labels may be missing in every row.
        shares = weights / (weight if weights.ndim == 1 else xp.where(weight == 0, 1, weight))
        valid &= (weights >= 0).all()
    valid, mean_offset = valid & (weight.sum() > 0) & (weight.sum() < np.inf), None
    if offset is not None:
        valid &= xp.isfinite(offset).all()
        mean_offset = (along_rows(shares, offset) * offset).sum(axis=0)
    return Found(shares, Tally(valid, weight, model.summarize(y, shares), mean_offset))


_tally = cheap_kernel(tally_rows)
_valid = kernel(lambda penalty: Found(maxima=xp.asarray(penalty.valid())))
