"""Gene selection along an L1 path, with far more genes than patients."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import jaxlogit as jl
from experiments.common import OUTPUT, new_figure, save
from jaxlogit import plot

PATIENTS = 72
MARKERS = 10


def simulate(genes: int) -> tuple[np.ndarray, np.ndarray]:
    """Expression in modules of 20 correlated genes. Only the first `MARKERS` differ by class."""
    rng = np.random.default_rng(0)
    y = np.arange(PATIENTS) < 25
    module_of = np.arange(genes) % (genes // 20)
    X = 0.6 * rng.normal(size=(PATIENTS, genes // 20))[:, module_of]
    X += 0.8 * rng.normal(size=X.shape)
    X[:, :MARKERS] += np.outer(y, np.resize([1.3, -1.3], MARKERS))
    # Genes differ widely in their range, which is what `standardize` is for.
    return X * rng.lognormal(5, 1, genes), y


def load(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / "leukemia.npz") as arrays:
        return arrays["X"], arrays["y"]


def main(
    out: Path = OUTPUT, quick: bool = False, data: Path | None = None
) -> dict[str, np.ndarray]:
    X, y = simulate(200 if quick else 2000) if data is None else load(data)
    grid = float(jl.l1_max(X, y, standardize=True)) * np.logspace(0, -2.5, 15 if quick else 50)
    fits = jl.path(X, y, l1=grid, standardize=True)
    cv = jl.cross_validate(X, y, l1=grid, standardize=True)
    coef = np.asarray(fits.params.coef)
    losses = np.average(cv.scores, axis=1, weights=cv.fold_weights)

    print(f"{len(y)} patients, {X.shape[1]:,} genes")
    choices = np.array([cv.best, cv.best_1se])
    for name, index in [("no gene", 0), ("one-error rule", choices[1]), ("best", choices[0])]:
        chosen = np.flatnonzero(coef[index])
        truth = f" ({(chosen < MARKERS).sum()} of the {MARKERS} markers)" if data is None else ""
        print(
            f"{name:15} l1 {grid[index]:.4f}, held-out log loss {losses[index]:.3f}, "
            f"{len(chosen)} genes{truth}"
        )
    errors = ((np.asarray(cv.logits) >= 0) != y).sum()
    print(f"at the best penalty, {errors} of {len(y)} held-out patients are misclassified")
    entered = np.where(coef.any(axis=0), (coef != 0).argmax(axis=0), len(grid))
    first = np.argsort(entered, kind="stable")[:5]
    print(f"the first genes to enter, as columns from 0: {first.tolist()}")

    figure = new_figure(11, 4.4)
    left, right = figure.subplots(1, 2, sharex=True)
    kinds = ["marker" if data is None and j < MARKERS else "gene" for j in range(X.shape[1])]
    # In raw units, the genes of least range would have the largest coefficients.
    scaled = jl.Params(fits.params.coef * X.std(axis=0), fits.params.intercept)
    names = [f"{kind} {j}" for j, kind in enumerate(kinds)]
    plot.coefficient_path(grid, replace(fits, params=scaled), names=names, ax=left)
    left.set(title="Coefficient path", ylabel="log odds for one standard deviation")
    plot.validation_curve(grid, cv, ax=right)
    right.set(title="Five-fold cross-validation", ylabel="held-out log loss")
    for ax in (left, right):
        ax.set_xlabel("penalty, l1")
    save(figure, out, "gene_selection")
    return {"coef": coef, "held out": losses, "choices": choices, "errors": errors}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="one that holds leukemia.npz")
    parser.add_argument("--quick", action="store_true", help="fewer genes and penalties")
    parser.add_argument("--out", type=Path, default=OUTPUT, metavar="FOLDER")
    options = parser.parse_args()
    if options.data and not (options.data / "leukemia.npz").is_file():
        parser.error(f"{options.data} holds no leukemia.npz")
    main(**vars(options))
