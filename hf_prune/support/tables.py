"""Tables in plain text and in Markdown."""

import re
from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


def format_flops(count: float) -> str:
    return format_bytes(count).removesuffix("B").rstrip()


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in (header, *rows)
    ]
    return "\n".join(lines)


def markdown_text(text: object) -> str:
    """Text on one line that no Markdown or HTML reader takes for markup, a link or maths."""
    line = " ".join(str(text).split())
    markup = r"[\\`*\[\]<>|&$~@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+](?= )|^[#=]|(?<=^\d)[.)](?= )|#$"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", line)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], bold: Sequence[bool] = ()) -> str:
    """`bold` says, for each row, whether to stress it."""
    cells = [[markdown_text(cell) for cell in row] for row in (header, *rows)]
    for row, stressed in zip(cells[1:], bold, strict=False):
        row[:] = [f"**{cell}**" if stressed and cell else cell for cell in row]
    return "\n".join(f"| {' | '.join(row)} |" for row in (cells[0], ["---"] * len(header), *cells[1:]))
