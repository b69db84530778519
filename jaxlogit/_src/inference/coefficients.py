"""From working parameters to the coefficients that users read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, matmul
from jaxlogit._src.inference.information import Information, against_class_0
from jaxlogit._src.inference.sandwich import Errors, covariance_of


class Coefficients(NamedTuple):
    values: Array
    covariance: Array
    aliased: Array
    separated: Array

    def masked_covariance(self) -> Array:
        missing = (self.aliased | self.separated).ravel()
        return jnp.where(missing[:, None] | missing, jnp.nan, self.covariance)


def delta_method(
    values: Array, jacobian: Array, aliased: Array, info: Information, errors: Errors, copies: Array
) -> Coefficients:
    """For `values` with a row for each entry of `aliased`, and a row of `jacobian` each."""
    aliased = jnp.broadcast_to(along_rows(aliased, values), values.shape)
    separated = info.undetermined(jacobian).reshape(values.shape) & ~aliased
    return Coefficients(values, covariance_of(jacobian, info, errors, copies), aliased, separated)


def coefficients(info: Information, errors: Errors, copies: Array) -> Coefficients:
    """In the user's units, with the intercept first if there is one."""
    design = info.objective.design
    to_user, intercept = design.to_user(jnp.eye(design.width))
    if design.intercept:
        to_user = jnp.vstack([intercept, to_user])
    jacobian = jnp.kron(to_user, jnp.eye(len(info.factor) // design.width))
    values = matmul(to_user, against_class_0(info.theta))
    return delta_method(values, jacobian, info.aliased, info, errors, copies)
