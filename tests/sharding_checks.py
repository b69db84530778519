"""Checks that need several devices or processes. `test_sharding.py` runs each in a new process."""

import json
import math
import re
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlogit as jl
from jaxlogit._src.execution.programs import traceable
from jaxlogit._src.numerics.factorizations import inverse_cholesky

ROWS, FEATURES, L2 = 2203, 5, 1e-3
COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def problem(model):
    """Sorted by label, so that no device holds rows like another's."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, FEATURES))
    scores = X @ rng.normal(size=(FEATURES, 3)) / 2 + rng.gumbel(size=(ROWS, 3))
    y = {jl.Binary: scores.argmax(1) == 0, jl.Linear: scores[:, 0]}.get(
        type(model), scores.argmax(1)
    )
    order = np.argsort(y, kind="stable")
    X = X * [1, 30, 0.1, 1, 1] + [0, 200, 0, -3, 0]
    return X[order].astype(np.float32), y[order], rng.uniform(0.5, 2, ROWS)


def assert_solved(result, X, y, **options):
    scale = np.var(y) if isinstance(result.params.model, jl.Linear) else 1
    assert result.converged
    gap = reference.true_gap(result.params, X, y, **options)
    assert gap <= scale * reference.allowed_gap(len(y), result.loss.dtype)


def largest_transfer(compiled):
    """The most numbers that one collective operation leaves on a device."""
    shapes = re.findall(r"\w+\[([\d,]*)\]", " ".join(COLLECTIVE.findall(compiled.as_text())))
    return max((math.prod(map(int, filter(None, s.split(",")))) for s in shapes), default=0)


def mesh_of(axis_type, shape=(4,), names=("rows",)):
    return jax.make_mesh(shape, names, (AxisType[axis_type],) * len(shape))


def rows(axis_type, model_name):
    model = getattr(jl, model_name)(*[3] * (model_name in ("Softmax", "OneVsAll")))
    X, y, weights = problem(model)
    offset = np.random.default_rng(1).normal(size=(ROWS, 3) if hasattr(model, "k") else ROWS)
    placed = jl.shard_rows(mesh_of(axis_type), X, y, offset, weights=weights)
    assert [shard.data.shape for shard in placed[0].addressable_shards] == [(551, FEATURES)] * 4

    def fit(X, y, offset, weights):
        return jl.fit(X, y, model=model, l2=L2, offset=offset, weights=weights)

    compiled = jax.jit(fit).lower(*placed).compile()
    assert 0 < largest_transfer(compiled) < ROWS / 4
    assert_solved(compiled(*placed), X, y, l2=L2, offset=offset, weights=weights)


def weights_by_class(axis_type):
    """Each class gets the binary fit with its own column of weights."""
    X, y, _ = problem(jl.OneVsAll(3))
    weights = np.random.default_rng(1).uniform(0, 2, (ROWS, 3))
    *placed, placed_weights = jl.shard_rows(mesh_of(axis_type), X, y, weights=weights)
    found = jax.device_get(jl.fit(*placed, model=jl.OneVsAll(3), weights=placed_weights))
    assert found.converged
    for label in range(3):
        best = reference.optimum(X, y == label, weights=weights[:, label])
        np.testing.assert_allclose(found.params.coef[:, label], best.coef, atol=1e-3)


def assert_errors(table, X, y):
    """Those of the inverse information at the reference's optimum."""
    best, A = reference.optimum(X, y), np.c_[np.ones(len(y)), X.astype(float)]
    information = (A.T / (2 + 2 * np.cosh(A @ np.r_[best.intercept, best.coef]))) @ A
    assert_solved(table.result, X, y)
    np.testing.assert_allclose(table.se, np.sqrt(np.linalg.inv(information).diagonal()), rtol=1e-4)


def plain_calls_on_rows(axis_type):
    mesh, (X, y, _), grid = mesh_of(axis_type), problem(jl.Binary()), [L2, 0.1]
    *placed, weights = jl.shard_rows(mesh, X, y)
    answers = (
        jl.fit(*placed, weights=weights, l2=L2),
        jl.path(*placed, weights=weights, l2=grid),
        jl.infer(*placed, weights=weights),
    )
    for leaf in jax.tree.leaves(answers):
        assert leaf.sharding.mesh == mesh and leaf.is_fully_replicated
    result, fits, table = jax.device_get(answers)
    assert_solved(result, X, y, l2=L2)
    for lane, l2 in enumerate(grid):
        assert_solved(fits[lane], X, y, l2=l2)
    assert_errors(table, X, y)


class Squared(jl.Model):
    def loss(self, z, y):
        return (z - y) ** 2 / 2

    def mean(self, z):
        return z


def further_pieces(axis_type):
    """Each gives what it gives on one device."""
    X, y, weights = problem(jl.Softmax(3))
    *placed, placed_weights = jl.shard_rows(mesh_of(axis_type), X, y, weights=weights)
    for options in [
        {"model": Squared(), "penalty": jl.GroupLasso(0.02, [0, 1, 1, 2, 2])},
        {"model": jl.Poisson(), "penalty": jl.Quadratic(np.eye(FEATURES) / 10)},
        {"model": jl.Ordinal(3)},
    ]:
        found = jax.device_get(jl.fit(*placed, weights=placed_weights, **options))
        alone = jax.device_get(jl.fit(X, y, weights=weights, **options))
        assert found.converged and abs(found.loss - alone.loss) < 1e-6, options
        np.testing.assert_allclose(found.params.coef, alone.params.coef, atol=1e-3)
    strata = np.arange(len(placed_weights)) % 551
    cases = jax.device_put(np.arange(len(strata)) // 551 == strata % 3, placed[1].sharding)
    found = jax.device_get(jl.fit(placed[0], cases, strata=strata))
    alone = jl.fit(np.asarray(placed[0]), np.asarray(cases), strata=strata)
    assert found.converged and abs(found.loss - alone.loss) < 1e-6


def scores_and_least_squares(axis_type):
    """The row of padding counts for nothing."""
    mesh, (X, y, _) = mesh_of(axis_type), problem(jl.Binary())
    p = 1 / (1 + np.exp(-X[:, 0]))
    there, true, proba, called, weights = jl.shard_rows(mesh, X, y, p, p > 0.5)
    found = jl.metrics.confusion_matrix(true, called, sample_weight=weights)
    np.testing.assert_array_equal(np.ravel(found), np.bincount(2 * y + (p > 0.5)))
    area = (p[y, None] > p[~y]).mean()
    for score in [jl.metrics.roc_auc_score, jax.jit(jl.metrics.roc_auc_score)]:
        np.testing.assert_allclose(score(true, proba, sample_weight=weights), area, rtol=1e-5)
    theta = np.linalg.lstsq(np.c_[np.ones(ROWS), X], y)[0]
    params = jax.device_get(jl.normal_equation(there, true, weights=weights))
    np.testing.assert_allclose(np.r_[params.intercept, params.coef], theta, atol=1e-5)


def forgotten_weights(axis_type):
    """Labels of padding are refused. Predictions, which take no weights, accept its other cells."""
    X, y, _ = problem(jl.Binary())
    offset, best = X[:, 0], reference.optimum(X, y)
    there, true, shift, weights = jl.shard_rows(mesh_of(axis_type), X, jnp.asarray(y), offset)
    p = jl.predict_proba(best, there, offset=shift)
    expected = 1 / (1 + np.exp(-(X @ best.coef + best.intercept + offset)))
    np.testing.assert_allclose(np.asarray(p)[:ROWS], expected, atol=1e-5)
    loss = jl.nll(best, there, true, weights=weights)
    np.testing.assert_allclose(loss, reference.objective(best, X, y), rtol=1e-5)
    for call in [
        lambda: jl.fit(there, true, l2=L2),
        lambda: jl.normal_equation(there, true),
        lambda: jl.nll(best, there, true),
        lambda: jl.metrics.log_loss(true, p),
        lambda: jl.metrics.confusion_matrix(true, true),
    ]:
        with pytest.raises(ValueError, match=f"is nan (at|in) row {ROWS}"):
            call()
    assert np.isnan(jax.jit(jl.metrics.roc_auc_score)(true, p))


def on_the_second_device():
    device, (X, y, _), key = jax.devices()[1], problem(jl.Binary()), jax.random.key(0)
    there, best = jax.device_put(X, device), reference.optimum(X, y, l2=L2)
    answers = {
        "fit": jl.fit(there, y, l2=L2),
        "path": jl.path(there, y, l2=[L2, 0.1]),
        "cross_validate": jl.cross_validate(there, y, l2=[L2], folds=2),
        "bootstrap": jl.bootstrap(key, there, y, l2=L2, n_resamples=2),
        "infer": jl.infer(there, y),
        "logits": jl.logits(best, there),
        "nll": jl.nll(best, there, y),
        "others": [jl.predict(best, there), jl.predict_proba(best, there)],
        "loo_logits": jl.loo_logits(best, there, y, l2=L2),
        "by its parameters": jl.laplace(jax.device_put(best, device), X, y, l2=L2),
        "by its key": jl.bootstrap(jax.device_put(key, device), X, y, l2=L2, n_resamples=2),
    }
    for path, leaf in jax.tree.leaves_with_path(answers):
        assert leaf.devices() == {device} and leaf.committed, path
    found = jax.device_get(answers)
    for result in [found["fit"], found["path"][0], found["cross_validate"].result]:
        assert_solved(result, X, y, l2=L2)
    weights = jl.bootstrap_weights(key, ROWS, n_resamples=2)[1]
    assert_solved(found["bootstrap"][1], X, y, l2=L2, weights=weights)
    assert_errors(found["infer"], X, y)
    np.testing.assert_allclose(found["logits"], X @ best.coef + best.intercept, atol=1e-5)
    np.testing.assert_allclose(found["nll"], reference.objective(best, X, y), rtol=1e-5)


def a_gather_is_seen():
    mesh = mesh_of("Auto")
    X = jl.shard_rows(mesh, *problem(jl.Binary())[:2])[0]
    gather = jax.jit(lambda X: X, out_shardings=NamedSharding(mesh, PartitionSpec()))
    assert largest_transfer(gather.lower(X).compile()) == X.size


def refusals(axis_type):
    mesh, (X, y, _) = mesh_of(axis_type), problem(jl.Binary())
    sharded_X, sharded_y, weights = jl.shard_rows(mesh, X, y)
    with pytest.raises(ValueError, match=r"IRLS would gather a sharded `X`.*solver=None"):
        jl.fit(sharded_X, sharded_y, weights=weights, solver=jl.IRLS())
    with pytest.raises(ValueError, match="`y` has 2202 rows"):
        jl.shard_rows(mesh, X, y[1:])
    with pytest.raises(ValueError, match=r"`axis` is 'lanes'.*'rows'"):
        jl.shard_rows(mesh, X, y, axis="lanes")


def lanes(axis_type):
    (X, y, _), grid = problem(jl.Binary()), np.logspace(0, -4, 8, dtype=np.float32)
    spread = jax.device_put(grid, NamedSharding(mesh_of(axis_type), PartitionSpec("rows")))
    results = jax.vmap(lambda l2: jl.fit(X, y, l2=l2))(spread)
    assert [s.data.shape for s in results.params.coef.addressable_shards] == [(2, FEATURES)] * 4
    on_host = jax.device_get(results)
    for lane, l2 in enumerate(grid):
        assert_solved(on_host[lane], X, y, l2=float(l2))


def sweeps_over_a_mesh(axis_type):
    """No count of lanes here is a multiple of the devices."""
    (X, y, _), grid, key = problem(jl.Binary()), np.logspace(0, -4, 5), jax.random.key(0)
    mesh = mesh_of(axis_type, (2, 2), ("a", "b"))
    if axis_type == "Auto":
        fits = jax.device_get(jl.path(X, y, l2=grid, mesh=mesh, progress=True))
        for lane, l2 in enumerate(grid):
            assert_solved(fits[lane], X, y, l2=l2)

        def resample(X):
            return jl.bootstrap(key, X, y, l2=L2, n_resamples=6, mesh=mesh)

        compiled = jax.jit(resample).lower(X).compile()
        assert "f32[2,2203]" in compiled.as_text() and "f32[8,2203]" not in compiled.as_text()
        weights = jl.bootstrap_weights(key, ROWS, n_resamples=6)[5]
        assert_solved(jax.device_get(compiled(X))[5], X, y, l2=L2, weights=weights)
        with pytest.raises(TypeError, match=r"`mesh` must be a `jax\.sharding\.Mesh`"):
            jl.path(X, y, mesh=jax.devices())
    else:
        there, options = jax.device_put(X, jax.devices()[1]), {"l2": grid, "folds": 3}
        spread = jl.cross_validate(there, y, mesh=mesh, **options)
        alone = jl.cross_validate(X, y, **options)
        assert spread.scores.devices() == set(jax.devices()) and int(spread.best) == int(alone.best)
        np.testing.assert_allclose(spread.scores, alone.scores, atol=1e-4)


def factorizations_of_lanes(axis_type):
    """Each device takes its own lanes, in batches too small to hang, and gathers nothing."""
    rows = np.random.default_rng(0).standard_normal((22, 100, 40), np.float32)
    matrices, mesh = rows.swapaxes(1, 2) @ rows / 100, mesh_of(axis_type)
    expected = np.linalg.inv(np.linalg.cholesky(matrices.astype(float))).swapaxes(1, 2)
    for count, spec in [(20, PartitionSpec("rows")), (22, PartitionSpec())]:
        placed = jax.device_put(matrices[:count], NamedSharding(mesh, spec))
        compiled = jax.jit(jax.vmap(traceable(inverse_cholesky))).lower(placed).compile()
        calls = re.findall(r"= \(?f32\[([\d,]+)\].*lapack", compiled.as_text())
        assert {math.prod(map(int, shape.split(","))) for shape in calls} == {40 * 40}, calls
        assert count == 22 or largest_transfer(compiled) == 0
        np.testing.assert_allclose(compiled(placed), expected[:count], atol=1e-4)


def on_each_device(function, *shared, axis_type="Auto"):
    """`function(item, *shared)` for an item on each of four devices."""
    mesh, own = mesh_of(axis_type), PartitionSpec("rows")

    def local(items, *shared):
        return jax.tree.map(lambda leaf: leaf[None], function(items[0], *shared))

    specs = own, *[PartitionSpec()] * len(shared)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=own)
    return lambda items: mapped(jax.device_put(items, NamedSharding(mesh, own)), *shared)


def fits_in_shard_map():
    X, y, _ = problem(jl.Binary())
    X, grid = (X - X.mean(0)) / X.std(0), np.array([1, 0.3, 0.1, 0.03], np.float32)

    def answers(l2):
        fits = jl.path(X, y, l2=l2[None], solver=optax.lbfgs())
        # Here only the transformation differs between devices.
        one_step = jl.fit(X, y, solver=optax.sgd(l2), tol=0, max_iter=1).params.coef
        return fits[0], jl.logits(fits[0].params, X[:3]), one_step

    results, logits, steps = jax.device_get(on_each_device(answers, axis_type="Explicit")(grid))
    for lane, l2 in enumerate(grid):
        assert_solved(results[lane], X, y, l2=float(l2))
        params = results[lane].params
        np.testing.assert_allclose(logits[lane], X[:3] @ params.coef + params.intercept, atol=1e-5)
        np.testing.assert_allclose(steps[lane], l2 * X.T @ (y - 0.5) / ROWS, atol=1e-6)


def derivatives_in_shard_map():
    """A device's own value gets its own derivative, and a shared one the sum of them all."""
    (X, y, _), grid = problem(jl.Binary()), np.array([1, 0.3, 0.1, 0.03], np.float32)

    def least(l2, shift):
        return jl.fit(X, y, l2=l2, offset=shift * X[:, 0]).loss

    def total(grid, shift):
        return on_each_device(least, shift)(grid).sum()

    own, shared = jax.jit(jax.grad(total, (0, 1)))(grid, 0.0)
    coef = np.array([reference.optimum(X, y, l2=float(l2)).coef for l2 in grid])
    np.testing.assert_allclose(own, (coef**2).sum(axis=1) / 2, rtol=2e-3)
    np.testing.assert_allclose(shared, -grid @ coef[:, 0], rtol=2e-3)


def minimize_in_shard_map():
    """Over what each device closes over, and over a function that sums them all."""
    targets = np.array([1, 2, 4, 9], np.float32)

    def pooled(x, target):
        return jax.lax.psum((x - target) ** 2, "rows")

    def optima(target):
        alone = jl.minimize(lambda x: (x - target) ** 2, 0.0)
        return jnp.stack([alone.params, jl.minimize(pooled, 0.0, args=(target,)).params])

    found, change = jax.jit(lambda t: jax.jvp(on_each_device(optima), (t,), (t,)))(targets)
    for answer in found, change:
        np.testing.assert_allclose(answer, np.c_[targets, [4] * 4], atol=1e-4)


def one_of_two_processes(port, index):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    X, y, _ = problem(jl.Binary())
    mine = slice(1700, None) if index else slice(1700)
    local_X, local_y, weights = jl.shard_rows(mesh_of("Explicit"), X[mine], y[mine])
    assert not local_X.is_fully_addressable
    assert_solved(jl.fit(local_X, local_y, weights=weights, l2=L2), X, y, l2=L2)
    score = jl.metrics.accuracy_score(local_y, local_y, sample_weight=weights)
    assert score == 1

    X[0, 0] = np.nan  # a row that only process 0 holds
    local_X, local_y, weights = jl.shard_rows(mesh_of("Explicit"), X[mine], y[mine])
    with pytest.raises(ValueError, match="cannot be fitted"):
        jl.fit(local_X, local_y, weights=weights, l2=L2)
    with pytest.raises(ValueError, match="cannot be fitted"):
        jl.normal_equation(local_X, local_y, weights=weights)


def plain_calls_in_and_out_of_a_mesh():
    X, y, _ = problem(jl.Binary())
    for mode in "never", "always":
        with jl.compile_mode(mode):
            with jax.set_mesh(jax.make_mesh((2,), ("devices",))):
                inside = jl.predict_proba(jl.fit(X, y, l2=L2).params, X)
            for device in jax.devices():
                with jax.default_device(device):
                    outside = jl.predict_proba(jl.fit(X, y, l2=L2).params, X)
                assert outside.devices() == {device}
                np.testing.assert_allclose(inside, outside, atol=1e-5)


def under_x64(name, *arguments):
    with jax.enable_x64(True):
        globals()[name](*arguments)


if __name__ == "__main__":
    warnings.simplefilter("error", jl.ConvergenceWarning)
    for name, *arguments in json.loads(sys.argv[1]):
        globals()[name](*arguments)
        print("passed", name, *arguments, flush=True)
