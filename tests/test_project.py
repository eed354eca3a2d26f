"""Your tests. `shell` runs the commands in a temporary folder: see tests/support/harness.py."""

import pytest
import torch
from harness import ROOT, assert_same_run, result_of

import torchbed
from project.data import Spirals
from project.net import Net

EXAMPLE = ("experiment=example", "seed=0")
UNCHECKED = {"fashion_cnn", "fashion_mlp"}  # These download their data.
EXPERIMENTS = sorted({path.stem for path in ROOT.glob("conf/experiment/*.yaml")} - UNCHECKED)


def test_the_network_gives_one_logit_for_each_class():
    assert Net(input_shape=[2], num_classes=3)(torch.zeros(5, 2)).shape == (5, 3)


def test_the_example_learns_and_reports_the_accuracy_of_its_weights(shell):
    shell.train(*EXAMPLE, "hydra.run.dir=run").succeeds()
    (data := Spirals()).setup(None)
    predictions = torchbed.load(shell.folder / "run")(data.test.points).argmax(dim=1)
    accuracy = (predictions == data.test.labels).double().mean().item()
    assert result_of(shell.folder / "run")["metrics"]["test/acc"] == pytest.approx(accuracy)
    assert accuracy > 0.95


def test_a_resumed_run_equals_an_unbroken_one(shell):
    shell.train(*EXAMPLE, "trainer.max_epochs=2", "hydra.run.dir=unbroken").succeeds()
    shell.train(*EXAMPLE, "trainer.max_epochs=1", "hydra.run.dir=resumed").succeeds()
    shell.train("ckpt_path=resumed", "trainer.max_epochs=2").succeeds()
    assert_same_run(shell.folder / "unbroken", shell.folder / "resumed")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_passes_torchbed_check(shell, name):
    shell.folder = ROOT  # Relative paths in your config start there. The check writes nothing.
    shell.check(f"experiment={name}").succeeds()
