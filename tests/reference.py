"""The objective and its minimum in float64 NumPy, sharing no code with the library."""

import numpy as np
from scipy.optimize import Bounds, linprog, minimize
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit, logsumexp, softmax

import jaxlogit as jl


def allowed_gap(n, dtype=np.float32):
    return min(1e-6 if dtype == np.float32 else 1e-10, 0.005 / n)


def indicator(y, k):
    y = np.asarray(y)
    return np.eye(k)[y.astype(int)] if y.ndim == 1 else y.astype(float)


def row_losses(model, z, y):
    if isinstance(model, jl.Linear):
        return (z - y) ** 2 / 2
    if isinstance(model, jl.Softmax):
        return ((logsumexp(z, axis=1, keepdims=True) - z) * indicator(y, model.k)).sum(axis=1)
    if isinstance(model, jl.OneVsAll):
        return row_losses(jl.Binary(), z, indicator(y, model.k)).sum(axis=1)
    return y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)


def objective(params, X, y, *, l2=0.0, l1=0.0, weights=None, offset=None):
    coef, intercept = np.asarray(params.coef, float), np.asarray(params.intercept, float)
    z = np.asarray(X, float) @ coef + intercept + (0 if offset is None else offset)
    penalty = np.sum(l2 * coef.T**2) / 2 + np.sum(l1 * np.abs(coef.T))
    weights = None if weights is None else np.asarray(weights, float)
    return np.average(row_losses(params.model, z, np.asarray(y, float)), weights=weights) + penalty


def optimum(X, y, *, model=None, l2=0.0, weights=None, offset=None, fit_intercept=True):
    """Damped Newton on an orthonormalized design."""
    model, X, y = model or jl.Binary(), np.asarray(X, float), np.asarray(y, float)
    options = {"l2": l2, "weights": weights, "fit_intercept": fit_intercept}
    if isinstance(model, jl.OneVsAll):
        offsets = [None] * model.k if offset is None else offset.T
        columns = zip(indicator(y, model.k).T, offsets, strict=True)
        fits = [optimum(X, column, offset=shift, **options) for column, shift in columns]
        return jl.Params(
            np.column_stack([f.coef for f in fits]), np.array([f.intercept for f in fits]), model
        )
    n, d = X.shape
    w = np.ones(n) if weights is None else np.asarray(weights, float)
    w = w / w.sum()
    k = getattr(model, "k", 1)
    centre = np.median(X[w > 0], axis=0) * fit_intercept
    A, ridge = np.c_[np.full(n, float(fit_intercept)), X - centre], np.r_[0, np.broadcast_to(l2, d)]
    stacked = np.r_[np.sqrt(w)[:, None] * A, np.diag(np.sqrt(ridge))]
    norms = np.maximum(np.linalg.norm(stacked, axis=0), 1e-300)
    _, singular, right = np.linalg.svd(stacked / norms, full_matrices=False)
    kept = singular > 1e-13
    basis = (right[kept].T / singular[kept]) / norms[:, None] * (norms > 1e-300)[:, None]
    B, prior = A @ basis, basis.T @ (ridge[:, None] * basis)
    target = indicator(y, k) if k > 1 else y[:, None]
    shift = 0 if offset is None else np.reshape(offset, (n, k))

    def value(u):
        z = B @ u + shift
        return w @ row_losses(model, z if k > 1 else z[:, 0], y) + np.sum(u * (prior @ u)) / 2

    u = np.zeros((B.shape[1], k))
    for _ in range(200):
        z = B @ u + shift
        if isinstance(model, jl.Linear):
            mean, curvature = z, np.ones((n, 1, 1))
        elif k == 1:
            mean, curvature = expit(z), (expit(z) * expit(-z))[:, :, None]
        else:
            mean = softmax(z, axis=1)
            curvature = mean[:, :, None] * (np.eye(k) - mean[:, None, :])
        gradient = (B.T @ (w[:, None] * (mean - target)) + prior @ u).T.ravel()
        blocks = [[(B.T * (w * curvature[:, a, b])) @ B for b in range(k)] for a in range(k)]
        hessian = np.block(blocks) + np.kron(np.eye(k), prior)
        step = np.linalg.lstsq(hessian, gradient, rcond=1e-15 if k == 1 else 1e-13)[0]
        move, length, current = step.reshape(k, -1).T, 1.0, value(u)
        while value(u - length * move) > current + 1e-15 * current and length > 1e-12:
            length /= 2
        u = u - length * move
        if step @ gradient < 1e-20:
            break
    theta = basis @ u
    coef, intercept = theta[1:], theta[0] - centre @ theta[1:]
    if k > 1:
        return jl.Params(coef - coef.mean(1, keepdims=True), intercept - intercept.mean(), model)
    return jl.Params(coef[:, 0], intercept[0], model)


def true_gap(params, X, y, *, fit_intercept=True, **options):
    best = optimum(X, y, model=params.model, fit_intercept=fit_intercept, **options)
    return objective(params, X, y, **options) - objective(best, X, y, **options)


def newton_decrement(params, X, y, l2):
    """The gap by the quadratic model, for problems too large to solve again."""
    A = np.c_[np.ones(len(y)), np.asarray(X, float)]
    theta = np.asarray(params.to_vector(), float).reshape(A.shape[1], -1)
    binary, ridge = theta.shape[1] == 1, np.r_[0, np.full(X.shape[1], l2)][:, None]
    p = expit(A @ theta) if binary else softmax(A @ theta, axis=1)
    gradient = A.T @ (p - (y[:, None] if binary else indicator(y, p.shape[1]))) / len(y)
    gradient += ridge * theta
    variance = (p * (1 - p)).mean(axis=1) / len(y)
    if len(A) < A.shape[1]:
        # With more columns than rows, work in the span of the rows. Outside it, H is the ridge.
        span = np.linalg.qr(np.c_[np.eye(A.shape[1], 1), A.T, gradient])[0]
    else:
        span = np.eye(A.shape[1])
    values, vectors = np.linalg.eigh(
        ((A @ span).T * variance) @ (A @ span) + span.T @ (ridge * span)
    )
    basis = span @ vectors / np.sqrt(values)
    B, prior = A @ basis, basis.T @ (ridge * basis)

    def hessian_times(v):
        v = v.reshape(B.shape[1], -1)
        dz = B @ v
        return (B.T @ (p * (dz - (p * dz).sum(1, keepdims=True))) / len(y) + prior @ v).ravel()

    rhs = (basis.T @ gradient).ravel()
    step, unfinished = cg(LinearOperator((rhs.size,) * 2, hessian_times), rhs, rtol=1e-2)
    assert not unfinished
    return step @ rhs / 2


def is_separated(X, y, k=2):
    """A linear program: is there a direction that lowers no margin and raises some?"""
    X = np.asarray(X, float)
    A = np.c_[np.ones(len(X)), (X - X.mean(0)) / np.where(X.std(0) > 0, X.std(0), 1)]
    classes = np.eye(k)
    margins = np.array([
        np.outer(row, classes[label] - classes[other]).ravel()
        for row, label in zip(A, y, strict=True) for other in range(k) if other != label
    ])  # fmt: skip
    best = linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    return -best.fun > 1e-6


def box_optimum(X, y, *, model=None, l2=0.0, l1=0.0, bounds=(-np.inf, np.inf), weights=None):
    """For L1 and bounds: SciPy's L-BFGS-B over each coefficient's positive and negative parts."""
    model, X = model or jl.Binary(), np.asarray(X, float)
    n, d = X.shape
    classes = (model.k,) if hasattr(model, "k") else ()
    k = classes[0] if classes else 1
    w = np.full(n, 1 / n) if weights is None else weights / np.sum(weights)
    target = indicator(y, k) if classes else np.asarray(y, float)[:, None]
    centre, scale = X.mean(0), np.where(X.std(0) > 0, X.std(0), 1)
    Z = (X - centre) / scale
    ridge, lasso = (l2 / scale**2)[:, None], (l1 / scale)[:, None]

    def unpack(v):
        positive, negative = v[k:].reshape(2, d, k)
        return v[:k], positive - negative, positive + negative

    def value_and_gradient(v):
        intercept, coef, size = unpack(v)
        z = Z @ coef + intercept
        mean = {jl.Softmax: softmax(z, axis=1), jl.Linear: z}.get(type(model), expit(z))
        rows = row_losses(model, z if classes else z[:, 0], np.asarray(y, float))
        slope = w[:, None] * (mean - target)
        pull = Z.T @ slope + ridge * coef
        value = w @ rows + np.sum(ridge * coef**2) / 2 + np.sum(lasso * size)
        return value, np.r_[slope.sum(0), (lasso + pull).ravel(), (lasso - pull).ravel()]

    lower, upper = (np.repeat(side * scale, k) for side in bounds)
    box = Bounds(
        np.r_[np.full(k, -np.inf), np.maximum(lower, 0), np.maximum(-upper, 0)],
        np.r_[np.full(k, np.inf), np.maximum(upper, 0), np.maximum(-lower, 0)],
    )
    options = {"ftol": 0, "gtol": 1e-13, "maxiter": 20_000, "maxfun": 40_000, "maxcor": 30}
    best = minimize(
        value_and_gradient, np.zeros(k + 2 * d * k), jac=True, bounds=box, options=options
    )
    intercept, coef, _ = unpack(best.x)
    coef = coef / scale[:, None]
    return jl.Params(coef.reshape(d, *classes), (intercept - centre @ coef).reshape(classes), model)
