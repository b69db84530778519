"""Functions of the data's rows. Traced, each is a plain call; on the host, a small program.

A kernel sees X in its stored shape, so problems of nearly one size share it. What it finds for each
row is opaque to the steering, which only hands it to other kernels.
"""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np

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
    """A value for each row of a stream, which exists only for the block that is being read."""

    def __init__(self, blocks: Iterable[Any], compute: Callable[[Any], Any]) -> None:
        self.blocks, self._compute = blocks, compute
        self._block = self._value = None

    def at(self, block: Any) -> Any:
        if self._block is not block:
            self._block, self._value = block, self._compute(block)
        return self._value

    def __getitem__(self, index: int) -> "Deferred":
        """One part of a tuple of values."""
        return Deferred(self.blocks, lambda block: self.at(block)[index])


def kernel(function: Kernel, cache: Cache | None = None) -> Kernel:
    """For functions that return `sums` or `maxima`. On a stream, a call is a pass."""
    return _runner(function, partial(_launch, cache=cache), _reduce)


def cheap_kernel(function: Kernel) -> Kernel:
    """A `kernel` that is written in `xp` and does not read X, so that NumPy can often run it."""
    return _runner(function, _launch_unless_cheap, _reduce)


def row_map(function: Callable[..., Any], cheap: bool = False) -> Callable[..., Any]:
    """For functions that return only a value for each row. On a stream, a call costs no pass."""

    @wraps(function)
    def as_found(*args: Any) -> Found:
        return Found(function(*args))

    run = _runner(as_found, _launch_unless_cheap if cheap else _launch, _defer)
    return wraps(function)(lambda *args: run(*args).rows)


cheap_row_map = partial(row_map, cheap=True)


def _runner(function: Kernel, launch: Kernel, on_stream: Kernel) -> Kernel:
    @wraps(function)
    def run(*args: Any) -> Found:
        if not xp.on_host:
            return function(*args)
        leaves = jax.tree.leaves(args)
        streamed = [leaf for leaf in leaves if isinstance(leaf, Deferred)]
        if not streamed:
            return launch(function, args, leaves)

        def on_block(block: Any) -> Found:
            return run(*jax.tree.map(lambda a: a.at(block) if isinstance(a, Deferred) else a, args))

        return on_stream(streamed[0].blocks, on_block)

    return run


def _defer(blocks: Iterable[Any], on_block: Kernel) -> Found:
    return Found(Deferred(blocks, lambda block: on_block(block).rows))


def _reduce(blocks: Iterable[Any], on_block: Kernel) -> Found:
    """Sums are kept in float64, so their error does not grow with the rows."""
    parts = map(on_block, blocks)
    _, sums, maxima = next(parts)
    for part in parts:
        sums = jax.tree.map(lambda a, b: a + b, sums, part.sums)
        maxima = jax.tree.map(xp.maximum, maxima, part.maxima)
    return Found(_defer(blocks, on_block).rows, sums, maxima)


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
    if not all(map(plan.is_cheap_in_numpy, shapes)):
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
