"""Why not least squares: an outlier moves its threshold, and a sigmoid makes it non-convex."""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.axes import Axes

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save

OUTLIER = 30.0


def squared_error(z: Array, y: float) -> Array:
    return (jl.sigmoid(z) - y) ** 2 / 2


def log_loss(z: Array, y: float) -> Array:
    """The loss of one row whose logit is `z`."""
    return jl.nll(jl.Params(jnp.zeros(1), z), jnp.zeros((1, 1)), jnp.full(1, y))


def outlier_shift(ax: Axes, x: np.ndarray, y: np.ndarray, logistic: bool) -> float:
    """How far the point where the prediction crosses 1/2 moves when the last row joins."""
    grid = np.linspace(0, OUTLIER + 1, 400)
    thresholds = []
    for last_weight, name, color, style in [(0, "without", "C0", "-"), (1, "with", "C3", "--")]:
        weights = np.append(np.ones(len(x) - 1), last_weight)
        if logistic:
            params = jl.fit(x[:, None], y, weights=weights).params
            curve = jl.predict_proba(params, grid[:, None])
        else:
            params = jl.normal_equation(x[:, None], y, weights=weights)
            curve = jl.predict(params, grid[:, None])
        threshold = float(((0 if logistic else 0.5) - params.intercept) / params.coef[0])
        label = f"{name} the outlier: threshold {threshold:.2f}"
        ax.plot(grid, curve, style, color=color, label=label)
        ax.axvline(threshold, color=color, linestyle=style, linewidth=0.8)
        thresholds.append(threshold)
    ax.axhline(0.5, color="0.7", linewidth=0.8)
    ax.plot(x, y, "k.")
    ax.annotate("outlier", (OUTLIER, 1), (0, -14), textcoords="offset points", ha="center")
    ax.set(xlabel="x", ylabel="y and its prediction", ylim=(-0.2, 1.3))
    ax.legend(loc="lower right", fontsize="small")
    return thresholds[1] - thresholds[0]


def least_curvature(ax: Axes, cost: Callable[[Array, float], Array], points: int) -> float:
    z = jnp.linspace(-6, 6, points)
    value, curvature = (jax.jit(jax.vmap(f, (0, None))) for f in (cost, jax.hessian(cost)))
    for y in (0.0, 1.0):
        ax.plot(z, value(z, y), label=f"y = {y:.0f}")
    # A convex function never rises above one of its chords.
    ends = jnp.array([z[0], z[-1] / 3])
    ax.plot(ends, [cost(end, 1.0) for end in ends], "k:o", markersize=3, label="a chord of y = 1")
    ax.set(xlabel="logit z", ylabel="cost of one row")
    ax.set_ylim(top=1.2 * ax.get_ylim()[1])
    ax.legend(loc="upper center", ncols=3, fontsize="small")
    return min(float(curvature(z, y).min()) for y in (0.0, 1.0))


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, float]:
    rng = np.random.default_rng(0)
    # The classes overlap, since separated ones have no best logistic curve.
    x = np.r_[np.linspace(0.5, 5.5, 14), np.linspace(4.5, 9, 7)] + rng.normal(0, 0.1, 21)
    x = np.append(x, OUTLIER)
    y = np.repeat([0.0, 1.0], [14, 8])
    points = 49 if quick else 241

    figure = new_figure(10, 7)
    (linear, logistic), (squared, log) = figure.subplots(2, 2)
    figures = {
        "threshold shift, linear": outlier_shift(linear, x, y, logistic=False),
        "threshold shift, logistic": outlier_shift(logistic, x, y, logistic=True),
        "least curvature, squared error": least_curvature(squared, squared_error, points),
        "least curvature, log loss": least_curvature(log, log_loss, points),
    }
    linear.set_title("Linear regression: the threshold moves")
    logistic.set_title("Logistic regression: it stays")
    squared.set_title("Squared error of sigmoid(z): not convex")
    log.set_title("Log loss: convex")
    for name, value in figures.items():
        print(f"{name:32}{value:8.4f}")
    save(figure, out, "why_not_linear")
    return figures


if __name__ == "__main__":
    command_line(main)
