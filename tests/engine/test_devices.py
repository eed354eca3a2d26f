"""Choosing and describing GPUs. torch's answers about GPUs are stand-ins here."""

from types import SimpleNamespace

import pytest
import torch
from harness import copy_project
from parts import trainer
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from torchbed.engine import devices
from torchbed.engine.devices import Placement, describe_placements, own_placement
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

CPU = torch.device("cpu")
V100, A100, L4, B300 = (7, 0), (8, 0), (8, 9), (13, 0)


@pytest.fixture
def plug_in(monkeypatch):
    def plug(*gpus, built_for=("sm_75", "sm_80", "sm_90"), init=lambda: None):
        answers = {
            "device_count": lambda: len(gpus),
            "init": init,
            "get_arch_list": lambda: list(built_for),
            "get_device_capability": gpus.__getitem__,
            "get_device_name": lambda index: "Model",
            "get_device_properties": lambda index: SimpleNamespace(uuid=index),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    return plug


def ids(accelerator, asked):
    return [device.index for device in devices.find_devices(accelerator, asked)]


def test_auto_passes_over_a_gpu_that_torch_was_not_built_for(plug_in, caplog):
    plug_in(V100, A100, L4, B300)
    assert ids("auto", 1) == [1] and ids("gpu", -1) == [1, 2] and ids("gpu", [2, 1]) == [2, 1]
    with pytest.raises(UsageError, match=r"GPU 0 \(Model\) is sm_70.*README"):
        ids("gpu", [0])
    plug_in(V100, B300, built_for=("sm_90a", "compute_90"))
    assert ids("auto", -1) == [1]
    plug_in(V100)
    assert Runtime(trainer(accelerator="auto")).device == CPU
    assert all(words in caplog.text for words in ("is sm_70", "runs on the CPU", "README"))


def test_auto_passes_over_a_driver_that_is_too_old(plug_in, caplog):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Go")

    plug_in(A100, init=init)
    assert Runtime(trainer(accelerator="auto")).device == CPU
    assert "CUDA 13.0 doesn't start: The NVIDIA driver on your system is too old" in caplog.text


def test_idle_and_shared_gpus_are_said(plug_in, caplog):
    plug_in(A100, A100, A100)
    describe_placements([own_placement([torch.device("cuda", 0)])])
    assert caplog.messages == ["2 of 3 GPUs stay idle. trainer=ddp uses all."]
    caplog.clear()
    describe_placements([Placement(host, [gpu], [gpu], []) for host in "ab" for gpu in "01"])
    assert not caplog.messages
    describe_placements([Placement("a", [gpu], [gpu], []) for gpu in "010"])
    assert "Ranks 0, 2 share one GPU" in caplog.text and "idle" not in caplog.text


def test_a_slurm_job_without_gpus_is_told(plug_in, monkeypatch, caplog):
    plug_in()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Runtime(trainer(accelerator="cpu"))
    assert not caplog.messages
    Runtime(trainer(accelerator="auto"))
    assert "asked for no GPU, and runs on the CPU" in caplog.text
    with pytest.raises(UsageError, match=r"asked for no GPU.*--gpus-per-node"):
        ids("gpu", -1)


TOUCHES_CUDA = """
import torch
from torchbed.engine import Callback

HAS_GPU = torch.cuda.is_available()

class Check(Callback):
    def on_fit_start(self, context):
        # One string, or the ranks' words mix.
        print(f"CUDA can start: {not torch.cuda._is_in_bad_fork()}", flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [("trainer=ddp_sim",), ("-m", "seed=0,1")])
def test_a_module_may_ask_for_cuda_on_import(shell, options):
    copy_project(shell.folder)
    (shell.folder / "src/torchbed/callbacks/check.py").write_text(TOUCHES_CUDA)
    check = ("callbacks.check._target_=torchbed.callbacks.check.Check", "trainer.max_steps=1")
    output = shell.python("train.py", *options, *check, PYTHONPATH="src").succeeds()
    assert output.count("CUDA can start: True") == 2
    assert ("touches CUDA on import" in output) == torch.backends.cuda.is_built()


def test_moving_keeps_packed_sequences_and_subclasses():
    runtime = Runtime(trainer())
    runtime.device, runtime.dtype, runtime._needs_moving = torch.device("meta"), torch.float64, True
    boxes = tv_tensors.BoundingBoxes(torch.ones(1, 4), format="XYWH", canvas_size=(8, 9))
    packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    packed, boxes = runtime.move([packed, boxes])
    assert packed.data.is_meta and packed.sorted_indices.is_meta
    assert packed.data.dtype == torch.float64 and packed.batch_sizes.tolist() == [2, 1, 1]
    assert boxes.is_meta and boxes.canvas_size == (8, 9)
