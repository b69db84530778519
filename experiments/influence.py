"""The training rows that most influence a prediction, from one gradient, checked by refits."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import Array
from scipy.stats import spearmanr

import jaxlogit as jl
from experiments import digits
from experiments.common import OUTPUT, command_line, new_figure, save

DIGITS = (3, 8)
L2 = 1e-2
SHOWN = 5


def split() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Training and test rows of the two digits. The label is true for the second."""
    X, y, X_test, y_test = digits.split()
    train, test = np.isin(y, DIGITS), np.isin(y_test, DIGITS)
    return X[train], y[train] == DIGITS[1], X_test[test], y_test[test] == DIGITS[1]


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, np.ndarray]:
    X, y, X_test, y_test = split()
    if quick:
        X, y = X[:100], y[:100]

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def logit_of(weights: Array, image: Array) -> tuple[Array, jl.Result]:
        result = jl.fit(X, y, l2=L2, weights=weights)
        return jl.logits(result.params, image[None])[0], result

    everyone = np.ones(len(y))
    (_, result), _ = logit_of(everyone, X_test[0])
    row = np.abs(jl.logits(result.params, X_test)).argmin()
    (logit, _), gradient = logit_of(everyone, X_test[row])
    # Dropping a row changes its weight by -1.
    predicted = -np.asarray(gradient)
    refits = [logit_of(everyone - dropped, X_test[row])[0] for dropped in np.eye(len(y))]
    if not (result.converged and all(refit.converged for _, refit in refits)):
        raise RuntimeError("A fit did not converge.")
    actual = np.array([refitted - logit for refitted, _ in refits])

    top, true_top = (np.argsort(-np.abs(change))[:10] for change in (predicted, actual))
    probability = f"P({DIGITS[1]}) = {jl.sigmoid(logit):.2f}"
    print(f"the least sure test image is a {DIGITS[int(y_test[row])]}, with {probability}")
    print(f"{'row':>5}{'digit':>7}{'gradient':>10}{'refit':>8}")
    for i in top:
        print(f"{i:5}{DIGITS[int(y[i])]:7}{predicted[i]:+10.3f}{actual[i]:+8.3f}")
    print(f"rank correlation over {len(y)} rows: {spearmanr(predicted, actual).statistic:.4f}")
    print(f"{np.isin(top, true_top).sum()} of the gradient's top ten are in the refits' top ten")
    ratios = predicted[top] / actual[top]
    print(f"there it predicts {ratios.min():.0%} to {ratios.max():.0%} of the change")

    figure = new_figure(11, 4)
    images, check = np.asarray(figure.subfigures(1, 2, width_ratios=[7, 4]))
    grid = images.add_gridspec(2, SHOWN + 2)
    title = f"Test image, labelled {DIGITS[int(y_test[row])]}\n{probability}"
    panels = [(grid[:, :2], X_test[row], title, "")]
    for line, order in enumerate([np.argsort(predicted), np.argsort(-predicted)]):
        for place, i in enumerate(order[:SHOWN]):
            title = f"labelled {DIGITS[int(y[i])]}"
            panels.append((grid[line, place + 2], X[i], title, f"{predicted[i]:+.3f}"))
    for cell, pixels, title, change in panels:
        ax = images.add_subplot(cell, xticks=[], yticks=[], xlabel=change)
        ax.imshow(pixels.reshape(8, 8), cmap="gray_r")
        ax.set_title(title, fontsize="medium")
    images.suptitle(
        f"Training rows that push most toward {DIGITS[1]} (top) and {DIGITS[0]} (bottom),\n"
        "with the predicted change in the logit if each is dropped"
    )
    ax = check.subplots()
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--", linewidth=1, label="exact agreement")
    ax.scatter(actual, predicted, s=14, label="a training row")
    ax.set(xlabel="change in a refit without the row", ylabel="change that the gradient predicts")
    ax.legend(fontsize="small")
    check.suptitle(f"One gradient against {len(y)} refits")
    save(figure, out, "influence")
    return {"row": np.asarray(row), "predicted": predicted, "actual": actual}


if __name__ == "__main__":
    command_line(main)
