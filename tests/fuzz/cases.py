"""A seed becomes a table with some of the faults that real ones have, and a way to fit it."""

from typing import NamedTuple

import numpy as np

import jaxlogit as jl

MODELS = [jl.Binary(), jl.Binary(), jl.Softmax(4), jl.OneVsAll(3), jl.Linear()]
PENALTIES = ["none", "l2", "l2", "l1", "elastic", "bounds"]
WAYS = ["fit", "fit", "sparse", "stream", "path", "folds", "bootstrap", "vmap"]
FURTHER_SEEDS = 100_000
"""From here on, a seed draws from the further models and penalties. None stands for strata."""
FURTHER_MODELS = [
    jl.Probit(),
    jl.CLogLog(),
    jl.Poisson(),
    jl.Ordinal(4),
    None,
    jl.Binary(),
    jl.Softmax(4),
]
FURTHER_PENALTIES = ["groups", "quadratic"]
STRATUM = 5
CODES = [999, 999_999, -999_999, 999_999_999]
WIDE_EVERY = 16
"""One table in so many is large enough for the solvers that have no whole Hessian at first."""


def one_wild_cell(X, rng):
    X[rng.integers(len(X)), rng.integers(X.shape[1])] = rng.choice(CODES)


def scattered_codes(X, rng):
    X[rng.random(X.shape) < rng.choice([3, 12]) / X.size] = rng.choice(CODES)


def a_block_of_codes(X, rng):
    X[: rng.integers(1, 5), : rng.integers(2, 4)] = rng.choice(CODES)


def heavy_tails(X, rng):
    X[:, 1] = np.exp(rng.choice([1, 3]) * X[:, 1])
    X[:, 4] /= np.abs(rng.normal(size=len(X)))


def rare_dummies(X, rng):
    X[:, -2:] = rng.random((len(X), 2)) < rng.choice([5, 20]) / len(X)


def nearly_collinear(X, rng):
    X[:, 3] = X[:, 2] + 10.0 ** -rng.integers(1, 6) * X[:, 3]


def a_dummy_trap(X, rng):
    X[:, -1] = X[:, -1] > 0
    X[:, -2] = 1 - X[:, -1]


def extreme_units(X, rng):
    X *= 10.0 ** rng.integers(-6, 7, X.shape[1])


def large_means(X, rng):
    X[:, :3] += rng.choice([100, 1000, 10_000])


FAULTS = [
    rare_dummies, a_dummy_trap, heavy_tails, nearly_collinear, large_means, extreme_units,
    one_wild_cell, scattered_codes, a_block_of_codes,
]  # fmt: skip


class Case(NamedTuple):
    seed: int
    way: str
    model: jl.Binary
    penalty: str
    faults: list
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    strengths: np.ndarray
    """A grid. Ways that fit once take its first value."""
    strata: np.ndarray | None = None

    def __str__(self):
        weighted = ", weighted" * (self.weights is not None) + ", strata" * (
            self.strata is not None
        )
        what = f"{self.way}, {self.model}, {self.penalty}{weighted}, {self.X.shape}"
        return f"seed {self.seed}: {what}, {' + '.join(self.faults)}"

    def options(self, strength):
        strata = {} if self.strata is None else {"strata": self.strata}
        if self.penalty not in FURTHER_PENALTIES:
            return self._elastic_net(strength) | strata
        d = self.X.shape[1]
        # A chain that is tied down at one end.
        chain = (2 * np.eye(d) - np.eye(d, k=1) - np.eye(d, k=-1)).astype(np.float32)

        def one(value):
            return (
                jl.Quadratic(value * chain)
                if self.penalty == "quadratic"
                else jl.GroupLasso(value, np.arange(d) // 2)
            )

        return {
            "penalty": list(map(one, strength)) if np.ndim(strength) else one(strength)
        } | strata

    def _elastic_net(self, strength):
        return {
            "none": {"l2": 0 * strength},
            "l2": {"l2": strength},
            "l1": {"l2": 0 * strength, "l1": strength},
            "elastic": {"l2": strength, "l1": strength},
            "bounds": {"l2": strength, "bounds": (-0.5, 1.0)},
        }[self.penalty]


def draw(seed, way=None, model=None, penalty=None):
    rng = np.random.default_rng(seed)
    drawn = [choices[rng.integers(len(choices))] for choices in (WAYS, MODELS, PENALTIES)]
    if seed >= FURTHER_SEEDS:
        drawn[1] = FURTHER_MODELS[rng.integers(len(FURTHER_MODELS))]
        if drawn[1] in MODELS or rng.random() < 0.2:
            drawn[2] = rng.choice(FURTHER_PENALTIES)
    way, model, penalty = way or drawn[0], model or drawn[1], penalty or drawn[2]
    matched, model = model is None, model or jl.Binary()
    way = "fit" if matched and way == "stream" else way
    n, d = (3000, 40) if seed % WIDE_EVERY == 0 else (400, 6)
    X, k = rng.normal(size=(n, d)), getattr(model, "k", 2)
    scores = X @ rng.normal(size=(d, k)) * rng.choice([0.3, 1]) * (6 / d) ** 0.5
    y = (scores + rng.gumbel(size=(n, k))).argmax(axis=1)
    if isinstance(model, jl.Linear):
        y = scores[:, 0] + rng.normal(size=n)
    if isinstance(model, jl.Poisson):
        y = rng.poisson(np.exp(scores[:, 0] / 2 + rng.choice([-2, 0, 3])))
    if isinstance(model, jl.Ordinal):
        y = np.digitize(scores[:, 0] + rng.logistic(size=n), [-2, 0, rng.choice([0.2, 2])])
    faults = [FAULTS[i] for i in sorted(rng.choice(len(FAULTS), rng.integers(1, 3), replace=False))]
    for fault in faults:
        fault(X, rng)
    weights = [None, rng.poisson(1.0, n), rng.lognormal(size=n)][rng.choice([0, 0, 1, 2])]
    if matched and weights is not None:
        weights = weights[::STRATUM].repeat(STRATUM)
    strengths = 10.0 ** (rng.uniform(-5, -2) + np.array([0, 1, -1, 0.5]))
    X, y, strengths = (a.astype(np.float32) for a in (X, y, strengths))
    weights = None if weights is None else weights.astype(np.float32)
    strata, names = np.arange(n) // STRATUM if matched else None, [f.__name__ for f in faults]
    return Case(seed, way, model, penalty, names, X, y, weights, strengths, strata)
