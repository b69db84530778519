"""Any optax transformation as a solver, on all rows or on minibatches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.base import Need, Problem, Solver, Step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optax(Solver):
    """An optax `transformation`, step for step as in a hand-written loop over your parameters.

    With `batch_size`, an iteration is an epoch of minibatches, shuffled by `key`. Without it,
    the transformation itself can be passed as `solver`.
    """

    transformation: Any = field(metadata={"static": True})
    batch_size: int | None = field(default=None, metadata={"static": True})
    key: Any = None

    has_learning_rate = True

    @property
    def name(self) -> str:
        return "Optax" if self.batch_size is None else "Minibatching"

    @property
    def needs(self) -> set[Need]:
        return (
            {"smooth"} if self.batch_size is None else {"smooth", "rows", "dense X", "one device"}
        )

    @property
    def default_max_iter(self) -> int:
        return 10_000 if self.batch_size is None else 100

    def init(self, problem: Problem, point: Point) -> tuple[Any, Array]:
        state = self.transformation.init(problem.as_tree(point.theta))
        return lax.stop_gradient(state), jnp.int32(0)

    def step(
        self, problem: Problem, point: Point, state: Any, preconditioner: Preconditioner
    ) -> Step:
        memory, epoch = state
        if self.batch_size is None:
            theta, memory = self._update(problem, point, memory)
        else:
            theta, memory = self._epoch(
                cast(Objective, problem), point.theta, memory, epoch, self.batch_size
            )
        return Step(problem.evaluate(theta), (memory, epoch + 1), jnp.ones((), bool))

    def user_code(self) -> Callable[[Any], Any]:
        def one_update(params: Any) -> Any:
            def value_fn(params: Any) -> Array:
                return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(params)))

            state = self.transformation.init(params)
            return self._optax_update(params, value_fn(params), params, state, value_fn)

        return one_update

    def _optax_update(
        self, params: Any, value: Array, gradient: Any, state: Any, value_fn: Callable[..., Array]
    ) -> tuple[Any, Any]:
        import optax  # Here, because importing it takes as long as compiling a fit.

        updates, state = optax.with_extra_args_support(self.transformation).update(
            gradient, state, params, value=value, grad=gradient, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), state

    def _update(self, problem: Problem, point: Point, state: Any) -> tuple[Array, Any]:
        def value_fn(params: Any) -> Array:
            # One pass gives the value and its gradient, so no derivative goes through the pass.
            theta = problem.from_tree(params)
            at = problem.evaluate(lax.stop_gradient(theta))
            return at.value + jnp.sum(at.gradient * (theta - at.theta))

        params, gradient = problem.as_tree(point.theta), problem.as_tree(point.gradient)
        params, state = self._optax_update(params, point.value, gradient, state, value_fn)
        return lax.stop_gradient((problem.from_tree(params), state))

    def _epoch(
        self, objective: Objective, theta: Array, state: Any, epoch: Array, batch_size: int
    ) -> tuple[Array, Any]:
        n = objective.design.n_rows
        size = min(batch_size, n)
        key = jax.random.key(0) if self.key is None else self.key
        order = jax.random.permutation(jax.random.fold_in(key, epoch), n)
        batches = jnp.pad(order, (0, -n % size), constant_values=-1).reshape(-1, size)

        def visit(carried: tuple[Array, Any], rows: Array) -> tuple[tuple[Array, Any], None]:
            real, rows = rows >= 0, jnp.maximum(rows, 0)
            batch = objective.take(rows, real * n / real.sum())
            return self._update(batch, batch.evaluate(carried[0]), carried[1]), None

        return lax.scan(visit, (theta, state), batches)[0]
