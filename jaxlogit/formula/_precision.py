"""Guards against integer overflow, and against differences that are lost to rounding."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np
import numpy.typing as npt
import pandas as pd
from jax.sharding import Mesh

from jaxlogit._src.aliases import Features
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.running import platform_of
from jaxlogit.formula import _frames

T = TypeVar("T")

_HARMFUL = 1e-4
"""A rounding error above this share of a column's spread puts a slope's fourth digit in doubt."""
_AGREEMENT = 1e-9
"""A relative tolerance far above float64's rounding, and far below the error of an overflow."""
_REMEDY = "Subtract an origin, such as its least value."


def computed(
    operation: Callable[[_frames.Columns], Any], operands: _frames.Columns, is_training: bool
) -> Any:
    """Apply `operation`, converting integer operands to floats only if they would overflow.

    Otherwise they stay integers, since they may be bit masks or identifiers.
    """
    integers = {name: column for name, column in operands.items() if column.dtype.kind in "iu"}
    if not integers:
        return operation(operands)

    def attempt(dtype: type) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return operation(operands | {n: c.astype(dtype) for n, c in integers.items()})
        except Exception:  # the operation needs integers of a fixed size
            return None

    try:
        value = operation(operands)
    except (ValueError, OverflowError):  # a negative power, or a constant of over 64 bits
        if (value := attempt(float)) is None:
            raise
    rounded = attempt(float) if _holds(value, "biuf") else None
    if _holds(rounded, "biuf") and not _agree(value, rounded):
        # Python's own integers are exact, and are tried unless they would be enormous.
        exact = None if np.isinf(rounded).any() else attempt(object)
        if exact is None or np.shape(exact) != np.shape(value):
            value = rounded
        elif not _agree(value, exact):
            value = exact.astype(float)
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
    """Raise if float64 would blur these integers. They are exact, so any variation is real."""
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
    """Fit in float64, and return NumPy arrays, which keep their digits whatever JAX's mode."""
    with float64(mesh=options.get("mesh")):
        found = function(X, y, **options)
    # An optimizer's state may hold a random key, for which NumPy has no dtype.
    return jax.tree.map(
        lambda a: a if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key) else np.asarray(a), found
    )


@contextmanager
def float64(wanted: bool = True, mesh: Mesh | None = None) -> Iterator[None]:
    """Set x64 as `wanted`. A TPU has no float64, so the CPU is used instead if there is one."""
    platform = platform_of(()) if mesh is None else mesh.devices.flat[0].platform
    with ExitStack() as stack:
        if not wanted or plan.has_float64(platform):
            stack.enter_context(jax.enable_x64(wanted))
        elif mesh is None:
            with suppress(RuntimeError):  # `JAX_PLATFORMS` may leave out the CPU
                stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
                stack.enter_context(jax.enable_x64(True))
        yield


def standard_errors(gradients: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Delta-method standard errors of quantities whose gradients lie along the last axis."""
    found = np.einsum("...p,...p", gradients @ covariance, gradients)
    largest = (np.abs(gradients) @ np.sqrt(np.abs(np.diagonal(covariance)))) ** 2
    # Beyond this, cancellation in the sum puts a standard error's third digit in doubt.
    if (np.finfo(float).eps * largest > 1e-2 * np.abs(found)).any():
        raise ValueError(
            "A column's mean is so large beside its spread that float64 cannot hold these "
            f"standard errors. {_REMEDY} `center(x)` in the formula does so too."
        )
    # With two-way clustering a variance may be negative.
    return np.sqrt(np.where(found < 0, np.nan, found))
