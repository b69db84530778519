"""Gradient descent at every pair of a penalty and a learning rate, as one nested `vmap`."""

from pathlib import Path

import jax
import numpy as np
from jax.typing import ArrayLike
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from experiments.simulated import Rows, simulate

PENALTIES = np.logspace(-4, 0, 17)
RATES = np.logspace(-2, 2, 17)
MAX_ITER = 300
FAILURE_COLORS = {"out of steps": "0.85", "diverged": "0.35"}


def split() -> list[Rows]:
    """Few enough training rows that a fit without a penalty overfits."""
    return simulate(0, np.linspace(-0.6, 0.6, 40), 150, 2000)


@jax.jit
def sweep(train: Rows) -> jl.Result:
    """A `Result` with axes (rate, penalty)."""

    def fit(rate: ArrayLike, l2: ArrayLike) -> jl.Result:
        return jl.fit(*train, l2=l2, solver=jl.GradientDescent(rate), max_iter=MAX_ITER)

    return jax.vmap(jax.vmap(fit, (None, 0)), (0, None))(RATES, PENALTIES)


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, np.ndarray]:
    """The whole grid is small enough to be its own quick form."""
    train, validation = split()
    fits = sweep(train)
    status, steps = np.asarray(fits.status), np.asarray(fits.n_iter)
    solved, diverged = status == jl.Status.CONVERGED, status == jl.Status.DIVERGED
    losses = np.where(diverged, np.nan, jl.nll(fits.params, *validation))

    print(", ".join(f"{(status == s).sum()} {jl.Status(s).name}" for s in np.unique(status)))
    figure = new_figure(10.5, 4.4)
    left, right = figure.subplots(1, 2, sharey=True)
    out_of_steps, gave_up = FAILURE_COLORS.values()
    for ax in (left, right):
        ax.set(xscale="log", yscale="log", xlabel="penalty, l2", facecolor=gave_up)
    # Edges halfway between the values on a log scale, so that each cell is centred on its own.
    edges = [np.append(v, v[-1] * v[1] / v[0]) * np.sqrt(v[0] / v[1]) for v in (PENALTIES, RATES)]
    left.pcolormesh(*edges, np.where(diverged, np.nan, 0), cmap=ListedColormap([out_of_steps]))
    cells = left.pcolormesh(*edges, np.where(solved, steps, np.nan), norm="log", vmax=MAX_ITER)
    figure.colorbar(cells, ticks=[10, 30, 100, 300], format="%d").minorticks_off()
    left.set(title="Steps to solve the problem", ylabel="learning rate")
    cells = right.pcolormesh(*edges, losses, vmax=0.8)
    figure.colorbar(cells, label="log loss", extend="max")
    right.set(title=f"Validation loss after at most {MAX_ITER} steps")

    choices = [
        ("best solved fit", "*", np.where(solved, losses, np.nan)),
        ("best fit at the weakest penalty", "o", losses[:, :1]),
    ]
    marks = [Patch(color=color, label=name) for name, color in FAILURE_COLORS.items()]
    for name, marker, candidates in choices:
        i, j = np.unravel_index(np.nanargmin(candidates), candidates.shape)
        print(f"{name}: log loss {losses[i, j]:.3f} at l2 {PENALTIES[j]:.2g}, rate {RATES[i]:.2g}")
        marks += right.plot(PENALTIES[j], RATES[i], marker, color="w", mec="k", ms=10, label=name)
    figure.legend(handles=marks, loc="outside lower center", ncols=4, frameon=False)
    save(figure, out, "rate_grid")
    return {"status": status, "steps": steps, "validation": losses}


if __name__ == "__main__":
    command_line(main)
