"""The logger for Weights & Biases."""

import html
import json
import sys

import pytest
from harness import ROOT, column_of, need_namespaces, result_of
from parts import GAN, TEXT

READ_WANDB = """
import glob, json, struct
from wandb.proto.wandb_internal_pb2 import Record
raw, at, message, rows = open(glob.glob("run/wandb/offline-*/*.wandb")[0], "rb").read(), 7, b"", []
while at + 7 <= len(raw):  # a LevelDB log: blocks of 32 KiB, and records in fragments
    if 32768 - at % 32768 < 7:
        at += 32768 - at % 32768
    _, length, kind = struct.unpack_from("<IHB", raw, at)
    message, at = message + raw[at + 7 : at + 7 + length], at + 7 + length
    if kind in (1, 4):
        items, message = Record.FromString(message).history.item, b""
        rows.append({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items})
print(json.dumps(rows))
"""


@pytest.mark.slow
def test_wandb_offline_in_a_namespace_with_no_network(shell):
    pytest.importorskip("wandb")
    need_namespaces()
    env = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "HOME": str(shell.folder),
    }
    isolated = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable)
    options = ("logger=[csv,wandb]", "logger.wandb.offline=true", "trainer.max_epochs=2")
    output = shell.start(*isolated, ROOT / "train.py", *GAN, *options, **env).succeeds()
    assert "Warning" not in output and result_of(shell.folder / "run")["status"] == "finished"
    rows = json.loads(shell.start(*isolated, "-c", READ_WANDB, **env).succeeds())
    logged = [(row["global_step"], row["val/generator"]) for row in rows if "val/generator" in row]
    assert logged == column_of(shell.folder / "run", "val/generator")
    media = next(shell.folder.glob("run/wandb/offline-*/files/media"))
    assert list(media.glob("images/**/samples*.png")) and list(media.glob("images/**/plot*.png"))
    assert html.escape(TEXT) in next(media.glob("html/**/*.html")).read_text("utf-8")
