"""The proportional-odds model (McCullagh, Journal of the Royal Statistical Society B 42, 1980).

With `u` and `l` the logits of a row's two cuts, `sigmoid(u) - sigmoid(l)` is the product of
`sigmoid(u)`, `sigmoid(-l)` and `1 - exp(l - u)`. So it is solved as a binary model with two rows
for each, and a penalty that keeps the cuts apart: see `problem/restating.py`.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.limits import MAX_ORDERED_CLASSES
from jaxlogit._src.numerics.arrays import along_rows, matmul
from jaxlogit._src.numerics.matrices.matrix import Cell, Matrix, unchanged
from jaxlogit._src.problem.models import links
from jaxlogit._src.problem.models.base import LEAST_SHARE
from jaxlogit._src.problem.models.logistic import Multiclass
from jaxlogit._src.problem.penalties.base import Penalty


@dataclass(frozen=True)
class Ordinal(Multiclass):
    """`k` ordered classes: `P(y <= j) = sigmoid(cut[j] - X @ coef)`. `y` holds integers `0..k-1`.

    `coef` is `(d,)`, and `intercept` holds the `k - 1` cuts. The logits are `(n, k - 1)`:
    `cut - X @ coef - offset`.

    >>> result = fit([[0.0]] * 3 + [[1.0]] * 3, [0, 0, 2, 0, 1, 2], model=Ordinal(3))
    >>> predict_proba(result.params, [[0.0]]).shape
    (1, 3)
    """

    convex, _overflows, _starts_at_optimum, _supports = True, False, True, ("inference",)
    title, _ratio = "Proportional-odds regression", "odds_ratio"
    _max_classes = MAX_ORDERED_CLASSES

    @property
    def logit_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def intercept_shape(self) -> tuple[int, ...]:
        return (self.k - 1,)

    def log_probabilities(self, z: Array) -> Array:
        ends, gaps = [(0, 0)] * (z.ndim - 1), z[..., 1:] - z[..., :-1]
        # A class that had no rows has no gap, and gets a probability near 0.
        between = jnp.log(-jnp.expm1(-jnp.maximum(gaps, LEAST_SHARE)))
        return (
            jnp.pad(jnp.where(gaps < 0, jnp.nan, between), [*ends, (1, 1)])
            - jnp.pad(links.binary_cross_entropy(z, 1.0), [*ends, (0, 1)])
            - jnp.pad(links.binary_cross_entropy(z, 0.0), [*ends, (1, 0)])
        )

    def mean(self, z: Array) -> Array:
        return jnp.exp(self.log_probabilities(z))

    def loss(self, z: Array, y: Array) -> Array:
        return -jnp.sum(y * self.log_probabilities(z), axis=-1)

    def _common_intercept(self, intercept: Array) -> Array:
        return 0 * intercept[..., 0]

    def _completed(self, z: Array, intercept: Array) -> Array:
        return intercept - z[..., None]

    def _start(self, summary: Array) -> Array:
        below = jnp.arange(self.k)[:, None] <= jnp.arange(self.k - 1)
        odds = [jnp.maximum(matmul(summary, 1.0 * side), LEAST_SHARE) for side in (below, ~below)]
        return jnp.log(odds[0] / odds[1])

    def _to_user(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        d, earlier = len(coef) - (self.k - 2), 1.0 * jnp.tri(self.k - 1, self.k - 2, -1)
        return coef[:d], -intercept - matmul(earlier, coef[d:])

    def _from_user(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        return jnp.concatenate([coef, intercept[:-1] - intercept[1:]]), -intercept[0]

    def _observation_scores(
        self, scores: Array, fitted: Any, independent: bool
    ) -> tuple[Array, Array]:
        weights, cuts = fitted.rows.weights, fitted.matrix
        pairs = jnp.where(weights[:, None] > 0, scores, 0).reshape(len(cuts.y), 2, -1).sum(axis=1)
        slopes = jax.grad(Spacing(cuts.present).value)(fitted.theta[cuts.width :])
        by_class = jnp.pad(slopes[:, None] * fitted.factor[cuts.width :], ((1, 1), (0, 0)))
        return pairs + by_class[cuts.y.astype(int)], weights.reshape(-1, 2).max(axis=1)


@dataclass(frozen=True)
class Spacing(Penalty):
    """Keeps the cuts apart: a log barrier on each gap, weighted by the share of its class."""

    shares: Array = field(metadata={"static": False})

    convex = True

    def value(self, coef: Array) -> Array:
        steps = jnp.where(self.shares > 0, coef, -1)
        # Each form keeps its derivatives' digits on its own side of 1.
        narrow = steps > -1
        near = jnp.log(-jnp.expm1(jnp.where(narrow, steps, -1)))
        wide = jnp.log1p(-jnp.exp(jnp.where(narrow, -1, steps)))
        return -jnp.sum(self.shares * jnp.where(narrow, near, wide))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cuts(Matrix):
    """Each row of A twice, and then a 0/1 column for each step that lies before the row's cut."""

    inner: Matrix
    y: Array
    present: Array
    """The column of a class that has no rows is zero, so that its cuts stay together."""

    @property
    def width(self) -> int:
        return self.inner.shape[1]

    @property
    def platform(self) -> str:
        return self.inner.platform

    @property
    def shape(self) -> tuple[int, int]:
        return 2 * self.inner.shape[0], self.width + len(self.present)

    @property
    def entries(self) -> int:
        return 2 * (self.inner.entries + self.y.size * len(self.present))

    def _steps(self) -> Array:
        cut = jnp.stack([self.y, self.y - 1], axis=1).reshape(-1, 1)
        return (cut > jnp.arange(len(self.present), dtype=cut.dtype)) * self.present

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        shared = self.inner.times(theta[: self.width], cell)
        return jnp.repeat(shared, 2, axis=0) + matmul(self._steps(), theta[self.width :])

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        pairs = response.reshape(-1, 2, *response.shape[1:]).sum(axis=1)
        by_step = (along_rows(self._steps(), response[:, None]) * response[:, None]).sum(axis=0)
        return jnp.concatenate([self.inner.transpose_times(pairs, cell), by_step])
