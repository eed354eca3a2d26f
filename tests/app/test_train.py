"""`train.py` and `eval.py`, as a user runs them."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch
import yaml
from harness import (
    ROOT,
    assert_identical,
    assert_same_run,
    checkpoint_of,
    column_of,
    contents_of,
    curves_of,
    put_fashion_mnist,
    result_of,
    rows_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SHORT = ("trainer.max_epochs=2", "hydra.run.dir=run")


def test_the_default_reaches_95_percent(shell):
    """With a seed, since a rare drawn seed ends just below."""
    shell.train("seed=0", "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["metrics"]["test/acc"] >= 0.95


def test_the_default_leaves_a_whole_folder(shell):
    output = shell.python(ROOT / "train.py").succeeds()
    (run,) = shell.folder.glob("logs/train/*")
    result, config = result_of(run), yaml.safe_load((run / "config.yaml").read_text())
    assert result["status"] == "finished"
    assert config["seed"] == result["seed"] and checkpoint_of(run)["config"] == config
    assert result["metrics"]["val/acc"] == max(value for _, value in column_of(run, "val/acc"))
    for name in ("provenance.json", "train.log", ".hydra/overrides.yaml", "code/conf/train.yaml"):
        assert (run / name).exists()
    assert list(rows_of(run / "metrics.csv")[0])[:2] == ["step", "epoch"]
    assert f"ckpt_path=logs/train/{run.name}" in output and "tensorboard --logdir" in output
    assert "N x 1 x 8 x 8" in output and "\r" not in output and "Warning" not in output


def test_the_seed_decides_the_bits(shell):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        options = (f"seed={seed}", "model.net.dropout=0.2", "data.crop_padding=1")
        shell.train(*options, "trainer.max_epochs=2", f"hydra.run.dir={name}").succeeds()
    assert_same_run(shell.folder / "a", shell.folder / "b")
    assert result_of(shell.folder / "a")["metrics"] != result_of(shell.folder / "c")["metrics"]


def test_ddp_gives_one_folder_one_log_and_the_same_weights(shell, trained):
    options = ("seed=0", "trainer=ddp_sim", "trainer.devices=3", "trainer.max_epochs=3")
    output = shell.python(ROOT / "train.py", *options).succeeds()
    (run,) = shell.folder.glob("logs/train/*")
    assert output.count("epoch 1/3") == (run / "train.log").read_text().count("epoch 1/3") == 1
    assert not shell.commands[-1].processes()
    expected = checkpoint_of(trained)["state_dict"]
    torch.testing.assert_close(checkpoint_of(run)["state_dict"], expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_cpu_ranks_share_the_cores(shell):
    threads = []
    for devices in (1, 2):
        command = ("env", "-u", "OMP_NUM_THREADS", sys.executable, ROOT / "train.py", "debug=fdr")
        options = ("trainer=ddp_sim", f"trainer.devices={devices}", f"hydra.run.dir={devices}")
        shell.start(*command, *options).succeeds()
        threads.append(
            json.loads((shell.folder / f"{devices}/provenance.json").read_text())["threads"]
        )
    assert threads[1] == max(1, threads[0] // 2)


def test_tensorboard_holds_the_csv_and_the_real_scores(trained):
    curves = curves_of(trained)
    for name in ("val/acc", "train/loss", "lr"):
        assert dict(curves[name]) == pytest.approx(dict(column_of(trained, name)))
    assert curves["result/test/acc"][0][1] == pytest.approx(
        result_of(trained)["metrics"]["test/acc"]
    )
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    plugin = events.PluginTagToContent("hparams")
    assert b"result/val/acc" in plugin["_hparams_/experiment"]
    assert b"model.optimizer.lr" in plugin["_hparams_/session_start_info"]


def test_a_terminal_gets_a_live_bar(shell):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *SHORT]
    with subprocess.Popen(command, cwd=shell.folder, stdout=theirs, env=shell.environment({})):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            shown = b""
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"] 1/40" in shown and b"steps/s" in shown and b" left" in shown


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "fashion_cnn"),
        (["--cfg", "job", "model=cnn", "model/optimizer=sgd"], "momentum: 0.9"),
        (["-sc", "query=bash"], "model=mlp"),
        (["+sede=3"], "Did you mean seed?"),
        (["trainer.max_epochs=ten"], "whole number"),
        (["-m", "seed=0,1", "model.optimizer.lrr=1"], "model.optimizer.lr?"),
    ],
)
def test_what_needs_no_torch_does_not_load_it(shell, arguments, expected):
    (shell.folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    env = {"PYTHONPATH": str(shell.folder), "COMP_LINE": "python train.py model=ml"}
    command = shell.python(ROOT / "train.py", *arguments, **env)
    command.wait()
    assert expected in command.output and "torch was imported" not in command.output


@pytest.mark.parametrize(("mode", "stage"), [("test", "test/"), ("validate", "val/")])
def test_evaluation_reproduces_the_run_and_changes_nothing(shell, trained, mode, stage):
    before = contents_of(trained)
    assert "Warning" not in shell.eval(f"ckpt_path={trained}", f"mode={mode}").succeeds()
    (folder,) = shell.folder.glob("logs/eval/*")
    expected = {k: x for k, x in result_of(trained)["metrics"].items() if k.startswith(stage)}
    assert result_of(folder)["metrics"] == expected and contents_of(trained) == before


def test_evaluation_applies_what_is_typed(shell, trained):
    typed = ("data.batch_size=7", "model/metrics=f1", "hydra.run.dir=out")
    shell.eval(f"ckpt_path={trained}", *typed).succeeds()
    metrics = result_of(shell.folder / "out")["metrics"]
    assert metrics["test/acc"] == pytest.approx(result_of(trained)["metrics"]["test/acc"])
    assert 0.8 < metrics["test/f1"] < 1
    shell.eval().is_refused("ckpt_path")
    shell.eval(trained).is_refused("ckpt_path=")
    shell.eval(f"ckpt_path={trained}", "logger=csv").is_refused("logger=csv", "result.json")
    shell.eval(f"ckpt_path={trained}", "model=cnn").is_refused("doesn't fit")
    shell.eval(f"ckpt_path={trained}", f"hydra.run.dir={trained}").is_refused("folder of its own")


def assert_evaluates_predicts_and_exports(shell, options):
    shell.train(options, "debug=fdr", "hydra.run.dir=run").succeeds()
    for mode in ("test", "predict", "export"):
        shell.eval("ckpt_path=run", f"mode={mode}", f"hydra.run.dir={mode}").succeeds()
    tested = result_of(shell.folder / "test")["metrics"]
    assert tested and tested.items() <= result_of(shell.folder / "run")["metrics"].items()
    assert rows_of(shell.folder / "predict/predictions.csv")
    program = torch.export.load(shell.folder / "export/model.pt2")
    example = program.example_inputs[0][0]
    assert len(program.module()(torch.cat([example, example, example]))) == 6


def test_the_cnn_evaluates_predicts_and_exports(shell):
    assert_evaluates_predicts_and_exports(shell, "model=cnn")


def test_a_new_run_from_weights_with_another_head_and_frozen_parts(shell):
    shell.train("model.net.batch_norm=true", *SHORT).succeeds()
    typed = (
        *("weights_path=run", "model.net.batch_norm=true", "+model.net.num_classes=12"),
        *("callbacks=[default,freeze]", "callbacks.freeze.patterns=[net.body]"),
        *("callbacks.freeze.unfreeze_at_epoch=1", "callbacks.model_checkpoint.save_top_k=-1"),
    )
    output = shell.train(*typed, "trainer.max_epochs=2", "hydra.run.dir=new").succeeds()
    assert "Re-initialised: net.head.weight, net.head.bias" in output
    source = checkpoint_of(shell.folder / "run", "best")["state_dict"]
    frozen = checkpoint_of(shell.folder / "new", "epoch_000-step_000020")["state_dict"]
    body = [name for name in source if name.startswith("net.body")]
    assert_identical([frozen[name] for name in body], [source[name] for name in body])
    last = checkpoint_of(shell.folder / "new")["state_dict"]
    assert not any(torch.equal(last[name], source[name]) for name in body)
    shell.train("weights_path=run", "model=cnn").is_refused("hardly matches")


def test_any_dataset_and_module_by_target(shell):
    typed = (
        *("data=custom", "data.train._target_=parts.Noisy", "data.train.size=200"),
        *(
            "data.test._target_=parts.points",
            "model=classifier",
            "model.net._target_=parts.small_net",
        ),
        *("model.optimizer.lr=0.05", "trainer.max_epochs=5", "seed=0", "hydra.run.dir=run"),
    )
    shell.train(*typed).succeeds()
    assert result_of(shell.folder / "run")["metrics"]["test/acc"] > 0.6
    shell.eval("ckpt_path=run").is_refused("parts.Noisy", "trusted_targets=[torchbed,")
    printed = shell.commands[-1].output.splitlines()[-1].strip(" '")
    shell.eval("ckpt_path=run", printed).succeeds()


@pytest.mark.parametrize(
    ("options", "steps", "words"),
    [
        (["debug=fdr"], 1, "test/acc"),
        (["debug=limit"], 3, "test/acc"),
        (["debug=profiler", "trainer.profile=trace"], 20, "backward    20"),
        (["debug=fdr", "hydra.verbose=true"], 1, "Saved step 1"),
        (["debug=fdr", "callbacks=none", "logger=none"], 1, "test/acc"),
        (["debug=fdr", "~callbacks.early_stopping", "data.val_fraction=0"], 1, "test/acc"),
        *(
            ([f"model/scheduler={name}", "debug=limit"], 3, "")
            for name in ("cosine", "onecycle", "step", "plateau")
        ),
        (["model/optimizer=sgd", "callbacks=[default,ema,gradient_norm]", "debug=limit"], 3, ""),
    ],
)
def test_options(shell, options, steps, words):
    output = shell.train(*options, "hydra.run.dir=run").succeeds()
    assert words in output and result_of(shell.folder / "run")["global_step"] == steps
    assert checkpoint_of(shell.folder / "run")["global_step"] == steps
    if "trainer.profile=trace" in options:
        assert json.loads((shell.folder / "run/trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("options", "metric", "limit"),
    [
        (["debug=overfit"], "train/loss", 0.02),
        (["model/optimizer=lbfgs", "trainer.max_epochs=2", "data.batch_size=512"], "val/loss", 0.4),
    ],
)
def test_it_learns(shell, options, metric, limit):
    shell.train(*options, "seed=0", "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["metrics"][metric] < limit


@pytest.mark.slow
def test_the_mlp_matches_the_published_figure_on_fashion_mnist(shell):
    put_fashion_mnist(shell.folder / "data")
    shell.train("data=fashion_mnist", "model=mlp", "seed=0", "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["metrics"]["test/acc"] >= 0.883
