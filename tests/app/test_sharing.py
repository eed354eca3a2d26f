"""A received run writes nothing elsewhere, and a shared one gives no secret away."""

import json
import os
import re
import shlex
import shutil
import signal
import urllib.parse
import warnings
from unittest import mock

import pytest
import torch
import yaml
from harness import (
    assert_same_run,
    checkpoint_of,
    contents_of,
    copy_project,
    curves_of,
    logs_in,
    report_rows,
    result_of,
)
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from parts import Toy, Tripwire, points, trainer

import torchbed
from torchbed.app import masking
from torchbed.app.compare import differences
from torchbed.app.yaml_source import read_yaml
from torchbed.engine import Callback, Data
from torchbed.loggers.csv import CSVLogger
from torchbed.utils import limits
from torchbed.utils.errors import UsageError
from torchbed.utils.text import redact

MORE = ("ckpt_path=run", "trainer.max_epochs=4")


@pytest.fixture
def run(shell, trained):
    return shutil.copytree(trained, shell.folder / "run")


@pytest.fixture
def outside(shell):
    (folder := shell.folder / "outside").mkdir()
    (folder / "precious").write_bytes(b"mine" * 25_000)
    (folder / ".precious.partial").write_bytes(b"mine")
    return folder


def steps_of(run):
    return [step for step, _ in curves_of(run)["val/acc"]]


def test_links_in_place_of_files_are_replaced(shell, run, outside):
    (events,) = run.glob("tensorboard/*")
    written = ("train.log", "metrics.csv", "provenance.json", "keys.yaml", "trace.json")
    for path in (events, *(run / name for name in written)):
        path.unlink(missing_ok=True)
        path.symlink_to(outside / "precious")
    for name in (".lock", ".hydra/config.yaml", "checkpoints/epoch_003-step_000080.ckpt"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(outside / "new")
    before = contents_of(outside)
    output = shell.train(*MORE, "trainer.profile=trace").succeeds()
    assert contents_of(outside) == before and "train.log was a link" in output
    assert not [path for path in run.rglob("*") if path.is_symlink()]
    assert b"minemine" not in (run / "train.log").read_bytes()


@pytest.mark.parametrize("how", ["folders", "files", "hard links"])
def test_a_run_made_of_links_continues_and_leaves_their_targets(shell, trained, outside, how):
    source, run = shutil.copytree(trained, outside / "run"), shell.folder / "run"
    (source / "checkpoints/.other.partial").touch()
    if how == "folders":
        run.mkdir()
        for path in source.iterdir():
            (run / path.name).symlink_to(path)
    else:
        shutil.copytree(source, run, copy_function=os.symlink if how == "files" else os.link)
    before = contents_of(outside)
    shell.train(*MORE).succeeds()
    assert contents_of(outside) == before and result_of(run)["global_step"] == 80
    assert steps_of(run) == [20, 40, 60, 80] and len(torchbed.Run(run).checkpoints) == 6


def test_a_branch_copies_no_private_file_that_a_link_names(shell, run, outside):
    (outside / "private").write_text('{"epoch": "minemine"}')
    (outside / "table").write_text("epoch\nminemine\n")
    links = {"provenance.json": "private", "metrics.csv": "table"}
    links |= {path.relative_to(run): "precious" for path in run.glob("tensorboard/*")}
    for name, target in links.items():
        (run / name).unlink()
        (run / name).symlink_to(outside / target)
    shell.train(*MORE, "hydra.run.dir=branch").succeeds()
    shell.train(*MORE).succeeds()
    written = contents_of(run) | contents_of(shell.folder / "branch")
    assert not [path for path, x in written.items() if b"minemine" in x and path.suffix != ".py"]


def test_a_script_follows_no_link_either(tmp_path, outside):
    class Writer(Callback):
        def on_epoch_end(self, context):
            context.log("notes/first", "text")

    (tmp_path / "run/media").mkdir(parents=True)
    for name in ("checkpoints", "media/notes"):
        (tmp_path / "run" / name).symlink_to(outside)
    before, options = contents_of(outside), {"callbacks": [Writer()], "loggers": [CSVLogger()]}
    trainer().fit(Toy(), Data(points()), folder=tmp_path / "run", **options)
    assert contents_of(outside) == before and len(list(tmp_path.glob("run/media/*/*/*"))) == 2


@pytest.mark.slow
def test_a_received_sweep_follows_no_link(shell, outside):
    pytest.importorskip("optuna")
    search = ("-m", "hparams_search=optuna", "trainer.max_epochs=1", "hydra.sweep.dir=sweep")
    shell.train(*search, "hydra.sweeper.n_trials=2").succeeds()
    (shell.folder / "sweep").rename(outside / "sweep")
    (outside / "sweep/.control").mkdir()
    (shell.folder / "sweep").mkdir()
    for path in (outside / "sweep").iterdir():
        (shell.folder / "sweep" / path.name).symlink_to(path)
    before = contents_of(outside)
    shell.train(*search, "hydra.sweeper.n_trials=3").succeeds()
    assert logs_in(shell.folder / "sweep").count("Starting in") == 1
    assert contents_of(outside) == before


def planted(trained, folder, key, value):
    checkpoint = checkpoint_of(trained)
    *parents, name = key.split(".")
    node = checkpoint["config"]
    for parent in parents:
        node = node.setdefault(parent, {})
    node[name] = value
    torch.save(checkpoint, folder / "shared.ckpt")
    return folder / "shared.ckpt"


CALTECH = {"_target_": "torchvision.datasets.Caltech101", "root": "made"}
MLFLOW = "torchbed.extras.mlflow.logger.MLflowLogger"
PREPARE = {
    "_target_": "torchbed.data.downloaded.MNIST.prepare",
    "_args_": [{"_target_": "torchbed.data.downloaded.MNIST", "root": "made"}],
}


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model.metrics.f1", CALTECH, "is no Module"),
        (
            "model.metrics.f1",
            {"_target_": "torch.nn.Sequential", "_args_": [CALTECH]},
            "is no Module",
        ),
        ("model.net", CALTECH, "is no Module"),
        ("model.optimizer", {"_target_": "torch.nn.Linear"}, "is no Optimizer"),
        ("model", CALTECH, "is no Task"),
        ("trainer", {"_target_": "torchbed.loggers.csv.CSVLogger"}, "is no Trainer"),
        ("test", CALTECH, "is no plain value"),
        ("model.label_smoothing", CALTECH, "made/caltech101 does not exist"),
        ("model.lr_scale", {"_target_": CALTECH["_target_"], "_args_": ["made"]}, "not exist"),
        ("model.lr_scale", PREPARE, "MNIST.prepare, which trusted_targets"),
    ],
)
def test_a_stored_target_makes_no_folder(trained, tmp_path, monkeypatch, key, value, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=words):
        torchbed.load(planted(trained, tmp_path, key, value))
    assert os.listdir() == ["shared.ckpt"]


def test_a_download_is_forbidden_by_position_too(shell, trained):
    data = {"_target_": "torchbed.data.downloaded.MNIST", "_args_": ["made", True]}
    shared = planted(trained, shell.folder, "data", data)
    shell.eval(f"ckpt_path={shared}").is_refused("data.download is false")
    assert not (shell.folder / "made").exists()


PROVENANCE = {"_target_": "torchbed.callbacks.provenance.Provenance"}


@pytest.mark.parametrize(
    ("node", "typed"),
    [
        ({"include": ["LICENSE"]}, []),
        ({"_args_": [True, ["LICENSE"]]}, []),
        ({"max_megabytes": 0.001}, []),
        ({}, ["callbacks.provenance.include=[LICENSE]"]),
    ],
)
def test_only_the_user_chooses_which_files_are_copied(shell, trained, node, typed):
    shared = planted(trained, shell.folder, "callbacks.provenance", PROVENANCE | node)
    output = shell.train(f"ckpt_path={shared}", *typed, "hydra.run.dir=run").succeeds()
    assert (shell.folder / "run/code/LICENSE").exists() == bool(typed)
    assert ("is not taken" in output) != bool(typed) and "at its limit" not in output


@pytest.mark.slow
def test_a_trackers_address_is_dropped_by_position_too(shell, trained):
    pytest.importorskip("mlflow")
    logger = {"_target_": MLFLOW, "_args_": [f"sqlite:///{shell.folder}/made/mlflow.db"]}
    output = shell.train(
        f"ckpt_path={planted(trained, shell.folder, 'logger.x', logger)}"
    ).succeeds()
    assert "logger.x.tracking_uri is not taken" in output
    assert not (shell.folder / "made").exists() and (shell.folder / "logs/mlflow.db").exists()


@pytest.mark.slow
def test_the_refusal_says_how_to_trust_a_library_once(shell):
    copy_project(shell.folder)
    net = ("model.net._target_=timm.create_model", "model.net.model_name=test_resnet")
    options = ("model=classifier", *net, "model.net.in_chans=1", "trainer.max_steps=1")
    shell.python("train.py", *options, "hydra.run.dir=run", PYTHONPATH="src").succeeds()
    conf = shell.folder / "conf/train.yaml"
    refused = shell.python("eval.py", "ckpt_path=run", PYTHONPATH="src")
    refused.is_refused("timm.create_model", f"trusted_targets in {conf}")
    conf.write_text(conf.read_text() + "  - timm.create_model\n")
    assert "test/acc" in shell.python("eval.py", "ckpt_path=run", PYTHONPATH="src").succeeds()


TOKEN = "made-u" + "p-7f3a91c2e5d84b60"  # in two parts, or the snapshot would warn of this file
KEY = "data.train.api_token"
PRIVATE = (
    *("data=custom", "data.train._target_=test_sharing.private_points", "seed=0"),
    *("model._target_=parts.Tripwire", "trusted_targets=[torchbed,torch,parts,test_sharing]"),
    *("trainer.max_epochs=3", "data.test._target_=parts.points", KEY + "=${oc.env:DEMO_TOKEN}"),
)


def private_points(api_token):
    if api_token != TOKEN:
        raise PermissionError(f"The server refuses {api_token}")
    return points()


def leaks(shell, secret=TOKEN):
    files = {**contents_of(shell.folder), **contents_of(shell.logs)}
    # The snapshot has this very file, unless it takes it for one with a secret.
    return [path for path, x in files.items() if secret.encode() in x and "code" not in path.parts]


def test_a_secret_is_stored_nowhere_and_the_run_goes_on(shell):
    command = shell.train(*PRIVATE, "hydra.run.dir=run", DEMO_TOKEN=TOKEN, TRIP="train:2:0:listen")
    os.kill(command.await_file(shell.folder / "tripped").pid, signal.SIGTERM)
    printed = shlex.split(command.exits(143).splitlines()[-1])[2:]
    for name in ("repeated", "literal"):
        shutil.copytree(shell.folder / "run", shell.folder / name)

    shell.train(*printed[:-1], DEMO_TOKEN=TOKEN).is_refused(KEY, printed[-1])
    shell.train(*printed, DEMO_TOKEN=TOKEN).succeeds()
    shell.train(*PRIVATE, "hydra.run.dir=repeated", DEMO_TOKEN=TOKEN).succeeds()
    shell.train("ckpt_path=literal", printed[1], f"{KEY}={TOKEN}").succeeds()
    for name in ("repeated", "literal"):
        assert_same_run(shell.folder / "run", shell.folder / name)
        assert "changes" not in torchbed.Run(shell.folder / name).config
    assert torchbed.load(shell.folder / "run", overrides=printed[1:2]).spec["num_classes"] == 3
    assert not leaks(shell)


@pytest.mark.slow
def test_a_secret_reaches_no_tracker_no_search_and_no_error(shell):
    pytest.importorskip("mlflow")
    search = ("-m", "hparams_search=optuna", "hydra.sweeper.n_trials=1", "hydra.sweep.dir=sweep")
    options = ("logger=[default,mlflow]", "trainer=ddp_sim", "hydra.verbose=torchbed")
    shell.train(*PRIVATE, *search, *options, DEMO_TOKEN=TOKEN).succeeds()
    shell.train("--config-dir", "sweep", "experiment=best", DEMO_TOKEN=TOKEN).succeeds()
    output = shell.train(*PRIVATE, "hydra.run.dir=bad", DEMO_TOKEN=f"old-{TOKEN}").exits(1)
    assert "refuses <secret:DEMO_TOKEN>" in output and not leaks(shell)
    assert "refuses <secret:DEMO_TOKEN>" in result_of(shell.folder / "bad")["error"]


class Telling(Data):
    def __init__(self, api_token):
        super().__init__()
        self.api_token = api_token

    def setup(self, trained_on=None):
        warnings.warn(f"{self.api_token} expires soon", stacklevel=1)
        self.train = points()
        return {"input_shape": [4], "num_classes": 3, "source": f"//host?t={self.api_token}"}


def test_a_secret_in_a_warning_is_masked_and_one_in_the_spec_is_named(shell):
    data = ("~data", "+data._target_=test_sharing.Telling", "+data.api_token=${oc.env:DEMO_TOKEN}")
    options = (*data, "trainer.max_steps=1", "callbacks=none", "optimized_metric=null")
    output = shell.train(*options, DEMO_TOKEN=TOKEN).succeeds()
    assert "<secret:DEMO_TOKEN> expires soon" in output and TOKEN not in output
    assert "spec holds <secret:DEMO_TOKEN>" in output


class WithCriterion(Tripwire):
    def __init__(self, criterion, **others):
        super().__init__(**others)


@pytest.mark.slow
def test_the_printed_command_trusts_a_function_and_finds_the_trackers_store(shell):
    mlflow = pytest.importorskip("mlflow")
    options = (*PRIVATE, "logger=mlflow", "paths.log_dir=big", "hydra.run.dir=run")
    loss = "+model.criterion={_target_:torch.nn.functional.cross_entropy,_partial_:true}"
    options += ("model._target_=test_sharing.WithCriterion", loss)
    command = shell.train(*options, DEMO_TOKEN=TOKEN, TRIP="train:2:0:listen")
    os.kill(command.await_file(shell.folder / "tripped").pid, signal.SIGTERM)
    printed = shlex.split(command.exits(143).splitlines()[-1])[2:]
    output = shell.train(*printed, DEMO_TOKEN=TOKEN).succeeds()
    assert output.count("Warning") == output.count("are in the training too") == 1
    client = mlflow.MlflowClient(f"sqlite:///{shell.folder}/big/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("train").experiment_id])
    assert run.info.status == "FINISHED"

    elsewhere = [each for each in printed if not each.startswith("paths.log_dir")]
    output = shell.train(*elsewhere, "trainer.max_epochs=4", DEMO_TOKEN=TOKEN).succeeds()
    assert "a new MLflow run begins" in output


def masked(written):
    config = OmegaConf.to_container(OmegaConf.create(written), resolve=True)
    masking.mask_secrets(config, written)
    assert masking.revealed(config) == OmegaConf.to_container(
        OmegaConf.create(written), resolve=True
    )
    return config


@pytest.mark.parametrize(
    ("written", "variable", "is_secret"),
    [
        ({"api_token": "${oc.env:X}"}, "X", True),
        ({"apiKey": "${oc.env:X}"}, "X", True),
        ({"login": "${oc.env:HF_TOKEN}"}, "HF_TOKEN", True),
        ({"key": "${oc.decode:${oc.env:X}}"}, "X", True),
        ({"credentials": {"value": "${oc.env:X}"}}, "X", True),
        ({"mine": "${oc.env:X}", "a": {"password": "${mine}"}, "b": "${a}"}, "X", True),
        ({"headers": ["Bearer ${oc.env:WANDB_API_KEY}"]}, "WANDB_API_KEY", True),
        ({"url": "postgresql://me:${oc.env:X}@host/set"}, "X", True),
        ({"conn": "host=db password=${oc.env:X}"}, "X", True),
        ({"conn": "${oc.env:PGPASSWORD}"}, "PGPASSWORD", True),
        ({"url": "https://host/set?token=${oc.env:X}"}, "X", True),
        ({"db_pass": "${oc.env:X}"}, "X", True),
        ({"conn": "${oc.env:DB_PWD}"}, "DB_PWD", True),
        ({"low_pass": "${oc.env:CUTOFF}"}, "CUTOFF", False),
        ({"cutoff": "${oc.env:HIGH_PASS}"}, "HIGH_PASS", False),
        ({"pad_token": "${oc.env:PAD_TOKEN}"}, "PAD_TOKEN", False),
        ({"eos_token": "${oc.env:TOKEN}"}, "TOKEN", False),
        ({"max_tokens": "${oc.env:X}", "tokenizer": "${oc.env:X}"}, "X", False),
        ({"token_file": "${oc.env:X}", "root": "${oc.env:X}/images"}, "X", False),
    ],
)
def test_what_counts_as_a_secret(monkeypatch, written, variable, is_secret):
    monkeypatch.setenv(variable, TOKEN)
    assert (TOKEN not in yaml.safe_dump(masking.stored_form(masked(written)))) == is_secret


@given(st.text("a'\"\\\n é%", min_size=1, max_size=4))
def test_a_secret_is_masked_however_a_message_quotes_it(start):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_SECRET", start + TOKEN)
        masks = masking.masks_of(masked({"conn": "${oc.env:MY_SECRET}"}))
    secret = start + TOKEN
    messages = [repr(secret), repr(f'"{secret}"'), repr(ValueError(repr(secret))), ascii(secret)]
    messages += [json.dumps(secret), urllib.parse.quote(secret, safe="")]
    assert not [message for message in messages if TOKEN in redact(message, masks)]


@pytest.mark.parametrize(
    ("value", "is_secret"),
    [
        ("host=db user=me password={}", True),
        ("Server=db;Uid=me;Pwd={};", True),
        ("jdbc:postgresql://db/x?user=me&password={}", True),
        ("AccountName=a;AccountKey={}==", True),
        ("https://{}@host/x.git", True),
        ("host=db user={}", False),
        ("datasets/{}/train.parquet", False),
    ],
)
def test_a_variable_that_holds_a_whole_connection_string(monkeypatch, value, is_secret):
    monkeypatch.setenv("X", value.format(TOKEN))
    written = {"s3_key" if "/train" in value else "conn": "${oc.env:X}"}
    assert (TOKEN not in str(masked(written))) == is_secret


@given(st.lists(st.sampled_from(["test", "db", "P@ssw0rd", "a/9#x", "$ecret1", TOKEN]), min_size=1))
def test_each_url_keeps_its_own_password_and_hides_nothing_else(passwords):
    urls = {f"url{n}": "db://db:" + f"{each}@host/test" for n, each in enumerate(passwords)}
    urls["plain"] = "http://host:80/a@b"
    with mock.patch.dict(os.environ):
        config = masked({key: masking.move_url_passwords(url) for key, url in urls.items()})
    assert masking.revealed(config) == urls and config.pop("plain") == urls.pop("plain")
    assert all(re.fullmatch(r"db://db:<secret:\w+>@host/test", url) for url in config.values())
    masks = masking.masks_of(config)
    assert {key: redact(url, masks) for key, url in urls.items()} == config
    assert redact("test/loss", masks) == "test/loss"


def points_at(url):
    assert url == f"db://me:{TOKEN}@host/set?ssl=1"
    return points()


@pytest.mark.parametrize("where", ["typed", "in a file"])
def test_a_urls_password_is_stored_nowhere(shell, tmp_path_factory, where):
    url, folder = f"db://me:{TOKEN}@host/set?ssl=1", tmp_path_factory.mktemp("conf")
    (folder / "experiment").mkdir()
    (folder / "experiment/it.yaml").write_text(f"data: {{train: {{url: '{url}'}}}}")
    given = f"data.train.url={url}" if where == "typed" else "experiment=it"
    data = ("data=custom", "data.train._target_=test_sharing.points_at", given)
    sweep = ("--config-dir", folder, "-m", *data, "trainer.max_epochs=1", "hydra.sweep.dir=sweep")
    shell.train(*sweep).succeeds()
    assert "finished already" in shell.train(*sweep).succeeds()
    (job,) = [path.parent for path in shell.folder.glob("sweep/*/result.json")]
    stored = torchbed.Run(job).config["data"]["train"]["url"]
    assert stored == "db://me:<secret:PASSWORD_ME_HOST>@host/set?ssl=1"
    assert not leaks(shell) and TOKEN[-6:] not in job.name


def test_a_plain_key_is_a_secret_only_if_it_looks_like_one(monkeypatch):
    monkeypatch.setenv("X", "resnet50")
    written = {"model_key": "${oc.env:X}"}
    assert masked(written) == {"model_key": "resnet50"}
    assert masked({"api_key": "${oc.env:X}"}) == {"api_key": "<secret:X>"}


def test_a_run_that_stored_its_secret_stays_the_same_experiment(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("X", TOKEN)
    root = {"_target_": "torchbed.app.experiment.Experiment"}
    written = {"token": "${oc.env:X}", "url": "https://me:${oc.env:X}@host/first"}
    then, now = masking.revealed(masked(written)), masked(written)
    assert not differences({**root, "data": then}, {**root, "data": now})
    other = masked({**written, "url": "https://me:${oc.env:X}@host/second"})
    assert list(differences({**root, "data": now}, {**root, "data": other})) == ["data.url"]

    for seed, token in enumerate([TOKEN, str(now["token"])]):
        (folder := tmp_path / str(seed)).mkdir()
        config = {**torchbed.Run(trained).config, "seed": seed}
        config["data"]["token"] = token
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        shutil.copy(trained / "result.json", folder)
    assert [len(row.finished) for row in report_rows(tmp_path)] == [2]


def test_a_setting_that_a_release_masked_does_not_pool_later_runs(trained, tmp_path):
    for number, cutoff in enumerate(["<secret:CUTOFF>", "30", "40"]):
        (folder := tmp_path / str(number)).mkdir()
        config = {**torchbed.Run(trained).config, "seed": number}
        config["data"]["low_pass"] = cutoff
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        shutil.copy(trained / "result.json", folder)
    assert len(report_rows(tmp_path)) == 3


def doubled(line):
    return "a0: &a0 {x: 1}\n" + "".join(line.format(n + 1, n) + "\n" for n in range(25))


BOMBS = {
    "aliases": doubled("a{0}: &a{0} [*a{1}, *a{1}]"),
    "merges": doubled("a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}"),
    "a long text": f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]\n",
    "a circle": "a: &a [*a]\n",
    "brackets": f"a: {'[' * 100_000}{']' * 100_000}\n",
    "deep aliases": "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
    "a number": f"a: 1{':1' * 100_000}\n",
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_config_past_the_limits_is_refused(trained, tmp_path, caplog, bomb):
    shutil.copy(trained / "result.json", tmp_path)
    (tmp_path / "checkpoints").symlink_to(trained / "checkpoints")
    (path := tmp_path / "config.yaml").write_text(
        (trained / "config.yaml").read_text() + BOMBS[bomb]
    )
    for read in (read_yaml, lambda _: torchbed.load(tmp_path)):
        with pytest.raises(limits.TooLarge, match=r"config\.yaml"):
            read(path)
    assert len(report_rows(tmp_path, trained)) == 1 and "past the limit" in caplog.text


def test_the_commands_refuse_what_is_past_the_limits(shell, trained, run):
    doubling = [1]
    for _ in range(25):
        doubling = [doubling, doubling]
    shared = planted(trained, shell.folder, "data.mean", doubling)
    shell.eval(f"ckpt_path={shared}").is_refused("shared.ckpt", "100,000 values")
    shell.train(f"tags={'[' * 5000}{']' * 5000}").is_refused("32 deep")
    (run / "result.json").write_text("[" * 100_000)
    shell.train(*MORE).is_refused("result.json is damaged")


def depth_of(value):
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9), st.integers(0, 9)), max_size=5))
def test_the_scan_counts_what_the_aliases_stand_for(tmp_path_factory, steps):
    made = [[0]]
    for depth, first, second in steps:
        value = [made[first % len(made)], made[second % len(made)]]
        for _ in range(depth):
            value = [value]
        made.append(value)
    (path := tmp_path_factory.getbasetemp() / "scan.yaml").write_text(yaml.safe_dump(made))
    try:
        is_read = bool(limits.load_yaml(path))
    except limits.TooLarge:
        is_read = False
    assert is_read == (depth_of(json.loads(json.dumps(made))) <= limits.MAX_DEPTH)


@pytest.mark.parametrize("written", ["12:00", "1:00:00:00"])
def test_a_time_that_yaml_misreads_is_refused(tmp_path, written):
    (path := tmp_path / "short.yaml").write_text(f"trainer:\n  max_time: {written}\n")
    with pytest.raises(UsageError, match=f"line 2: {written} is ambiguous"):
        read_yaml(path)


def test_hours_minutes_and_seconds_need_no_quotes(tmp_path):
    (path := tmp_path / "long.yaml").write_text("max_time: 12:00:00\n")
    assert trainer(**read_yaml(path)).max_seconds == 12 * 3600
    with pytest.raises(UsageError, match="ambiguous"):
        trainer(max_time="12:00")
