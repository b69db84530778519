"""The covariance of the estimates, by the model or by a sandwich."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import epsilon
from jaxlogit._src.basics.factorizations import solve_small
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.inference.information import Fitted, Information, free_classes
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
            return xp.ones(len(inputs.y))
        return (inputs.weights > 0).astype(float) if self.sampling else inputs.weights.astype(float)

    def count_clusters(self, copies: Array) -> Array | None:
        if self.clusters is None:
            return None
        n = len(self.clusters)
        return (xp.segment_sum(copies[:n], self.clusters, n) > 0).sum()

    def describe(self) -> str:
        if self.clusters is not None:
            return f"cluster-robust ({self.kind})"
        return "model-based" if self.kind == "model" else f"robust ({self.kind})"


def count_parameters(info: Information) -> Array:
    return (~info.aliased).sum() * (len(info.factor) // len(info.aliased))


def covariance_of(jacobian: Array, info: Information, errors: Errors, copies: Array) -> Array:
    """Of the quantities whose gradients are the rows of `jacobian`: the delta method."""
    design, root, count = info.objective.design, xp.matmul(jacobian, info.factor), copies.sum()
    if errors.kind == "model":
        return xp.matmul(root, root.T) / count
    if (groups := errors.count_clusters(copies)) is not None:
        groups = groups.astype(count.dtype)
        errors = replace(errors, clusters=design.fill(xp.asarray(errors.clusters)))
    meat = _meat(Fitted.of(info.objective, info.logits, info.factor), errors, copies).sums
    matrix = xp.matmul(xp.matmul(root, design.trim(meat, 0, 1)), root.T)
    if groups is not None:
        # The total of a single cluster is the gradient, which is zero whatever the data.
        matrix = matrix * xp.where(groups > 1, 1, jnp.nan)
    if errors.kind == "HC1":
        scale = count if groups is None else groups / (groups - 1) * (count - 1)
        matrix = matrix * scale / (count - count_parameters(info))
    return (matrix + matrix.T) / 2


@kernel
def _meat(fitted: Fitted, errors: Errors, copies: Array) -> Found:
    """The mean score's covariance where the Hessian is the identity."""
    weights, slopes = (
        fitted.rows.weights,
        free_classes(fitted.model.slope(fitted.logits, fitted.targets)),
    )
    share_of_copy = weights / jnp.where(copies > 0, copies, 1)
    scores = fitted.scores(
        _left_out(slopes, fitted, share_of_copy) if errors.kind == "HC3" else slopes
    )
    weighted = weights[:, None] * scores
    if errors.clusters is None:
        return Found(sums=xp.cross(weighted, share_of_copy[:, None] * scores))
    totals = jax.ops.segment_sum(weighted, errors.clusters, len(scores))
    return Found(sums=xp.cross(totals, totals))


def _left_out(slopes: Array, fitted: Fitted, share_of_copy: Array) -> Array:
    """Each observation's slope after a Newton step without it: `slope / (1 - leverage)`."""
    covariances, hessians = fitted.row_matrices()
    rest = jnp.eye(slopes.shape[1]) - share_of_copy[:, None, None] * xp.matmul(
        hessians, covariances
    )
    if slopes.shape[1] == 1:
        return slopes / jnp.where(rest[:, 0] > 100 * epsilon(), rest[:, 0], jnp.nan)
    return jax.vmap(solve_small)(rest, slopes)
