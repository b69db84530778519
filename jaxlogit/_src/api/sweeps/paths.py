"""Fits along a grid of penalties."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxlogit._src.aliases import Features, Grid, Numbers
from jaxlogit._src.api.sweeps import batches
from jaxlogit._src.api.sweeps.failures import report_lanes
from jaxlogit._src.api.sweeps.grids import carried_grid, prepare_grid
from jaxlogit._src.api.sweeps.refits import fit_lanes, without_start
from jaxlogit._src.host.inputs import naming, padding
from jaxlogit._src.host.inputs.jobs import Job, with_known_penalties
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.results import Path, Result
from jaxlogit._src.solving.stages.solving import Controls


def path(
    X: Features,
    y: Numbers,
    *,
    l2: Grid = 0.0,
    l1: Grid | None = None,
    penalty: Penalty | Sequence[Penalty] | None = None,
    l1_ratio: Numbers | None = None,
    penalty_factor: Numbers | None = None,
    n_penalties: int = 50,
    mesh: Mesh | None = None,
    **options: Any,
) -> Path:
    """One fit for each penalty: a `Path` with a leading grid axis, in the grid's order.

    Smooth fits run side by side and share each pass over X. Under `l1` or a prox they run from
    strong to weak, each from the last.

    Args:
        X, y: As in `fit`.
        l2, l1: Each a scalar, `(grid,)`, `(grid, d)` or "auto". They are paired, not crossed.
        penalty: One for all fits; a list of them; or a `GroupLasso` with a grid of strengths.
        l1_ratio: If both are "auto", the share of the grid that is `l1`. The default is 0.5.
        penalty_factor: One a feature, which multiplies `l2` and `l1`. It may be 0.
        n_penalties: The length of a grid of "auto".
        mesh: Spreads smooth fits over its devices.
        options: `fit`'s other keywords.

    >>> fits = path([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], l1=[1.0, 0.01])
    >>> (fits.params.coef[:, 0] > 0).tolist()
    [False, True]
    """
    settings, inputs, controls, grid = prepare_grid(
        X, y, l2, l1, penalty, l1_ratio, penalty_factor, n_penalties, options
    )
    settings = batches.over_mesh(settings, None if batches.has_kinks(inputs) else mesh)
    settings, size = with_known_penalties(settings, inputs), len(inputs.l2)
    fits = 1 if batches.has_kinks(inputs) else size
    controls = without_start(settings, inputs, controls)
    job = Job.of(settings, inputs, controls, fits=fits, has_grid=True).with_longer_grid()
    results = job.run(_path, cut=lambda results: padding.first_lanes(results, size))
    report_lanes(settings, inputs, controls, results, X)
    results = Path(**vars(results), **carried_grid(grid, inputs, results.loss))
    return naming.attach(results, naming.of_data(X, y, options.get("offset"), options.get("init")))


def _path(settings: Settings, given: Inputs, controls: Controls) -> Result:
    inputs = given.staged(settings)
    most = batches.lanes_per_chunk(settings, inputs, controls)
    # Fits that are too large to run side by side can at least warm-start one another.
    alone = most == 1 and settings.mesh is None and controls.solver is None and not settings.history
    if batches.has_kinks(inputs) or alone:
        return batches.warm_started(settings, inputs, controls)
    return fit_lanes(settings, given, inputs, controls, Partial(batches.at_penalty), len(inputs.l2))
