"""Sets up the tests in `tests/` and those of each extra."""

import gc
import os
import re
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads: tests run side by side
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("HYDRA_FULL_ERROR", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes compiles anew
# Tests name their own classes as targets, so every process that they start must find them.
ROOT = Path(__file__).parent
FILES = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("src/torchbed/extras/*/tests/*.py")]
FOLDERS = [str(ROOT / "src"), *sorted({str(path.parent) for path in FILES})]
sys.path[:0] = FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))

import pytest
import torch
from harness import Shell, need_extra
from hypothesis import HealthCheck, settings

# A forked worker crashes if it collects the DuckDB connections that earlier tests have left.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A fork skips the tests that ask for an extra which it has deleted."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        need_extra(*re.findall(r"extras/(\w+), which has been deleted", str(error)))
        raise


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as opened:
        yield opened


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run on digits, which tests must not change."""
    with Shell(tmp_path_factory.mktemp("trained")) as opened:
        top_k = "callbacks.model_checkpoint.save_top_k=-1"
        opened.train("seed=0", "trainer.max_epochs=3", top_k, "hydra.run.dir=run").succeeds()
        return opened.folder / "run"
