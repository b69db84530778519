"""Do 95% intervals cover? Thousands of simulated data sets, fitted in one `vmap`."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save

TRUTH = {"intercept": -0.5, "normal": 0.8, "dummy": -0.6, "no effect": 0.0}
ROWS = 500
SHOWN = 100


def simulate(n_sets: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_sets, ROWS, 3), np.float32)
    X[..., 1] = X[..., 1] > 0
    intercept, *coef = TRUTH.values()
    return X, X @ coef + intercept + rng.logistic(size=(n_sets, ROWS)) > 0


def draw_intervals(ax: Axes, tables: jl.Inference, covers: np.ndarray) -> None:
    lower, upper = (np.asarray(end)[:SHOWN, 1] for end in (tables.lower, tables.upper))
    for hit, color, label in [(True, "C0", "covers"), (False, "C3", "misses")]:
        sets = np.flatnonzero(covers[:SHOWN, 1] == hit)
        ax.vlines(sets + 1, lower[sets], upper[sets], color, label=f"{label} ({len(sets)})")
    ax.axhline(TRUTH["normal"], color="k", linewidth=1, label="true value")
    ax.set(xlabel="data set", ylabel="95% interval for the normal feature", ylim=(0.1, 1.5))
    ax.set_title(f"The first {SHOWN} intervals")
    ax.legend(loc="lower center", ncols=3)


def draw_coverage(ax: Axes, coverage: dict[str, float], n_sets: int) -> None:
    chance = 196 * np.sqrt(0.95 * 0.05 / n_sets)
    ax.axhspan(95 - chance, 95 + chance, color="0.9", label="by chance, 19 times in 20")
    ax.axhline(95, color="k", linewidth=1)
    ax.plot(list(coverage), 100 * np.array(list(coverage.values())), "o")
    ax.set(xlabel="coefficient", ylabel="intervals that cover, %", xlim=(-0.5, 3.5), ylim=(92, 98))
    ax.set_title(f"All {n_sets:,} data sets")
    ax.legend(loc="lower center")


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, float]:
    n_sets = 2_000 if quick else 10_000
    tables = jax.vmap(jl.infer)(*simulate(n_sets))
    truth = np.array(list(TRUTH.values()))
    covers = np.asarray((tables.lower <= truth) & (truth <= tables.upper))
    coverage = dict(zip(TRUTH, covers.mean(axis=0).tolist(), strict=True))

    print(f"{int(tables.result.converged.sum()):,} of {n_sets:,} fits converged")
    for name, share in coverage.items():
        print(f"{name:12}{share:8.2%}")
    figure = new_figure(10, 4)
    intervals, summary = figure.subplots(1, 2, width_ratios=[3, 2])
    draw_intervals(intervals, tables, covers)
    draw_coverage(summary, coverage, n_sets)
    save(figure, out, "coverage")
    return coverage


if __name__ == "__main__":
    command_line(main)
