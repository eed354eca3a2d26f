"""A small experiment, with one class for each fault that a researcher might write into it."""

import copy
import os
import random
import time

import numpy as np
import torch
from parts import Stream, points, small_net
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from torchbed.engine import Callback, Data, Mean, Task


class Points(Data):
    def setup(self, trained_on):
        self.train, self.val, self.test = points(60), points(50, 1), points(30, 2)
        return {}


class Sound(Task):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def logits(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return cross_entropy(self.logits(batch[0]), batch[1])


class UnseededNoise(Sound):
    def logits(self, inputs):
        return self.net(inputs + torch.tensor(np.random.default_rng().normal(size=4)).float())


class OrderOfASet(Points):
    def setup(self, trained_on):
        super().setup(trained_on)
        columns = [int(name[1]) for name in {"x0", "x1", "x2", "x3"}]
        self.train = TensorDataset(self.train.tensors[0][:, columns], self.train.tensors[1])


class PlainCounter(Sound):
    updates = 0

    def on_update_end(self):
        self.updates += 1

    def training_step(self, batch):
        return super().training_step(batch) * (1 + self.updates * self.training)


class PrivateGenerator(Points):
    generator = None

    def train_split(self, epoch):
        self.generator = self.generator or random.Random(0)
        return points(60, seed=self.generator.randrange(1000))


class ForgetfulCallback(Callback):
    steps = 0

    def on_step_end(self, context):
        self.steps += 1
        if self.steps % 3 == 0:
            context.optimizers[0].param_groups[0]["lr"] /= 2


class RareSync(Sound):
    updates = 0

    def on_update_end(self):
        self.updates += 1  # It would sync a target network after 100.
        self.clock = time.time()


class Live(Points):
    def setup(self, trained_on):
        super().setup(trained_on)
        self.num_workers = 1


class Fills(Callback):
    def on_step_end(self, context):
        context.data.train.tensors = points(60, context.progress.step).tensors


class OwnPrior(Sound):
    def __init__(self):
        super().__init__()
        self.register_buffer("prior", torch.zeros(3))

    def logits(self, inputs):
        logits = self.net(torch.nn.functional.dropout(inputs, 0.1, self.training))
        self.prior.lerp_(logits.detach().mean(0), 0.01)
        return logits


class RemembersValidation(Sound):
    scale = 1.0

    def training_step(self, batch):
        return super().training_step(batch) * self.scale

    def validation_step(self, batch):
        self.scale = 2.0
        return super().training_step(batch)


class MeanOfRoots(Sound):
    def validation_step(self, batch):
        return {"rmse": self.logits(batch[0]).square().mean().sqrt()}


class MeanOverSome(Sound):
    def validation_step(self, batch):
        return self.loss_of_some(batch)[0]

    def loss_of_some(self, batch):
        counts = batch[1] > 0
        losses = cross_entropy(self.logits(batch[0]), batch[1], reduction="none")
        return (losses * counts).sum() / counts.sum().clamp(min=1), counts.sum()

    def training_step(self, batch):
        return Mean(*self.loss_of_some(batch))


class DropsLast(Points):
    def setup(self, trained_on):
        super().setup(trained_on)
        self.val, self.sharded = DataLoader(self.val, 8, drop_last=True), False


class UnsavedBuffer(Sound):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.ones(()), persistent=False)

    def on_update_end(self):
        self.temperature.fill_(1 + self.progress.step)

    def logits(self, inputs):
        return self.net(inputs) / (1 if self.training else self.temperature)


class BatchStatistics(Sound):
    def logits(self, inputs):
        return self.net(inputs - self.training * inputs.mean(0))


class SameStream(Points):
    def setup(self, trained_on):
        super().setup(trained_on)
        self.train, self.sharded = Stream(self.train), ["train"]


class OwnStream(SameStream):
    def setup(self, trained_on):
        super().setup(trained_on)
        self.train.indices = range(int(os.environ["RANK"]), 60, int(os.environ["WORLD_SIZE"]))


class Drifts(Sound):
    def training_step(self, batch):
        self.latest = batch[0].mean()
        return super().training_step(batch)

    def on_update_end(self):
        self.net[0].bias += self.latest


class CountsInAnAttribute(Sound):
    seen = 0

    def validation_step(self, batch):
        self.seen += len(batch[0])
        return super().validation_step(batch)

    def reduce_epoch(self, stage, means, outputs):
        seen, self.seen = self.seen, 0
        return {"seen": seen} if stage == "val" else {}


class TeacherInTheStep(Sound):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        if self.training:
            self.follow()
        return super().training_step(batch)

    def follow(self):
        for teacher, student in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            teacher.lerp_(student.detach(), 0.01)


class Teacher(TeacherInTheStep):
    training_step, on_update_end = Sound.training_step, TeacherInTheStep.follow


class Loaders(Points):
    def setup(self, trained_on):
        super().setup(trained_on)
        self.train, self.val = DataLoader(self.train, 8, True), DataLoader(self.val, 8)
        self.sharded = False
