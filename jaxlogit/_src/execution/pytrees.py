"""What models, penalties and solvers share: each is a pytree, whose numbers are its leaves."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.execution import exporting


class Pytree:
    """A frozen dataclass. Its floats and arrays of floats are traced, and the rest is static.

    A field's metadata can settle that, as `{"static": True}` or `{"static": False}`.
    """

    _calls_user_code: Any = False
    """If true, it is traced anew at every call, since what its methods close over may change."""
    _is_built_in: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls._is_built_in = cls.__module__.startswith("jaxlogit.")
        if not cls._is_built_in:
            cls._calls_user_code = True
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
        home = "jaxlogit" if cls._is_built_in else cls.__module__
        exporting.register(cls, f"{home}.{cls.__qualname__}", _Layout.describe, _Layout.restore)

    def _flatten(self) -> tuple[list[object], "_Layout"]:
        layout = self.__dict__.get("_layout") or _Layout.of(self)
        if self._is_built_in:  # A user's instance may change, even if only inside a list or array.
            self.__dict__["_layout"] = layout
        return [getattr(self, name) for name in layout.traced], layout

    @classmethod
    def _unflatten(cls, layout: "_Layout", leaves: Iterable[object]) -> Self:
        instance = object.__new__(cls)
        for name, value in [*zip(layout.traced, leaves, strict=True), *layout.static]:
            object.__setattr__(instance, name, value)
        # The layout is kept, because JAX rebuilds a pytree around leaves that are no numbers.
        instance.__dict__["_layout"] = layout
        return instance

    def __setattr__(self, name: str, value: object) -> None:
        self.__dict__.pop("_layout", None)
        super().__setattr__(name, value)

    def _pinned(self, fingerprint: Hashable | None) -> Self:
        """A copy that shares compiled programs with all of this `fingerprint`; None undoes that."""
        pin = {"_calls_user_code": False, "_fingerprint": fingerprint}
        state = {
            name: value for name, value in Pytree.__getstate__(self).items() if name not in pin
        }
        instance = object.__new__(type(self))
        Pytree.__setstate__(instance, state | (pin if fingerprint else {}))
        return jax.tree.map(lambda leaf: leaf, instance)  # which keeps its layout

    def __getstate__(self) -> dict[str, Any]:
        # Fields may be in slots.
        fields = {name: getattr(self, name) for name in getattr(self, "__dataclass_fields__", {})}
        return fields | {name: value for name, value in vars(self).items() if name != "_layout"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The names of a pytree's traced fields, and its static ones, which compare by their `key`."""

    traced: tuple[str, ...]
    key: Hashable
    static: tuple[tuple[str, object], ...] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, instance: Pytree) -> "_Layout":
        fields = getattr(instance, "__dataclass_fields__", {})
        values = Pytree.__getstate__(instance)
        traced = tuple(name for name in values if _is_traced(values[name], fields.get(name)))
        static = tuple((name, _own(value)) for name, value in values.items() if name not in traced)
        return cls(traced, _frozen(static), static)

    def describe(self) -> tuple[object, ...]:
        return self.traced, self.static

    @classmethod
    def restore(cls, described: tuple[Any, Any]) -> "_Layout":
        traced, static = described
        return cls(traced, _frozen(static), static)


def _own(value: Any) -> object:
    """Copy lists, dicts and arrays, since the user may change them before a program is traced."""
    if type(value) in (list, tuple):
        return type(value)(map(_own, value))
    if type(value) is dict:
        return {key: _own(each) for key, each in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _is_traced(value: object, field: dataclasses.Field[object] | None) -> bool:
    if field is not None and "static" in field.metadata:
        return not field.metadata["static"]
    if type(value) is int and field is not None and field.type in (float, "float"):
        return True
    leaves = list(map(_unlabelled, jax.tree.leaves(value)))
    return any(map(_is_real, leaves)) and all(
        isinstance(leaf, int | float | np.number | np.ndarray | jax.Array) for leaf in leaves
    )


def _unlabelled(value: object) -> object:
    """Convert a series or a frame to its array, and leave anything else alone."""
    return value.to_numpy() if hasattr(value, "to_numpy") else value


def _is_real(leaf: object) -> bool:
    if isinstance(leaf, float | jax.core.Tracer):
        return True
    return isinstance(leaf, np.generic | np.ndarray | jax.Array) and jnp.issubdtype(
        leaf.dtype, jnp.floating
    )


def _frozen(value: object) -> Hashable:
    if isinstance(value := _unlabelled(value), np.ndarray | jax.Array):
        return value.shape, str(value.dtype), np.asarray(value).tobytes()
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
