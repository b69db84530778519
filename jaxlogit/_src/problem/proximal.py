"""The prox of a penalty with kinks, and its derivatives, over working parameters.

Where the prox maps `v` to `x`, its Jacobian `J` describes the penalty near `x`. The range of `J`
holds the moves that meet no kink, and along them the penalty's curvature is `J^-1 - I`. Those hold
in *steps*: coordinates in which the prox has a step of 1, and `J` is symmetric.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, by_row, divide, epsilon
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.terms import Linear, Term, as_matrix, rough_diagonal


class Landing(NamedTuple):
    """Of a step down the gradient, and then through the prox."""

    aimed: Array
    theta: Array
    subgradient: Array
    """Of the penalty, at `theta`."""


class Proximal(NamedTuple):
    term: Term
    l1: Array | None
    step: Array
    """For each row of `theta`, in the penalty's own units."""

    @classmethod
    def of(cls, term: Term, l1: Array | None, curvature: Array) -> "Proximal":
        """With the longest steps that the Hessian's diagonal allows."""
        return cls(term, l1, _longest_steps(term, curvature).sums)

    def lengths(self, like: Array) -> Array:
        """The steps in working units."""
        return along_rows(self.step / _units(self.term, len(like)) ** 2, like)

    def value(self, theta: Array) -> Array:
        return _value(self, theta).sums

    def land(self, theta: Array, gradient: Array) -> Landing:
        return _land(self, theta, gradient).sums

    def jacobian(self, aimed: Array) -> Linear:
        return lambda u: _jacobian_times(self, aimed, u).sums

    def jacobian_matrix(self, aimed: Array) -> Array:
        return _jacobian_matrix(self, aimed).sums

    def jacobian_diagonals(self, aimed: Array) -> tuple[Array, Array]:
        """Roughly those of `J @ J` and of `J - J @ J`."""
        return _jacobian_diagonals(self, aimed).sums

    def retract(self, landing: Landing, move: Array) -> Array:
        """`landing.theta + move`, but what would cross a kink stays on it."""
        return _retract(self, landing, move).sums

    def excess(self, theta: Array, landing: Landing) -> Array:
        """At least how far the penalty at `theta` lies above its tangent at `landing`."""
        return _excess(self, theta, landing).sums

    def outgrown(self, theta: Array, moves: Array) -> Array:
        """The rows of any block that `moves` exceed, since a norm only bends within its size."""
        return _outgrown(self.term, theta, moves).sums

    def evenness(self, theta: Array, curvature: Array) -> Array:
        """For each row, the least in its block of step times curvature, which is at most 1.

        Rounding in `J` passes for a curvature of epsilon over the step. Where a block's units
        differ, that outweighs the data's, unless it is discounted by this.
        """
        return _evenness(self, theta, curvature).sums

    def apply(self, theta: Array) -> Array:
        """Traced."""
        term, penalty = self.term, self.term.penalty
        if self.l1 is not None:
            reach = self.lengths(theta) * along_rows(self.l1, theta)
            theta = theta - jnp.clip(theta, -reach, reach)
        step = along_rows(self.step[term.rows], theta)
        step = step.max() if penalty.blocks() is None else step
        coef = call_user(type(penalty).prox, penalty, term.coef(theta), step)
        return theta.at[term.rows].set(coef / along_rows(term.unit, theta))


def _units(term: Term, width: int) -> Array:
    after = width - term.rows.stop
    return xp.concatenate([xp.ones(term.start), term.unit, xp.ones(after)])


def _block_maxima(term: Term, values: Array) -> Array:
    blocks, own = term.penalty.blocks(), values[term.rows]
    if blocks is None:
        return values.at[term.rows].set(own.max(initial=-jnp.inf))
    return values.at[term.rows].set(jax.ops.segment_max(own, blocks, len(own))[blocks])


def _total(proximal: Proximal, theta: Array) -> Array:
    l1 = 0 if proximal.l1 is None else along_rows(proximal.l1, theta)
    return proximal.term(theta) + jnp.sum(l1 * jnp.sign(theta) * theta)


def _linearized(proximal: Proximal, aimed: Array) -> Linear:
    root, change = jnp.sqrt(proximal.lengths(aimed)), jax.linearize(proximal.apply, aimed)[1]
    # A plain formula for a norm has no derivative at zero, where a prox is flat.
    sound = jnp.isfinite(change(jnp.ones_like(aimed)))
    return lambda u: jnp.where(sound, change(root * u), 0) / root


@kernel
def _longest_steps(term: Term, curvature: Array) -> Found:
    largest = _block_maxima(term, by_row(curvature) / _units(term, len(curvature)) ** 2)
    return Found(sums=jax.lax.stop_gradient(1 / jnp.where(largest > 1e-30, largest, 1)))


@kernel
def _outgrown(term: Term, theta: Array, moves: Array) -> Found:
    sizes, moves = (by_row(jnp.abs(a)) * _units(term, len(a)) for a in (theta, moves))
    if term.penalty.blocks() is None:  # any coefficient could be a block
        beyond = _block_maxima(term, (sizes > 0) * (moves - sizes)) > 0
    else:
        beyond = _block_maxima(term, moves) > _block_maxima(term, sizes)
    own = jnp.zeros(len(theta), bool).at[term.rows].set(True)
    return Found(sums=beyond & own)


@kernel
def _evenness(proximal: Proximal, theta: Array, curvature: Array) -> Found:
    product = by_row(proximal.lengths(theta) * curvature)
    product = jnp.where(by_row(jnp.abs(theta)) > 0, product, 1)
    return Found(sums=jnp.clip(-_block_maxima(proximal.term, -product), 0, 1))


@kernel
def _value(proximal: Proximal, theta: Array) -> Found:
    return Found(sums=_total(proximal, theta))


@kernel
def _land(proximal: Proximal, theta: Array, gradient: Array) -> Found:
    lengths = proximal.lengths(theta)
    aimed = theta - lengths * gradient
    landed = proximal.apply(aimed)
    landed = jnp.where(jnp.isnan(landed) & (aimed == 0), 0, landed)  # 0 / 0, in a plain formula
    by_prox, by_value = (aimed - landed) / lengths, jax.grad(_total, 1)(proximal, landed)
    # A short step loses the subgradient's digits, which the value's own derivative still has.
    agree = jnp.abs(by_value - by_prox) <= 8 * epsilon() * jnp.abs(aimed) / lengths
    return Found(sums=Landing(aimed, landed, jnp.where(agree, by_value, by_prox)))


@kernel
def _jacobian_times(proximal: Proximal, aimed: Array, u: Array) -> Found:
    return Found(sums=_linearized(proximal, aimed)(u))


@kernel
def _jacobian_matrix(proximal: Proximal, aimed: Array) -> Found:
    return Found(sums=as_matrix(_linearized(proximal, aimed), aimed.shape))


@kernel
def _jacobian_diagonals(proximal: Proximal, aimed: Array) -> Found:
    jacobian = _linearized(proximal, aimed)
    operators: list[Any] = [lambda u: jacobian(jacobian(u)), lambda u: jacobian(u - jacobian(u))]
    return Found(sums=tuple(rough_diagonal(operator, aimed.shape) for operator in operators))


@kernel
def _retract(proximal: Proximal, landing: Landing, move: Array) -> Found:
    # With this step the prox undoes its own subgradient, and swallows an overshoot of the move.
    term, units = proximal.term, _units(proximal.term, len(move))
    length = _block_maxima(term, by_row(jnp.abs(move)) * units)
    slope = _block_maxima(term, by_row(jnp.abs(landing.subgradient)) / units)
    wide = proximal._replace(step=jnp.maximum(divide(length, slope), epsilon() * proximal.step))
    landed = wide.apply(landing.theta + move + wide.lengths(move) * landing.subgradient)
    return Found(sums=jnp.where(jnp.isnan(landed), landing.theta, landed))


@kernel
def _excess(proximal: Proximal, theta: Array, landing: Landing) -> Found:
    _, there, subgradient = landing
    base, apart = _total(proximal, there), theta - there
    rounding = 2 * epsilon() * (jnp.abs(base) + jnp.sum(jnp.abs(subgradient * there)))

    def above_tangent(at: Array) -> Array:
        return _total(proximal, at) - base - jnp.sum(subgradient * (at - there))

    slopes = jax.grad(_total, 1)(proximal, theta) - subgradient
    by_slopes = jnp.abs(jnp.sum(jnp.where(apart == 0, 0, slopes * apart)))
    excess = jnp.fmin(jnp.abs(above_tangent(theta)) + rounding, by_slopes)
    # A wrong prox gives no tangent. Within a thousandth, a bend is too slight to hide that.
    below = -jnp.minimum(above_tangent(0.999 * there), above_tangent(1.001 * there))
    return Found(sums=jnp.where(below > 4 * rounding + 1e-5 * jnp.abs(base), jnp.inf, excess))
