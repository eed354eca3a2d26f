"""A run that is stopped and continued against the unbroken run, bit for bit."""

import os
import signal
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import assert_same_run, checkpoint_of, column_of, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import Noisy, SignalAt, Stream, Toy, points, rank, small_net, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import LBFGS, SGD, Adam, lr_scheduler
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from torchbed import extras
from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.ema import EMA
from torchbed.callbacks.freeze import Freeze
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, Optimization, Task
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger
from torchbed.tasks.schedulers import WarmupCosine
from torchbed.utils.calls import accepts
from torchbed.utils.errors import Interrupted, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

OPTIMIZERS = {
    **{
        name.lower(): partial(kind, lr=0.03)
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and kind is not torch.optim.Optimizer
    },
    "adam": partial(Adam, lr=0.03, fused=True),
    "sgd": partial(SGD, lr=0.1, momentum=0.9, fused=True),
    "lbfgs": partial(LBFGS, lr=0.1, max_iter=2),
    "asgd": partial(torch.optim.ASGD, lr=0.03, lambd=0.1, t0=2),
    "muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2], 0.03),
    "sparseadam": lambda parameters: OnSparseGradients(parameters, 0.03),
}
SCHEDULERS = {
    "none": None,
    "cosine": partial(WarmupCosine, warmup=2),
    "step": partial(lr_scheduler.StepLR, step_size=1, gamma=0.5),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.2),
}
MULTI_STEP = partial(lr_scheduler.MultiStepLR, milestones=[1, 2, 2, 7], gamma=0.5)


class HoldingAFunction(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.decay = lambda count: 0.9**count
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.decay(self.last_epoch) for rate in self.base_lrs]


EVERY_SCHEDULER = {
    **SCHEDULERS,
    "function": HoldingAFunction,
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda count: 1 / (1 + count)),
    "multiplicative": partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda count: 0.8),
    "multi step": MULTI_STEP,
    "constant": partial(lr_scheduler.ConstantLR, total_iters=2),
    "linear": lr_scheduler.LinearLR,
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.8),
    "polynomial": partial(lr_scheduler.PolynomialLR, total_iters=9, power=2),
    "annealing": partial(lr_scheduler.CosineAnnealingLR, T_max=5),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.05, 2, cycle_momentum=False),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.05, cycle_momentum=False),
    "swa": partial(torch.optim.swa_utils.SWALR, swa_lr=0.01, anneal_epochs=4),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), MULTI_STEP(o)], [1]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), MULTI_STEP(o)]),
}
NEEDING_INTERVAL = ("function", "lambda", "multiplicative", "sequential", "chained")


class OnSparseGradients(torch.optim.SparseAdam):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)
        super().step()


class Everything(Task):
    """Dropout, BatchNorm, a hidden state and two objectives, over inputs as a time series."""

    def __init__(self, case, signal_in_validation):
        super().__init__()
        self.case, self.countdown = case, signal_in_validation
        self.net, self.gate = small_net(dropout=0.3, batch_norm=True), nn.Linear(4, 4)

    def training_step(self, batch, hidden=None, objective=None):
        inputs = batch[0].repeat(1, 4 // batch[0].shape[1])
        hidden = self.gate(inputs if hidden is None else inputs + hidden).tanh()
        logits = self.net(hidden)
        loss = cross_entropy(logits, batch[1])
        return {"loss": loss, "hidden": hidden, "outputs": logits.float().sum()}

    def validation_step(self, batch):
        self.countdown -= 1
        if self.countdown == 0 and rank() == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        return self.training_step(batch)

    def reduce_epoch(self, stage, means, outputs):
        return {"total": sum(outputs)}

    def configure_optimizers(self):
        parts = {"gate": self.gate, "net": self.net} if self.case["objectives"] else {None: self}
        make = OPTIMIZERS[self.case["optimizer"]]
        scheduler = EVERY_SCHEDULER[self.case["scheduler"]]
        interval = "epoch" if self.case["scheduler"] in NEEDING_INTERVAL else "auto"
        return [
            Optimization(make(part.parameters()), scheduler, interval, objective=n)
            for n, part in parts.items()
        ]


class Crash(Exception): ...


class CrashAt(Callback):
    """Ends the run with no chance to save."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, context):
        if context.progress.step == self.step:
            raise Crash


def make_data(form):
    dataset, size = Noisy(38), int(os.environ.get("WORLD_SIZE", 1))
    sampler = DistributedSampler(dataset, size, rank()) if size > 1 else None
    order = {"batch_size": 8 // size, "sampler": sampler, "shuffle": size == 1}
    train = {
        "dataset": lambda: dataset,
        "workers": lambda: dataset,
        "stream": lambda: Stream(dataset),
        "shards": lambda: Stream(dataset, range(rank() * 9, 38)),
        "in turns": lambda: DataLoader(dataset, 4, shuffle=True),
        "loader": lambda: DataLoader(dataset, **order),
        "own generator": lambda: DataLoader(dataset, generator=torch.Generator(), **order),
        "persistent": lambda: DataLoader(dataset, num_workers=1, persistent_workers=True, **order),
        "stateful": lambda: StatefulDataLoader(dataset, **order),
    }[form]()
    options = {"num_workers": 2 * (form == "workers"), "sharded": form == "shards"}
    return Data(train, Noisy(12, 1), Noisy(9, 2), batch_size=8, **options)


def attempt(case, folder, how=None, when=0):
    task = Everything(case, when if how == "validation" else 0)
    callbacks = {
        "checkpoint": ModelCheckpoint(save_top_k=2, every_n_steps=case["save_every"]),
        "early": EarlyStopping(patience=case["patience"]),
        "rate": LearningRate(),
        "stop": {"signal": SignalAt([when]), "crash": CrashAt(when)}.get(how, Callback()),
    }
    if case["ema"]:
        callbacks["ema"] = EMA(0.7)
    if case["freeze"]:
        callbacks["freeze"] = Freeze(["net.0", "net.1"], unfreeze_at_epoch=1)
    is_refused = (case["optimizer"], case["precision"]) == ("lbfgs", "16-mixed")
    mixed = 32 if is_refused else case["precision"]
    options = {**case["trainer"], "precision": mixed, "max_epochs": 3, "log_every_n_steps": 2}
    try:
        return trainer(**options).fit(
            task,
            make_data(case["data"]),
            callbacks=callbacks,
            loggers=[CSVLogger(), TensorBoardLogger()],
            folder=folder,
            seed=3,
            ckpt_path=folder if (folder / "checkpoints/last.ckpt").exists() else None,
        )
    except (Interrupted, Crash):
        return None


def broken_and_unbroken(case, stops, folder):
    expected = attempt(case, folder / "unbroken")
    for how, when in stops:
        attempt(case, folder / "broken", how, when)
    return expected, attempt(case, folder / "broken")


def check(size, case, stops):
    with tempfile.TemporaryDirectory() as folder:
        expected, result = on_ranks(size, broken_and_unbroken, case, stops, Path(folder))[0]
        assert expected is not None and result == expected
        assert_same_run(Path(folder, "unbroken"), Path(folder, "broken"))


FORMS = [
    "dataset",
    "workers",
    "stream",
    "shards",
    "loader",
    "in turns",
    "own generator",
    "persistent",
    "stateful",
]
CASES = st.fixed_dictionaries(
    {
        "data": st.sampled_from(FORMS),
        "optimizer": st.sampled_from(list(OPTIMIZERS)),
        "scheduler": st.sampled_from(list(EVERY_SCHEDULER)),
        "precision": st.sampled_from([32, 64, "bf16-mixed", "16-mixed"]),
        "objectives": st.booleans(),
        "ema": st.booleans(),
        "freeze": st.booleans(),
        "patience": st.sampled_from([99, 2]),
        "save_every": st.sampled_from([None, 1, 3]),
        "trainer": st.fixed_dictionaries(
            {
                "accumulate_grad_batches": st.sampled_from([1, 2]),
                "truncated_bptt_steps": st.sampled_from(
                    [None, 2][: 1 + ("tbptt" in extras.present())]
                ),
                "val_check_interval": st.sampled_from([None, 4]),
                "limit_train_batches": st.sampled_from([1.0, 3]),
                "max_steps": st.sampled_from([99, 11]),
            }
        ),
    }
)
STOP = st.tuples(st.sampled_from(["signal", "crash", "validation"]), st.integers(1, 15))
STOPS = st.lists(STOP, min_size=2, max_size=4).map(lambda stops: sorted(stops, key=lambda s: s[1]))


@settings(max_examples=int(os.environ.get("TORCHBED_EXAMPLES", 40)))
@given(CASES, STOPS)
def test_any_stops_on_one_process(case, stops):
    check(1, case, stops)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@settings(max_examples=int(os.environ.get("TORCHBED_EXAMPLES", 40)) // 10)
@given(CASES, STOPS)
def test_any_stops_on_several_processes(size, case, stops):
    check(size, case, stops)


def plain_case(**chosen):
    off = dict.fromkeys(("objectives", "ema", "freeze", "save_every"))
    usual = {"data": "dataset", "optimizer": "sgd", "scheduler": "none", "precision": 32}
    return {**off, **usual, "patience": 99, "trainer": {}, **chosen}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", [32, 64])
def test_every_optimizer_continues(optimizer, precision):
    check(1, plain_case(optimizer=optimizer, precision=precision), [("signal", 3), ("signal", 8)])


@pytest.mark.parametrize("scheduler", EVERY_SCHEDULER)
def test_every_scheduler_continues(scheduler):
    check(1, plain_case(scheduler=scheduler), [("signal", 3), ("signal", 5), ("signal", 8)])


def test_no_scheduler_of_torch_is_left_out():
    def build(make):
        length = {"total_steps": 9} if accepts(make, "total_steps") else {}
        return type(make(SGD(small_net().parameters()), **length))

    covered = set(map(build, filter(None, EVERY_SCHEDULER.values())))
    known = {getattr(lr_scheduler, name) for name in lr_scheduler.__all__}
    assert known - covered == {lr_scheduler.LRScheduler}


def test_time_chunks_of_a_stateful_loader_under_a_limit(tmp_path):
    options = {"truncated_bptt_steps": 2, "limit_train_batches": 3}
    case = plain_case(data="stateful", optimizer="adam", trainer=options)
    assert attempt(case, tmp_path).global_step == 3 * 3 * 2
    check(1, case, [("signal", 1), ("signal", 6), ("signal", 13)])


def fit(folder, task=None, data=None, stop=0, **options):
    resume = folder if (folder / "checkpoints").exists() else None
    try:
        return trainer(**{"log_every_n_steps": 1, **options}).fit(
            task or Toy(),
            data or Data(points(), batch_size=8),
            callbacks=[SignalAt([stop]), LearningRate()],
            loggers=[CSVLogger()],
            folder=folder,
            seed=0,
            ckpt_path=resume,
        )
    except Interrupted:
        return None


def test_skipped_samples_are_not_loaded(tmp_path):
    before, after = Noisy(40), Noisy(40)
    fit(tmp_path, data=Data(before, batch_size=8), stop=3, max_epochs=1)
    fit(tmp_path, data=Data(after, batch_size=8), max_epochs=1)
    assert len({*after.loaded}) == 16 and {*before.loaded, *after.loaded} == {*range(40)}


def test_workers_change_nothing(tmp_path):
    for workers in (0, 2):
        fit(tmp_path / str(workers), data=Data(Noisy(), batch_size=8, num_workers=workers))
    assert_same_run(tmp_path / "0", tmp_path / "2")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_continues_without_a_replay(tmp_path, workers):
    def make(dataset):
        torch.manual_seed(0)
        return Data(StatefulDataLoader(dataset, 8, shuffle=True, num_workers=workers))

    fit(tmp_path / "unbroken", data=make(points()))
    for stop in (3, 7, 9, 0):
        fit(tmp_path / "broken", data=make(points()), stop=stop)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


class Bookmarked(Stream):
    """Has a state of its own, which it takes up only at its first item."""

    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for index in self.indices[self.done :]:
            self.done += 1
            yield self.dataset[index]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = self.start = state["done"]


PLAIN_LOADERS = ("shared generator", "rebuilt", "batch sampler")
STATEFUL_LOADERS = ("shuffled", "subset", "over a stream", "bookmarked")


def own_loaders(form):
    torch.manual_seed(0)
    dataset, generator = points(24), torch.Generator().manual_seed(1)
    sampler = RandomSampler(dataset, generator=generator)
    train = {
        "shared generator": lambda: DataLoader(dataset, 4, True, generator=generator),
        "rebuilt": lambda: DataLoader(dataset, 4, True, generator=generator),
        "batch sampler": lambda: DataLoader(dataset, batch_sampler=BatchSampler(sampler, 4, False)),
        "shuffled": lambda: StatefulDataLoader(dataset, 4, True),
        "subset": lambda: StatefulDataLoader(dataset, 4, sampler=SubsetRandomSampler(range(24))),
        "over a stream": lambda: StatefulDataLoader(Stream(dataset), 4),
        "bookmarked": lambda: Bookmarked(dataset),
    }[form]
    data = Data(train(), DataLoader(dataset, 4, generator=generator), batch_size=4)
    if form == "rebuilt":
        data.train_split = lambda epoch: train()
    return data


@pytest.mark.parametrize("limit", [1.0, 4])
@pytest.mark.parametrize("form", [*PLAIN_LOADERS, *STATEFUL_LOADERS])
def test_a_users_loader_continues_at_every_step(tmp_path, form, limit):
    def run(name, stop=0):
        plateau = SCHEDULERS["plateau"]
        task = Toy(lambda net: Optimization(SGD(net.parameters(), 0.1), plateau))
        options = {"limit_train_batches": limit, "max_epochs": 3}
        return fit(tmp_path / name, task, own_loaders(form), stop, **options)

    run("unbroken")
    for stop in (*range(1, 12), 0):
        run("broken", stop)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def scheduled(rate, scheduler):
    return Toy(lambda net: Optimization(SGD(net.parameters(), rate), scheduler))


@pytest.mark.parametrize("scheduler", SCHEDULERS.values())
def test_a_new_rate_and_length_apply_from_the_checkpoint_on(tmp_path, scheduler):
    fit(tmp_path / "changed", scheduled(0.1, scheduler), stop=9)
    fit(tmp_path / "changed", scheduled(1e-9, scheduler), max_epochs=3)
    fit(tmp_path / "always", scheduled(1e-9, scheduler), max_epochs=3)
    changed, always = (dict(column_of(tmp_path / name, "lr")) for name in ("changed", "always"))
    assert changed[9] > 1e-3
    assert [changed[step] for step in range(10, 22)] == pytest.approx(
        [always[step] for step in range(10, 22)], rel=1e-9, abs=0
    )


@pytest.mark.parametrize("batch_size", [4, 16])
def test_another_batch_size_keeps_the_schedules_place(tmp_path, batch_size):
    def rates(name, size, stop=0):
        data = Data(points(48), batch_size=size)
        fit(tmp_path / name, scheduled(0.1, WarmupCosine), data, stop, max_epochs=4)
        return [rate for _, rate in column_of(tmp_path / name, "lr")]

    rates("changed", 8, stop=12)
    changed, always = (rates(name, batch_size)[-96 // batch_size :] for name in ("changed", "same"))
    assert changed == pytest.approx(always) and always[0] > 0.02


def test_scores_that_no_longer_compare_are_pointed_out(tmp_path, caplog):
    def run(val, epochs):
        task = Toy(lambda net: SGD(net.parameters(), 0.5, maximize=True))  # the first is the best
        where = {"folder": tmp_path, "ckpt_path": tmp_path if epochs > 1 else None}
        data = Data(points(), val)
        trainer(max_epochs=epochs).fit(task, data, callbacks=[ModelCheckpoint()], **where)

    run(points(20, 1), 1)
    with pytest.raises(UsageError, match="has watched val/loss"):
        run(None, 2)
    run(points(20, 1), 2)
    assert "best checkpoint" not in caplog.text
    run(points(20, 2), 3)
    assert "The best checkpoint's val/loss was" in caplog.text


def test_a_folder_is_never_overwritten_nor_a_limit_lowered(tmp_path):
    fit(tmp_path)
    with pytest.raises(UsageError, match="holds a run"):
        trainer().fit(Toy(), Data(points()), folder=tmp_path)
    with pytest.raises(UsageError, match="max_epochs=1"):
        fit(tmp_path, max_epochs=1)
    assert checkpoint_of(tmp_path)["global_step"] == 14
