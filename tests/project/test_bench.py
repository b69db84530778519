import json
import math
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

import jaxlogit as jl
from experiments.bench import (
    baseline,
    calls,
    chart,
    contest,
    fresh,
    grid_search,
    many_shapes,
    measure,
    probe,
    reference,
    six_models,
    tasks,
    workloads,
)
from experiments.bench.__main__ import main
from experiments.bench.passes import count_passes
from experiments.bench.peers import GLUM, TORCH
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import Measurement, PeerTime, Ratio, Settings, fastest, judged
from experiments.bench.report import Report
from experiments.bench.rows import ROWS, default_rows, timed
from experiments.bench.scripts import grid_search as grid_script
from experiments.bench.scripts import many_shapes as shapes_script
from experiments.bench.search import FIRST_RUNG, TOLERANCES, Job, loosest_solving, tune
from experiments.bench.wald_judge import WaldJudge

SHARED = Path(__file__).parents[3] / "shared" / "workloads.py"


@pytest.mark.skipif(not SHARED.exists(), reason="the original generators are not at hand")
@pytest.mark.parametrize("name", ["table", "embeddings", "study", "wide", "text"])
def test_generators_match_the_originals(name):
    ours, original = getattr(workloads, name), runpy.run_path(str(SHARED))[name]
    assert ours.__defaults__ == original.__defaults__
    for actual, expected in zip(ours(n=60), original(n=60), strict=True):
        if sp.issparse(expected):
            actual, expected = actual.toarray(), expected.toarray()
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("k", "l2", "l1"), [(2, 1e-3, 0.0), (4, 1e-3, 0.0), (2, 0.0, 3e-2)])
def test_judge_accepts_an_optimum_and_refuses_a_near_miss(k, l2, l1):
    X, y = workloads.embeddings(200, 6, k)
    problem = Problem(X, [Lane(y, l2, l1)], n_logits=1 if k == 2 else k)
    judge = Judge(problem, reference.minima(problem))
    peer = LogisticRegression(
        C=1 / ((l1 + l2) * len(y)),
        l1_ratio=l1 / (l1 + l2),
        solver="saga" if l1 else "newton-cg",
        tol=1e-10,
        max_iter=10_000,
    ).fit(X.astype(float), y)
    coef = peer.coef_.T.squeeze()

    assert abs(judge.excess([(coef, peer.intercept_)])) < 1e-4
    assert judge.excess([(1.02 * coef, peer.intercept_)]) > 1
    with np.errstate(invalid="ignore"):
        assert judge.excess([(coef, np.nan)]) > 1


def test_a_sampled_preconditioner_leaves_the_softmax_minimum_alone(monkeypatch):
    X, y = workloads.embeddings(400, 6, 4)
    problem = Problem(X, [Lane(y, 1e-3)], n_logits=4)
    from_all_rows = reference.minima(problem)
    monkeypatch.setattr(reference, "PRECONDITIONER_ROWS", 50)
    np.testing.assert_allclose(reference.minima(problem), from_all_rows, rtol=0, atol=1e-12)


def test_the_probes_minima_are_those_of_newtons_method():
    problem = probe.task(2000, 8, 5, path=True).problem
    np.testing.assert_allclose(probe.minima(problem), reference.minima(problem), rtol=0, atol=1e-12)


def test_only_lanes_with_the_same_rows_and_labels_are_a_sweep():
    X, y = workloads.study(20, 2)
    assert tasks.l2_path(X, y, n_penalties=3).problem.is_sweep
    assert not tasks.binary(X, y, l2=1.0).problem.is_sweep
    assert not tasks.one_vs_all(X, y, l2=1.0).problem.is_sweep
    assert not tasks.cross_validation(X, y, n_folds=2).problem.is_sweep


def test_an_accelerator_adds_the_large_rows():
    assert default_rows("gpu") == [
        *default_rows("cpu"),
        "table-large",
        "embeddings-large",
        "probe-path",
        "study-sweep",
    ]


def test_a_peer_that_cannot_run_says_how_to_install_it():
    job = Job(TORCH, Problem(np.eye(2), [Lane(np.arange(2))]), np.zeros(1), math.inf, 0.0)
    time = tune(job, Path(sys.executable), "tpu")  # refused with or without PyTorch
    assert time.seconds is None
    assert time.detail.startswith("not run")
    assert "pip install torch" in time.detail


@pytest.mark.parametrize("needed", [2e-2, 2e-7])
def test_search_ends_on_the_loosest_tolerance_that_solves(needed):
    *_, (_, rung) = loosest_solving(lambda tol: (1.0, (tol / needed) ** 2), FIRST_RUNG, math.inf)
    assert TOLERANCES[rung] <= needed < TOLERANCES[rung - 1]


@pytest.mark.parametrize(("to_beat", "attempts"), [(0.5, 1), (math.inf, 3)])
def test_search_drops_a_slow_or_stuck_configuration(to_beat, attempts):
    tried = []

    def never_solves(tol):
        tried.append(tol)
        return 1.0, 50.0

    assert not list(loosest_solving(never_solves, FIRST_RUNG, to_beat))
    assert len(tried) == attempts


@pytest.mark.slow
def test_each_step_of_gradient_descent_counts_as_one_pass():
    X, y = workloads.study(200, 3)

    def passes(steps):
        solver = jl.GradientDescent(0.1)
        return count_passes(lambda: jl.fit(X, y, solver=solver, tol=0, max_iter=steps), X.shape)

    assert passes(8) - passes(5) == pytest.approx(3)


def test_a_miss_earns_no_speed_up():
    peers = [PeerTime("slow", 9.0, ""), PeerTime("fast", 7.0, ""), PeerTime("lost", None, "miss")]
    rows = {
        "hit": Measurement((10, 2), 4, 0, 0.5, first_call=4.0, compiled=1.0, peers=peers),
        "missed": Measurement((10, 2), 4, 1, 30.0, first_call=4.0, compiled=1.0, peers=peers),
    }
    report = Report(quick=False, targets=dict.fromkeys(rows, 8), rows=rows)
    hit, missed = report.to_markdown().splitlines()[2:4]

    assert "| fast | 7.00 s | 7x | - | - | 8x | solved, short |" in hit
    assert "| - | - | 8x | MISS: 1 of 4 unsolved" in missed


def test_a_peers_first_call_includes_its_set_up():
    peers = [PeerTime("compiled", 2.0, "", set_up=3.0), PeerTime("lost", None, "miss")]
    rows = {"row": Measurement((10, 2), 1, 0, 0.5, first_call=4.0, compiled=1.0, peers=peers)}
    table = Report(quick=False, targets={"row": None}, rows=rows).to_markdown()
    assert "| compiled | 2.00 s | 5.00 s |" in table
    assert "| lost | - | - | miss |" in table


def test_a_first_call_is_held_against_the_fastest_first_call_of_a_peer():
    peers = [
        PeerTime("compiles", 2.0, "", set_up=9.0),
        PeerTime("plain", 8.0, ""),
        PeerTime("jaxlogit", 3.0, "a yardstick"),
    ]
    row = judged((10, 2), 0.5, first_call=4.0, second_call=5.0, compiled=1.0, peers=peers)
    table = Report(quick=False, targets={"row": None}, rows={"row": row}).to_markdown()
    assert "| compiles | 2.00 s | 2x |" in table
    assert "| row | 4.00 s | 5.00 s | 1.00 s | plain | 8.00 s | 2x |" in table


def test_a_scripts_time_is_not_called_compiled():
    row = contest.Outcome(4.0, np.zeros(1)).as_row((10, 2), peers=[PeerTime("peer", 2.0, "")])
    table = Report(quick=False, targets={"row": 1}, rows={"row": row}).to_markdown()
    assert "| row | 10 x 2 | 4.00 s | - | peer | 2.00 s | 0.5x | 1x | solved, short |" in table
    assert "compiled" not in table


@pytest.mark.parametrize("wrong", range(4))
def test_a_wrong_answer_from_any_timed_call_is_a_miss(wrong, tmp_path, monkeypatch):
    X, y = workloads.study(100, 2)
    results = [jl.fit(X, y, l2=1.0 if call == wrong else 1e-2) for call in range(4)]
    monkeypatch.setattr(measure, "time_calls", lambda *_: (calls.Times(4, 3, 1, 2), results))
    settings = Settings(tmp_path, peers=False, quick=True)
    assert measure.measure(partial(tasks.binary, X, y, l2=1e-2), settings).missed_lanes == 1


@pytest.mark.slow
def test_two_calls_take_the_default_mode_and_the_rest_compile(monkeypatch):
    monkeypatch.setenv("JAXLOGIT_COMPILE_MODE", "never")
    mode = "__import__('jaxlogit')._src.execution.modes.current_mode()"
    recipe = partial(calls.Call, partial(eval, mode, {}), ({},))
    assert calls.time_calls(recipe, 0.0)[1] == ["auto", "auto", "always", "always"]


def test_the_cross_validating_estimator_counts_as_scikit_learn():
    peers = [PeerTime("LogisticRegressionCV 1.9.1", 7.0, "")]
    rows = {"cv": Measurement((10, 2), 4, 0, 0.5, first_call=4.0, compiled=1.0, peers=peers)}
    assert "| 7x | - | 7x |" in Report(quick=False, targets={"cv": 8}, rows=rows).to_markdown()


def test_chart_shows_losses_and_misses_but_not_other_kinds_of_row(tmp_path):
    peers = [PeerTime("scikit-learn 1.9", 6.0, ""), PeerTime("adelie 1.1", 1.0, "")]
    slower = Measurement((1000, 2), 1, 0, 0.5, first_call=4.0, compiled=2.0, peers=peers)
    rows = {"missed": replace(slower, missed_lanes=1), "slower": slower, "startup": slower}
    file, picture = tmp_path / "bench.json", tmp_path / "chart.png"
    file.write_text(Report(quick=False, targets={}, rows=rows).to_json())

    lines = chart.comparisons(json.loads(file.read_text()))
    assert [line[1:] for line in lines] == [
        ("adelie", 0.5, 3.0, 0.25),
        ("adelie", None, None, None),
    ]
    assert chart.NOT_SPEED_UPS | chart.TITLES.keys() <= ROWS.keys()
    chart.main([str(file), str(picture)])
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_row_runs_end_to_end(tmp_path, capsys, monkeypatch):
    # Optax compiles for longer than all the rest takes.
    monkeypatch.setattr(tasks, "OPTAX", GLUM)
    row = timed(1, lambda _: workloads.study(462, 7), tasks.binary, l2=1e-3)
    monkeypatch.setitem(ROWS, "tiny", row)
    arguments = ["--quick", "--only", "tiny", "flights", "--output", str(tmp_path)]
    assert main([*arguments, "--peers-python", str(tmp_path / "absent")]) == 0

    report = json.loads((tmp_path / "bench-quick.json").read_text())
    row = report["rows"]["tiny"]
    assert row["shape"] == [462, 7]
    assert row["worst_excess"] <= 1
    assert all(row[time] > 0 for time in calls.Times._fields)
    scikit_learn, glum, *_ = row["peers"]
    assert "tol=" in scikit_learn["detail"]
    assert scikit_learn["set_up"] > 0
    assert glum["detail"].startswith("not run")
    assert list(report["skipped"]) == ["flights"]
    printed = capsys.readouterr().out
    assert "flights: skipped" in printed
    assert "baseline" not in printed


@pytest.fixture
def other_revision(tmp_path):
    """A checkout whose jaxlogit has only a `fit`, with no internals and no usable experiments."""
    for package, source in [
        ("jaxlogit", "def fit(X=None, y=None, l2=None):\n    return 7"),
        ("experiments", "raise ImportError"),
    ]:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(source)
    return tmp_path


def test_a_fresh_process_has_no_compilation_cache(monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    assert fresh.run(partial(os.getenv, "JAX_ENABLE_COMPILATION_CACHE"))[1] == "false"


def test_a_fresh_process_takes_jaxlogit_from_the_checkout(other_revision):
    fit = partial(eval, "__import__('jaxlogit').fit()")
    assert fresh.run(fit, checkout=other_revision)[1] == 7


def test_a_fresh_process_refuses_a_jaxlogit_from_elsewhere(tmp_path, capfd):
    stand_in = "import json, sys; sys.modules['jaxlogit'] = json"  # quicker than importing JAX
    with pytest.raises(subprocess.CalledProcessError):
        fresh.run(partial(exec, stand_in), checkout=tmp_path)
    assert "jaxlogit came from" in capfd.readouterr().err


@pytest.mark.slow
def test_the_comparison_runs_alone_end_to_end(other_revision, tmp_path, capsys, monkeypatch):
    row = timed(1, lambda _: workloads.study(462, 7), tasks.binary, l2=1e-3)
    monkeypatch.setitem(ROWS, "tiny", row)
    arguments = ["--quick", "--only", "tiny", "flights", "startup", "--output", str(tmp_path)]
    assert main([*arguments, "--baseline", str(other_revision), "--baseline-only"]) == 0

    report = json.loads((tmp_path / "bench-quick-baseline-only.json").read_text())
    assert list(report["versus_baseline"]) == ["tiny"]
    assert list(report["skipped"]) == ["flights"]
    assert not report["rows"]
    assert not (tmp_path / "minima").exists()
    assert "first call less compiled" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--baseline-only"], "needs --baseline"),
        (["--baseline", str(fresh.ROOT / "docs")], "holds no jaxlogit"),
        (["--baseline", str(fresh.ROOT), "--baseline-only", "--only", "startup"], "none of these"),
    ],
)
def test_a_comparison_that_cannot_run_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "cells"), [("table", "0.2 | over"), ("study-jit", "0.5 | met")])
def test_a_transformed_row_is_allowed_more_overhead(name, cells, tmp_path, monkeypatch):
    times = {fresh.ROOT: calls.Times(3, 9, 2, 9), tmp_path: calls.Times(5, 9, 1, 9)}
    monkeypatch.setattr(baseline, "time_calls", lambda *_, checkout, **__: (times[checkout], []))
    versus = baseline.compare(None, tmp_path, 0.0, transformed=ROWS[name].transformed)
    table = Report(quick=False, targets={}, versus_baseline={name: versus}).to_markdown()
    assert f"| 1.00 s | 4.00 s | 0.25 | {cells} | 2.00 s | 1.00 s | 2 | 1 | over |" in table


def test_a_baseline_without_overhead_gives_no_ratio():
    assert Ratio.of(1.0, -1e-3, 0.2).value is None


@pytest.mark.slow
def test_a_gradient_row_returns_its_fit_to_the_training_rows():
    task = tasks.penalty_gradient(*workloads.study(100, 2), l2=1e-2, jit=True)
    params = task.call(task.problem.X, task.y).params
    judge = Judge(task.problem, reference.minima(task.problem))
    assert len(task.y) == 80
    assert judge.excess([(params.coef, params.intercept)]) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["startup", "six-models", "many-shapes"])
def test_a_fresh_process_row_is_solved(name, tmp_path, monkeypatch):
    monkeypatch.setattr(many_shapes, "QUICK_SHAPES", 1)
    monkeypatch.setattr(six_models, "QUICK_MODELS", 1)
    row = ROWS[name].run(Settings(tmp_path, peers=False, quick=True))
    assert (row.lanes, row.missed_lanes) == (1, 0)
    assert len(row.limits) == (name == "many-shapes" and shapes_script.MAPS.exists())


def test_assorted_tables_differ_in_shape():
    shapes = {X.shape for X, _ in workloads.assorted(30)}
    assert len(shapes) == 30
    assert all(300 <= n <= 5_000 and 2 <= d <= 40 for n, d in shapes)


def test_any_wrong_answer_costs_a_shape():
    data = workloads.assorted(1)
    judge, X = WaldJudge(data), data[0][0]
    (right,) = shapes_script.with_peers(data, 1e-8, solver="newton-cholesky", tol=1e-8).answers
    theta, table = 1.02 * right.theta, right.table
    wrong = [
        right._replace(theta=theta, probabilities=expit(X @ theta[1:] + theta[0])),
        right._replace(probabilities=right.probabilities + 1e-3),
        right._replace(table=table._replace(theta=theta)),
        right._replace(table=table._replace(errors=1.01 * table.errors)),
        right._replace(table=table._replace(errors=np.nan * table.errors)),
    ]
    assert many_shapes.excess(data, judge, [right]) <= 1
    assert all(many_shapes.excess(data, judge, [answers]) > 1 for answers in wrong)


def test_the_grid_search_is_sparse_and_its_width_varies_by_fold():
    X, y = workloads.census(grid_search.ROWS)
    folds = StratifiedKFold(grid_script.FOLDS).split(X, y)
    encoded = [grid_script.preprocessing(X).fit_transform(X[train]) for train, _ in folds]
    assert all(map(sp.issparse, encoded))
    assert len({matrix.shape[1] for matrix in encoded}) > 1


def test_the_grid_search_judges_each_refit(tmp_path, monkeypatch):
    def in_this_process(script, environment):
        return 1.0, script()

    monkeypatch.setattr(fresh, "run", in_this_process)
    monkeypatch.setattr(grid_script, "GRID", [1.0])
    monkeypatch.setattr(grid_script, "FOLDS", 2)
    loose = partial(grid_script.with_scikit_learn, tol=1e-2)
    monkeypatch.setattr(grid_script, "with_jaxlogit", loose)
    row = grid_search.measure_grid_search(Settings(tmp_path, quick=True))
    tuned, defaults = row.peers
    assert row.missed_lanes == 1
    assert tuned.solved
    assert defaults.detail.startswith("at its defaults")


def test_a_peer_that_misses_keeps_its_time_but_is_not_the_fastest():
    missed = contest.Outcome(1.0, np.array([0.1, 30.0])).as_peer("quick", "at its defaults")
    solved = contest.Outcome(2.0, np.array([0.1, 0.5])).as_peer("careful", "")
    assert (missed.seconds, missed.detail) == (1.0, "at its defaults, miss: 30x the gap allowed")
    assert fastest([missed, solved]) is solved


def test_a_script_gets_its_best_thread_count_and_loosest_tolerance(tmp_path):
    def attempt(environment, solver, tol, max_iter):
        excess = 50.0 if solver == "lbfgs" else (tol / 2e-5) ** 2
        return contest.Outcome(float(environment["OMP_NUM_THREADS"]), np.array([excess]))

    best, *_, stuck = contest.tune_scikit_learn("peer", attempt, Settings(tmp_path))
    assert best == PeerTime("peer", 1.0, "newton-cholesky, tol=1e-05, threads=1")
    assert stuck.seconds is None
