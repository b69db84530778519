"""The data of the comparisons with R, and Laplace's approximation in float64 NumPy."""

import numpy as np
import scipy.linalg
from scipy.interpolate import BSpline
from scipy.special import expit

_RNG = np.random.default_rng(31)
DOSE = _RNG.random(600)
Y = 1.0 * (np.cos(6 * DOSE) + DOSE + _RNG.logistic(size=600) > 0)
GROUP = np.arange(600) % 40
GROUPED_Y = 1.0 * (_RNG.normal(size=40)[GROUP] + DOSE - 0.8 + _RNG.logistic(size=600) > 0)


def p_spline(size, x=DOSE):
    """Cubic B-splines on even knots, and the penalty on their second differences."""
    knots = np.arange(-3, size + 1) / (size - 3)
    differences = np.diff(np.eye(size), 2, axis=0)
    return BSpline.design_matrix(x, knots, 3).toarray(), differences.T @ differences


def exact_laplace(A, y, precision, nullity):
    """The mode, the covariance and the log evidence, in the eigenvectors of the `precision`."""
    values, vectors = scipy.linalg.eigh(precision)
    values[:nullity] = 0
    Z, theta = A @ vectors, np.zeros(len(values))
    for _ in range(30):
        p = expit(Z @ theta)
        hessian = (Z.T * (p - p**2)) @ Z + np.diag(values)
        theta -= np.linalg.solve(hessian, Z.T @ (p - y) + values * theta)
    evidence = y @ Z @ theta - np.logaddexp(0, Z @ theta).sum() - values @ theta**2 / 2
    evidence += np.log(values[nullity:] / (2 * np.pi)).sum() / 2
    evidence -= np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    return vectors @ theta, vectors @ np.linalg.inv(hessian) @ vectors.T, evidence
