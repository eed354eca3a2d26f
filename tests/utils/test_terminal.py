"""Tables and the progress bar: in a pipe, a terminal and a notebook."""

import re

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from torchbed.utils.terminal import table_for_terminal, wrap_lines
from torchbed.utils.text import format_table, printable

TEXTS = ["[bold]x[/bold]", "[/nothing]", ":smile:", "\x1b[31m", "a\nb", "日本語", "x" * 300, "\\["]


@given(st.lists(st.sampled_from(TEXTS), min_size=1, max_size=4))
def test_a_plain_table_has_one_line_per_row_and_keeps_its_text(cells):
    header, rule, row = format_table([["name"] * len(cells), cells]).split("\n")
    assert row.split() == list(map(printable, cells))
    assert header.split() == ["name"] * len(cells) and set(rule) == {"-"}


def test_forced_colours_do_not_reach_a_pipe(shell):
    env = {"FORCE_COLOR": "1", "COLUMNS": "20"}
    output = shell.python(ROOT / "train.py", "debug=fdr", **env).succeeds()
    assert "\x1b" not in output and "\r" not in output
    assert re.search(r"^net.head +Linear +1,290 +N x 128 +N x 10$", output, re.MULTILINE)


@pytest.mark.parametrize("columns", [3, 6, 30])
def test_a_terminal_table_loses_no_text_and_fits_if_it_can(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [[f"[b]{index}" for index in range(columns)], ["0.9907 ± 0.0123"] * columns]
    text = table_for_terminal(rows)
    assert all(title in text for title in rows[0])
    assert text.count("0.9907") == text.count("0.0123") == columns
    assert (max(map(len, text.splitlines())) < 80) == (columns < 30)


CELL = """
from parts import Toy, points, trainer
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.callbacks.progress_bar import ProgressBar
from torchbed.engine import Data

data = Data(points(), {"[bold]<i>": points(9, 1)}, batch_size=10)
result = trainer().fit(Toy(), data, callbacks=[ModelSummary(), ProgressBar(0)])
"""


@pytest.mark.slow
def test_a_notebook_gets_the_table_and_one_bar(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [each["data"]["text/html"] for each in notebook.cells[0].outputs if "data" in each]
    table, bar = shown
    assert "net.4" in table and "parameters" in table
    assert "epoch 2/2" in bar and "] 10/10" in bar and "val/[bold]&lt;i&gt;" in bar


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=12), st.sampled_from([" ", "  "]))
def test_no_line_wraps_inside_a_number(scores, gap):
    fields = [f"val/acc {score:.4f}" for score in scores]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "80")
        text = wrap_lines(gap.join(fields))
    assert max(map(len, text.splitlines())) < 80 and text.split() == " ".join(fields).split()
    assert gap == " " or all(field in text for field in fields)
