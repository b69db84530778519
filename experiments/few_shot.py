"""An embedding learnt through the fit on ragged episodes, by implicit and unrolled gradients."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save

WAYS, SHOTS, FEATURES, USEFUL, WIDTH = 5, 4, 16, 4, 6
L2, RATE, INNER_STEPS, PADDING = 0.05, 0.3, 5, -100
STEP_COUNTS = 2 ** np.arange(10)


class Episode(NamedTuple):
    """Of 2 to `WAYS` classes, with 1 to `SHOTS` examples each. The other rows are padding."""

    support: Array
    labels: Array
    queries: Array
    answers: Array


def episodes(seed: int, *shape: int) -> Episode:
    """Classes differ along a few hidden directions, and the others hold only noise."""
    rng, classes = np.random.default_rng(seed), np.arange(WAYS).repeat(SHOTS)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(FEATURES, FEATURES)))[0]
    centres = rng.normal(size=(*shape, WAYS, FEATURES)) * (np.arange(FEATURES) < USEFUL)
    noise = np.where(np.arange(FEATURES) < USEFUL, 0.4, 1) * rng.normal(
        size=(2, *shape, len(classes), FEATURES)
    )
    support, queries = (centres[..., classes, :] + noise) @ rotation
    occurs = classes < rng.integers(2, WAYS + 1, (*shape, 1))
    shown = (
        np.arange(len(classes)) % SHOTS < rng.integers(1, SHOTS + 1, (*shape, WAYS))[..., classes]
    )
    labels, answers = (np.where(kept, classes, PADDING) for kept in (occurs & shown, occurs))
    return Episode(*map(jnp.asarray, (support, labels, queries, answers)))


def query_loss(embedding: Array, batch: Episode, **how: Any) -> Array:
    def one(episode: Episode) -> Array:
        support, labels, queries, answers = episode
        head = jl.fit(
            support @ embedding, labels, model=jl.Softmax(WAYS), l2=L2, weights=labels >= 0, **how
        )
        return jl.nll(head.params, queries @ embedding, answers, weights=answers >= 0)

    return jax.vmap(one)(batch).mean()


def unrolled(rate: Any, steps: int) -> dict[str, Any]:
    return {
        "solver": jl.GradientDescent(rate),
        "tol": 0,
        "max_iter": steps,
        "derivative": "unrolled",
    }


@partial(jax.jit, static_argnames="implicit")
def learn(start: Array, batches: Episode, implicit: bool) -> tuple[Array, Array, Array]:
    """Each batch's loss before it is learnt from, the last inner rate, and the first gradient."""
    adam = optax.adam(0.03)

    def loss(learnt: tuple[Array, Array], batch: Episode) -> Array:
        return query_loss(
            learnt[0], batch, **({} if implicit else unrolled(jnp.exp(learnt[1]), INNER_STEPS))
        )

    def step(carried: tuple, batch: Episode) -> tuple[tuple, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(loss)(carried[0], batch)
        updates, state = adam.update(gradient, carried[1])
        return (optax.apply_updates(carried[0], updates), state), (value, gradient[0])

    first = start, jnp.log(RATE)
    ((_, log_rate), _), (losses, gradients) = jax.lax.scan(step, (first, adam.init(first)), batches)
    return losses, jnp.exp(log_rate), gradients[0]


@jax.jit
def unrolled_gradients(embedding: Array, batch: Episode) -> Array:
    """After each of the `STEP_COUNTS`, in one program: a schedule stops each lane at its own."""

    def gradient(count: Array) -> Array:
        how = unrolled(lambda step: jnp.where(step < count, RATE, 0), int(STEP_COUNTS[-1]))
        return jax.grad(query_loss)(embedding, batch, **how)

    return jax.vmap(gradient)(jnp.asarray(STEP_COUNTS))


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, np.ndarray]:
    start = jax.random.normal(jax.random.key(0), (FEATURES, WIDTH)) / FEATURES**0.5
    batches = episodes(1, 60 if quick else 200, 8 if quick else 32)
    (by_optimum, _, exact), (by_steps, rate, _) = (
        learn(start, batches, kind) for kind in (True, False)
    )
    gradients = unrolled_gradients(start, jax.tree.map(lambda a: a[0], batches))
    errors = np.linalg.norm(gradients - exact, axis=(1, 2)) / np.linalg.norm(exact)

    figure = new_figure(10, 3.9)
    left, right = figure.subplots(1, 2)
    for name, losses in [
        ("implicit, of the optimum", by_optimum),
        (f"unrolled, of {INNER_STEPS} steps", by_steps),
    ]:
        print(f"{name}: query loss {losses[0]:.2f} at first, {losses[-20:].mean():.2f} at last")
        left.plot(losses, label=name, lw=1)
    print(f"the inner rate went from {RATE} to {rate:.2f}")
    print(
        ", ".join(
            f"{count} steps: {error:.1%}" for count, error in zip(STEP_COUNTS, errors, strict=True)
        )
    )
    left.set(
        title="Learning the embedding", xlabel="step of Adam", ylabel="log loss on new queries"
    )
    left.legend(fontsize="small")
    right.loglog(STEP_COUNTS, errors, "o-")
    right.set(
        title="The unrolled gradient against the implicit one",
        xlabel="inner steps",
        ylabel="relative difference",
    )
    save(figure, out, "few_shot")
    return {"losses": np.stack([by_optimum, by_steps]), "rate": np.asarray(rate), "errors": errors}


if __name__ == "__main__":
    command_line(main)
