"""Pushing a pruned model to the Hub in one commit."""

import fnmatch
import os
import tempfile
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
from transformers import PreTrainedModel

from ..checkpoint import companions
from ..checkpoint.companions import LICENCE_FILES, PROCESSOR_FILES, TOKENIZER_FILES, Processor, files_in
from ..checkpoint.pretrained import load_model, load_processor
from ..checkpoint.saving import is_weights
from ..checkpoint.shards import weight_files
from ..config import CONFIG_NAME
from ..data.sources import is_hub_id
from ..evaluation.results import RESULTS_NAME, Results
from ..support.errors import PruningError
from ..support.trimmed import TRIMMED_TOKENIZER, check_tokenizer
from .card import (
    CARD_NAME,
    PLOTS,
    authors_metadata,
    authors_text,
    build_card,
    check_publishable,
    matching_results,
    pictures,
    read_card,
)

#: What is pushed from a folder beside the weights. Data, logs and optimizer states that lie there are not.
_PUBLISHED = ("config.json", "generation_config.json", CONFIG_NAME, *PROCESSOR_FILES, *LICENCE_FILES)


def push(
    model: PreTrainedModel | str | os.PathLike[str],
    repo_id: str,
    results: Results | None = None,
    tokenizer: Processor | Literal[False] | None = None,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    max_shard_size: int | str | None = None,
    tags: str | list[str] | None = None,
    **commit: Any,
) -> hub.CommitInfo:
    """Upload weights, tokenizer, card and plots, and delete the weights that they replace. Return the commit.

    Args:
        model: A pruned model, or the folder of one. Neither is changed.
        results: For the card. Those of the same weights in its folder or the repository are added.
        tokenizer: Or a processor, for a model in memory. Default: the one saved where it was loaded from.
            False for none.
        private: If true, a repository that exists and is public is refused.
        revision: A branch, which is made if need be.
        commit: `commit_message`, `commit_description` or `create_pr`.
    """
    if not (token if isinstance(token, str) else token is not False and hub.get_token()):
        raise PruningError("Pushing needs a Hub token. Run `hf auth login`, or set HF_TOKEN.")
    with tempfile.TemporaryDirectory(prefix="hf_prune-push-") as staging:
        if isinstance(model, str | os.PathLike):
            if tokenizer is not None or max_shard_size is not None:
                raise PruningError("A folder is pushed as it was saved, so it takes no tokenizer or max_shard_size.")
            folder = Path(model).expanduser().absolute()
            model, card = load_model(str(folder)), read_card(folder / CARD_NAME)
            files = _files(folder, card)
        else:
            folder, card = Path(staging, "model"), None
            _save(model, tokenizer, folder, max_shard_size or "50GB")
            files = files_in(folder, ["**/*"])
        origin = model.config.name_or_path
        results = matching_results(model, results, *([Path(origin)] if os.path.isdir(origin) else []))
        api, generated = hub.HfApi(token=token), Path(staging, "card")
        try:
            repo = _open_repo(api, repo_id, private, revision)
            remote = {file.rfilename for file in repo.siblings or ()}
            for name in remote & {CARD_NAME, RESULTS_NAME}:
                old = Path(api.hf_hub_download(repo.id, name, revision=repo.sha))
                if name == RESULTS_NAME:
                    results = matching_results(model, results, old.parent)
                elif not authors_text(card) and (remote_card := read_card(old)):
                    card = _with_metadata_of(card, remote_card)
            card = build_card(model, repo.id, results, card, folder, generated)
            given_tags = [tags] if isinstance(tags, str) else tags or []
            card.data["tags"] = list(dict.fromkeys([*card.data["tags"], *(model.model_tags or ()), *given_tags]))
            card.save(generated / CARD_NAME)
            files |= {file.name: file for file in generated.iterdir()}
            commit |= {"revision": revision, "commit_message": commit.get("commit_message") or "Upload pruned model"}
            deletions = map(hub.CommitOperationDelete, _replaced(remote, files))
            additions = (hub.CommitOperationAdd(name, file) for name, file in files.items())
            return api.create_commit(repo.id, [*deletions, *additions], parent_commit=repo.sha, **commit)
        except PruningError:
            raise
        except Exception as error:  # the Hub client and its HTTP library share no base class
            cause = " ".join(str(error).split())
            raise PruningError(
                f"The push to {repo_id} failed, and your local copy is unchanged. {type(error).__name__}: {cause:.500}"
            ) from error


def _save(model: PreTrainedModel, tokenizer: Processor | bool | None, folder: Path, max_shard_size: int | str) -> None:
    check_publishable(model)
    origin = model.config.name_or_path
    files = companions.companions_of(model, with_processor=tokenizer is None)
    if tokenizer is None and TRIMMED_TOKENIZER.get(model) is None and (os.path.isdir(origin) or is_hub_id(origin)):
        tokenizer = load_processor(origin)
    check_tokenizer(model, tokenizer)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    companions.save_companions(files, None if tokenizer is False else tokenizer, folder)


def _open_repo(api: hub.HfApi, repo_id: str, private: bool | None, revision: str | None) -> hub.ModelInfo:
    repo = api.model_info(api.create_repo(repo_id, private=private, exist_ok=True).repo_id)
    if private and not repo.private:
        raise PruningError(f"{repo.id} exists and is public. Make it private on the Hub first, or choose another name.")
    if revision is None:
        return repo
    if not revision.startswith("refs/pr"):
        api.create_branch(repo.id, branch=revision, exist_ok=True)
    return api.model_info(repo.id, revision=revision)


def _with_metadata_of(local: hub.ModelCard | None, remote: hub.ModelCard) -> hub.ModelCard:
    for key, value in authors_metadata(local).items():
        if key != "model-index":
            remote.data[key] = [*(remote.data.get("tags") or ()), *value] if key == "tags" else value
    return remote


def _files(folder: Path, card: hub.ModelCard | None) -> dict[str, Path]:
    """The weights that transformers would load, the files that go with them, and the pictures in the author's text."""
    weights = [Path(file).relative_to(folder).as_posix() for file in weight_files(str(folder))]
    if not weights:
        raise PruningError(f"{folder} has no safetensors weights. Load the model, and push that.")
    if weights != ["model.safetensors"]:
        weights.append("model.safetensors.index.json")
    processor = load_processor(str(folder))
    vocabularies = getattr(getattr(processor, "tokenizer", processor), "vocab_files_names", {}).values()
    named = {name: folder / name for name in (*weights, *pictures(card, folder))}
    return named | files_in(folder, [*_PUBLISHED, *vocabularies]) | companions.pipeline_files(folder)


def _replaced(remote: set[str], files: dict[str, Path]) -> list[str]:
    """The repository's files that belong to the earlier model, and that no new file overwrites."""
    ours = (*PLOTS, RESULTS_NAME, CONFIG_NAME, *(TOKENIZER_FILES if "tokenizer_config.json" in files else ()))
    left = sorted(remote - files.keys())
    return [name for name in left if is_weights(name) or any(fnmatch.fnmatchcase(name, pattern) for pattern in ours)]
