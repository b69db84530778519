"""The bootstrap. A resample is a set of weights on the one shared X."""

import math
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxlogit._src.aliases import Features, Labels, Numbers, WeightKind
from jaxlogit._src.api import fitting
from jaxlogit._src.api.sweeps import batches
from jaxlogit._src.api.sweeps.failures import report_lanes
from jaxlogit._src.api.sweeps.refits import fit_lanes, without_start
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs import naming, padding
from jaxlogit._src.host.inputs.frames import check_rows_aligned
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.labels import group_numbers
from jaxlogit._src.host.inputs.options import count, random_key
from jaxlogit._src.host.inputs.strata import invalid_if_cut
from jaxlogit._src.limits import MAX_ENTRIES, check_lanes, check_size
from jaxlogit._src.numerics.arrays import along_rows, as_float, by_row, divide, integer, library_of
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.results import Result
from jaxlogit._src.solving.stages.solving import Controls

_FEWER = "Lower `n_resamples`, and call again with another key."


def checked_weight_kind(value: object) -> object:
    if not (value is None or (isinstance(value, str) and value in get_args(WeightKind))):
        raise ValueError(
            "`weight_kind` must be 'frequency' (counts of rows) or 'sampling' (survey or "
            f"propensity weights, or trials), not {value!r}."
        )
    return value


def _check_weights(weights: Array, weight_kind: WeightKind | None, repeats: bool) -> None:
    values = np.asarray(weights) if is_readable(weights) else None
    if weight_kind is None and (values is None or ((values > 0) & (values != 1)).any()):
        raise ValueError(
            "`weights` that are traced, or other than 0 and 1, need `weight_kind`. Pass "
            "'frequency' if a weight of 2 is two rows, each drawn on its own; or 'sampling' if a "
            "row is drawn whole and keeps its weight, as a surveyed person or a group of trials is."
        )
    if repeats and values is not None and (bad := _is_no_count(values)).any():
        row = by_row(bad).argmax()
        raise ValueError(
            f"`weights` is {values[row]} at row {row}, which is not one whole number of rows to "
            "draw. Pass counts, or `weight_kind='sampling'`."
        )


def _is_no_count(weights: Array | np.ndarray) -> Array:
    """Which positive weights are not whole counts. A row's weights by class must also be equal."""
    xp = library_of(weights)
    whole = along_rows(xp.maximum(xp.round(by_row(weights)), 1), weights)
    # The tolerance allows for the rounding in a count that was computed as a share times a total.
    return (abs(whole - weights) > 1e-3 + 1e-6 * whole) & (weights > 0)


def _units(clusters: Labels | None, n: int) -> tuple[Array | np.ndarray | None, int]:
    """Each row's cluster number, or None if rows are drawn singly; and how many units there are."""
    units, n_units = (None, n) if clusters is None else group_numbers(clusters, "clusters", n)
    if clusters is not None and n_units < 2:
        raise ValueError(
            "`clusters` has one cluster, so every resample would be the same. Drop it."
        )
    return units, n_units


def _draw(key: Array, resample: Array, units: Array | None, rows: Array | int, draws: int) -> Array:
    """How often each row is drawn in one resample.

    `draws` is static and may include padding, so only as many count as there are clusters or rows.
    """
    present = rows if units is None else units.max() + 1
    drawn = jax.random.randint(jax.random.fold_in(key, resample), (draws,), 0, present, jnp.int32)
    counts = jnp.zeros(draws).at[drawn].add(jnp.arange(draws) < present, mode="promise_in_bounds")
    return counts if units is None else counts[units]


def _has_same_first_draws(key: Array) -> bool:
    """Whether more draws from this kind of key begin with those that fewer would give."""
    is_partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return is_partitionable and str(jax.random.key_impl(key)) == "threefry2x32"


@partial(jax.jit, static_argnums=0)  # compiled as a whole, as the samplers of `jax.random` are
def _draw_repeats(_: Lanes, key: Array, counts: Array) -> Array:
    """Resample rows that stand for `counts` repeats each, and return how often each is drawn.

    This is one multinomial draw, so its cost does not grow with the counts.
    """
    # JAX draws a multinomial one category at a time. To shorten that loop, the total is first split
    # among blocks of rows, and then all blocks are drawn side by side.
    side, (first, second) = math.isqrt(len(counts) - 1) + 1, jax.random.split(key)
    blocks = jnp.pad(as_float(counts), (0, side**2 - len(counts))).reshape(side, side)
    totals = blocks.sum(axis=1)
    by_block = jax.random.multinomial(first, totals.sum(), divide(totals, totals.sum()))
    drawn = jax.random.multinomial(second, by_block, divide(blocks, totals[:, None]))
    return drawn.ravel()[: len(counts)]


def _repeats_drawn(
    key: Array, weights: Array, strata: Array | None, n_units: int, x64: bool
) -> Array:
    """The weights of one resample, where `weights` count repeats of the rows or of the `strata`."""
    valid = (jnp.isfinite(weights) & (weights >= 0) & ~_is_no_count(weights)).all()
    counts = jnp.where(valid, jnp.round(by_row(weights)), 0)
    if strata is not None:
        counts = jax.ops.segment_max(counts, strata, n_units)
    drawn = call(_draw_repeats, key, counts, like=counts, x64=x64)
    drawn = along_rows(drawn if strata is None else drawn[strata], weights)
    return jnp.where(valid, drawn * (weights > 0), np.nan)


def bootstrap_weights(
    key: Array, n: int, *, n_resamples: int = 1000, clusters: Labels | None = None
) -> Array:
    """`(n_resamples, n)`: how often `bootstrap` with the same arguments draws each of `n` rows.

    The rows at zero are a resample's out-of-bag rows. Under `weight_kind="frequency"`, `bootstrap`
    draws repeats instead, which these do not describe.

    Args:
        key, n_resamples, clusters: As in `bootstrap`.
        n: The number of rows.

    >>> bootstrap_weights(jax.random.key(0), 5, n_resamples=2).sum(axis=1).tolist()
    [5.0, 5.0]
    """
    key, (units, n_units) = random_key(key), _units(clusters, count(n, "n", 1))
    n_resamples = count(n_resamples, "n_resamples", 1)
    check_size(n_resamples * n, MAX_ENTRIES, "weights", _FEWER)
    return SMALL.call(_draw_all, key, units, Static((n_resamples, n_units)))


def _draw_all(key: Array, units: Array | None, sizes: Static) -> Array:
    n_resamples, n_units = sizes.value
    draw = partial(_draw, key, units=units, rows=n_units, draws=n_units)
    return jax.vmap(draw)(jnp.arange(n_resamples))


def bootstrap(
    key: Array,
    X: Features,
    y: Numbers,
    *,
    n_resamples: int = 1000,
    clusters: Labels | None = None,
    weight_kind: WeightKind | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Result:
    """Fits to resamples of the rows, drawn with replacement: a `Result` with a leading axis.

    Args:
        key: Decides the draws.
        X, y: As in `fit`.
        n_resamples: The length of the leading axis. Use only the lanes that have `converged`.
        clusters: A label for each row. Whole clusters are then drawn, as `strata` are. No
            stratum may be in two clusters.
        weight_kind: Under `"frequency"` a weight of 2 is two rows, each drawn on its own or with
            its cluster. Under `"sampling"` a row is drawn whole and keeps its weight. Weights that
            are traced, or other than 0 and 1, need the one or the other.
        mesh: Spreads the fits over its devices.
        options: `fit`'s other keywords.

    >>> X, y = np.linspace(0, 1, 60)[:, None], np.arange(60) % 3 == 0
    >>> fits = bootstrap(jax.random.key(0), X, y, n_resamples=8)
    >>> fits.params.coef.shape, bool(fits.converged.all())
    ((8, 1), True)
    """
    key = random_key(key)
    fitting.check_keywords(options)
    settings, inputs, controls = fitting.prepare(X, y, **options)
    settings = batches.over_mesh(settings, mesh)
    controls = without_start(settings, inputs, controls)
    check_rows_aligned(X=X, y=y, clusters=clusters)
    are_counts = checked_weight_kind(weight_kind) == "frequency"
    repeats = are_counts and clusters is None and inputs.weights is not None
    if inputs.weights is not None:
        _check_weights(inputs.weights, weight_kind, repeats)
    clusters = options.get("strata") if clusters is None else clusters
    units, n_units = _units(clusters, len(inputs.y))
    inputs = invalid_if_cut(settings.model, inputs, units, "clusters")
    n_resamples = count(n_resamples, "n_resamples", 1)
    check_lanes(n_resamples, settings.model._n_parameters(inputs.X.shape[1]), _FEWER)
    # Padding must not change the draws, and those of a multinomial depend on its length.
    pads = _has_same_first_draws(key) and not repeats
    job = Job.of(settings, inputs, controls, key, units, fits=n_resamples, pads=pads)
    if job.own_shape is not None:
        n_units = len(job.inputs.y) if clusters is None else plan.round_up(n_units, 2, 32)
    sizes = Static((job.count(n_resamples), n_units, repeats))
    cut = partial(padding.first_lanes, count=n_resamples)
    results = job.run(_bootstrap, key, job.by_row(units), integer(len(inputs.y)), sizes, cut=cut)
    report_lanes(settings, inputs, controls, results, X, has_grid=False)
    return naming.attach(results, naming.of_data(X, y, options.get("offset"), options.get("init")))


def _bootstrap(
    settings: Settings, inputs: Inputs, controls: Controls, key: Array, units: Array | None,
    rows: Array, sizes: Static,
) -> Result:  # fmt: skip
    n_resamples, draws, repeats = sizes.value
    # Float32 would lose single draws from among millions.
    x64 = settings.wide or plan.has_float64(settings.platform)
    vary = Partial(_resampled, key, units, rows, Static((draws, repeats, x64)))
    return fit_lanes(
        settings, inputs, inputs.staged(settings, "whole"), controls, vary, n_resamples
    )


def _resampled(
    key: Array, units: Array | None, rows: Array, how: Static, inputs: Inputs, resample: Array
) -> Inputs:
    (draws, repeats, x64), weights = how.value, inputs.weights
    if repeats:
        weights = _repeats_drawn(jax.random.fold_in(key, resample), weights, units, draws, x64)
    else:
        weights = weights * along_rows(_draw(key, resample, units, rows, draws), weights)
    return inputs._replace(weights=weights)
