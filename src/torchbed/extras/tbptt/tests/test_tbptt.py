"""Time chunks against a plain loop."""

from dataclasses import dataclass

import pytest
import torch
from harness import on_ranks
from parts import Toy, points, trainer
from test_updates import assert_close, batches, fit, ranks
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD
from torch.utils.data import TensorDataset

from torchbed.engine import Data, Task, UsageError
from torchbed.extras.tbptt.cursor import cut_along_time


class Recurrent(Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.LSTM(2, 3, batch_first=True)

    def training_step(self, batch, hidden=None):
        outputs, hidden = self.net(batch[0], hidden)
        return {"loss": mse_loss(outputs, batch[1]), "hidden": hidden}

    def configure_optimizers(self):
        return SGD(self.parameters(), 0.3)


def sequences():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(*(torch.randn(13, 10, width, generator=generator) for width in (2, 3)))


@ranks
@pytest.mark.parametrize("window", [1, 2])
def test_truncated_bptt(size, window):
    options = {"truncated_bptt_steps": 4, "accumulate_grad_batches": window}
    weights, rows = on_ranks(size, fit, Recurrent, sequences(), 4, options)[0]
    task = Recurrent()
    optimizer = task.configure_optimizers()
    for inputs, targets in batches(sequences(), 4 * window):
        hidden = None
        for chunk, target in zip(inputs.split(4, 1), targets.split(4, 1), strict=True):
            optimizer.zero_grad()
            outputs, hidden = task.net(chunk, hidden)
            mse_loss(outputs, target).backward()
            optimizer.step()
            hidden = tuple(part.detach() for part in hidden)
    assert_close(weights, task.net)
    assert max(rows.column("train/loss")) == 2 * 3 * 4 // window


@dataclass
class Nested:
    tokens: torch.Tensor
    rest: dict


def test_containers_are_cut_along_time():
    rest = {"words": [list("abcde"), list("vwxyz")], "label": torch.tensor([0, 1])}
    chunks = cut_along_time(Nested(torch.arange(10).view(2, 5), rest), 3)
    assert [length for _, length in chunks] == [3, 2]
    last = chunks[1][0]
    assert last.tokens.tolist() == [[3, 4], [8, 9]]
    assert last.rest["words"] == [["d", "e"], ["y", "z"]] and last.rest["label"].tolist() == [0, 1]


def test_a_step_that_takes_no_hidden_state_is_refused():
    with pytest.raises(UsageError, match="hidden"):
        trainer(truncated_bptt_steps=2).fit(Toy(), Data(points()))
