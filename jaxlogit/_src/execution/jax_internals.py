"""Everything that rests on a part of JAX or XLA that is undocumented, or that differs by version.

`tests/execution/test_jax_internals.py` has a test for each part, which says what has changed.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import linear_util
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    get_opaque_trace_state,
)
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

# Traces and tracers.

outside_transformations = jax.core.eval_context

with outside_transformations():
    _NO_TRACE = get_opaque_trace_state()


def is_outside_transformations() -> bool:
    return get_opaque_trace_state() == _NO_TRACE


def all_lanes(leaf: Any) -> object:
    """The array behind a tracer of `vmap`. It is concrete unless something else traces it too."""
    while isinstance(leaf, jax.core.Tracer) and hasattr(leaf, "batch_dim"):
        leaf = leaf.val
    return leaf


def known_primal(leaf: object) -> object | None:
    """The value behind a tracer of an eager `grad`, and None for anything else."""
    return leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else None


def trace_context() -> Hashable:
    """A key for all the settings that can change a trace, such as x64, the mesh and the device."""
    return _token(_NOTHING), jax.config.jax_default_prng_impl  # type: ignore[attr-defined]


@linear_util.cache
def _token(_: linear_util.WrappedFun) -> object:
    """JAX does not publish the key of its own traces, but this cache holds one object for each."""
    return object()


_NOTHING = linear_util.wrap_init(object, debug_info=DebugInfo("key", "jaxlogit", None, None))


# Jaxprs.


def jaxpr_of(traced: ClosedJaxpr | Jaxpr) -> Any:
    """The `Jaxpr` of either class. In JAX 0.12 they are one, and `.jaxpr` is due to be deleted."""
    return getattr(traced, "jaxpr", traced)


def constants_of(traced: ClosedJaxpr | Jaxpr) -> Sequence[Any]:
    return getattr(traced, "consts", ())


def part(
    whole: Jaxpr, inputs: Any, outputs: Sequence[Var | Literal], equations: Sequence[JaxprEqn]
) -> Jaxpr:
    """A jaxpr of some of the equations of the `whole`."""
    effects = frozenset().union(*(each.effects for each in equations))
    return Jaxpr((), inputs, outputs, equations, effects, whole.debug_info.with_unknown_names())


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with only the equations that it needs, and still with all its inputs."""
    return partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0]


def scanned(equation: JaxprEqn) -> tuple[list[Any], list[Any]]:
    """The types of what a scan runs over, and of what it stacks."""

    # Versions of JAX name the counts differently, but these have one axis more than in the body.
    def longer(outer: Sequence[Any], inner: Sequence[Any]) -> list[Any]:
        return [a.aval for a, b in zip(outer, inner, strict=True) if a.aval.ndim > b.ndim]

    body = equation.params["jaxpr"]
    return longer(equation.invars, body.in_avals), longer(equation.outvars, body.out_avals)


CALLEES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat2": "jaxpr",
}
"""The primitives that only call a jaxpr, each with the parameter that holds it."""
_PARAMETERS = {
    "jit": "jaxpr name inline keep_unused donated_invars ctx_mesh compiler_options_kvs "
    "in_shardings out_shardings in_layouts out_layouts",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros",
    "custom_vmap_call": "call rule in_tree out_tree",
    "remat2": "jaxpr prevent_cse differentiated policy",
    "cond": "branches branches_platforms",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out",
    "while": "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
}
"""The parameters of calls, loops and branches in any supported version of JAX."""


def is_known_call_or_loop(equation: JaxprEqn) -> bool:
    """False if it has a new parameter, which might change its values."""
    known = _PARAMETERS.get(equation.primitive.name)
    return known is not None and equation.params.keys() <= set(known.split())


def is_check(equation: JaxprEqn) -> bool:
    """Whether it is a `checkify.check`. A `debug_check` does nothing outside `checkify`."""
    return equation.primitive.name == "check" and not equation.params["debug"]


# The rules of a primitive.

Axes = tuple[int | None, ...]
LoweringContext = mlir.LoweringRuleContext
register_lowering = mlir.register_lowering


def register_batching(
    primitive: Primitive, rule: Callable[..., tuple[list[Array], list[int]]]
) -> None:
    """Have `vmap` call `rule(size, values, axes, **params)`, if it maps any of the values."""

    def batch(axis_data: Any, values: Sequence[Array], axes: Axes, **params: object) -> object:
        if any(axis is not None for axis in axes):
            return rule(axis_data.size, values, tuple(axes), **params)
        found = primitive.bind(*values, **params)
        return found, [None] * len(found)

    batching.fancy_primitive_batchers[primitive] = batch


def lowered(
    context: LoweringContext, function: Callable[..., list[Array]], values: Sequence[object]
) -> Any:
    """`function(*values)` inside a lowering rule, which may have changed the setting of x64."""
    # An export for several platforms passes the platform's index, in the default integer type.
    bits = 8 * jax.dtypes.canonicalize_dtype(int).itemsize
    index = ir.RankedTensorType.get((), ir.IntegerType.get_signless(bits))
    indices = [stablehlo.convert(index, value) for value in context.dim_var_values]
    inner = context.replace(dim_var_values=indices)
    found = mlir.lower_fun(function, multiple_results=True)(inner, *values)
    context.set_tokens_out(inner.tokens_out)
    return found


# Types inside `shard_map`.


def varying_axes(a: Array) -> frozenset[Hashable]:
    return jax.typeof(a).manual_axis_type.varying


def with_varying_axes(a: Array, axes: frozenset[Hashable]) -> Array:
    """Change only the type. Unlike `lax.pcast` it can drop axes, and its transpose is no `psum`."""
    return _retype_p.bind(a, varying=axes)


def _retyped(a: ShapedArray, varying: frozenset[Hashable]) -> ShapedArray:
    return a.update(
        sharding=a.sharding.update(mesh=jax.sharding.get_abstract_mesh()),
        manual_axis_type=a.manual_axis_type.update(varying=varying),
    )


_retype_p = Primitive("retype")
_retype_p.def_impl(lambda a, varying: a)
_retype_p.def_abstract_eval(_retyped)
ad.deflinear2(
    _retype_p, lambda back, a, varying: [with_varying_axes(back, a.aval.manual_axis_type.varying)]
)
batching.defvectorized(_retype_p)
register_lowering(_retype_p, lambda context, a, varying: [a])


# XLA.

ALIGNMENT = 64
"""A CPU device takes an array without a copy if its address is a multiple of this many bytes."""
QUICK_TO_COMPILE = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
)
"""Options for XLA's older code generator for CPUs, which compiles sooner. JAX 0.11 drops it."""
BEYOND_THE_TEXT = re.compile(r"callback|jax\.const")
"""How lowered text names what it does not hold: Python callbacks, and hoisted constants."""


def is_thread_of_xla(thread: Path) -> bool:
    """Whether this folder of Linux's `/proc/<process>/task` is that of one of XLA's threads."""
    return (thread / "comm").read_text().startswith("tf_")


_compilations = 0


def compilations() -> int:
    """How many programs the process has compiled since this module was imported."""
    return _compilations


def _count(event: str, duration_secs: float, **_: object) -> None:
    global _compilations
    if event.endswith("backend_compile_duration"):
        _compilations += 1


jax.monitoring.register_event_duration_secs_listener(_count)
