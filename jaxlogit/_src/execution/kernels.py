"""Functions of the data's rows. Traced, each is a plain call; on the host, a small program.

A kernel sees X in its stored shape, so problems of nearly one size share it. What it finds for each
row is opaque to the steering, which only hands it to other kernels.
"""

from collections.abc import Callable
from copy import copy
from functools import partial, reduce, wraps
from operator import add, itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlogit._src.execution import plan, user_code
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import SMALL, TINY, Cache, Static
from jaxlogit._src.execution.with_lanes import Lanes


class Found(NamedTuple):
    """What a kernel returns, as three pytrees, by how two sets of rows combine."""

    rows: Any = None
    sums: Any = None
    maxima: Any = None


Kernel = Callable[..., Found]


class Deferred:
    """A value for each row, which exists only for the block that is being read.

    It is `compute(*args)`, of which some are deferred too; or without `compute`, the block itself.
    Traced code must be able to count and index the `blocks`.
    """

    def __init__(self, blocks: Any, compute: Callable[..., Any] | None = None, *args: Any) -> None:
        self.blocks, self._compute, self._args = blocks, compute, args

    def at(self, block: Any, known: dict["Deferred", Any]) -> Any:
        """`known` collects what has been found for this block."""
        if self._compute is not None and self not in known:
            known[self] = self._compute(*_at(self._args, block, known))
        return known.get(self, block)

    def with_arguments(self, change: Callable[[Any], Any]) -> "Deferred":
        changed = copy(self)
        changed._args = jax.tree.map(change, self._args)
        return changed

    def __getitem__(self, index: int) -> "Deferred":
        """One part of a tuple of values."""
        return Deferred(self.blocks, itemgetter(index), self)


def _at(args: Any, block: Any, known: dict[Deferred, Any]) -> Any:
    return jax.tree.map(lambda a: a.at(block, known) if isinstance(a, Deferred) else a, args)


def kernel(function: Kernel, cache: Cache | None = None) -> Kernel:
    """For functions that return `sums` or `maxima`. On deferred rows, a call is a pass."""
    return _runner(function, partial(_launch, cache=cache), _reduce)


def cheap_kernel(function: Kernel) -> Kernel:
    """A `kernel` that is written in `xp` and does not read X, so that NumPy can often run it."""
    return _runner(function, _launch_unless_cheap, _reduce)


def row_map(function: Callable[..., Any], cheap: bool = False) -> Callable[..., Any]:
    """For functions that return only a value for each row. Deferred rows stay deferred."""

    @wraps(function)
    def as_found(*args: Any) -> Found:
        return Found(function(*args))

    run = _runner(as_found, _launch_unless_cheap if cheap else _launch, _defer)
    return wraps(function)(lambda *args: run(*args).rows)


cheap_row_map = partial(row_map, cheap=True)


def _runner(function: Kernel, launch: Kernel, by_blocks: Kernel) -> Kernel:
    @wraps(function)
    def run(*args: Any) -> Found:
        leaves = jax.tree.leaves(args)
        for leaf in leaves:
            if isinstance(leaf, Deferred):
                return by_blocks(leaf.blocks, run, args)
        return launch(function, args, leaves) if xp.on_host else function(*args)

    return run


def _defer(blocks: Any, run: Kernel, args: Any) -> Found:
    return Found(Deferred(blocks, run, *args)[0])


def _reduce(blocks: Any, run: Kernel, args: Any) -> Found:
    """The host keeps sums in float64, so their error does not grow with the rows."""

    def totals(block: Any) -> tuple[Any, Any]:
        return run(*_at(args, block, {}))[1:]

    def merge(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
        return jax.tree.map(add, a[0], b[0]), jax.tree.map(xp.maximum, a[1], b[1])

    def least(like: Any) -> Any:
        return jnp.full(like.shape, False if like.dtype == bool else -np.inf, like.dtype)

    if xp.on_host:
        found = reduce(merge, map(totals, blocks))
    else:
        sums, maxima = jax.eval_shape(lambda: totals(blocks[0]))
        found = jax.tree.map(jnp.zeros_like, sums), jax.tree.map(least, maxima)
        found = lax.fori_loop(0, len(blocks), lambda i, a: merge(a, totals(blocks[i])), found)
    return Found(_defer(blocks, run, args).rows, *found)


def _launch(function: Kernel, args: Any, leaves: list[Any], cache: Cache | None = None) -> Found:
    if cache is None:
        largest = max(getattr(_values(leaf), "size", 1) for leaf in leaves or [0])
        cache = TINY if plan.compiles_for_longer_than_it_runs(largest) else SMALL
    if Lanes not in map(type, leaves):
        rows, *totals = user_code.launch(cache, function, *args)
        return Found(rows, *jax.tree.map(_for_steering, totals))
    axes = Static((function, tuple(0 if type(leaf) is Lanes else None for leaf in leaves)))
    rows, *totals = user_code.launch(cache, _over_lanes, axes, jax.tree.map(_values, args))
    return jax.tree.map(Lanes, Found(rows, *jax.tree.map(_for_steering, totals)))


def _over_lanes(static: Static, args: Any) -> Found:
    function, axes = static.value
    return jax.vmap(function, jax.tree.unflatten(jax.tree.structure(args), axes))(*args)


def _launch_unless_cheap(function: Kernel, args: Any, leaves: list[Any]) -> Found:
    shapes = [np.shape(_values(leaf)) for leaf in leaves]
    if Lanes in map(type, leaves):  # a vector that lanes share is broadcast over them
        shapes = [(len(xp.active), *shape) if len(shape) == 1 else shape for shape in shapes]
    needs_jax = any(getattr(argument, "needs_jax", False) for argument in args)
    if needs_jax or not all(map(plan.is_cheap_in_numpy, shapes)):
        return _launch(function, args, leaves)
    return in_numpy(function, *args)


def in_numpy(function: Kernel, *args: Any) -> Found:
    """A function in `xp`, which the host runs without compiling it."""
    if not xp.on_host:
        return function(*args)
    rows, *totals = function(*jax.tree.map(_lanewise(np.asarray), args))
    return Found(rows, *jax.tree.map(_lanewise(_for_steering), totals))


def _lanewise(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda a: Lanes(convert(a.values)) if type(a) is Lanes else convert(a)


def _values(a: Any) -> Any:
    return a.values if type(a) is Lanes else a


def _for_steering(total: Any) -> Any:
    total = np.asarray(total)
    return (total.astype(float) if total.dtype.kind == "f" else total)[()]
