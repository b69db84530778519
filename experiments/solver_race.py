"""Every solver on one problem: the gap to the minimum, against iterations and against time."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.ticker import LogLocator, NullFormatter

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from jaxlogit import plot

L2 = 1e-3
MAX_ITER = 2000
TOLERANCES = [1e-2, 1e-4, 1e-6, 1e-8, 1e-10]


class Finish(NamedTuple):
    n_iter: int
    seconds: float
    loss: float


def simulate(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring features are correlated, which is what slows first-order methods."""
    rng = np.random.default_rng(0)
    covariance = 0.8 ** np.abs(np.subtract.outer(np.arange(features), np.arange(features)))
    X = rng.normal(size=(rows, features)) @ np.linalg.cholesky(covariance).T
    logits = 0.5 + X @ rng.normal(0, 1.5 / np.sqrt(features), features)
    return X, rng.logistic(size=rows) < logits


def entrants(X: np.ndarray) -> dict[str, Any]:
    # No direction has more curvature than this, so its inverse is a rate that always descends.
    steepest = np.linalg.norm(np.c_[np.ones(len(X)), X], 2) ** 2 / (4 * len(X)) + L2
    return {
        "Newton": jl.Newton(),
        "LBFGS": jl.LBFGS(),
        "GradientDescent": jl.GradientDescent(1 / steepest),
        "IRLS": jl.IRLS(),
        "NewtonCG": jl.NewtonCG(),
        "BFGS": jl.BFGS(),
        "ConjugateGradient": jl.ConjugateGradient(),
        "optax.adam(0.05)": optax.adam(0.05),
        "the default": None,
    }


def race(X: jax.Array, y: jax.Array, solver: Any, repeats: int) -> tuple[jl.Result, list[Finish]]:
    """The fastest of a few whole fits at each tolerance, and the last fit."""
    fit = jax.jit(
        lambda X, y, tol: jl.fit(
            X, y, l2=L2, solver=solver, tol=tol, max_iter=MAX_ITER, history=True
        )
    )
    # The tolerance is traced, so this one call does all the compiling.
    result = jax.block_until_ready(fit(X, y, TOLERANCES[0]))
    runs: dict[float, list[Finish]] = {tol: [] for tol in TOLERANCES}
    for tol in TOLERANCES * repeats:
        start = time.perf_counter()
        result = jax.block_until_ready(fit(X, y, tol))
        seconds = time.perf_counter() - start
        runs[tol].append(Finish(int(result.n_iter), seconds, float(result.loss)))
    return result, [min(finishes, key=lambda run: run.seconds) for finishes in runs.values()]


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, Finish]:
    X, y = simulate(300, 8) if quick else simulate(20_000, 50)
    solvers = list(entrants(X).items())[: 3 if quick else None]
    # In float32 every curve would end at a gap near 1e-7.
    with jax.enable_x64():
        data = jnp.asarray(X), jnp.asarray(y)
        races = {name: race(*data, solver, 1 if quick else 11) for name, solver in solvers}
    minimum = min(finishes[-1].loss for _, finishes in races.values())

    figure = new_figure(11, 4.6)
    steps, clock = figure.subplots(1, 2, sharey=True)
    plot.convergence({name: fit for name, (fit, _) in races.items()}, minimum=minimum, ax=steps)
    print(f"{'solver':20}{'iterations':>10}{'ms':>9}{'gap':>10}  status")
    for line, (name, (result, finishes)) in zip(steps.lines, races.items(), strict=True):
        n_iter, seconds, loss = np.transpose(finishes)
        gaps = np.maximum(loss - minimum, np.finfo(float).eps * minimum)
        # IRLS takes Newton's steps, and would hide its curve.
        line.set_linestyle("--" if name in ("IRLS", "the default") else "-")
        clock.plot(1000 * seconds, gaps, "o", ms=4, ls=line.get_linestyle(), label=name)
        status = jl.Status(int(result.status)).name
        print(f"{name:20}{n_iter[-1]:10.0f}{1000 * seconds[-1]:9.1f}{gaps[-1]:10.0e}  {status}")
    steps.set_xscale("symlog", linthresh=1, linscale=0.3)
    steps.set(title="Each step of one fit", xlim=(0, None))
    steps.get_legend().remove()
    clock.set(title="Whole fits, at tol = 1e-2 to 1e-10", xscale="log", xlabel="milliseconds")
    clock.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    for ax in (steps, clock):
        ax.xaxis.set_major_formatter("{x:g}")
    clock.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle(f"{len(X):,} rows of {X.shape[1]} correlated features, in float64")
    save(figure, out, "solver_race")
    return {name: finishes[-1] for name, (_, finishes) in races.items()}


if __name__ == "__main__":
    command_line(main)
