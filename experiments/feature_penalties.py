"""One penalty for each feature, tuned by gradient descent through the fit, against grid search."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from experiments.simulated import Rows, simulate

FEATURES = 30
TRUE_COEF = np.concatenate([[2, -1.5, 1, -1, 0.5], np.zeros(FEATURES - 5)])
SIZES = (200, 200, 5000)  # training, validation and test rows
GRID = np.logspace(0, -3.5, 29)
STEPS = 100


@jax.jit
def descend(start: Array, train: Rows, validation: Rows) -> tuple[Array, jl.Result]:
    """The penalties at each step of Adam on the validation loss, and the fit at each."""
    adam = optax.adam(0.1)

    # Steps in the logarithm keep a penalty positive, and suit penalties of any size.
    def validation_loss(log_l2: Array) -> tuple[Array, jl.Result]:
        result = jl.fit(*train, l2=jnp.exp(log_l2))
        return jl.nll(result.params, *validation), result

    def step(carry: tuple, _: None) -> tuple[tuple, tuple[Array, jl.Result]]:
        log_l2, state = carry
        gradient, result = jax.grad(validation_loss, has_aux=True)(log_l2)
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(log_l2, updates), state), (jnp.exp(log_l2), result)

    log_l2 = jnp.full(train.X.shape[1], jnp.log(start))
    return jax.lax.scan(step, (log_l2, adam.init(log_l2)), length=STEPS + 1)[1]


def tune(seed: int) -> dict[str, np.ndarray]:
    """Each step's penalties and losses on one data set. Step 0 is the grid's choice."""
    train, validation, test = simulate(seed, TRUE_COEF, *SIZES)
    start = GRID[jl.nll(jl.path(*train, l2=GRID).params, *validation).argmin()]
    penalties, fits = descend(start, train, validation)
    if not fits.converged.all():
        raise RuntimeError(f"A fit did not converge. The statuses are {fits.status}.")
    lasso = jl.path(*train, l1=GRID).params
    lasso_losses = np.array([jl.nll(lasso, *rows) for rows in (validation, test)])
    return {
        "lasso": lasso_losses[:, lasso_losses[0].argmin()],
        "l2": np.asarray(penalties),
        "validation": np.asarray(jl.nll(fits.params, *validation)),
        "test": np.asarray(jl.nll(fits.params, *test)),
    }


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, np.ndarray]:
    runs = [tune(seed) for seed in range(3 if quick else 20)]
    figures = {name: np.stack([run[name] for run in runs]) for name in runs[0]}
    validation, test = figures["validation"].mean(axis=0), figures["test"].mean(axis=0)
    lasso = figures["lasso"].mean(axis=0)

    print(f"mean log loss over {len(runs)} data sets")
    print(f"{'':32}{'validation':>11}{'test':>8}")
    for name, means in [
        ("one l2, by grid search", (validation[0], test[0])),
        ("one l1, by grid search", lasso),
        ("an l2 a feature, by descent", (validation[-1], test[-1])),
    ]:
        print(f"{name:32}{means[0]:11.3f}{means[1]:8.3f}")
    for name, rival in [("l2", figures["test"][:, 0]), ("l1", figures["lasso"][:, 1])]:
        wins = (figures["test"][:, -1] < rival).sum()
        print(f"on the test rows, descent beats the {name} grid on {wins} of {len(runs)} data sets")
    print(f"the mean test loss is least at step {test.argmin()}: {test.min():.3f}")

    figure = new_figure(10, 3.9)
    losses, paths = figure.subplots(1, 2)
    losses.axhline(test[0], color="C0", linestyle="--", label="test: one l2, by grid search")
    losses.axhline(lasso[1], color="C0", linestyle=":", label="test: one l1, by grid search")
    losses.plot(test, color="C0", label="test: an l2 for each feature")
    losses.plot(validation, color="C1", label="validation: an l2 for each feature")
    losses.set(title=f"Mean of {len(runs)} data sets", xlabel="step of Adam", ylabel="log loss")
    losses.legend(fontsize="small", loc="lower right", bbox_to_anchor=(1, 0.1))
    for name, color, shown in [("noise", "0.7", TRUE_COEF == 0), ("signal", "C3", TRUE_COEF != 0)]:
        lines = paths.semilogy(runs[0]["l2"][:, shown], color=color, linewidth=1)
        lines[0].set_label(f"{shown.sum()} features of {name}")
    paths.set(title="The first data set", xlabel="step of Adam", ylabel="penalty, l2")
    paths.legend(fontsize="small", loc="upper left")
    save(figure, out, "feature_penalties")
    return figures


if __name__ == "__main__":
    command_line(main)
