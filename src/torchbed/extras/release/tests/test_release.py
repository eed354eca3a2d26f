"""`eval.py mode=release`."""

import getpass
import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    ROOT,
    Shell,
    assert_identical,
    checkpoint_of,
    contents_of,
    need_extra,
    result_of,
    rows_of,
)
from hypothesis import given
from hypothesis import strategies as st
from released import unpack
from safetensors.torch import load_file

import torchbed
from torchbed.data.custom import Custom
from torchbed.engine import Callback, UsageError, checkpoints
from torchbed.extras.release import checkpoint_format, identity
from torchbed.extras.release.anonymous import Anonymizer

RELEASE = ("mode=release", "hydra.run.dir=out")
SECRET, TYPED_SECRET = "s3cr3t-of-alice", "typed-t0ken"


class Points(torch.utils.data.TensorDataset):
    """A user's set, which reads a file and takes secrets."""

    def __init__(self, file, url=None, api_token=None):
        assert SECRET in url and api_token == TYPED_SECRET
        table = torch.from_numpy(np.load(file))
        super().__init__(table[:, :2].float(), (table[:, 0] > table[:, 1]).long())
        self.patient = [f"patient-{index // 3}" for index in range(len(table))]


class Noted(Custom):
    def setup(self, trained_on):
        return super().setup(trained_on) | {"cache": f"{Path.cwd()}/cache/x", "sizes": {1: (2, 3)}}


TRUSTED = "trusted_targets=[torchbed,torch.optim,test_release]"
URL = "data.train.url=postgresql://alice:${oc.env:DB_PASSWORD}@db.lab.example/points"


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    """The project of a user called alice, with a run and its release."""
    home = tmp_path_factory.mktemp("machine") / "home/alice"
    (home / "project").mkdir(parents=True)
    (home / "my sets").mkdir()
    np.save(home / "my sets/points.npy", np.random.default_rng(0).normal(size=(150, 2)))
    data = ("data=custom", "data._target_=test_release.Noted", "data.group=patient", URL)
    data += ("data.train._target_=test_release.Points", f"data.train.api_token={TYPED_SECRET}")
    data += (f"data.train.file={home}/my sets/points.npy", "name=alice_try", "tags=[alice]")
    run = (
        "callbacks=[default,ema]",
        "trainer.max_epochs=4",
        "seed=0",
        "hydra.run.dir=run",
        TRUSTED,
    )
    env = {"DB_PASSWORD": SECRET, "LOGNAME": "alice"}
    with Shell(home / "project") as shell:
        shell.train(*data, *run, **env).succeeds()
        before = contents_of(shell.folder / "run")
        shell.eval("ckpt_path=run", *RELEASE, TRUSTED, **env).is_refused(
            "type it again", "DB_PASSWORD"
        )
        output = shell.eval("ckpt_path=run", *RELEASE, TRUSTED, URL, **env).succeeds()
        assert "gives the run's scores" in output and contents_of(shell.folder / "run") == before
    return home / "project"


def test_a_release_holds_nothing_of_its_author(author):
    files = contents_of(author / "out/release")
    assert {path.name for path in files} == {
        *("README.md", "model.safetensors", "config.yaml", "spec.json", "result.json"),
        *("metrics.csv", "curves.png", "best.ckpt"),
    }
    words = [
        "alice",
        SECRET,
        TYPED_SECRET,
        "lab.example",
        "my sets",
        str(ROOT),
        str(author.parents[3]),
    ]
    for path, content in files.items():
        assert not [word for word in words if word.encode() in content], path
        assert len(platform.node()) < 6 or platform.node().encode() not in content
    saved = checkpoints.read(author / "out/release")
    assert "keys" in checkpoint_of(author / "run")["split"] and "keys" not in saved["split"]
    assert saved["spec"]["cache"] == "cache/x" and saved["spec"]["sizes"] == {1: (2, 3)}
    assert "data.train.file=data/points.npy" in files[author / "out/release/README.md"].decode()


def test_a_reader_gets_the_runs_weights_and_scores(author, shell):
    shutil.copytree(author / "out/release", shell.folder / "release")
    best = checkpoint_of(author / "run", "best")["state_dict"]
    assert_identical(load_file(shell.folder / "release/model.safetensors"), best)
    assert_identical(
        dict(torchbed.load(shell.folder / "release", overrides=[TRUSTED]).state_dict()), best
    )

    (shell.folder / "data").mkdir()
    shutil.copy(author.parent / "my sets/points.npy", shell.folder / "data")
    secrets = (f"data.train.url={SECRET}", f"data.train.api_token={TYPED_SECRET}")
    typed = ("ckpt_path=release", "mode=validate", TRUSTED, *secrets, "hydra.run.dir=again")
    assert "Warning" not in shell.eval(*typed).succeeds()
    scores = {k: x for k, x in result_of(author / "run")["metrics"].items() if k.startswith("val/")}
    assert (
        result_of(shell.folder / "again")["metrics"]
        == scores
        == result_of(shell.folder / "release")["metrics"]
    )
    curve = [
        [row["val/loss"] for row in rows_of(x / "metrics.csv")]
        for x in (author / "run", shell.folder / "release")
    ]
    assert curve[0] == curve[1]


@pytest.fixture(scope="module")
def digits(trained, tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("digits")) as shell:
        shell.eval(f"ckpt_path={trained}", *RELEASE).succeeds()
        return shell.folder / "out/release"


def test_a_new_run_starts_from_a_release_as_from_its_run(shell, trained, digits):
    for name, source in (("one", trained), ("other", digits)):
        typed = (f"weights_path={source}", "seed=1", "trainer.max_steps=2", "data.split_seed=1")
        assert "were trained on" in shell.train(*typed, f"hydra.run.dir={name}").succeeds()
    assert_identical(*(checkpoint_of(shell.folder / x)["state_dict"] for x in ("one", "other")))


class Probe(Callback):
    def on_evaluate(self, context):
        context.log("probe", float(context.task.net.head.bias.sum()))


def test_a_score_that_only_a_callback_gives_is_checked_too(shell):
    probe = ("+callbacks.probe._target_=test_release.Probe", "data.val_fraction=0", TRUSTED)
    goal = (
        "optimized_metric=val/probe",
        "callbacks=[model_checkpoint]",
        "callbacks.model_checkpoint.mode=max",
    )
    shell.train(*goal, *probe, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    shell.eval("ckpt_path=run", *RELEASE, TRUSTED).succeeds()
    scores = [
        result_of(shell.folder / x)["metrics"]["val/probe"] for x in ("run", "out", "out/release")
    ]
    assert len(set(scores)) == 1


def test_a_release_is_neither_resumed_nor_overwritten(shell, trained, digits):
    release = shutil.copytree(digits, shell.folder / "out/release")
    before = contents_of(release)
    shell.train(f"ckpt_path={release}").is_refused("weights_path")
    shell.train(f"ckpt_path={release}/checkpoints/best.ckpt").is_refused("weights_path")
    shell.eval(f"ckpt_path={trained}", *RELEASE).is_refused("exists")
    assert contents_of(release) == before


def test_what_would_misstate_the_run_is_refused_and_leaves_no_release(shell, trained):
    run = shutil.copytree(trained, shell.folder / "run")
    shell.eval("ckpt_path=run", *RELEASE, "model.net.dropout=0.5").is_refused("own settings")
    shell.eval("ckpt_path=run", *RELEASE, "data.image_size=4").is_refused("own settings")
    result = result_of(run)
    (run / "result.json").write_text(json.dumps(result | {"status": "interrupted"}))
    shell.eval("ckpt_path=run", *RELEASE).is_refused("hasn't finished")
    result["metrics"]["test/acc"] *= 1.01
    (run / "result.json").write_text(json.dumps(result))
    shell.eval("ckpt_path=run", *RELEASE).is_refused("test/acc was", "nothing was written")
    assert not list(shell.folder.glob("out/*release*"))
    shell.eval("ckpt_path=run", *RELEASE, "release_tolerance=0.02").succeeds()


@pytest.mark.parametrize(
    ("name", "words"), [("model.safetensors", "Download it again"), ("spec.json", "lacks")]
)
def test_a_damaged_release_is_refused(tmp_path, digits, name, words):
    file = shutil.copytree(digits, tmp_path / "release") / name
    file.write_bytes(file.read_bytes()[:-1] + b"x") if "Download" in words else file.unlink()
    with pytest.raises(UsageError, match=words):
        torchbed.load(tmp_path / "release")


def test_tied_sparse_and_other_values_come_back(tmp_path):
    shared, whole = torch.randn(3, 2), torch.arange(6.0)
    weights = {"a": shared, "b": shared.detach(), "t": shared.T, "part": whole[2:], "whole": whole}
    weights |= {
        "graph": torch.eye(3).to_sparse(),
        "half": shared.bfloat16(),
        "empty": torch.empty(0),
    }
    weights["_extra_state"] = {"count": 3, "seen": torch.tensor(True)}
    saved = {"state_dict": weights, "spec": {"mean": torch.ones(2)}, "config": {"seed": 0}}
    checkpoint_format.write(saved | {"epoch": 0, "global_step": 1, "revision": 2}, tmp_path)
    found = checkpoints.read(tmp_path)
    assert_identical({key: found[key] for key in saved}, saved)
    assert "b" not in load_file(tmp_path / "model.safetensors")


FOLDERS = st.lists(
    st.text("abcxyz_é ", min_size=1, max_size=5).map("d{}d".format), min_size=1, max_size=3
)


@given(FOLDERS, FOLDERS)
def test_no_absolute_path_stays_and_different_files_stay_different(first, second):
    paths = ["/".join(["/scratch/alice", *folders, "rows.csv"]) for folders in (first, second)]
    config = {
        "_target_": "torchbed.app.experiment.Experiment",
        "paths": {"data_dir": "/scratch/alice/data"},
    }
    config["data"] = {
        "path": paths[0],
        "more": [{"file": paths[1]}],
        "root": "/scratch/alice/data/set",
    }
    config["changes"] = ["data.path=/scratch/alice/old.csv until step 3"]
    config["model"] = {"classes": ["/m/01g317", "and/or", "/"], "url": "https://example.org/a/b"}
    clean = Anonymizer(config, [], []).config
    assert "alice" not in str(clean) and clean["model"] == config["model"]
    assert (clean["data"]["path"] == clean["data"]["more"][0]["file"]) == (first == second)
    assert clean["data"]["root"] == "data/set"


@pytest.mark.parametrize(
    "value",
    [
        "https://a.example/d.zip?sig=Zx9",
        "Bearer abcd1234efgh",
        "sqlite:////srv/a.db",
        ["s3://a:b@c/d"],
    ],
)
def test_credentials_under_any_key_are_masked_unless_it_is_allowed(value):
    config = {"_target_": "torchbed.app.experiment.Experiment", "data": {"source": value}}
    assert (
        str(Anonymizer(config, [], []).config["data"]["source"]).strip("[']")
        == "<secret:DATA_SOURCE>"
    )
    assert "<secret" not in str(Anonymizer(config, [], ["data.source"]).config)


def test_a_relative_path_that_leaves_the_project_is_replaced(tmp_path, monkeypatch):
    for name in ("project", "alice"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "alice/rows.npy").touch()
    config = {
        "_target_": "torchbed.app.experiment.Experiment",
        "data": {"file": "../alice/rows.npy"},
    }
    assert Anonymizer(config, [], []).config["data"] == {"file": "data/rows.npy"}


def test_the_authors_names_are_refused_unless_they_are_allowed(shell, monkeypatch):
    shell.start("git", "init", "-q").succeeds()
    shell.start("git", "remote", "add", "origin", "git@git.example:smith-lab/paper.git").succeeds()
    monkeypatch.setenv("GIT_DIR", str(shell.folder / ".git"))
    monkeypatch.setenv("LOGNAME", "alice")
    names = identity.known_names(
        [{"hardware": {"host": "gpu17.lab.example"}, "project": "/home/bob/x"}]
    )
    assert getpass.getuser() == "alice"
    for text in ("Alice_scans.csv", "bob", "on gpu17", "smith-lab/bert"):
        with pytest.raises(UsageError, match=r"at data\.name"):
            identity.refuse_names({"config.yaml": {"data": {"name": text}}}, names, [])
    identity.refuse_names(
        {"spec.json": {"classes": ["alice", "malice", "bobcat"]}}, names, ["Alice"]
    )


def test_a_stored_release_opens(shell):
    expected = unpack(Path(__file__).parent / "release.tar.xz", shell.folder)
    shell.eval("ckpt_path=release", "hydra.run.dir=out").succeeds()
    assert result_of(shell.folder / "out")["metrics"] == pytest.approx(
        expected["metrics"], rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("rank", ["null", "2"])
def test_a_hugging_face_model_is_released_without_its_optimizer_and_its_path(shell, rank):
    need_extra("huggingface")
    from test_huggingface import make_rows, save_model, write_rows

    base = save_model(shell.folder / "alices-base", "gpt2")
    write_rows(shell.folder / "rows.csv", make_rows(40))
    model = ("model=hf_causal_lm", f"model.name={base}", f"model.lora_rank={rank}")
    data = ("data=text_table", "data.path=rows.csv", "trainer.max_epochs=1", "hydra.run.dir=run")
    shell.train(*model, *data).succeeds()
    assert "gives the run's scores" in shell.eval("ckpt_path=run", *RELEASE).succeeds()
    assert not any(
        bytes(shell.folder) in x for x in contents_of(shell.folder / "out/release").values()
    )
    size = (shell.folder / "out/release/model.safetensors").stat().st_size
    assert size < (shell.folder / "run/checkpoints/best.ckpt").stat().st_size / 3


@pytest.mark.parametrize("format_name", ["format_1", "format_2"])
def test_a_run_of_each_earlier_format_is_released(shell, format_name):
    need_extra("fsdp")
    run = ROOT / "tests/fixtures" / format_name / "run"
    assert "gives the run's scores" in shell.eval(f"ckpt_path={run}", *RELEASE).succeeds()
    assert_identical(
        load_file(shell.folder / "out/release/model.safetensors"),
        checkpoint_of(run, "best")["state_dict"],
    )
