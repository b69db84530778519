"""A plain fit that float32 could not finish goes on in float64, and is then rounded to float32."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.user_code import holds_user_code
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.problem.inputs import Settings
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.driver import Outcome
from jaxlogit._src.stopping.certificate import GapCertificate

_SHARE_OF_TOL = 1 / 16
"""For the optimum in float64. The rest is for rounding it."""
_AIM = 1e-3
"""Near enough that the parameters round as the optimum's do."""
_MAX_NUDGES = 30
_VALUE_ROUNDING = 1e-14
"""Two sums of losses in float64 can differ by this share where the true ones are equal."""


def is_possible(settings: Settings, objective: Objective) -> bool:
    return (
        xp.on_host
        and float_dtype() == np.float32
        and not settings.own_units
        and not objective.has_prior
        # Such code closes over NumPy arrays, of which JAX may hold float32 copies.
        and not holds_user_code((objective.model, objective.terms))
        and plan.can_finish_in_float64(objective.design.matrix.entries, settings.platform)
    )


def finish(
    objective: Objective,
    judge: GapCertificate,
    stalled: Result,
    search: Callable[[Objective, GapCertificate, Array], Outcome],
) -> tuple[Result, Array]:
    """It counts as one more iteration. Also returns the rows along which the data separates."""
    with jax.enable_x64(True):
        objective = objective.in_float64()
        strict = replace(judge, tol=judge.tol * _SHARE_OF_TOL, has_lanes=False, aim=_AIM)
        best = search(objective, strict, objective.from_tree(stalled.params))
        if best.status == Status.STALLED:
            # Float32 may have strayed far along a direction that it could not see.
            again = search(objective, strict, objective.feasible(objective.base_rate()))
            best = min(best, again, key=lambda one: (one.status == Status.STALLED, one.value))
        least: Any = best.value * (1 - _VALUE_ROUNDING) - best.gap
        params, value = _in_float32(objective, best.theta, least + judge.tol)
        before = objective.evaluate(objective.from_tree(stalled.params)).value
    if not value <= before:
        params, value = stalled.params, before
    status = Status.STALLED
    if best.status == Status.CONVERGED and value - least <= judge.tol:
        status = Status.CONVERGED
    elif best.status == Status.SEPARATED:
        status = Status.SEPARATED
    gap, code = xp.maximum(value - least, 0), xp.asarray(status, np.int32)
    result = Result(params, value, gap, stalled.n_iter + 1, code, stalled.history)
    return result, best.separating


def _in_float32(objective: Objective, theta: Array, enough: float) -> tuple[Params, Array]:
    """Parameters that float32 holds, and their objective: the first that is low `enough`."""
    exact = objective.params(theta)

    def at(coef: Array, follows: bool = True) -> tuple[Params, Point]:
        # The intercept can take up what rounding the coefficients does at the columns' shift.
        shifted = replace(exact, coef=exact.coef - coef, intercept=0 * exact.intercept)
        level = objective.from_tree(shifted)
        taken_up = objective.as_tree(xp.concatenate([level[:1], 0 * level[1:]])).intercept
        intercept = exact.intercept + follows * taken_up
        params = replace(exact, coef=coef, intercept=_rounded(intercept))
        return params, objective.evaluate(objective.from_tree(params))

    tried = [at(_rounded(exact.coef), follows=False), at(_rounded(exact.coef))]
    most = 0 if objective.terms or objective.restated else _MAX_NUDGES
    while min(point.value for _, point in tried) > enough and len(tried) < most:
        coef = _nudged(objective, *tried[-1], enough)
        if coef is None:
            break
        tried.append(at(coef))
    params, point = min(tried, key=lambda pair: pair[1].value)
    return params, point.value


def _nudged(objective: Objective, params: Params, point: Point, enough: float) -> Array | None:
    """With the one coefficient moved, by a few last digits, that promises the most.

    Beside a wild cell, one last digit can put a row on the wrong side. A coefficient with finer
    digits may make up for it.
    """
    first, coef = int(objective.design.intercept), params.coef
    scale = along_rows(objective.design.scale, coef)
    slope = objective.residual(point)[0][first:]
    curvature = objective.moments_at(point)[2][first:]
    digit = np.spacing(np.abs(coef).astype(np.float32)) / scale
    newton = np.minimum(np.abs(slope) / (curvature + 1e-300), 2 * digit.max(initial=0))
    # A wild row's curvature is gone within one digit, so that move may gain where Newton's is lost.
    for length, bend in zip([newton, digit], [curvature, 0 * curvature], strict=True):
        moved = _rounded(coef - np.sign(slope) * length * scale)
        move = (moved - coef) / scale
        after = point.theta + objective.design.to_working(moved - coef, 0 * params.intercept)
        smooth = objective.penalty.interior(point.theta) & objective.penalty.interior(after)
        gain = -move * (slope + bend * move / 2) * smooth[first:]
        if gain.max(initial=0) > (point.value - enough) / _MAX_NUDGES:
            return xp.where(np.arange(gain.size).reshape(gain.shape) == gain.argmax(), moved, coef)
    return None


def _rounded(a: Array) -> Array:
    return xp.asarray(a, np.float32).astype(float)
