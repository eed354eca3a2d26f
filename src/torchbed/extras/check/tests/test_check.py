"""The check finds planted faults, and passes what is sound."""

import os
import re
import signal
from contextlib import chdir

import pytest
from experiments import CASES, RECIPES, SHORT, prepare
from harness import FORKS, ROOT, copy_project, wait_until
from hydra.core.hydra_config import HydraConfig

from docs import commands_of, write_files
from torchbed.extras.check import cli
from torchbed.extras.check.checks import CHECKS, FAILS, HOLDS, NOT_COMPARABLE, run_checks
from torchbed.extras.check.runner import Runner

COMMAND = ("-c", "from torchbed.extras.check.cli import main; main()")


class QuickRunner(Runner):
    def context(self, is_fresh):
        return FORKS


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the checks with processes from the tests' own fork server, which saves the imports."""
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*arguments, only=CHECKS):
        (folder := tmp_path / "trials").mkdir()
        with chdir(tmp_path):
            options = cli.parser().parse_intermixed_args(arguments)
            runner = QuickRunner(cli.make_plan(options, folder), options.updates, options.ignore)
            return run_checks(runner, CHECKS.keys() - set(only))

    return run


def experiment(model="Sound", data="Points", callback=None):
    return [
        *("~model", "~data", f"+model._target_=faulty.{model}", f"+data._target_=faulty.{data}"),
        "+data.batch_size=8",
        *([f"+callbacks.own._target_=faulty.{callback}"] if callback else []),
    ]


FAULTS = [
    (
        "seed",
        {"model": "UnseededNoise"},
        "val/loss differs before the first update.*without a seed",
    ),
    ("resume", {"model": "PlainCounter"}, "gradient of net.0.weight differs at update 5.*counter"),
    (
        "resume",
        {"data": "PrivateGenerator"},
        "the batch differs at update 5.*state_dict of the Data",
    ),
    ("resume", {"callback": "ForgetfulCallback"}, "differs after update [67].*callback"),
    ("resume", {"model": "RareSync"}, r"4, RareSync.updates ends at 5 in place of 9\.\n"),
    ("resume", {"data": "Live", "callback": "Fills"}, "batch differs at update 2.*num_workers=0"),
    ("ranks", {"model": "OwnPrior"}, "between the ranks, prior differs.*all_gather"),
    ("validation", {"model": "RemembersValidation"}, "net.0.weight differs at update 1.*attribute"),
    ("batch-size", {"model": "MeanOfRoots"}, "val/rmse is .* at batch sizes 8 and 3.*torchmetrics"),
    ("batch-size", {"model": "MeanOverSome"}, r"val/loss is .*Mean\(value, count\)"),
    ("batch-size", {"data": "DropsLast"}, "val/loss is .*drop its last batch"),
    ("checkpoint", {"model": "UnsavedBuffer"}, "val/loss is .* after loading.*persistent=False"),
    ("ranks", {"model": "BatchStatistics"}, "gradient of net.0.weight .* update 1.*all_gather"),
    ("ranks", {"data": "SameStream"}, "both ranks train on the same batches.*data.sharded"),
    ("ranks", {"model": "Drifts"}, "ranks hold different values of net.0.bias"),
    ("ranks", {"model": "CountsInAnAttribute"}, "val/seen differs .* 16 against 8.*outputs"),
    ("accumulation", {"model": "BatchStatistics"}, "2 pieces, the gradient of net.0.weight"),
    ("accumulation", {"model": "TeacherInTheStep"}, "teacher.*differs.*on_update_end"),
]


@pytest.mark.parametrize(
    ("name", "parts", "words"), FAULTS, ids=["".join(x[1].values()) for x in FAULTS]
)
def test_a_planted_fault_is_named(check, name, parts, words):
    verdict = check(*experiment(**parts), only=[name])[name]
    assert verdict.result == FAILS and re.search(words, verdict.explanation, re.S), verdict


@pytest.mark.parametrize(
    ("arguments", "reasons"),
    [
        (experiment("Teacher"), {}),
        (experiment(data="Loaders"), {"accumulation": "ready batches"}),
        (experiment(data="OwnStream"), {"ranks": "a share of its own"}),
        (["model.net.dropout=0.1"], dict.fromkeys(["ranks", "accumulation"], "dropout")),
        (["model.net.batch_norm=true"], dict.fromkeys(["ranks", "accumulation"], "BatchNorm")),
    ],
    ids=["teacher", "loaders", "sharded", "dropout", "batch norm"],
)
def test_a_legitimate_difference_is_not_comparable_and_the_rest_holds(check, arguments, reasons):
    only = CHECKS if not reasons else ["batch-size", "ranks", "accumulation"]
    verdicts = check(*arguments, only=only)
    for name in only:
        assert verdicts[name].result == (NOT_COMPARABLE if name in reasons else HOLDS), verdicts
        assert reasons.get(name, "") in verdicts[name].explanation


@pytest.mark.slow
@pytest.mark.parametrize("name", [*sorted({*CASES, *RECIPES} - {"resnet18"}), "lbfgs", "fsdp"])
def test_every_shipped_experiment_and_cookbook_example_passes(check, tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    others = {"lbfgs": ["model/optimizer=lbfgs"], "fsdp": ["trainer=fsdp_sim"]}
    options = others.get(name) or [x for x in prepare(tmp_path, name) if x not in SHORT]
    verdicts = check(*options, "paths.data_dir=data")
    assert FAILS not in {each.result for each in verdicts.values()}, verdicts
    assert {verdicts[each].result for each in ("seed", "resume", "checkpoint")} == {HOLDS}


@pytest.mark.slow
def test_the_command_finds_the_order_of_a_set_and_leaves_no_file(shell):
    (temporary := shell.folder / "t").mkdir()  # A socket's path must be short.
    output = shell.python(*COMMAND, *experiment(data="OrderOfASet"), TMPDIR=str(temporary)).exits(1)
    assert "seed fails: the batch differs at update 1" in output
    assert len(re.findall("not comparable\n", output)) == len(CHECKS) - 1
    assert list(shell.folder.iterdir()) == [temporary] and not list(temporary.glob("torchbed*"))


@pytest.mark.slow
def test_the_port_from_lightning_passes(shell):
    copy_project(shell.folder)
    write_files(page := ROOT / "docs/from-lightning.md", shell.folder)
    ((_, _, *overrides),) = commands_of(page, "console")
    output = shell.python(*COMMAND, *overrides, PYTHONPATH="src").succeeds()
    assert output.count(HOLDS) == len(CHECKS)


@pytest.mark.slow
def test_a_stop_signal_ends_it(shell):
    command = shell.python(*COMMAND, TMPDIR=str(shell.folder))
    wait_until(lambda: any(shell.folder.glob("torchbed-check-*/reference")))
    os.kill(command.pid, signal.SIGTERM)
    assert "nothing was compared" in command.exits(128 + signal.SIGTERM)
    assert not list(shell.folder.glob("torchbed-check-*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model=mpl"], "Did you mean mlp?"),
        (["seed=0,1"], "seed=0,1 asks for a sweep"),
        (["--updates", "1"], "at least 2"),
    ],
)
def test_what_cannot_be_checked_is_refused(shell, arguments, words):
    shell.check(*arguments).is_refused(words, code=2)
