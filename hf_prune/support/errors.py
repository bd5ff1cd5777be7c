"""The error and the warning that hf_prune raises."""

import difflib
from collections.abc import Iterable


class PruningError(ValueError):
    """A request that cannot be met. The model and the user's files are as they were."""


class MissingSplitError(PruningError):
    """A folder or data set has no split of the name that was asked for."""


class CoverageWarning(UserWarning):
    """The calibration data reached some targets too rarely to rank them well."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the choice nearest to a misspelt word, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
