"""jaxlogit's main job on two data sets that scikit-learn ships: `make demo`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import jaxlogit as jl

L2 = 1e-2
HEADER = (
    f"{'':34}{'status':>10}{'steps':>7}{'objective':>11}"
    f"{'accuracy':>10}{'log loss':>10}{'first call':>12}{'second call':>13}"
)


class Split(NamedTuple):
    X: jax.Array
    y: jax.Array
    X_test: jax.Array
    y_test: jax.Array


class Outcome(NamedTuple):
    """One line of the printed table; accuracy and log loss are on held-out rows."""

    label: str
    status: jl.Status
    steps: int
    objective: float
    accuracy: float
    log_loss: float
    first_seconds: float
    second_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.label:34}{self.status.name:>10}{self.steps:7d}{self.objective:11.6f}"
            f"{self.accuracy:10.3f}{self.log_loss:10.4f}"
            f"{self.first_seconds:10.2f} s{1e3 * self.second_seconds:10.1f} ms"
        )


def load_split(loader: Callable[..., Any]) -> Split:
    """Holds out a quarter of the rows, and scales the columns by the training rows."""
    X, y = loader(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    scale = StandardScaler().fit(X).transform
    return Split(*map(jnp.asarray, (scale(X), y, scale(X_test), y_test)))


def time_twice(fit: Callable[[], jl.Result]) -> tuple[jl.Result, list[float]]:
    """The result, and the seconds of the first call and of the second."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(fit())
        seconds.append(time.perf_counter() - start)
    return result, seconds


def score(label: str, data: Split, result: jl.Result, seconds: list[float]) -> Outcome:
    return Outcome(
        label,
        jl.Status(int(result.status)),
        int(result.n_iter),
        float(result.loss),
        float(jnp.mean(jl.predict(result.params, data.X_test) == data.y_test)),
        float(jl.nll(result.params, data.X_test, data.y_test)),
        *seconds,
    )


def fit_once(label: str, data: Split, **options: Any) -> Outcome:
    return score(label, data, *time_twice(partial(jl.fit, data.X, data.y, l2=L2, **options)))


def sweep_penalty(data: Split, size: int = 32) -> Outcome:
    """Fits a grid of penalties in one `vmap`, and chooses on rows set aside from training."""
    grid = jnp.logspace(0, -4, size)
    trains = jnp.arange(len(data.y)) % 4 != 0
    sweep = jax.jit(jax.vmap(lambda l2: jl.fit(data.X, data.y, l2=l2, weights=trains)))
    fits, seconds = time_twice(partial(sweep, grid))
    best = int(jnp.argmin(jl.nll(fits.params, data.X[~trains], data.y[~trains])))
    return score(f"{size} penalties, best l2={grid[best]:.2g}", data, fits[best], seconds)


def binary_fits() -> Iterator[Outcome]:
    cancer = load_split(load_breast_cancer)
    yield fit_once("default solver", cancer)
    yield fit_once("Newton", cancer, solver=jl.Newton())
    yield fit_once("optax.adam", cancer, solver=optax.adam(0.05), max_iter=2000)
    yield sweep_penalty(cancer)


def multiclass_fits() -> Iterator[Outcome]:
    digits = load_split(load_digits)
    yield fit_once("softmax", digits, model=jl.Softmax(10))
    yield fit_once("one-vs-all (losses sum 10 fits)", digits, model=jl.OneVsAll(10))


def main() -> None:
    print(f"l2={L2}. Accuracy and log loss are on held-out rows.")
    print("A plain call starts in NumPy, and compiles what repays it. The sweep compiles at once.")
    for title, outcomes in (("Breast cancer", binary_fits()), ("Digits", multiclass_fits())):
        print(f"\n{title}{HEADER[len(title) :]}")
        for outcome in outcomes:
            print(outcome, flush=True)


if __name__ == "__main__":
    main()
