"""The code that loads a model, as its layout and its head require."""

import json
import os
from pathlib import Path

import transformers

from ..checkpoint.companions import embedder_modules
from ..layouts.stored import stored_shapes
from ..support.sentence import embedder_of

#: For each Auto class, its table of models and the Hub's name for the task.
_HEADS = {
    "AutoModelForCausalLM": ("MODEL_FOR_CAUSAL_LM_MAPPING", "text-generation"),
    "AutoModelForSeq2SeqLM": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "text-generation"),
    "AutoModelForImageTextToText": ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "image-text-to-text"),
    "AutoModelForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "text-classification"),
    "AutoModelForImageClassification": ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", "image-classification"),
    "AutoModelForSpeechSeq2Seq": ("MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING", "automatic-speech-recognition"),
    "AutoModelForCTC": ("MODEL_FOR_CTC_MAPPING", "automatic-speech-recognition"),
    "AutoModelForAudioClassification": ("MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING", "audio-classification"),
    "AutoModelForTokenClassification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", "token-classification"),
    "AutoModelForQuestionAnswering": ("MODEL_FOR_QUESTION_ANSWERING_MAPPING", "question-answering"),
}
_EMBEDDER = "SentenceTransformer"


def head_of(model: transformers.PreTrainedModel) -> tuple[str, str | None]:
    """The class to load the model with, and its task."""
    remote = getattr(model.config, "auto_map", {}) if _is_remote(model) else {}
    for auto, (table, task) in _HEADS.items():
        classes = getattr(transformers, table).get(type(model.config), ())
        if type(model) in (classes if isinstance(classes, tuple) else (classes,)) or auto in remote:
            return auto, task
    origin = model.config.name_or_path
    embeds = embedder_of(model) or (os.path.isdir(origin) and embedder_modules(origin))
    own = type(model).__name__ if hasattr(transformers, type(model).__name__) else "AutoModel"
    return own, "sentence-similarity" if embeds else None


def _is_remote(model: transformers.PreTrainedModel) -> bool:
    return type(model).__module__.startswith("transformers_modules")


def reader_of(folder: Path) -> str | None:
    """The class that reads the files which are saved beside a model, if there are any."""
    if embedder_modules(str(folder)):
        return _EMBEDDER
    if any(folder.glob("*processor_config.json")):
        return "AutoProcessor"
    return "AutoTokenizer" if (folder / "tokenizer_config.json").exists() else None


def _why_it_needs_hf_prune(model: transformers.PreTrainedModel) -> str | None:
    if (stored := stored_shapes(model)) is not None:
        reason = "Its weights are packed" if stored.packed else "This layout is compact"
        return f"{reason}. It needs hf_prune, and without it transformers raises an error."
    return "This architecture is defined in hf_prune." if type(model).__module__.startswith("hf_prune.") else None


def loading_line(model: transformers.PreTrainedModel, name: str, reader: str | None) -> str:
    """What the saved model needs in order to load, in one line. `reader` is what `reader_of` gives."""
    call = _call(model, _EMBEDDER if reader == _EMBEDDER else head_of(model)[0], name)
    if _why_it_needs_hf_prune(model):
        return f"It needs hf_prune to load: `import hf_prune` first, then {call}"
    return f"It needs nothing but {'sentence-transformers' if reader == _EMBEDDER else 'transformers'} to load: {call}"


def loading_section(model: transformers.PreTrainedModel, name: str, reader: str | None) -> str:
    """The same for a card, with all the code."""
    auto, task = head_of(model)
    needs = _why_it_needs_hf_prune(model)
    lines = ["import hf_prune  # registers the loader"] if needs else []
    if reader == _EMBEDDER:
        lines.append(f"from sentence_transformers import {_EMBEDDER}\n")
        lines.append(f"model = {_call(model, _EMBEDDER, name)}")
        lines.append('embeddings = model.encode(["Pruning makes a model smaller."])')
    else:
        lines.append(f"from transformers import {', '.join(sorted(filter(None, (auto, reader))))}\n")
        lines.append(f"model = {_call(model, auto, name)}")
        if reader:
            lines.append(f"{reader.removeprefix('Auto').lower()} = {_call(model, reader, name)}")
    if reader == "AutoTokenizer" and task == "text-generation":
        lines.append('output = model.generate(**tokenizer("Pruning is", return_tensors="pt"), max_new_tokens=20)')
        lines.append("print(tokenizer.decode(output[0]))")
    return "\n".join(
        [needs or "This is a stock checkpoint. It does not need hf_prune.", "", "```python", *lines, "```"]
    )


def _call(model: transformers.PreTrainedModel, loader: str, name: str) -> str:
    arguments = json.dumps(name) + (", trust_remote_code=True" if _is_remote(model) else "")
    return f"{loader}({arguments})" if loader == _EMBEDDER else f"{loader}.from_pretrained({arguments})"
