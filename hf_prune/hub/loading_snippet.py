"""The code that loads a model, as its layout and its head require."""

import json

import transformers

from ..layouts.stored import stored_shapes

#: For each Auto class, its table of models and the Hub's name for the task.
_HEADS = {
    "AutoModelForCausalLM": ("MODEL_FOR_CAUSAL_LM_MAPPING", "text-generation"),
    "AutoModelForSeq2SeqLM": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "text-generation"),
    "AutoModelForImageTextToText": ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "image-text-to-text"),
    "AutoModelForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "text-classification"),
    "AutoModelForImageClassification": ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", "image-classification"),
    "AutoModelForSpeechSeq2Seq": ("MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING", "automatic-speech-recognition"),
}


def head_of(model: transformers.PreTrainedModel) -> tuple[str, str | None]:
    """The class to load the model with, and its task."""
    remote = getattr(model.config, "auto_map", {}) if _is_remote(model) else {}
    for auto, (table, task) in _HEADS.items():
        classes = getattr(transformers, table).get(type(model.config), ())
        if type(model) in (classes if isinstance(classes, tuple) else (classes,)) or auto in remote:
            return auto, task
    return type(model).__name__ if hasattr(transformers, type(model).__name__) else "AutoModel", None


def _is_remote(model: transformers.PreTrainedModel) -> bool:
    return type(model).__module__.startswith("transformers_modules")


def loading_section(model: transformers.PreTrainedModel, name: str, processor: str | None) -> str:
    """`processor` is the Auto class of the tokenizer or processor that is saved with it."""
    auto, task = head_of(model)
    arguments = json.dumps(name) + (", trust_remote_code=True" if _is_remote(model) else "")
    lines = ["import hf_prune  # registers the loader"]
    if stored_shapes(model) is not None:
        needs = "This layout is compact. It needs hf_prune, and without it transformers raises an error."
    elif type(model).__module__.startswith("hf_prune."):
        needs = "This architecture is defined in hf_prune."
    else:
        needs, lines = "This is a stock checkpoint. It does not need hf_prune.", []
    lines.append(f"from transformers import {', '.join(sorted(filter(None, (auto, processor))))}\n")
    lines.append(f"model = {auto}.from_pretrained({arguments})")
    if processor:
        lines.append(f"{processor.removeprefix('Auto').lower()} = {processor}.from_pretrained({arguments})")
    if processor == "AutoTokenizer" and task == "text-generation":
        lines.append('output = model.generate(**tokenizer("Pruning is", return_tensors="pt"), max_new_tokens=20)')
        lines.append("print(tokenizer.decode(output[0]))")
    return "\n".join([needs, "", "```python", *lines, "```"])
