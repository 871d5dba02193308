"""Tables as Markdown, which also reads well in a terminal, and as LaTeX and CSV. Cells are plain text in all."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from .printable import printable

MISSING = "-"
_MARKUP = re.compile(r"[\\|<*`]|\](?=\()")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "−": "$-$", "λ": r"$\lambda$", "Δ": r"$\Delta$"}
    | {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεζηθικμνξπρστυφχψω"}
)
_FIGURE = re.compile(r"[-+]?\d")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table. Markup in cells is escaped, None becomes a dash, and numeric columns align right."""
    lines = [[markdown_text(cell_text(value)) for value in row] for row in (header, *rows)]
    columns = list(zip(*lines, strict=True))
    widths = [max(3, *map(cell_len, column)) for column in columns]
    right = list(map(_is_numeric, columns))
    lines.insert(1, ["-" * (width - 1) + (":" if flag else "-") for width, flag in zip(widths, right, strict=True)])
    return "\n".join("| " + " | ".join(map(_pad, line, widths, right)) + " |" for line in lines)


def _pad(cell: str, width: int, aligns_right: bool) -> str:
    padding = " " * (width - cell_len(cell))  # A Chinese character takes two columns.
    return padding + cell if aligns_right else cell + padding


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def latex_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a LaTeX `table` that shrinks to the line width. It needs the packages booktabs and graphicx."""
    lines = [list(map(cell_text, row)) for row in (header, *rows)]
    columns = "".join("r" if _is_numeric(column) else "l" for column in zip(*lines, strict=True))
    top, *body = (" & ".join(cell.translate(_LATEX_ESCAPES) for cell in line) + r" \\" for line in lines)
    parts = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", top, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    opening = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{printable(caption).translate(_LATEX_ESCAPES)}}}"]
    fitted = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    return "\n".join([*opening, fitted, "\n".join(parts) + "}", r"\end{table}"])


def csv_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV with full-precision numbers. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue()


def _is_numeric(column: Sequence[str]) -> bool:
    return all(cell == MISSING or _FIGURE.match(cell) for cell in column[1:])


def cell_text(value: object) -> str:
    if value is None:
        return MISSING
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return printable(str(value))
