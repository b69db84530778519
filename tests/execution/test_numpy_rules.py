"""The evaluator and each of its NumPy rules give what `jax.jit` gives."""

import math
from functools import partial
from itertools import product
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend.core import Primitive
from jax.interpreters import mlir
from rule_cases import CASES, CELLWISE

from jaxlogit._src.execution.costs import Budget
from jaxlogit._src.execution.evaluator import Evaluator
from jaxlogit._src.execution.rules import RULES, for_equation

pytestmark = pytest.mark.core

QUICKLY = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False
X = np.array([0.5, -1.25, 2.0, 3.5], np.float32)


@pytest.fixture
def kernels(monkeypatch):
    """Records the rules that ran, and checks the type of each result before anything casts it."""
    seen = SimpleNamespace(ran=set(), scalars_as_arrays=False)

    def watched(name, make, inputs, output, **params):
        if (kernel := make(inputs, output, **params)) is None:
            return None

        def run(*values):
            seen.ran.add(name)
            values = [*map(read_only, values)]
            found = kernel(*[a if seen.scalars_as_arrays else a[()] for a in values])
            first = found[0] if isinstance(found, list | tuple) else found
            assert isinstance(first, np.ndarray | np.generic)
            assert (first.dtype, first.shape) == (output.dtype, output.shape), name
            return found

        return run

    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, rule._replace(make=partial(watched, name, rule.make)))
    return seen


def read_only(a):
    view = np.asarray(a).view()
    view.flags.writeable = False
    return view


def strided(a):
    """The same values, in Fortran's order, backwards, and with gaps."""
    if not a.ndim:
        return a
    view = np.zeros([2 * n for n in a.shape], a.dtype, "F")[(slice(None, None, -2),) * a.ndim]
    view[...] = a
    return view


def repeated(a):
    """A broadcast view, whose last stride is zero."""
    return np.broadcast_to(a[..., :1], a.shape) if a.ndim else a


def evaluator(function, *arguments):
    evaluate = Evaluator(jax.make_jaxpr(function)(*arguments))
    return lambda *values: evaluate(jax.tree.leaves(values), Budget(math.inf))


def assert_same(found, expected, ulps=0, normwise=False, inputs=()):
    for a, b in zip(found, jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = random.key_data(a), random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        agrees = a == b
        if jnp.issubdtype(b.dtype, jnp.floating):
            limits, finite = jnp.finfo(b.dtype), np.isfinite(b)
            size = np.max(abs(b), initial=0, where=finite) if normwise else abs(b)
            with np.errstate(all="ignore"):
                agrees |= finite & (abs(a - b) <= ulps * limits.eps * size)
            agrees |= np.isnan(a) & np.isnan(b)
            # XLA takes subnormal numbers for zero.
            agrees |= (abs(a) < limits.tiny) & (b == 0)
        if not agrees.all():
            given = [x[~agrees] if x.shape == b.shape else x for x in inputs]
            pytest.fail(f"{b.dtype}{b.shape}: {a[~agrees]} is not {b[~agrees]}, from {given}")


def compiled_together(cases):
    """One program for all the cases of a rule."""

    def run(arguments):
        return [case.function(*given) for case, given in zip(cases, arguments, strict=True)]

    return jax.jit(run, compiler_options=QUICKLY)


def check(kernels, name, case, evaluate, inputs, expected):
    for as_arrays in (False, True):
        kernels.scalars_as_arrays = as_arrays
        kernels.ran.clear()
        found = evaluate(*map(read_only, inputs))
        assert (name in kernels.ran) != case.by_jax, [(a.dtype, a.shape) for a in inputs]
        assert_same(found, expected, case.ulps, case.normwise, inputs)
        if all(a.ndim for a in inputs):
            break


def by_precision(table):
    return [
        pytest.param(name, cases, x64, id=f"{name}-{64 if x64 else 32}")
        for name, x64 in product(table, [False, True])
        if (cases := [case for case in table[name] if case.x64 == x64])
    ]


def test_every_rule_has_a_case_that_it_computes():
    tables = [*CASES.items(), *CELLWISE.items()]
    assert {name for name, cases in tables if not all(c.by_jax for c in cases)} == set(RULES)


def built_anew(function, inputs, *arguments):
    return evaluator(function, *inputs)(*arguments)


@pytest.mark.parametrize(("name", "cases", "wide"), by_precision(CASES))
def test_a_rule_agrees_with_xla_in_any_memory_layout(kernels, name, cases, wide):
    rng = np.random.default_rng(0)
    with jax.enable_x64(wide):
        reference, evaluators = compiled_together(cases), {}
        for layout in [np.asarray, strided, np.asarray, strided, repeated] * 3:
            drawn = [[layout(np.asarray(draw(rng))) for draw in c.arguments] for c in cases]
            for case, inputs, expected in zip(cases, drawn, reference(drawn), strict=True):
                if name in ("iota", "platform_index"):  # constants, which are found in building
                    evaluators[case] = partial(built_anew, case.function, inputs)
                elif case not in evaluators:
                    evaluators[case] = evaluator(case.function, *inputs)
                check(kernels, name, case, evaluators[case], inputs, expected)


def rearranged(columns, answers, rng):
    """Groups of inputs of one shape, each with its answers, taken from a table of scalars."""
    yield [(columns, answers), ([*map(strided, columns)], answers)]
    yield [([a[:0] for a in columns], answers[:0])]
    yield [([a[i] for a in columns], answers[i]) for i in rng.permutation(len(answers))[:40]]
    if len(columns) == 2:
        # NumPy has shortcuts for a scalar operand, such as a square root for a power of a half.
        side = math.isqrt(len(answers) - 40)
        a, b, grid = (x[: side**2].reshape(side, side) for x in (*columns, answers))
        yield [([a[i], b[i, 0]], grid[i]) for i in range(side)]
        yield [([a[0, i], b[:, i]], grid[:, i]) for i in range(side)]
        yield [([a[:1], b[:, :1]], grid)]


@pytest.mark.parametrize(("name", "cases", "wide"), by_precision(CELLWISE))
def test_a_cellwise_rule_agrees_with_xla_at_the_edges_in_any_shape(kernels, name, cases, wide):
    rng = np.random.default_rng(0)
    tables = [[draw(rng) for draw in case.arguments] for case in cases]
    with jax.enable_x64(wide):
        results = compiled_together(cases)(tables)
        for case, columns, answers in zip(cases, tables, results, strict=True):
            for group in rearranged(columns, np.asarray(answers), rng):
                # Unlike the others, this primitive does not broadcast.
                if name != "add_any" or len({a.shape for a in group[0][0]}) == 1:
                    evaluate = evaluator(case.function, *group[0][0])
                    for inputs, expected in group:
                        check(kernels, name, case, evaluate, inputs, expected)


def assert_as_jit(function, *calls, ulps=0):
    """Each of the `calls` is a tuple of arguments, and all have the same types."""
    evaluate = evaluator(function, *calls[0])
    reference = jax.jit(function, compiler_options=QUICKLY)
    for arguments in calls:
        assert_same(evaluate(*arguments), reference(*arguments), ulps)


def newcomer(name, function, multiple_results=False):
    """A primitive as a later JAX might have it. Rules go by name, so it can pose as any."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(lambda a, *_, **params: [a] if multiple_results else a)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results))
    return primitive


def test_an_unknown_primitive_goes_to_jax_and_its_neighbours_do_not(kernels):
    def function(a):
        values, indices = lax.top_k(lax.atan2(-a, np.float32(2)), 2)
        return values + 1, indices, lax.sin(a[0])

    assert_as_jit(function, (X,), ulps=1)
    assert {"neg", "add"} <= kernels.ran


@pytest.mark.parametrize(("name", "params"), [("neg", {"times": 3.0}), ("rev", {})])
def test_a_rule_is_not_used_if_a_parameter_is_new_or_missing(kernels, name, params):
    function = partial(newcomer(name, lambda a, times=2.0: a * times).bind, **params)
    assert for_equation(jax.make_jaxpr(function)(X).eqns[0]) is None
    assert_as_jit(function, (X,))
    assert not kernels.ran


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(lambda a: -a),
        jax.checkpoint(lambda a: -a),
        lambda a: lax.while_loop(lambda a: a[0] < 9, lambda a: a + 1, a),
        lambda a: lax.scan(lambda a, _: (a + 1, None), a, length=2)[0],
    ],
    ids=["jit", "remat", "while", "scan"],
)
def test_a_call_or_a_loop_with_a_new_parameter_goes_to_jax(kernels, function):
    (old,) = jax.make_jaxpr(function)(X).eqns
    new = newcomer(old.primitive.name, lambda a, times, **_: [function(a) * times], True)
    # JAX's lowering has an argument of this name too.
    params = {name: value for name, value in old.params.items() if name != "inline"}
    assert_as_jit(partial(new.bind, times=3.0, **params), (X,))
    assert not kernels.ran


@pytest.mark.parametrize("name", ["bfloat16", "float16", "complex64"])
def test_an_unknown_dtype_goes_to_jax(kernels, name):
    def function(a, b):
        total = a.astype(name) + b
        return total, lax.scan(lambda c, x: (c + x, c), total[0], b), abs(total).astype("f4")

    assert_as_jit(function, (X, X.astype(jnp.dtype(name))))
    assert "add" not in kernels.ran


def test_keys_are_moved_by_jax(kernels):
    def function(keys, flag):
        return lax.select(flag, keys, lax.rev(keys, (0,))), keys[1]

    keys = random.split(random.key(0), 3)
    assert_as_jit(function, (keys, np.True_), (keys, np.False_))
    assert not kernels.ran


def test_branches_agree_with_jit_and_an_index_out_of_range_takes_the_nearest(kernels):
    def function(index, a):
        b = lax.switch(index, [lambda a: a + X, lambda a: a * a, lambda a: a], a)
        return lax.cond(index > 0, lambda: (b - a, 1), lambda: (a, 2))

    assert_as_jit(function, *[(np.int32(index), X) for index in [-5, 0, 1, 2, 9]])
    assert {"add", "mul", "sub"} <= kernels.ran


def doubling(limit, step, start):
    def body(state):
        count, a = state
        return count + 1, a * 2 + step

    return lax.while_loop(lambda state: state[1][0] < limit, body, (0, start))


@pytest.mark.parametrize(
    ("function", "lanes"),
    [
        (doubling, ()),
        (jax.vmap(doubling, (0, None, None)), (3,)),
        (jax.vmap(doubling, (0, None, None)), (0,)),
        (jax.vmap(jax.vmap(doubling, (0, None, None)), (1, None, None)), (2, 3)),
    ],
    ids=["plain", "vmap", "no lanes", "nested vmap"],
)
def test_each_lane_of_a_while_loop_stops_when_it_does_under_jit(kernels, function, lanes):
    limits = np.resize(np.array([50, 0, 7, 900, np.nan], "f4"), lanes)
    assert_as_jit(function, (limits, X[2], X), (np.zeros_like(limits), X[2], X))
    assert "lt" in kernels.ran


@pytest.mark.parametrize("mapped", [False, True])
def test_a_while_loop_carries_a_key(kernels, mapped):
    def function(key, limit):
        def body(state):
            return state[0] + 1, random.fold_in(state[1], 7)

        return lax.while_loop(lambda state: state[0] < limit, body, (0, key))

    if mapped:
        assert_as_jit(jax.vmap(function, (None, 0)), (random.key(0), np.array([2, 0, 3], "i4")))
    else:
        assert_as_jit(function, (random.key(0), np.int32(3)), (random.key(0), np.int32(0)))
    assert "add" in kernels.ran


@pytest.mark.parametrize(("length", "reverse"), [(3, False), (3, True), (1, False), (0, False)])
def test_a_scan_agrees_with_jit(kernels, length, reverse):
    def function(scale, rows, flags):
        def body(state, item):
            (count, total), (row, flag) = state, item
            return (count + 1, total * scale + row), (total, count, ~flag)

        return lax.scan(body, (0, X), (rows, flags), reverse=reverse, unroll=2)

    rows = np.arange(4 * length, dtype="f4").reshape(length, 4)
    assert_as_jit(function, (X[2], read_only(rows), rows[:, 0] > 2))
    assert ("not" in kernels.ran) == (length > 0)


def test_a_scan_needs_no_items_and_no_state(kernels):
    def function(a):
        counted = lax.scan(lambda c, _: (c + a, c), a, length=3)
        return counted, lax.map(lambda x: x * a, a), lax.fori_loop(0, 2, lambda _, c: c - a, -a)

    assert_as_jit(function, (X,))
    assert {"add", "mul", "sub"} <= kernels.ran


def test_a_scan_runs_over_keys_and_stacks_them():
    def function(keys):
        return lax.scan(lambda last, key: (key, (last, random.key_data(key))), keys[0], keys)

    assert_as_jit(function, (random.split(random.key(0), 3),))


@jax.custom_jvp
def with_jvp(a):
    return a * a


@jax.custom_vjp
def with_vjp(a):
    return a * a


# These derivatives are wrong, so that it shows which was used.
with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 3 * tangents[0]))
with_vjp.defvjp(lambda a: (with_vjp(a), a), lambda a, cotangent: (5 * a * cotangent,))


@pytest.mark.parametrize(
    "call",
    [jax.jit(lambda a: a * X[::-1] + X), with_jvp, with_vjp, jax.checkpoint(lambda a: a * a * X)],
    ids=["jit with constants", "custom_jvp", "custom_vjp", "remat"],
)
def test_a_call_and_its_gradient_are_evaluated_in_numpy(kernels, call):
    assert_as_jit(call, (X,))
    assert "mul" in kernels.ran
    assert_as_jit(jax.value_and_grad(lambda a: (call(a) * X).sum()), (X,))


def test_inputs_constants_and_literals_can_be_results():
    constant = jnp.asarray(X)
    assert_as_jit(lambda a, b: (a, a, b, constant, 2.5, True), (X, 3))


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable references")
def test_writes_to_a_mutable_reference_are_seen():
    def counted(a):
        total = jax.new_ref(a)
        total[1] = 7.0

        def body(state, x):
            total[...] += x
            return state, None

        lax.scan(body, None, a)
        return total[...]

    assert_as_jit(counted, (read_only(X),), (read_only(X),))
    assert_as_jit(lambda a: jax.jit(counted)(a + 1) * 2, (X,))


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: random.normal(key, (50,)),
        lambda key: random.uniform(key, (50,), minval=-0.3, maxval=1.7),
        lambda key: random.randint(key, (50,), -3, 1000),
        lambda key: random.permutation(key, 50),
        lambda key: random.gamma(key, 0.7, (2,)),
    ],
    ids=["normal", "uniform", "randint", "permutation", "gamma"],
)
def test_random_draws_have_the_bits_that_jit_gives(draw):
    typed, raw = random.key(3), np.asarray(random.PRNGKey(3))
    expected = np.asarray(jax.jit(draw)(typed))
    for key in (typed, raw):
        (found,) = evaluator(draw, key)(key)
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())
