"""The covariance of the estimates, by the model or by a sandwich."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import cross, epsilon, matmul
from jaxlogit._src.basics.factorizations import solve_small
from jaxlogit._src.inference import information
from jaxlogit._src.inference.information import Information
from jaxlogit._src.problem.inputs import Inputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Errors:
    """Which standard errors are wanted."""

    clusters: Array | None
    """Numbered from 0, and below the number of rows."""
    kind: str = field(metadata={"static": True})
    sampling: bool = field(metadata={"static": True})

    def copies(self, inputs: Inputs) -> Array:
        """How many observations each row stands for."""
        if inputs.weights is None:
            return jnp.ones(len(inputs.y))
        return (inputs.weights > 0).astype(float) if self.sampling else inputs.weights

    def describe(self) -> str:
        if self.clusters is not None:
            return f"cluster-robust ({self.kind})"
        return "model-based" if self.kind == "model" else f"robust ({self.kind})"


def count_parameters(info: Information) -> Array:
    return jnp.sum(~info.aliased) * (len(info.factor) // len(info.aliased))


def covariance_of(jacobian: Array, info: Information, errors: Errors, copies: Array) -> Array:
    """Of the quantities whose gradients are the rows of `jacobian`: the delta method."""
    root = matmul(jacobian, info.factor)
    if errors.kind == "model":
        return matmul(root, root.T) / copies.sum()
    matrix = matmul(matmul(root, _meat(info, errors, copies)), root.T)
    return (matrix + matrix.T) / 2


def _meat(info: Information, errors: Errors, copies: Array) -> Array:
    """The covariance of the mean score, in the basis where the Hessian is the identity."""
    objective, count = info.objective, copies.sum()
    slopes = information.row_slopes(objective.model, info.logits, objective.targets)
    slopes = information.free_classes(slopes)
    share_of_copy = objective.weights / jnp.where(copies > 0, copies, 1)
    if errors.kind == "HC3":
        slopes = _left_out(slopes, info, share_of_copy)
    scores = objective.design.scan(
        lambda block, _, slopes: (information.row_scores(block, slopes, info.factor), None),
        objective.weights,
        slopes,
    )[0]
    weighted = objective.weights[:, None] * scores
    residual_count = count - count_parameters(info)
    if errors.clusters is None:
        meat, correction = cross(weighted, share_of_copy[:, None] * scores), count / residual_count
    else:
        totals = jax.ops.segment_sum(weighted, errors.clusters, len(scores))
        groups = jnp.sum(jax.ops.segment_sum(copies, errors.clusters, len(scores)) > 0)
        # The total of a single cluster is the gradient, which is zero whatever the data.
        meat = cross(totals, totals) * jnp.where(groups > 1, 1, jnp.nan)
        correction = groups / (groups - 1) * (count - 1) / residual_count
    return meat * correction if errors.kind == "HC1" else meat


def _left_out(slopes: Array, info: Information, share_of_copy: Array) -> Array:
    """Each observation's slope after a Newton step without it: `slope / (1 - leverage)`."""
    covariances, hessians = information.row_matrices(info.objective, info.logits, info.factor)
    hat = share_of_copy[:, None, None] * matmul(hessians, covariances)
    rest = jnp.eye(slopes.shape[1]) - hat
    if slopes.shape[1] == 1:
        return slopes / jnp.where(rest[:, 0] > 100 * epsilon(hat), rest[:, 0], jnp.nan)
    return jax.vmap(solve_small)(rest, slopes)
