"""Checks of column names. Columns are paired by position, so their names must agree in order."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeVar

import jax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.host.inputs import frames
from jaxlogit._src.host.inputs.frames import Labels
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.problem.results import Names, Params, Result, names_of, with_names

T = TypeVar("T")


def of_data(
    X: object, y: object, offset: object = None, init: Params | Result | None = None,
    otherwise: list[str] | None = None,
) -> Names:  # fmt: skip
    """The names that parameters fitted to this data will carry.

    Arrays have no names, so they inherit those of `init`. That keeps the pytree's structure
    the same from `init` to the result, which the carry of a `scan` requires.
    """
    init = init.params if isinstance(init, Result) else init
    before, labels = names_of(init), frames.column_labels(y)
    return Names(
        frames.column_labels(X) or tuple(otherwise or ()) or before.features,
        labels if labels and len(labels) > 1 else before.classes,
        not (offset is None or (isinstance(offset, Real) and offset == 0)),
    )


def of_parameters(params: Params, depth: int) -> Names:
    """The labels of `coef` if it is a frame or series, and otherwise the names from the fit.

    `depth` is the number of leading batch axes.
    """
    features, classes, *_ = *frames.axis_labels(params.coef)[depth:], None, None
    return Names(features, classes, params.has_offset) if features or classes else names_of(params)


def attach(tree: T, names: Names) -> T:
    """A copy of `tree` in which every `Params` carries `names`."""
    if not any(names):
        return tree

    def named(node: object) -> object:
        if isinstance(node, Result):
            # The solver's state gets no names, because it must keep the structure it was made with.
            return replace(node, params=named(node.params), history=attach(node.history, names))
        return with_names(node, names) if isinstance(node, Params) else node

    return jax.tree.map(named, tree, is_leaf=lambda node: isinstance(node, Params | Result))


@dataclass(frozen=True)
class GivenNames:
    """Wraps a user's `history` function, so that the parameters it receives carry their names."""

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
    """Reorder a pandas series or frame to match `features`, if its index holds exactly those."""
    given, wanted = (_text(labels or ()) for labels in (frames.axis_labels(value)[0], features))
    place = {label: index for index, label in enumerate(given)}
    if not given or len(place) < len(given) or sorted(given) != sorted(wanted):
        return value
    return value.iloc[[place[label] for label in wanted]]


def in_order_of_features(X: object, params: Params | None, given: dict[str, Any]) -> list[Any]:
    """Reorder these per-feature values to match `X`, or else `params`; or refuse their labels."""
    features = frames.column_labels(X) or names_of(params).features
    ordered = {name: by_label(value, features) for name, value in given.items()}
    for_one_class = {  # A frame has a row for each feature, and a column for each class.
        name: value.iloc[:, 0] if hasattr(value, "iloc") and value.ndim == 2 else value
        for name, value in ordered.items()
    }
    check_per_feature(X, params, **for_one_class)
    return list(ordered.values())


def check_columns(params: Params | None, X: object, name: str = "params") -> None:
    """Refuse an `X`, a table or a single row, whose column names are not those of `params`."""
    fitted, given = names_of(params).features, frames.last_axis_labels(X)
    if not fitted or not given:
        return
    if not isinstance(X, FactorTable):
        _check_features(
            "X", given, name, fitted, f"Select the columns `{name}.feature_names` of `X`"
        )
    elif given != _text(fitted):
        # Different levels are never just renamed columns, so pairing by position is not offered.
        raise ValueError(
            f"`X` has other columns or levels than `{name}`. Build it with "
            f"`CategoricalMatrix.from_frame(frame, columns={name}.feature_names)`."
        )


def check_per_feature(X: object, params: Params | None, **arguments: Any) -> None:
    """Refuse per-feature frames and series that are labelled unlike `X`, or else `params`.

    If neither has names, the first argument that has labels sets them for the rest.
    """
    owner, features, in_code = "X", frames.column_labels(X), "X.columns"
    if not features:
        owner, features, in_code = "params", names_of(params).features, "params.feature_names"
    for name, value in arguments.items():
        given = frames.last_axis_labels(value)
        if given is None or frames.are_positions(given):
            continue
        if features is None:
            owner, features, in_code = name, given, ""
        if not in_code:
            remedy = f"Give `{name}` the names of `{owner}`, in order"
        elif len(value.shape) == 1:
            remedy = f"Pass `{name}.loc[{in_code}]`"
        else:
            remedy = f"Pass `{name}[{in_code}]`"
        _check_features(name, given, owner, features, remedy)


def check_grids(X: object, **grids: object) -> None:
    """Check the columns of each grid that is a frame. Its rows are fits, its columns features."""
    tables = {name: grid for name, grid in grids.items() if frames.column_labels(grid)}
    check_per_feature(X, None, **tables)


def check_penalties(X: object, penalty: object, params: Params | None = None) -> None:
    """Check the labels of frames and series in the fields of a penalty, or of a list of them."""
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
    """Refuse frames whose columns list the same classes in different orders.

    Only the order is checked, because labels, scores and offsets may each name the classes in their
    own way.
    """
    seen = {"params": classes}
    for name, value in arguments.items():
        given = frames.column_labels(value)
        for owner, wanted in seen.items():
            check_order(name, given, owner, wanted)
        seen[name] = given


def check_order(
    name: str, given: Collection[Hashable] | None, owner: str, wanted: Collection[Hashable] | None
) -> None:
    """Refuse `given` if one of its names is also in `wanted`, but at another position."""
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
    # A different number of columns is reported elsewhere, with a clearer message.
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
    """Names are compared as text, because that is how a saved file holds them."""
    return tuple(map(str, labels))


def _shown(labels: tuple[str, ...]) -> str:
    more = ", ..." if len(labels) > 8 else ""
    return f"[{', '.join(map(repr, labels[:8]))}{more}]"
