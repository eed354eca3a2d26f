"""What was released keeps working, and what it stored still opens."""

import json
import shutil
import tarfile

import pytest
import torch
import yaml
from harness import ROOT, TESTS, checkpoint_of, column_of, contents_of, result_of, rows_of
from released import GRID, MILESTONES, SEARCH, STOPPED, fit_with_milestones

from torchbed.utils.nested import flatten

FIXTURES = TESTS / "fixtures/format_1"


def fixture(name):
    return json.loads((FIXTURES / name).read_text())


@pytest.fixture
def stored(shell):
    """A run that a signal stopped in mid-epoch, a stopped grid, a search, and some checkpoints."""
    with tarfile.open(FIXTURES / "stored.tar.xz") as archive:
        archive.extractall(shell.folder, filter="data")
    return shell.folder


def assert_completed(folder, pattern):
    """As the release itself completed it. The tolerance is for other processors."""
    expected = {name: x for name, x in fixture("completed.json").items() if pattern in name}
    assert expected
    for name, metrics in expected.items():
        assert result_of(folder / name)["metrics"] == pytest.approx(metrics, rel=1e-2)


@pytest.mark.parametrize("command", [("ckpt_path=stopped",), STOPPED])
def test_a_run_stopped_in_mid_epoch_continues(shell, stored, command):
    assert "Continuing at step 27" in shell.train(*command).succeeds()
    assert_completed(stored, "stopped")
    assert [step for step, _ in column_of(stored / "stopped", "val/acc")] == [20, 40, 60]
    assert "changes" not in checkpoint_of(stored / "stopped")["config"]


def test_a_grid_continues_and_pools_with_new_seeds(shell, stored):
    (finished,) = stored.glob("grid/seed-0*")
    before = contents_of(finished)
    output = shell.train(*[each.replace("0,1", "0,1,2") for each in GRID]).succeeds()
    assert "finished already" in output and "Continuing at step 27" in output
    assert contents_of(finished) == before
    assert_completed(stored, "grid/")
    assert [row["n"] for row in rows_of(stored / "grid/summary.csv")] == ["3"]


def test_a_search_completes_its_budget(shell, stored):
    shell.train(*SEARCH, "hydra.sweeper.n_trials=3").succeeds()
    assert len(list(stored.glob("search/*/result.json"))) == 3
    assert_completed(stored, "search/")
    shell.train("--config-dir", "search", "experiment=best", "hydra.run.dir=best").succeeds()
    best = float(rows_of(stored / "search/summary.csv")[0]["val/loss_mean"])
    assert result_of(stored / "best")["metrics"]["val/loss"] == pytest.approx(best, rel=1e-2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MILESTONES)
@pytest.mark.parametrize("epochs", [1, 3])
def test_doubled_milestones_continue_with_the_right_rates(stored, caplog, name, epochs):
    """The checkpoints of three epochs were continued once, and have decayed twice since."""
    (stored / "run/checkpoints").mkdir(parents=True)
    shutil.copy(stored / f"milestones/{name}-{epochs}.ckpt", stored / "run/checkpoints/last.ckpt")
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 1.0), []
    scheduler = MILESTONES[name](optimizer)
    for _ in range(6):
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    first, second = (fit_with_milestones(name, stored / "run", limit) for limit in (4, 6))
    assert first.rates + second.rates == expected[epochs:]
    assert caplog.text.count("more than once") == (epochs == 3)
    assert epochs == 3 or second.counts == {"updates": 6}


def test_every_released_option_has_its_keys():
    for name, keys in fixture("config_keys.json").items():
        present = flatten(yaml.safe_load((ROOT / "conf" / name).read_text("utf-8")) or {})
        assert set(keys) <= set(present), name
