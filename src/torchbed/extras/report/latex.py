"""Text and tables in LaTeX. They need no package but booktabs."""

import re
import unicodedata
from collections.abc import Sequence

from torchbed.utils.errors import warn_once
from torchbed.utils.text import printable

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_SYMBOLS = "pm times uparrow downarrow rightarrow leq geq approx infty"
_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ±×↑↓→≤≥≈∞"  # noqa: RUF001
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After \\, these would start its arguments.
    **{char: f"$\\{x}$" for char, x in zip(_LETTERS, f"{_GREEK} {_SYMBOLS}".split(), strict=True)},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{NO-BREAK SPACE}": "~",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
}
# What pdfLaTeX has in its default fonts, beside ASCII.
_OF_PDFLATEX = re.compile("[À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆ-ďĚěĞğİıŁ-ńŇňŐ-ŕŘ-šŤťŮ-űŸ-žµ°²³·–—‘’“”…€]")  # noqa: RUF001


def escape(text: str) -> str:
    """Returns LaTeX that shows the text as it is."""
    escaped = "".join(map(_escape_char, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # Two of these would become one sign.


def number(text: str) -> str:
    """Like `escape`, but with a real minus, and a dash for a missing number."""
    return "--" if text == "-" else re.sub(r"(?<![\w}])-", "$-$", escape(text))


def tabular(cells: Sequence[Sequence[str]], text_columns: int, notes: Sequence[str]) -> str:
    """The cells are LaTeX already. The notes follow as comments."""
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    alignment = "l" * text_columns + "r" * (len(cells[0]) - text_columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
    lines += [r"\bottomrule", r"\end{tabular}", *(f"% {printable(note)}" for note in notes)]
    return "\n".join([*lines, ""])


def _escape_char(char: str) -> str:
    if char in _ESCAPES or char.isascii() or _OF_PDFLATEX.match(char):
        return _ESCAPES.get(char, char)
    warn_once(
        "Some names have letters that pdfLaTeX lacks, and shows as numbers. Give those names a "
        "--label, or compile with XeLaTeX or LuaLaTeX and a font that has them."
    )
    return rf"\ifdefined\Umathcode {char}\else U+{ord(char):04X}\fi{{}}"
