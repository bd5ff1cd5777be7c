"""Text as llama.cpp's programs read it: one file, which they cut into chunks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...evaluation import text_chunks
from ...support.errors import PruningError

_SHORTEST_CHUNK = 16
#: Its tokenizer may split the text a little differently, and it needs two whole chunks.
_FEWEST_CHUNKS = 3


@dataclass(frozen=True)
class ChunkedText:
    text: str
    #: The tokens in a chunk.
    length: int

    @classmethod
    def drawn(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: object, samples: int, length: int = 512
    ) -> Self:
        """From text in any form that `calibration=` takes."""
        chunks = text_chunks(model, data, tokenizer, samples, length)
        tokens = sum(map(len, chunks))
        if tokens < _FEWEST_CHUNKS * _SHORTEST_CHUNK:
            raise PruningError(f"llama.cpp needs {_FEWEST_CHUNKS * _SHORTEST_CHUNK} tokens of text, and got {tokens}.")
        text = "\n".join(tokenizer.batch_decode(chunks, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        return cls(text, min(max(*map(len, chunks), _SHORTEST_CHUNK), tokens // _FEWEST_CHUNKS))

    def arguments(self, folder: Path) -> list[object]:
        """Write it into the folder, and return the options that make a program there read it."""
        (folder / "text.txt").write_bytes(self.text.encode())
        return ["-f", "text.txt", "-c", self.length, "-b", self.length]
