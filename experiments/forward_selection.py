"""Forward feature selection, each round one `vmap` over subsets, against L1 and L2 penalties."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from experiments.feature_penalties import FEATURES, GRID, SIZES
from experiments.simulated import Rows, simulate

# The two have the same norm, so the best possible loss is the same.
TRUTHS = {
    "3 strong features": np.where(np.arange(FEATURES) < 3, 2 / np.sqrt(3), 0),
    f"{FEATURES} weak features": np.full(FEATURES, 2 / np.sqrt(FEATURES)),
}


@jax.jit
def fit_subsets(subsets: Array, train: Rows) -> jl.Result:
    """One fit for each row of booleans. Bounds of zero drop a feature and keep the shapes."""
    reaches = jnp.where(subsets, jnp.inf, 0)
    return jax.vmap(lambda reach: jl.fit(*train, bounds=(-reach, reach)))(reaches)


def select_forward(train: Rows) -> jl.Params:
    """A batch of models of 1, 2, ... features. Each adds the one that most lowers the loss."""
    chosen, models = np.zeros(FEATURES, bool), []
    for _ in range(FEATURES):
        # Features already chosen keep their lane, so that every round runs the same program.
        fits = jax.device_get(fit_subsets(chosen | np.eye(FEATURES, dtype=bool), train))
        if not fits.converged.all():
            raise RuntimeError(f"A subset's fit did not converge. The statuses are {fits.status}.")
        best = np.where(chosen, np.inf, fits.loss).argmin()
        chosen[best] = True
        models.append(fits[best].params)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *models)


def compare(seed: int, truth: np.ndarray) -> dict[str, tuple[float, int]]:
    """Each method's test loss and number of features, where its validation loss is least."""
    train, validation, test = simulate(seed, truth, *SIZES)
    candidates = {
        "forward": select_forward(train),
        "L1": jl.path(*train, l1=GRID).params,
        "L2": jl.path(*train, l2=GRID).params,
    }
    outcomes = {}
    for name, params in candidates.items():
        best = np.argmin(np.asarray(jl.nll(params, *validation)))
        loss = np.asarray(jl.nll(params, *test))[best]
        outcomes[name] = (float(loss), int(np.count_nonzero(np.asarray(params.coef)[best])))
    return outcomes


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, dict[str, np.ndarray]]:
    figure = new_figure(9, 4)
    figures = {}
    print(f"{'truth':20}{'method':9}{'test log loss':>16}{'features':>10}{'wins':>6}")
    for ax, (title, truth) in zip(figure.subplots(1, 2, sharey=True), TRUTHS.items(), strict=True):
        runs = [compare(seed, truth) for seed in range(3 if quick else 30)]
        losses, sizes = np.array([list(run.values()) for run in runs]).T
        means, kept = losses.mean(axis=1), sizes.mean(axis=1)
        errors = losses.std(axis=1, ddof=1) / np.sqrt(len(runs))
        labels = []
        for i, method in enumerate(runs[0]):
            wins = (losses.argmin(axis=0) == i).sum()
            print(f"{title:20}{method:9}{means[i]:8.3f} ± {errors[i]:.3f}{kept[i]:10.1f}{wins:6}")
            labels.append(f"{method}\n{kept[i]:.1f} features")
        figures[title] = dict(zip(runs[0], np.column_stack([means, kept]), strict=True))
        ax.plot(losses, color="0.75", linewidth=0.7)[0].set_label("one data set")
        ax.plot(means, "o-", color="C3", label=f"mean of {len(runs)} data sets")
        ax.set(title=f"The truth has {title}", xticks=range(3), xticklabels=labels)
        ax.set(ylabel="test log loss", xlim=(-0.3, 2.3))
        ax.label_outer()
    figure.axes[0].legend(fontsize="small", loc="upper left")
    save(figure, out, "forward_selection")
    return figures


if __name__ == "__main__":
    command_line(main)
