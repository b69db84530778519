import gc
import json
import os
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile",
        action="store_true",
        help="skip XLA's machine-code optimization, which takes most of the suite's time",
    )


def pytest_configure(config):
    # Under "auto", a test's rounding would depend on the tests before it. Threads and child
    # processes read this too.
    os.environ.setdefault("JAXLOGIT_COMPILE_MODE", "never")
    # Tracing makes many small objects, and records pytest's deep stack for every operation.
    gc.set_threshold(200_000, 50, 50)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    if config.getoption("--quick-compile"):
        flags = [
            os.environ.get("XLA_FLAGS", ""),
            "--xla_backend_optimization_level=0",
            "--xla_cpu_parallel_codegen_split_count=1",  # every core has a worker already
        ]
        if jax.__version_info__ < (0, 11):  # later versions reject this flag
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("slow_except")
        if quick and not any(fnmatchcase(item.callspec.id, case) for case in quick.args):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _machine_code(request):
    """The tests marked `optimized` are about compiled code."""
    if request.node.get_closest_marker("optimized"):
        request.getfixturevalue("always")


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setenv("JAXLOGIT_COMPILE_MODE", "always")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def published(shared):
    return json.loads((shared / "data" / "published.json").read_text())


@pytest.fixture(scope="session")
def hard_cases():
    from hard_problems import CASES

    return CASES


@pytest.fixture
def empty_caches(monkeypatch):
    """For counting programs: no earlier test has compiled them, or left a cache about to empty."""
    from jaxlogit._src.execution import programs

    caches = [value for value in vars(programs).values() if isinstance(value, programs.Cache)]
    for cache in caches:
        monkeypatch.setattr(cache, "_entries", {})
        monkeypatch.setattr(cache, "_held", 0)
    return caches


@contextmanager
def _counting(*endings):
    seen = []

    def listen(event, duration, **_):
        if event.endswith(endings):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compilations(empty_caches, always):
    """`with compilations() as seen` gives a list that gains an entry for each program compiled."""
    return partial(_counting, "backend_compile_duration")


@pytest.fixture
def new_programs(empty_caches):
    """Like `compilations`, for each function that is traced or compiled, in any mode."""
    return partial(_counting, "jaxpr_trace_duration", "backend_compile_duration")


@pytest.fixture
def kept_sparse(monkeypatch):
    """A plain fit would fill in a matrix as small as a test's."""
    monkeypatch.setattr("jaxlogit._src.execution.plan.fills_in", lambda *sizes: False)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(
    params=[np.float32, pytest.param(np.float64, marks=pytest.mark.slow)],
    ids=["float32", "float64"],
)
def dtype(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param
