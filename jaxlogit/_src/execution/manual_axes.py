"""Inside `shard_map`, where a value's type names the mesh axes along which it varies.

A loop must keep its state's type, so one that starts from constants and then reads a device's own
data is refused. No program here talks between devices, so it is traced as for one device: its
arguments shed their axes, and its results get them all back. Users' functions see the true types.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import NamedTuple, TypeVar

import jax
from jax import Array, lax

from jaxlogit._src.execution.jax_internals import jaxpr_of, varying_axes, with_varying_axes

T = TypeVar("T")


class Untouched(NamedTuple):
    """Arguments that only a user's function reads. They keep their types, as for its `psum`."""

    values: tuple[object, ...]


class _Program(threading.local):
    shed: frozenset[Hashable] = frozenset()
    """Every value varies along these axes, whatever its type says."""
    met: frozenset[Hashable] = frozenset()
    """The axes along which the results of users' functions have varied."""


_program = _Program()


def as_on_one_device(
    function: Callable[..., T], args: tuple[object, ...], has_user_code: bool
) -> T:
    """Call `function(*args)` with any manual mesh axes hidden from the types of its values."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function(*args)

    def shedding(axes: frozenset[Hashable]) -> tuple[T, frozenset[Hashable]]:
        with _tracing(axes):
            return _restore(function(*_shed(args, axes)), axes), _program.met

    axes = set(_varying(args))
    if has_user_code:
        # It may close over a device's own values, so a first trace finds their axes.
        jax.eval_shape(lambda: axes.update(shedding(frozenset(axes))[1]))
    return shedding(frozenset(axes))[0]


def call_user(function: Callable[..., T], *args: object) -> T:
    """Every call of a user's function goes through here. `args` get their true types."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function(*args)
    found = function(*_restore(args, _program.shed))
    _program.met |= _varying(found)
    return _shed(found, _program.shed | _varying(found))


def from_user(tree: T) -> T:
    """Take the mesh axes off the values that a user's function hands to one of ours."""
    return _shed(tree, _varying(tree))


def with_constants_shed(
    function: Callable[[Array], Array], example: Array
) -> Callable[[Array], Array]:
    """Wrap `function` for `custom_linear_solve`, which fails if only some constants have axes."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function
    traced = jax.make_jaxpr(function)(example)
    constants = [(from_user(constant), _varying(constant)) for constant in traced.consts]
    return lambda a: jax.core.eval_jaxpr(jaxpr_of(traced), [*starmap(_restore, constants)], a)[0]


@contextmanager
def _tracing(shed: frozenset[Hashable]) -> Iterator[None]:
    outer = _program.shed, _program.met
    _program.shed, _program.met = shed, frozenset()
    try:
        yield
    finally:
        _program.shed, _program.met = outer


def _is_untouched(node: object) -> bool:
    return isinstance(node, Untouched)


def _varying(tree: object) -> frozenset[Hashable]:
    arrays = filter(_is_array, jax.tree.leaves(tree, _is_untouched))
    return frozenset().union(*map(varying_axes, arrays))


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype")


def _each_array(change: Callable[[Array], Array], tree: T, axes: frozenset[Hashable]) -> T:
    if not axes:
        return tree
    return jax.tree.map(lambda a: change(a) if _is_array(a) else a, tree, is_leaf=_is_untouched)


def _shed(tree: T, axes: frozenset[Hashable]) -> T:
    def shed(a: Array) -> Array:
        # The transpose of this cast adds up the devices' derivatives to a value that they share.
        a = lax.pcast(a, tuple(axes - _varying(a)), to="varying")
        return with_varying_axes(a, frozenset())

    return _each_array(shed, tree, axes)


def _restore(tree: T, axes: frozenset[Hashable]) -> T:
    return _each_array(partial(with_varying_axes, axes=axes), tree, axes)
