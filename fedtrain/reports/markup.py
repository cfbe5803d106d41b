"""Formats a table as LaTeX or Markdown, and escapes the user's text in it."""

from __future__ import annotations

import re
from collections.abc import Callable

Rows = list[list[str]]

_IN_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the end of a row, these two would be taken for its arguments.
    "*": "{*}",
    "±": r"$\pm$",
    "²": "$^2$",
}


def as_latex(rows: Rows) -> str:
    """Returns a tabular that needs no package. The first row is the header."""

    def line(row: list[str]) -> str:
        cells = ("".join(_IN_LATEX.get(c, c) for c in " ".join(cell.split())) for cell in row)
        return " & ".join(cells) + r" \\"

    header, *body = map(line, rows)
    begin, end = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\end{tabular}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", end, ""])


def as_markdown(rows: Rows) -> str:
    def line(row: list[str]) -> str:
        # An underscore within a word is no emphasis, and flags' names are full of them.
        signs = r"([\\`*~|<>\[\]&$!]|(?<![^\W_])_|_(?![^\W_]))"
        cells = (re.sub(signs, r"\\\1", " ".join(cell.split())) for cell in row)
        return f"| {' | '.join(cells)} |"

    header, *body = map(line, rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body, ""])


TABLES: dict[str, Callable[[Rows], str]] = {"tex": as_latex, "md": as_markdown}
