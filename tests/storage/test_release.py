"""What users pickled with a release still opens. tests/storage/test_storage.py opens its files."""

import pickle
import pickletools
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import reference

import jaxlogit as jl

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The rows that the stored results were fitted to.
X = pd.DataFrame({"age": [0.0, 1, 2, 3, 4, 5], "dose": [1.0, 0, 0, 1, 1, 0]})
Y = np.array([0, 1, 0, 0, 1, 1])


@pytest.fixture(params=["as stored", "pickled again"])
def stored(request):
    found = pickle.loads((FIXTURES / "results_0.2.0.pickle").read_bytes())
    return found if request.param == "as stored" else pickle.loads(pickle.dumps(found))


@pytest.mark.core
def test_results_of_0_2_open_whole(stored):
    result, path = jax.device_get((stored["result"], stored["path"]))
    assert result.converged and result.history[result.n_iter] == result.loss
    assert reference.true_gap(result.params, X.to_numpy(), Y, l2=0.1) < 1e-6
    assert reference.true_gap(path[1].params, X.to_numpy(), Y, l2=float(path.l2[1])) < 1e-6
    for params in (result.params, path[1].params, stored["strata"], stored["multilabel"]):
        assert params.feature_names == ["age", "dose"] and not params.has_offset
    assert stored["multilabel"].classes == ["cough", "fever"]
    assert stored["strata"].model == jl.Conditional()


def test_results_of_0_1_open_whole():
    results = pickle.loads((FIXTURES / "results_0.1.0.pickle").read_bytes()).values()
    assert [r.params.model for r in results] == [jl.Binary(), jl.OneVsAll(2), jl.Softmax(2)]
    for result in jax.device_get(list(results)):
        assert result.converged and result.solver_state is None
        assert reference.true_gap(result.params, X.to_numpy(), Y, l2=0.1) < 1e-6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_0_3_open_whole():
    found = pickle.loads((FIXTURES / "results_0.3.0.pickle").read_bytes())
    rows = np.arange(60)
    X = pd.DataFrame({"age": np.sin(rows), "dose": np.cos(2.0 * rows)})
    y = (X.age + np.sin(7.0 * rows) > 0).to_numpy()
    assert {name: str(found[name]) for name in found["texts"]} == found["texts"]
    assert reference.true_gap(found["result"].params, X.to_numpy(), y, l2=0.1) < 1e-6
    assert found["strata"].params.model == jl.Conditional()
    assert found["ordinal"].params.model == jl.Ordinal(3)
    anew = jl.laplace(found["result"].params, X, y, l2=0.1)
    np.testing.assert_allclose(found["laplace"].logit_variance(X), anew.logit_variance(X), 1e-4)
    adam = {"l2": 0.1, "solver": optax.adam(0.1), "tol": 0}
    resumed = jl.fit(X, y, init=found["adam"], max_iter=5, **adam)
    whole = jl.fit(X, y, max_iter=10, **adam)
    np.testing.assert_allclose(resumed.params.coef, whole.params.coef, 1e-4)
    for estimator in found["estimators"]:
        np.testing.assert_array_equal(
            estimator.predict(X), X @ estimator.coef_[0] + estimator.intercept_ > 0
        )


def test_a_pickle_of_0_2_opens_before_the_library_is_imported():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['result'].converged)"
    data = (FIXTURES / "results_0.2.0.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", code], input=data).strip() == b"True"


def test_models_penalties_and_solvers_of_0_2_open(stored):
    models = [jl.Binary(), jl.Linear(), jl.Probit(), jl.CLogLog(), jl.Poisson()]
    assert [params.model for params in stored["bare"]] == [*models, jl.Ordinal(3), jl.Softmax(2)]
    assert jl.logits(stored["bare"][0], [[2.0, 1.0]]) == 0
    groups, quadratic, *others = stored["pieces"]
    assert groups.value(np.float32([3, 4])) == jl.GroupLasso(0.1, [0, 0]).value(np.float32([3, 4]))
    assert quadratic.value(np.float32([3, 4])) == 12.5
    assert others == [jl.Newton(), jl.LBFGS(), jl.GradientDescent(0.5), jl.Status.STALLED]


def private_paths(item):
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(item)) if isinstance(text, str)]
    return {text for text in texts if text.startswith("jaxlogit") and "._" in text}


def test_new_pickles_name_only_public_paths(stored):
    assert not private_paths(stored)
    assert not private_paths(jl.CategoricalMatrix.from_frame(X.astype({"dose": "category"})))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("file", sorted(FIXTURES.glob("*.p*kl*")), ids=lambda file: file.stem)
def test_whatever_is_pickled_again_names_only_public_paths(file):
    assert not private_paths(pickle.loads(file.read_bytes()))


def test_the_version_is_the_packages_and_heads_the_changelog():
    headings = (FIXTURES.parents[1] / "CHANGELOG.md").read_text().split("\n## ")
    assert jl.__version__ == version("jaxlogit") == headings[1].split()[0]
