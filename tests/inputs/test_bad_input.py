"""What is refused, and what is taken as users hold it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import D, K, N, simulate

import jaxlogit as jl

X, y = simulate()
ONES = np.ones(N)


def spoilt(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


REFUSED = [
    ({"X": spoilt(X, (17, 1), np.nan)}, "NaN at row 17, column 1"),
    ({"X": spoilt(X, (3, 4), -np.inf)}, "infinite.* at row 3, column 4"),
    ({"X": spoilt(X, (3, 4), 1e60)}, "too large for float32"),
    ({"X": np.ma.masked_greater(X, 3)}, "NaN at row"),
    ({"X": X[:, 0]}, r"reshape\(-1, 1\)"),
    ({"X": X[:0], "y": y[:0]}, "no rows"),
    ({"X": [[1.0, 2.0], [3.0]]}, "differ in length"),
    ({"X": X + 1j}, "real numbers"),
    ({"y": y[1:]}, f"{N - 1} rows, but `X` has {N}"),
    ({"y": spoilt(y, 9, np.nan)}, "nan at row 9"),
    ({"y": 0 * y}, "one class only"),
    ({"weights": y}, "one class only.*positive weight"),
    ({"y": y + 1}, "encode_labels"),
    ({"y": np.array(["no", "yes"])[y]}, "encode_labels"),
    ({"y": np.arange(N) % 3}, r"Softmax\(3\)"),
    ({"y": np.eye(2)[y]}, r"Softmax\(k\)"),
    ({"y": spoilt(y, 4, K), "model": jl.Softmax(K)}, "3 at row 4.*0 to k - 1"),
    ({"y": spoilt(y, 4, 0.5), "model": jl.Softmax(K)}, "0.5 at row 4"),
    ({"y": spoilt(y, 4, K), "model": jl.OneVsAll(K)}, "3 at row 4"),
    ({"weights": spoilt(ONES, 2, -1)}, "`weights` is -1 at row 2"),
    ({"weights": spoilt(ONES, 2, np.inf)}, "`weights` is inf at row 2"),
    ({"weights": 0 * ONES}, "all zero"),
    ({"offset": spoilt(ONES, 6, np.nan)}, "`offset` is nan at row 6"),
    ({"l2": -1}, "`l2` is -1"),
    ({"l2": np.nan}, "`l2` is nan"),
    ({"l2": np.ones(D + 1)}, "one value a feature"),
    ({"l1": -1, "bounds": (0, 1)}, "`l1` is -1"),
    ({"l1": 0.1, "bounds": (1, 0)}, "lower <= upper"),
    ({"l1": 0.1, "solver": jl.BFGS()}, "solver=None"),
    ({"firth": True, "model": jl.Softmax(K)}, "Binary"),
    ({"bounds": [(0, 1), (0, 1)]}, "not a pair for each feature"),
    ({"tol": -1}, "`tol` is -1"),
    ({"max_iter": 1.5}, "Python integer"),
    ({"solver": "lbfgs"}, r"jaxlogit.LBFGS\(\)"),
    ({"solver": jl.Newton}, "an instance"),
    ({"model": "softmax"}, r"Softmax\(k\)"),
    ({"init": jl.Params(np.zeros(2), 0.0)}, "init.coef"),
    ({"X": np.zeros((N, 9000)), "solver": jl.Newton()}, "limited to 8,192 parameters"),
]


@pytest.mark.parametrize(("change", "message"), REFUSED, ids=[case[1] for case in REFUSED])
def test_refused_with_the_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jl.fit(**{"X": X, "y": y, "weights": ONES, "offset": None} | change)


WHOLE = np.round(2 * X)
READ_ONLY = WHOLE.copy()
READ_ONLY.flags.writeable = False
ACCEPTED = {
    "lists": (WHOLE.tolist(), y.tolist()),
    "int8 and booleans": (WHOLE.astype(np.int8), y > 0),
    "int64 and whole floats": (WHOLE.astype(np.int64), y.astype(float)),
    "objects": (WHOLE.astype(object), y.astype(object)),
    "float16": (WHOLE.astype(np.float16), y),
    "bfloat16": (WHOLE.astype(jnp.bfloat16), y),
    "JAX bfloat16": (jnp.asarray(WHOLE, jnp.bfloat16), jnp.asarray(y)),
    "Fortran order": (np.asfortranarray(WHOLE), y),
    "big-endian": (WHOLE.astype(">f8"), y.astype(">i4")),
    "read-only and a column y": (READ_ONLY, y[:, None]),
}


@pytest.mark.parametrize("kind", ACCEPTED)
def test_accepted_as_typed(kind):
    found, clean = (jl.fit(*data, weights=ONES).params for data in (ACCEPTED[kind], (WHOLE, y)))
    np.testing.assert_allclose(found.to_vector(), clean.to_vector(), rtol=1e-5)
    assert found.coef.dtype == np.float32


def test_boolean_X():
    found, clean = (jl.fit(flags, y, weights=ONES).params for flags in (X > 0, (X > 0) * 1.0))
    np.testing.assert_array_equal(found.coef, clean.coef)


def test_shape_errors_raise_under_a_transformation_too():
    with pytest.raises(ValueError, match="rows"):
        jax.jit(jl.fit)(X, y[1:])
