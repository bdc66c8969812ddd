"""Rendering a summary as HTML or LaTeX. All text is escaped, since it includes users' labels."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

# A bracket or a star at the start of a row would be parsed as an option of the line break.
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_MINUS_SIGN = re.compile(r"(?<!\S)-(?=\d)")
# The classes stop MathJax from parsing dollar signs in labels.
HTML_OPENING = '<div class="tex2jax_ignore mathjax_ignore">'


class Table(NamedTuple):
    """Cells of text. The first `label_count` columns label the rows."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_count: int


def _render_html_row(cells: Sequence[str], label_count: int, tag: str = "td") -> str:
    alignments = ("left" if index < label_count else "right" for index in range(len(cells)))
    elements = (
        f'<{tag} style="text-align: {alignment}; padding: 0.2em 0.6em">{escape(cell)}</{tag}>'
        for cell, alignment in zip(cells, alignments, strict=True)
    )
    return f"<tr>{''.join(elements)}</tr>"


def _render_html_table(table: Table) -> str:
    header = (
        f"<thead>{_render_html_row(table.header, table.label_count, 'th')}</thead>"
        if table.header
        else ""
    )
    rows = "\n".join(_render_html_row(row, table.label_count) for row in table.rows)
    return f'<table style="margin-bottom: 1em">{header}<tbody>\n{rows}\n</tbody></table>'


def render_html(title: str, facts: Mapping[str, str], parts: Sequence[str | Table]) -> str:
    """Return a `div`."""
    body = [
        f"<p>{escape(part)}</p>" if isinstance(part, str) else _render_html_table(part)
        for part in [Table((), list(facts.items()), 2), *parts]
    ]
    opening = f"{HTML_OPENING}<p><strong>{escape(title)}</strong></p>"
    return "\n".join([opening, *body, "</div>"])


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally, with a true minus sign before a number."""
    return _MINUS_SIGN.sub("$-$", " ".join(text.split()).translate(_LATEX_ESCAPES)).replace(
        "--", "-{}-"
    )


def _render_tabular(columns: str, *blocks: Sequence[Sequence[str]]) -> str:
    escaped = [[list(map(escape_latex, row)) for row in block] for block in blocks]
    return join_tabular(columns, escaped)


def join_tabular(columns: str, blocks: Sequence[Sequence[Sequence[str]]]) -> str:
    """Return a `tabular` of cells that are LaTeX already, with a rule between the `blocks`."""
    lines = "\\midrule\n".join(
        "".join(" & ".join(row) + " \\\\\n" for row in block) for block in blocks
    )
    return f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{lines}\\bottomrule\n\\end{{tabular}}"


def render_latex(title: str, facts: Mapping[str, str], parts: Sequence[str | Table]) -> str:
    """Return paragraphs that are valid in the body text or inside a `table` float."""
    blocks = [
        rf"\textbf{{{escape_latex(title)}}}",
        _render_tabular(r"lp{0.65\linewidth}", list(facts.items())),
    ]
    for part in parts:
        if isinstance(part, str):
            blocks.append(escape_latex(part))
        else:
            columns = "l" * part.label_count + "r" * (len(part.header) - part.label_count)
            blocks.append(_render_tabular(columns, [part.header], part.rows))
    return "\n\n\\medskip\n".join(f"\\noindent {block}" for block in blocks) + "\n"
