"""Which tokens some text needs: those in it, and those that more text of its kind is likely to hold."""

from collections.abc import Mapping, Sequence

import numpy as np

#: Without an amount, about this share of the tokens in further text may have to be spelt in smaller ones.
_MISSED_SHARE = 1e-3
#: A text needs this many tokens to show such a share.
ENOUGH_TOKENS = round(1 / _MISSED_SHARE)
#: The longest run of characters by which a token is compared with the seen ones.
_LONGEST_RUN = 4
#: A run's own record outweighs that of its shorter form once about this many tokens hold it.
_SMOOTHING = 5
#: The first ranks of a vocabulary are about equally common.
_RANK_OFFSET = 100
_CODE_POINTS = 0x110001


def likelihoods(pieces: Sequence[str], ranks: np.ndarray, seen: np.ndarray, optional: np.ndarray) -> np.ndarray:
    """For each token, the log odds that the text holds it, judged without looking at whether it does.

    The evidence is its rank in the tokenizer, its length, and how often the tokens that are spelt like it were seen,
    which tells scripts and languages apart. A logistic regression over the `optional` tokens weighs these.
    """
    from scipy import optimize, special

    lengths = np.array(list(map(len, pieces)))
    features = np.stack([-np.log(ranks + _RANK_OFFSET), np.log(lengths), *_spelling(pieces, lengths, seen)], axis=1)
    features = np.column_stack([features - features.mean(0), np.ones(len(pieces))])
    rows, outcomes = features[optional], seen[optional]
    prior = np.eye(features.shape[1])[0]  # where the text says little, the tokenizer's own order decides

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, shift = rows @ weights, weights - prior
        value = np.logaddexp(0, odds).sum() - odds @ outcomes + shift @ shift / 2
        return value, rows.T @ (special.expit(odds) - outcomes) + shift

    return features @ optimize.minimize(loss, prior, jac=True, method="L-BFGS-B").x


def _spelling(pieces: Sequence[str], lengths: np.ndarray, seen: np.ndarray) -> list[np.ndarray]:
    """Logs of the seen share of the other tokens that hold a token's rarest character, and its runs of characters."""
    characters = np.frombuffer("".join(pieces).encode("utf-32-le"), np.uint32).astype(np.int64)
    starts, is_seen = np.cumsum(lengths) - lengths, np.repeat(seen, lengths).astype(float)
    positions = np.arange(len(characters)) - np.repeat(starts, lengths)
    shares, runs, logs = np.full(len(characters), seen.mean()), np.zeros_like(characters), []
    for back in range(_LONGEST_RUN):
        earlier = np.where(positions >= back, np.roll(characters, back) + 1, 0)
        runs = np.unique(runs * _CODE_POINTS + earlier, return_inverse=True)[1]
        others_seen, others = np.bincount(runs, is_seen)[runs] - is_seen, np.bincount(runs)[runs] - 1
        shares = (others_seen + _SMOOTHING * shares) / (others + _SMOOTHING)
        logs.append(np.log(shares))
    return [np.minimum.reduceat(logs[0], starts), *(np.add.reduceat(log, starts) / lengths for log in logs[-2:])]


def needed(counts: np.ndarray, odds: np.ndarray, optional: np.ndarray) -> np.ndarray:
    """A mask of the seen tokens, and of enough unseen ones to cover nearly all of further text.

    The tokens that were seen once stand for those that further text would bring, as in Good-Turing estimation.
    """
    once, missed = np.sort(odds[(counts == 1) & optional]), _MISSED_SHARE * counts.sum()
    if counts.sum() >= ENOUGH_TOKENS and len(once):
        return (counts > 0) | (odds >= once[min(int(missed), len(once) // 2)])
    # Too few to tell: the odds themselves say how what is still to come is shared among the unseen tokens.
    unseen = np.flatnonzero(optional & (counts == 0))
    unseen = unseen[np.argsort(odds[unseen])]
    to_come = np.cumsum(np.exp(odds[unseen] - odds.max()))
    is_needed = counts > 0
    is_needed[unseen] = to_come * (len(once) + 1) > missed * to_come[-1:]
    return is_needed


def with_parts(tokens: Sequence[int], parts: Mapping[int, Sequence[int]]) -> list[int]:
    """The tokens in order, each once and after those that it is merged from. So any start of the list is complete."""
    order: dict[int, None] = {}
    waiting = list(reversed(tokens))
    while waiting:
        if missing := [part for part in parts.get(waiting[-1], ()) if part not in order]:
            waiting += missing
        else:
            order.setdefault(waiting.pop())
    return list(order)
