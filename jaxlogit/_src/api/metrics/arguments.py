"""Conversion of the metrics' arguments, and checks of their shapes, on the host.

Host arrays stay NumPy's until a kernel takes them, and so are concrete inside a `jit` too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs.conversion import numeric
from jaxlogit._src.host.inputs.frames import check_rows_aligned
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit._src.host.inputs.naming import check_per_class

_ENCODE = "jaxlogit.encode_labels turns labels of any kind into class numbers."


class Probabilities(NamedTuple):
    value: AnyArray
    complement: AnyArray | None = None
    """`1 - value`, where rounding `value` to JAX's dtype would lose it."""


def _is_too_wide(array: AnyArray) -> bool:
    return array.dtype != jax.dtypes.canonicalize_dtype(array.dtype)


def _numbers(name: str, values: ArrayLike) -> AnyArray:
    """Convert to an array of numbers. As in `fit`, a single column counts as a vector."""
    refuse_masked(**{name: values})
    array = numeric(values, name)
    if _is_too_wide(array) and is_readable(array):  # a JAX array can outlast `enable_x64`
        array = np.asarray(array)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _floats(array: AnyArray) -> AnyArray:
    if array.dtype in (np.float32, np.float64):
        return array
    is_half = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    stays_on_host = isinstance(array, np.ndarray) and not is_half
    return array.astype(np.float64 if stays_on_host else jnp.result_type(float))


def as_probabilities(scores: AnyArray) -> tuple[Probabilities, float]:
    """The scores as probabilities, and the machine epsilon of the dtype that they came in."""
    value = _floats(scores)
    complement = 1 - value if _is_too_wide(value) else None
    return Probabilities(value, complement), float(np.finfo(value.dtype).eps)


def as_ranks(scores: AnyArray) -> AnyArray:
    """Numbers that JAX can hold, with the order, the ties and the NaNs of `scores`."""
    if not _is_too_wide(scores) and scores.dtype.itemsize <= 8:
        return scores if scores.dtype.itemsize >= 4 else _floats(scores).astype(np.float32)
    ranks = np.unique(scores, return_inverse=True)[1].reshape(scores.shape)
    # Float32 holds integers only up to 2**24, but positive floats sort as their bit patterns do, so
    # the ranks are used as bits. They start at the least normal float, which no device flushes.
    return np.where(np.isnan(scores), np.nan, (ranks + 2**23).astype(np.int32).view(np.float32))


def as_labels(name: str, values: ArrayLike) -> AnyArray:
    try:
        array = _numbers(name, values)
    except TypeError:
        raise TypeError(f"{name} must hold whole numbers or booleans. {_ENCODE}") from None
    if array.dtype.itemsize > 8:  # JAX has no long double
        array = array.astype(np.float64)
    if _is_too_wide(array):
        with np.errstate(over="ignore", invalid="ignore"):
            held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            altered = array[(held != array) & (held == np.round(held))]
        if altered.size:
            raise ValueError(f"{name} holds {altered[0]}, which {held.dtype} cannot. {_ENCODE}")
    return array


def lane_axes(true: tuple[int, ...], predicted: tuple[int, ...]) -> int | None:
    """How many leading axes of the predictions are lanes, or None if the shapes are unclear."""
    if true in (predicted, predicted[:1]) and len(predicted) <= 2:
        return 0
    by_class = len(true) == 1 and predicted[-2:-1] == true
    if (predicted[-len(true) :] == true) == by_class or 0 in predicted:
        return None
    return len(predicted) - (2 if by_class else len(true))


def paired(
    y_true: ArrayLike, name: str, predictions: ArrayLike, sample_weight: ArrayLike | None,
    are_labels: bool = False,
) -> tuple[AnyArray, AnyArray, AnyArray | None]:  # fmt: skip
    """A metric's arguments as arrays. The predictions are scores, unless they `are_labels`."""
    check_rows_aligned(y_true=y_true, **{name: predictions}, sample_weight=sample_weight)
    check_per_class(None, y_true=y_true, **{name: predictions})
    true = as_labels("y_true", y_true)
    predicted = (as_labels if are_labels else _numbers)(name, predictions)
    if true.ndim not in (1, 2) or true.size == 0:
        raise ValueError(
            f"y_true must have shape (n,) or (n, k) and not be empty, but has shape {true.shape}. "
            "To score a batch of labels, use jax.vmap."
        )
    lanes = lane_axes(true.shape, predicted.shape)
    if lanes is None or (are_labels and predicted.shape[lanes:] != true.shape):
        hint = " Of probabilities, take `.argmax(axis=-1)`." if are_labels else ""
        raise ValueError(
            f"y_true has shape {true.shape} but {name} has {predicted.shape}. Pass a prediction "
            "for each row, as jaxlogit gives them, after any axes of lanes. If a count of lanes or "
            f"classes equals that of the rows, map over the lanes with jax.vmap.{hint}"
        )
    weights = None if sample_weight is None else _floats(_numbers("sample_weight", sample_weight))
    if weights is not None and weights.shape != (len(true),):
        raise ValueError(
            f"sample_weight has shape {weights.shape}. Pass one weight a row: shape {(len(true),)}."
        )
    return true, predicted, weights
