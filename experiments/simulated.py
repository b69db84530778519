"""Rows from a known logistic model, for the experiments that need several splits."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit


class Rows(NamedTuple):
    X: np.ndarray
    y: np.ndarray


def simulate(seed: int, coef: np.ndarray, *sizes: int) -> list[Rows]:
    """One set of rows of each size, from a logistic model of independent normal features."""
    rng = np.random.default_rng(seed)
    matrices = [rng.normal(size=(size, len(coef))) for size in sizes]
    return [Rows(X, rng.random(len(X)) < expit(X @ coef)) for X in matrices]
