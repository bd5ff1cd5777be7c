"""From a row of a table to its text."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

from transformers import PreTrainedTokenizerBase

from ..support.errors import PruningError
from .chats import Message, from_json, is_chat, render_chat
from .columns import CAPTION_COLUMNS, CHAT_COLUMNS, TEXT_COLUMNS, WORD_COLUMNS, by_plain_name, find_column, plain
from .sources import TextSource

#: Columns that make one text, in this order. The first and the last must be there.
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
)


def row_text(row: object, source: TextSource, tokenizer: PreTrainedTokenizerBase) -> str:
    """The text of a string, a conversation or a row that holds one. It is empty for an empty row."""
    value, tools = row, None
    if isinstance(row, Mapping):
        tools = _cell(row, "tools")
        value = _read_row(row, source) if source.template is None else _fill(source.template, row, source, tokenizer)
    if is_chat(value):
        value = render_chat(value, tools, tokenizer, source.label)
    if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        value = " ".join(value)
    if value is None or (isinstance(value, Real) and value != value):  # pandas writes NaN for a missing text
        return ""
    if not isinstance(value, str):
        raise PruningError(f"Expected text or chat messages in {source.label}, not {value!r:.80}.")
    return clean_text(value) if value.strip() else ""


def caption_of(row: object, source: TextSource, columns: Iterable[str] = CAPTION_COLUMNS) -> str:
    """The text that goes with a row's image or clip, or the first of several. It is empty if there is none."""
    if not isinstance(row, Mapping):
        return ""
    if source.template is not None:
        return clean_text(_fill(source.template, row, source, None)).strip()
    for column in columns if source.column is None else [find_column(source.column, row, source.label)]:
        value = _cell(row, column)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str | int) and str(value).strip():
            return clean_text(str(value)).strip()
    return ""


def chat_of(row: object, column: str | None = None) -> Sequence[Message]:
    """The conversation that a row is or holds. It is empty if there is none."""
    cells = (
        [from_json(_cell(row, name)) for name in (column or "", *CHAT_COLUMNS)] if isinstance(row, Mapping) else [row]
    )
    return next((cell for cell in cells if is_chat(cell) and cell), [])


def as_list(cell: object) -> object:
    """The list that a CSV file's cell holds, as JSON or as pandas writes one, or else the cell."""
    if not (isinstance(cell := from_json(cell), str) and cell.startswith("[")):
        return cell
    try:  # an array of numpy's has no commas, and Python would join its strings
        return ast.literal_eval(re.sub(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\s*,?""", r"\1,", cell))
    except (ValueError, SyntaxError):
        return cell


def clean_text(text: str) -> str:
    """With Unix line ends, and "?" for half a character, which JSON can hold and no tokenizer takes."""
    return text.replace("\r\n", "\n").encode(errors="replace").decode()


def _cell(row: Mapping[str, object], name: str) -> object:
    """The value under this name in any letter case, for the rows of one file may differ in that. None if empty."""
    values = [row.get(name), *(value for column, value in row.items() if plain(column) == plain(name))]
    value = next((value for value in values if value is not None), None)
    if plain(name) in WORD_COLUMNS:
        return as_list(value)
    return from_json(value) if plain(name) in CHAT_COLUMNS else value


def _fill(
    template: str, row: Mapping[str, object], source: TextSource, tokenizer: PreTrainedTokenizerBase | None
) -> str:
    """The template with the row's cells in it, or nothing if they are all empty. Other braces stay as they are."""
    cells = []

    def cell_text(match: re.Match[str]) -> str:
        if plain(match[1]) not in by_plain_name(row) and not re.fullmatch(r"\w[\w -]*", match[1]):
            return match[0]
        value = _cell(row, find_column(match[1], row, source.label))
        if is_chat(value) and all(by_plain_name(message).keys() & {"role", "from"} for message in value):
            value = render_chat(value, _cell(row, "tools"), tokenizer, source.label)
        cells.append("" if value is None else str(value))
        return cells[-1]

    text = re.sub(r"\{([^{}]+)\}", cell_text, template)
    if not cells:
        raise PruningError(f"The template {template!r:.80} names no column, as '{{text}}' would.")
    return text if "".join(cells).strip() else ""


def _read_row(row: Mapping[str, object], source: TextSource) -> object:
    if source.column is not None:
        return _cell(row, find_column(source.column, row, source.label))
    columns = by_plain_name(row)
    if "role" in columns:
        raise PruningError(f"Each row of {source.label} is one chat message. Give a list of messages for each row.")
    usual = [_cell(row, name) for name in TEXT_COLUMNS if name in columns]
    usual += [words for name in WORD_COLUMNS if isinstance(words := _cell(row, name), list)]
    exchanges = [names for names in _EXCHANGES if names[0] in columns and names[-1] in columns]
    if usual:
        return next(filter(None, usual), None)
    if exchanges:
        return _joined([part for name in exchanges[0] if (part := _cell(row, name)) not in (None, "")])
    # A lone header that is no name is the first line of a text.
    if len(row) == 1 and re.fullmatch(r"[\w-]*", next(iter(columns))):
        return next(iter(row.values()))
    raise PruningError(
        f"Cannot tell which column of {source.label} holds the text: it has {list(row)}. Call one 'text', or give a "
        "column or a template, by TextSource or by --text-column and --text-template."
    )


def _joined(parts: list[object]) -> object:
    """One conversation, or one text with a line break wherever two parts would touch."""
    if any(isinstance(part, list) for part in parts):
        return [message for part in parts for message in (part if isinstance(part, list) else [part])]
    text = ""
    for part in map(str, parts):
        text += f"\n{part}" if text[-1:].strip() and part[:1].strip() else part
    return text
