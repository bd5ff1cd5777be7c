"""One model's GGUF files: the converted one, its importance matrix, and those quantised from them."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...calibration.batches import is_causal_lm
from ...checkpoint.pretrained import load_config, load_model
from ...data.processors import resolve_tokenizer
from ...support.errors import PruningError, suggest
from ..plain import check_plain
from .texts import ChunkedText
from .tools import CONVERTER, IMATRIX, QUANTIZE, LlamaCpp

#: These types ignore an importance matrix, and those that match the pattern cannot do without one.
_IGNORE_IMPORTANCE = ("Q8_0", "F16", "BF16", "F32")
_NEED_IMPORTANCE = re.compile(r"IQ[12]_\w+|IQ3_XX?S|Q2_K_S")
_IMPORTANCE_FILE = "importance.gguf"
#: What the converter reads beside the weights, which `load_convertible` has fetched.
_HUB_FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja", "README.md"]


def uses_importance(kind: str) -> bool:
    return kind not in _IGNORE_IMPORTANCE


def needs_importance(kind: str) -> bool:
    return bool(_NEED_IMPORTANCE.fullmatch(kind))


def checked_types(tools: LlamaCpp, names: Sequence[str]) -> list[str]:
    """In capitals, as llama.cpp lists them."""
    known = re.findall(r"^ *\d+ +or +(\w+)", tools.quantize_help, re.MULTILINE)
    for name in names:
        if name.upper() not in known:
            raise PruningError(f"llama.cpp's types are {', '.join(known)}, not {name!r}.{suggest(name.upper(), known)}")
    return [name.upper() for name in names]


def load_convertible(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Refuse a model that GGUF cannot hold."""
    _check_config(load_config(name))
    model = load_model(name)
    if not is_causal_lm(model):
        raise PruningError(f"Only causal language models export to GGUF, not a {type(model).__name__}. Try onnx.")
    return model, resolve_tokenizer(model, None)


def _check_config(config: PreTrainedConfig) -> None:
    check_plain(config)
    if getattr(config, "quantization_config", None):
        raise PruningError(
            "GGUF holds only the shapes that a stock config describes, and this model is compact. Prune the original "
            "with --layout portable."
        )


class Conversion:
    """Converts the model of a folder or Hub id to 16 bits, in `work`. Files that are there already are used again."""

    def __init__(self, tools: LlamaCpp, name: str, work: Path, calibration: ChunkedText | None) -> None:
        self.tools, self.calibration, self.file = tools, calibration, work / "16-bit.gguf"
        #: What llama.cpp's last quantisation stored in a larger type than it should have, for lack of whole blocks.
        self.fallbacks = 0
        if not self.file.exists():
            source = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_HUB_FILES))
            tools.run(CONVERTER, work, source.resolve(), "--outtype", "auto", "--outfile", self.file.name)

    def quantized(self, kind: str) -> Path:
        file = self.file.with_name(f"{kind}.gguf")
        if not file.exists():
            arguments = *self._importance(kind), self.file.name, file.name, kind, torch.get_num_threads()
            log = self.tools.run(QUANTIZE, file.parent, *arguments).stderr
            self.fallbacks = sum(map(int, re.findall(r"(\d+) of \d+ tensor\(s\) required fallback", log)))
        return file

    def size_as(self, kind: str) -> int:
        """The bytes of the quantised file, to within a small part of a megabyte. Recent builds need not write it."""
        if "--dry-run" not in self.tools.quantize_help:
            return self.quantized(kind).stat().st_size
        log = self.tools.run(QUANTIZE, self.file.parent, "--dry-run", self.file.name, kind).stderr
        before, after = (float(size) * 2**20 for size in re.findall(r"(?:model|quant) size += +([\d.]+) MiB", log))
        return round(self.file.stat().st_size - before + after)

    def _importance(self, kind: str) -> list[str]:
        """The options for the importance matrix: how much each input of each layer matters on the calibration text."""
        if self.calibration is None or not uses_importance(kind):
            return []
        if not self.file.with_name(_IMPORTANCE_FILE).exists():
            text = self.calibration.arguments(self.file.parent)
            self.tools.run_model(IMATRIX, self.file, *text, "--no-ppl", "-o", _IMPORTANCE_FILE, "-ofreq", 1 << 30)
        return ["--imatrix", _IMPORTANCE_FILE]
