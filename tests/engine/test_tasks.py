"""What a task can say: denominators, skipping, progress, gathering, turns and modes."""

import copy
import math
import re
from functools import partial

import pytest
import torch
from harness import assert_identical, assert_same_run, checkpoint_of, column_of, on_ranks
from parts import CountCollectives, Rows, Toy, fit_with_stops, points, rank, small_net, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import LBFGS, SGD, AdamW
from torch.utils.data import DataLoader, TensorDataset

from torchbed.callbacks.ema import EMA
from torchbed.callbacks.freeze import Freeze
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.data.custom import Custom
from torchbed.engine import Data, Mean, Optimization, Sum, Task, UsageError
from torchbed.tasks.classifier import Classifier
from torchbed.tasks.schedulers import WarmupCosine

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])
BAD = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 24, 25, 32, 33, 34, 35])


def numbered(size=37):
    return TensorDataset(*points(size).tensors, torch.arange(size))


def adamw(net):
    return AdamW(net.parameters(), 0.01, weight_decay=0.3)


def slices(dataset, size, epochs=2):
    return [dataset[start : start + size] for start in range(0, len(dataset), size)] * epochs


def plain(losses_of, make_optimizer, net=None):
    """`losses_of(net)` yields each update's loss."""
    net = net or small_net()
    optimizer = make_optimizer(net)
    for loss in losses_of(net):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return net


def fit(task, batch_size, **options):
    data = Data(numbered(), numbered(), batch_size=batch_size, shuffle=False)
    metrics = trainer(**options).fit(task, data, seed=0).metrics
    return dict(task.net.state_dict()), metrics


def assert_close(weights, net):
    torch.testing.assert_close(weights, dict(net.state_dict()), rtol=0, atol=2e-5)


class Weighted(Toy):
    def training_step(self, batch):
        logits, labels = self.net(batch[0]), batch[1]
        loss = cross_entropy(logits, labels, CLASS_WEIGHTS)
        return {
            "loss": Mean(loss, CLASS_WEIGHTS[labels].sum()),
            "acc": (logits.argmax(1) == labels).float().mean(),
            "third": Mean(logits[labels == 2].mean(), (labels == 2).sum()),  # often of nothing
            "samples": Sum(len(labels)),
        }


class Summed(Toy):
    def training_step(self, batch):
        if batch[2][0] in BAD:
            return None
        return Sum(cross_entropy(self.net(batch[0]), batch[1], reduction="sum") / 10)


class Picky(Toy):
    """Has nothing of the first eight samples, nor of some ranks' shares of others."""

    def training_step(self, batch):
        if not (good := ~torch.isin(batch[2], BAD)).any():
            return None
        return Mean(cross_entropy(self.net(batch[0][good]), batch[1][good]), int(good.sum()))


def gather_on_one_rank():
    task = Toy()
    task.training_step = lambda batch: task(task.all_gather(batch[0]) if rank() else batch[0]).sum()
    trainer().fit(task, Data(points()))


def test_a_gather_that_other_ranks_do_not_make_is_an_error():
    with pytest.raises(AssertionError, match="all_gather equally often"):
        on_ranks(2, gather_on_one_rank)


def fit_each():
    return [
        fit(Weighted(), 4, accumulate_grad_batches=2),
        *(fit(Picky(adamw), 8 // n, accumulate_grad_batches=n) for n in (1, 2)),
        fit(Picky(adamw), 8, find_unused_parameters=True),
        fit(Summed(), 1, accumulate_grad_batches=8),
    ]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_denominators_totals_and_skipping_equal_a_plain_loop(size):
    def weighted(net):
        return (cross_entropy(net(x), y, CLASS_WEIGHTS) for x, y, _ in slices(numbered(), 8))

    def picky(net, reduction="mean"):
        for inputs, labels, index in slices(numbered(), 8):
            if (good := ~torch.isin(index, BAD)).any():
                yield cross_entropy(net(inputs[good]), labels[good], reduction=reduction)

    inputs, labels, index = numbered().tensors
    good, sgd = ~torch.isin(index, BAD), Toy().optimizers
    for (weights, metrics), *skipping, summed in on_ranks(size, fit_each):
        assert_close(weights, net := plain(weighted, sgd))
        logits = net(inputs)
        expected = {
            "val/loss": cross_entropy(logits, labels, CLASS_WEIGHTS).item(),
            "val/acc": (logits.argmax(1) == labels).float().mean().item(),
            "val/third": logits[labels == 2].mean().item(),
            "val/samples": 37,
            "train/samples": 37,
        }
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
        for weights, metrics in skipping:
            assert_close(weights, net := plain(picky, adamw))
            loss = cross_entropy(net(inputs[good]), labels[good]).item()
            assert metrics["val/loss"] == pytest.approx(loss, abs=1e-5)
        assert_close(summed[0], plain(lambda net: (x / 10 for x in picky(net, "sum")), sgd))


class Tiring(Toy):
    def training_step(self, batch):
        return None if self.progress.step >= 2 else super().training_step(batch)


@pytest.mark.parametrize(
    ("make", "precision"),
    [(adamw, 32), (adamw, "16-mixed"), (lambda net: LBFGS(net.parameters(), max_iter=2), 32)],
)
def test_an_update_with_nothing_left_moves_nothing(tmp_path, make, precision):
    def state(steps):
        parts = lambda: (Tiring(make), Data(points(), batch_size=8), [EMA(0.5)])  # noqa: E731
        fit_with_stops(tmp_path / str(steps), parts, max_steps=steps, precision=precision)
        saved = checkpoint_of(tmp_path / str(steps))["state"]
        optimizer = saved["optimizer/0"]["optimizer"]["state"]
        return saved["task"]["weights"], saved["callback/EMA"], optimizer

    assert_identical(state(2), state(14))


@pytest.mark.parametrize(
    ("step", "data", "words"),
    [
        (lambda batch: None, Data(points()), "every batch was skipped"),
        (lambda batch: Mean(torch.ones((), requires_grad=True), 0), Data(points()), "weight of 0"),
        (None, Data(DataLoader(points(1), 4)), "lone sample"),
        (None, Data(points(), collate_fn=lambda samples: None), "every batch was skipped"),
    ],
)
def test_a_fit_without_an_update_is_an_error(step, data, words):
    task = Toy(batch_norm=True)
    task.training_step = step or task.training_step
    with pytest.raises(UsageError, match=words):
        trainer().fit(task, data)


class Annealed(Toy):
    """Its loss grows with the run, so the first checkpoint is the best."""

    def training_step(self, batch):
        step, epoch, fraction = self.progress.step, self.progress.epoch, self.progress.fraction
        if self.training and not torch.compiler.is_compiling():
            self.seen.append((step, epoch, fraction))
        loss = cross_entropy(self.net(batch[0]), batch[1]) + min(9.0, 10 * fraction)
        return {"loss": loss, "step": step, "epoch": epoch, "fraction": fraction}


def test_a_checkpoint_is_scored_at_its_own_progress(tmp_path):
    data = Data(points(), points(9, 1), points(9, 1), batch_size=20)
    parts = lambda: (Annealed(), data, [ModelCheckpoint()])  # noqa: E731
    task, result = fit_with_stops(tmp_path / "a", parts, max_epochs=3)
    assert task.seen == [(step, step // 3, step / 9) for step in range(9)]
    assert (task.progress.step, task.progress.fraction, result.best_step) == (9, 1, 3)
    logged = column_of(tmp_path / "a", "val/loss")[0][1]
    again = trainer(max_epochs=50).validate(Annealed(), data, tmp_path / "a")
    assert logged == again["val/loss"] == result.metrics["val/loss"] == result.metrics["test/loss"]
    assert [again[f"val/{name}"] for name in ("step", "epoch", "fraction")] == [3, 0, 1 / 3]
    fit_with_stops(tmp_path / "b", parts, [1, 3, 5], max_epochs=3)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_extended_run_keeps_the_progress_of_its_best_checkpoint(tmp_path):
    data = Data(points(), points(9, 1), batch_size=20)
    parts = lambda: (Annealed(), data, [ModelCheckpoint("val/step", "min")])  # noqa: E731
    first, second = (fit_with_stops(tmp_path, parts, max_epochs=n)[1].metrics for n in (1, 4))
    assert first == second and trainer().validate(Annealed(), data, tmp_path)["val/fraction"] == 1


def test_the_fraction_of_a_stream_with_no_length(caplog):
    task, data = Annealed(), Data(iter(slices(points(), 5)))
    trainer(max_steps=4).fit(task, data)
    assert [fraction for *_, fraction in task.seen] == [0, 0.25, 0.5, 0.75] and not caplog.text
    with pytest.raises(UsageError, match="max_steps"):
        trainer(max_epochs=None).fit(Annealed(), data)


@pytest.mark.parametrize("deterministic", [False, True])
def test_progress_compiles_once(monkeypatch, deterministic):
    graphs, task = [], Annealed()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    options = {"compile": True, "deterministic": deterministic, "max_epochs": 3}
    metrics = trainer(**options).fit(task, Data(points(), batch_size=10), seed=0).metrics
    expected = trainer(max_epochs=3).fit(Annealed(), Data(points(), batch_size=10), seed=0).metrics
    assert len(graphs) == 1 and metrics == pytest.approx(expected)


@pytest.mark.parametrize(
    "define",
    [
        lambda task: setattr(task, "progress", torch.tensor(7.0)),
        lambda task: setattr(task, "progress", nn.Parameter(torch.tensor(7.0))),
        None,
    ],
)
def test_a_task_keeps_a_progress_of_its_own(tmp_path, define):
    task = Toy() if define else type("Own", (Toy,), {"progress": property(lambda self: 7)})()
    if define:
        define(task)
    trainer().fit(task, Data(points(), points()), folder=tmp_path)
    trainer().validate(task, Data(val=points()), tmp_path)
    assert task.progress == 7


class TwoTowers(Task):
    """Each rank scores its own samples against the whole batch, as CLIP does."""

    def __init__(self, skips=False):
        super().__init__()
        torch.manual_seed(0)
        parts = {"left": nn.Linear(4, 3), "right": nn.Linear(4, 3), "scale": nn.Linear(1, 1, False)}
        self.net, self.skips = nn.ModuleDict(parts), skips

    def training_step(self, batch):
        inputs, _, index = batch
        if self.skips:  # a rank leaves before the gathers, or between them and the loss
            inputs, index = inputs[~torch.isin(index, BAD)], index[~torch.isin(index, BAD)]
            if not len(index):
                return None
        keys, all_indices = (
            self.all_gather(self.net["right"](inputs.flip(1))),
            self.all_gather(index),
        )
        if not (scored := index % 8 < (6 if self.skips else 8)).any():
            return None
        logits = self.net["left"](inputs[scored]) @ keys.T * self.net["scale"].weight
        labels = (index[scored, None] == all_indices).int().argmax(1)
        return Mean(cross_entropy(logits, labels), len(labels))

    def predict_step(self, batch):
        return self.all_gather(batch[2]).sum().expand(len(batch[2]))

    def configure_optimizers(self):
        return SGD(self.parameters(), 0.1, 0.9)


def fit_towers():
    cases = [(False, {}), (True, {}), (True, {"accumulate_grad_batches": 2})]
    cases.append((True, {"find_unused_parameters": True}))
    results = [fit(TwoTowers(skips), size, **x) for skips, x in cases for size in (8, 9)]
    loader = Data(
        test=DataLoader(numbered(), 8), sharded=False
    )  # whose batches the ranks take in turns
    scores = trainer().test(TwoTowers(), loader)
    return (
        results,
        scores,
        torch.cat(
            [x for x, *_ in trainer().predict(TwoTowers(), Data(test=numbered(), batch_size=9))]
        ),
    )


@pytest.mark.parametrize("size", [2, 3])
def test_gathering_equals_one_process(size):
    expected = fit_towers()
    for results in on_ranks(size, fit_towers):
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-5)
    tensor = torch.ones(2)
    assert Task().all_gather(tensor) is tensor


class Drawn(Toy):
    """A seed decides which samples are dropped before the gather, and which after it."""

    def __init__(self, seed):
        super().__init__(lambda net: SGD(net.parameters(), 0.02, 0.9))
        self.draws = torch.rand(37, generator=torch.Generator().manual_seed(seed))
        self.gathers, self.sums = seed % 2, seed % 3 == 0

    def training_step(self, batch):
        if not (kept := self.draws[batch[2]] > 0.4).any():
            return None
        inputs, labels, index = (each[kept] for each in batch)
        logits = self.net(inputs)
        if self.gathers:
            logits = logits - self.all_gather(logits.tanh()).mean(0)
        if not (scored := self.draws[index] > 0.6).any():
            return None
        weights = self.draws[index][scored] * 3
        total = (cross_entropy(logits[scored], labels[scored], reduction="none") * weights).sum()
        return Sum(total) if self.sums else Mean(total / weights.sum(), weights.sum())


def fit_drawn():
    options = [{"accumulate_grad_batches": 1 + seed % 5, "max_epochs": 1} for seed in range(12)]
    return [fit(Drawn(seed), 5, **each) for seed, each in enumerate(options)]


def test_any_mix_of_skipping_gathering_and_accumulating_equals_one_process():
    expected = fit_drawn()
    for results in on_ranks(3, fit_drawn):
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)


def collectives_while_gathering():
    counter = CountCollectives(1, 3)
    data = Data(numbered(), batch_size=9, shuffle=False)
    trainer(accumulate_grad_batches=2).fit(TwoTowers(skips=True), data, callbacks=[counter])
    return counter.calls


def test_collectives_have_one_order_on_ranks_that_gather_skip_and_idle():
    first, *others = on_ranks(3, collectives_while_gathering)
    assert len(first) > 10 and others == [first, first]


class WithTeacher(Toy):
    """Moves its teacher inside the step, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        for teacher, student in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.3 * self.training)
        return cross_entropy(self.net(batch[0]) + self.teacher(batch[0]), batch[1])


def fit_with_teacher():
    trainer().fit(task := WithTeacher(), Data(points(17), batch_size=8), seed=0)
    return dict(task.state_dict())


def test_a_rank_without_samples_gets_what_the_step_changed():
    for weights in on_ranks(2, fit_with_teacher):
        torch.testing.assert_close(weights, fit_with_teacher(), rtol=0, atol=1e-5)


def gather_ragged():
    task = Toy()
    task.validation_step = lambda batch: task.all_gather(torch.ones(2, 1 + rank())).sum()
    with pytest.raises(UsageError) as caught:
        trainer().validate(task, Data(val=points()))
    return str(caught.value), len(task.all_gather(torch.ones(2)))


def test_rows_of_different_shapes_are_refused():
    for message, rows_afterwards in on_ranks(2, gather_ragged):
        assert "(1,) torch.float32 and (2,)" in message and rows_afterwards == 2


class Turns(Toy):
    def training_step(self, batch, objective):
        self.seen.append((objective, int(batch[2][0])))
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        rare = Optimization(SGD(self.net[0].parameters(), 1.0), partial(WarmupCosine, warmup=0))
        rare.objective, rare.every = "rare", 3
        return [Optimization(SGD(self.net[4].parameters(), 0.1), objective="often"), rare]


def test_an_objective_has_its_turn_at_every_third_update(tmp_path, caplog):
    data = Data(numbered(24), batch_size=4, shuffle=False)
    parts = lambda: (Turns(), data, [LearningRate()])  # noqa: E731
    task, _ = fit_with_stops(tmp_path / "a", parts)
    turns = [("often", 0), ("often", 4), ("often", 8), ("rare", 8)]
    assert task.seen == [(name, start + x) for x in (0, 12) for name, start in turns] * 2
    rates = dict(column_of(tmp_path / "a", "lr/1_0"))
    cosine = [(1 + math.cos(math.pi * turn / 4)) / 2 for turn in range(4)]
    assert [rates[step] for step in (3, 6, 9, 12)] == pytest.approx(cosine)
    fit_with_stops(tmp_path / "b", parts, [2, 3, 7])
    assert_same_run(tmp_path / "a", tmp_path / "b")
    fit_with_stops(tmp_path / "c", parts, max_steps=2)
    assert "before rare has had a turn" in caplog.text


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda o: [Optimization(o, objective="critic")] * 5, "5 times.*every=5"),
        (lambda o: [o, o], "2 times"),
        (lambda o: Optimization(o, every=2), "accumulate_grad_batches"),
        (lambda o: Optimization(o, objective="a", every=0), "from 1"),
        (lambda o: Optimization(o, interval="batch"), "interval.*step"),
    ],
)
def test_turns_that_make_no_sense_are_refused(make, words):
    with pytest.raises(UsageError, match=words):
        trainer().fit(Toy(lambda net: make(SGD(net.parameters()))), Data(points()))


def block(frozen=False, in_eval=True):
    part = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    return part.requires_grad_(not frozen).train(not in_eval)


def test_only_parts_with_nothing_to_train_stay_in_eval(tmp_path, caplog):
    def parts():
        torch.manual_seed(0)
        blocks = [
            block(frozen=True),
            block(),
            block(frozen=True, in_eval=False),
            block(),
            block(True),
        ]
        net = nn.Sequential(*blocks, nn.Linear(4, 3))
        trained = lambda _: SGD([p for i in (1, 4, 5) for p in net[i].parameters()])  # noqa: E731
        callbacks = [ModelSummary(), Freeze(["net.4"], unfreeze_at_epoch=1)]
        return Classifier(net, optimizer=trained), Custom(points(), batch_size=15), callbacks

    caplog.set_level("INFO")
    task, _ = fit_with_stops(tmp_path / "a", parts)
    assert [int(part[1].num_batches_tracked) for part in task.net[:5]] == [0, 6, 6, 0, 3]
    assert [part[2].training for part in task.net[:5]] == [False, True, True, False, True]
    assert "nothing to train: net.0, net.4, net.3" in caplog.text and "WARNING" not in caplog.text
    assert "net.1 was in eval mode, but is trained" in caplog.text
    fit_with_stops(tmp_path / "b", parts, [2, 3, 4])
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_task_that_arrives_in_eval_trains_in_training_mode():
    task = Toy(dropout=0.5, batch_norm=True).eval()
    trainer().fit(task, Data(points()))
    assert all(part.training for part in task.modules())


def test_weights_in_bf16_get_a_warning_with_the_fix(caplog):
    data = Data([(points().tensors[0].bfloat16(), points().tensors[1])])
    trainer().fit(Toy().bfloat16(), data)
    assert "bfloat16" in caplog.text and ".float()" in caplog.text
    caplog.clear()
    task = Toy()
    task.frozen = copy.deepcopy(task.net).bfloat16().requires_grad_(False)
    trainer().fit(task, Data(points()), loggers=[Rows()])
    assert not caplog.text


@pytest.mark.parametrize(
    ("members", "words", "is_refused"),
    [
        ({"on_train_batch_end": lambda *_: None}, "Ported.on_train_batch_end.*on_step_end", False),
        ({"on_validation_epoch_end": lambda _: None}, "reduce_epoch", False),
        ({"train_dataloader": lambda _: None}, "Data's train", False),
        ({"validation_step": lambda self, batch, batch_idx: None}, "no batch_idx", True),
        ({"setup": lambda self, stage: None}, "no stage", True),
        ({"training_step": lambda self, batch: self.log("a", 1)}, "no self.log. Return", True),
        ({"automatic_optimization": False}, "objective=", True),
    ],
)
def test_lightning_hooks_are_told_their_replacement(caplog, members, words, is_refused):
    fit = partial(trainer().fit, type("Ported", (Toy,), members)(), Data(points()))
    if is_refused:
        with pytest.raises(UsageError, match=words):
            fit()
    else:
        assert fit().global_step == 2 and re.search(words, caplog.text)
