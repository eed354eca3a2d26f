"""The GAN."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_train import assert_evaluates_predicts_and_exports

SHORT = ("trainer.max_epochs=2", "hydra.run.dir=run")


def test_the_gan_logs_samples(shell):
    shell.train("experiment=gan", *SHORT).succeeds()
    events = EventAccumulator(str(shell.folder / "run/tensorboard")).Reload()
    assert events.Images("val/samples")[0].width == 82


def test_it_evaluates_predicts_and_exports(shell):
    assert_evaluates_predicts_and_exports(shell, "experiment=gan")
