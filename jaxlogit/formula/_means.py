"""Each row's mean as a function of a table's coefficients, and its gradient in them, in float64."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.typing import ArrayLike

import jaxlogit as jl
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import run
from jaxlogit._src.host.inputs.padding import is_cheap
from jaxlogit.formula._encoding import DesignMatrix
from jaxlogit.formula._precision import float64


@dataclass(frozen=True)
class Means:
    """The fitted means of some rows: one for each row, or one for each row and class."""

    model: jl.Model
    design: np.ndarray
    """The design matrix, including the intercept's column if there is one."""
    logits: np.ndarray
    values: np.ndarray
    """The means, `(rows, means)`."""
    slopes: np.ndarray
    """The Jacobian of the means in the logits, `(rows, means, logits)`."""

    @classmethod
    def of(
        cls, params: jl.Params, intercept: bool, X: DesignMatrix, offset: ArrayLike | None,
        strata: np.ndarray | None = None,
    ) -> "Means":  # fmt: skip
        model, X = params.model, np.asarray(X)
        # `infer` leaves NumPy arrays in `params`, and so these logits are NumPy's too.
        z: Any = X @ params.coef + model._common_intercept(params.intercept)
        z = model._completed(
            z if offset is None else z + np.asarray(offset, float), params.intercept
        )
        if isinstance(model, jl.Conditional):
            return cls._within(model, X, z, np.asarray(strata))
        has_column = intercept and not isinstance(model, jl.Ordinal)
        design = np.column_stack([np.ones(len(X)), X]) if has_column else X
        return cls(model, design, z, *means_and_slopes(model, z))

    @classmethod
    def _within(cls, model: jl.Model, X: np.ndarray, z: np.ndarray, strata: np.ndarray) -> "Means":
        """The conditional logit's means, which are a softmax within each stratum."""

        def over_stratum(values: np.ndarray, how: str) -> np.ndarray:
            return pd.DataFrame(values).groupby(strata, sort=False).transform(how).to_numpy()

        odds = np.exp(z[:, None] - over_stratum(z, "max"))
        chance = odds / over_stratum(odds, "sum")
        return cls(model, X - over_stratum(chance * X, "sum"), z, chance, chance[:, :, None])

    def gradient(self, rows: slice = slice(None), weights: np.ndarray | None = None) -> np.ndarray:
        """The Jacobian, `(rows, means, coefficients)`, or with `weights` its sum over the rows."""
        design, slopes = self.design[rows], self.slopes[rows]
        kept = "i" if weights is None else ""
        slopes = slopes if weights is None else weights[:, None, None] * slopes
        if isinstance(self.model, jl.Ordinal):
            by_cut = np.einsum(f"iml->{kept}ml", slopes)
            return np.concatenate([by_cut, -np.einsum(f"iml,ip->{kept}mp", slopes, design)], -1)
        free = slopes[:, :, self.model._identified_logits.start :]
        found = np.einsum(f"iml,ip->{kept}mpl", free, design, optimize=True)
        return found.reshape(*found.shape[:-2], -1)


def means_and_slopes(model: jl.Model, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # The logits are padded to one of a few lengths, so that few programs are compiled.
    rows, slopes_per_row = plan.round_up(len(z), 1, 1024), math.prod(z.shape[1:]) ** 2
    rows = rows if is_cheap(len(z) * slopes_per_row, rows * slopes_per_row) else len(z)
    padded = np.resize(z, (rows, *z.shape[1:]))
    with float64():
        values, slopes = map(np.asarray, run(_differentiated, model, padded, cache=SMALL))
    values = values[: len(z)].reshape(len(z), -1)
    return values, slopes[: len(z)].reshape(*values.shape, -1)


def _differentiated(model: jl.Model, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    return model.mean(z), jax.vmap(jax.jacfwd(model.mean))(z)
