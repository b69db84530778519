"""Curved boundaries from polynomial features, and what a penalty does to them."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from jaxlogit import metrics, plot

Rows = tuple[np.ndarray, np.ndarray]
LAMBDAS = {"underfit": 100.0, "fit": 1.0, "overfit": 1e-5}
FOLDS = 5


def simulate(shape: str, rows: int) -> Rows:
    """Points that are labelled by the shape's inside, and then jittered."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (rows, 2))
    a, b = X.T
    u, v = 1.35 * a, 1.35 * b + 0.15
    inside, jitter = {
        "line": (a + b > 0.2, 0.1),
        "circle": (a**2 + b**2 < 0.5, 0.04),
        "heart": ((u**2 + v**2 - 1) ** 3 < u**2 * v**3, 0.01),
        "ellipse": (a**2 + b**2 + 0.6 * a * b < 0.68, 0.13),
    }[shape]
    return X + rng.normal(0, jitter, X.shape), inside


def read(file: Path) -> Rows:
    table = np.loadtxt(file, delimiter=",")
    return table[:, :2], table[:, 2]


def fit_and_draw(ax: Axes, data: Rows, degree: int, l2: float) -> float:
    """Returns the accuracy on the training rows."""
    X, y = data
    expand = partial(jl.polynomial_features, degree=degree)
    params = jl.fit(expand(X), y, l2=l2, weights=np.ones(len(y))).params
    plot.decision_boundary(params, X, y, feature_map=expand, ax=ax).set_box_aspect(1)
    return float(metrics.accuracy_score(y, jl.predict(params, expand(X))))


def held_out_loss(data: Rows, l2: float) -> float:
    """The mean log loss of each row under the fit that left its fold out."""
    features, y = jl.polynomial_features(data[0], 6), data[1]
    losses = []
    for fold in range(FOLDS):
        held = 1.0 * (np.arange(len(y)) % FOLDS == fold)
        params = jl.fit(features, y, l2=l2, weights=1 - held).params
        losses.append(float(jl.nll(params, features, y, weights=held)) * held.mean())
    return sum(losses)


def shapes(out: Path, quick: bool, course: Path | None) -> dict[str, float]:
    degrees, rows = ({"heart": 6}, 118) if quick else ({"line": 1, "circle": 2, "heart": 6}, 800)
    figure, figures = new_figure(11, 3.7), {}
    for column, (shape, degree) in enumerate(degrees.items(), start=1):
        ax = figure.add_subplot(1, len(degrees), column)
        data = read(course / "ex2data1.txt") if course and degree == 1 else simulate(shape, rows)
        figures[f"{shape}: accuracy"] = accuracy = fit_and_draw(ax, data, degree, l2=1e-7)
        ax.set_title(f"A {shape}: degree {degree}, accuracy {accuracy:.1%}")
    save(figure, out, "boundaries")
    return figures


def penalties(out: Path, course: Path | None) -> dict[str, float]:
    data = read(course / "ex2data2.txt") if course else simulate("ellipse", 118)
    figure, figures = new_figure(11, 4.4), {}
    for ax, (name, strength) in zip(figure.subplots(1, 3), LAMBDAS.items(), strict=True):
        l2 = strength / len(data[1])
        figures[f"{name}: accuracy"] = accuracy = fit_and_draw(ax, data, 6, l2)
        figures[f"{name}: held-out log loss"] = loss = held_out_loss(data, l2)
        scores = f"training accuracy {accuracy:.1%}\nheld-out log loss {loss:.2f}"
        ax.set_title(f"{name.capitalize()}: $\\lambda$ = {strength:g}\n{scores}")
    save(figure, out, "regularization")
    return figures


def two_coefficients(out: Path) -> dict[str, float]:
    """A quartic through six points becomes a parabola once x^3 and x^4 are expensive."""
    x = np.linspace(-1, 1, 6)[:, None]
    y = 1 + x[:, 0] - 0.7 * x[:, 0] ** 2 + np.random.default_rng(3).normal(0, 0.12, 6)
    grid = np.linspace(-1.25, 1.25, 200)[:, None]
    figures: dict[str, float] = {}
    figure = new_figure(6.5, 4)
    ax = figure.subplots()
    ax.plot(x, y, "ko", zorder=3)
    for name, l2 in [("no penalty", 0.0), ("heavy penalty", 1000.0)]:
        params = jl.normal_equation(jl.polynomial_features(x, 4), y, l2=np.array([0, 0, l2, l2]))
        figures |= {f"{name}: x^{j + 1}": float(value) for j, value in enumerate(params.coef)}
        theta = ", ".join(f"{value:z.2f}" for value in params.to_vector().tolist())
        label = f"{name}: $\\theta$ = ({theta})"
        ax.plot(grid, jl.predict(params, jl.polynomial_features(grid, 4)), label=label)
    ax.set(title="Linear regression, penalizing only $x^3$ and $x^4$", xlabel="x", ylabel="y")
    ax.legend(loc="lower right")
    save(figure, out, "two_coefficients")
    return figures


def main(out: Path = OUTPUT, quick: bool = False, course: Path | None = None) -> dict[str, float]:
    figures = shapes(out, quick, course) | penalties(out, course)
    figures |= two_coefficients(out)
    for name, value in figures.items():
        print(f"{name:30}{value:z8.4f}")
    return figures


if __name__ == "__main__":
    command_line(main)
