"""The models, data, metrics and FLOP count that every method in benchmark_flops.py shares."""

import io
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

BATCH_TOKENS = 1024
IMAGE_TOKENS = 197
NO_LABEL = -100


@dataclass
class Example:
    #: One image, or the token ids of each of the texts.
    inputs: list[Tensor]
    label: Any
    texts: Sequence[str] = ()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs)) if self.texts else IMAGE_TOKENS


def batches(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Examples of like length go together, so that little is padding."""
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: max(map(len, example.inputs))):
        if batch and (len(batch) + 1) * example.tokens > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(example)
    yield batch


def padded(batch: Sequence[Example]) -> dict[str, Tensor]:
    ids = [row for example in batch for row in example.inputs]
    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    return {"input_ids": pad_sequence(ids, batch_first=True), "attention_mask": mask}


class Case:
    """A classifier, scored by accuracy, unless a subclass says otherwise."""

    hub_id: str
    model_class: str
    folder: str
    #: The share of the FLOPs to keep.
    flops: float
    metric = "accuracy"
    reads_text = True

    def __init__(self, data: Path, tokens: int, images: int, limit: int | None, seed: int) -> None:
        self.config = transformers.AutoConfig.from_pretrained(self.hub_id)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.hub_id) if self.reads_text else None
        self.validation = [self.example(row) for row in self._shuffled(data, "validation", seed)[:limit]]
        self.calibration: list[Example] = []
        room = tokens if self.reads_text else images * IMAGE_TOKENS
        for example in map(self.example, self._shuffled(data, "train", seed)):
            if (room := room - example.tokens) < 0:
                break
            self.calibration.append(example)

    def _shuffled(self, data: Path, split: str, seed: int) -> list[dict[str, Any]]:
        rows = pq.read_table(data / self.folder / f"{split}.parquet").to_pylist()
        return random.Random(seed).sample(rows, len(rows))

    def load(self) -> transformers.PreTrainedModel:
        return getattr(transformers, self.model_class).from_pretrained(self.hub_id, dtype=torch.float32).eval()

    def unlabelled(self) -> list[str] | Tensor:
        """The calibration data, as a user would pass it to `apply_pruning`."""
        if self.reads_text:
            return [text for example in self.calibration for text in example.texts]
        return torch.stack([example.inputs[0] for example in self.calibration])

    def example(self, row: dict[str, Any]) -> Example:
        raise NotImplementedError

    def text_example(self, texts: list[str], label: object) -> Example:
        return Example([torch.tensor(ids) for ids in self.tokenizer(texts)["input_ids"]], label, texts)

    def outputs(self, model: nn.Module, batch: Sequence[Example]) -> Sequence[Tensor]:
        """One for each example."""
        return model(**padded(batch)).logits.unbind()

    def loss(self, output: Tensor, label: Any) -> Tensor:
        return nn.functional.cross_entropy(output, torch.as_tensor(label), reduction="sum")

    def score(self, outputs: Sequence[Tensor], labels: Sequence[Any]) -> float:
        return float(np.mean([int(output.argmax()) == label for output, label in zip(outputs, labels, strict=True)]))

    @torch.no_grad()
    def evaluate(self, model: nn.Module, examples: Sequence[Example]) -> float:
        outputs, labels = [], []
        for batch in batches(examples):
            outputs += [output.float() for output in self.outputs(model, batch)]
            labels += [example.label for example in batch]
        return self.score(outputs, labels)


class Entities(Case):
    hub_id, model_class = "dslim/bert-base-NER", "AutoModelForTokenClassification"
    folder, flops, metric = "wikigold", 0.5, "entity F1"
    #: CoNLL's order, which the data has and the model has not.
    tags = ("O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC")

    def example(self, row: dict[str, Any]) -> Example:
        """A word's tag is on its first token."""
        encoded = self.tokenizer(row["tokens"], is_split_into_words=True)
        words = encoded.word_ids()
        labels = [
            NO_LABEL if word in (None, before) else self.config.label2id[self.tags[row["ner_tags"][word]]]
            for before, word in zip([None, *words], words, strict=False)
        ]
        return Example([torch.tensor(encoded["input_ids"])], torch.tensor(labels), [" ".join(row["tokens"])])

    def outputs(self, model: nn.Module, batch: Sequence[Example]) -> Sequence[Tensor]:
        return [row[: example.tokens] for row, example in zip(super().outputs(model, batch), batch, strict=True)]

    def score(self, outputs: Sequence[Tensor], labels: Sequence[Any]) -> float:
        from hf_prune.evaluation.scorers.entities import entity_counts  # here, for the other cases run with 0.1.0

        counts = []
        for output, label in zip(outputs, labels, strict=True):
            true, found = (tags[label != NO_LABEL].tolist() for tags in (label, output.argmax(-1)))
            counts.append(entity_counts(map(self.config.id2label.get, true), map(self.config.id2label.get, found)))
        matched, total = np.sum(counts, 0)
        return float(matched / max(total, 1))


class Similarity(Case):
    hub_id, model_class = "sentence-transformers/all-MiniLM-L6-v2", "AutoModel"
    folder, flops, metric = "stsb", 0.5, "Spearman"

    def example(self, row: dict[str, Any]) -> Example:
        return self.text_example([row["sentence1"], row["sentence2"]], row["score"])

    def outputs(self, model: nn.Module, batch: Sequence[Example]) -> Sequence[Tensor]:
        """The cosine of the two texts' mean states."""
        inputs = padded(batch)
        sums = (model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]).sum(1)
        return torch.cosine_similarity(sums[0::2], sums[1::2]).unbind()

    def loss(self, output: Tensor, label: Any) -> Tensor:
        return (output - label).square()

    def score(self, outputs: Sequence[Tensor], labels: Sequence[Any]) -> float:
        return float(spearmanr([float(output) for output in outputs], labels).statistic)


class Sentiment(Case):
    hub_id = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model_class, folder, flops = "AutoModelForSequenceClassification", "sst2", 0.3

    def example(self, row: dict[str, Any]) -> Example:
        return self.text_example([row["sentence"]], row["label"])


class Images(Case):
    hub_id, model_class = "google/vit-base-patch16-224", "AutoModelForImageClassification"
    folder, flops, metric, reads_text = "imagenet_sample", 0.7, "top-1", False

    def example(self, row: dict[str, Any]) -> Example:
        """Resized and scaled as by the model's image processor."""
        image = Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")
        pixels = torch.tensor(np.array(image.resize((224, 224), Image.Resampling.BILINEAR)))
        return Example([pixels.permute(2, 0, 1) / 127.5 - 1], row["label"])

    def outputs(self, model: nn.Module, batch: Sequence[Example]) -> Sequence[Tensor]:
        return model(torch.stack([example.inputs[0] for example in batch])).logits.unbind()


CASES = {"ner": Entities, "stsb": Similarity, "sst2": Sentiment, "vit": Images}


@torch.no_grad()
def count_flops(model: transformers.PreTrainedModel, examples: Sequence[Example]) -> float:
    """The FLOPs of all the examples, unpadded, by torch's counter.

    A text's count is a quadratic in its length. Three lengths give that, and a fourth checks it.
    """

    def count(sample: Tensor) -> int:
        with FlopCounterMode(display=False) as counter:
            model(sample[None])
        return counter.get_total_flops()

    samples = [sample for example in examples for sample in example.inputs]
    attention = model.config._attn_implementation
    model.set_attn_implementation("eager")  # the counter does not see SDPA on a CPU
    try:
        if not examples[0].texts:
            return count(samples[0]) * len(samples)
        longest = max(samples, key=len)
        lengths = [2, 3, 4]
        flops_at = np.polynomial.Polynomial.fit(lengths, [count(longest[:length]) for length in lengths], 2)
        np.testing.assert_allclose(flops_at(len(longest)), count(longest), rtol=1e-6)
        return float(flops_at(np.array([len(sample) for sample in samples])).sum())
    finally:
        model.set_attn_implementation(attention)


def mlp_inputs(model: transformers.PreTrainedModel) -> list[nn.Linear]:
    """The first layer of each MLP, which in these models is four times as wide as its input."""
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == 4 * m.in_features]


def mlp_flops(model: transformers.PreTrainedModel, examples: Sequence[Example]) -> int:
    """Two layers, and two FLOPs for each weight and token."""
    return 4 * sum(layer.weight.numel() for layer in mlp_inputs(model)) * sum(example.tokens for example in examples)
