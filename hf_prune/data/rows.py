"""From a row of a table to its text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..support.errors import PruningError, suggest
from .readers import TABLE_HINT
from .sources import TextSource

_USUAL_COLUMNS = ("messages", "conversations", "conversation", "text", "content", "sentence", "document")
#: ShareGPT's keys and roles, and those of chat templates.
_KEYS, _ROLES = {"from": "role", "value": "content"}, {"human": "user", "gpt": "assistant"}
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _spellings(name: str, columns: Iterable[Any]) -> list[Any]:
    """The rows of one file may differ in a key's letter case."""
    return [column for column in columns if _plain(column) == _plain(name)]


def by_plain_name(columns: Iterable[Any]) -> dict[str, Any]:
    """The columns, under their names in lower case and without spaces around them."""
    return {_plain(column): column for column in columns}


def find_column(name: str, columns: Iterable[Any], owner: str) -> Any:
    """The column of this name or, failing that, of this name in another letter case."""
    columns = list(columns)
    found = name if name in columns else by_plain_name(columns).get(_plain(name))
    if found is None:
        raise PruningError(f"{owner} has the columns {columns}, not {name!r}.{suggest(name, map(str, columns))}")
    return found


def row_text(row: Any, source: TextSource, tokenizer: Any) -> str:
    """The text of a string, a conversation or a row that holds one. It is empty for an empty row."""
    value = _read_row(row, source) if isinstance(row, Mapping) else row
    if isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value):
        value = _render_chat(value, source, tokenizer) if value else None
    if value is not None and not isinstance(value, str):
        raise PruningError(f"Expected text or chat messages in {source.label}, not {value!r:.80}.")
    return value.replace("\r\n", "\n") if value and value.strip() else ""


def _read_row(row: Mapping[str, Any], source: TextSource) -> Any:
    def cell(column: str) -> Any:
        names = [find_column(column, row, source.label), *_spellings(column, row)]
        return next((row[name] for name in names if row[name] is not None), "")

    if source.template is not None:
        pieces = re.split(r"\{(\w+)\}", source.template)
        if len(pieces) == 1:
            raise PruningError(f"The template {source.template!r:.80} names no column, as '{{text}}' would.")
        pieces[1::2] = cells = [str(cell(column)) for column in pieces[1::2]]
        return "".join(pieces) if "".join(cells).strip() else None
    if source.column is not None:
        return cell(source.column)
    by_name = by_plain_name(row)
    if "role" in by_name:
        raise PruningError(f"Each row of {source.label} is one chat message. Give a list of messages for each row.")
    usual = [row[column] for name in _USUAL_COLUMNS for column in _spellings(name, row)]
    if usual:
        return next((value for value in usual if value), None)
    # A lone header with a separator in it is a table that was split on the wrong character, or a first line of text.
    if len(row) == 1 and f"_{str(*by_name)}".replace("-", "_").isidentifier():
        return next(iter(row.values()))
    raise PruningError(
        f"Cannot tell which column of {source.label} holds the text: it has {list(row)}. Call one 'text', or give a "
        f"column or a template, by TextSource or by --text-column and --text-template. {TABLE_HINT}"
    )


def _render_chat(messages: Sequence[Mapping[str, Any]], source: TextSource, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    cleaned = [_clean_message(message, source) for message in messages]
    if not getattr(tokenizer, "chat_template", None):
        raise PruningError(f"{source.label} holds chat messages, and the tokenizer has no chat template.")
    try:
        text = tokenizer.apply_chat_template(cleaned, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise PruningError(
            f"The model's chat template refuses a conversation in {source.label}: {error}. It is {cleaned!r:.200}"
        ) from error
    for message in cleaned:
        if (
            message["role"] not in _USUAL_ROLES
            and isinstance(said := message["content"], str)
            and said.strip() not in text
        ):
            raise PruningError(
                f"The model's chat template leaves out the role {message['role']!r}, which {source.label} has."
            )
    return text


def _clean_message(message: Mapping[str, Any], source: TextSource) -> dict[str, Any]:
    """Arrow gives every message every key that any has, and templates take a key's presence for a value."""
    given = {_plain(key): value for key, value in message.items() if value is not None}
    given = {key if "role" in given else _KEYS.get(key, key): value for key, value in given.items()}
    role = _plain(given.get("role", ""))
    if not (role and by_plain_name(message).keys() & {"content", "value", "tool_calls", "function_call"}):
        raise PruningError(f"Chat messages need 'role' and 'content'. One in {source.label} is {message!r:.200}.")
    return {"content": "", **given, "role": _ROLES.get(role, role)}
