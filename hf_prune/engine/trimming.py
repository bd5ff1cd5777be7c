"""Trimming the vocabulary: count the tokens of some text, choose those that stay, and cut model and tokenizer."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..allocation import tokens
from ..calibration.batches import Batch, takes_decoder_inputs
from ..calibration.blockwise import inference
from ..calibration.statistics import Statistics, names_statistics
from ..checkpoint.companions import unknown_modules
from ..checkpoint.trimmed_tokenizer import with_tokens
from ..config import PruningConfig, Request
from ..data.chats import template_texts
from ..data.naming import name_data
from ..data.processors import context_length
from ..data.texts import count_tokens
from ..layouts.base import check_is_whole_model
from ..offloading.borrowing import is_offloaded, take_over_offloaded
from ..record.history import Record, TargetHistory, new_record
from ..runtime.undo import trial, undone_on_error
from ..structures.tokenizer_rules import TokenizerRules
from ..structures.vocabulary import TokenTables, trimmed_embeddings
from ..support.errors import PruningError
from ..support.interrupts import uninterrupted
from ..support.sentence import pipeline_of
from ..support.trimmed import DIGEST_KEY, TRIMMED_TOKENIZER, VOCABULARY, check_tokenizer
from .commit import start_record
from .costs import flop_costs
from .limits import size_budget
from .preparing import check_prunable
from .steps import note_flops, with_step

#: Without an amount, the number of tokens is a multiple of this, which suits matrix products.
_MULTIPLE = 64
_FEWEST_PROBED = 16


class TrimmingJob:
    """The constructor reads the text, and tries the cut. It refuses what would fail, and changes nothing."""

    def __init__(self, model: nn.Module, config: PruningConfig, calibration: object, tokenizer: object) -> None:
        self.request = Request.of(config)
        if any(map(is_offloaded, model.modules())):
            take_over_offloaded(model)
        self.tables = TokenTables(model)
        self.model = self.tables.model
        check_prunable(model)
        check_is_whole_model(model)
        if unknown := unknown_modules(self.model):
            raise self.tables.refusal(f"its sentence-transformers module {unknown[0]} may rely on token ids")
        self.tokenizers = self._tokenizers(tokenizer)
        if calibration is None or isinstance(calibration, Statistics) or names_statistics(calibration):
            raise PruningError("Trimming the vocabulary needs text in the languages to keep. Give it as calibration.")
        reader, sampling = self.tokenizers[-1], self.request.sampling
        rules = TokenizerRules(reader)
        required = tokens.with_parts(sorted(self._required(rules)), rules.parts())
        size = self._asked_size(len(required))

        counts, texts = count_tokens(calibration, reader, sampling.samples, sampling.length, sampling.seed)
        counts = np.pad(counts, (0, self.tables.size - len(counts)))
        self.kept = _chosen(rules, required, counts, size)
        self.notes = []
        if missed := 1 - counts[self.kept].sum() / counts.sum():
            self.notes.append(f"{missed:.2%} of the calibration text was in tokens that had to go.")
        if counts.sum() < tokens.ENOUGH_TOKENS:
            self.notes.append(f"{counts.sum()} tokens of text tell little about which tokens can go. Give more text.")
        self.trimmed = [with_tokens(one, self.kept) for one in self.tokenizers]
        self.data = {"sources": name_data(calibration), "samples": texts, "tokens": int(counts.sum())}
        self.data[DIGEST_KEY] = self.trimmed[0].init_kwargs[DIGEST_KEY]
        self.record = self._tried_record(min(int(counts.sum()) // texts, sampling.length))

    def _tokenizers(self, given: object) -> list[PreTrainedTokenizerBase]:
        """All that must change with the model. The first is saved with it, and the last reads text as it will."""
        pipeline = pipeline_of(self.model)
        found = [given, TRIMMED_TOKENIZER.get(self.model), pipeline.tokenizer if pipeline else None]
        if not (unique := list({id(one): one for one in found if one is not None}.values())):
            raise PruningError(
                "Trimming the vocabulary changes the tokenizer in place, as it does the model. Pass the one that you "
                "will go on using as tokenizer=. On the command line, it must be saved with the model."
            )
        tokenizers = [one for one in unique if isinstance(one, PreTrainedTokenizerBase)]
        if len(tokenizers) < len(unique):
            raise self.tables.refusal(f"it needs a tokenizer, not a {type(given).__name__}")
        check_tokenizer(self.model, tokenizers[0])
        vocabulary = tokenizers[0].get_vocab()
        if max(vocabulary.values()) >= self.tables.size:
            raise self.tables.refusal(
                f"it has {self.tables.size:,} embeddings, and the tokenizer has ids up to {max(vocabulary.values()):,}"
            )
        if any(one.get_vocab() != vocabulary for one in tokenizers[1:]):
            raise self.tables.refusal("the given tokenizer has other tokens than the model's own")
        return tokenizers

    def _required(self, rules: TokenizerRules) -> set[int]:
        tokenizer, pipeline = self.tokenizers[-1], pipeline_of(self.model)
        tasks = (getattr(self.model.config, "task_specific_params", None) or {}).values()
        prompts = [task.get("prefix") for task in tasks if isinstance(task, dict)] + (
            pipeline.prompts if pipeline else []
        )
        texts = ["", *filter(None, prompts), *template_texts(tokenizer)]
        spelt = itertools.chain.from_iterable(tokenizer(texts, verbose=False)["input_ids"])
        return {*rules.required(), *self.tables.required(), *tokenizer.all_special_ids, *spelt}

    def _asked_size(self, fewest: int) -> int | None:
        """How many tokens the config asks to keep, if it gives an amount."""
        config, present = self.request.config, self.tables.size
        if config.size is not None:
            used, allowed, refusal = size_budget(self.model, config.size)
            size = present - math.ceil((used - allowed) / self.tables.token_bytes)
            if size < fewest:
                raise PruningError(refusal(used - (present - fewest) * self.tables.token_bytes))
        elif config.sparsity is not None:
            original = self._history(new_record(self.model)).size
            size = original - round(config.sparsity * original)
            if size < fewest:
                highest = math.floor((1 - fewest / original) * 1e4) / 1e4
                raise PruningError(
                    f"sparsity={config.sparsity} is out of reach: the highest possible sparsity is {highest:g}, "
                    f"because {fewest:,} tokens are special or are needed to spell any text."
                )
        else:
            return None
        return min(size, present)

    def _history(self, record: Record) -> TargetHistory:
        name = trimmed_embeddings(record) or record.key(self.tables.name)
        return record.targets.setdefault(name, TargetHistory(VOCABULARY, self.tables.size, step=0))

    def _tried_record(self, length: int) -> Record:
        """The model's next record. A trial cut must give the same outputs, and tells the FLOPs that are left."""
        model, ids = self.model, self._sample(length)
        record = with_step(model, [], self.request)
        self._history(record).step = len(record.configs) - 1
        record.calibration.append({"step": len(record.configs) - 1, **self.data})
        record.add_notes(*self.notes)
        note_flops(model, record, flop_costs(model, [], [(self._batch(ids), 1)]), None, {})
        expected = self._outputs(ids)
        if expected.shape[-1] == self.tables.size and model.get_output_embeddings() is not None:
            expected = expected[..., self.kept]
        with trial(model):
            try:
                self.tables.cut(self.kept)
                outputs = self._outputs(ids := np.searchsorted(self.kept, ids).tolist())
            except Exception as error:  # each family's code raises what it likes
                raise self.tables.refusal(f"it does not run with fewer tokens ({error})") from error
            if record.flops:
                record.flops[1] = round(flop_costs(model, [], [(self._batch(ids), 1)]).total)
        tolerance = max(torch.finfo(model.dtype).eps * 4, 1e-4) * float(expected.nan_to_num(0, 0, 0).abs().max())
        if outputs.shape != expected.shape or not outputs.allclose(expected, rtol=0, atol=tolerance):
            raise self.tables.refusal("its outputs change when its tokens get other ids")
        return record

    def _sample(self, length: int) -> list[int]:
        """Kept tokens from all over the vocabulary, between the special tokens that a text gets."""
        tokenizer = self.tokenizers[-1]
        around, plain = tokenizer("")["input_ids"], sorted({*self.kept} - {*tokenizer.all_special_ids})
        length = min(max(length, _FEWEST_PROBED), context_length(self.model) // 2)
        return [*around[:-1], *(plain[len(plain) * step // length] for step in range(length)), *around[-1:]]

    def _batch(self, ids: list[int]) -> Batch:
        names = ("input_ids", "decoder_input_ids") if takes_decoder_inputs(self.model) else ("input_ids",)
        return Batch(dict.fromkeys(names, torch.tensor([ids])), [0])

    def _outputs(self, ids: list[int]) -> Tensor:
        with inference(self.model):
            return self._batch(ids).run(self.model)[0].float()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Trim model and tokenizer. If the block then fails, both are as they were."""
        states = [vars(one) for one in self.tokenizers]
        try:
            with undone_on_error(self.model):
                with uninterrupted():
                    start_record(self.model, self.record)
                    self.tables.cut(self.kept)
                    TRIMMED_TOKENIZER.set(self.model, self.tokenizers[0])
                    for one, trimmed in zip(self.tokenizers, self.trimmed, strict=True):
                        one.__dict__ = vars(trimmed)
                yield
        except BaseException:
            for one, state in zip(self.tokenizers, states, strict=True):
                one.__dict__ = state
            raise


def _chosen(rules: TokenizerRules, required: list[int], counts: np.ndarray, size: int | None) -> list[int]:
    """The ids that stay, in order: the required ones, the seen ones by their counts, then the likeliest others."""
    exists, optional = np.isin(np.arange(len(counts)), list(rules.pieces)), np.ones(len(counts), bool)
    optional[required] = False
    pieces = [rules.pieces.get(index) or " " for index in range(len(counts))]
    odds = tokens.likelihoods(pieces, rules.ranks(len(counts)), counts > 0, optional & exists)
    by_need = np.lexsort((-odds, -counts, ~exists))
    parts = rules.parts()
    if size is None:
        needed = np.flatnonzero(tokens.needed(counts, odds, optional & exists) & exists)
        first = tokens.with_parts([*required, *needed.tolist()], parts)
        size = -(-len(first) // _MULTIPLE) * _MULTIPLE
    return sorted(tokens.with_parts([*required, *by_need.tolist()], parts)[:size])
