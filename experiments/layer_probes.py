"""Linear probes of every layer of a small network, over penalties and seeds, in one `vmap`."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from experiments.simulated import Rows

ARMS, WIDTH, DEPTH, ROWS = 3, 24, 4, 600
PENALTIES = np.logspace(-4, 0, 5)


def spirals(seed: int) -> Rows:
    """Padded to the network's width, so that the input is one more layer."""
    rng = np.random.default_rng(seed)
    arm, radius = rng.integers(ARMS, size=ROWS), rng.uniform(0.3, 2, ROWS)
    angle = 2 * np.pi * arm / ARMS + 4 * radius + rng.normal(0, 0.25, ROWS)
    points = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return Rows(np.pad(points, ((0, 0), (0, WIDTH - 2))), arm)


def activations(layers: tuple[Array, Array], X: Any) -> Array:
    """`(DEPTH + 1, rows, WIDTH)`."""

    def layer(h: Array, weights: tuple[Array, Array]) -> tuple[Array, Array]:
        h = jnp.tanh(h @ weights[0] + weights[1])
        return h, h

    return jnp.concatenate([X[None], jax.lax.scan(layer, X, layers)[1]])


def before_and_after(key: Array, rows: Rows) -> tuple[Array, Array]:
    """A network's layers as drawn and as trained, along a new first axis."""
    drawn = jax.random.normal(key, (DEPTH, WIDTH, WIDTH)) / WIDTH**0.5, jnp.zeros((DEPTH, WIDTH))
    head, adam = (
        jl.Params(jnp.zeros((WIDTH, ARMS)), jnp.zeros(ARMS), jl.Softmax(ARMS)),
        optax.adam(0.01),
    )

    def step(carried: tuple, _: None) -> tuple[tuple, None]:
        network, state = carried
        gradient = jax.grad(lambda net: jl.nll(net[1], activations(net[0], rows.X)[-1], rows.y))(
            network
        )
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(network, updates), state), None

    trained = jax.lax.scan(step, ((drawn, head), adam.init((drawn, head))), length=400)[0][0][0]
    return jax.tree.map(lambda *both: jnp.stack(both), drawn, trained)


@jax.jit
def probe_all(keys: Array, train: Rows, test: Rows) -> tuple[Array, Array]:
    """Each probe's test accuracy and whether it converged: `(seed, trained, layer, penalty)`."""
    networks = jax.vmap(before_and_after, (0, None))(keys, train)
    each_network = jax.vmap(jax.vmap(activations, (0, None)), (0, None))
    seen, unseen = (
        each_network(networks, rows.X).reshape(-1, ROWS, WIDTH) for rows in (train, test)
    )

    def probe(seen: Array, unseen: Array) -> tuple[Array, Array]:
        fits = jl.path(seen, train.y, model=jl.Softmax(ARMS), l2=PENALTIES)
        return (jl.predict(fits.params, unseen) == test.y).mean(axis=1), fits.converged

    return jax.tree.map(
        lambda a: a.reshape(len(keys), 2, DEPTH + 1, -1), jax.vmap(probe)(seen, unseen)
    )


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, np.ndarray]:
    keys = jax.random.split(jax.random.key(0), 2 if quick else 8)
    accuracy, converged = map(np.asarray, probe_all(keys, spirals(0), spirals(1)))
    print(f"{converged.sum()} of {converged.size} probes converged")
    figure = new_figure(10, 3.9)
    axes = figure.subplots(1, 2, sharey=True)
    for ax, name, found in zip(axes, ["As drawn", "Trained"], accuracy.swapaxes(0, 1), strict=True):
        print(
            f"{name}: accuracy by layer at l2={PENALTIES[0]:g}: "
            f"{found[..., 0].mean(axis=0).round(2)}"
        )
        for l2, by_seed in zip(PENALTIES, np.moveaxis(found, -1, 0), strict=True):
            ax.plot(by_seed.mean(axis=0), ".-", label=f"l2 = {l2:g}")
            ax.fill_between(range(DEPTH + 1), by_seed.min(axis=0), by_seed.max(axis=0), alpha=0.15)
        ax.set(
            title=f"{name}: {len(keys)} networks",
            xlabel="layer; 0 is the input",
            xticks=range(DEPTH + 1),
        )
    axes[0].set_ylabel("test accuracy of the probe")
    axes[0].legend(fontsize="small")
    save(figure, out, "layer_probes")
    return {"accuracy": accuracy, "converged": converged}


if __name__ == "__main__":
    command_line(main)
