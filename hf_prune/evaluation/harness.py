"""A model in memory as lm-eval sees it. Importing this imports lm-eval."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from transformers.utils import logging

from ..checkpoint.fingerprints import NOT_FOR_GREEDY_DECODING, SAMPLING_SETTINGS
from . import shared_prefixes
from .shared_prefixes import Tokens

Answer = TypeVar("Answer")


class SharingLM(HFLM):
    """Gives `HFLM`'s answers, computing once what the requests have in common."""

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, Tokens, Tokens]], *_: object, **__: object
    ) -> list[tuple[float, bool]]:
        pairs = [((context + rest)[-(self.max_length + 1) : -1], rest) for _, context, rest in requests]
        return self._collect("loglikelihood", [key for key, *_ in requests], shared_prefixes.score(self.model, pairs))

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        options = [normalize_gen_kwargs(request.args[1], self.max_gen_toks) for request in requests]
        config = self.model.generation_config
        is_plain = config.to_diff_dict().keys() <= NOT_FOR_GREEDY_DECODING and all(
            not o["do_sample"] and o.keys() <= {"until", "max_gen_toks", *SAMPLING_SETTINGS} for o in options
        )
        if not is_plain or max(o["max_gen_toks"] for o in options) >= self.max_length:
            return super().generate_until(requests, disable_tqdm)
        eos = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        stops = [handle_stop_sequences(o["until"], eos=eos) for o in options]
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        prompts = []
        for request, option in zip(requests, options, strict=True):
            ids, _ = self.tok_batch_encode(
                [request.args[0]], left_truncate_len=self.max_length - option["max_gen_toks"]
            )
            prompts.append(ids[0].tolist())

        def is_done(index: int, tokens: list[int]) -> bool:
            if tokens[-1] in ends or len(tokens) >= options[index]["max_gen_toks"]:
                return True
            tail = self.tokenizer.decode(tokens[-max(len(stop.encode()) for stop in stops[index]) - 2 :])
            return any(stop and stop in tail for stop in stops[index])

        answers = (
            (index, postprocess_generated_text(self.tok_decode(tokens), stops[index], None))
            for index, tokens in shared_prefixes.generate(self.model, prompts, is_done)
        )
        return self._collect("generate_until", [request.args for request in requests], answers)

    def _collect(self, kind: str, keys: Sequence[object], answers: Iterable[tuple[int, Answer]]) -> list[Answer]:
        """Put the answers in order, and each in the cache as it comes."""
        by_index = {}
        for index, answer in logging.tqdm(answers, total=len(keys), desc="Answering", leave=False):
            by_index[index] = answer
            if keys[index] is not None:
                self.cache_hook.add_partial(kind, keys[index], answer)
        return [by_index[index] for index in range(len(keys))]
