"""The learning-rate range test."""

import math
import re
from functools import partial

import pytest
import torch
from harness import column_of, result_of
from parts import trainer
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from torchbed.engine import Data
from torchbed.extras.lr_range.callback import LRRange
from torchbed.tasks.classifier import Classifier


class Named(Classifier):
    def configure_optimizers(self):
        return self.optimize(self.parameters(), objective="own")

    def training_step(self, batch, objective):
        return super().training_step(batch)


@pytest.mark.parametrize("kind", [Classifier, Named])
def test_the_range_test_equals_a_plain_loop_whatever_the_scheduler(kind):
    torch.manual_seed(0)
    inputs, net, plain = torch.randn(32, 4), nn.Linear(4, 2), nn.Linear(4, 2)
    labels = (inputs.sum(1) > 0).long()
    plain.load_state_dict(net.state_dict())
    losses = []
    for rate in torch.logspace(-3, 0, 30, dtype=torch.float64).tolist():
        groups = [{"params": [plain.weight]}, {"params": [plain.bias], "lr": rate / 10}]
        plain.zero_grad()
        (loss := cross_entropy(plain(inputs), labels)).backward()
        torch.optim.SGD(groups, rate).step()
        losses.append(loss.item())
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    optimizer, test = partial(torch.optim.SGD, lr=0.1), LRRange(1e-3, 1)
    task = kind(net, optimizer=optimizer, scheduler=scheduler, lr_scale={"net.bias": 0.1})
    fit = trainer(max_epochs=None, max_steps=30, log_every_n_steps=1).fit
    fit(task, Data(TensorDataset(inputs, labels), shuffle=False), callbacks=[test])
    assert test.losses == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_range_tests_rate_trains_well(shell, optimizer):
    options = ("seed=0", f"model/optimizer={optimizer}", "logger=csv", "~callbacks.provenance")
    output = shell.train(*options, "debug=lr_range", "hydra.run.dir=test").succeeds()
    (override,) = re.findall(r"^  (model.optimizer.lr=\S+)$", output, re.MULTILINE)
    assert override in output.splitlines()[-5]
    assert Image.open(shell.folder / "test/lr_range.png").width > 1000
    assert math.isclose(column_of(shell.folder / "test", "lr")[0][1], 1e-7)
    shell.train(*options, override, "trainer.max_epochs=5", "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["metrics"]["val/acc"] > 0.9
