"""`torchbed-report`."""

import json
import math
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import yaml
from harness import contents_of, rows_of
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rich.cells import cell_len
from scipy import stats

from torchbed.app.gate import check_calls
from torchbed.engine import UsageError
from torchbed.extras.report import formats, layout, listing, paper
from torchbed.extras.report.finding import find_runs
from torchbed.extras.report.paired import difference
from torchbed.extras.report.selection import matching
from torchbed.extras.report.style import Style
from torchbed.extras.report.table import Table
from torchbed.utils.text import format_table

REPORT = "import sys; sys.modules['torch'] = None"
REPORT += "; from torchbed.extras.report.cli import main; main()"


def write_run(folder, lr, seed, val, test=0.5, status="finished", root=None, **settings):
    folder.mkdir(parents=True)
    config = {"seed": seed, "name": folder.name, "model": {"lr": lr, "same": 1, **settings}}
    config |= root or {}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    goal = {"optimized_metric": "val/acc", "optimized_mode": "max"}
    result = {"status": status, "metrics": {"val/acc": val, "test/acc": test}, **goal}
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "metrics.csv").write_text(f"step,epoch,val/acc\n1,0,0.1\n2,1,{val}\n3,2")


def test_seeds_are_pooled_and_ranked_by_validation(shell):
    runs = shell.folder / "runs"
    for seed, val in enumerate([0.7, 0.8, 0.95]):
        write_run(runs / f"a{seed}", 0.1, seed, val, test=0.1)
    write_run(runs / "copy", 0.1, 0, 0.7, test=0.1)
    write_run(runs / "failed", 0.1, 3, 0.0, status="failed")
    write_run(runs / "deeper/b", 0.2, 0, 0.6, test=0.99)
    write_run(runs / "running", 0.3, 0, 1.0, status="running")
    write_run(runs / "damaged", 0.4, 0, 1.0)
    (runs / "damaged/result.json").write_text("{")
    output = shell.python("-c", REPORT, "runs", "runs/deeper", "-o", "out").succeeds()
    assert "damaged/result.json is damaged" in output and "same seed: a0." in output
    second, first, third = rows_of(shell.folder / "out/summary.csv")  # One of its seeds failed.
    assert list(first)[:3] == ["model.lr", "val/acc_mean", "val/acc_std"]
    assert float(first["val/acc_mean"]) == pytest.approx(np.mean([0.7, 0.8, 0.95]))
    assert float(first["val/acc_std"]) == pytest.approx(np.std([0.7, 0.8, 0.95], ddof=1))
    assert (first["model.lr"], first["n"], first["failed"]) == ("0.1", "3", "1")
    assert (second["model.lr"], second["val/acc_std"]) == ("0.2", "")
    assert (third["val/acc_mean"], third["n"], third["unfinished"]) == ("", "0", "1")
    assert Image.open(shell.folder / "out/curves.png").size == (1600, 900)


@pytest.mark.parametrize(("status", "column"), [("failed", "failed"), ("running", "unfinished")])
def test_no_output_declares_a_winner_from_the_seeds_that_survived(shell, status, column):
    runs = shell.folder / "runs"
    for seed in range(5):
        write_run(runs / f"a{seed}", 0.1, seed, 0.8 + seed / 100)
        write_run(
            runs / f"b{seed}", 0.2, seed, 0.9 + seed / 99, status=[status, "finished"][seed > 2]
        )
        write_run(runs / f"c{seed}", 0.3, seed, 0.0, status=status)
    assert "No row is declared the best" in shell.report("runs").succeeds()
    for baseline in ((), ("--baseline", "model.lr=0.2")):
        outputs = [
            shell.report("runs", "--compare", *baseline, *x).succeeds() for x in ((), ["--latex"])
        ]
        for output in (*outputs, (runs / "comparison.md").read_text()):
            assert column in output and not re.search(r"\d (\\|{)?\*|\d to [-+]", output)
        rows = rows_of(runs / "comparison.csv")
        assert [(x["model.lr"], x[column]) for x in rows] == [
            ("0.1", "0"),
            ("0.2", "3"),
            ("0.3", "5"),
        ]
        assert not any(row["val/acc_low"] for row in rows)
    assert "leaves out 8" in shell.report("runs", "--compare", "--status", "finished").succeeds()


def test_a_failure_stays_with_its_version_when_only_that_seed_is_run_again(tmp_path):
    runs = [(0, "failed", "old"), (1, "finished", "old"), (0, "finished", "new")]
    for day, (seed, status, code) in enumerate(runs, 1):
        write_run(run := tmp_path / str(day), 0.1, seed, 1 / day, status=status)
        (run / "provenance.json").write_text(json.dumps({"started": f"2026-01-0{day}"}))
        result = json.loads((run / "result.json").read_text())
        (run / "result.json").write_text(json.dumps(result | {"version": {"code": {"a.py": code}}}))
    assert [(len(x.finished), x.failed) for x in Table(find_runs([tmp_path])).rows] == [
        (1, 0),
        (1, 1),
    ]


def test_a_seed_that_failed_counts_no_more_once_it_has_finished(tmp_path):
    for number, (status, val) in enumerate([("failed", 0), ("finished", 0.7), ("interrupted", 0)]):
        write_run(run := tmp_path / str(number), 0.1, 0, val, status=status)
        (run / "provenance.json").write_text(json.dumps({"started": f"2026-01-0{number + 1}"}))
    (row,) = Table(find_runs([tmp_path])).rows
    assert (row.score("val/acc"), row.failed, row.unfinished) == ((0.7, None), 0, 1)


def test_text_stays_text(shell):
    write_run(shell.folder / "runs/a", 0.1, 0, 0.7, note="=1+1")
    write_run(shell.folder / "runs/b", 0.1, 0, 0.6, note="a|b <i> $\\x_{%\n\x1b[31m")
    assert "\\n\\x1b[31m" in shell.python("-c", REPORT, "runs").succeeds()
    assert rows_of(shell.folder / "runs/summary.csv")[0]["model.note"] == "'=1+1"
    assert r"a\|b \<i\> \$\\x\_{%" in (shell.folder / "runs/summary.md").read_text()
    latex = shell.python("-c", REPORT, "runs", "--latex").succeeds()
    assert latex.startswith(r"\begin{tabular}") and r"\$\textbackslash{}x\_\{\%" in latex


def test_a_folder_without_runs(shell):
    shell.python("-c", REPORT, ".").is_refused("no runs")
    shell.python("-c", REPORT, "nowhere").is_refused("nowhere")


def by_seed(scores):
    return {(None, seed): float(score) for seed, score in enumerate(scores)}


def interval_of(found):
    return found.mean - found.margin, found.mean + found.margin


@given(st.integers(2, 12), st.integers(0, 1000))
def test_intervals_over_seeds_equal_scipys(seeds, draw):
    first, second = np.random.default_rng(draw).normal(size=(2, seeds + 1))
    paired = stats.ttest_rel(first[:seeds], second[:seeds]).confidence_interval()
    found = difference(by_seed(first), by_seed(second[:seeds]))  # one has no partner
    assert interval_of(found) == pytest.approx(paired) and found.pairs == seeds
    others = {(None, f"other {seed}"): score for (_, seed), score in by_seed(second[1:]).items()}
    welch = stats.ttest_ind(first, second[1:], equal_var=False).confidence_interval()
    assert interval_of(difference(by_seed(first), others)) == pytest.approx(welch)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_over_seeds_covers_95_times_in_100(seeds):
    generator, hits = np.random.default_rng(0), 0
    for _ in range(2000):
        luck, own = generator.normal(size=seeds), 0.1 * generator.normal(size=(2, seeds))
        found = difference(by_seed(luck + own[0] + 0.3), by_seed(luck + own[1]))
        hits += abs(found.mean - 0.3) <= found.margin
    assert hits / 2000 == pytest.approx(0.95, abs=0.015)  # three standard errors


@pytest.mark.parametrize("seeds", [1, 2])
def test_folds_get_nadeau_and_bengios_correction(shell, seeds):
    scores = np.random.default_rng(0).uniform(0.7, 0.9, size=(2, 4, seeds))  # four of five folds
    for (row, fold, seed), score in np.ndenumerate(scores):
        run, data = shell.folder / f"runs/{row}-{fold}-{seed}", {"folds": 5, "fold": fold}
        write_run(run, [0.1, 0.2][row], seed, float(score), root={"data": data})
        roles = {"data.fold": ["replicate", "split"], "data.folds": ["split"]}
        (run / "keys.yaml").write_text(yaml.safe_dump({"roles": roles}))
    assert "Nadeau" in shell.report("runs", "--baseline", "model.lr=2e-1").succeeds()
    rows = {row["model.lr"]: row for row in rows_of(shell.folder / "runs/comparison.csv")}
    differences = (scores[0] - scores[1]).mean(1)
    error = math.sqrt((1 / 4 + 20 / 80) * differences.var(ddof=1))
    found = [float(rows["0.1"][f"val/acc_{end}"]) for end in ("low", "high")]
    assert found == pytest.approx(stats.t.interval(0.95, 3, differences.mean(), error))
    assert (rows["0.1"]["val/acc_pairs"], rows["0.2"]["is_baseline"]) == (str(4 * seeds), "true")


def test_folds_are_paired_also_where_each_run_drew_its_seed():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    alike, drawn = ({(fold, seed): x for fold, x in enumerate(second)} for seed in (0, 1))
    scores = {(fold, 0): score for fold, score in enumerate(first)}
    assert difference(scores, drawn, 5) == difference(scores, alike, 5)
    assert difference(scores, {(7, 0): 0.5}, 10) is None


def test_a_comparison_is_with_the_best_and_pairs_by_seed(shell):
    scores = {0.1: [0.60, 0.71, 0.80], 0.2: [0.62, 0.72, 0.82], 0.3: [0.5]}
    for lr, values in scores.items():
        for seed, val in enumerate(values):
            write_run(shell.folder / f"runs/{val}", lr, seed, val, test=1 - val)
    output = shell.report("--compare", "runs").succeeds()
    best, second, lone = rows_of(shell.folder / "runs/comparison.csv")
    low, high = stats.ttest_rel(scores[0.1], scores[0.2]).confidence_interval()
    assert best["is_baseline"] == "true" and f"-0.0167 *  {low:+.4f} to {high:+.4f}" in output
    assert float(second["test/acc_high"]) == pytest.approx(-low)
    assert (float(lone["val/acc_difference"]), lone["val/acc_low"]) == (pytest.approx(-0.12), "")
    shell.report("runs", "--baseline", "model.same=1").is_refused("3 configurations", "model.lr")
    shell.report("runs", "--metric", "val/ac").is_refused("Did you mean val/acc")


@pytest.mark.parametrize(
    ("second", "note"),
    [
        ([0.60, 0.71, 0.79], None),
        ([0.75, 0.70, 0.90], "the difference is +0.0167, with a 95% interval"),
        ([0.6], "two or more seeds"),
        ([0.9, 0.8, 0.7 + 1e-15], "The first 2 rows tie"),
    ],
)
def test_a_table_says_when_the_best_is_in_doubt(tmp_path, second, note):
    for lr, values in {0.1: [0.7, 0.8, 0.9], 0.2: second}.items():
        for seed, val in enumerate(values):
            write_run(tmp_path / f"{lr}-{seed}", lr, seed, val)
    table = Table(find_runs([tmp_path]))
    doubts = [line for line in formats.notes(table) if "can't be told" in line]
    assert len(doubts) == bool(note) and all(note in line for line in doubts)
    assert [row.rank for row in table.rows] == [1, 1 if note and "tie" in note else 2]
    assert table.values(table.rows[0]) == [0.1]


def test_runs_are_listed_and_filtered(shell):
    cases = {
        "old": (9, "finished", ["a"]),
        "new": (0, "finished", ["a", 7]),
        "bad": (2, "failed", []),
    }
    for number, (name, (days, status, tags)) in enumerate(cases.items(), 1):
        run = shell.folder / "logs" / name
        write_run(run, number / 1000, 0, 0.5 + number / 10, status=status, root={"tags": tags})
        started = (datetime.now(UTC) - timedelta(days, hours=1)).isoformat()
        (run / "provenance.json").write_text(json.dumps({"started": started}))
        (run / ".hydra").mkdir()
        (run / ".hydra/hydra.yaml").write_text(f"hydra: {{overrides: {{task: [my={name}]}}}}")
    before = contents_of(shell.folder)
    lines = [line.split() for line in shell.report("--list", TZ="UTC").succeeds().splitlines()[2:]]
    assert lines[0][0] == f"{datetime.now(UTC) - timedelta(9, hours=1):%Y-%m-%d}"
    assert lines[0][2:] == ["old", "finished", "val/acc", "0.6000"] and lines[1] == ["my=old"]
    assert lines[2::3] == [["logs/old"], ["logs/bad"], ["logs/new"]] and lines[3][4] == "-"
    for filters, names in {
        "--tag a": "old new",
        "--tag a --tag 7": "new",
        "--status failed --status pruned": "bad",
        "--since 1w --before 36h": "bad",
        "--where model.lr=1e-3": "old",
        "--where model.lr>=0.002 --where name!=bad": "new",
    }.items():
        found = shell.report("--paths", *filters.split()).succeeds().split()
        assert found == [f"logs/{name}" for name in names.split()], filters
    assert contents_of(shell.folder) == before
    shell.report("--list", "--where", "model.lrr=1").is_refused("Did you mean model.lr")
    shell.report("--list", "--since", "tuesday").is_refused("3d", "2026-12-24")


@given(st.integers(60, 140), st.lists(st.text("a 日[\n", max_size=200), min_size=1, max_size=30))
def test_a_table_fits_the_terminal_and_keeps_the_ranked_score(columns, values):
    settings = [[f"model.key{n}" for n in range(len(values))], values, values[::-1]]
    results = [[f"val/{n}" for n in range(8)], *[["0.9907 ± 0.0123"] * 8] * 2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(columns))
        cells, notes = layout.fit(settings, results, range(1, 8))
    text = format_table(cells)
    assert max(map(cell_len, text.splitlines())) < columns
    assert "val/0" in text and "0.9907 ± 0.0123" in text
    assert all(name in text + "".join(notes) for name in results[0])


def test_a_narrow_table_keeps_the_test_scores(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    settings = [["model.optimizer.lr", "data.batch_size", "model.net.dropout"]]
    settings += [["0.004431", "128", "0.2746"], ["0.01072", "32", "0.3228"]]
    titles = ["val/acc", "val/f1", "val/loss", "test/acc", "test/f1", "test/loss", "n"]
    results = [titles, *[[*["0.9907 ± 0.0123"] * 6, "3"]] * 2]
    cells, notes = layout.fit(settings, results, range(1, 6))
    assert cells[0] == ["settings", "val/acc", "test/acc", "test/f1", "test/loss", "n"]
    assert notes == ["For lack of room, only the files have val/f1, val/loss."]
    text = format_table(cells)
    assert max(map(len, text.splitlines())) < 80 and "lr=0.004431" in text
    assert text.count("0.9907") == text.count("0.0123") == 8


def test_reports_pool_the_folds_but_not_a_run_without_one(shell):
    short = ("trainer.max_steps=1", "logger=none", "hydra.sweep.dir=sweep", "-m")
    output = shell.train(*short, "data.fold=0,1", "model.optimizer.lr=1e-3,1e-2").succeeds()
    assert "folds" in output and "don't compare" not in output
    assert [row["n"] for row in rows_of(shell.folder / "sweep/summary.csv")] == ["2", "2"]
    shell.train("trainer.max_steps=1", "logger=none", "hydra.run.dir=sweep/whole").succeeds()
    table = Table(find_runs([shell.folder / "sweep"]))
    rows = formats.side_by_side(formats.settings(table), formats.results(table))[1:]
    shown = sorted((row[table.columns.index("data.fold")], row[-1]) for row in rows)
    assert shown == [("[0,1]", "2"), ("[0,1]", "2"), ("null", "1")]
    assert "don't compare" in formats.notes(table)[1]


def read_in_every_way(*folders):
    """For the fuzz tests, of whose folders one has seed 0."""
    table = Table(find_runs(folders))
    assert all(form(table) for form in (formats.as_csv, formats.as_markdown))
    assert paper.summary(table, Style())
    runs = find_runs(folders)
    assert listing.as_text(runs) and matching(runs, ["seed=0"])


def test_a_stored_config_cannot_call_a_helper_of_an_extra():
    with pytest.raises(UsageError, match="whole name"):
        check_calls({"a": {"_target_": "torchbed.extras.report.after_sweep.run"}}, ["torchbed"])
