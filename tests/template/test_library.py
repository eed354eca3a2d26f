"""torchbed as an installed library, outside its checkout."""

import shutil
import site
import venv

import pytest
from harness import ROOT, checkpoint_of, copy_project, need_extra, result_of

from docs import commands_of, write_files

SMALL = "defaults: [classifier]\nnet: {_target_: torchbed.nets.mlp.MLP, hidden_sizes: [8]}"


def test_an_option_in_the_config_dir_wins_over_the_built_in_one(shell):
    (shell.folder / "mine/model").mkdir(parents=True)
    (shell.folder / "mine/model/mlp.yaml").write_text(SMALL)
    assert "610 parameters" in shell.train("--config-dir", "mine", "debug=fdr").succeeds()
    assert "- 8\n" in shell.train("--config-dir", "mine", "--cfg", "job").succeeds()


def test_the_users_trainer_defaults_do_not_reset_a_runs_limits(shell):
    (shell.folder / "mine/trainer").mkdir(parents=True)
    defaults = (ROOT / "conf/trainer/default.yaml").read_text()
    (shell.folder / "mine/trainer/default.yaml").write_text(defaults.replace("s: 20", "s: 3"))
    shell.train("--config-dir", "mine", "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    shell.train("--config-dir", "mine", "ckpt_path=run", "trainer=cpu").succeeds()
    assert result_of(shell.folder / "run")["global_step"] == 20


def install(shell, source):
    """Returns the folder with the commands."""
    (template := shell.folder / "template").mkdir()
    copy_project(template)
    if source == "wheel":
        shell.python("-m", "build", "--no-isolation", "--outdir", "dist", template).succeeds()
        (requirement,) = shell.folder.glob("dist/*.whl")
    else:
        commit = "git -c user.name=a -c user.email=a@b commit -qm a"
        shell.start("sh", "-c", f"cd template; git init -q; git add .; {commit}").succeeds()
        requirement = f"git+{template.as_uri()}"
    # The dependencies come from this environment, whose editable install stays out of sight.
    venv.create(shell.folder / "env", symlinks=True)
    (packages,) = shell.folder.glob("env/lib/*/site-packages")
    (packages / "outer.pth").write_text(site.getsitepackages()[0])
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    shell.start("env/bin/python", "-m", "pip", "install", *offline, requirement).succeeds()
    shutil.rmtree(template)
    assert not (packages / "project").exists() and not list(packages.glob("**/test_*.py"))
    return shell.folder / "env/bin"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_project_of_five_files_with_the_core_and_the_extras(shell, source):
    need_extra("gan", "search", "report", "export", "reproduce")
    programs = install(shell, source)

    def run(name, *arguments):
        return shell.start("env", "-u", "PYTHONPATH", programs / name, *arguments)

    write_files(page := ROOT / "docs/library.md", shell.folder)
    train, evaluate = commands_of(page, "console")
    assert "trusted_targets" not in run(*train).succeeds()
    assert "test/acc" in run(*evaluate).succeeds()
    first = shell.folder / "logs/first"
    assert checkpoint_of(first)["state_dict"]["net.1.weight"].shape == (8, 64)
    for name in ("conf/model/mlp.yaml", "external/my_lab/net.py", "torchbed/conf/train.yaml"):
        assert (first / "code" / name).exists()

    if source == "wheel":
        run("python", "-c", "import torchbed; torchbed.load('logs/first')").succeeds()
        (shell.folder / "my_lab/net.py").write_text("raise ImportError")
        assert "Reproduced" in run("torchbed-reproduce", first).succeeds()
        shutil.rmtree(shell.folder / "conf/local")
        run(*evaluate).is_refused("my_lab.net.Net", str(shell.folder / "conf/local/default.yaml"))
    else:
        search = ("hparams_search=optuna", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=search")
        assert "Best trial" in run("torchbed-train", "experiment=short", *search).succeeds()
        assert "val/acc" in run("torchbed-report", "search").succeeds()
        run("torchbed-train", "experiment=gan", "debug=fdr", "hydra.run.dir=gan").succeeds()
        assert "model.pt2" in run("torchbed-eval", "ckpt_path=gan", "mode=export").succeeds()
