"""One fit and its predictions. Each returns the parameters, intercept first, and the labels."""

from __future__ import annotations

import numpy as np


def with_jaxlogit(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import jaxlogit as jl

    params = jl.fit(X, y, l2=1 / len(y)).params
    return np.append(params.intercept, params.coef), np.asarray(jl.predict(params, X))


def with_scikit_learn(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(solver="newton-cholesky", tol=1e-5).fit(X, y)
    return np.append(model.intercept_, model.coef_), model.predict(X)
