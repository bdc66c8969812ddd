"""A table with one column for each result, whose numbers align on their decimal points."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any, Self, final

from vbjax.dataframe import markup
from vbjax.dataframe.summary import wrap_paragraph

# A block is a group of rows between two rules. A row is its label, and then one cell a result.
Block = Sequence[Sequence[str]]

_INTEGER_PART = re.compile(r"[^\d]*[\d,]*")
_CELL_STYLE = "padding: 0.15em {}; text-align: {}; font-variant-numeric: tabular-nums"
_RULE_STYLE = "border-top: 1px solid"


def _split_number(cell: str) -> tuple[str, str]:
    """Return the text up to the end of the integer part, and the rest."""
    match = _INTEGER_PART.match(cell)
    assert match is not None
    return match[0], cell[match.end() :]


def _align_column(headings: Sequence[str], cells: Sequence[str]) -> list[str]:
    """Return the `headings` centred above the `cells`, all of one width."""
    parts = list(map(_split_number, cells))
    left, right = (max(map(len, side)) for side in zip(*parts, strict=True))
    lines = [*headings, *(f"{head:>{left}}{tail:<{right}}" for head, tail in parts)]
    width = max(map(len, lines))
    return [f"{line:^{width}}" for line in lines]


def _render_text(headings: Block, blocks: Sequence[Block], note: str) -> str:
    rows = [row for block in blocks for row in block]
    labels, *cell_columns = zip(*rows, strict=True)
    _, *heading_columns = zip(*headings, strict=True)
    columns = map(_align_column, heading_columns, cell_columns)
    labels = (*(row[0] for row in headings), *labels)
    width = max(map(len, labels))
    lines = [
        "   ".join([f"{label:{width}}", *cells])
        for label, *cells in zip(labels, *columns, strict=True)
    ]
    rule, remaining = "-" * len(lines[0]), iter(lines)
    sections = ["\n".join(next(remaining).rstrip() for _ in block) for block in [headings, *blocks]]
    return "\n".join([rule, f"\n{rule}\n".join(sections), rule, wrap_paragraph(note)])


@final
class ResultTable(str):
    """Results side by side: plain text at a prompt, and HTML in a notebook."""

    _headings: Block
    _blocks: Sequence[Block]
    _note: str

    def __new__(cls, headings: Block, blocks: Sequence[Block], note: str) -> Self:
        self = super().__new__(cls, _render_text(headings, blocks, note))
        self._headings, self._blocks, self._note = headings, blocks, note
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._headings, self._blocks, self._note

    def __repr__(self) -> str:
        return str(self)

    def to_html(self) -> str:
        """Render the table as HTML.

        Returns
        -------
        str
            A `div`, in which labels from the data are escaped.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> "<table" in vb.tabulate_results([study]).to_html()
        True
        """

        def render_cell(text: str, padding: str, alignment: str, tag: str = "td") -> str:
            style = _CELL_STYLE.format(padding, alignment)
            return f'<{tag} style="{style}">{escape(text)}</{tag.split()[0]}>'

        def render_number(cell: str) -> str:
            head, tail = _split_number(cell)
            left = render_cell(head, "0 0.15em 1em", "right")
            return left + render_cell(tail, "1em 0.15em 0", "left")

        def render_heading(cell: str) -> str:
            return render_cell(cell, "0.6em", "center", 'th colspan="2"')

        def render_block(block: Block, tag: str, render: Any) -> str:
            rows = (
                f"<tr>{render_cell(label, '0.6em', 'left')}{''.join(map(render, cells))}</tr>"
                for label, *cells in block
            )
            return "\n".join([f'<{tag} style="{_RULE_STYLE}">', *rows, f"</{tag}>"])

        return "\n".join(
            [
                markup.HTML_OPENING,
                '<table style="border-collapse: collapse; border-bottom: 1px solid">',
                render_block(self._headings, "thead", render_heading),
                *(render_block(block, "tbody", render_number) for block in self._blocks),
                f"</table><p>{escape(self._note)}</p></div>",
            ]
        )

    _repr_html_ = to_html

    def to_latex(self) -> str:
        """Render the table as LaTeX.

        Returns
        -------
        str
            A `tabular` for the `booktabs` package, and its note. Labels from the data are escaped.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> "toprule" in vb.tabulate_results([study]).to_latex()
        True
        """
        _, *heading_columns = zip(*self._headings, strict=True)
        _, *cell_columns = zip(*(row for block in self._blocks for row in block), strict=True)

        def render_column(cells: Sequence[str]) -> list[str]:
            """Pad each cell to one width with phantoms, so that centring aligns the points."""
            parts = [tuple(map(markup.escape_latex, _split_number(cell))) for cell in cells]
            heads, tails = zip(*map(_split_number, cells), strict=True)
            left, right = (markup.escape_latex(max(side, key=len)) for side in (heads, tails))
            return [
                rf"\phantom{{{left}}}\llap{{{head}}}\rlap{{{tail}}}\phantom{{{right}}}"
                for head, tail in parts
            ]

        columns = [
            [*map(markup.escape_latex, headings), *render_column(cells)]
            for headings, cells in zip(heading_columns, cell_columns, strict=True)
        ]
        cell_rows = zip(*columns, strict=True)
        blocks = [
            [[markup.escape_latex(row[0]), *next(cell_rows)] for row in block]
            for block in [self._headings, *self._blocks]
        ]
        tabular = markup.join_tabular("l" + "c" * len(columns), blocks)
        note = markup.escape_latex(self._note)
        return f"\\noindent {tabular}\n\n\\smallskip\n\\noindent {{\\footnotesize {note}\\par}}\n"
