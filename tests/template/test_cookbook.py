"""The cookbook's examples, each against a plain loop, an unbroken run and more ranks."""

import copy
import math
import re
import shlex
from contextlib import suppress
from functools import cache, partial

import gymnasium
import pytest
import torch
from harness import ROOT, assert_same_run, checkpoint_of, copy_project, on_ranks, result_of
from parts import Rows, SignalAt, trainer
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import cross_entropy, log_softmax, normalize
from torch.optim import SGD
from torch.utils.data import DataLoader, Subset, TensorDataset

from docs import blocks_of
from torchbed.callbacks.ema import EMA
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.data.custom import Custom
from torchbed.engine import Callback, Data, rng
from torchbed.loggers.csv import CSVLogger
from torchbed.utils.errors import Interrupted

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/cookbook.md").read_text("utf-8"), re.S)
EPOCHS, BATCH = 3, 16
sgd = partial(SGD, lr=0.003, momentum=0.9)


@cache
def book(of_graphs=False):
    """Importing PyTorch Geometric takes seconds, so its example stands apart."""
    names = {}
    for text in [text for kind, text in BLOCKS if kind == "python"]:
        if of_graphs == ("torch_geometric" in text):
            exec(text, names)
    return names


def example(name, size=67, shuffle=False):
    torch.manual_seed(0)
    if name == "PPO":
        (data := book()["Rollouts"](size, passes=2, batch_size=BATCH)).shuffle = shuffle
        return book()[name](optimizer=sgd), data
    if name == "GraphClassifier":
        (whole := book(True)["DigitGraphs"]()).setup(None)
        train, val = Subset(whole.train, range(size)), Subset(whole.val, range(20))
        data = Data(train, val, val, BATCH, shuffle=shuffle, collate_fn=whole.collate_fn)
        torch.manual_seed(0)
        return book(True)[name](optimizer=sgd), data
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
    data = Custom(train, val, val, batch_size=BATCH, shuffle=shuffle, ignore_index=255)
    data.stated |= {"mean": [0.0], "std": [1.0]}
    return task, data


def callbacks_of(name):
    if name == "PPO":
        return [book()["Episodes"](2), ModelCheckpoint("val/return", "max")]
    if name == "SimCLR":
        return [book()["KNNProbe"](1), ModelCheckpoint("val/knn_acc")]
    return [*([EMA(0.5, warmup=True)] if name == "Diffusion" else []), ModelCheckpoint()]


class Reseed(Callback):
    def on_epoch_start(self, context):
        torch.manual_seed(context.progress.epoch)


def take(dataset, start):
    if isinstance(dataset, TensorDataset):
        return dataset[start : start + BATCH]
    return [dataset[index] for index in range(len(dataset))[start : start + BATCH]]


def plain_batches(dataset):
    """Each batch with the number of updates before it, and the share of the run."""
    starts = range(0, len(dataset), BATCH)
    for epoch in range(EPOCHS):
        torch.manual_seed(epoch)
        for step, start in enumerate(starts, epoch * len(starts)):
            yield take(dataset, start), step, step / (EPOCHS * len(starts))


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
    updates = EPOCHS * math.ceil(len(dataset) / BATCH)
    for (_, _, *views), step, _ in plain_batches(dataset):
        predicted = [normalize(net.predictor(net.online(view))) for view in views]
        targets = [normalize(net.target(view)) for view in reversed(views)]
        distances = [
            (p - t).square().sum(1).mean() for p, t in zip(predicted, targets, strict=True)
        ]
        descend(optimizer, sum(distances) / 2)
        keep = 1 - 0.01 * (math.cos(math.pi * (step + 1) / updates) + 1) / 2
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


def plain_diffusion(net, dataset):
    optimizer = sgd(net.parameters())
    for (images, *_), _, _ in plain_batches(dataset):
        pixels = images.flatten(1)
        angle, noise = math.pi / 2 * torch.rand(len(pixels), 1), torch.randn(pixels.shape)
        turned = torch.complex(pixels, noise) * torch.polar(torch.ones(()), -angle)
        predicted = net.net(torch.cat([turned.real, angle], 1))
        descend(optimizer, torch.nn.functional.mse_loss(predicted, turned.imag))


def graph_logits(net, graphs):
    """One graph at a time, with a dense matrix of neighbours."""
    pooled = []
    for graph in graphs:
        nodes, neighbours = graph.x, torch.zeros(len(graph.x), len(graph.x))
        neighbours[*graph.edge_index] = 1
        for layer in net.layers:
            nodes = (layer.lin_rel(normalize(neighbours, 1) @ nodes) + layer.lin_root(nodes)).relu()
        pooled.append(nodes.mean(0))
    return net.head(torch.stack(pooled)), torch.cat([graph.y for graph in graphs])


def plain_graphs(net, dataset):
    optimizer = sgd(net.parameters())
    for graphs, _, _ in plain_batches(dataset):
        descend(optimizer, cross_entropy(*graph_logits(net, graphs)))


@torch.no_grad()
def plain_rollout(net, steps=67):
    env, rows = gymnasium.make("CartPole-v1"), []
    while len(rows) < steps:
        (state, _), episode, is_over = env.reset(seed=int(torch.randint(2**31, ()))), [], False
        while not is_over:
            chances = net.actor(before := torch.tensor(state)).softmax(0)
            action = chances.multinomial(1)[0]
            state, reward, fell, timed_out, _ = env.step(int(action))
            is_over, value = fell or timed_out, net.critic(before)[0]
            surprise = reward + 0.98 * (not fell) * net.critic(torch.tensor(state))[0] - value
            episode.append((before, action, chances[action], value, surprise))
        for t, (*row, value, _) in enumerate(episode):
            advantage = sum((0.98 * 0.9) ** n * later[-1] for n, later in enumerate(episode[t:]))
            rows.append((*row, advantage, advantage + value))
    *columns, advantages, returns = map(torch.stack, zip(*rows, strict=True))
    return TensorDataset(*columns, (advantages - advantages.mean()) / advantages.std(), returns)


def plain_ppo(net, _):
    optimizer = sgd(net.parameters())
    for epoch in range(EPOCHS):
        if epoch % 2 == 0:
            torch.manual_seed(rng.derive(0, "start_epoch", epoch, 0))
            rollout = plain_rollout(net)
        for start in range(0, len(rollout), BATCH):
            states, actions, old_chances, advantages, returns = take(rollout, start)
            ratios = net.actor(states).softmax(1).gather(1, actions[:, None])[:, 0] / old_chances
            clipped = torch.where(advantages > 0, ratios.clamp(max=1.2), ratios.clamp(min=0.8))
            error = torch.nn.functional.mse_loss(net.critic(states)[:, 0], returns)
            descend(optimizer, error / 2 - (clipped * advantages).mean())


PLAIN = {
    "VAE": plain_vae,
    "SimCLR": plain_simclr,
    "BYOL": plain_byol,
    "WGAN": plain_wgan,
    "Segmenter": plain_segmenter,
    "Diffusion": plain_diffusion,
    "GraphClassifier": plain_graphs,
    "PPO": plain_ppo,
}


def fit(name, size=67, shuffle=False):
    (task, data), rows = example(name, size, shuffle), Rows()
    callbacks = [Reseed(), *callbacks_of(name)]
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
    if name == "GraphClassifier":
        loss = cross_entropy(*graph_logits(net, [data.val[index] for index in range(20)]))
        assert metrics["val/loss"] == pytest.approx(loss.item())
    if name in ("SimCLR", "Segmenter"):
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


def test_the_diffusions_sampler_finds_the_only_image_that_the_ideal_network_knows():
    task, image = book()["Diffusion"](), torch.rand(64)
    task.spec = {"mean": [0.0], "std": [1.0]}
    task.velocity = lambda noisy, angle: (angle.cos() * noisy - image) / angle.sin()
    torch.testing.assert_close(task.sample(3).view(3, 64), image.expand(3, 64))


def test_graphs_train_in_64_bits():
    task, data = example("GraphClassifier", 20)
    assert trainer(precision=64).fit(task, data).metrics["val/loss"] < 2.4


def fit_all(cases):
    return [fit(name, size, shuffle=name != "Segmenter") for name, size in cases]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_more_ranks_give_the_same_weights_and_metrics(ranks):
    cases = [*(("SimCLR", size) for size in (1, 64, 65, 66, 67)), ("BYOL", 65), ("Segmenter", 65)]
    cases.append(("PPO", 65))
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
                callbacks = [*callbacks_of(name), SignalAt([stop])]
                resume = path if (path / "checkpoints").exists() else None
                where = {"folder": path, "ckpt_path": resume, "seed": 0, "loggers": [CSVLogger()]}
                with suppress(Interrupted):
                    task, data = example(name, 65, shuffle=True)
                    trainer(max_epochs=EPOCHS).fit(task, data, callbacks=callbacks, **where)


@pytest.mark.parametrize("ranks", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_every_example_continues_bit_for_bit(tmp_path, ranks):
    on_ranks(ranks, break_and_continue, tmp_path)
    for name in PLAIN:
        assert_same_run(tmp_path / name / "unbroken", tmp_path / name / "broken")


@pytest.mark.slow
def test_the_commands_run_their_evaluations_agree_and_the_agent_solves_cartpole(shell):
    copy_project(shell.folder)
    for text in [text for kind, text in BLOCKS if kind != "console"]:
        (shell.folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
    commands = [shlex.split(text)[2:] for kind, text in BLOCKS if kind == "console"]
    assert len(commands) == len(PLAIN)
    for index, command in enumerate(commands):
        own = (f"hydra.run.dir=run{index}", "seed=0")
        output = shell.python(*command, *own, PYTHONPATH="src").succeeds()
        assert not re.search(r"^Warning|UserWarning", output, re.M)
    runs = ",".join(f"run{number}" for number in range(len(commands)))
    again = ("eval.py", "-m", f"ckpt_path={runs}", "mode=validate", "hydra.sweep.dir=again")
    shell.python(*again, PYTHONPATH="src").succeeds()
    for name in runs.split(","):
        (job,) = shell.folder.glob(f"again/*{name}*")
        run, scored = (result_of(each)["metrics"] for each in (shell.folder / name, job))
        assert scored == {name: x for name, x in run.items() if name.startswith("val/")}

    weights = checkpoint_of(shell.folder / f"run{index}", "best")["state_dict"]
    (agent := book()["PPO"]()).load_state_dict(weights)
    env, steps = gymnasium.make("CartPole-v1"), 0
    for episode in range(100):
        (state, _), is_over = env.reset(seed=episode), False
        while not is_over:
            state, _, fell, timed_out, _ = env.step(int(agent(torch.tensor(state)).argmax()))
            is_over, steps = fell or timed_out, steps + 1
    assert steps / 100 >= env.spec.reward_threshold == 475


def test_the_port_from_lightning_equals_a_plain_loop():
    exec(blocks_of(ROOT / "docs/from-lightning.md", "python")[1], ported := {})
    task, data = ported["Model"](), ported["DigitsData"](batch_size=32, shuffle=False)
    net = copy.deepcopy(task.net)
    metrics = trainer().fit(task, data).metrics
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=2 * 19)
    for pixels, labels in 2 * list(DataLoader(data.train, 32)):
        descend(optimizer, cross_entropy(net(pixels), labels))
        scheduler.step()
    torch.testing.assert_close(task.net.state_dict(), net.state_dict(), rtol=0, atol=0)
    pixels, labels = data.test.tensors
    f1 = f1_score(labels, net(pixels).argmax(1), average="macro")
    assert metrics["test/f1"] == pytest.approx(f1)
