"""Tables that read well in a terminal and paste as Markdown."""

from collections.abc import Mapping, Sequence

from etude.utils.console import printable


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(map(_cell, rows[0])), *(list(map(_cell, row.values())) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(text: str) -> str:
    return " ".join(printable(text).split()).replace("|", r"\|")
