"""Small seeded problems. Tests share their shape, so that even traced fits can share a program."""

import gc
from pathlib import Path

import jax
import numpy as np
from scipy.special import expit

import jaxlogit as jl

N, D, K = 240, 5, 3
MODELS = [jl.Binary(), jl.Softmax(K), jl.OneVsAll(K), jl.Linear()]


def name(value):
    return type(value).__name__


def simulate(model=MODELS[0], seed=0, n=N, d=D):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + 0.3 * rng.normal(size=(n, 1)) + 0.2
    k = getattr(model, "k", 1)
    z = X @ rng.normal(size=(d, k)) * np.sqrt(2 / d) + 0.3
    if k > 1:
        return X, (z + rng.gumbel(size=(n, k))).argmax(axis=1)
    if isinstance(model, jl.Linear):
        return X, z[:, 0] + rng.normal(size=n)
    return X, (rng.random(n) < expit(z[:, 0])).astype(int)


def table(model=MODELS[0], seed=0, n=400, d=6):
    X, y = simulate(model, seed, n, d)
    return X.astype(np.float32), y


def cancelling(closeness, d=6):
    """The labels follow the small difference of two columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, d))
    y = rng.random(len(X)) < expit(0.3 * X[:, 1])
    X[:, 1] = X[:, 0] + closeness * X[:, 1]
    return X.astype(np.float32), y


def lane(params, index):
    return jax.tree.map(lambda leaf: leaf[index], params)


def memory_maps():
    gc.collect()
    return len(Path("/proc/self/maps").read_text().splitlines())
