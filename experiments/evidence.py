"""The evidence against cross-validation, as ways to pick the penalty on breast cancer data."""

import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save

GRID = np.logspace(0, -5, 21)
TRAINING_ROWS, FOLDS, STEPS = 150, 5, 40
# A deviation of 3. Under a flat prior, the evidence of separable rows would rise without end.
PRIOR = 1 / (TRAINING_ROWS * 3**2)


def posterior(l2: Array, X: Array, y: Array) -> jl.Laplace:
    params = jl.fit(X, y, l2=l2, intercept_l2=PRIOR).params
    return jl.laplace(params, X, y, l2=l2, intercept_l2=PRIOR)


def log_evidence(l2: Array, X: Array, y: Array) -> Array:
    return posterior(l2, X, y).log_evidence


@jax.jit
def by_cross_validation(X: Array, y: Array) -> Array:
    return jnp.asarray(GRID)[jl.cross_validate(X, y, l2=GRID, intercept_l2=PRIOR, folds=FOLDS).best]


@jax.jit
def by_evidence(X: Array, y: Array) -> Array:
    grid = jnp.asarray(GRID)
    return grid[jax.vmap(log_evidence, (0, None, None))(grid, X, y).argmax()]


@jax.jit
def by_evidence_for_each_feature(X: Array, y: Array) -> Array:
    adam = optax.adam(0.1)

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        log_l2, state = carry
        gradient = jax.grad(lambda log_l2: -log_evidence(jnp.exp(log_l2), X, y))(log_l2)
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(log_l2, updates), state), None

    start = jnp.full(X.shape[1], jnp.log(0.01))
    return jnp.exp(jax.lax.scan(step, (start, adam.init(start)), length=STEPS)[0][0])


METHODS: dict[str, Callable[[Array, Array], Array]] = {
    f"{FOLDS}-fold cross-validation": by_cross_validation,
    "evidence": by_evidence,
    "evidence, an l2 a feature": by_evidence_for_each_feature,
}


def compare(seed: int) -> np.ndarray:
    """For each method: its seconds, and the held-out log loss of the mode and of the posterior."""
    X, y = load_breast_cancer(return_X_y=True)
    X, test, y, labels = train_test_split(
        X, y, train_size=TRAINING_ROWS, stratify=y, random_state=seed
    )
    X, test = ((rows - X.mean(axis=0)) / X.std(axis=0) for rows in (X, test))
    figures = []
    for choose in METHODS.values():
        start = time.perf_counter()
        l2 = choose(X, y).block_until_ready()
        seconds = time.perf_counter() - start
        found = posterior(l2, X, y)
        averaged = found.predict_proba(test)
        losses = jl.nll(found.params, test, labels), jl.metrics.log_loss(labels, averaged)
        figures.append([seconds, *map(float, losses)])
    return np.array(figures)


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, np.ndarray]:
    runs = np.stack([compare(seed) for seed in range(4 if quick else 30)])
    seconds, modes, posteriors = runs.transpose(2, 0, 1)
    compiled = np.median(seconds, axis=0)
    print(f"mean held-out log loss over {len(runs)} splits")
    print(f"{'':28}{'mode':>7}{'posterior':>11}{'compiled':>10}{'first':>8}")
    for i, name in enumerate(METHODS):
        times = f"{1e3 * compiled[i]:7.0f} ms{seconds[0, i]:6.0f} s"
        print(f"{name:28}{modes[:, i].mean():7.3f}{posteriors[:, i].mean():11.3f}{times}")

    figure = new_figure(10, 3.2)
    losses, times = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    places = np.arange(len(METHODS))
    for shift, name, values in [(-0.15, "the mode", modes), (0.15, "the posterior", posteriors)]:
        heights = np.broadcast_to(places + shift, values.shape)
        losses.plot(values.ravel(), heights.ravel(), ".", alpha=0.5, label=f"predicted by {name}")
        losses.plot(values.mean(axis=0), places + shift, "k|", markersize=14)
    losses.set(title=f"{len(runs)} splits, and their mean", xlabel="held-out log loss")
    losses.set_yticks(places, list(METHODS))
    losses.invert_yaxis()
    losses.legend(fontsize="small")
    times.barh(places, 1e3 * compiled, 0.5, color="0.6")
    times.set(title="Time to choose, once compiled", xlabel="ms")
    save(figure, out, "evidence")
    return {"mode": modes, "posterior": posteriors}


if __name__ == "__main__":
    command_line(main)
