"""Column names: the usual ones, and finding one however it is spelt."""

from collections.abc import Iterable

from ..support.errors import PruningError, suggest

CHAT_COLUMNS = ("messages", "conversations", "conversation")
TEXT_COLUMNS = (*CHAT_COLUMNS, "text", "content", "sentence", "document")
#: The columns with the text that goes with an image or a clip.
CAPTION_COLUMNS = ("text", "transcription", "transcript", "sentence", "caption", "captions", "normalized_text")
WORD_COLUMNS = ("tokens", "words")
LABEL_COLUMNS = ("labels", "label")


def plain(name: object) -> str:
    return str(name).strip().lower()


def by_plain_name(columns: Iterable[str]) -> dict[str, str]:
    """The columns, under their names in lower case and without spaces around them."""
    return {plain(column): column for column in columns}


def find_column(name: str, columns: Iterable[str], owner: str) -> str:
    """The column of this name or, failing that, of this name in another letter case."""
    columns = list(columns)
    found = name if name in columns else by_plain_name(columns).get(plain(name))
    if found is None:
        raise PruningError(f"{owner} has the columns {columns}, not {name!r}.{suggest(name, map(str, columns))}")
    return found
