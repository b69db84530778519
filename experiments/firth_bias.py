"""In small samples maximum likelihood overstates a slope, or has none. Firth's fit does neither."""

from pathlib import Path

import jax
import numpy as np
from jax import Array

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save

SLOPES = np.array([1.0, -0.5, 0.5])
SIZES = (20, 30, 50, 100, 200)
METHODS = {"maximum likelihood": False, "Firth": True}


def first_slopes(X: np.ndarray, y: np.ndarray, firth: bool) -> np.ndarray:
    """For each size and data set, the first slope, or NaN if it has no finite estimate."""

    @jax.jit
    def slopes(X: Array, y: Array, weights: Array) -> tuple[Array, Array]:
        fits = jax.vmap(lambda X, y: jl.fit(X, y, weights=weights, firth=firth))(X, y)
        return fits.params.coef[:, 0], fits.converged

    # Zero weights shorten the data sets, so that every size runs the same program.
    fits = (slopes(X, y, np.arange(X.shape[1]) < size) for size in SIZES)
    return np.array([np.where(converged, slope, np.nan) for slope, converged in fits])


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, dict[str, np.ndarray]]:
    n_sets = 500 if quick else 10_000
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_sets, max(SIZES), len(SLOPES)), np.float32)
    y = X @ SLOPES + rng.logistic(size=X.shape[:2]) > 0

    figure = new_figure(10, 4)
    by_size, spread = figure.subplots(1, 2)
    figures = {}
    for (name, firth), color in zip(METHODS.items(), ("C3", "C0"), strict=True):
        slopes = first_slopes(X, y, firth)
        bias, lost = np.nanmean(slopes, axis=1) - SLOPES[0], np.isnan(slopes).mean(axis=1)
        figures[name] = {"bias": bias, "no estimate": lost}
        for size, error, share in zip(SIZES, bias, lost, strict=True):
            print(f"{name:20}{size:4} rows: bias {error:+.3f}, no estimate {share:.2%}")
        by_size.plot(SIZES, SLOPES[0] + bias, "o-", color=color, label=name)
        spread.hist(slopes[1], np.linspace(-1, 5, 49), histtype="step", color=color, label=name)
    truth = {"color": "k", "linewidth": 1, "linestyle": ":", "label": "true slope"}
    by_size.axhline(SLOPES[0], **truth)
    by_size.set(xscale="log", xlabel="rows", ylabel="mean of the finite estimates")
    by_size.set_xticks(SIZES, map(str, SIZES))
    by_size.minorticks_off()
    by_size.set_title(f"The slope, over {n_sets:,} data sets of each size")
    spread.axvline(SLOPES[0], **truth)
    spread.set(xlabel="estimate", ylabel="data sets", title=f"Estimates from {SIZES[1]} rows")
    by_size.legend()
    spread.legend()
    save(figure, out, "firth_bias")
    return figures


if __name__ == "__main__":
    command_line(main)
