"""What inference returns: pytrees of estimates with their Wald tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.api.inference import printing
from jaxlogit._src.api.inference.printing import Labels
from jaxlogit._src.api.inference.sandwich import Covariance
from jaxlogit._src.api.inference.sketch import Sketch
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import is_readable, run
from jaxlogit._src.problem.results import Result, Status, at_lane, is_printable

Parts: TypeAlias = tuple[Array, Array]
"""A float64 number as two of JAX's floats: its rounded value, and the remainder."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Estimates:
    """Estimates with their Wald tests: a pytree that prints as a table.

    The arrays have a row for each of `names`, and under softmax a column for each class. Under
    `vmap`, `table[i]` selects a lane.
    """

    coef: Array
    se: Array
    z: Array
    p: Array
    """The two-sided p-value."""
    lower: Array
    upper: Array
    level: Array
    aliased: Array
    """True where the column is a combination of earlier ones. The estimate is then NaN."""
    separated: Array
    """True where the data is separated and has no finite estimate, which is then NaN."""
    _labels: Labels = field(metadata={"static": True})

    def __getstate__(self) -> dict[str, Any]:
        """Store named tuples as built-in ones, so that a pickle names no private class."""
        return vars(self) | {"_labels": tuple(self._labels)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _labels=Labels(*state["_labels"]))

    @property
    def names(self) -> tuple[str, ...]:
        return self._labels.terms

    @in_standard_modes
    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each estimate, of every lane."""
        return printing.frame(self._labels, self.level.shape, self._columns())

    @in_standard_modes
    def __getitem__(self, lane: ArrayLike | slice | Sequence[int]) -> Self:
        if self.level.ndim == 0:
            raise TypeError("This table is one fit and has no lanes: use its attributes.")
        return at_lane(self, lane, self.level.shape)

    @in_standard_modes
    def __repr__(self) -> str:
        name = type(self).__name__
        if not is_printable(self):
            return f"{name}(coef={self.coef!r}, ...)"
        if self.level.ndim:
            return f"{name} with lanes {self.level.shape}: index one, or use `to_frame()`"
        return printing.as_text(self._page())

    @in_standard_modes
    def _repr_html_(self) -> str | None:
        return (
            printing.as_html(self._page()) if is_printable(self) and not self.level.ndim else None
        )

    def _page(self) -> printing.Page:
        flags = {"aliased": self.aliased, "separated": self.separated}
        return printing.page(self._labels, self._columns(), self.level, flags, self._footer())

    def _columns(self) -> dict[str, np.ndarray]:
        return printing.wald_columns(self.coef, self.se, self.z, self.lower, self.upper)

    def _footer(self) -> list[str]:
        return []


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Inference(Estimates):
    """What `infer` returns: the coefficients' `Estimates`, and the quality of the fit."""

    covariance: Array
    """The covariance matrix of `coef.ravel()`. An entry that the dtype cannot hold is NaN."""
    n_obs: Array
    """The sum of frequency weights; otherwise the number of rows that count."""
    n_params: Array
    """The number of parameters, not counting aliased ones."""
    result: Result
    n_clusters: Array | None
    """The number of clusters of positive weight. If at most `n_params`, `covariance` is singular.
    """
    _sketch: Sketch | None
    """It is None only in a table that release 0.1 pickled."""
    _measures: dict[str, Parts]

    @property
    def deviance(self) -> Array | np.ndarray:
        """The deviance from the saturated model, which has a parameter for each row or group.

        Unless it is traced, it is NumPy's float64, so that differences keep their digits. So are
        the other measures of fit.
        """
        return self._measure("deviance")

    @property
    def null_deviance(self) -> Array | np.ndarray:
        """The deviance of the model with only the intercept and the offset."""
        return self._measure("null_deviance")

    @property
    def log_likelihood(self) -> Array | np.ndarray:
        return self._measure("log_likelihood")

    @property
    def aic(self) -> Array | np.ndarray:
        return self._measure("aic")

    @property
    def bic(self) -> Array | np.ndarray:
        return self._measure("bic")

    @property
    def mcfadden_r2(self) -> Array | np.ndarray:
        return self._measure("mcfadden_r2")

    @in_standard_modes
    def _measure(self, name: str) -> Array | np.ndarray:
        rounded, remainder = self._measures[name]
        if not is_readable(rounded, remainder):
            return rounded
        return np.asarray(rounded, np.float64) + np.asarray(remainder, np.float64)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sketch": self._sketch and tuple(self._sketch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_measures" not in state:  # version 0.2 pickled each as a field, with no remainder
            names = "deviance", "null_deviance", "log_likelihood", "aic", "bic", "mcfadden_r2"
            values = {name: state.pop(name) for name in names}
            state["_measures"] = {name: (a, np.zeros_like(a)) for name, a in values.items()}
        # Version 0.1 had neither the count of clusters nor a sketch.
        sketch = state.get("_sketch")
        super().__setstate__({"n_clusters": None} | state | {"_sketch": sketch and Sketch(*sketch)})

    @property
    def odds_ratio(self) -> Array:
        """`exp(coef)`. Its interval is from `exp(lower)` to `exp(upper)`."""
        if self._labels.ratio != "odds_ratio":
            raise AttributeError(
                f"{self._labels.title} has no odds ratios. Read `coef`, or `to_frame()`."
            )
        return run(jnp.exp, self.coef, cache=SMALL)

    def _columns(self) -> dict[str, np.ndarray]:
        columns, ratio = super()._columns(), self._labels.ratio
        if not ratio:
            return columns
        sources = {ratio: "coef", f"{ratio}_lower": "lower", f"{ratio}_upper": "upper"}
        with np.errstate(over="ignore"):
            return columns | {name: np.exp(columns[source]) for name, source in sources.items()}

    def _footer(self) -> list[str]:
        lines = [
            f"Observations {float(self.n_obs):,.10g}, parameters {int(self.n_params)}",
            f"Deviance {self.deviance:.3f}, null deviance {self.null_deviance:.3f}, "
            f"McFadden's R2 {self.mcfadden_r2:.4f}",
        ]
        if self.n_clusters is not None:
            few = ": too few for these parameters" if self.n_clusters <= self.n_params else ""
            lines[0] += f", clusters {int(self.n_clusters):,}{few}"
        if np.isfinite(self.aic):
            lines.append(
                f"Log-likelihood {self.log_likelihood:.3f}, AIC {self.aic:.3f}, BIC {self.bic:.3f}"
            )
        if (status := Status(int(self.result.status))) not in (Status.CONVERGED, Status.SEPARATED):
            lines.append(f"The fit ended as {status.name}: do not rely on this table.")
        return lines


def quantile(level: Array) -> Array:
    """The normal quantile for a two-sided interval of this `level`."""
    return 2**0.5 * lax.erf_inv(jnp.where((level > 0) & (level < 1), level, jnp.nan))


def p_value(z: Array) -> Array:
    """The two-sided p-value of a standard normal statistic."""
    return lax.erfc(jnp.abs(z) / 2**0.5)


def wald(
    coef: Array, covariance: Covariance, level: Array, aliased: Array, separated: Array
) -> dict[str, Array]:
    """The arrays of an `Estimates`."""
    missing = aliased | separated
    # NaN goes in last, so that it stays out of the other estimates' derivatives.
    se = jnp.sqrt(jnp.where(missing, 1, jnp.diagonal(covariance.scaled).reshape(coef.shape)))
    # The derivative of a quotient squares the divisor, so that stays in the covariance's units.
    units = covariance.units.reshape(coef.shape)
    z, se = coef * (1 / units) / se, se * units
    reach = se * quantile(level)
    p = p_value(z)
    arrays = {"coef": coef, "se": se, "z": z, "p": p, "lower": coef - reach, "upper": coef + reach}
    arrays = {name: jnp.where(missing, jnp.nan, array) for name, array in arrays.items()}
    return arrays | {"level": level, "aliased": aliased, "separated": separated}


def without_last(arrays: dict[str, Any], count: int) -> dict[str, Any]:
    """Those of a table's `arrays` that go by coefficient, without the last `count` of its rows."""
    rows = len(arrays["coef"]) - count
    size = rows * math.prod(arrays["coef"].shape[1:])
    names = "coef", "se", "z", "p", "lower", "upper", "aliased", "separated"
    found = {name: np.asarray(arrays[name])[:rows] for name in names}
    if "covariance" in arrays:
        found["covariance"] = np.asarray(arrays["covariance"])[:size, :size]
    return found
