"""Compiles the main programs for an H100, on a machine that needs no GPU. Nothing is run.

`make compile-gpu` installs XLA's CUDA plug-in and runs this file.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse, topologies

import jaxlogit as jl

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  memory_bandwidth: 3352320000000 device_memory_size: 85000000000
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "H100"
"""

LONGEST_LOOP = 256
"""The probe has 77 blocks of rows, and the last resort of a sweep a turn for each parameter."""


def table(n, d, dtype="float32"):
    return ((n, d), dtype), ((n,), "int32")


def sweep(X, y):
    return jax.vmap(lambda l2: jl.fit(X, y, l2=l2))(jnp.logspace(-5, 0, 256))


def sparse_fit(values, indices, y):
    layout = {"shape": (len(y), 50_000), "indices_sorted": True, "unique_indices": True}
    return jl.fit(sparse.BCOO((values, indices), **layout), y, l2=1e-5)


def gradient(X, y):
    return jax.grad(lambda l2: jl.nll(jl.fit(X, y, l2=l2).params, X, y))(1e-3)


def softmax(k):
    return lambda X, y: jl.fit(X, y, l2=1e-4, model=jl.Softmax(k))


# The function, its arguments, and the most fusions and gigabytes of temporaries.
PROGRAMS = {
    "binary": (lambda X, y: jl.fit(X, y, l2=1e-5), table(1_000_000, 100), 510, 0.3),
    "softmax": (softmax(20), table(100_000, 512), 620, 0.4),
    "sweep": (sweep, table(20_000, 200), 400, 0.7),
    "lasso path": (
        lambda X, y: jl.path(X, y, l1=np.logspace(-1, -3, 50)), table(1_000, 5_000), 480, 0.1
    ),
    "sparse": (
        sparse_fit,
        (((4_000_000,), "float32"), ((4_000_000, 2), "int32"), ((50_000,), "int32")), 420, 0.1,
    ),
    "gradient": (gradient, table(100_000, 50), 520, 0.15),
    "probe": (softmax(1_000), table(1_280_000, 768, "bfloat16"), 720, 0.8),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_compiles_within_its_bounds(name, monkeypatch, tmp_path):
    function, arguments, most_fusions, most_gigabytes = PROGRAMS[name]
    jax.devices()  # registers the plug-in
    card = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    on_card = jax.sharding.SingleDeviceSharding(card.devices[0])
    # A traced fit is planned for the default backend, which here is the CPU.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    shapes = [jax.ShapeDtypeStruct(*each, sharding=on_card) for each in arguments]
    program = jax.jit(function).lower(*shapes).compile({"xla_dump_to": str(tmp_path)})
    text, gigabytes = program.as_text(), program.memory_analysis().temp_size_in_bytes / 1e9
    print(f"{name}: {text.count(' fusion(')} fusions, {gigabytes:.2f} GB of temporaries")
    assert not re.search(r"callback|is_host_transfer|lapack", text)
    assert text.count(" fusion(") <= most_fusions
    assert gigabytes <= most_gigabytes
    # The host waits for the test of any other loop, so this counts only those of a fixed length.
    lengths = re.findall(r'"known_trip_count":{"n":"(\d+)"', text)
    assert max(map(int, lengths), default=0) <= LONGEST_LOOP
    if name == "probe":
        kernels = "".join(file.read_text() for file in tmp_path.glob("*.ptx"))
        assert re.search(r"mma\S*tf32", kernels), "no product uses the tensor cores"
