"""Loops that try ever shorter steps, and keep what they have found."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import TRUE, integer, real

T = TypeVar("T")


class Trials(NamedTuple, Generic[T]):
    best: T
    length: Array
    tries: Array
    goes_on: Array


def best_trial(trial: Callable[[Trials[T]], Trials[T]], first: T, wanted: Array = TRUE) -> T:
    """Repeat `trial` from a length of 1 for as long as it goes on, and return the best it found."""
    start = Trials(first, real(1), integer(0), wanted)
    return lax.while_loop(lambda trials: trials.goes_on, trial, start).best


def backtrack(
    attempt: Callable[[Array], tuple[T, Array]], otherwise: T, shortest: ArrayLike,
    ratio: int = 3, second: ArrayLike = np.inf,
) -> T:  # fmt: skip
    """What `attempt(length)` finds at the first length that it accepts; or `otherwise`.

    The lengths start at 1 and fall by `ratio` while they exceed `shortest`. After the first, none
    is above `second`.
    """

    def trial(trials: Trials[T]) -> Trials[T]:
        found, accepted = attempt(trials.length)
        length = jnp.minimum(trials.length / ratio, second)
        goes_on = ~accepted & (length > shortest)
        return Trials(select(accepted, found, trials.best), length, trials.tries, goes_on)

    return best_trial(trial, otherwise, jnp.less(shortest, 1))
