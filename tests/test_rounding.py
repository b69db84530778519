"""What float32 cannot hold is warned of, in whichever argument it comes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

import jaxlogit as jl
from jaxlogit._src.host import conversion

# Whether what is left after rounding can be solved is another matter.
pytestmark = pytest.mark.filterwarnings("ignore::jaxlogit.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 3))
Y = RNG.logistic(size=80) < X[:, 0]
STAMPS = np.round(1.7e9 + 300 * X[:, 0])
STAMPED, LINEAR = np.c_[X[:, 1:], STAMPS], jl.Linear()
START = RNG.uniform(1.6e9, 1.7e9, 80)


def shard(*arrays):
    return jl.shard_rows(jax.make_mesh((1,), ("rows",)), *arrays)


def stream(*chunk, **options):
    return jl.fit_stream(lambda: [chunk], max_iter=0, **options)


CASES = {
    "csr": ("column 2", lambda: jl.fit(sp.csr_array(STAMPED), Y)),
    "integer coo": ("column 2", lambda: conversion.matrix(sp.coo_array(STAMPED.astype(int)))),
    "often absent": ("column 2", lambda: conversion.matrix(sp.csr_array(STAMPED * Y[:, None]))),
    "bcoo": ("column 2", lambda: conversion.matrix(BCOO.fromdense(STAMPED.astype(np.int32)))),
    "on the device": ("column 2", lambda: conversion.matrix(jnp.asarray(STAMPED, jnp.int32))),
    "sparse stream": ("column 2", lambda: stream(sp.csr_array(STAMPED), Y)),
    "y": ("`y`", lambda: jl.fit(X, STAMPS, model=LINEAR)),
    "y rounded to one value": ("`y`", lambda: jl.fit(X, 1.7e9 + X[:, 0], model=LINEAR)),
    "y in float32": ("`y`", lambda: jl.fit(X, jnp.asarray(STAMPS), model=LINEAR)),
    "normal_equation": ("`y`", lambda: jl.normal_equation(X, STAMPS)),
    "y under jit": ("`y`", lambda: jax.eval_shape(lambda X: jl.normal_equation(X, STAMPS), X)),
    "y of a stream": ("`y`", lambda: stream(X, STAMPS, model=LINEAR)),
    "sharded y": ("`y`", lambda: shard(X, STAMPS)),
    "a duration": ("`y - offset`", lambda: jl.fit(X, START + X[:, 0], offset=START, model=LINEAR)),
    "Linear's offset": ("`y - offset`", lambda: jl.fit(X, X[:, 1], offset=STAMPS, model=LINEAR)),
    "a classifier's offset": ("`offset`", lambda: jl.fit(X, Y, offset=STAMPS, max_iter=0)),
    "sharded offset": (r"`others\[0\]`", lambda: shard(X, Y, STAMPS)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_timestamp_is_warned_of(case):
    subject, call = CASES[case]
    with pytest.warns(jl.PrecisionWarning, match=f"cannot hold {subject}.*Subtract the mean"):
        call()


def test_a_rare_column_of_a_tall_sparse_matrix():
    tall = sp.csr_array((STAMPS, (np.arange(80), np.ones(80, int))), (100_000, 2))
    with pytest.warns(jl.PrecisionWarning, match="column 1"):
        conversion.matrix(tall)


@pytest.mark.filterwarnings("error::jaxlogit.PrecisionWarning")
def test_ordinary_values_and_both_remedies_are_silent():
    conversion.matrix(sp.random_array((300, 50_000), density=0.005, rng=0))
    conversion.matrix(sp.csr_array(np.c_[X, np.full(80, 0.1), 0.3 * Y, START]))
    for y in [START, np.full(80, 1.7e9 + 1), 2020 + X[:, 0]]:
        jl.normal_equation(X, y)
    jl.fit(X, Y, offset=12 + 1e-5 * X[:, 0])
    shard(X, 0.5 + 1e-6 * X[:, 0], np.arange(80))
    slopes = np.linalg.lstsq(np.c_[X, np.ones(80)], STAMPS - 1.7e9)[0][:3]
    centred = jl.fit(X, STAMPS - STAMPS.mean(), model=LINEAR)
    np.testing.assert_allclose(centred.params.coef, slopes, atol=0.3)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jl.normal_equation(X, STAMPS).coef, slopes, atol=1e-5)
