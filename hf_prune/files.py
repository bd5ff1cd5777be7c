"""Where hf_prune keeps files of its own, and writing one whole or not at all."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def default_folder() -> Path:
    """In the Hugging Face cache. It may not exist yet."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "hf_prune").expanduser()


def save_tensors(tensors: Mapping[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".partial-") as staging:
        save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, Path(staging, file.name), metadata)
        Path(staging, file.name).replace(file)
