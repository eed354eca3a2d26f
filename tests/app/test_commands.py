"""A user's own task, data and callbacks, through train.py and eval.py."""

import pytest
import torch
from harness import checkpoint_of, column_of, result_of, rows_of
from parts import points
from torch import nn

import torchbed
from torchbed.data.digits import Digits
from torchbed.engine import Callback, Data
from torchbed.tasks.classifier import Classifier

TRUST = "trusted_targets=[torchbed,torch.optim,test_commands]"
QUICK = ("trainer.max_epochs=2", "trainer.limit_train_batches=2", "hydra.run.dir=run", "seed=0")
MEAN, STD = [1.0, 2.0, 3.0, 4.0], [2.0, 2.0, 4.0, 4.0]


class Table(Data):
    def setup(self, trained_on):
        self.train, self.val, self.test = points(), points(9, 1), points(4, 2)
        return {"input_shape": [4], "num_classes": 3, "mean": MEAN, "std": STD}


class Standardise(nn.Module):
    def forward(self, rows):
        return (rows - torch.tensor(MEAN)) / torch.tensor(STD)


class TableWithPreprocessing(Table):
    @classmethod
    def preprocessor(cls, spec):
        return Standardise()

    @classmethod
    def read_inputs(cls, path, spec):
        return [(Standardise()(torch.load(path)), None)]


class OwnPreprocessing(Digits):
    def preprocessing(self, spec, training, white=255):
        return super().preprocessing(spec, training, white=1)


class Generative(Classifier):
    def validation_step(self, batch):
        return {"loss_g": super().validation_step(batch)["loss"]}


def own_data(shell, name):
    (shell.folder / "mine/data").mkdir(parents=True)
    (shell.folder / "mine/data/own.yaml").write_text(f"_target_: test_commands.{name}\n")
    return "--config-dir", "mine", "data=own"


def exported(shell):
    output = shell.eval("ckpt_path=run", "mode=export", TRUST, "hydra.run.dir=export").succeeds()
    program = torch.export.load(shell.folder / "export/model.pt2").module()
    return output, program, torchbed.load(shell.folder / "run", overrides=[TRUST])


@pytest.mark.parametrize("name", ["Table", "TableWithPreprocessing"])
def test_a_table_is_preprocessed_as_its_data_says_or_not_at_all(shell, name):
    shell.train(*own_data(shell, name), *QUICK).succeeds()
    output, program, task = exported(shell)
    rows = points(4, 3).tensors[0]
    torch.save(rows, shell.folder / "rows.pt")
    predict = shell.eval(
        "ckpt_path=run", "mode=predict", "input=rows.pt", TRUST, "hydra.run.dir=new"
    )
    if name == "Table":
        assert "none of the data's preprocessing" in output
        torch.testing.assert_close(program(rows), task(rows))
        predict.is_refused("Table", "read_inputs")
    else:
        torch.testing.assert_close(program(rows), logits := task(Standardise()(rows)))
        assert "Warning" not in output + predict.succeeds()
        found = [float(row["confidence"]) for row in rows_of(shell.folder / "new/predictions.csv")]
        assert found == pytest.approx(logits.softmax(1).amax(1).tolist())


def test_images_with_a_preprocessing_of_their_own_do_not_get_the_standard_one(shell):
    shell.train("data._target_=test_commands.OwnPreprocessing", *QUICK).succeeds()
    shell.eval("ckpt_path=run", "mode=predict", "input=run", TRUST).is_refused("read_inputs")


@pytest.mark.parametrize("typed", ["model.lr_scale={*.body:0.1}", "+model.lr_scale.net.body=0.1"])
def test_a_scaled_rate_from_the_command_line(shell, typed):
    shell.train(typed, "model/scheduler=onecycle", "data.drop_last=true", *QUICK).succeeds()
    shell.train("ckpt_path=run", "trainer.max_epochs=3", "model.optimizer.lr=0.1").succeeds()
    scaled, plain = (dict(column_of(shell.folder / "run", f"lr/0_{i}")) for i in (0, 1))
    assert list(scaled) == [2, 4, 6] and scaled == {step: 0.1 * x for step, x in plain.items()}
    shell.train("ckpt_path=run", "model.lr_scale=null").is_refused("parameter groups")


class Norm(Callback):
    def __init__(self, order=2):
        self.order = order

    def on_evaluate(self, context):
        context.log("norm", next(context.task.parameters()).flatten().norm(self.order))


def test_an_evaluation_runs_the_callbacks_that_take_part_in_it(shell):
    shell.train("+callbacks.norm._target_=test_commands.Norm", *QUICK).succeeds()

    def evaluate(name, *typed):
        shell.eval("ckpt_path=run", f"hydra.run.dir={name}", *typed).succeeds()
        return result_of(shell.folder / name)["metrics"].get("test/norm")

    weights = next(iter(checkpoint_of(shell.folder / "run", "best")["state_dict"].values()))
    assert evaluate("same", TRUST) == result_of(shell.folder / "run")["metrics"]["test/norm"]
    assert evaluate("other", TRUST, "callbacks.norm.order=1") == pytest.approx(weights.abs().sum())
    assert evaluate("without", "~callbacks.norm") is None
    shell.eval("ckpt_path=run").is_refused("trusted_targets")
    assert torchbed.load(shell.folder / "run").progress.step == 4


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("train=false", "eval.py"),
        ("+train=false", "eval.py"),
        ("trainer.num_nodes=2", "torchrun"),
        ("name=${paths.output_dir}", "context.folder"),
        ("callbacks.provenance.snapshot=${paths.output_dir}/a", "context.folder"),
        ("paths.data_dir=${paths.root_dir}/data", "working directory"),
        ("hydra.run.dir=${paths.root_dir}/run", "working directory"),
    ],
)
def test_habits_from_the_other_template_get_a_pointer(shell, typed, words):
    command = shell.train(typed)
    command.is_refused(words)
    assert len(command.output.splitlines()) == 1


def test_habits_from_the_other_template_that_work(shell):
    output = shell.train("debug=default", "logger=null", "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["global_step"] == 20
    assert "Watching val/acc: higher is better, by its name." in output
    assert not (shell.folder / "run/metrics.csv").exists()


@pytest.mark.slow
def test_a_sweep_that_ranked_by_an_unclear_name_goes_on(shell):
    task = ("model._target_=test_commands.Generative", "optimized_metric=val/loss_g")
    sweep = ("-m", *task, *QUICK[:2], "hydra.sweep.dir=sweep")
    assert "less or more better" in shell.train(*sweep, "seed=0").exits(1)
    shell.train(*sweep, "seed=0", "callbacks.model_checkpoint.mode=min").succeeds()
    assert "has ranked val/loss_g with mode=min" in shell.train(*sweep, "seed=1").succeeds()
