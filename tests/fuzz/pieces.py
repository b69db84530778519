"""The judge's search for the further models and penalties, by plain formulas in float64."""

from itertools import combinations

import numpy as np
from scipy.special import erfcx, expit, gammaln, log_ndtr, logsumexp, softmax

import jaxlogit as jl
from fuzz.judge import Problem, has_gaining_direction
from fuzz.structures import Differences


def probit(z, y):
    """The loss, its slope and its curvature."""
    margin = (2 * y - 1) * z
    ratio = np.sqrt(2 / np.pi) / erfcx(-margin / 2**0.5)
    return (
        -log_ndtr(margin),
        (1 - 2 * y) * ratio,
        np.where(margin < -1e4, 1, ratio * (ratio + margin)),
    )


def cloglog(z, y):
    hazard = np.exp(np.clip(z, -700, 300))
    ratio = hazard / np.expm1(np.minimum(hazard, 700)) * (hazard < 700)
    event = (
        np.where(z < -700, -z, -np.log(-np.expm1(-hazard))),
        -ratio,
        np.maximum(ratio * (ratio + hazard - 1), 0),
    )
    return tuple(np.where(y > 0, part, hazard) for part in event)


def poisson(z, y):
    mean = np.exp(np.minimum(z, 300))
    return mean - y * z + gammaln(y + 1), mean - y, mean


def logistic(z, y):
    return (
        np.logaddexp(0, (1 - 2 * y) * z),
        (1 - 2 * y) * expit((1 - 2 * y) * z),
        expit(z) * expit(-z),
    )


ROW_LOSSES = {jl.Probit: probit, jl.CLogLog: cloglog, jl.Poisson: poisson, jl.Binary: logistic}


class OneLogit(Problem):
    def __init__(self, model, X, y, **options):
        super().__init__(jl.Binary(), X, y, **options)
        self.rows, self.counts = ROW_LOSSES[type(model)], isinstance(model, jl.Poisson)

    def mean_loss(self, theta):
        return self.rows(self.A @ theta, self.y)[0][..., 0] @ self.w

    def value(self, theta):
        net = self.l2 * theta**2 / 2 + self.l1 * abs(theta)
        return self.mean_loss(theta) + net.sum(axis=(-2, -1))

    def _slopes_and_roots(self, theta):
        _, slopes, curvature = self.rows(self.A @ theta, self.y)
        return slopes, np.sqrt(curvature)[:, :, None]

    def gains(self):
        """Each row must not be negative along a direction that separates."""
        return (
            np.r_[-self.A, self.A[self.y[:, 0] > 0]] if self.counts else (2 * self.y - 1) * self.A
        )

    def is_separated(self):
        free = self.is_free()
        gains = self.gains()[:, free]
        if not gains.size:
            return False
        typical = [np.median(abs(c[c != 0])) if c.any() else 1 for c in gains.T]
        gains = gains / typical
        gains /= np.maximum(np.linalg.norm(gains, axis=1, keepdims=True), 1e-300)
        return has_gaining_direction(gains, self.held()[:, free] / typical)


class Ordered(OneLogit):
    """`theta` has the cuts first."""

    def __init__(self, model, X, y, **options):
        super().__init__(jl.Binary(), X, y, **options)
        self.cuts, label, features = model.k - 1, self.y[:, 0].astype(int), self.A[:, 1:]
        which = np.eye(model.k + 1)[:, 1:-1]
        self.above, self.below = (np.c_[which[at], -features] for at in (label + 1, label))
        self.top, self.bottom = label == self.cuts, label == 0
        self.A = abs(self.above)
        for name in ("l2", "l1", "lower", "upper"):
            values = getattr(self, name)
            setattr(self, name, np.r_[values[:1].repeat(self.cuts - 1, 0), values])

    def theta(self, coef, intercept):
        coef = np.asarray(coef, float)
        return np.r_[np.asarray(intercept, float) - self.middle @ coef, coef][:, None]

    def start(self):
        return np.r_[np.arange(self.cuts), 0 * self.middle][:, None]

    def in_float32(self, theta):
        cuts, coef = np.split(theta[:, 0], [self.cuts])
        return self.theta(coef.astype(np.float32), (cuts + self.middle @ coef).astype(np.float32))

    def _ends(self, theta):
        up, down = (self.above @ theta)[..., 0], (self.below @ theta)[..., 0]
        gap = np.where(self.top | self.bottom, np.inf, ((self.above - self.below) @ theta)[..., 0])
        return np.where(self.top, np.inf, up), np.where(self.bottom, -np.inf, down), gap

    def mean_loss(self, theta):
        up, down, gap = self._ends(theta)
        return (np.logaddexp(0, -up) + np.logaddexp(0, down) - np.log(-np.expm1(-gap))) @ self.w

    def _gradient_and_root(self, theta):
        (up, down, gap), apart = self._ends(theta), self.above - self.below
        push = 1 / np.expm1(gap)
        parts = [
            (self.above, -expit(-up), expit(up) * expit(-up)),
            (self.below, expit(down), expit(down) * expit(-down)),
            (apart, -push, push * (1 + push)),
        ]
        gradient = sum(A.T @ (self.w * slope) for A, slope, _ in parts)
        return gradient[:, None], np.vstack([np.sqrt(self.w * h)[:, None] * A for A, _, h in parts])

    def gains(self):
        return np.r_[self.above[~self.top], -self.below[~self.bottom]]


class Matched(OneLogit):
    """Every choice of each stratum's cases is written out, less the choice that was made."""

    def __init__(self, model, X, y, strata, weights=None, **options):
        super().__init__(model, X, y, weights=weights, **options)
        strata = np.asarray(strata)[slice(None) if weights is None else np.asarray(weights) > 0]
        members = [np.flatnonzero(strata == label) for label in np.unique(strata)]
        choices = []
        for rows in members:
            own = set(rows[self.y[rows, 0] > 0])
            swaps = [
                (set(chosen) - own, own - set(chosen)) for chosen in combinations(rows, len(own))
            ]
            choices.append(
                [self.A[list(a)].sum(axis=0) - self.A[list(b)].sum(axis=0) for a, b in swaps]
            )
        self.choices = np.zeros((len(members), max(map(len, choices)), self.A.shape[1]))
        self.absent = np.full(self.choices.shape[:2], -np.inf)
        for index, own in enumerate(choices):
            self.choices[index, : len(own)], self.absent[index, : len(own)] = own, 0
        self.by_stratum = self.w[[rows[0] for rows in members]]

    def theta(self, coef, intercept):
        return np.r_[0, np.asarray(coef, float).ravel()][:, None]

    def mean_loss(self, theta):
        scores = np.einsum("scp,...p->...sc", self.choices, theta[..., 0]) + self.absent
        return logsumexp(scores, axis=-1) @ self.by_stratum

    def _gradient_and_root(self, theta):
        chance = softmax(self.choices @ theta[:, 0] + self.absent, axis=1)
        mean = np.einsum("sc,scp->sp", chance, self.choices)
        root = np.sqrt(self.by_stratum[:, None] * chance)[..., None] * (
            self.choices - mean[:, None]
        )
        return (self.by_stratum @ mean)[:, None], root.reshape(-1, len(theta))

    def gains(self):
        return -self.choices[self.absent == 0]


class Smoothed:
    """Adds a `Quadratic` or `Differences`."""

    def prepare(self, penalty):
        if isinstance(penalty, Differences):
            root = float(penalty.strength) ** 0.5 * penalty.operator(len(self.middle))
        else:
            values, vectors = np.linalg.eigh(np.asarray(penalty.matrix, float))
            root = (vectors * np.sqrt(np.maximum(values, 0))).T
        self.root = np.pad(root, ((0, 0), (len(self.l2) - len(self.middle), 0)))

    def value(self, theta):
        return super().value(theta) + ((self.root @ theta) ** 2).sum(axis=(-2, -1)) / 2

    def _gradient_and_root(self, theta):
        gradient, root = super()._gradient_and_root(theta)
        return gradient + self.root.T @ self.root @ theta, np.r_[
            root, np.kron(self.root, np.eye(self.k))
        ]

    def held(self):
        return self.root[self.root.any(axis=1)]


class Grouped:
    """Adds a `GroupLasso`. Newton's steps keep a group at zero, and other moves try to free it."""

    def prepare(self, penalty):
        groups = np.r_[np.full(len(self.l2) - len(penalty.groups), -1), penalty.groups]
        self.members = [groups == label for label in np.unique(penalty.groups)]
        self.strengths = [float(penalty.strength) * np.sqrt(rows.sum()) for rows in self.members]

    def value(self, theta):
        norms = [np.sqrt((theta[..., rows, :] ** 2).sum(axis=(-2, -1))) for rows in self.members]
        return super().value(theta) + np.tensordot(self.strengths, norms, 1)

    def _gradient_and_root(self, theta):
        gradient, root = super()._gradient_and_root(theta)
        for rows, strength in zip(self.members, self.strengths, strict=True):
            if size := np.linalg.norm(theta[rows]):
                own, unit = np.repeat(rows, self.k), (rows[:, None] * theta / size).ravel()
                gradient = gradient + strength * unit.reshape(theta.shape)
                across = (np.diag(1.0 * own) - np.outer(unit, unit))[own]
                root = np.r_[root, np.sqrt(strength / size) * across]
        return gradient, root

    def _candidates(self, theta):
        gradient, root = super()._gradient_and_root(theta)
        zero = [rows for rows in self.members if not theta[rows].any()]
        held = np.any([np.zeros(len(theta), bool), *zero], axis=0)[:, None] & (theta == 0)
        self.lower, self.upper = np.where(held, 0, -np.inf), np.where(held, 0, np.inf)
        yield from super()._candidates(theta)
        lengths = 2.0 ** np.arange(-40, 8)[:, None, None]
        for rows in self.members:
            move = -(rows[:, None] * gradient)
            move *= np.sum(move**2) / (np.sum((root @ move.ravel()) ** 2) + 1e-300)
            yield (
                theta + lengths * move if not theta[rows].any() else (theta * ~rows[:, None])[None]
            )

    def is_separated(self):
        return False


def problem_of(model, X, y, penalty=None, **options):
    kind = Problem if isinstance(model, jl.Binary | jl.Softmax | jl.Linear) else OneLogit
    kind = Ordered if isinstance(model, jl.Ordinal) else Matched if "strata" in options else kind
    if penalty is None:
        return kind(model, X, y, **options)
    added = Grouped if isinstance(penalty, jl.GroupLasso) else Smoothed
    problem = type("Penalized", (added, kind), {})(model, X, y, **options)
    problem.prepare(penalty)
    return problem
