"""The cookbook's examples, each against a plain loop, an unbroken run and more ranks."""

import copy
import math
import re
import shlex
from contextlib import suppress
from functools import cache, partial

import pytest
import torch
from harness import ROOT, assert_same_run, copy_project, on_ranks, result_of
from parts import Rows, SignalAt, trainer
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import cross_entropy, log_softmax, normalize
from torch.optim import SGD
from torch.utils.data import TensorDataset

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.data.custom import Custom
from torchbed.engine import Callback
from torchbed.loggers.csv import CSVLogger
from torchbed.utils.errors import Interrupted

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/cookbook.md").read_text("utf-8"), re.S)
EPOCHS, BATCH = 3, 16
sgd = partial(SGD, lr=0.003, momentum=0.9)


@cache
def book():
    names = {}
    for text in [text for kind, text in BLOCKS if kind == "python"]:
        exec(text, names)
    return names


def example(name, size=67, shuffle=False):
    torch.manual_seed(0)
    if name == "Segmenter":
        images, masks = book()["strokes"]()[: size + 20]
        masks[BATCH : 2 * BATCH] = 255  # a whole batch, and one rank's share of the next
        masks[2 * BATCH : 2 * BATCH + 8] = 255
        tensors, task = (images, masks), book()[name]([1, 3], optimizer=sgd)
    else:
        samples = [book()["Views"]()] * (size + 20)
        tensors = map(torch.stack, zip(*[x[i] for i, x in enumerate(samples)], strict=True))
        tensors, task = list(tensors), book()[name](optimizer=sgd)
    train, val = (
        TensorDataset(*[x[part] for x in tensors]) for part in (slice(size), slice(size, None))
    )
    return task, Custom(train, val, val, batch_size=BATCH, shuffle=shuffle, ignore_index=255)


class Reseed(Callback):
    def on_epoch_start(self, context):
        torch.manual_seed(context.progress.epoch)


def plain_batches(dataset):
    """Each batch with the number of updates before it, and the share of the run."""
    starts = range(0, len(dataset), BATCH)
    for epoch in range(EPOCHS):
        torch.manual_seed(epoch)
        for step, start in enumerate(starts, epoch * len(starts)):
            yield dataset[start : start + BATCH], step, step / (EPOCHS * len(starts))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain_vae(net, dataset):
    optimizer = sgd(net.parameters())
    for (images, *_), _, fraction in plain_batches(dataset):
        pixels = images.flatten(1)
        mean, log_variance = net.encoder(pixels).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        error = (net.decoder(posterior.rsample()) - pixels).square().sum()
        kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
        descend(optimizer, (error + min(1, 2 * fraction) * kl) / len(pixels))


def plain_simclr(net, dataset):
    optimizer = sgd(net.parameters())
    for (_, _, first, second), _, _ in plain_batches(dataset):
        codes, n = normalize(net.projector(net.encoder(torch.cat([first, second])))), len(first)
        chances = log_softmax(codes @ codes.T / 0.5 - 1e9 * torch.eye(2 * n), 1)
        descend(optimizer, -(chances.diagonal(n).sum() + chances.diagonal(-n).sum()) / (2 * n))


def plain_byol(net, dataset):
    optimizer = sgd([*net.online.parameters(), *net.predictor.parameters()])
    for (_, _, *views), _, fraction in plain_batches(dataset):
        predicted = [normalize(net.predictor(net.online(view))) for view in views]
        targets = [normalize(net.target(view)) for view in reversed(views)]
        distances = [
            (p - t).square().sum(1).mean() for p, t in zip(predicted, targets, strict=True)
        ]
        descend(optimizer, sum(distances) / 2)
        keep = 1 - 0.01 * (math.cos(math.pi * fraction) + 1) / 2
        for target, online in zip(net.target.parameters(), net.online.parameters(), strict=True):
            target.data = keep * target.data + (1 - keep) * online.data


def plain_wgan(net, dataset):
    critic, generator = sgd(net.critic.parameters()), sgd(net.generator.parameters())
    for (images, *_), step, _ in plain_batches(dataset):
        real = images.flatten(1)
        fake = net.generator(torch.randn(len(real), 16)).detach()
        share = torch.rand(len(real), 1)
        between = ((1 - share) * real + share * fake).requires_grad_()
        slope = torch.autograd.grad(net.critic(between).sum(), between, create_graph=True)[0]
        penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
        descend(critic, net.critic(fake).mean() - net.critic(real).mean() + 10 * penalty)
        if step % 5 == 4:
            descend(generator, -net.critic(net.generator(torch.randn(len(real), 16))).mean())


def plain_segmenter(net, dataset):
    optimizer = sgd(net.parameters())
    for (images, masks), _, _ in plain_batches(dataset):
        if (masks != 255).any():
            loss = cross_entropy(net.net(images), masks, net.class_weights, ignore_index=255)
            descend(optimizer, loss)


PLAIN = {
    "VAE": plain_vae,
    "SimCLR": plain_simclr,
    "BYOL": plain_byol,
    "WGAN": plain_wgan,
    "Segmenter": plain_segmenter,
}


def fit(name, size=67, shuffle=False):
    (task, data), rows = example(name, size, shuffle), Rows()
    callbacks = [Reseed(), *([book()["KNNProbe"](1)] if name == "SimCLR" else [])]
    run = trainer(max_epochs=EPOCHS).fit(task, data, callbacks=callbacks, loggers=[rows], seed=0)
    return dict(task.state_dict()), run.metrics


@pytest.mark.parametrize("name", PLAIN)
def test_an_example_equals_a_plain_loop(name):
    net, data = example(name)
    before = copy.deepcopy(net.state_dict())
    PLAIN[name](net, data.train)
    weights, metrics = fit(name)
    torch.testing.assert_close(weights, dict(net.state_dict()), rtol=0, atol=1e-6)
    assert all(
        (weights[key] - before[key]).abs().max() > 1e-6 for key in before if ".weight" in key
    )
    images, labels = data.val.tensors[:2]
    if name == "SimCLR":
        bank = net(data.train.tensors[0]).detach(), data.train.tensors[1]
        probe = KNeighborsClassifier(1, metric="cosine").fit(*bank)
        assert metrics["test/knn_acc"] == pytest.approx(probe.score(net(images).detach(), labels))
    if name == "Segmenter":
        logits, known = net.net(images), labels != 255
        loss = cross_entropy(logits, labels, net.class_weights, ignore_index=255).item()
        accuracy = (logits.argmax(1) == labels)[known].float().mean().item()
        scores = [metrics[f"val/{key}"] for key in ("loss", "acc", "pixels")]
        assert scores == pytest.approx([loss, accuracy, known.sum().item()])


def fit_all(cases):
    return [fit(name, size, shuffle=name != "Segmenter") for name, size in cases]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_more_ranks_give_the_same_weights_and_metrics(ranks):
    cases = [*(("SimCLR", size) for size in (1, 64, 65, 66, 67)), ("BYOL", 65), ("Segmenter", 65)]
    expected = fit_all(cases)
    for results in on_ranks(ranks, fit_all, cases):
        for (weights, metrics), (alone, its_metrics) in zip(results, expected, strict=True):
            torch.testing.assert_close(weights, alone, rtol=0, atol=1e-6)
            assert metrics == pytest.approx(its_metrics, abs=1e-5)


def break_and_continue(folder):
    for name in PLAIN:
        for run, stops in (("unbroken", []), ("broken", [3, 5, 11])):
            path = folder / name / run
            for stop in [*stops, 0]:
                callbacks = [ModelCheckpoint(), SignalAt([stop])]
                if name == "SimCLR":
                    callbacks[:1] = [ModelCheckpoint("val/knn_acc"), book()["KNNProbe"]()]
                resume = path if (path / "checkpoints").exists() else None
                where = {"folder": path, "ckpt_path": resume, "seed": 0, "loggers": [CSVLogger()]}
                with suppress(Interrupted):
                    task, data = example(name, 65, shuffle=True)
                    trainer(max_epochs=EPOCHS).fit(task, data, callbacks=callbacks, **where)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_every_example_continues_bit_for_bit(tmp_path, ranks):
    on_ranks(ranks, break_and_continue, tmp_path)
    for name in PLAIN:
        assert_same_run(tmp_path / name / "unbroken", tmp_path / name / "broken")


@pytest.mark.slow
def test_the_commands_run_and_their_evaluations_agree(shell):
    copy_project(shell.folder)
    for text in [text for kind, text in BLOCKS if kind != "console"]:
        (shell.folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
    commands = [shlex.split(text)[2:] for kind, text in BLOCKS if kind == "console"]
    assert len(commands) == len(PLAIN)
    for index, command in enumerate(commands):
        output = shell.python(*command, f"hydra.run.dir=run{index}", PYTHONPATH="src").succeeds()
        assert "Warning" not in output
        again = ("eval.py", f"ckpt_path=run{index}", "mode=validate", f"hydra.run.dir=eval{index}")
        shell.python(*again, PYTHONPATH="src").succeeds()
        run, scored = (result_of(shell.folder / f"{x}{index}")["metrics"] for x in ("run", "eval"))
        assert scored == {name: x for name, x in run.items() if name.startswith("val/")}
