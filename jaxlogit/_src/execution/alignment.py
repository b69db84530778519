"""NumPy arrays that a CPU device takes without a copy."""

import math

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxlogit._src.execution.jax_internals import ALIGNMENT


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike | None = None) -> np.ndarray:
    """Zeros, by default floats, at an address that lets a CPU device take them without a copy."""
    size = math.prod(shape)
    spare = np.zeros(size + ALIGNMENT, dtype or jax.dtypes.canonicalize_dtype(float))
    start = -spare.ctypes.data % ALIGNMENT // spare.itemsize
    return spare[start : start + size].reshape(shape)


def aligned(a: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`a` in this `dtype`, laid out as `aligned_zeros` are.

    NumPy asks for large pages, so its copy is quicker than the device's own.
    """
    if a.dtype == dtype and a.flags.c_contiguous and a.ctypes.data % ALIGNMENT == 0:
        return a
    copy = aligned_zeros(a.shape, dtype)
    copy[...] = a
    return copy
