"""The exact conditional logit (Breslow and Day, Statistical Methods in Cancer Research 1, 1980).

Any other choice of a stratum's cases swaps some `j` of them for `j` controls. So its loss is
`log(1 + sum over j of e_j(exp(-z) of the cases) * e_j(exp(z) of the controls))`, where `e_j` is the
elementary symmetric polynomial. That keeps its digits however certain the cases are.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.numerics.arrays import divide
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.problem.models import links
from jaxlogit._src.problem.models.base import Model, towards_label

_NEVER = -1e30
"""Stands for the logarithm of 0, but keeps differences finite."""

_MAX_TERMS = 2**26
"""The limit on rows times swaps. A gradient holds a few arrays of this size."""

_LEFT_OUT = -1
"""The label of a row of no weight, which is neither a case nor a control."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Strata:
    """Strata of about one size form a table, so that little of it is padding."""

    of_row: Array
    tables: list[Array]
    """Each has the rows of a stratum in a column. Strata are numbered in that order."""
    swaps: tuple[int, ...] = field(metadata={"static": True})
    """For each table, the most swaps of cases for controls that one of its strata allows."""

    @classmethod
    def of(cls, codes: np.ndarray, cases: np.ndarray | None) -> "Strata":
        """Group the rows. Without `cases`, as when labels are traced, any number may occur."""
        sizes = np.bincount(codes)
        most = sizes // 2
        if cases is not None:
            most = np.minimum(most, np.bincount(codes, cases).astype(int))
            most = np.minimum(most, np.bincount(codes, ~cases).astype(int))
        # A table's strata differ in size up to fourfold, so that there are few to compile.
        band = np.ceil(np.log2(sizes / sizes.max()) / 2)
        rows, starts = np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes
        tables, swaps = [], []
        for members in (np.flatnonzero(band == value) for value in np.unique(band)):
            place = np.arange(sizes[members].max())[:, None]
            found = rows[np.minimum(starts[members] + place, len(rows) - 1)]
            tables.append(np.where(place < sizes[members], found, -1).astype(np.int32))
            swaps.append(max(int(most[members].max()), 1))
        if (terms := sum(a.size * b for a, b in zip(tables, swaps, strict=True))) > _MAX_TERMS:
            raise ValueError(
                f"These `strata` need {terms:,} terms, their rows times their cases, and the limit "
                f"is {_MAX_TERMS:,}. Strata so large can have an intercept each: pass them as a "
                "factor of a `CategoricalMatrix`."
            )
        number = np.argsort(np.argsort(band, kind="stable")).astype(np.int32)
        return cls(number[codes], tables, tuple(swaps))  # type: ignore[arg-type]

    def gather(self, values: Array, fill: float) -> list[Array]:
        shape = (1,) * (values.ndim - 1)
        return [jnp.where(t.reshape(t.shape + shape) < 0, fill, values[t]) for t in self.tables]

    def spread(self, by_table: list[Array]) -> Array:
        """Each row gets its stratum's value."""
        return jnp.concatenate(by_table)[self.of_row]

    def total(self, values: Array) -> Array:
        return self.spread([a.sum(axis=0) for a in self.gather(values, 0)])

    def largest(self, values: Array, among: Array) -> Array:
        tables = self.gather(jnp.where(among, values, _NEVER), _NEVER)
        return self.spread([a.max(axis=0) for a in tables])

    def mean(self, values: Array, weights: Array) -> Array:
        return divide(self.total(weights * values), self.total(weights))


@dataclass(frozen=True, repr=False)
class Conditional(Model):
    """The model of the parameters that a fit with `strata=` returns.

    Their `logits` only compare rows of one stratum, so `predict_proba` and `nll` need `strata=`.
    """

    _strata: Strata | None = field(default=None, metadata={"static": False})

    convex, _overflows, _starts_at_optimum = True, False, True
    _elementwise = _has_row_hessians = False
    _supports = ("inference", "rates")
    title, _ratio = "Conditional logistic regression", "odds_ratio"

    def __repr__(self) -> str:
        return "Conditional()"

    @property
    def _reported(self) -> Model:
        return Conditional()

    @property
    def _has_probabilities(self) -> bool:
        return True

    @property
    def strata(self) -> Strata:
        if self._strata is None:
            raise TypeError(
                "A conditional logit only compares the rows of a stratum. Pass `strata=`, or for "
                "the scores alone, use `logits`."
            )
        return self._strata

    def loss(self, z: Array, y: Array) -> Array:
        """A stratum's loss is shared among its rows."""
        strata, counts = self.strata, y != _LEFT_OUT
        # From the least likely case, so that a row far out costs the others no digit.
        lowest = lax.stop_gradient(strata.largest(-z, y == 1))
        level = jnp.where(lowest > _NEVER, -lowest, 0)
        odds = jnp.where(
            jnp.stack([y == 1, y == 0], 1), jnp.stack([level - z, z - level], 1), _NEVER
        )
        each = map(_log_choices, strata.gather(odds, _NEVER), strata.swaps)
        return strata.spread(list(each)) * divide(counts, strata.total(1.0 * counts))

    def log_probabilities(self, z: Array) -> Array:
        """The log-probability of being the one row of its stratum that is chosen."""
        behind = z - lax.stop_gradient(self.strata.largest(z, jnp.ones(len(z), bool)))
        return behind - jnp.log(jnp.maximum(self.strata.total(jnp.exp(behind)), 1))

    def mean(self, z: Array) -> Array:
        return jnp.exp(self.log_probabilities(z))

    def predict(self, z: Array, threshold: Array) -> Array:
        return (z >= self.strata.largest(z, jnp.ones(len(z), bool))).astype(jnp.int32)

    def valid_labels(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def describe_labels(self) -> str:
        return "1 for a case and 0 for a control. Give each subject or alternative its own row."

    def _counted_labels(self, y: Array, weights: Array) -> Array:
        """A row's loss depends on which other rows of its stratum count."""
        return jnp.where(weights > 0, y, _LEFT_OUT)

    def _weighted_losses(self, z: Array, weights: Array, y: Array) -> Array:
        return weights * self.loss(z, self._counted_labels(y, weights))

    def _features(self, X: Any, used: Array | None) -> Any:
        return _within(self.strata, X, used) if isinstance(X, Array) else X

    def _visible(self, design: Design, y: Array, weights: Array) -> Design:
        columns = _contrasts(self.strata, design.times(jnp.eye(design.width)), y, weights)
        return replace(design, matrix=Dense(columns, design.matrix.platform))

    def _observation_scores(
        self, scores: Array, fitted: Any, independent: bool
    ) -> tuple[Array, Array]:
        weights = fitted.rows.weights
        if independent:  # the squares of a stratum's rows then add up to that of its total
            rows = jnp.sqrt(self.strata.total(1.0 * (weights > 0)))
            scores = divide(self.strata.total(scores), rows[:, None])
        return scores, weights

    def _curvature(self, z: Array, y: Array) -> tuple[Array, Array]:
        return z, y

    def _held_curvature(self, z: Array, y: Array) -> tuple[Array, Array]:
        return -self._recession(y) * z, y

    def _hessian_times(self, curvature: tuple[Array, Array], dz: Array) -> Array:
        z, y = curvature
        return jax.jvp(lambda z: self.slope(z, y), (z,), (dz,))[1]

    def _variance(self, curvature: tuple[Array, Array]) -> Array:
        wrong = jnp.abs(self.slope(*curvature))
        return jnp.maximum(wrong * (1 - wrong), 0)

    def _limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        # A swap of two rows then keeps half its probability.
        return jnp.clip(dz - self.strata.mean(dz, self._variance((z, y))), -0.25, 0.25)

    def _recession(self, y: Array) -> Array:
        return towards_label(y)

    def _margins(self, z: Array, y: Array) -> Array:
        """Each row's margin over the nearest row of the other label, or 0 if there is none."""
        rival = jnp.where(y == 1, self.strata.largest(z, y == 0), self.strata.largest(-z, y == 1))
        return jnp.where((rival > _NEVER) & (y != _LEFT_OUT), self._recession(y) * z - rival, 0)

    _certainty = _margins


def _log_add(a: Array, b: Array) -> Array:
    """`log(exp(a) + exp(b))`, whose second derivative keeps its digits, unlike `logaddexp`'s."""
    larger = jnp.where(a > b, a, b)
    return larger + jnp.log1p(jnp.exp(jnp.where(a > b, b, a) - larger))


def _log_choices(log_odds: Array, swaps: int) -> Array:
    """From `(rows, strata, 2)`, for cases and controls, to each stratum's loss."""

    if swaps == 1:  # the usual case, which needs no loop
        top = lax.stop_gradient(log_odds.max(axis=0))
        both = top + jnp.log(jnp.exp(log_odds - top).sum(axis=0))
        return links.binary_cross_entropy(both.sum(axis=-1), 0.0)

    def add_row(sums: Array, row: Array) -> tuple[Array, None]:
        fewer = jnp.concatenate([jnp.zeros_like(sums[:1]), sums[:-1]])
        return _log_add(sums, jnp.maximum(fewer + row, 2 * _NEVER)), None

    empty = jnp.full((swaps, *log_odds.shape[1:]), _NEVER, log_odds.dtype)
    others = lax.scan(add_row, empty, log_odds)[0].sum(axis=-1).T
    return -links.log_softmax(jnp.pad(others, ((0, 0), (1, 0))))[:, 0]


def _within(strata: Strata, X: Array, used: Array | None) -> Array:
    """Subtract the point of each stratum's range that is nearest zero. No value grows by that.

    A column that is constant within strata becomes exactly zero.
    """
    X = X.astype(float)
    counts = jnp.isfinite(X) if used is None else jnp.isfinite(X) & used[:, None]
    high, below = (strata.largest(signed, counts) for signed in (X, -X))
    return X - lax.stop_gradient(jnp.where(high > _NEVER, jnp.clip(0, -below, high), 0))


def _contrasts(strata: Strata, columns: Array, y: Array, weights: Array) -> Array:
    """Differences from the mean, within the strata that have a case and a control."""
    cases, controls = (strata.total(weights * (y == label)) for label in (1, 0))
    # The second round takes out the rounding of the first.
    for _ in range(2):
        columns = columns - strata.mean(columns, weights[:, None])
    return jnp.where(((cases > 0) & (controls > 0))[:, None], columns, 0)
