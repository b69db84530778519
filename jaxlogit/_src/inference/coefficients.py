"""From working parameters to the coefficients that users read."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.inference.information import Information, against_class_0
from jaxlogit._src.inference.sandwich import Errors, covariance_of


class Coefficients(NamedTuple):
    values: Array
    covariance: Array
    aliased: Array
    separated: Array

    def masked_covariance(self) -> Array:
        missing = (self.aliased | self.separated).ravel()
        return xp.where(missing[:, None] | missing, np.nan, self.covariance)


def delta_method(
    values: Array, jacobian: Array, aliased: Array, info: Information, errors: Errors, copies: Array
) -> Coefficients:
    """For `values` with a row for each entry of `aliased`, and a row of `jacobian` each."""
    aliased = xp.broadcast_to(along_rows(aliased, values), values.shape)
    separated = info.undetermined(jacobian).reshape(values.shape) & ~aliased
    return Coefficients(values, covariance_of(jacobian, info, errors, copies), aliased, separated)


def coefficients(info: Information, errors: Errors, copies: Array) -> Coefficients:
    """In the user's units, with the intercept first if there is one."""
    design = info.objective.design
    to_user, intercept = design.to_user(xp.eye(design.width))
    if design.intercept:
        to_user = xp.vstack([intercept, to_user])
    jacobian = xp.kron(to_user, xp.eye(len(info.factor) // design.width))
    values = xp.matmul(to_user, against_class_0(info.theta))
    return delta_method(values, jacobian, info.aliased, info, errors, copies)
