"""One test for each of Hydra's and OmegaConf's internals, so that an upgrade names what broke."""

import ast
import importlib

import pytest
import yaml
from harness import ROOT
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate

PACKAGE = ROOT / "src/torchbed"


def private_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if name.startswith(("hydra.", "omegaconf.")) and "._" in name:
                    yield name


@pytest.fixture
def compat():
    """Imported late, so that a broken import leaves the first test able to name it."""
    return importlib.import_module("torchbed.app.hydra_compat")


@pytest.fixture
def loader(compat):
    from torchbed.app.yaml_source import config_loader

    with config_loader() as loader:
        yield loader


@pytest.mark.parametrize("name", list(private_imports(PACKAGE / "app/hydra_compat.py")))
def test_a_private_import(name):
    module, _, attribute = name.rpartition(".")
    assert hasattr(importlib.import_module(module), attribute), f"{name} has moved"


def test_no_other_file_has_one():
    files = {path.name for path in ROOT.glob("src/**/*.py") if list(private_imports(path))}
    assert files == {"hydra_compat.py"}


def test_get_yaml_loader(compat):
    assert yaml.load("lr: 1e-3", compat.get_yaml_loader()) == {"lr": 0.001}


def test_get_args_parser(compat):
    parsed = compat.get_args_parser().parse_intermixed_args(["a=1", "-m", "b=2"])
    assert parsed.multirun and parsed.overrides == ["a=1", "b=2"]


def test_reading_folders_with(loader):
    sources = {type(each).__module__ for each in loader.get_sources() if each.provider == "main"}
    assert sources == {"torchbed.app.yaml_source"}
    assert loader.load_configuration("train", ["seed=3"], RunMode.RUN).seed == 3


def test_value_of(compat, capsys):
    assert compat.value_of(JobReturn(status=JobStatus.COMPLETED, _return_value=3)) == 3
    with pytest.raises(KeyError):
        compat.value_of(JobReturn(status=JobStatus.FAILED, _return_value=KeyError()))
    assert not capsys.readouterr().err


def test_failed_key(compat):
    with pytest.raises(InstantiationException) as caught:
        instantiate({"data": {"train": {"_target_": "builtins.int", "_args_": ["x"]}}})
    assert compat.failed_key(caught.value.__cause__) == "data.train"
