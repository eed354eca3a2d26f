"""`torchbed-report`."""

import json

import numpy as np
import pytest
import yaml
from harness import rows_of
from PIL import Image

REPORT = "import sys; sys.modules['torch'] = None; from torchbed.app.report import main; main()"


def write_run(folder, lr, seed, val, test=0.5, status="finished", **settings):
    folder.mkdir(parents=True)
    config = {"seed": seed, "name": folder.name, "model": {"lr": lr, "same": 1, **settings}}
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
    assert "damaged/result.json is damaged" in output and "counted once" in output
    first, second, third = rows_of(shell.folder / "out/summary.csv")
    assert list(first)[:3] == ["model.lr", "val/acc_mean", "val/acc_std"]
    assert float(first["val/acc_mean"]) == pytest.approx(np.mean([0.7, 0.8, 0.95]))
    assert float(first["val/acc_std"]) == pytest.approx(np.std([0.7, 0.8, 0.95], ddof=1))
    assert (first["model.lr"], first["n"], first["failed"]) == ("0.1", "3", "1")
    assert (second["model.lr"], second["val/acc_std"]) == ("0.2", "")
    assert (third["val/acc_mean"], third["n"], third["unfinished"]) == ("", "0", "1")
    assert Image.open(shell.folder / "out/curves.png").size == (1600, 900)


@pytest.mark.parametrize("hashes", ["aa", "ab"])
def test_seeds_from_different_code_are_pointed_out(shell, hashes):
    for seed, digest in enumerate(hashes):
        write_run(run := shell.folder / f"runs/{seed}", 0.1, seed, 0.7)
        (run / "provenance.json").write_text(json.dumps({"source_hash": digest}))
    assert ("different code" in shell.python("-c", REPORT, "runs").succeeds()) == (hashes == "ab")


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
