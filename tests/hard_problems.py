"""Tables on which logistic regressions tend to fail, each as the keywords of a fit."""

import numpy as np
import reference
from scipy.special import expit

import jaxlogit as jl


def labelled(X, logits, seed, **rest):
    y = np.random.default_rng([seed, 1]).binomial(1, expit(logits))
    return {"X": X, "y": y, "weights": None, "l2": 0.0} | rest


def gaussian(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def easy(seed, n=600, **rest):
    X = gaussian(seed, n, 3)
    return labelled(X, 0.9 * X[:, 0] - 0.6 * X[:, 1] + 0.5 * X[:, 2] - 0.2, seed, **rest)


def changed(case, **changes):
    return case | {key: change(case[key]) for key, change in changes.items()}


def classes(seed, n, k, spread):
    y = np.random.default_rng([seed, 1]).permutation(n) % k
    return {"X": gaussian(seed, n, k) + spread * np.eye(k)[y], "y": y, "weights": None, "l2": 0.0}


def clock(seed, origin, span, dtype):
    case = easy(seed, 3000, l2=3e-4)
    times = origin + span * np.tanh(case["X"][:, 0] / 2)
    return case | {"X": np.c_[times, np.round(2 * case["X"][:, 1])].astype(dtype)}


def one_wild_cell():
    case = easy(5, l2=2e-3)
    case["X"][np.flatnonzero(case["y"])[3], 0] = 9_999_999
    return case


def huge_logits():
    case = easy(6, l2=2e-3)
    case["X"][-12:] = np.where(case["y"][-12:, None], 1500, -1500) * np.array([0.9, -0.6, 0.5])
    return case


def newton_overshoot():
    """The first heavy-tailed table on which undamped Newton steps go far uphill."""
    for seed in range(10_000):
        X = np.exp(2 * gaussian(seed, 150, 3))
        case = labelled(X, X @ [0.2, -0.4, 0.15] - 2.5, seed)
        A, y, theta = np.c_[np.ones(150), X], case["y"], np.zeros(4)
        for _ in range(12):
            p = expit(A @ theta)
            theta -= np.linalg.lstsq((A.T * p * (1 - p)) @ A, A.T @ (p - y))[0]
        if np.logaddexp(0, (1 - 2 * y) * (A @ theta)).mean() > 10:
            return case
    raise AssertionError("no seed overshoots")


def zero_weights():
    weights = np.arange(600) % 6 > 0
    case = easy(7, weights=1.0 * weights, l2=2e-3)
    return changed(case, X=lambda X: np.where(weights[:, None], X, -1e9))


def rare_events():
    X = np.c_[gaussian(8, 60_000, 3), np.arange(60_000) % 40 == 0]
    return labelled(X, X @ [0.6, 0.1, -0.6, 2.2] - 8.6, 8, l2=2e-5)


def float32_many_rows():
    case = easy(9, 4_000_000, weights=np.full(4_000_000, 0.3, np.float32), l2=1e-6)
    return changed(case, X=lambda X: (X[:, :2] + [12, -4]).astype(np.float32))


def float32_correlated():
    age = np.linspace(1, 2, 5000)
    return labelled(np.vander(age, 6)[:, :-1].astype(np.float32), 2 * np.cos(8 * age), 10)


def complete_separation():
    case = easy(11, 200)
    return case | {"y": 1 * (case["X"][:, 1] > case["X"][:, 2])}


def quasi_separation():
    case = easy(12, 900)
    return changed(case, X=lambda X: np.c_[X, (np.arange(900) % 40 == 0) * case["y"]])


def class_missing_from_fold():
    case = classes(13, 300, 3, 1.5)
    folds = (case["y"] != 1) * (np.arange(300) // 100)
    return case | {"weights": 1.0 * (folds > 0), "l2": 5e-3, "folds": folds}


def ovr_underflow():
    """With rows so far out that all three sigmoids round to zero, in float64 and in float32."""
    case = classes(14, 600, 3, 2.0) | {"l2": 2e-3}
    best = reference.optimum(case["X"], case["y"], model=jl.OneVsAll(3), l2=case["l2"])
    logits = np.array([[-950, -820, -990], [-140, -160, -115]])
    return case | {"X_new": (logits - best.intercept) @ np.linalg.inv(best.coef)}


def l1_exact_zeros():
    X = gaussian(15, 500, 40)
    return labelled(X, 1.8 * X[:, 0] - 1.6 * X[:, 1] + 1.2 * X[:, 2] - 0.7, 15, l1=0.05)


def vmap_bad_lane():
    X = gaussian(16, 50, 90)
    return {"X": X, "y": 1 * (X[:, 7] < 0), "l2_grid": np.array([0, 2e-4, 2e-2, 2])}


def relabelled(*names):
    return lambda: changed(easy(17, l2=2e-3), y=lambda y: np.take(names, y))


CASES = {
    "unscaled": lambda: changed(
        easy(0, 5000, l2=2e-4), X=lambda X: X * [3e7, 9, 0.05] + [1e8, 50, 0.3]
    ),
    "tiny_units": lambda: changed(easy(1, 2000), X=lambda X: X / 1e6),
    "timestamp_offset": lambda: clock(2, 1.8e9, 1800, float),
    "int64_millis": lambda: clock(3, 1.8e12, 1.5e10, np.int64),
    "dummy_trap": lambda: changed(
        easy(18, 1000), X=lambda X: np.c_[X, X[:, 1], np.eye(4)[np.arange(1000) % 4]]
    ),
    "constant_columns": lambda: changed(
        easy(19, 1000, l2=1e-3), X=lambda X: np.c_[X, np.tile([0.7, 0], (1000, 1))]
    ),
    "weights_as_counts": lambda: easy(20, 120, weights=1.0 + np.arange(120) % 11, l2=1e-3),
    "intercept_penalty": lambda: labelled(X := gaussian(21, 400, 3), X[:, 1] - 3.2, 21, l2=3.0),
    "gradient_at_zero": lambda: easy(22, l2=2e-3),
    "softmax_unidentified": lambda: classes(23, 600, 4, 1.5),
    "labels_bool": relabelled(False, True),
    "labels_pm1": relabelled(-1, 1),
    "labels_one_two": relabelled(1, 2),
    "labels_strings": relabelled("ham", "spam"),
} | {
    recipe.__name__: recipe
    for recipe in [
        one_wild_cell, huge_logits, newton_overshoot, zero_weights, rare_events, float32_many_rows,
        float32_correlated, complete_separation, quasi_separation, class_missing_from_fold,
        ovr_underflow, l1_exact_zeros, vmap_bad_lane,
    ]
}  # fmt: skip
