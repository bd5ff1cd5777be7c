"""From a transcript to the labels of a model that writes down speech or the text in an image."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..runtime.running import input_device, measuring
from .processors import context_length

#: If so many clips in a row are in one language, the others are taken to be in it too.
_CLIPS_TO_DETECT = 8


def start_token(model: PreTrainedModel) -> int:
    """The token that an encoder-decoder's `generate` begins with."""
    configs = (getattr(model, "generation_config", None), model.config, model.config.get_text_config(decoder=True))
    tokens = (getattr(config, "decoder_start_token_id", None) for config in configs)
    return next((token for token in tokens if token is not None), 0)


class Transcripts:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._languages: list[int] = []

    def labels(self, text: str, inputs: dict[str, Tensor]) -> Tensor:
        """The tokens that the decoder would write after its start token, as many as it has room for."""
        if prompt := self._whisper_prompt(inputs):
            words = self.tokenizer(f" {text}", add_special_tokens=False)["input_ids"]
            ids = [*prompt, *words, self.tokenizer.eos_token_id]
        else:
            ids = self.tokenizer(text)["input_ids"]
            ids = ids[1:] if ids[:1] == [start_token(self.model)] else ids
        room = getattr(self.model.config, "max_target_positions", None) or context_length(self.model)
        return torch.tensor([ids[:room]])

    def _whisper_prompt(self, inputs: dict[str, Tensor]) -> list[int]:
        """The language and task that Whisper's `generate` puts first. Its tokenizer would leave them out."""
        settings = getattr(self.model, "generation_config", None)
        if settings is None or not hasattr(settings, "no_timestamps_token_id"):
            return []
        if not getattr(settings, "is_multilingual", False):
            return [settings.no_timestamps_token_id]
        task = settings.task_to_id[getattr(settings, "task", None) or "transcribe"]
        return [self._language(inputs["input_features"]), task, settings.no_timestamps_token_id]

    def _language(self, features: Tensor) -> int:
        if len(self._languages) < _CLIPS_TO_DETECT or len(set(self._languages)) > 1:
            with measuring(self.model), torch.no_grad():
                features = features.to(input_device(self.model), self.model.dtype)
                self._languages.append(int(self.model.detect_language(features)))
        return self._languages[-1]
