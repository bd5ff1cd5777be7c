"""Running many sequences as one, so that what they have in common is computed and read once.

Few-shot prompts are mostly the same examples. The sequences form a tree of tokens, which lies in one key-value cache,
and an attention mask lets each token see only its own ancestors.
"""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..kernels.attention import SparseAttention
from ..runtime.running import input_device
from ..support import internals

Tokens = list[int]
_SCORED_TOKENS = 1024
_GENERATED_ROWS = 32
_PROMPT_TOKENS = 4096


def can_share_prefixes(model: PreTrainedModel) -> bool:
    """Whether every layer is plain attention over all earlier tokens, which takes its mask and positions as given."""
    return (
        model.is_backend_compatible()
        and not model.config.is_encoder_decoder
        and internals.attention_implementation(model) in ("sdpa", "eager")
        and {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
        and {type(layer) for layer in DynamicCache(config=model.config).layers} == {DynamicLayer}
        and getattr(model.config.get_text_config(), "rope_parameters", {}).get("rope_type")
        not in ("dynamic", "longrope")
    )


class TokenTree:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.cache = model, DynamicCache(config=model.config)
        self.cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        #: The node of each (parent node, token), and the node in each column of the cache.
        self.children: dict[tuple[int, int], int] = {}
        self.columns = np.zeros(0, np.int64)
        self.nodes = 0

    def logits(self, sequences: Sequence[Tokens], counts: Sequence[int]) -> Sequence[Tensor]:
        """The logits at the last `counts[i]` positions of each sequence. What none of them holds leaves the cache."""
        first_new, tokens, positions, paths = self.nodes, [], [], []
        for sequence, count in zip(sequences, counts, strict=True):
            path, parent = [], -1
            for position, token in enumerate(sequence):
                node = self.children.get((parent, token))
                if node is None or (node < first_new and position >= len(sequence) - count):
                    node = self.children[parent, token] = self.nodes
                    self.nodes += 1
                    tokens.append(token)
                    positions.append(position)
                path.append(parent := node)
            paths.append(np.array(path))
        self._keep_only(np.unique(np.concatenate(paths)))

        visible = np.zeros((len(tokens), len(self.columns)), bool)
        for nodes in paths:
            new = np.flatnonzero(nodes >= first_new)
            ancestors = np.arange(len(nodes)) <= new[:, None]
            visible[np.ix_(nodes[new] - first_new, self.columns.searchsorted(nodes))] = ancestors
        wanted = np.concatenate([nodes[-count:] for nodes, count in zip(paths, counts, strict=True)]) - first_new
        distinct, where = np.unique(wanted, return_inverse=True)
        device, dtype = input_device(self.model), self.model.dtype
        mask = torch.from_numpy(visible).to(device)
        if internals.attention_implementation(self.model) == "eager":  # it adds its mask to the scores
            mask = torch.where(mask, 0, torch.finfo(dtype).min).to(dtype)
        with SparseAttention():
            logits = self.model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.tensor([positions], device=device),
                attention_mask=mask[None, None],
                use_cache=True,
                logits_to_keep=torch.from_numpy(distinct).to(device),
                **{self.cache_argument: self.cache},
            ).logits[0]
        return logits[torch.from_numpy(where)].split(list(counts))

    def _keep_only(self, nodes: np.ndarray) -> None:
        used = np.isin(self.columns, nodes)
        if not used.all():
            alive, kept = set(nodes.tolist()), torch.from_numpy(np.flatnonzero(used))
            self.children = {edge: node for edge, node in self.children.items() if node in alive}
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        self.columns = nodes


def _unshared(sequences: Sequence[Tokens]) -> Iterator[int]:
    """For sorted sequences, how many tokens each adds to the tree of those before it."""
    for previous, sequence in itertools.pairwise([[], *sequences]):
        yield len(sequence) - len(list(itertools.takewhile(bool, map(operator.eq, previous, sequence))))


def score(model: PreTrainedModel, pairs: Sequence[tuple[Tokens, Tokens]]) -> Iterator[tuple[int, tuple[float, bool]]]:
    """For each (input, the tokens that its last positions should predict): their log-likelihood, and if all are the
    most likely ones. Each comes with its index, as soon as it is known."""
    order = sorted(range(len(pairs)), key=lambda index: pairs[index][0])
    sizes = _unshared([pairs[index][0] for index in order])
    totals = itertools.accumulate(max(size, len(pairs[i][1])) for size, i in zip(sizes, order, strict=True))
    tree = TokenTree(model)
    for _, members in itertools.groupby(zip(order, totals, strict=True), lambda item: item[1] // _SCORED_TOKENS):
        indices = [index for index, _ in members]
        outputs = tree.logits([pairs[i][0] for i in indices], [len(pairs[i][1]) for i in indices])
        for index, logits in zip(indices, outputs, strict=True):
            targets = torch.tensor(pairs[index][1], device=logits.device)
            loss = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
            yield index, (-float(loss), bool((logits.argmax(-1) == targets).all()))


def generate(
    model: PreTrainedModel, prompts: Sequence[Tokens], is_done: Callable[[int, Tokens], bool]
) -> Iterator[tuple[int, Tokens]]:
    """Greedy decoding, until `is_done(index, new_tokens)`. A waiting prompt takes the place of each finished one."""
    waiting = sorted(range(len(prompts)), key=prompts.__getitem__, reverse=True)
    tree = TokenTree(model)
    running: dict[int, Tokens] = {}
    while waiting or running:
        while waiting and len(running) < _GENERATED_ROWS:
            if running and sum(_unshared([prompts[index] for index in (*running, waiting[-1])])) > _PROMPT_TOKENS:
                break
            running[waiting.pop()] = []
        outputs = tree.logits([prompts[index] + new for index, new in running.items()], [1] * len(running))
        for index, token in zip(list(running), torch.cat(list(outputs)).argmax(-1).tolist(), strict=True):
            running[index].append(token)
            if is_done(index, running[index]):
                yield index, running.pop(index)
