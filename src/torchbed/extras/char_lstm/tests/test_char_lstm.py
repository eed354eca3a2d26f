"""The character-level LSTM."""

import pytest
import torch
from harness import result_of
from parts import trainer
from test_train import assert_evaluates_predicts_and_exports

from torchbed.extras.char_lstm.net import CharLSTM
from torchbed.extras.char_lstm.task import LanguageModel
from torchbed.extras.text.data import Text


def test_perplexity_counts_every_character_once(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox " * 10)
    data = Text(str(tmp_path / "text"), sequence_length=16, test_fraction=0.3, batch_size=3)
    task = LanguageModel(CharLSTM)
    perplexity = trainer().test(task, data)["test/perplexity"]
    logits = task(data.test.inputs.long()).flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, data.test.targets.flatten().long())
    assert perplexity == pytest.approx(loss.exp().item())


def test_it_evaluates_predicts_and_exports(shell):
    assert_evaluates_predicts_and_exports(shell, "experiment=char_lstm")


def test_it_learns(shell):
    options = ("experiment=char_lstm", "trainer.max_steps=100", "seed=0")
    shell.train(*options, "hydra.run.dir=run").succeeds()
    assert result_of(shell.folder / "run")["metrics"]["val/perplexity"] < 15


def test_other_data_is_refused(shell):
    shell.train("model=char_lstm").is_refused("data=text")
