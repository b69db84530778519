"""The primitive that hides a solver from the caller's transformations.

Its function is traced only when it is lowered, or when a plain call reaches it. So it can use
float64 whatever the caller's setting, and it knows how many lanes it serves. It has no derivative.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Effects, Jaxpr, Primitive, no_effects
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.jax_internals import (
    Axes,
    LoweringContext,
    jaxpr_of,
    lowered,
    register_batching,
    register_lowering,
)
from jaxlogit._src.execution.jaxprs import for_a_cpu, opened
from jaxlogit._src.execution.programs import is_x64
from jaxlogit._src.execution.user_code import holds_user_code, refuse_checks

T = TypeVar("T")


class Lanes(NamedTuple):
    """How many lanes the `vmap`s around a call have between them."""

    total: int = 1
    sharing: int = 1
    """How many of them read one X, which is the first array among the arguments."""


@dataclass(frozen=True)
class Body:
    """A function of flat arguments, and the `vmap`s that have been put around it."""

    function: Callable[..., Any]
    structure: PyTreeDef
    results: tuple[ShapedArray, ...]
    x64: bool
    mesh: AbstractMesh
    widens: bool = False
    """Whether `x64` is on only in here. Then a platform without float64 does without it."""
    is_repeated: bool = False
    """Whether it is one of many brief calls, which a plain call may therefore launch whole."""
    maps: tuple[tuple[int, Axes], ...] = ()
    """The size and `in_axes` of each `vmap`, from the innermost."""

    @property
    def has_user_code(self) -> bool:
        return isinstance(self.function, Traced) and self.function.has_user_code

    def scope(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(jax.enable_x64(self.x64))
        stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh))
        return stack

    @in_standard_modes
    def __call__(self, *leaves: Array) -> list[Array]:
        lanes = Lanes(
            total=math.prod(size for size, _ in self.maps),
            sharing=math.prod(size for size, axes in self.maps if axes[0] is None),
        )
        mapped = partial(self._one_lane, lanes)
        for size, axes in self.maps:
            mapped = jax.vmap(mapped, axes, axis_size=size)
        return mapped(*leaves)

    def _one_lane(self, lanes: Lanes, *leaves: Array) -> list[Array]:
        found = jax.tree.leaves(self.function(lanes, *jax.tree.unflatten(self.structure, leaves)))
        return [jnp.asarray(a, like.dtype) for a, like in zip(found, self.results, strict=True)]


def call(
    function: Callable[..., T], *args: object, like: T, x64: bool | None = None,
    is_repeated: bool = False,
) -> T:  # fmt: skip
    """`function(lanes, *args)`, with the shapes and dtypes of `like`. It must close over no array.

    A user's function among `args` is traced at once, with what it closes over as further
    arguments. It is then planned as for one lane.
    """
    leaves, structure = jax.tree.flatten(args)
    leaves = [lax.stop_gradient(jnp.asarray(leaf)) for leaf in leaves]
    results, result_structure = jax.tree.flatten(like)
    body = Body(
        function,
        structure,
        tuple(ShapedArray(a.shape, a.dtype) for a in map(jax.typeof, results)),
        is_x64() if x64 is None else x64,
        jax.sharding.get_abstract_mesh(),
        widens=bool(x64) and not is_x64(),
        is_repeated=is_repeated,
    )
    if holds_user_code(args):
        with body.scope():
            traced = jax.make_jaxpr(body.__call__)(*leaves)
        refuse_checks(jaxpr_of(traced))
        leaves = [*map(lax.stop_gradient, traced.consts), *leaves]
        holds_tracer = any(isinstance(a, jax.core.Tracer) for a in traced.consts)
        known = Traced(opened(traced), source=None if holds_tracer else body)
        body = replace(body, function=known, structure=jax.tree.structure(leaves))
    return jax.tree.unflatten(result_structure, call_p.bind(*leaves, body=body))


@dataclass(frozen=True, eq=False)
class Traced:
    """A function that is traced already. Its constants come first among its arguments."""

    jaxpr: Jaxpr
    has_user_code: bool = True
    source: Body | None = None
    """What it was traced from, unless that closes over a tracer and so cannot be traced later."""

    def __call__(self, lanes: Lanes, *values: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, (), *values)

    def traced_anew(self, lanes: Lanes, *values: Array) -> list[Array]:
        if self.source is None:
            raise TypeError(
                "A function of yours closes over a traced value, so it was traced in float64, "
                "which a TPU lacks. Hold that value in a field, or export on a TPU."
            )
        return self.source(*values[len(values) - self.source.structure.num_leaves :])


call_p = Primitive("jaxlogit")
"""Its rule for concrete arguments is `running._run_body`."""
call_p.multiple_results = True


@call_p.def_effectful_abstract_eval
def _result_types(*leaves: ShapedArray, body: Body) -> tuple[list[ShapedArray], Effects]:
    lanes = tuple(size for size, _ in reversed(body.maps))
    mesh = max((a.sharding.mesh for a in leaves), key=lambda mesh: mesh.size, default=body.mesh)
    sharding = NamedSharding(mesh, PartitionSpec())
    types = [ShapedArray(lanes + a.shape, a.dtype, sharding=sharding) for a in body.results]
    # An ordered callback in a user's code needs the program around it to pass a token.
    return types, body.function.jaxpr.effects if isinstance(body.function, Traced) else no_effects


def _lower(context: LoweringContext, *leaves: object, body: Body, on_cpu: bool = False) -> Any:
    def function(*leaves: Array) -> list[Array]:
        if not on_cpu:
            return body(*leaves)
        traced = for_a_cpu(jax.make_jaxpr(body.__call__)(*leaves))
        return jax.core.eval_jaxpr(jaxpr_of(traced), traced.consts, *leaves)

    with body.scope():
        return lowered(context, function, leaves)


def _lower_for_tpu(context: LoweringContext, *leaves: object, body: Body) -> Any:
    """A TPU has no float64, but a fit that was exported from another platform has asked for it."""
    if body.widens:
        function = body.function.traced_anew if isinstance(body.function, Traced) else body.function
        body = replace(body, function=function, x64=False)
    return _lower(context, *leaves, body=body)


def _batch(
    size: int, leaves: Sequence[Array], axes: Axes, *, body: Body
) -> tuple[list[Array], list[int]]:
    body = replace(body, maps=(*body.maps, (size, axes)))
    if size == 0:
        found = [jnp.zeros(a.shape, a.dtype) for a in _result_types(body=body)[0]]
    else:
        found = call_p.bind(*leaves, body=body)
    return found, [0] * len(found)


register_lowering(call_p, _lower)
register_lowering(call_p, partial(_lower, on_cpu=True), platform="cpu")
register_lowering(call_p, _lower_for_tpu, platform="tpu")
register_batching(call_p, _batch)
