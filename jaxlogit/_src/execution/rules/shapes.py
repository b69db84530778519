"""Rules that only move cells, to places that are known from the shapes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from jaxlogit._src.execution.jaxprs import Value
from jaxlogit._src.execution.rules.table import Kernel, Type, Types, rule

Axes = Sequence[int]

_FILLED = 1024
"""Up to this many cells are quicker to fill in than to make a broadcast view of."""


@rule("stop_gradient", "copy")
def _unchanged(inputs: Types, output: Type) -> Kernel:
    return lambda a: a


@rule("optimization_barrier")
def _all_unchanged(inputs: Types, output: Type) -> Kernel:
    return lambda *arrays: arrays


@rule("platform_index")
def _platform(inputs: Types, output: Type, *, platforms: Sequence[Sequence[str] | None]) -> Kernel:
    matches = [index for index, names in enumerate(platforms) if names is None or "cpu" in names]
    return (lambda: output.dtype.type(matches[0])) if matches else None


@rule("broadcast_in_dim", ignores="shape")
def _broadcast(inputs: Types, output: Type, *, broadcast_dimensions: Axes) -> Kernel:
    if sorted(broadcast_dimensions) != list(broadcast_dimensions):
        return None
    sizes = dict(zip(broadcast_dimensions, inputs[0].shape, strict=True))
    shape, whole = tuple(sizes.get(axis, 1) for axis in range(output.ndim)), output.shape
    if shape == whole:
        return lambda a: a.reshape(shape)
    if output.size > _FILLED:
        return lambda a: np.broadcast_to(a.reshape(shape), whole)

    def filled(a: Value) -> Value:
        found = np.empty(whole, a.dtype)
        found[...] = a.reshape(shape)
        return found

    return filled


@rule("iota", ignores="dtype shape")
def _iota(inputs: Types, output: Type, *, dimension: int) -> Kernel:
    shape = -1, *[1] * (output.ndim - dimension - 1)

    def counting() -> Value:
        counts = np.arange(output.shape[dimension]).astype(output.dtype)
        return counts if output.ndim == 1 else np.broadcast_to(counts.reshape(shape), output.shape)

    return counting


@rule("reshape", ignores="new_sizes")
def _reshape(inputs: Types, output: Type, *, dimensions: Axes | None) -> Kernel:
    return (lambda a: a.reshape(output.shape)) if dimensions is None else None


@rule("squeeze", ignores="dimensions")
def _squeeze(inputs: Types, output: Type) -> Kernel:
    return lambda a: a.reshape(output.shape)


@rule("transpose")
def _transpose(inputs: Types, output: Type, *, permutation: Axes) -> Kernel:
    return lambda a: a.transpose(permutation)


@rule("rev")
def _reverse(inputs: Types, output: Type, *, dimensions: Axes) -> Kernel:
    return lambda a: np.flip(a, tuple(dimensions))


@rule("slice")
def _slice(
    inputs: Types, output: Type, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None
) -> Kernel:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * output.ndim))
    return lambda a: a[index]


@rule("pad")
def _pad(inputs: Types, output: Type, *, padding_config: Sequence[Axes]) -> Kernel:
    if any(low < 0 or high < 0 for low, high, _ in padding_config):
        return None
    index = tuple(
        slice(low, size - high, between + 1)
        for (low, high, between), size in zip(padding_config, output.shape, strict=True)
    )

    def padded(a: Value, value: Value) -> Value:
        found = np.full(output.shape, value)
        found[index] = a
        return found

    return padded


@rule("concatenate")
def _concatenate(inputs: Types, output: Type, *, dimension: int) -> Kernel:
    return lambda *arrays: np.concatenate(arrays, dimension)


@rule("split")
def _split(inputs: Types, output: Type, *, sizes: Axes, axis: int) -> Kernel:
    return lambda a: np.split(a, [*accumulate(sizes[:-1])], axis)


@rule("stack")
def _stack(inputs: Types, output: Type, *, axis: int) -> Kernel:
    return lambda *arrays: np.stack(arrays, axis)


@rule("unstack")
def _unstack(inputs: Types, output: Type, *, axis: int) -> Kernel:
    return lambda a: [*np.moveaxis(a, axis, 0)]


@rule("tile")
def _tile(inputs: Types, output: Type, *, reps: Axes) -> Kernel:
    return lambda a: np.tile(a, reps)
