"""From working parameters to the coefficients that users read."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.inference.information import Information, against_class_0
from jaxlogit._src.inference.sandwich import Errors, covariance_of
from jaxlogit._src.numerics.arrays import along_rows, matmul
from jaxlogit._src.problem.objective import Objective


class Coefficients(NamedTuple):
    values: Array
    covariance: Array
    aliased: Array
    separated: Array

    def masked_covariance(self) -> Array:
        missing = (self.aliased | self.separated).ravel()
        return jnp.where(missing[:, None] | missing, np.nan, self.covariance)


def delta_method(
    values: Array, jacobian: Array, aliased: Array, info: Information, errors: Errors, copies: Array
) -> Coefficients:
    """The covariance of functions of the parameters, and which of them are not identified.

    `values` has a row for each entry of `aliased`, and `jacobian` has a row for each value.
    """
    aliased = jnp.broadcast_to(along_rows(aliased, values), values.shape)
    separated = info.undetermined(jacobian).reshape(values.shape) & ~aliased
    return Coefficients(values, covariance_of(jacobian, info, errors, copies), aliased, separated)


def to_user(objective: Objective) -> tuple[Array, int]:
    """The linear map from working parameters to the table's rows, and how many are intercepts."""
    coef, intercept = objective.source._to_user(
        *objective.design.to_user(jnp.eye(objective.design.width))
    )
    rows = jnp.vstack([intercept, coef]) if objective.design.intercept else coef
    return rows, len(rows) - len(coef)


def coefficients(info: Information, errors: Errors, copies: Array) -> Coefficients:
    """The coefficients and their covariance in the user's units, with any intercepts first."""
    design, (rows, intercepts) = info.objective.design, to_user(info.objective)
    jacobian = jnp.kron(rows, jnp.eye(len(info.factor) // design.width))
    values, first = matmul(rows, against_class_0(info.theta)), int(design.intercept)
    aliased = [jnp.repeat(info.aliased[:first], intercepts), info.aliased[first:]]
    return delta_method(
        values, jacobian, jnp.concatenate(aliased)[: len(rows)], info, errors, copies
    )
