"""Loggers whose tracker is down."""

import pytest
from parts import Rows
from test_loggers import fit

from torchbed.engine import Callback
from torchbed.extras.logger_retry import plugin


class Flaky(Rows):
    """Down for its first calls."""

    def __init__(self, failures, error=ConnectionError):
        super().__init__()
        self.failures, self.error, self.calls = failures, error, 0

    def start(self, folder, config, source):
        self.answer()

    def log_scalars(self, scalars, step, epoch):
        self.answer()
        super().log_scalars(scalars, step, epoch)

    def answer(self):
        self.calls += 1
        if self.calls in self.failures:
            raise self.error("no answer")


@pytest.mark.parametrize("failures", [[1], [4], range(1, 100), range(4, 100)])
def test_rows_wait_for_a_tracker_that_is_down(caplog, failures):
    fit([flaky := Flaky(failures), rows := Rows()])
    assert caplog.text.count("no answer") == 1
    if len(failures) == 1:
        assert flaky.rows == rows.rows
    else:  # one try when it went down, and one at the end
        assert flaky.calls == failures[0] + 1
        assert f"misses {len(rows.rows) - len(flaky.rows)} row" in caplog.text


def test_rows_follow_as_soon_as_the_pause_is_over(monkeypatch):
    class Look(Callback):
        def on_fit_end(self, context):
            self.rows = len(flaky.rows)

    monkeypatch.setattr(plugin, "FIRST_PAUSE", 1e-9)
    fit([flaky := Flaky(range(1, 6)), rows := Rows()], look := Look())
    assert flaky.rows == rows.rows and look.rows == len(rows.rows)


def test_a_logger_that_fails_slowly_is_paused(monkeypatch):
    monkeypatch.setattr(plugin, "SLOW_FAILURE", 0)
    fit([flaky := Flaky(range(2, 100), RuntimeError)])
    assert flaky.calls == 3
