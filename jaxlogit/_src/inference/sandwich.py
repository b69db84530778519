"""The covariance of the estimates, by the model or by a sandwich."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.inference.information import Fitted, Information, free_classes
from jaxlogit._src.models.base import Model
from jaxlogit._src.numerics.arrays import cross, epsilon, matmul
from jaxlogit._src.numerics.factorizations import solve_small
from jaxlogit._src.problem.inputs import Inputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Errors:
    """Which standard errors are wanted."""

    clusters: Array | None
    """Cluster numbers from 0, in one row for each way of clustering.

    Two-way clustering has a third row, which numbers the intersections.
    """
    kind: str = field(metadata={"static": True})
    sampling: bool = field(metadata={"static": True})
    ambiguous: Array | None = None
    """For traced data, whether the errors depend on a `weight_kind` that was not given."""

    def copies(self, inputs: Inputs) -> Array:
        """How many observations each row stands for."""
        if inputs.weights is None:
            return jnp.ones(len(inputs.y))
        return (inputs.weights > 0).astype(float) if self.sampling else inputs.weights.astype(float)

    def count_clusters(self, copies: Array) -> Array | None:
        if self.clusters is None:
            return None
        return jnp.stack([_count(way, copies) for way in self.clusters[:2]]).min()

    def describe(self) -> str:
        if self.clusters is not None:
            return f"{'two-way ' * (len(self.clusters) > 1)}cluster-robust ({self.kind})"
        return "model-based" if self.kind == "model" else f"robust ({self.kind})"


def _count(clusters: Array, copies: Array) -> Array:
    """The number of clusters that have positive weight."""
    return (
        jax.ops.segment_sum(copies[: len(clusters)], jnp.asarray(clusters), len(clusters)) > 0
    ).sum()


def count_parameters(info: Information) -> Array:
    return (~info.aliased).sum() * (len(info.factor) // len(info.aliased))


def covariance_of(jacobian: Array, info: Information, errors: Errors, copies: Array) -> Array:
    """The delta method's covariance of quantities whose gradients are the rows of `jacobian`."""
    objective, root, count = info.objective, matmul(jacobian, info.factor), copies.sum()
    if errors.kind == "model":
        return matmul(root, root.T) / count
    fitted = Fitted.of(objective, info.logits, info.factor, info.theta)

    def meat(clusters: Array | None) -> Array:
        scale = count
        if clusters is not None:
            groups = _count(clusters, copies).astype(count.dtype)
            clusters = jnp.pad(jnp.asarray(clusters), (0, len(copies) - len(clusters)))
            scale = groups / (groups - 1) * (count - 1)
        found = _meat(fitted, objective.source, errors.kind, clusters, copies)
        if clusters is not None:
            # The total of a single cluster is the gradient, which is zero whatever the data.
            found = found * jnp.where(groups > 1, 1, jnp.nan)
        return found * scale / (count - count_parameters(info)) if errors.kind == "HC1" else found

    parts = [meat(None)] if errors.clusters is None else [meat(way) for way in errors.clusters]
    # Pairs of rows that share both clusters have been counted twice (Cameron, Gelbach and Miller).
    total = parts[0] if len(parts) == 1 else parts[0] + parts[1] - parts[2]
    matrix = matmul(matmul(root, total), root.T)
    matrix = (matrix + matrix.T) / 2
    return matrix if errors.ambiguous is None else jnp.where(errors.ambiguous, jnp.nan, matrix)


def _meat(fitted: Fitted, source: Model, kind: str, clusters: Array | None, copies: Array) -> Array:
    """The sandwich's meat: the mean score's covariance, in a basis that whitens the Hessian."""
    slopes = free_classes(fitted.model.slope(fitted.logits, fitted.targets))
    copies = jnp.where(copies > 0, copies, 1)
    if kind == "HC3":
        slopes = _left_out(slopes, fitted, fitted.rows.weights / copies)
    if clusters is None and fitted.logits.ndim == 1 and "rows" in source._supports:
        squares = (fitted.rows.weights * slopes[:, 0]) ** 2 / copies
        return fitted.matrix.gram(squares, fitted.factor)
    scores, weights = source._observation_scores(fitted.scores(slopes), fitted, clusters is None)
    weighted = weights[:, None] * scores
    if clusters is None:
        return cross(weighted, weighted / copies[:, None])
    totals = jax.ops.segment_sum(weighted, clusters, len(scores))
    return cross(totals, totals)


def _left_out(slopes: Array, fitted: Fitted, share_of_copy: Array) -> Array:
    """Each observation's slope after a Newton step without it: `slope / (1 - leverage)`."""
    covariances, hessians = fitted.row_matrices()
    rest = jnp.eye(slopes.shape[1]) - share_of_copy[:, None, None] * matmul(hessians, covariances)
    if slopes.shape[1] == 1:
        # If a row's leverage is 1 to within rounding, the fit without it is not determined.
        return slopes / jnp.where(rest[:, 0] > 100 * epsilon(), rest[:, 0], jnp.nan)
    return jax.vmap(solve_small)(rest, slopes)
