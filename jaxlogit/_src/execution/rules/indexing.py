"""Rules that read or write cells at places that are values. XLA's indices never wrap around."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from jaxlogit._src.execution.jaxprs import Value
from jaxlogit._src.execution.rules.table import Kernel, Type, Types, rule

Axes = Sequence[int]

_HINTS = "unique_indices indices_are_sorted"
_MODES = GatherScatterMode.CLIP, GatherScatterMode.FILL_OR_DROP, GatherScatterMode.PROMISE_IN_BOUNDS


def _window(starts: Sequence[Value], whole: Axes, sizes: Axes) -> tuple[slice, ...]:
    """A window that would overhang is moved back inside."""
    firsts = [min(max(int(at), 0), n - k) for at, n, k in zip(starts, whole, sizes, strict=True)]
    return tuple(slice(first, first + k) for first, k in zip(firsts, sizes, strict=True))


@rule("dynamic_slice", ignores="slice_sizes")
def _read_window(inputs: Types, output: Type) -> Kernel:
    return lambda a, *starts: a[_window(starts, a.shape, output.shape)]


@rule("dynamic_update_slice")
def _write_window(inputs: Types, output: Type) -> Kernel:
    def written(a: Value, window: Value, *starts: Value) -> Value:
        a = np.array(a)
        a[_window(starts, a.shape, window.shape)] = window
        return a

    return written


def _locator(
    shape: Axes, indices: Type, indexed: dict[int, int], paired: Sequence[tuple[int, int]]
) -> tuple[list[int], Callable[[Value], tuple[Value, Value]]]:
    """See an array as rows, of which each index picks one.

    Each `indexed` axis has its position along the last axis of the `indices`. The `paired` axes are
    the lanes of a `vmap`, each with its axis of the indices. Returns the order of the axes that
    puts those first; and a function from indices to the nearest rows, and whether each is in range.
    """
    leading = [*(axis for axis, _ in paired), *indexed]

    def locate(values: Value) -> tuple[Value, Value]:
        rows: Value = np.intp(0)
        inside = np.True_
        for axis, own in paired:
            lanes = np.arange(shape[axis]).reshape(-1, *[1] * (indices.ndim - own - 2))
            rows = rows * shape[axis] + lanes
        for axis, position in indexed.items():
            wanted = values[..., position].astype(np.intp)
            nearest = np.minimum(np.maximum(wanted, 0), shape[axis] - 1)
            rows, inside = rows * shape[axis] + nearest, inside & (nearest == wanted)
        return rows, inside

    return leading + [axis for axis in range(len(shape)) if axis not in leading], locate


def _picks_rows(
    operand: Type, indices: Type, indexed: Collection[int], window: Axes, lanes: Axes
) -> bool:
    """Whether each index picks one cell along the `indexed` axes, and all along the others."""
    wanted = [1 if axis in (*indexed, *lanes) else n for axis, n in enumerate(operand.shape)]
    has_cells = operand.size > 0 and indices.size > 0 and len(indexed) > 0
    return has_cells and list(window) == wanted and np.can_cast(indices.dtype, np.intp)


@rule("gather", ignores=_HINTS)
def _gather(
    inputs: Types,
    output: Type,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Axes,
    mode: GatherScatterMode,
    fill_value: float | None,
) -> Kernel:
    (operand, indices), dims = inputs, dimension_numbers
    lanes, fills = dims.operand_batching_dims, mode == GatherScatterMode.FILL_OR_DROP
    # A window as long as its axis is moved back to the start, whatever the index.
    indexed = {
        axis: position
        for position, axis in enumerate(dims.start_index_map)
        if fills or not 1 < slice_sizes[axis] == operand.shape[axis]
    }
    if mode not in _MODES or not _picks_rows(operand, indices, indexed, slice_sizes, lanes):
        return None
    paired = [*zip(lanes, dims.start_indices_batching_dims, strict=True)]
    order, locate = _locator(operand.shape, indices, indexed, paired)
    window = [output.shape[axis] for axis in dims.offset_dims]
    shape, width = (*indices.shape[:-1], *window), math.prod(window)
    back = np.argsort(_window_last(output.ndim, dims.offset_dims))
    # JAX casts the value, so that -1 fills an unsigned array with ones.
    fill = np.asarray(fill_value or 0).astype(output.dtype)

    def gathered(a: Value, values: Value) -> Value:
        rows, inside = locate(values)
        found = a.transpose(order).reshape(-1, width).take(rows, axis=0)
        if fills:
            found[~inside] = fill
        return found.reshape(shape).transpose(back)

    return gathered


def _window_last(ndim: int, window: Axes) -> list[int]:
    return [*(axis for axis in range(ndim) if axis not in window), *window]


def _register_scatter(name: str, update: Callable[[Value, Value, Value], None]) -> None:
    @rule(name, ignores=_HINTS + " update_consts")
    def make(
        inputs: Types,
        output: Type,
        *,
        dimension_numbers: lax.ScatterDimensionNumbers,
        mode: GatherScatterMode,
        update_jaxpr: object,
    ) -> Kernel:
        (operand, indices, updates), dims = inputs, dimension_numbers
        indexed = {axis: at for at, axis in enumerate(dims.scatter_dims_to_operand_dims)}
        lanes = dims.operand_batching_dims
        sizes = (updates.shape[axis] for axis in dims.update_window_dims)
        absent = (*dims.inserted_window_dims, *lanes)
        window = [1 if axis in absent else next(sizes) for axis in range(operand.ndim)]
        if mode not in _MODES or not _picks_rows(operand, indices, indexed, window, lanes):
            return None
        if name == "scatter" and update_jaxpr is not None:  # which is `.at[].apply(function)`
            return None
        paired = [*zip(lanes, dims.scatter_indices_batching_dims, strict=True)]
        order, locate = _locator(operand.shape, indices, indexed, paired)
        width, by_row = math.prod(window), _window_last(updates.ndim, dims.update_window_dims)

        def scattered(a: Value, values: Value, new: Value) -> Value:
            rows, inside = map(np.ravel, locate(values))
            a, new = a.transpose(order).copy(), new.transpose(by_row).reshape(-1, width)
            if mode != GatherScatterMode.CLIP and not inside.all():
                rows, new = rows[inside], new[inside]
            # NumPy is much quicker with one index for each cell.
            cells = rows[:, None] * width + np.arange(width)
            update(a.reshape(-1), cells.ravel(), new.ravel())
            return a.transpose(np.argsort(order))

        return scattered


_register_scatter("scatter", np.put)
_register_scatter("scatter-add", np.add.at)
_register_scatter("scatter-max", np.maximum.at)
_register_scatter("scatter-min", np.minimum.at)
