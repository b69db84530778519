"""Columns are paired by position, so those that have names must have the same, in order."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeVar

import jax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.inputs import frames
from jaxlogit._src.inputs.frames import Labels
from jaxlogit._src.matrices.factors import FactorTable
from jaxlogit._src.results import Names, Params, Result, names_of, with_names

T = TypeVar("T")


def of_data(
    X: object, y: object, offset: object = None, init: Params | Result | None = None,
    otherwise: list[str] | None = None,
) -> Names:  # fmt: skip
    """Arrays go by position, so they take the names of `init`, as a `scan`'s carry must."""
    init = init.params if isinstance(init, Result) else init
    before, labels = names_of(init), frames.column_labels(y)
    return Names(
        frames.column_labels(X) or tuple(otherwise or ()) or before.features,
        labels if labels and len(labels) > 1 else before.classes,
        not (offset is None or (isinstance(offset, Real) and offset == 0)),
    )


def of_parameters(params: Params, depth: int) -> Names:
    """Those of their fit, or of a `coef` that is a frame or series with `depth` batch axes."""
    features, classes, *_ = *frames.axis_labels(params.coef)[depth:], None, None
    return Names(features, classes, params.has_offset) if features or classes else names_of(params)


def attach(tree: T, names: Names) -> T:
    """`tree`, in which every `Params` has `names`."""
    if not any(names):
        return tree

    def named(node: object) -> object:
        if isinstance(node, Result):  # whose solver's state must stay as the solver made it
            return replace(node, params=named(node.params), history=attach(node.history, names))
        return with_names(node, names) if isinstance(node, Params) else node

    return jax.tree.map(named, tree, is_leaf=lambda node: isinstance(node, Params | Result))


@dataclass(frozen=True)
class GivenNames:
    """A user's function of the parameters, which sees them as their fit will return them."""

    function: Callable[[Params], PyTree]
    names: Names

    def __call__(self, params: Params) -> PyTree:
        return self.function(with_names(params, self.names))


def require_offset(params: Params | None, offset: object) -> None:
    if params is not None and params.has_offset and offset is None:
        raise ValueError(
            "`params` was fitted with an offset, and none is given. Pass the `offset` of these "
            "rows, or `offset=0` if none is meant."
        )


def by_label(value: Any, features: Labels | None) -> Any:
    """A pandas series or frame that is indexed by these `features`, in their order."""
    given, wanted = (_text(labels or ()) for labels in (frames.axis_labels(value)[0], features))
    place = {label: index for index, label in enumerate(given)}
    if not given or len(place) < len(given) or sorted(given) != sorted(wanted):
        return value
    return value.iloc[[place[label] for label in wanted]]


def check_columns(params: Params | None, X: object, name: str = "params") -> None:
    """`X` is a table, or one row."""
    fitted, given = names_of(params).features, frames.last_axis_labels(X)
    if not fitted or not given:
        return
    if not isinstance(X, FactorTable):
        _check_features(
            "X", given, name, fitted, f"Select the columns `{name}.feature_names` of `X`"
        )
    elif given != _text(fitted):
        # Other levels are never the same columns under new names.
        raise ValueError(
            f"`X` has other columns or levels than `{name}`. Build it with "
            f"`CategoricalMatrix.from_frame(frame, columns={name}.feature_names)`."
        )


def check_per_feature(owner: str, features: Labels | None, **arguments: Any) -> None:
    """Frames and series with a value for each feature. Without `features`, the first sets them."""
    for name, value in arguments.items():
        given = frames.last_axis_labels(value)
        if given is None or frames.are_positions(given):
            continue
        if features is None:
            owner, features = name, given
        is_series = len(value.shape) == 1
        wanted = {"X": "X.columns", "params": "params.feature_names"}.get(owner)
        remedy = f"Give `{name}` the names of `{owner}`, in order"
        if wanted:
            remedy = f"Pass `{name}.loc[{wanted}]`" if is_series else f"Pass `{name}[{wanted}]`"
        _check_features(name, given, owner, features, remedy)


def check_grids(X: object, **grids: object) -> None:
    """The first axis of a grid is over fits, and a second is over features."""
    features = frames.column_labels(X)
    tables = {name: grid for name, grid in grids.items() if frames.column_labels(grid)}
    check_per_feature("X", features, **tables)


def check_penalties(X: object, penalty: object, params: Params | None = None) -> None:
    """The frames and series in the fields of a penalty, or of each in a list."""
    if penalty is None:
        return
    columns = frames.last_axis_labels(X)
    owner, features = ("X", columns) if columns else ("params", names_of(params).features)
    for one in penalty if isinstance(penalty, list | tuple) else [penalty]:
        # `GroupLasso` turns its series into numbers, and keeps the index.
        axes = [getattr(one, "_features", None)]
        for name in getattr(one, "__dataclass_fields__", ()):
            axes += frames.axis_labels(getattr(one, name))
        for labels in axes:
            check_order(type(one).__name__, labels, owner, features)


def check_per_class(classes: Labels | None = None, **arguments: object) -> None:
    """Labels, scores and offsets name the classes each in its own way, so only order is checked."""
    seen = {"params": classes}
    for name, value in arguments.items():
        given = frames.column_labels(value)
        for owner, wanted in seen.items():
            check_order(name, given, owner, wanted)
        seen[name] = given


def check_order(
    name: str, given: Collection[Hashable] | None, owner: str, wanted: Collection[Hashable] | None
) -> None:
    """Refuse the same names in another order, and any one of them in another place."""
    if given is None or wanted is None or len(given) != len(wanted):
        return
    given, wanted = _text(given), _text(wanted)
    # Numbers overlap by chance, as when classes count from 1 and columns from 0.
    known = {label for label in wanted if not label.isdigit() or set(given) == set(wanted)}
    if any(one != other and one in known for one, other in zip(given, wanted, strict=True)):
        raise ValueError(
            f"`{name}` has the names of `{owner}` in another order: {_shown(given)} for "
            f"{_shown(wanted)}. Put them in the order of `{owner}`."
        )


def _check_features(name: str, given: Labels, owner: str, wanted: Labels, remedy: str) -> None:
    # Counts that differ have a plainer message of their own.
    if len(given) != len(wanted) or given == wanted:
        return
    for at, (one, other) in enumerate(zip(_text(given), _text(wanted), strict=True)):
        if one != other:
            raise ValueError(
                f"`{name}` has {one!r} at position {at}, where `{owner}` has {other!r}, so the "
                f"columns would not match. {remedy}, or pass `{name}.to_numpy()` to pair them by "
                "position."
            )


def _text(labels: Iterable[Hashable]) -> tuple[str, ...]:
    """As a saved file holds them."""
    return tuple(map(str, labels))


def _shown(labels: tuple[str, ...]) -> str:
    return "[" + ", ".join(map(repr, labels[:8])) + ", ..." * (len(labels) > 8) + "]"
