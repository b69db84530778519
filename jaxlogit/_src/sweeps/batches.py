"""Running many fits of one X, side by side in chunks or one after another from warm starts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.api.fitting import compiled_fit
from jaxlogit._src.basics.arrays import select
from jaxlogit._src.basics.models import class_shape
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.host.progress import ProgressBar
from jaxlogit._src.optimum.solving import Controls, Settings, null_params
from jaxlogit._src.problem.inputs import Inputs, floats

T = TypeVar("T")

_CHUNK_BYTES = 2**29
_MAX_CPU_LANES = 256


def lanes_per_chunk(settings: Settings, inputs: Inputs, controls: Controls) -> int:
    """As many as fit in the memory budget, by a count of the arrays that a lane holds."""
    (n, d), k = inputs.X.shape, math.prod(class_shape(settings.model))
    numbers = 16 * n * k + 100 * d * k
    if settings.firth or (controls.solver is not None and controls.solver.dense):
        numbers += 8 * (d * k) ** 2 + 2 * min(n * d, 2**21) * k
    if settings.standardize:
        numbers += 2 * min(n * d, 2**21)
    lanes = max(_CHUNK_BYTES // (numbers * jnp.result_type(float).itemsize), 1)
    return min(lanes, _MAX_CPU_LANES) if jax.default_backend() == "cpu" else lanes


def one_fit(settings: Settings, inputs: Inputs, controls: Controls) -> Result:
    return compiled_fit.__wrapped__(replace(settings, progress=False), inputs, controls)[0]


def side_by_side(lane: Callable[[Array], T], count: int, most: int, progress: bool) -> T:
    """`lane(i)` for each `i` below `count`, as a `vmap` over at most `most` lanes at a time."""
    chunks = -(-count // most)
    size = -(-count // chunks)
    bar = ProgressBar(count, "fit") if progress else None

    def chunk(first: Array) -> T:
        # The last chunk is filled with repeats, so that one program serves them all.
        lanes = jnp.minimum(first + jnp.arange(size), count - 1)
        if bar:
            bar.show(first)
        if size == 1:
            return jax.tree.map(lambda leaf: leaf[None], lane(lanes[0]))
        return jax.vmap(lane)(lanes)

    stacked = lax.map(chunk, size * jnp.arange(chunks))
    if bar:
        bar.close(jnp.asarray(count))
    return jax.tree.map(lambda a: a.reshape(chunks * size, *a.shape[2:])[:count], stacked)


def at_penalty(inputs: Inputs, index: Array) -> Inputs:
    """One problem, from inputs whose penalties have a leading grid axis."""
    return inputs._replace(l2=inputs.l2[index], l1=None if inputs.l1 is None else inputs.l1[index])


def strength(inputs: Inputs) -> Array:
    """One number for each value of the grid, which orders them from weak to strong."""
    sizes = [p.reshape(len(p), -1).mean(axis=1) for p in (inputs.l2, inputs.l1) if p is not None]
    return jnp.asarray(sum(sizes))


def warm_started(settings: Settings, inputs: Inputs, controls: Controls) -> Result:
    """The grid from strong to weak, each fit starting where the last one ended."""
    order = jnp.argsort(-strength(inputs))
    bar = ProgressBar(len(order), "fit") if settings.progress else None

    def visit(start: Params, position: Array) -> tuple[Params, Result]:
        if bar:
            bar.show(position)
        problem = at_penalty(inputs, order[position])
        result = one_fit(settings, problem, controls._replace(init=start))
        usable = result.status <= Status.STALLED.value
        return select(usable, lax.stop_gradient(result.params), start), result

    first = controls.init or null_params(settings, at_penalty(inputs, order[0]))
    first = lax.stop_gradient(floats(first))
    results = lax.scan(visit, first, jnp.arange(len(order)))[1]
    if bar:
        bar.close(jnp.asarray(len(order)))
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], results)
