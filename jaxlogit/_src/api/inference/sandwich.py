"""The covariance of the estimates, by the model or by a sandwich."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.api.inference.information import Information, free_classes, without_own_row
from jaxlogit._src.numerics.arrays import cross, epsilon, matmul, power_of_two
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
    undefined: Array | None = None
    """For traced data, whether a `weight_kind` is lacking, or the clusters cut a stratum."""

    @property
    def two_way(self) -> bool:
        return self.clusters is not None and len(self.clusters) > 1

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
            return f"{'two-way ' if self.two_way else ''}cluster-robust ({self.kind})"
        return "model-based" if self.kind == "model" else f"robust ({self.kind})"


def _count(clusters: Array, copies: Array) -> Array:
    """The number of clusters that have positive weight."""
    return (jax.ops.segment_sum(copies, clusters, len(clusters)) > 0).sum()


class Covariance(NamedTuple):
    """A covariance matrix in units near the standard errors, whose own squares may not be held."""

    scaled: Array
    units: Array

    @classmethod
    def of(cls, root: Array, middle: Array | None = None) -> "Covariance":
        """`root @ middle @ root.T`."""
        largest = jnp.abs(lax.stop_gradient(root)).max(axis=1)
        units = jnp.where(largest > 0, power_of_two(largest), 1)
        root = root * (1 / units)[:, None]
        if middle is None:
            return cls(matmul(root, root.T), units)
        scaled = matmul(matmul(root, middle), root.T)
        return cls((scaled + scaled.T) / 2, units)

    def unless(self, invalid: Array) -> "Covariance":
        return self._replace(scaled=jnp.where(invalid, jnp.nan, self.scaled))

    @property
    def matrix(self) -> Array:
        """It has NaN for an entry whose size is beyond the dtype, and never a false 0."""
        limits, units = jnp.finfo(self.scaled.dtype), self.units
        variances = jnp.abs(jnp.diagonal(lax.stop_gradient(self.scaled)))
        exponents = jnp.log2(units) + jnp.log2(jnp.where(variances > 0, variances, 1)) / 2
        sizes = exponents[:, None] + exponents
        beyond = (sizes < limits.minexp) | (sizes >= limits.maxexp)
        return jnp.where(beyond, jnp.nan, self.scaled * units[:, None] * units)


def covariance_of(jacobian: Array, info: Information, errors: Errors, copies: Array) -> Covariance:
    """The delta method's covariance of quantities whose gradients are the rows of `jacobian`."""
    root, count = matmul(jacobian, info.factor), copies.sum()
    if errors.kind == "model":
        return Covariance.of(root / jnp.sqrt(count))

    def meat(clusters: Array | None) -> Array:
        found, scale = _meat(info, errors.kind, clusters, copies), count
        if clusters is not None:
            groups = _count(clusters, copies).astype(count.dtype)
            # The total of a single cluster is the gradient, which is zero whatever the data.
            found = found * jnp.where(groups > 1, 1, jnp.nan)
            scale = groups / (groups - 1) * (count - 1)
        return found * scale / (count - info.n_params) if errors.kind == "HC1" else found

    parts = [meat(None)] if errors.clusters is None else [meat(way) for way in errors.clusters]
    # Pairs of rows that share both clusters have been counted twice (Cameron, Gelbach and Miller).
    total = parts[0] if len(parts) == 1 else parts[0] + parts[1] - parts[2]
    found = Covariance.of(root, total)
    return found if errors.undefined is None else found.unless(errors.undefined)


def _meat(info: Information, kind: str, clusters: Array | None, copies: Array) -> Array:
    """The sandwich's meat: the mean score's covariance, in a basis that whitens the Hessian."""
    source = info.objective.source
    slopes = free_classes(info.objective.model.slope(info.logits, info.targets))
    copies = jnp.where(copies > 0, copies, 1)
    if kind == "HC3":
        slopes = _left_out(slopes, info, info.rows.weights / copies)
    if clusters is None and info.logits.ndim == 1 and "rows" in source._supports:
        squares = (info.rows.weights * slopes[:, 0]) ** 2 / copies
        return info.matrix.gram(squares, info.factor)
    scores, weights = source._observation_scores(info.scores(slopes), info, clusters is None)
    weighted = weights[:, None] * scores
    if clusters is None:
        return cross(weighted, weighted / copies[:, None])
    totals = jax.ops.segment_sum(weighted, clusters, len(scores))
    return cross(totals, totals)


def _left_out(slopes: Array, info: Information, share_of_copy: Array) -> Array:
    """Each observation's slope after a Newton step without it: `slope / (1 - leverage)`."""
    covariances, hessians = info.row_matrices()
    hats = share_of_copy[:, None, None] * matmul(hessians, covariances)
    slopes, room = jax.vmap(without_own_row)(hats, slopes)
    # If a row's leverage is 1 to within rounding, the fit without it is not determined.
    return jnp.where(room[:, None] > 100 * epsilon(), slopes, jnp.nan)
