"""The ways to continue a run from the command line."""

import dataclasses
import json
import re
import shutil
from contextlib import suppress

import pytest
import torch
import yaml
from harness import (
    assert_same_run,
    checkpoint_of,
    column_of,
    contents_of,
    report_rows,
    result_of,
)
from omegaconf import OmegaConf

import torchbed
from torchbed.app.evaluation import Evaluation
from torchbed.app.gate import check_calls
from torchbed.utils.errors import UsageError

TOP_K = "callbacks.model_checkpoint.save_top_k=-1"
FIRST = "checkpoints/epoch_000-step_000020.ckpt"


@pytest.fixture
def run(shell, trained):
    """A copy, under a name that Hydra's grammar and the shell both dislike."""
    return shutil.copytree(trained, shell.folder / "my run, é=1")


def test_more_epochs_in_the_same_folder(shell, trained):
    shell.train(
        "seed=0", TOP_K, "trainer.max_steps=27", "trainer.max_epochs=2", "hydra.run.dir=a"
    ).succeeds()
    shell.train("ckpt_path=a", "trainer.max_steps=null", "trainer.max_epochs=3").succeeds()
    assert_same_run(trained, shell.folder / "a")
    assert not list(shell.folder.glob("logs/*/*"))
    provenance = json.loads((shell.folder / "a/provenance.json").read_text())
    assert provenance["continued"][0]["first_step"] == 27


def test_a_typed_rate_is_applied_and_hardware_keeps_the_limits(shell, run):
    typed = ("trainer.max_epochs=4", "model.optimizer.lr=0.5e-3", "trainer=cpu")
    shell.train(f"ckpt_path={run}", *typed).succeeds()
    assert dict(column_of(run, "lr")) == {20: 1e-3, 40: 1e-3, 50: 1e-3, 60: 1e-3, 80: 5e-4}
    assert checkpoint_of(run)["config"]["model"]["optimizer"]["lr"] == 5e-4
    shell.train(f"ckpt_path={run}", "trainer.max_epochs=5").succeeds()
    assert checkpoint_of(run)["config"]["changes"] == ["model.optimizer.lr=0.001 until step 60"]
    shell.train("seed=1", TOP_K, *typed, "trainer.max_epochs=5", "hydra.run.dir=fresh").succeeds()
    assert len(report_rows(run, shell.folder / "fresh")) == 2


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("seed=1", "seed=1"),
        ("model/optimizer=sgd", "model.optimizer._target_"),
        ("model.net.hidden_sizes=[8]", "model.net.hidden_sizes=[8]"),
        ("model.net.activation=tanh", "were trained for it"),
        ("data.split_seed=1", "data.split_seed=1"),
        ("optimized_metric=val/loss", "optimized_metric"),
        ("model.optimizer.amsgrad=true", "amsgrad"),
        ("trainer.limit_val_batches=0", "saved scores rest on it"),
        ("experiment=gan", "experiment=gan"),
        ("trainer.max_epochs=2", "trainer.max_epochs=2"),
        ("trainer.max_epoch=9", "trainer.max_epochs?"),
        ("model.optimizer.lr=1", "would change nothing"),
        ("model.optimizer.lrr=1", "model.optimizer.lr?"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_touches_nothing(shell, run, typed, words):
    before = contents_of(run)
    shell.train(f"ckpt_path={run}", typed).is_refused(words)
    assert contents_of(run) == before


@pytest.mark.parametrize("source", [FIRST, ""])
def test_a_branch_leaves_its_source_and_ends_like_it(shell, run, source):
    before = contents_of(run)
    shell.train(
        f"ckpt_path={run / source}", *([] if source else ["hydra.run.dir=logs/a/b"])
    ).succeeds()
    (branch,) = shell.folder.glob("logs/*/*")
    assert contents_of(run) == before
    assert_same_run(run, branch)


def test_the_same_command_continues_with_the_seed_that_it_drew(shell):
    shell.train("trainer.max_epochs=1", "hydra.run.dir=a").succeeds()
    shell.train("trainer.max_epochs=2", "data.num_workers=1", "hydra.run.dir=a").succeeds()
    seed = result_of(shell.folder / "a")["seed"]
    shell.train("trainer.max_epochs=2", f"seed={seed}", "hydra.run.dir=b").succeeds()
    assert_same_run(shell.folder / "b", shell.folder / "a")


def test_a_finished_run_reports_and_trains_nothing(shell):
    command = (
        "callbacks.early_stopping.patience=1",
        "callbacks.early_stopping.min_delta=1",
        "hydra.run.dir=a",
    )
    assert "Early stopping" in shell.train(*command).succeeds()
    before = contents_of(shell.folder / "a")
    output = shell.train(*command).succeeds()
    assert "finished already" in output and "test/acc" in output
    assert contents_of(shell.folder / "a") == before
    shell.train(*command, "trainer.max_epochs=50").succeeds()
    assert result_of(shell.folder / "a")["global_step"] == 40
    shell.train("ckpt_path=a", "~callbacks.early_stopping", "trainer.max_epochs=3").succeeds()
    assert result_of(shell.folder / "a")["global_step"] == 60


def test_callbacks_and_loggers_come_and_go_and_nothing_is_lost(shell, run):
    shell.train(f"ckpt_path={run}", "callbacks=[default,ema]", "trainer.max_epochs=4").succeeds()
    assert len(list(run.glob("checkpoints/epoch*"))) == 4
    shell.train(
        f"ckpt_path={run}", "callbacks=none", "logger=none", "trainer.max_epochs=5"
    ).succeeds()
    shell.eval(f"ckpt_path={run}", "hydra.run.dir=out").succeeds()
    assert result_of(shell.folder / "out")["metrics"].items() <= result_of(run)["metrics"].items()
    shell.train(f"ckpt_path={run}", "logger=csv", "trainer.max_epochs=6").succeeds()
    assert [step for step, _ in column_of(run, "val/acc")] == [20, 40, 60, 80, 120]


def test_a_run_from_before_a_renaming_is_the_same_experiment(shell, run):
    path = run / "config.yaml"
    path.write_text(path.read_text().replace(" torchbed.", " earlier."))
    command = ("seed=0", "trainer.max_epochs=3", TOP_K, f"hydra.run.dir={run}")
    assert "finished already" in shell.train(*command).succeeds()


def test_another_experiment_is_listed_and_left_alone(shell, run):
    before = contents_of(run)
    command = shell.train("seed=1", "model.optimizer.lr=0.1", TOP_K, f"hydra.run.dir={run}")
    command.is_refused("seed: 0 there, 1 here", "model.optimizer.lr: 0.001 there, 0.1 here")
    assert contents_of(run) == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (
            lambda path: path.write_bytes(
                (raw := path.read_bytes())[:99999] + b"1234" + raw[100003:]
            ),
            "damaged",
        ),
        (lambda path: path.write_text("hello"), "not a torchbed checkpoint"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a torchbed checkpoint"),
        (lambda path: torch.save(torch.nn.ReLU(), path), "not a torchbed checkpoint"),
        (lambda path: torch.save({"format_version": 99}, path), "newer format 99"),
    ],
)
def test_a_bad_checkpoint_is_named_with_an_intact_one(shell, run, damage, words):
    damage(run / "checkpoints/last.ckpt")
    shell.train(f"ckpt_path={run}").is_refused("last.ckpt", words, ".ckpt is intact")


def tamper(run, change):
    checkpoint = checkpoint_of(run)
    change(checkpoint["config"])
    torch.save(checkpoint, run / "checkpoints/last.ckpt")
    return f"ckpt_path={run}/checkpoints/last.ckpt"


def test_a_stored_config_calls_and_evaluates_nothing(shell, run):
    payload = {
        "_target_": "pathlib.Path.touch",
        "_args_": [{"_target_": "pathlib.Path", "_args_": ["hit"]}],
    }
    typed = tamper(run, lambda config: config["data"].update(mean=[payload]))
    for program in (shell.train, shell.eval):
        program(typed).is_refused("pathlib.Path.touch", "trusted_targets=[")
    typed = tamper(run, lambda config: config["data"].update(mean=["${oc.env:HOME}"]))
    shell.eval(typed).is_refused("interpolation", "data.mean")
    assert not (shell.folder / "hit").exists()


OPEN = {"_target_": "builtins.open", "_args_": ["hit", "w"]}


@pytest.mark.parametrize("key", ["test", "weights_path", "optimized_metric"])
def test_a_root_key_of_a_stored_config_runs_no_code(shell, run, key):
    typed = tamper(run, lambda config: config.update({key: OPEN}))
    for program in (shell.train, shell.eval):
        program(typed).is_refused("builtins.open", "trusted_targets=[")
    typed = tamper(run, lambda config: config.update({key: "${oc.env:HOME}"}))
    shell.eval(typed).is_refused("interpolation", key)
    assert not (shell.folder / "hit").exists()


@pytest.mark.parametrize("key", [*(field.name for field in dataclasses.fields(Evaluation)), "new"])
def test_every_root_key_is_refused_or_not_taken(run, monkeypatch, key):
    monkeypatch.chdir(run)
    monkeypatch.syspath_prepend(run)
    (run / "probe.py").write_text("open('hit', 'w')")
    OmegaConf.register_new_resolver("probe", (run / "hit").touch, replace=True)
    for payload in (OPEN, [{"_target_": "probe.anything"}], "${probe:}"):
        tamper(run, lambda config, payload=payload: config.update({key: payload}))
        with suppress(UsageError):
            torchbed.load(run / "checkpoints/last.ckpt")
        assert not (run / "hit").exists()


@pytest.mark.parametrize("key", ["seed", "ckpt_path"])
def test_what_a_folders_config_hands_on_is_checked_too(shell, run, key):
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump({**config, key: OPEN}))
    typed = (TOP_K, f"hydra.run.dir={run}") if key == "seed" else (f"ckpt_path={run}",)
    shell.train(*typed, "trainer.max_epochs=4").is_refused("builtins.open")
    assert not (shell.folder / "hit").exists()


def test_a_stored_data_folder_is_no_interpolation(shell, run):
    (folder := shell.folder / "${oc.env:HOME}").mkdir()
    typed = tamper(run, lambda config: config["paths"].update(data_dir=str(folder)))
    shell.eval(typed).is_refused("interpolation", "paths.data_dir")


def test_a_stored_config_chooses_no_output_path_and_no_trust(shell, run):
    def redirect(config):
        config.update(name="../../elsewhere", _target_="os.system", trusted_targets=["os"])
        config["paths"]["log_dir"] = str(shell.folder / "elsewhere")

    tamper(run, redirect)
    source = shutil.copy(run / "checkpoints/last.ckpt", shell.folder / "shared.ckpt")
    shell.train(f"ckpt_path={source}").succeeds()
    (branch,) = shell.folder.glob("logs/train/*")
    assert "os" not in checkpoint_of(branch)["config"]["trusted_targets"]
    assert not (shell.folder / "elsewhere").exists()


@pytest.mark.parametrize("written", [{"download": True}, {}])
def test_a_stored_config_downloads_only_into_the_own_data_folder(shell, run, written):
    data = {"_target_": "torchbed.data.downloaded.MNIST", "root": str(shell.folder / "elsewhere")}
    typed = tamper(run, lambda config: config.update(data=data | written))
    shell.eval(typed).is_refused("data.download is false")
    assert not (shell.folder / "elsewhere").exists()


@pytest.mark.parametrize(
    "target",
    [
        "torch.load",
        "torchbedx.Model",
        "torch.nn.functional.torch.load",
        "torch.nn.Module.load_state_dict",
        "torchbed.utils.files.write_text",
        "torchbed.engine.checkpoints.write",
        "torchbed.migrate.config",
        "torchbed.extras.after_sweep",
        "torchbed.app.yaml_source.extras.after_sweep",
        "torchbed.engine.checkpoints.add_name",
        "torchbed.load",
        "torchbed.engine.checkpoints.os.system",
        "torchbed.data.downloaded.pickle.loads",
        "torchvision.datasets.utils.download_url",
        "torchvision.models._api.load_state_dict_from_url",
        "torchvision.models.resnet.partial",
        ["os.system"],
    ],
)
def test_a_target_must_really_belong_to_a_trusted_prefix(trained, target):
    config = checkpoint_of(trained)["config"]
    for fine in (
        "torch.nn.Linear",
        "torchvision.models.resnet18",
        "torchvision.transforms.ToTensor",
    ):
        check_calls({"net": {"_target_": fine}}, config["trusted_targets"])
    with pytest.raises(UsageError, match="trusted_targets"):
        check_calls({"net": {"_target_": target}}, config["trusted_targets"])


def test_only_the_user_can_turn_on_remote_code(shell):
    typed = "model.net.trust_remote_code=true"
    net = ("model=classifier", "model.net._target_=parts.hub_net", typed)
    output = shell.train(*net, "debug=fdr", "hydra.run.dir=run").succeeds()
    trusted = "trusted_targets=[torchbed,torch.optim,parts]"
    for program in (shell.eval, shell.train):
        program("ckpt_path=run", trusted).is_refused(typed)
    shell.eval("ckpt_path=run", trusted, typed).succeeds()
    assert re.search(f"Evaluate: .* {typed}", output)
