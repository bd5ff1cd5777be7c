"""The built-in corpus: the running interpreter's language reference and standard library."""

import importlib
import sysconfig
import zlib
from pathlib import Path

_HELD_OUT_EVERY = 8
_PASSAGE_CHARACTERS = 2000
#: Modules whose names start so are mostly tables of data.
_DATA_MODULES = ("_", "this", "antigravity")


def python_corpus(held_out: bool) -> tuple[list[str], list[str]]:
    """Return passages of prose and of code. One in eight is held out, and no passage is in both parts."""
    topics = importlib.import_module("pydoc_data.topics").topics
    # The reference repeats paragraphs under several topics.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = [path.read_text(encoding="utf-8") for path in files if not path.name.startswith(_DATA_MODULES)]
    prose = _passages(list(paragraphs))
    code = [passage for source in sources for passage in _passages(source.split("\n\n"))]

    def part(passages: list[str]) -> list[str]:
        return [text for text in passages if (zlib.crc32(text.encode()) % _HELD_OUT_EVERY == 0) == held_out]

    return part(prose), part(code)


def _passages(paragraphs: list[str]) -> list[str]:
    passages = [""]
    for paragraph in paragraphs:
        if len(passages[-1]) > _PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] += paragraph + "\n\n"
    return passages
