"""Predictions through `jax.export`: for any number of rows, and serialized with their `Params`."""

import datetime
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxlogit as jl

pytest.importorskip("flatbuffers")

(ROWS,) = jax.export.symbolic_shape("rows")
RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Tempered(jl.Model):
    temperature: float
    link: str = "logit"

    def loss(self, z, y):
        return jax.nn.softplus(z / self.temperature) - y * z / self.temperature

    def mean(self, z):
        return jax.nn.sigmoid(z / self.temperature)


MODELS = [
    *(jl.Binary(), jl.Linear(), jl.Probit(), jl.CLogLog(), jl.Poisson(), Tempered(2.0)),
    *(jl.Softmax(3), jl.OneVsAll(3), jl.OneVsAll(3, multilabel=True), jl.Ordinal(4)),
]


def some_params(model):
    coef, intercept = (
        RNG.normal(size=(2, *model.logit_shape)),
        RNG.normal(size=model.intercept_shape),
    )
    intercept = np.sort(intercept) if intercept.ndim else intercept
    return jl.Params(jnp.asarray(coef), jnp.asarray(intercept), model)


def reloaded(function, params, *by_row):
    shapes = [jax.ShapeDtypeStruct((ROWS, *a.shape[1:]), a.dtype) for a in by_row]
    return jax.export.deserialize(jax.export.export(jax.jit(function))(params, *shapes).serialize())


@pytest.mark.slow_except("float32-Softmax*")
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_every_prediction_and_loss_takes_any_number_of_rows(dtype, model):
    def everything(params, X, offset, y):
        functions = [jl.logits, jl.predict]
        if not isinstance(model, jl.Linear | jl.Poisson):
            functions += [jl.predict_proba, jl.predict_log_proba]
        found = [f(params, X, offset=own) for f in functions for own in (None, 0.5, offset)]
        return [*found, jl.nll(params, X, y), jl.loss(params, X, y, l2=0.1, weights=y + 1)]

    def rows(n):
        shapes = (n, 2), (n, *model.logit_shape)
        return [*(RNG.normal(size=s).astype(dtype) for s in shapes), np.arange(n, dtype=dtype) % 2]

    params = some_params(model)
    exported = reloaded(everything, params, *rows(1))
    for data in (rows(1), rows(7)):
        for found, plain in zip(
            exported.call(params, *data), everything(params, *data), strict=True
        ):
            np.testing.assert_allclose(found, plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [jnp.bfloat16, np.float16, np.int32, bool])
def test_rows_of_any_dtype_export_with_a_batch_of_params(kind):
    X, coef = np.array([[0, 1], [1, 1], [1, 0]]), np.array([[1.0, -2.0], [0.5, 3.0]], np.float32)
    params = jl.Params(coef, np.ones(2, np.float32))
    found = reloaded(jl.predict_proba, params, X.astype(kind)).call(params, X.astype(kind))
    np.testing.assert_allclose(found, expit(coef @ X.T + 1), rtol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [
        ["dose (µg)", "it's"],
        [False, True],
        [0, 1],
        [0.5, np.inf],
        [("a", 1), ("a", None)],
        [np.str_(""), np.int8(3)],
        list(np.array(["2020-01-01", "2021-01-01"], "M8[D]")),
    ],
    ids=str,
)
def test_params_keep_their_names_as_an_argument_and_as_a_result(labels):
    params = replace(
        some_params(jl.Binary()), feature_names=labels, classes=labels, has_offset=True
    )
    found = reloaded(lambda params: params, params).call(params)
    assert found.feature_names == found.classes == labels and found.has_offset
    assert [*map(type, found.classes)] == [*map(type, labels)]


def test_a_name_that_would_need_pickle_is_refused():
    params = replace(some_params(jl.Binary()), classes=[datetime.date(2020, 1, 1), None])
    with pytest.raises(TypeError, match=r"datetime\.date.*Convert it"):
        reloaded(lambda params: params, params)


def test_a_result_is_serialized_and_a_conditional_model_too():
    result = jl.fit([[0.0], [1.0], [2.0], [0.0]], [0, 1, 0, 1], strata=[0, 0, 1, 1])
    found = reloaded(lambda result: result, result).call(result)
    assert found.converged and found.params.model == jl.Conditional()


def test_factors_polynomials_and_posteriors_take_any_number_of_rows():
    X, codes = RNG.normal(size=(30, 1)).astype(np.float32), np.arange(30, dtype=np.int32) % 2
    y, features = np.arange(30) % 3 == 0, jl.polynomial_features(X, 2)
    posterior = jl.laplace(jl.fit(features, y, l2=0.1).params, features, y, l2=0.1)

    def predictions(posterior, X, codes):
        tables = jl.CategoricalMatrix(None, codes, [2]), jl.CategoricalMatrix(X, codes - 1, [1])
        by_level = [jl.predict_proba(posterior.params, table) for table in tables]
        return [*by_level, posterior.predict_proba(jl.polynomial_features(X, 2))]

    found = reloaded(predictions, posterior, X, codes).call(posterior, X[:5], codes[:5])
    np.testing.assert_allclose(found, predictions(posterior, X[:5], codes[:5]), rtol=1e-5)
