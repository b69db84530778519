"""Any optax transformation as a solver, on all rows or on minibatches."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import PyTree, Transformation
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import select
from jaxlogit._src.execution.manual_axes import call_user, from_user
from jaxlogit._src.numerics.arrays import along_rows, divide, matmul
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.results import Params
from jaxlogit._src.problem.rows import slopes_and_loss
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Need, Problem, Solver, Step

ANOTHER_KEY = (
    "`init` is of a fit that did not begin with this solver's noise key. To resume it, pass the "
    "same key, whose draws then go on. To start afresh, pass `init=result.params` and a new key."
)


@dataclass(frozen=True)
class Optax(Solver):
    """An optax `transformation`, step for step as in a hand-written loop over your parameters.

    With `batch_size`, an iteration is an epoch of minibatches, shuffled by `key`. Without it,
    the transformation itself can be passed as `solver`. Of `optax.lookahead`'s two sets of
    parameters, the fast ones are checked and returned.

    With `per_example`, `update` gets a gradient for each row along a first axis, as
    `optax.contrib.dpsgd` needs, and nothing else that depends on the rows. Their mean is the
    batch's gradient. Only `fit` takes such a solver. It runs exactly `max_iter` epochs, its
    minibatches need a `key`, and it is resumed only with the noise key that it began with.
    """

    transformation: Transformation = field(metadata={"static": True})
    batch_size: int | None = field(default=None, metadata={"static": True})
    key: Array | None = field(default=None, metadata={"static": False})
    per_example: bool = field(default=False, metadata={"static": True})
    has_learning_rate = _calls_user_code = True

    @property
    def name(self) -> str:
        if self.per_example:
            return "`per_example=True`"
        return "Optax" if self.batch_size is None else "Minibatching"

    @property
    def needs(self) -> set[Need]:
        whole = self.batch_size is None and not self.per_example
        return {"smooth"} if whole else {"smooth", "rows", "dense X", "one device"}

    @property
    def default_max_iter(self) -> int:
        return 100 if "rows" in self.needs else 10_000

    def _work(self, problem: Problem) -> int:
        if self.batch_size is None:
            return problem.work
        return problem.work + plan.epoch_work(
            cast(Objective, problem).design.n_rows, self.batch_size
        )

    def _can_go_on(self, point: Point) -> Array:
        return jnp.isfinite(point.theta).all() if self.per_example else point.finite

    def init(self, problem: Problem, point: Point) -> PyTree:
        params = problem.as_tree(point.theta)
        slow = params if _looks_ahead(self.transformation, params) else None
        state = _call(self.transformation.init, _as_optax_holds(params, slow))
        fresh = (state, slow), jnp.int32(0)
        # Updates advance a noise key, so the first is kept for `can_resume`.
        return (*fresh, _keys(state)) if self.per_example else fresh

    def can_resume(self, params: Params, state: PyTree) -> Array:
        """Whether `state` is of a per-example fit that began with this transformation's keys."""
        keys = _keys(_call(self.transformation.init, params))
        begun = state[2] if isinstance(state, tuple) and len(state) == 3 else None
        if begun is None or [*map(jnp.shape, begun)] != [*map(jnp.shape, keys)]:
            raise ValueError(ANOTHER_KEY)
        return jnp.array([*map(jnp.array_equal, begun, keys)], bool).all()

    def step(
        self, problem: Problem, point: Point, state: PyTree, preconditioner: Preconditioner
    ) -> Step:
        memory, epoch, *first_keys = state
        if self.batch_size is None:
            theta, memory = self._update(problem, point, memory)
        else:
            theta, memory = self._epoch(
                cast(Objective, problem), point.theta, memory, epoch, self.batch_size
            )
        return Step(problem.evaluate(theta), (memory, epoch + 1, *first_keys), jnp.ones((), bool))

    def _update(self, problem: Problem, point: Point, memory: PyTree) -> tuple[Array, PyTree]:
        import optax  # Here, because importing it takes as long as compiling a fit.

        def value_fn(params: PyTree) -> Array:
            # One pass gives the value and its gradient, so no derivative goes through the pass.
            theta = problem.from_tree(from_user(params))
            at = problem.evaluate(lax.stop_gradient(theta))
            return at.value + jnp.sum(at.gradient * (theta - at.theta))

        (state, slow), gradient = memory, problem.as_tree(point.gradient)
        params = _as_optax_holds(problem.as_tree(point.theta), slow)
        extra = {"value": point.value, "grad": gradient, "value_fn": value_fn}
        if _holds(state, optax.contrib.SAMState):  # it refuses those, and line searches refuse this
            extra = {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
        if self.per_example:
            gradient, extra = _row_gradients(cast(Objective, problem), point.theta), {}
        update = optax.with_extra_args_support(self.transformation).update
        updates, state = _call(update, gradient, state, params, **extra)
        if (shapes := jax.tree.map(jnp.shape, updates)) != jax.tree.map(jnp.shape, params):
            raise _refusal(f"Its updates have the shapes {shapes}, unlike the parameters")
        params = optax.apply_updates(params, updates)
        params, slow = (params, None) if slow is None else (params.fast, params.slow)
        return problem.from_tree(params), (state, slow)

    def _epoch(
        self, objective: Objective, theta: Array, state: PyTree, epoch: Array, batch_size: int
    ) -> tuple[Array, PyTree]:
        n = objective.design.n_rows
        size = min(batch_size, n)
        key = jax.random.key(0) if self.key is None else self.key
        order = jax.random.permutation(jax.random.fold_in(key, epoch), n)
        # Rows of no weight go last and are skipped, so that padding changes no batch.
        counts = objective.rows.weights > 0
        order = order[jnp.argsort(~counts[order], stable=True)]
        order = jnp.where(counts[order], order, -1)
        batches = jnp.pad(order, (0, -n % size), constant_values=-1).reshape(-1, size)

        def visit(carried: tuple[Array, PyTree], rows: Array) -> tuple[tuple[Array, PyTree], None]:
            used = rows >= 0
            batch = objective.take(
                jnp.maximum(rows, 0), used * divide(counts.sum(), 1.0 * used.sum())
            )
            after = self._update(batch, batch.evaluate(carried[0]), carried[1])
            return select(used[0], after, carried), None

        return lax.scan(visit, (theta, state), batches)[0]


def is_per_example(solver: object) -> TypeGuard[Optax]:
    return isinstance(solver, Optax) and solver.per_example


def _keys(state: PyTree) -> list[Array]:
    """The bits of the random keys in an optimizer's state, whether those are typed or raw."""
    arrays = [leaf for leaf in jax.tree.leaves(state) if hasattr(leaf, "dtype")]
    typed = [a for a in arrays if jnp.issubdtype(a.dtype, jax.dtypes.prng_key)]
    return [*map(jax.random.key_data, typed), *(a for a in arrays if a.dtype == jnp.uint32)]


def _row_gradients(objective: Objective, theta: Array) -> Params:
    """The gradient of each row's loss plus the penalties. It is zero for a row of no weight."""
    matrix, rows = objective.design.matrix, objective.rows
    A, counts = matrix.working(matrix.X), rows.weights > 0
    slopes = slopes_and_loss(objective.model, matmul(A, theta), *rows)[0]
    gradients = jax.vmap(lambda a, slope: jnp.tensordot(a, slope, 0))(A, slopes)
    gradients = len(A) * (gradients + divide(objective.penalties_at(theta)[1], 1.0 * counts.sum()))
    # Clipping cannot bound a gradient that has overflowed.
    counts &= jnp.isfinite(gradients).reshape(len(A), -1).all(axis=1)
    return jax.vmap(objective.as_tree)(jnp.where(along_rows(counts, gradients), gradients, 0))


def _as_optax_holds(params: PyTree, slow: PyTree) -> PyTree:
    import optax

    return params if slow is None else optax.LookaheadParams(fast=params, slow=slow)


def _looks_ahead(transformation: Transformation, params: PyTree) -> bool:
    """Whether `optax.lookahead` is in it, which only its state shows."""
    import optax

    # Lookahead logs a warning unless it is given a pair. Others may refuse one, as a mask does.
    with suppress(Exception):
        state = jax.eval_shape(lambda: transformation.init(_as_optax_holds(params, params)))
        return _holds(state, optax.LookaheadState)
    return False


def _holds(state: PyTree, kind: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _call(function: Callable[..., PyTree], *args: object, **keywords: object) -> PyTree:
    try:
        # Not with their true types, which inside `shard_map` optax's line searches refuse.
        return call_user(lambda: function(*args, **keywords))
    except Exception as error:
        raise _refusal(f"It raised {error!r}") from error


def _refusal(cause: str) -> TypeError:
    return TypeError(
        f"This optax transformation cannot be a solver. {cause}. A solver is given the parameters "
        "(in a fit, as `Params`), their one gradient, and the keywords `value`, `grad` and "
        "`value_fn`; or in `fit` under `Optax(..., per_example=True)`, a gradient for each row and "
        "no keywords. Use another, or write your own loop over `jaxlogit.loss`."
    )
