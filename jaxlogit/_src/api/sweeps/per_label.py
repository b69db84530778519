"""Cross-validation in which each label of a one-vs-all model chooses its own penalty.

The labels are fitted together, as in any sweep. Only the scores and the choice go by label.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.api.sweeps import batches
from jaxlogit._src.api.sweeps.scoring import Metric, Score, as_metric
from jaxlogit._src.numerics.arrays import pick
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.results import Params, Status


def check(model: Model, inputs: Inputs) -> None:
    if not model._class_axis:
        raise ValueError(
            f"`per_label=True` needs labels that are problems of their own, which {model} does "
            "not have. Pass `model=OneVsAll(k)`, or drop `per_label`."
        )
    if inputs.penalty is not None:
        raise ValueError(
            "`per_label=True` chooses among `l2` and `l1`, and a `penalty` ties the labels "
            "together. Call `cross_validate` on each label."
        )


def metric_of_each(metric: str | Score, model: Model) -> Metric:
    """A binary metric, which gives a score for each label."""
    binary = as_metric(metric, model._one_class)

    def scores(y: Array, z: Array, weights: Array) -> Array:
        axes = 1, 1, 1 if weights.ndim == 2 else None
        return jax.vmap(binary.score, axes)(model._targets(y.astype(z.dtype)), z, weights)

    return binary._replace(score=scores)


def is_spared(model: Model, training: Inputs, status: Array) -> Array:
    """Which labels of a `SEPARATED` fit are sound, since the status is that of another label.

    With every feature penalized, a label can be separated only by lacking one of its two classes.
    """
    has_both = (training.summarized(model)[1].labels > 0).all(axis=-1)
    strengths = [a for a in (training.l2, training.l1) if a is not None]
    is_bounded = jnp.stack([(a > 0).all() for a in strengths]).any()
    return (status == Status.SEPARATED.value) & has_both & is_bounded


def strengths(settings: Settings, inputs: Inputs) -> Array:
    """`batches.strength` of each label's own grids, `(grid, k)`."""

    def of_label(label: Array) -> Array:
        own = batches.map_grids(lambda a: pick(a.T, label).T if a.ndim == 3 else a, inputs)
        return batches.strength(settings, own)

    return jax.vmap(of_label, out_axes=1)(jnp.arange(settings.model.logit_shape[0]))


def params_at(params: Params, best: Array) -> Params:
    """From parameters with a first axis over the grid, each label's at its own index."""
    return replace(params, coef=_own(params.coef, best), intercept=_own(params.intercept, best))


def inputs_at(inputs: Inputs, best: Array) -> Inputs:
    """The problem with each label at its own index of the grid, by `(d, k)` penalties."""

    def chosen(grid: Array) -> Array:
        shape = len(grid), inputs.X.shape[1], len(best)
        whole = jnp.broadcast_to(grid.reshape(grid.shape + (1,) * (3 - grid.ndim)), shape)
        return _own(whole, best)

    return batches.map_grids(chosen, inputs)


def _own(a: Array, best: Array) -> Array:
    return jax.vmap(pick, (-1, 0), -1)(a, best)
