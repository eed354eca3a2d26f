"""What only a GPU can show."""

import os

import pytest
import torch
from experiments import CASES, EXTRAS, SHORT, WITHOUT_FORWARD, Job, prepare
from harness import ROOT, assert_same_run, checkpoint_of, column_of, need_extra, result_of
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
    ],
)
def test_the_weights_are_the_cpus(shell, options):
    cpu = train(shell, "cpu", "model/optimizer=sgd", "trainer=cpu")
    gpu = train(shell, "gpu", "model/optimizer=sgd", *options)
    weights = [checkpoint_of(run)["state_dict"] for run in (cpu, gpu)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)
    assert result_of(gpu)["metrics"] == pytest.approx(result_of(cpu)["metrics"], abs=0.01)


def test_the_host_never_waits_between_logging_steps():
    class Strict(Callback):
        def on_step_end(self, context):
            torch.cuda.set_sync_debug_mode("error" if 2 < context.progress.step < 15 else "default")

    fit = trainer(accelerator="gpu", max_epochs=1, gradient_clip_val=1.0, precision="16-mixed").fit
    assert fit(Classifier(CNN), Digits(flip=True), callbacks=[Strict()]).global_step == 21


ON_GPU = ("trainer.accelerator=gpu", "trainer.deterministic=true")


class GPUJob(Job):
    """Its ranks share the first GPU. NCCL allows that if it takes them for separate machines."""

    def environment(self, rank):
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return {"CUDA_VISIBLE_DEVICES": first, "NCCL_HOSTID": str(rank), "NCCL_SOCKET_IFNAME": "lo"}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_an_experiment_continues_predicts_and_exports(shell, name, ranks):
    job, options = GPUJob(shell, ranks), [*prepare(shell.folder, name), *ON_GPU]
    continued = job.stop_and_continue("broken", *options)
    assert_same_run(job.train("unbroken", *options), continued)
    if name not in WITHOUT_FORWARD and ranks == 1:
        assert job.predict(continued, *ON_GPU)
        program = job.export(continued)
        assert program.module()(*program.example_inputs[0]).isfinite().all()


@pytest.mark.parametrize("ranks", [1, 2])
def test_callbacks_metrics_accumulation_and_clipping_are_the_cpus(shell, ranks):
    job, options = GPUJob(shell, ranks), [*SHORT, *EXTRAS, "model/optimizer=sgd"]
    options.append("model.net.dropout=0")
    cpu = job.train("cpu", *options, "trainer.accelerator=cpu")
    gpu = job.stop_and_continue("gpu", *options, *ON_GPU)
    weights = [checkpoint_of(run)["state_dict"] for run in (cpu, gpu)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert result_of(gpu)["metrics"] == pytest.approx(result_of(cpu)["metrics"], abs=1e-3)


def test_synchronised_batch_norm_equals_one_device(shell):
    options = (*SHORT, "model/optimizer=sgd", "model.net.batch_norm=true", *ON_GPU)
    one = GPUJob(shell, 1).train("one", *options)
    two = GPUJob(shell, 2).train("two", *options, "trainer.sync_batchnorm=true")
    weights = [checkpoint_of(run)["state_dict"] for run in (one, two)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_the_peak_memory_holds_weights_gradients_and_state(shell):
    options = ("model.net.hidden_sizes=[2000,2000]", "callbacks=[default,throughput]")
    run = GPUJob(shell, 1).train("run", *SHORT, *options, *ON_GPU)
    weights = sum(each.nbytes for each in checkpoint_of(run)["state_dict"].values()) / 1e6
    assert 4 * weights < column_of(run, "memory/gpu_peak_mb")[-1][1] < 4 * weights + 200


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_a_sharded_gpt_continues_bit_for_bit_and_opens_on_one_gpu(shell, precision):
    need_extra("fsdp")
    job, options = GPUJob(shell, 2), [*prepare(shell.folder, "gpt"), *ON_GPU]
    options += ["trainer.strategy=fsdp", "model.meta_init=true", "callbacks=[default,ema]"]
    options += ["trainer.activation_checkpointing=true", f"trainer.precision={precision}"]
    continued = job.stop_and_continue("broken", *options, "trainer.save_in_background=true")
    assert_same_run(job.train("unbroken", *options), continued)
    assert GPUJob(shell, 1).predict(continued, *ON_GPU)
