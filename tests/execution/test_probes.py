"""What a large linear probe needs: half-precision X, no stored logits, and tensor cores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from fuzz.judge import judge
from jax import lax

import jaxlogit as jl
from jaxlogit._src.execution import plan

MODEL, ROWS = jl.Softmax(9), 1501
WAYS = pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["plain", "jit"])


def embeddings(dtype=np.float32, mean=0):
    """Sorted by label, so that no block is like another."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, 6)) @ rng.normal(size=(6, 6))
    y = (X @ rng.normal(size=(6, MODEL.k)) / 3 + rng.gumbel(size=(ROWS, MODEL.k))).argmax(axis=1)
    order = np.argsort(y, kind="stable")
    return (X[order] + mean).astype(dtype), y[order]


@pytest.fixture
def as_if_large(monkeypatch, empty_caches):
    """X is read in place, in four blocks that overlap, and no logits are held."""
    monkeypatch.setattr(plan, "stores_working_matrix", lambda cells: False)
    monkeypatch.setattr(plan, "is_padded", lambda cells, platform: False)
    monkeypatch.setattr(plan, "takes_newton_steps", lambda *sizes: False)
    monkeypatch.setattr(plan, "holds_logits", lambda *_: False)
    monkeypatch.setattr(plan, "MAX_BLOCK_ROWS", 400)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_a_jitted_probe_needs_less_memory_than_its_bfloat16_embeddings(dtype):
    def fit(X, y, l2, weights):
        return jl.fit(X, y, model=jl.Softmax(1000), l2=l2, weights=weights)

    X, rows = jax.ShapeDtypeStruct((400_000, 768), dtype), np.zeros(400_000, np.float32)
    compiled = jax.jit(fit).lower(X, rows, 1e-4, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * X.size


@pytest.mark.slow_except("plain")
@pytest.mark.core
@WAYS
def test_blocks_of_half_precision_give_the_optimum(as_if_large, way):
    X, y = embeddings(jnp.bfloat16, mean=20)
    rng = np.random.default_rng(1)
    options = {"weights": rng.integers(3, size=ROWS), "offset": rng.normal(size=(ROWS, MODEL.k))}
    result = way(lambda X: jl.fit(X, y, model=MODEL, l2=1e-4, **options))(X)
    assert result.converged and result.params.coef.dtype == np.float32
    assert reference.true_gap(result.params, X, y, l2=1e-4, **options) <= 1e-6


@pytest.mark.slow
def test_blocks_under_l1_in_a_path_and_in_x64(as_if_large, x64):
    X, y = embeddings(np.float16)
    sparse = jl.fit(X, y, model=MODEL, l1=1e-2)
    assert judge(sparse, MODEL, X.astype(np.float32), y, l1=1e-2) == "solved"
    assert (sparse.params.coef == 0).any()
    fits = jl.path(X, y, model=MODEL, l2=[1e-2, 1e-4])
    for lane, l2 in enumerate([1e-2, 1e-4]):
        assert reference.true_gap(fits[lane].params, X, y, l2=l2) <= 1e-10


@pytest.mark.slow
@WAYS
@pytest.mark.filterwarnings("ignore::jaxlogit.SeparationWarning")
def test_blocks_find_separation_where_there_is_some(as_if_large, way):
    X, y = embeddings()
    fit = way(lambda X: jl.fit(X, y, model=MODEL).status)
    flagged = (y == 8) & (np.arange(ROWS) % 4 == 0)
    assert fit(np.c_[X, flagged].astype(np.float32)) == jl.Status.SEPARATED
    assert fit(np.c_[X, np.arange(ROWS) % 2].astype(np.float32)) == jl.Status.CONVERGED


@pytest.mark.slow
def test_every_entry_point_reads_bfloat16_as_its_float32(as_if_large):
    X, y = embeddings(jnp.bfloat16, mean=20)
    y, params = y % 2, jl.Params(np.linspace(-0.1, 0.1, 6), 0.0)
    calls = [
        lambda X: jl.logits(params, X),
        lambda X: jl.nll(params, X, y),
        lambda X: jl.fit(X, y, l2=1e-2, standardize=True).loss,
        lambda X: jl.infer(X, y).se,
        lambda X: jl.normal_equation(X, y).coef,
        lambda X: jl.polynomial_features(X[:3], 2),
        lambda X: jl.loo_logits(jl.fit(X, y).params, X, y),
        lambda X: jl.fit_stream(lambda: [(X, y)]).loss,
    ]
    for call in calls:
        expected = call(X.astype(np.float32))
        for held in (X, jnp.asarray(X)):
            np.testing.assert_allclose(call(held), expected, rtol=1e-4, atol=1e-5)
    X = X.copy()  # a JAX array may share its memory
    X[700, 2] = np.inf
    for held in (X, jnp.asarray(X)):
        with pytest.raises(ValueError, match="row 700, column 2"):
            jl.fit(held, y)


@pytest.mark.slow
def test_the_gradient_through_a_fit_to_half_precision(as_if_large):
    X, y = embeddings(jnp.bfloat16)
    slope = jax.jit(jax.grad(lambda l2, X: jl.fit(X, y, model=MODEL, l2=l2).params.coef[0, 0]))
    ends = [reference.optimum(X, y, model=MODEL, l2=l2).coef[0, 0] for l2 in (0.0999, 0.1001)]
    np.testing.assert_allclose(slope(0.1, X), np.diff(ends)[0] / 2e-4, rtol=1e-2)


@pytest.mark.slow
@WAYS
@pytest.mark.parametrize("model", [MODEL, jl.OneVsAll(MODEL.k)], ids=["softmax", "one-vs-all"])
def test_rough_products_change_the_way_and_not_the_answer(
    as_if_large, empty_caches, monkeypatch, way, model
):
    """Bfloat16 has three bits fewer than TF32, which a CPU lacks."""
    X, y = embeddings(mean=3)
    exact = jl.fit(X, y, model=model, l2=1e-4)
    for cache in empty_caches:
        cache._entries.clear()
    monkeypatch.setattr(plan, "rough_precision", lambda *_: lax.DotAlgorithmPreset.BF16_BF16_F32)
    result = way(lambda X: jl.fit(X, y, model=model, l2=1e-4))(X)
    assert result.converged and not np.array_equal(result.params.coef, exact.params.coef)
    assert reference.true_gap(result.params, X, y, l2=1e-4) <= 1e-6


@pytest.mark.slow_except("binary-plain")
@WAYS
@pytest.mark.parametrize("model", [jl.Binary(), MODEL], ids=["binary", "softmax"])
def test_an_accelerators_plan_gives_the_optimum_on_a_cpu(empty_caches, monkeypatch, way, model):
    """X is read in two blocks of eight runs each."""
    monkeypatch.setattr("jaxlogit._src.api.fitting.platform_of", lambda _: "gpu")
    monkeypatch.setattr(plan, "stores_working_matrix", lambda cells: False)
    monkeypatch.setattr(plan, "takes_newton_steps", lambda *sizes: False)
    monkeypatch.setattr(plan, "MAX_BLOCK_ROWS", 100)
    assert plan.runs_per_block(16, 6 * ROWS, "gpu") == 8
    X, y = embeddings(mean=20)
    y, weights = y if model is MODEL else y > 4, np.arange(ROWS) % 3
    result = way(lambda X: jl.fit(X, y, model=model, l2=1e-4, weights=weights))(X)
    assert result.converged
    assert reference.true_gap(result.params, X, y, l2=1e-4, weights=weights) <= 1e-6


@pytest.mark.core
@pytest.mark.parametrize(("platform", "target"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_an_accelerator_gets_rough_products_first_and_exact_ones_last(
    monkeypatch, platform, target
):
    monkeypatch.setattr("jaxlogit._src.api.fitting.platform_of", lambda _: platform)
    fit = jax.jit(lambda X, y: jl.fit(X, y, model=jl.Softmax(1000), l2=1e-4).params.coef)
    X = jax.ShapeDtypeStruct((1_280_000, 768), jnp.bfloat16)
    exported = jax.export.export(fit, platforms=[target])(
        X, X.update(shape=X.shape[:1], dtype="i4")
    )
    text = exported.mlir_module()
    assert "1280000x1000x" not in text and "1280000x768xf32" not in text
    products = [line for line in text.splitlines() if "dot_general %" in line]
    rough = [line for line in products if "[HIGHEST, HIGHEST]" not in line]
    assert 0 < len(rough) < len(products)
    # A GPU's default is TF32, and a TPU's is a single pass in bfloat16, which is too rough.
    assert all(("[HIGH, HIGH]" in line) == (platform == "tpu") for line in rough)
