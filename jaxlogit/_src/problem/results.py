"""What a fit returns, and how it warns."""

import enum
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaxlogit._src.execution import exporting
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.running import is_concrete, is_readable
from jaxlogit._src.numerics.arrays import native
from jaxlogit._src.problem.models.base import Model, n_cuts
from jaxlogit._src.problem.models.logistic import Binary

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
BINARY = Binary()
_CHILDREN = [GetAttrKey(name) for name in ("coef", "intercept", "model")]


class Names(NamedTuple):
    """What parameters know of the data that they were fitted to."""

    features: tuple[Hashable, ...] | None = None
    classes: tuple[Hashable, ...] | None = None
    has_offset: bool = False


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Params:
    """A model's parameters: a pytree with two leaves, and any that your own model has.

    `coef` and `intercept` are `(d,)` and `()`, or `(d, k)` and `(k,)` for `k` classes. Any
    further leading axes are a batch of models. The other fields are static, so they survive
    `jit`, `vmap` and `tree.map`. `Params(p.coef, p.intercept, p.model)` drops them.
    """

    coef: Array
    intercept: Array
    model: Model = BINARY
    feature_names: list[Hashable] | None = field(default=None, kw_only=True, repr=False)
    """The columns of the frame that was fitted, against which later frames are checked."""
    classes: list[Hashable] | None = field(default=None, kw_only=True, repr=False)
    """The columns of a fitted frame of labels, or the `classes` of a saved file."""
    has_offset: bool = field(default=False, kw_only=True, repr=False)
    """If true, predictions and losses need an `offset`, which may be 0."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, object]], Hashable]:
        return [(key, getattr(self, key.name)) for key in _CHILDREN], _static(names_of(self))

    @classmethod
    def tree_unflatten(cls, static: tuple[Hashable, Names], children: Iterable[Any]) -> "Params":
        return cls(*children, **_as_fields(static[1]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2 pickled the names as one pair."""
        vars(self).update(_as_fields(Names(*state.pop("_names", ()))) | state)

    @in_standard_modes
    def to_vector(self) -> Array:
        """The textbook theta, intercept first: `(d + 1,)`, or `(d + 1, k)`; or cuts first."""
        axis = -1 - len(self.model.logit_shape)
        first = jnp.asarray(native(self.intercept))
        if not n_cuts(self.model):
            first = jnp.expand_dims(first, axis)
        return jnp.concatenate([first, jnp.asarray(native(self.coef))], axis=axis)

    @classmethod
    @in_standard_modes
    def from_vector(cls, theta: ArrayLike, model: Model = BINARY) -> "Params":
        """The inverse of `to_vector`."""
        axis = -1 - len(model.logit_shape)
        cuts = n_cuts(model)
        first, coef = jnp.split(jnp.asarray(theta, float), [cuts or 1], axis=axis)
        return cls(coef, first if cuts else first.squeeze(axis), model)


def _static(names: Names) -> tuple[Hashable, Names]:
    # Without their types, a jitted function would return classes 0 and 1 for False and True.
    # The types are compared first, since a NumPy scalar and a tuple cannot be.
    return tuple(map(type, names.classes or ())), names


exporting.register(Params, "jaxlogit.Params", itemgetter(1), lambda names: _static(Names(*names)))


def names_of(params: Params | None) -> Names:
    if params is None:
        return Names()
    features, classes = (
        a if a is None else tuple(a) for a in (params.feature_names, params.classes)
    )
    return Names(features, classes, params.has_offset)


def _as_fields(names: Names) -> dict[str, Any]:
    """The names become lists, since a frame takes a tuple for the name of one column."""
    features, classes = (a if a is None else list(a) for a in (names.features, names.classes))
    return {"feature_names": features, "classes": classes, "has_offset": names.has_offset}


def with_names(params: Params, names: Names) -> Params:
    return replace(params, **_as_fields(names))


def bare(params: Params) -> Params:
    """Drop the static fields, since each value of them would compile a program of its own."""
    return Params(params.coef, params.intercept, params.model)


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
    """An argument holds a value that cannot be fitted. The parameters are NaN."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Result:
    """The outcome of a fit: a pytree. Under `vmap`, `result[i]` selects a lane."""

    params: Any
    """`Params`; from `minimize`, a pytree like `init`."""
    loss: Array
    """The objective at `params`."""
    gap: Array
    """How far `loss` may be above its minimum: a bound if the fit converged, else an estimate.

    An estimate within `tol` that could not be proved is reported as infinite.
    From `minimize`, the gradient's norm.
    """
    n_iter: Array
    status: Array
    """A `Status` value, as an integer array."""
    history: Any = None
    """If asked for, `max_iter + 1` records from the start on, padded with NaN."""
    solver_state: Any = field(default=None, kw_only=True)
    """The state of a solver with a learning rate: a pytree, from which `init=result` resumes."""

    @property
    @in_standard_modes
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @in_standard_modes
    def __getitem__(self, lane: Any) -> "Result":
        if self.status.ndim == 0:
            raise TypeError("This Result is one fit and has no lanes: use its attributes.")
        return at_lane(self, lane, self.status.shape)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each lane: `loss`, `gap`, `n_iter` and `status` by name.

        Lanes along several axes get a `MultiIndex`.
        """
        import pandas as pd

        if not is_readable(self.status, self.loss):
            raise TypeError("`to_frame` reads the values. Call it outside any transformation.")
        shape = np.shape(self.status) or (1,)
        lanes = pd.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
        return pd.DataFrame(self._columns(), lanes)

    def _columns(self) -> dict[str, Any]:
        numbers = {name: np.ravel(getattr(self, name)) for name in ("loss", "gap", "n_iter")}
        return numbers | {"status": [Status(code).name for code in np.ravel(self.status).tolist()]}

    @in_standard_modes
    def __repr__(self) -> str:
        name = type(self).__name__
        if not is_printable((self.status, self.loss, self.gap, self.n_iter, self.params)):
            return f"{name}(status={self.status!r}, ...)"
        status, steps = np.asarray(self.status), _span(self.n_iter, "g")
        codes, counts = np.unique(status, return_counts=True)
        names = [getattr(_STATUSES.get(code), "name", code) for code in codes.tolist()]
        ended = ", ".join(f"{count} {name}" for name, count in zip(names, counts, strict=True))
        head = (
            f"{name} with lanes {status.shape}: {ended}" if status.ndim else f"{name}: {names[0]}"
        )
        lines = [f"{head} after {steps} iterations"]
        lines += [f"loss {_span(self.loss, '.6g')}, gap {_span(self.gap, '.2g')}"]
        return "\n  ".join(lines + self._details())

    def _details(self) -> list[str]:
        if not isinstance(self.params, Params):
            return []
        coef, model = np.asarray(self.params.coef), self.params.model
        own = tuple(range(np.ndim(self.status), coef.ndim))
        shown = type(model).__name__ if jax.tree.leaves(model) else model
        nonzero = _span(np.count_nonzero(coef, axis=own), "d")
        return [f"{shown}, with coef {coef.shape[own[0] :] if own else ()}: {nonzero} not zero"]


_STATUSES = {status.value: status for status in Status}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Path(Result):
    """What `path` returns: a `Result` that carries its grid."""

    grid: Array | None = None
    """The strength of each fit, unless those were given feature by feature."""
    l2: Array | None = None
    l1: Array | None = None
    """Each fit's own penalties, with any ratio and factors, as `fit` takes them."""

    def _details(self) -> list[str]:
        grid = [] if self.grid is None else [f"grid {_span(self.grid, '.3g')}"]
        return super()._details() + grid

    def _columns(self) -> dict[str, Any]:
        """A penalty with a value for each feature is an array in each cell."""
        depth, count = np.ndim(self.status), np.size(self.status)
        penalties: dict[str, Any] = {
            "l1": np.zeros(np.shape(self.status)) if self.l1 is None else self.l1
        }
        penalties |= {"l2": self.l2} | ({} if self.grid is None else {"grid": self.grid})
        each = {n: np.reshape(a, (count, *np.shape(a)[depth:])) for n, a in penalties.items()}
        return {name: list(np.asarray(a)) for name, a in each.items()} | super()._columns()


exporting.register(Result, "jaxlogit.Result")
exporting.register(Path, "jaxlogit.Path")


def is_printable(tree: object) -> bool:
    """Whether the leaves are numbers, and not tracers or whatever a `tree.map` left there."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: leaf is None)
    return isinstance(leaves[0], Array | np.ndarray | np.generic) and is_readable(tree)


def _span(values: ArrayLike, spec: str) -> str:
    ends = (np.asarray(values).min(), np.asarray(values).max()) if np.size(values) else ()
    return " to ".join(dict.fromkeys(format(end.item(), spec) for end in ends))


class ConvergenceWarning(UserWarning):
    """A fit ended without reaching the optimum."""


class SeparationWarning(ConvergenceWarning):
    """The data is separated, so no finite optimum exists."""


class PrecisionWarning(UserWarning):
    """Float32 holds under four digits of what varies in a column of X, a `y` or an offset."""


def at_lane(tree: T, lane: Any, lanes: tuple[int, ...]) -> T:
    """Index the leading axes of every leaf, which have the shape `lanes`."""
    if is_concrete(lane):
        # NumPy raises on an index out of range, where JAX would clamp it.
        lane = np.unravel_index(np.arange(math.prod(lanes)).reshape(lanes)[lane], lanes)
    return jax.tree.map(lambda leaf: leaf[lane], tree)
