"""From a row of any kind to the model's inputs: a text, a pair of texts, an image, a clip, or a chat with those."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..support.errors import PruningError
from ..support.sentence import embedder_of
from .audio import read_audio
from .images import read_image
from .labels import declared_names
from .media import Medium, is_media_path, media_in, medium_of, name_of, undecoded
from .media_chats import chat_about, media_in_chat
from .pairs import paired_texts
from .processors import (
    MediaProcessor,
    context_length,
    has_head,
    has_two_towers,
    media_of,
    needs_media,
    resolve_processor,
    resolve_tokenizer,
    takes,
)
from .rows import caption_of, clean_text, row_text
from .sources import TextSource
from .transcripts import Transcripts, transcribes

Inputs: TypeAlias = dict[str, Tensor]
#: The keyword under which a processor takes each medium.
_KEYWORDS = {Medium.IMAGE: "images", Medium.AUDIO: "audio"}
_IGNORED_LABEL = -100


def encode_rows(model: PreTrainedModel, rows: Iterable[object], processor: object, length: int) -> Iterator[Inputs]:
    """One sample of model inputs for each row, as a batch of one without padding. Text is cut at `length` tokens.

    A transcript becomes the `labels` of an encoder-decoder. With no `processor`, the one saved with the model is used.
    """
    encoder = Encoder(model, processor, length)
    for row in undecoded(rows):
        yield encoder.encode(row, TextSource(rows), rows)


def as_row(item: object) -> object:
    """A lone image or clip, or one with its class or text as torch's data sets give it, as a row of a table."""
    cell, *rest = item if isinstance(item, tuple | list) and len(item) == 2 else [item]
    is_row = isinstance(cell, Mapping) and not cell.keys() <= {"path", "bytes", "array", "sampling_rate"}
    is_text = isinstance(cell, str) and len(cell.split()) > 1 and not is_media_path(cell, "")
    if is_row or is_text or (medium := medium_of(cell)) is None:
        return item
    return {str(medium): cell, **{"text" if isinstance(value, str) else "label": value for value in rest}}


class Encoder:
    """Encodes rows for one model. Its tokenizer and processor are loaded when a row first needs them."""

    def __init__(self, model: PreTrainedModel, processor: object, length: int) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.media, self.length = media_of(self.model), min(length, context_length(self.model))
        self.embedder = embedder_of(self.model)
        self._given = processor

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = resolve_tokenizer(self.model, self._given)
        if (template := getattr(self._given, "chat_template", None)) and not tokenizer.chat_template:
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = template
        return tokenizer

    @functools.cached_property
    def processor(self) -> MediaProcessor:
        return resolve_processor(self.model, self._given)

    @functools.cached_property
    def transcripts(self) -> Transcripts:
        return Transcripts(self.model)

    @property
    def reads(self) -> str:
        """For a message."""
        main = self.model.main_input_name if needs_media(self.model) else "text"
        return " or ".join(_KEYWORDS[medium] for medium in self.media) or main

    @property
    def sampling_rate(self) -> int:
        return self._part(Medium.AUDIO).sampling_rate

    @property
    def window(self) -> int | None:
        """The most values of audio that the model hears at once, if its feature extractor would cut off the rest."""
        extractor = self._part(Medium.AUDIO)
        return getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)

    def media_in(self, row: object) -> dict[Medium, list[object]]:
        """The row's images and clips, of the media that the model reads."""
        row = as_row(row)
        found = {m: media_in_chat(row, m) or (media_in(row, m) if isinstance(row, Mapping) else []) for m in self.media}
        return {medium: cells for medium, cells in found.items() if cells}

    def pair_in(self, row: object, source: TextSource) -> list[str]:
        """The texts of a pair or triplet. For a model that writes text, only a template can say how to join them."""
        writes = isinstance(self.model, PreTrainedModel) and self.model.can_generate()
        is_words = has_head(self.model, "ForTokenClassification") and isinstance(row, list | tuple)
        return [] if writes or is_words or source.column or source.template else paired_texts(row)

    def encode(self, row: object, source: TextSource, table: object) -> Inputs:
        """`source` says which column holds the text, and the row's `table` may declare the names of its classes."""
        cells = self.media_in(row)
        if not cells:
            if needs_media(self.model):
                has = f"the columns {list(row)}" if isinstance(row, Mapping) else f"{row!r:.80}"
                raise PruningError(
                    f"This model reads {self.reads}, and a row of {source.label} has {has}. Give such files, or "
                    f"batches of model inputs with {self.model.main_input_name}."
                )
            return self._text(row, source)
        row = as_row(row)
        media = {medium: [self._read(medium, cell) for cell in own] for medium, own in cells.items()}
        name = name_of(next(iter(cells.values()))[0])
        try:
            if not takes(self.model, "input_ids"):
                return self._media_alone(row, media, source)
            if has_two_towers(self.model):
                return self._towers(caption_of(row, source) or _class_prompt(row, table, next(iter(media))), media)
            return self._joint(row, media, source)
        except (ValueError, TypeError) as error:
            raise PruningError(f"Cannot use the sample{name} of {source.label}: {error}") from error

    def _read(self, medium: Medium, cell: object) -> object:
        if medium is Medium.IMAGE:
            config = getattr(self.model, "config", None)
            return read_image(cell, "L" if getattr(config, "num_channels", 3) == 1 else "RGB")
        rate, window = self.sampling_rate, self.window
        values = read_audio(cell, rate)
        if window and len(values) > window:
            raise PruningError(
                f"The clip{name_of(cell)} lasts {len(values) / rate:.1f} seconds, and the model hears "
                f"{window / rate:g} at once. Split it, together with its transcript."
            )
        return values

    def _part(self, medium: Medium) -> MediaProcessor:
        """The processor of this medium alone."""
        names = ["image_processor"] if medium is Medium.IMAGE else ["feature_extractor", "audio_processor"]
        return next((getattr(self.processor, name) for name in names if hasattr(self.processor, name)), self.processor)

    def _text(self, row: object, source: TextSource) -> Inputs:
        pair = self.pair_in(row, source)[:2]
        texts = [clean_text(text).strip() for text in pair or [row_text(row, source, self.tokenizer)]]
        if self.embedder and not pair:
            return _tensors(self.embedder.encode(texts[0], self.length))
        bos = self.tokenizer.chat_template and self.tokenizer.bos_token  # a chat's template may have written it
        has_bos = bos and texts[0].startswith(bos)
        options = {"truncation": True, "max_length": self.length, "add_special_tokens": not has_bos}
        encoded = self.tokenizer(*texts, return_tensors="pt", **options)
        return {key: value for key, value in encoded.items() if key != "token_type_ids" or takes(self.model, key)}

    def _features(self, media: Mapping[Medium, list[object]]) -> Inputs:
        ((medium, items), *_) = media.items()
        if len(items) > 1:
            raise ValueError(f"it has {len(items)} files, and this model reads one at a time.")
        options = {"sampling_rate": self.sampling_rate} if medium is Medium.AUDIO else {}
        return _tensors(self._part(medium)(items, return_tensors="pt", **options))

    def _media_alone(self, row: object, media: Mapping[Medium, list[object]], source: TextSource) -> Inputs:
        inputs = self._features(media)
        if transcribes(self.model) and (text := caption_of(row, source)):
            inputs["labels"] = self.transcripts.labels(text, inputs, self.tokenizer)
        return inputs

    def _towers(self, text: str, media: Mapping[Medium, list[object]]) -> Inputs:
        if not text:
            raise ValueError(
                "this model has a text tower too. Give each file a caption, in a metadata.csv with the columns "
                "file_name and text, or put it in a subfolder that is named for its class."
            )
        if self.model.config.model_type.startswith("siglip"):  # it pools the last position, and is trained with padding
            options = {"padding": "max_length", "max_length": context_length(self.model)}
            tokens = self.tokenizer(text, truncation=True, return_attention_mask=False, return_tensors="pt", **options)
            return {"input_ids": tokens["input_ids"], **self._features(media)}
        return self._text(text, TextSource([text])) | self._features(media)

    def _joint(self, row: object, media: Mapping[Medium, list[object]], source: TextSource) -> Inputs:
        """Text and media in one sequence, as a vision-language model reads them."""
        processor = self.processor
        if not isinstance(processor, ProcessorMixin):
            raise ValueError("this model reads it with text. Pass its whole processor as tokenizer=.")
        if processor.chat_template:
            chat = chat_about(row, media, source)
            encoded = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
        else:
            text = caption_of(row, source) or row_text(row, source, self.tokenizer)
            for medium, items in media.items():
                marker = getattr(processor, f"{medium}_token", None)
                text = marker * len(items) + text if isinstance(marker, str) and marker not in text else text
            keywords = {_KEYWORDS[medium]: items for medium, items in media.items()}
            encoded = processor(text=[text], **keywords, return_tensors="pt")
        return self._cut_text(_tensors(encoded))

    def _cut_text(self, inputs: Inputs) -> Inputs:
        """`length` counts the tokens of text. Those that stand for an image or clip all stay, and have no label."""
        ids = inputs["input_ids"]
        markers = [getattr(self.model.config, f"{medium}_token_id", None) for medium in self.media]
        is_media = torch.isin(ids, torch.tensor([token for token in markers if token is not None], dtype=ids.dtype))
        needed = int(is_media[0].nonzero().max()) + 1 if is_media.any() else 0
        if needed > (room := context_length(self.model)):
            raise ValueError(f"it needs {needed:,} tokens, and the model has room for {room:,}.")
        if self.model.can_generate() and not self.model.config.is_encoder_decoder:
            inputs["labels"] = ids.masked_fill(is_media, _IGNORED_LABEL)
        end = min(max(self.length + int(is_media.sum()), needed), room)
        return {key: value[:, :end] if _is_by_token(key, value, ids) else value for key, value in inputs.items()}


def _is_by_token(key: str, value: Tensor, ids: Tensor) -> bool:
    return value.shape[:2] == ids.shape and (key.endswith(("_ids", "attention_mask")) or key == "labels")


def _tensors(encoded: Mapping[str, object]) -> Inputs:
    return {key: torch.as_tensor(value) for key, value in encoded.items() if isinstance(value, Tensor | np.ndarray)}


def _class_prompt(row: object, table: object, medium: Medium) -> str:
    """The sentence that zero-shot classification would use for the row's class, if that has a name."""
    label = row.get("label") if isinstance(row, Mapping) else None
    if isinstance(label, int) and 0 <= label < len(names := declared_names(table, "label")):
        label = names[label]
    kind = "photo" if medium is Medium.IMAGE else "sound"
    return f"This is a {kind} of {label.replace('_', ' ')}." if isinstance(label, str) and label else ""
