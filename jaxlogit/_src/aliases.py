"""The types of the public functions' arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike


class Table(Protocol):
    """A pandas or polars frame or series, a sparse matrix or a `CategoricalMatrix`."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Frame(Table, Protocol):
    """A pandas or polars frame."""

    def __getitem__(self, columns: Any, /) -> Any: ...


class Transformation(Protocol):
    """One of optax's."""

    @property
    def init(self) -> Any: ...

    @property
    def update(self) -> Any: ...


Numbers: TypeAlias = ArrayLike | Table | Sequence["Numbers"]
Features: TypeAlias = Table | Sequence[Numbers]
Labels: TypeAlias = Table | Sequence[Hashable]
Bounds: TypeAlias = tuple[Numbers | None, Numbers | None]
ClassWeight: TypeAlias = Literal["balanced"] | Mapping[int, float] | Numbers
Grid: TypeAlias = Literal["auto"] | Numbers
ErrorKind: TypeAlias = Literal["model", "HC0", "HC1", "HC3"]
Reduction: TypeAlias = Literal["mean", "sum"]
WeightKind: TypeAlias = Literal["frequency", "sampling"]
PyTree: TypeAlias = Any
"""Arrays in any of JAX's containers, which no type can spell."""
AnyArray: TypeAlias = Array | np.ndarray
"""A JAX or NumPy array. Unlike an `ArrayLike`, it is never a Python number, so it has a shape."""
