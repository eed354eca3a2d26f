"""What earlier releases stored still opens."""

import copy
import json
import shutil
import tarfile

import pytest
import torch
from harness import (
    TESTS,
    checkpoint_of,
    column_of,
    contents_of,
    logs_in,
    need_extra,
    result_of,
    summary_of,
)
from released import GRID, MILESTONES, SEARCH, STOPPED, check_out, fit_with_milestones, unpack

import torchbed
from torchbed import extras, migrate
from torchbed.app.sweep import folder_name
from torchbed.utils import sources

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
    assert "finished already" in output and "Continuing at step 27" in logs_in(stored / "grid")
    assert contents_of(finished) == before
    assert_completed(stored, "grid/")
    assert [row["n"] for row in summary_of(stored / "grid")] == ["3"]


def test_a_search_completes_its_budget(shell, stored):
    shell.train(*SEARCH, "hydra.sweeper.n_trials=3").succeeds()
    assert len(list(stored.glob("search/*/result.json"))) == 3
    assert_completed(stored, "search/")
    shell.train("--config-dir", "search", "experiment=best", "hydra.run.dir=best").succeeds()
    best = float(summary_of(stored / "search")[0]["val/loss_mean"])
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


def test_a_format_1_run_still_evaluates_and_continues(shell):
    run = shutil.copytree(TESTS / "fixtures/format_1/run", shell.folder / "run")
    expected = json.loads((TESTS / "fixtures/format_1/expected.json").read_text())
    shell.eval("ckpt_path=run", "hydra.run.dir=out").succeeds()
    assert result_of(shell.folder / "out")["metrics"] == pytest.approx(
        expected["evaluated"], rel=1e-4
    )
    shell.train("ckpt_path=run", "trainer.max_steps=null").succeeds()
    assert result_of(run)["metrics"] == pytest.approx(expected["continued"], rel=1e-2)
    assert [step for step, _ in column_of(run, "val/acc")] == [20, 40, 60]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [(), ("trainer.devices=2",), ("trainer=cpu",)])
def test_a_stored_run_of_format_2_still_evaluates_and_continues(shell, ranks):
    run = shutil.copytree(TESTS / "fixtures/format_2/run", shell.folder / "run")
    expected = json.loads((TESTS / "fixtures/format_2/expected.json").read_text())
    shell.eval("ckpt_path=run", "hydra.run.dir=out").succeeds()
    scores = result_of(shell.folder / "out")["metrics"]
    assert scores == pytest.approx(expected["evaluated"], rel=1e-4)
    output = shell.train("ckpt_path=run", "trainer.max_steps=null", *ranks).succeeds()
    assert "Continuing at step 27" in output
    # Other ranks draw other dropout masks.
    tolerance = 0.1 if ranks else 1e-2
    assert result_of(run)["metrics"] == pytest.approx(expected["continued"], rel=tolerance)
    assert [step for step, _ in column_of(run, "val/acc")] == [20, 40, 60]


# Each was stopped by a signal at step 5, with commit d4d9e36.
ARCHIVES = [TESTS / "fixtures/format_2/stream.tar.xz", *extras.FOLDER.glob("*/tests/stored/*")]


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(ARCHIVES), ids=lambda x: f"{x.parts[-4]}-{x.name}")
def test_a_stopped_run_evaluates_and_continues_in_both_ways(shell, archive):
    expected = unpack(archive, shell.folder)
    shutil.copytree(shell.folder / "run", shell.folder / "copy")
    typed = ["trusted_targets=[torchbed,torch,torchvision,parts]"]
    has_moved_base = "model.lora_rank=2" in expected["command"]
    typed += ["model.name=data/model"] if has_moved_base else []
    shell.eval("ckpt_path=run", *typed, "hydra.run.dir=out").succeeds()
    scores = result_of(shell.folder / "out")["metrics"]
    assert scores == pytest.approx(expected["evaluated"], rel=1e-4)
    commands = {"copy": ["ckpt_path=copy", *typed], "run": expected["command"]}
    if "model=hf_classifier" in expected["command"]:  # Its model.name must stay where it was.
        del commands["run"]
    for name, command in commands.items():
        assert "Continuing at step 5" in shell.train(*command).succeeds()
        run = torchbed.Run(shell.folder / name)
        assert run.result["metrics"] == pytest.approx(expected["continued"], rel=1e-3)
        assert "changes" not in run.config


@pytest.mark.parametrize("old", migrate.MOVED)
def test_each_move_leads_somewhere_and_keeps_a_sweeps_folders(old):
    need_extra((new := migrate.target(f"torchbed.{old}")).split(".")[2])
    place = sources.PACKAGE.joinpath(*new.removesuffix(".Table").split(".")[1:])
    assert place.is_dir() or place.with_suffix(".py").exists()
    assert folder_name([f"a._target_={new}.X"]) == folder_name([f"a._target_=torchbed.{old}.X"])


def test_a_moved_target_or_import_is_refused_with_its_new_name(shell):
    need_extra("gan")
    typed = ("model=classifier", "model.net._target_=torchbed.nets.gan.Generator")
    shell.train(*typed).is_refused("Write torchbed.extras.gan.nets.Generator")
    (shell.folder / "mine.py").write_text("from torchbed.nets.gan import Generator")
    shell.train(typed[0], "model.net._target_=mine.Generator").is_refused("extras.gan.nets")


def test_a_lost_target_names_the_line_that_would_find_it(shell):
    refused = shell.train("model=classifier", "model.net._target_=torchbed.nets.tiny.Tiny")
    refused.is_refused("`torchbed.nets.tiny.Tiny: NEW.NAME`", "conf/renamed.yaml")


def test_a_renamed_forks_targets_follow_but_those_of_a_root_of_ones_own_do_not():
    def targets(root):
        config = {
            "_target_": root,
            "a": {"_target_": "lab.nets.gpt.GPT"},
            "b": [{"_target_": "lab.x"}],
        }
        migrate.config(config)
        return config["a"]["_target_"], config["b"][0]["_target_"]

    assert targets("lab.app.experiment.Experiment") == ("torchbed.extras.gpt.net.GPT", "torchbed.x")
    assert targets("lab.main.Root") == ("lab.nets.gpt.GPT", "lab.x")
    own = {"_target_": "lab.app.experiment.Experiment", "a": {"_target_": "lab.x"}}
    own["trainer"] = {"_target_": "torchbed.engine.Trainer"}
    assert migrate.config(copy.deepcopy(own)) == own


@pytest.mark.slow
def test_a_released_grid_keeps_its_jobs_although_they_are_spelt_otherwise_now(shell):
    """That release put these paths in quotes, and stored the URL's password."""
    check_out("d4d9e36", shell.folder / "release")
    (shell.folder / "mine.py").write_text(
        "import torch\ndef data(**others):\n"
        "    return torch.utils.data.TensorDataset(torch.eye(20), torch.arange(20) % 2)"
    )
    values = ("_target_=mine.data", "path=my data", "root=s3://a/b", "url=db://me:" + "pw@host/a")
    grid = ("-m", "data=custom", *(f"data.train.{each}" for each in values), "hydra.sweep.dir=grid")
    grid += ("trainer.max_epochs=1", "logger=csv")
    shell.python("release/train.py", *grid, "seed=0", PYTHONPATH="release/src").succeeds()
    assert "seed=0  finished already" in shell.train(*grid, "seed=0,1").succeeds()
    assert [row["n"] for row in summary_of(shell.folder / "grid")] == ["2"]
