"""Several devices, several processes, and the programs for accelerators."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import jax.extend
import numpy as np
import pytest

import jaxlogit as jl

pytestmark = pytest.mark.core

TESTS = Path(__file__).parents[1]


def run_checks(devices, *checks_of_each_process):
    """The number of devices is fixed when JAX starts, so these need processes of their own."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiles sooner, and partitions the same way
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(TESTS.parent),
    }
    with ExitStack() as stack:
        processes = []
        for checks in checks_of_each_process:
            command = [sys.executable, TESTS / "sharding_checks.py", json.dumps(checks)]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environment, **output))
            )
            stack.callback(processes[-1].kill)
        for process, checks in zip(processes, checks_of_each_process, strict=True):
            printed = process.communicate(timeout=600)[0]
            assert process.returncode == 0 and printed.count("passed") == len(checks), printed


@pytest.mark.slow
def test_sharded_rows_give_the_optimum_and_are_never_gathered():
    checks = [
        ["a_gather_is_seen"],
        ["refusals", "Auto"],
        ["refusals", "Explicit"],
        ["rows", "Auto", "Binary"],
        ["rows", "Explicit", "Softmax"],
        ["rows", "Auto", "OneVsAll"],
        ["weights_by_class", "Auto"],
        ["under_x64", "rows", "Explicit", "Linear"],
    ]
    run_checks(4, checks)


@pytest.mark.slow
def test_plain_calls_answer_where_X_is():
    names = ["plain_calls_on_rows", "scores_and_least_squares"]
    checks = [[name, axis_type] for name in names for axis_type in ["Auto", "Explicit"]]
    run_checks(4, [["on_the_second_device"], *checks])


@pytest.mark.slow
def test_padding_is_refused_without_its_weights():
    run_checks(4, [["forgotten_weights", "Explicit"]])


@pytest.mark.slow
def test_further_models_and_penalties_take_sharded_rows():
    run_checks(4, [["further_pieces", "Auto"], ["further_pieces", "Explicit"]])


@pytest.mark.slow
def test_lanes_spread_over_devices():
    checks = [["factorizations_of_lanes", axis_type] for axis_type in ["Auto", "Explicit"]]
    run_checks(4, [["lanes", "Explicit"], *checks])


@pytest.mark.slow
def test_sweeps_spread_over_a_mesh():
    run_checks(4, [["sweeps_over_a_mesh", axis_type] for axis_type in ["Auto", "Explicit"]])


@pytest.mark.slow
def test_a_call_under_set_mesh_leaves_no_mark_on_later_ones():
    run_checks(2, [["plain_calls_in_and_out_of_a_mesh"]])


@pytest.mark.slow
def test_inside_shard_map():
    run_checks(4, [[f"{what}_in_shard_map"] for what in ["fits", "derivatives", "minimize"]])


@pytest.mark.slow
def test_two_processes_with_uneven_rows_get_the_optimum():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    run_checks(2, *([["one_of_two_processes", port, index]] for index in range(2)))


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products(inner)


@pytest.mark.slow_except("sampled")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((100_000, 40), {}),
        ((300, 4), {"model": jl.Softmax(3)}),
        ((300, 4), {"model": jl.OneVsAll(3), "standardize": True}),
        ((300, 4), {"model": jl.Linear(), "l1": 1e-2}),
    ],
    ids=["sampled", "softmax", "one-vs-all", "l1"],
)
def test_the_fit_lowers_for_accelerators_at_highest_precision(shape, options):
    fit = jax.jit(lambda X, y: jl.fit(X, y, l2=1e-3, **options).params.to_vector())
    arrays = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], np.float32)

    precisions = {equation.params["precision"] for equation in products(fit.trace(*arrays).jaxpr)}
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}

    exported = jax.export.export(fit, platforms=["cuda", "tpu"])(*arrays)
    assert exported.platforms == ("cuda", "tpu")
    lowered = [line for line in exported.mlir_module().splitlines() if "dot_general %" in line]
    assert lowered and all("HIGHEST, HIGHEST" in line for line in lowered)


def test_a_cpu_is_not_asked_for_the_precision_that_it_gives_anyway():
    """In JAX 0.12, that would make its matrix-vector products many times as slow."""
    fit = jax.jit(lambda X, y: jl.fit(X, y, l1=1e-2).loss)
    arrays = jax.ShapeDtypeStruct((3000, 200), np.float32), jax.ShapeDtypeStruct((3000,), bool)
    lines = jax.export.export(fit, platforms=["cpu"])(*arrays).mlir_module().splitlines()
    with_X = [line for line in lines if "dot_general %" in line and "3000x201x" in line]
    assert with_X and not any("HIGHEST" in line for line in with_X)
