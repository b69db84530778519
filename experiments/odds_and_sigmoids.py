"""Odds, the logit, S-shaped curves, and how a curve's slope sets the risk of a wrong class."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from jaxlogit import metrics

SLOPES = {"sharp": 5.0, "shallow": 0.7}
REACH = 3.0


def draw_links(odds: Axes, logit: Axes, curves: Axes) -> None:
    p, z = np.linspace(0.005, 0.995, 199), np.linspace(-6, 6, 199)
    odds.plot(p, jl.odds(p))
    odds.set(title="Odds: from 0 to infinity", xlabel="p", ylabel="p / (1 - p)", ylim=(0, 20))
    logit.plot(p, jl.logit(p))
    logit.set(title="Logit: the whole line", xlabel="p", ylabel="log(p / (1 - p))")
    curves.plot(z, jl.sigmoid(z), label="logistic")
    curves.plot(z, (1 + np.tanh(z)) / 2, "--", label="(1 + tanh z) / 2")
    curves.plot(z, 0.5 + np.arctan(z) / np.pi, ":", label=r"1/2 + arctan(z) / $\pi$")
    curves.set(title="S-shaped curves: back to [0, 1]", xlabel="z", ylabel="p")
    curves.legend(loc="upper left", fontsize="small")
    for ax in (odds, logit, curves):
        ax.grid(alpha=0.3)


def risk(ax: Axes, name: str, rows: int, rng: np.random.Generator) -> dict[str, float]:
    """The error rate of the true model itself, for x uniform: expected, and on simulated rows."""
    params = jl.Params.from_vector(np.array([0, SLOPES[name]]))
    X = rng.uniform(-REACH, REACH, (rows, 1))
    y = rng.random(rows) < np.asarray(jl.predict_proba(params, X))
    simulated = 1 - float(metrics.accuracy_score(y, jl.predict(params, X)))

    grid = np.linspace(-REACH, REACH, 2001)
    p = np.asarray(jl.predict_proba(params, grid[:, None]))
    wrong = np.minimum(p, 1 - p)
    expected = float(np.trapezoid(wrong, grid) / (2 * REACH))
    ax.plot(grid, p, label="P(y = 1)")
    ax.fill_between(grid, wrong, color="C3", alpha=0.3, lw=0, label="chance of the wrong class")
    ax.plot(X[:80], y[:80], "k|", label="80 simulated rows")
    ax.set(title=f"A {name} curve, sigmoid({SLOPES[name]:g} x): risk {expected:.1%}", xlabel="x")
    ax.legend(loc="upper left", bbox_to_anchor=(0, 0.9), fontsize="small")
    print(f"risk of the {name} curve: {expected:.4f} expected, {simulated:.4f} on {rows:,} rows")
    return {"expected": expected, "simulated": simulated}


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, dict[str, float]]:
    for p in (0.01, 0.5, 0.8, 0.99):
        print(f"p = {p:<6} odds = {jl.odds(p):7.3f}   logit = {jl.logit(p):6.3f}")
    figure = new_figure(10, 6.5)
    top, bottom = np.asarray(figure.subfigures(2))
    draw_links(*top.subplots(1, 3, width_ratios=[1, 1, 1.7]))
    rng, rows = np.random.default_rng(0), 20_000 if quick else 1_000_000
    panels = zip(SLOPES, bottom.subplots(1, 2), strict=True)
    risks = {name: risk(ax, name, rows, rng) for name, ax in panels}
    save(figure, out, "odds_and_sigmoids")
    return risks


if __name__ == "__main__":
    command_line(main)
