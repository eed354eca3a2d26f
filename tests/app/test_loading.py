"""`torchbed.load` and `torchbed.Run`."""

import random
import shutil

import hydra
import pandas
import pytest
import torch
from harness import assert_identical, checkpoint_of, contents_of, result_of
from torch.nn.functional import cross_entropy

import torchbed
from torchbed.data.digits import Digits
from torchbed.engine import UsageError


def test_the_loaded_task_scores_what_the_run_reported(trained):
    before = contents_of(trained), torch.get_rng_state().tolist(), random.getstate()
    task = torchbed.load(trained)
    assert before == (contents_of(trained), torch.get_rng_state().tolist(), random.getstate())
    assert not any(module.training for module in task.modules())
    images, labels = Digits().read(train=False)
    logits = task((images / 16 - task.spec["mean"][0]) / task.spec["std"][0])
    reported = result_of(trained)["metrics"]
    assert cross_entropy(logits, labels).item() == pytest.approx(reported["test/loss"], rel=1e-5)
    assert (logits.argmax(1) == labels).double().mean() == pytest.approx(reported["test/acc"])


def test_a_checkpoint_a_device_and_overrides(trained):
    run, name = torchbed.Run(trained), "epoch_000-step_000020"
    task = torchbed.load(run.checkpoints[name], overrides=["model.net.dropout=0.5"])
    assert_identical(dict(task.state_dict()), checkpoint_of(trained, name)["state_dict"])
    assert task.net.body[2].p == 0.5
    assert next(torchbed.load(run, "meta").parameters()).is_meta


def test_the_best_averaged_weights_load_exactly_without_the_data(shell):
    (text := shell.folder / "text.txt").write_text("to be or not to be " * 99)
    data = ("data=text", "data.path=text.txt", "data.sequence_length=8", "model=char_lstm")
    options = ("callbacks=[default,ema]", "trainer.precision=64", "trainer.max_epochs=2")
    worst = ("optimized_metric=val/loss", "callbacks.model_checkpoint.mode=max")
    shell.train(*data, *options, *worst, "hydra.run.dir=run").succeeds()
    text.unlink()
    run = (shell.folder / "run").rename(shell.folder / "it's {a}, é=1")
    best = checkpoint_of(run, "best")
    assert best["global_step"] < checkpoint_of(run)["global_step"]
    assert_identical(dict(torchbed.load(run).state_dict()), best["state_dict"])


def test_loading_has_the_trust_of_an_evaluation(trained, tmp_path):
    checkpoint, hit = checkpoint_of(trained), tmp_path / "hit"
    checkpoint["config"]["test"] = {"_target_": "builtins.open", "_args_": [str(hit), "w"]}
    torch.save(checkpoint, tmp_path / "shared.ckpt")
    with pytest.raises(UsageError, match=r"builtins\.open"):
        torchbed.load(tmp_path / "shared.ckpt")
    assert not hit.exists()
    checkpoint["config"].update(test=True)
    checkpoint["config"]["model"]["_target_"] = "parts.Tripwire"
    torch.save(checkpoint, tmp_path / "shared.ckpt")
    with pytest.raises(UsageError, match=r"parts\.Tripwire"):
        torchbed.load(tmp_path / "shared.ckpt")
    trust = "trusted_targets=[torchbed,torch.optim,parts]"
    assert type(torchbed.load(tmp_path / "shared.ckpt", overrides=[trust])).__name__ == "Tripwire"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.net.dropuot=0"], "model.net.dropout"),
        (["model.net.hidden_sizes=[8]"], "doesn't fit"),
        (["model.net.dropout=0,1"], "several values"),
        (["ckpt_path=other"], "for eval.py"),
        ({"model.net.dropout": 0}, "command line"),
    ],
)
def test_a_bad_override(trained, overrides, words):
    with pytest.raises(UsageError, match=words):
        torchbed.load(trained, overrides=overrides)


def test_loading_leaves_the_callers_own_hydra_alone(trained, tmp_path):
    (tmp_path / "own.yaml").write_text("value: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        assert torchbed.load(trained).spec["num_classes"] == 10
        assert hydra.compose("own").value == 1 and str(hydra.version.getbase()) == "1.2"


def test_a_run_reads_as_pandas_does_and_needs_no_torch(shell, trained):
    run = torchbed.Run(trained)
    expected = pandas.read_csv(trained / "metrics.csv")
    pandas.testing.assert_frame_equal(pandas.DataFrame(run.metrics), expected, check_like=True)
    assert run.config == checkpoint_of(trained)["config"] and run.result == result_of(trained)
    script = (
        "import sys; sys.modules['torch'] = sys.modules['hydra'] = None; import torchbed;"
        "run = torchbed.Run(sys.argv[1]);"
        "print(len(run.metrics), run.result['seed'], *run.checkpoints)"
    )
    output = shell.python("-c", script, trained).succeeds()
    assert output.startswith(f"{len(expected)} 0 best epoch_000-step_000020")


def test_a_cut_off_row_is_left_out_and_damage_is_named(trained, tmp_path):
    run = torchbed.Run(shutil.copytree(trained, tmp_path / "run"))
    rows, path = run.metrics, run.folder / "metrics.csv"
    text = path.read_text()
    path.write_text(text.replace("\n", "\r\n") + "61,2,0.1", encoding="utf-8-sig", newline="")
    assert run.metrics == rows
    for damaged in (text.replace(",", ";"), text.replace("\n20,", "\n20,,")):
        path.write_text(damaged)
        with pytest.raises(UsageError, match=r"metrics\.csv, line [12]"):
            len(run.metrics)
    with pytest.raises(UsageError, match=f"not a run's folder. Did you mean {run.folder}"):
        torchbed.Run(tmp_path)


def test_a_failed_allocation_is_not_blamed_on_the_checkpoint(shell):
    torch.save({"format_version": 1, "weight": torch.zeros(2**26)}, shell.folder / "large.ckpt")
    script = """
import resource, psutil
from torchbed.engine import checkpoints
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**27] * 2)
checkpoints.read("large.ckpt")
"""
    error = shell.python("-c", script).exits(1).splitlines()[-1]
    assert "Could not load large.ckpt" in error and "memory" in error
