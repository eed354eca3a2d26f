"""What the user docs show is public, so these tests run it."""

import json
import pkgutil
import re
import runpy
import shlex
import shutil
from contextlib import suppress

import pytest
import yaml
from harness import ROOT, TESTS, copy_project, need_extra, result_of, rows_of
from hydra.core.override_parser.overrides_parser import OverridesParser

from docs import PAGES, blocks_of, commands_of, run_python, write_files
from torchbed import extras
from torchbed.app import yaml_source
from torchbed.app.checks import check_arguments
from torchbed.app.compose import GROUPS, compose, resolve
from torchbed.app.overrides import prepare
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, nodes

DOCS = ROOT / "docs"


def name_of(page):
    return page.parent.name if page.name == "README.md" and page.parent != ROOT else page.stem


def with_one_job(override):
    parsed = OverridesParser.create().parse_override(override)
    if parsed.is_interval_sweep():
        return f"{parsed.get_key_element()}={parsed.value().start}"
    if parsed.is_sweep_override():
        return f"{parsed.get_key_element()}={next(parsed.sweep_string_iterator())}"
    return override


COMMANDS = [
    pytest.param(words[1], words[2:], id=f"{name_of(page)}-{number}")
    for page in PAGES
    for number, words in enumerate(commands_of(page, "sh"))
    if words[:2] in (["python", "train.py"], ["python", "eval.py"]) and "data=mine" not in words
    if page.name != "paper.md"  # Its commands need its files, and are run below.
]


@pytest.mark.parametrize(("script", "arguments"), COMMANDS)
def test_a_command_composes_and_its_classes_take_its_keys(script, arguments):
    name, typed = script.removesuffix(".py"), [with_one_job(x) for x in arguments if x != "-m"]
    try:
        with yaml_source.config_loader() as loader:
            composed = compose(loader, name, prepare(typed, loader), sweep=True)
    except UsageError as error:
        need_extra(*re.findall(r"extras/(\w+), which has been deleted", str(error)))
        raise
    config = resolve(composed, composed.hydra)
    groups = [group for group in GROUPS if (name, group) != ("eval", "data")]  # That is the run's.
    for key, node in nodes({group: config.get(group) for group in groups}):
        if "_target_" in node:
            check_arguments(key, node["_target_"], node)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_python_name_imports(page):
    for name in re.findall(r"(?<![\w/-])torchbed(?:\.[A-Za-z_]\w*)+", page.read_text("utf-8")):
        need_extra(*re.findall(r"^torchbed\.extras\.(\w+)", name))
        assert pkgutil.resolve_name(name)


# The other pages' blocks are files, or the tests of their extras run them.
@pytest.mark.parametrize("name", ["loading", "roles", "tasks", "training"])
def test_a_pages_python_runs(name, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = {"logs/train/RUN": trained, "(RUN)": f"({str(trained)!r})", "cuda": "cpu"}
    found = {}
    for text in blocks_of(DOCS / f"{name}.md", "python"):
        found |= run_python(text, words)
    assert found
    if name == "loading":
        (tmp_path / "rows.csv").write_text("3,5\n")
        rows = found["Measurements"].read_inputs("rows.csv", {"mean": 1, "std": 2})
        assert rows[0][0].tolist() == [1, 2]
    elif name == "training":
        assert found["curve"]["val/acc"].max() == result_of(trained)["metrics"]["val/acc"]


@pytest.mark.slow
def test_the_guides_examples(shell):
    copy_project(shell.folder)
    write_files(DOCS / "guide.md", shell.folder)
    commands = commands_of(DOCS / "guide.md", "console")
    assert len(commands) == 7
    for _, *command in commands:
        assert "val/" in shell.python(*command, PYTHONPATH="src").succeeds()


@pytest.mark.slow
def test_the_way_from_a_first_run_to_a_release(shell):
    need_extra("tables", "search", "report", "release")
    shutil.copytree(DOCS / "cars", shell.folder / "docs/cars")
    write_files(DOCS / "paper.md", shell.folder)

    def run(words):
        if words[0] == "torchbed-report":
            return shell.report(*words[1:]).succeeds()
        own = ["--config-dir=conf"] if "experiment=cars" in words else []
        return getattr(shell, words[1].removesuffix(".py"))(*words[2:], *own).succeeds()

    outputs = []
    for line in "".join(blocks_of(DOCS / "paper.md", "sh")).replace("\\\n", "").splitlines():
        line = re.sub(r"\$\((.*?)\)", lambda inner: run(shlex.split(inner[1])).strip(), line)
        outputs.append(run(shlex.split(line)))
    assert not any("Warning" in output for output in outputs)

    assert "Best trial" in outputs[2] and "val/loss 0" not in outputs[2]
    rows = rows_of(shell.folder / "paper/summary.csv")
    assert [row["n"] for row in rows] == ["3"] * 3 and rows[-1]["model.net.hidden_sizes"] == "[]"
    table = (shell.folder / "paper/summary.tex").read_text("utf-8")
    assert r"Hidden layers & Learning rate & Validation & 1970s & 1980s \\" in table
    assert all(f"{float(row['test/rmse (1980s)_mean']):.2f} $" in table for row in rows)
    (run_of_release,) = shell.folder.glob("logs/tuned/seed-0*")
    assert f"{result_of(run_of_release)['metrics']['test/rmse']:.4f}" in outputs[-1]


@pytest.mark.slow
def test_files_of_ones_own_work_inside_torchbed_also_in_a_place_that_was_left(shell):
    copy_project(shell.folder)
    net = "from torchbed.nets.mlp import MLP\n\nclass Mine(MLP): ..."
    (shell.folder / "src/torchbed/nets/resnet.py").write_text(net)
    typed = ("model.net._target_=torchbed.nets.resnet.Mine", "debug=fdr", "hydra.run.dir=run")
    shell.python("train.py", *typed).succeeds()
    assert "test/acc" in shell.python("eval.py", "ckpt_path=run").succeeds()


def test_every_released_option_has_its_keys():
    for name, keys in json.loads(
        (TESTS / "fixtures/format_1/config_keys.json").read_text()
    ).items():
        group, _, option = name.removesuffix(".yaml").rpartition("/")
        with suppress(UsageError):  # A fork may have deleted its extra.
            extras.refuse_deleted(f"{group}={option}")
            paths = (folder / name for folder in (ROOT / "conf", *extras.conf_folders()))
            present = yaml_source.read_yaml(next(path for path in paths if path.exists()))
            at_root = yaml_source.read_yaml(ROOT / "conf/train.yaml") if "search" in group else {}
            assert set(keys) <= {*flatten(present), *at_root}, name


def test_the_reference_holds_every_key():
    if (ROOT / "conf/renamed.yaml").exists():
        pytest.skip("a fork need not document its options")
    script = runpy.run_path(str(ROOT / "scripts/config_reference.py"))
    for page, text in script["pages"]().items():
        assert page.read_text("utf-8") == text, "run: python scripts/config_reference.py"
    reference = script["reference"]()
    for conf in [ROOT / "conf", *extras.conf_folders()]:
        pages = reference + (conf.parent / "README.md").read_text("utf-8")
        for group in ("", *script["GROUPS"]):
            for path in script["options"](conf, group):
                package = group.partition("/")[0] if path.stem == "none" else group
                prefix = f"{package}.".replace("/", ".").lstrip(".")
                for key in flatten(yaml.safe_load(path.read_text("utf-8")) or {}, prefix):
                    assert key.endswith(SYNTAX) or f"`{key}`" in pages, f"{key} needs a comment"


SYNTAX = ("_", "defaults", "model.scheduler", "data.transform", "sweeper.path", "job_callback")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            assert (target := page.parent / name if name else page).exists(), f"{page}: {name}"
            assert not anchor or anchor in anchors_of(target), f"{page}: {name}#{anchor}"


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text("utf-8"))
    assert "engine/update.py" in names
    for name in names:
        assert (ROOT / name).exists() or any((ROOT / "src/torchbed").rglob(name)), name
