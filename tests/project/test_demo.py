import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxlogit as jl
from experiments import demo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cancer():
    return demo.load_split(load_breast_cancer)


def test_held_out_scores_are_scikit_learns(cancer):
    outcome = demo.fit_once("Newton", cancer, solver=jl.Newton())
    peer = LogisticRegression(C=1 / (demo.L2 * len(cancer.y)), tol=1e-8).fit(cancer.X, cancer.y)

    assert outcome.status == jl.Status.CONVERGED
    assert outcome.accuracy == pytest.approx(peer.score(cancer.X_test, cancer.y_test))
    expected = log_loss(cancer.y_test, peer.predict_proba(cancer.X_test))
    assert outcome.log_loss == pytest.approx(expected, abs=1e-3)
    assert len(str(outcome)) == len(demo.HEADER)


def test_sweep_chooses_a_penalty_that_predicts_well(cancer):
    outcome = demo.sweep_penalty(cancer, size=5)

    assert outcome.status == jl.Status.CONVERGED
    assert outcome.accuracy > 0.93
    assert outcome.log_loss < 0.2
