"""A fit leaves torch's global switches as the user set them, unless a key asks otherwise."""

import pytest
import torch
from parts import Toy, points, trainer
from torch.backends import cuda, cudnn

from torchbed.engine import Data, UsageError
from torchbed.engine.runtime import Runtime


def switches():
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return is_deterministic, cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark


def set_switches(values):
    torch.use_deterministic_algorithms(values[0])
    cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = values[1:]


@pytest.fixture(autouse=True)
def _restore():
    before = switches()
    yield
    set_switches(before)


ON, OFF = (True,) * 4, (False,) * 4


@pytest.mark.parametrize(
    ("before", "keys", "during"),
    [
        (ON, {}, ON),
        (OFF, {}, OFF),
        (OFF, {"tf32": True, "cudnn_benchmark": True}, (False, True, True, True)),
        (ON, {"tf32": False}, (True, False, False, True)),
        ((False, True, True, True), {"deterministic": True}, (True, False, False, False)),
        (OFF, {"deterministic": True, "tf32": True}, (True, True, True, False)),
    ],
)
def test_only_a_key_changes_a_switch_and_only_during_the_fit(before, keys, during):
    set_switches(before)
    task, seen = Toy(), set()
    task.net.register_forward_hook(lambda *_: seen.add(switches()))
    trainer(max_steps=1, **keys).fit(task, Data(points()))
    assert seen == {during} and switches() == before


def test_a_gpu_run_prints_whether_it_uses_tf32(caplog):
    runtime = Runtime(trainer(tf32=True))
    runtime.device = torch.device("cuda")
    with caplog.at_level("INFO"), runtime.setting_switches():
        assert "TF32 is on for matrix products, and on for cuDNN" in caplog.text


def test_timed_kernels_are_not_deterministic():
    with pytest.raises(UsageError, match="cudnn_benchmark"):
        trainer(deterministic=True, cudnn_benchmark=True)
