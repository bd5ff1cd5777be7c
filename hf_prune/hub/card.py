"""Writing a model card: our section and metadata, around whatever its author has written."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from safetensors import safe_open
from transformers import PreTrainedModel

from ..checkpoint.fingerprints import config_digest, fingerprint, matches, values_digest
from ..checkpoint.shards import weight_files
from ..data.sources import is_hub_id
from ..evaluation import plots
from ..evaluation.results import RESULTS_NAME, Metric, Results
from ..offloading.borrowing import take_over_offloaded
from ..record.history import KEY, TAGS, new_record, read_record
from ..runtime.lora import has_adapters
from ..structures.routed import kept_shares
from ..support.errors import PruningError
from ..support.files import staged
from .card_text import card_text
from .loading_snippet import head_of, reader_of

CARD_NAME = "README.md"
PLOTS = {
    "pruning-changes.png": "The change in each score",
    "pruning-confusion.png": "Confusion matrices",
    "pruning-experts.png": "What is left of each expert",
    "pruning-gates.png": "The final gates",
}
_START, _END = "<!-- hf_prune: start. This section is generated. -->", "<!-- hf_prune: end -->"
_SECTION = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)
#: The key of the metadata that says which of its other values we filled in.
_GENERATED = "hf_prune_generated"
_LICENCE_KEYS = ("license", "license_name", "license_link")


def write_card(
    model: PreTrainedModel, folder: str | os.PathLike[str], results: Results | None = None, name: str | None = None
) -> ModelCard:
    """Write README.md and its plots into the model's folder, and return the `ModelCard`.

    Args:
        results: What `Baseline.compare` gave for this model. They are saved beside the card, and added to any
            that are there of the same model and baseline.
        name: What the snippet loads. Default: the folder's name.
    """
    folder = Path(folder).expanduser()
    results = matching_results(model, results, folder)
    saved = _model_in(folder, model)
    if saved is not model and fingerprint(saved) != fingerprint(model):
        raise PruningError(f"{folder} holds another model, or this one before a change. Save it there first.")
    return _write(model, folder, results, name)


def renew_card(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """After a save, make the generated section of the folder's card, if it has one, describe what is there now."""
    folder = Path(folder)
    section = _SECTION.search((folder / CARD_NAME).read_bytes().decode(errors="replace"))
    if section and not has_adapters(model) and os.environ.get("RANK", "0") == "0":
        name = re.search(r'^model = \w+\.from_pretrained\((".*")', section[0], re.MULTILINE)
        saved = _model_in(folder, model)
        _write(saved, folder, matching_results(saved, None, folder), name and json.loads(name[1]))


def _model_in(folder: Path, model: PreTrainedModel) -> PreTrainedModel:
    """`model` if the folder's config and tensors agree with it, or there are none. Else the folder's own, loaded."""
    if not (folder / "config.json").exists() or not (files := weight_files(str(folder))):
        return model
    configs = (model.config, type(model.config).from_pretrained(folder))
    is_same = len({config_digest(config, model.can_generate()) for config in configs}) == 1
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for file in files:
        with safe_open(file, framework="pt", backend="pread") as saved:
            names = (name for name in saved.offset_keys() if name in tensors and not tensors[name].is_meta)
            is_same = is_same and all(values_digest(saved.get_tensor(n)) == values_digest(tensors[n]) for n in names)
    steps = [getattr(config, KEY, {}).get("configs") for config in configs]
    return model if is_same and steps[0] == steps[1] else type(model).from_pretrained(folder)


def _write(model: PreTrainedModel, folder: Path, results: Results | None, name: str | None) -> ModelCard:
    take_over_offloaded(model)  # to count its zeros
    with staged(folder, [folder / file for file in (*PLOTS, RESULTS_NAME)]) as staging:
        card = build_card(model, name or folder.resolve().name, results, read_card(folder / CARD_NAME), folder, staging)
        card.save(staging / CARD_NAME)
    return card


def check_publishable(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise PruningError(f"Cards need a transformers model, not a {type(model).__name__}. Merge any adapters first.")
    if read_record(model) is None:
        raise PruningError("This model has not been pruned.")


def matching_results(model: PreTrainedModel, results: Results | None, *folders: Path) -> Results | None:
    """The given results, which must be this model's, and those in the folders that are."""
    check_publishable(model)
    own = fingerprint(model, generating=True)
    if results is not None and not matches(results.model, own):
        raise PruningError(
            "These results are of another model, or of this one with other weights or settings. Measure it again."
        )
    if results is not None and results.hooked:
        raise PruningError("These results were measured with hooks, which are not saved. Measure again without them.")
    for folder in folders:
        saved = Results.from_pretrained(folder) if (folder / RESULTS_NAME).exists() else None
        if saved and matches(saved.model, own) and not saved.hooked:
            results = results.added_to(saved) if results else saved
    return results


def read_card(path: Path) -> ModelCard | None:
    """The card in a file, or None if there is no file."""
    try:
        return ModelCard(path.read_bytes().decode("utf-8-sig")) if path.is_file() else None
    except (ValueError, yaml.YAMLError) as error:
        raise PruningError(f"Cannot read the card {path}: {error}") from error


def authors_text(card: ModelCard | None) -> str:
    return _SECTION.sub("", card.text).strip() if card else ""


def authors_metadata(card: ModelCard | None) -> dict[str, Any]:
    """All but what we filled in, unless the author has changed it since."""
    data = card.data.to_dict() if card else {}
    generated = data.pop(_GENERATED, {})
    return {key: value for key, value in data.items() if generated.get(key) != value}


def pictures(card: ModelCard | None, folder: Path) -> list[str]:
    """The files inside the folder that the author's text shows."""
    links = re.findall(r"""!\[[^\]]*\]\(<?([^)>\s]+)|\bsrc=["']([^"']+)""", authors_text(card))
    files = ((folder / unquote("".join(link))).resolve() for link in links)
    inside = (file for file in files if file.is_relative_to(folder.resolve()) and file.is_file())
    return [file.relative_to(folder.resolve()).as_posix() for file in inside]


def copy_card(old: Path, new: Path) -> None:
    """Carry an author's card and its pictures over to the folder that will replace theirs."""
    card = read_card(old / CARD_NAME)
    if card:
        for name in (CARD_NAME, *pictures(card, old)):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(old / name, new / name)


def build_card(
    model: PreTrainedModel, name: str, results: Results | None, card: ModelCard | None, saved: Path, output: Path
) -> ModelCard:
    """Update a card, or make one, for the model that is in `saved`. Plots and results are written to `output`."""
    card = card or ModelCard("---\n{}\n---\n")
    output.mkdir(parents=True, exist_ok=True)
    _update_metadata(card, model, name, results)
    captions = {file: PLOTS[file] for file in _draw(model, results, output)}
    if results:
        results.save_pretrained(output)
    licence = card.data.get("license_name") or card.data.get("license")
    section = f"{_START}\n\n{card_text(model, name, results, licence, captions, reader_of(saved))}\n\n{_END}"
    line_end = "\r\n" if "\r\n" in card.text else "\n"
    section = section.replace("\n", line_end)
    if _SECTION.search(card.text):
        card.text = _SECTION.sub(lambda _: section, card.text, count=1)
    else:
        card.text = line_end + section + line_end + card.text
    return card


def _draw(model: PreTrainedModel, results: Results | None, folder: Path) -> Iterator[str]:
    changes, confusion, experts, gates = PLOTS
    if results and plots.changes_by_axis(results):
        plots.plot_changes(results, folder / changes)
        yield changes
    if results and results.confusion:
        plots.plot_confusion(results.confusion, folder / confusion)
        yield confusion
    if kept := kept_shares(model):
        plots.plot_kept(kept, folder / experts)
        yield experts
    if histogram := new_record(model).gate_histogram:
        plots.plot_gate_histograms({PLOTS[gates]: histogram}, folder / gates)
        yield gates


def _update_metadata(card: ModelCard, model: PreTrainedModel, name: str, results: Results | None) -> None:
    base, task = new_record(model).base_model, head_of(model)[1]
    data, own = cast(ModelCardData, card.data), authors_metadata(card)
    data.tags = list(dict.fromkeys([*(data.tags or ()), *TAGS]))
    if "license" in own:
        licence = {}
    elif base and data.license and data.get("base_model") == base:  # found before, perhaps with a network
        licence = {key: data.get(key) for key in _LICENCE_KEYS}
    else:
        licence = _licence(model.config.name_or_path, base)
    found = {"library_name": "transformers", "pipeline_tag": task, "base_model": base, **licence}
    generated = {key: value for key, value in found.items() if value and key not in own}
    for key in {*(data.get(_GENERATED) or ()), *generated} - own.keys():
        data[key] = generated.get(key)
    data[_GENERATED] = generated
    others = [old for old in data.eval_results or () if (old.metric_args or {}).get("measured_with") != KEY]
    ours = [_eval_result(metric, task) for metric in results.metrics] if results else []
    data.eval_results = others + ours or None
    if data.eval_results:
        data.model_name = data.model_name or name.rpartition("/")[2]


def _eval_result(metric: Metric, task: str | None) -> EvalResult:
    return EvalResult(
        task_type=task or "other",
        dataset_type=metric.hub_id or "custom",
        dataset_name=metric.dataset,
        dataset_config=metric.dataset,  # or the Hub's client would merge the results that share a type
        metric_type=metric.name.partition(",")[0].replace(" ", "_").lower(),
        metric_name=metric.name,
        metric_value=round(float(metric.after), 6),
        metric_args={"measured_with": KEY, "unpruned": round(float(metric.before), 6), "examples": metric.examples},
    )


def _licence(origin: str, base: str | None) -> dict[str, str]:
    """From the card of what the model was loaded from, or else from its base's on the Hub."""
    for place in (Path(origin, CARD_NAME) if os.path.isdir(origin) else origin, base):
        if isinstance(place, Path) or (place and is_hub_id(place)):
            with contextlib.suppress(Exception):  # no card, no network or no access: the card says it was not found
                data = ModelCard.load(place, ignore_metadata_errors=True).data
                if data.license:
                    return {key: data.get(key) for key in _LICENCE_KEYS}
    return {}
