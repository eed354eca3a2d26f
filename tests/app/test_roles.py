"""What a key means is declared at its parameter, and everything asks there."""

import os
import shutil
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
import yaml
from harness import (
    checkpoint_of,
    column_of,
    contents_of,
    result_of,
    summary_of,
)
from parts import points
from torch import nn
from torch.nn.functional import cross_entropy

from torchbed.app.compare import differences
from torchbed.app.paths import check_inputs, make_absolute
from torchbed.app.roles import Roles
from torchbed.engine import Callback, Data, Fixed, Optimization, Role, Task, UsageError
from torchbed.tasks.classifier import Classifier
from torchbed.tasks.schedulers import WarmupCosine
from torchbed.utils.nested import assign

TRUST = "trusted_targets=[torchbed,torch,test_roles]"


class TwoOptimizers(Task):
    def __init__(self, net, g_optimizer, d_optimizer):
        super().__init__()
        self.net, self.head, self.makers = net(), nn.Linear(3, 3), (g_optimizer, d_optimizer)

    def training_step(self, batch):
        return cross_entropy(self.head(self.net(batch[0])), batch[1])

    def configure_optimizers(self):
        return [self.makers[0](self.net.parameters()), self.makers[1](self.head.parameters())]


def make_sgd(params, lr):
    return torch.optim.SGD(params, lr)


class Named(Data):
    def __init__(
        self,
        path: str = "",
        root: str = "",
        table: Annotated[str, Role.INPUT_PATH] | None = None,
        fold: Annotated[int, Role.REPLICATE] = 0,
        cache: Annotated[bool, Role.NEUTRAL] = False,
        noise: Annotated[float, Fixed("the samples were drawn with it")] = 0.0,
        **keywords,
    ):
        print("given:", path, root, table, keywords.pop("mine", ""))
        super().__init__(points(16, fold), points(8, 9), **keywords)

    def setup(self, trained_on):
        return {"input_shape": [4], "num_classes": 3}


class Subclass(Named):
    def __init__(
        self,
        fold: "int" = 0,
        other: "Unknown" = None,  # noqa: F821
        size: "Annotated[int, 'fixed']" = 1,
    ): ...


class Paths(Callback):
    def __init__(
        self,
        stats_path=None,
        source: Annotated[str | None, Role.INPUT_PATH] = None,
        into: Annotated[str, Role.OUTPUT_PATH] = "default",
        noise: Annotated[float, Role.TUNABLE] = 0.0,
    ):
        print("paths:", stats_path, source and os.path.basename(source), into)


class Careless(Data):
    def __init__(
        self,
        bare: Annotated[int, Fixed] = 0,
        misspelt: Annotated[int, "replicat"] = 0,
        broken: "Annotated[int, Role.REPLICAT]" = 0,
    ): ...


class Files(Data):
    def __init__(self, files: Annotated[list[str], Role.INPUT_PATH] = ()): ...


class OwnSchedule(Classifier):
    def configure_optimizers(self):
        return Optimization(torch.optim.SGD(self.parameters(), 0.1), WarmupCosine)


class Newer(Classifier):
    def __init__(self, net, added: tuple[int, int] = (1, 2), **keywords):
        super().__init__(net, **keywords)


NAMED = ("~data", "data._target_=test_roles.Named", TRUST, "trainer.max_epochs=1")


def roles_with(**groups):
    return Roles({"_target_": "torchbed.app.experiment.Experiment", **groups})


@pytest.mark.parametrize(
    ("target", "is_fixed"),
    [
        ("torch.optim.RMSprop", False),
        ("torch.optim.lr_scheduler.StepLR", False),
        ("test_roles.make_sgd", False),
        ("torch.nn.Linear", True),
        ("torchvision.models.resnet18", True),
    ],
)
def test_only_a_networks_arguments_are_fixed_whatever_it_is_called(target, is_fixed):
    roles = roles_with(model={"critic": {"_target_": target, "_partial_": True, "value": 1}})
    assert bool(roles.why_fixed("model.critic.value")) == is_fixed
    assert roles.why_fixed("model.critic._target_")


def test_a_subclass_inherits_roles_and_one_broken_hint_hides_no_other():
    roles = roles_with(data={"_target_": "test_roles.Subclass"})
    assert roles["data.fold"] == {Role.REPLICATE} and roles["data.size"] == {Role.FIXED}
    assert roles["data.other"] == {Role.TUNABLE}


@dataclass
class Factory:
    width: int

    def __call__(self, input_shape, num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, self.width), nn.Linear(self.width, 10))


narrow = Factory(7)


def test_a_target_may_be_an_object_that_has_no_hash(shell):
    net = ("~model.net", "+model.net={_target_:test_roles.narrow,_partial_:true}")
    shell.train(*net, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    assert checkpoint_of(shell.folder / "run")["state_dict"]["net.1.weight"].shape == (7, 64)


def test_the_entries_of_a_dict_of_paths_keep_the_role_of_their_place():
    files = {"_target_": "test_roles.Files", "files": {"a": "x"}}
    data = {"_target_": "torchbed.engine.Data", "train": files, "val": files}
    roles = roles_with(model={"net": files}, data=data)
    assert roles.why_fixed("model.net.files.a")
    assert roles["data.train.files.a"] == {Role.INPUT_PATH, Role.TUNABLE}
    assert roles["data.val.files.a"] == {Role.INPUT_PATH, Role.SCORING}


def test_a_class_that_declares_nothing_gets_the_conventions():
    plain = {"_target_": "builtins.dict"}
    roles = roles_with(data=plain, logger={"mine": plain}, callbacks={"mine": plain})
    for key in ("data.split_seed", "data.val_fraction", "callbacks.mine.monitor"):
        assert roles.why_fixed(key)
    assert roles.has("logger.mine.tracking_uri", Role.OUTPUT_PATH)


def test_a_careless_declaration_is_not_silently_ignored(caplog):
    roles = roles_with(data={"_target_": "test_roles.Careless"})
    assert roles.why_fixed("data.bare")
    assert roles["data.misspelt"] == roles["data.broken"] == {Role.TUNABLE}
    assert "Did you mean 'replicate'?" in caplog.text and "role of broken is ignored" in caplog.text


def test_a_list_of_input_paths(tmp_path):
    (tmp_path / "a").touch()
    data = {"_target_": "test_roles.Files", "files": ["a", "nowhere"]}
    config = {"_target_": "torchbed.app.experiment.Experiment", "data": data}
    make_absolute(config, str(tmp_path))
    assert data["files"] == [str(tmp_path / "a"), "nowhere"]
    with pytest.raises(UsageError, match=r"data\.files=nowhere does not exist"):
        check_inputs(config)


def test_an_extension_is_recorded_wherever_the_scheduler_comes_from(shell):
    shell.train("model._target_=test_roles.OwnSchedule", *NAMED, "hydra.run.dir=run").succeeds()
    shell.train("ckpt_path=run", TRUST, "trainer.max_epochs=2").succeeds()
    changes = checkpoint_of(shell.folder / "run")["config"]["changes"]
    assert changes == ["trainer.max_epochs=1 until step 1"]


def test_any_optimizers_rate_can_change(shell):
    model = {
        "_target_": "test_roles.TwoOptimizers",
        "net": {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 3},
        "g_optimizer": {"_target_": "torch.optim.SGD", "lr": "${model.d_optimizer.lr}"},
        "d_optimizer": {"_target_": "test_roles.make_sgd", "lr": 0.2},
    }
    for name in ("net", "g_optimizer", "d_optimizer"):
        model[name]["_partial_"] = True
    (shell.folder / "mine/model").mkdir(parents=True)
    (shell.folder / "mine/model/two.yaml").write_text(yaml.safe_dump(model))
    shell.train("--config-dir", "mine", "model=two", *NAMED, "hydra.run.dir=run").succeeds()
    more = ("ckpt_path=run", TRUST, "trainer.max_epochs=2")
    shell.train(*more, "model.net.out_features=4").is_refused("were trained for it")
    shell.train(*more, "data.noise=1").is_refused("the samples were drawn with it")
    shell.train(*more, "model.d_optimiser.lr=1").is_refused("model.d_optimizer?")
    output = shell.train(*more, "model.d_optimizer.lr=0.05").succeeds()
    assert (
        "model.g_optimizer.lr followed model.d_optimizer.lr at the start, but stays 0.2" in output
    )
    assert column_of(shell.folder / "run", "lr/1_0") == [(1, 0.2), (2, 0.05)]
    changes = checkpoint_of(shell.folder / "run")["config"]["changes"]
    assert changes == ["model.d_optimizer.lr=0.2 until step 1"]


def test_a_name_is_no_missing_file_and_a_declared_input_is_checked(shell):
    named = (*NAMED, "data.path=imdb", "data.root=hub/name")
    shell.train(*named, "data.table=row.csv").is_refused("data.table=row.csv does not exist")
    (shell.folder / "rows.csv").touch()
    output = shell.train(*named, "data.table=rows.csv", "hydra.run.dir=run").succeeds()
    assert f"given: imdb hub/name {shell.folder}/rows.csv" in output
    (shell.folder / "imdb").mkdir()  # as a download's cache would
    assert "given: imdb " in shell.eval("ckpt_path=run", "mode=validate", TRUST).succeeds()
    longer = ("data.table=rows.csv", "hydra.run.dir=run", "trainer.max_epochs=2")
    assert "given: imdb " in shell.train(*named, *longer).succeeds()


def test_keywords_that_a_class_keeps_pass_and_a_misspelt_one_is_named(shell):
    assert "given:   None kept" in shell.train(*NAMED, "data.mine=kept").succeeds()
    shell.train(*NAMED, "data.batchsize=3").is_refused("data.batchsize=3", "data.batch_size?")
    shell.train(*NAMED, "data.batch_size=many").is_refused("data.batch_size=many", "whole number")


def test_continuing_keeps_input_paths_and_says_which_output_it_drops(shell):
    (shell.folder / "in.pt").touch()
    values = ("_target_=test_roles.Paths", "stats_path=stats.pt", "source=in.pt", "into=elsewhere")
    shell.train(*NAMED, *(f"callbacks.x.{x}" for x in values), "hydra.run.dir=run").succeeds()
    output = shell.train("ckpt_path=run", TRUST, "trainer.max_epochs=2").succeeds()
    assert "paths: stats.pt in.pt default" in output and output.count("Warning") == 2
    assert "callbacks.x.into is not taken" in output and "stats_path=stats.pt comes from" in output
    typed = ("trainer.max_epochs=3", "callbacks.x.into=again", "callbacks.x.stats_path=new.pt")
    assert "paths: new.pt in.pt again" in shell.train("ckpt_path=run", TRUST, *typed).succeeds()
    changes = checkpoint_of(shell.folder / "run")["config"]["changes"]
    assert changes == ["callbacks.x.stats_path=stats.pt until step 2"]


@pytest.mark.slow
def test_reports_pool_declared_replicates_and_ignore_neutral_keys(shell):
    grid = ("-m", *NAMED, "seed=0", "hydra.sweep.dir=sweep")
    shell.train(*grid, "data.fold=0,1").succeeds()
    output = shell.train(*grid, "data.fold=1,2", "data.cache=true").succeeds()
    (row,) = summary_of(shell.folder / "sweep")
    assert row["n"] == "3" and output.count("Replaced by a later run") == 1


@pytest.mark.slow
def test_seeds_are_pooled_although_the_first_made_the_folder_that_they_name(shell):
    grid = ("-m", *NAMED, "hydra.sweep.dir=sweep")
    shell.train(*grid, "data.root=cache", "seed=0").succeeds()
    for folder in ("cache", "other/cache"):
        (shell.folder / folder).mkdir(parents=True)
    shell.train(*grid, "data.root=cache,other/cache", "seed=1").succeeds()
    counts = {row["data.root"]: row["n"] for row in summary_of(shell.folder / "sweep")}
    assert counts == {"cache": "2", str(shell.folder / "other/cache"): "1"}


@pytest.mark.parametrize(
    ("key", "old", "new", "is_same"),
    [
        ("trainer.limit_train_batches", 1.0, 1, False),
        ("trainer.val_check_interval", 1, 1.0, False),
        ("trainer.overfit_batches", 0, 0.0, True),
        ("trainer.gradient_clip_val", 1.0, 1, True),
        ("model.optimizer.lr", 1.0, 1, True),
        ("data.std", [1.0], [1], True),
        ("model.unhinted", [{"share": 1.0}], [{"share": 1}], False),
        ("model.unhinted", [{"a": 1, "b": 2}], [{"b": 2, "a": 1}], True),
        ("model.unhinted", "1", 1, False),
    ],
)
def test_1_is_1_point_0_only_where_the_hint_says_float(key, old, new, is_same):
    def config(value):
        made = {"_target_": "torchbed.app.experiment.Experiment"}
        assign(made, "trainer._target_", "torchbed.engine.Trainer")
        assign(made, "data._target_", "torchbed.data.digits.Digits")
        assign(made, "model.optimizer._target_", "torch.optim.SGD")
        assign(made, key, value)
        return made

    assert list(differences(config(old), config(new))) == ([] if is_same else [key])


@pytest.mark.slow
def test_one_batch_is_another_experiment_than_all_but_a_float_has_two_spellings(shell):
    first = (*NAMED, "data.batch_size=4", "trainer.gradient_clip_val=1")
    shell.train(*first, "seed=0", "hydra.run.dir=sweep/0").succeeds()
    one_batch = (*first, "seed=0", "hydra.run.dir=sweep/0", "trainer.limit_train_batches=1")
    shell.train(*one_batch).is_refused("1.0 there, 1 here")
    grid = ("trainer.gradient_clip_val=1.0", "trainer.limit_train_batches=1,1.0", "seed=1")
    shell.train("-m", *first[:-1], *grid, "hydra.sweep.dir=sweep").succeeds()
    rows = summary_of(shell.folder / "sweep")
    assert {row["trainer.limit_train_batches"]: row["n"] for row in rows} == {"1.0": "2", "1": "1"}


def test_a_callbacks_tunable_key_is_refused_once_training_has_ended(shell):
    shell.train(*NAMED, "callbacks.x._target_=test_roles.Paths", "hydra.run.dir=run").succeeds()
    shell.train("ckpt_path=run", TRUST, "callbacks.x.noise=1").is_refused("would change nothing")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_that_max_time_ended_refuses_a_new_rate(shell, ranks):
    hardware = ("trainer=ddp_sim", f"trainer.devices={ranks}")
    limits = ("trainer.max_epochs=null", "trainer.max_time=0.3", "~callbacks.early_stopping")
    shell.train(*hardware, *limits, "hydra.run.dir=run").succeeds()
    run = shell.folder / "run"
    steps, before = result_of(run)["global_step"], contents_of(run)
    shell.train("ckpt_path=run", "model.optimizer.lr=0.1").is_refused("would change nothing")
    assert contents_of(run) == before
    output = shell.train("ckpt_path=run", "trainer.max_epochs=9999").succeeds()
    assert f"trainer.max_time ended training at step {steps}, so the new limit" in output
    longer = ("trainer.max_time=null", f"trainer.max_steps={steps + 1}")
    shell.train("ckpt_path=run", "model.optimizer.lr=0.1", *longer).succeeds()
    assert result_of(run)["global_step"] == steps + 1


def test_a_new_key_at_its_default_leaves_a_stored_run_the_same_experiment(shell):
    """The old run lacks a key of the trainer and one of the task, and has no keys.yaml."""
    newer = ("model._target_=test_roles.Newer", "trainer.max_epochs=1", "logger=csv")
    old = ("~trainer.log_every_n_steps", "seed=0", "hydra.run.dir=runs/0")
    shell.train(*newer, *old).succeeds()
    (shell.folder / "runs/0/keys.yaml").unlink()
    added = (*newer, "model.added=[1,2]")
    assert "finished already" in shell.train(*added, *old[1:]).succeeds()
    shell.train(*newer, "model.added=[1,3]", *old[1:]).is_refused("[1,2] there, [1,3] here")
    shutil.copytree(shell.folder / "runs", shell.folder / "sweep")
    shell.train("-m", *added, "seed=1", "hydra.sweep.dir=sweep").succeeds()
    assert [row["n"] for row in summary_of(shell.folder / "sweep")] == ["2"]
