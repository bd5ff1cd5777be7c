"""Conversations about images or audio, in the form that a processor's chat template takes."""

import re
from collections.abc import Iterator, Mapping

from .chats import Message, clean_message
from .media import Medium
from .rows import caption_of, chat_of
from .sources import TextSource

_REQUESTS = {Medium.IMAGE: "Describe this image.", Medium.AUDIO: "What is in this clip?"}


def media_in_chat(row: object, medium: Medium) -> list[object]:
    """The images or clips that are in the parts of a conversation's messages, and not in a column beside it."""
    contents = (value for message in chat_of(row) for value in message.values() if isinstance(value, list))
    parts = [part for content in contents for part in content if _medium_of_part(part) is medium]
    return [cell for part in parts if (cell := _cell_of(part, medium)) is not None]


def chat_about(row: object, media: Mapping[Medium, list[object]], source: TextSource) -> list[Message]:
    """The row's conversation, with each of the media at its marker. If there are no markers, they open it."""
    given = chat_of(row, source.column) or _exchange(row, next(iter(media)), source)
    messages = [clean_message(message, source.label) for message in given]
    contents = [list(_parts(message["content"])) for message in messages]
    opening = contents[next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)]
    for medium, items in media.items():
        if not any(_medium_of_part(part) is medium for content in contents for part in content):
            opening[:0] = [{"type": str(medium)} for _ in items]
        markers = [part for content in contents for part in content if _medium_of_part(part) is medium]
        if len(markers) != len(items):
            raise ValueError(f"its messages have {len(markers)} places for an {medium}, and it has {len(items)}.")
        for part, item in zip(markers, items, strict=True):
            part.clear()
            part |= {"type": str(medium), str(medium): item}
    # A processor would fetch what any other part names, such as a video.
    contents = [[p for p in content if p.get("type") == "text" or _medium_of_part(p) in media] for content in contents]
    return [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]


def _exchange(row: object, medium: Medium, source: TextSource) -> list[Message]:
    """A conversation for a row that has a question and its answer, a caption, or no text."""
    question, answer = (caption_of(row, TextSource(None), names) for names in (["question", "prompt"], ["answer"]))
    answer = answer or caption_of(row, source)
    asked: Message = {"role": "user", "content": question or _REQUESTS[medium]}
    return [asked, {"role": "assistant", "content": answer}] if answer else [asked]


def _parts(content: object) -> Iterator[dict[str, object]]:
    """In a text, LLaVA's "<image>" marks the place of one."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, Mapping):
            yield dict(part)
            continue
        for index, piece in enumerate(re.split(r"\n?<(image|audio)>\n?", str(part))):
            if piece:
                yield {"type": piece} if index % 2 else {"type": "text", "text": piece}


def _medium_of_part(part: object) -> Medium | None:
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    return next((medium for medium in Medium if medium in kind), None)


def _cell_of(part: Mapping[str, object], medium: Medium) -> object:
    cells = (part.get(key) for key in (str(medium), "path", "url", f"{medium}_url"))
    cell = next((cell for cell in cells if cell is not None), None)
    return cell["url"] if isinstance(cell, Mapping) and "url" in cell else cell
