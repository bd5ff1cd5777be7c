"""From a conversation to its text, by the tokenizer's chat template."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import TypeGuard

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..support.errors import PruningError
from .columns import by_plain_name, plain

Message = Mapping[str, object]
#: ShareGPT's keys and roles, and those of chat templates.
_KEYS, _ROLES = {"from": "role", "value": "content"}, {"human": "user", "gpt": "assistant"}
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA = ("image", "audio", "video")


def is_chat(value: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value)


def from_json(value: object) -> object:
    """The list that a cell holds as JSON text, or else the cell."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    except ValueError:
        return value


def render_chat(messages: Sequence[Message], tools: object, tokenizer: PreTrainedTokenizerBase, owner: str) -> str:
    if not messages:
        return ""
    given = [clean_message(message, owner) for message in messages]
    chat = [{**message, "content": _content_text(message["content"], owner)} for message in given]
    if not getattr(tokenizer, "chat_template", None):
        raise PruningError(f"{owner} holds chat messages, and the tokenizer has no chat template.")
    options = {"tools": _without_nulls(from_json(tools)) or None, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(chat, **options)
        if chat != given and not any(str(message["content"]).strip() in text for message in chat if message["content"]):
            text = tokenizer.apply_chat_template(given, **options)  # this template reads only lists of parts
    except (TemplateError, TypeError, ValueError) as error:
        raise PruningError(
            f"The model's chat template refuses a conversation in {owner}: {error}. It is {chat!r:.200}"
        ) from error
    for message in chat:
        if message["role"] not in _USUAL_ROLES and str(message["content"]).strip() not in text:
            raise PruningError(f"The model's chat template leaves out the role {message['role']!r}, which {owner} has.")
    return text


def template_adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the BOS token opens a conversation. One that opens every turn is a marker of turns instead."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    try:
        text = render_chat(turns, None, tokenizer, "a sample")
    except PruningError:
        return False
    bos = tokenizer.bos_token
    return bool(bos) and text.lstrip().startswith(bos) and (text.count(bos) == 1 or bos == tokenizer.eos_token)


def template_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The words that chat templates put around messages: their own source, and a short conversation."""
    templates = getattr(tokenizer, "chat_template", None) or {}
    sources = [templates] if isinstance(templates, str) else list(templates.values())
    texts = [source.replace("\\n", "\n") for source in sources]
    for source, first in itertools.product(sources, ([], ["system"])):
        turns = [{"role": role, "content": "a"} for role in (*first, "user", "assistant", "user")]
        with contextlib.suppress(TemplateError, TypeError, ValueError):  # some take no system message
            options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
            texts.append(tokenizer.apply_chat_template(turns, **options))
    return texts


def _without_nulls(value: object) -> object:
    """Arrow gives every object every key that any has, and templates take a key's presence for a value."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def clean_message(message: Message, owner: str) -> Message:
    given = {plain(key): _without_nulls(value) for key, value in message.items() if value is not None}
    given = {key if "role" in given else _KEYS.get(key, key): value for key, value in given.items()}
    role = plain(given.get("role", ""))
    if not (role and by_plain_name(message).keys() & {"content", "value", "tool_calls", "function_call"}):
        raise PruningError(f"Chat messages need 'role' and 'content'. One in {owner} is {message!r:.200}.")
    return {"content": "", **given, "role": _ROLES.get(role, role)}


def _content_text(content: object, owner: str) -> object:
    """A list of parts becomes the text in them, without its images, sounds and videos."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(text, str):
            texts.append(text)
        elif not (isinstance(part, Mapping) and any(kind in str(part.get("type")) for kind in _MEDIA)):
            raise PruningError(f"A part of a message in {owner} is neither text nor media: {part!r:.200}.")
    return "\n".join(texts)
