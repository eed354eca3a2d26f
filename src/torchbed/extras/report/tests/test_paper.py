"""The table and the figure for a paper."""

import re
import shutil

import numpy as np
import pytest
from harness import need
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_report import REPORT, write_run

from torchbed.extras.report import latex, paper
from torchbed.extras.report.finding import find_runs
from torchbed.extras.report.style import Style
from torchbed.extras.report.table import Table


def cells_of(tex):
    return [
        line.removesuffix(r" \\").split(" & ") for line in tex.splitlines() if line.endswith(r"\\")
    ]


def write_grid(folder, scores):
    for lr, by_seed in scores.items():
        for seed, score in enumerate(by_seed):
            write_run(folder / f"{lr}-{seed}", lr, seed, float(score), test=float(1 - score))


@given(st.integers(0, 1000), st.integers(2, 5), st.sampled_from([0.0, 0.02, 0.2]))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bold_marks_the_best_and_what_scipy_cannot_tell_from_it(tmp_path_factory, draw, seeds, gap):
    noise = np.random.default_rng(draw).normal(0, 0.01, (3, seeds))
    scores = {lr: 0.2 + lr * gap + noise[lr] for lr in range(3)}
    write_grid(folder := tmp_path_factory.mktemp("runs"), scores)
    _, *rows = cells_of(paper.summary(Table(find_runs([folder])), Style()))
    for column, sign in ((1, 1), (2, -1)):  # The test's best is the validation's worst.
        best = max(scores, key=lambda lr: sign * scores[lr].mean())
        expected = {
            lr
            for lr in scores
            if lr == best or stats.ttest_rel(scores[lr], scores[best]).pvalue > 0.05
        }
        assert {int(row[0]) for row in rows if "textbf" in row[column]} == expected


def test_bold_is_neither_for_survivors_nor_across_other_samples(tmp_path):
    for seed in range(3):
        for lr, split, score in (
            (1, 0, 0.5),
            (2, 0, 0.6),
            (3, 1, 0.8),
            (4, 1, 0.9),
            (5, 2, 0.95),
            (6, 0, 0.99),
        ):
            status = "failed" if (lr, seed) == (6, 0) else "finished"
            root = {"data": {"split_seed": split}}
            write_run(
                tmp_path / f"{lr}-{seed}", lr, seed, score + seed / 1e3, status=status, root=root
            )
    header, *rows = cells_of(
        paper.summary(Table(find_runs([tmp_path])), Style(columns=["model.lr", "val/acc"]))
    )
    assert header == ["model.lr", "val/acc", "n", "failed"]
    assert {row[0] for row in rows if "textbf" in row[1]} == {"2", "4"}


def test_values_that_round_alike_still_get_their_table(tmp_path):
    write_grid(tmp_path, {0.004430375245218269: [0.8], 0.004430111111111111: [0.5]})
    _, *rows = cells_of(paper.summary(Table(find_runs([tmp_path])), Style()))
    assert [row[0] for row in rows] == ["0.00443", "0.00443"]


STYLE = """\
columns: [model.lr, test/acc, val/acc]
labels: {model.lr: η & co, 0.1: Low, test/acc: "Test (%)"}
tex_labels: {val/acc: $A_v$}
percent: [test/acc]
digits: {test/acc: 1, val/acc: 3}
"""


def test_a_style_file_and_the_options_choose_columns_labels_and_digits(shell):
    write_grid(shell.folder / "runs", {0.1: [0.80, 0.82, 0.81], 0.2: [0.5, 0.53, 0.52]})
    (shell.folder / "style.yaml").write_text(STYLE, "utf-8")
    options = ("runs", "--style", "style.yaml", "--label", "0.2=High", "-o", "out")
    output = shell.python("-c", REPORT, *options).succeeds()
    tex = (shell.folder / "out/summary.tex").read_text("utf-8")
    assert output.startswith(tex) and len(output.splitlines()) == len(tex.splitlines()) + 1
    assert cells_of(tex) == [
        [r"$\eta$ \& co", r"Test (\%)", "$A_v$"],
        ["Low", r"19.0 $\pm$ 1.0", r"\textbf{0.810 $\pm$ 0.010}"],
        ["High", r"\textbf{48.3 $\pm$ 1.5}", r"0.517 $\pm$ 0.015"],
    ]
    assert (shell.folder / "out/curves.pdf").read_bytes().startswith(b"%PDF")
    shell.report(*options, "--compare").succeeds()
    *_, high = cells_of((shell.folder / "out/comparison.tex").read_text("utf-8"))
    assert high[:4] == ["High", "+29.3 {*}", "+27.9 to +30.8", "$-$0.293 {*}"]


@pytest.mark.parametrize(
    ("options", "text", "words"),
    [
        (["--columns", "tset/acc"], "", "Did you mean test/acc?"),
        (["--columns", "model.same,val/acc"], "", "rows look alike. Add model.lr"),
        (["--digits", "many"], "", "whole number"),
        (["--label", "model.lr"], "", "NAME=VALUE"),
        (["--better", "val/acc=up"], "", "higher, lower"),
        (["--style", "none.yaml"], "", "not a file"),
        (["--style", "style.yaml"], "colums: [n]", "Did you mean columns?"),
        (["--style", "style.yaml"], "columns: val/acc", "a list like"),
        (["--style", "style.yaml"], "labels: {a: [b]}", "in quotes"),
        (["--style", "style.yaml"], "labels: {a: b", "line 1"),
    ],
)
def test_a_mistake_in_the_style_writes_nothing(shell, options, text, words):
    write_grid(shell.folder / "runs", {0.1: [0.8], 0.2: [0.5]})
    (shell.folder / "style.yaml").write_text(text)
    shell.report("runs", "-o", "out", *options).is_refused(words)
    assert not (shell.folder / "out").exists()


AWKWARD = [
    "[a,b]",
    "*x",
    "a_b&c%d#e$f",
    r"\input{x}~^",
    "<a|b>",
    'it"s--so`',
    "Müller λ≥Ω",
    "数据 þ",
    "a\nb",
]
DOCUMENT = r"""\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}
\input{summary.tex}\par\input{comparison.tex}\par\input{letters.tex}\par
\includegraphics[width=\linewidth]{curves.pdf}\end{document}
"""


@pytest.mark.slow
def test_the_tables_compile_and_show_awkward_names_as_they_are(shell):
    need(shutil.which("pdflatex") and shutil.which("pdftotext"), "needs TeX Live and poppler")
    for number, name in enumerate(AWKWARD):
        for seed in range(2):
            write_run(
                shell.folder / f"runs/{number}-{seed}",
                0.1,
                seed,
                (number + seed**number) / 20,
                **{"my_note": name},
            )
    assert "pdfLaTeX lacks" in shell.report("runs", "--latex", "-o", ".").succeeds()
    shell.report("runs", "--latex", "--compare", "-o", ".").succeeds()
    letters = "\n".join(
        latex.escape(chr(code)) for code in [*range(32, 0x3D0), *range(0x2010, 0x2030)]
    )
    (shell.folder / "letters.tex").write_text(letters, "utf-8")
    (shell.folder / "paper.tex").write_text(DOCUMENT)
    shell.start("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex").succeeds()
    text = re.sub(r"\s", "", shell.start("pdftotext", "-layout", "paper.pdf", "-").succeeds())
    assert all(
        name in text
        for name in ("[a,b]", "*x", "b&c%d#e$f", r"\input{x}", "<a|b>", "s--so", "λ≥", "U+6570")
    )
    assert "Type 3" not in shell.start("pdffonts", "curves.pdf").succeeds()
