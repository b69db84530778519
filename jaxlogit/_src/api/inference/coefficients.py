"""From working parameters to the coefficients that users read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.api.inference.information import Information
from jaxlogit._src.api.inference.sandwich import Covariance
from jaxlogit._src.numerics.arrays import along_rows, matmul
from jaxlogit._src.problem.objective import Objective


class Quantities(NamedTuple):
    """Functions of the parameters, and which of them the data does not identify."""

    values: Array
    jacobian: Array
    """It has a row for each of the `values`, raveled."""
    aliased: Array
    separated: Array

    @classmethod
    def of(cls, info: Information, values: Array, jacobian: Array, aliased: Array) -> "Quantities":
        """`aliased` has an entry for each row of `values`."""
        aliased = jnp.broadcast_to(along_rows(aliased, values), values.shape)
        separated = info.undetermined(jacobian).reshape(values.shape) & ~aliased
        return cls(values, jacobian, aliased, separated)

    def masked(self, covariance: Covariance) -> Covariance:
        missing = (self.aliased | self.separated).ravel()
        return covariance.unless(missing[:, None] | missing)


def to_user(objective: Objective) -> tuple[Array, int]:
    """The linear map from working parameters to the table's rows, and how many are intercepts."""
    coef, intercept = objective.source._to_user(
        *objective.design.to_user(jnp.eye(objective.design.width))
    )
    rows = jnp.vstack([intercept, coef]) if objective.design.intercept else coef
    return rows, len(rows) - len(coef)


def coefficients(info: Information) -> Quantities:
    """The coefficients in the user's units, against class 0 and with any intercepts first."""
    design, (rows, intercepts) = info.objective.design, to_user(info.objective)
    theta = info.theta if info.theta.ndim == 1 else info.theta[:, 1:] - info.theta[:, :1]
    jacobian = jnp.kron(rows, jnp.eye(len(info.factor) // design.width))
    first = int(design.intercept)
    aliased = jnp.concatenate([jnp.repeat(info.aliased[:first], intercepts), info.aliased[first:]])
    return Quantities.of(info, matmul(rows, theta), jacobian, aliased[: len(rows)])
