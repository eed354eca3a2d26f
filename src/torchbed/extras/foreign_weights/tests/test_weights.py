"""`weights_path` with other programs' files, and with other prefixes."""

import argparse
import contextlib
import os
from collections import OrderedDict, defaultdict
from functools import partial

import parts
import pytest
import torch
from harness import assert_identical, checkpoint_of
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn

from torchbed.engine import UsageError
from torchbed.engine.weights import load_matching_weights
from torchbed.extras.foreign_weights.reading import read_state_dict


class AttributeDict(dict):
    pass


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def other_weights(prefix="", seed=1):
    net, generator = parts.small_net(batch_norm=True), torch.Generator().manual_seed(seed)
    weights = {
        name: x + torch.randint(1, 9, x.shape, generator=generator)
        for name, x in net.state_dict().items()
    }
    return {prefix + name: x for name, x in weights.items()}


def as_lightning(weights):
    hyper = AttributeDict(
        net=parts.small_net(),
        optimizer=partial(torch.optim.Adam, lr=0.1),
        config=OmegaConf.create({"a": [1, {"b": 2}]}),
        arguments=argparse.Namespace(lr=0.1),
        counts=defaultdict(list, a=[1]),
    )
    return {"epoch": 3, "global_step": 9, "state_dict": weights, "hyper_parameters": hyper}


def with_optimizer(weights):
    state = {"state": {0: {"exp_avg": torch.ones(8, 4)}}, "param_groups": []}
    return {"model": weights, "optimizer": state, "epoch": 3}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", torch.save),
        ("a.pth", partial(torch.save, _use_new_zipfile_serialization=False)),
        ("a.safetensors", save_file),
        ("a.ckpt", lambda weights, path: torch.save(as_lightning(weights), path)),
        ("a.tar", lambda weights, path: torch.save(with_optimizer(weights), path)),
    ],
)
@pytest.mark.parametrize("prefix", ["", "net.", "module.encoder._orig_mod."])
def test_each_kind_of_file_with_each_prefix(tmp_path, caplog, name, save, prefix):
    save(other_weights(prefix), tmp_path / name)
    task = parts.Toy(batch_norm=True)
    with caplog.at_level("INFO"):
        load_matching_weights(task, tmp_path / name)
    assert_identical(dict(task.net.state_dict()), other_weights())
    assert ("* are taken as " in caplog.text) == (prefix != "net." or "tar" in name)


def test_a_probe_takes_the_backbone_and_keeps_its_head(tmp_path):
    projector = {f"projector.{n}.weight": torch.ones(5, 5) for n in range(12)}
    torch.save(other_weights("encoder.") | projector, tmp_path / "a.pt")
    task = parts.Toy()
    task.net = nn.ModuleDict(
        {"backbone": parts.small_net(batch_norm=True), "head": nn.Linear(3, 2)}
    )
    loaded = load_matching_weights(task, tmp_path / "a.pt")
    assert loaded == list(other_weights("net.backbone."))
    assert_identical(dict(task.net.backbone.state_dict()), other_weights())


@pytest.mark.parametrize(("name", "warns"), [("net.0.weight", True), ("net.4.weight", False)])
def test_another_shape_before_the_last_layer_gets_a_warning(tmp_path, caplog, name, warns):
    torch.save(other_weights("net.") | {name: torch.ones(2, 2)}, tmp_path / "a.pt")
    assert name not in load_matching_weights(parts.Toy(batch_norm=True), tmp_path / "a.pt")
    assert (f"another shape for {name}" in caplog.text) == warns


def test_classes_that_a_library_has_declared_safe_change_nothing(tmp_path):
    torch.save(as_lightning(other_weights("net.")), tmp_path / "a.ckpt")
    with torch.serialization.safe_globals([defaultdict, list]):  # as PyTorch Geometric does
        assert "net.0.weight" in load_matching_weights(
            parts.Toy(batch_norm=True), tmp_path / "a.ckpt"
        )


def test_of_two_prefixes_that_fit_the_user_chooses(tmp_path):
    torch.save(other_weights("student.") | other_weights("teacher.", 2), path := tmp_path / "a.pt")
    task = parts.Toy(batch_norm=True)
    with pytest.raises(UsageError, match="weights_prefix=student:net, weights_prefix=teacher:net"):
        load_matching_weights(task, path)
    with pytest.raises(UsageError, match="matches no tensor"):
        load_matching_weights(task, path, "tutor:net")
    load_matching_weights(task, path, "teacher:net")
    assert_identical(dict(task.net.state_dict()), other_weights(seed=2))


def test_nothing_in_a_file_runs(tmp_path):
    path, mark = tmp_path / "a.ckpt", tmp_path / "mark"
    calls = [(exec, (f"open({str(mark)!r}, 'w')",)), (open, (str(mark), "w")), (mark.touch, ())]
    for call in calls:
        torch.save({"state_dict": other_weights(), "hook": Runs(*call)}, path)
        with contextlib.suppress(UsageError):
            load_matching_weights(parts.Toy(batch_norm=True), path)
    torch.save({"state_dict": other_weights(), "hook": Runs(os.mkdir, (str(mark),))}, path)
    with pytest.raises(UsageError, match="loads safely"):
        load_matching_weights(parts.Toy(batch_norm=True), path)
    assert not mark.exists()


def test_the_old_format_gives_torchs_tensors_and_runs_nothing(tmp_path):
    path, mark, table = tmp_path / "a.pth", tmp_path / "mark", torch.arange(12.0).view(3, 4)
    weights = {"view": table[1:, 1:].T, "table": table, "own": nn.Parameter(table + 1)}
    weights |= {str(x): table.to(x) for x in (torch.half, torch.bfloat16, torch.long, torch.bool)}
    saved = {"state_dict": OrderedDict(weights), "hook": Runs(os.mkdir, (str(mark),))}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    assert_identical(read_state_dict(path), {name: x.detach() for name, x in weights.items()})
    assert not mark.exists()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UsageError, match="damaged"):
        read_state_dict(path)


def test_files_without_fitting_weights_are_refused(tmp_path):
    torch.save(parts.small_net(), tmp_path / "whole.pt")
    torch.save(nn.Conv2d(1, 2, 3).state_dict(), tmp_path / "other.pt")
    (tmp_path / "text.safetensors").write_text("version https://git-lfs")
    for name, words in [
        ("whole.pt", "state_dict"),
        ("other.pt", "hardly"),
        ("text.safetensors", "damaged"),
    ]:
        with pytest.raises(UsageError, match=words):
            load_matching_weights(parts.Toy(), tmp_path / name)


def test_a_run_starts_from_a_chosen_part_and_evaluates_without_the_file(shell, trained):
    weights = checkpoint_of(trained)["state_dict"]
    both = {
        f"{side}.{name[4:]}": x * n for name, x in weights.items() for n, side in enumerate("ab")
    }
    save_file(both, shell.folder / "w.safetensors")
    options = ("weights_path=w.safetensors", "model.optimizer.lr=0", "trainer.max_epochs=1")
    shell.train(*options, "weights_prefix=b:net", "hydra.run.dir=run").succeeds()
    assert_identical(checkpoint_of(shell.folder / "run")["state_dict"], weights)
    (shell.folder / "w.safetensors").unlink()
    assert "test/acc" in shell.eval("ckpt_path=run").succeeds()
