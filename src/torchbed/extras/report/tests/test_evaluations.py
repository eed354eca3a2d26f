"""`eval.py` on a sweep, and reports on evaluations."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import Shell, contents_of, need_extra, result_of, rows_of
from scipy import stats

import torchbed
from torchbed.extras.report.finding import find_runs
from torchbed.extras.report.table import Table


def write_points(path, count, shift, seed):
    x = np.random.default_rng(seed).normal(size=(count, 2)).round(3)
    rows = [f"{a},{b},{'up' if a + shift > b else 'down'}" for a, b in x]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["a,b,side", *rows]))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A grid of two rates and two seeds, which was evaluated on two files."""
    need_extra("tables")
    with Shell(tmp_path_factory.mktemp("study")) as shell:
        for seed, (name, shift) in enumerate({"train": 0, "near": 0.3, "far": 1.5}.items()):
            write_points(shell.folder / f"{name}.csv", 150, shift, seed)
        data = ("data=table", "data.path=train.csv", "data.target=side", "logger=csv")
        grid = ("model.optimizer.lr=1e-4,1e-2", "seed=0,1", "hydra.sweep.dir=logs/grid")
        shell.train("-m", *data, *grid, "trainer.max_epochs=2", "~callbacks.provenance").succeeds()
        before = contents_of(shell.folder / "logs/grid")
        for name in ("near", "far"):
            typed = (f"data.test_path={name}.csv", f"hydra.run.dir=logs/{name}")
            output = shell.eval("ckpt_path=logs/grid", *typed).succeeds()
            assert "4 of 4 jobs" in output and f"({name})" in output and "Warning" not in output
        assert contents_of(shell.folder / "logs/grid") == before
        return shell.folder


@pytest.fixture
def logs(study, shell):
    """A copy, as if it had been fetched from a cluster."""
    return shutil.copytree(study / "logs", shell.folder / "logs", symlinks=True)


def run_of(logs, lr, seed):
    return next(logs.glob(f"grid/*seed-{seed}*lr-{lr}*"))


def plain_accuracy(run, path):
    task, rows = torchbed.load(run), rows_of(path)
    columns = task.spec["columns"]
    inputs = [[(float(row[x["name"]]) - x["mean"]) / x["std"] for x in columns] for row in rows]
    chosen = task.net(torch.tensor(inputs)).argmax(1).tolist()
    return np.mean(
        [task.spec["classes"][x] == row["side"] for x, row in zip(chosen, rows, strict=True)]
    )


def table_of(*folders):
    table = Table(find_runs(folders))
    return table, {row.settings["model.optimizer.lr"]: row for row in table.rows}


def test_test_sets_stand_side_by_side_with_the_scores_of_a_plain_loop(shell, study, logs):
    shell.report("logs/near", "logs/far", "-o", "out").succeeds()
    shell.report("logs/near", "logs/far", "-o", "out", "--compare").succeeds()
    best, worst = rows_of(shell.folder / "out/summary.csv")
    _, compared = rows_of(shell.folder / "out/comparison.csv")
    own = rows_of(logs / "grid/summary.csv")
    assert [{name: row[name] for name in own[0]} for row in (best, worst)] == own
    for name in ("near", "far"):
        high, low = (
            [plain_accuracy(run_of(logs, lr, seed), study / f"{name}.csv") for seed in (0, 1)]
            for lr in (0.01, 0.0001)
        )
        column = f"test/acc ({name})"
        assert float(best[f"{column}_mean"]) == pytest.approx(np.mean(high))
        assert float(worst[f"{column}_std"]) == pytest.approx(np.std(low, ddof=1))
        interval = stats.ttest_rel(low, high).confidence_interval()
        assert [float(compared[f"{column}_{x}"]) for x in ("low", "high")] == pytest.approx(
            interval
        )
    assert not any("(" in name for name in table_of(logs)[0].metrics)


def edit_result(folder, **entries):
    (folder / "result.json").write_text(json.dumps(result_of(folder) | entries))


def evaluation_of(folder, run):
    found = (path.parent for path in folder.glob("*/config.yaml"))
    return next(x for x in found if torchbed.Run(x).config["ckpt_path"].endswith(run.name))


def test_a_seed_that_failed_still_counts_against_its_row(shell, study, logs):
    edit_result(run_of(logs, 0.01, 1), status="failed", metrics={})
    output = shell.eval(
        "ckpt_path=logs/grid", f"data.test_path={study}/far.csv", "hydra.sweep.dir=out"
    ).succeeds()
    assert "(failed)" in output and "No row is declared the best" in output
    rows = rows_of(shell.folder / "out/summary.csv")
    assert [(x["model.optimizer.lr"], x["n"], x["failed"]) for x in rows] == [
        ("0.0001", "2", "0"),
        ("0.01", "1", "1"),
    ]


def test_a_row_has_no_score_unless_all_its_runs_have_a_current_one(logs, caplog):
    edit_result(
        evaluation_of(logs / "far", run_of(logs, 0.01, 0)), status="failed", error="Out of memory."
    )
    edit_result(run_of(logs, 0.0001, 0), start_id="later")
    table, rows = table_of(logs / "grid", logs / "far")
    assert [row.score("test/acc (far)") for row in rows.values()] == [None, None]
    assert "Out of memory" in " ".join(table.notes()) and "its run has changed" in caplog.text


def test_a_test_file_that_was_edited_is_never_pooled_with_the_earlier_one(shell, logs):
    for seed in (0, 1):
        write_points(shell.folder / "mine.csv", 50, 0, seed + 5)
        typed = (f"ckpt_path={run_of(logs, 0.01, seed)}", "data.test_path=mine.csv")
        shell.eval(*typed).succeeds()
    table, rows = table_of(logs / "eval")
    names = [name for name in table.metrics if name.startswith("test/acc (")]
    assert names == ["test/acc (mine #1)", "test/acc (mine #2)"]
    assert [rows[0.01].score(name) for name in names] == [None, None]
    assert "mine.csv has changed" in " ".join(table.notes())


def test_a_report_says_what_flatters_an_evaluation(shell, study, logs):
    shell.eval(f"ckpt_path={run_of(logs, 0.01, 0)}", f"data.test_path={study}/train.csv").succeeds()
    table, rows = table_of(logs / "eval")
    assert len(rows[0.01].finished) == 2 and rows[0.01].score("test/acc (train)") is None
    notes = " ".join(table.notes())
    assert "Evaluate again" in notes and "109 of 150 samples of the test split (train)" in notes


def test_files_of_one_name_and_other_checkpoints_get_columns_of_their_own(shell, logs):
    run = run_of(logs, 0.01, 0)
    for seed, name in enumerate("ab", 5):
        write_points(shell.folder / name / "test.csv", 50, 0, seed)
    last = f"ckpt_path={run}/checkpoints/last.ckpt"
    shell.eval("-m", f"ckpt_path={run}", "data.test_path=a/test.csv,b/test.csv").succeeds()
    shell.eval(last).succeeds()
    assert [name for name in table_of(logs / "eval")[0].metrics if "test/acc" in name] == [
        "test/acc",
        "test/acc (a/test.csv)",
        "test/acc (b/test.csv)",
        "test/acc (last)",
    ]


def test_mistakes_are_refused_and_leave_the_runs_as_they_are(shell, logs):
    before = contents_of(logs / "grid")
    shell.eval("ckpt_path=logs/grid", "hydra.sweep.dir=logs/grid").is_refused("holds a run")
    shell.eval("ckpt_path=logs/far").is_refused("no finished run")
    shell.eval("ckpt_path=logs/grid", "data.test_path=none.csv").is_refused("none.csv does not")
    assert contents_of(logs / "grid") == before
    shell.eval(f"ckpt_path={run_of(logs, 0.01, 0)}", "hydra.run.dir=alone").succeeds()
    shutil.rmtree(logs / "grid")
    shell.report("alone").is_refused("run is gone")
