"""Encoding labels of any type as class numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.aliases import Labels
from jaxlogit._src.host.inputs.frames import declared_levels, only_column, unchunked


def _is_missing(label: object) -> bool:
    # NaN differs from itself, and pandas' NA answers a comparison with NA.
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def refuse_masked(**arguments: object) -> None:
    """Refuse masked entries, because NumPy's conversions drop a mask and use what lies under it."""
    for name, values in arguments.items():
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            row = np.argwhere(np.atleast_1d(values.mask))[0, 0]
            raise ValueError(
                f"`{name}` is missing at row {row}, which is masked. Drop those rows, or fill in "
                "the values."
            )


def _vector(values: object, name: str) -> np.ndarray:
    refuse_masked(**{name: values})
    values = unchunked(only_column(values))
    # NumPy would turn a list of strings with a NaN in it into the string "nan".
    array = np.asarray(values)
    cells = np.asarray(values, object) if array.dtype.kind in "US" else array
    if array.shape[1:] == (1,):
        array, cells = array[:, 0], cells[:, 0]
    if array.ndim != 1:
        raise ValueError(f"`{name}` must be one label a row, but its shape is {array.shape}.")
    missing = [_is_missing(cell) for cell in cells] if cells.dtype == object else cells != cells
    if np.any(missing):
        raise ValueError(f"`{name}` is missing at row {np.argmax(missing)}. Drop those rows.")
    return array


def encode_labels(
    y: Labels, *, classes: Labels | None = None, sort: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Number labels of any kind: returns `(codes, classes)`, with `classes[codes] == y`.

    The classes are in the order of `classes`; or else in that of an ordered pandas categorical, a
    polars enum or an ordered Arrow dictionary, with its unused levels; or else sorted.

    Args:
        y: One label a row, none of them missing.
        classes: Those of the training set, so that a test set that lacks some gets the same codes.
        sort: Ignore any such order, and sort the labels in `classes`, or else those in `y`.

    >>> codes, classes = encode_labels(["spam", "ham", "spam"])
    >>> codes.tolist(), classes.tolist()
    ([1, 0, 1], ['ham', 'spam'])
    >>> encode_labels(["low", "high"], classes=["low", "high"])[0].tolist()
    [0, 1]
    """
    if classes is None and not sort:
        classes = declared_levels(only_column(y))
    try:
        found, codes = np.unique(_vector(y, "y"), return_inverse=True)
        known = found if classes is None else _in_order(_vector(classes, "classes"), sort)
    except TypeError:
        raise TypeError(
            "The labels mix kinds that cannot be sorted, such as text and numbers. "
            "Convert them all to one kind."
        ) from None
    position = {label: code for code, label in enumerate(known.tolist())}
    renumbered = np.array([position.get(label, -1) for label in found.tolist()], np.int32)[codes]
    if (renumbered < 0).any():
        row = int(renumbered.argmin())
        raise ValueError(
            f"`y` is {found.tolist()[codes[row]]!r} at row {row}, which is not in `classes`. "
            "Add it to `classes`, or drop those rows."
        )
    return renumbered, known


def _in_order(classes: np.ndarray, sort: bool) -> np.ndarray:
    if sort:
        return np.unique(classes)
    if len(set(classes.tolist())) < len(classes):
        raise ValueError(
            "`classes` repeats a label, so it gives no one order. List each once, or pass "
            "`sort=True`."
        )
    return classes.copy()


def group_numbers(groups: object, name: str, n: int) -> tuple[Any, int]:
    """Number each row's group from 0, and count the groups. Traced groups are counted as `n`."""
    labels = groups if isinstance(groups, jax.core.Tracer) else _vector(groups, name)
    if labels.shape != (n,):
        raise ValueError(
            f"`{name}` has shape {labels.shape}, but `X` has {n} rows: give one a row."
        )
    if isinstance(labels, jax.core.Tracer):
        return jnp.unique(labels, return_inverse=True, size=n)[1], n
    codes, found = encode_labels(labels)
    return codes, len(found)
