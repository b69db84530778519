"""What a model is: a row loss in logit space, and all that can be derived from any such loss.

`loss`, `mean` and what follows from them are always traced. The methods on labels also take NumPy's
arrays, for the chunks of a stream.
"""

import math
from functools import reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.execution.pytrees import Pytree
from jaxlogit._src.numerics.arrays import FALSE, TRUE, along_rows, divide, library_of
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.problem.models import links

LEAST_SHARE = 1e-15
"""Starting at this share, a class with no rows is already within any tolerance of its limit."""

_RADII = (2.0**-12, 2.0**-7, 2.0**-3, 0.5)
"""Moves of a logit over which a curvature is tested. The last suits the usual links."""

_FOLLOW_FROM_THE_LOSS = (
    "convex", "title", "log_probabilities", "predict", "_quadratic", "_logistic", "_overflows",
    "_starts_at_optimum", "_supports", "_ratio", "_deviances", "_pearson", "_limit_move",
    "_coupled", "_recession", "_certainty",
)  # fmt: skip


class Model(Pytree):
    """The base class of models. Yours is a frozen dataclass that gives `loss` and `mean`.

    Both are JAX functions of the logits, `z = X @ coef + intercept + offset`: one a row, or with
    an integer field `k`, `(n, k)`. Fields that hold floats are traced, so they can be mapped and
    differentiated. The loss need not be convex: `converged` then means a local minimum. Override
    `valid_labels` to refuse some labels, or derive from `Binary` or `Softmax` to get its labels
    and its predicted classes.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class LogCosh(Model):
    ...     def loss(self, z, y):
    ...         return jnp.logaddexp(z - y, y - z)
    ...     def mean(self, z):
    ...         return z
    >>> result = fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], model=LogCosh())
    >>> round(float(result.params.coef[0]), 2)
    2.0
    """

    convex: ClassVar[bool] = False
    """Whether the loss is known to be convex. If not, a fit also looks for negative curvature."""
    _quadratic: ClassVar[bool] = False
    """Whether the curvature is the same everywhere."""
    _logistic: ClassVar[bool] = False
    """Whether the logits are log-odds, and the loss their cross-entropy."""
    _overflows: ClassVar[bool] = True
    """Whether the loss can be infinite at logits of a billion."""
    _starts_at_optimum: ClassVar[bool] = False
    """Whether `_start` is exactly the optimum of the model without features."""
    _elementwise: ClassVar[bool] = True
    """Whether each logit has a loss of its own."""
    _has_row_hessians: ClassVar[bool] = True
    """Whether each row's Hessian in logit space is its own, and is known in closed form."""
    _coupled: ClassVar[bool] = False
    """Whether a row's logits act together, and only through their differences."""
    _has_classes: ClassVar[bool] = False
    """Whether the model is a `Classifier`."""
    _per_class: ClassVar["Model | None"] = None
    """If each class is a problem of its own, the model of one."""
    _supports: ClassVar[tuple[str, ...]] = ("inference", "rows", "rates")
    """What the model can be used with, which may also include "firth".

    With "rows", each row is one term of the problem that solvers see. With "rates", they may
    start from zeros and step as far as a learning rate says.
    """
    title: ClassVar[str] = ""
    """The heading of the model's tables, if that is not its name."""
    _ratio: ClassVar[str | None] = None
    """What the exponential of a coefficient is."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls._is_built_in and {"loss", "mean"} & vars(cls).keys():
            # What a parent knows of its own loss does not hold for another.
            generic = Classifier if cls._has_classes else Model
            for name in _FOLLOW_FROM_THE_LOSS:
                if next(base for base in cls.__mro__ if name in vars(base))._is_built_in:  # type: ignore[attr-defined]
                    setattr(cls, name, getattr(generic, name))

    def loss(self, z: Array, y: Array) -> Array:
        """Each row's negative log-likelihood, `(n,)`, from its logits and its label."""
        raise NotImplementedError

    def mean(self, z: Array) -> Array:
        """The expected label."""
        raise NotImplementedError

    def valid_labels(self, y: Array) -> Array:
        """For each row of `y`, whether the model can take it."""
        return abs(y) < jnp.inf

    def predict(self, z: Array, threshold: Array) -> Array:
        """What `jaxlogit.predict` returns. Unless the model has classes, that is the `mean`."""
        return self.mean(z)

    def log_probabilities(self, z: Array) -> Array:
        """The logarithm of the `mean`. Override it to keep its digits far into the tails."""
        return jnp.log(self.mean(z))

    # Shapes, and the problem that solvers see.

    @property
    def logit_shape(self) -> tuple[int, ...]:
        """The shape of one row's logits and offset, and of one feature's coefficients."""
        k = dict(self._flatten()[1].static).get("k")
        return (int(k),) if isinstance(k, int | np.integer) and not self._has_classes else ()

    @property
    def intercept_shape(self) -> tuple[int, ...]:
        """The shape of `Params.intercept`, which is `logit_shape` except for ordered cuts."""
        return self.logit_shape

    def _n_parameters(self, features: int) -> int:
        return features * math.prod(self.logit_shape) + math.prod(self.intercept_shape)

    @property
    def _class_axis(self) -> tuple[int, ...]:
        """The further axis that weights and penalties may have, if classes are problems apart."""
        return self.logit_shape if self._per_class else ()

    @property
    def _one_class(self) -> "Model":
        """The model of one such problem. Any other model is a single problem."""
        return self._per_class or self

    @property
    def _has_own_logits(self) -> bool:
        """Whether it is a user's loss of several logits, of which nothing more is known."""
        return bool(self.logit_shape) and not (self._coupled or self._per_class)

    @property
    def _hessian_block(self) -> int:
        """How many of a row's logits have second derivatives in common."""
        return self.logit_shape[0] if self._coupled else 1

    @property
    def _identified_logits(self) -> range:
        """The logits that the data determine. Softmax measures them against its first class."""
        count = math.prod(self.logit_shape)
        return range(1, count) if self._coupled else range(count)

    @property
    def _has_threshold(self) -> bool:
        """Whether each logit is a yes or no of its own."""
        return False

    @property
    def _has_probabilities(self) -> bool:
        """Whether `mean` may be a probability, as that of any user's model may."""
        return self._has_classes or not self._is_built_in

    @property
    def _can_be_scored_by_class(self) -> bool:
        """Whether metrics such as the accuracy apply."""
        return self._has_probabilities

    @property
    def _has_one_class_a_row(self) -> bool:
        """False if it has no classes, or lets a row have several."""
        return False

    @property
    def _reported(self) -> "Model":
        """The model in the form that fitted parameters carry."""
        return self if self._is_built_in else self._pinned(None)

    def _common_intercept(self, intercept: Array) -> Array:
        """The part of the intercept that is added to `X @ coef`."""
        return intercept

    def _completed(self, z: Array, intercept: Array) -> Array:
        """The full logits, from `z`, which already has the `_common_intercept` and the offset."""
        return z

    def _features(self, X: Any, used: Array | None) -> Any:
        """X, or one with the same loss that float32 holds better."""
        return X

    def _to_user(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        """From the parameters that solvers see to the user's. This and `_from_user` are linear."""
        return coef, intercept

    def _from_user(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        return coef, intercept

    # Labels.

    def _targets(self, y: Array) -> Array:
        """`y` as `loss` takes it."""
        return y

    def _exact_labels(self, y: Array, is_half: bool = False) -> Array:
        """The labels, corrected for any rounding to half precision."""
        return y

    def _weighted_losses(self, z: Array, weights: Array, y: Array) -> Array:
        """Each row's loss times its weight."""
        return weights * self.loss(z, self._targets(y))

    def _class_targets(self, y: Array) -> Array:
        """The labels with a column for each class."""
        return jnp.stack([1 - y, y], axis=-1)

    def _row_shares(self, y: Array) -> Array:
        """Each row's share in each class. Without classes, all rows are of one."""
        return jnp.ones((len(y), 1))

    def describe_labels(self) -> str:
        """The end of the error for a label that is not valid: which are, and the remedy."""
        return "only those that its `valid_labels` accepts. Drop or correct the others."

    def _summarize(self, y: Array, shares: Array) -> Array:
        """What the methods below need of the labels. Here, their mean and their variance."""
        # Measured from a row that counts, a constant has a variance of exactly 0.
        xp = library_of(y, shares)
        level = xp.where(shares > 0, y, -jnp.inf).max()
        mean = (shares * (y - level)).sum()
        return xp.stack([level + mean, (shares * (y - level - mean) ** 2).sum()])

    def _pool(self, first: Any, second: Any, share: float) -> Any:
        """The summary of two sets of rows, of which the `second` has this `share` of the weight."""
        between = share * (1 - share) * (second[0] - first[0]) ** 2
        return first + share * (second - first) + np.stack([0 * between, between])

    def _start(self, summary: Array) -> Array:
        """The intercept that a search starts from."""
        return jnp.zeros(self.intercept_shape)

    def _class_shares(self, summary: Array) -> Array | np.ndarray:
        """Each class's share of the weight. Without classes, all rows are of one."""
        return np.ones(1)

    def _lacks_class(self, summary: Array, intercept_l2: Array) -> Array:
        """Whether a class without rows leaves some intercept with no finite optimum."""
        return FALSE

    def _present(self, summary: Array, intercept_l2: Array) -> Array:
        """For each logit, whether its intercept has a finite optimum."""
        return TRUE

    def _loss_scale(self, summary: Array) -> Array | float:
        """The scale of the loss, by which `tol` is multiplied."""
        return 1.0

    # Derivatives in logit space.

    def slope(self, z: Array, y: Array) -> Array:
        """The derivative of each row's `loss` to its logits."""
        return jax.grad(lambda z: self.loss(z, y).sum())(z)

    def _curvature(self, z: Array, y: Array) -> Any:
        """What `_hessian_times` needs of each row, so that many products can share it."""
        return jax.jvp(lambda z: self.slope(z, y), (z,), (jnp.ones_like(z),))[1]

    def _hessian_times(self, curvature: Any, dz: Array) -> Array:
        """Each row's Hessian in logit space, times `dz`."""
        return curvature * dz

    def _variance(self, curvature: Any) -> Array:
        """The diagonal of each row's Hessian in logit space."""
        return curvature

    def _hessian(self, matrix: Dense, weights: Array, curvature: Any) -> Array:
        """The Hessian of the rows' losses over `theta.ravel()`, if it `_has_row_hessians`."""
        return matrix.gram(weights)

    def _positive_curvature(self, z: Array, y: Array) -> Any:
        """A non-negative curvature, which for an unknown loss is positive where it slopes."""
        if self.convex:
            return self._curvature(z, y)
        return jnp.maximum(jnp.abs(self._curvature(z, y)), self._least_curvature(z, y))

    def _least_curvature(self, z: Array, y: Array) -> Array:
        slope = jnp.abs(self.slope(z, y))
        # Where the loss is a straight line, this is the weight that reweighted least squares gives.
        secant = slope * divide(slope, along_rows(jnp.abs(self.loss(z, y)), slope) + slope)
        # A hundredth of it seldom overrules a real curvature.
        return secant / 100

    # What the bound on the gap needs: see the derivation.

    def _limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        """`dz`, cut so that the slopes which it predicts are half-way inside their range."""
        room = self._steady_radius(z, y, 4 * jnp.abs(dz)) / 4
        return jnp.clip(dz, -room, room)

    def _steady_radius(self, z: Array, y: Array, wanted: Array) -> Array:
        """How far, up to `wanted`, the curvature keeps half its size, if it has a single peak."""
        here = self._curvature(z, y)

        def widen(state: tuple[Array, Array], radius: Array) -> tuple[tuple[Array, Array], None]:
            radius = jnp.minimum(radius, wanted)
            ends = jax.vmap(self._curvature, (0, None))(jnp.stack([z - radius, z + radius]), y)
            steady = state[1] & (ends.min(axis=0) >= here - jnp.abs(here) / 2)
            return (jnp.where(steady, radius, state[0]), steady), None

        start = jnp.zeros_like(z), jnp.ones_like(z, bool)
        return jax.lax.scan(widen, start, jnp.array([*_RADII, jnp.inf], z.dtype))[0][0]

    # What the test for separation needs.

    def _may_separate(self, summary: Array) -> Array:
        """Whether the test for separation suits this loss."""
        return TRUE

    def _recession(self, y: Array) -> Array:
        """1 or -1 if the loss falls for ever as the logit moves that way, and otherwise 0."""

        def falls(sign: int) -> Array:
            # Further out it may have underflowed, or in a naive formula be NaN.
            near, *far = (self.loss(jnp.full_like(y, sign * z), y) for z in (2, 4, 1e4, 1e18))
            return reduce(jnp.logical_and, [~(a > far[0]) for a in far[1:]], far[0] < near)

        return jnp.where(falls(1), 1.0, jnp.where(falls(-1), -1.0, 0.0))

    def _margins(self, z: Array, y: Array) -> Array:
        """What a move `z` of the logits gains each row in the long run. Separation needs all."""
        side = self._recession(y)
        return jnp.where(side == 0, -jnp.abs(z), side * z)

    def _certainty(self, z: Array, y: Array) -> Array:
        """How near each row is to the end of its fall, on the scale of log-odds."""
        return jnp.where(self._recession(y) == 0, 0, -jnp.log(jnp.abs(self.slope(z, y))))

    def _held_curvature(self, z: Array, y: Array) -> Any:
        """A `_curvature` for rows with a `_certainty` of `-z`. Only its size has to be right."""
        return links.sigmoid(z) * links.sigmoid(-z)

    # Inference.

    def _contrasts(self, rows: Array) -> Array:
        """From combinations of the rows of `theta`, those of the coefficients that are reported."""
        return rows

    def _deviances(self, z: Array, y: Array) -> Array:
        """Twice each row's loss above that of a perfect fit, which here is taken to be 0."""
        return 2 * self.loss(z, y)

    def _visible(self, design: Any, y: Array, weights: Array) -> Any:
        """The design, less any pattern over the rows that the loss cannot see."""
        return design

    def _observation_scores(
        self, scores: Array, fitted: Any, independent: bool
    ) -> tuple[Array, Array]:
        """From the scores of the rows that solvers see to those of the user's, with their weights.

        Unless they are to be taken as `independent`, they will be summed by cluster.
        """
        return scores, fitted.rows.weights

    def _pearson(self, z: Array, y: Array) -> tuple[Array, Array]:
        """Each row's residual, and its variance."""
        return -self.slope(z, y), self._curvature(z, y)


class Classifier(Model):
    """A model of classes. Its summary has each outcome's weighted share along the last axis."""

    _has_classes = True

    @property
    def n_classes(self) -> int:
        return 2

    @property
    def _has_one_class_a_row(self) -> bool:
        return True

    def _row_shares(self, y: Array) -> Array:
        return self._class_targets(y)

    def predict(self, z: Array, threshold: Array) -> Array:
        if self._has_threshold:
            above = z >= links.logit(threshold) if self._logistic else self.mean(z) >= threshold
            chosen, unknown = above, jnp.isnan(z)
        else:
            scores = z if self._logistic else self.log_probabilities(z)
            chosen, unknown = scores.argmax(axis=-1), jnp.isnan(z).any(axis=-1)
        return jnp.where(unknown, -1, chosen).astype(jnp.int32)

    def valid_labels(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def _summarize(self, y: Array, shares: Array) -> Array:
        totals = [(along_rows(shares, y) * a).sum(axis=0) for a in (1 - y, y)]
        return library_of(y, shares).stack(totals, axis=-1)

    def _pool(self, first: Any, second: Any, share: float) -> Any:
        return (1 - share) * first + share * second

    def _class_shares(self, summary: Array) -> Array:
        return summary

    def _lacks_class(self, summary: Array, intercept_l2: Array) -> Array:
        return (summary == 0).any() & (intercept_l2 == 0).all()

    def _present(self, summary: Array, intercept_l2: Array) -> Array:
        counts = (summary > 0) | (intercept_l2 > 0).any()
        return counts if self._coupled else counts.sum(axis=-1) > 1

    def _start(self, summary: Array) -> Array:
        level = jnp.log(jnp.maximum(summary, LEAST_SHARE))
        return level if self._coupled else level[..., 1] - level[..., 0]


class Bernoulli(Classifier):
    """A binary outcome under some link, which gives `log_probabilities` and `_log_complement`."""

    convex = True

    @property
    def _has_threshold(self) -> bool:
        return True

    def _log_complement(self, z: Array) -> Array:
        """`log(1 - p)`; here, for a symmetric link."""
        return self.log_probabilities(-z)

    def loss(self, z: Array, y: Array) -> Array:
        return -y * self.log_probabilities(z) - (1 - y) * self._log_complement(z)

    def _recession(self, y: Array) -> Array:
        return towards_label(y)

    def _deviances(self, z: Array, y: Array) -> Array:
        yes, no = self.log_probabilities(z), self._log_complement(z)
        return 2 * (divergence(y, yes) + divergence(1 - y, no))

    def _pearson(self, z: Array, y: Array) -> tuple[Array, Array]:
        yes, no = jnp.exp(self.log_probabilities(z)), jnp.exp(self._log_complement(z))
        return y * no - (1 - y) * yes, yes * no


def n_cuts(model: Model) -> int:
    """How many intercepts share its one logit, or 0 if each logit has its own."""
    return sum(model.intercept_shape[len(model.logit_shape) :])


def towards_label(y: Array) -> Array:
    """The way in which a row's loss falls for ever: up for a 1, down for a 0, or else none."""
    return (y == 1) * 1.0 - (y == 0) * 1.0


def divergence(y: Array, log_mean: Array) -> Array:
    """`y * log(y / mean) - y + mean`, which does not cancel to rounding in a close fit."""
    log_ratio = log_mean - jnp.log(jnp.where(y > 0, y, 1))
    close = y * (jnp.expm1(log_ratio) - log_ratio)
    # Far below its label, a mean has a curvature that the derivative of `expm1` would lose.
    far = jnp.exp(log_mean) - y * (1 + log_ratio)
    return jnp.where((y > 0) & (jnp.abs(log_ratio) < 1), close, far)
