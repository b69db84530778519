"""Each thing that `jax_internals.py` assumes of JAX. A failure's message says what has changed."""

import re
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental import checkify
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, PartitionSpec

import jaxlogit as jl
from jaxlogit._src.execution import jax_internals as internals
from jaxlogit._src.execution.alignment import aligned_zeros
from jaxlogit._src.execution.primitive import call

pytestmark = pytest.mark.core

A = np.float32([1, 2, 3])


def equations(function, *args):
    return internals.jaxpr_of(jax.make_jaxpr(function)(*args)).eqns


def test_no_other_file_reaches_into_jax():
    unstable = re.compile(
        r"jax\.(_src|interpreters|monitoring|extend\.mlir|__version)|linear_util|manual_axis_type"
    )
    files = Path(jl.__file__).parent.rglob("*.py")
    assert [file.name for file in files if unstable.search(file.read_text())] == [
        "jax_internals.py"
    ]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda a: jax.vmap(f)(a[None])])
def test_a_transformation_shows_in_the_state_of_the_trace(transform):
    seen = []

    def look(a):
        seen.append(internals.is_outside_transformations())
        with internals.outside_transformations():
            seen.append(internals.is_outside_transformations())
        return a

    transform(look)(A[0])
    seen.append(internals.is_outside_transformations())
    assert seen == [False, True, True], "`get_opaque_trace_state` or `eval_context` has changed"


def test_the_array_behind_a_vmap_can_be_read():
    seen = []
    jax.vmap(jax.vmap(lambda a: seen.append(internals.all_lanes(a))))(A[None])
    assert not isinstance(seen[0], jax.core.Tracer), (
        "`vmap`'s tracer has lost `batch_dim` or `val`, so an eager `vmap` now compiles whole"
    )
    np.testing.assert_array_equal(seen[0], A[None])


def test_the_value_behind_an_eager_grad_can_be_read():
    seen = []
    slope = jax.grad(lambda a: seen.append(internals.known_primal(a)) or a)
    slope(A[1])
    jax.jit(slope)(A[1])
    assert seen == [2, None], "`Tracer.to_concrete_value` has changed"


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.default_device(jax.devices()[0]),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.set_mesh(Mesh(jax.devices()[:1], "rows")),
    ],
    ids=["x64", "device", "precision", "generator", "partitionable", "mesh"],
)
def test_the_trace_context_follows_a_setting(setting):
    before = internals.trace_context()
    with setting():
        assert internals.trace_context() != before, (
            "`linear_util.cache` no longer keys on this setting, so a stale program would be reused"
        )
    assert internals.trace_context() == before, (
        "`linear_util.cache` no longer keeps its entries, so no program would be reused"
    )


def test_a_jaxpr_can_be_taken_apart_and_put_together():
    traced = jax.make_jaxpr(lambda a: (jnp.sin(a), a * A)[1])(A)
    jaxpr, constants = internals.jaxpr_of(traced), internals.constants_of(traced)
    assert isinstance(jaxpr, Jaxpr) and len(constants) == len(jaxpr.constvars) == 1, (
        "a jaxpr no longer holds its constants in `consts` and `constvars`"
    )
    whole = internals.part(jaxpr, [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)
    needed = internals.without_dead_code(whole)
    assert [each.primitive.name for each in needed.eqns] == ["mul"], "`dce_jaxpr` has changed"
    found = jax.core.eval_jaxpr(needed, (), *constants, A)
    np.testing.assert_array_equal(found, [A * A], "the arguments of `Jaxpr` have changed")


def test_a_scan_takes_its_items_last_and_returns_what_it_stacks_last():
    def function(constant, state, items):
        return lax.scan(lambda state, item: (state + constant, item[:2]), state, items)

    (scan,) = equations(function, A, A, np.ones((5, 4), np.float32))
    items, stacked = internals.scanned(scan)
    assert [a.shape for a in (*items, *stacked)] == [(5, 4), (5, 2)], "a scan's types have changed"
    assert [var.aval.shape for var in (*scan.invars, *scan.outvars)] == [
        (3,), (3,), (5, 4), (3,), (5, 2),
    ], "the order of a scan's arguments or results has changed"  # fmt: skip


with_jvp, with_vjp = jax.custom_jvp(lax.neg), jax.custom_vjp(lax.neg)
with_vmap = custom_vmap(lax.neg)
with_jvp.defjvps(lambda tangent, *_: -tangent)
with_vjp.defvjp(lambda a: (-a, None), lambda _, back: (-back,))
with_vmap.def_vmap(lambda size, batched, a: (-a, True))
CALLS_AND_LOOPS = {
    "jit": jax.jit(lax.neg),
    "custom_jvp_call": with_jvp,
    "custom_vjp_call": with_vjp,
    "custom_vmap_call": with_vmap,
    "remat2": jax.checkpoint(lax.neg),
    "cond": lambda a: lax.cond(a > 0, lax.neg, lax.abs, a),
    "scan": lambda a: lax.fori_loop(0, 3, lambda _, a: -a, a),
    "while": partial(lax.while_loop, lambda a: a > 0, lax.neg),
}


@pytest.mark.parametrize("name", CALLS_AND_LOOPS)
def test_the_parameters_of_a_call_or_a_loop_are_known(name):
    equation = equations(CALLS_AND_LOOPS[name], A[0])[-1]
    assert equation.primitive.name == name and internals.is_known_call_or_loop(equation), (
        f"`{name}` is now `{equation.primitive}` with {[*equation.params]}, so a first call "
        "compiles it"
    )
    if name in internals.CALLEES:
        callee = internals.jaxpr_of(equation.params.get(internals.CALLEES[name]))
        assert isinstance(callee, Jaxpr), f"`{name}` holds its jaxpr in another parameter"


@pytest.mark.parametrize(("check", "raises"), [(checkify.check, 1), (checkify.debug_check, 0)])
def test_a_check_is_recognized(check, raises):
    found = filter(internals.is_check, equations(lambda a: check(a > 0, "negative"), A[0]))
    assert len([*found]) == raises, "`checkify`'s primitive or its `debug` parameter has changed"


def test_vmap_tells_a_primitive_its_lanes():
    def count(a):
        return call(lambda lanes, a: a * lanes.total, a, like=a)

    def unmapped(_):
        return count(A[0])

    found = jax.jit(lambda a: (jax.vmap(count)(a), jax.vmap(unmapped)(a)))(A)
    np.testing.assert_array_equal(found, [3 * A, [1] * 3], "`fancy_primitive_batchers` has changed")


def test_a_primitive_is_lowered_with_x64_for_several_platforms():
    def finely(lanes, a):
        return lax.platform_dependent(a.astype(float), cpu=lambda a: a + 1e-9 - a, default=lax.neg)

    function = jax.jit(lambda a: call(finely, a, like=a, x64=True))
    found = jax.export.export(function, platforms=["tpu", "cpu"])(A).call(A)
    np.testing.assert_allclose(
        found, 1e-9, rtol=1e-5, err_msg="`lower_fun` or a lowering's context has changed"
    )


def test_a_value_inside_shard_map_can_shed_its_axes():
    seen = []

    def there_and_back(a):
        shed = internals.with_varying_axes(a, frozenset())
        seen.append((internals.varying_axes(a), internals.varying_axes(shed)))
        return internals.with_varying_axes(2 * shed, internals.varying_axes(a))

    rows, mesh = PartitionSpec("rows"), Mesh(jax.devices()[:1], "rows")
    mapped = jax.shard_map(jax.vmap(there_and_back), mesh=mesh, in_specs=rows, out_specs=rows)
    slope = jax.jit(jax.grad(lambda a: mapped(a).sum()))(A)
    assert seen == [({"rows"}, set())], "`manual_axis_type.varying` has changed"
    np.testing.assert_array_equal(slope, 2, "the rules of `retype` no longer work")


def test_a_cpu_takes_an_aligned_array_without_a_copy():
    arrays = [aligned_zeros((2**12 + extra,), np.float32) for extra in range(8)]
    placed = [jax.device_put(a, jax.devices("cpu")[0]) for a in arrays]
    assert [a.unsafe_buffer_pointer() for a in placed] == [a.ctypes.data for a in arrays], (
        "XLA now copies an array with this alignment, so a large X would be copied twice"
    )


def test_xla_takes_the_options_for_compiling_quickly():
    try:
        jax.jit(lambda a: a + 1, compiler_options=internals.QUICK_TO_COMPILE)(A)
    except jax.errors.JaxRuntimeError as error:
        pytest.fail(f"XLA no longer takes {internals.QUICK_TO_COMPILE}: {error}")


@pytest.mark.parametrize(
    "function",
    [lambda a: jax.pure_callback(np.negative, a, a), lambda a: jax.debug.print("{}", a)],
    ids=["pure_callback", "debug.print"],
)
def test_lowered_text_shows_that_it_calls_python(function):
    assert internals.BEYOND_THE_TEXT.search(jax.jit(function).lower(A).as_text()), (
        "a callback has a new name in lowered text, so programs with different ones would be shared"
    )


def test_lowered_text_holds_a_constant_or_shows_that_it_does_not():
    def text(constant):
        return jax.jit(lambda a: a + constant).lower(constant).as_text()

    one = jnp.arange(5000.0)
    assert text(one) != text(one.at[2500].set(0)) or internals.BEYOND_THE_TEXT.search(text(one)), (
        "lowered text now leaves constants out unmarked, so different programs would be shared"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="threads are named in /proc")
def test_xlas_threads_are_known_by_name():
    jax.devices()
    assert any(map(internals.is_thread_of_xla, Path("/proc/self/task").iterdir())), (
        "XLA has renamed its threads, so a fork that started JAX itself would be refused"
    )


def test_a_compilation_is_counted_once():
    function, before = jax.jit(lambda a: a + 1), internals.compilations()
    function(A)
    function(A)
    assert internals.compilations() == before + 1, (
        "JAX has changed its monitoring event for a compilation, so the caches have no bound"
    )
