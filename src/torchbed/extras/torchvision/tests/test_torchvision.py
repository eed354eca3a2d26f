"""torchvision's networks."""

from functools import partial

import pytest
import torch
from harness import (
    checkpoint_of,
)
from parts import trainer
from test_data import assert_runs_on_each_data_set

from torchbed.data.digits import Digits
from torchbed.extras.torchvision.net import TorchvisionNet
from torchbed.extras.torchvision.resnet import resnet18
from torchbed.tasks.classifier import Classifier


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["alexnet", "inception_v3", "googlenet", "squeezenet1_1", "mnasnet0_5", "vit_b_32"]
)
def test_torchvision_networks_with_needs_of_their_own(tmp_path, name):
    task, fit = Classifier(partial(TorchvisionNet, name=name)), trainer(max_steps=1).fit
    data = Digits(batch_size=2, val_fraction=0)
    assert fit(task, data, folder=tmp_path, test=False).metrics["train/loss"] > 0
    assert trainer(limit_test_batches=1).test(task, data, tmp_path)["test/loss"] > 0


@pytest.mark.parametrize("net", [resnet18, TorchvisionNet])
def test_each_network_runs_on_each_data_set(tmp_path, net):
    assert_runs_on_each_data_set(tmp_path, net)


def test_torchvision_weights_from_a_file(shell):
    from torchvision.models import shufflenet_v2_x0_5

    weights = shufflenet_v2_x0_5().state_dict()
    torch.save(weights, shell.folder / "weights.pth")
    typed = (
        "model=torchvision",
        "model.net.name=shufflenet_v2_x0_5",
        "model.net.weights=weights.pth",
    )
    output = shell.train(
        *typed, "debug=fdr", "model.optimizer.lr=0", "hydra.run.dir=run"
    ).succeeds()
    assert "Re-initialised: fc.weight, fc.bias" in output
    saved = checkpoint_of(shell.folder / "run")["state_dict"]
    assert torch.equal(saved["net.model.conv5.0.weight"], weights["conv5.0.weight"])
    (shell.folder / "weights.pth").unlink()
    shell.eval("ckpt_path=run").succeeds()
    cache = shell.folder / "hub/checkpoints"  # by name, from where torchvision keeps its downloads
    cache.mkdir(parents=True)
    torch.save(weights, cache / "shufflenetv2_x0.5-f707e7126e.pth")
    by_name = (*typed[:2], "model.net.weights=DEFAULT", "debug=fdr")
    assert (
        "Took the weights DEFAULT" in shell.train(*by_name, TORCH_HOME=str(shell.folder)).succeeds()
    )


def test_a_misspelt_name(shell):
    shell.train("model=torchvision", "model.net.name=resnet19").is_refused("resnet19", "resnet18?")
