"""The numbers that define one problem, in the user's own units."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.models import Model
from jaxlogit._src.design.design import Design
from jaxlogit._src.design.staging import Ranges, stage
from jaxlogit._src.execution.kernels import Found, cheap_kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import place
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.problem.firth import FirthObjective
from jaxlogit._src.problem.objective import Objective, Rows, Tally
from jaxlogit._src.problem.penalties import ElasticNet


@jax.tree_util.register_static
@dataclass(frozen=True)
class Settings:
    """What picks the program. Every other argument of a fit is an array."""

    model: Any
    intercept: bool
    platform: str
    max_iter: int = 0
    standardize: bool = False
    firth: bool = False
    history: Any = False
    progress: bool = False
    own_units: bool = False
    """The solver acts on the user's own parameters."""
    penalizes_all: bool = False
    mesh: Any = None
    """Over which a sweep spreads its lanes."""

    @property
    def calls_user_code(self) -> bool:
        return callable(self.history)


def floats(tree: Any) -> Any:
    """Every array as the steering holds numbers."""
    return jax.tree.map(xp.rounded, tree)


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

    def staged(self, settings: Settings, lanes: int = 1, ranges: Ranges = "pilot") -> "Inputs":
        """As floats, with X as a `Design` whose padding has no weight.

        Coordinates ignore weights, so that lanes can share them. A row of zero weight may hold
        anything, so weighted data is read whole.
        """
        if isinstance(self.X, Design):
            return self
        weighted = ranges == "whole" or self.weights is not None
        ranges = "none" if settings.own_units else "whole" if weighted else "pilot"
        logits = lanes * math.prod(settings.model.logit_shape)
        design = stage(self.X, settings.intercept, settings.platform, ranges, logits)
        y, weights, offset = map(row_floats, self[1:4])
        if y is not None and weights is None and (xp.on_host or weighted):
            weights = xp.ones(len(y), y.dtype)
        rows = (
            design.fill(y, y[0] if xp.on_host and y is not None else 0),
            design.fill(weights),
            design.fill(offset),
        )
        return Inputs(design, *rows, *floats(self[4:]))

    def valid_penalties(self) -> Array:
        checks = [(a >= 0) & (a < np.inf) for a in (self.l2, self.l1) if a is not None]
        if self.lower is not None:
            checks.append(
                (self.lower <= self.upper) & (self.lower < np.inf) & (self.upper > -np.inf)
            )
        return reduce(and_, [check.all() for check in checks])

    def tallied(self, model: Model) -> tuple[Rows, Tally]:
        """A NaN in X is not seen here. It shows in the first pass."""
        shares, tally, _ = _tally(model, self.weights, self.y, self.offset)
        rows = Rows(shares, self.y, self.offset)
        return rows, tally._replace(valid=tally.valid & self.valid_penalties())

    def objective(self, settings: Settings) -> Objective:
        """Of staged inputs, in the design's coordinates."""
        rows, tally = self.tallied(settings.model)
        variance = self.X.column_variance(rows.weights) if settings.standardize else None
        penalty = self.penalty(settings, variance)
        plain = Objective(self.X, place(rows), tally, penalty, settings.model)
        return FirthObjective.of(plain) if settings.firth else plain

    def penalty(self, settings: Settings, variance: Array | None) -> ElasticNet:
        """With the columns' `variance`, as if each that is not constant had a variance of 1."""
        design, scale = self.X, self.X.scale
        unit = scale if variance is None else scale * xp.sqrt(xp.where(variance > 0, variance, 1))
        return ElasticNet(
            design.per_column(self.l2 * unit**2),
            None if self.l1 is None else design.per_column(self.l1 * unit),
            None if self.lower is None else design.per_column(self.lower / scale, -np.inf),
            None if self.upper is None else design.per_column(self.upper / scale, np.inf),
            settings.penalizes_all,
        )


def tally_rows(model: Model, weights: Any, y: Any, offset: Any) -> Found:
    valid = model.valid_labels(y)
    if weights is None:
        weight, shares = xp.real(len(y)), xp.full(len(y), 1 / len(y), y.dtype)
    else:
        weight = weights.sum()
        shares, valid = weights / weight, valid & (weights >= 0)
    valid, mean_offset = valid.all() & (weight > 0) & (weight < np.inf), None
    if offset is not None:
        valid &= xp.isfinite(offset).all()
        mean_offset = (along_rows(shares, offset) * offset).sum(axis=0)
    summary = model.summarize(y, shares)
    return Found(shares, Tally(valid, weight, (shares * shares).sum(), summary, mean_offset))


_tally = cheap_kernel(tally_rows)
