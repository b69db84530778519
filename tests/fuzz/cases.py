"""A seed becomes a table with some of the faults that real ones have, and a way to fit it."""

from functools import partial
from typing import NamedTuple

import numpy as np

import jaxlogit as jl
from fuzz.structures import STRUCTURES, Differences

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
SCREENED_SEEDS = 900_000
"""From here on, a seed draws more columns than rows, and a penalty that keeps few of them."""
STRUCTURED_SEEDS = 1_000_000
"""From here on, a seed draws a structured design, with any model and any penalty."""
PARTIAL = ["bounds alone", "l1 on half"]
"""These leave some columns free to be aliased."""
DIFFERENCES = ["differences", "differences in float32", "own differences"]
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
    differences: tuple = ()
    """The order and the number of runs of a penalty on differences."""
    x64: bool = False

    def __str__(self):
        weighted = ", weighted" * (self.weights is not None) + ", strata" * (
            self.strata is not None
        )
        what = (
            f"{self.way}, {self.model}, {self.penalty}{weighted}, {self.X.shape}"
            + ", x64" * self.x64
        )
        return f"seed {self.seed}: {what}, {' + '.join(self.faults)}"

    def options(self, strength, exact=False):
        """The arguments of the fit. If `exact`, no penalty's null space is rounded."""
        strata = {} if self.strata is None else {"strata": self.strata}
        if self.penalty in PENALTIES + PARTIAL:
            return self._elastic_net(strength) | strata
        one = partial(self._penalty, exact)
        return {
            "penalty": list(map(one, strength)) if np.ndim(strength) else one(strength)
        } | strata

    def _penalty(self, exact, strength):
        d = self.X.shape[1]
        if self.penalty == "groups":
            return jl.GroupLasso(strength, np.arange(d) // 2)
        if self.penalty == "quadratic":  # a chain that is tied down at one end
            chain = 2 * np.eye(d) - np.eye(d, k=1) - np.eye(d, k=-1)
            return jl.Quadratic(strength * chain.astype(np.float32))
        own = Differences(strength, *self.differences)
        if exact or self.penalty == "own differences":
            return own
        return own.as_quadratic(d, np.float32 if self.penalty.endswith("float32") else float)

    def _elastic_net(self, strength):
        second_half = np.arange(self.X.shape[1]) >= self.X.shape[1] // 2
        return {
            "none": {"l2": 0 * strength},
            "l2": {"l2": strength},
            "l1": {"l2": 0 * strength, "l1": strength},
            "elastic": {"l2": strength, "l1": strength},
            "bounds": {"l2": strength, "bounds": (-0.5, 1.0)},
            "bounds alone": {"l2": 0 * strength, "bounds": (-0.5, 1.0)},
            "l1 on half": {"l2": 0 * strength, "l1": np.multiply.outer(strength, second_half)},
        }[self.penalty]


def draw(seed, way=None, model=None, penalty=None):
    rng, structured = np.random.default_rng(seed), seed >= STRUCTURED_SEEDS
    screened = SCREENED_SEEDS <= seed < STRUCTURED_SEEDS
    drawn = [choices[rng.integers(len(choices))] for choices in (WAYS, MODELS, PENALTIES)]
    if structured:
        models = MODELS + FURTHER_MODELS
        drawn[1] = models[rng.integers(len(models))]
        drawn[2] = rng.choice(PENALTIES + FURTHER_PENALTIES + PARTIAL + 2 * DIFFERENCES)
        if drawn[2] == "groups" and isinstance(drawn[1], jl.OneVsAll):
            drawn[1] = jl.Softmax(4)  # the judge takes one-vs-all a class at a time
    elif screened:
        models = [jl.Binary(), jl.Binary(), jl.Softmax(3), jl.Linear(), jl.Poisson(), jl.Probit()]
        drawn[0] = rng.choice(["fit", "path", "path", "folds"])
        drawn[1:] = models[rng.integers(len(models))], rng.choice(["l1", "elastic", "groups"])
    elif seed >= FURTHER_SEEDS:
        drawn[1] = FURTHER_MODELS[rng.integers(len(FURTHER_MODELS))]
        if drawn[1] in MODELS or rng.random() < 0.2:
            drawn[2] = rng.choice(FURTHER_PENALTIES)
    way, model, penalty = way or drawn[0], model or drawn[1], penalty or drawn[2]
    matched, model = model is None, model or jl.Binary()
    way = "fit" if matched and way == "stream" else way
    n, d = (3000, 40) if seed % WIDE_EVERY == 0 else (400, 12 if structured else 6)
    n, d = (60, 320) if screened else (n, d)
    X, k = rng.normal(size=(n, d)), getattr(model, "k", 2)
    signal, names = X, []
    if structured:
        structure = STRUCTURES[rng.integers(len(STRUCTURES))]
        X, names = structure(n, d, rng), [structure.__name__]
        signal = (X - X.mean(axis=0)) / (X.std(axis=0) + X.std(axis=0).mean())
    scores = signal @ rng.normal(size=(d, k)) * rng.choice([0.3, 1]) * (6 / d) ** 0.5
    y = (scores + rng.gumbel(size=(n, k))).argmax(axis=1)
    if isinstance(model, jl.Linear):
        y = scores[:, 0] + rng.normal(size=n)
    if isinstance(model, jl.Poisson):
        y = rng.poisson(np.exp(scores[:, 0] / 2 + rng.choice([-2, 0, 3])))
    if isinstance(model, jl.Ordinal):
        y = np.digitize(scores[:, 0] + rng.logistic(size=n), [-2, 0, rng.choice([0.2, 2])])
    if structured:
        faults = [one_wild_cell] if rng.random() < 0.1 else []
    else:
        chosen = rng.choice(len(FAULTS), rng.integers(1, 3), replace=False)
        faults = [FAULTS[i] for i in sorted(chosen)]
    for fault in faults:
        fault(X, rng)
    weights = [None, rng.poisson(1.0, n), rng.lognormal(size=n)][rng.choice([0, 0, 1, 2])]
    if matched and weights is not None:
        weights = weights[::STRATUM].repeat(STRATUM)
    strongest = 4 if penalty in DIFFERENCES else -2
    weakest, strongest = (-2.5, -1.5) if screened else (-5, strongest)
    strengths = 10.0 ** (rng.uniform(weakest, strongest) + np.array([0, 1, -1, 0.5]))
    y, strengths = y.astype(np.float32), strengths.astype(np.float32)
    weights = None if weights is None else weights.astype(np.float32)
    strata, names = (
        np.arange(n) // STRATUM if matched else None,
        names + [f.__name__ for f in faults],
    )
    case = Case(seed, way, model, penalty, names, X, y, weights, strengths, strata)
    if not structured:
        return case._replace(X=X.astype(np.float32))
    # X stays exact for the judge, who could otherwise fit the labels with its rounding errors.
    differences = int(rng.choice([1, 2, 2, 3])), int(rng.choice([1, 2]))
    if penalty.endswith("float32"):
        # A free parabola can reach 1e5 beyond the data, where the rounded matrix is another penalty
        # than the judge's.
        differences = min(differences[0], 2), differences[1]
    x64 = rng.random() < 0.25 and not penalty.endswith("float32")
    return case._replace(differences=differences, x64=x64)
