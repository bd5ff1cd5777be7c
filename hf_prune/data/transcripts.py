"""From a transcript to the labels of a model that writes down speech or the text in an image."""

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel, PreTrainedTokenizerBase

from ..runtime.running import input_device, measuring
from .processors import context_length, takes

#: If so many clips in a row are in one language, the others are taken to be in it too.
_CLIPS_TO_DETECT = 8
_MOST_OWN_TOKENS = 128


def transcribes(model: PreTrainedModel) -> bool:
    """Whether it is an encoder-decoder that reads only an image or a clip, and writes text."""
    return takes(model, "decoder_input_ids") and not takes(model, "input_ids") and model.can_generate()


def start_token(model: PreTrainedModel) -> int:
    """The token that an encoder-decoder's `generate` begins with."""
    configs = (getattr(model, "generation_config", None), model.config, model.config.get_text_config(decoder=True))
    tokens = (getattr(config, "decoder_start_token_id", None) for config in configs)
    return next((token for token in tokens if token is not None), 0)


class Transcripts:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._room = getattr(model.config, "max_target_positions", None) or context_length(model)
        self._languages: list[int] = []

    def labels(self, text: str, inputs: dict[str, Tensor], tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """The tokens that the decoder would write after its start token, as many as it has room for."""
        if prompt := self._whisper_prompt(inputs):
            words = tokenizer(f" {text}", add_special_tokens=False)["input_ids"]
            ids = [*prompt, *words, tokenizer.eos_token_id]
        else:
            ids = tokenizer(text)["input_ids"]
            ids = ids[1:] if ids[:1] == [start_token(self.model)] else ids
        return torch.tensor([ids[: self._room]])

    def own_labels(self, inputs: dict[str, Tensor]) -> Tensor:
        """For an input without a transcript: what the model itself writes."""
        prompt = torch.tensor([[start_token(self.model), *self._whisper_prompt(inputs)]])
        given = {key: self._placed(value) for key, value in (inputs | {"decoder_input_ids": prompt}).items()}
        options = {"max_length": min(self._room, _MOST_OWN_TOKENS), "do_sample": False, "num_beams": 1}
        with measuring(self.model):  # Whisper's own generate() would drop the prompt
            return GenerationMixin.generate(self.model, **given, **options)[:, 1:].cpu().clone()

    def _placed(self, value: Tensor) -> Tensor:
        return value.to(input_device(self.model), self.model.dtype if value.is_floating_point() else None)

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
                self._languages.append(int(self.model.detect_language(self._placed(features))))
        return self._languages[-1]
