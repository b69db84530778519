"""The bootstrap. A resample is a set of weights on the one shared X."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxlogit._src.api import fitting
from jaxlogit._src.api.labels import group_numbers
from jaxlogit._src.basics.arguments import Features, Labels, Numbers
from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.types import Result
from jaxlogit._src.execution.control import select
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.host import naming
from jaxlogit._src.host.frames import check_rows_aligned
from jaxlogit._src.host.options import count, random_key
from jaxlogit._src.optimum.solving import Controls
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.sweeps import batches
from jaxlogit._src.sweeps.failures import report_lanes


def _units(clusters: Any, n: int) -> tuple[Any, int]:
    units, n_units = (None, n) if clusters is None else group_numbers(clusters, "clusters", n)
    if clusters is not None and n_units < 2:
        raise ValueError(
            "`clusters` has one cluster, so every resample would be the same. Drop it."
        )
    return units, n_units


def _draw(key: Array, resample: Array, units: Array | None, n_units: int) -> Array:
    """How often each row is drawn. Traced clusters may number fewer than `n_units`."""
    present = n_units if units is None else units.max() + 1
    drawn = jax.random.randint(jax.random.fold_in(key, resample), (n_units,), 0, present, jnp.int32)
    counts = (
        jnp.zeros(n_units).at[drawn].add(jnp.arange(n_units) < present, mode="promise_in_bounds")
    )
    return counts if units is None else counts[units]


def bootstrap_weights(
    key: Array, n: int, *, n_resamples: int = 1000, clusters: Labels | None = None
) -> Array:
    """`(n_resamples, n)`: how often `bootstrap` with the same arguments draws each of `n` rows.

    The rows at zero are a resample's out-of-bag rows.

    Args:
        key, n_resamples, clusters: As in `bootstrap`.
        n: The number of rows.

    >>> bootstrap_weights(jax.random.key(0), 5, n_resamples=2).sum(axis=1).tolist()
    [5.0, 5.0]
    """
    key, (units, n_units) = random_key(key), _units(clusters, count(n, "n", 1))
    return SMALL.call(
        _draw_all, key, units, Static((count(n_resamples, "n_resamples", 1), n_units))
    )


def _draw_all(key: Array, units: Array | None, sizes: Static) -> Array:
    n_resamples, n_units = sizes.value
    return jax.vmap(lambda resample: _draw(key, resample, units, n_units))(jnp.arange(n_resamples))


def bootstrap(
    key: Array,
    X: Features,
    y: Numbers,
    *,
    n_resamples: int = 1000,
    clusters: Labels | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Result:
    """Fits to resamples of the rows, drawn with replacement: a `Result` with a leading axis.

    A row is drawn whole and keeps its weight, as suits sampling weights. If the weights are counts
    of independent observations, repeat the rows first.

    Args:
        key: Decides the draws.
        X, y: As in `fit`.
        n_resamples: The length of the leading axis. Use only the lanes that have `converged`.
        clusters: A label for each row. Whole clusters are then drawn, as `strata` are.
        mesh: Spreads the fits over its devices.
        options: `fit`'s other keywords.

    >>> X, y = np.linspace(0, 1, 60)[:, None], np.arange(60) % 3 == 0
    >>> fits = bootstrap(jax.random.key(0), X, y, n_resamples=8)
    >>> fits.params.coef.shape, bool(fits.converged.all())
    ((8, 1), True)
    """
    key = random_key(key)
    settings, inputs, controls = fitting.prepare(X, y, **options)
    settings = batches.over_mesh(settings, mesh)
    check_rows_aligned(X=X, y=y, clusters=clusters)
    clusters = options.get("strata") if clusters is None else clusters
    units, n_units = _units(clusters, len(inputs.y))
    sizes = Static((count(n_resamples, "n_resamples", 1), n_units))
    results = fitting.run_unpadded(_bootstrap, settings, inputs, controls, key, units, sizes)
    report_lanes(settings, inputs, controls, results, X)
    return naming.attach(results, naming.of_data(X, y, options.get("offset"), options.get("init")))


def _bootstrap(
    settings: Settings, inputs: Inputs, controls: Controls, key: Array, units: Any, sizes: Static
) -> Result:
    (n_resamples, n_units), most = sizes.value, batches.lanes_per_chunk(settings, inputs, controls)
    inputs = inputs.staged(settings, "whole")
    if controls.init is None and controls.solver is None and not settings.history:
        # Every resample's optimum is near that of the data itself.
        whole = lax.stop_gradient(batches.one_fit(settings, inputs, controls))
        start = select(whole.converged, whole.params, batches.null_params(settings, inputs))
        controls = controls._replace(init=jax.tree.map(jnp.nan_to_num, start))

    def lane(resample: Array) -> Result:
        weights = inputs.weights * along_rows(_draw(key, resample, units, n_units), inputs.weights)
        return batches.one_fit(settings, inputs._replace(weights=weights), controls)

    return batches.side_by_side(settings, lane, n_resamples, most)
