"""Trackers that are down, odd names, and a TensorBoard that watches a run continue."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from parts import Rows, Toy, points, trainer
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data, outbox
from torchbed.loggers.tensorboard import TensorBoardLogger


def fit(loggers, *callbacks, **options):
    data = Data(points(), batch_size=8)
    return trainer(log_every_n_steps=1).fit(
        Toy(), data, callbacks=callbacks, loggers=loggers, seed=0, **options
    )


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

    monkeypatch.setattr(outbox, "FIRST_PAUSE", 1e-9)
    fit([flaky := Flaky(range(1, 6)), rows := Rows()], look := Look())
    assert flaky.rows == rows.rows and look.rows == len(rows.rows)


def test_a_logger_that_fails_slowly_is_paused(monkeypatch):
    monkeypatch.setattr(outbox, "SLOW_FAILURE", 0)
    fit([flaky := Flaky(range(2, 100), RuntimeError)])
    assert flaky.calls == 3


def test_a_mistake_at_the_start_is_an_error():
    with pytest.raises(ValueError, match="no answer"):
        fit([Flaky([1], ValueError)])


@contextmanager
def mlflow_server():
    """Enough of MLflow's REST interface for a run. `fault` is a status, or "silence"."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests += 1
            if server.fault == "silence":
                return time.sleep(8)
            if not server.fault:
                server.metrics += json.loads(body or "{}").get("metrics", [])
            info = {"run_id": "a" * 32, "experiment_id": "1", "status": "RUNNING"}
            answer = {"experiment": {"experiment_id": "1"}, "run": {"info": info}, "run_info": info}
            self.send_response(server.fault or 200)
            self.end_headers()
            self.wfile.write(b"Try later" if server.fault else json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.requests, server.metrics = None, 0, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "since"), [(503, 0), (503, 3), (429, 3), ("silence", 3)])
def test_an_mlflow_server_that_is_down_is_asked_once_and_loses_no_row(monkeypatch, fault, since):
    pytest.importorskip("mlflow")
    from torchbed.loggers.mlflow import MLflowLogger

    class Outage(Callback):
        def on_step_end(self, context):
            if context.progress.step == since:
                server.fault, server.requests = fault, 0

        def on_fit_end(self, context):
            server.fault, self.requests = None, server.requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with mlflow_server() as server:
        server.fault = None if since else fault
        logger = MLflowLogger(f"http://127.0.0.1:{server.server_port}")
        fit([logger, rows := Rows()], outage := Outage())
    sent = [each for each in server.metrics if each["key"] == "train/loss_step"]
    assert {int(x["step"]): x["value"] for x in sent} == rows.column("train/loss_step")
    assert outage.requests == 1


@pytest.mark.slow
def test_odd_names_cost_mlflow_no_row(tmp_path, caplog):
    pytest.importorskip("mlflow")
    from torchbed.loggers.mlflow import MLflowLogger

    names = [
        "recall@5",
        "f1 (macro)",
        "f1 [macro]",
        "../up",
        "a//b/",
        "/a",
        ".",
        "x" * 300,
        "plain",
    ]

    class Odd(Callback):
        def on_fit_end(self, context):
            for value, name in enumerate(names):
                context.log(name, value)

    fit([logger := MLflowLogger()], Odd(), folder=tmp_path, config={"odd@key": 1})
    data = logger.client.get_run(logger.run_id).data
    odd = {name: x for name, x in data.metrics.items() if "train/" not in name}
    assert sorted(odd.values()) == list(range(len(names))) and odd["recall_at_5"] == 0
    assert data.params == {"odd_at_key": "1"} and "Logger" not in caplog.text


@pytest.mark.parametrize("step", [4, 11])
def test_a_running_tensorboard_shows_one_curve_after_the_first_resume(tmp_path, step):
    class Crash(Callback):
        def on_step_end(self, context):
            if context.progress.step == step:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit([TensorBoardLogger()], ModelCheckpoint(), Crash(), folder=tmp_path)
    watching = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    resume = tmp_path if step > 7 else None  # before that, there is no checkpoint
    fit([TensorBoardLogger()], ModelCheckpoint(), folder=tmp_path, ckpt_path=resume)
    assert [each.step for each in watching.Reload().Tensors("train/loss_step")] == [*range(1, 15)]
