"""The logger for MLflow."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import column_of
from parts import GAN, TEXT, Rows
from test_loggers import fit

from torchbed.engine import Callback


@pytest.mark.slow
def test_mlflow_holds_one_run_across_a_restart(shell):
    mlflow = pytest.importorskip("mlflow")
    first = shell.train(*GAN, "logger=[csv,mlflow]", "trainer.max_epochs=1").succeeds()
    assert (
        "Warning"
        not in first + shell.train("ckpt_path=run", "trainer.max_epochs=2", GAN[-1]).succeeds()
    )
    client = mlflow.MlflowClient(f"sqlite:///{shell.folder}/logs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("gan").experiment_id])
    history = client.get_metric_history(run.info.run_id, "val/generator")
    assert [(m.step, m.value) for m in history] == column_of(shell.folder / "run", "val/generator")
    assert run.info.status == "FINISHED" and run.data.params["model.noise_size"] == "32"
    assert len(client.list_artifacts(run.info.run_id, "val/samples")) == 2
    assert len(client.list_artifacts(run.info.run_id, "val/plot")) == 2
    text = client.download_artifacts(run.info.run_id, "val/sample/00000020.txt", shell.folder)
    assert Path(text).read_text("utf-8") == TEXT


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
    from torchbed.extras.mlflow.logger import MLflowLogger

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
    from torchbed.extras.mlflow.logger import MLflowLogger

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
