"""Whatever a stored config, a result or an override holds, the answer is a plan or a short error.

TORCHBED_FUZZ=3000 runs that many examples of each.
"""

import copy
import json
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbed import extras
from torchbed.app import yaml_source
from torchbed.app.checks import check_targets
from torchbed.app.compose import compose as compose_prepared
from torchbed.app.evaluation import EvaluationPlan
from torchbed.app.job import claimed
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import prepare
from torchbed.app.plan import Plan
from torchbed.app.record import log_summary
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, nodes
from torchbed.utils.runs import Run
from torchbed.utils.settings import time_limits

fuzz = settings(max_examples=int(os.environ.get("TORCHBED_FUZZ", 12)))

WORDS = ["", ".", "a.b", "/", "\0", "???", "${x}", "\\${", "<secret:A>", "é\n", "x" * 300, "auto"]
WORDS += ["torch.nn.Linear", "torchbed.engine.Data", "torch.nn", "torchbed.engine.nothing"]
NAMES = ["_target_", "_args_", "_partial_", "_convert_", "root", "changes", "a.b", "", 1, None]
SCALARS = st.sampled_from([None, True, 0, -1, 10**400, 0.5, float("nan"), *WORDS])
VALUES = st.recursive(
    SCALARS,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(NAMES), x, max_size=2),
    max_leaves=3,
)
SYNTAX = [*"[]{}(),:=+~@.'\"\\$ #&*!|>?-%\n\t\0é1a", "${", "null", "!!int ", "!!binary ", "<<: "]
SYNTAX += ["!!set ", "!!timestamp ", "!!bool ", "range(", "glob(", "int(", "oc.env:", "1e999"]


def mutated(data, tree):
    tree = copy.deepcopy(tree)
    for _ in range(data.draw(st.integers(1, 2))):
        node = data.draw(st.sampled_from([tree] * 5 + [node for _, node in nodes(tree)]))
        name = data.draw(st.sampled_from([*node, *NAMES]))
        if data.draw(st.integers(0, 5)):
            node[name] = data.draw(VALUES)
        else:
            node.pop(name, None)
    return tree


def garbled(data, text):
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        piece, cut = data.draw(st.sampled_from(SYNTAX)), data.draw(st.integers(0, 3))
        text = text[:start] + piece + text[start + cut :]
    return text


def compose(name, typed):
    with yaml_source.config_loader() as loader:
        return compose_prepared(loader, name, prepare(typed, loader))


composed = cache(lambda name, *typed: compose(name, typed))


def plan(kind, config, folder):
    """Whether the job gets as far as building its objects."""
    try:
        made = kind(config, config.hydra, folder)
        with claimed(made):
            check_targets(made.graph_to_build())
            time_limits(made.config["trainer"])
            if made.is_done:
                log_summary(made, Outcome("finished", made.run.result))
    except UsageError as error:
        assert 0 < len(str(error).splitlines()) < 12
        return False
    return True


def read_everywhere(folder, trained):
    """As `ckpt_path`, as `hydra.run.dir`, and in a report beside an intact run."""
    continuing = composed("train", "ckpt_path=elsewhere")
    continuing.ckpt_path = str(folder)
    repeating = composed("train", "seed=0", "trainer.max_epochs=3", TOP_K)
    plans = [plan(Plan, each, folder) for each in (continuing, repeating)]
    if "report" in extras.present():
        from test_report import read_in_every_way

        read_in_every_way(folder, trained)
    if "reproduce" in extras.present():
        from torchbed.extras.reproduce.history import read_history

        with suppress(UsageError):
            read_history(Run(folder), None)
    return plans


TOP_K = "callbacks.model_checkpoint.save_top_k=-1"


def copy_without_checkpoints(trained, folder):
    for name in ("config.yaml", "result.json", "keys.yaml", "provenance.json"):
        Path(folder, name).write_bytes((trained / name).read_bytes())
    Path(folder, "starts").symlink_to(trained / "starts")
    return Path(folder)


def test_an_intact_run_passes_these_readers(trained, tmp_path):
    assert read_everywhere(copy_without_checkpoints(trained, tmp_path), trained) == [True, True]


@fuzz
@given(st.data())
def test_a_runs_files(trained, data):
    name = data.draw(
        st.sampled_from(["config.yaml", "result.json", "keys.yaml", "provenance.json"])
    )
    with tempfile.TemporaryDirectory() as temporary:
        path = copy_without_checkpoints(trained, temporary) / name
        text = path.read_text()
        if data.draw(st.integers(0, 3)):
            dump = json.dumps if name.endswith("json") else yaml.safe_dump
            with suppress(TypeError):  # YAML sorts keys, and can't sort all
                text = dump(mutated(data, yaml.safe_load(text)))
        else:
            text = garbled(data, text)
        path.write_text(text)
        read_everywhere(path.parent, trained)


@fuzz
@given(st.data(), st.sampled_from(["train", "eval"]))
def test_a_checkpoints_config(trained, data, program):
    saved = {"format_version": 1, "state_dict": {}, "epoch": 0, "global_step": 1}
    saved |= {"config": Run(trained).config, "evaluating_callbacks": ["provenance"]}
    name = data.draw(st.sampled_from(["config"] * 9 + ["evaluating_callbacks"]))
    saved[name] = mutated(data, saved[name]) if name == "config" else data.draw(VALUES)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(saved, f"{folder}/shared.ckpt")
        config = composed(program, "ckpt_path=elsewhere")
        config.ckpt_path = f"{folder}/shared.ckpt"
        kind = Plan if program == "train" else EvaluationPlan
        plan(kind, config, Path(folder, "runs/new"))


@pytest.mark.parametrize("group", ["model", "data", "trainer", "paths"])
def test_a_stored_run_keeps_its_groups(trained, tmp_path, group):
    config = compose("train", [f"~{group}", f"ckpt_path={trained}"])
    with pytest.raises(UsageError, match=f"~{group}: a run needs"):
        Plan(config, config.hydra, tmp_path)


def test_an_override_that_a_later_one_replaces_is_not_resolved(trained, tmp_path):
    run = copy_without_checkpoints(trained, tmp_path)
    config = compose("train", ["seed=${nothing}", "seed=0", f"ckpt_path={run}"])
    assert plan(Plan, config, run / "new")


def test_null_is_none_in_a_sweep_over_a_group():
    with yaml_source.config_loader() as loader:
        typed = prepare(["logger=null,csv", "seed=null,1"], loader)
    assert typed == ["logger=none,csv", "seed=null,1"]


@fuzz
@given(st.data(), st.booleans())
def test_overrides(trained, data, is_continuing):
    keys = [*flatten(Run(trained).config), "model", "data", "trainer", "callbacks", "paths"]
    key = data.draw(st.sampled_from(["", "+", "~", "++"])) + data.draw(st.sampled_from(keys))
    value = data.draw(st.sampled_from(["1", "a", "null", "[1]", "{a:1}", "${seed}", "1,2", "''"]))
    override = f"{key}={value}"
    override = garbled(data, override) if data.draw(st.booleans()) else override
    with tempfile.TemporaryDirectory() as folder, suppress(UsageError):
        run = copy_without_checkpoints(trained, folder)
        config = compose("train", [override, *[f"ckpt_path={run}"] * is_continuing])
        plan(Plan, config, run / "new")
