"""One-vs-all against softmax on scikit-learn's 8 x 8 handwritten digits."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import jaxlogit as jl
from experiments.common import OUTPUT, command_line, new_figure, save
from jaxlogit import metrics

MODELS: dict[str, jl.OneVsAll | jl.Softmax] = {
    "one-vs-all": jl.OneVsAll(10),
    "softmax": jl.Softmax(10),
}
SHOWN_L2 = 1e-3


def split() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """1,200 rows and labels to train on, and 597 to test on."""
    X, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1200])
    return X[train] / 16, y[train], X[test] / 16, y[test]


def main(out: Path = OUTPUT, quick: bool = False) -> dict[str, dict[str, float]]:
    X, y, X_test, y_test = split()
    grid = [SHOWN_L2] if quick else [1e-6, 1e-5, 1e-4, SHOWN_L2, 1e-2, 1e-1]
    figure = new_figure(11, 6.4)
    top, bottom = np.asarray(figure.subfigures(2, height_ratios=[4, 3]))
    errors, losses, totals = top.subplots(1, 3)
    figures, shown = {}, {}

    print(f"{'model':12}{'l2':>8}{'test error':>12}{'log loss':>10}")
    for name, model in MODELS.items():
        scores = {}
        for l2 in grid:
            params = jl.fit(X, y, model=model, l2=l2).params
            error = 1 - float(metrics.accuracy_score(y_test, jl.predict(params, X_test)))
            loss = float(metrics.log_loss(y_test, jl.predict_proba(params, X_test)))
            scores[l2] = {"error": error, "log loss": loss}
            print(f"{name:12}{l2:8.0e}{error:12.2%}{loss:10.3f}")
            if l2 == SHOWN_L2:
                figures[name], shown[name] = scores[l2], params
        errors.semilogx(grid, [100 * s["error"] for s in scores.values()], "o-", label=name)
        losses.semilogx(grid, [s["log loss"] for s in scores.values()], "o-", label=name)
    errors.set(title="Test error", xlabel="penalty, l2", ylabel="% of rows", ylim=(0, None))
    losses.set(title="Test log loss", xlabel="penalty, l2", ylim=(0, None))

    sums = np.asarray(jl.sigmoid(jl.logits(shown["one-vs-all"], X_test)).sum(axis=1))
    figures["one-vs-all"] |= {"least sum": float(sums.min()), "greatest sum": float(sums.max())}
    print(f"the ten one-vs-all sigmoids sum to between {sums.min():.2f} and {sums.max():.2f}")
    totals.hist(sums, bins=30, label="one-vs-all")
    totals.axvline(1, color="C1", label="softmax")
    totals.set(
        title=f"Before rescaling, l2 = {SHOWN_L2:g}",
        xlabel="sum of 10 probabilities",
        ylabel="test rows",
    )
    for ax in (errors, losses, totals):
        ax.legend(fontsize="small")

    reach = max(np.abs(params.coef).max() for params in shown.values())
    for row, (name, params) in zip(bottom.subplots(2, 10), shown.items(), strict=True):
        for digit, (ax, weights) in enumerate(zip(row, np.asarray(params.coef).T, strict=True)):
            ax.imshow(weights.reshape(8, 8), cmap="RdBu_r", vmin=-reach, vmax=reach)
            ax.set(xticks=[], yticks=[], xlabel=str(digit))
        row[0].set_ylabel(name)
    bottom.suptitle(
        f"Coefficients at l2 = {SHOWN_L2:g}: ink on red counts for a digit, on blue against"
    )
    save(figure, out, "digits")
    return figures


if __name__ == "__main__":
    command_line(main)
