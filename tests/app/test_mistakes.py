"""Each mistake fails early, briefly, and with its remedy."""

import pytest
from harness import ROOT, result_of

from torchbed import Run
from torchbed.utils.errors import suggest_key
from torchbed.utils.nested import flatten

CUSTOM = "data=custom data.train._target_=parts.points"
LINEAR = "model=classifier model.net._target_=torch.nn.Linear"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("trainer.max_epoch=3", ["trainer.max_epoch=3", "trainer.max_epochs?"]),
        ("+trainer.max_epoch=3", ["trainer.max_epoch=3", "trainer.max_epochs?"]),
        ("+sede=3", ["sede=3", "seed?"]),
        ("lr=0.1", ["model.optimizer.lr?"]),
        ("+lr=0.1", ["model.optimizer.lr?"]),
        ("modle=cnn", ["model?"]),
        ("+paths.logdir=x", ["paths.log_dir?"]),
        ("+data.batchsize=3", ["data.batchsize=3", "data.batch_size?"]),
        ("+model.net.dropuot=0.1", ["model.net.dropout?"]),
        ("+model.optimizer.momentum=0.9", ["model.optimizer.momentum=0.9"]),
        ("+callbacks.early_stoping.patience=3", ["early_stopping?"]),
        ("~callbacks.early_stoping", ["early_stopping"]),
        ("~sede", ["~sede", "seed?"]),
        ("seed=range(3)", ["-m"]),
        ("model.net._target_=torchbed.nets.mlp.MLP.foward", ["MLP.forward?"]),
        ("model.net._target_=.mlp", ["no class or function"]),
        ("model=mpl", ["model=mpl", "mlp?"]),
        ("callbacks=[default,emma]", ["ema?"]),
        ("-m model=cnn,1", ["model=1 is not an option", "mlp"]),
        ("seed=1 ~trusted_targets.0", ["~trusted_targets.0", "list"]),
        ("model.optimizer=sgd", ["model/optimizer=sgd"]),
        ("seed=0,1", ["-m"]),
        ("seed", ["key=value"]),
        ("model.net._target_=torchbed.nets.mlp.MPL", ["torchbed.nets.mlp.MLP?"]),
        ("model.net._target_=torchbed.net.mlp.MLP", ["torchbed.nets.mlp.MLP?"]),
        ("+model.metrics.own._target_=fractions.Fraction", ["model.metrics.own", "Metric"]),
        ("model=classifier", ["model.net._target_"]),
        ("trainer.max_epochs=ten", ["trainer.max_epochs=ten", "whole number"]),
        ("trainer.precision=bf16", ["bf16-mixed?"]),
        ("trainer=gpu", ["0 CUDA", "ddp_sim"]),
        ("trainer=ddp", ["0 CUDA", "ddp_sim"]),
        ("seed=-1", ["seed=-1"]),
        ("name=${nope}", ["nope"]),
        ("data.batch_size=0", ["data.batch_size=0", "from 1"]),
        ("data.val_fraction=1.0", ["data.val_fraction=1.0"]),
        ("model.optimizer.lr=fast", ["model.optimizer.lr=fast", "number"]),
        ("model.optimizer.lr=-1", ["model.optimizer.lr=-1"]),
        ("model.optimizer.betas=[2,0.9]", ["Invalid beta", "model.optimizer.betas=[2,0.9]"]),
        ("model.net.hidden_sizes='[16,8]'", ["remove its quotes"]),
        ("model.net.activation='\x1b[31m'", ["activation=\\x1b[31m"]),
        (f"{CUSTOM} data.train.seed='\\${{x}}'", ["data.train.seed", "escaped ${"]),
        (f"{CUSTOM} data.label_key=lable", ["data.label_key", "no lable"]),
        ("model.net.dropout=2", ["model.net.dropout=2"]),
        ("model.net.hidden_sizes=64", ["model.net.hidden_sizes=64", "list"]),
        ("model.net.activation=rleu", ["relu?"]),
        ("callbacks.model_checkpoint.mode=maximum", ["mode=maximum", "max?"]),
        ("callbacks.early_stopping.monitor=val/acuracy", ["early_stopping.monitor", "val/acc?"]),
        ("callbacks.model_checkpoint.monitor=val_loss", ["val_loss", "val/loss?"]),
        ("callbacks.model_checkpoint.monitor=train/los", ["train/los", "train/loss?"]),
        ("model/scheduler=plateau model.scheduler_monitor=val/acc", ["model.scheduler.mode=max"]),
        ("optimized_metric=val/accc", ["optimized_metric=val/accc", "val/acc?"]),
        ("optimized_metric=test/acc", ["optimized_metric=test/acc"]),
        ("optimized_metric=val/acc data.val_fraction=0", ["no validation"]),
        (
            "callbacks=[default,freeze] callbacks.freeze.patterns=[net.haed]",
            ["net.haed", "net.head?"],
        ),
        ("ckpt_path=nowhere", ["ckpt_path=", "nowhere"]),
        ("weights_path=nowhere", ["weights_path=", "nowhere"]),
        ("data=custom", ["data.train._target_"]),
        ("data=mnist data.download=false", ["train-images-idx3-ubyte.gz", "data/MNIST/raw"]),
        ("data=custom data.train=parts.points", ["data.train._target_=parts.points?"]),
        ("experiment=fashion_mlp model/scheduler=none", ["model.scheduler=", "or null"]),
        (f"{CUSTOM} data.train.size=0", ["data.train is empty"]),
        (f"{CUSTOM} data.train.sise=9", ["data.train.size?"]),
        (f"{CUSTOM} model=cnn", ["model.net", "[4]"]),
        (f"{CUSTOM} {LINEAR} model.net.in_features=5 model.net.out_features=3", ["(4,)"]),
        (f"{CUSTOM} {LINEAR} model.net.in_features=4 model.net.out_features=2", ["3 classes"]),
        (f"{CUSTOM} {LINEAR} model.net.in_features=4", ["out_features"]),
        ("model=classifier model.net._target_=parts.huge_net", ["accumulate_grad_batches"]),
    ],
)
def test_a_mistake(shell, typed, words):
    shell.train(*typed.split()).is_refused(*words)
    assert not list(shell.folder.rglob("*.ckpt"))


def test_a_mistake_leaves_its_folder_free(shell):
    shell.train("optimized_metric=val/accc", "hydra.run.dir=run").is_refused()
    assert not (shell.folder / "run").exists()


def test_the_users_own_error_keeps_its_traceback(shell):
    output = shell.train("model=classifier", "model.net._target_=parts.broken_net").exits(1)
    assert "in broken_net" in output and "ValueError: the user's own bug" in output
    assert "Traceback" in shell.train("+sede=3", HYDRA_FULL_ERROR="1").exits(1)


def test_a_forks_own_classes_are_checked_from_their_hints(shell):
    (shell.folder / "mine.py").write_text(
        "from typing import Literal\nfrom torch import nn\n"
        "def net(kind: Literal['wide', 'deep'] = 'wide', width: int = 3): return nn.Flatten()\n"
    )
    own = ("model=classifier", "model.net._target_=mine.net")
    shell.train(*own, "model.net.kind=depe").is_refused("model.net.kind=depe", "deep?")
    shell.train(*own, "model.net.width=1.5").is_refused("model.net.width=1.5", "whole number")


def experiment(shell, content):
    (shell.folder / "mine/experiment").mkdir(parents=True, exist_ok=True)
    (shell.folder / "mine/experiment/it.yaml").write_bytes(content)
    return shell.train("--config-dir", "mine", "experiment=it", "hydra.run.dir=run")


@pytest.mark.parametrize("header", ["# @package _global_\n", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_saved_on_windows_or_without_its_header(shell, header, encoding):
    text = f"{header}# café\nsteps: 3\ntrainer:\n  max_steps: ${{steps}}\n".replace("\n", "\r\n")
    experiment(shell, text.encode(encoding)).succeeds()
    assert result_of(shell.folder / "run")["global_step"] == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"seed: 1\ntrainer:\n\tmax_steps: 3\n", ["it.yaml, line 3"]),
        (b"seed: 1\nseed: 2\n", ["it.yaml, line 2", "duplicate"]),
        (b"trainer:\n  max_epoch: 3\n", ["trainer.max_epochs?"]),
        (b"data:\n  batch_size: '8'\n", ["data.batch_size=8", "quotes"]),
        (b"name: caf\xe9\n", ["it.yaml", "UTF-8"]),
    ],
)
def test_a_bad_experiment_file(shell, content, words):
    experiment(shell, content).is_refused(*words)
    if "it.yaml" in words[0]:
        shell.train("--config-dir", "mine", "experiment=it", "--cfg", "job").is_refused(*words)


def test_a_config_is_printed_whatever_the_locale(shell):
    (shell.folder / "mine/experiment").mkdir(parents=True)
    (shell.folder / "mine/experiment/it.yaml").write_text("name: café\n", encoding="utf-8")
    options = ("--config-dir", "mine", "experiment=it", "--cfg", "job")
    command = shell.python(ROOT / "train.py", *options, PYTHONIOENCODING="ascii")
    assert r"name: caf\xe9" in command.succeeds()


@pytest.mark.parametrize("extra", ["mlflow", "wandb"])
def test_a_missing_packages_gives_the_install_command(shell, extra):
    (shell.folder / "start.py").write_text(
        f"import sys; sys.modules['{extra}'] = None\nfrom torchbed.app.cli import train; train()"
    )
    shell.python("start.py", f"logger={extra}").is_refused(f"pip install -e '.[{extra}]'")


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("trainer.num_nodes", None),
        ("model.scheduler.patience", None),
        ("model.net.input_size", None),
        ("callbacks.model_checkpoint.every_n_epochs", None),
        ("data.data_dir", "paths.data_dir"),
        ("trainer.batch_size", "data.batch_size"),
        ("model.optimiser.lr", "model.optimizer.lr"),
    ],
)
def test_a_key_is_suggested_only_for_a_typo(trained, key, meant):
    advice = suggest_key(key, flatten(Run(trained).config))
    assert advice == f"Did you mean {meant}?" if meant else "Did you mean" not in advice
