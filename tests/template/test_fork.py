"""The life of a fork: `make rename`, `make slim` and `make update`, on real repositories."""

import os
import shutil
import sys
import tomllib

import pytest
from harness import ROOT, Shell, contents_of, copy_project, need_extra, result_of

from torchbed import extras

EXTRAS = "src/torchbed/extras"
AUTHOR = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


@pytest.fixture(autouse=True)
def _in_the_whole_template():
    need_extra(*tomllib.loads((extras.FOLDER / "index.toml").read_text()))
    if (ROOT / "conf/renamed.yaml").exists():
        pytest.skip("this is a fork already")


class Repository(Shell):
    def git(self, *arguments):
        return self.start("git", *arguments, **AUTHOR).succeeds()

    def make(self, *arguments):
        return self.start("make", "--quiet", *arguments, f"PYTHON={sys.executable}", **AUTHOR)

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "-qm", "A change")

    def read(self, name):
        return (self.folder / name).read_text("utf-8")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text, "utf-8")

    def replace(self, name, old, new):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new, 1))

    def extras(self):
        return {path.name for path in self.folder.glob(f"{EXTRAS}/[!_]*") if any(path.glob("*.*"))}


@pytest.fixture
def template(tmp_path):
    (folder := tmp_path / "template").mkdir()
    copy_project(folder)
    with Repository(folder) as repository:
        repository.git("init", "-q")
        repository.commit()
        yield repository


@pytest.fixture
def fork(template, tmp_path):
    template.git("clone", "-q", ".", tmp_path / "fork")
    with Repository(tmp_path / "fork") as repository:
        yield repository


def test_renaming_changes_what_names_the_package_and_nothing_else(fork):
    text = "import {0}.net\nfrom {0} import task\n\nproject = {0}.net.Net\n"
    text += "project.name, 'my project.'\n"
    fork.write("notebooks/mine.py", text.format("project"))
    fork.write("elsewhere/run/result.json", "{}")
    fork.write("elsewhere/run/config.yaml", "_target_: project.net.Net")
    before = contents_of(fork.folder / "src/torchbed")
    for name in ("7up", "json", "torchbed", "class", "two words", ""):
        fork.make("rename", f"NAME={name}").exits(2)
    for name in ("first_name", "my_lab", "project", "my_lab"):
        fork.make("rename", f"NAME={name}").succeeds()
    assert contents_of(fork.folder / "src/torchbed") == before
    assert fork.read("notebooks/mine.py") == text.format("my_lab")
    assert fork.read("elsewhere/run/config.yaml") == "_target_: project.net.Net"
    assert fork.read("README.md").startswith("# my_lab\n")
    assert set(fork.read("conf/renamed.yaml").splitlines()[1:]) == {
        "project: my_lab",
        "first_name: my_lab",
    }
    assert len(fork.git("diff", "--name-only", "--diff-filter=M").splitlines()) < 14


@pytest.mark.parametrize("name", ["gan/task.py", "gan/mine.py", "gan/.env"])
def test_slimming_deletes_no_work_that_git_does_not_hold(fork, name):
    fork.write(f"{EXTRAS}/{name}", "mine")
    before = contents_of(fork.folder / "src")
    assert name in fork.make("slim").exits(2)
    assert "no extra serch" in fork.make("slim", "KEEP=serch").exits(2)
    assert contents_of(fork.folder / "src") == before
    fork.make("slim", "KEEP=gan").succeeds()
    assert fork.extras() == {"gan"} and fork.read(f"{EXTRAS}/{name}") == "mine"


def test_slimming_needs_git(fork):
    shutil.rmtree(fork.folder / ".git")
    assert "git init" in fork.make("slim").exits(2) and "gan" in fork.extras()


def test_slimming_keeps_what_is_needed_and_ones_own_and_drops_the_dependencies(fork):
    fork.write(f"{EXTRAS}/mine/__init__.py", "")
    fork.write(f"{EXTRAS}/gan/__pycache__/task.pyc", "")
    fork.make("slim", "KEEP=search gpt").succeeds()
    assert fork.extras() == {"search", "plots", "gpt", "large_models", "text", "mine"}
    assert not (fork.folder / "benchmarks").exists()
    project = tomllib.loads(fork.read("pyproject.toml"))["project"]
    groups = {"optuna", "tokenizers", "joblib", "submitit", "dev"}
    assert set(project["optional-dependencies"]) == groups
    assert "matplotlib" in str(project["dependencies"]) and "scipy" not in str(project)
    assert "extras/gpt/" in fork.read("README.md") and "experiment=gan" not in fork.read(
        "README.md"
    )


def start_own_work(fork):
    fork.make("rename", "NAME=my_lab").succeeds()
    fork.make("slim", "KEEP=search report").succeeds()
    fork.replace("src/my_lab/net.py", "nn.ReLU()", "nn.GELU()")
    fork.replace("conf/train.yaml", "  - torchmetrics\n", "  - torchmetrics\n  - timm\n")
    fork.replace("src/torchbed/engine/update.py", '"""', '"""Mine. ')
    fork.write("conf/model/wide.yaml", "mine")
    (fork.folder / "conf/data/mnist.yaml").unlink()
    fork.commit()


def change_everything(template):
    """Also right beside the lines that renaming and slimming change."""
    for name in ("engine/update.py", "extras/report/cli.py", "extras/gan/task.py"):
        template.write(f"src/torchbed/{name}", template.read(f"src/torchbed/{name}") + "# new\n")
    for name in ("gan/new.py", "fresh/__init__.py", "needy/__init__.py"):
        template.write(f"{EXTRAS}/{name}", "# new\n")
    index = template.read(f"{EXTRAS}/index.toml")
    template.write(f"{EXTRAS}/index.toml", index + '[fresh]\n[needy]\nneeds = ["gan"]\n')
    template.write("benchmarks/new.py", "# new\n")
    template.write("conf/model/wide.yaml", "theirs")
    template.git("mv", "conf/data/mnist.yaml", "conf/data/handwriting.yaml")
    template.replace("conf/train.yaml", "  - torch.nn\n", "  - torch.distributions\n  - torch.nn\n")
    template.replace("src/project/net.py", "nn.ReLU()", "nn.SiLU()")
    template.write("src/project/new.py", "# new\n")
    template.replace("conf/model/example.yaml", "width: 64", "width: 65")
    template.replace("pyproject.toml", 'version = "', 'version = "1')
    template.replace("pyproject.toml", "timm>=", "timm>=1")
    template.replace("README.md", "# torchbed\n\n", "# torchbed\nNews.\n\n")
    template.replace("README.md", "| [export]", f"| [fresh]({EXTRAS}/fresh) |\n| [export]")
    template.replace("README.md", "a small GAN", "a tiny GAN")
    template.commit()


@pytest.mark.parametrize("shares_history", [True, False])
def test_an_update_merges_without_a_conflict(template, fork, shares_history):
    if not shares_history:
        fork.git("checkout", "-q", "--orphan", "copied")
        fork.git("commit", "-qm", "Initial commit")
    start_own_work(fork)
    own = ("src/my_lab", "tests/test_project.py", "conf/model", "conf/data")
    change_everything(template)
    assert "Yours stays" in fork.make("update", "UPSTREAM=../template").succeeds()

    assert not fork.git("status", "--porcelain") and not fork.git("diff", "HEAD^", "--", *own)
    assert fork.git("rev-parse", "HEAD^2") == template.git("rev-parse", "HEAD")
    assert fork.extras() == {"search", "report", "plots", "fresh"}
    assert not any((fork.folder / name).exists() for name in ("benchmarks", "src/project"))
    update, readme = fork.read("src/torchbed/engine/update.py"), fork.read("README.md")
    assert update.startswith('"""Mine. ') and update.endswith("# new\n")
    assert fork.read(f"{EXTRAS}/report/cli.py").endswith("# new\n")
    assert "  - my_lab\n  - torch.distributions\n" in fork.read("conf/train.yaml")
    assert readme.startswith("# my_lab\nNews.") and "[fresh]" in readme and "tiny GAN" not in readme
    assert 'name = "my_lab"\nversion = "1' in fork.read("pyproject.toml")

    assert "up to date" in fork.make("update", "UPSTREAM=../template").succeeds()
    template.write(f"{EXTRAS}/gan/new.py", "# newer\n")
    template.write("docs/new.md", "See src/project/net.py\n")
    template.commit()
    fork.make("update", f"UPSTREAM={template.folder.as_uri()}").succeeds()
    assert fork.git("diff", "--name-only", "HEAD^").split() == ["docs/new.md"]
    assert "src/my_lab/net.py" in fork.read("docs/new.md")


@pytest.mark.parametrize("is_up_to_date", [True, False])
def test_a_restored_extra_is_the_templates_present_one(template, fork, is_up_to_date):
    start_own_work(fork)
    template.write(f"{EXTRAS}/gpt/new.py", "# new\n")
    template.commit()
    update = ("update", "UPSTREAM=../template")
    if is_up_to_date:
        fork.make(*update).succeeds()
    assert "no extra gtp" in fork.make(*update, "RESTORE=gtp").exits(2)
    fork.make(*update, "RESTORE=gpt report").succeeds()
    assert fork.extras() == {"search", "report", "plots", "gpt", "large_models", "text"}
    assert not fork.git("status", "--porcelain")
    listing = ("ls-files", "--stage", f"{EXTRAS}/gpt", f"{EXTRAS}/text/*.py")
    assert "gpt/new.py" in fork.git(*listing) and fork.git(*listing) == template.git(*listing)
    assert "tokenizers>=" in fork.read("pyproject.toml")

    template.replace("README.md", "nanoGPT publishes", "nanoGPT states")
    template.commit()
    fork.make(*update).succeeds()
    assert "nanoGPT states" in fork.read("README.md")


def test_an_update_that_cannot_merge_loses_nothing(template, fork):
    fork.replace("conf/paths/default.yaml", "logs", "mine")
    template.replace("conf/paths/default.yaml", "logs", "theirs")
    template.write("docs/new.md", "theirs")
    template.commit()
    update = ("update", "UPSTREAM=../template")
    assert "Commit your changes" in fork.make(*update).exits(2)
    fork.commit()
    assert "fetch failed" in fork.make("update", "UPSTREAM=../nowhere").exits(2)
    fork.write("docs/new.md", "untracked")
    assert "docs/new.md" in fork.make(*update).exits(2) and fork.read("docs/new.md") == "untracked"
    assert not (fork.folder / ".git/MERGE_HEAD").exists()

    (fork.folder / "docs/new.md").unlink()
    assert "conf/paths/default.yaml" in fork.make(*update).exits(2)
    assert all(x in fork.read("conf/paths/default.yaml") for x in ("mine", "theirs", "<<<<<<<"))
    fork.git("reset", "--merge")
    assert not fork.git("status", "--porcelain") and "mine" in fork.read("conf/paths/default.yaml")


# What depends on the package's name, or on which extras there are.
IN_THE_FORK = ("project", "docs", "layout", "extras", "migrate")


@pytest.mark.slow
def test_a_renamed_and_slimmed_fork_trains_evaluates_sweeps_and_passes_its_tests(fork):
    example = ("train.py", "experiment=example", "trainer.max_epochs=1", "logger=csv")
    sweep = (*example, "-m", "hydra.sweep.dir=logs/sweep")
    fork.python(*sweep, "seed=0").succeeds()
    fork.make("rename", "NAME=my_lab").succeeds()
    fork.make("slim").succeeds()
    assert not fork.extras()

    hidden = {"PYTHONPATH": str(fork.folder / "src")}
    fork.write("src/project.py", "raise ImportError")  # It hides the installed one.
    output = fork.python(*sweep, "seed=0,1", **hidden).succeeds()
    assert output.count("finished already") == 1 and "2 of 2 jobs have finished" in output
    (earlier,) = fork.folder.glob("logs/sweep/seed-0*")
    fork.python("eval.py", f"ckpt_path={earlier}", "hydra.run.dir=logs/out", **hidden).succeeds()
    scores = result_of(fork.folder / "logs/out")["metrics"]
    assert scores and scores.items() <= result_of(earlier)["metrics"].items()
    fork.python("train.py", "experiment=gpt").is_refused("extras/gpt", "deleted")

    tests = ("-m", "pytest", "-xq", "-n2", "-m", "not slow", f"--basetemp={fork.folder.parent}/tmp")
    if not os.environ.get("TORCHBED_WHOLE_COPY"):  # Every test file is imported either way.
        tests += ("-k", " or ".join(f"test_{name}.py" for name in IN_THE_FORK))
    command = fork.start("env", "-u", "PYTHONPATH", sys.executable, *tests, TORCHBED_FUZZ="3")
    command.wait(1800)
    command.succeeds()
