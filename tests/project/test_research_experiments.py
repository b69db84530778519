"""The quick form of each research experiment shows what its picture claims."""

import pytest
from test_experiments import run

from experiments import few_shot, layer_probes

pytestmark = pytest.mark.slow


def test_training_makes_deeper_layers_easier_to_probe(tmp_path):
    figures = run(layer_probes, tmp_path)
    drawn, trained = figures["accuracy"][..., 0].mean(axis=0)
    assert figures["converged"].all()
    assert drawn[0] == trained[0] < 0.6
    assert drawn[-1] + 0.1 < trained[-1] and trained[1] < 0.95 < trained[-1]


def test_both_gradients_train_the_embedding_and_agree_in_the_limit(tmp_path):
    figures = run(few_shot, tmp_path)
    losses, errors = figures["losses"], figures["errors"]
    assert (losses[:, -10:].mean(axis=1) < 0.6 * losses[:, 0]).all()
    assert figures["rate"] != few_shot.RATE
    assert errors[-1] < 0.05 and errors[0] > 0.5
