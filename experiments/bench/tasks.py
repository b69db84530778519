"""The kinds of work that are timed: each states its lanes, jaxlogit's call and its peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxlogit as jl
from experiments.bench import reference
from experiments.bench.calls import Call
from experiments.bench.peers import (
    ADELIE,
    GLMNET,
    GLUM,
    GLUM_PATH,
    OPTAX,
    OPTAX_VMAP,
    SKGLM,
    SKLEARN,
    SKLEARN_CV,
    Peer,
)
from experiments.bench.problem import Factors, Lane, Problem

PENALTIES = np.logspace(0, -5, 32)


@dataclass(frozen=True)
class Task:
    problem: Problem
    y: np.ndarray
    call: Callable[[Any, Any], jl.Result]  # of X and y; its lanes are in the problem's order
    peers: Sequence[Peer]
    versus_one_fit: bool = False  # the yardstick is jaxlogit's own time for a single lane
    built_in: Callable[[Any, Any], jl.Result] | None = None  # or its own sweep of the same lanes
    own_X: Any = None  # the problem's X, if jaxlogit takes it in another form
    minima: Callable[[Problem], np.ndarray] = reference.minima

    @property
    def on_host(self) -> Call:
        return Call(self.call, (self.problem.X if self.own_X is None else self.own_X, self.y))


def call_of(make_task: Callable[[], Task]) -> Call:
    return make_task().on_host


def binary(X: np.ndarray, y: np.ndarray, *, l2: float) -> Task:
    call = partial(jl.fit, l2=l2) if l2 else jl.fit
    return Task(Problem(X, [Lane(y, l2)]), y, call, [SKLEARN, GLUM, OPTAX, SKGLM])


def softmax(X: np.ndarray, y: np.ndarray, *, l2: float) -> Task:
    k = int(y.max()) + 1
    call = partial(jl.fit, model=jl.Softmax(k), l2=l2)
    return Task(Problem(X, [Lane(y, l2)], n_logits=k), y, call, [SKLEARN, OPTAX])


def sparse(X: Any, y: np.ndarray, *, l2: float) -> Task:
    return replace((softmax if y.max() > 1 else binary)(X, y, l2=l2), peers=[SKLEARN])


def categorical(X: Factors, y: np.ndarray, *, l2: float) -> Task:
    problem = Problem(X.one_hot(), [Lane(y, l2)], factors=X)
    return Task(problem, y, partial(jl.fit, l2=l2), [GLUM, SKLEARN], own_X=jl.CategoricalMatrix(*X))


def one_vs_all(X: np.ndarray, y: np.ndarray, *, l2: float) -> Task:
    k = int(y.max()) + 1
    lanes = [Lane((y == label).astype(y.dtype), l2) for label in range(k)]
    call = partial(jl.fit, model=jl.OneVsAll(k), l2=l2)
    return Task(Problem(X, lanes), y, call, [SKLEARN, GLUM, OPTAX, SKGLM])


def cross_validation(X: np.ndarray, y: np.ndarray, *, n_folds: int) -> Task:
    folds = np.arange(len(y)) % n_folds
    training = [(folds != fold).astype(X.dtype) for fold in range(n_folds)]
    lanes = [Lane(y, l2, weights=weights) for l2 in PENALTIES for weights in training]

    def call(X: Any, y: Any) -> jl.Result:
        validation = jl.cross_validate(X, y, l2=PENALTIES, folds=folds)
        jax.block_until_ready((validation.scores, validation.result))
        return validation.fits

    return Task(Problem(X, lanes, folds=folds), y, call, [SKLEARN_CV])


def penalty_vmap(X: np.ndarray, y: np.ndarray) -> Task:
    def call(X: Any, y: Any) -> jl.Result:
        return jax.vmap(lambda l2: jl.fit(X, y, l2=l2))(PENALTIES)

    lanes = [Lane(y, float(l2)) for l2 in PENALTIES]
    return Task(Problem(X, lanes), y, call, [], versus_one_fit=True)


def jitted_vmap(X: np.ndarray, y: np.ndarray, *, n_penalties: int) -> Task:
    grid = np.logspace(-1, -5, n_penalties)

    def call(X: Any, y: Any) -> jl.Result:
        return jax.vmap(lambda l2: jl.fit(X, y, l2=l2))(grid)

    return Task(Problem(X, [Lane(y, float(l2)) for l2 in grid]), y, jax.jit(call), [OPTAX_VMAP])


def by_hand(X: np.ndarray, y: np.ndarray, *, sweep: Callable[..., Task], **options: Any) -> Task:
    """The lanes of a built-in sweep, as the user's own `jit(vmap(fit))`."""
    task = sweep(X, y, **options)
    l2 = jax.device_put(np.array([lane.l2 for lane in task.problem.lanes]))
    weights = jax.device_put(np.array([lane.weights for lane in task.problem.lanes]))
    fit = jax.vmap(lambda X, y, l2, w: jl.fit(X, y, l2=l2, weights=w), (None, None, 0, 0))
    fit = jax.jit(fit)
    return replace(task, call=lambda X, y: fit(X, y, l2, weights), peers=[], built_in=task.call)


def jitted(X: np.ndarray, y: np.ndarray, *, l2: float) -> Task:
    return Task(Problem(X, [Lane(y, l2)]), y, jax.jit(partial(jl.fit, l2=l2)), [])


def penalty_gradient(X: np.ndarray, y: np.ndarray, *, l2: float, jit: bool) -> Task:
    """The slope in l2 of the loss on the last fifth of the rows, through a fit to the others."""
    n = len(y) * 4 // 5
    held_out = jax.device_put((X[n:], y[n:]))

    def held_out_nll(l2: Any, X: Any, y: Any, held_out: Any) -> tuple[jax.Array, jl.Result]:
        result = jl.fit(X, y, l2=l2)
        return jl.nll(result.params, *held_out), result

    slope = jax.grad(held_out_nll, has_aux=True)
    slope = jax.jit(slope) if jit else slope

    def call(X: Any, y: Any) -> jl.Result:
        return jax.block_until_ready(slope(l2, X, y, held_out))[1]

    return Task(Problem(X[:n], [Lane(y[:n], l2)]), y[:n], call, [])


def l2_path(X: np.ndarray, y: np.ndarray, *, n_penalties: int) -> Task:
    grid = np.geomspace(PENALTIES[0], PENALTIES[-1], n_penalties)
    lanes = [Lane(y, float(l2)) for l2 in grid]
    return Task(Problem(X, lanes), y, partial(jl.path, l2=grid), [OPTAX])


def bootstrap(X: np.ndarray, y: np.ndarray, *, l2: float, n_resamples: int) -> Task:
    key = jax.random.key(0)
    counts = np.asarray(jl.bootstrap_weights(key, len(y), n_resamples=n_resamples), X.dtype)
    lanes = [Lane(y, l2, weights=weights) for weights in counts]
    call = partial(jl.bootstrap, key, n_resamples=n_resamples, l2=l2)
    return Task(Problem(X, lanes), y, call, [SKLEARN])


def l1_path(
    X: np.ndarray, y: np.ndarray, *, peers: Sequence[Peer] = (SKGLM, GLMNET, ADELIE, GLUM_PATH)
) -> Task:
    """50 values down from the smallest l1 that zeroes every coefficient, given to all alike."""
    grid = np.abs(X.T @ (y - y.mean())).max() / len(y) * np.logspace(0, -1.5, 50)
    lanes = [Lane(y, l1=l1) for l1 in grid]
    call = partial(jl.path, l1=grid)
    return Task(Problem(X, lanes), y, call, peers)
