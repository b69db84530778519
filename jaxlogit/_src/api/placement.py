"""Putting rows on a mesh of devices, from one process or from several."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogit._src.aliases import AnyArray, Features, Numbers
from jaxlogit._src.execution.alignment import aligned_zeros
from jaxlogit._src.execution.plan import ceil_div
from jaxlogit._src.host.inputs import conversion, frames, naming, rounding
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit._src.numerics.arrays import float_dtype, lengthened


def shard_rows(
    mesh: Mesh,
    X: Features,
    y: Numbers,
    *others: Numbers,
    weights: Numbers | None = None,
    axis: str | tuple[str, ...] | None = None,
) -> tuple[Array, ...]:
    """Spread host arrays over `mesh` by rows: returns `(X, y, *others, weights)`.

    Rows of zero weight fill up a count that does not divide evenly. Their `y` is NaN, so a fit
    or a score that is not given the returned `weights` refuses them.

    With several processes, every one calls this with its own rows, however many it has.

    Args:
        mesh: The devices.
        X, y, weights: As in `fit`. `X` must be dense.
        *others: Further arrays with a row for each row of `X`, such as an offset.
        axis: The mesh's axis or axes to use. The default is all of them.

    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]
    >>> X, y, weights = shard_rows(jax.sharding.Mesh(jax.devices(), "rows"), X, y)
    >>> bool(fit(X, y, weights=weights).converged)
    True
    """
    others_by_name = {f"others[{i}]": other for i, other in enumerate(others)}
    given: dict[str, Any] = {"y": y, **others_by_name, "weights": weights}
    refuse_masked(X=X, **given)
    frames.check_rows_aligned(X=X, **given)
    X = conversion.matrix(X, weights=weights)
    if not isinstance(X, np.ndarray | Array):
        raise TypeError("A categorical or sparse `X` cannot be sharded. Fit it on one device.")
    n = len(X)
    if n == 0:
        raise ValueError("`X` has no rows. Give every process at least one.")
    naming.check_per_class(**given)

    def with_rows(value: object, name: str, remedies: frames.Remedies | None = None) -> AnyArray:
        array = conversion.numeric(value, name, remedies=remedies)
        return conversion.with_rows(array, name, n, array.shape[1:])

    exact_y = with_rows(y, "y", frames.FOR_LABELS)
    exact_others = [with_rows(other, name) for name, other in others_by_name.items()]
    weights = with_rows(np.ones(n) if weights is None else weights, "weights")
    weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
    _check_rounding(exact_y, *exact_others)
    y, *rest, weights = (conversion.floating(a, "rows") for a in (exact_y, *exact_others, weights))
    y = y if jnp.issubdtype(y.dtype, jnp.floating) else np.asarray(y, float_dtype())

    names = mesh.axis_names if axis is None else (axis,) if isinstance(axis, str) else tuple(axis)
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(f"`axis` is {axis!r}. Name one or more of the mesh's: {mesh.axis_names}.")
    sharding = NamedSharding(mesh, PartitionSpec(names))
    shards = math.prod(mesh.shape[name] for name in names)
    held = sharding.addressable_devices_indices_map((shards,)).values()
    mine = len({index[0].start for index in held if index})
    each = _most_on_any_process(ceil_div(n, mine), mesh)

    def place(array: AnyArray, fill: float | None = None) -> Array:
        padded = lengthened(array, each * mine, fill) if each * mine > n else np.asarray(array)
        if padded is array and mesh.devices.flat[0].platform == "cpu":
            # A CPU device may take the array's own memory, which the caller can still change.
            # `aligned` would not copy an array that is aligned already.
            padded = aligned_zeros(array.shape, array.dtype)
            padded[:] = array
        shape = (each * shards, *array.shape[1:])
        return jax.make_array_from_process_local_data(sharding, padded, shape)

    # X and the others repeat a real row, because predictions take them and have no weights.
    return (place(X), place(y, np.nan), *map(place, rest), place(weights, 0))


def _check_rounding(y: AnyArray, *others: AnyArray) -> None:
    """Check the arrays before they are rounded to float32, since the fit will see only that.

    Neither the model nor which array is the offset is known yet, so every possibility is checked.
    """
    if y.ndim == 1 and not 0 <= np.asarray(y)[0] <= 1:  # within [0, 1] it may be a probability
        for offset in [None, *(other for other in others if other.ndim == 1)]:
            rounding.check_outcome(y, offset)
    for index, other in enumerate(others):
        rounding.check_logits(other, f"others[{index}]")


def _most_on_any_process(count: int, mesh: Mesh) -> int:
    from jax.experimental.multihost_utils import process_allgather

    return int(process_allgather(np.int32(count)).max()) if mesh.is_multi_process else count
