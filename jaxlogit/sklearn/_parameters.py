"""What scikit-learn's parameters, of 1.9 and of 1.10, mean to `jaxlogit.fit`."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator, BaseShuffleSplit
from sklearn.utils import check_scalar

from jaxlogit._src.aliases import Numbers
from jaxlogit._src.host.inputs.warn import warn
from jaxlogit._src.solving.stopping.convergence import default_tol

T = TypeVar("T")

ClassWeight: TypeAlias = Literal["balanced"] | Mapping[Any, float] | None
Seed: TypeAlias = int | np.random.RandomState | None
Scoring: TypeAlias = str | Callable[..., float] | None
Folds: TypeAlias = (
    int | BaseCrossValidator | BaseShuffleSplit | Iterable[tuple[np.ndarray, np.ndarray]] | None
)

_SOLVERS = (
    "auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky",
    "sag", "saga",
)  # fmt: skip
_DEFAULT_TOL = 1e-4
_DEFAULT_MAX_ITER = 100
_DEFAULT_GRID_SIZE = 10
"""These three defaults are scikit-learn's."""
_AMPLE_ITERATIONS = 2000
"""The default of `jaxlogit.fit`."""
_LEAST_GAP = 1e-14
"""A smaller duality gap is lost in the rounding of a float64 objective."""


def given(value: T, default: T) -> T:
    """`value`, or `default` if it is one of scikit-learn's placeholders for an unset parameter."""
    return default if isinstance(value, str) and value in ("deprecated", "warn") else value


def check_shared(estimator: BaseEstimator) -> None:
    check_scalar(estimator.tol, "tol", Real, min_val=0)
    check_scalar(estimator.max_iter, "max_iter", Integral, min_val=0)
    check_scalar(estimator.fit_intercept, "fit_intercept", (bool, np.bool_))
    if estimator.solver not in _SOLVERS:
        raise ValueError(f"`solver` must be one of {_SOLVERS}, not {estimator.solver!r}.")
    if estimator.penalty not in ("deprecated", "l1", "l2", "elasticnet", None):
        raise ValueError(
            f"`penalty` must be 'l1', 'l2', 'elasticnet' or None, not {estimator.penalty!r}."
        )


def _numbers(values: object, name: str, ndim: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != ndim or array.size == 0 or array.dtype.kind not in "iuf":
        wanted = "a list of at least one number" if ndim else "a number"
        raise ValueError(f"`{name}` must be {wanted}, not {values!r}.")
    return array.astype(float)


def _inverse_strengths(values: object, name: str, ndim: int) -> np.ndarray:
    array = _numbers(values, name, ndim)
    if not (array > 0).all():
        raise ValueError(f"`{name}` must be above 0, or `np.inf` for no penalty, not {values!r}.")
    return array


def _strengths(values: object, name: str, ndim: int) -> np.ndarray:
    array = _numbers(values, name, ndim)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"`{name}` must be finite and 0 or more, not {values!r}.")
    return array


def strength(C: float, alpha: float, penalty: str | None) -> float:
    """The penalty's strength as `alpha`, from whichever of `C` and `alpha` was set."""
    C = float(_inverse_strengths(given(C, 1.0), "C", 0))
    alpha = float(_strengths(alpha, "alpha", 0))
    if C != 1 and alpha != 1:
        raise ValueError(f"Both `C` ({C}) and `alpha` ({alpha}) are set. Set one: alpha = 1 / C.")
    if penalty is None and (C != 1 or alpha != 1):
        warn(
            "Setting penalty=None will ignore the C and alpha that are given. Drop `penalty` to "
            "apply them, or drop them to fit without a penalty.",
            UserWarning,
        )
    return 0.0 if penalty is None else alpha / C


def grid(Cs: Numbers, alphas: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """`Cs` and `alphas` as arrays, from whichever of the two was set."""

    def is_default(value: object) -> bool:
        return isinstance(value, Integral) and value == _DEFAULT_GRID_SIZE

    Cs = given(Cs, _DEFAULT_GRID_SIZE)
    if not is_default(Cs) and not is_default(alphas):
        raise ValueError("Both `Cs` and `alphas` are set. Set one: alphas = 1 / Cs.")
    name, values = ("Cs", Cs) if is_default(alphas) else ("alphas", alphas)
    if isinstance(values, Integral):  # A count gives the same grid under either name.
        Cs = np.logspace(-4, 4, check_scalar(values, name, Integral, min_val=1))
        return Cs, 1 / Cs
    if is_default(alphas):
        Cs = _inverse_strengths(Cs, "Cs", 1)
        return Cs, 1 / Cs
    alphas = _strengths(alphas, "alphas", 1)
    with np.errstate(divide="ignore"):
        return 1 / alphas, alphas


def l1_shares(values: Numbers | None, name: str, penalty: str | None, ndim: int) -> np.ndarray:
    """`l1_ratio` or `l1_ratios`, unless the older `penalty` overrules it."""
    if penalty in ("l1", "l2"):
        share = float(penalty == "l1")
        if values is not None and not np.isin(np.asarray(values), (0, share)).all():
            warn(f"`penalty={penalty!r}` overrules `{name}={values!r}`. Drop one.", UserWarning)
        return np.full((1,) * ndim, share)
    if values is None:
        if penalty == "elasticnet":
            raise ValueError(f"`penalty='elasticnet'` needs `{name}`, between 0 and 1.")
        return np.zeros((1,) * ndim)
    array = _numbers(values, name, ndim)
    if not ((array >= 0) & (array <= 1)).all():
        raise ValueError(f"`{name}` must be between 0 and 1, not {values!r}.")
    return array


def stops_early(max_iter: int) -> bool:
    """A limit below the default is meant to stop early. The default is meant to suffice."""
    return max_iter < _DEFAULT_MAX_ITER


def iteration_limit(max_iter: int) -> int:
    return max_iter if stops_early(max_iter) else max(max_iter, _AMPLE_ITERATIONS)


def allowed_gap(tol: float, rows: int, dtype: type = np.float64) -> float | None:
    """The `tol` to pass to `fit`. None keeps its default, which is tighter for a tiny objective."""
    if dtype != np.float64 or tol >= _DEFAULT_TOL:
        return None
    with jax.enable_x64(True):
        default = float(default_tol(np.float64(rows)))
    # scikit-learn's `tol` bounds a gradient, and the duality gap scales as its square.
    return max(default * (tol / _DEFAULT_TOL) ** 2, _LEAST_GAP)
