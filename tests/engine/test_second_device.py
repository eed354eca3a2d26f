"""Training, continuing, predicting and exporting on a simulated device, against the CPU."""

import re
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy

import pytest
import second_device
import torch
from experiments import CASES, EXTRAS, SHORT, WITHOUT_FORWARD, Job, prepare
from harness import (
    FORKS,
    assert_identical,
    assert_same_run,
    checkpoint_of,
    column_of,
    on_ranks,
    result_of,
)
from parts import Stream, Toy, points, trainer
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import StackDataset

from torchbed.data.custom import Custom
from torchbed.engine import Callback, Data
from torchbed.engine.runtime import Runtime
from torchbed.utils.settings import Settings

if reason := second_device.why_unavailable():
    pytestmark = pytest.mark.skip(reason)

MIXED = "Expected all tensors to be on the same device"


def in_child(function, *arguments):
    """What the function returns or raises in a process of its own, which may install the device."""
    with ProcessPoolExecutor(1, mp_context=FORKS) as pool:
        return pool.submit(function, *arguments).result(120)


def on_children(ranks, *call):
    return on_ranks(ranks, *call) if ranks > 1 else [in_child(*call)]


def try_operations(file):
    device = second_device.install(float64=False)
    here, there, index = torch.ones(3), torch.ones(3, device=device), torch.tensor([0])
    for mixed in (
        lambda: there + here,
        lambda: here.add_(there.sum()),
        lambda: here.sum().add_(there.sum()),
        lambda: torch.stack([there.sum(), here.sum()]),
        lambda: here[index.to(device)],
        lambda: there.index_select(0, index),
    ):
        with pytest.raises(RuntimeError, match="device"):
            mixed()
    for impossible in (there.numpy, there.double, lambda: here.double().to(device)):
        with pytest.raises(TypeError):
            impossible()
    hosts_state = torch.get_rng_state()
    torch.rand_like(there)
    assert_identical(torch.get_rng_state(), hosts_state)
    allowed = [there * here.sum(), there[index], there.to("cpu").add_(1).to(device), there]
    torch.save(deepcopy(allowed), file)
    return [(str(each.device), each.tolist()) for each in torch.load(file)]


def test_the_device_refuses_and_allows_what_a_real_one_does(tmp_path):
    found = in_child(try_operations, tmp_path / "tensors.pt")
    expected = [[3, 3, 3], [1], [2, 2, 2], [1, 1, 1]]
    assert found == [("sim:0", values) for values in expected]


class Weighted(Toy):
    def training_step(self, batch):
        weights = self.class_weights(batch[0].device)
        self.seen.append((batch[0].device.type, batch[0].dtype))
        return cross_entropy(self(batch[0]), batch[1], weights)

    def class_weights(self, device):
        return torch.tensor([1.0, 2.0, 3.0], device=device)


class Forgetful(Weighted):
    def class_weights(self, device):
        return torch.tensor([1.0, 2.0, 3.0])


def fit(kind, accelerator, float64=True, dataset=None):
    """The weights, the metrics, and the devices and dtypes in which batches arrived."""
    second_device.install(float64)
    task, dataset = kind(), dataset or points()
    data = Custom(dataset, dataset, dataset, batch_size=16)
    result = trainer(accelerator=accelerator).fit(task, data, seed=0)
    return task.cpu().state_dict(), result.metrics, set(task.seen)


def test_a_tensor_that_a_task_leaves_on_the_host_fails_only_on_the_device():
    *expected, seen = in_child(fit, Forgetful, "cpu")
    assert seen == {("cpu", torch.float32)}
    with pytest.raises(RuntimeError, match=f"{MIXED}, but `weight` of aten.nll_loss"):
        in_child(fit, Forgetful, "gpu")
    *mended, seen = in_child(fit, Weighted, "gpu")
    assert seen == {("sim", torch.float32)}
    assert_identical(mended, expected)


def fit_without_moving(accelerator):
    Runtime.move = lambda self, batch: batch
    return fit(Weighted, accelerator)


def test_a_batch_that_the_engine_leaves_on_the_host_fails_only_on_the_device():
    assert in_child(fit_without_moving, "cpu")[2] == {("cpu", torch.float32)}
    with pytest.raises(RuntimeError, match=f"{MIXED}, but `mat1` of aten.addmm"):
        in_child(fit_without_moving, "gpu")


@pytest.mark.parametrize("ranks", [1, 2])
def test_numpys_floats_arrive_in_32_bits_where_there_are_no_64(ranks):
    inputs, labels = points().tensors
    dataset = StackDataset(inputs.double().numpy(), labels.numpy())
    expected = on_children(ranks, fit, Weighted, "cpu")[0]
    for weights, metrics, seen in on_children(ranks, fit, Weighted, "gpu", False, dataset):
        assert seen == {("sim", torch.float32)}
        assert_identical(weights, expected[0])
        assert metrics == pytest.approx(expected[1])


class Counting(Toy):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "weight": (batch[1] > 0).sum()}


def updates_that_read_the_device():
    second_device.install()

    class Reads(TorchDispatchMode, Callback):
        step, steps = 0, frozenset()

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            is_on_host = isinstance(result, int | float) or getattr(result, "is_cpu", False)
            if is_on_host and any(isinstance(x, torch.Tensor) and not x.is_cpu for x in args):
                self.steps |= {self.step + 1}
            return result

        def on_step_end(self, context):
            self.step = context.progress.step

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "log_every_n_steps": 4}
    with Reads() as reads:
        data = Data(Stream(points(96)), batch_size=8, sharded=False)
        trainer(accelerator="gpu", max_epochs=1, **options).fit(Counting(), data, callbacks=[reads])
    return reads.steps


def test_ranks_read_the_device_only_at_the_start_at_logging_steps_and_at_the_end():
    assert on_ranks(2, updates_that_read_the_device) == [{1, 4, 7}] * 2


class Dropping(torch.nn.Linear):
    def forward(self, x):
        return x + torch.nn.functional.dropout(super().forward(x))


def fit_by_keyword():
    second_device.install()
    weights = []
    for recomputes in (False, True):
        task = Toy()
        task.net = blocks = torch.nn.ModuleList(Dropping(4, 4) for _ in range(2))
        task.training_step = lambda batch, b=blocks: b[1](x=b[0](x=batch[0])).square().mean()
        fitting = trainer(accelerator="gpu", activation_checkpointing=recomputes)
        fitting.fit(task, Data(points()), seed=0)
        weights.append(task.cpu().state_dict())
    return weights


def test_recomputing_repeats_the_devices_dropout_for_a_block_called_by_keyword():
    assert_identical(*in_child(fit_by_keyword))


def move_packed(float64):
    device = second_device.install(float64)
    dtype = torch.float32 if float64 else torch.float64
    sequences = [torch.randn(length, 2, dtype=dtype) for length in (2, 4, 3)]
    packed = pack_sequence(sequences, enforce_sorted=False)
    moved = Runtime(Settings(accelerator="gpu")).move({"words": packed})["words"]
    assert type(moved) is PackedSequence
    lstm = torch.nn.LSTM(2, 3)
    expected = lstm(packed.float())[0].data
    assert_identical(lstm.to(device)(moved)[0].data.cpu(), expected)
    return {name: tensor.device.type for name, tensor in moved._asdict().items()}


@pytest.mark.parametrize("float64", [True, False])
def test_a_packed_sequence_moves_whole_and_its_sizes_stay_on_the_host(float64):
    moved = dict.fromkeys(["data", "sorted_indices", "unsorted_indices"], "sim")
    assert in_child(move_packed, float64) == {**moved, "batch_sizes": "cpu"}


INSTALL = "+hydra.callbacks.device._target_=second_device.Install"
ON_CPU = ["trainer.accelerator=cpu", "+hydra.callbacks.plain._target_=second_device.PlainAttention"]
ON_DEVICE = ["trainer.accelerator=gpu", INSTALL]


class SimulatedJob(Job):
    def check(self, options, output):
        """Where each rank has computed."""
        assert (second_device.PROOF in output) == (INSTALL in options), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [*((x, 1) for x in CASES), *((x, 2) for x in ("cnn", "char_lstm", "gan", "simclr"))],
)
def test_an_experiment_equals_the_cpus_bit_for_bit(shell, name, ranks):
    job, options = SimulatedJob(shell, ranks), prepare(shell.folder, name)
    # The device has the CPU's kernels, so one unbroken run checks both it and the continuing.
    unbroken = job.train("cpu", *options, *ON_CPU)
    continued = job.stop_and_continue("device", *options, *ON_DEVICE)
    assert_same_run(unbroken, continued)
    if name in WITHOUT_FORWARD:
        return

    predicted = job.predict(continued, *ON_DEVICE)
    assert predicted and predicted == job.predict(unbroken, *ON_CPU)
    if ranks == 1 or name == "default":
        program = job.export(continued, INSTALL)
        best = "best" if (unbroken / "checkpoints/best.ckpt").exists() else "last"
        weights = checkpoint_of(unbroken, best)["state_dict"]
        exported = {key.removeprefix("task."): x for key, x in program.state_dict.items()}
        assert_identical({key: exported[key] for key in weights}, dict(weights))
        assert program.module()(*program.example_inputs[0]).isfinite().all()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_metrics_accumulation_and_clipping_equal_the_cpus(shell, ranks):
    job, options = SimulatedJob(shell, ranks), [*SHORT, *EXTRAS]
    run = job.stop_and_continue("device", *options, *ON_DEVICE)
    assert_same_run(job.train("cpu", *options, *ON_CPU), run)
    assert {"val/auroc", "test/f1"} <= set(result_of(run)["metrics"])
    assert checkpoint_of(run)["state"]["callback/ema"]
    assert all(norm > 0.1 for _, norm in column_of(run, "grad_norm"))  # so each was clipped
    assert [step for step, _ in column_of(run, "grad_norm/net.head.weight")] == [3, 4]
    # The summary hides errors, and would only leave out the shapes.
    assert re.search(r"net\.head .* N x 16 +N x 10", (run / "train.log").read_text())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_metrics_accumulation_and_clipping_need_no_float64(shell, ranks):
    job, options = SimulatedJob(shell, ranks), [*SHORT, *EXTRAS]
    cpu = job.train("cpu", *options, *ON_CPU)
    run = job.train("device", *options, *ON_DEVICE, "+hydra.callbacks.device.float64=false")
    assert_identical(checkpoint_of(run)["state_dict"], checkpoint_of(cpu)["state_dict"])
    assert result_of(run)["metrics"] == pytest.approx(result_of(cpu)["metrics"])
