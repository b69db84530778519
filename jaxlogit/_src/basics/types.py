"""What a fit returns, and how it warns."""

import copy
import enum
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.basics.arrays import native
from jaxlogit._src.basics.models import Binary, Model
from jaxlogit._src.execution.boundary import in_standard_modes

_BINARY = Binary()


class Names(NamedTuple):
    """The labels of the columns of a fit's X, and of its y, where those are frames."""

    features: tuple[Any, ...] | None = None
    classes: tuple[Any, ...] | None = None


_NO_NAMES = Names()


class _Named:
    """In a slot, names are no part of the tree structure, nor of `fields` or `vars`.

    A static field would keep parameters with other names, or none, from being combined.
    """

    __slots__ = ("_names",)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Params(_Named):
    """A model's parameters: a pytree with two leaves.

    `coef` and `intercept` are `(d,)` and `()`, or `(d, k)` and `(k,)` for `k` classes. Any
    further leading axes are a batch of models.
    """

    coef: Array
    intercept: Array
    model: Model = field(default=_BINARY, metadata={"static": True})

    @property
    def feature_names(self) -> list[Any] | None:
        """The columns of the frame that was fitted, against which later frames are checked.

        They are no part of the pytree, so parameters that JAX has rebuilt have None.
        """
        features = names_of(self).features
        return None if features is None else list(features)

    def __getstate__(self) -> dict[str, Any]:
        names = names_of(self)
        return vars(self) | ({"_names": tuple(names)} if any(names) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state.items():
            object.__setattr__(self, key, Names(*value) if key == "_names" else value)

    @in_standard_modes
    def to_vector(self) -> Array:
        """The textbook theta, intercept first: `(d + 1,)`, or `(d + 1, k)`."""
        axis = -1 - len(self.model.logit_shape)
        first = jnp.expand_dims(jnp.asarray(native(self.intercept)), axis)
        return jnp.concatenate([first, jnp.asarray(native(self.coef))], axis=axis)

    @classmethod
    @in_standard_modes
    def from_vector(cls, theta: ArrayLike, model: Model = _BINARY) -> "Params":
        """The inverse of `to_vector`."""
        axis = -1 - len(model.logit_shape)
        first, coef = jnp.split(jnp.asarray(theta, float), [1], axis=axis)
        return cls(coef, first.squeeze(axis), model)


def names_of(params: Any) -> Names:
    return getattr(params, "_names", _NO_NAMES)


def with_names(params: Params, names: Names) -> Params:
    if names == names_of(params):
        return params
    named = copy.copy(params)
    object.__setattr__(named, "_names", names)
    return named


class Status(enum.IntEnum):
    """How a fit ended, from best to worst."""

    CONVERGED = 0
    """The objective is within `tol` of its minimum."""
    MAX_ITER = 1
    """The iterations ran out first."""
    STALLED = 2
    """The dtype's rounding stopped progress first."""
    DIVERGED = 3
    """The objective stopped being finite. The parameters are the last at which it was."""
    SEPARATED = 4
    """There is no finite optimum. The parameters are finite and predict well."""
    INVALID_INPUT = 5
    """An argument holds a value that cannot be fitted. The parameters are zero."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Result:
    """The outcome of a fit: a pytree. Under `vmap`, `result[i]` selects a lane."""

    params: Any
    """`Params`; from `minimize`, a pytree like `init`."""
    loss: Array
    """The objective at `params`."""
    gap: Array
    """How far `loss` may be above its minimum: a bound if the fit converged, else an estimate.

    From `minimize`, the gradient's norm.
    """
    n_iter: Array
    status: Array
    """A `Status` value, as an integer array."""
    history: Any = None
    """If asked for, `max_iter + 1` records from the start on, padded with NaN."""

    @property
    @in_standard_modes
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @in_standard_modes
    def __getitem__(self, lane: Any) -> "Result":
        if self.status.ndim == 0:
            raise TypeError("This Result is one fit and has no lanes: use its attributes.")
        if not any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(lane)):
            # NumPy raises on an index out of range, where JAX would clamp it.
            shape = self.status.shape
            lane = np.unravel_index(np.arange(self.status.size).reshape(shape)[lane], shape)
        one = jax.tree.map(lambda leaf: leaf[lane], self)
        return replace(one, params=with_names(one.params, names_of(self.params)))


class ConvergenceWarning(UserWarning):
    """A fit ended without reaching the optimum."""


class SeparationWarning(ConvergenceWarning):
    """The data is separated, so no finite optimum exists."""


class PrecisionWarning(UserWarning):
    """Float32 cannot hold a column of X, a `y` or an offset."""
