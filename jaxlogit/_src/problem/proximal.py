"""The prox of a penalty with kinks, and its derivatives, over working parameters.

Where the prox maps `v` to `x`, its Jacobian `J` describes the penalty near `x`. The range of `J`
holds the moves that meet no kink, and along them the penalty's curvature is `J^-1 - I`. Those hold
in *steps*: coordinates in which the prox has a step of 1, and `J` is symmetric.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.numerics.arrays import along_rows, by_row, divide, epsilon
from jaxlogit._src.problem.terms import Linear, Term


class ProximalPoint(NamedTuple):
    """A proximal gradient step, which goes to `aimed` and then through the prox to `theta`."""

    aimed: Array
    theta: Array
    subgradient: Array
    """A subgradient of the penalty at `theta`."""


class Proximal(NamedTuple):
    term: Term
    l1: Array | None
    step: Array
    """The step size for each row of `theta`, in the penalty's own units."""

    @classmethod
    def of(cls, term: Term, l1: Array | None, curvature: Array) -> "Proximal":
        """The prox with the longest steps that the Hessian's diagonal, `curvature`, allows."""
        largest = _block_maxima(term, by_row(curvature) / _units(term, len(curvature)) ** 2)
        return cls(term, l1, lax.stop_gradient(1 / jnp.where(largest > 1e-30, largest, 1)))

    def lengths(self, like: Array) -> Array:
        """The steps in working units."""
        return along_rows(self.step / _units(self.term, len(like)) ** 2, like)

    def value(self, theta: Array) -> Array:
        l1 = 0 if self.l1 is None else along_rows(self.l1, theta)
        return self.term(theta) + jnp.sum(l1 * jnp.sign(theta) * theta)

    def apply(self, theta: Array) -> Array:
        term, penalty = self.term, self.term.penalty
        if self.l1 is not None:
            reach = self.lengths(theta) * along_rows(self.l1, theta)
            theta = theta - jnp.clip(theta, -reach, reach)
        step = along_rows(self.step[term.rows], theta)
        step = step.max() if penalty.blocks() is None else step
        coef = call_user(type(penalty).prox, penalty, term.coef(theta), term.scaled(step))
        return theta.at[term.rows].set(coef / along_rows(term.unit, theta))

    def point_from(self, theta: Array, gradient: Array) -> ProximalPoint:
        lengths = self.lengths(theta)
        aimed = theta - lengths * gradient
        after = self.apply(aimed)
        after = jnp.where(jnp.isnan(after) & (aimed == 0), 0, after)  # 0 / 0, in a naive formula
        by_prox, by_value = (aimed - after) / lengths, jax.grad(self.value)(after)
        # A short step loses the subgradient's digits, which the value's own derivative still has.
        agree = jnp.abs(by_value - by_prox) <= 8 * epsilon() * jnp.abs(aimed) / lengths
        return ProximalPoint(aimed, after, jnp.where(agree, by_value, by_prox))

    def jacobian(self, aimed: Array) -> Linear:
        root, change = jnp.sqrt(self.lengths(aimed)), jax.linearize(self.apply, aimed)[1]
        # A naive formula for a norm has no derivative at zero, where a prox is flat.
        sound = jnp.isfinite(change(jnp.ones_like(aimed)))
        return lambda u: jnp.where(sound, change(root * u), 0) / root

    def lengthened(self, prox_point: ProximalPoint) -> tuple["Proximal", Array]:
        """A prox with longer steps, and the point that it maps to `prox_point.theta`.

        One stiff column makes its block's step so short that `J - J @ J` is only rounding. A long
        step would mix that column with the others, so this takes the geometric mean of the two.
        """
        if not self.term.penalty.convex:
            return self, prox_point.aimed
        aimed, theta, subgradient = prox_point
        step = jnp.maximum(self.step, jnp.sqrt(self.step * self._step_across(theta, subgradient)))
        longer = self._replace(step=step)
        return longer, aimed + (longer.lengths(theta) - self.lengths(theta)) * subgradient

    def _step_across(self, move: Array, subgradient: Array) -> Array:
        """For each block, the step at which `subgradient` covers the length of `move`."""
        units = _units(self.term, len(move))
        length = _block_maxima(self.term, by_row(jnp.abs(move)) * units)
        return divide(length, _block_maxima(self.term, by_row(jnp.abs(subgradient)) / units))

    def retract(self, prox_point: ProximalPoint, move: Array) -> Array:
        """`prox_point.theta + move`, but what would cross a kink stays on it."""
        # With this step the prox undoes its own subgradient, and swallows an overshoot of the move.
        step = self._step_across(move, prox_point.subgradient)
        wide = self._replace(step=jnp.maximum(step, epsilon() * self.step))
        after = wide.apply(prox_point.theta + move + wide.lengths(move) * prox_point.subgradient)
        return jnp.where(jnp.isnan(after), prox_point.theta, after)

    def excess(self, theta: Array, prox_point: ProximalPoint) -> Array:
        """A bound on how far the penalty at `theta` lies above its tangent at `prox_point`."""
        _, there, subgradient = prox_point
        base = self.value(there)
        rounding = 2 * epsilon() * (jnp.abs(base) + jnp.sum(jnp.abs(subgradient * there)))

        def above_tangent(at: Array) -> Array:
            return self.value(at) - base - jnp.sum(subgradient * (at - there))

        # A wrong prox gives no tangent. Within a thousandth, a bend is too slight to hide that.
        here, *near = jax.vmap(above_tangent)(jnp.stack([theta, 0.999 * there, 1.001 * there]))
        wrong = -jnp.minimum(*near) > 4 * rounding + 1e-5 * jnp.abs(base)
        return jnp.where(wrong, jnp.inf, jnp.abs(here) + rounding)


def _units(term: Term, width: int) -> Array:
    after = width - term.rows.stop
    return jnp.concatenate([jnp.ones(term.start), term.unit, jnp.ones(after)])


def _block_maxima(term: Term, values: Array) -> Array:
    blocks, own = term.penalty.blocks(), values[term.rows]
    if blocks is None:
        return values.at[term.rows].set(own.max(initial=-jnp.inf))
    return values.at[term.rows].set(jax.ops.segment_max(own, blocks, len(own))[blocks])
