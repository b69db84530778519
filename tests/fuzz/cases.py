"""A seed becomes a table with some of the faults that real ones have, and a way to fit it."""

from typing import NamedTuple

import numpy as np

import jaxlogit as jl

MODELS = [jl.Binary(), jl.Binary(), jl.Softmax(4), jl.OneVsAll(3), jl.Linear()]
PENALTIES = ["none", "l2", "l2", "l1", "elastic", "bounds"]
WAYS = ["fit", "fit", "sparse", "stream", "path", "folds", "bootstrap", "vmap"]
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

    def __str__(self):
        weighted = "" if self.weights is None else ", weighted"
        what = f"{self.way}, {self.model}, {self.penalty}{weighted}, {self.X.shape}"
        return f"seed {self.seed}: {what}, {' + '.join(self.faults)}"

    def options(self, strength):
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
    way, model, penalty = way or drawn[0], model or drawn[1], penalty or drawn[2]
    n, d = (3000, 40) if seed % WIDE_EVERY == 0 and way != "vmap" else (400, 6)
    X, k = rng.normal(size=(n, d)), getattr(model, "k", 2)
    scores = X @ rng.normal(size=(d, k)) * rng.choice([0.3, 1]) * (6 / d) ** 0.5
    y = (scores + rng.gumbel(size=(n, k))).argmax(axis=1)
    if isinstance(model, jl.Linear):
        y = scores[:, 0] + rng.normal(size=n)
    faults = [FAULTS[i] for i in sorted(rng.choice(len(FAULTS), rng.integers(1, 3), replace=False))]
    for fault in faults:
        fault(X, rng)
    weights = [None, rng.poisson(1.0, n), rng.lognormal(size=n)][rng.choice([0, 0, 1, 2])]
    strengths = 10.0 ** (rng.uniform(-5, -2) + np.array([0, 1, -1, 0.5]))
    X, y, strengths = (a.astype(np.float32) for a in (X, y, strengths))
    weights = None if weights is None else weights.astype(np.float32)
    return Case(seed, way, model, penalty, [f.__name__ for f in faults], X, y, weights, strengths)
