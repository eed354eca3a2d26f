"""Training, continuing, predicting and exporting on a simulated device, against the CPU."""

import gzip
import re
import shlex
import signal
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from itertools import count

import numpy as np
import pytest
import second_device
import torch
from harness import (
    FORKS,
    ROOT,
    assert_identical,
    assert_same_run,
    checkpoint_of,
    column_of,
    on_ranks,
    put_fashion_mnist,
    result_of,
    rows_of,
    wait_until,
)
from parts import Toy, points, trainer
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import StackDataset

from torchbed.data.custom import Custom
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


BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/cookbook.md").read_text("utf-8"), re.S)
OWN_MODULES = re.findall(r"^# src/(\S+)\.py", "".join(text for _, text in BLOCKS), re.M)


def in_one_module(text):
    """The cookbook's files go into `cookbook.py`, which saves copying the project."""
    return re.sub("|".join(name.replace("/", r"\.") for name in OWN_MODULES), "cookbook", text)


def put_cookbook(folder):
    code = [text for kind, text in BLOCKS if kind == "python"]
    code.append("Views.__len__ = lambda self: 100")  # the probe embeds all, whatever the limits
    (folder / "cookbook.py").write_text("\n".join(code))
    for text in [text for kind, text in BLOCKS if kind == "yaml"]:
        path = folder / text.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(parents=True)
        path.write_text(in_one_module(text))


def put_images(root):
    generator = np.random.default_rng(0)
    for name in ("cats", "dogs"):
        (root / name).mkdir(parents=True)
        for index in range(15):
            pixels = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")


COMMANDS = [shlex.split(in_one_module(text))[3:] for kind, text in BLOCKS if kind == "console"]
RECIPES = dict(zip(["vae", "simclr", "byol", "wgan", "segmenter"], COMMANDS, strict=True))
WITHOUT_FORWARD = ("vae", "wgan", "segmenter")  # so they neither predict nor export
AUGMENTED = ["data.flip=true", "data.crop_padding=1"]
CASES = {
    "default": [],
    "cnn": ["model=cnn", *AUGMENTED],
    "resnet18": [
        *("model=resnet18", "data=image_folder", "data.root=images", "data.image_size=16"),
        # Most of its time goes into checkpoints, so have few and small ones.
        *("model/optimizer=sgd", "model.optimizer.momentum=0", "model.optimizer.lr=0.001"),
        *("callbacks.model_checkpoint.save_top_k=0", *AUGMENTED),
    ],
    **{path.stem: [f"experiment={path.stem}"] for path in sorted(ROOT.glob("conf/experiment/*"))},
    **RECIPES,
}
EXTRAS = [
    *("model.net.hidden_sizes=[16]", "model.net.batch_norm=true", "model.net.dropout=0.2"),
    *("callbacks=[default,ema,freeze,gradient_norm]", "callbacks.gradient_norm.per_parameter=true"),
    *("callbacks.freeze.patterns=[net.head]", "callbacks.freeze.unfreeze_at_epoch=1"),
    *("model/metrics=[auroc,f1]", "trainer.gradient_clip_val=0.1"),
    *("trainer.accumulate_grad_batches=2", "trainer.limit_train_batches=3"),
]
SHORT = [
    *("seed=0", "logger=csv", "paths.data_dir=data", "callbacks.provenance.snapshot=false"),
    *("data.batch_size=8", "trainer.max_epochs=2", "trainer.check_val_every_n_epoch=1"),
    *("trainer.limit_train_batches=2", "trainer.limit_val_batches=1"),
    *("trainer.limit_test_batches=2", "trainer.log_every_n_steps=1", "trainer.devices=1"),
]
STOP = ["+callbacks.stop._target_=parts.SignalAt", "+callbacks.stop.steps=[3]"]
TRUSTED = "trusted_targets=[torchbed,torch.optim,torchmetrics,cookbook,parts]"
INSTALL = "+hydra.callbacks.device._target_=second_device.Install"
ON_CPU = ["trainer.accelerator=cpu", "+hydra.callbacks.plain._target_=second_device.PlainAttention"]
ON_DEVICE = ["trainer.accelerator=gpu", INSTALL]


class Job:
    """Runs commands on some ranks, and checks where each rank has computed."""

    def __init__(self, shell, ranks):
        self.shell, self.ranks, self.numbers = shell, ranks, count()

    def train(self, folder, *options, code=0):
        return self._run(self.shell.train, folder, options, code)

    def continue_on_device(self, folder, *options):
        """A run that a signal stops within its second epoch, and that then goes on to its end."""
        stopped = self.train(folder, *options, *ON_DEVICE, *STOP, code=128 + signal.SIGTERM)
        assert checkpoint_of(stopped)["global_step"] == 3
        return self.train(folder, *options, *ON_DEVICE, *STOP)

    def predict(self, run, *options):
        options = (f"ckpt_path={run}", "mode=predict", *options)
        folder = self._run(self.shell.eval, f"{run.name}-predicted", options, 0)
        return rows_of(folder / "predictions.csv")

    def export(self, run):
        """An export is always made by one process, on the CPU."""
        options = (f"ckpt_path={run}", "mode=export", INSTALL, TRUSTED, "hydra.run.dir=export")
        self.shell.eval(*options).succeeds()
        return torch.export.load(self.shell.folder / "export/model.pt2")

    def _run(self, program, folder, options, code):
        # Started as by srun, since the command's own launcher would import torch anew each time.
        step = {"NUM_TASKS": self.ranks, "NUM_NODES": 1, "ID": next(self.numbers)}
        env = {f"SLURM_STEP_{name}": str(value) for name, value in step.items()}
        arguments = (*options, TRUSTED, f"hydra.run.dir={folder}")
        commands = [
            program(*arguments, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), **env)
            for rank in range(self.ranks)
        ]
        # A rank that has failed would leave the other waiting, so look at it first.
        wait_until(lambda: any(command.poll() is not None for command in commands))
        for command in sorted(commands, key=lambda command: command.poll() is None):
            output = command.exits(code)
            assert (second_device.PROOF in output) == (INSTALL in options), output
        return self.shell.folder / folder


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_an_experiment_equals_the_cpus_bit_for_bit(shell, name, ranks):
    job, options = Job(shell, ranks), [*CASES[name], *SHORT]
    if name in RECIPES:
        put_cookbook(shell.folder)
        options.append("--config-dir=conf")
    if name == "wgan":
        options.append("trainer.max_epochs=3")  # its generator first trains at step 5
    elif name == "gpt":
        options += ["model.max_new_tokens=5", "trainer.val_check_interval=2"]
    elif name == "resnet18":
        put_images(shell.folder / "images")
    elif name.startswith("fashion"):
        put_fashion_mnist(shell.folder / "data")
        for path in list(shell.folder.glob("data/**/*.gz")):  # or each command would unpack them
            path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    # The device has the CPU's kernels, so one unbroken run checks both it and the continuing.
    unbroken = job.train("cpu", *options, *ON_CPU)
    continued = job.continue_on_device("device", *options)
    assert_same_run(unbroken, continued)
    if name in WITHOUT_FORWARD:
        return

    predicted = job.predict(continued, *ON_DEVICE)
    assert predicted and predicted == job.predict(unbroken, *ON_CPU)
    if ranks == 1 or name == "default":
        program = job.export(continued)
        best = "best" if (unbroken / "checkpoints/best.ckpt").exists() else "last"
        weights = checkpoint_of(unbroken, best)["state_dict"]
        exported = {key.removeprefix("task."): x for key, x in program.state_dict.items()}
        assert_identical({key: exported[key] for key in weights}, dict(weights))
        assert program.module()(*program.example_inputs[0]).isfinite().all()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_metrics_accumulation_and_clipping_equal_the_cpus(shell, ranks):
    job, options = Job(shell, ranks), [*SHORT, *EXTRAS]
    run = job.continue_on_device("device", *options)
    assert_same_run(job.train("cpu", *options, *ON_CPU), run)
    assert {"val/auroc", "test/f1"} <= set(result_of(run)["metrics"])
    assert checkpoint_of(run)["state"]["callback/ema"]
    assert all(norm > 0.1 for _, norm in column_of(run, "grad_norm"))  # so each was clipped
    assert [step for step, _ in column_of(run, "grad_norm/net.head.weight")] == [3, 4]
    # The summary hides errors, and would only leave out the shapes.
    assert re.search(r"net\.head .* N x 16 +N x 10", (run / "train.log").read_text())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_metrics_accumulation_and_clipping_need_no_float64(shell, ranks):
    job, options = Job(shell, ranks), [*SHORT, *EXTRAS]
    cpu = job.train("cpu", *options, *ON_CPU)
    run = job.train("device", *options, *ON_DEVICE, "+hydra.callbacks.device.float64=false")
    assert_identical(checkpoint_of(run)["state_dict"], checkpoint_of(cpu)["state_dict"])
    assert result_of(run)["metrics"] == pytest.approx(result_of(cpu)["metrics"])
