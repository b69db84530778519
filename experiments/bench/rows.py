"""The benchmark's rows. A new row is one entry of `ROWS`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from experiments.bench import groups, probe, tasks, workloads
from experiments.bench.calls import Recipe
from experiments.bench.grid_search import measure_grid_search
from experiments.bench.many_shapes import measure_many_shapes
from experiments.bench.matched import measure_matched
from experiments.bench.measure import measure
from experiments.bench.peers import ADELIE, GLMNET, OPTAX, TORCH
from experiments.bench.per_variable import measure_per_variable, per_variable_call
from experiments.bench.records import Measurement, MissingDataError, Settings
from experiments.bench.scale import measure_growth, measure_stream
from experiments.bench.screening import measure_screening
from experiments.bench.six_models import measure_six_models
from experiments.bench.startup import measure_startup

QUICK_ROWS = 1_000

Source = Callable[[Settings], tuple[Any, Any]]


@dataclass(frozen=True)
class Row:
    target: float | None  # the fastest peer's time over jaxlogit's
    run: Callable[[Settings], Measurement]
    for_accelerators: bool = False  # too large to run on a CPU unasked
    recipe: Callable[[Settings], Recipe] | None = None  # of the call to hold against a baseline
    transformed: bool = False  # whether that runs under the user's own jit, vmap or grad


def generated(generator: Callable[..., tuple[Any, Any]], **size: int) -> Source:
    return lambda settings: generator(**(size | {"n": QUICK_ROWS} if settings.quick else size))


def stored(name: str) -> Source:
    def load(settings: Settings) -> workloads.Data:
        if settings.data is None or not (settings.data / f"{name}.npz").exists():
            raise MissingDataError(f"needs {name}.npz in the --data folder")
        X, y = workloads.real(name, settings.data)
        # A stride, because some files are sorted by class.
        stride = math.ceil(len(y) / QUICK_ROWS) if settings.quick else 1
        return X[::stride].copy(), y[::stride].copy()

    return load


def timed(
    target: float | None,
    source: Source,
    task: Callable[..., tasks.Task],
    *,
    transformed: bool = False,
    **options: Any,
) -> Row:
    def make_task(settings: Settings) -> Callable[[], tasks.Task]:
        return partial(task, *source(settings), **options)

    return Row(
        target,
        lambda settings: measure(make_task(settings), settings),
        recipe=lambda settings: partial(tasks.call_of, make_task(settings)),
        transformed=transformed,
    )


def under_transformation(task: Callable[..., tasks.Task], **options: Any) -> Row:
    """A row with no peer, for the comparison with a baseline."""
    source = generated(workloads.study, n=5_000, d=50)
    return timed(None, source, task, transformed=True, l2=1e-3, **options)


def accelerated(
    task: Callable[..., tasks.Task], *, full: dict[str, int], quick: dict[str, int]
) -> Row:
    """A row beside the peers that can share jaxlogit's device; `task` takes the sizes."""

    def run(settings: Settings) -> Measurement:
        return measure(partial(_on_device, task, quick if settings.quick else full), settings)

    return Row(None, run, for_accelerators=True)


# These have names so that they pickle.
def _on_device(task: Callable[..., tasks.Task], sizes: dict[str, int]) -> tasks.Task:
    return replace(task(**sizes), peers=[TORCH, OPTAX])


def _table(n: int) -> tasks.Task:
    return tasks.binary(*workloads.table(n), l2=1e-5)


def _embeddings(n: int, d: int, k: int) -> tasks.Task:
    return tasks.softmax(*workloads.embeddings(n, d, k), l2=1e-3)


def _sweep(n: int, lanes: int) -> tasks.Task:
    return tasks.l2_path(*workloads.study(n), n_penalties=lanes)


def measure_probe(settings: Settings, path: bool) -> Measurement:
    size = (20_000, 256, 100) if jax.default_backend() == "cpu" else (1_280_000, 768, 1_000)
    size = (QUICK_ROWS, 32, 10) if settings.quick else size
    return measure(partial(probe.task, *size, path), settings)


def default_rows(backend: str) -> list[str]:
    return [name for name, row in ROWS.items() if backend != "cpu" or not row.for_accelerators]


ROWS = {
    "table": timed(5, generated(workloads.table), tasks.binary, l2=1e-5),
    "flights": timed(5, stored("flights"), tasks.binary, l2=1e-5),
    "adult": timed(1.5, stored("adult"), tasks.binary, l2=1e-4),
    "embeddings": timed(27, generated(workloads.embeddings), tasks.softmax, l2=1e-3),
    "mnist5k-softmax": timed(1.5, stored("mnist5k"), tasks.softmax, l2=1e-3),
    "mnist5k-one-vs-all": timed(1.5, stored("mnist5k"), tasks.one_vs_all, l2=1e-3),
    "letter": timed(1.5, stored("letter"), tasks.softmax, l2=1e-4),
    "covtype15k": timed(1.5, stored("covtype15k"), tasks.softmax, l2=1e-4),
    "narrow-tall": timed(1.5, generated(workloads.narrow, n=250_000, d=8), tasks.binary, l2=1e-5),
    "narrow": timed(1.5, generated(workloads.narrow, n=30_000, d=32), tasks.binary, l2=1e-4),
    "narrow-softmax": timed(
        1.5, generated(workloads.narrow, n=50_000, d=10, k=5), tasks.softmax, l2=1e-4
    ),
    "saheart-sized": timed(1.5, lambda _: workloads.clinic(), tasks.binary, l2=0.0),
    # These include tracing, which no peer needs, so their targets ask only to keep up.
    "startup": Row(1 / 1.3, measure_startup),
    "many-shapes": Row(1 / 2, measure_many_shapes),
    "grid-search": Row(1, measure_grid_search),
    "six-models": Row(None, measure_six_models),
    "six-formulas": Row(1 / 1.5, partial(measure_six_models, by_formula=True)),
    "study-cv": timed(12, generated(workloads.study), tasks.cross_validation, n_folds=5),
    "study-vmap": timed(1 / 6, generated(workloads.study), tasks.penalty_vmap, transformed=True),
    "study-jit-vmap": timed(
        1.5,
        generated(workloads.study, n=2_000, d=20),
        tasks.jitted_vmap,
        transformed=True,
        n_penalties=8,
    ),
    "study-cv-by-hand": timed(
        1 / 1.3,
        generated(workloads.study),
        tasks.by_hand,
        transformed=True,
        sweep=tasks.cross_validation,
        n_folds=5,
    ),
    "study-bootstrap-by-hand": timed(
        1 / 1.3,
        generated(workloads.study, n=2_000, d=20),
        tasks.by_hand,
        transformed=True,
        sweep=tasks.bootstrap,
        l2=1e-4,
        n_resamples=1_000,
    ),
    "study-jit": under_transformation(tasks.jitted),
    "study-grad": under_transformation(tasks.penalty_gradient, jit=False),
    "study-jit-grad": under_transformation(tasks.penalty_gradient, jit=True),
    "study-bootstrap": timed(
        30, generated(workloads.study, n=2_000, d=20), tasks.bootstrap, l2=1e-4, n_resamples=1_000
    ),
    "per-variable": Row(
        10,
        measure_per_variable,
        recipe=lambda settings: partial(per_variable_call, settings),
        transformed=True,
    ),
    "screening": Row(1 / 2, measure_screening),
    "wide-path": timed(0.5, generated(workloads.wide), tasks.l1_path),
    "wider-path": timed(
        0.5, generated(workloads.wide, n=2_000, d=25_000), tasks.l1_path, peers=(GLMNET, ADELIE)
    ),
    "leukemia-path": timed(0.5, stored("leukemia"), tasks.l1_path),
    "group-path": replace(
        timed(None, generated(workloads.wide, n=1_000, d=500), groups.task), recipe=None
    ),
    "wide-group-path": replace(
        timed(None, generated(workloads.wide, n=200, d=2_000), groups.task), recipe=None
    ),
    "matched": Row(5, measure_matched),
    "text": timed(1.5, generated(workloads.text), tasks.sparse, l2=1e-5),
    "reuters_r8": timed(1.5, stored("reuters_r8"), tasks.sparse, l2=1e-5),
    # With no recipe, since a baseline may have no such design.
    "sales": replace(timed(2, generated(workloads.sales), tasks.categorical, l2=1e-5), recipe=None),
    "probe": Row(None, partial(measure_probe, path=False)),
    "table-growth": Row(1 / 12, measure_growth),
    "table-stream": Row(None, measure_stream),
    "table-large": accelerated(_table, full={"n": 10_000_000}, quick={"n": QUICK_ROWS}),
    "embeddings-large": accelerated(
        _embeddings,
        full={"n": 500_000, "d": 1_024, "k": 100},
        quick={"n": QUICK_ROWS, "d": 64, "k": 10},
    ),
    "probe-path": Row(None, partial(measure_probe, path=True), for_accelerators=True),
    "study-sweep": accelerated(
        _sweep, full={"n": 20_000, "lanes": 1_000}, quick={"n": QUICK_ROWS, "lanes": 8}
    ),
}


SHORT_ROWS = [
    *("flights", "adult", "letter", "mnist5k-softmax", "narrow-tall", "text"),
    *("study-bootstrap", "study-jit-vmap", "leukemia-path"),
]
"""One of each kind of work, less those on which a peer takes minutes to tune."""
