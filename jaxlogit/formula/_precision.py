"""Integers that would wrap, and numbers whose differences floats would lose."""

import warnings
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np
import numpy.typing as npt
import pandas as pd

from jaxlogit._src.aliases import Features
from jaxlogit.formula import _frames

T = TypeVar("T")

_HARMFUL = 1e-4
"""Rounding error, as a share of the spread, from which a slope's fourth digit is in doubt."""
_AGREEMENT = 1e-9
"""Of a result. It is far more than float64 rounds it by, and far less than a wrap changes it."""
_REMEDY = "Subtract an origin, such as its least value."


def computed(
    operation: Callable[[_frames.Columns], Any], operands: _frames.Columns, is_training: bool
) -> Any:
    """With floats for integer operands only where those wrap. They may be bits or identifiers."""
    integers = {name: column for name, column in operands.items() if column.dtype.kind in "iu"}
    if not integers:
        return operation(operands)

    def attempt(dtype: type) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return operation(operands | {n: c.astype(dtype) for n, c in integers.items()})
        except Exception:  # it needs integers of a fixed size
            return None

    try:
        value = operation(operands)
    except (ValueError, OverflowError):  # a negative power, or a constant of over 64 bits
        if (value := attempt(float)) is None:
            raise
    if _holds(value, "biuf") and _holds(rounded := attempt(float), "biuf"):
        # Python's own integers show which of the two is wrong, unless they would be enormous.
        is_right = _agree(value, rounded) or (
            not np.isinf(rounded).any() and _agree(value, attempt(object))
        )
        value = value if is_right else rounded
    if is_training and (isinstance(value, dict) or _holds(value, "f")):
        for column in integers.values():
            refuse_if_rounded(column)
    return value


def _holds(value: object, kinds: str) -> TypeGuard[np.ndarray | np.generic | pd.Series]:
    is_encoded = getattr(getattr(value, "__formulaic_metadata__", None), "encoder", None)
    if not isinstance(value, np.ndarray | np.generic | pd.Series):
        return False
    return value.dtype.kind in kinds and not is_encoded


def _agree(first: npt.ArrayLike, second: npt.ArrayLike) -> bool:
    return np.shape(first) == np.shape(second) and np.allclose(
        np.asarray(first, float), np.asarray(second, float), _AGREEMENT, 0, equal_nan=True
    )


def refuse_if_rounded(column: pd.Series) -> None:
    """Integers are exact, so what varies in them is real however small it is."""
    if _frames.is_past_float64(column):
        low, high = int(column.min()), int(column.max())
        if 0 < _HARMFUL * (high - low) < np.spacing(float(max(high, -low))):
            subject = "A column" if column.name is None else repr(column.name)
            raise ValueError(
                f"{subject} has integers past 2**53, whose differences floats would lose. {_REMEDY}"
            )


def is_lost_in_float32(values: pd.Series | pd.DataFrame) -> bool:
    """Whether a column has a large mean and a small spread, as timestamps do."""
    numbers = np.asarray(values, float)
    with np.errstate(all="ignore"):
        step, spread = np.abs(numbers.mean(axis=0)) * np.finfo(np.float32).eps, numbers.std(axis=0)
        return bool(((np.ptp(numbers, axis=0) > 0) & (step > _HARMFUL * spread)).any())


def in_float64(
    function: Callable[..., T], X: Features, y: np.ndarray, options: dict[str, Any]
) -> T:
    """A fit with NumPy arrays, which keep their digits whatever JAX's mode."""
    with jax.enable_x64(True):
        found = function(X, y, **options)
    return jax.tree.map(np.asarray, found)


def standard_errors(gradients: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """By the delta method, of quantities whose gradients lie along the last axis."""
    found = np.einsum("...p,...p", gradients @ covariance, gradients)
    largest = (np.abs(gradients) @ np.sqrt(np.abs(np.diagonal(covariance)))) ** 2
    # Past this the sum has cancelled so far that an error's third digit is in doubt.
    if (np.finfo(float).eps * largest > 1e-2 * np.abs(found)).any():
        raise ValueError(
            "A column's mean is so large beside its spread that float64 cannot hold these "
            f"standard errors. {_REMEDY} `center(x)` in the formula does so too."
        )
    # With two ways of clustering a variance may be negative.
    return np.sqrt(np.where(found < 0, np.nan, found))
