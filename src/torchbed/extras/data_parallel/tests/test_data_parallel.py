"""`trainer=dp`. Without two GPUs, the CPU stands in for each of them."""

import pytest
import test_gpu
import torch
from harness import assert_same_run
from parts import Toy, fit_with_stops, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils.data import TensorDataset

from torchbed.engine import Data, Mean, Sum, Task, UsageError
from torchbed.engine.runtime import Runtime
from torchbed.extras.data_parallel.division import divide
from torchbed.extras.data_parallel.strategy import WeightedDataParallel

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [4, 5])
def test_dp_divides_lists_of_images_and_packed_sequences(size):
    images = [torch.full((4, 5 + index, 6), index) for index in range(size)]
    targets = [{"boxes": torch.full((4, 4), index)} for index in range(size)]
    packed = pack_sequence([torch.full((n + 1,), n) for n in range(size)], enforce_sorted=False)
    parts = divide((images, targets, packed), [CPU] * 2, size)
    for part, own in zip(parts, [range(2), range(2, size)], strict=True):
        torch.testing.assert_close(part[:2], ([images[n] for n in own], [targets[n] for n in own]))
        assert [each.tolist() for each in unpack_sequence(part[2])] == [[n] * (n + 1) for n in own]


def test_dp_leaves_whole_what_it_cannot_divide():
    time_first = (torch.ones(7, 4, 3), torch.ones(4))
    torch.testing.assert_close(divide(time_first, [CPU] * 2, 4), [time_first])
    all_time_first = (torch.ones(8, 4, 3), torch.ones(8, 4))
    assert len(divide(all_time_first, [CPU] * 2, 4)) == 1


@pytest.fixture
def three_devices(monkeypatch):
    """The CPU three times. Only the copying of the task and its threads are left out."""
    build = WeightedDataParallel.__init__

    def init(self, module, device_ids):
        build(self, module)
        self.device_ids, self.output_device, self.src_device_obj = [0, 1, 2], CPU, CPU

    def apply(self, replicas, inputs, kwargs):
        return [step(*x, **own) for step, x, own in zip(replicas, inputs, kwargs, strict=True)]

    monkeypatch.setattr(WeightedDataParallel, "__init__", init)
    monkeypatch.setattr(WeightedDataParallel, "replicate", lambda _, x, ids: [x] * len(ids))
    monkeypatch.setattr(WeightedDataParallel, "parallel_apply", apply)
    monkeypatch.setattr(
        Runtime, "_own_devices", lambda x: [CPU] * (3 if x.settings.strategy == "dp" else 1)
    )


class Recurrent(Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(2, 3, 2, batch_first=True), nn.Linear(3, 2)

    def training_step(self, batch, hidden=None):
        states, hidden = self.lstm(batch[0], hidden)
        logits = self.head(states)
        outputs = {"hits": [logits.argmax(2) == batch[1]], "more": {"count": len(logits)}}
        loss = cross_entropy(logits.transpose(1, 2), batch[1])
        return {"loss": loss, "hidden": hidden, "outputs": outputs}

    def reduce_epoch(self, stage, means, outputs):
        hits = sum(each["hits"][0].sum() for each in outputs)
        return {"hits": hits, "count": sum(each["more"]["count"] for each in outputs)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.parametrize("steps", [None, 4])
def test_dp_carries_hidden_states_and_nested_outputs(tmp_path, three_devices, steps):
    inputs = torch.randn(19, 10, 2, generator=torch.Generator().manual_seed(0))

    def make():
        return Recurrent(), Data(TensorDataset(inputs, inputs.argmax(2)), batch_size=7), []

    def fit(name, strategy, stops=()):
        options = {"strategy": strategy, "truncated_bptt_steps": steps}
        return fit_with_stops(tmp_path / name, make, stops, **options)

    (one, expected), (three, result) = fit("one", "ddp"), fit("three", "dp")
    torch.testing.assert_close(three.state_dict(), one.state_dict())
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-6)
    fit("broken", "dp", stops=[1, 5])
    assert_same_run(tmp_path / "three", tmp_path / "broken")


@pytest.mark.parametrize(("size", "sizes"), [(1, [1]), (7, [2, 2, 3]), (9, [2, 2, 2, 3])])
def test_data_parallel_gives_no_device_a_lone_sample(size, sizes):
    batch = {"x": torch.arange(size), "names": list("abcdefghi"[:size]), "scale": torch.tensor(2)}
    parts = divide(batch, [torch.device("cpu")] * 4, size)
    assert [len(part["x"]) for part in parts] == sizes
    assert torch.equal(torch.cat([part["x"] for part in parts]), batch["x"])
    assert [name for part in parts for name in part["names"]] == batch["names"]
    assert all(part["scale"] == 2 for part in parts)


def test_data_parallel_joins_outputs_by_weight():
    outputs = [{"loss": torch.tensor(1.0), "weight": 3}, {"loss": torch.tensor(5.0), "weight": 1}]
    assert WeightedDataParallel.gather(None, outputs, "cpu") == {"loss": 2.0, "weight": 4}


def test_data_parallel_joins_means_sums_and_skips():
    def output(value, weight):
        return {"loss": Mean(torch.tensor(value), weight), "n": Sum(weight), "weight": 1}

    joined = WeightedDataParallel.gather(None, [output(1.0, 3), None, output(5.0, 1)], "cpu")
    assert joined == {"loss": Mean(2.0, 4), "n": Sum(4), "weight": 2}
    assert WeightedDataParallel.gather(None, [None], "cpu") is None


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(UsageError, match="trainer=dp can't"):
        trainer(strategy="dp", precision=64).fit(Toy(), Data(points()))


@pytest.mark.gpu
@test_gpu.two_gpus
def test_the_weights_are_the_cpus(shell):
    test_gpu.test_the_weights_are_the_cpus(shell, ["trainer=dp"])


@pytest.mark.gpu
@test_gpu.two_gpus
def test_data_parallel_continues_bit_for_bit(shell):
    options = ("trainer=dp", "model.net.dropout=0.2", "trainer.precision=bf16-mixed")
    test_gpu.train(shell, "broken", *options, "trainer.max_steps=27")
    assert_same_run(
        test_gpu.train(shell, "unbroken", *options), test_gpu.train(shell, "broken", *options)
    )
