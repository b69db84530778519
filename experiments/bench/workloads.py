"""The benchmark's data: seeded generators, and real sets as their users would scale them."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from experiments.bench.problem import Factors

Data = tuple[np.ndarray, np.ndarray]


def _correlated(rng: np.random.Generator, n: int, d: int) -> np.ndarray:
    """Features whose covariance has eigenvalues 1/j, as learned embeddings roughly do."""
    rotation, _ = np.linalg.qr(rng.standard_normal((d, d)))
    X = (rng.standard_normal((n, d)) / np.sqrt(np.arange(1, d + 1))) @ rotation
    return X / X.std(axis=0)


def _labels(rng: np.random.Generator, score: np.ndarray, bias: float = 0.0) -> np.ndarray:
    logits = 2.0 * (score - score.mean()) / score.std() + bias
    return (rng.random(len(score)) < expit(logits)).astype(np.int32)


def table(n: int = 500_000, seed: int = 0) -> Data:
    """A business table: 30 correlated and 10 skewed columns, and 60 dummies, some rare."""
    rng = np.random.default_rng(seed)
    dense = _correlated(rng, n, 40)
    dense[:, 30:] = np.exp(dense[:, 30:])
    dense = (dense - dense.mean(axis=0)) / dense.std(axis=0)
    dummies = []
    for levels in (6, 16, 41):
        share = 1.0 / np.arange(1, levels + 1) ** 1.7
        level = rng.choice(levels, n, p=share / share.sum())
        dummies.append(level[:, None] == np.arange(1, levels))
    X = np.hstack([dense, *dummies]).astype(np.float32)
    return X, _labels(rng, X @ rng.standard_normal(100), bias=-1.5)


def embeddings(n: int = 20_000, d: int = 512, k: int = 20, seed: int = 0) -> Data:
    """A linear probe: k overlapping classes in a correlated space with a common mean."""
    rng = np.random.default_rng(seed)
    X = _correlated(rng, n, d)
    logits = X @ rng.standard_normal((d, k))
    y = (4.0 * logits / logits.std() + rng.gumbel(size=(n, k))).argmax(axis=1)
    return (X + rng.standard_normal(d)).astype(np.float32), y.astype(np.int32)


def study(n: int = 20_000, d: int = 200, seed: int = 0) -> Data:
    """A mid-sized binary problem, for sweeps and bootstraps."""
    rng = np.random.default_rng(seed)
    X = _correlated(rng, n, d)
    return X.astype(np.float32), _labels(rng, X @ rng.standard_normal(d))


def clinic(seed: int = 0) -> Data:
    """A small table in raw units, with the size and rough scales of ESL's heart disease data."""
    X, y = study(462, 7, seed)
    means, spreads = [140, 4, 5, 0.5, 26, 17, 43], [20, 5, 2, 0.5, 4, 25, 15]
    return (X * spreads + means).astype(np.float32), y


def assorted(count: int, seed: int = 0) -> list[Data]:
    """Float64 tables of 300 to 5,000 rows and 2 to 40 columns, no two of the same length."""
    rng = np.random.default_rng(seed)
    rows = rng.choice(np.arange(300, 5_001), count, replace=False)
    columns, seeds = rng.integers(2, 41, count), rng.integers(2**32, size=count)
    return [(X.astype(float), y) for X, y in map(study, rows, columns, seeds)]


def census(n: int, seed: int = 0) -> Data:
    """Cells like the adult data's: 6 columns of numbers in raw units, and 8 of strings.

    The last has a tail of levels so rare that a fold's training rows lack some.
    """
    rng = np.random.default_rng(seed)
    numbers = _correlated(rng, n, 6)
    score = numbers @ rng.standard_normal(6)
    numbers[:, 4:] = np.exp(numbers[:, 4:])
    columns = [(numbers * [13, 1e5, 3, 12, 3e3, 200] + [39, 2e5, 10, 40, 0, 0]).astype(object)]
    for levels, decay in [(7, 2), (16, 1), (7, 1.5), (14, 1), (6, 1), (5, 2), (2, 1), (41, 3)]:
        share = 1.0 / np.arange(1, levels + 1) ** decay
        level = rng.choice(levels, n, p=share / share.sum())
        score += rng.standard_normal(levels)[level]
        columns.append(np.array([f"level {j}" for j in range(levels)], object)[level])
    return np.column_stack(columns), _labels(rng, score, bias=-1.5)


def narrow(n: int, d: int, k: int = 2, seed: int = 0) -> Data:
    """Few columns in raw units: a third have heavy tails, and a third lie far from zero."""
    rng = np.random.default_rng(seed)
    X = _correlated(rng, n, d)
    logits = X @ rng.standard_normal((d, k))
    y = (2.0 * logits / logits.std() + rng.gumbel(size=(n, k))).argmax(axis=1)
    X[:, ::3] = np.exp(1.5 * X[:, ::3])
    X[:, 1::3] += 5
    return (X * 10 ** rng.uniform(-1, 3, d)).astype(np.float32), y.astype(np.int32)


def sales(n: int = 1_000_000, seed: int = 0) -> tuple[Factors, np.ndarray]:
    """10 correlated columns, and factors of 10, 300 and 20,000 levels with Zipf's shares."""
    rng, levels = np.random.default_rng(seed), (10, 300, 20_000)
    dense = _correlated(rng, n, 10)
    score, codes = dense @ rng.standard_normal(10) / 2, []
    for count in levels:
        share = 1.0 / np.arange(1, count + 1)
        codes.append(rng.choice(count, n, p=share / share.sum()))
        score += rng.standard_normal(count)[codes[-1]]
    factors = Factors(dense.astype(np.float32), np.column_stack(codes).astype(np.int32), levels)
    return factors, _labels(rng, score, bias=-1.5)


def wide(n: int = 1_000, d: int = 5_000, seed: int = 0) -> Data:
    """More features than rows, neighbours correlated, 30 of them informative."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    for j in range(1, d):
        X[:, j] = 0.6 * X[:, j - 1] + 0.8 * X[:, j]
    informative = rng.choice(d, 30, replace=False)
    return X.astype(np.float32), _labels(rng, X[:, informative] @ rng.standard_normal(30))


def text(n: int = 50_000, d: int = 50_000, seed: int = 0) -> tuple[sp.csr_matrix, np.ndarray]:
    """Tf-idf rows of unit length: 80 draws a document from a Zipf vocabulary."""
    rng = np.random.default_rng(seed)
    share = 1.0 / np.arange(10, d + 10)
    words = rng.choice(d, n * 80, p=share / share.sum())
    counts = sp.csr_matrix((np.ones(n * 80), (np.repeat(np.arange(n), 80), words)), shape=(n, d))
    X = counts @ sp.diags(np.log(n / (1.0 + counts.getnnz(axis=0))))
    X = sp.diags(1.0 / np.sqrt(np.asarray(X.multiply(X).sum(axis=1)).ravel())) @ X
    return X.tocsr().astype(np.float32), _labels(rng, X @ rng.standard_normal(d))


def real(name: str, folder: Path) -> Data:
    """A real data set in its stored row order, scaled as its users would scale it."""
    file = folder / f"{name}.npz"
    stored = np.load(file)
    if "indptr" in stored:
        X = sp.load_npz(file).astype(np.float64).log1p()
        norms = np.sqrt(np.asarray(X.multiply(X).sum(axis=1)).ravel())
        X = (sp.diags(1.0 / np.maximum(norms, 1e-12)) @ X).tocsr()
    elif name == "mnist5k":
        X = stored["X"] / 255.0
    else:
        X = stored["X"]
        X = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1.0)
    return X.astype(np.float32), stored["y"].astype(np.int32)
