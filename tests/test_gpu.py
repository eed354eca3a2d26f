"""What only a GPU can show."""

import os

import pytest
import torch
from harness import ROOT, assert_same_run, checkpoint_of, result_of
from parts import trainer

from torchbed.data.digits import Digits
from torchbed.engine import Callback
from torchbed.nets.cnn import CNN
from torchbed.tasks.classifier import Classifier

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def train(shell, folder, *options):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    arguments = (ROOT / "train.py", "seed=0", "trainer.max_epochs=2", "trainer.deterministic=true")
    shell.python(
        *arguments, *options, f"hydra.run.dir={folder}", CUDA_VISIBLE_DEVICES=visible
    ).succeeds()
    return shell.folder / folder


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_a_run_continues_bit_for_bit(shell, precision):
    options = ("trainer=gpu", "model=cnn", "data.crop_padding=1", f"trainer.precision={precision}")
    train(shell, "broken", *options, "trainer.max_steps=27")
    assert_same_run(train(shell, "unbroken", *options), train(shell, "broken", *options))


@pytest.mark.parametrize(
    "options",
    [
        ["trainer=gpu"],
        ["trainer=gpu", "trainer.compile=reduce-overhead"],
        pytest.param(["trainer=ddp"], marks=two_gpus),
        pytest.param(["trainer=dp"], marks=two_gpus),
    ],
)
def test_the_weights_are_the_cpus(shell, options):
    cpu = train(shell, "cpu", "model/optimizer=sgd", "trainer=cpu")
    gpu = train(shell, "gpu", "model/optimizer=sgd", *options)
    weights = [checkpoint_of(run)["state_dict"] for run in (cpu, gpu)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)
    assert result_of(gpu)["metrics"] == pytest.approx(result_of(cpu)["metrics"], abs=0.01)


@two_gpus
def test_data_parallel_continues_bit_for_bit(shell):
    options = ("trainer=dp", "model.net.dropout=0.2", "trainer.precision=bf16-mixed")
    train(shell, "broken", *options, "trainer.max_steps=27")
    assert_same_run(train(shell, "unbroken", *options), train(shell, "broken", *options))


@two_gpus
def test_synchronised_batch_norm_equals_one_device(shell):
    options = ("model/optimizer=sgd", "model.net.batch_norm=true")
    one = train(shell, "one", *options, "trainer=gpu")
    two = train(shell, "two", *options, "trainer=ddp", "trainer.sync_batchnorm=true")
    assert result_of(two)["metrics"] == pytest.approx(result_of(one)["metrics"], abs=0.01)


def test_the_host_never_waits_between_logging_steps():
    class Strict(Callback):
        def on_step_end(self, context):
            torch.cuda.set_sync_debug_mode("error" if 2 < context.progress.step < 15 else "default")

    fit = trainer(accelerator="gpu", max_epochs=1, gradient_clip_val=1.0, precision="16-mixed").fit
    assert fit(Classifier(CNN), Digits(flip=True), callbacks=[Strict()]).global_step == 21
